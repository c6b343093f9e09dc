"""Code of the user's runs at every call, unless it has been declared pure."""

import contextlib
import functools
import importlib
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchrl import objectives

import torchrl_devicefix
from tests.replaying.runs import ACT, OBS, Run, batch_of, replays
from tests.stock import stock_torchrl
from torchrl_devicefix import declare_pure

pytestmark = pytest.mark.usefixtures("eager")
SCALE = 1.0
CONFIG = types.SimpleNamespace(shifts=[0.0], table=np.ones(2))


def detail():
    return next(row.detail for row in torchrl_devicefix.status() if row.name == "replaying.losses")


def network(body, pure=True):
    """A new class each time, since a declaration lasts."""

    class Net(nn.Linear):
        gain = 1.0

        def __init__(self):
            super().__init__(OBS, ACT)
            self.calls = 0

        def forward(self, observation):
            return body(self, super().forward(observation))

    if pure:
        declare_pure(body)
    return declare_pure(Net) if pure else Net


def compare(body, change=lambda run: None, pure=True, undo=lambda: None):
    """Returns how many calls were replayed before and after the change."""

    def log():
        random.seed(0), np.random.seed(0)
        run = Run("DQN", net=network(body, pure))
        run.do(lambda run: run.update(6))
        before = replays(run.loss)
        change(run)
        run.do(lambda run: run.update(6))
        undo()
        return [*run.log, run.layer.calls], (before, replays(run.loss) - before)

    ours, counts = log()
    with stock_torchrl():
        assert ours == log()[0]
    return counts


def test_an_undeclared_class_is_named_with_the_remedy():
    class Counting(nn.Linear):
        def forward(self, observation):
            seen.append(1)
            return super().forward(observation)

    seen = []
    Run("DQN", net=lambda: Counting(OBS, ACT)).update(8)
    assert len(seen) == 16
    assert "Counting" in detail() and "torchrl_devicefix.declare_pure" in detail()


def test_a_declaration_takes_effect_in_a_running_loss():
    class Late(nn.Linear):
        pass

    run = Run("DQN", net=lambda: Late(OBS, ACT))
    run.update(5)
    declare_pure(Late)
    run.update(5)
    assert replays(run.loss) >= 2 and "Late" not in detail()


def test_a_declaration_does_not_cover_a_subclass():
    class Sub(network(lambda _, x: x)):
        pass

    run = Run("DQN", net=Sub)
    run.update(6)
    assert not replays(run.loss)


def test_an_instance_cannot_be_declared():
    with pytest.raises(TypeError, match=r"class or a Python function.*Linear"):
        declare_pure(nn.Linear(1, 1))


def _helper(x):
    return x * SCALE + CONFIG.shifts[0] + float(CONFIG.table[0])


def _restore():
    globals()["SCALE"], CONFIG.shifts, CONFIG.table = 1.0, [0.0], np.ones(2)


CHANGES = {
    "global": lambda run: globals().update(SCALE=2.0),
    "class attribute": lambda run: setattr(type(run.layer), "gain", 3.0),
    "instance attribute": lambda run: setattr(run.layer, "gain", 3.0),
    "item of a list": lambda run: CONFIG.shifts.__setitem__(0, 1.0),
    "attribute of a global": lambda run: setattr(CONFIG, "shifts", [2.0]),
    "element of an array": lambda run: CONFIG.table.fill(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_declared_code_reads_is_guarded(change):
    assert min(compare(lambda net, x: _helper(x) * net.gain, CHANGES[change], undo=_restore)) >= 3


def test_a_module_that_is_handed_around_is_guarded():
    settings = types.ModuleType("settings")
    settings.factor = 1.0

    def scaled(x, source):
        return x * source.factor

    change, undo = (functools.partial(lambda value, *_: setattr(settings, "factor", value), own) for own in (2.0, 1.0))
    assert min(compare(lambda _, x: scaled(x, settings), change, undo=undo)) >= 3


def test_an_attribute_of_a_tensor_is_guarded():
    def change(run):
        for tensor in run.loss.parameters():
            tensor.gain = 2.0

    assert min(compare(lambda net, x: x * getattr(net.bias, "gain", 1.0), change)) >= 3


SETTINGS = types.ModuleType("settings")


def _with_attribute(_, x):
    return x * _with_attribute.factor


# A network's own weights serve as the tensors that change.
READINGS = {
    "getattr of a module": lambda _, x: x * getattr(SETTINGS, "FACTOR".lower(), 1.0),
    "attribute of a function": _with_attribute,
    "tensors in a list": lambda net, x: x * torch.tensor([1.0, net.factor]),
    "indices of a split": lambda net, x: x * x.tensor_split(net.indices, -1)[0].shape[-1],
}


@pytest.mark.parametrize("kind", READINGS)
def test_indirect_readings_are_followed(kind):
    def log():
        SETTINGS.factor = _with_attribute.factor = 1.0
        run = Run("DQN", net=network(READINGS[kind]))
        vars(run.layer).update(factor=torch.tensor(1.0), indices=torch.tensor([1]))
        run.update(7)
        SETTINGS.factor = _with_attribute.factor = 2.0
        run.layer.factor.fill_(2), run.layer.indices.fill_(2)
        run.update(3)
        return run.log, replays(run.loss)

    ours, count = log()
    with stock_torchrl():
        assert ours == log()[0] and count >= 4


def test_a_variable_with_the_name_of_a_method_does_not_matter(monkeypatch):
    run = Run("DQN", net=network(lambda _, x: x - x.mean()))
    for step in range(6):
        monkeypatch.setitem(globals(), "mean", step)
        run.update()
    assert replays(run.loss) == 3


def test_a_closure_is_guarded():
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    assert min(compare(lambda _, x: x * scale, lambda run: change(2.0), undo=lambda: change(1.0))) >= 3


def _count(net, x):
    net.calls += 1
    return x


def _warn(_, x):
    warnings.warn("at every call", stacklevel=1)
    return x


def _hook(_, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def _in_half(_, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ torch.eye(ACT)).float()


IMPURE = {
    "counts its calls": _count,
    "warns": _warn,
    "hooks a gradient": _hook,
    "autocasts": _in_half,
    "autocasts by a decorator": torch.autocast("cpu", torch.bfloat16)(lambda _, x: (x @ torch.eye(ACT)).float()),
    "draws from Python": lambda _, x: x + random.random(),
    "draws from NumPy": lambda _, x: x + np.random.rand(),
    "goes through NumPy": lambda _, x: x + torch.from_numpy(x.detach().numpy().copy()),
    "applies a function unseen": lambda _, x: next(map(super(torch.autograd.Function, Reversed).apply, [x])),
    "looks into its globals": lambda _, x: x * globals()["SCALE"],
    "reads a number": lambda _, x: x * x.mean().item(),
    "weighs l1_loss": lambda _, x: functional.l1_loss(x, x.detach() + 1, reduction="none", weight=x.detach()),
}


@pytest.mark.parametrize("kind", IMPURE)
def test_a_declared_class_that_is_seen_not_to_be_pure_runs(kind):
    declare_pure(Reversed)
    assert compare(IMPURE[kind]) == (0, 0)


def _branch(_, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.parametrize("then", [IMPURE["weighs l1_loss"], _branch], ids=["l1_loss", "torch.cond"])
def test_code_that_would_notice_a_recording_is_spared_one_that_was_given_up_before(then):
    assert compare(lambda net, x: then(net, x + 0 * len(x.detach().numpy()))) == (0, 0)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * SCALE


def _overwrite(_, x):
    y = x.clone()
    y[:, 0] = y[:, 1].exp()
    return functional.relu(y + 1, inplace=True)


def _in_full(_, x):
    with torch.autocast("cpu", enabled=False):
        return x @ torch.eye(ACT)


def _attended(x, **options):
    return functional.scaled_dot_product_attention(x, x, x, **options)


PURE = {
    "packs tensors in a list": lambda _, x: x * torch.tensor([x.detach().mean(), x.detach().max()]),
    "drops out": lambda _, x: functional.dropout(x, 0.5),
    "writes in place": _overwrite,
    "has its own derivative": lambda _, x: Reversed.apply(x),
    "reads .data": lambda net, x: x * net.bias.data,
    "keeps autocast off": _in_full,
    "sums by einsum": lambda net, x: torch.einsum("bi,ij,kj->bk", x, net.weight, net.weight),
    "attends": lambda _, x: _attended(x[None, None])[0, 0],
    "attends with no heads": lambda _, x: _attended(x[None], attn_mask=(x @ x.T).detach())[0],
}


@pytest.mark.parametrize("kind", PURE)
def test_pure_code_is_replayed(kind):
    declare_pure(Reversed)
    assert min(compare(PURE[kind], CHANGES["global"], undo=_restore)) >= 3


FLAGS = {"cudnn": "benchmark", "opt_einsum": "strategy"}


@pytest.mark.parametrize("backend", FLAGS)
def test_a_flag_of_a_backend_is_guarded(backend, monkeypatch):
    module = importlib.import_module(f"torch.backends.{backend}")
    before = getattr(module, FLAGS[backend])

    def body(_, x):
        flags = torch.backends.cudnn.benchmark, torch.backends.opt_einsum.strategy
        return x * 2 if flags[backend == "opt_einsum"] == before else x

    def change(run):
        monkeypatch.setattr(module, FLAGS[backend], not before)

    assert min(compare(body, change, undo=monkeypatch.undo)) >= 3


def test_the_backend_of_attention_is_guarded():
    with contextlib.ExitStack() as stack:
        math = lambda run: stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # noqa: E731
        assert min(compare(PURE["attends"], math, undo=stack.close)) >= 3


def test_a_branch_on_data_is_followed_and_what_came_before_is_undone():
    def body(net, x):
        x = x + torch.randn_like(x)
        with torch.no_grad():
            net.bias.data.mul_(0.99)
        return x if (net.weight < 10).all() else -x

    assert compare(body, lambda run: run.layer.weight.data.fill_(20))[0] >= 3


def test_a_loss_of_the_users_can_be_declared():
    @declare_pure
    class Scaled(objectives.DQNLoss):
        def forward(self, batch):
            return super().forward(batch).apply(torch.sqrt)

    loss = Scaled(Run("DQN").network, action_space="one-hot")
    objectives.SoftUpdate(loss, tau=0.1)
    batch = batch_of(loss)
    terms = [loss(batch.clone())["loss"] for _ in range(6)]
    assert replays(loss) == 3 and torch.equal(terms[0], terms[-1])
