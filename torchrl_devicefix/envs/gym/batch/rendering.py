"""A thread for a batch's OpenGL contexts.

Gymnasium renders in whichever context is current, and each thread has its own current one. So the contexts of a batch
must not be current on the script's thread, where another env may render.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_R = TypeVar("_R")


class RenderThread:
    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._process = os.getpid()

    def run(self, renderer: Any, function: Callable[[], _R]) -> _R:
        """Call the function with the renderer's context current, if it has one yet."""
        if self._executor is None or self._process != os.getpid():
            self._executor, self._process = ThreadPoolExecutor(1, "rendering"), os.getpid()
        return self._executor.submit(_in_context, renderer, function).result()

    def close(self, renderers: list[Any]) -> None:
        if self._executor is not None and self._process == os.getpid():
            for renderer in renderers:
                self.run(renderer, lambda renderer=renderer: _free(renderer))  # type: ignore[misc]
            self._executor.shutdown()
        self._executor = None


def _in_context(renderer: Any, function: Callable[[], _R]) -> _R:
    if getattr(renderer, "viewer", None) is not None:
        renderer.viewer.make_context_current()
    return function()


def _free(renderer: Any) -> None:
    """MuJoCo frees its textures in the current context, so that must not be left to the garbage collector."""
    for viewer in getattr(renderer, "_viewers", {}).values():
        viewer.make_context_current()
        viewer.con.free()
        viewer.close()
    if renderer is not None:
        vars(renderer).update(_viewers={}, viewer=None)
