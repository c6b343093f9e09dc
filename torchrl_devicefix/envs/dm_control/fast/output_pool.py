"""Empty outputs for steps to come.

A step of MuJoCo pushes torch's code out of the processor's caches, so tensors are cheaper to make and to free
many at a time than one step at a time. Each is still handed out once, and has memory of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from torchrl_devicefix.envs.dm_control.fast.transitions import assembled

_AT_A_TIME = 16
_LARGEST_BYTES = 1 << 14


class OutputPool:
    """Tensordicts of zeros like ``outputs``, for a simulator whose observations stay like ``observation``."""

    def __init__(self, outputs: dict[str, np.ndarray], observation: Mapping[str, Any], device: Any) -> None:
        self._layout = [(key, array.shape, array.dtype) for key, array in outputs.items()]
        self._count = len(observation)
        self._device = device
        self._ready: list[tuple[TensorDict, dict[str, np.ndarray]]] = []
        self._freed_together: list[list[torch.Tensor]] = []
        self._inference = False

    @staticmethod
    def suit(outputs: dict[str, np.ndarray], observation: Mapping[str, Any]) -> bool:
        """Whether the outputs are small, and each observation goes into its array without being reshaped."""
        return sum(array.nbytes for array in outputs.values()) <= _LARGEST_BYTES and all(
            key in outputs and (np.shape(value) or (1,)) == outputs[key].shape for key, value in observation.items()
        )

    def filled(self, observation: Mapping[str, Any], reward: Any) -> TensorDict | None:
        """The outputs of a step that does not end its episode, or ``None`` if the observation has other keys."""
        if len(observation) != self._count:
            return None
        if not self._ready or torch.is_inference_mode_enabled() is not self._inference:
            self._make_more()
        tensordict, arrays = self._ready.pop()
        for key, value in observation.items():
            arrays[key][...] = value
        arrays["reward"][...] = reward
        return tensordict

    def _make_more(self) -> None:
        self._inference = torch.is_inference_mode_enabled()
        self._freed_together.clear()
        rows = [{key: np.zeros(shape, dtype) for key, shape, dtype in self._layout} for _ in range(_AT_A_TIME)]
        self._ready = [
            (assembled({key: torch.from_numpy(array) for key, array in row.items()}, self._device), row) for row in rows
        ]
        self._freed_together = [list(tensordict._tensordict.values()) for tensordict, _ in self._ready]
