"""Everything that decides an env's next steps, through any nesting of transformed, serial and parallel envs.

The state of the outermost transforms is not in a snapshot, since stock torchrl saves it: it is passed in beside one.
"""

from __future__ import annotations

import contextlib
import enum
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv
from torchrl.envs.transforms import RandomTruncationTransform, VecGymEnvTransform

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import spec_devices
from torchrl_devicefix.state import resume_warning, seeds
from torchrl_devicefix.state.encoding import decode_tensordict, encode_tensordict
from torchrl_devicefix.state.envelope import NEEDS_RESET
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.stateful import guard_attributes, guard_contents, guard_module
from torchrl_devicefix.state.streams import bookmark, read_streams, set_streams
from torchrl_devicefix.state.transaction import on_failure, transaction
from torchrl_devicefix.state.worker_loads import load_in_workers
from torchrl_devicefix.swap.catalogue import PACKAGE
from torchrl_devicefix.workers.calls import call_in_workers
from torchrl_devicefix.workers.nesting import batched_base, layers

Snapshot = Mapping[str, Any]


class _Extent(enum.IntEnum):
    """How much of a snapshot a load takes. Each includes those before it."""

    STATISTICS = enum.auto()
    STREAMS = enum.auto()
    EPISODE = enum.auto()


class Outcome(NamedTuple):
    """What a load has done to an env.

    Attributes:
        resumed: All of the snapshot is back. ``obstacles`` says whether that includes the episodes.
        touched: The episode that it was in cannot go on.
        another_run: It has another seed than the saved one.
    """

    resumed: bool
    touched: bool
    another_run: bool = False


def snapshot_env(env: EnvBase, whole: bool = False) -> dict[str, Any]:
    """Copy an env's state to the host. ``whole`` adds what stock saves. A closed batched env is started anew."""
    return {**_snapshot(env, whole, False), "shapes": _shapes(env)}


def restore_env(
    env: EnvBase, snapshot: Snapshot | None, state: Any = None, same_run: bool = True, **options: Any
) -> Outcome:
    """Load stock's ``state`` of the env, and as much of the snapshot as fits. Unless it resumes, it needs a reset."""
    with transaction():
        if snapshot is None:
            return _load(env, None, state, _Extent.STATISTICS, False, options)
        saved = [leaf.get("seeds") for leaf in _leaves(snapshot)]
        has_same_seeds = all(map(seeds.is_same_run, _seeds_given(env), saved))
        same_run = same_run and has_same_seeds
        misfit = reason = _other_shapes(snapshot["shapes"], _shapes(env)) or _other_nesting(env, snapshot)
        # The episode, else the statistics of all transforms, else what stock would load.
        lesser = _Extent.STREAMS if same_run else _Extent.STATISTICS
        attempts = [(snapshot, _Extent.EPISODE), (snapshot, lesser), (None, _Extent.STATISTICS)]
        for part, extent in attempts[not same_run or bool(misfit) :]:
            try:
                with transaction():
                    outcome = _load(env, part, state, extent, False, options)
                break
            except (ValueError, RuntimeError, KeyError) as error:
                if part is None and misfit:
                    raise ValueError(
                        f"The state does not fit this env: {misfit}. Nothing was loaded: {error}"
                    ) from error
                if part is None:
                    raise
                reason = reason or str(error).strip().rpartition("\n")[2].rstrip(".")
        if reason:
            resume_warning.warn(
                f"The saved episode does not fit this env, so it starts a new episode: {reason}. To resume exactly, "
                "load into a new env that is built alike."
            )
        elif not same_run:
            cause = (
                "has another seed than the saved one" if not has_same_seeds else "was given the state of another worker"
            )
            resume_warning.warn(
                f"The env {cause}, so it starts a new episode on its own random streams. To resume exactly, give it "
                "the saved seed or none, and its own state."
            )
        elif reasons := obstacles(snapshot) or ([] if outcome.resumed else ["the env has no set_simulation_state()."]):
            resume_warning.warn(f"The env starts a new episode: {' '.join(reasons)}")
    return outcome._replace(another_run=not same_run)


def obstacles(snapshot: Snapshot) -> list[str]:
    """Why the snapshot does not hold every running episode."""
    reasons = []
    for leaf in _leaves(snapshot):
        if (own := leaf["simulation"]) is None:
            reasons.append(leaf.get("reason") or "its simulation was not saved.")
        elif isinstance(own, Mapping) and own.get(NEEDS_RESET) is True:
            reasons.append(str(own.get("reason") or "its state says that it needs a reset."))
    return list(dict.fromkeys(reasons))


def has_own_simulation_methods(env: object) -> bool:
    """Whether its class has written them itself. The class is asked, since wrappers pass unknown attributes on."""
    found = (getattr(type(env), name, None) for name in ("get_simulation_state", "set_simulation_state"))
    is_of_the_rule = (
        f"{PACKAGE}.simulation.",
        f"{PACKAGE}.envs.simulation_state",
        f"{PACKAGE}.envs.dm_control.simulation_state",
    )
    return any(own is not None and not own.__module__.startswith(is_of_the_rule) for own in found)


def _leaves(snapshot: Snapshot) -> list[Snapshot]:
    return [leaf for worker in snapshot["workers"] for leaf in _leaves(worker)] if "workers" in snapshot else [snapshot]


def _seeds_given(env: EnvBase) -> list[tuple[int, ...]]:
    if (batched := batched_base(env)) is None:
        return [seeds.seeds_given(list(layers(env))[-1])]
    return [given for worker in call_in_workers(batched, _seeds_given) for given in worker]


def _snapshot(env: EnvBase, whole: bool, owns_process: bool) -> dict[str, Any]:
    *transformed, base = layers(env)
    transforms = [_snapshot_transform(layer.transform, whole or layer is not env) for layer in transformed]
    snapshot: dict[str, Any] = {"transforms": transforms, "masks": [_action_masks(layer) for layer in layers(env)]}
    if isinstance(base, SerialEnv | ParallelEnv):
        arguments = [(whole or base is not env, isinstance(base, ParallelEnv))] * base.num_workers
        snapshot["workers"] = call_in_workers(base, _snapshot, arguments)
        # Workers take all that is not an action from these, and a partial reset shows them to the transforms.
        snapshot["buffers"] = encode_tensordict(base.shared_tensordict_parent) if base._use_buffers else None
    else:
        snapshot |= {**_simulation_of(base), "seeds": seeds.seeds_of_run(base)}
    if owns_process:
        snapshot["random"] = read_streams(spec_devices(env), with_python=True)
    return snapshot


def _episode_attributes(transform: Any) -> tuple[str, ...]:
    """What upstream's transforms know of the running episode and leave out of their state dicts."""
    return ("_horizons", "_first_episode", "_initialized") if isinstance(transform, RandomTruncationTransform) else ()


def _snapshot_transform(transform: Any, with_state: bool) -> dict[str, Any]:
    attributes = {
        path: {name: getattr(module, name) for name in names if hasattr(module, name)}
        for path, module in transform.named_modules()
        if (names := _episode_attributes(module))
    }
    state = transform.state_dict()
    metadata = getattr(state, "_metadata", None)  # workers and some formats drop it from stock's entry
    return copy_state({"state": state if with_state else None, "metadata": metadata, "attributes": attributes})


def _simulation_of(env: Any) -> dict[str, Any]:
    if not hasattr(type(env), "get_simulation_state"):
        return {"simulation": None, "reason": f"{type(env).__name__} has no get_simulation_state()."}
    try:
        is_own = has_own_simulation_methods(env)
        return {"simulation": copy_state(env.get_simulation_state()) if is_own else env._save_simulation()}
    except NotImplementedError as error:
        return {
            "simulation": None,
            "reason": f"{str(error).rstrip('.') or 'its get_simulation_state() is not implemented'}.",
        }


def _masked_specs(env: EnvBase) -> dict[str, Any]:
    """Steps write the legal actions into these, and a random policy reads them."""
    with contextlib.suppress(RuntimeError):  # an ObservationNorm has no statistics yet
        return {
            str(key): spec
            for key, spec in env.full_action_spec.items(True, True)
            if "mask" in getattr(spec, "__dict__", ())
        }
    return {}


def _action_masks(env: EnvBase) -> dict[str, Any]:
    return copy_state({key: spec.mask for key, spec in _masked_specs(env).items() if spec.mask is not None})


def _set_action_masks(env: EnvBase, masks: Mapping[str, Any]) -> None:
    for key, spec in _masked_specs(env).items() if masks else ():
        if key in masks:
            guard_attributes(spec, "mask")
            spec.update_mask(masks[key].to(spec.device or CPU))


def _load(
    env: EnvBase, snapshot: Snapshot | None, state: Any, extent: _Extent, owns_process: bool, options: dict[str, Any]
) -> Outcome:
    *transformed, base = layers(env)
    resume = extent is _Extent.EPISODE
    if snapshot is not None and (misfit := _other_nesting(env, snapshot)):
        raise ValueError(misfit)
    touched = _holds_values(state)
    for depth, layer in enumerate(transformed):
        saved = snapshot["transforms"][depth] if snapshot else {}
        touched |= _holds_values(saved.get("state"))
        _load_transform(layer, saved, state if layer is env else None, resume, options)
    state = state if base is env else None
    if isinstance(base, SerialEnv | ParallelEnv):
        if snapshot is None and state is None:
            return Outcome(False, touched)
        workers = snapshot["workers"] if snapshot else [None] * base.num_workers
        pairs = zip(workers, _by_worker(state, base.num_workers), strict=True)
        arguments = [(*pair, extent, isinstance(base, ParallelEnv), options) for pair in pairs]
        outcomes = load_in_workers(base, _load, arguments)
        resume, touched = all(own.resumed for own in outcomes), touched or any(own.touched for own in outcomes)
        if resume and snapshot and base._use_buffers and snapshot["buffers"] is not None:
            guard_contents(base.shared_tensordict_parent)
            base.shared_tensordict_parent.update_(decode_tensordict(snapshot["buffers"]))
    else:
        if state:  # a collector saves nothing of a plain env, which would then miss the keys of its parameters
            guard_module(base)
            base.load_state_dict(state, **options)
        if snapshot is not None and not resume:
            touched |= _load_statistics(base, snapshot, with_streams=extent is _Extent.STREAMS)
        resume = resume and snapshot is not None and _load_simulation(base, snapshot)
    for layer, masks in zip(layers(env), snapshot.get("masks", ()) if resume and snapshot else (), strict=False):
        _set_action_masks(layer, masks)
    if extent >= _Extent.STREAMS and snapshot and owns_process and "random" in snapshot:
        on_failure(bookmark(spec_devices(env)))
        set_streams(snapshot["random"], spec_devices(env))
    return Outcome(resume, touched or resume)


def _holds_values(state: Any) -> bool:
    return any(map(_holds_values, state.values())) if isinstance(state, Mapping) else state is not None


def _load_transform(env: TransformedEnv, saved: Snapshot, state: Any, resume: bool, options: dict[str, Any]) -> None:
    guard_module(env.transform)
    if state is not None:
        if saved.get("metadata") is not None and not hasattr(state, "_metadata"):
            vars(state := OrderedDict(state))["_metadata"] = saved["metadata"]
        env.load_state_dict(state, **options)
    elif saved.get("state") is not None:
        env.transform.load_state_dict(copy_state(saved["state"]))
    for module in env.transform.modules() if saved else ():
        if isinstance(module, VecGymEnvTransform):  # it would answer the next reset with a frame from before the load
            module._memo = {}
    for path, module in env.transform.named_modules() if resume else ():
        values = copy_state(saved["attributes"].get(path, {}), env.device or CPU)
        for name in values.keys() & _episode_attributes(module):
            setattr(module, name, values[name])


def _load_simulation(env: Any, snapshot: Snapshot) -> bool:
    if snapshot["simulation"] is None or not hasattr(type(env), "set_simulation_state"):
        return False
    if not has_own_simulation_methods(env):
        env._load_simulation(snapshot["simulation"])
    else:
        if (
            not hasattr(type(env), "_undoes_failed_simulation_loads")
            and (before := _simulation_of(env)["simulation"]) is not None
        ):
            on_failure(env.set_simulation_state, before)
        env.set_simulation_state(copy_state(snapshot["simulation"]))
    seeds.join_run(env, snapshot.get("seeds", seeds.seeds_of_run(env)))
    return True


def _load_statistics(env: Any, snapshot: Snapshot, with_streams: bool) -> bool:
    """Those that a simulation holds itself, as in Gymnasium's wrappers, if they fit. Say if that has changed it."""
    if snapshot["simulation"] is not None and hasattr(type(env), "_load_statistics"):
        with contextlib.suppress(ValueError):  # also a state that the env's own class has written
            return env._load_statistics(snapshot["simulation"], with_streams)
    return False


def _by_worker(state: Any, count: int) -> list[Any]:
    names = [f"worker{index}" for index in range(count)]
    if state is None or "worker0" not in state:
        return [state] * count
    if missing := [name for name in names if name not in state]:
        raise KeyError(f"The state lacks {', '.join(missing)}; this env has {count} workers.")
    return [state[name] for name in names]


def _shapes(env: EnvBase) -> dict[str, list[int]] | None:
    try:
        specs = (*env.full_observation_spec.items(True, True), *env.full_action_spec.items(True, True))
    except RuntimeError:  # an ObservationNorm has no statistics yet
        return None
    return {str(key): list(spec.shape) for key, spec in specs if spec is not None}


def _other_shapes(saved: Mapping[str, list[int]] | None, here: Mapping[str, list[int]] | None) -> str | None:
    if saved is not None and here is not None:
        for key in sorted({*saved, *here}):
            if saved.get(key) != here.get(key):
                return f"{key!r} is {saved.get(key, 'absent')} there and {here.get(key, 'absent')} here"
    return None


def _other_nesting(env: EnvBase, snapshot: Snapshot) -> str | None:
    def describe(transformed: int, workers: int) -> str:
        base = f"a batch of {workers} envs" if workers else "a single env"
        return f"{base} under {transformed} TransformedEnv" if transformed else base

    saved = describe(len(snapshot["transforms"]), len(snapshot.get("workers", ())))
    batched = batched_base(env)
    here = describe(len(list(layers(env))) - 1, 0 if batched is None else batched.num_workers)
    return None if saved == here else f"it is of {saved}, and this is {here}"
