"""The load of a parent module, as a loss inside it sees it.

torch tells a child neither whether the load is strict nor when it is over, so both are read off the call stack.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from torchrl_devicefix.swap.steering import frames_of

_TORCH_LOAD = nn.Module.load_state_dict.__code__


class ParentLoad(NamedTuple):
    """A running ``load_state_dict``. It is ``strict`` if a missing or unexpected key is sure to make it raise."""

    root: nn.Module
    strict: bool
    metadata: Any

    def afterwards(self, action: Callable[[], None]) -> None:
        """Run ``action`` once every child of the root is loaded."""
        if not isinstance(self.root._load_state_dict_post_hooks, _OnceMore):
            vars(self.root)["_load_state_dict_post_hooks"] = _OnceMore(self.root._load_state_dict_post_hooks)
        self.root._load_state_dict_post_hooks.actions.append(action)  # type: ignore[attr-defined]


class _OnceMore(OrderedDict[Any, Any]):
    """Stands in for a module's hooks until they run. torch iterates over them, so that none can remove itself."""

    def __init__(self, hooks: Any) -> None:
        super().__init__({None: self._finish, **hooks})
        self.hooks = hooks
        self.actions: list[Callable[[], None]] = []

    def _finish(self, module: nn.Module, _: object) -> None:
        vars(module)["_load_state_dict_post_hooks"] = self.hooks
        for action in self.actions:
            action()

    def __reduce__(self) -> Any:
        return OrderedDict, (self.hooks,)  # after a load that was interrupted


def parent_load(errors: list[str]) -> ParentLoad | None:
    """The call that collects its errors in this list. ``None`` under a loader other than torch's."""
    for frame in frames_of():
        if frame.f_code is _TORCH_LOAD and (names := frame.f_locals).get("error_msgs") is errors:
            root = names["self"]
            tables = (module._load_state_dict_post_hooks for module in root.modules())
            may_forgive = any(getattr(table, "hooks", table) for table in tables)
            return ParentLoad(root, bool(names["strict"]) and not may_forgive, names.get("metadata"))
    return None


class Stage(nn.Module):
    """An empty parent, which gives the keys of its child their prefix."""


def staged(module: nn.Module, prefix: str) -> nn.Module:
    for name in reversed(prefix.split(".")[:-1]):
        child, module = module, Stage()
        module._modules[name] = child
    return module
