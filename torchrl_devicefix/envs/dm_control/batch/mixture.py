"""The episodes of several tasks, side by side. Each task has its own bench, since their models may differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.batch.episodes import Episodes, Observation, Outcome

TASK_KEY = "task_index"


class Mixture:
    """Offers what ``Episodes`` does. Its observations also hold the position of each env's task among the parts."""

    def __init__(self, parts: Sequence[Episodes]) -> None:
        self.parts = list(parts)
        self._task_indices = np.repeat(np.arange(len(parts), dtype=np.int64), [part.pool.size for part in parts])
        self.everyone = np.ones(len(self._task_indices), bool)

    def seed(self, streams: Sequence[np.random.RandomState]) -> None:
        for part, own in self._shares():
            part.seed(streams[own])

    def reset(self, chosen: np.ndarray, dtype: Any) -> Observation:
        return self._joined([part.reset(chosen[own], dtype) for part, own in self._shares()], axis=0)

    def step(self, actions: np.ndarray, chosen: np.ndarray, frames: int, dtype: Any) -> Outcome:
        outcomes = [part.step(actions[own], chosen[own], frames, dtype) for part, own in self._shares()]
        observations, rewards, flags = zip(*outcomes, strict=True)
        return Outcome(self._joined(observations, axis=0), np.concatenate(rewards), np.concatenate(flags, axis=1))

    def is_midway(self, frames: int) -> bool:
        return all(part.is_midway(frames) for part in self.parts)

    def step_midway(self, actions: np.ndarray, frames: int) -> tuple[Observation, np.ndarray]:
        steps = [part.step_midway(actions[own], frames) for part, own in self._shares()]
        observations, rewards = zip(*steps, strict=True)
        return self._joined(observations, axis=-1), np.concatenate(rewards)

    def _shares(self) -> Iterator[tuple[Episodes, slice]]:
        return ((part, slice(part.pool.first, part.pool.first + part.pool.size)) for part in self.parts)

    def _joined(self, parts: Sequence[Observation], axis: int) -> Observation:
        joined = {key: np.concatenate([part[key] for part in parts], axis) for key in parts[0]}
        return joined | {TASK_KEY: self._task_indices.copy()}
