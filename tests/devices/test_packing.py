import io

import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.diagnostics import count_transfers

DTYPES = [torch.bool, torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.int64]
LAYOUTS = st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.booleans())


def some_tensors():
    return [torch.tensor([True]), torch.randn(3), torch.randn(2, 2), torch.tensor(7)]


@given(layouts=st.lists(LAYOUTS, max_size=6))
def test_gives_what_moving_each_gives(accelerator, layouts):
    tensors = [torch.randint(3, shape).to(dtype) for dtype, shape, _ in layouts]
    tensors = [t.transpose(0, -1) if flip and t.ndim else t for t, (*_, flip) in zip(tensors, layouts, strict=True)]
    for source, moved in zip(tensors, upload_packed(tensors, accelerator), strict=True):
        assert moved.device == accelerator
        torch.testing.assert_close(moved.cpu(), source, rtol=0, atol=0)


def test_makes_one_copy(sim):
    with count_transfers() as transfers:
        upload_packed(some_tensors(), sim)
    assert transfers.uploads == 1


def test_results_are_independent(accelerator):
    moved = upload_packed(some_tensors(), accelerator)
    version = moved[2]._version
    moved[1].zero_()
    assert moved[2]._version == version
    torch.save(moved, io.BytesIO())


def test_keeps_gradients(accelerator):
    weight = torch.ones(2, requires_grad=True)
    upload_packed([weight, *some_tensors()], accelerator)[0].sum().backward()
    assert weight.grad.tolist() == [1, 1]
