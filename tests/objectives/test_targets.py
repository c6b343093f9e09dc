"""Targets in half precision, of shared trunks and of frozen weights."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchrl.checkpoint import Checkpoint
from torchrl.objectives import DDPGLoss, DQNLoss, HardUpdate, SoftUpdate, TD3Loss

from tests.objectives import zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
SHARING = {
    "one critic": lambda actor, critic, **options: DDPGLoss(actor, critic(), **options),
    "ensemble": lambda actor, critic, **options: TD3Loss(actor, critic(), bounds=(-1, 1), **options),
    "list": lambda actor, critic, **options: TD3Loss(actor, [critic(), critic()], bounds=(-1, 1), **options),
}
UPDATERS = {
    0.25: lambda loss: SoftUpdate(loss, tau=0.25),
    1.0: lambda loss: HardUpdate(loss, value_network_update_interval=1),
}


def share_that_arrives(name, share, device, **options):
    trunk = zoo.Module(layer := nn.Linear(zoo.OBS, zoo.OBS), ["observation"], ["hidden"])
    nn.init.zeros_(layer.weight)
    loss = SHARING[name](zoo.actor(trunk), lambda: zoo.critic(trunk), **options)
    updater = UPDATERS[share](loss)
    loss.to(device)
    nn.init.ones_(layer.weight)
    updater.step()
    targets = loss.target_value_network_params if name == "one critic" else loss.target_qvalue_network_params
    return targets["module", "0", "module", "weight"].unique().item()


@pytest.mark.fixes("losses.shared_targets")
@pytest.mark.parametrize("share", UPDATERS)
@pytest.mark.parametrize("name", ["one critic", "ensemble"])
def test_the_target_follows_a_trunk_that_the_actor_trains(name, share, accelerator):
    assert share_that_arrives(name, share, accelerator, separate_losses=True) == share


@pytest.mark.parametrize(("name", "separate"), [("one critic", False), ("list", False), ("list", True)])
def test_a_trunk_that_torchrl_updates_is_not_updated_twice(name, separate):
    assert share_that_arrives(name, 0.25, "cpu", separate_losses=separate) == 0.25


def run(dtype, tau=0.005):
    torch.manual_seed(0)
    net = nn.Sequential(nn.BatchNorm1d(zoo.OBS), nn.Linear(zoo.OBS, zoo.ACT)).bfloat16()
    loss = DQNLoss(zoo.greedy(net), action_space="one-hot").to(dtype)
    updater = SoftUpdate(loss, tau=tau)
    for tensor in (net[0].weight, net[0].running_var):
        tensor.data.fill_(1.5)
    return loss, updater


def targets_after(steps, loss, updater):
    for _ in range(steps):
        updater.step()
    return torch.cat([leaf.flatten().float().cpu() for leaf in loss.target_value_network_params.values(True, True)])


@pytest.mark.fixes("losses.half_targets")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_target_is_the_rounded_float32_one(dtype):
    expected = targets_after(200, *run(torch.float32, tau=0.0005)).to(dtype).float()
    assert expected.max() > 1.04
    assert torch.equal(targets_after(200, *run(dtype, tau=0.0005)), expected)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from(["loss", "updater first", "updater last", "copy", "move"]))
def test_a_half_precision_target_resumes_exactly(accelerator, saved_at, loaded_at, way):
    loss, updater = run(torch.bfloat16)
    targets_after(saved_at, loss, updater)
    twin, twins_updater = run(torch.bfloat16)
    targets_after(loaded_at, twin, twins_updater)
    loads = [(twins_updater, updater.state_dict()), (twin, dict(loss.state_dict()))]  # a dict has no metadata
    if way in ("copy", "move"):
        twin, twins_updater = copy.deepcopy((loss, updater))
        twin.to(accelerator if way == "move" else "cpu")
    else:
        chosen = {"loss": [(twin, loss.state_dict())], "updater first": loads, "updater last": loads[::-1]}
        for part, state in chosen[way]:
            part.load_state_dict(through_a_file(state))
    assert torch.equal(targets_after(3, twin, twins_updater), targets_after(3, loss, updater))
    ours, theirs = (one.state_dict()["devicefix"]["targets"] for one in (twins_updater, updater))
    assert all(torch.equal(ours[path].cpu(), total) for path, total in theirs.items())


def test_the_sums_pass_through_a_checkpoint_and_stock_ignores_them(tmp_path):
    (loss, updater), (twin, twins_updater) = run(torch.bfloat16), run(torch.bfloat16)
    targets_after(7, loss, updater)
    Checkpoint(loss_module=loss, target_updater=updater).save(tmp_path / "saved")
    Checkpoint(loss_module=twin, target_updater=twins_updater).load(tmp_path / "saved")
    assert torch.equal(targets_after(30, twin, twins_updater), targets_after(30, loss, updater))
    states = loss.state_dict(), updater.state_dict()
    with stock_torchrl():
        twin.load_state_dict(states[0])
        twins_updater.load_state_dict(states[1])
    with pytest.raises(ValueError, match="dict of tensors"):
        updater.load_state_dict({"initialized": False, "devicefix": {"version": 3, "targets": [1]}})
    assert updater.initialized


def test_a_write_to_a_half_precision_target_is_obeyed():
    loss, updater = run(torch.bfloat16)
    targets_after(3, loss, updater)
    loss.target_value_network_params.data.zero_()
    assert targets_after(1, loss, updater).abs().max() < 0.01


def test_a_compiled_update_gives_the_same_targets():
    loss, updater = run(torch.bfloat16)
    updater.step = torch.compile(updater.step, backend="eager", fullgraph=True)
    assert torch.equal(targets_after(9, loss, updater), targets_after(9, *run(torch.bfloat16)))


@pytest.mark.fixes("losses.target_buffers")
@pytest.mark.parametrize("share", UPDATERS)
def test_the_target_follows_a_layer_that_is_thawed_later(share):
    encoder = nn.Linear(zoo.OBS, zoo.OBS).requires_grad_(False)
    nn.init.zeros_(encoder.weight)
    loss = DQNLoss(zoo.greedy(nn.Sequential(encoder, nn.Linear(zoo.OBS, zoo.ACT))), action_space="one-hot")
    updater = UPDATERS[share](loss)
    updater.step()
    nn.init.ones_(encoder.requires_grad_().weight)
    updater.step()
    assert loss.target_value_network_params["module", "0", "module", "0", "weight"].unique().item() == share
