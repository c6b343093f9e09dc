"""A move does work in proportion to the model. Calls are counted, since times are not repeatable."""

import cProfile
import pstats

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import MLP, Actor, ValueOperator
from torchrl.objectives import DDPGLoss, TD3Loss

from tests.trainers.builders import SPEC


def deep(layers, inputs=2):
    return torch.nn.Sequential(
        MLP(inputs, 2, num_cells=[2] * layers), *(torch.nn.BatchNorm1d(2) for _ in range(layers))
    )


def with_trunk(layers):
    trunk = TensorDictModule(deep(layers), ["observation"], ["features"])
    actor = TensorDictSequential(trunk, Actor(torch.nn.Linear(2, 1), ["features"]))
    return actor, TensorDictSequential(trunk, ValueOperator(MLP(3, 1), ["features", "action"]))


LOSSES = {
    "apart": lambda layers: DDPGLoss(Actor(deep(layers)), ValueOperator(deep(layers), ["observation"])),
    "shared trunk": lambda layers: DDPGLoss(*with_trunk(layers)),
    "ensemble": lambda layers: TD3Loss(*with_trunk(layers), action_spec=SPEC),
    "many actors": lambda layers: DDPGLoss(
        TensorDictSequential(*(Actor(torch.nn.Linear(2, 1), spec=SPEC) for _ in range(layers))), with_trunk(1)[1]
    ),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_four_times_the_layers_take_four_times_the_calls(kind, accelerator):
    def calls(layers):
        loss = LOSSES[kind](layers)
        with cProfile.Profile() as profile:
            loss.to(accelerator).to("cpu", torch.float64)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(40) < 4.1 * calls(10)
