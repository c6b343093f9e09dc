"""The modules that hold a transform, a spec, a plain tensor or the name of a device as an ordinary attribute."""

from __future__ import annotations

from typing import Any

import torchrl.modules as stock
from torch import nn
from torchrl.modules.models.exploration import gSDEModule
from torchrl.modules.models.multiagent import Mixer
from torchrl.modules.tensordict_module.controllers import LowLevelController
from torchrl.modules.tensordict_module.exploration import _OrnsteinUhlenbeckProcess
from torchrl.modules.vla import VLAWrapperBase

from torchrl_devicefix.modules.moves import Move, assigned_move, move_attributes, move_device
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "modules.attributes",
    "gSDE's transform and other modules' plain attributes stay behind in a move, and gSDE's `to` may drop it.",
    remedy="They follow their module.",
)
_HELD: dict[type, tuple[str, ...]] = {
    gSDEModule: ("transform",),
    LowLevelController: ("decision_spec",),
    _OrnsteinUhlenbeckProcess: ("x0",),
    stock.PUCTScore: ("c",),
    stock.UCBScore: ("c",),
    stock.RBFController: ("max_action",),
    stock.TransformerModule: ("_kv_cache", "_positions"),
}
# Where a module sends its inputs, or would make a tensor.
_DEVICES: dict[type, str] = {
    Mixer: "device",
    stock.ValueNorm: "_device",
    VLAWrapperBase: "device",
}


def _move(module: Any, fn: Move) -> None:
    move_attributes(module, fn, *(name for cls, names in _HELD.items() if isinstance(module, cls) for name in names))
    for primer in vars(module).get("_primer_templates", ()):  # a LowLevelController's, in a plain list
        move_attributes(primer, fn, "primers", "default_value")
    for name in (name for cls, name in _DEVICES.items() if isinstance(module, cls)):
        move_device(module, fn, name)


def _apply(self: Any, upstream: Upstream, fn: Move, *args: Any, **kwargs: Any) -> Any:
    result = upstream(fn, *args, **kwargs)
    _move(self, fn)
    return result


def _load(self: Any, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
    move = assigned_move(self, state, prefix, metadata)
    upstream(state, prefix, metadata, *args, **kwargs)
    if move is not None:
        _move(self, move)


for _holder in (*_HELD, *_DEVICES):
    type(_holder)(
        f"_{_holder.__name__}Attributes",
        (_holder,),
        {"__module__": __name__, "_apply": fix(FIX)(_apply), "_load_from_state_dict": fix(FIX)(_load)},
    )


class _StateDependentNoise(gSDEModule):
    @fix(FIX)
    def to(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        # Upstream takes one argument, changes the user's transform, and replaces a composed one with None.
        if "device_or_dtype" in kwargs:
            args = (kwargs.pop("device_or_dtype"), *args)
        return nn.Module.to(self, *args, **kwargs)
