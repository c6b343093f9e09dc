"""The pool of a Gymnasium env. Each simulation's data is whole, and as Gymnasium's own calls would have left it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.envs.stepping.batch.pool import Pool, Running
from torchrl_devicefix.simulation import mujoco_data

_NO_STAGE = 0  # mjSTAGE_NONE
_AFTER_A_STEP = ("cacc", "cfrc_int", "cfrc_ext")  # what mj_rnePostConstraint writes


class GymPool(Pool):
    """Gymnasium reads frames that a step leaves behind the state, and the threads can be given only a state.

    So data that has been changed on the bench is held here until the simulation's next step or reset.
    """

    def __init__(self, model: Any, data: Any, size: int, threads: int | None) -> None:
        self.model, self.data = model, data
        super().__init__(size, threads)
        self._was_stepped, self._is_held = np.zeros(size, bool), np.zeros(size, bool)
        self.is_closed = False
        # Sensors leave results in the data that only a reset clears.
        self._resets_to_zeros = not (model.nmocap or model.neq or model.nhistory or model.nsensor)
        self._held: dict[int, Any] = {}
        self._fields: dict[str, np.ndarray] = {}
        self._ended: Any = None  # the batch that a fork has left, which still has the data

    def record(self) -> dict[str, Any]:
        each = []
        for index in range(self.size):
            self.load(index)
            each.append(mujoco_data.read_data(self.model, self.data))
        return {**super().record(), "bench": self.model, "data": each}

    def take_rows(self, record: Mapping[str, Any]) -> None:
        super().take_rows(record)
        for index, saved in enumerate(record["data"]):
            self.load_model(index)
            mujoco_data.write_data(self.model, self.data, saved)
            self._hold(index)

    def stop(self) -> None:
        if self._running is not None:
            self._ended, self._fields = self._running.batch, {}
        super().stop()

    def close(self) -> None:
        self.stop()
        self._ended, self.is_closed = None, True

    def load(self, index: int) -> None:
        self._load_from(self.running.batch, index)

    def store(self, index: int) -> None:
        super().store(index)
        self._hold(index)

    def step(self, chosen: np.ndarray | None, frames: int, with_forces: bool) -> None:
        """``with_forces`` also brings ``field("cfrc_ext")`` up to date, which the threads cannot be asked to do."""
        running = self.running
        running.update_models()
        running.batch.step(chosen, frames, _NO_STAGE)
        rows = slice(None) if chosen is None else chosen
        self._was_stepped[rows], self._is_held[rows] = True, False
        if with_forces:
            self._find_forces(True if chosen is None else chosen)

    def reset(self, chosen: np.ndarray, positions: list[np.ndarray], velocities: list[np.ndarray]) -> None:
        running = self.running
        running.update_models()
        if self._resets_to_zeros and not np.count_nonzero(running.warnings):
            self.state[chosen] = 0  # a call of the threads for this costs more than the rest of a reset
        else:
            running.batch.reset(chosen, stage=_NO_STAGE)
        self.field("qpos")[chosen], self.field("qvel")[chosen] = positions, velocities
        running.batch.forward(chosen)
        self._was_stepped[chosen] = self._is_held[chosen] = False

    def field(self, name: str) -> np.ndarray:
        """A live view of a field of the data, with a row for each simulation."""
        if (rows := self._fields.get(name)) is None:
            rows = self.running.batch.bind(name).view()
            rows.flags.writeable = True  # the threads write a simulation's row at its next call, and never read it
            if not np.may_share_memory(rows, self.state):
                for index in range(self.size):
                    self.load(index)
                    rows[index] = getattr(self.data, name)
            self._fields[name] = rows
        return rows

    def data_rows(self, name: str) -> np.ndarray:
        if name in _AFTER_A_STEP:
            return self._read_on_bench(name)
        return self.field(name).astype(np.asarray(getattr(self.data, name)).dtype)

    def _find_forces(self, chosen: np.ndarray | bool) -> None:
        """They come from contacts, equalities and applied forces. A simulation without any needs no look."""
        rows, own = self.field("cfrc_ext"), self.data.cfrc_ext
        is_pushed = self.model.neq or np.count_nonzero(self.field("xfrc_applied"))
        rows[chosen] = 0
        for index in np.flatnonzero(chosen & (self.field("ncon") >= (0 if is_pushed else 1))).tolist():
            self.load(index)
            rows[index] = own

    def _load_from(self, batch: Any, index: int) -> None:
        mujoco = sys.modules["mujoco"]
        self.load_model(index)
        if self._is_held[index]:
            mujoco.mj_copyData(self.data, self.model, self._held[index])
        else:
            batch.get_data(index, self.data)
            if self._was_stepped[index]:
                mujoco.mj_rnePostConstraint(self.model, self.data)

    def _hold(self, index: int) -> None:
        import mujoco

        if index not in self._held:
            self._held[index] = mujoco.MjData(self.model)
        mujoco.mj_copyData(self._held[index], self.model, self.data)
        self._is_held[index] = True
        for name, rows in self._fields.items():
            rows[index] = getattr(self.data, name)

    def _start(self) -> Running:
        for index in range(self.size) if self._ended is not None else ():
            self._load_from(self._ended, index)
            self._hold(index)
        self._ended = None
        return super()._start()
