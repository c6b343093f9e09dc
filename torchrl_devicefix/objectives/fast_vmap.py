"""An ensemble runs under torch's vmap, without its search through arguments and results that are just tensordicts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictParams
from torch import Tensor
from torch._C._functorch import _add_batch_dim, _remove_batch_dim, _vmap_decrement_nesting, _vmap_increment_nesting
from torch._functorch import vmap as functorch
from torch.compiler import is_compiling

from torchrl_devicefix.objectives.closures import variables_of
from torchrl_devicefix.objectives.looping import MAPPING_MODULES
from torchrl_devicefix.objectives.plain import assembled
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function
from torchrl_devicefix.swap.overrides import overrides_of

FIX = Fix(
    "losses.fast_vmap",
    "Much of an ensemble's call on a small batch goes to taking its arguments apart and putting them together.",
    remedy="They enter and leave vmap directly.",
    not_needed="swap.needs:older_tensordict",
)
_BATCHING = StandIn(FIX, TensorDict, "_add_batch_dim", "_maybe_remove_batch_dim")


@fix_function(FIX, "_vmap_func", *MAPPING_MODULES)
def _map_directly(upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    general = upstream(*args, **kwargs)
    if is_compiling() or getattr(general, "__globals__", {}).get("vmap_impl") is not functorch.vmap_impl:
        return general
    return _direct(general, **variables_of(general))


def _direct(general: Any, func: Any, in_dims: Any, out_dims: Any, randomness: str, chunk_size: Any) -> Any:
    """The result closes over the same names as torch's function, by which a loss is copied and pickled."""

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        is_usual = not kwargs and len(args) == 2 and out_dims == 0 and chunk_size is None
        if is_compiling() or not is_usual or not _is_plain(in_dims, *args):
            return general(*args, **kwargs)
        return _run(func, in_dims != (None, 0), randomness, *args)

    return mapped


def _is_plain(in_dims: Any, data: Any, params: Any) -> bool:
    if type(data) is not TensorDict or type(params) not in (TensorDict, TensorDictParams):
        return False
    members = tuple(params.batch_size)[:1]
    fits = in_dims == (None, 0) or (in_dims in (0, (0, 0)) and tuple(data._batch_size)[:1] == members)
    return bool(members) and fits and overrides_of[FIX.name][0].live and _BATCHING.holds(data)


def _run(func: Callable[..., Any], maps_data: bool, randomness: str, data: Any, params: Any) -> Any:
    functorch.lazy_load_decompositions()
    params = params._param_td if type(params) is TensorDictParams else params
    count = params.batch_size[0]
    level = _vmap_increment_nesting(count, randomness)
    try:
        result = func(_entered(data, level) if maps_data else data.clone(False), _entered(params, level))
        if type(result) is TensorDict:
            return _left(result, level, count)
        return functorch._unwrap_batched(result, 0, level, count, func)
    finally:
        _vmap_decrement_nesting()


def _entered(rows: Any, level: int) -> Any:
    if not _is_simple(rows):
        return rows._add_batch_dim(in_dim=0, vmap_level=level)
    entries = {}
    for key, value in rows._tensordict.items():
        entries[key] = _entered(value, level) if type(value) is TensorDict else _add_batch_dim(value, 0, level)
    return assembled(entries, rows._batch_size[1:])


def _left(rows: Any, level: int, count: int) -> Any:
    if not _is_simple(rows):
        return rows._maybe_remove_batch_dim("decorated_module", vmap_level=level, batch_size=count, out_dim=0)
    entries = {}
    for key, value in rows._tensordict.items():
        is_nested = type(value) is TensorDict
        entries[key] = _left(value, level, count) if is_nested else _remove_batch_dim(value, level, count, 0)
    return assembled(entries, torch.Size((count, *rows._batch_size)))


_SIMPLE = frozenset({TensorDict, Tensor, torch.nn.Parameter})


def _is_simple(rows: Any) -> bool:
    """A locked tensordict keeps its batched twin, which is quicker still."""
    if type(rows) is not TensorDict or rows._is_locked or rows._td_dim_names:
        return False
    return _SIMPLE.issuperset(map(type, rows._tensordict.values()))
