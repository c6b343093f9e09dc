"""The physics of many simulations. Each is a row of state, and a row of every model field in which they differ.

A suite model takes 12 MB, nearly all of it textures, so there is one ``Physics``: the bench. A simulation is loaded
onto it whenever dm_control's own code has to see that simulation, and is stored again afterwards.
"""

from __future__ import annotations

import copy
import ctypes
import os
import sys
import weakref
from operator import attrgetter
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.fast.suite_step import report_warnings
from torchrl_devicefix.envs.dm_control.tasks.formulas import Arrays
from torchrl_devicefix.swap import after_fork

_TERRAIN = "hfield_data"  # MuJoCo keeps no rows of it, so simulations with a terrain each need a whole model
_NO_STAGE = 0  # mjSTAGE_NONE
_SAFE_SQUARE = 1e20  # MuJoCo calls a simulation unstable at 1e10


class Pool:
    """Starts its threads when they are first needed, and again after ``stop``, a copy or a fork."""

    def __init__(self, physics: Any, size: int, threads: int | None) -> None:
        import mujoco
        from mujoco.batch import MODEL_FIELDS

        self.physics, self.size, self.threads = physics, size, threads
        self._integration = int(mujoco.mjtState.mjSTATE_INTEGRATION)
        self._velocity_stage = int(mujoco.mjtStage.mjSTAGE_VEL)
        # Without legacy_step, dm_control observes the frames and sensors from before the last substep.
        self._stage = self._velocity_stage if physics.legacy_step else _NO_STAGE
        fields = sorted(name for name in {*MODEL_FIELDS, _TERRAIN} if not name.startswith("bvh_"))
        values = {name: np.array(attrgetter(name)(physics.model.ptr)) for name in fields}
        self.baseline = {name: value for name, value in values.items() if value.size}
        self.state = np.tile(physics.get_state(self._integration), (size, 1))
        self.varied: dict[str, np.ndarray] = {}
        self.keeps_data = True  # or only the states, and one MjData for each thread, which stays in the cache
        self._running: _Running | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.physics.legacy_step = self._stage == self._velocity_stage  # a copy of the physics forgets it

    @property
    def running(self) -> _Running:
        return self._running or self._start()

    def stop(self) -> None:
        """End the threads. They last as long as any view of the batch's memory does."""
        self.state, self.varied = self.state.copy(), {name: rows.copy() for name, rows in self.varied.items()}
        self._running = None

    def step(self, ids: np.ndarray | None, substeps: int) -> None:
        running = self.running
        running.update_models()
        if self.keeps_data:
            running.batch.step(ids, substeps, self._stage)
        else:
            running.batch.step(ids, substeps, _NO_STAGE)
            if self._stage != _NO_STAGE and not running.numbers.dot(running.numbers) < _SAFE_SQUARE:
                running.batch.forward(ids, self._stage)  # for its check of the new state
        if np.count_nonzero(running.warnings):
            self._raise_unstable()

    def load(self, index: int) -> None:
        """Put a simulation on the bench."""
        self.running.batch.get_data(index, self.physics.data.ptr)
        for name, rows in self.varied.items():
            _write(self.physics.model.ptr, name, rows[index])
        if not self.keeps_data:
            sys.modules["mujoco"].mj_step1(self.physics.model.ptr, self.physics.data.ptr)

    def store(self, index: int) -> None:
        """Take a simulation off the bench. If its state has changed, ``settle`` must come before the next ``load``."""
        running, model = self.running, self.physics.model.ptr
        self.state[index] = self.physics.get_state(self._integration)
        if running.read_shared() != running.shared:
            for name, value in self.baseline.items():
                if name not in self.varied and np.asarray(attrgetter(name)(model)).tobytes() != value.tobytes():
                    self.vary(name)
        for name, rows in self.varied.items():
            rows[index] = attrgetter(name)(model)
            if running.models:
                _write(running.models[index], name, rows[index])
                running.models_are_edited = True

    def settle(self, ids: np.ndarray | None) -> None:
        """Work out the frames, contacts and sensors that follow from stored states."""
        running = self.running
        running.update_models()
        running.batch.forward(ids, self._velocity_stage)
        running.warnings[:] = 0

    def vary(self, name: str) -> None:
        """Give each simulation its own value of a model field."""
        if name not in self.varied:
            running = self.running
            self.varied[name] = running.keep(name, np.repeat(self.baseline[name][None], self.size, 0))
            running.watch(self)

    def adopt(self, index: int, model: Any) -> None:
        """Give a simulation the values of another model of the same sizes."""
        self.load(index)
        for name in self.baseline:
            _write(self.physics.model.ptr, name, attrgetter(name)(model))
        self.store(index)

    def replace(self, state: np.ndarray, varied: dict[str, np.ndarray]) -> None:
        """Go on from these rows. Any other model field is again as it was built."""
        for name, rows in {"state": state, **varied}.items():
            known = self.state[0] if name == "state" else self.baseline.get(name)
            if known is None or rows.shape != (self.size, *known.shape):
                raise ValueError(f"its MuJoCo array {name} has the shape {rows.shape[1:]}, which this env's has not")
        for name in self.varied:
            _write(self.physics.model.ptr, name, self.baseline[name])
        self._running, self.state, self.varied = None, state, varied

    def upload_terrain(self) -> None:
        """A rendering context has its own copy, which must be that of the simulation on the bench."""
        import mujoco

        if _TERRAIN in self.varied:
            model, contexts = self.physics.model.ptr, self.physics.contexts
            with contexts.gl.make_current() as context:
                for terrain in range(model.nhfield):
                    context.call(mujoco.mjr_uploadHField, model, contexts.mujoco.ptr, terrain)

    def arrays(self) -> Arrays:
        """Views for formulas. Those of the data are filled by the next step."""
        bind, model = self.running.batch.bind, self.physics.model.ptr

        def columns(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(self.size, -1).T

        def model_field(name: str) -> np.ndarray:
            return columns(self.varied[name]) if name in self.varied else getattr(model, name).ravel()

        return Arrays(model, lambda name: columns(bind(name)), model_field)

    def _start(self) -> _Running:
        running = _Running(self)
        running.batch.state[:] = self.state
        self.state = running.batch.state
        self.varied = {name: running.keep(name, rows) for name, rows in self.varied.items()}
        running.watch(self)
        self._running = running
        _started.add(self)
        self.settle(None)
        return running

    def _raise_unstable(self) -> None:
        from dm_control.rl.control import PhysicsError

        counts = self.running.warnings.copy()
        self.running.warnings[:] = 0
        first, *others = np.flatnonzero(counts.any(1)).tolist()
        try:
            report_warnings(self.physics, 0, counts[first])
        except PhysicsError as error:
            raise PhysicsError(f"{error}, in env {first}{f' (and also in {others})' if others else ''}") from None


class _Running:
    """All that ends with the threads."""

    def __init__(self, pool: Pool) -> None:
        from mujoco.batch import Batch

        self._model = model = pool.physics.model.ptr
        threads = min(pool.threads or _usable_cpus(), pool.size)
        self.batch = Batch(model, pool.size, threads, persistent=pool.keeps_data)
        self.numbers = self.batch.state.reshape(-1)
        self.ctrl, self.warnings = self.batch.bind("ctrl"), self.batch.warning[..., 1]
        self.models = [copy.copy(model) for _ in range(pool.size)] if model.nhfield else []
        self.models_are_edited = bool(self.models)
        self.formulas: Any = None

    def keep(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Run the simulations on these values of a field. Return the array that holds them from now on."""
        if self.models:
            for model, row in zip(self.models, rows, strict=True):
                _write(model, name, row)
            return rows
        expanded = self.batch.expand(name)
        expanded[...] = rows
        return expanded

    def watch(self, pool: Pool) -> None:
        """Note the model fields that all simulations share, to see at a glance whether a task has written to one."""
        values = {name: attrgetter(name)(self._model) for name in pool.baseline if name not in pool.varied}
        self._views = [value for value in values.values() if isinstance(value, np.ndarray)]
        self._numbers = attrgetter(*(name for name, value in values.items() if not isinstance(value, np.ndarray)))
        self.shared, self.formulas = self.read_shared(), None

    def read_shared(self) -> tuple[Any, ...]:
        return b"".join(self._views), self._numbers(self._model)  # type: ignore[arg-type]

    def update_models(self) -> None:
        if self.models_are_edited:
            self.batch.set_models(self.models)
            self.models_are_edited = False


def _write(model: Any, name: str, value: Any) -> None:
    if name.startswith("opt."):
        setattr(model.opt, name.removeprefix("opt."), value)
    else:
        getattr(model, name)[...] = value


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _leave_the_parents_threads() -> None:
    """A forked child lacks them, so it would wait for ever if it used their batch, or freed it."""
    for pool in _started:
        if pool._running is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool._running.batch))
            pool.stop()


_started: weakref.WeakSet[Pool] = weakref.WeakSet()
after_fork(_leave_the_parents_threads)
