import contextlib
import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl import data
from torchrl.data.replay_buffers.samplers import prioritized

import torchrl_devicefix
from tests.data.builders import KINDS, advance, by_dumps, by_state_dict, filled, steps
from tests.stock import stock_torchrl
from torchrl_devicefix.data.trees import MinTree, SumTree

IS_COMPILED = prioritized.SumSegmentTreeFp32 is not None


def pairwise(leaves, combine):
    """The levels of a tree, from the root down."""
    return [leaves] if len(leaves) == 1 else [*pairwise(combine(leaves[::2], leaves[1::2]), combine), leaves]


def descend(levels, mass):
    slot = 0
    for level in levels[1:]:
        slot *= 2
        if mass > level[slot]:
            mass, slot = mass - level[slot], slot + 1
    return slot


@given(
    st.sampled_from([1, 2, 7, 64, 20_000]),
    st.sampled_from([np.float32, np.float64]),
    st.lists(st.sampled_from([1, 2, 50, 3000]), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_the_trees_equal_ones_that_are_built_whole(size, dtype, counts, seed):
    random, sums, minima = np.random.default_rng(seed), SumTree(size, dtype), MinTree(size, dtype)
    leaves = np.zeros(sums.capacity, dtype)
    for count in counts:
        slots, values = random.integers(size, size=count), random.lognormal(sigma=3, size=count).astype(dtype)
        sums[torch.from_numpy(slots)] = torch.from_numpy(values)
        minima[slots] = values
        for slot, value in zip(slots, values, strict=True):
            leaves[slot] = value
    levels, sums = pairwise(leaves, np.add), pickle.loads(pickle.dumps(sums))
    assert sums.query(0, size) == levels[0][0] and minima.query(0, size) == leaves[leaves > 0].min()
    left, right = sorted(random.choice(size + 1, 2, replace=False))
    assert sums.query(left, right) == pytest.approx(leaves[left:right].sum(dtype=np.float64), rel=1e-5)
    assert minima.query(left, right) == leaves[left:right].min(
        where=leaves[left:right] > 0, initial=np.finfo(dtype).max
    )
    masses = random.uniform(0, levels[0][0], 20)
    assert sums.scan_lower_bound(masses).tolist() == [descend(levels, dtype(mass)) for mass in masses]
    assert sums.scan_lower_bound(2 * float(levels[0][0])) == size


def test_a_slot_beyond_the_tree_is_refused():
    with pytest.raises(IndexError):
        SumTree(5, np.float32)[torch.tensor([1, 8])] = 1.0


@pytest.mark.parametrize("save", [by_state_dict, by_dumps])
def test_a_storage_that_rounds_its_size_up_past_the_samplers(save, tmp_path):
    def make():
        storage = data.LazyTensorStorage(9, ndim=2)
        return data.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, batch_size=50)

    (saved := make()).extend(torch.stack([steps(0), steps(5)]))
    save(saved, tmp_path)(loaded := make())
    assert loaded.sampler._sum_tree[9] == 1


@pytest.mark.skipif(IS_COMPILED, reason="needs a torch for which torchrl's trees do not import")
@pytest.mark.fixes("buffers.segment_trees", raises=RuntimeError, match="not available")
def test_samples_follow_the_priorities():
    buffer = data.PrioritizedReplayBuffer(alpha=1, beta=1, storage=data.LazyTensorStorage(9), batch_size=4000)
    buffer.update_priority(buffer.extend(torch.arange(3)), torch.tensor([1.0, 0, 3]))
    np.random.seed(0)
    assert (copy.deepcopy(buffer).sample().bincount() / 4000).tolist() == pytest.approx([0.25, 0, 0.75], abs=0.03)


@pytest.mark.skipif(not IS_COMPILED, reason="needs torchrl's compiled trees")
@pytest.mark.parametrize("name", ["prioritized", "prioritized slices", "own generator"])
def test_the_trees_draw_what_the_compiled_ones_do(name):
    compiled, ours = KINDS[name](), KINDS[name]()
    ours.sampler._sum_tree, ours.sampler._min_tree = SumTree(12, np.float32), MinTree(12, np.float32)
    assert advance(ours, steps, 0, 9) == advance(compiled, steps, 0, 9)


@pytest.mark.skipif(not IS_COMPILED, reason="needs torchrl's compiled trees")
def test_stock_and_the_plugin_read_each_others_dumps(tmp_path):
    for saving, loading in itertools.permutations((stock_torchrl, contextlib.nullcontext)):
        with saving():
            load = by_dumps(saved := filled("prioritized", 2), tmp_path)
        with loading():
            load(buffer := KINDS["prioritized"]())
        assert advance(buffer, steps, 10, 2) == advance(saved, steps, 10, 2)


def test_a_state_that_holds_trees_as_stocks_does():
    saved, buffer = filled("prioritized"), KINDS["prioritized"]()
    state = saved.state_dict()
    state["_sampler"] |= {name: copy.deepcopy(getattr(saved.sampler, name)) for name in ("_sum_tree", "_min_tree")}
    buffer.load_state_dict(state)
    assert advance(buffer, steps, 15, 1) == advance(saved, steps, 15, 1)


@pytest.mark.fixes("buffers.prioritized_devices", raises=RuntimeError, match="device")
@pytest.mark.parametrize("options", [{}, {"strict_length": False}])
def test_prioritized_slices_on_a_device(accelerator, options):
    def samples(device):
        sampler = data.PrioritizedSliceSampler(12, 0.7, 0.5, slice_len=2, **options)
        buffer = KINDS["uniform"](device, sampler=sampler)
        buffer.extend(steps(0, 10))
        np.random.seed(0)
        batch = buffer.sample(40)
        return batch["step"].tolist(), batch["next", "done"].tolist()

    if not any(fix.state == "active" for fix in torchrl_devicefix.status()):
        torchrl_devicefix.patch(only="buffers.segment_trees")  # or stock could not even build it
    assert samples(accelerator) == samples("cpu")
