"""Empty outputs for steps to come.

A step of MuJoCo pushes torch's code out of the processor's caches, so tensors are cheaper to make and to free
many at a time than one step at a time. Each is still handed out once, and has memory of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from torchrl_devicefix.envs.stepping.transitions import FLAGS, NO_BATCH, assembled

_AT_A_TIME = 16
_SPARES = 48
_LARGEST_BYTES = 1 << 14
_is_inference_mode_enabled = torch.is_inference_mode_enabled


class OutputPool:
    """Tensordicts of zeros like ``outputs``, for a simulator whose observations stay like ``observation``.

    Those of a batch are filled from arrays that have a column for each simulation.
    """

    def __init__(
        self, outputs: dict[str, np.ndarray], observation: Mapping[str, Any], device: Any, shape: torch.Size = NO_BATCH
    ) -> None:
        self._layout = {key: (array.shape, array.dtype) for key, array in outputs.items()}
        self._count = len(observation)
        self._device, self._shape = device, shape
        self._at_a_time = min(_AT_A_TIME, 1 + _AT_A_TIME * _LARGEST_BYTES // _size(outputs))
        self._ready: list[tuple[TensorDict, dict[str, np.ndarray]]] = []
        self._freed_together: list[list[torch.Tensor]] = []
        self._inference = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": [], "_freed_together": []}  # a copy of a tensor would not share its array

    @staticmethod
    def suit(outputs: dict[str, np.ndarray], observation: Mapping[str, Any]) -> bool:
        """Whether the outputs are small, and each observation goes into its array without being reshaped."""
        return _size(outputs) <= _LARGEST_BYTES and all(
            key in outputs and (np.shape(value) or (1,)) == outputs[key].shape for key, value in observation.items()
        )

    def filled(self, observation: Mapping[str, Any], reward: Any) -> TensorDict | None:
        """The outputs of a step that does not end its episode, or ``None`` if the observation has other keys."""
        if len(observation) != self._count:
            return None
        if not self._ready or _is_inference_mode_enabled() is not self._inference:
            self._make_more()
        tensordict, arrays = self._ready.pop()
        for key, value in observation.items():
            arrays[key][...] = value
        arrays["reward"][...] = reward
        return tensordict

    def _make_more(self) -> None:
        self._inference = _is_inference_mode_enabled()
        self._freed_together.clear()
        arrays = [_zeros(self._at_a_time, *layout) for layout in self._layout.values()]
        self._freed_together = [list(map(torch.from_numpy, column)) for column in arrays]
        if self._shape:
            arrays = [[array.T for array in column] for column in arrays]
        entries = _rows(self._layout, self._freed_together)
        tensordicts = map(assembled, entries, repeat(self._device), repeat(self._shape))
        self._ready = list(zip(tensordicts, _rows(self._layout, arrays), strict=True))


class SpareOutputs:
    """Outputs of steps that end no episode, for a simulator that makes its one observation itself.

    The entries are in upstream's order, and the reward is in float32.
    """

    def __init__(self, key: str, device: torch.device | None) -> None:
        self._key, self._device = key, device
        self._ready: list[tuple[TensorDict, dict[str, Any], np.ndarray]] = []
        self._freed_together: list[Any] = []
        self._inference = False

    def filled(self, observation: np.ndarray, reward: Any) -> TensorDict:
        if not self._ready or _is_inference_mode_enabled() is not self._inference:
            self._make_more()
        tensordict, entries, rewards = self._ready.pop()
        entries[self._key] = tensor = torch.from_numpy(observation)
        rewards[0] = reward
        if observation.nbytes <= _LARGEST_BYTES:
            self._freed_together.append(tensor)
        return tensordict

    def _make_more(self) -> None:
        self._inference = _is_inference_mode_enabled()
        self._freed_together.clear()
        arrays = [_zeros(_SPARES, (1,), dtype) for dtype in (np.float32, bool, bool, bool)]
        self._freed_together = [list(map(torch.from_numpy, column)) for column in arrays]
        entries = list(_rows((self._key, "reward", *FLAGS), [[None] * _SPARES, *self._freed_together]))
        self._ready = list(zip(map(assembled, entries, repeat(self._device)), entries, arrays[0], strict=True))


def _zeros(count: int, shape: tuple[int, ...], dtype: Any) -> list[np.ndarray]:
    if shape == (1,):  # rows of one array are quicker to make, and these are too small to keep much alive
        return list(np.zeros((count, 1), dtype))
    return [np.zeros(shape, dtype) for _ in range(count)]


def _rows(keys: Iterable[str], columns: list[list[Any]]) -> Iterator[dict[str, Any]]:
    return map(dict, map(zip, repeat(keys), zip(*columns, strict=True)))


def _size(outputs: dict[str, np.ndarray]) -> int:
    return sum(array.nbytes for array in outputs.values())
