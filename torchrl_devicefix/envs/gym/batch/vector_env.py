"""The vector env of ``GymEnv(name, num_envs=N)``, whose workers are rows of a pool in this process."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState, AsyncVectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from torchrl_devicefix.envs.gym.batch.episodes import Episodes
from torchrl_devicefix.envs.gym.batch.members import Members
from torchrl_devicefix.envs.gym.batch.pool import GymPool
from torchrl_devicefix.envs.gym.batch.rendering import RenderThread
from torchrl_devicefix.envs.gym.batch.saving import Simulations
from torchrl_devicefix.envs.gym.batch.turns import Turns
from torchrl_devicefix.envs.stepping.batch.physics import BatchPhysics
from torchrl_devicefix.state import envelope
from torchrl_devicefix.workers.gym_layers import seed_of

_NOT_FOR_CALL = ("reset", "step", "close", "_setattr", "_check_spaces")
_NOT_PICKLED = ("parent_pipes", "_episodes", "_simulations", "_rendering")


class ThreadedVectorEnv(BatchPhysics, AsyncVectorEnv):
    """Gymnasium's ``AsyncVectorEnv`` with default options, for one of its MuJoCo envs. It starts no process.

    Gymnasium's own methods check each call and send it down the pipes. They are served at the first ``recv``.

    Args:
        env_fns: As for ``AsyncVectorEnv``. All make the same env.
        env: One that they have made, which is taken over.
        threads: By default, one for each CPU that the process may use.
    """

    def __init__(self, env_fns: Sequence[Callable[[], Any]], env: Any, threads: int | None) -> None:
        self.env_fns, self.num_envs = env_fns, len(env_fns)
        self.shared_memory = self.copy = self.daemon = True
        self.context = self.worker = self.max_concurrency = None
        self.observation_mode, self.autoreset_mode = "same", AutoresetMode.NEXT_STEP
        self.metadata, self.render_mode = {**env.metadata, "autoreset_mode": self.autoreset_mode}, env.render_mode
        self._episodes = Episodes(Members.like(env, self.num_envs, threads), env.unwrapped.spec.id)
        self.single_action_space, self.single_observation_space = env.action_space, env.observation_space
        self.action_space = batch_space(env.action_space, self.num_envs)
        self.observation_space = batch_space(env.observation_space, self.num_envs)
        self.observations = create_empty_array(env.observation_space, self.num_envs, np.zeros)
        self.processes, self._draw = [], None
        self._actions: np.ndarray | None = None
        self._requests: dict[int, tuple[str, Any]] = {}
        self._answers: dict[int, Any] = {}
        self._connect()
        self._state = AsyncState.DEFAULT

    def __getstate__(self) -> dict[str, Any]:
        """Gymnasium's own objects and plain values, under a format version, and no class of ours."""
        self._assert_is_running()
        episodes = self._episodes
        with episodes.turn:
            envs = {**episodes.members.record(), "id": episodes.env_id, "has_ended": episodes.has_ended}
        own = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        return {**own, envelope.KEY: envelope.stamp(envs=envs)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        envs = envelope.checked(state.get(envelope.KEY), "env", "envs")
        vars(self).update({name: value for name, value in state.items() if name != envelope.KEY})
        self._episodes = Episodes(Members.from_record(envs), envs["id"])
        self._episodes.has_ended = envs["has_ended"]
        for core in map(self._episodes.members.core, range(self.num_envs)):
            if seed_of(core) is None and core._np_random_seed != -1:  # as for one env, a copy must not replay it
                core._np_random = core._np_random_seed = None
        self._connect()

    def __copy__(self) -> ThreadedVectorEnv:
        vars(clone := type(self).__new__(type(self))).update(vars(self))
        return clone

    @property
    def num_threads(self) -> int:
        """The threads that step the physics, the caller's included."""
        return self._episodes.pool.running.batch.nthread

    def step_async(self, actions: Any) -> None:
        if self.closed or self._state is not AsyncState.DEFAULT or not self._episodes.has_formulas(actions):
            return super().step_async(actions)
        self._actions, self._state = actions.copy(), AsyncState.WAITING_STEP

    def step_wait(self, timeout: float | None = None) -> Any:
        actions, self._actions = self._actions, None
        if actions is None:
            return super().step_wait(timeout)
        self._state = AsyncState.DEFAULT
        with self._episodes.turn:
            step = self._episodes.step_together(actions, self._draw)
        self.observations[...] = step[0]
        return step if self.copy else (self.observations, *step[1:])

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        self._episodes.pool.close()
        self._rendering.close()

    def _connect(self) -> None:
        self.parent_pipes: list[Any] = [_Pipe(weakref.proxy(self), index) for index in range(self.num_envs)]
        self._simulations, self._rendering = Simulations(self._episodes), RenderThread()

    def _pools(self) -> list[GymPool]:
        self._assert_is_running()
        self._episodes.check_attached(range(self.num_envs))
        return [self._episodes.pool]

    @contextlib.contextmanager
    def _script_editing(self) -> Iterator[None]:
        with self._episodes.turn:
            self._simulations.before_an_edit()
            yield

    def _script_reading(self) -> Turns:
        return self._episodes.turn

    def _answer(self, index: int) -> Any:
        if self._requests:
            requests, self._requests = self._requests, {}
            try:
                with self._episodes.turn:
                    self._answers = dict(enumerate(self._serve([requests[own] for own in range(self.num_envs)])))
            except BaseException:  # Gymnasium would end the worker; this env lives on
                self._state = AsyncState.DEFAULT
                raise
        return self._answers.pop(index)

    def _serve(self, requests: list[tuple[str, Any]]) -> list[Any]:
        command, arguments = requests[0][0], [data for _, data in requests]
        if command == "step":
            steps = self._episodes.step_each(arguments, self._draw)
            for index, step in enumerate(steps):
                self.observations[index] = step[0]
            return [(None, *step[1:]) for step in steps]
        if command in ("reset", "reset-noop"):
            begun = self._episodes.reset({i: own for i, own in enumerate(arguments) if own is not None}, self._draw)
            for index, (observation, _) in begun.items():
                self.observations[index] = observation
            return [(None, begun[index][1] if index in begun else {}) for index in range(self.num_envs)]
        serve: Any = {"_call": self._call, "_setattr": self._set}[command]
        return [serve(index, *own) for index, own in enumerate(arguments)]

    def _call(self, index: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _NOT_FOR_CALL:
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        members = self._episodes.members
        with members.on_bench(index, may_change=False) as env:
            if not callable(found := env.get_wrapper_attr(name)):
                return copy.deepcopy(found)
        self._simulations.before_an_edit()
        call, core = functools.partial(found, *args, **kwargs), members.core(index)
        with members.on_bench(index):
            return copy.deepcopy(
                call() if core.render_mode is None else self._rendering.run(core.mujoco_renderer, call)
            )

    def _set(self, index: int, name: str, value: Any) -> None:
        self._simulations.before_an_edit()
        with self._episodes.members.on_bench(index) as env:
            env.set_wrapper_attr(name, value)


class _Pipe:
    closed = False

    def __init__(self, owner: Any, index: int) -> None:
        self._owner, self._index = owner, index

    def send(self, request: tuple[str, Any]) -> None:
        self._owner._requests[self._index] = copy.deepcopy(request)

    def poll(self, timeout: float | None = None) -> bool:
        return True

    def recv(self) -> tuple[Any, bool]:
        return self._owner._answer(self._index), True
