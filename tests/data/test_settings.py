"""A load keeps what the loading buffer was given, and changes nothing if it fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchrl import data

from tests.data.builders import KINDS, advance, by_archive, by_dumps, by_state_dict, filled, flat, steps
from torchrl_devicefix.state.transaction import transaction

pytestmark = pytest.mark.filterwarnings("ignore")
each_way = pytest.mark.parametrize("save", [by_state_dict, by_dumps])


def held(buffer):
    return [int(buffer.storage[slot]["step"]) for slot in range(len(buffer.storage))]


@pytest.mark.fixes("buffers.state")
@each_way
def test_the_batch_size(save, tmp_path):
    load = save(filled("epochs"), tmp_path)
    own, unset = (KINDS["epochs"](batch_size=size) for size in (2, None))
    load(own)
    load(unset)
    assert (len(own.sample()), len(unset.sample())) == (2, 4)


@each_way
def test_batches_that_were_drawn_ahead_at_another_size_are_dropped(save, tmp_path):
    save(filled("prefetching"), tmp_path)(buffer := KINDS["prefetching"](batch_size=2, prefetch=3))
    assert len(buffer.sample()) == 2


@each_way
@pytest.mark.parametrize(
    "name",
    [
        "uniform",
        "memmap",
        "list",
        "compressed",
        "slices",
        "streaming",
        "epochs",
        "groups",
        "generations",
        "epochs of slices",
    ],
)
def test_a_ring_is_unrolled_into_a_larger_storage(name, save, tmp_path):
    save(filled(name), tmp_path)(buffer := KINDS[name](capacity=20))
    assert held(buffer) == list(range(3, 15))
    advance(buffer, KINDS[name].batches, 15, 2)
    assert held(buffer) == [23, 24, *range(5, 23)]
    assert name == "compressed" or [int(buffer.storage[slot]["index"]) for slot in range(20)] == list(range(20))


@each_way
@pytest.mark.parametrize("name", ["prioritized", "priorities beside"])
def test_priorities_follow_their_rows(name, save, tmp_path):
    saved = filled(name)
    saved.update_priority(torch.arange(12), (saved[:]["step"] == 13) * 1e3)
    save(saved, tmp_path)(buffer := KINDS[name](capacity=20))
    assert set(buffer.sample(30)["step"].tolist()) == {13}
    buffer.extend(steps(15, 1))
    assert set(buffer.sample(30)["step"].tolist()) == {13, 15}


@each_way
def test_consumed_rows_stay_consumed_in_a_larger_storage(save, tmp_path):
    saved = KINDS["consuming"](consume_after_n_samples=1)
    for start in (0, 5, 10):
        saved.extend(steps(start))
    consumed = saved.sample()["step"].tolist()
    save(saved, tmp_path)(buffer := KINDS["consuming"](capacity=20, consume_after_n_samples=1))
    assert sorted(buffer.sample(20)["step"].tolist() + consumed) == list(range(3, 15))


@each_way
@pytest.mark.parametrize("name", ["uniform", "prioritized", "list", "best"])
def test_a_smaller_storage_that_the_rows_fit(name, save, tmp_path):
    save(filled(name, 1), tmp_path)(buffer := KINDS[name](capacity=5))
    advance(buffer, lambda start: steps(start, 1), 5, 1)
    assert held(buffer) == [5, 1, 2, 3, 4]


@each_way
@pytest.mark.parametrize(
    "own", ["uniform", "prioritized", "epochs", "streaming", "consuming", "groups", "list", "memmap"]
)
def test_another_sampler_or_storage(own, save, tmp_path):
    for name in ("prioritized slices", "list"):
        save(saved := filled(name), tmp_path)(buffer := filled(own, 1, start=500))
        assert held(buffer) == held(saved)
        assert set(buffer.sample()["step"].tolist()) <= set(held(saved))


def misfits(save, folder):
    wide = KINDS["prioritized n-step"]()
    wide.extend(steps(0).set("observation", torch.zeros(5, 2)))
    other_keys = KINDS["prioritized n-step"]()
    other_keys.extend(steps(0).rename_key_("group", "team"))
    for saved, cause in [
        (filled("prioritized n-step", 4, capacity=30), "holds 18 rows, and this storage has room for 12"),
        (wide, r"'observation' has the shape \[12, 2\]"),
        (other_keys, "holds .*'team'"),
        (filled("two dimensions"), "ndim=2"),
        (filled("ensemble"), "2 buffers in an ensemble"),
    ]:
        yield save(saved, folder), cause


@each_way
def test_data_that_does_not_fit_raises_and_changes_nothing(save, tmp_path):
    buffer, twin = (filled("prioritized n-step", start=500) for _ in range(2))
    for load, cause in misfits(save, tmp_path):
        with pytest.raises(ValueError, match=cause):
            load(buffer)
    assert advance(buffer, steps, 515, 2) == advance(twin, steps, 515, 2)


@pytest.mark.parametrize("rounds", [0, 3])
@pytest.mark.parametrize("name", KINDS)
def test_a_later_failure_undoes_the_load(name, rounds, tmp_path):
    load = (by_dumps if rounds else by_state_dict)(filled(name, 1, start=500), tmp_path)
    buffer, twin = (filled(name, rounds) for _ in range(2))
    with pytest.raises(ZeroDivisionError), transaction():
        load(buffer)
        raise ZeroDivisionError
    assert advance(buffer, KINDS[name].batches, 15, 1) == advance(twin, KINDS[name].batches, 15, 1)


class OwnFormat(data.TensorStorageCheckpointer):
    def loads(self, storage, path):
        storage._storage["step"].zero_()


@pytest.mark.parametrize("checkpointer", [data.FlatStorageCheckpointer, OwnFormat])
def test_rows_that_other_code_has_overwritten_come_back(checkpointer, tmp_path):
    saved, buffer = (data.ReplayBuffer(storage=data.LazyTensorStorage(5), checkpointer=checkpointer()) for _ in "ab")
    saved.extend(steps(500))
    buffer.extend(steps(0))
    saved.dumps(tmp_path)
    with pytest.raises(ZeroDivisionError), transaction():
        buffer.loads(tmp_path)
        assert held(buffer) != list(range(5))
        raise ZeroDivisionError
    assert flat(buffer[:]) == flat(steps(0))


def test_an_archive_that_is_gone_before_the_transaction_ends(tmp_path):
    load, buffer = by_archive(saved := filled(), tmp_path), filled(start=500)
    with transaction():
        load(buffer)
    assert flat(buffer[:]) == flat(saved[:])


def test_a_load_wakes_a_thread_that_waits_for_data():
    buffer, state = KINDS["uniform"](), filled().state_dict()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(buffer.sample, wait=True, timeout=20)
        buffer.load_state_dict(state)
        assert set(waiting.result()["step"].tolist()) <= set(range(3, 15))


def test_a_state_that_is_incomplete_or_no_state():
    buffer, state = filled("prioritized"), filled("prioritized", start=500).state_dict()
    before = flat(buffer[:])
    with pytest.raises(TypeError, match="is a dict, but got a list"):
        buffer.load_state_dict([])
    with pytest.raises(KeyError, match="lacks '_writer'"):
        buffer.load_state_dict({key: value for key, value in state.items() if key != "_writer"})
    with pytest.raises(KeyError, match="_sum_tree"):
        buffer.load_state_dict({**state, "_sampler": {}})
    with pytest.raises(ValueError, match="format version 9"):
        buffer.load_state_dict({**state, "devicefix": {**state["devicefix"], "version": 9}})
    assert flat(buffer[:]) == before


def on_disk(folder, **options):
    return data.TensorDictReplayBuffer(storage=data.LazyMemmapStorage(12, scratch_dir=folder, **options), batch_size=4)


@pytest.mark.fixes("buffers.state")
def test_the_rows_go_to_the_scratch_dir(tmp_path):
    on_disk(tmp_path).load_state_dict(filled().state_dict())
    assert (tmp_path / "step.memmap").exists()


def test_the_files_of_another_storage_are_left_alone(tmp_path):
    (other := on_disk(tmp_path)).extend(steps(500))
    with pytest.warns(UserWarning, match="holds the files of another storage"):
        (buffer := on_disk(tmp_path)).load_state_dict(filled(rounds=1).state_dict())
    assert (held(other)[0], held(buffer)[0]) == (500, 0)


def test_a_failed_load_leaves_no_files_in_the_way_of_the_first_write(tmp_path):
    buffer = on_disk(tmp_path)
    with pytest.raises(KeyError):
        buffer.load_state_dict({**filled().state_dict(), "_writer": {}})
    buffer.extend(steps(0))
    assert held(buffer) == list(range(5))
