"""Running normalisers take the statistics of training, unless the user has frozen them. So does any that has none."""

from __future__ import annotations

import warnings

from torchrl.envs import AsyncEnvPool, EnvBase

from torchrl_devicefix.evaluation.statistics.copying import Address, Chain, match, pooled, read_env, write_plan
from torchrl_devicefix.evaluation.statistics.learned import Learned
from torchrl_devicefix.workers.nesting import layers

# On the env: the addresses of the transforms whose statistics are training's.
BORROWED = "_borrowed_statistics"


def borrowers(env: EnvBase) -> list[Chain]:
    """The env's normalisers, or none if none of them takes training's."""
    if any(isinstance(layer, AsyncEnvPool) for layer in layers(env)):
        return []
    chains = read_env(env, keep_open=True, only_normalisers=True)
    return chains if any(_borrows(env, *entry) for chain in chains for entry in chain) else []


def lend(training: list[Chain], env: EnvBase, chains: list[Chain]) -> None:
    """Write into those of the env's ``chains`` that borrow. One that training has nothing for stays as it is."""
    plan: dict[Address, Learned] = {}
    offers = pooled(training)
    for chain in chains:
        for (_, learned), (address, own) in match(offers, chain, [], []):
            if address not in plan and learned.values and _borrows(env, address, own):
                try:
                    plan[address] = learned.fitted_to(own)
                except ValueError as misfit:
                    warnings.warn(f"The evaluation cannot take training's {learned}: {misfit}.", stacklevel=2)
    write_plan(env, plan)
    vars(env)[BORROWED] = sorted({*vars(env).get(BORROWED, ()), *plan})


def _borrows(env: EnvBase, address: Address, learned: Learned) -> bool:
    return learned.follows_training or address in vars(env).get(BORROWED, ())
