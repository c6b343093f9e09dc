import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, TensorDictBase
from torchrl import data
from torchrl.data.replay_buffers.replay_buffers import base

from tests.data.builders import KINDS, filled, steps
from tests.stock import stock_torchrl
from torchrl_devicefix import patch
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.swap.switchboard import select, selection

FIX = "buffers.fast_sample"


def described(value):
    """All that can be seen of a batch."""
    if type(value) is TensorDict:
        facts = value.batch_size, value.device, value.names, value.is_locked, value.is_shared(), value.is_memmap()
        return facts, [(key, described(entry)) for key, entry in value.items()]
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.device, value.shape, value.stride(), value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, described(entry)) for key, entry in value.items()]
    if isinstance(value, tuple | list):
        return type(value), [described(entry) for entry in value]
    return type(value), repr(value)


def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = described(call())
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            result = type(error), str(error)
    return result, [str(warning.message) for warning in caught], torch.rand(()).item(), np.random.rand()


def with_and_without(run):
    """Prioritized samplers need other fixes where torchrl's compiled trees do not import."""
    results, before = [], selection()
    for skipped in ([], [FIX]):
        patch(skip=skipped)
        torch.manual_seed(0)
        np.random.seed(0)
        results.append(run())
    select(before)
    return results


@pytest.mark.fixes(FIX)
@pytest.mark.parametrize("name", ["uniform", "memmap", "epochs", "slices", "two dimensions", "multi-step"])
def test_a_sample_needs_none_of_tensordicts_indexing(name):
    buffer = filled(name)
    index = buffer.sample(return_info=True)[1]["index"]
    indexing = TensorDictBase._index_tensordict
    with mock.patch.object(TensorDictBase, "_index_tensordict", autospec=True, side_effect=indexing) as spy:
        buffer.storage.get(index)
    assert not spy.called


@pytest.mark.parametrize("name", sorted(set(KINDS) - {"remote"}))
def test_every_kind_of_buffer_gives_the_same_batches(name):
    def run():
        buffer = filled(name, rounds=2)
        return [outcome(lambda: buffer.sample(return_info=True)), outcome(buffer.sample)]

    ours, theirs = with_and_without(run)
    assert ours == theirs


REQUESTS = [((), {}), ((4,), {}), ((3,), {}), ((None, True), {}), ((), {"batch_size": 4, "return_info": True})]
REQUESTS += [((0,), {}), ((), {"include_info": False}), ((), {"size": 4}), ((4.0,), {})]
OPERATIONS = st.one_of(
    st.sampled_from(REQUESTS), st.sampled_from(["extend", "extend", "empty", "iterate", "transform"])
)


@settings(max_examples=40)
@given(
    st.sampled_from(["uniform", "epochs", "prioritized", "own generator", "tensor"]),
    st.sampled_from([4, None]),
    st.lists(OPERATIONS, max_size=10),
)
def test_sequences_of_calls_give_the_same_results_and_counts(name, batch_size, operations):
    def run():
        buffer, seen = KINDS[name](batch_size=batch_size), []
        calls = {
            "extend": lambda: buffer.extend(KINDS[name].batches(len(seen))),
            "empty": buffer.empty,
            "iterate": lambda: [batch for _, batch in zip(range(4), buffer, strict=False)],
            "transform": lambda: buffer.append_transform(lambda batch: batch[:2]) and None,
        }
        for own in ["extend", *operations, REQUESTS[1]]:
            seen.append(outcome(calls[own] if type(own) is str else lambda own=own: buffer.sample(*own[0], **own[1])))
        return seen, buffer._sample_call_count_value, buffer._sampled_item_count_value

    ours, theirs = with_and_without(run)
    assert ours == theirs


def unusual_rows():
    count = torch.arange(60.0)
    entries = {
        "channels last": count.view(5, 2, 3, 2).permute(0, 3, 1, 2),
        "columns": count.view(12, 5).T,
        "expanded": count[:2].expand(5, 2),
        "trained": count[:5].clone().requires_grad_(),
        "one column": count[:5].view(1, 5).T,
        "no elements": torch.zeros(5, 0),
        "agents": TensorDict({"position": count.view(5, 4, 3), "nothing": {}}, [5, 4]),
    }
    return TensorDict(entries, [5])


ROWS = {
    "unusual": unusual_rows,
    "named": lambda: steps(0).refine_names("time"),
    "named within": lambda: steps(0).set("agents", TensorDict({}, [5, 2], names=[None, "agent"])),
    "locked": lambda: steps(0).lock_(),
    "shared": lambda: steps(0).share_memory_(),
    "unsigned": lambda: steps(0).set("count", torch.ones(5, dtype=torch.uint16)),
    "text": lambda: steps(0).set_non_tensor("label", "text"),
}
INDICES = [[0, 2, 2], [-1, 0], [3], [5], [], [[0, 1]], [True, False, True], [1] * 40, [*[1] * 40, 3], [*[1] * 40, -2]]
INDICES += [[1]]


@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("name", ROWS)
def test_any_index_reads_what_it_does_on_stock(name, length):
    storage = data.TensorStorage(ROWS[name](), device="auto")
    storage._len = length
    indices = [torch.tensor(own, dtype=None if own else torch.int64) for own in INDICES]
    indices += [
        torch.arange(3)[::2],
        torch.tensor([1]).expand(3),
        (indices[0],),
        (indices[0], indices[0]),
        (),
        indices[0].int(),
        1,
        slice(2),
        [0, 1],
    ]

    def read():
        return [outcome(lambda index=index: storage.get(index))[0] for index in indices]

    ours = read()
    with stock_torchrl():
        assert ours == read()


PATCHED = {
    "a buffer": lambda buffer: (buffer, "_sample"),
    "a storage": lambda buffer: (buffer.storage, "get"),
    "a sampler": lambda buffer: (buffer.sampler, "sample"),
    "its class": lambda buffer: (type(buffer), "_sample"),
    "a base of its class": lambda buffer: (data.ReplayBuffer, "sample"),
    "a base of the storage's class": lambda buffer: (data.TensorStorage, "get"),
    "the sampler's class": lambda buffer: (type(buffer.sampler), "sample"),
}


@pytest.mark.parametrize("name", ["uniform", "prioritized"])
@pytest.mark.parametrize("place", PATCHED)
def test_a_patched_method_runs(place, name):
    buffer = filled(name)
    with mock.patch.object(*PATCHED[place](buffer), side_effect=KeyError("patched")), pytest.raises(KeyError):
        buffer.sample()


@pytest.mark.fixes(FIX)
@pytest.mark.parametrize("name", ["uniform", "memmap", "epochs", "tensor"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_plain_buffer_only_draws_reads_and_counts(name, shared):
    buffer = filled(name, rounds=1, shared=shared)
    with mock.patch.object(base, "tree_map", side_effect=base.tree_map) as spy:
        buffer.sample(return_info=True)
    assert not spy.called and buffer._counter_value(buffer._sampled_item_count_value) == 4 + (
        1 if name == "epochs" else 4
    )


@pytest.mark.parametrize("name", ["uniform", "epochs", "prioritized"])
def test_a_buffer_on_a_device_gives_the_same_batches(name, accelerator):
    ours, theirs = with_and_without(lambda: outcome(lambda: filled(name, device=accelerator).sample(None, True)))
    assert ours == theirs


@pytest.mark.parametrize("name", ["uniform", "epochs"])
def test_sampling_on_a_device_waits_for_nothing(name, sim):
    buffer = filled(name, device=sim)
    with count_transfers() as transfers:
        buffer.sample()
    assert (transfers.waits, transfers.uploads, transfers.downloads) == (0, 0, 0)
