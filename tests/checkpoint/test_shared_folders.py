"""Readers, other writers and other nodes in a checkpoint's folder, on file systems that are imitated here."""

import contextlib
import errno
import itertools
import json
import multiprocessing
import os
import socket
import time

import pytest
import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.checkpoint import Checkpoint, CheckpointRotation

import torchrl_devicefix
from tests.checkpoint.test_remains import Dumping, save_and_die
from tests.checkpoint.test_saving import Run, die_at, in_a_child

pytestmark = pytest.mark.filterwarnings("ignore")
FORK = multiprocessing.get_context("fork")


class Parts:
    """Like ``Run``: every value is the number of the save."""

    def __init__(self, format, path):
        self.path, self.layers = path, {name: torch.nn.Linear(1, 1) for name in "abc"}
        self.checkpoint = Checkpoint(format="archive" if format == "archive" else "directory", **self.layers)
        self.rotation = CheckpointRotation(path, keep_last=1) if format == "rotation" else None

    def save(self, number):
        for layer in self.layers.values():
            layer.bias.data.fill_(number)
        self.rotation.save(self.checkpoint, step=number) if self.rotation else self.checkpoint.save(self.path)

    def loaded(self):
        assert self.rotation or Checkpoint.is_checkpoint(self.path)
        self.rotation.load_latest(self.checkpoint) if self.rotation else self.checkpoint.load(self.path)
        (number,) = {layer.bias.item() for layer in self.layers.values()}
        return number


class Rows:
    def __init__(self, _, path):
        self.path = path

    def save(self, number):
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(4))
        buffer.extend(TensorDict({key: torch.full((4,), number) for key in "abc"}, [4]))
        buffer.dumps(self.path)

    def loaded(self):
        (buffer := data.ReplayBuffer(storage=data.LazyTensorStorage(4))).loads(self.path)
        (number,) = torch.cat(list(buffer[:].values())).unique().tolist()
        return number


@pytest.fixture(params=["directory", "archive", "rotation", "dump", "memmap", "torch"])
def make(request, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "memmap" if request.param == "memmap" else "torch")
    kind = {"dump": Rows, "memmap": Run, "torch": Run}.get(request.param, Parts)
    return lambda: kind(request.param, tmp_path / "run")


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def test_two_writers_and_a_reader(make, tmp_path):
    def write(first):
        run = make()
        for number in range(first, first + 16, 2):
            run.save(number)

    (reader := make()).save(1)
    writers = [FORK.Process(target=write, args=(first,)) for first in (2, 3)]
    [writer.start() for writer in writers]
    try:
        while any(writer.is_alive() for writer in writers):
            assert 1 <= reader.loaded() <= 17
    finally:
        [writer.join() for writer in writers]
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert reader.loaded() in (16, 17) and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("kind", [Parts, Rows])
def test_a_reader_leaves_a_killed_save_as_it_is_and_the_next_writer_tidies_up(kind, tmp_path):
    run, seen = kind("directory", tmp_path / "run"), []
    for count in itertools.count(0, 2):
        run.save(1)
        assert not list(tmp_path.rglob(".*"))
        if not in_a_child(lambda: (die_at(count, (os, "rename"), (os, "replace")), run.save(2))):  # noqa: B023
            break
        before = contents(tmp_path)
        seen.append(run.loaded())
        assert contents(tmp_path) == before
    assert seen == sorted(seen) and set(seen) == {1, 2}


@pytest.mark.fixes("checkpoint.loading", raises=ValueError, match="too many values")
def test_a_load_that_every_save_overtakes(tmp_path):
    writer, reader, numbers = Parts("", tmp_path / "run"), Parts("", tmp_path / "run"), itertools.count(1)
    writer.save(0)
    load = reader.layers["a"].load_state_dict
    reader.layers["a"].load_state_dict = lambda state: (load(state), writer.save(next(numbers)))
    assert reader.loaded() >= 0


def test_all_of_a_save_is_flushed_before_the_old_one_is_touched(make, tmp_path, monkeypatch):
    (run := make()).save(1)
    old, flushed, fsync = {file: file.stat().st_ino for file in tmp_path.rglob("*")}, set(), os.fsync

    def noting(descriptor):
        if all(file.exists() and file.stat().st_ino == inode for file, inode in old.items()):
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    run.save(2)
    assert {file.stat().st_ino for file in tmp_path.rglob("*") if file.is_file()} <= flushed


def test_a_failed_flush_keeps_the_old_save(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (run := Parts("", tmp_path / "run")).save(1)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        run.save(2)
    assert run.loaded() == 1


def test_files_that_nfs_keeps_stop_no_save_and_go_later(make, tmp_path, monkeypatch):
    def busy(name, *, dir_fd=None):
        if os.lstat(name, dir_fd=dir_fd).st_ino in held:
            raise OSError(errno.EBUSY, "Device or resource busy")
        unlink(name, dir_fd=dir_fd)

    (run := make()).save(1)
    with monkeypatch.context() as nfs, contextlib.ExitStack() as reader:
        files = [reader.enter_context(file.open("rb")) for file in tmp_path.rglob("*") if file.is_file()]
        held, unlink = {os.fstat(file.fileno()).st_ino for file in files}, os.unlink
        nfs.setattr(os, "unlink", busy)
        for number in (2, 3):
            run.save(number)
    assert run.loaded() == 3
    run.save(4)
    assert not list(tmp_path.rglob(".*"))


def test_another_nodes_remains_go_after_a_day(tmp_path, monkeypatch):
    with monkeypatch.context() as node:
        node.setattr(socket, "gethostname", lambda: "another node")
        save_and_die(tmp_path / "theirs")
    Checkpoint(part=Dumping()).save(tmp_path / "ours")
    assert len(list(tmp_path.glob(".*"))) == 1
    for entry in tmp_path.rglob("*"):
        os.utime(entry, (time.time() - 25 * 3600,) * 2)
    Checkpoint(part=Dumping()).save(tmp_path / "ours")
    assert os.listdir(tmp_path) == ["ours"]


@pytest.mark.fixes("checkpoint.saving")
def test_what_a_killed_rotation_left_is_removed(tmp_path):
    (run := Parts("rotation", tmp_path)).save(1)
    (tmp_path / f".checkpoint-000000000000.delete-{'a' * 32}" / "components").mkdir(parents=True)
    run.save(2)
    assert os.listdir(tmp_path) == ["checkpoint-000000000002"]


def test_a_save_that_release_0_2_did_not_finish(tmp_path):
    (run := Parts("", tmp_path / "run")).save(1)
    Parts("", tmp_path / "run" / ".ready").save(2)
    assert run.loaded() == 2
    run.save(3)
    assert run.loaded() == 3 and not list(tmp_path.rglob(".*"))


def test_a_dump_keeps_the_users_files_in_its_subfolders(tmp_path):
    (run := Rows("", tmp_path)).save(1)
    files = [tmp_path / name / "notes.txt" for name in ("storage", "sampler", "writer")]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    run.save(2)
    assert run.loaded() == 2 and all(file.read_text() == "mine" for file in files)


class Indexed(data.ListStorage):
    """It records the absolute path of each item."""

    def dumps(self, path):
        path.mkdir(exist_ok=True)
        for number, item in enumerate(self._storage):
            (path / f"{number}.txt").write_text(str(item))
            os.replace(path / f"{number}.txt", path / f"{number}.item")
        (path / "index.json").write_text(json.dumps([str(path / f"{number}.item") for number in range(len(self))]))

    def loads(self, path):
        self._storage = [int(open(file).read()) for file in json.loads((path / "index.json").read_text())]  # noqa: SIM115


class Named(Indexed):
    def loads(self, path):
        self._storage = [int(file.read_text()) for file in sorted(path.glob("*.item"))]


def dump_items(kind, folder, number):
    (buffer := data.ReplayBuffer(storage=kind(4))).extend([number] * 3)
    buffer.dumps(folder)


def load_items(kind, folder):
    (buffer := data.ReplayBuffer(storage=kind(4))).loads(folder)
    return buffer.storage._storage


def test_a_storage_that_records_its_own_paths(tmp_path):
    for number in (1, 2):
        dump_items(Indexed, tmp_path / "dump", number)
        assert load_items(Indexed, tmp_path / "dump") == [number] * 3


def test_a_kill_while_a_users_storage_writes_in_place(tmp_path):
    for count in itertools.count():
        dump_items(Named, tmp_path, 1)
        killed = in_a_child(lambda: (die_at(count, (os, "rename"), (os, "replace")), dump_items(Named, tmp_path, 2)))  # noqa: B023
        assert load_items(Named, tmp_path) in (([1] * 3, [2] * 3) if killed else ([2] * 3,))
        if not killed:
            return


def test_a_file_that_a_reader_has_open_on_windows(tmp_path, monkeypatch):
    (run := Parts("archive", tmp_path / "run")).save(1)
    replace, refusals = os.replace, [1, 2]

    def as_on_windows(source, target):
        if target == run.path and refusals:
            refusals.pop()
            raise type("InUse", (PermissionError,), {"winerror": 32})()
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    run.save(2)
    assert run.loaded() == 2 and not refusals


@pytest.mark.fixes("checkpoint.saving", raises=KeyError)
def test_the_manifest_names_the_plugin(tmp_path):
    versions = Checkpoint.manifest(Checkpoint(step=1).save(tmp_path / "run"))["versions"]
    assert versions["torchrl_devicefix"] == torchrl_devicefix.__version__
