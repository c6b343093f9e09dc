"""Fixes for DMControlEnv and DMControlWrapper."""

from torchrl_devicefix.swap import Fix

_UPSTREAM = "torchrl.envs.libs.dm_control"

FIXES = (
    Fix(
        "dm_control.simulation_state",
        "A simulation cannot be saved and restored, so a resumed run replays its first episodes.",
        source="envs.dm_control.simulation_state",
        after=_UPSTREAM,
    ),
)
