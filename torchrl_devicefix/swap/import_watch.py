"""Reports the end of each outermost import of a watched package.

A hook that fires as soon as one module is done would run inside torchrl's circular imports, where a fix
could not import what it needs.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    """A ``sys.meta_path`` entry that leaves the finding and loading to the others."""

    def __init__(
        self,
        packages: Sequence[str],
        around: Callable[[str], AbstractContextManager[object]],
        finished: Callable[[], None],
    ) -> None:
        self._prefixes = tuple(f"{package}." for package in packages)
        self._around, self._finished = around, finished
        self._thread = threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Another delegating finder, such as wrapt's, may ask sys.meta_path again from the top.
        if not f"{name}.".startswith(self._prefixes) or getattr(self._thread, "finding", None) == name:
            return None
        self._thread.finding = name
        try:
            specs = (f.find_spec(name, path, target) for f in sys.meta_path if hasattr(f, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._thread.finding = None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        with self._nested(), self._around(module.__name__):
            loader.exec_module(module)
        # Python binds a module to its package only after this returns, which is too late for the callback.
        package, _, child = module.__name__.rpartition(".")
        if package in sys.modules and module.__name__ in sys.modules:
            setattr(sys.modules[package], child, sys.modules[module.__name__])
        self.report()

    def report(self) -> None:
        """Call back now, unless a watched import is under way, whose end will."""
        if not getattr(self._thread, "depth", 0):
            with self._nested():
                self._finished()

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        try:
            yield
        finally:
            self._thread.depth -= 1


class _WatchedLoader:
    def __init__(self, loader: Any, watch: ImportWatch) -> None:
        self._loader, self._watch = loader, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._watch.execute(self._loader, module)
