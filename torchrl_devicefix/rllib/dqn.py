"""RLlib's DQN draws its epsilon sample on the device of its actions. Imported only after RLlib's own module."""

from __future__ import annotations

from typing import Any

import torch
from ray.rllib.algorithms.dqn.torch import default_dqn_torch_rl_module as stock
from torch.overrides import TorchFunctionMode

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "rllib.dqn_exploration",
    "Up to ray 2.59, RLlib's DQN draws its epsilon sample on the CPU and crashes on an accelerator.",
    remedy="It draws the sample on the actions' device.",
    after="ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module",
    not_needed="rllib:fixed_upstream",
)


class _SampleBesideActions(TorchFunctionMode):
    """Sends the ``torch.rand`` that follows the draw of the random actions to their device.

    A default device would also catch the tensors that a user's encoder and RLlib's scheduler make.
    """

    _device: torch.device | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.rand and self._device is not None:
            kwargs, self._device = {"device": self._device, **kwargs}, None
        result = func(*args, **kwargs)
        if func is torch.multinomial:
            self._device = result.device
        return result


class DefaultDQNTorchRLModule(stock.DefaultDQNTorchRLModule):
    @fix(FIX)
    def _forward_exploration(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        if weights_device(self, or_first=True) == CPU:
            return upstream(*args, **kwargs)
        with _SampleBesideActions():
            return upstream(*args, **kwargs)
