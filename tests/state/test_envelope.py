import collections
import os
import pickle
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import checkpoint

from tests.collectors.builders import assert_same, collector_of, gaussian_policy, stacked
from tests.collectors.test_resume import take
from torchrl_devicefix.state import codec, envelope

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
PLAIN = st.recursive(
    SCALARS | st.integers(0, 4).map(np.arange),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


@given(PLAIN)
def test_plain_values_come_back_as_they_were(value):
    assert repr(envelope.unseal(envelope.seal({"value": value}), "collector")["value"]) == repr(value)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(3).bfloat16(),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.rand(4, 4)[1:, ::2],
    ],
)
def test_tensors_keep_their_dtype_and_layout(tensor):
    state = collections.OrderedDict(tensor=tensor)
    state._metadata = {"": {"version": 1}}
    loaded = codec.loads(codec.dumps(state))
    torch.testing.assert_close(loaded["tensor"], tensor.clone(), rtol=0, atol=0, check_stride=True)
    assert loaded._metadata == state._metadata


def test_a_record_cannot_name_code():
    data = pickle.dumps(os.getcwd)
    with pytest.raises(ValueError, match="holds only data"):
        envelope.unseal(envelope.stamp(data=data + zlib.crc32(data).to_bytes(4, "little")), "collector")


def test_a_record_that_inflates_past_the_limit_is_refused_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(codec, "SIZE_LIMIT", 100 << 20)
    data = torch.frombuffer(bytearray(zlib.compress(bytes(101 << 20), 6)), dtype=torch.uint8)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="past the limit of 100 MiB"):
            envelope.unseal({"version": 1, "data": data}, "collector")
        assert tracemalloc.get_traced_memory()[1] < 60 << 20
    finally:
        tracemalloc.stop()


def test_a_record_past_the_limit_does_not_break_a_save(monkeypatch):
    collector = collector_of(stacked())
    state = collector.state_dict()
    monkeypatch.setattr(codec, "SIZE_LIMIT", 100)
    with pytest.warns(UserWarning, match="left out.*past the limit"):
        assert "devicefix" not in collector.state_dict()
    with pytest.raises(ValueError, match="past the limit"):
        collector.load_state_dict(state)


@pytest.mark.filterwarnings("ignore")
def test_torch_distributed_checkpoint_resumes_a_collector(tmp_path):
    first, resumed = (collector_of(stacked(), gaussian_policy(4)) for _ in range(2))
    take(batches := iter(first))
    checkpoint.save({"run": first}, storage_writer=checkpoint.FileSystemWriter(tmp_path, per_thread_copy_ahead=0))
    expected = take(batches)
    checkpoint.load({"run": resumed}, checkpoint_id=tmp_path)
    assert_same(take(resumed), expected)
