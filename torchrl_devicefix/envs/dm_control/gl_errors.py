"""The places where a DMControl env first needs OpenGL. Each back end fails in an obscure way of its own."""

from __future__ import annotations

from typing import Any

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.gl_advice import explaining_gl_failures
from torchrl_devicefix.swap import Upstream, fix

FIX = "dm_control.gl_errors"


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
