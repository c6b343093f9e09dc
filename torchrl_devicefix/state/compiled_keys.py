"""``torch.compile`` wraps a module, which adds one part to the name of everything in it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

WRAPPED = "_orig_mod"


def plain_name(name: str) -> str:
    """The name as it would be if nothing were compiled."""
    return ".".join([part for part in name.split(".") if part != WRAPPED])


def renames(given: Iterable[Any], own: Iterable[str]) -> dict[str, str]:
    """For each given name that differs from one of ``own`` only in what is compiled, that one."""
    names = dict.fromkeys(own)
    by_plain_name = {plain_name(name): name for name in names}
    strangers = (name for name in given if isinstance(name, str) and name not in names)
    return {name: by_plain_name[plain_name(name)] for name in strangers if plain_name(name) in by_plain_name}


def is_compiled_anywhere(names: Iterable[Any]) -> bool:
    return any(isinstance(name, str) and WRAPPED in name for name in names)


def fitted(state: Any, module: nn.Module) -> Any:
    """A state dict under the names that ``module`` has for its entries. The given one is not changed."""
    if not isinstance(state, Mapping):
        return state
    paths = [path for path, _ in module.named_modules(remove_duplicate=False)]
    if not is_compiled_anywhere((*state, *paths, *(name for name, _ in module.named_parameters()))):
        return state
    names = renames(state, module.state_dict(keep_vars=True))
    # What a load creates, such as a loss's value estimator, has no name to match yet.
    names |= {key: plain_name(key) for key in state if key not in names and _is_only_wrapped_there(key, paths)}
    result: Any = OrderedDict((key, value) for key, value in state.items() if key not in names)
    result.update((new, state[old]) for old, new in names.items())
    if (metadata := getattr(state, "_metadata", None)) is not None:
        # A wrapper comes before its module, whose entry is the one that counts.
        by_plain_name = {plain_name(path): entry for path, entry in metadata.items()}
        result._metadata = copy.copy(metadata)
        result._metadata.update({p: by_plain_name[plain_name(p)] for p in paths if plain_name(p) in by_plain_name})
    return result


def _is_only_wrapped_there(key: Any, paths: list[str]) -> bool:
    return isinstance(key, str) and key.startswith(f"{WRAPPED}.") and WRAPPED not in paths
