"""What lies in and beside a checkpoint that the plugin did not write, or did not finish."""

import multiprocessing
import os
import signal

import pytest
from torchrl.checkpoint import Checkpoint


class Dumping:
    def __init__(self, during=lambda: None):
        self.during = during

    def dump(self, path):
        path.mkdir(exist_ok=True)
        (path / "meta.json").write_text("{}\n{}\n")
        self.during()

    def load(self, path):
        self.loaded = (path / "meta.json").read_text()


def save_and_die(path):
    dying = Checkpoint(part=Dumping(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    process = multiprocessing.get_context("fork").Process(target=dying.save, args=(path,))
    process.start()
    process.join()


@pytest.mark.fixes("checkpoint.saving")
def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    save_and_die(tmp_path / "first")
    Checkpoint(part=Dumping()).save(tmp_path / "second")
    assert os.listdir(tmp_path) == ["second"]


def test_a_save_that_is_under_way_keeps_its_files(tmp_path):
    def others():
        save_and_die(tmp_path / "slow")
        Checkpoint(part=Dumping()).save(tmp_path / "quick")

    Checkpoint(part=Dumping(others)).save(tmp_path / "slow")
    Checkpoint(part=(part := Dumping())).load(tmp_path / "slow")
    assert part.loaded == "{}\n{}\n"
