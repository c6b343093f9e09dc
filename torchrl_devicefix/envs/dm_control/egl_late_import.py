"""Loaded once torchrl has been imported, which may have been before the plugin could watch."""

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.egl_device import recover_users_choice

recover_users_choice(spare_gpus=getattr(stock, "n", 0))  # upstream sets n only when it overwrites the variable
