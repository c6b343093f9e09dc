"""Loaded once torchrl has been imported, which may have been before the plugin could watch."""

from typing import Any, cast

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.rendering.egl_choice import pass_choice_on, recover_users_choice
from torchrl_devicefix.swap import Fix, Upstream, fix_function
from torchrl_devicefix.swap.switchboard import selection

FIX = Fix(
    "dm_control.egl_device",
    "The user's EGL_DEVICE_ID has no effect on dm_control, and torchrl overwrites it on a host with several GPUs.",
    remedy="It is kept, and passed on as `MUJOCO_EGL_DEVICE_ID` unless that is set.",
    after="torchrl.envs.libs.dm_control",
    during_import="envs.dm_control.rendering.egl_choice:keep_users_choice",
)
recover_users_choice(spare_gpus=getattr(stock, "n", 0))  # upstream sets n only when it overwrites the variable
if FIX.name in selection():
    pass_choice_on()


@fix_function(FIX, "__init__", cast(Any, stock.DMControlEnv))
def _init(env: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
    pass_choice_on()  # the script may have set it after its imports; dm_control itself is imported only now
    upstream(*args, **kwargs)
