"""Where each tensor or spec of an object ought to be.

A trainer or a collector may rightly span devices, so a value is judged by the nearest part above it that
has a device: an env, a storage, an optimizer, or an outermost module.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec

from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.diagnostics.inventory import Node, instance_of, walk, with_index

#: The devices that are right. Empty where any is.
Home = frozenset[torch.device]
ANYWHERE: Home = frozenset()


def home_of(node: Node, inherited: Home) -> Home:
    """The home of a node, given its parent's."""
    value, owner = node.value, node.parent.value if node.parent else None
    if isinstance(owner, torch.optim.Optimizer) and node.step.startswith(".state"):
        return _home(*(parameter.device for parameter, state in owner.state.items() if state is value))
    if node.step == '["step"]' and any(isinstance(above.value, torch.optim.Optimizer) for above in node.lineage()):
        return ANYWHERE  # optimizers count on the CPU
    if node.step in (".gamma", ".lmbda") and instance_of(owner, "torchrl.objectives.value", "ValueEstimatorBase"):
        return ANYWHERE  # the estimator takes them to the data when it runs
    if _is_env(value):
        return _home_of_env(value)
    if instance_of(owner, "torchrl.envs.batched_envs", "BatchedEnvBase") and not node.step.endswith("_spec"):
        return ANYWHERE  # its buffers are on its workers' devices
    if instance_of(owner, "torchrl.collectors", "Collector"):
        if isinstance(value, nn.Module) and owner.policy_device is not None:  # type: ignore[union-attr]
            return _home(owner.policy_device)  # type: ignore[union-attr]
        if node.step == "._final_rollout":
            return _home(owner.storing_device)  # type: ignore[union-attr]
    if instance_of(owner, "torchrl.data", "Storage"):
        return _home(getattr(owner, "device", None)) if node.step == "._storage" else ANYWHERE
    if isinstance(value, torch.optim.Optimizer):
        return _majority(parameter for group in value.param_groups for parameter in group["params"])
    is_data_by_itself = node.parent is None and isinstance(value, TensorDictBase | TensorSpec)
    if not inherited and (isinstance(value, nn.Module) or is_data_by_itself):
        return _home_of_weights(value)
    return inherited


def _home(*devices: object) -> Home:
    return frozenset(device for device in map(with_index, devices) if device is not None)


def _is_env(value: object) -> bool:
    return instance_of(value, "torchrl.envs.common", "EnvBase")


def _home_of_env(env: nn.Module) -> Home:
    """A transformed env also spans its base env's devices, and those that its transforms cast to."""
    home = _home(env.device)
    if not home:
        specs = (node for node in walk([("", env)]) if node.is_leaf and isinstance(node.value, TensorSpec))
        home = _home(*(node.device for node in specs))
    if instance_of(env, "torchrl.envs", "TransformedEnv"):
        casts = [module for module in env.modules() if instance_of(module, "torchrl.envs", "DeviceCastTransform")]
        if casts or with_index(env.base_env.device) is None:  # type: ignore[union-attr]
            home |= _home_of_env(env.base_env) | _home(*(cast.device for cast in casts))  # type: ignore[arg-type]
    return home


def _home_of_weights(value: object) -> Home:
    """Where most of the parameters are, or else most of the buffers, or else most of anything."""
    if isinstance(value, nn.Module) and (home := _majority(value.parameters()) or _majority(value.buffers())):
        return home
    return _majority(node.value for node in walk([("", value)]) if isinstance(node.value, torch.Tensor))


def _majority(tensors: Iterable[torch.Tensor]) -> Home:
    """By number of elements. An accelerator wins a draw, since things get left behind on the CPU."""
    sizes: collections.Counter[torch.device] = collections.Counter()
    for tensor in tensors:
        sizes[tensor.device] += 1 if is_lazy(tensor) else tensor.numel()
    return _home(max(sizes, key=lambda device: (sizes[device], is_accelerator(device)), default=None))
