"""Keeping the camera of ``physics.render`` from one frame to the next."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import mujoco
import numpy as np
from dm_control.mujoco import engine

from torchrl_devicefix.swap import Fix, Upstream, fix_function
from torchrl_devicefix.swap.gate import StandIn
from torchrl_devicefix.swap.review import is_reviewed

FIX = Fix(
    "dm_control.cameras",
    "Each rendered frame builds a camera and its scene, and frees them again.",
    remedy="A simulation keeps its cameras, and the frames are the same.",
    after="dm_control.mujoco.engine",
)
_CAMERA = engine.Camera
_FREE = -1
_MOST_CAMERAS = 4
_OF_THE_CAMERA = {"height": 240, "width": 320, "camera_id": _FREE}
_OF_A_FRAME = frozenset(("overlays", "depth", "segmentation", "scene_option", "render_flag_overrides"))
# Off the instances, and each with the model that it was built for.
_kept: weakref.WeakKeyDictionary[Any, tuple[Any, dict[Any, Any]]] = weakref.WeakKeyDictionary()


@fix_function(FIX, "render", engine.Physics)
def _render(physics: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    if (view := _view(args, kwargs)) is None or "torchrl" not in sys.modules or _is_patched():
        return upstream(*args, **kwargs)
    model, cameras = _kept.get(physics, (None, {}))
    if model is not physics.model.ptr:
        model, cameras = _kept[physics] = physics.model.ptr, {}
    key = (*view.values(), model.vis.global_.offwidth, model.vis.global_.offheight)
    # Taken out while in use: another thread then builds its own, and one that has failed is dropped.
    if (camera := cameras.pop(key, None)) is None:
        camera = _CAMERA(weakref.proxy(physics), **view)
    else:
        _renew(camera, physics)
    frame = camera.render(**{name: value for name, value in kwargs.items() if name in _OF_A_FRAME})
    if len(cameras) < _MOST_CAMERAS:
        cameras[key] = camera
    return frame


@functools.cache
def declare_all() -> tuple[StandIn, ...]:
    """On first use, since a stand-in imports torchrl."""
    return (
        StandIn(FIX, engine.Physics, wraps=("render",), is_reviewed=is_reviewed),
        StandIn(FIX, _CAMERA, "__init__", "render", "update", "_render_on_gl_thread", is_reviewed=is_reviewed),
    )


def _view(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of the camera, or ``None`` for an unusual call. A ``scene_callback`` may leave traces behind."""
    placed = dict(zip(_OF_THE_CAMERA, args, strict=False))
    named = {name: value for name, value in kwargs.items() if name not in _OF_A_FRAME}
    if len(placed) < len(args) or not named.keys() <= _OF_THE_CAMERA.keys() - placed.keys():
        return None
    view = _OF_THE_CAMERA | placed | named
    return view if all(isinstance(value, int | np.integer | str) for value in view.values()) else None


def _is_patched() -> bool:
    return engine.Camera is not _CAMERA or any(gate.replaced(gate.target) for gate in declare_all())


def _renew(camera: Any, physics: Any) -> None:
    """What building a camera takes from the simulation as it is now. The last frame is a view of its buffers."""
    camera._rgb_buffer, camera._depth_buffer = np.empty_like(camera._rgb_buffer), np.empty_like(camera._depth_buffer)
    if camera._render_camera.fixedcamid == _FREE:
        mujoco.mjv_defaultFreeCamera(physics.model.ptr, camera._render_camera.ptr)
    if (contexts := physics.contexts).mujoco is not None:
        with contexts.gl.make_current() as context:
            context.call(mujoco.mjr_setBuffer, mujoco.mjtFramebuffer.mjFB_OFFSCREEN, contexts.mujoco.ptr)
