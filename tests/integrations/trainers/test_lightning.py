from pathlib import Path

import pytest

import tensorquay as tq
from tests.support.requirements import need_module

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def bucket(s3, monkeypatch):
    """The environment has a wrong secret, so only its `options` give access."""
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    return s3


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_bit_identical_on_an_empty_disk(lightning, s3, ranks):
    unbroken = lightning("train", ranks=ranks, url=f"{s3.url}/unbroken")
    lightning("train", ranks=ranks, url=f"{s3.url}/run", kill_at=10, killed=True)
    resumed = lightning("train", ranks=ranks, url=f"{s3.url}/run")
    for whole, rest in zip(unbroken, resumed, strict=True) if ranks > 1 else [(unbroken, resumed)]:
        assert (whole[0], rest[0]) == (12, 4)
        assert rest[1] == whole[1]
    assert tq.fs.listdir(f"{s3.url}/run") == ["epoch=2-step=12.ckpt", "last.ckpt"]


def test_last_the_root_folder_and_the_csv_logger_work_on_every_kind_of_scheme(lightning, s3):
    lightning("resume_on_other_schemes", bucket=s3.bucket, plugin_folder=EXAMPLES / "sqlite-plugin")


def test_last_is_found_where_the_url_names_a_host(lightning, sftp):
    lightning("resume_with_older_callbacks", url=f"{sftp.url}/run", options=sftp.options)


def test_last_is_found_by_a_callback_that_is_older_than_the_plugin(lightning, bucket):
    lightning("resume_with_older_callbacks", url=f"{bucket.url}/run", options=bucket.options)


def test_last_is_found_by_a_later_protocol_and_by_an_unpickled_callback(lightning, bucket):
    url = f"{bucket.url}/run"
    lightning("resume_whatever_comes_after_the_plugin", url=url, options=bucket.options)


def test_a_spawned_rank_gets_the_configured_schemes(lightning, bucket):
    lightning("resume_in_a_spawned_rank", bucket=bucket.bucket, options=bucket.options)


def test_a_forked_rank_finds_the_last_checkpoint(lightning, s3):
    lightning("resume_in_a_forked_rank", url=f"{s3.url}/run")


def test_starting_from_another_run_deletes_none_of_its_files(lightning, s3):
    lightning("start_from_another_run", url=s3.url)
    assert tq.fs.listdir(f"{s3.url}/first") == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert tq.fs.listdir(f"{s3.url}/second") == ["epoch=2-step=12.ckpt", "last.ckpt"]


def test_top_k_best_and_version_counters_work_on_a_bucket(lightning, s3):
    lightning("keep_the_best", url=f"{s3.url}/run")


def test_the_last_checkpoint_can_be_a_link_on_a_local_disk(lightning):
    lightning("link_the_last")


def test_hyperparameters_come_back_in_a_new_process_and_none_of_their_code_runs(lightning, s3):
    lightning("save_hyperparameters", url=s3.url)
    lightning("load_hyperparameters", url=s3.url)


def test_omegaconf_needs_no_flag_and_calls_no_resolver_without_it(lightning):
    need_module("omegaconf")
    lightning("load_configs")


def test_code_in_a_file_runs_only_with_weights_only_false(lightning):
    lightning("refuse_code")


def test_files_written_without_the_plugin_load(lightning):
    lightning("load_old_files")


def test_a_damaged_file_is_refused(lightning, s3):
    lightning("load_damaged", url=f"{s3.url}/run")


def test_a_sound_file_loads_whatever_the_sizes_of_its_tensors(lightning):
    lightning("load_small_tensors")


def test_an_outage_is_not_taken_for_a_new_run(lightning, s3_relay):
    lightning("train", url=f"{s3_relay.url}/run")
    s3_relay.inject("status", status=503, times=1000)
    error = lightning("error_of", job="fit", url=f"{s3_relay.url}/run", epochs=4)
    assert isinstance(error, tq.UnavailableError)


def test_a_failed_transfer_raises_its_own_error_and_the_old_file_stays(lightning, s3_relay):
    url = f"{s3_relay.url}/a.ckpt"
    lightning("save_large", url=url, value=1)
    s3_relay.inject("status", status=403, method="PUT", times=1000)
    error = lightning("error_of", job="save_large", url=url, value=2)
    assert isinstance(error, tq.PermissionDeniedError)
    s3_relay.reset()
    assert lightning("load_large", url=url) == [1]
    assert s3_relay.body_bytes < 1.5 * tq.fs.stat(url).size

    def is_in_the_middle(request):
        return 8 << 20 <= int((request.range or "=0-").split("=")[1].split("-")[0] or 0) < 20 << 20

    s3_relay.inject("status", status=503, method="GET", when=is_in_the_middle, times=1000)
    assert isinstance(lightning("error_of", job="load_large", url=url), tq.UnavailableError)


def test_it_serves_fabric_the_async_wrapper_and_pytorch_lightning(lightning, s3):
    lightning("use_other_front_ends", url=s3.url)


def test_other_users_of_fsspec_keep_their_filesystems(lightning, s3):
    plugin = lightning("pickle_the_plugin").hex()
    lightning("use_fsspec_beside", url=f"{s3.url}/run", plugin=plugin)
