"""Two ranks, which meet through a file and talk over loopback."""

import itertools
import os
import warnings
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torchrl.objectives import SoftUpdate, TD3Loss

from tests.objectives import layers, zoo

# They draw no random numbers, and average over rows that do not see each other.
PLAIN_MEANS = ["BCLoss", "DDPGLoss", "DDPGLoss/shared", "DQNLoss", "DTLoss", "DiscreteCQLLoss", "DiscreteIQLLoss"]
PLAIN_MEANS += ["DiscreteSACLoss", "IQLLoss", "IQLLoss/apart", "QMixerLoss", "RewardModelLoss"]
KINDS = ["batch norm", "noisy", "recurrent"]


def on_two_ranks(work, tmp_path):
    torch.multiprocessing.start_processes(join, (work, tmp_path), 2, start_method="forkserver")


def join(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    work(rank)
    distributed.barrier()
    distributed.destroy_process_group()


def batch_of(name, rank, dtype):
    batch = zoo.batch_for(name)
    return batch.apply(lambda leaf: (leaf * (1 - rank / 2)).to(dtype) if leaf.is_floating_point() else leaf)


def trained(name, layer, seed, batch, wrap, dtype=torch.float32):
    torch.manual_seed(seed)
    loss = layers.build(name, layer).to(dtype)
    has_targets = any(child.startswith("target_") and child.endswith("_params") for child, _ in loss.named_children())
    updaters = [SoftUpdate(loss, tau=0.25)] if has_targets else []
    run, optimizer = wrap(loss), torch.optim.SGD(loss.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        layers.total(run(batch.clone())).backward()
        for stepper in (optimizer, *updaters):
            stepper.step()
    return torch.cat([weight.detach().flatten().float() for weight in loss.parameters()])


def across_ranks(loss):
    return DistributedDataParallel(loss, find_unused_parameters=True)


def train_every_loss(rank):
    for name, layer, dtype in layers.combinations(KINDS, 1):
        if name != "ExponentialQuadraticCost":  # it has no weights
            weights = trained(name, layer, rank, batch_of(name, rank, dtype), across_ranks, dtype)
            both = [torch.empty_like(weights) for _ in range(2)]
            distributed.all_gather(both, weights)
            assert torch.equal(*both), (name, layer, dtype)
    for name, layer in zip(PLAIN_MEANS, itertools.cycle(["noisy", "recurrent"])):
        batches = [batch_of(name, one, torch.float32) for one in range(2)]
        alone = trained(name, layer, 0, torch.cat(batches), lambda loss: loss)
        assert torch.allclose(trained(name, layer, rank, batches[rank], across_ranks), alone, atol=1e-5), name


@pytest.mark.fixes("losses.distributed", raises=torch.multiprocessing.ProcessRaisedException, match="ready only once")
def test_ranks_end_with_equal_weights(tmp_path, served):
    on_two_ranks(train_every_loss, tmp_path)


def wrap_critics(rank):
    def critic():
        return zoo.head(DistributedDataParallel(zoo.Net(zoo.OBS + zoo.ACT, 1)), ["action"], ["state_action_value"])

    for critics in (critic(), [critic(), critic()]):
        try:
            TD3Loss(zoo.actor(), critics, bounds=(-1, 1))
        except TypeError as error:
            assert "DistributedDataParallel(loss)" in str(error)
        else:
            raise AssertionError("the critic was accepted")
    trunk = zoo.Module(DistributedDataParallel(zoo.Net(zoo.OBS, zoo.OBS)), ["observation"], ["hidden"])
    TD3Loss(zoo.actor(trunk), zoo.critic(trunk), bounds=(-1, 1), separate_losses=True)  # only the actor trains it


@pytest.mark.fixes("losses.distributed", raises=torch.multiprocessing.ProcessRaisedException, match="was accepted")
def test_an_ensemble_refuses_a_critic_that_it_would_not_synchronise(tmp_path, served):
    on_two_ranks(wrap_critics, tmp_path)
