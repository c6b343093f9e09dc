"""The pool of a suite task, whose bench is a ``Physics``. It steps and fails as dm_control does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.fast.suite_step import report_warnings
from torchrl_devicefix.envs.dm_control.tasks.formulas import Arrays
from torchrl_devicefix.envs.stepping.batch.pool import TERRAIN, Pool, Running, write_field

_NO_STAGE = 0  # mjSTAGE_NONE
_SAFE_SQUARE = 1e20  # MuJoCo calls a simulation unstable at 1e10


class SuitePool(Pool):
    """After a ``store`` that has changed a state or a model, ``settle`` must come before the next ``load``.

    Attributes:
        first: The index of its first simulation among the envs of the batch.
        set_up: The rows of the model fields that a script has set before the first step.
    """

    def __init__(self, physics: Any, size: int, threads: int | None, first: int) -> None:
        import mujoco

        self.physics, self.first = physics, first
        self.model, self.data = physics.model.ptr, physics.data.ptr
        super().__init__(size, threads)
        self.set_up: dict[str, np.ndarray] = {}
        self._velocity_stage = int(mujoco.mjtStage.mjSTAGE_VEL)
        # Without legacy_step, dm_control observes the frames and sensors from before the last substep.
        self._stage = self._velocity_stage if physics.legacy_step else _NO_STAGE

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
        super().load(index)
        if not self.keeps_data:
            sys.modules["mujoco"].mj_forward(self.model, self.data)

    def settle(self, ids: np.ndarray | None) -> None:
        """Work out the frames, contacts and sensors that follow from stored states."""
        running = self.running
        running.update_models()
        running.batch.forward(ids)
        running.warnings[:] = 0

    @contextlib.contextmanager
    def script_editing(self, is_set_up: bool) -> Iterator[None]:
        before = {name: rows.copy() for name, rows in self.varied.items()}
        yield
        for name, rows in self.varied.items() if is_set_up else ():
            if (edited := rows != before.get(name, self.baseline[name])).any():
                self.set_up[name] = np.where(edited, rows, self.set_up.get(name, self.baseline[name]))
        self.settle(None)

    def replace(self, state: np.ndarray, varied: dict[str, np.ndarray]) -> None:
        """Go on from these rows. Any other model field is again as it was built."""
        for name in self.varied:
            write_field(self.model, name, self.baseline[name])
        self._running, self.state, self.varied = None, state, varied

    def upload_terrain(self) -> None:
        """A rendering context has its own copy, which must be that of the simulation on the bench."""
        import mujoco

        if TERRAIN in self.varied:
            contexts = self.physics.contexts
            with contexts.gl.make_current() as context:
                for terrain in range(self.model.nhfield):
                    context.call(mujoco.mjr_uploadHField, self.model, contexts.mujoco.ptr, terrain)

    def arrays(self) -> Arrays:
        """Views for formulas. Those of the data are filled by the next step."""
        bind, model = self.running.batch.bind, self.model

        def columns(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(self.size, -1).T

        def model_field(name: str) -> np.ndarray:
            return columns(self.varied[name]) if name in self.varied else getattr(model, name).ravel()

        return Arrays(model, lambda name: columns(bind(name)), model_field)

    def _start(self) -> Running:
        running = super()._start()
        self.settle(None)
        return running

    def _raise_unstable(self) -> None:
        from dm_control.rl.control import PhysicsError

        counts = self.running.warnings.copy()
        self.running.warnings[:] = 0
        first, *others = (self.first + np.flatnonzero(counts.any(1))).tolist()
        try:
            report_warnings(self.physics, 0, counts[first - self.first])
        except PhysicsError as error:
            raise PhysicsError(f"{error}, in env {first}{f' (and also in {others})' if others else ''}") from None
