"""Transforms that run a reference model keep it together with their coefficient and their inputs."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.envs.llm.transforms import kl as stock

from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "kl.move",
    "KLRewardTransform's reference model, coefficient and inputs end up on different devices.",
    remedy="All three stay together.",
    after="torchrl.envs.llm",
)
COMPOSE = Fix(
    "kl.compose",
    "A KLRewardTransform cannot be put in a Compose, or be called, before it has an env.",
    remedy="It can, and reads the tokens until an env says otherwise.",
    after="torchrl.envs.llm",
)


def _apply(self: Any, upstream: Upstream, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Upstream updates the input device in ``to`` only, which ``cpu``, ``cuda`` and a parent module bypass."""
    result = upstream(fn, *args, **kwargs)
    if (device := vars(self).get("_io_device")) is not None:
        probe = torch.empty(0, dtype=torch.uint8, device=device)
        vars(self)["_io_device"] = fn(probe).device
    return result


def _step(self: Any, upstream: Upstream, tensordict: Any, next_tensordict: Any) -> Any:
    """Run the step where the model is, and return its results to where the data came from."""
    is_reward = isinstance(self, stock.KLRewardTransform)
    device = weights_device(self.ref_model if is_reward else self.model) or vars(self).get("_io_device")
    if device is None:
        return upstream(tensordict, next_tensordict)
    if is_reward and self.coef.device != device and not self.coef.is_meta:  # the model was moved by itself
        self._buffers["coef"] = self.coef.to(device)
    origin = _data_device(next_tensordict) or _data_device(tensordict)
    io_device = vars(self).get("_io_device")
    if origin is None or (origin == device and io_device is None):
        return upstream(tensordict, next_tensordict)
    vars(self)["_io_device"] = device
    try:
        result = upstream(tensordict, next_tensordict)
    finally:
        if io_device is None:
            vars(self)["_io_device"] = None
    if result is next_tensordict:
        return result
    # Upstream has written into a copy. The inputs are here already, so only the outputs travel back.
    outputs = result.select(*self.out_keys, strict=False).to(origin, non_blocking=False)
    return next_tensordict.update(outputs.clear_device_() if next_tensordict.device is None else outputs)


def _data_device(tensordict: Any) -> torch.device | None:
    if tensordict.device is not None:
        return tensordict.device
    members = getattr(tensordict, "tensordicts", None)  # a lazy stack of ragged sequences
    leaves = (members[0] if members else tensordict).values(True, True)
    return next((leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)), None)


class KLRewardTransform(stock.KLRewardTransform):
    _apply = fix(FIX)(_apply)
    _step = fix(FIX)(_step)

    @fix(COMPOSE)
    def action_key(self, upstream: Upstream) -> Any:
        return ("tokens", "full") if self.parent is None else upstream()  # its model takes nothing else

    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        upstream(*args, **kwargs)
        device = vars(self).get("_io_device") or weights_device(self.ref_model, or_first=True)
        if device is not None and device.type != "meta":
            self._buffers["coef"] = self.coef.to(device)

    @fix(FIX)
    def _load_from_state_dict(
        self, upstream: Upstream, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        upstream(state, prefix, metadata, *args)
        if metadata.get("assign_to_params_buffers") and prefix + "coef" in state and vars(self).get("_io_device"):
            self._io_device = self.coef.device


class RetrieveLogProb(stock.RetrieveLogProb):
    _apply = fix(FIX)(_apply)
    _step = fix(FIX)(_step)
