"""One step of an env, with all that follows from its specs worked out beforehand."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Composite, tensor_specs
from torchrl.envs import TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.stepping.flags import note_uploaded_flags
from torchrl_devicefix.envs.stepping.transitions import FLAGS, NO_BATCH, assembled, is_open
from torchrl_devicefix.simulation.watch import stepping

HOST = (None, CPU)
ARRAY_SPECS = (
    *(tensor_specs.BoundedContinuous, tensor_specs.BoundedDiscrete),
    *(tensor_specs.UnboundedContinuous, tensor_specs.UnboundedDiscrete),
)
# numpy converts to these exactly as torch does.
NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float64", "float32", "int64", "int32", "int16", "int8", "uint8", "bool")
}

Layout = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
Step = tuple[Any, bool]
"""A step's outputs, and whether it is *midway*: they are known to have their specs' shapes, and no done flag is set."""


class Cached:
    """Lives in the cache that torchrl empties when an env's specs change. A pickle or a deep copy gets ``None``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Stepper(Cached):
    """This one calls the env's own ``_step``.

    Attributes:
        objection: Why upstream's code has to step this env, or ``None``.
    """

    def __init__(self, env: Any) -> None:
        self.device: torch.device | None = env.device
        self.shape: torch.Size = env.batch_size
        self._is_watched = is_watched(env)
        self.objection: str | None = None
        rewards, flags = env.full_reward_spec, env.full_done_spec
        specs = [*rewards.items(), *flags.items()] if type(rewards) is type(flags) is Composite else []
        if not specs or any(spec is None or isinstance(spec, Composite) for _, spec in specs) or not env._simple_done:
            self.objection = "the env's reward or its done flags are nested"
        elif flags.shape != self.shape or any(-1 in spec.shape for _, spec in specs):
            self.objection = "the env's done flags have a batch size of their own, or its reward has no fixed shape"
        else:
            self.flags = tuple(flags.keys())
            self._shapes = [(key, spec.shape) for key, spec in specs]

    def is_current(self, env: Any) -> bool:
        """False after a change that leaves torchrl's cache as it is."""
        return bool(env.device == self.device)

    def step(self, env: Any, tensordict: TensorDict) -> Step | None:
        """Do the work of ``_step``. ``None`` means that nothing has happened, and leaves it to upstream."""
        return stepping(env, env._step, tensordict) if self._is_watched else env._step(tensordict), False

    def is_complete(self, outputs: Any) -> bool:
        """Whether the outputs are a plain tensordict with the reward and every flag in the shapes of their specs."""
        if not self._is_plain(outputs):
            return False
        entries = outputs._tensordict
        for key, shape in self._shapes:
            if type(value := entries.get(key)) is not Tensor or value.shape != shape:
                return False
        return True

    def completed(self, env: Any, outputs: Any) -> Any:
        """Do the work of ``_step_proc_data``."""
        entries = outputs._tensordict if self._is_plain(outputs) and is_open(outputs) else {}
        has_only_done = "terminated" not in entries and "truncated" not in entries
        lacks_terminated = has_only_done and self.flags == ("done", "terminated")
        given = self._shapes[:-1] if lacks_terminated else self._shapes
        if not all(_can_take(entries.get(key), shape) for key, shape in given):
            return env._step_proc_data(outputs)
        for key, shape in given:
            if (value := entries[key]).shape != shape:
                entries[key] = value.reshape(shape) if key in self.flags else value.view(shape)
        if lacks_terminated:
            entries["terminated"] = entries["done"]
        return outputs

    def _is_plain(self, outputs: Any) -> bool:
        return type(outputs) is TensorDict and outputs._batch_size == self.shape and not outputs._has_names()

    def run_hooks(self, env: Any, stepped: Any, root: Any) -> Any:
        """Do the work of ``_post_step_mdp_hooks``, for an env that has them."""
        return env._post_step_mdp_hooks(stepped, root)


class DirectStepper(Stepper, abc.ABC):
    """Steps the simulator of a ``GymLikeEnv`` that has no batch size, one action and one reward.

    Attributes:
        layout: The shape and dtype of each output, or ``None`` if one is not a plain array.
        kind: Equal for steppers that take and give data alike, and quick to compare.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.on_host = self.device in HOST
        self._simulator = env._env
        self.layout: Layout | None = None
        self.kind = ""
        if self.objection is not None:
            return
        flags = dict(env.full_done_spec.items())
        if not (
            self.shape == NO_BATCH
            and env.reward_keys == ["reward"]
            and len(env.action_keys) == 1
            and isinstance(env.action_key, str)
            and flags.keys() == set(FLAGS)
            and all(spec.shape == (1,) and spec.dtype is torch.bool for spec in flags.values())
        ):
            self.objection = "the env is batched, has several actions or rewards, or has unusual done flags"
            return
        self.action_key: str = env.action_key
        specs = {**flags, **dict(env.observation_spec.items()), "reward": env.reward_spec}
        if all(key in flags or _is_array(spec, self.device) for key, spec in specs.items()):
            self.layout = {key: (tuple(spec.shape), NUMPY_DTYPES[spec.dtype]) for key, spec in specs.items()}
            self.kind = repr((sorted(self.layout.items()), self.action_key, self.on_host))

    def is_current(self, env: Any) -> bool:
        return env._env is self._simulator and env._device == self.device

    def step(self, env: Any, tensordict: TensorDict) -> Step | None:
        action = tensordict._tensordict.get(self.action_key)
        return stepping(env, self.act, env, action) if type(action) is Tensor else None

    @abc.abstractmethod
    def act(self, env: Any, action: Tensor) -> Step:
        """Take a step with this action."""

    @abc.abstractmethod
    def act_into(self, env: Any, action: np.ndarray, rows: dict[str, np.ndarray], index: int) -> Any:
        """Take a step, and write it at ``index`` into arrays that have ``layout``, and whose flags are clear.

        Returns:
            ``None``, or the outputs of a step that is too unusual to be written.
        """

    def delivered(self, env: Any, tensors: dict[str, Tensor], raised: tuple[str, ...]) -> TensorDict:
        """These host tensors on the env's device. ``raised`` names the flags among them that are set."""
        if self.on_host or self.device is None:
            return assembled(tensors, self.device)
        tensors = dict(zip(tensors, upload_packed(list(tensors.values()), self.device), strict=True))
        note_uploaded_flags(env, [(tensors[flag], flag in raised) for flag in FLAGS])
        return assembled(tensors, self.device)


def is_watched(env: Any) -> bool:
    """False for an env that only holds others."""
    return not isinstance(env, TransformedEnv | BatchedEnvBase)


def direct_stepper(env: Any) -> DirectStepper | None:
    """What may take the place of this env's ``_step``, if its library has an adapter and that fix is on."""
    find = getattr(type(env), "_direct_stepper", None)
    return None if find is None else find(env)


def direct_steppers(envs: list[Any]) -> list[DirectStepper | None]:
    """The same for many envs. A list that holds ``None`` may be cut short."""
    find = getattr(type(envs[0]), "_direct_steppers", None)
    if find is not None and len(envs) > 1 and len(set(map(type, envs))) == 1:
        return find(envs[0], envs)
    return [direct_stepper(env) for env in envs]


def _can_take(value: Any, shape: torch.Size) -> bool:
    return type(value) is Tensor and not value.is_nested and value.numel() == shape.numel() > 0


def _is_array(spec: Any, device: torch.device | None) -> bool:
    is_plain = type(spec) in ARRAY_SPECS and spec.dtype in NUMPY_DTYPES
    return is_plain and spec.device == (device or CPU) and -1 not in spec.shape
