"""Users' own parts and edits work as on stock, and a load that stops half way leaves the rows as they were."""

import json
import multiprocessing
import shutil
from types import SimpleNamespace

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl import data

from tests.stock import stock_torchrl
from torchrl_devicefix.data import raw_files, row_backups
from torchrl_devicefix.state.transaction import transaction


def filled(start, storage=data.LazyTensorStorage, **options):
    buffer, steps = data.ReplayBuffer(storage=storage(8), **options), torch.arange(start, start + 4)
    buffer.extend(TensorDict({"a": steps, "b": -steps, "text": NonTensorStack(*map(str, steps.tolist()))}, [4]))
    return buffer


def contents(buffer):
    return {key: value.tolist() for key, value in buffer[:].items()}


def as_on_stock(program, folder):
    (folder / "stock").mkdir(), (folder / "plugin").mkdir()
    with stock_torchrl():
        expected = program(folder / "stock")
    assert program(folder / "plugin") == expected
    return expected


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_load_that_stops_between_two_entries_leaves_the_rows(error, tmp_path, monkeypatch):
    filled(0).dumps(tmp_path)
    used, read, calls = filled(10), raw_files.read_rows, []

    def failing(*arguments):
        read(*arguments)
        if calls:
            raise error
        calls.append(1)

    monkeypatch.setattr(raw_files, "read_rows", failing)
    with pytest.raises(error):
        used.loads(tmp_path)
    assert contents(used) == contents(filled(10))


@pytest.mark.fixes("buffers.state")
def test_a_failure_after_the_rows_takes_back_tensors_and_text():
    used, state = filled(10), filled(0).state_dict()
    with pytest.raises(KeyError):
        used.load_state_dict({**state, "_writer": {}})
    assert contents(used) == contents(filled(10))


@pytest.mark.parametrize("rows", [1, 5])
def test_a_failure_takes_back_rows_that_two_threads_backed_up(rows):
    used, other = (data.ReplayBuffer(storage=data.LazyTensorStorage(8)) for _ in range(2))
    before = TensorDict({"large": torch.rand(rows, 1 << 20), "small": torch.rand(rows)}, [rows])
    used.extend(before)
    other.extend(before + 1)
    with pytest.raises(KeyError):
        used.load_state_dict({**other.state_dict(), "_writer": {}})
    assert (used[:] == before).all()


def test_without_room_for_a_backup_the_rows_are_written_last(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    used, state = filled(10), filled(0).state_dict()
    with pytest.warns(UserWarning, match="without a backup"), pytest.raises(KeyError):
        used.load_state_dict({**state, "_writer": {}})
    assert contents(used) == contents(filled(10))
    with pytest.warns(UserWarning, match="without a backup"):
        used.load_state_dict(state)
    assert contents(used) == contents(filled(0))


def test_a_subclass_sees_the_loaded_rows_and_a_load_is_one_revision(tmp_path):
    class Summing(data.LazyTensorStorage):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.total = int(self[:]["a"].sum())

    def program(_):
        used = filled(10, Summing)
        used.load_state_dict(filled(0).state_dict())
        return used.storage.total, used.storage._mutation_revision

    assert as_on_stock(program, tmp_path) == (6, 2)


def test_edits_of_stocks_entries_are_loaded(tmp_path):
    def program(_):
        state, new = filled(0).state_dict(), data.ReplayBuffer(storage=data.LazyTensorStorage(8))
        entries = state["_storage"]["_storage"]
        entries.update(a=entries["a"] + 100, renamed=entries.pop("b"))
        new.load_state_dict(state)
        return {key: value for key, value in contents(new).items() if key != "text"}

    assert as_on_stock(program, tmp_path) == {"a": [100, 101, 102, 103], "renamed": [0, -1, -2, -3]}


def test_a_name_with_a_dot_loads_into_a_used_buffer(tmp_path):
    def program(_):
        saved, used = (data.ReplayBuffer(storage=data.LazyTensorStorage(2)) for _ in range(2))
        for value, buffer in enumerate((used, saved)):
            buffer.add(TensorDict({"arm.angle": value}))
        used.load_state_dict(saved.state_dict())
        return list(contents(used))

    assert as_on_stock(program, tmp_path) == ["arm.angle"]


def test_a_writer_that_adds_to_its_own_files(tmp_path):
    class Logging(data.RoundRobinWriter):
        def dumps(self, path):
            path.mkdir(exist_ok=True)
            with (path / "metadata.json").open("a") as file:
                print(json.dumps([self._cursor]), file=file)

        def loads(self, path):
            self.history = (path / "metadata.json").read_text().split()

    def program(folder):
        buffer = filled(0, writer=Logging())
        buffer.dumps(folder), buffer.dumps(folder), buffer.loads(folder)
        return buffer.writer.history

    assert as_on_stock(program, tmp_path) == ["[4]", "[4]"]


def test_a_storage_folder_that_is_a_link_stays_one(tmp_path):
    def program(folder):
        (folder / "large_disk").mkdir()
        (folder / "storage").symlink_to(folder / "large_disk")
        filled(0).dumps(folder)
        return (folder / "storage").is_symlink(), (folder / "large_disk" / "a.memmap").exists()

    assert as_on_stock(program, tmp_path) == (True, True)


def test_an_entry_that_refuses_to_be_pickled_has_a_state_dict():
    buffer = data.ReplayBuffer(storage=data.ListStorage(2))
    buffer.add({"lock": (lock := multiprocessing.Lock())})
    buffer.load_state_dict(buffer.state_dict())
    assert buffer.storage[0]["lock"] is lock


@pytest.mark.fixes("buffers.state")
def test_the_dump_of_a_store_finds_its_rows_on_the_loading_buffers_server(tmp_path, monkeypatch):
    monkeypatch.setattr("torchrl.data.replay_buffers.storages.store._has_store", True)
    monkeypatch.setattr("tensordict.store.TensorDictStore.from_store", lambda **asked: asked)
    saved, new = (data.replay_buffers.StoreStorage(8, port=port) for port in (1, 2))
    saved._storage, saved._len, saved.initialized = SimpleNamespace(_td_id="rows"), 3, True
    saved.dumps(tmp_path)
    new.loads(tmp_path)
    assert len(new) == 3
    assert (new._storage["td_id"], new._storage["port"]) == ("rows", 2)


@pytest.mark.fixes("buffers.state")
def test_entries_that_were_copied_into_a_plain_dict_load():
    saved, used = (data.ReplayBuffer(storage=data.LazyTensorStorage(2)) for _ in range(2))
    for value, buffer in enumerate((used, saved)):
        buffer.add(TensorDict({"next": {"a": value}}))
    state = saved.storage.state_dict()
    used.storage.load_state_dict({**state, "_storage": dict(state["_storage"])})
    assert used[:]["next", "a"].tolist() == [1]


@pytest.mark.parametrize("is_exiting", [False, True])
def test_large_rows_are_backed_up_even_after_the_main_thread_has_ended(is_exiting, tmp_path, monkeypatch):
    filled(0).dumps(tmp_path)
    used = filled(10)
    monkeypatch.setattr(row_backups, "_WORTH_THREADS", 0)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", is_exiting)
    with pytest.raises(KeyError), transaction():
        used.loads(tmp_path)
        assert contents(used) == contents(filled(0))
        raise KeyError
    assert contents(used) == contents(filled(10))


def test_a_storage_is_dumped_into_the_files_that_are_there(tmp_path):
    def program(folder):
        filled(0).storage.dumps(folder)
        mapped = TensorDict.load_memmap(folder)["a"]
        (folder / "a.memmap").chmod(0o600)
        filled(10).storage.dumps(folder)
        return mapped[:4].tolist(), (folder / "a.memmap").stat().st_mode

    as_on_stock(program, tmp_path)
