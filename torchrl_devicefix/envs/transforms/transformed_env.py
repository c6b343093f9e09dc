"""A TransformedEnv inside another module."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.envs
from torch import nn

from torchrl_devicefix.envs.transforms.device_cast import CastingTransformedEnv
from torchrl_devicefix.state.parent_env import data_device, flatten
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.workers.nesting import layers

FIX = Fix(
    "transforms.env_in_module",
    "A module that holds a TransformedEnv cannot load its state, and moves the transforms away from the env.",
    remedy="The parent loads what it saved, and keeps the env and its transforms together.",
)
_CHILDREN = ("_transform.", "base_env.")
_WORK_ACROSS_DEVICES = (torchrl.envs.CatFrames, torchrl.envs.TimeMaxPool, torchrl.envs.VecNormV2)


class _HeldTransformedEnv(torchrl.envs.TransformedEnv):
    @fix(FIX)
    def state_dict(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        state = upstream(*args, **kwargs)
        # A parent's load looks the transforms' metadata up under the path that it walks. Only a save can put it there.
        metadata = getattr(kwargs.get("destination"), "_metadata", {})
        if prefix := kwargs.get("prefix"):
            for path in [path for path in metadata if f"{path}.".startswith(prefix)]:
                metadata[f"{prefix}_transform{path.removeprefix(prefix[:-1])}"] = dict(metadata[path])
        return state

    @fix(FIX)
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

    @fix(FIX)
    def _apply(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        # A parent's `to` moves the transforms' tensors but not the env. It follows where it could not run otherwise.
        before = _operand_devices(self)
        result = upstream(*args, **kwargs)
        after = _operand_devices(self)
        if after != before and len(after) == 1 and (device := after.pop()).type != "meta":
            self.to(device)
            if self.base_env.device != device:  # it is behind a DeviceCastTransform
                self.transform.to(data_device(self.base_env))
        return result


class TransformedEnv(_HeldTransformedEnv, CastingTransformedEnv):
    """``torchrl.envs.TransformedEnv`` that loads its state and moves as part of another module."""


def _operand_devices(env: Any) -> set[torch.device]:
    """The devices of the tensors that the transforms combine with the env's data."""
    wrappers = [layer for layer in layers(env) if isinstance(layer, torchrl.envs.TransformedEnv)]
    transforms = [leaf for wrapper in wrappers for leaf in flatten(wrapper.transform)]
    return {
        tensor.device
        for transform in transforms
        if not isinstance(transform, _WORK_ACROSS_DEVICES)
        for tensor in (*transform.parameters(), *transform.buffers())
    }
