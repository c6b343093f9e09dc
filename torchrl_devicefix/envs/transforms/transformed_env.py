"""A TransformedEnv inside another module."""

from __future__ import annotations

from typing import Any

import torchrl.envs
from torch import nn

from torchrl_devicefix.envs.transforms.device_cast import CastingTransformedEnv
from torchrl_devicefix.swap import Upstream, fix

_CHILDREN = ("_transform.", "base_env.")


class _HeldTransformedEnv(torchrl.envs.TransformedEnv):
    @fix("transforms.env_in_module")
    def _load_from_state_dict(self, upstream: Upstream, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # The env saves its transform's entries as its own and nothing of its base env, but a parent module loads
        # by walking both children. It takes their entries from `state` once this method has returned.
        for key in [key for key in state if key.startswith(prefix)]:
            if not (name := key.removeprefix(prefix)).startswith(_CHILDREN):
                state[f"{prefix}_transform.{name}"] = state.pop(key)
        if not isinstance(self.base_env, torchrl.envs.TransformedEnv):
            unsaved = nn.Module.state_dict(self.base_env, prefix=f"{prefix}base_env.")
        else:
            unsaved = self.base_env.state_dict(prefix=f"{prefix}base_env.")
        if not any(key.startswith(f"{prefix}base_env.") for key in state):
            state.update({key: value for key, value in unsaved.items() if key.startswith(prefix)})
        upstream(state, prefix, *args)


class TransformedEnv(_HeldTransformedEnv, CastingTransformedEnv):
    """``torchrl.envs.TransformedEnv`` that loads its state as part of another module."""
