import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
)

from torchrl_devicefix.devices.specs import follow, place
from torchrl_devicefix.testing import no_float64

MASK = torch.tensor([True, False, True])
SPECS = {
    "bounded": lambda: Bounded(-2, 3, (2,)),
    "bounded integers": lambda: Bounded(-2, 3, (2,), dtype=torch.int32),
    "unbounded": lambda: Unbounded(2),
    "binary": lambda: Binary(3),
    "categorical": lambda: Categorical(3, mask=MASK),
    "one-hot": lambda: OneHot(3, mask=MASK),
    "multi-categorical": lambda: MultiCategorical([3], remove_singleton=False),
    "multi-one-hot": lambda: MultiOneHot([1, 2], mask=MASK),
    "choice": lambda: Choice([Bounded(0, 1, (1,)), Bounded(4, 5, (1,))]),
    "composite": lambda: Composite(a=Composite(b=Bounded(0, 1, (4, 2)), c=None, shape=(4,)), d=Categorical(2)),
    "stacked composite": lambda: torch.stack([Composite(a=Unbounded(2)), Composite(b=Categorical(2))]),
}


def sample(spec):
    torch.manual_seed(0)
    return TensorDict(sample=spec.rand((20,)))


@pytest.mark.parametrize("kind", SPECS)
def test_a_moved_spec_describes_the_same_values(kind, sim):
    spec = SPECS[kind]()
    moved = place(spec, sim)
    assert moved.device == sim and spec.device != sim
    assert (sample(moved).cpu() == sample(spec)).all()
    assert place(moved, sim) is moved


def test_the_parts_of_a_lazy_stack_move(accelerator):
    moved = place(torch.stack([Bounded(0, 1, (1,)), Bounded(4, 5, (2,))]), accelerator)
    assert moved[1].device == accelerator and moved[1].high.tolist() == [5, 5]


def test_a_cast_reaches_floats_only():
    spec = Composite(x=Bounded(0, 1, (1,)), y=Unbounded(1), n=Categorical(2), text=NonTensor())
    cast = follow(spec, lambda tensor: tensor.type(torch.float16))
    assert [cast[key].dtype for key in "xyn"] == [torch.float16, torch.float16, torch.int64]
    assert cast.device is None


def test_float64_becomes_float32_on_a_device_without_it(sim):
    with no_float64():
        moved = place(Bounded(-2, 3, (2,), dtype=torch.float64), sim)
    assert (moved.device, moved.dtype, moved.high.tolist()) == (sim, torch.float32, [3, 3])


def test_constants_move_inside_containers_and_parameters_stay(accelerator):
    scale = torch.nn.Parameter(torch.ones(1))
    held = {"a": [torch.ones(1), 2.0], "b": TensorDict(c=torch.ones(1), device="cpu"), "scale": scale}
    moved = place(held, accelerator)
    assert moved["a"][0].device == moved["b"]["c"].device == accelerator
    assert moved["scale"] is scale and moved["a"][1] == 2.0 and held["a"][0].device != accelerator


def test_values_wait_on_the_cpu_while_the_module_is_on_meta(accelerator):
    assert place(torch.ones(1, device=accelerator), torch.device("meta")).device == torch.device("cpu")


def test_bounds_that_were_built_on_meta_are_reported(accelerator):
    spec = Composite(x=Bounded(0, 1, (1,), device="meta"), n=Categorical(2, device="meta"))
    with pytest.warns(UserWarning, match="built on the meta device"):
        moved = place(spec, accelerator)
    assert moved["x"].device.type == "meta" and moved["n"].device == accelerator
