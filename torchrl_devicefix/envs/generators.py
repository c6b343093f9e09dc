"""torchrl's own envs draw on their device from a generator of their own, which has to follow them."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torchrl.envs import FinancialRegimeEnv, PendulumEnv

from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "envs.generator",
    "PendulumEnv and FinancialRegimeEnv leave their random generator behind on a move, and then cannot reset.",
    remedy="They get a generator on the new device, seeded from the old one.",
)


def _to(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    result = upstream(*args, **kwargs)
    old, device = self.rng, self.device
    if old is not None and device is not None and device.type not in (old.device.type, "meta"):
        with contextlib.suppress(NotImplementedError):  # a back end without generators takes the host's
            self.rng = torch.Generator(device).manual_seed(_seed_to_go_on_with(old))
    return result


def _seed_to_go_on_with(generator: torch.Generator) -> int:
    """A state does not cross device types. The first seed serves only while it would replay nothing."""
    unused = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    if torch.equal(unused.get_state(), generator.get_state()):
        return generator.initial_seed()
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


class PendulumGenerator(PendulumEnv):
    to = fix(FIX)(_to)


class FinancialRegimeGenerator(FinancialRegimeEnv):
    to = fix(FIX)(_to)
