"""A policy with lazy layers has to have its shapes before a collector can copy it to another device."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn
from torchrl.envs.utils import ExplorationType, _make_compatible_policy, set_exploration_type


def shape_before_copying(policy: Any, env: Any, destination: torch.device | None, trusted: bool) -> None:
    """Run the policy once where it is, as the collector would if it made no copy."""
    if destination is None or not (lazy := _lazy_tensors(policy)):
        return
    tensors = [*policy.parameters(), *policy.buffers()]
    if any(tensor.is_meta for tensor in tensors) or all(tensor.device == destination for tensor in tensors):
        return
    run = _make_compatible_policy(policy, env.observation_spec, env=env, trust_policy=trusted)
    modes = {module: module.training for module in policy.modules()}
    try:
        for module in modes:  # a made-up observation must not reach running statistics
            module.training = False
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            run(env.fake_tensordict().to(lazy[0].device))
    except Exception as error:  # a head may refuse that observation after the layers have seen it
        if _lazy_tensors(policy):
            raise RuntimeError(
                f"The policy has lazy layers, so it cannot be copied to {destination} before it has run, and it failed "
                "on the env's fake_tensordict(). Run it once on real data first."
            ) from error
    finally:
        for module, mode in modes.items():
            module.training = mode


def _lazy_tensors(policy: Any) -> list[torch.Tensor]:
    if not isinstance(policy, nn.Module):
        return []
    return list(filter(nn.parameter.is_lazy, itertools.chain(policy.parameters(), policy.buffers())))
