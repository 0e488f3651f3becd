import pytest

import tensorquay as tq


@pytest.mark.parametrize("lora", [False, True])
def test_a_killed_run_resumes_bit_identical_on_an_empty_disk(transformers, s3, lora):
    url = f"{s3.url}/run"
    unbroken = transformers("train", url=f"{s3.url}/unbroken", lora=lora)
    transformers("train", url=url, lora=lora, kill_at=5, killed=True)
    assert transformers("train", url=url, lora=lora) == {**unbroken, "first step": 4}
    assert tq.CheckpointManager(url).steps() == [6, 8]


def test_two_ranks_resume_bit_identical_on_shared_and_separate_disks(transformers, s3, tmp_path):
    url = f"{s3.url}/run"
    unbroken = transformers("train", ranks=2, url=f"{s3.url}/unbroken")
    transformers("train", ranks=2, url=url, kill_at=3, killed=True, output_dir=tmp_path)
    transformers("start_apart", ranks=2, url=url)
    transformers("train", ranks=2, url=url, kill_at=7, killed=True, asks_early=True)
    assert transformers("train", ranks=2, url=url) == [{**it, "first step": 6} for it in unbroken]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_best_model_is_loaded_at_the_end_of_a_resumed_run(transformers, s3, ranks):
    options = {"scores": True, "keep": 1, "ranks": ranks}
    unbroken = transformers("train", url=f"{s3.url}/unbroken", **options)
    transformers("train", url=f"{s3.url}/run", kill_at=7, killed=True, **options)
    resumed = transformers("train", url=f"{s3.url}/run", **options)
    expected = {**(unbroken[0] if ranks > 1 else unbroken), "first step": 6}
    assert resumed == ([expected] * ranks if ranks > 1 else expected)
    assert expected["best"] == "out/checkpoint-4"
    assert tq.CheckpointManager(f"{s3.url}/run").steps() == [4, 8]


def test_training_goes_on_and_rotates_its_folders_during_an_upload(transformers, s3):
    transformers("upload_beside_rotation", url=f"{s3.url}/run")


def test_a_step_can_be_saved_twice_and_train_called_again(transformers, s3):
    transformers("train_twice", url=f"{s3.url}/run")


def test_steps_are_kept_by_their_own_metrics(transformers, s3):
    transformers("keep_by_metric", url=f"{s3.url}/run")


@pytest.mark.parametrize(("max_steps", "stops_at"), [(8, 4), (2, 2)])
def test_a_failed_upload_ends_the_training(transformers, s3_relay, max_steps, stops_at):
    s3_relay.inject("status", status=403, method="PUT", times=1000)
    error, steps = transformers("error_of_training", url=f"{s3_relay.url}/run", max_steps=max_steps)
    assert (type(error), steps) == (tq.PermissionDeniedError, stops_at)


def test_neither_an_outage_nor_damage_is_taken_for_a_new_run(transformers, s3_relay):
    url = f"{s3_relay.url}/run"
    transformers("train", url=url, keep=1, scores=True)
    for step in (4, 8):  # The first is the best, which is fetched too.
        key = f"run/step-{step:08}/model.safetensors"
        s3_relay.put(key, s3_relay.get(key)[:-4] + b"junk")
        error, steps = transformers("error_of_training", url=url, scores=True)
        assert (type(error), steps) == (tq.DataLossError, 0)
    s3_relay.inject("status", status=503, times=1000)
    error, steps = transformers("error_of_training", url=url)
    assert (type(error), steps) == (tq.UnavailableError, 0)
