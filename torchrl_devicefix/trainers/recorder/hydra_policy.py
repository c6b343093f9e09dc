"""Hydra builds a new network for each ``${actor}``. This finds the one that is being trained."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.trainers import Trainer

# The arguments by which losses, trainers and collectors are given their policy.
_POLICY_ARGUMENTS = ("actor_network", "value_network", "local_value_network", "policy_prior", "policy")


def hydra_is_building_a_copy() -> bool:
    """Whether Hydra is building this recorder now, with a policy made from the config of the trained one.

    A policy with a config of its own, such as a fixed baseline, is not a copy.
    """
    node = _recorder_config()
    if node is None:
        return False
    from omegaconf import OmegaConf

    given = list(_mappings(OmegaConf.to_container(node)["policy_exploration"]))  # type: ignore[index,call-overload]
    trained = [
        part
        for mapping in _mappings(OmegaConf.to_container(node._get_root()))
        if not any(mapping == own for own in given)
        for name in _POLICY_ARGUMENTS
        for part in _mappings(_resolved(node, mapping.get(name)))
    ]
    # A config that names no trained policy leaves the loss to the script. The architecture must then decide alone.
    return bool(given) and (not trained or any(part in trained for part in given if "_target_" in part))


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
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("hydra._internal.instantiate"):
            for value in frame.f_locals.values():
                if type(value).__name__ == "DictConfig":  # the innermost node is the one being built
                    return value if "policy_exploration" in value else None
        frame = frame.f_back
    return None


def _resolved(node: Any, value: Any) -> Any:
    """Hydra resolves only the part of the config that it builds, so references elsewhere are still text."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if not (isinstance(value, str) and value.startswith("${") and value.endswith("}")):
        return value
    try:
        target = OmegaConf.select(node._get_root(), value[2:-1])
        return OmegaConf.to_container(target, resolve=True) if OmegaConf.is_config(target) else None
    except OmegaConfBaseException:
        return None


def _mappings(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _mappings(child)


def _networks_in_training(trainer: Trainer) -> Iterator[nn.Module]:
    """The loss's policy first. The collector's copy is last, since it may lag behind."""
    for name in _POLICY_ARGUMENTS:
        if isinstance(network := getattr(trainer.loss_module, name, None), nn.Module):
            yield network
    if isinstance(network := getattr(trainer.collector, "policy", None), nn.Module):
        yield network


def _substitute(module: nn.Module, candidates: list[nn.Module]) -> nn.Module:
    if next(module.parameters(), None) is None:
        return module
    for network in candidates:
        twins = [part for part in network.modules() if _same_architecture(module, part)]
        if len(twins) == 1:
            return twins[0]
    # Going below the tensordict modules would pair layers that merely have the same size.
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or hasattr(module, "in_keys"):
        for name, child in list(module.named_children()):
            module.add_module(name, _substitute(child, candidates))
    return module


def _same_architecture(one: nn.Module, other: nn.Module) -> bool:
    if _outline(one) != _outline(other):
        return False
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(is_lazy(a) or is_lazy(b) or a.shape == b.shape for a, b in pairs)


def _outline(root: nn.Module) -> list[object]:
    layers = [
        (name, getattr(module, "cls_to_become", None) or type(module), getattr(module, "in_keys", None))
        for name, module in root.named_modules()
    ]
    return [*layers, *dict(root.named_parameters())]
