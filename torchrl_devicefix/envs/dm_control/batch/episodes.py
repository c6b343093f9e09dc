"""The episodes of many simulations, in numpy: what that many dm_control environments would do, one after another."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.envs.dm_control.batch.pool import SuitePool
from torchrl_devicefix.envs.dm_control.fast.stepper import raised_flags
from torchrl_devicefix.envs.dm_control.layers import is_pixel_wrapper
from torchrl_devicefix.envs.dm_control.tasks import review
from torchrl_devicefix.envs.dm_control.tasks.formulas import Formulas
from torchrl_devicefix.swap.gate import Together
from torchrl_devicefix.swap.steering import shadowed

Observation = dict[str, np.ndarray]
FLAG_KEYS = ("done", "terminated", "truncated")
_DONE, _TRUNCATED = 0, 2
_SUBSTEPS_TO_REST = 200


class Outcome(NamedTuple):
    """A row for each simulation. Only those of the simulations that were stepped mean anything."""

    observation: Observation
    reward: np.ndarray
    flags: np.ndarray  # a row for each of FLAG_KEYS


class Episodes:
    """Takes over ``simulator``, a suite environment that may be under a pixel wrapper, as the bench of all."""

    def __init__(
        self, simulator: Any, streams: Sequence[np.random.RandomState], threads: int | None, first: int
    ) -> None:
        size = len(streams)
        self._specs = {key: (spec.shape, spec.dtype) for key, spec in simulator.observation_spec().items()}
        self._pixels, self._render_kwargs = None, {}
        if is_pixel_wrapper(simulator):
            self._pixels, self._render_kwargs = simulator._observation_key, simulator._render_kwargs
            simulator = simulator._env
        self._bench = simulator
        self._kinds: tuple[Any, ...] = type(simulator), type(simulator.physics), type(simulator.task)
        self.pool = SuitePool(simulator.physics, size, threads, first)
        self.settings = {name: value for name, value in vars(simulator.task).items() if name != "_random"}
        self.tasks = [copy.copy(simulator.task) for _ in range(size)]
        for task, stream in zip(self.tasks, streams, strict=True):
            task._random = stream
        self.tasks_are_alike = True
        self.step_counts, self.finished = np.zeros(size, np.int64), np.ones(size, bool)
        self.frames_left: float = 0  # no episode ends before that many frames
        self.everyone = np.ones(size, bool)
        # As in a SerialEnv, a partial reset shows the other simulations as they last began.
        self.starts = self._blank(np.float64)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Episodes:
        """Takes over the objects and arrays of what ``record`` has returned."""
        bench, tasks = record["bench"], record["tasks"]
        bench.physics.legacy_step = record["legacy_step"]  # a copy of the physics forgets it
        self = cls(bench, [task.random for task in tasks], record["threads"], record["first"])
        self._specs, self._pixels, self._render_kwargs = record["specs"], record["pixels"], record["render_kwargs"]
        self.settings, self.tasks = record["settings"], tasks
        self.tasks_are_alike = all(self.settings.keys().isdisjoint(self.written_attributes(task)) for task in tasks)
        self.step_counts, self.finished, self.starts = record["step_counts"], record["finished"], record["starts"]
        self.pool.take_rows(record)
        self.pool.set_up = record["model_set_up"]
        return self

    def record(self) -> dict[str, Any]:
        """All that a pickle holds. Nothing is copied."""
        return {
            **self.pool.record(),
            "first": self.pool.first,
            "model_set_up": self.pool.set_up,
            "bench": self._bench,
            "legacy_step": self.pool.physics.legacy_step,
            "specs": self._specs,
            "pixels": self._pixels,
            "render_kwargs": self._render_kwargs,
            "settings": self.settings,
            "tasks": self.tasks,
            "step_counts": self.step_counts,
            "finished": self.finished,
            "starts": self.starts,
        }

    @property
    def parts(self) -> list[Episodes]:
        """As a ``Mixture`` has them."""
        return [self]

    def seed(self, streams: Sequence[np.random.RandomState]) -> None:
        for task, stream in zip(self.tasks, streams, strict=True):
            task._random = stream
        self._begin(self.everyone)  # as a single env's set_seed does

    def reset(self, chosen: np.ndarray, dtype: Any) -> Observation:
        self._fill(self.starts, self._begin(chosen), chosen)
        return {key: rows.astype(self._dtype_of(key, dtype)) for key, rows in self.starts.items()}

    def step(self, actions: np.ndarray, chosen: np.ndarray, frames: int, dtype: Any) -> Outcome:
        outcome = Outcome({}, np.zeros(len(chosen)), np.zeros((3, len(chosen)), bool))
        own = self._begin(chosen & self.finished) if self.finished.any() else {}  # dm_control spends a frame on that
        stepping, formulas = chosen.copy(), self._formulas()
        threaded = review.step_gate(*self._kinds).holds()
        stepping[list(own)] = False
        self.frames_left = 0
        for _ in range(frames):
            if threaded:
                self.pool.running.ctrl[stepping] = actions[stepping]
                self.pool.step(stepping, self._bench._n_sub_steps)
            if formulas is None:
                own |= self._step_with_own_code(actions, stepping, outcome, threaded)
            else:
                own = {index: seen for index, seen in own.items() if not stepping[index]}
                self._score(formulas, stepping, outcome)
            stepping = chosen & ~self.finished
        outcome.flags[_DONE] = chosen & self.finished
        outcome.observation.update(self._blank(dtype) if formulas is None else self._observe(formulas, dtype))
        self._fill(outcome.observation, own, chosen)
        if not self.finished.any():
            self.frames_left = self._bench._step_limit - int(self.step_counts.max())
        return outcome

    def is_midway(self, frames: int) -> bool:
        """Whether ``step_midway`` can take the next step."""
        return frames < self.frames_left and self._pixels is None and self._formulas() is not None

    def step_midway(self, actions: np.ndarray, frames: int) -> tuple[Observation, np.ndarray]:
        """The usual step, in which all take part and no episode ends.

        Returns the observation, with a column for each simulation and good until the next call, and the rewards.
        """
        pool, task = self.pool, self.tasks[0]
        formulas = pool.running.formulas
        reward: Any = None
        pool.running.ctrl[...] = actions
        for _ in range(frames):
            pool.step(None, self._bench._n_sub_steps)
            reward = formulas.reward(task) if reward is None else reward + formulas.reward(task)
            self.step_counts += 1
            self.frames_left -= 1
        return self._columns(formulas), reward

    def written_attributes(self, task: Any) -> dict[str, Any]:
        """Those that are not as the task was built."""
        own, built = {name: value for name, value in vars(task).items() if name != "_random"}, self.settings
        return {
            name: value
            for name, value in own.items()
            if name not in built or not (value is built[name] or np.array_equal(value, built[name]))
        }

    def _begin(self, chosen: np.ndarray) -> dict[int, Observation]:
        self.frames_left = 0
        begun, indices = {}, np.flatnonzero(chosen).tolist()
        is_cheetah = review.settling_gate(*self._kinds).holds() and self.pool.physics.legacy_step
        formulas = self._formulas() if is_cheetah and indices else None
        try:
            if formulas is not None:
                return self._drop_cheetahs(indices, formulas)
            for index in indices:
                with self._on_bench(index):
                    begun[index] = _copied(self._bench.reset().observation)
        finally:
            self.pool.settle(chosen)
        return begun

    def _drop_cheetahs(self, indices: list[int], formulas: Formulas) -> dict[int, Observation]:
        """A cheetah's reset draws a pose and lets it come to rest, which takes a fifth as long as its episode."""
        pool, mujoco = self.pool, sys.modules["mujoco"]
        model, data, is_limited = pool.model, pool.data, pool.model.jnt_limited == 1
        for index in indices:
            pool.load_model(index)
            mujoco.mj_resetData(model, data)
            mujoco.mj_forward(model, data)
            data.qpos[is_limited] = self.tasks[index].random.uniform(*model.jnt_range[is_limited].T)
            pool.physics.step()  # it starts from the frames of the pose before, which the threads would renew
            pool.store_state(index)
            self.tasks[index]._timeout_progress = 0
        self.step_counts[indices], self.finished[indices] = 0, False
        pool.step(np.array(indices), _SUBSTEPS_TO_REST - 1)
        pool.running.batch.bind("time")[indices] = 0
        rows = self._observe(formulas, np.float64)
        return {index: {key: own[index] for key, own in rows.items()} for index in indices}

    def _formulas(self) -> Formulas | None:
        """Those for the next step, with the pool set up for them, or for dm_control's own code."""
        pool, task, formulas = self.pool, self.tasks[0], None
        gates = review.formula_gates(*self._kinds)
        if gates and self.tasks_are_alike and not task._visualize_reward and all(map(Together.holds, gates)):
            running = pool.running
            formulas = running.formulas = running.formulas or review.make_formulas(type(task), pool.arrays())
        if pool.keeps_data == (formulas is not None and formulas.reads_only_state):
            pool.keeps_data = not pool.keeps_data
            pool.stop()
            return self._formulas()
        return formulas

    def _score(self, formulas: Formulas, stepping: np.ndarray, outcome: Outcome) -> None:
        np.add(outcome.reward, formulas.reward(self.tasks[0]), out=outcome.reward, where=stepping)
        self.step_counts += stepping
        late = stepping & (self.step_counts >= self._bench._step_limit)
        self.finished |= late
        outcome.flags[_TRUNCATED] |= late

    def _columns(self, formulas: Formulas) -> Observation:
        columns = formulas.observe(self.tasks[0])
        return {review.FLAT_KEY: np.vstack(list(columns.values()))} if self._bench._flat_observation else columns

    def _observe(self, formulas: Formulas, dtype: Any) -> Observation:
        columns = self._columns(formulas)
        return {
            key: self._zeros(key, dtype) if key == self._pixels else np.array(columns[key].T, dtype, order="C")
            for key in self._specs
        }

    def _step_with_own_code(
        self, actions: np.ndarray, stepping: np.ndarray, outcome: Outcome, physics_is_stepped: bool
    ) -> dict[int, Observation]:
        observations, physics = {}, self.pool.physics
        try:
            for index in np.flatnonzero(stepping).tolist():
                with (
                    self._on_bench(index),
                    _first_step_skipped(physics) if physics_is_stepped else contextlib.nullcontext(),
                ):
                    time_step = self._bench.step(actions[index].astype(np.float64))
                observations[index] = _copied(time_step.observation)
                outcome.reward[index] += time_step.reward or 0
                outcome.flags[:, index] = [key in raised_flags(time_step) for key in FLAG_KEYS]
        finally:
            if not physics_is_stepped:
                self.pool.settle(stepping)
        return observations

    @contextlib.contextmanager
    def _on_bench(self, index: int) -> Iterator[None]:
        bench, task = self._bench, self.tasks[index]
        self.pool.load(index)
        bench._task, bench._step_count = task, int(self.step_counts[index])
        bench._reset_next_step = bool(self.finished[index])
        try:
            yield
        except sys.modules["dm_control.rl.control"].PhysicsError as error:
            raise type(error)(f"{error}, in env {self.pool.first + index}") from error
        finally:
            self.pool.store(index)
            self.step_counts[index], self.finished[index] = bench._step_count, bench._reset_next_step
            self.tasks_are_alike &= self.settings.keys().isdisjoint(self.written_attributes(task))

    def _fill(self, rows: Observation, own: dict[int, Observation], chosen: np.ndarray) -> None:
        for index, observation in own.items():
            for key in rows.keys() - {self._pixels}:
                rows[key][index] = observation[key]
        if self._pixels is not None:
            for index in np.flatnonzero(chosen).tolist():
                self.pool.load(index)
                self.pool.upload_terrain()
                rows[self._pixels][index] = self.pool.physics.render(**self._render_kwargs)

    def _blank(self, dtype: Any) -> Observation:
        return {key: self._zeros(key, dtype) for key in self._specs}

    def _zeros(self, key: str, dtype: Any) -> np.ndarray:
        return np.zeros((self.pool.size, *self._specs[key][0]), self._dtype_of(key, dtype))

    def _dtype_of(self, key: str, dtype: Any) -> Any:
        return dtype if self._specs[key][1] == np.float64 else self._specs[key][1]


def _copied(observation: Any) -> Observation:
    return {key: np.array(value) for key, value in observation.items()}


def _first_step_skipped(physics: Any) -> contextlib.AbstractContextManager[None]:
    def skip(substeps: int) -> None:
        del physics.step

    return shadowed(physics, step=skip)
