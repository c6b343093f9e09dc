"""Small modules of each kind that holds a spec. ``ns`` is where the classes come from."""

import types

import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Bounded, Categorical, OneHot

from torchrl_devicefix.modules import actors, exploration

DROP_INS = types.SimpleNamespace(**{**vars(actors), **vars(exploration)})
LOW, HIGH = torch.tensor([-2.0, -0.5]), torch.tensor([1.5, 0.25])


def box(**kwargs):
    return Bounded(LOW, HIGH, (2,), **kwargs)


def gaussian_net():
    return TensorDictModule(nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"])


def probabilistic_actor(ns=torchrl.modules, **kwargs):
    kwargs.setdefault("distribution_kwargs", {"low": LOW, "high": HIGH})
    return ns.ProbabilisticActor(
        gaussian_net(), ["loc", "scale"], spec=box(), safe=True, distribution_class=torchrl.modules.TanhNormal, **kwargs
    )


def _values():
    return TensorDictModule(nn.Linear(3, 2), ["observation"], ["action_value"])


ACTORS = {
    "SafeModule": lambda ns: ns.SafeModule(nn.Linear(3, 2), ["observation"], ["action"], spec=box(), safe=True),
    "Actor": lambda ns: ns.Actor(nn.Linear(3, 2), spec=box(), safe=True),
    "ProbabilisticActor": probabilistic_actor,
    "SafeProbabilisticModule": lambda ns: ns.SafeSequential(
        gaussian_net(),
        ns.SafeProbabilisticModule(
            ["loc", "scale"], ["action"], spec=box(), distribution_class=torchrl.modules.IndependentNormal
        ),
    ),
    "QValueActor": lambda ns: ns.QValueActor(nn.Linear(3, 2), spec=Categorical(2)),
    "QValueModule": lambda ns: ns.SafeSequential(_values(), ns.QValueModule(spec=OneHot(2))),
    "DistributionalQValueActor": lambda ns: ns.DistributionalQValueActor(
        nn.Sequential(nn.Linear(3, 10), nn.Unflatten(-1, (5, 2))), torch.linspace(-1, 1, 5), spec=OneHot(2)
    ),
    "TanhModule": lambda ns: ns.TanhModule(["action"], spec=box()),
    "DecisionTransformer": lambda ns: ns.DecisionTransformerInferenceWrapper(
        TensorDictModule(nn.Linear(3, 2), ["observation"], ["action"]), spec=box()
    ),
}
EXPLORERS = {
    "EGreedy": lambda ns=torchrl.modules, **kwargs: ns.EGreedyModule(box(), **kwargs),
    "Gaussian": lambda ns=torchrl.modules, **kwargs: ns.AdditiveGaussianModule(box(), **kwargs),
    "OU": lambda ns=torchrl.modules, **kwargs: ns.OrnsteinUhlenbeckProcessModule(box(), **kwargs),
}
HOLDERS = {**ACTORS, **EXPLORERS}


def plain_sequence():
    return TensorDictSequential(_values(), torchrl.modules.QValueModule(spec=OneHot(2)))


def action_specs(module):
    specs = [vars(part).get("_spec", vars(part).get("spec")) for part in module.modules()]
    found = [spec["action"] for spec in specs if spec is not None and spec.get("action", None) is not None]
    assert found
    return found


def actions(device="cpu", dtype=torch.float32, batch=16):
    """A tensordict that has no device of its own."""
    action = torch.zeros(batch, 2, device=device, dtype=dtype)
    return TensorDict(action=action, is_init=torch.zeros(batch, 1, dtype=torch.bool, device=device), batch_size=[batch])
