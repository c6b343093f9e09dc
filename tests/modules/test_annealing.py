import copy
import io
import pickle

import pytest
import torch
import torchrl.modules
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.modules.builders import DROP_INS, EXPLORERS
from tests.stock import stock_torchrl

every_explorer = pytest.mark.parametrize("kind", EXPLORERS)


def make(kind, length, start=1.0, end=0.1, ns=torchrl.modules):
    name = "sigma" if kind == "Gaussian" else "eps"
    return EXPLORERS[kind](ns, annealing_num_steps=length, **{f"{name}_init": start, f"{name}_end": end})


def buffer(module):
    return module.sigma if isinstance(module, torchrl.modules.AdditiveGaussianModule) else module.eps


def on_schedule(steps, length):
    return pytest.approx(1.0 - 0.9 * min(steps / length, 1), abs=6e-8)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.fixes("exploration.annealing")
@every_explorer
@pytest.mark.parametrize("length", [10**7, 5 * 10**7, 10**9])
def test_single_steps_add_up_on_a_long_schedule(kind, length):
    module = make(kind, length)
    for _ in range(300):
        module.step()
    assert buffer(module).item() == on_schedule(300, length)


@pytest.mark.fixes("exploration.annealing")
@every_explorer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_to_half_precision_leaves_the_schedule(kind, dtype, accelerator):
    module = make(kind, 1000)
    module.step(100)
    nn.ModuleList([module]).to(accelerator, dtype)
    module.step(100)
    assert buffer(module).item() == on_schedule(200, 1000) and buffer(module).device == accelerator


@pytest.mark.fixes("exploration.annealing")
@every_explorer
def test_the_work_of_a_step_does_not_grow_with_its_size(kind):
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.operations += 1
            return op(*args, **(kwargs or {}))

    module = make(kind, 1000)
    with Count() as few:
        module.step(1)
    with Count() as many:
        module.step(100)
    assert many.operations == few.operations > 0


@every_explorer
def test_the_schedule_ends_on_its_last_step_and_writes_in_place(kind):
    module = make(kind, 10**12)
    held = buffer(module)
    module.step(10**12)
    assert held.item() == torch.tensor(0.1).item()
    module.step(5)
    assert held.item() == torch.tensor(0.1).item() and buffer(module) is held


EVENTS = st.sampled_from(["file", "copy", "pickle", "device", "cpu", "bfloat16", "meta"])


@given(
    kind=st.sampled_from(sorted(EXPLORERS)),
    length=st.sampled_from([7, 1000, 10**7, 10**9]),
    history=st.lists(st.one_of(st.integers(0, 40), st.integers(0, 10**7), EVENTS), max_size=12),
)
def test_the_value_depends_only_on_the_number_of_steps(accelerator, kind, length, history):
    parent, steps = nn.ModuleList([make(kind, length)]), 0
    for event in [*history, 17]:
        if isinstance(event, int):
            parent[0].step(event)
            steps += event
        elif event in ("file", "meta"):
            state, parent = through_a_file(parent.state_dict()), nn.ModuleList([make(kind, length)])
            parent.to("meta" if event == "meta" else "cpu").load_state_dict(state, assign=event == "meta")
        elif event in ("copy", "pickle"):
            parent = copy.deepcopy(parent) if event == "copy" else pickle.loads(pickle.dumps(parent))
        else:
            parent.to({"device": accelerator, "cpu": "cpu", "bfloat16": torch.bfloat16}[event])
    uninterrupted = make(kind, length)
    uninterrupted.step(steps)
    assert buffer(parent[0]).item() == buffer(uninterrupted).item() == on_schedule(steps, length)


def values_of_next_steps(module):
    return [module.step() or buffer(module).item() for _ in range(200)]


@pytest.mark.parametrize(("length", "keep_metadata"), [(10**9, True), (10**6, False)])
def test_a_resumed_schedule_takes_the_same_steps(length, keep_metadata):
    first, second = make("EGreedy", length), make("EGreedy", length)
    first.step(12_345)
    second.step(12_346)
    state = through_a_file(first.state_dict())
    second.load_state_dict(state if keep_metadata else dict(state))
    assert values_of_next_steps(second) == values_of_next_steps(first)


@every_explorer
def test_state_dicts_cross_to_stock_and_back(kind):
    ours = make(kind, 100)
    ours.step(10)
    state = through_a_file(ours.state_dict())
    with stock_torchrl():
        theirs = make(kind, 100)
        theirs.step(10)
        torch.testing.assert_close(state, theirs.state_dict(), rtol=0, atol=1e-6)
        theirs.load_state_dict(state)
        theirs.step(10)
        state = theirs.state_dict()
    ours.load_state_dict(state)
    ours.step(10)
    assert buffer(ours).item() == pytest.approx(0.73, abs=1e-6)


def test_annealing_goes_on_from_what_the_user_sets():
    module = make("EGreedy", 10)
    module.step(1)
    module.eps.fill_(0.5)
    module.step(1)
    assert module.eps.item() == pytest.approx(0.41)
    module.annealing_num_steps = 100
    module.step(10)
    assert module.eps.item() == pytest.approx(0.32)
    module.step(1000)
    module.eps_end.fill_(0.0)
    module.step(1)
    assert module.eps.item() == pytest.approx(0.09)


@pytest.mark.parametrize(("length", "end", "expected"), [(0, 0.5, 0.5), (0, 1.0, 1.0), (5, 1.0, 1.0)])
def test_schedules_without_a_slope(length, end, expected):
    module = make("EGreedy", length, end=end)
    module.step(3)
    assert module.eps.item() == expected


def test_bad_steps_are_treated_as_on_stock():
    module = make("OU", 0)
    with pytest.raises(ValueError, match="strictly positive"):
        module.step()
    module = make("EGreedy", 10)
    with pytest.raises(TypeError, match="integer"):
        module.step(1.5)
    module.step(-3)
    assert module.eps.item() == 1.0


@every_explorer
def test_drop_ins_anneal_with_the_swap_off(kind):
    with stock_torchrl():
        module = make(kind, 10**9, ns=DROP_INS).bfloat16()
        module.step(1000)
    assert buffer(module).item() == on_schedule(1000, 10**9)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_step_inside_one_compiled_graph_keeps_to_the_schedule(backend):
    def anneal(module):
        module.step(2)
        return module.eps + 0

    compiled, first, second = (
        torch.compile(anneal, backend=backend, fullgraph=True),
        *(make("EGreedy", 10**8) for _ in "ab"),
    )
    values = [compiled(module).item() for module in [first] * 20 + [second] * 10]
    assert (values[19], values[-1]) == (on_schedule(40, 10**8), on_schedule(20, 10**8))
    assert first.eps.item() == values[19]
