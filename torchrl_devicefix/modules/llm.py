"""Apart from ``attributes``, because torchrl imports its language models only on demand."""

from __future__ import annotations

from typing import Any

from torchrl.modules.llm import TransformersWrapper

from torchrl_devicefix.modules.moves import Move, move_device
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "modules.llm_device",
    "A moved TransformersWrapper goes on sending its inputs to the device that it was built with.",
    remedy="It sends them to where it is.",
    after="torchrl.modules.llm",
)


class _TransformersDevice(TransformersWrapper):
    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Move, *args: Any, **kwargs: Any) -> Any:
        result = upstream(fn, *args, **kwargs)
        move_device(self, fn, "_device")
        return result
