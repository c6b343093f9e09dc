"""The physics of many simulations. Each is a row of state, and a row of every model field in which they differ.

A model takes up to 12 MB, nearly all of it textures, so there is one model and one ``MjData``: the bench. A simulation
is loaded onto it whenever a library's own code has to see that simulation, and is stored again afterwards.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import importlib.util
import numbers
import os
import weakref
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from torchrl_devicefix.swap import after_fork

TERRAIN = "hfield_data"  # MuJoCo keeps no rows of it, so simulations with a terrain each need a whole model
_VOLUMES = "bvh_aabb"  # its rows hold the bodies' volumes, and not the meshes' that follow


class Pool:
    """Starts its threads when they are first needed, and again after ``stop`` or a fork.

    Attributes:
        baseline: Each model field in which simulations may differ, as it was built.
        varied: The rows of those in which they do.
    """

    model: Any
    data: Any

    def __init__(self, size: int, threads: int | None) -> None:
        import mujoco
        from mujoco.batch import MODEL_FIELDS

        self.size, self.threads = size, threads
        self._integration = int(mujoco.mjtState.mjSTATE_INTEGRATION)
        values = {name: np.array(model_field(self.model, name)) for name in sorted({*MODEL_FIELDS, TERRAIN})}
        self.baseline = {name: value for name, value in values.items() if value.size}
        self.state = np.empty((size, mujoco.mj_stateSize(self.model, self._integration)))
        mujoco.mj_getState(self.model, self.data, self.state[0], self._integration)
        self.state[1:] = self.state[0]
        self.varied: dict[str, np.ndarray] = {}
        self.places: dict[Any, Any] = {}  # what has been looked up by name
        self.keeps_data = True  # or only the states, and one MjData for each thread, which stays in the cache
        self._running: Running | None = None

    def record(self) -> dict[str, Any]:
        """Its part of a pickle of the batch."""
        return {"threads": self.threads, "state": self.state, "built_model": self.baseline, "model": self.varied}

    def take_rows(self, record: Mapping[str, Any]) -> None:
        """Go on from a ``record``. The pool must be new, and its bench a copy of the recorded one."""
        self.baseline = {name: record["built_model"].get(name, value) for name, value in self.baseline.items()}
        self.state, self.varied = record["state"], record["model"]

    @property
    def running(self) -> Running:
        return self._running or self._start()

    def stop(self) -> None:
        """End the threads. They last as long as any view of the batch's memory does."""
        self.state, self.varied = self.state.copy(), {name: rows.copy() for name, rows in self.varied.items()}
        self._running = None

    def load(self, index: int) -> None:
        """Put a simulation on the bench."""
        self.running.batch.get_data(index, self.data)
        self.load_model(index)

    def load_model(self, index: int) -> None:
        for name, rows in self.varied.items():
            write_field(self.model, name, rows[index])

    def store(self, index: int) -> None:
        """Take a simulation's state and model off the bench."""
        self.store_model(index)
        self.store_state(index)

    def store_state(self, index: int) -> None:
        import mujoco

        mujoco.mj_getState(self.model, self.data, self.state[index], self._integration)

    def store_model(self, index: int) -> None:
        running, model = self.running, self.model
        if running.read_shared() != running.shared:
            for name, value in self.baseline.items():
                if (
                    name not in self.varied
                    and np.asarray(model_field(model, name), value.dtype).tobytes() != value.tobytes()
                ):
                    self.vary(name)
        for name, rows in self.varied.items():
            rows[index] = model_field(model, name)
            if running.models:
                write_field(running.models[index], name, rows[index])
                running.models_are_edited = True

    def vary(self, name: str) -> None:
        """Give each simulation its own value of a model field."""
        if name not in self.varied:
            running = self.running
            self.varied[name] = running.keep(name, np.repeat(self.baseline[name][None], self.size, 0))
            running.watch(self)

    def adopt(self, index: int, model: Any) -> None:
        """Give a simulation the values of another model of the same sizes. The pool must be running."""
        for name in self.baseline:
            write_field(self.model, name, model_field(model, name))
        self.store_model(index)

    def model_rows(self, name: str) -> np.ndarray:
        """A model field, with a row for each simulation. It must not be written to."""
        if (rows := self.varied.get(name)) is None:
            rows = np.broadcast_to(self.baseline[name], (self.size, *self.baseline[name].shape))
        return rows

    def data_rows(self, name: str) -> np.ndarray:
        """A copy of a field of the data, with a row for each simulation."""
        batch = self.running.batch
        if self.keeps_data or np.may_share_memory(batch.bind(name), self.state):
            return batch.bind(name).astype(np.asarray(getattr(self.data, name)).dtype)
        return self._read_on_bench(name)

    @contextlib.contextmanager
    def undoing_failed_edits(self) -> Iterator[None]:
        """If the block raises, each simulation's model is as it was."""
        before = {name: rows.copy() for name, rows in self.varied.items()}
        try:
            yield
        except BaseException:
            for index in range(self.size):
                for name, value in self.baseline.items():
                    write_field(self.model, name, before[name][index] if name in before else value)
                self.store_model(index)
            raise

    def _read_on_bench(self, name: str) -> np.ndarray:
        rows = []
        for index in range(self.size):
            self.load(index)
            rows.append(np.array(getattr(self.data, name)))
        return np.stack(rows)

    def _start(self) -> Running:
        running = Running(self)
        running.batch.state[:] = self.state
        self.state = running.batch.state
        self.varied = {name: running.keep(name, rows) for name, rows in self.varied.items()}
        running.watch(self)
        self._running = running
        _started.add(self)
        return running


class Running:
    """All that ends with the threads.

    Attributes:
        formulas: For the owner of the pool to fill. It is emptied when another model field gets rows.
    """

    def __init__(self, pool: Pool) -> None:
        import mujoco
        from mujoco.batch import Batch

        self._model = model = pool.model
        threads = min(pool.threads or _usable_cpus(), pool.size)
        self.batch = Batch(model, pool.size, threads, persistent=pool.keeps_data)
        self.numbers = self.batch.state.reshape(-1)
        self.ctrl, self.warnings = self.batch.bind("ctrl"), self.batch.warning[..., 1]
        self.models = [copy.copy(model) for _ in range(pool.size)] if model.nhfield else []
        self.models_are_edited = bool(self.models)
        self.scratch = mujoco.MjData(model)
        self.formulas: Any = None

    def keep(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Run the simulations on these values of a field. Return the array that holds them from now on."""
        if self.models:
            for model, row in zip(self.models, rows, strict=True):
                write_field(model, name, row)
            return rows
        expanded = self.batch.expand(name)
        expanded[...] = rows
        return expanded

    def watch(self, pool: Pool) -> None:
        """Note the model fields that all simulations share, to see at a glance whether one has been written to."""
        values = {name: model_field(self._model, name) for name in pool.baseline if name not in pool.varied}
        self._views = [value for value in values.values() if isinstance(value, np.ndarray)]
        self._numbers = attrgetter(*(name for name, value in values.items() if not isinstance(value, np.ndarray)))
        self.shared, self.formulas = self.read_shared(), None

    def read_shared(self) -> tuple[Any, ...]:
        return b"".join(self._views), self._numbers(self._model)  # type: ignore[arg-type]

    def update_models(self) -> None:
        if self.models_are_edited:
            self.batch.set_models(self.models)
            self.models_are_edited = False


def missing_batch() -> str | None:
    """Say so if the installed MuJoCo has no thread pool."""
    import mujoco

    # An older MuJoCo also finds the modules of a newer one that lies further down sys.path.
    if int(mujoco.__version__.partition(".")[0]) < 4 or importlib.util.find_spec("mujoco.batch") is None:
        return f"num_envs needs mujoco.batch, which MuJoCo {mujoco.__version__} lacks"
    return None


def checked_count(name: str, count: Any) -> int | None:
    """The value of ``num_envs`` or ``num_threads``."""
    if count is not None and (isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1):
        raise ValueError(f"{name} must be an integer of at least 1, but got {count!r}.")
    return None if count is None else int(count)


def model_field(model: Any, name: str) -> Any:
    """A view of an array, or a number among the options."""
    if name.startswith("opt."):
        return getattr(model.opt, name.removeprefix("opt."))
    return model.bvh_aabb[: model.body_bvhnum.sum()] if name == _VOLUMES else getattr(model, name)


def write_field(model: Any, name: str, value: Any) -> None:
    if name.startswith("opt."):
        setattr(model.opt, name.removeprefix("opt."), value)
    else:
        model_field(model, name)[...] = value


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _leave_the_parents_threads() -> None:
    """A forked child lacks them, so it would wait for ever if it stepped their batch, or freed it."""
    for pool in _started:
        if pool._running is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool._running.batch))
            pool.stop()


_started: weakref.WeakSet[Pool] = weakref.WeakSet()
after_fork(_leave_the_parents_threads)
