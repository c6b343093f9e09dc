"""A Collector that runs the user's own policy goes on after that policy has been moved or cast."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector

from torchrl_devicefix.collectors.devices import place_buffer_entries
from torchrl_devicefix.devices.location import spec_devices, weights_device
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "collectors.policy_moves",
    "A collector fails at its next batch after the policy that it runs has been moved or cast.",
    remedy="It brings the env's data to the policy's new device and dtype.",
)
# On the collector: the device that the policy's weights were last seen on, and their dtype when it was built.
_DEVICE, _DTYPE = "_weights_device", "_weights_dtype"


class CollectorPolicyMoves(Collector):
    @fix(FIX)
    def _setup_policy_and_weights(self: Any, upstream: Upstream, policy: Any) -> None:
        upstream(policy)
        if (weight := _first_weight(self)) is not None:
            vars(self).update({_DEVICE: weight.device, _DTYPE: weight.dtype})

    @fix(FIX)
    def rollout(self: Any, upstream: Upstream) -> TensorDictBase:
        with self._following_policy():
            return upstream()

    @adds(FIX)
    def _following_policy(self: Any) -> contextlib.AbstractContextManager[None]:
        """Also for a loop that stands in for ``rollout``, and may have been mounted over it."""
        own, weight = vars(self), _first_weight(self)
        if weight is None:
            return contextlib.nullcontext()
        if own.setdefault(_DEVICE, weight.device) != weight.device:
            _follow(self)
        env_dtype = own.setdefault(_DTYPE, weight.dtype)
        if env_dtype == weight.dtype or getattr(own.get("_wrapped_policy_maybe_compiled"), "func", None) is _run_in:
            return contextlib.nullcontext()
        policy = functools.partial(_run_in, self._wrapped_policy, env_dtype, weight.dtype)
        return shadowed(self, _wrapped_policy_maybe_compiled=policy)


def _first_weight(collector: Any) -> torch.Tensor | None:
    policy = getattr(collector, "policy", None)
    weights = policy.parameters() if isinstance(policy, torch.nn.Module) else ()
    return next((weight for weight in weights if weight.is_floating_point() and not weight.is_meta), None)


def _follow(collector: Any) -> None:
    """Set the collector up as if it had been built now."""
    if (device := weights_device(collector.policy)) is None:  # it is spread over devices, and places its own inputs
        return
    vars(collector)[_DEVICE] = collector.policy_device = device
    collector._sync_policy = collector._get_sync_fn(device)
    if collector.env_device is None and len(homes := spec_devices(collector.env)) == 1:
        collector.env_device = homes.pop()
        collector._sync_env = collector._get_sync_fn(collector.env_device)
    collector._cast_to_policy_device = collector._cast_to_env_device = True
    # What the policy wrote last and the env has passed on, such as a recurrent state, is where the env is.
    collector._carrier_has_no_device = True
    collector._carrier.clear_device_()
    if collector._use_buffers and collector.storing_device is None:
        buffer = collector._final_rollout = collector._final_rollout.copy().clear_device_()  # the user may hold it
        place_buffer_entries(collector, buffer)
    collector.policy_weights = TensorDict.from_module(collector._wrapped_policy_uncompiled).data
    if collector.cudagraphed_policy:  # the graph reads the memory that the weights have left
        collector._wrapped_policy_maybe_compiled = None


def _run_in(policy: Callable[..., Any], env_dtype: torch.dtype, dtype: torch.dtype, inputs: TensorDictBase) -> Any:
    """The env and the batch keep the dtype that they had, and the entries that the policy only reads their values."""

    def cast(source: torch.dtype, target: torch.dtype, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.to(target) if leaf.dtype == source else leaf

    given = inputs.apply(functools.partial(cast, env_dtype, dtype))
    before = dict(given.items(True, True))
    outputs = policy(given)
    untouched = [key for key, leaf in outputs.items(True, True) if leaf is before.get(key)]
    return inputs.update(outputs.exclude(*untouched).apply(functools.partial(cast, dtype, env_dtype)))
