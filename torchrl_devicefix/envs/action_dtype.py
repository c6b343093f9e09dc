"""Under autocast a policy gives half-precision actions, which the env's spec does not allow for."""

from __future__ import annotations

from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, fix_function

FIX = Fix(
    "envs.autocast",
    "Under autocast an env gets half-precision actions, and one that uses NumPy fails on bfloat16.",
    remedy="It gets them in the dtype of its spec.",
)
_HALF = (torch.bfloat16, torch.float16)


@fix_function(FIX, "step", cast(Any, EnvBase))
def _step(env: EnvBase, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
    if torch._C._is_any_autocast_enabled():  # the policy may be on another device than the env
        for key in env.action_keys:
            action = tensordict.get(key, None)
            if (widened := _in_dtype_of(env.full_action_spec[key], action)) is not action:
                changed_results(FIX)
                tensordict.set(key, widened)
    return upstream(tensordict)


class _Spec(TensorSpec):
    @fix(FIX)
    def to_numpy(self, upstream: Upstream, val: Any, *args: Any, **kwargs: Any) -> Any:
        """For a policy that enters autocast by itself. NumPy has float16, but no bfloat16."""
        is_foreign = getattr(val, "dtype", None) is torch.bfloat16
        return upstream(_in_dtype_of(self, val) if is_foreign else val, *args, **kwargs)


def _in_dtype_of(spec: TensorSpec, action: Any) -> Any:
    is_half = isinstance(action, torch.Tensor) and action.dtype in _HALF
    return action.to(spec.dtype) if is_half and spec.dtype is not None and spec.dtype.is_floating_point else action
