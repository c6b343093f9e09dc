"""Target updates, and a buffer's reassignment beside living losses, stock against the plugin."""

import functools

import torch
from timing import Work, stock_and_plugin
from torch import nn
from torchrl.data import OneHot
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate

CALLS = 300


def dqn(norm: bool) -> DQNLoss:
    options = {"norm_class": nn.BatchNorm1d, "norm_kwargs": {"num_features": 256}} if norm else {}
    return DQNLoss(QValueActor(MLP(8, 4, num_cells=[256, 256], **options), spec=OneHot(4)), action_space="one-hot")


def soft_update(norm: bool, dtype: torch.dtype = torch.float32) -> Work:
    updater = SoftUpdate(dqn(norm).to(dtype), tau=0.005)
    return lambda: [updater.step() for _ in range(CALLS)]


def hard_update() -> Work:
    updater = HardUpdate(dqn(norm=False), value_network_update_interval=50)
    return lambda: [updater.step() for _ in range(CALLS)]


def reassignment() -> Work:
    losses, bystander = [dqn(norm=True) for _ in range(50)], nn.BatchNorm1d(4)
    values = [torch.zeros(4) for _ in range(CALLS)]

    def work() -> object:
        for value in values:
            bystander.running_mean = value
        return losses

    return work


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, set_up in {
        "soft update": functools.partial(soft_update, norm=False),
        "soft update, BatchNorm": functools.partial(soft_update, norm=True),
        "soft update, BatchNorm, bfloat16": functools.partial(soft_update, norm=True, dtype=torch.bfloat16),
        "hard update, every 50th step": hard_update,
        "reassigning a buffer beside 50 losses": reassignment,
    }.items():
        stock, plugin = (seconds / CALLS * 1e6 for seconds in stock_and_plugin(set_up, rounds=15))
        print(f"{name}: stock {stock:.1f} us, plugin {plugin:.1f} us, {plugin / stock:.2f} times stock's time")
