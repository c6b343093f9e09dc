"""Hydra builds a new network for each ``${actor}``. This finds the one that is being trained."""

from __future__ import annotations

import functools
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.trainers import Trainer

from torchrl_devicefix.swap.steering import frames_of

# The arguments by which losses, trainers and collectors are given their policy.
_POLICY_ARGUMENTS = ("actor_network", "value_network", "local_value_network", "policy_prior", "policy")


def copies_made_by_hydra(policy: object) -> list[str]:
    """The arguments of the recorder now being built that Hydra has filled with a copy of something in training.

    A policy with a config of its own, such as a fixed baseline, is not a copy.
    """
    node = _recorder_config()
    if node is None:
        node = _partial_recorder_config(policy)
    if node is None:
        return []
    copies = ["statistics_from"] if _built_parts(node, "statistics_from") else []
    given = _built_parts(node, "policy_exploration")
    trained = [
        parts
        for holder in _nodes(node._get_root())
        for name in set(_POLICY_ARGUMENTS).intersection(holder)
        if _plain(holder) not in given
        if (parts := _built_parts(holder, name))
    ]
    # A config that names no trained policy leaves the loss to the script. The architecture must then decide alone.
    if given and (not trained or any(parts[0] in given or given[0] in parts for parts in trained)):
        copies.append("policy_exploration")
    return copies


def weights_checksum(policy: object) -> int | None:
    """It shows whether the script has set them. A move to another device leaves it as it is."""
    if not isinstance(policy, nn.Module):
        return None
    tensors = (own for own in (*policy.parameters(), *policy.buffers()) if not (is_lazy(own) or own.is_meta))
    return zlib.crc32(b"".join(own.detach().cpu().float().numpy().tobytes() for own in tensors))


def trained_policy(copy: nn.Module, trainer: Trainer) -> nn.Module:
    """The network in training of which ``copy`` is a twin, or ``copy`` with such twins among its parts replaced."""
    candidates = list(_networks_in_training(trainer))
    policy = _substitute(copy, candidates)
    own = {id(parameter) for parameter in policy.parameters()}
    if own and own.isdisjoint(id(parameter) for network in candidates for parameter in network.parameters()):
        warnings.warn(
            "The recorder's policy was built by Hydra as a separate network, and the trainer has none like it. "
            "Evaluation will not show the progress of training.",
            stacklevel=2,
        )
    return policy


def _recorder_config() -> Any:
    for value in _callers_variables("hydra._internal.instantiate"):
        if _is_config(value):  # the innermost node is the one being built
            return value if "policy_exploration" in value else None
    return None


def _partial_recorder_config(policy: object) -> Any:
    """Hydra has returned by the time that a ``_partial_`` is called. It knows its key, and a caller has the config."""
    partials = (value for value in _callers_variables("hydra.") if isinstance(value, functools.partial))
    partial = next(partials, None)
    if partial is None or policy is None or partial.keywords.get("policy_exploration") is not policy:
        return None
    from omegaconf import OmegaConf

    key = getattr(partial, "_hydra_full_key", "")
    for config in filter(_is_config, _callers_variables()):
        node = OmegaConf.select(config._get_root(), key, throw_on_resolution_failure=False)
        if _is_config(node) and "_target_" in node:
            return node
    warnings.warn(
        "The recorder comes from a Hydra `_partial_` whose config is out of reach. If its policy is `${actor}`, it is "
        "an untrained copy; pass the trained one as policy_exploration=.",
        stacklevel=2,
    )
    return None


def _callers_variables(module_prefix: str = "") -> Iterator[Any]:
    for frame in frames_of():
        if frame.f_globals.get("__name__", "").startswith(module_prefix):
            yield from list(frame.f_locals.values())


def _is_config(value: object) -> bool:
    return type(value).__name__ == "DictConfig"


def _nodes(config: Any) -> Iterator[Any]:
    """The mappings in a config. References are not followed, since a resolver may fail or do something."""
    from omegaconf import OmegaConf

    if OmegaConf.is_dict(config):
        yield config
    for key in config if OmegaConf.is_dict(config) else range(len(config)):
        unset = OmegaConf.is_interpolation(config, key) or OmegaConf.is_missing(config, key)
        if not unset and OmegaConf.is_config(config[key]):
            yield from _nodes(config[key])


def _plain(node: Any, key: str | None = None) -> Any:
    """A node, or its entry, as resolved dicts and lists. ``None`` for a single value or one that does not resolve."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = node if key is None else node.get(key)
        return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else None
    except OmegaConfBaseException:
        return None


def _built_parts(node: Any, key: str) -> list[dict[str, Any]]:
    """The configs of the objects that Hydra builds for ``node[key]``, the outermost first."""
    parts, pending = [], [_plain(node, key)]
    while pending:
        tree = pending.pop()
        if isinstance(tree, dict) and "_target_" in tree:
            parts.append(tree)
        if isinstance(tree, dict | list):
            pending += tree.values() if isinstance(tree, dict) else tree
    return parts


def _networks_in_training(trainer: Trainer) -> Iterator[nn.Module]:
    """The loss's policy first. The collector's is last, since it may lag behind."""
    for name in _POLICY_ARGUMENTS:
        if isinstance(network := getattr(trainer.loss_module, name, None), nn.Module):
            yield network
    for network in (trainer.loss_module, getattr(trainer.collector, "policy", None)):
        if isinstance(network, nn.Module):
            yield network


def _substitute(module: nn.Module, candidates: list[nn.Module]) -> nn.Module:
    if next(module.parameters(), None) is None:
        return module
    for network in candidates:
        twins = [part for part in network.modules() if _same_architecture(module, part)]
        if len(twins) == 1:
            return twins[0]
    for name, child in list(module.named_children()):
        # Going below the tensordict modules would pair layers that merely have the same size.
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or hasattr(child, "in_keys"):
            module.add_module(name, _substitute(child, candidates))
    return module


def _same_architecture(one: nn.Module, other: nn.Module) -> bool:
    if _outline(one) != _outline(other):
        return False
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(is_lazy(a) or is_lazy(b) or a.shape == b.shape for a, b in pairs)


def _outline(root: nn.Module) -> list[object]:
    layers = [
        (name, getattr(type(module), "cls_to_become", None) or type(module), getattr(module, "in_keys", None))
        for name, module in root.named_modules()
    ]
    return [*layers, *dict(root.named_parameters())]
