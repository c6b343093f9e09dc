"""Everything that decides an env's next steps, through any nesting of transformed, serial and parallel envs."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv
from torchrl.envs.transforms import RandomTruncationTransform

from torchrl_devicefix.placement.batched import call_in_workers, layers
from torchrl_devicefix.placement.devices import CPU
from torchrl_devicefix.placement.host_state import (
    copy_state,
    decode_tensordict,
    encode_tensordict,
    random_streams,
    set_random_streams,
)
from torchrl_devicefix.placement.whereabouts import spec_devices

# What upstream's transforms know of the running episode and leave out of their state dicts.
_EPISODE_ATTRIBUTES = {RandomTruncationTransform: ("_horizons", "_first_episode", "_initialized")}


def snapshot_env(env: EnvBase) -> dict[str, Any]:
    """Copy the state of every transform and simulation to the host. A closed batched env is started anew."""
    *transformed, base = layers(env)
    snapshot: dict[str, Any] = {"transforms": [_snapshot_transform(layer.transform) for layer in transformed]}
    if isinstance(base, SerialEnv | ParallelEnv):
        if isinstance(base, ParallelEnv):
            snapshot["workers"] = list(map(pickle.loads, call_in_workers(base, _snapshot_process)))
        else:
            snapshot["workers"] = call_in_workers(base, snapshot_env)
        # Workers take all that is not an action from these, and a partial reset shows them to the transforms.
        snapshot["buffers"] = encode_tensordict(base.shared_tensordict_parent) if base._use_buffers else None
    else:
        snapshot["simulation"] = _simulation_of(base)
    return snapshot


def restore_env(env: EnvBase, snapshot: Mapping[str, Any]) -> bool:
    """Load a snapshot, and say whether every simulation is back. If not, the env needs a reset.

    After an error the env is partly loaded; restore an earlier snapshot to undo that.
    """
    *transformed, base = layers(env)
    workers = base.num_workers if isinstance(base, SerialEnv | ParallelEnv) else 0
    saved = (len(snapshot["transforms"]), len(snapshot.get("workers", ())))
    if saved != (len(transformed), workers):
        raise ValueError(f"it is of {_describe(*saved)}, and this is {_describe(len(transformed), workers)}")
    for layer, state in zip(transformed, snapshot["transforms"], strict=True):
        _restore_transform(layer, state)
    if isinstance(base, SerialEnv | ParallelEnv):
        if isinstance(base, ParallelEnv):
            restored = all(call_in_workers(base, _restore_process, [(pickle.dumps(w),) for w in snapshot["workers"]]))
        else:
            restored = all(call_in_workers(base, restore_env, [(worker,) for worker in snapshot["workers"]]))
        if restored and base._use_buffers and snapshot["buffers"] is not None:
            base.shared_tensordict_parent.update_(decode_tensordict(snapshot["buffers"]))
    elif restored := snapshot["simulation"] is not None and hasattr(type(base), "set_simulation_state"):
        base.set_simulation_state(snapshot["simulation"])
    return restored


def load_env_state_dict(env: EnvBase, state: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """``env.load_state_dict(state, **options)``, but a state that does not fit raises and kills no worker."""
    if not isinstance(env, SerialEnv | ParallelEnv):
        env.load_state_dict(state, **options)
        return
    names = [f"worker{index}" for index in range(env.num_workers)]
    if "worker0" not in state:
        state = dict.fromkeys(names, state)
    elif missing := [name for name in names if name not in state]:
        raise KeyError(f"The state lacks {', '.join(missing)}; this env has {env.num_workers} workers.")
    if isinstance(env, ParallelEnv):
        state = copy_state(dict(state))  # sending a tensor would move the caller's own to shared memory
    call_in_workers(env, load_env_state_dict, [(state[name], options) for name in names])


def _snapshot_process(env: EnvBase) -> bytes:
    """Bytes, because each tensor that crosses a pipe takes a file descriptor."""
    return pickle.dumps({**snapshot_env(env), "random": random_streams(spec_devices(env))})


def _restore_process(env: EnvBase, pickled: bytes) -> bool:
    snapshot = pickle.loads(pickled)
    restored = restore_env(env, snapshot)
    if restored and "random" in snapshot:
        set_random_streams(snapshot["random"], spec_devices(env))
    return restored


def _describe(transformed: int, workers: int) -> str:
    base = f"a batch of {workers} envs" if workers else "a single env"
    return f"{base} under {transformed} TransformedEnv" if transformed else base


def _simulation_of(env: EnvBase) -> Any:
    # Asked of the class, because a wrapper passes unknown attributes on to what it wraps.
    if not hasattr(type(env), "get_simulation_state"):
        return None
    try:
        return copy_state(env.get_simulation_state())
    except NotImplementedError:
        return None


def _snapshot_transform(transform: torch.nn.Module) -> dict[str, Any]:
    attributes = {
        path: {name: getattr(module, name) for name in names if hasattr(module, name)}
        for path, module in transform.named_modules()
        for kind, names in _EPISODE_ATTRIBUTES.items()
        if isinstance(module, kind)
    }
    return copy_state({"state": transform.state_dict(), "attributes": attributes})


def _restore_transform(env: TransformedEnv, snapshot: Mapping[str, Any]) -> None:
    env.transform.load_state_dict(copy_state(snapshot["state"]))
    for path, attributes in snapshot["attributes"].items():
        for name, value in copy_state(attributes, env.device or CPU).items():
            setattr(env.transform.get_submodule(path), name, value)
