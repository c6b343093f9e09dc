import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl import data
from torchrl.checkpoint import Checkpoint
from torchrl.data.llm import TopKRewardSelector
from torchrl.data.replay_buffers import scheduler

from tests.data.builders import (
    BATCH,
    KINDS,
    advance,
    by_archive,
    by_dumps,
    by_held_rows,
    by_state_dict,
    filled,
    flat,
    steps,
)
from tests.processes import run_code
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
WAYS = [by_state_dict, by_dumps]


def check_goes_on(name, save, folder, rounds, saved_on="cpu", loaded_on="cpu"):
    make, batches = KINDS[name], KINDS[name].batches
    unbroken = filled(name, rounds, device=saved_on)
    load = save(unbroken, folder)
    expected = advance(unbroken, batches, rounds * BATCH, 2)
    for buffer in (make(loaded_on), filled(name, 3, start=501, device=loaded_on)):
        load(buffer)
        assert advance(buffer, batches, rounds * BATCH, 2) == expected
    return buffer


@pytest.mark.parametrize("save", WAYS)
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_goes_on_empty_part_full_and_wrapped_round(name, save, tmp_path):
    for rounds in (3, 1, 0):
        check_goes_on(name, save, tmp_path, rounds)


@pytest.mark.fixes("buffers.state", raises=Exception)
@pytest.mark.parametrize("save", WAYS)
@pytest.mark.parametrize("name", ["slices", "multi-step", "list of anything", "pytree"])
def test_what_stock_loses(name, save, tmp_path):
    check_goes_on(name, save, tmp_path, 3)


@pytest.mark.parametrize("name", ["memmap", "two dimensions", "pytree", "tensorclass", "text", "ragged"])
def test_only_the_held_rows_are_enough(name, tmp_path):
    for rounds in (0, 1):
        check_goes_on(name, by_held_rows, tmp_path, rounds)


@pytest.mark.parametrize("name", ["prioritized n-step", "compressed", "list", "ensemble"])
def test_an_archive(name, tmp_path):
    check_goes_on(name, by_archive, tmp_path, 3)


@pytest.mark.parametrize("save", WAYS)
@pytest.mark.parametrize("name", ["prioritized n-step", "prioritized slices", "prefetching", "own generator"])
def test_another_device(name, save, accelerator, tmp_path):
    for saved_on, loaded_on in ((accelerator, torch.device("cpu")), ("cpu", accelerator)):
        buffer = check_goes_on(name, save, tmp_path, 3, saved_on, loaded_on)
        assert buffer.sample()["step"].device == loaded_on


@pytest.mark.parametrize("save", WAYS)
@pytest.mark.parametrize("name", ["tensor", "list", "compressed", "epochs of slices", "consuming", "generations"])
def test_a_buffer_keeps_its_device(name, save, accelerator, tmp_path):
    for saved_on, loaded_on in ((accelerator, torch.device("cpu")), ("cpu", accelerator)):
        saved, buffer = KINDS[name](saved_on), KINDS[name](loaded_on)
        advance(saved, lambda start, device=saved_on: KINDS[name].batches(start).to(device), 0, 3)
        save(saved, tmp_path)(buffer)
        assert flat(buffer[:]) == flat(saved[:])
        batch = buffer.sample()
        assert (batch if name == "tensor" else batch["step"]).device == loaded_on


@pytest.mark.parametrize("save", WAYS)
def test_held_back_steps_join_the_next_batch_on_its_device(save, accelerator, tmp_path):
    unbroken, resumed = (KINDS["prioritized n-step"](accelerator) for _ in range(2))
    unbroken.extend(steps(0).to(accelerator))
    save(unbroken, tmp_path)(resumed)
    for buffer in (unbroken, resumed):
        buffer.extend(steps(5).to(accelerator))
    assert flat(resumed[:]) == flat(unbroken[:])


def test_a_dump_loads_in_a_process_without_the_device_or_the_trainers(sim, tmp_path):
    buffer = KINDS["multi-step"](sim, prefetch=1)
    buffer.extend(steps(0).to(sim))
    buffer.sample()
    buffer.dumps(tmp_path)
    code = f"""
        import sys, torchrl_devicefix
        from tests.data.builders import KINDS, steps
        buffer = KINDS["multi-step"](prefetch=1)
        buffer.loads({str(tmp_path)!r})
        buffer.extend(steps(5))
        assert "torchrl.trainers" not in sys.modules
        print(buffer[:]["step"].tolist(), buffer.sample()["step"].tolist())
    """
    assert f"{list(range(8))} {buffer.sample()['step'].tolist()}" in run_code(code).stdout


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 12), st.booleans(), st.sampled_from(WAYS)), min_size=1, max_size=4))
def test_a_buffer_that_is_handed_on_again_and_again(tmp_path_factory, operations):
    make, folder = KINDS["prioritized n-step"], tmp_path_factory.mktemp("relay")
    unbroken, relayed, spare, start = make(), make(), make(), 0
    for count, into_used, save in operations:
        relayed, spare = (spare if into_used else make()), relayed
        save(spare, folder)(relayed)
        for buffer in (unbroken, relayed):
            buffer.extend(steps(start, count))
        start += count
    assert advance(relayed, steps, start, 1) == advance(unbroken, steps, start, 1)


@pytest.mark.parametrize("save", WAYS)
@pytest.mark.parametrize("name", ["uniform", "memmap", "tensor", "epochs", "streaming", "consuming", "compressed"])
def test_stock_and_the_plugin_agree_and_read_each_other(name, save, tmp_path):
    batches = KINDS[name].batches
    with stock_torchrl():
        theirs = filled(name, 2)
        load_theirs = save(theirs, tmp_path)
        expected = advance(theirs, batches, 10, 2)
    load_theirs(buffer := KINDS[name]())
    assert advance(buffer, batches, 10, 2) == expected
    load_ours = save(ours := filled(name, 2), tmp_path)
    assert advance(ours, batches, 10, 2) == expected
    with stock_torchrl():
        load_ours(buffer := filled(name, 1, start=500))
        assert advance(buffer, batches, 10, 2) == expected


def test_the_seam_is_found_in_a_state_from_stock():
    with stock_torchrl():
        saved = filled("slices")
        state = saved.state_dict()
    (buffer := KINDS["slices"]()).load_state_dict(state)
    assert advance(buffer, steps, 15, 1) == advance(saved, steps, 15, 1)


@pytest.mark.parametrize("checkpointer", [data.FlatStorageCheckpointer, data.NestedStorageCheckpointer])
def test_a_checkpointer_with_hooks(checkpointer, tmp_path):
    def batches(start):
        return steps(start).select("observation", "next")

    def make():
        return data.ReplayBuffer(storage=data.LazyTensorStorage(12), batch_size=4, checkpointer=checkpointer())

    buffers = [make() for _ in range(3)]
    advance(buffers[0], batches, 0, 3)
    for saved, loaded in itertools.pairwise(buffers):
        by_dumps(saved, tmp_path)(loaded)
    assert torch.equal(buffers[2][:]["next", "observation"], buffers[0][:]["next", "observation"])


@pytest.mark.fixes("buffers.state")
@pytest.mark.parametrize("save", WAYS)
def test_trajectories_that_wait_for_their_group(save, tmp_path):
    def turn(reward):
        after = {"reward": torch.full((1, 1, 1), reward), "done": torch.ones(1, 1, dtype=torch.bool)}
        return TensorDict({"text": {"prompt": "question"}, "next": after}, [1])

    def make():
        return data.ReplayBuffer(storage=data.LazyTensorStorage(9), transform=TopKRewardSelector(2, 1, verbose=False))

    saved, loaded = make(), make()
    for reward in (2.0, 5.0):
        saved.extend(turn(reward))
    save(saved, tmp_path)(loaded)
    loaded.extend(turn(1.0))
    assert loaded[:]["next", "reward"].flatten().tolist() == [5, 5]


def test_an_offline_to_online_buffer_in_a_checkpoint(tmp_path):
    make = functools.partial(data.OfflineToOnlineReplayBuffer, filled(), online_capacity=8, batch_size=4)
    saved, loaded = make(), make()
    saved.extend(steps(100))
    saved.anneal(1, 2)
    by_archive(saved, tmp_path)(loaded)
    assert flat(loaded.online_buffer[:]) == flat(steps(100)) and loaded.offline_fraction == 0.25


def test_schedulers_of_a_samplers_parameters(tmp_path):
    def make():
        buffer = filled("prioritized", 1)
        alpha = scheduler.StepScheduler(buffer, "alpha", gamma=0.9)
        beta = scheduler.LambdaScheduler(buffer, "beta", lambda step: 1 + step / 10)
        return buffer, scheduler.SchedulerList([alpha, beta])

    (saved, schedule), (loaded, loaded_schedule) = make(), make()
    schedule.step()
    Checkpoint(schedule=schedule).save(tmp_path / "run")
    Checkpoint(schedule=loaded_schedule).load(tmp_path / "run")
    by_state_dict(saved, tmp_path)(loaded)
    schedule.step()
    loaded_schedule.step()
    assert loaded.sampler.beta == pytest.approx(0.6)
    assert advance(loaded, steps, 5, 1) == advance(saved, steps, 5, 1)
