import contextlib
import errno
import itertools
import os
import shutil
import signal
import sys

import pytest
import torch
from torchrl import data

from tests.data.builders import KINDS, advance, filled, flat, steps
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")


def loaded(name, folder):
    (buffer := KINDS[name]()).loads(folder)
    return advance(buffer, steps, 600, 1)


def killed_at(moment, work):
    """Whether a child that does the work was killed before that many of its operations on files."""
    if not (child := os.fork()):
        events = itertools.count()

        def hook(event, arguments):
            if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(events) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.fixes("buffers.atomic_dumps", raises=(AssertionError, ValueError))
def test_a_kill_leaves_the_earlier_dump_or_the_new_one(tmp_path):
    old, new = filled("epochs", 1), filled("epochs", 3, start=100)
    old.dumps(tmp_path / "old")
    new.dumps(tmp_path / "new")
    whole, outcomes = [loaded("epochs", tmp_path / name) for name in ("old", "new")], []
    for moment in itertools.count(0, 3):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(moment))
        if not killed_at(moment, lambda folder=folder: new.dumps(folder)):
            break
        outcomes.append(whole.index(loaded("epochs", folder)))
        new.dumps(folder)
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "new"))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.fixes("buffers.atomic_dumps")
def test_a_full_disk_leaves_the_earlier_dump(tmp_path):
    def no_space(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    filled(rounds=1).dumps(tmp_path)
    expected, files, new = loaded("uniform", tmp_path), set(tmp_path.rglob("*")), filled(start=100)
    new.writer.dumps = no_space
    with pytest.raises(OSError, match="No space"):
        new.dumps(tmp_path)
    assert loaded("uniform", tmp_path) == expected and set(tmp_path.rglob("*")) == files


def test_a_dump_replaces_all_of_the_last_one_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    filled("own generator").dumps(tmp_path)
    filled().dumps(tmp_path)
    assert not (tmp_path / "rng_state").exists() and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("inside", ["storage", "scratch"])
def test_a_storage_that_lives_in_the_dumps_folder(inside, tmp_path):
    def make():
        return data.ReplayBuffer(storage=data.LazyMemmapStorage(12, scratch_dir=tmp_path / inside, existsok=True))

    buffer = make()
    for start in (0, 5):
        buffer.extend(steps(start))
        buffer.dumps(tmp_path)
    assert (tmp_path / inside / "step.memmap").exists()
    (other := make()).loads(tmp_path)
    assert other[:]["step"].tolist() == list(range(10))


@pytest.mark.fixes("buffers.state")
def test_unused_rows_take_no_space(tmp_path):
    buffer = KINDS["memmap"](capacity=300_000)
    buffer.extend(steps(0))
    buffer.dumps(tmp_path)
    assert sum(file.stat().st_blocks * 512 for file in tmp_path.rglob("*")) < 300_000


@pytest.mark.parametrize("damage", ["halved", "missing"])
@pytest.mark.parametrize("name", ["prioritized", "epochs", "best", "generations", "tensor"])
def test_a_damaged_dump_raises_and_changes_nothing(name, damage, tmp_path):
    filled(name, start=500).dumps(good := tmp_path / "good")
    buffer, twin = filled(name), filled(name)
    for file in (file for file in good.rglob("*.*") if file.is_file()):
        if damage == "missing" and file.name in ("devicefix.pt", "prefetch.pkl", "structure.pt"):
            continue  # stock's dumps lack them
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2]) if damage == "halved" else file.unlink()
        with contextlib.suppress(Exception):
            buffer.loads(good)
            pytest.fail(f"it loaded although {file} was {damage}")
        file.write_bytes(content)
    assert advance(buffer, KINDS[name].batches, 15, 1) == advance(twin, KINDS[name].batches, 15, 1)


def test_what_a_kill_or_the_user_left_beside_a_dump_is_not_read(tmp_path):
    filled().dumps(tmp_path)
    expected = loaded("uniform", tmp_path)
    (tmp_path / ".stage").mkdir()
    (tmp_path / ".stage" / "meta.json").write_text('{"step": {"sha')
    assert loaded("uniform", tmp_path) == expected


def test_a_dump_that_stock_wrote_over_the_plugins(tmp_path):
    filled("slices", 3).dumps(tmp_path)
    with stock_torchrl():
        (saved := filled("slices", 4)).dumps(tmp_path)
    assert loaded("slices", tmp_path) == advance(saved, steps, 600, 1)


def test_a_folder_that_is_no_dump(tmp_path):
    with pytest.raises(FileNotFoundError, match="not the dump of a replay buffer"):
        filled().loads(tmp_path)


def test_rows_that_are_not_contiguous_and_of_another_type(tmp_path):
    images = torch.rand(6, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    data.ReplayBuffer(storage=data.TensorStorage(images)).dumps(tmp_path)
    (buffer := data.ReplayBuffer(storage=data.TensorStorage(torch.zeros_like(images).double()))).loads(tmp_path)
    assert flat(buffer[:]) == flat(images)
