"""Each thread keeps the exploration type that it has set. One that has set none sees the latest of the others'.

This changes tensordict, since collectors, losses, evaluations and scripts all set the type through its one class.
"""

from __future__ import annotations

import threading
from typing import Any

from tensordict.nn.probabilistic import _interaction_type, set_interaction_type
from tensordict.utils import _UNSET_MODE
from torch.compiler import is_compiling

from torchrl_devicefix.swap import Fix, after_fork, changed_results
from torchrl_devicefix.swap.overrides import Override, overrides_of, stock_attribute

FIX = Fix(
    "exploration.per_thread",
    "An evaluation or a loss in one thread switches off the noise of a collector in another, and takes on its noise.",
    remedy="Each thread keeps the exploration type that it has set.",
    after="torchrl.envs",
)


class _Shown:
    """The type of each thread that has one, the latest last. The process-wide type follows from it."""

    def __init__(self) -> None:
        self.types: dict[int, Any] = {}
        self.default: Any = None
        self.new_lock()

    def new_lock(self) -> None:
        self.lock = threading.RLock()

    def set(self, thread: int, mode: Any) -> None:
        with self.lock:
            if not self.types:
                self.default = _interaction_type._mode
            self.types.pop(thread, None)
            if mode is not _UNSET_MODE:
                self.types[thread] = mode
                if len(self.types) > 1 and len(set(self.types.values())) > 1:
                    changed_results(FIX)
            _interaction_type._mode = next(reversed(self.types.values()), self.default)


class _Private(threading.local):
    depth = 0  # of this thread's blocks with thread_local=True, which show nothing to other threads


_shown, _private = _Shown(), _Private()
after_fork(_shown.new_lock)
_stock_enter, _stock_exit = (stock_attribute(set_interaction_type, name) for name in ("__enter__", "__exit__"))


def _enter(block: Any) -> None:
    block._entered_as = None
    if is_compiling():  # the block is gone from the compiled code
        return _stock_enter(block)
    if block.thread_local or _private.depth:
        block._entered_as = "private"
        _private.depth += 1
        return _stock_enter(block)
    block._entered_as, block._thread = "shown", threading.get_ident()
    block.prev, block._own_before = _interaction_type.get_mode(), _interaction_type.get_thread_mode()
    _interaction_type.set_thread_mode(block.type)
    return _shown.set(block._thread, block.type)


def _exit(block: Any, exc_type: Any, exc_value: Any, traceback: Any) -> None:
    entered_as = getattr(block, "_entered_as", None)
    if entered_as == "shown":
        if block._thread == threading.get_ident():  # a generator may be closed by another thread
            _interaction_type.set_thread_mode(block._own_before)
        return _shown.set(block._thread, block._own_before)
    if entered_as == "private":
        _private.depth -= 1
    return _stock_exit(block, exc_type, exc_value, traceback)


class _Bare(Override):
    """Mounted as it is. In a ``with`` statement, torch.compile cannot trace the closure of the swap's wrapper."""

    def _upstream_entry(self) -> Any:
        return self.body


overrides_of[FIX.name] += [
    _Bare(set_interaction_type, "__enter__", _enter),
    _Bare(set_interaction_type, "__exit__", _exit),
]
