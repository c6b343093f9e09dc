"""A Collector's state holds its running episodes, so that a resumed run is the same run."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from torchrl_devicefix.collectors import record as records
from torchrl_devicefix.collectors import unfinished
from torchrl_devicefix.collectors.mask_keys import mask_keys, with_masks_of
from torchrl_devicefix.placement.batched import batched_base, layers
from torchrl_devicefix.placement.devices import CPU
from torchrl_devicefix.placement.env_snapshot import load_env_state_dict, restore_env, snapshot_env
from torchrl_devicefix.placement.host_state import (
    copy_state,
    decode_tensordict,
    encode_tensordict,
    random_streams,
    set_random_streams,
)
from torchrl_devicefix.placement.packed_record import KEY, UnsafeRecordError
from torchrl_devicefix.placement.shadowing import shadowed
from torchrl_devicefix.swap import Upstream, fix

FIX = "collectors.resume"
# Plain values on the instance.
_NEEDS_RESET = "_needs_reset_after_load"
_AT_CLOSE = "_env_state_at_close"


class CollectorResume(Collector):
    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> OrderedDict:
        at_close = self.__dict__.get(_AT_CLOSE)
        with shadowed(self.env, state_dict=OrderedDict) if at_close else contextlib.nullcontext():
            state = upstream()
        if at_close and "state_dict" in at_close:
            state["env_state_dict"] = at_close["state_dict"]
        state["env_state_dict"] = copy_state(state["env_state_dict"], device=None)  # steps change frames in place
        if not _collects_in_another_thread(self):
            try:
                records.write(state, _record(self, at_close))
            except UnsafeRecordError as error:
                warnings.warn(f"The running episode is left out of the collector's state: {error}.", stacklevel=3)
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: OrderedDict, **kwargs: Any) -> None:
        record = _checked_record(self, state_dict, kwargs.get("strict", True))
        with contextlib.ExitStack() as undo:
            _prepare_undo(self, undo)
            exact = _load_env(self, state_dict, record, kwargs)
            carrier = _placed_carrier(self, record["carrier"]) if record and exact else None
            untouched = self._progress_state_dict()["stepped_frames"] == 0 and not _holds_state(state_dict, record)
            _load_the_rest(self, upstream, state_dict, kwargs, new_ids=not exact)
            if record and record["original_policy"] is not None and (original := _copied_from(self)) is not None:
                own = self._policy_w_state_dict.state_dict()
                original.load_state_dict(_with_unchanged(record["original_policy"], own), **kwargs)
            undo.pop_all()
        self.__dict__.pop(_AT_CLOSE, None)
        self.__dict__[_NEEDS_RESET] = not exact and (self.__dict__.get(_NEEDS_RESET, False) or not untouched)
        unfinished.load(self, record["trajectories"] if record and exact else None)
        if record and exact:
            self._carrier = carrier
            set_random_streams(record["random"], (self.policy_device, self.env_device))
            for name, generator in _policy_generators(self).items():
                if name in record.get("generators", ()):
                    generator.set_state(record["generators"][name])

    @fix(FIX)
    def rollout(self, upstream: Upstream) -> TensorDictBase:
        finish_loading(self)
        return upstream()

    @fix(FIX)
    def _postproc(self, upstream: Upstream, tensordict_out: TensorDictBase) -> TensorDictBase:
        batch = upstream(tensordict_out)
        unfinished.hand_back(self, batch)
        return batch

    @fix(FIX)
    def reset(self, upstream: Upstream, index: Any = None, **kwargs: Any) -> None:
        if index is None:
            self.__dict__.pop(_NEEDS_RESET, None)
            unfinished.load(self, None)
        unfinished.hand_back(self, getattr(self, "_final_rollout", self._carrier))  # so that the reset can drop some
        finish_loading(self)
        upstream(index, **kwargs)

    @fix(FIX)
    def _increment_frames(self, upstream: Upstream, numel: int) -> bool:
        # After its last batch the collector closes the env, and only then does a trainer save.
        if self._frames + numel >= self.total_frames and _loses_state_on_close(self.env):
            with contextlib.suppress(Exception):  # a run that never saves must not fail here; state_dict() will
                at_close = {"snapshot": snapshot_env(self.env)}
                if isinstance(self.env, SerialEnv | ParallelEnv):
                    at_close["state_dict"] = copy_state(self.env.state_dict(), device=None)
                self.__dict__[_AT_CLOSE] = at_close
        return upstream(numel)


def finish_loading(collector: Any) -> None:
    """Do what a load leaves to the next batch. A reset at load time would alter the loaded running statistics."""
    vars(collector).pop(_AT_CLOSE, None)
    if vars(collector).pop(_NEEDS_RESET, False):
        with torch.no_grad():
            carrier = collector.env.reset()
        if collector._carrier_has_no_device:
            carrier.clear_device_()
        collector._carrier = carrier.update(collector._carrier.select("collector", strict=False))


def rehearse_load(collector: Any, state: Mapping[str, Any]) -> None:
    """Raise if the state does not fit the env or the policy. Either way the collector stays in its episode."""
    record = _checked_record(collector, state, strict=True)
    with contextlib.ExitStack() as undo:
        _prepare_undo(collector, undo)
        _load_env(collector, state, record, {})
        if hasattr(collector, "_policy_w_state_dict"):
            collector._policy_w_state_dict.load_state_dict(state["policy_state_dict"])


def _checked_record(collector: Any, state: Mapping[str, Any], strict: bool) -> dict[str, Any] | None:
    has_weights = hasattr(collector, "_policy_w_state_dict")
    required = ("env_state_dict", "policy_state_dict")[: 1 + has_weights] if strict else ()
    if record := records.read(state, required):
        record = with_masks_of(collector.policy, record)
    if not has_weights and strict and state.get("policy_state_dict"):
        raise ValueError("Underlying policy does not have state_dict to load policy_state_dict into.")
    return record


def _collects_in_another_thread(collector: Any) -> bool:
    return collector.is_running() and collector._thread is not threading.current_thread()


def _loses_state_on_close(env: EnvBase) -> bool:
    *_, base = layers(env)
    return not env.is_closed and (batched_base(env) is not None or hasattr(type(base), "get_simulation_state"))


def _record(collector: Any, at_close: Mapping[str, Any] | None) -> dict[str, Any]:
    env = at_close["snapshot"] if at_close else snapshot_env(collector.env)
    between_steps = not vars(collector).get(_NEEDS_RESET) and "next" not in collector._carrier
    exact = between_steps and _has_every_simulation(env)
    return {
        "shapes": _shapes(collector.env),
        "env": env,
        "carrier": encode_tensordict(collector._carrier) if exact else None,
        "trajectories": unfinished.save(collector) if exact else None,
        "random": random_streams((collector.policy_device, collector.env_device)),
        "generators": {name: generator.get_state() for name, generator in _policy_generators(collector).items()},
        "original_policy": _original_policy_changes(collector),
        "mask_keys": mask_keys(collector.policy),
    }


def _policy_generators(collector: Any) -> dict[str, torch.Generator]:
    """Those of ``ProbabilisticActor(generator=...)`` and the like. A state fits only its own type of device."""
    policy = getattr(collector, "_policy_w_state_dict", None)
    return {
        f"{value.device.type}:{path}.{name}": value
        for path, module in (policy.named_modules() if isinstance(policy, torch.nn.Module) else ())
        for name, value in vars(module).items()
        if isinstance(value, torch.Generator)
    }


def _has_every_simulation(snapshot: Mapping[str, Any]) -> bool:
    if "workers" in snapshot:
        return all(map(_has_every_simulation, snapshot["workers"]))
    return snapshot["simulation"] is not None


def _shapes(env: EnvBase) -> dict[str, list[int]]:
    specs = (*env.full_observation_spec.items(True, True), *env.full_action_spec.items(True, True))
    return {str(key): list(spec.shape) for key, spec in specs if spec is not None}


def _copied_from(collector: Any) -> torch.nn.Module | None:
    """The user's policy, if the collector runs a copy of it on another device."""
    original = collector._orig_policy
    return None if original is getattr(collector, "_policy_w_state_dict", original) else original


def _original_policy_changes(collector: Any) -> dict[str, Any] | None:
    """What the user's policy has learnt, or annealed, since the collector's copy was last updated."""
    if (original := _copied_from(collector)) is None:
        return None
    own = copy_state(collector._policy_w_state_dict.state_dict())
    changes = copy_state(original.state_dict())
    for key, value in own.items():
        if isinstance(value, torch.Tensor) and key in changes and torch.equal(value, changes[key]):
            del changes[key]
    return changes


def _with_unchanged(changes: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Fill ``changes`` up in place, since its ``_metadata`` is the original policy's."""
    changes.update((key, value) for key, value in own.items() if key not in changes)
    return changes


def _prepare_undo(collector: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(vars(collector).update, {name: vars(collector)[name] for name in ("_frames", "_iter", "_carrier")})
    undo.callback(collector._traj_pool.load_state_dict, collector._traj_pool.state_dict())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for policy in (getattr(collector, "_policy_w_state_dict", None), _copied_from(collector)):
        if policy is not None:
            undo.callback(policy.load_state_dict, copy_state(policy.state_dict()))
    undo.callback(restore_env, collector.env, snapshot_env(collector.env))


def _load_env(
    collector: Any, state: Mapping[str, Any], record: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> bool:
    """Load the env, and say whether the saved episodes go on."""
    env, exact = collector.env, False
    if record is not None:
        try:
            _check_shapes(record["shapes"], _shapes(env))
            exact = restore_env(env, record["env"]) and record["carrier"] is not None
        except (ValueError, RuntimeError) as error:
            if options.get("strict", True):
                raise ValueError(
                    f"The collector's state does not fit this env: {str(error).rstrip('. ')}. Nothing was loaded. "
                    f"Delete the state's {KEY!r} entry to load the rest and start new episodes."
                ) from error
    # Upstream saves nothing of a plain env, and would then miss the keys of one that has parameters.
    if state.get("env_state_dict") or ("env_state_dict" in state and isinstance(env, TransformedEnv)):
        load_env_state_dict(env, state["env_state_dict"], options)
    return exact


def _check_shapes(saved: Mapping[str, list[int]], here: Mapping[str, list[int]]) -> None:
    for key in sorted({*saved, *here}):
        if saved.get(key) != here.get(key):
            raise ValueError(f"{key!r} is {saved.get(key, 'absent')} there and {here.get(key, 'absent')} here")


def _holds_state(state: Mapping[str, Any], record: Mapping[str, Any] | None) -> bool:
    """Whether the load touched the env. If not, a collector that has not stepped is at a clean episode's start."""

    def has_leaves(value: Any) -> bool:
        if isinstance(value, Mapping):
            return any(has_leaves(item) for key, item in value.items() if key not in ("buffers", "random"))
        return any(map(has_leaves, value)) if isinstance(value, list) else value is not None

    return has_leaves(state.get("env_state_dict")) or has_leaves(record and record["env"])


def _load_the_rest(
    collector: Any, upstream: Upstream, state: Mapping[str, Any], options: Mapping[str, Any], new_ids: bool
) -> None:
    """Have upstream load the policy and the counters."""
    state = {**state, **{name: int(state[name]) for name in records.COUNTERS}}
    steering: dict[str, Any] = {"track_traj_ids": collector.track_traj_ids and new_ids}
    if not hasattr(collector, "_policy_w_state_dict"):  # upstream insists on one
        steering["_policy_w_state_dict"], state["policy_state_dict"] = torch.nn.Module(), {}
    if not new_ids and state.get("traj_pool") is not None:
        collector._traj_pool.load_state_dict(state["traj_pool"])
    collector._carrier = collector._carrier.copy()
    with shadowed(collector, **steering), shadowed(collector.env, load_state_dict=lambda *_, **__: None):
        upstream(state, **options)


def _placed_carrier(collector: Any, encoded: Any) -> TensorDictBase:
    """The saved input of the next step, on the devices and in the dtypes of this collector."""
    current, home = collector._carrier, collector.env_device or CPU

    def place(saved: torch.Tensor, own: torch.Tensor | None) -> torch.Tensor:
        return saved.to(home) if own is None else saved.to(own.device, own.dtype)

    carrier = decode_tensordict(encoded)
    if not collector.track_traj_ids:
        carrier.pop("collector", None)
    elif "collector" not in carrier:
        carrier.set("collector", current.get("collector").cpu().clear_device_())
    carrier = carrier.apply(place, current, default=None, filter_empty=False)
    return carrier if current.device is None else carrier.to(current.device)
