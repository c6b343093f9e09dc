"""The env that ``DMControlEnv(..., num_envs=N)`` makes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl._utils import seed_generator
from torchrl.data import Categorical
from torchrl.envs import EnvBase
from torchrl.envs.utils import check_env_specs

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.dm_control.batch import pickling, saving
from torchrl_devicefix.envs.dm_control.batch.episodes import FLAG_KEYS, Episodes
from torchrl_devicefix.envs.dm_control.batch.mixture import TASK_KEY, Mixture
from torchrl_devicefix.envs.dm_control.batch.pool import SuitePool
from torchrl_devicefix.envs.dm_control.building import arguments
from torchrl_devicefix.envs.dm_control.building.specs import cast, dtype_for, parse_dtype
from torchrl_devicefix.envs.dm_control.fast.stepper import FIX
from torchrl_devicefix.envs.stepping import transitions
from torchrl_devicefix.envs.stepping.batch.physics import BatchPhysics, redraw
from torchrl_devicefix.envs.stepping.flags import note_uploaded_flags
from torchrl_devicefix.envs.stepping.output_pool import OutputPool
from torchrl_devicefix.state.seeds import note_seed, note_seeds
from torchrl_devicefix.swap import StandIn, review
from torchrl_devicefix.swap.steering import is_called_by

_HOST = (None, CPU)
_NONE_RAISED = [False] * len(FLAG_KEYS)


def _has_options(env: Any) -> str | None:
    if env._run_type_checks or env._post_step_mdp_hooks is not None:
        return "the env has run_type_checks, or something is hooked in between one step and the next"
    return transitions.has_loop_options(env)


_LOOP = StandIn(
    FIX,
    EnvBase,
    *("step", "_step_proc_data", "_complete_done", "_assert_tensordict_shape", "_step_mdp", "_step_and_maybe_reset"),
    *("maybe_reset", "any_done"),
    wraps=("step_and_maybe_reset",),
    also=(transitions.step_mdp_gate(FIX),),
    unless=_has_options,
)


class BatchedDMControlEnv(BatchPhysics, EnvBase):
    """Many envs of one suite domain, stepped on threads. It gives what a ``SerialEnv`` of them gives.

    Make one with ``DMControlEnv(domain, task, num_envs=N)``.

    Args:
        single: A ``DMControlEnv`` whose specs, device, dtype and ``frame_skip`` each env of the batch has.
        episodes: The simulations.
        task_name: That of all envs, or a list with each env's.
    """

    _has_frame_skip = True
    _undoes_failed_simulation_loads = True

    def __init__(self, single: Any, episodes: Episodes | Mixture, task_name: str | list[str]) -> None:
        size = len(episodes.everyone)
        super().__init__(
            device=single.device, batch_size=torch.Size([size]), allow_done_after_reset=single._allow_done_after_reset
        )
        self.env_name, self.task_name, self.num_envs = single.env_name, task_name, size
        self.frame_skip, self.from_pixels, self.pixels_only = single.frame_skip, single.from_pixels, single.pixels_only
        self._episodes, self._float_dtype = episodes, single.__dict__.get("_float_dtype")
        self._outputs: OutputPool | None = None
        self._action_size = single.action_spec.shape[0]
        for group in ("observation", "reward", "done", "action", "state"):
            spec = getattr(single, name := f"full_{group}_spec")
            spec = spec.expand(size).clone()
            if group == "observation" and isinstance(episodes, Mixture):
                spec[TASK_KEY] = Categorical(len(episodes.parts), (size, 1), spec.device)
            setattr(self, name, spec.to(single.device or CPU))
        self._has_stepped = False
        self.is_closed = False

    def __getstate__(self) -> dict[str, Any]:
        return pickling.packed(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickling.unpacked(state))

    def __copy__(self) -> BatchedDMControlEnv:
        clone = object.__new__(type(self))
        clone.__dict__.update(vars(self))
        return clone

    def __repr__(self) -> str:
        return f"{type(self).__name__}(env={self.env_name}, task={self._tasks}, batch_size={self.batch_size})"

    @property
    def num_threads(self) -> int:
        """The threads that step the physics, the caller's included."""
        return max(pool.running.batch.nthread for pool in self._pools())

    def set_seed(self, seed: Any = None, static_seed: bool = False) -> int | None:
        """Give each env the seed that a ``SerialEnv`` would, or its own from a list, and return the next one."""
        if seed is None:
            return None
        if is_list := arguments.is_list(seed):
            seeds = arguments.checked_seeds(seed, self.num_envs)
            following = seeds[-1] if static_seed else seed_generator(seeds[-1])
        else:
            *seeds, following = [seed] * (self.num_envs + 1) if static_seed else seed_chain(seed, self.num_envs + 1)
        streams = [np.random.RandomState(own) for own in seeds]
        self._redraw(self._episodes.everyone, streams)
        self._episodes.seed(streams)
        self.is_closed = False
        note_seeds(self, seeds) if is_list else note_seed(self, seed)
        return following

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        plain = transitions.is_plain(tensordict, self._batch_size) and tensordict._device == self._device
        if not (plain and _loop_is_reviewed() and _LOOP.holds(self) and self._steps_by_itself()):
            return super().step_and_maybe_reset(tensordict)
        outputs, done = self._advance(tensordict, self._episodes.everyone)
        tensordict._set_str("next", outputs, inplace=False, validated=True)
        root = transitions.next_root(self._step_mdp, tensordict)
        return tensordict, self.maybe_reset(root) if done else root

    def get_simulation_state(self) -> dict[str, Any]:
        """Save the physics, the random streams and the step counts, as a dict of plain values."""
        return saving.save(self._episodes.parts, self._description, self._describe_draw())

    def set_simulation_state(self, state: Mapping[str, Any]) -> None:
        """Go on from where ``get_simulation_state`` was called, on this env or another of the same task and size.

        Raises:
            ValueError: The state is damaged, or of another task, size or format. The env is then as it was.
        """
        saving.restore(self._episodes.parts, self._description, self._describe_draw(), state)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """End the threads. A later step or reset starts them again."""
        for pool in self._pools():
            pool.stop()
        self.is_closed = True

    def to(self, *args: Any, **kwargs: Any) -> Any:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        self._outputs = None
        cast(self, dtype_for(device or self.device, parse_dtype(dtype) or self._float_dtype))
        return self if device is None else super().to(device)

    def float(self) -> Any:
        return self.to(torch.float32)

    def double(self) -> Any:
        return self.to(torch.float64)

    @property
    def _description(self) -> str:
        return f"{self.num_envs} envs of {self.env_name}-{self._tasks}"

    @property
    def _tasks(self) -> str:
        names = self.task_name
        return names if isinstance(names, str) else "/".join(names[pool.first] for pool in self._pools())

    def _pools(self) -> list[SuitePool]:
        return [part.pool for part in self._episodes.parts]

    @contextlib.contextmanager
    def _script_editing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for pool in self._pools():
                stack.enter_context(pool.script_editing(is_set_up=not self._has_stepped))
            yield

    def _redraw(self, chosen: np.ndarray, streams: Sequence[np.random.RandomState] = ()) -> None:
        """For envs that are about to be reset."""
        if self._draw is not None and chosen.any():
            streams = streams or [task.random for part in self._episodes.parts for task in part.tasks]
            due = [(pool, [own for own in range(pool.size) if chosen[pool.first + own]]) for pool in self._pools()]
            redraw(self._draw, [(pool, {own: streams[pool.first + own] for own in indices}) for pool, indices in due])

    def _steps_by_itself(self) -> bool:
        return getattr(self._step, "__func__", None) is _OWN_STEP

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:  # type: ignore[override]
        self.is_closed = False
        self._redraw(chosen := self._chosen(tensordict, "_reset"))
        arrays = self._episodes.reset(chosen, self._host_dtype())
        arrays |= {flag: np.zeros(self.num_envs, bool) for flag in FLAG_KEYS}
        return self._delivered(self._on_host(_with_width(arrays)))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        chosen = self._chosen(tensordict, "_step")
        outputs, _ = self._advance(tensordict, chosen)
        if chosen is self._episodes.everyone or chosen.all():
            return outputs
        return outputs.where(
            tensordict["_step"].reshape(-1).to(outputs["done"].device), self._skip_tensordict(tensordict)
        )

    def _advance(self, tensordict: TensorDictBase, chosen: np.ndarray) -> tuple[TensorDictBase, bool]:
        """Step, and say whether an episode has ended without asking the device."""
        self.__dict__["is_closed"] = False
        actions, episodes, ready = self._actions(tensordict), self._episodes, self._outputs
        if not self._has_stepped:
            self._has_stepped = not is_called_by(check_env_specs)
        if ready is not None and chosen is episodes.everyone and episodes.is_midway(self.frame_skip):
            outputs, raised = ready.filled(*episodes.step_midway(actions, self.frame_skip)), _NONE_RAISED
        else:
            self._redraw(chosen & np.concatenate([part.finished for part in episodes.parts]))
            dtype = self._host_dtype()
            observation, reward, flags = episodes.step(actions, chosen, self.frame_skip, dtype)
            arrays = _with_width(
                {**observation, "reward": reward.astype(dtype), **dict(zip(FLAG_KEYS, flags, strict=True))}
            )
            outputs, raised = self._on_host(arrays), [bool(row.any()) for row in flags]
            self._outputs = ready or OutputPool(arrays, observation, outputs._device, self._batch_size)
        outputs = self._delivered(outputs)
        if self._device not in _HOST:
            note_uploaded_flags(
                self, [(outputs._tensordict[key], up) for key, up in zip(FLAG_KEYS, raised, strict=True)]
            )
        return outputs, any(raised)

    def _actions(self, tensordict: TensorDictBase) -> np.ndarray:
        action = tensordict._get_str("action", None)
        if action is None:
            raise KeyError(f"A step needs an 'action', but the tensordict has only {sorted(tensordict.keys())}.")
        actions = (action.float() if action.dtype is torch.bfloat16 else action).numpy(force=True)
        if actions.ndim != 2:
            actions = actions.reshape(self.num_envs, -1)
        if actions.shape[1] not in (1, self._action_size):
            wanted = (self.num_envs, self._action_size)
            raise ValueError(f"The action must have the shape {wanted}, but it has {tuple(action.shape)}.")
        return actions

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> np.ndarray:
        mask = None if tensordict is None else tensordict._get_str(key, None)
        return self._episodes.everyone if mask is None else mask.numpy(force=True).reshape(self.num_envs, -1).any(1)

    def _host_dtype(self) -> Any:
        return np.float32 if self._float_dtype is torch.float32 else np.float64

    def _on_host(self, arrays: dict[str, np.ndarray]) -> Any:
        entries = {key: torch.from_numpy(rows) for key, rows in arrays.items()}
        return transitions.assembled(entries, self._device and CPU, self._batch_size)

    def _delivered(self, outputs: Any) -> TensorDictBase:
        """In the env's dtype, and on its device."""
        dtype, device = self._float_dtype, self._device
        if device in _HOST and (dtype is None or (dtype is torch.float32 and not self.from_pixels)):
            return outputs
        tensors = list(outputs._tensordict.values())
        if dtype is not None:  # for half precision, and for depth images
            tensors = [t.to(dtype) if t.dtype is not dtype and t.is_floating_point() else t for t in tensors]
        if device not in _HOST:
            tensors = upload_packed(tensors, device)
        return transitions.assembled(dict(zip(outputs._tensordict, tensors, strict=True)), device, self._batch_size)


def _with_width(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key: rows.reshape(-1, 1) if rows.ndim == 1 else rows for key, rows in arrays.items()}


_OWN_STEP = BatchedDMControlEnv._step


def seed_chain(seed: int, length: int) -> list[int]:
    """``seed``, and those that ``set_seed`` passes on from one env of a batch to the next."""
    seeds = [seed]
    while len(seeds) < length:
        seeds.append(seed_generator(seeds[-1]))
    return seeds


@functools.cache
def _loop_is_reviewed() -> bool:
    return review.mismatch(FIX) is None
