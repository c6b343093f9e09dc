"""The zoo's losses, with another kind of layer in each of their networks."""

import inspect
import itertools
import os
from unittest import mock

import torch
from torch import nn
from torchrl.modules import BatchRenorm1d, NoisyLazyLinear, NoisyLinear

from tests.objectives import zoo


class OverRows(nn.Module):
    """Gives a layer one batch dimension. A recurrent one takes each row as a sequence of one step."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        rows = x.reshape(-1, x.shape[-1])
        output = self.layer(rows[None])[0] if isinstance(self.layer, nn.RNNBase) else self.layer(rows)
        return output.reshape(x.shape)


def frozen(size):
    return nn.Linear(size, size).requires_grad_(False)


LAYERS = {
    "plain": lambda size: nn.Identity(),
    "batch norm": lambda size: OverRows(nn.BatchNorm1d(size)),
    "batch renorm": lambda size: OverRows(BatchRenorm1d(size, warmup_steps=1)),
    "noisy": lambda size: NoisyLinear(size, size),
    "recurrent": lambda size: OverRows(nn.LSTM(size, size)),
    "lazy": lambda size: nn.Sequential(nn.LazyLinear(size), NoisyLazyLinear(size)),
    "frozen": frozen,
}
# The losses that take an actor and a critic over one trunk, with the makers of their networks.
_SHARING = {
    "A2CLoss": (zoo.policy, zoo.value),
    "CQLLoss": (zoo.policy, zoo.critic),
    "CrossQLoss": (zoo.policy, zoo.critic),
    "DDPGLoss": (zoo.actor, zoo.critic),
    "DoubleREDQLoss_deprecated": (zoo.policy, zoo.critic),
    "IQLLoss": (zoo.policy, zoo.critic, zoo.value),
    "KLPENPPOLoss": (zoo.policy, zoo.value),
    "REDQLoss": (zoo.policy, zoo.critic),
    "ReinforceLoss": (zoo.policy, zoo.value),
    "SACLoss": (zoo.policy, zoo.critic),
    "TD3BCLoss": (zoo.actor, zoo.critic),
    "TD3Loss": (zoo.actor, zoo.critic),
}
# From this version on, torchrl's flow policy runs in torch's scan, which takes no recurrent layer.
FLOW_IS_TRACED = torch.__version__ >= "2.14"
NAMES = [*zoo.BUILDERS, *(f"{name}/{kind}" for name in _SHARING for kind in ("shared", "apart"))]


def combinations(kinds, each):
    """Every loss with ``each`` of the pairs of a layer and a dtype, in turn. ALL_LAYERS=1 gives it all of them."""
    pairs = list(itertools.product((torch.float32, torch.bfloat16), kinds))
    count = len(pairs) if os.environ.get("ALL_LAYERS") else each
    for number, name in enumerate(NAMES):
        for turn in range(count):
            dtype, layer = pairs[(number * each + turn) % len(pairs)]
            if (name, layer) != ("FQLLoss", "recurrent") or not FLOW_IS_TRACED:
                yield name, layer, dtype


def build(name, layer):
    with mock.patch.object(zoo, "Centred", LAYERS[layer]):
        if name in zoo.BUILDERS:
            return zoo.factory(name)()
        loss_class = zoo.stock_class(name)
        options = {"separate_losses": name.endswith("apart"), "bounds": (-1.0, 1.0), "delay_value": True}
        options = {key: value for key, value in options.items() if key in inspect.signature(loss_class).parameters}
        return zoo.sharing(loss_class, *_SHARING[zoo.class_name(name)], **options)


def total(output):
    output = output[0] if isinstance(output, tuple) else output
    terms = {key: term for key, term in output.items(True, True) if torch.is_tensor(term) and term.requires_grad}
    return sum(term.sum() for term in [term for key, term in terms.items() if "loss" in key] or terms.values())
