"""Fixes for DMControlEnv and DMControlWrapper."""

from torchrl_devicefix.envs.dm_control.egl_device import keep_users_choice
from torchrl_devicefix.envs.dm_control.gl_advice import explaining_gl_failures
from torchrl_devicefix.swap import Fix

_UPSTREAM = "torchrl.envs.libs.dm_control"


def _fix(name: str, module: str, reason: str) -> Fix:
    return Fix(f"dm_control.{name}", reason, source=f"envs.dm_control.{module}", after=_UPSTREAM)


FIXES = (
    _fix("specs", "specs", "There is no dtype option, a device without float64 fails, and so do many dm_env specs."),
    _fix("double_to_float", "double_to_float", "DoubleToFloat refuses keys that the env gives in float32 already."),
    _fix("any_env", "wrapper", "DMControlWrapper refuses composer envs and the suite's wrappers, and ignores _seed."),
    _fix("arguments", "suite", "DMControlEnv refuses render_kwargs and seed, and a subclass ignores num_workers."),
    _fix("rebuild", "suite", "rebuild_with_kwargs always raises."),
    _fix("copies", "copying", "Unpickling or deep-copying a pixel env ends in a RecursionError."),
    _fix("simulation_state", "simulation_state", "A simulation cannot be saved, so a resumed run replays episodes."),
    _fix("fast_step", "fast_rollout", "A step costs several times the simulator's, and skipped frames are rendered."),
    _fix("fast_transformed", "fast_transformed", "A TransformedEnv repeats generic checks at every DMControl step."),
    Fix(
        "dm_control.gl_errors",
        "A missing OpenGL back end gives an error that does not say what to do.",
        source="envs.dm_control.gl_errors",
        after="torchrl.envs",
        during_import=explaining_gl_failures,  # torchrl imports mujoco, which loads the back end
    ),
    Fix(
        "dm_control.egl_device",
        "Importing torchrl on a host with several GPUs overwrites the user's EGL_DEVICE_ID.",
        source="envs.dm_control.egl_late_import",
        after=_UPSTREAM,
        during_import=keep_users_choice,
    ),
)
