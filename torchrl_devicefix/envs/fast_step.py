"""The fast paths of any env with flat specs. DMControl's have the same ones, under fixes of their own."""

from __future__ import annotations

from typing import Any

from torchrl.envs import DMControlWrapper, EnvBase

from torchrl_devicefix.envs.stepping import resetting, serial, transformed
from torchrl_devicefix.envs.stepping.adapter import Adapter
from torchrl_devicefix.envs.stepping.random_action import RandomActions
from torchrl_devicefix.envs.stepping.stepper import Stepper
from torchrl_devicefix.swap import Fix

STEP = Fix(
    "envs.fast_step",
    "Each step of an env searches its specs, to check shapes that are right and to find the keys that go on.",
    remedy="It works those out once, with the same results.",
)
SERIAL = Fix(
    "envs.fast_serial",
    "A SerialEnv spends most of a step on a tensordict for each env.",
    remedy="It writes their outputs straight into its buffer, with the same results.",
)
TRANSFORMED = Fix(
    "envs.fast_transformed",
    "A TransformedEnv repeats generic checks at every step, and makes an inverse pass that may have nothing to do.",
    remedy="It skips them, with the same results.",
)


def _is_not_dm_control(env: Any) -> bool:
    return DMControlWrapper not in type(env).__mro__


def _is_bare(env: Any) -> bool:
    return "base_env" not in env._modules and _is_not_dm_control(env)


_ADAPTER = Adapter(STEP, EnvBase, Stepper, serves=_is_bare)
_ADAPTER.install()
resetting.install(STEP, _ADAPTER)
RandomActions(STEP, _is_not_dm_control)
serial.install(SERIAL, _is_not_dm_control)
transformed.install(TRANSFORMED, _is_not_dm_control)
