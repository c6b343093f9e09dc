"""Loaded once torchrl has been imported, which may have been before the plugin could watch."""

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.rendering.egl_choice import recover_users_choice
from torchrl_devicefix.swap import Fix

FIX = Fix(
    "dm_control.egl_device",
    "Importing torchrl on a host with several GPUs overwrites the user's EGL_DEVICE_ID.",
    remedy="The user's value is kept.",
    after="torchrl.envs.libs.dm_control",
    during_import="envs.dm_control.rendering.egl_choice:keep_users_choice",
)
recover_users_choice(spare_gpus=getattr(stock, "n", 0))  # upstream sets n only when it overwrites the variable
