"""Each env of a batch as Gymnasium's own objects, with its own attributes and stream. They share one bench."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.envs.gym.batch.pool import GymPool
from torchrl_devicefix.state.classes import shadows_a_method
from torchrl_devicefix.workers.gym_layers import is_gym, named_layers

_PLAIN = (bool, int, float, str, type(None), np.float64, np.int64, np.bool_)
_NOT_SETTINGS = ("_np_random", "_np_random_seed", "_ezpickle_args", "_ezpickle_kwargs")
_SHARED = ("spec", "_ezpickle_args", "_ezpickle_kwargs", "_saved_kwargs")  # records of how the env was made
_CHECKS = ("checked_reset", "checked_step", "checked_data_reuse")
_NO_LIMIT = np.iinfo(np.int64).max


class Members:
    """The step counts are kept in arrays, and are on an env's wrappers only while it is on the bench.

    Attributes:
        is_threaded: Whether an env's step is Gymnasium's own, on the bench's model and data.
        are_alike: Whether all are threaded and have the same plain settings, so that formulas serve them.
    """

    def __init__(self, pool: GymPool, stacks: list[list[Any]], setting_names: list[str]) -> None:
        self.pool, self._stacks, self._setting_names, size = pool, stacks, setting_names, pool.size
        self.elapsed, self.limits = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self.has_begun, self.is_threaded = np.zeros(size, bool), np.zeros(size, bool)
        self._tried: dict[int, Any] = {}  # the models that could not be adopted
        self._settings: list[Any] = [None] * size
        for index in range(size):
            self._take_note(index)

    @classmethod
    def like(cls, env: Any, size: int, threads: int | None) -> Members:
        """Takes over ``env``, whose model and data become the bench."""
        core = env.unwrapped
        stacks = [_cloned(list(named_layers(env).values())) for _ in range(size)]
        names = [name for name in vars(core) if name[0] == "_" and name not in _NOT_SETTINGS]
        return cls(GymPool(core.model, core.data, size, threads), stacks, names)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Members:
        """Takes over the objects and arrays of what ``record`` has returned."""
        import mujoco

        stacks = [_stacked(saved) for saved in record["layers"]]
        pool = GymPool(record["bench"], mujoco.MjData(record["bench"]), len(stacks), record["threads"])
        pool.take_rows(record)
        for *_, core in stacks:
            vars(core).setdefault("model", pool.model)
            vars(core).setdefault("data", pool.data)
            vars(core.mujoco_renderer).update(model=core.model, data=core.data)
        return cls(pool, stacks, record["setting_names"])

    def record(self) -> dict[str, Any]:
        """For a pickle. Gymnasium would pickle an env as the arguments of its constructor."""
        for index in range(self.pool.size):
            self._show_counts(index)
        layers = [[(type(layer), self._own_attributes(layer)) for layer in stack] for stack in self._stacks]
        return {**self.pool.record(), "layers": layers, "setting_names": self._setting_names}

    def layers(self, index: int) -> list[Any]:
        """The outermost first."""
        return self._stacks[index]

    def core(self, index: int) -> Any:
        return self._stacks[index][-1]

    def is_detached(self, index: int) -> bool:
        """Whether a script has given it a model that the threads cannot run."""
        return self.core(index).model is not self.pool.model

    @contextlib.contextmanager
    def on_bench(self, index: int, may_change: bool = True) -> Iterator[Any]:
        """Yields the env with its wrappers, as a worker has it."""
        self.pool.load(index)
        self._show_counts(index)
        try:
            yield self._stacks[index][0]
        finally:
            if may_change:
                self._adopt_engine(index)
                self.pool.store(index)
                self._take_note(index)

    def note_begun(self, chosen: np.ndarray) -> None:
        self.elapsed[chosen], self.has_begun[chosen] = 0, True

    def _show_counts(self, index: int) -> None:
        for layer in self._stacks[index][:-1] if self.has_begun[index] else ():
            if "_elapsed_steps" in vars(layer):
                layer._elapsed_steps = int(self.elapsed[index])
            if "_has_reset" in vars(layer):
                layer._has_reset = True

    def _take_note(self, index: int) -> None:
        *wrappers, core = stack = self._stacks[index]
        counts = {name: value for layer in wrappers for name, value in vars(layer).items()}
        elapsed, limit = counts.get("_elapsed_steps", 0), counts.get("_max_episode_steps", _NO_LIMIT)
        self.has_begun[index] = elapsed is not None and counts.get("_has_reset", True)
        self.elapsed[index] = elapsed or 0
        self.limits[index] = limit if (is_count := type(limit) is int and limit <= _NO_LIMIT) else _NO_LIMIT
        self.is_threaded[index] = (
            is_count
            and type(core.frame_skip) is int
            and core.frame_skip > 0
            and core.render_mode != "human"
            and not self.is_detached(index)
            and all(outer.env is inner for outer, inner in zip(wrappers, stack[1:], strict=True))
            and not any(shadows_a_method(type(own), name) for own in stack for name in _callables(own))
        )
        settings = [getattr(core, name) for name in self._setting_names]
        is_plain = self.is_threaded[index] and all(map(_is_plain, settings)) and type(core.init_qpos) is np.ndarray
        self._settings[index] = repr((settings, core.frame_skip, core.init_qpos[:3].tolist())) if is_plain else None
        self.are_alike = None not in self._settings and len(set(self._settings)) == 1

    def _adopt_engine(self, index: int) -> None:
        """Take the contents of a model or of data that a script has put in the place of the bench's."""
        core, pool, mujoco = self.core(index), self.pool, sys.modules["mujoco"]
        if (
            self.is_detached(index)
            and core.model is not self._tried.get(index)
            and _has_sizes_of(core.model, pool.model)
        ):
            self._tried[index] = core.model
            with contextlib.suppress(_Unlike), pool.undoing_failed_edits():
                pool.adopt(index, core.model)
                if pool.model.__getstate__() != core.model.__getstate__():
                    raise _Unlike
                core.model = pool.model
                del self._tried[index]
            pool.load_model(index)
        if self.is_detached(index):
            if core.data is pool.data:
                core.data = copy.copy(pool.data)
        elif core.data is not pool.data:
            own, core.data = core.data, pool.data
            mujoco.mj_copyData(pool.data, pool.model, own)

    def _own_attributes(self, layer: Any) -> dict[str, Any]:
        shared = (self.pool.model, self.pool.data)
        own = {name: value for name, value in vars(layer).items() if not any(value is part for part in shared)}
        own.pop("env", None)
        if (renderer := own.get("mujoco_renderer")) is not None:
            own["mujoco_renderer"] = _idle(renderer, model=None, data=None)
        return own


class _Unlike(Exception):
    pass


def _cloned(layers: list[Any]) -> list[Any]:
    """Without building a model for each."""
    saved = []
    for layer in layers:
        kept = {name: value for name, value in vars(layer).items() if name in (*_SHARED, "model", "data", "env")}
        if hasattr(layer, "mujoco_renderer"):
            kept["mujoco_renderer"] = _idle(layer.mujoco_renderer)
        own = {name: kept[name] if name in kept else copy.deepcopy(value) for name, value in vars(layer).items()}
        if is_gym(layer, ".wrappers", "PassiveEnvChecker"):  # it compares calls, and would see only some
            own |= dict.fromkeys(_CHECKS, True)
        saved.append((type(layer), own))
    return _stacked(saved)


def _stacked(saved: list[tuple[Any, dict[str, Any]]]) -> list[Any]:
    stack: list[Any] = []
    for cls, attributes in reversed(saved):
        vars(layer := cls.__new__(cls)).update(attributes, **({"env": stack[0]} if stack else {}))
        stack.insert(0, layer)
    return stack


def _idle(renderer: Any, **attributes: Any) -> Any:
    vars(clone := copy.copy(renderer)).update(_viewers={}, viewer=None, **attributes)
    return clone


def _callables(layer: Any) -> list[str]:
    return [name for name, value in vars(layer).items() if callable(value)]


def _is_plain(value: Any) -> bool:
    """Whether an array of numbers takes it as a single number does."""
    if type(value) is np.ndarray:
        value = value.tolist() if value.dtype == np.float64 and value.ndim == 1 else [value]
    return all(type(item) in _PLAIN for item in (value if type(value) in (tuple, list) else [value]))


def _has_sizes_of(model: Any, other: Any) -> bool:
    return type(model) is type(other) and np.array_equal(model._sizes, other._sizes)
