"""Saying what to install or set when OpenGL is missing. This module imports no torch."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator

_GL_MODULES = ("dm_control._render.", "OpenGL.", "glfw.", "mujoco.egl.", "mujoco.osmesa.", "mujoco.glfw.", "mujoco.gl_")
_ADVICE = (
    "Without a display, set MUJOCO_GL=egl and install EGL (Debian, Ubuntu: apt install libegl1 libgl1-mesa-dri), or "
    "set MUJOCO_GL=osmesa and install OSMesa (apt install libosmesa6). With a display, set MUJOCO_GL=glfw. Set it "
    "before Python starts. If nothing is to be rendered, MUJOCO_GL=off will do."
)


@contextlib.contextmanager
def explaining_gl_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _ADVICE in str(error) or not _comes_from_gl(error):
            raise
        backend = os.environ.get("MUJOCO_GL")
        setting = "MUJOCO_GL is not set" if backend is None else f"MUJOCO_GL is {backend!r}"
        cause = f"{type(error).__name__}: {error}"
        raise RuntimeError(f"MuJoCo has no working OpenGL back end ({setting}; {cause}). {_ADVICE}") from error


def _comes_from_gl(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code.co_name == "_make_rendering_contexts" for frame in frames):
        return True
    importing = (frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>")
    return any(f"{module}.".startswith(_GL_MODULES) for module in importing)
