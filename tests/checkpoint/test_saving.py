"""Real kills, at every rename of a save and at seeded moments within it."""

import itertools
import os
import random
import signal
import time

import pytest
import torch
from tensordict import TensorDict
from torchrl.checkpoint import Checkpoint

from tests.trainers.builders import make_env, plain_trainer, replay_buffer

pytestmark = pytest.mark.filterwarnings("ignore")


class Run:
    """A trainer whose weights all have the number of its last save."""

    def __init__(self, format, path):
        checkpoint = Checkpoint(format=format) if format in ("directory", "archive") else None
        (buffer := replay_buffer()).extend(make_env().rollout(2))
        self.path, self.trainer = path, plain_trainer(save_trainer_file=path, checkpoint=checkpoint, buffer=buffer)

    def save(self, number):
        for weight in self.trainer.loss_module.parameters():
            weight.data.fill_(number)
        self.trainer.collected_frames = number
        self.trainer.save_trainer(force_save=True)

    def loaded(self):
        assert self.path.exists(), "nothing is left"
        self.trainer.load_from_file(self.path)
        values = torch.cat([weight.flatten() for weight in self.trainer.loss_module.parameters()])
        assert values.unique().tolist() == [self.trainer.collected_frames], "a mix of two saves"
        return self.trainer.collected_frames


def in_a_child(work, kill_after=None):
    """Whether the child was killed before it was done."""
    if not (pid := os.fork()):
        try:
            work()
        finally:
            os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(pid, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def die_at(count, *functions):
    """Kill this process just before the call of one of these functions with that number."""
    calls = itertools.count()

    def deadly(function):
        return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else function(*a, **k)

    for owner, name in functions:
        setattr(owner, name, deadly(getattr(owner, name)))


def check_kills_at_every_step(format, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "memmap" if format == "memmap" else "torch")
    run = Run(format, tmp_path / "run")
    steps = [(os, "replace"), (os, "rename"), *([(TensorDict, "dumps")] if format == "memmap" else [])]
    for count in itertools.count():
        run.save(1)
        killed = in_a_child(lambda: (die_at(count, *steps), run.save(2)))  # noqa: B023
        assert run.loaded() in ((1, 2) if killed else (2,))
        if not killed:
            assert count > 0
            return


@pytest.mark.fixes("checkpoint.saving", match="nothing is left")
@pytest.mark.parametrize("format", ["directory", "archive"])
def test_a_checkpoint_killed_at_any_step(format, tmp_path, monkeypatch):
    check_kills_at_every_step(format, tmp_path, monkeypatch)


@pytest.mark.fixes("trainers.resume", match="a mix of two saves")
def test_a_memmap_save_killed_at_any_step(tmp_path, monkeypatch):
    check_kills_at_every_step("memmap", tmp_path, monkeypatch)


@pytest.mark.parametrize("format", ["directory", "archive", "torch", "memmap"])
def test_kills_at_seeded_moments(format, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "memmap" if format == "memmap" else "torch")
    Run(format, path := tmp_path / "run").save(1)

    def save_for_ever():
        run = Run(format, path)  # its own, since a killed process leaves the locks that it shares held
        for number in itertools.count(2):
            run.save(number)

    moments = random.Random(0)
    for _ in range(4):
        assert in_a_child(save_for_ever, moments.uniform(0.1, 0.3))
        assert Run(format, path).loaded() >= 1


def test_a_memmap_save_leaves_the_other_files_in_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "memmap")
    (tmp_path / "notes.txt").write_text("mine")
    run = Run("memmap", tmp_path)
    run.save(1), run.save(2)
    assert run.loaded() == 2 and (tmp_path / "notes.txt").exists() and not list(tmp_path.glob(".*"))
