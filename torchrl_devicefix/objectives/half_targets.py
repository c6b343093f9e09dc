"""A soft update of a half-precision target is summed in float32, since a step is smaller than the target's rounding.

The loss keeps the sums, as a dict of tensors. An element of one counts only while it rounds to the target's, so
whatever else writes to a target is obeyed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torchrl.objectives as stock

from torchrl_devicefix.objectives.lazy import fill_waiting_targets
from torchrl_devicefix.objectives.target_buffers import CARRIED
from torchrl_devicefix.objectives.target_leaves import LAZY, recall, remember, selected_keys, tensors_at
from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.compiled_keys import plain_name
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "losses.half_targets",
    "SoftUpdate never moves a bfloat16 or float16 target, because each step is rounded away.",
    remedy="The steps are summed in float32, and the sums are saved with the loss and with the updater.",
)
_SUMS = "_float32_targets"
_METADATA_KEY = "torchrl_devicefix.targets"
_HALF = (torch.bfloat16, torch.float16)


class MixesInFloat32(stock.SoftUpdate):
    @fix(FIX)
    def step(self: Any, upstream: Upstream) -> None:
        if not (halves := _half_targets(self)):
            return upstream()
        changed_results(FIX)
        sums = [_sum_for(self.loss_module, path, target) for path, _, target in halves]
        upstream()
        with torch.no_grad():
            torch._foreach_lerp_(sums, [source.float() for _, source, _ in halves], 1 - self.eps)
            for total, (_, source, target) in zip(sums, halves, strict=True):
                if not source.requires_grad:  # it may be a mask, and infinities have no mean
                    total.copy_(torch.where(total.isnan(), source, total))
                target.data.copy_(total)

    @fix(FIX)
    def state_dict(self: Any, upstream: Upstream) -> dict[str, Any]:
        state = upstream()
        if sums := {path: _sum_for(self.loss_module, path, target).clone() for path, _, target in _half_targets(self)}:
            state[envelope.KEY] = envelope.stamp(targets=sums)
        return state

    @fix(FIX)
    def load_state_dict(self: Any, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        sums = envelope.checked(state_dict[envelope.KEY], "updater", "targets") if envelope.KEY in state_dict else {}
        if not isinstance(sums, Mapping) or not all(map(torch.is_tensor, sums.values())):
            raise ValueError("The updater's state is damaged: its 'targets' must be a dict of tensors.")
        upstream(state_dict)
        _load_sums(self.loss_module, sums)


class KeepsPreciseTargets(stock.LossModule):
    @fix(FIX)
    def _save_to_state_dict(self, upstream: Upstream, destination: Any, prefix: str, keep_vars: bool) -> None:
        upstream(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1])
        if metadata is not None and (sums := vars(self).get(_SUMS)):
            metadata[_METADATA_KEY] = envelope.stamp(targets={path: total.clone() for path, total in sums.items()})

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        upstream(state, prefix, metadata, *args)
        if "version" in metadata:  # otherwise the state has lost its metadata, and the updater's may hold the sums
            _load_sums(self, envelope.note(metadata, _METADATA_KEY).get("targets", {}))

    @fix(FIX)
    def _apply(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        result = upstream(*args, **kwargs)
        if sums := vars(self).pop(_SUMS, None):
            targets = {plain_name(path): target for path, target in self.named_buffers(remove_duplicate=False)}
            vars(self)[_SUMS] = {
                path: total.to(targets[path].device)
                for path, total in sums.items()
                if path in targets and targets[path].dtype in _HALF and not targets[path].is_meta
            }
        return result


def _half_targets(updater: Any) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """The path, the source and the target of each. A subclass's own rule is left to it."""
    if not updater.initialized or type(updater)._step is not stock.SoftUpdate._step:
        return []
    is_eager = not torch.compiler.is_compiling()
    if is_eager:
        if (known := recall(updater, FIX.name)) is not None:
            return known
        fill_waiting_targets(updater.loss_module)
    halves = []
    for name, key in (*selected_keys(updater), *getattr(updater, CARRIED, ())):
        source, target = tensors_at(updater.loss_module, name, key)
        has_values = not isinstance(source, LAZY) and not source.is_meta
        if target.dtype in _HALF and has_values and source.layout == torch.strided and source.shape == target.shape:
            halves.append((plain_name(".".join((f"target_{name}", *key))), source, target))
    if is_eager:
        remember(updater, FIX.name, halves)
    return halves


def _sum_for(loss: Any, path: str, target: torch.Tensor) -> torch.Tensor:
    """It is changed in place from then on, as a CUDA graph needs."""
    if not hasattr(loss, _SUMS):
        setattr(loss, _SUMS, {})
    sums = getattr(loss, _SUMS)
    if path not in sums or sums[path].shape != target.shape:
        sums[path] = target.float()
    elif sums[path].device != target.device:
        sums[path] = sums[path].to(target.device)
    total = sums[path]
    return total.data.copy_(torch.where(total.to(target.dtype) == target, total, target))


def _load_sums(loss: Any, saved: Mapping[str, torch.Tensor]) -> None:
    held = vars(loss).pop(_SUMS, {})
    # NaN rounds to no target, so a sum that was not saved starts again from its target.
    sums = {path: total.data.fill_(torch.nan) for path, total in held.items()}
    for path, total in saved.items():
        fits = path in sums and sums[path].shape == total.shape
        sums[path] = sums[path].copy_(total) if fits else total.to(torch.float32, copy=True)
    if sums:
        vars(loss)[_SUMS] = sums
