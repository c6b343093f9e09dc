"""The guard of a fast path: code of our own that does the work of upstream methods without calling them."""

from __future__ import annotations

from collections import defaultdict
from operator import attrgetter
from types import ModuleType
from typing import Any

from torchrl_devicefix.swap.overrides import stock_attribute

stand_ins_of: defaultdict[str, list[StandIn]] = defaultdict(list)


class StandIn:
    """Declares, at module level, the upstream methods that the fix ``fix_name`` bypasses.

    The fix is skipped when the source of one of them is not the reviewed one. The fast path calls ``holds``
    to find out about subclasses, instances and later monkey-patches.
    """

    def __init__(self, fix_name: str, target: type | ModuleType, *names: str) -> None:
        self.target, self.names = target, names
        self._expected = {name: stock_attribute(target, name) for name in names}
        self._read = attrgetter(*names)
        self._verdicts: dict[Any, tuple[Any, bool]] = {}
        stand_ins_of[fix_name].append(self)

    def holds(self, obj: Any) -> bool:
        """Whether ``obj``, an instance or the target module, resolves every name to upstream's own code."""
        if obj is self.target:
            holder = obj
        elif obj.__dict__.keys().isdisjoint(self.names):
            holder = type(obj)
        else:
            return False
        current = self._read(holder)
        known = self._verdicts.get(holder)
        if known is None or known[0] != current:
            known = self._verdicts[holder] = (current, not self.replaced(holder))
        return known[1]

    def replaced(self, holder: type | ModuleType) -> list[str]:
        """The names that ``holder`` resolves to other code."""
        return [name for name, entry in self._expected.items() if stock_attribute(holder, name) is not entry]
