"""Steps and resets of all envs: what the workers of Gymnasium's ``AsyncVectorEnv`` would do, each for its own."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchrl_devicefix.envs.gym.batch.formulas import Formulas, Info
from torchrl_devicefix.envs.gym.batch.members import Members
from torchrl_devicefix.envs.gym.batch.review import FORMULAS
from torchrl_devicefix.envs.gym.batch.turns import Turns
from torchrl_devicefix.envs.stepping.batch.physics import Draw, redraw
from torchrl_devicefix.state.guards import guard_attributes
from torchrl_devicefix.state.transaction import outside_any_transaction, transaction
from torchrl_devicefix.swap.steering import shadowed

Step = tuple[Any, Any, Any, Any, dict[str, Any]]
_READ_BEFORE_A_STEP = ("qpos", "xpos", "xipos")
_FLOATS = (np.float32, np.float64)


class Episodes:
    """An env whose episode has ended answers its next step with a reset, as in Gymnasium's ``NEXT_STEP`` mode."""

    def __init__(self, members: Members, env_id: str) -> None:
        self.members, self.pool, self.env_id = members, members.pool, env_id
        self.has_ended, self.turn = np.zeros(self.pool.size, bool), Turns()
        self._action_shape = (self.pool.size, self.pool.model.nu)

    def has_formulas(self, actions: Any) -> bool:
        """Whether ``step_together`` can take these."""
        members = self.members
        is_plain = type(actions) is np.ndarray and actions.shape == self._action_shape and actions.dtype in _FLOATS
        return is_plain and members.are_alike and np.count_nonzero(members.has_begun) == len(actions)

    def step_together(self, actions: np.ndarray, draw: Draw | None) -> Step:
        """The results are arrays over the batch, as the vector env returns them."""
        members, pool = self.members, self.pool
        restarting, stepping = self.has_ended, ~self.has_ended
        restarts = np.count_nonzero(restarting)
        if restarts and draw is not None:
            self._redraw(dict.fromkeys(np.flatnonzero(restarting).tolist()), draw)
        formulas = self._formulas()
        with np.errstate(all="ignore"):  # an unstable env warns in its worker, where no filter makes that an error
            before = formulas.before()
            pool.running.ctrl[...] = actions
            pool.step(stepping if restarts else None, formulas.env.frame_skip, formulas.reads_forces)
            members.elapsed += 1
            if restarts:
                self._begin(restarting)
            observation, info = formulas.observe(), _with_masks(formulas.whereabouts(), members.has_begun)
            reward, entries, terminated = formulas.score(before, actions, int(stepping.argmax()))
        terminated = np.zeros(pool.size, bool) if terminated is None else terminated
        truncated = members.elapsed >= members.limits
        if restarts:
            for rows in (reward, terminated, truncated, *entries.values()):
                rows[restarting] = 0
        if restarts < pool.size:
            info |= _with_masks(entries, stepping)
        self.has_ended = terminated | truncated
        return observation, reward, terminated, truncated, info

    def step_each(self, actions: Sequence[Any], draw: Draw | None) -> list[Step]:
        """With Gymnasium's own code for each env. The physics is still on the threads for those that allow it."""
        members, pool = self.members, self.pool
        begun = self.reset({index: {} for index in np.flatnonzero(self.has_ended).tolist()}, draw)
        frames = members.core(0).frame_skip
        threaded = [
            index
            for index in np.flatnonzero(members.is_threaded & members.has_begun).tolist()
            if index not in begun
            and members.core(index).frame_skip == frames
            and np.shape(actions[index]) == self._action_shape[1:]
        ]
        before = {name: pool.field(name).copy() for name in _READ_BEFORE_A_STEP}
        if threaded:
            pool.running.ctrl[threaded] = [actions[index] for index in threaded]
            pool.step(self._mask(threaded), frames, with_forces=False)
        steps: dict[int, Step] = {index: (seen, 0, False, False, info) for index, (seen, info) in begun.items()}
        with np.errstate(all="ignore"):
            for index in threaded:
                steps[index] = self._step_after_physics(index, actions[index], before)
            for index in sorted(set(range(pool.size)) - steps.keys()):
                with members.on_bench(index) as env:
                    steps[index] = _detached(env.step(actions[index]))
        self.has_ended = np.array([bool(steps[index][2] or steps[index][3]) for index in range(pool.size)])
        return [steps[index] for index in range(pool.size)]

    def reset(self, arguments: Mapping[int, dict[str, Any]], draw: Draw | None) -> dict[int, tuple[Any, Any]]:
        """Reset the envs whose ``seed`` and ``options`` are given by index. Returns each observation and info."""
        members, results = self.members, {}
        seeds = {index: own.get("seed") for index, own in arguments.items()}
        if arguments and (members.are_alike or draw is not None):
            self._redraw(seeds, draw)
            seeds = dict.fromkeys(seeds)
        if arguments and members.are_alike:
            self._begin(self._mask(list(arguments)))
            formulas = self._formulas()
            rows, info = formulas.observe(), formulas.whereabouts()
            results = {index: (rows[index], {key: own[index] for key, own in info.items()}) for index in arguments}
        for index in sorted(arguments.keys() - results.keys()):
            with members.on_bench(index) as env:
                results[index] = _detached(env.reset(seed=seeds[index], options=arguments[index].get("options")))
        self.has_ended[list(arguments)] = False
        return results

    def check_attached(self, indices: Any) -> None:
        for index in filter(self.members.is_detached, indices):
            raise ValueError(
                f"Env {index} was given a model of its own with set_attr, which differs in more than its values. "
                "Use get_attr and set_attr for its physics."
            )

    def _redraw(self, seeds: Mapping[int, int | None], draw: Draw | None) -> None:
        """Seed the envs that are about to be reset, and then draw their models. All of it, or nothing."""
        cores = {index: self.members.core(index) for index in seeds}
        with outside_any_transaction(), transaction():
            for index, core in cores.items():
                if seeds[index] is not None:
                    guard_attributes(core, "_np_random", "_np_random_seed")
                    sys.modules["gymnasium"].Env.reset(core, seed=seeds[index])
            if draw is not None:
                self.check_attached(cores)
                redraw(draw, [(self.pool, {index: core.np_random for index, core in cores.items()})])

    def _begin(self, chosen: np.ndarray) -> None:
        """Each env draws its first state with its own code, and the threads work out what follows from it."""
        positions: list[np.ndarray] = []
        velocities: list[np.ndarray] = []

        def keep(qpos: np.ndarray, qvel: np.ndarray) -> None:
            positions.append(qpos)
            velocities.append(qvel)

        for index in chosen.nonzero()[0].tolist():
            own = vars(core := self.members.core(index))
            own["set_state"], own["_get_obs"] = keep, _nothing  # it has neither, or it would not be threaded
            try:
                core.reset_model()
            finally:
                del own["set_state"], own["_get_obs"]
        self.pool.reset(chosen, positions, velocities)
        self.members.note_begun(chosen)

    def _step_after_physics(self, index: int, action: Any, before: Info) -> Step:
        pool, members = self.pool, self.members
        with members.on_bench(index, may_change=False) as env:
            for name, rows in before.items():
                getattr(pool.data, name)[...] = rows[index]
            with shadowed(members.core(index), _step_mujoco_simulation=lambda *_: pool.load(index)):
                step = _detached(env.step(action))
        members.elapsed[index] += 1
        return step

    def _mask(self, indices: list[int]) -> np.ndarray:
        (mask := np.zeros(self.pool.size, bool))[indices] = True
        return mask

    def _formulas(self) -> Formulas:
        running = self.pool.running
        if running.formulas is None:
            running.formulas = FORMULAS[self.env_id](self.pool, self.members.core(0))
        return running.formulas


def _nothing() -> None:
    pass


def _with_masks(entries: Info, mask: np.ndarray) -> Info:
    """Gymnasium follows each entry with the envs that have reported it."""
    info = {}
    for key, rows in entries.items():
        info[key], info[f"_{key}"] = rows, mask.copy()
    return info


def _detached(results: tuple[Any, ...]) -> Any:
    """With no view of the bench."""
    observation, *others, info = results
    return np.array(observation), *others, {key: _copied(value) for key, value in info.items()}


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
