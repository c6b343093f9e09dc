"""The env that an Evaluator's collector steps. A StepCounter makes it one with clones of the given env's transforms."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.collectors._evaluator import _env_has_step_count
from torchrl.envs import Compose, EnvBase, StepCounter, TransformedEnv

from torchrl_devicefix.evaluation.rollouts import missing_for_memory
from torchrl_devicefix.evaluation.statistics.learned import Learned, read_learned
from torchrl_devicefix.state.parent_env import flatten


class CollectorsEnv:
    """Built as the collector would build it, but before the collector resets it and runs the policy."""

    def __init__(self, given: EnvBase, policy: Any, max_steps: int | None, with_memory: bool) -> None:
        added = missing_for_memory(given, policy) if with_memory else []
        if max_steps and not _env_has_step_count(given):
            added.append(StepCounter(max_steps=max_steps))
        self.env = TransformedEnv(given, Compose(*added)) if added else given
        self._pairs = []
        if self.env is not given and self.env.base_env is not given:
            self._pairs = list(zip(flatten(given.transform), flatten(self.env.transform), strict=False))
        self._known = self._read()

    def follow(self) -> None:
        """Pass on the statistics that the given env has got since. Those that were loaded here stay until then."""
        before, self._known = self._known, self._read()
        for (_, clone), old, new in zip(self._pairs, before, self._known, strict=True):
            if old is not None and new is not None and new.values and not new.same_values(old):
                with torch.no_grad():
                    new.fitted_to(read_learned(clone)).write(clone)

    def _read(self) -> list[Learned | None]:
        return [read_learned(transform, only_normalisers=True) for transform, _ in self._pairs]
