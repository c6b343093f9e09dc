"""A trainer that is resumed from either checkpoint format goes on as if it had never stopped."""

from __future__ import annotations

import contextlib
import pathlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrl import trainers
from torchrl._utils import _CKPT_BACKEND
from torchrl.checkpoint import Checkpoint, CheckpointError
from torchrl.modules import RandomPolicy

from torchrl_devicefix.devices.backends import out_of_tree_name
from torchrl_devicefix.state.checkpoints import prepare_load
from torchrl_devicefix.state.envelope import KEY
from torchrl_devicefix.state.files import check_complete, stale_entries
from torchrl_devicefix.state.host_copies import copy_state, without_devices
from torchrl_devicefix.state.publishing import merged_into, staged
from torchrl_devicefix.state.reading import folder_with, read_whole
from torchrl_devicefix.state.transaction import on_success, outside_any_transaction, transaction
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.trainers import from_accelerator
from torchrl_devicefix.trainers.added_state import Progress
from torchrl_devicefix.trainers.hooks import guard_in_trainer

FIX = Fix(
    "trainers.resume",
    "A resumed trainer anneals twice and forgets counters and random streams; a failed load changes it.",
    remedy="It goes on as the unbroken run would, and saves and loads whole or not at all, also after train().",
)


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
        with transaction(), _with_progress(self):
            for component in (*components, self.collector):
                guard_in_trainer(component)
            upstream({KEY: {}, **state_dict})
        _catch_up(self)

    @fix(FIX)
    def _save_trainer(self, upstream: Upstream) -> None:
        if self.checkpoint is not None or _CKPT_BACKEND == "torchsnapshot":
            return upstream()
        state = self.state_dict()
        if _CKPT_BACKEND == "memmap":  # it pickles nested dicts, whose tensors then load only on their own device
            state = copy_state(state)
        if hasattr(torch, out_of_tree_name()):  # elsewhere, torch cannot even read that name
            state = without_devices(state)
        with _with_progress(self), shadowed(self, state_dict=lambda: state):
            return _save_aside_first(self, upstream)

    @fix(FIX)
    def load_from_file(self, upstream: Upstream, file: str | pathlib.Path, **kwargs: Any) -> Any:
        if not isinstance(file, str | pathlib.PurePath):
            return _load(self, upstream, file, kwargs)
        folder = pathlib.Path(file).expanduser()
        if (folder / "manifest.json").exists():
            Checkpoint.manifest(file)  # upstream would take a damaged one for none, and say that nothing is there
        is_legacy = (folder_with(folder, "state.json") / "state.json").exists()
        path = folder if is_legacy else self._resolve_checkpoint_path(file)
        if "://" in str(path):  # torchsnapshot's
            return _load(self, upstream, path, kwargs)
        return read_whole(pathlib.Path(path), lambda source: _load(self, upstream, source, kwargs))


class TrainerOnTheHost(trainers.Trainer):
    """Its legacy formats load without a ``Checkpoint``. It is here so that a script without a trainer imports none."""

    @fix(from_accelerator.FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict) -> None:
        upstream(state_dict)
        from_accelerator.fit_optimizers([self, *self._modules.values()])


def _load(trainer: Any, upstream: Upstream, path: Any, kwargs: dict[str, Any]) -> Any:
    if not Checkpoint.is_checkpoint(path):
        return _load_legacy(trainer, upstream, path, kwargs)
    checkpoint = trainer._sync_checkpoint_components(trainer.checkpoint)
    if (kwargs.get("strict") or checkpoint.strict) != "error" or trainer.learner_backend != "local":
        with outside_any_transaction():
            return upstream(path, **kwargs)
    with transaction(), _weights_as_saved(trainer):
        prepare_load(checkpoint, path, checkpoint.components, guard_in_trainer)
        return upstream(path, **kwargs)


def _save_aside_first(trainer: Any, upstream: Upstream) -> None:
    """Upstream would write over the previous save's files, or share its temporary file with another writer."""
    target = pathlib.Path(trainer.save_trainer_file).absolute()
    if _CKPT_BACKEND == "memmap":
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            merged_into(target, lambda new: stale_entries(new, target)) as path,
            shadowed(trainer, save_trainer_file=path),
        ):
            upstream()
    else:
        with staged(target.parent) as stage, shadowed(trainer, save_trainer_file=stage.path):
            upstream()
            stage.replace(target)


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
def _weights_as_saved(trainer: Any) -> Iterator[None]:
    """The saved collector had the weights that the run would have gone on with, however far behind the learner's."""
    collector = trainer.collector
    if not hasattr(type(collector), "_undoes_failed_loads") and not hasattr(type(collector), "get_collector"):
        yield
        return
    load, update, from_plugin = collector.load_state_dict, collector.update_policy_weights_, []

    def noting_load(state: Mapping[str, Any], **options: Any) -> None:
        load(state, **options)
        inner = state.get("collector") or state
        from_plugin.append(KEY in inner.get("worker0", inner))

    def update_if_needed(*args: Any) -> None:
        has_weights = not isinstance(getattr(collector, "policy", None), RandomPolicy)
        if has_weights and not any(from_plugin) and not vars(collector).get("closed"):
            on_success(update, *args)

    with shadowed(collector, load_state_dict=noting_load, update_policy_weights_=update_if_needed):
        yield
