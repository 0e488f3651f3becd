"""A seeded sequence of everything that can happen to a run, checked after each action."""

import os
import random
from functools import partial

import tensorquay as tq
from tests.tensor_io.run.incremental import model as faults
from tests.tensor_io.run.incremental.model import Model, Moment, bits, changed, succeeds, tensor

RETENTIONS = (
    {"keep": 1},
    {"keep": 2, "best_metric": "loss"},
    {"keep": 2, "keep_every": 7},
    {"keep": 3},
    {},
)


class Machine(Model):
    def __init__(self, url, seed, *, has_faults=True):
        super().__init__(url)
        self.random, self.has_faults = random.Random(seed), has_faults
        self.retention = RETENTIONS[seed % len(RETENTIONS)]
        self.state = {name: tensor(n) for n, name in enumerate("abcd")}
        self.sizes = {**faults.TINY, "max_shard_size": self.random.choice([8192, "5GB"])}
        self.followed, self.held = 0, changed(self.state, 0)
        self.aside, self.log = {}, []
        self.moment = None
        self.restart()

    def run(self, count):
        weights = {
            self.save_next: 12,
            self.save_again: 2,
            self.save_below: 1,
            self.save_plain: 1,
            self.save_folder: 1,
            self.restart: 1,
            self.rewind: 1,
            self.collect: 1,
            self.by_hand: 1,
            self.follow: 3,
            self.read_overtaken: 1,
        }
        for _ in range(count):
            (action,) = self.random.choices(list(weights), list(weights.values()))
            action = action if self.steps else self.save_next
            self.log.append((action.__name__, list(self.steps)))
            try:
                action()
            except BaseException as error:
                error.add_note(f"with {self.retention}, after {self.log}")
                raise
        self.check_tidy_after_gc()
        self.check()

    def restart(self):
        self.moment = Moment()
        self.trainer = self.manager(self.moment, **self.retention, **self.sizes)

    def save_next(self):
        self._save(max(self.steps, default=0) + 1)

    def save_again(self):
        self._save(self._some_step())

    def save_below(self):
        self._save(self.random.randint(0, max(self.steps)))

    def save_plain(self):
        plain = self.manager(self.moment, "plain", incremental=False, **self.retention)
        self._save(self._some_step(max(self.steps) + 1), plain.save)
        if not self.has_faults:  # What a manager remembers of another's steps may keep files.
            self.restart()

    def save_folder(self):
        def save(step, state, metrics):
            with self.trainer.folder(step, metrics=metrics) as path:
                tq.save(f"{path}/model.safetensors", state)

        self._save(self._some_step(max(self.steps) + 1), save)

    def rewind(self):
        step = self._some_step()
        after = {n: version for n, version in self.steps.items() if n <= step}
        self._attempt(partial(self.trainer.rewind, step), after, after)
        if self.random.random() < 0.7:
            self.state = tq.CheckpointManager(self.url).load(step)

    def collect(self):
        self._attempt(partial(self.gc, hook=self.moment), self.steps, self.steps)
        self.check_tidy_after_gc()

    def by_hand(self):
        """Removes a step, gives it another name or number, or brings it back."""
        step, kind = self._some_step(), self.random.choice(["remove", "aside", "back", "number"])
        if tq.fs.exists(f"{self.folder(step)}.old"):
            return
        expected = dict(self.steps)
        if kind == "back" and self.aside:
            name, version = self.aside.popitem()
            self._put_in_place(name, version, self.versions[version][0], expected)
        elif kind == "remove":
            tq.fs.rmtree(self.folder(step))
            del expected[step]
        else:
            _move(self.folder(step), name := f"{self.url}/kept-{len(self.log)}")
            self.aside[name] = expected.pop(step)
            if kind == "number":
                number = self.random.randint(0, step + 1)
                self._put_in_place(name, self.aside.pop(name), number, expected)
        self.check()
        assert self.steps == expected
        if not self.has_faults:
            self.check_tidy_after_gc()
            self.restart()

    def follow(self):
        step = self._some_step(*[max(self.steps)] * 3)
        since = self.random.choice([self.followed] * 3 + [0, step, self._some_step(), step + 1])
        wanted = self.versions[self.steps[step]][1]
        self.held = {name: self.held.get(name, tensor(0)) for name in wanted}
        tq.CheckpointManager(self.url).load(step, into=self.held, since=since)
        assert bits(self.held) == wanted
        self.followed = step

    def read_overtaken(self):
        """Two saves, with their retention, come between two of a reader's operations."""
        wanted, moment, seen = self.random.choice([None, self._some_step()]), Moment(), {}

        def overtake():
            for _ in range(2):
                seen.update({version: step for step, version in self.steps.items()})
                self.random.choice([self.save_next, self.save_again])()

        moment.arm(self.random.randrange(20), faults.pause(overtake))
        try:
            loaded = bits(self.manager(moment, "reader").load(wanted))
        except tq.AbortedError:
            assert wanted is not None
        except tq.NotFoundError:
            assert wanted not in (None, *self.steps)
        else:
            seen.update({version: step for step, version in self.steps.items()})
            assert loaded in [self.versions[v][1] for v, n in seen.items() if wanted in (None, n)]

    def _some_step(self, *others):
        return self.random.choice([*self.steps, *others])

    def _put_in_place(self, folder, version, step, expected):
        for taken in filter(tq.fs.exists, [self.folder(step), f"{self.folder(step)}.old"]):
            tq.fs.rmtree(taken)
        _move(folder, self.folder(step))
        self.versions[version], expected[step] = (step, self.versions[version][1]), version

    def _train(self):
        """Tensor a is frozen, b has long chains, c has short ones, and d and e do anything."""
        choice, seed = self.random.choice, len(self.versions)
        counts = {"b": 2, "c": choice([0, 150, 150]), "d": choice([0, 5, 3000, 3000])}
        if self.random.random() < 0.9:
            self.state = changed(self.state, seed, **counts)
        if self.random.random() < 0.2 and self.state.pop("e", None) is None:
            self.state["e"] = tensor(choice([0, 9]))

    def _save(self, step, save=None):
        def in_background(*arguments, **options):
            self.trainer.save_async(*arguments, **options)
            self.trainer.wait()

        self._train()
        metrics = self.metrics_for(step, self.state)
        save = save or self.random.choice([self.trainer.save, in_background])
        after = {**self.steps, step: metrics["version"]}
        kept = {n: after[n] for n in self._kept(after, step)}
        self._attempt(partial(save, step, self.state, metrics=metrics), kept, after)

    def _kept(self, versions, saved):
        if "keep" not in self.retention:
            return versions
        every = self.retention.get("keep_every")
        earlier = sorted(n for n in versions if n <= saved)
        kept = {*earlier[-self.retention["keep"] :], *(n for n in versions if n > saved)}
        if "best_metric" in self.retention:
            kept.add(min(earlier, key=lambda n: (versions[n] + 1) * 7 % 11))
        return kept | {n for n in earlier if every and n % every == 0}

    def _attempt(self, action, least, most):
        """Success leaves from `least` to `most`, and a fault may leave any step as it was."""
        before, moment, is_struck = self.steps, self.moment, False
        if self.has_faults and self.random.random() < 0.3:
            strike = self.random.choice([faults.death, faults.lost_request, faults.lost_reply])
            at, only = self.random.choice([(70, None), (10, faults.CHANGES)])
            moment.arm(self.random.randrange(at), strike, only)
            is_done, is_struck = succeeds(action), moment.has_struck
            moment.disarm()
            self.log.append((strike.__name__, is_struck))
            assert is_done or is_struck
        else:
            is_done = action() or True
        if moment.is_dead:
            self.restart()
        self.check()
        assert self.steps.items() <= most.items() | (before.items() if is_struck else set())
        assert self.steps.keys() >= least.keys() & before.keys()
        assert not is_done or self.steps.items() >= least.items()
        for folder, version in self.aside.items():
            assert bits(tq.load(folder)) == self.versions[version][1]
        if not self.has_faults:
            assert self.shared() == self.named()


def _move(source, target):
    if "://" not in source:
        os.rename(source, target)
        return
    for name in tq.fs.listdir(source):
        tq.fs.rename(f"{source}/{name}", f"{target}/{name}")
