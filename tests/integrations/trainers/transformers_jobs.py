"""What `test_transformers.py` runs, each function in a new process."""

import os
import shutil
import signal
import threading
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import tensorquay as tq
from tensorquay.filesystems._folders import transfer
from tensorquay.integrations import transformers as integration
from tensorquay.integrations.transformers import Checkpoints

SCORES = {2: 5.0, 3: 4.0, 4: 1.0, 5: 0.5, 6: 0.7}
"""The best, at step 5, is not saved, so Trainer's best checkpoint is that of step 4."""


class Hooks(TrainerCallback):
    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, name, lambda args, state, *_, hook=hook, **__: hook(state.global_step))


def trainer(*callbacks, lora=False, scores=False, **arguments):
    torch.manual_seed(0)
    rows = torch.randint(32, (20, 8))
    data = [{"input_ids": row, "labels": row} for row in rows]
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, bos_token_id=0, eos_token_id=0, **sizes))
    if lora:
        config = peft.LoraConfig(target_modules=["c_attn"], lora_dropout=0.2, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    arguments = {"max_steps": 8, "save_steps": 2, "save_total_limit": 1, **arguments}
    if scores:
        arguments |= {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        arguments |= {"metric_for_best_model": "score", "greater_is_better": False}
    args = TrainingArguments(
        arguments.pop("output_dir", "out"),
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        **arguments,
    )
    result = Trainer(
        model,
        args,
        train_dataset=data,
        eval_dataset=data[:2],
        callbacks=list(callbacks),
        compute_metrics=lambda _: {"score": SCORES.get(result.state.global_step, 9.0)},
    )
    torch.manual_seed(args.process_index)  # Each rank's random state then matters.
    return result


def train(url, kill_at=None, terminate_at=None, asks_early=False, **options):
    saver, steps = Checkpoints(url, keep=1), []

    def begin(step):
        steps.append(step)
        if step == kill_at:
            saver.on_train_end(None, None, None)
            with suppress(ValueError, RuntimeError):  # There is no other rank, or it died first.
                torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        if step + 1 == terminate_at and os.environ.get("RANK") != "0":
            signal.raise_signal(signal.SIGTERM)

    def end(step):
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert tq.CheckpointManager(url).latest_step() == step

    hooks = Hooks(on_step_begin=begin)
    if terminate_at:
        hooks = Hooks(on_step_begin=begin, on_train_end=end)
        options["enable_jit_checkpoint"] = True
    elif options.get("scores") and kill_at is None:
        os.makedirs("out/checkpoint-4")  # Another run has left this.
        Path("out/checkpoint-4/trainer_state.json").write_text("{}")
    early = saver.latest() if asks_early else None
    fitter = trainer(hooks, saver, **options)
    fitter.train(resume_from_checkpoint=early if asks_early else saver.latest())
    return {
        "first step": steps[0],
        "best": fitter.state.best_model_checkpoint,
        "weights": [value.numpy().tobytes() for value in fitter.model.state_dict().values()],
    }


def hold_uploads():
    """Uploads wait before their first byte until the event is set."""
    may_go_on, open_sized = threading.Event(), transfer.open_sized

    def held(*arguments):
        assert may_go_on.wait(100)
        return open_sized(*arguments)

    transfer.open_sized = held
    return may_go_on


def contents(folder):
    files = [path for path in Path(folder).iterdir() if "manifest" not in path.name]
    return {path.name: path.read_bytes() for path in files}


def upload_beside_rotation(url):
    integration._LEAST_LINKED_BYTES = 4096
    may_go_on, written = hold_uploads(), {}

    def before(step):
        written[step] = contents(f"out/checkpoint-{step}")
        if step == 4:
            assert not os.path.exists("out/checkpoint-2")
            assert tq.CheckpointManager(url).steps() == []
            may_go_on.set()

    def after(step):
        assert step > 2 or os.stat("out/checkpoint-2/optimizer.pt").st_nlink == 2
        Path(f"out/checkpoint-{step}/config.json").write_text("edited in place")

    trainer(Hooks(on_save=before), Checkpoints(url), Hooks(on_save=after), max_steps=4).train()
    run = tq.CheckpointManager(url)
    assert {step: contents(run.snapshot(step)) for step in run.steps()} == written
    assert os.listdir("out") == ["checkpoint-4"]


def train_twice(url):
    """A step that ends an epoch can be saved twice, into the same files."""
    integration._LEAST_LINKED_BYTES = 0
    saver, run = Checkpoints(url, keep=1, keep_every=3), tq.CheckpointManager(url)
    may_go_on, saves = hold_uploads(), []

    def save_the_last(step):
        fitter.control.should_save = step == fitter.args.max_steps

    def end_epoch(step):
        assert run.latest_step() == step

    hooks = Hooks(on_epoch_end=lambda _: may_go_on.set()), Hooks(on_epoch_end=end_epoch)
    fitter = trainer(hooks[0], saver, hooks[1], Hooks(on_save=saves.append), save_strategy="epoch")
    fitter.add_callback(Hooks(on_step_end=save_the_last))
    for steps in (3, 4, 5):
        fitter.args.max_steps, fitter.lr_scheduler = steps, None
        fitter.train(resume_from_checkpoint=saver.latest())
    assert saves == [3, 3, 4, 4, 5, 5]
    with pytest.warns(UserWarning, match="the run was finished already"):
        trainer(saver, max_steps=5).train(resume_from_checkpoint=saver.latest())
    assert run.steps() == [3, 5]


def keep_by_metric(url):
    saver = Checkpoints(url, keep=1, best_metric="eval_score")
    trainer(saver, scores=True, save_only_model=True).train()
    run = tq.CheckpointManager(url)
    assert {step: run.metrics(step)["eval_score"] for step in run.steps()} == {6: 0.7, 8: 9}
    assert "optimizer.pt" not in os.listdir(saver.latest())
    shutil.rmtree("out")
    with pytest.warns(UserWarning, match="step 4, is no longer in the run"):
        trainer(saver, scores=True, max_steps=9).train(resume_from_checkpoint=saver.latest())


def error_of_training(url, **options):
    tq.configure(io={"retries": 0})
    saver, steps = Checkpoints(url), []
    fitter = trainer(saver, Hooks(on_step_end=steps.append), **options)
    with pytest.raises(tq.Error) as caught:
        fitter.train(resume_from_checkpoint=saver.latest())
    return caught.value, len(steps)


def start_apart(url):
    saver = Checkpoints(url)
    path = saver.latest() if os.environ["RANK"] == "0" else None
    with pytest.raises(tq.Error, match="rank 0 starts at step 3, and rank 1 at step 0"):
        trainer(saver).train(resume_from_checkpoint=path)
