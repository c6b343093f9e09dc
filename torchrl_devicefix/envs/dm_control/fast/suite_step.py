"""A step of one suite task on its own physics, with the task's formulas in place of named indexing."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks import review
from torchrl_devicefix.envs.dm_control.tasks.formulas import Arrays

MID, LAST = 1, 2  # dm_env.StepType


class Frame(NamedTuple):
    """What is read of a ``dm_env.TimeStep``. The observation may hold views of the simulation."""

    step_type: int
    observation: dict[str, Any]
    discount: float = 1.0


class SuiteStep:
    """Stands in for ``control.Environment.step``. Scripts may edit, patch or replace any part between two steps."""

    def __init__(self, simulator: Any) -> None:
        self._simulator = simulator
        self._task, self._physics = task, physics = simulator._task, simulator._physics
        self._kinds = tuple[Any, ...](map(type, (simulator, physics, task)))
        self._wrapped_data = getattr(physics, "_data", None)
        self._formulas = None
        if (task_gate := review.task_gate(*self._kinds[1:])) is None:
            return
        self._mujoco = sys.modules["mujoco"]
        self._rk4 = int(self._mujoco.mjtIntegrator.mjINT_RK4)
        self._model, self._data = model, data = physics.model.ptr, physics.data.ptr
        self._options, self._ctrl, self._warnings = model.opt, data.ctrl, physics._warnings
        self._step_gate, self._task_gate = review.step_gate(*self._kinds), task_gate
        self._watched = self._step_gate.methods | task_gate.methods
        arrays = Arrays(model, lambda name: getattr(data, name).ravel(), lambda name: getattr(model, name).ravel())
        self._formulas = review.make_formulas(type(task), arrays)

    def is_current(self) -> bool:
        simulator, physics, task = self._simulator, self._physics, self._task
        return (
            simulator._task is task
            and simulator._physics is physics
            and physics.__dict__.get("_data") is self._wrapped_data
            and (type(simulator), type(physics), type(task)) == self._kinds
        )

    def objection(self) -> str | None:
        """Why dm_control's own code has to take this step."""
        if self._formulas is None:
            return "the task has no formulas"
        if not (self._step_gate.holds() and self._task_gate.holds()):
            return "dm_control's code for the task is patched, or is not the reviewed one"
        task, physics, lacks = self._task, self._physics, self._watched.isdisjoint
        if not (lacks(task.__dict__) and lacks(physics.__dict__) and lacks(self._simulator.__dict__)):
            return "the task, its physics or its environment has a method of its own"
        if task._visualize_reward or not physics.legacy_step:
            return "the task has visualize_reward, or no legacy_step"
        return None

    def run(self, action: np.ndarray, frames: int) -> tuple[Frame, Any]:
        """Step an episode that is under way. Return the last frame, and the sum of the rewards."""
        simulator, task, formulas = self._simulator, self._task, self._formulas
        assert formulas is not None
        reward, step_type = 0, MID
        for _ in range(frames):
            np.copyto(self._ctrl, action)
            self._step_physics(simulator._n_sub_steps)
            reward = reward + formulas.reward(task)
            simulator._step_count += 1
            if simulator._step_count >= simulator._step_limit:
                simulator._reset_next_step, step_type = True, LAST
                break
        observation = formulas.observe(task)
        if simulator._flat_observation:
            observation = {review.FLAT_KEY: np.hstack(list(observation.values()))}
        return Frame(step_type, observation), reward

    def _step_physics(self, substeps: int) -> None:
        mujoco, model, data = self._mujoco, self._model, self._data
        counts = self._warnings.tobytes()
        if self._options.integrator != self._rk4:  # the first half of a substep was done for the last observation
            mujoco.mj_step2(model, data)
            substeps -= 1
        if substeps > 0:
            mujoco.mj_step(model, data, substeps)
        mujoco.mj_step1(model, data)
        if self._warnings.tobytes() != counts:
            report_warnings(self._physics, np.frombuffer(counts, self._warnings.dtype), self._warnings.copy())


def report_warnings(physics: Any, before: Any, after: Any) -> None:
    """Have dm_control raise, or log, as it does when MuJoCo's warning counters change like this."""
    physics._warnings[:] = before
    with physics.check_invalid_state():
        physics._warnings[:] = after
