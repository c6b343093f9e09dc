"""The policy that an Evaluator was given, and the one that it runs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensordict import TensorDict
from torch import nn

from torchrl_devicefix.evaluation.policy_copy import copy_of, leads_to, take_over
from torchrl_devicefix.evaluation.rollouts import module_behind


class GivenPolicy:
    """It may be the one in training, so each request gets a copy, and its weights are loaded into that.

    Attributes:
        running: What the Evaluator's collector holds: the first copy, which becomes each later one in turn.
    """

    def __init__(self, policy: Any, factory: object = None) -> None:
        self.given, self.module = policy, module_behind(policy)
        self.running: Any = None
        self._was_given_weights: bool | None = False  # None once that has been remarked on
        own = (
            (*self.module.modules(), *self.module.parameters())
            if isinstance(self.module, nn.Module)
            else (self.module,)
        )
        # What a factory has made anew is the Evaluator's own, and a copy would only cost memory.
        self.is_own = factory is not None and not leads_to(factory, set(map(id, own)))

    def as_it_is_now(self, env: Any) -> Any:
        return self.given if self.is_own else copy_of(self.given, env)

    def note_request(self, has_weights: bool) -> None:
        if self._was_given_weights and not (has_weights or self.is_own):
            self._was_given_weights = None
            warnings.warn(
                "Without weights, the Evaluator runs your policy as it is, and not the weights that you passed before. "
                "Pass them again to evaluate those.",
                stacklevel=2,
            )
        elif has_weights and self._was_given_weights is not None:
            self._was_given_weights = True

    def is_exposed(self, copied: Any) -> bool:
        """Whether a request has to run the very module that training may be using."""
        return copied is self.given and not self.is_own and isinstance(self.module, nn.Module)

    @contextmanager
    def standing_for(self, copied: Any, takes_weights: bool) -> Iterator[Any]:
        shell, fresh = module_behind(self.running), module_behind(copied)
        if self.running is None or self.running is self.given or copied is self.given:
            self.running = copied
        elif isinstance(shell, nn.Module):
            take_over(shell, fresh)  # type: ignore[arg-type]
        elif hasattr(shell, "__dict__"):
            shell.__dict__ = vars(fresh)
        weights = (
            TensorDict.from_module(self.module).data if takes_weights and self.is_exposed(copied) else TensorDict()
        )
        before = weights.clone()
        try:
            yield self.running
        finally:
            weights.update_(before)
