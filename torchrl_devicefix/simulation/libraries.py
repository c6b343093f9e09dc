"""What is known of the libraries' own classes. No name in a user's class means anything to the plugin."""

from __future__ import annotations

import sys

from torchrl_devicefix.state.classes import class_name, module_of

_PACKAGES = frozenset(
    (
        *("gymnasium", "gym", "ale_py", "dm_control", "dm_env", "mujoco", "minigrid", "pettingzoo", "vmas"),
        *("numpy", "torch", "tensordict", "torchrl", "torchrl_devicefix", *sys.stdlib_module_names),
        "",  # VMAS loads its scenarios as modules without a name
    )
) - {"__main__"}

# By module, or module and class. Renderers, logs and locks, and the parts of a run that have checkpoints of their own.
IGNORED = (
    *("pygame.surface.", "pygame.time.", "pygame.font.", "pygame.mixer.", "pyglet.", "matplotlib.", "glfw."),
    *("mujoco.renderer.", "mujoco.rendering.", "mujoco.viewer.", "mujoco._render.", "mujoco._structs.Mjv"),
    *("gymnasium.envs.mujoco.mujoco_rendering.", "gym.envs.mujoco.mujoco_rendering.", "vmas.simulator.rendering."),
    *("dm_control.mujoco.engine.Camera.", "dm_control.mujoco.wrapper.core.Mj", "dm_control._render."),
    *("dm_control.mjcf.element.", "dm_control.mjcf.physics.Binding.", "dm_control.mujoco.index."),
    *("gymnasium.envs.registration.", "gym.envs.registration.", "torch.device."),
    *("logging.", "tqdm.", "wandb.", "torch.utils.tensorboard.", "tensorboardX.", "_csv.writer.", "csv.DictWriter."),
    *("_thread.lock.", "_thread.RLock.", "threading.Condition."),
    *("torchrl.record.loggers.", "torchrl.collectors.", "torchrl.trainers.", "torchrl.data.replay_buffers."),
)
# Nothing about them changes.
CONSTANT = (
    *("builtins.type.", "builtins.module.", "builtins.code.", "builtins.property.", "builtins.method_descriptor."),
    *("builtins.wrapper_descriptor.", "re.Pattern.", "functools._lru_cache_wrapper.", "operator."),
    *("weakref.ReferenceType.", "weakref.ProxyType.", "weakref.CallableProxyType.", "weakref.finalize."),
    *("typing._", "types.GenericAlias.", "types.UnionType.", "numpy.ufunc.", "numpy._ArrayFunctionDispatcher."),
    *("torch.layout.", "torch.memory_format.", "torch._ops.", "dm_env.specs.", "mujoco._enums.", "_struct.Struct."),
)
ENGINES = (
    *("mujoco._structs.MjModel.", "mujoco._structs.MjData.", "dm_control.mujoco.engine.Physics."),
    *("ale_py._ale_py.ALEInterface.", "ale_py.ALEInterface."),
)
# Compiled, but a few numbers are all that they hold. By package and class, with the arguments of a blank one.
ROWS_OF_NUMBERS = {
    "pygame.Rect": (0, 0, 0, 0),
    "pygame.FRect": (0, 0, 0, 0),
    "pygame.Vector2": (),
    "pygame.Vector3": (),
}
# Written in Python, but full of caches, so that only their pickles show what they hold.
OPAQUE = ("pandas.", "PIL.", "torch.jit.")
# They stand for something in another thread, process or machine.
ELSEWHERE = (
    *(
        "threading.Thread.",
        "queue.",
        "_queue.",
        "concurrent.",
        "asyncio.",
        "socket.",
        "subprocess.",
        "multiprocessing.",
    ),
    *("ctypes.", "_ctypes.", "ray.", "grpc.", "zmq.", "requests.", "py4j.", "jpype."),
    *("pybullet.", "pybullet_utils.", "traci.", "libsumo.", "rospy.", "rclpy.", "carla."),
    *("torchrl.envs.transforms._base.TransformedEnv.", "torchrl.envs.batched_envs.", "torchrl.envs.async_envs."),
)
# Each keeps a simulation in the module itself.
SIMULATOR_MODULES = ("pybullet", "traci", "libsumo", "rospy", "rclpy", "carla")

_REVIEWED = (
    *("common", "gym_like", "libs.gym", "libs.dm_control", "libs.pettingzoo", "libs.vmas"),
    *("custom.pendulum", "custom.tictactoeenv", "custom.trading"),
)

MODULE_HOOKS = (
    *("_backward_pre_hooks", "_backward_hooks", "_forward_hooks", "_forward_hooks_with_kwargs"),
    *("_forward_hooks_always_called", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_state_dict_hooks"),
    *("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# The attributes that the plugin keeps on an env.
SET_UP = "_simulation_set_up"
RECENT_STEPS = "_recent_steps"
_OF_THE_PLUGIN = (
    *(SET_UP, "_seeds_given", "_seeds_of_run", "_borrowed_statistics", "_episode_start", "_task_variant"),
    *("_float_dtype", "_native_specs", "_model_drawn_without_seed", "_env_takes_float32"),
)
# By the package and the name of the class that has them: records of how an object was made, caches and clocks.
_UNWATCHED = {
    "gymnasium.Env": ("render_mode",),
    "gymnasium.RecordConstructorArgs": ("_saved_kwargs",),
    "gymnasium.EzPickle": ("_ezpickle_args", "_ezpickle_kwargs"),
    "gymnasium.VectorEnv": ("closed", "env_fns", "render_mode"),
    "gymnasium.RecordEpisodeStatistics": ("episode_start_time", "episode_start_times"),
    "gymnasium.MujocoEnv": ("fullpath", "width", "height", "camera_name", "camera_id"),
    "ale_py.AtariEnv": (RECENT_STEPS,),
    "dm_control.Task": ("_visualize_reward",),
    "omegaconf.Node": ("_flags_cache",),
    "tensordict.TensorDictBase": ("_cache", "_last_op", "_locked_schema", "__lock_parents_weakrefs"),
    "torch.Module": (*MODULE_HOOKS, "_is_full_backward_hook"),
    "torchrl.TensorSpec": ("_encode_memo_dict",),
    "torchrl.EnvBase": (
        *("_cache", "_input_spec", "_output_spec", "_is_spec_locked", "_state_keys", "_validated", "_collector"),
        *("_cache_in_keys", "_inplace_update", "_batch_locked", "_device", "is_closed", "training"),
        *("_compiled_step_and_maybe_reset", *_OF_THE_PLUGIN),
    ),
    "torchrl._EnvWrapper": ("_constructor_kwargs", "_sync_device_val", "from_pixels", "pixels_only"),
    "torchrl.GymLikeEnv": ("_info_dict_reader", "_read_obs", "_read_reward"),
    "torchrl.GymWrapper": ("_seed_calls_reset", "_output_transform", "_reset_output_transform"),
}
# Only seeding, resets and steps write these, also before torchrl has wrapped the env. They are never set-up.
_ALWAYS_PROGRESS = {
    "gymnasium.Env": ("_np_random", "_np_random_seed"),
    "gymnasium.Space": ("_np_random",),
    "gymnasium.RecordVideo": ("episode_id", "step_id"),
    **{f"gymnasium.{name}Env": ("state",) for name in ("Acrobot", "MountainCar", "Continuous_MountainCar")},
    **{f"gymnasium.{name}Env": ("s", "lastaction") for name in ("FrozenLake", "Taxi", "CliffWalking")},
    "gymnasium.CartPoleEnv": ("state", "steps_beyond_terminated"),
    "gymnasium.PendulumEnv": ("state", "last_u"),
    "gymnasium.OrderEnforcing": ("_has_reset",),
    "gymnasium.TimeLimit": ("_elapsed_steps",),
    "dm_control.Environment": ("_step_count", "_reset_next_step", "_fixed_random_state"),
    "torchrl.PettingZooWrapper": ("seed",),
}


def is_library(cls: type) -> bool:
    return is_of_a_library(module_of(cls))


def is_of_a_library(module: str) -> bool:
    return module.partition(".")[0] in _PACKAGES


def unreviewed_base(cls: type) -> str | None:
    """The class of torchrl's, if any, for whose envs looking at Python objects is not known to be enough."""
    of_torchrl = (base for base in cls.__mro__ if module_of(base).startswith("torchrl.envs."))
    return next(
        (base.__name__ for base in of_torchrl if module_of(base).removeprefix("torchrl.envs.") not in _REVIEWED), None
    )


def is_among(cls: type, prefixes: tuple[str, ...]) -> bool:
    return any("{}.{}.".format(*class_name(base)).startswith(prefixes) for base in cls.__mro__)


def blank_arguments(cls: type) -> tuple[int, ...] | None:
    """``None`` unless its instances are rows of numbers."""
    return ROWS_OF_NUMBERS.get(f"{module_of(cls).partition('.')[0]}.{cls.__name__}")


def unwatched_names(cls: type) -> frozenset[str]:
    return _names(cls, _UNWATCHED)


def progress_names(cls: type) -> frozenset[str]:
    return _names(cls, _ALWAYS_PROGRESS)


def _names(cls: type, table: dict[str, tuple[str, ...]]) -> frozenset[str]:
    packages = ((module_of(base).partition(".")[0], base.__name__) for base in cls.__mro__)
    keys = (f"{'gymnasium' if package == 'gym' else package}.{name}" for package, name in packages)
    return frozenset(name for key in keys for name in table.get(key, ()))
