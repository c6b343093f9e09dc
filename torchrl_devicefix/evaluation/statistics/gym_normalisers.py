"""Gymnasium's NormalizeObservation and NormalizeReward, which lie under an env's transforms."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from torchrl_devicefix.evaluation.statistics import pooling
from torchrl_devicefix.evaluation.statistics.learned import Learned
from torchrl_devicefix.workers import vector_workers
from torchrl_devicefix.workers.gym_layers import CORE, STATISTICS, has_seen_no_step, named_layers, normalisers
from torchrl_devicefix.workers.nesting import layers

_FIELDS = ("mean", "var", "count")
# A wrapper's name, and whether each env of a vector env has one. Those count as one normaliser.
Place = tuple[str, bool]
_held_in_this_worker: list[ExitStack] = []


@dataclass
class Moments(Learned):
    """The mean, the variance and the number of samples. It is written into a torchrl env, not into a transform."""

    place: Place
    shape: tuple[int, ...]
    has_seen_no_step: bool
    is_frozen: bool

    def __str__(self) -> str:
        return self.kind

    @property
    def needed_keys(self) -> None:
        return None

    @property
    def is_blank(self) -> bool:
        # Whoever sets a mean and a variance by hand freezes the wrapper, but need not set the count.
        return not (self.is_frozen and self.values) and self.has_seen_no_step

    @property
    def follows_training(self) -> bool:
        return not (self.is_frozen and self.values)

    def fitted_to(self, target: Any) -> Any:
        if self.shape != target.shape:
            raise ValueError(f"it has the shape {self.shape} in the source, {target.shape} in the target")
        return replace(self, place=target.place)

    def pooled_with(self, others: Sequence[Any]) -> Learned:
        parts = [part.values for part in (self, *others) if part.values and part.shape == self.shape]
        return replace(self, values=pooling.moments(parts)) if parts else self

    def write(self, transform: Any) -> None:
        _everywhere(_gym_env(transform), _write, self)


def read_moments(env: EnvBase) -> list[Learned]:
    groups: defaultdict[Place, list[Learned]] = defaultdict(list)
    for moments in _everywhere(_gym_env(env), _read):
        groups[moments.place].append(moments)
    return [one if all(map(one.same_values, rest)) else one.pooled_with(rest) for one, *rest in groups.values()]


@contextmanager
def moments_kept(env: EnvBase) -> Iterator[list[str]]:
    """Yields the kinds of the wrappers that have no statistics. Those learn on a copy, and the others are frozen."""
    gym_env = _gym_env(env)
    with ExitStack() as undo:
        blank = _hold(gym_env, False, undo)
        core, count = _vector_workers(gym_env)
        if count:
            answers = vector_workers.call_each(core, _start_holding, [()] * count)
            # After an error in a step there is nobody to ask, and that error is already on its way.
            undo.callback(vector_workers.call_if_idle, core, _stop_holding)
            blank += [kind for kinds in answers for kind in kinds]
        yield blank


def _gym_env(env: EnvBase) -> Any:
    *_, base = layers(env)
    return vars(base).get("_env")


def _vector_workers(gym_env: Any) -> tuple[Any, int]:
    """The env's core, and how many of its workers can be called."""
    core = named_layers(gym_env)[CORE]
    count = vector_workers.count(core)
    return core, count if count and not core.closed else 0


def _everywhere(gym_env: Any, function: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
    """What the function returns for the layers in this process, and for those in a vector env's workers."""
    core, count = _vector_workers(gym_env)
    answers = vector_workers.call_each(core, function, [(True, *arguments)] * count)
    return [item for answer in (function(gym_env, False, *arguments), *answers) for item in answer]


def _wrappers(gym_env: Any, in_worker: bool) -> Iterator[tuple[Place, str, Any]]:
    for path, kind, layer in normalisers(named_layers(gym_env)):
        index, _, name = path.rpartition("/")
        yield (name, in_worker or bool(index)), kind, layer


def _describe(place: Place, kind: str, wrapper: Any) -> Moments:
    own = getattr(wrapper, STATISTICS[kind])
    values = {name: torch.from_numpy(np.array(getattr(own, name))) for name in _FIELDS}
    is_new = own.count < 1 and not np.any(own.mean) and np.all(own.var == 1)
    is_frozen = not wrapper._update_running_mean
    return Moments(
        kind,
        (),
        (),
        {} if is_new else values,
        (),
        place,
        np.shape(own.mean),
        has_seen_no_step(kind, wrapper),
        is_frozen,
    )


def _read(gym_env: Any, in_worker: bool) -> list[Moments]:
    return [_describe(*found) for found in _wrappers(gym_env, in_worker)]


def _write(gym_env: Any, in_worker: bool, moments: Moments) -> list[None]:
    """Into new objects, since training may share the old ones. Wrappers that shared one go on sharing."""
    written: dict[int, Any] = {}
    for place, kind, wrapper in _wrappers(gym_env, in_worker):
        if place == moments.place and not _describe(place, kind, wrapper).same_values(moments):
            old = getattr(wrapper, STATISTICS[kind])
            _, new = written.setdefault(id(old), (old, copy.copy(old)))
            new.mean, new.var = (moments.values[name].numpy().copy() for name in ("mean", "var"))
            new.count = moments.values["count"].item()
            setattr(wrapper, STATISTICS[kind], new)
    return []


def _hold(gym_env: Any, in_worker: bool, undo: ExitStack) -> list[str]:
    blank = []
    for place, kind, wrapper in _wrappers(gym_env, in_worker):
        if _describe(place, kind, wrapper).is_blank:
            blank.append(kind)
            name, during = STATISTICS[kind], copy.deepcopy(getattr(wrapper, STATISTICS[kind]))
        else:
            name, during = "_update_running_mean", False
        undo.callback(setattr, wrapper, name, getattr(wrapper, name))
        setattr(wrapper, name, during)
    return blank


def _start_holding(gym_env: Any) -> list[str]:
    _held_in_this_worker.append(undo := ExitStack())
    return _hold(gym_env, True, undo)


def _stop_holding(_gym_env: Any) -> None:
    _held_in_this_worker.pop().close()
