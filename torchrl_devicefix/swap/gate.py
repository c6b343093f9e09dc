"""The gate of the fast paths: code of our own that does the work of upstream methods without calling them."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

from torchrl_devicefix.swap.catalogue import PACKAGE, Fix, name_of
from torchrl_devicefix.swap.overrides import ABSENT, own_stock_attribute, stock_attribute

stand_ins_of: defaultdict[str, list[StandIn]] = defaultdict(list)
last_declined: dict[str, str] = {}


def note_declined(fix: str, reason: str) -> None:
    if last_declined.get(fix) != reason:
        last_declined[fix] = reason
        logging.getLogger(PACKAGE).debug("%s steps aside: %s", fix, reason)


class StandIn:
    """Declares, at module level, the upstream methods that a fast path bypasses, and decides whether it may run.

    The fix is skipped when the source of one of them is not the reviewed one.

    Args:
        fix: The fix that the fast path belongs to.
        target: The upstream class or module.
        names: Methods that nobody may have replaced: no subclass, no instance and no patch.
        wraps: Methods that the fast path itself overrides. A subclass may extend those, and reaches it by ``super()``.
        also: Stand-ins for other classes that the fast path bypasses too. Their targets must be as reviewed.
        unless: Says why an object needs upstream's code all the same, or returns ``None``.
        is_reviewed: For a library that is imported after the fix is installed, and may be patched by then. It says
            whether what a class or module has under a name is the target's reviewed code. The fix is never skipped.
    """

    def __init__(
        self,
        fix: Fix | str,
        target: type | ModuleType,
        *names: str,
        wraps: tuple[str, ...] = (),
        also: tuple[StandIn, ...] = (),
        unless: Callable[[Any], str | None] | None = None,
        is_reviewed: Callable[[Any, Any, str], bool] | None = None,
    ) -> None:
        # Imported here, because this module loads before torch does.
        from torch.compiler import is_compiling
        from torchrl import _utils

        self.target, self.names = target, (*names, *wraps)
        self._fix, self._bypassed, self._unless = name_of(fix), frozenset(names), unless
        self._also, self.is_reviewed = also, is_reviewed
        self._is_compiling, self._torchrl = is_compiling, _utils
        self._expected = {name: stock_attribute(target, name) for name in self.names}
        self.verdicts: dict[Any, tuple[list[tuple[Any, Any, Any]], list[str]]] = {}
        stand_ins_of[self._fix].append(self)

    def holds(self, obj: Any) -> bool:
        """Whether the fast path may run for ``obj``, an instance or the target. If not, the reason is noted."""
        if self._is_compiling():
            return False
        if self._torchrl._PROFILING_ENABLED:
            return self.decline("torchrl's profiler is timing its own calls")
        if obj is self.target:
            holder = obj
        elif obj.__dict__.keys().isdisjoint(self._bypassed):  # this way round, it walks the shorter of the two
            holder = type(obj)
        else:
            return self.decline(f"a {type(obj).__name__} has its own {min(self._bypassed & obj.__dict__.keys())}")
        known = self.verdicts.get(holder)
        for read, view, seen in known[0] if known else ():  # as in replaced, since this runs at every step
            if read(view) != seen:
                known = None
                break
        if names := known[1] if known else self.replaced(holder):
            label = names[0] if "." in names[0] else f"{holder.__name__}.{names[0]}"
            return self.decline(f"{label} is overridden or patched")
        reason = self._unless and self._unless(obj)
        return self.decline(reason) if reason else True

    def holds_for_a_twin(self, obj: Any) -> bool:
        """The same, and cheaper, for an instance of a class for which ``holds`` has just been true."""
        is_usual = obj.__dict__.keys().isdisjoint(self._bypassed) and not (self._unless and self._unless(obj))
        return is_usual or self.holds(obj)

    def decline(self, reason: str) -> bool:
        """Note for ``status()`` and the debug log why upstream's code runs. Returns false."""
        note_declined(self._fix, reason)
        return False

    def replaced(self, holder: Any) -> list[str]:
        """The names that the class or module ``holder`` resolves to other code. Those of ``also`` have a dot."""
        if known := self.verdicts.get(holder):
            for read, view, seen in known[0]:
                if read(view) != seen:
                    break
            else:
                return known[1]
        order = holder.__mro__ if isinstance(holder, type) else (holder,)
        views: defaultdict[Any, list[str]] = defaultdict(list)
        names = []
        for name, expected in self._expected.items():
            found = ABSENT
            start = 0 if name in self._bypassed or self.target not in order else order.index(self.target)
            for index in range(start, len(order)):
                # An override of ours hides a later patch on a base class, so what lies under it is watched too.
                if (index == start or name in vars(order[index - 1])) and hasattr(_view(order, index), name):
                    views[index].append(name)
                if (found := own_stock_attribute(order[index], name)) is not ABSENT:
                    break
            if not (self.is_reviewed(self.target, holder, name) if self.is_reviewed else found is expected):
                names.append(name)
        readers = [(attrgetter(*watched), _view(order, index)) for index, watched in views.items()]
        reads = [(read, view, read(view)) for read, view in readers]
        for other in self._also:
            names += [f"{other.target.__name__}.{name}" for name in other.replaced(other.target)]
            reads += other.verdicts[other.target][0]
        self.verdicts[holder] = (reads, names)
        return names


class Together:
    """Several stand-ins, each with its holder, asked in one go."""

    def __init__(self, *pairs: tuple[StandIn, Any]) -> None:
        self._pairs = pairs
        self.methods = frozenset(name for own, holder in pairs if isinstance(holder, type) for name in own.names)
        self._ask()

    def holds(self) -> bool:
        for read, view, seen in self._reads:
            if read(view) != seen:
                return self._ask()
        return self._verdict

    def _ask(self) -> bool:
        self._verdict = not any([own.replaced(holder) for own, holder in self._pairs])  # noqa: C419 - each must look
        self._reads = [read for own, holder in self._pairs for read in own.verdicts[holder][0]]
        return self._verdict


def _view(order: tuple[Any, ...], index: int) -> Any:
    """Looks attributes up from this place in a method resolution order on."""
    if not index or order[index].__mro__ == order[index:]:  # a class caches its look-ups, and super does not
        return order[index]
    return super(order[index - 1], order[0])
