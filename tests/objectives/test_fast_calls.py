"""The fast paths of a call that is not replayed."""

import copy
import inspect
import pickle
import sys
from unittest import mock

import pytest
import torch
from tensordict import TensorDict, TensorDictParams
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import TanhNormal
from torchrl.objectives import HardUpdate, SoftUpdate, ppo, utils

import torchrl_devicefix
from tests.objectives import zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
FAST = ["losses.fast_swap", "losses.fast_vmap", "losses.fast_checks", "modules.fast_tanh", "modules.tanh_bounds"]


def functions_run_by(call):
    names = set()
    sys.setprofile(lambda frame, event, _: names.add(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def one_call(name):
    loss, batch = zoo.factory(name)(), zoo.batch_for(name)
    return lambda: loss(batch)


@pytest.mark.fixes("losses.fast_swap")
@pytest.mark.parametrize("name", ["SACLoss", "SACLoss/v1"])
def test_a_swap_takes_one_walk(name):
    assert not {"_swap_into_module", "_replaced_entries"} & functions_run_by(one_call(name))


@pytest.mark.fixes("losses.fast_vmap")
@pytest.mark.parametrize("name", ["SACLoss", "TD3Loss"])
def test_an_ensemble_enters_vmap_directly(name):
    assert "_process_batched_inputs" not in functions_run_by(one_call(name))


@pytest.mark.fixes("losses.fast_checks")
def test_equal_shapes_are_not_broadcast():
    column = torch.ones(3, 1)
    with pytest.raises(ValueError, match="outer product"):
        ppo._check_advantage_broadcast(column[:, 0], column)
    assert "broadcast_shapes" not in functions_run_by(lambda: ppo._check_advantage_broadcast(column, column))


@pytest.mark.skipif(inspect.isbuiltin(torch.autograd.Function.apply), reason="this torch does without the fix")
@pytest.mark.fixes("modules.fast_tanh")
def test_squashing_inspects_no_signature():
    distribution = TanhNormal(torch.zeros(2), torch.ones(2))
    with mock.patch.object(inspect, "signature", side_effect=inspect.signature) as spy:
        distribution.log_prob(distribution.rsample())
    assert not spy.called


def test_squashing_has_stocks_derivatives_also_under_vmap():
    def log_prob(loc):
        distribution = TanhNormal(loc, torch.ones(2))
        return distribution.log_prob(distribution.deterministic_sample / 2)

    def derivatives():
        loc = torch.tensor([0.3, -20.0])
        return torch.autograd.functional.hessian(log_prob, loc), torch.vmap(torch.func.grad(log_prob))(loc[None])

    ours = derivatives()
    with stock_torchrl():
        assert all(map(torch.equal, ours, derivatives()))


def trained(name):
    torch.manual_seed(0)
    loss, seen = zoo.factory(name)(), []
    for _ in range(2):
        terms = loss(zoo.batch_for(name))
        terms = terms[0] if isinstance(terms, tuple) else terms
        seen += [term for _, term in terms.items(True, True) if torch.is_tensor(term)]
        if tracked := [term.sum() for term in terms.values(True, True) if getattr(term, "requires_grad", False)]:
            sum(tracked).backward()
    seen += [weight.grad for weight in loss.parameters() if weight.grad is not None]
    return repr([tensor.tolist() for tensor in (*seen, *loss.buffers(), torch.rand(()))]), list(loss.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_every_loss_gives_the_same_terms_gradients_and_buffers():
    ours = {name: trained(name) for name in zoo.BUILDERS}
    torchrl_devicefix.patch(skip=FAST)
    assert [name for name in zoo.BUILDERS if ours[name] != trained(name)] == []


class OwnSetattr(nn.Linear):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


def network(kind):
    first = nn.Linear(2, 2)
    last = {"plain": nn.Linear(2, 2), "shared": first, "own setattr": OwnSetattr(2, 2), "tied": nn.Linear(2, 2)}[kind]
    if kind == "tied":
        last.weight = first.weight
    return nn.Sequential(first, nn.BatchNorm1d(2), nn.Tanh(), last)


def swap_again(net, params):
    with params.detach().to_module(net, preserve_module_state=False):
        net(torch.ones(3, 2))


PARAMS = {
    "own": lambda own: own,
    "as a module": lambda own: TensorDictParams(own, no_convert=True),
    "detached": lambda own: own.detach(),
    "locked": lambda own: own.detach().lock_(),
    "computed": lambda own: own.apply(lambda tensor: tensor + 1),
    "frozen": lambda own: own.apply(lambda tensor: nn.Parameter(tensor.clone(), requires_grad=False)),
    "some": lambda own: own.detach().select(("0", "bias"), ("1", "running_var")),
    "unknown": lambda own: own.set(("0", "other"), torch.ones(1)),
}
WITHIN = {
    "nothing": lambda net, params: None,
    "run": lambda net, params: net(torch.ones(3, 2)),
    "assign a buffer": lambda net, params: setattr(net[1], "running_var", torch.full((2,), 7.0)),
    "assign a weight": lambda net, params: setattr(net[0], "bias", nn.Parameter(torch.full((2,), 7.0))),
    "assign an entry": lambda net, params: params.set(("0", "bias"), torch.full((2,), 7.0)),
    "replace a child": lambda net, params: net.__setitem__(0, nn.Linear(2, 2)),
    "swap again": swap_again,
    "raise": lambda net, params: {}["failure"],
}


def swapped(kind, source, options, within):
    """Where each tensor is before, within and after the block, with tensors numbered as they are first seen."""
    torch.manual_seed(0)
    net, seen, numbers = network(kind), [], {}
    params = PARAMS[source](TensorDict.from_module(net))

    def look(*tables):
        for module in net:
            attributes = {name: value for name, value in vars(module).items() if torch.is_tensor(value)}
            tables += module._parameters, module._buffers, attributes
        for table in (dict(params.items(True, True)), *tables):
            seen.append([(name, numbers.setdefault(id(own), (len(numbers), own))[0]) for name, own in table.items()])

    look()
    try:
        with params.to_module(net, **options) as former:
            seen.append((type(former), former.batch_size, former.device, former.is_locked))
            look(dict(former.items(True, True)))
            WITHIN[within](net, params)
    except (KeyError, RuntimeError, TypeError, AttributeError) as error:
        seen.append(repr(error))
    look()
    return seen, [(type(own), own.requires_grad, own.tolist()) for _, own in numbers.values()]


def test_a_swap_leaves_all_where_stock_does():
    options = [{}, {"preserve_module_state": False}]
    cases = [("plain", source, own, within) for source in PARAMS for own in options for within in WITHIN]
    cases += [(kind, source, options[1], "run") for kind in ("shared", "own setattr", "tied") for source in PARAMS]
    cases += [("plain", "computed", own, "run") for own in ({"inplace": True}, {"preserve_module_state": None})]
    ours = [swapped(*case) for case in cases]
    with stock_torchrl():
        assert [case for case, own in zip(cases, ours, strict=True) if own != swapped(*case)] == []


def test_what_a_swap_returns_puts_the_weights_back_and_pickles_without_the_plugin():
    net = network("plain")
    weight = net[0].weight
    former = TensorDict.from_module(net).detach().to_module(net, preserve_module_state=False)
    assert net[0].weight is not weight and b"devicefix" not in pickle.dumps(former)
    former.to_module(net)
    assert net[0].weight is weight


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn(2)


DATA = {
    "plain": lambda rows: rows,
    "named": lambda rows: rows.refine_names("member", "time"),
    "locked": lambda rows: rows.lock_(),
    "with text": lambda rows: rows.set_non_tensor("label", "text"),
    "nested": lambda rows: rows.set("agents", TensorDict(position=torch.ones(3, 4, 5), batch_size=[3, 4, 5])),
    "too few": lambda rows: rows[:2],
    "no batch": lambda rows: rows[0, 0],
}


def mapped(data, in_dims, randomness):
    torch.manual_seed(0)
    members = [TensorDictModule(Noisy(2, 2), ["x"], [("out", "y")]) for _ in range(3)]
    rows = DATA[data](TensorDict({"x": torch.randn(3, 4, 2)}, [3, 4], device="cpu"))
    try:
        result = utils._vmap_func(members[0], in_dims, randomness=randomness)(rows, TensorDict.from_modules(*members))
    except (RuntimeError, ValueError) as error:
        return repr(error), torch._C._are_functorch_transforms_active()
    tensors = [(key, own.stride(), own.tolist()) for key, own in result.items(True, True) if torch.is_tensor(own)]
    return repr(result), result.names, result.is_locked, tensors, list(rows.keys())


def test_an_ensembles_result_is_that_of_stock():
    cases = [(data, in_dims, "different") for data in DATA for in_dims in (0, (None, 0), (0, 0), (1, 0))]
    cases += [("plain", 0, randomness) for randomness in ("same", "error")]
    ours = [mapped(*case) for case in cases]
    with stock_torchrl():
        assert [case for case, own in zip(cases, ours, strict=True) if own != mapped(*case)] == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))])
def test_a_copys_ensemble_runs_the_copys_network(duplicate):
    loss = zoo.factory("SACLoss")()
    twin = duplicate(loss)
    loss.qvalue_network.register_forward_pre_hook(lambda *_: pytest.fail("the original ran"))
    assert "_process_batched_inputs" not in functions_run_by(lambda: twin(zoo.batch_for("SACLoss")))
    with stock_torchrl():
        assert "_process_batched_inputs" in functions_run_by(lambda: twin(zoo.batch_for("SACLoss")))


@pytest.mark.parametrize(
    ("kind", "options"), [(HardUpdate, {"value_network_update_interval": 3}), (SoftUpdate, {"tau": 0.1})]
)
def test_updaters_keep_stocks_schedule_and_error(kind, options):
    def targets():
        torch.manual_seed(0)
        loss, seen = zoo.stock_class("DQNLoss")(zoo.greedy(nn.Linear(zoo.OBS, zoo.ACT)), action_space="one-hot"), []
        updater = kind(loss, **options)
        for _ in range(7):
            loss.value_network_params.data.add_(1)
            updater.step()
            seen.append([own.tolist() for own in loss.target_value_network_params.values(True, True)])
        next(iter(loss.target_value_network_params.values(True, True))).requires_grad_()
        with pytest.raises(RuntimeError, match="part of a graph"):
            updater.step()
        return seen

    ours = targets()
    with stock_torchrl():
        assert ours == targets()
