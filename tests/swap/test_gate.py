"""A fast path steps aside for a patch anywhere, and says why."""

import logging
from unittest import mock

import pytest
import torch
from torchrl.envs import CatFrames, EnvBase, GymLikeEnv, StepCounter, TransformedEnv
from torchrl.envs.utils import _StepMDP

import torchrl_devicefix
from tests.collectors.builders import collector_of
from tests.envs.dm_control.helpers import cartpole
from tests.stock import stock_torchrl

PATCHED = [
    *((EnvBase, name) for name in ("step", "step_and_maybe_reset", "_step_and_maybe_reset", "maybe_reset", "reset")),
    *((EnvBase, name) for name in ("rollout", "_rollout_stop_early", "_rollout_nonstop", "rand_action", "any_done")),
    (EnvBase, "_step_proc_data"),
    *((GymLikeEnv, name) for name in ("_step", "_reset", "read_obs", "read_reward", "read_action", "read_done")),
    (_StepMDP, "__call__"),
]


def work(env):
    env.rollout(3)
    env.rollout(7, break_when_any_done=False)
    env.rollout(3, lambda td: td.set("action", torch.ones(1, dtype=torch.float64)))
    next(iter(collector_of(env)))


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: TransformedEnv(env, StepCounter())], ids=["bare", "under"]
)
@pytest.mark.parametrize(("cls", "name"), PATCHED, ids=lambda value: getattr(value, "__name__", value))
def test_a_late_patch_on_a_base_class_is_called_as_often_as_on_stock(cls, name, wrap):
    def calls():
        work(env := wrap(cartpole()))  # the fast paths have made up their minds by now
        with mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name)) as patch:
            work(env)
        return patch.call_count

    with stock_torchrl():
        expected = calls()
    assert calls() == expected


def detail(name):
    return next(row.detail for row in torchrl_devicefix.status() if row.name == name)


def test_the_reason_is_in_the_status_and_once_in_the_debug_log(caplog):
    torchrl_devicefix.patch()
    work(cartpole())
    assert not detail("dm_control.fast_step") and not detail("collectors.fast_rollout")
    with caplog.at_level(logging.DEBUG, "torchrl_devicefix"):
        next(iter(collector_of(cartpole(), no_cuda_sync=True)))
    assert caplog.messages == ["collectors.fast_rollout steps aside: the collector has no_cuda_sync"]
    assert "the collector has no_cuda_sync" in detail("collectors.fast_rollout")


def test_the_reason_names_an_overridden_method():
    env = cartpole()
    env.read_obs = env.read_obs
    TransformedEnv(env, CatFrames(2, dim=-1, in_keys=["position"])).rollout(2)
    assert "has its own read_obs" in detail("dm_control.fast_step")
