"""The policy's call in the loops of a collector and of a rollout is replayed."""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from torchrl_devicefix.replaying import calls
from torchrl_devicefix.swap import Fix, Upstream, fix_function
from torchrl_devicefix.swap.overrides import overrides_of

FIX = Fix(
    "replaying.policies",
    "Most of a small policy's call goes to tensordicts, modules and distribution objects.",
    remedy="In a collector and in a rollout its torch calls are recorded and replayed, with the same actions.",
    after="torchrl.envs",
)
fix_function(FIX, "_apply", cast(Any, TensorDictModuleBase))(calls.forget_and_move)
(_SWITCH,) = overrides_of[FIX.name]


def act(policy: Any, data: Any) -> Any:
    """``policy(data)``."""
    if _SWITCH.live and isinstance(policy, TensorDictModuleBase):
        return calls.call(FIX, policy, "__call__", policy, (data,), {})
    return policy(data)


def _with_replayed_policy(env: Any, upstream: Upstream, **options: Any) -> Any:
    """For torchrl's own loops, which run wherever the fast step has none."""
    if not torch.compiler.is_compiling():
        options["policy"] = functools.partial(act, options["policy"])
    return upstream(**options)


for _loop in ("_rollout_stop_early", "_rollout_nonstop"):
    fix_function(FIX, _loop, cast(Any, EnvBase))(_with_replayed_policy)
