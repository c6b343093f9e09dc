"""``copy_env_state``: give an evaluation env the statistics that training has learned."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torchrl.envs import AsyncEnvPool, EnvBase, EnvCreator, TransformedEnv

from torchrl_devicefix.evaluation.statistics.gym_normalisers import read_moments
from torchrl_devicefix.evaluation.statistics.learned import Learned, LocAndScale, Running, read_learned
from torchrl_devicefix.evaluation.streams import streams_left_alone
from torchrl_devicefix.state.parent_env import flatten
from torchrl_devicefix.workers.calls import call_in_workers, worker_count
from torchrl_devicefix.workers.interruption import between_batches
from torchrl_devicefix.workers.nesting import batched_base, layers
from torchrl_devicefix.workers.side_requests import ask_workers

# The indices of the workers that lead to a transform, then its position among the transforms of that worker.
# Gymnasium's wrappers have negative positions.
Address = tuple[int, ...]


class Entry(NamedTuple):
    address: Address
    learned: Learned


# What the data of one innermost env passes through, first to last.
Chain = list[Entry]


def copy_env_state(source: Any, target: EnvBase, *, strict: bool = True) -> None:
    """Copy what the transforms of ``source`` have learned into those of ``target``.

    Transforms are matched by kind and keys, in order, however either side nests its transformed, serial and parallel
    envs. Statistics and weights are copied, onto the target's device. Frames of the current episode, counters and
    settings such as a reward scale are not. The statistics of several workers are pooled, unless the target has a
    worker for each.

    Args:
        source: An env, an ``EnvCreator`` or a collector.
        target: An env. A batched one is started if need be, and keeps the state until it is closed.
        strict: If ``False``, warn of a transform that has no counterpart instead of raising.

    Raises:
        ValueError: A transform has no counterpart, or its statistics do not fit it. Nothing has been copied then.
        TypeError: ``source`` or ``target`` is none of the above.
    """
    if not isinstance(target, EnvBase):
        raise TypeError(f"The target must be an env, but it is a {type(target).__name__}.")
    write_chains(read_source(source), target, strict)


def write_chains(sources: list[Chain], target: EnvBase, strict: bool = True) -> None:
    """The second half of ``copy_env_state``."""
    targets = read_env(target, keep_open=True)
    uses = Counter(entry.address for chain in targets for entry in chain)
    plan: dict[Address, Learned] = {}
    problems: list[str] = []
    remarks: list[str] = []
    paired = len(sources) == len(targets)
    together = [] if paired and max(uses.values(), default=1) == 1 else pooled(sources)
    for index, chain in enumerate(targets):
        offers = match(sources[index] if paired else together, chain, problems if strict else remarks, remarks)
        for_all = {entry.address: offer for offer, entry in match(together, chain, [], []) if uses[entry.address] > 1}
        for offer, entry in offers:
            learned = for_all.get(entry.address, offer).learned
            if not learned.values:
                remarks.append(f"the source's {learned} has no statistics yet")
            elif entry.address not in plan:
                try:
                    plan[entry.address] = learned.fitted_to(entry.learned)
                except ValueError as misfit:
                    problems.append(f"{learned} does not fit: {misfit}")
    if problems:
        raise ValueError(f"Cannot copy the env's state: {'; '.join(dict.fromkeys(problems))}.")
    if remarks:
        warnings.warn(f"Not all of the env's state is copied: {'; '.join(dict.fromkeys(remarks))}.", stacklevel=3)
    write_plan(target, plan)


def pooled(chains: list[Chain]) -> Chain:
    """The first chain, with what its counterparts in all the chains have learned together."""
    peers: dict[Address, dict[Address, Learned]] = {entry.address: {} for entry in chains[0]}
    for chain in chains:
        for peer, entry in match(chain, chains[0], [], []):
            if peer.learned.values:
                peers[entry.address][peer.address] = peer.learned
    together = []
    for address, learned in chains[0]:
        first, *others = list(peers[address].values()) or [learned]
        alike = all(map(first.same_values, others))
        together.append(Entry(address, first if alike else first.pooled_with(others)))
    return together


def match(source: Chain, target: Chain, unmatched: list[str], remarks: list[str]) -> list[tuple[Entry, Entry]]:
    """Pairs of the source's and the target's entries. What is left over is named in the two lists."""
    pairs = []
    offered, waiting = list(source), list(target)
    tests: tuple[Callable[[Learned, Learned], bool], ...] = (
        lambda a, b: (a.kind, a.keys, a.out_keys) == (b.kind, b.keys, b.out_keys),
        lambda a, b: a.covers(b),
    )
    for fits in tests:
        for entry in list(waiting):
            position = next((i for i, (_, learned) in enumerate(offered) if fits(learned, entry.learned)), None)
            if position is not None:
                pairs.append((offered.pop(position), entry))
                waiting = [other for other in waiting if other is not entry]
    unmatched += [f"the target has nothing to match the source's {x}" for _, x in offered if x.needed_keys is not None]
    for _, learned in waiting:
        depends_on_source = isinstance(learned, Running) or (isinstance(learned, LocAndScale) and not learned.values)
        (unmatched if depends_on_source else remarks).append(f"the source has nothing to match the target's {learned}")
    return pairs


def read_source(source: Any, only_normalisers: bool = False) -> list[Chain]:
    if isinstance(source, EnvBase):
        return read_env(source, False, only_normalisers)
    if isinstance(source, EnvCreator):
        with streams_left_alone(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "VecNorm wasn't initialized")
            env = source()  # it shares the statistics of all the creator's envs
            try:
                return read_env(env, False, only_normalisers)
            finally:
                env.close(raise_if_closed=False)
    if hasattr(type(source), "update_policy_weights_"):
        return _read_collector(source, only_normalisers)
    raise TypeError(f"The source must be an env, an EnvCreator or a collector, but it is a {type(source).__name__}.")


def transforms_of(env: EnvBase) -> list[Any]:
    wrappers = [layer for layer in layers(env) if isinstance(layer, TransformedEnv)]
    return [transform for wrapper in reversed(wrappers) for transform in flatten(wrapper.transform)]


def read_env(env: EnvBase, keep_open: bool = False, only_normalisers: bool = False) -> list[Chain]:
    found = enumerate(read_learned(transform, only_normalisers) for transform in transforms_of(env))
    own = [Entry((position,), learned) for position, learned in found if learned is not None]
    if any(isinstance(layer, AsyncEnvPool) for layer in layers(env)):
        raise TypeError("Cannot reach the envs of an AsyncEnvPool. Use an EnvCreator of one of them instead.")
    if (batched := batched_base(env)) is None:
        return [[Entry((~position,), learned) for position, learned in enumerate(read_moments(env))] + own]
    close_again = batched.is_closed and not keep_open  # which also closes the batched envs inside it
    with _as_found(batched) if close_again else contextlib.nullcontext():
        answers = call_in_workers(
            batched, read_env, [(keep_open or close_again, only_normalisers)] * batched.num_workers
        )
    return [chain + own for chain in _by_worker(answers)]


def _by_worker(answers: list[list[Chain]]) -> list[Chain]:
    return [
        [Entry((worker, *address), learned) for address, learned in chain]
        for worker, answer in enumerate(answers)
        for chain in answer
    ]


def write_plan(env: EnvBase, plan: dict[Address, Learned]) -> None:
    transforms = transforms_of(env)
    with torch.inference_mode(False), torch.no_grad():
        for address, learned in plan.items():
            if len(address) == 1:
                learned.write(transforms[address[0]] if address[0] >= 0 else env)
    if any(len(address) > 1 for address in plan) and (batched := batched_base(env)) is not None:
        parts = [
            {address[1:]: learned for address, learned in plan.items() if len(address) > 1 and address[0] == worker}
            for worker in range(batched.num_workers)
        ]
        call_in_workers(batched, write_plan, [(part,) for part in parts])


def _read_collector(collector: Any, only_normalisers: bool) -> list[Chain]:
    if worker_count(collector) is not None:
        return _by_worker(ask_workers(collector, _read_collector, only_normalisers))
    if not isinstance(env := getattr(collector, "env", None), EnvBase):
        raise TypeError(f"Cannot reach the envs of a {type(collector).__name__}. Pass its EnvCreator instead.")
    # Two threads cannot both talk to a batched env's workers.
    with contextlib.nullcontext() if batched_base(env) is None else between_batches(collector):
        return read_env(env, False, only_normalisers)


@contextlib.contextmanager
def _as_found(batched: EnvBase) -> Iterator[None]:
    """Close a batched env again that was started only to be read."""
    with streams_left_alone():
        try:
            yield
        finally:
            batched.close(raise_if_closed=False)
