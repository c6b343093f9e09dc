"""Loading the state of a TransformedEnv, alone and inside another module."""

import pytest
import torch
from torch import nn
from torchrl.envs import ObservationNorm, SerialEnv, StepCounter, TransformedEnv, VecNormV2

from tests.envs.transforms.envs import Ticker, assert_same, snapshot, ticker, used
from tests.stock import stock_torchrl
from torchrl_devicefix.envs.transforms import transformed_env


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
