"""``copy_env_state``: give an evaluation env the statistics that training has learned."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torchrl.envs import AsyncEnvPool, EnvBase, EnvCreator, TransformedEnv

from torchrl_devicefix.state.parent_env import flatten
from torchrl_devicefix.state.statistics.learned import Learned, LocAndScale, Running, read_learned
from torchrl_devicefix.state.streams import process_state_kept
from torchrl_devicefix.workers.calls import call_in_workers, worker_count
from torchrl_devicefix.workers.interruption import between_batches, restart_workers
from torchrl_devicefix.workers.nesting import batched_base, layers

# The indices of the workers that lead to a transform, then its position among the transforms of that worker.
Address = tuple[int, ...]


class _Entry(NamedTuple):
    address: Address
    learned: Learned


# What the data of one innermost env passes through, first to last.
Chain = list[_Entry]


def copy_env_state(source: Any, target: EnvBase, *, strict: bool = True) -> None:
    """Copy what the transforms of ``source`` have learned into those of ``target``.

    Transforms are matched by kind and keys, in order, however either side nests its transformed, serial and parallel
    envs. Statistics and weights are copied, onto the target's device. Frames of the current episode, counters and
    settings such as a reward scale are not.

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
    sources, targets = _read_source(source), _read(target, keep_open=True)
    if len(sources) != len(targets):
        sources = sources[:1] * len(targets)
    plan: dict[Address, Learned] = {}
    problems: list[str] = []
    remarks: list[str] = []
    for source_chain, target_chain in zip(sources, targets, strict=True):
        for learned, entry in _match(source_chain, target_chain, problems if strict else remarks, remarks):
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
        warnings.warn(f"Not all of the env's state is copied: {'; '.join(dict.fromkeys(remarks))}.", stacklevel=2)
    _write(target, plan)


def _match(source: Chain, target: Chain, unmatched: list[str], remarks: list[str]) -> list[tuple[Learned, _Entry]]:
    pairs = []
    offered, waiting = [entry.learned for entry in source], list(target)
    tests: tuple[Callable[[Learned, Learned], bool], ...] = (
        lambda a, b: (a.kind, a.keys, a.out_keys) == (b.kind, b.keys, b.out_keys),
        lambda a, b: a.covers(b),
    )
    for fits in tests:
        for entry in list(waiting):
            position = next((i for i, learned in enumerate(offered) if fits(learned, entry.learned)), None)
            if position is not None:
                pairs.append((offered.pop(position), entry))
                waiting = [other for other in waiting if other is not entry]
    unmatched += [f"the target has nothing to match the source's {x}" for x in offered if x.needed_keys is not None]
    for _, learned in waiting:
        depends_on_source = isinstance(learned, Running) or (isinstance(learned, LocAndScale) and not learned.values)
        (unmatched if depends_on_source else remarks).append(f"the source has nothing to match the target's {learned}")
    return pairs


def _read_source(source: Any) -> list[Chain]:
    if isinstance(source, EnvBase):
        return _read(source)
    if isinstance(source, EnvCreator):
        with process_state_kept(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "VecNorm wasn't initialized")
            env = source()  # it shares the statistics of all the creator's envs
            try:
                return _read(env)
            finally:
                env.close(raise_if_closed=False)
    if hasattr(type(source), "update_policy_weights_"):
        return _read_collector(source)
    raise TypeError(f"The source must be an env, an EnvCreator or a collector, but it is a {type(source).__name__}.")


def _transforms(env: EnvBase) -> list[Any]:
    wrappers = [layer for layer in layers(env) if isinstance(layer, TransformedEnv)]
    return [transform for wrapper in reversed(wrappers) for transform in flatten(wrapper.transform)]


def _read(env: EnvBase, keep_open: bool = False) -> list[Chain]:
    found = enumerate(map(read_learned, _transforms(env)))
    own = [_Entry((position,), learned) for position, learned in found if learned is not None]
    if any(isinstance(layer, AsyncEnvPool) for layer in layers(env)):
        raise TypeError("Cannot reach the envs of an AsyncEnvPool. Use an EnvCreator of one of them instead.")
    if (batched := batched_base(env)) is None:
        return [own]
    close_again = batched.is_closed and not keep_open  # which also closes the batched envs inside it
    with _as_found(batched) if close_again else contextlib.nullcontext():
        answers = call_in_workers(batched, _read, [(keep_open or close_again,)] * batched.num_workers)
    return [
        [_Entry((worker, *address), learned) for address, learned in chain] + own
        for worker, answer in enumerate(answers)
        for chain in answer
    ]


def _write(env: EnvBase, plan: dict[Address, Learned]) -> None:
    transforms = _transforms(env)
    with torch.inference_mode(False), torch.no_grad():
        for address, learned in plan.items():
            if len(address) == 1:
                learned.write(transforms[address[0]])
    if any(len(address) > 1 for address in plan) and (batched := batched_base(env)) is not None:
        parts = [
            {address[1:]: learned for address, learned in plan.items() if len(address) > 1 and address[0] == worker}
            for worker in range(batched.num_workers)
        ]
        call_in_workers(batched, _write, [(part,) for part in parts])


def _read_collector(collector: Any) -> list[Chain]:
    if worker_count(collector) is not None:
        try:
            return [chain for worker in call_in_workers(collector, _read_collector) for chain in worker]
        finally:
            restart_workers(collector, keep_batch=True)
    if not isinstance(env := getattr(collector, "env", None), EnvBase):
        raise TypeError(f"Cannot reach the envs of a {type(collector).__name__}. Pass its EnvCreator instead.")
    # Two threads cannot both talk to a batched env's workers.
    with contextlib.nullcontext() if batched_base(env) is None else between_batches(collector):
        return _read(env)


@contextlib.contextmanager
def _as_found(batched: EnvBase) -> Iterator[None]:
    """Close a batched env again that was started only to be read."""
    with process_state_kept():
        try:
            yield
        finally:
            batched.close(raise_if_closed=False)
