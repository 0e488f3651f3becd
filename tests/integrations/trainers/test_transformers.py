from functools import partial

import pytest

import tensorquay as tq


@pytest.mark.parametrize(
    ("options", "best", "steps"),
    [({"lora": True}, None, [8]), ({"scores": True}, "out/checkpoint-4", [4, 8])],
)
def test_a_killed_run_resumes_bit_identical_on_an_empty_disk(
    transformers, s3, options, best, steps
):
    train = partial(transformers, "train", url=f"{s3.url}/run", **options)
    unbroken = train(url=f"{s3.url}/unbroken")
    train(kill_at=7, killed=True)
    assert train() == {**unbroken, "first step": 6, "best": best}
    assert tq.CheckpointManager(f"{s3.url}/run").steps() == steps


def test_two_ranks_resume_bit_identical_on_shared_and_separate_disks(transformers, s3, tmp_path):
    url = f"{s3.url}/run"
    train = partial(transformers, "train", ranks=2, url=url, scores=True)
    unbroken, _ = train(url=f"{s3.url}/unbroken")
    train(terminate_at=3, output_dir=tmp_path)  # Only rank 1 gets the signal.
    assert tq.CheckpointManager(url).steps() == [3]
    transformers("start_apart", ranks=2, url=url)
    train(kill_at=7, killed=True, asks_early=True)
    assert train() == [{**unbroken, "first step": 6, "best": "out/checkpoint-4"}] * 2


@pytest.mark.parametrize("save_strategy", ["epoch", "best"])
def test_sigterm_commits_the_step_in_progress(transformers, s3, save_strategy):
    options = {"save_strategy": save_strategy, "eval_strategy": "epoch", "max_steps": 12}
    options |= {"metric_for_best_model": "score", "gradient_accumulation_steps": 2}
    train = partial(transformers, "train", url=f"{s3.url}/run", **options)
    unbroken = train(url=f"{s3.url}/unbroken")
    # The fifth step ends an epoch, whose evaluation "best" would have to give up.
    for step in (3, 5) if save_strategy == "epoch" else (7,):
        train(terminate_at=step)
        assert tq.CheckpointManager(f"{s3.url}/run").latest_step() == step
    assert train() == {**unbroken, "first step": step}


def test_training_goes_on_and_rotates_its_folders_during_an_upload(transformers, s3):
    transformers("upload_beside_rotation", url=f"{s3.url}/run")


def test_train_can_be_called_again_and_a_finished_run_stays_as_it_is(transformers, s3):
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
    transformers("train", url=url, scores=True)
    for step in (4, 8):  # The first is the best, which is fetched too.
        key = f"run/step-{step:08}/model.safetensors"
        s3_relay.put(key, s3_relay.get(key)[:-4] + b"junk")
        error, steps = transformers("error_of_training", url=url, scores=True)
        assert (type(error), steps) == (tq.DataLossError, 0)
    s3_relay.inject("status", status=503, times=1000)
    error, steps = transformers("error_of_training", url=url)
    assert (type(error), steps) == (tq.UnavailableError, 0)
