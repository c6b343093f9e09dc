"""A thread for a batch's OpenGL contexts.

Gymnasium renders in whichever context is current, and each thread has its own current one. So the contexts of a batch
must not be current on the script's thread, where another env may render.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

_R = TypeVar("_R")


class RenderThread:
    """It starts at its first job. It frees the contexts that it has used when it is closed or dropped."""

    def __init__(self) -> None:
        self._process: int | None = None

    def run(self, renderer: Any, function: Callable[[], _R]) -> _R:
        """Call the function with the renderer's context current, if it has one yet."""
        if self._process != os.getpid():
            self._process, self._jobs = os.getpid(), SimpleQueue[Any]()
            # No executor, since the garbage collector may end its worker before the env's __del__ asks for it.
            thread = threading.Thread(target=_serve, args=(self._jobs,), name="rendering", daemon=True)
            thread.start()
            self._stop = weakref.finalize(self, _stop, self._jobs, thread)
            self._stop.atexit = False  # EGL may be gone by then
        self._jobs.put((renderer, function, result := Future[_R]()))
        return result.result()

    def close(self) -> None:
        if self._process is not None:
            self._process = None
            self._stop()


def _stop(jobs: SimpleQueue[Any], thread: threading.Thread) -> None:
    jobs.put(None)
    if thread is not threading.current_thread():
        thread.join()


def _serve(jobs: SimpleQueue[Any]) -> None:
    renderers = set()
    while (job := jobs.get()) is not None:
        renderers.add(job[0])
        _do(*job)
        del job  # it may hold the env
    for renderer in renderers:
        _free(renderer)


def _do(renderer: Any, function: Callable[[], _R], result: Future[_R]) -> None:
    try:
        if getattr(renderer, "viewer", None) is not None:
            renderer.viewer.make_context_current()
        result.set_result(function())
    except BaseException as error:
        result.set_exception(error)


def _free(renderer: Any) -> None:
    """MuJoCo frees its textures in the current context, so that must not be left to the garbage collector."""
    for viewer in getattr(renderer, "_viewers", {}).values():
        viewer.make_context_current()
        viewer.con.free()
        viewer.close()
    if renderer is not None:
        vars(renderer).update(_viewers={}, viewer=None)
