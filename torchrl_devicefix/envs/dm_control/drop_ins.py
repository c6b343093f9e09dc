"""The public classes, which carry every fix whether or not the swap is on."""

from __future__ import annotations

from torchrl_devicefix.envs.dm_control.building.copying import _Copies
from torchrl_devicefix.envs.dm_control.building.specs import _Specs
from torchrl_devicefix.envs.dm_control.building.suite import _Suite, _Workers
from torchrl_devicefix.envs.dm_control.building.wrapper import _AnyEnv
from torchrl_devicefix.envs.dm_control.fast.rollout import _FastRollout
from torchrl_devicefix.envs.dm_control.fast.step import _FastStep
from torchrl_devicefix.envs.dm_control.rendering.gl_errors import _GLErrors
from torchrl_devicefix.envs.dm_control.simulation_state import _SimulationState


class DMControlWrapper(_FastRollout, _FastStep, _GLErrors, _SimulationState, _Specs, _AnyEnv, _Copies):
    """torchrl's ``DMControlWrapper`` for any ``dm_env.Environment``. It takes upstream's arguments and these.

    Keyword Args:
        seed: Seeds the environment's random streams. ``_seed`` means the same.
        dtype: The dtype of floating-point specs and data. By default it is the simulator's, or float32 on a
            device without float64.
        categorical_action_encoding: Whether discrete values are indices instead of one-hot vectors.
    """


class DMControlEnv(_Suite, DMControlWrapper, metaclass=_Workers):  # type: ignore[misc]
    """torchrl's ``DMControlEnv``. It takes upstream's arguments, those of ``DMControlWrapper``, and these.

    Keyword Args:
        num_envs: Makes one env of batch size ``[num_envs]``, whose physics runs on threads. It needs MuJoCo 4.2.
            ``task_name`` may then be a list of tasks that share the envs, and ``seed`` a list with each env's.
        num_threads: The number of those threads. By default, that of the CPUs which the process may run on.
        render_kwargs: Passed to ``physics.render``, such as ``{"height": 84, "width": 84}``.
        task_kwargs: Passed to the task, such as ``{"time_limit": 5}``.
        visualize_reward: Whether the colours in rendered frames show the reward.
    """
