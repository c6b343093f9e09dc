"""Where an evaluation's statistics come from: its ``statistics_from``, or else the collector of its trainer."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torchrl.envs import EnvBase

from torchrl_devicefix.evaluation.statistics.borrowing import borrowers, lend
from torchrl_devicefix.evaluation.statistics.copying import Chain, read_source, write_chains

# Not on the recorder, whose pickle would then hold the collector.
_trainers_collectors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Statistics(NamedTuple):
    """Host copies, which may go to another thread or process."""

    chains: list[Chain]
    is_named: bool


def join_trainer(evaluation: object, collector: Any) -> None:
    _trainers_collectors[evaluation] = collector


def is_in_trainer(evaluation: object) -> bool:
    return evaluation in _trainers_collectors


def has_named_source(evaluation: object) -> bool:
    return getattr(evaluation, "statistics_from", None) is not None


def read_statistics(evaluation: Any) -> Statistics | None:
    """``None`` if there is no source, or it is a collector that has been shut down."""
    is_named = has_named_source(evaluation)
    source = evaluation.statistics_from if is_named else _trainers_collectors.get(evaluation)
    if source is None or getattr(source, "__dict__", {}).get("closed"):
        return None
    try:
        return Statistics(read_source(source, only_normalisers=not is_named), is_named)
    except Exception:
        if is_named:
            raise
        return None  # nobody asked for them, and the evaluation warns if it lacks any


def give_statistics(env: EnvBase, statistics: Statistics | None) -> bool:
    """Say whether the env takes any."""
    if statistics is not None and statistics.is_named:
        write_chains(statistics.chains, env)
        return True
    if (chains := borrowers(env)) and statistics is not None:
        lend(statistics.chains, env, chains)
    return bool(chains)


def update_statistics(evaluation: object, env: EnvBase) -> None:
    """Read and give in one go. Training is not asked if the env has statistics of its own."""
    if has_named_source(evaluation) or (is_in_trainer(evaluation) and borrowers(env)):
        give_statistics(env, read_statistics(evaluation))
