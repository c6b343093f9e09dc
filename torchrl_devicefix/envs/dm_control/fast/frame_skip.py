"""Rendering only the frame that a step returns."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torchrl_devicefix.envs.dm_control.layers import is_pixel_wrapper, layers

# These never look at the pixels. Any other wrapper might, to pool frames for one.
_BLIND = tuple(f"dm_control.suite.wrappers.{name}" for name in ("pixels", "action_noise", "action_scale"))


def pixel_wrappers(env: Any) -> list[Any]:
    """The layers of ``env`` whose skipped frames nobody sees."""
    outer = itertools.takewhile(lambda layer: type(layer).__module__ in _BLIND, layers(env))
    return [layer for layer in outer if is_pixel_wrapper(layer) and not layer._render_kwargs.get("scene_callback")]


@contextlib.contextmanager
def rendering_last_of(frames: int, wrappers: list[Any]) -> Iterator[None]:
    """Have ``wrappers`` render only their step number ``frames``, or one that ends the episode sooner."""
    wrappers = [wrapper for wrapper in wrappers if "_add_pixel_observation" not in vars(wrapper)]
    for wrapper in wrappers:
        wrapper._add_pixel_observation = _LastFrameOnly(wrapper._add_pixel_observation, frames)
    try:
        yield
    finally:
        for wrapper in wrappers:
            del wrapper._add_pixel_observation


class _LastFrameOnly:
    def __init__(self, add_pixels: Any, frames: int) -> None:
        self._add_pixels, self._left = add_pixels, frames

    def __call__(self, time_step: Any) -> Any:
        self._left -= 1
        return self._add_pixels(time_step) if self._left <= 0 or time_step.last() else time_step
