"""Where a Collector's policy, env and batch live, and when it waits for a copy between them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, unravel_key
from tensordict.utils import is_non_tensor
from torchrl.collectors import Collector
from torchrl.envs.common import _do_nothing
from torchrl.modules import RandomPolicy

from torchrl_devicefix.collectors.lazy_policy import shape_before_copying
from torchrl_devicefix.devices.backends import CPU, is_accelerator, torchrl_waits_for, wait_for_copies
from torchrl_devicefix.devices.location import devices_in, spec_devices, weights_device
from torchrl_devicefix.devices.specs import follow
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.swap.steering import shadowed

WAITS = Fix(
    "collectors.waits",
    "A collector refuses accelerators other than CUDA, MPS and NPU, and lets an env read an action in flight.",
    remedy="It takes any accelerator, and waits for each copy before it is read.",
)
PLACEMENT = Fix(
    "collectors.placement",
    "A collector ignores where the policy's weights are, and fails when the policy and the env are apart.",
    remedy="Every placement of policy, env and storage gives the all-CPU run's data.",
)
TRAJ_IDS = ("collector", "traj_ids")


def _waiter(name: str, destination: str) -> property:
    """Replace a waiting function that upstream picks once, before it knows the env's device."""

    def get(collector: Any) -> Callable[[], None]:
        return functools.partial(_wait_for_carrier, collector, getattr(collector, destination))

    def keep_for_unpatch(collector: Any, function: Callable[[], None]) -> None:
        vars(collector)[name] = function

    return property(get, keep_for_unpatch)


def _wait_for_carrier(collector: Any, destination: torch.device | None) -> None:
    wait_for_copies(devices_in(collector._carrier), destination)


class CollectorDevices(Collector):
    policy_device: torch.device | None
    env_device: torch.device | None
    _cast_to_env_device: bool
    _policy_output_keys: Any

    _sync_policy = adds(WAITS)(_waiter("_sync_policy", "policy_device"))  # type: ignore[type-var]
    _sync_env = adds(WAITS)(_waiter("_sync_env", "env_device"))  # type: ignore[type-var]
    _sync_storage = adds(WAITS)(_waiter("_sync_storage", "storing_device"))  # type: ignore[type-var]

    @fix(WAITS)
    def _get_sync_fn(self, upstream: Upstream, device: torch.device | None) -> Callable[[], None]:
        if device is None or device.type == "cpu" or torchrl_waits_for(device, in_collectors=True):
            return upstream(device)
        return torch.get_device_module(device).synchronize if is_accelerator(device) else _do_nothing

    @fix(PLACEMENT)
    def _setup_policy_and_weights(self, upstream: Upstream, policy: Any) -> None:
        shape_before_copying(policy, self.env, self.policy_device, self.trust_policy)
        upstream(policy)
        is_a_copy = self.policy is not policy or self.worker_idx is not None
        if is_a_copy and self.policy_device is not None and isinstance(self.policy, torch.nn.Module):
            _bring_specs_along(self.policy, self.policy_device)

    @fix(PLACEMENT)
    def _apply_env_device(self, upstream: Upstream) -> None:
        # This runs after the policy is set up, so an inferred device never makes the collector copy the policy.
        upstream()
        if isinstance(self.policy, RandomPolicy) and is_accelerator(self.env_device):
            # Its spec is from before the env moved, in a dtype that the device may lack. It still draws where it did.
            spec = self.policy.action_spec
            self.policy.action_spec = follow(spec, lambda probe: probe.to(self.env_device).to(probe.device))
        if self.policy_device is None:
            device = weights_device(self.policy)
            if isinstance(self.policy, RandomPolicy) and self.storing_device is None:
                device = self.policy.action_spec.device or CPU  # it was built before the env moved
            if device is not None and (is_accelerator(device) or is_accelerator(self.env_device)):
                self.policy_device = device
                self._cast_to_policy_device = device != self.env_device
        if self.env_device is None and is_accelerator(self.policy_device) and spec_devices(self.env) == {CPU}:
            self.env_device = CPU
        if self.policy_device is not None and self.policy_device != self.env_device:
            self._cast_to_policy_device = self._cast_to_env_device = True

    @fix(PLACEMENT)
    def _maybe_make_final_rollout(self, upstream: Upstream, make_rollout: bool) -> None:
        declared = [unravel_key(key) for key in getattr(self._wrapped_policy_uncompiled, "out_keys", None) or ()]
        with contextlib.nullcontext() if declared else _noting_non_tensors(self, declared):
            upstream(make_rollout)
        self._policy_output_keys = list(dict.fromkeys([*self._policy_output_keys, *declared]))
        if make_rollout and self.storing_device is None:
            place_buffer_entries(self, self._final_rollout)

    @fix(PLACEMENT)
    def rollout(self, upstream: Upstream) -> TensorDictBase:
        if not (spreads_entries(self) and self._should_use_random_frames()):
            return upstream()
        # A nested action that names the env's device could not be moved to the policy's, where its buffer is.
        draw = self.env.rand_action
        with shadowed(self.env, rand_action=lambda data: draw(data).clear_device_()):
            return upstream()

    @fix(PLACEMENT)
    def _postproc(self, upstream: Upstream, tensordict_out: TensorDictBase) -> TensorDictBase:
        if spreads_entries(self) and isinstance(tensordict_out, LazyStackedTensorDict):
            # A policy's nested outputs name its device in some steps only, and a lazy stack wants them all alike.
            for step in tensordict_out.tensordicts:
                step.clear_device_()
        return upstream(tensordict_out)


def spreads_entries(collector: Any) -> bool:
    """Whether a batch has the policy's entries on one device and the env's on another."""
    return collector.storing_device is None and collector.policy_device not in (None, collector.env_device)


def _noting_non_tensors(collector: Any, keys: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Upstream runs a policy that declares nothing to see what it writes, and overlooks all but tensors."""
    policy = collector._wrapped_policy_uncompiled
    if collector.compiled_policy or collector.cudagraphed_policy or getattr(policy, "spec", None) is not None:
        return contextlib.nullcontext()

    def run(inputs: TensorDictBase) -> TensorDictBase:
        given, outputs = _non_tensor_keys(inputs), policy(inputs)
        keys.extend(key for key in _non_tensor_keys(outputs) if key not in given)
        return outputs

    return shadowed(collector, _wrapped_policy_maybe_compiled=run)


def _non_tensor_keys(data: Any, prefix: tuple[str, ...] = ()) -> list[Any]:
    """A lazy stack is not entered, since its entries need not stack."""
    keys = []
    for name, value in data.items() if type(data) is TensorDict else ():
        key = (*prefix, name)
        keys += [unravel_key(key)] if is_non_tensor(value) else _non_tensor_keys(value, key)
    return keys


def _bring_specs_along(policy: torch.nn.Module, device: torch.device) -> None:
    """Upstream moves a copy's weights one by one, which leaves its specs and distribution bounds behind."""
    # Not `policy.to`: weights on meta are yet to arrive, and a recurrent layer would give up those that it shares.
    for part in policy.modules():
        if not vars(part).keys().isdisjoint(("_spec", "spec", "distribution_kwargs")):
            part._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device), recurse=False)


def place_buffer_entries(collector: Any, buffer: TensorDictBase) -> None:
    """With no storing device each entry stays where it is made, so its buffer has to be there too."""
    homes = {}
    if collector.policy_device is not None:
        for key in collector._policy_output_keys:
            # What a policy writes under "next", such as a recurrent state, comes back with the env's results.
            through_env = isinstance(key, tuple) and key[0] == "next"
            homes[key] = (collector.env_device if through_env else None) or collector.policy_device
    if collector.track_traj_ids:
        homes[TRAJ_IDS] = collector._carrier.get(TRAJ_IDS).device
    entries = set(buffer.keys(True, True))
    for key, device in homes.items():
        if key in entries and buffer.get(key).device != device:
            buffer.set(key, buffer.get(key).to(device))
