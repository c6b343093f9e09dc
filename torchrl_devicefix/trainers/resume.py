"""A trainer that is resumed from either checkpoint format goes on as if it had never stopped."""

from __future__ import annotations

import contextlib
import functools
import pathlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrl import trainers
from torchrl._utils import _CKPT_BACKEND
from torchrl.checkpoint import Checkpoint, CheckpointError, GlobalRNGState
from torchrl.collectors import BaseCollector
from torchrl.modules import RandomPolicy

from torchrl_devicefix.placement.host_state import copy_state, without_devices
from torchrl_devicefix.placement.packed_record import KEY
from torchrl_devicefix.placement.shadowing import shadowed
from torchrl_devicefix.swap import Upstream, fix
from torchrl_devicefix.trainers.files import check_complete
from torchrl_devicefix.trainers.progress import Progress
from torchrl_devicefix.trainers.rollback import undone_on_error

FIX = "trainers.resume"


class TrainerState(trainers.trainers._TrainerCheckpointState):
    """The ``trainer_state`` component of a ``Checkpoint``."""

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        return {**upstream(), KEY: Progress(self.trainer, legacy=False).state_dict()}

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        upstream(state_dict)
        Progress(self.trainer, legacy=False).load_state_dict(state_dict.get(KEY, {}))
        _catch_up(self.trainer)


class TrainerResume(trainers.Trainer):
    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict:
        with _with_progress(self):
            return upstream()

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict) -> None:
        required = ["loss_module", "collector", "state", *(name for name in self._modules if name != "optimizer")]
        if missing := [name for name in required if name not in state_dict and name != KEY]:
            raise KeyError(f"The trainer's state is incomplete: it lacks {', '.join(map(repr, missing))}.")
        modules = [module for name, module in self._modules.items() if name != KEY]
        parts = Progress(self, legacy=True).parts().values()
        components = [self.loss_module, self._checkpoint_optimizer(), self._checkpoint_state, *modules, *parts]
        with undone_on_error(components), _collector_last(self), _with_progress(self):
            upstream({KEY: {}, **state_dict})
        _catch_up(self)

    @fix(FIX)
    def _save_trainer(self, upstream: Upstream) -> None:
        if self.checkpoint is not None or _CKPT_BACKEND == "torchsnapshot":
            return upstream()
        state = self.state_dict()
        if _CKPT_BACKEND == "memmap":  # it pickles nested dicts, whose tensors then load only on their own device
            state = copy_state(state)
        if hasattr(torch, torch._C._get_privateuse1_backend_name()):  # elsewhere, torch cannot even read that name
            state = without_devices(state)
        with _with_progress(self), shadowed(self, state_dict=lambda: state):
            return upstream()

    @fix(FIX)
    def load_from_file(self, upstream: Upstream, file: str | pathlib.Path, **kwargs: Any) -> Any:
        if isinstance(file, str | pathlib.PurePath) and (pathlib.Path(file).expanduser() / "manifest.json").exists():
            Checkpoint.manifest(file)  # upstream would take a damaged one for none, and say that nothing is there
        path = self._resolve_checkpoint_path(file)
        if not Checkpoint.is_checkpoint(path):
            return _load_legacy(self, upstream, path, kwargs)
        checkpoint = self._sync_checkpoint_components(self.checkpoint)
        if (kwargs.get("strict") or checkpoint.strict) != "error" or self.learner_backend != "local":
            return upstream(path, **kwargs)
        check_complete(path)
        components = [part for part in checkpoint.components.values() if part is not self.collector]
        with undone_on_error([*components, GlobalRNGState()]), _collector_last(self, as_component=True):
            return upstream(path, **kwargs)


def _load_legacy(trainer: Any, upstream: Upstream, file: Any, kwargs: dict[str, Any]) -> Any:
    if _CKPT_BACKEND == "torchsnapshot":
        return upstream(file, **kwargs)
    if _CKPT_BACKEND == "memmap":
        check_complete(file)
    states: list[dict[str, Any]] = []
    try:
        with shadowed(trainer, load_state_dict=states.append), _with_progress(trainer):
            upstream(file, **{"map_location": "cpu", **kwargs})
    except (RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
        # torch explains for itself which class it refuses to unpickle.
        if isinstance(error, FileNotFoundError | PermissionError) or "weights_only" in str(error):
            raise
        raise CheckpointError(f"{file} is truncated, damaged or not a trainer's checkpoint: {error}") from error
    trainer.load_state_dict(*states)
    return trainer


def _with_progress(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """The legacy formats save and load whatever is in ``_modules``."""
    return shadowed(trainer, _modules={**trainer._modules, KEY: Progress(trainer, legacy=True)})


def _catch_up(trainer: Any) -> None:
    """DQNTrainer anneals by the frames since this count, which it does not save."""
    if hasattr(trainer, "_greedy_last_frames") and trainer.learner_backend == "local":
        trainer._greedy_last_frames = trainer.collected_frames


@contextlib.contextmanager
def _collector_last(trainer: Any, as_component: bool = False) -> Iterator[None]:
    """Hold the collector's load back until all else has loaded, since an episode once left cannot always be undone."""
    collector = trainer.collector
    # The offline-to-online trainers wrap theirs, in a class of a module that may not have been imported.
    if not isinstance(collector, BaseCollector) and not hasattr(type(collector), "get_collector"):
        yield
        return
    loads: list[functools.partial[None]] = []
    updates: list[functools.partial[None]] = []

    def hold(calls: list[functools.partial[None]], method: Any) -> Any:
        return lambda *args, **kwargs: calls.append(functools.partial(method, *args, **kwargs))

    held = {"load_state_dict": hold(loads, collector.load_state_dict)}
    with shadowed(collector, **held, update_policy_weights_=hold(updates, collector.update_policy_weights_)):
        yield
    streams = GlobalRNGState().state_dict()
    for load in loads:
        try:
            load()
        except Exception as error:
            if not as_component:
                raise
            raise CheckpointError(f"Failed to load checkpoint component 'collector': {error}") from error
    # The saved collector had the weights that the run would have gone on with, however far behind the learner's.
    has_weights = not isinstance(getattr(collector, "policy", None), RandomPolicy)
    if has_weights and not any(_is_from_plugin(load.args[0]) for load in loads):
        for update in updates:
            update()
    GlobalRNGState().load_state_dict(streams)


def _is_from_plugin(collector_state: Mapping[str, Any]) -> bool:
    state = collector_state.get("collector") or collector_state
    return KEY in state.get("worker0", state)
