"""An env that is itself a component of a Checkpoint goes on where it was.

Its simulation lies in a file beside its state dict, where stock does not look. It stays out of ``env.state_dict()``,
with which people copy statistics from one env to another.
"""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torchrl.checkpoint import Checkpoint, DumpLoadCheckpointAdapter, StateDictCheckpointAdapter
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import _dispatch_caller_parallel

from torchrl_devicefix.state import envelope, resume_warning
from torchrl_devicefix.state.env_snapshot import obstacles, restore_env, snapshot_env
from torchrl_devicefix.state.transaction import on_success, transaction
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "checkpoint.envs",
    "An env that is a component of a Checkpoint, such as the evaluation env, replays its first episodes after a load.",
    remedy="It goes on with the unbroken run's episodes.",
)
_RECORD = f"{envelope.KEY}.pt"


class _ParallelComponents(Checkpoint):
    @fix(FIX)
    def _resolve_adapter(self, upstream: Upstream, component: Any) -> Any:
        """A ParallelEnv seems to have any method, ``dump`` too, and its workers die when they are asked for it."""
        adapter, env = upstream(component), component.value
        was_chosen = adapter is component.adapter or any(adapter is own for _, own in self._adapter_registry)
        if isinstance(env, EnvBase) and not was_chosen and isinstance(adapter, DumpLoadCheckpointAdapter):
            return StateDictCheckpointAdapter() if isinstance(env.dump, _dispatch_caller_parallel) else adapter
        return adapter


class _EnvComponents(StateDictCheckpointAdapter):
    @fix(FIX)
    def save(self, upstream: Upstream, component: Any, path: Path, **options: Any) -> Any:
        state = upstream(component, path, **options)
        if isinstance(component, EnvBase):

            def record() -> dict[str, Any]:
                snapshot = snapshot_env(component)
                reasons.extend(obstacles(snapshot))
                return {"env": snapshot}

            added, reasons = dict[str, Any](), list[str]()
            envelope.add_record(added, record, "The env's simulation is left out of the checkpoint")
            resume_warning.warn_at_save(component, reasons)
            if entry := added.get(envelope.KEY):
                data = torch.frombuffer(bytearray(entry["data"]), dtype=torch.uint8)  # torch.save would inflate bytes
                torch.save({**entry, "data": data}, path / _RECORD)
        return state

    @fix(FIX)
    def load(self, upstream: Upstream, component: Any, path: Path, **options: Any) -> Any:
        if not isinstance(component, EnvBase):
            return upstream(component, path, **options)
        if not (path / _RECORD).exists():
            resume_warning.warn(
                "The env may replay earlier episodes: the checkpoint holds no simulation for it. To resume exactly, "
                "save with torchrl_devicefix imported."
            )
            return upstream(component, path, **options)
        snapshot = envelope.unseal(torch.load(path / _RECORD, map_location="cpu", weights_only=True), "env")["env"]

        def load_state_dict(state: Any, *args: Any, **kwargs: Any) -> None:
            kwargs.update(zip(("strict", "assign"), args, strict=False))
            with transaction():
                if restore_env(component, snapshot, state, **kwargs).resumed:
                    on_success(changed_results, FIX)

        return upstream(SimpleNamespace(load_state_dict=load_state_dict), path, **options)
