"""The policy that an Evaluator was given, and the one that it runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.parameter import is_lazy

from torchrl_devicefix.evaluation.rollouts import module_behind
from torchrl_devicefix.evaluation.twin import Twin, leads_to


class GivenPolicy:
    """It may be the one in training, so the Evaluator runs a twin and loads weights into that."""

    def __init__(self, policy: Any, factory: object = None) -> None:
        self.given, self.module = policy, module_behind(policy)
        # What a factory has made anew is the Evaluator's own, and a second copy would only cost memory.
        self.is_own = not isinstance(self.module, nn.Module) or (
            factory is not None and not leads_to(factory, [*self.module.modules(), *self.module.parameters()])
        )
        self._first_marks = {} if self.is_own else self._marks()
        self._was_trained = False
        self._lock = threading.RLock()  # the caller and the evaluating thread both ask
        self._twin: Twin | None = None
        self._can_be_copied = not self.is_own
        self._has_other_weights = False

    @property
    def running(self) -> Any:
        return self.given if self._twin is None else self._twin.policy

    @property
    def is_exposed(self) -> bool:
        """Whether the Evaluator has to run the very policy that it was given."""
        return not self.is_own and not self._can_be_copied

    def is_in_training(self) -> bool:
        """Whether it has gradients, or has changed since the Evaluator got it."""
        with self._lock:
            if not (self.is_own or self._was_trained):
                marks = self._marks()
                changed = any(marks.get(name) != mark for name, mark in self._first_marks.items())
                self._was_trained = changed or any(tensor.grad is not None for tensor in self._tensors().values())
            return self._was_trained

    def follow(self) -> None:
        """Bring the twin up to date. Weights that were loaded stay, as on stock, if nobody else changes the policy."""
        if self._twin is not None:
            self._twin.follow(with_values=not self._has_other_weights or self.is_in_training())
        elif self._can_be_copied:
            twin = Twin(self.given)
            self._can_be_copied = twin.is_separate()
            self._twin = twin if self._can_be_copied else None

    @contextmanager
    def taking_weights(self, is_in_trainer: bool) -> Iterator[None]:
        """Around an evaluation of other weights."""
        self._has_other_weights = True
        with ExitStack() as stack:
            with self._lock:
                if self.is_exposed and (is_in_trainer or self.is_in_training()):
                    own = TensorDict.from_module(self.module).data
                    stack.callback(own.update_, own.clone())
                elif self.is_exposed:  # the weights stay, and loading them is no sign of training
                    self._first_marks = {}
                    stack.callback(self._mark)
            yield

    def _mark(self) -> None:
        with self._lock:
            self._first_marks = self._marks()

    def _tensors(self) -> dict[str, torch.Tensor]:
        module: Any = self.module
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        return {name: tensor for name, tensor in tensors.items() if tensor.is_leaf and not is_lazy(tensor)}

    def _marks(self) -> dict[str, Any]:
        # A sum, since a write through `.data` leaves no other trace.
        return {name: repr(t.detach().sum().item()) for name, t in self._tensors().items() if not t.is_meta}
