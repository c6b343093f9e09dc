"""A device bug in a custom loss, found on a laptop and fixed.

python examples/custom_loss.py                                          # trains, so the bug goes unseen
torchrl-devicefix run --sim examples/custom_loss.py --device sim        # fails as on a GPU, and names the tensor
torchrl-devicefix run --sim examples/custom_loss.py --device sim --fixed
pytest -p torchrl_devicefix.testing examples/custom_loss.py             # keeps it fixed
"""

from __future__ import annotations

import argparse

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictParams
from torch import nn
from torchrl.modules import Actor
from torchrl.objectives import LossModule


class CloningLoss(LossModule):
    """Behaviour cloning in which some joints matter more than others."""

    actor: TensorDictModule
    actor_params: TensorDictParams
    target_actor_params: TensorDictParams

    def __init__(self, actor: TensorDictModule, joint_weights: list[float]) -> None:
        super().__init__()
        self.convert_to_functional(actor, "actor")
        self.keep(torch.tensor(joint_weights))

    def keep(self, joint_weights: torch.Tensor) -> None:
        self.joint_weights = joint_weights  # The bug: .to() does not move a plain attribute.

    def forward(self, batch: TensorDict) -> TensorDict:
        with self.actor_params.to_module(self.actor):
            action = self.actor(batch.select("observation"))["action"]
        error = (action - batch["action"]).square() * self.joint_weights
        return TensorDict(loss=error.mean())


class FixedCloningLoss(CloningLoss):
    def keep(self, joint_weights: torch.Tensor) -> None:
        self.register_buffer("joint_weights", joint_weights)  # The fix.


def make_loss(fixed: bool = True) -> CloningLoss:
    return (FixedCloningLoss if fixed else CloningLoss)(Actor(nn.Linear(3, 2)), joint_weights=[1.0, 0.1])


def demonstrations() -> TensorDict:
    observation = torch.randn(64, 3)
    return TensorDict(observation=observation, action=observation[:, :2] - observation[:, 2:], batch_size=[64])


def train(loss: CloningLoss, device: torch.device | str) -> float:
    loss.to(device)
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.1)
    for _ in range(100):
        batch = demonstrations().to(device)
        value = loss(batch)["loss"]
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    return value.item()


# The `device` fixture runs a test on the CPU, the simulated device and any real accelerator.
def test_training(device: torch.device) -> None:
    assert train(make_loss(), device) < 0.01


def test_moves_copies_and_loads(device: torch.device) -> None:
    from torchrl_devicefix.testing import check_loss

    check_loss(make_loss, demonstrations(), device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--fixed", action="store_true", help="use the loss without the bug")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"final loss on {options.device}: {train(make_loss(options.fixed), options.device):.6f}")
