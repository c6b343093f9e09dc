"""Loading the state of a TransformedEnv, alone and inside another module."""

import pytest
import torch
from torch import nn
from torchrl.envs import (
    CatFrames,
    DeviceCastTransform,
    ObservationNorm,
    SerialEnv,
    StepCounter,
    TimeMaxPool,
    TransformedEnv,
    VecNormV2,
)

from tests.envs.transforms.envs import Ticker, assert_same, snapshot, ticker, used
from tests.stock import stock_torchrl
from torchrl_devicefix.envs.transforms import transformed_env
from torchrl_devicefix.testing import late_copies


def norm(loc, size=3):
    return ObservationNorm(torch.full((size,), float(loc)), torch.ones(size), ["observation"])


def with_weights():
    env = Ticker()
    env.model = nn.Linear(1, 1)
    return env


BASES = {
    "plain": Ticker,
    "with weights": with_weights,
    "transformed": lambda: ticker(norm(7), VecNormV2(["observation"])),
    "batched": lambda: SerialEnv(2, lambda: ticker(norm(7))),
}


@pytest.mark.fixes("transforms.env_in_module", raises=RuntimeError, match="Missing key")
@pytest.mark.parametrize("base", BASES)
def test_inside_a_module(base):
    def make(loc):
        env = TransformedEnv(BASES[base](), norm(loc), auto_unwrap=False).append_transform(StepCounter())
        return nn.Sequential(nn.ModuleDict({"env": env, "env2": nn.Linear(1, 1)}))

    source, target = make(2), make(0)
    base_before = snapshot(target[0]["env"].base_env)
    target.load_state_dict(source.state_dict())
    assert_same(snapshot(target), snapshot(source))
    assert_same(snapshot(target[0]["env"].base_env), base_before)


@pytest.mark.fixes("transforms.env_in_module", raises=(RuntimeError, AttributeError))
@pytest.mark.parametrize(
    "make",
    [
        lambda: ticker(norm(1)),
        lambda: TransformedEnv(ticker(norm(1)), StepCounter(), auto_unwrap=False),
        lambda: ticker(norm(1), DeviceCastTransform("cpu"), norm(2)),
    ],
    ids=["plain", "nested", "with a cast"],
)
def test_the_env_follows_its_statistics_when_a_parent_moves(make, accelerator):
    holder, twin = nn.Sequential(used(make())), used(make())
    for device in (accelerator, torch.device("cpu")):
        env = holder.to(device)[0]
        data = env.rollout(3)
        assert data.device == env.observation_spec.device == device
        torch.testing.assert_close(data["observation"].cpu(), twin.rollout(3)["observation"])


def test_an_env_that_can_stay_where_it_is_does(accelerator):
    def make():
        keys = ["observation"]
        return used(ticker(VecNormV2(keys), TimeMaxPool(keys, T=2), CatFrames(2, -1, keys)))

    with late_copies():
        data = nn.Sequential(make()).to(accelerator)[0].rollout(3)
    assert data.device.type == "cpu"
    torch.testing.assert_close(data["observation"], make().rollout(3)["observation"])


def test_missing_and_unexpected_keys_are_still_reported():
    holder = nn.ModuleDict({"env": ticker(norm(0))})
    state = holder.state_dict()
    state["env.other"] = state.pop("env.loc")
    missing, unexpected = holder.load_state_dict(state, strict=False)
    assert (missing, unexpected) == (["env._transform.loc"], ["env._transform.other"])
    assert "env.other" in state


def test_the_drop_in_with_the_swap_off():
    with stock_torchrl():
        source, target = (nn.Sequential(transformed_env.TransformedEnv(Ticker(), norm(loc))) for loc in (2, 0))
        target.load_state_dict(source.state_dict())
    assert target[0].transform.loc[0] == 2


@pytest.mark.fixes("transforms.failed_load")
def test_a_failed_load_changes_nothing():
    target = used(ticker(norm(0), VecNormV2(["observation"]), norm(0)))
    state = used(ticker(norm(1), VecNormV2(["observation"]), norm(1, size=1))).state_dict()
    before = snapshot(target)
    with pytest.raises(RuntimeError, match="size mismatch"):
        target.load_state_dict(state)
    assert_same(snapshot(target), before)


@pytest.mark.fixes("transforms.loc_and_scale")
def test_the_specs_follow_loaded_statistics():
    def make(scale):
        return ticker(ObservationNorm(0.0, scale, [], in_keys_inv=["action"]))

    target = make(1.0)
    assert target.action_spec.high.max() == 2
    target.load_state_dict(make(3.0).state_dict())
    assert target.action_spec.high.max() == 6
