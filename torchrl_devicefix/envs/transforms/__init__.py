"""Fixes for CatFrames and the other transforms that hold state."""

from torchrl_devicefix.swap import Fix


def _fix(name: str, module: str, reason: str) -> Fix:
    return Fix(name, reason, source=f"envs.transforms.{module}", after="torchrl.envs")


FIXES = (
    _fix(
        "catframes.state",
        "cat_frames",
        "CatFrames cannot be saved, loaded or deep-copied before its first reset, and its clones share its frames.",
    ),
    _fix("catframes.partial_reset", "cat_frames", "A partial reset fails with more than one batch dimension."),
    _fix("catframes.offline", "cat_frames", "Offline stacks of a nested ('next', ...) key differ from the env's."),
    _fix("catframes.fast", "cat_frames", "Every step copies the whole stack three times."),
    _fix(
        "transforms.time_max_pool",
        "time_max_pool",
        "TimeMaxPool cannot be saved, loaded or deep-copied before its first reset, and its clones share its frames.",
    ),
    _fix(
        "transforms.loc_and_scale",
        "normalization",
        "ObservationNorm and ActionScaling cannot be saved, loaded or deep-copied until they are initialised.",
    ),
    _fix(
        "transforms.vecnorm",
        "vecnorm",
        "The statistics of VecNorm and VecNormV2 stay behind on env.to(), and a load ties them to the source's.",
    ),
    _fix(
        "transforms.rnd",
        "normalization",
        "RNDTransform loads its statistics onto the checkpoint's device, and refuses state from before its first step.",
    ),
    _fix(
        "transforms.device_cast",
        "device_cast",
        "DeviceCastTransform knows only CUDA and MPS, ignores orig_device, and leaves later transforms behind.",
    ),
    _fix(
        "transforms.env_in_module",
        "transformed_env",
        "A module that holds a TransformedEnv cannot load its state, and moves the transforms away from the env.",
    ),
    _fix(
        "transforms.derived_tensors",
        "derived_tensors",
        "ActionDiscretizer cannot load its own state, and RandomTruncationTransform's horizons stay behind on a move.",
    ),
    _fix("transforms.tallies", "tallies", "TrajCounter loses its count in a Compose, and Hash cannot load its state."),
    _fix("transforms.failed_load", "rollback", "A load that fails leaves some transforms loaded and others not."),
)
