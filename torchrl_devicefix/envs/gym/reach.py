"""Which of the things that an env holds belong to its simulation, and which of those are out of a save's reach."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from types import BuiltinFunctionType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np

from torchrl_devicefix.state import ale_state, python_state
from torchrl_devicefix.state.python_state import comes_from, is_a, is_stream, module_of
from torchrl_devicefix.workers import vector_workers
from torchrl_devicefix.workers.gym_layers import is_gym, is_onlooker

# Gymnasium's records of how the env was made, its readings of a clock that each process has for itself, and a log.
_NO_STATE_NAMES = frozenset(
    (
        *("spec", "_cached_spec", "metadata", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"),
        *("env_fns", "closed", "episode_start_time", "episode_start_times", ale_state.RECENT_STEPS),
    )
)
_DRAWING = ("pygame.surface.", "pygame.time.", "pygame.font.", "pygame.mixer.", "pyglet.", "matplotlib.", "PIL.")
# Renderers, logs, settings, weights and tables of data. MuJoCo's structs are saved through its own calls.
_NO_STATE = (
    *_DRAWING,
    *("mujoco._", "mujoco.renderer.", "mujoco.rendering.", "mujoco.viewer.", "gymnasium.envs.mujoco.mujoco_rendering."),
    *("_io.", "_csv.", "logging.", "tqdm.", "wandb.", "torch.utils.tensorboard.", "pathlib.", "re.", "_thread."),
    *("argparse.", "omegaconf.", "torch.nn.modules.", "pandas.core.", "numpy.dtypes.", "weakref."),
)
_NO_STATE_TYPES = ("range", "slice", "device", "dtype")
_VIDEO_COUNTERS = ("episode_id", "step_id")
# They look like plain Python, and talk to a simulator elsewhere.
_ELSEWHERE = (
    *("subprocess.", "multiprocessing.", "ctypes.", "ray.", "grpc.", "zmq.", "requests.", "py4j.", "jpype."),
    *("pybullet.", "pybullet_utils.", "traci.", "libsumo.", "rospy.", "rclpy.", "carla."),
)
_SIMULATOR_MODULES = ("pybullet", "traci", "libsumo", "rospy", "rclpy", "carla")
_CONTAINERS = ("builtins", "collections", "types", "typing", "abc", "enum")
_MOST_OBJECTS = 10_000


def is_space(obj: Any) -> bool:
    return is_gym(obj, ".spaces", "Space")


def holds_state(obj: Any, name: Any, value: Any) -> bool:
    if is_space(obj):  # an env may draw its episodes from one
        return name in ("_np_random", "spaces")
    if is_onlooker(obj):
        return name in _VIDEO_COUNTERS
    if is_gym(obj, ".vector", "AsyncVectorEnv"):  # the rest is in its workers
        return is_space(value)
    if name == "ale" and (is_a(obj, "ale_py.env", "AtariEnv") or is_gym(obj, "", "Wrapper")):
        return False
    if name in _NO_STATE_NAMES and (is_gym(obj, "", "Env") or is_gym(obj, ".vector", "VectorEnv")):
        return False
    return not _is_stateless(value)


def obstacle(member: Any, wanted: python_state.Wanted) -> str | None:
    """The type of something within a member of an env that can neither be saved nor be left out."""
    objects = python_state.walk([member], wanted)
    for _, obj, plain in itertools.islice(objects, _MOST_OBJECTS):
        if not _is_open(obj):
            return type(obj).__name__
        for name, value in python_state.members(obj, wanted).items():
            if name not in plain and not python_state.is_entered(value):
                return type(value).__name__
    return None if next(objects, None) is None else f"graph of more than {_MOST_OBJECTS} objects"


def outside_simulator(core: Any) -> str | None:
    """What keeps the state of a core that holds no sign of it."""
    if not _is_open(core):
        return "compiled code"
    if is_gym(core, ".vector", "AsyncVectorEnv") and not vector_workers.count(core):
        return "workers that cannot be asked for it"
    for cls in type(core).__mro__ if any(name in sys.modules for name in _SIMULATOR_MODULES) else ():
        for value in getattr(sys.modules.get(module_of(cls)), "__dict__", {}).values():
            if type(value) is ModuleType and value.__name__ in _SIMULATOR_MODULES:
                return value.__name__
    return None


def _is_stateless(value: Any) -> bool:
    if type(value) in (list, tuple, dict):  # such as the sprites that a first render loads
        return comes_from(next(iter(value.values() if isinstance(value, dict) else value), None), _DRAWING)
    if isinstance(value, np.ndarray):
        return not value.flags.writeable and not python_state.is_plain(value)  # such as a mapped data set
    if (
        value is None
        or isinstance(value, int | float | str)
        or is_stream(value)
        or comes_from(value, ("torchrl.envs.",))
    ):
        return False
    is_code = isinstance(value, ModuleType) or (callable(value) and not python_state.is_entered(value))
    return is_code or type(value).__name__ in _NO_STATE_TYPES or comes_from(value, _NO_STATE)


def _is_open(obj: Any) -> bool:
    """Whether its attributes or its items are all that it knows."""
    if isinstance(obj, dict):
        return all(type(key) in (str, int) for key in obj)
    if is_stream(obj) or isinstance(obj, list | tuple | deque):
        return True
    if comes_from(obj, _ELSEWHERE) or not (hasattr(type(obj), "__slots__") or type(obj).__dictoffset__):
        return False
    constructors = (
        vars(base).get(name)
        for base in type(obj).__mro__
        for name in ("__new__", "__init__")
        if module_of(base) not in _CONTAINERS
    )
    return not any(isinstance(own, BuiltinFunctionType | WrapperDescriptorType) for own in constructors)
