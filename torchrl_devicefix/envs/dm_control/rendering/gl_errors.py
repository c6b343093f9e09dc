"""The places where a DMControl env first needs OpenGL. Each back end fails in an obscure way of its own."""

from __future__ import annotations

from typing import Any

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.rendering.gl_advice import explaining_gl_failures
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "dm_control.gl_errors",
    "A missing OpenGL back end gives an error that does not say what to do.",
    remedy="The error says what to install or set.",
    during_import="envs.dm_control.rendering.gl_advice:explaining_gl_failures",
)


class _GLErrors(stock.DMControlWrapper):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        with explaining_gl_failures():
            upstream(*args, **kwargs)

    @fix(FIX)
    def _build_env(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        with explaining_gl_failures():  # a rebuild
            return upstream(*args, **kwargs)

    @fix(FIX)
    def _reset(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        with explaining_gl_failures():  # quadruped-escape, and an env that was unpickled on another machine
            return upstream(*args, **kwargs)
