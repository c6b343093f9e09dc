"""The statistics that one normaliser would have, had it seen the data of several."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Values = dict[str, Tensor]


class Averages(NamedTuple):
    """One key of a VecNormV2. ``var`` is the average of the squares, and the first ``dims`` dimensions count envs."""

    loc: Tensor
    var: Tensor
    samples: Tensor
    decay: float
    dims: int


def weight(decay: float, steps: int) -> float:
    """VecNormV2's averages start at zero. This is the share that the data has in them."""
    return 1.0 if decay == 1 else -math.expm1(steps * math.log(decay))


def sums(parts: Sequence[Values], same_data: bool) -> Values:
    """Of VecNorm."""
    return {name: _total([part[name] for part in parts]) / (len(parts) if same_data else 1) for name in parts[0]}


def averages(parts: Sequence[Averages], decay: float, same_data: bool) -> Values:
    """Of VecNormV2. Each part counts for as many samples as it still remembers."""
    first = parts[0]
    parts = [part for part in parts if part.samples.any()]
    if not parts:
        return {"_loc": first.loc, "_var": first.var, "_count": first.samples}
    counts = [int(part.samples.max()) for part in parts]
    count = max(counts) if same_data else sum(counts)
    locs, squares, total = [], [], 0.0
    for part, steps in zip(parts, counts, strict=True):
        share = weight(part.decay, steps)
        remembered = steps if part.decay == 1 else share / (1 - part.decay)
        frame = part.loc.shape[part.dims :]
        locs.append(part.loc.double().reshape(-1, *frame).sum(0) * remembered / share)
        squares.append(part.var.double().reshape(-1, *frame).sum(0) * remembered / share)
        total += remembered * part.loc.shape[: part.dims].numel()
    loc, var = (
        (_total(moments) * weight(decay, count) / total).to(first.loc.dtype).expand_as(first.loc)
        for moments in (locs, squares)
    )
    return {"_loc": loc, "_var": var, "_count": torch.full_like(first.samples, count)}


def loc_and_scale(parts: Sequence[Values]) -> Values:
    """Of ObservationNorm, which does not know how much data it has seen. The parts count alike."""
    means, squares = [], []
    for part in parts:
        loc, scale = torch.broadcast_tensors(part["loc"].double(), part["scale"].double())
        mean, std = (loc, scale) if part["standard_normal"] else (-loc / scale, 1 / scale)
        means.append(mean)
        squares.append(std**2 + mean**2)
    mean = _total(means) / len(parts)
    std = (_total(squares) / len(parts) - mean**2).sqrt()
    first = parts[0]
    loc, scale = (mean, std) if first["standard_normal"] else (-mean / std, 1 / std)
    return {**first, "loc": loc.to(first["loc"].dtype), "scale": scale.to(first["scale"].dtype)}


def moments(parts: Sequence[Values]) -> Values:
    """Of Gymnasium's wrappers."""
    count = _total([part["count"] for part in parts])
    mean = _total([part["mean"].double() * part["count"] for part in parts]) / count
    var = _total([(part["var"] + (part["mean"] - mean) ** 2) * part["count"] for part in parts]) / count
    return {"mean": mean.to(parts[0]["mean"].dtype), "var": var.to(parts[0]["var"].dtype), "count": count}


def _total(tensors: Sequence[Tensor]) -> Tensor:
    if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
        raise ValueError(f"The workers' statistics have the shapes {sorted(shapes)}, and cannot be pooled.")
    return torch.stack(list(tensors)).sum(0)
