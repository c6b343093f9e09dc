"""DoubleToFloat on top of a DMControl env that gives float32 already, as it does on a device without float64."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torchrl.envs
from torchrl.data import Composite

from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "dm_control.double_to_float",
    "DoubleToFloat refuses keys that the env gives in float32 already.",
    remedy="It passes them through.",
    after="torchrl.envs.libs.dm_control",
)


class _DoubleToFloat(torchrl.envs.DTypeCastTransform):
    @fix(FIX)
    def transform_output_spec(self, upstream: Upstream, output_spec: Composite) -> Composite:
        with _passing_float32(self, "_in_keys", "_out_keys", output_spec):
            return upstream(output_spec)

    @fix(FIX)
    def transform_input_spec(self, upstream: Upstream, input_spec: Composite) -> Composite:
        with _passing_float32(self, "_in_keys_inv", "_out_keys_inv", input_spec) as nothing_to_cast:
            self.__dict__.pop("_env_takes_float32", None)
            if nothing_to_cast:
                self.__dict__["_env_takes_float32"] = True
            return upstream(input_spec)

    @fix(FIX)
    def _inv_apply_transform(self, upstream: Upstream, state: torch.Tensor) -> torch.Tensor:
        return state if "_env_takes_float32" in self.__dict__ else upstream(state)


@contextlib.contextmanager
def _passing_float32(transform: Any, ins: str, outs: str, specs: Composite) -> Iterator[bool]:
    """Hide from upstream, which refuses them, the keys that are float32 already. Yield whether all are."""
    in_keys = transform.__dict__.get(ins) or []
    out_keys = transform.__dict__.get(outs) or in_keys
    groups = [group for group in specs.values() if isinstance(group, Composite)]
    ready = {key: group for key in in_keys for group in groups if _is_float32(group.get(key, None))}
    if not ready or (transform.dtype_in, transform.dtype_out) != (torch.float64, torch.float32):
        yield False
        return
    pairs = list(zip(in_keys, out_keys, strict=True))
    for in_key, out_key in pairs:
        if in_key in ready and out_key != in_key:
            ready[in_key][out_key] = ready[in_key][in_key].clone()
    to_cast = [pair for pair in pairs if pair[0] not in ready]
    transform.__dict__.update({ins: [pair[0] for pair in to_cast], outs: [pair[1] for pair in to_cast]})
    try:
        yield not to_cast
    finally:
        transform.__dict__.update({ins: in_keys, outs: list(out_keys)})


def _is_float32(spec: Any) -> bool:
    return spec is not None and spec.dtype is torch.float32
