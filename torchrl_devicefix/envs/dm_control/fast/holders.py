"""The fast paths of the envs that hold DMControl's."""

from torchrl_devicefix.envs.dm_control.fast.step import is_dm_control
from torchrl_devicefix.envs.stepping import serial, transformed
from torchrl_devicefix.swap import Fix

SERIAL = Fix(
    "dm_control.fast_serial",
    "A SerialEnv spends most of a DMControl step on a tensordict for each env.",
    remedy="It steps the same envs without those, with the same results.",
    after="torchrl.envs.libs.dm_control",
)
TRANSFORMED = Fix(
    "dm_control.fast_transformed",
    "A TransformedEnv repeats generic checks at every DMControl step.",
    remedy="It skips them, with the same results.",
    after="torchrl.envs.libs.dm_control",
)

serial.install(SERIAL, is_dm_control)
transformed.install(TRANSFORMED, is_dm_control)
