"""What an Evaluator with ``backend="ray"`` asks of its actor before and after each evaluation."""

from __future__ import annotations

import logging
from typing import Any

from torchrl_devicefix.evaluation.evaluator.kept_record import Record, kept_record_of
from torchrl_devicefix.evaluation.statistics.sources import read_statistics


def prepare(evaluator: Any) -> None:
    backend = evaluator._backend
    if (due := kept_record_of(backend).take_due()) is not None:
        _ask(backend, "_restore_env", due["env"])
    if vars(backend).get("_takes_statistics", True) and (statistics := read_statistics(evaluator)) is not None:
        backend._takes_statistics = _ask(backend, "_take_statistics", statistics)


def finish(backend: Any, step: int | None, with_videos: bool) -> None:
    backend._has_evaluated = True
    if (kept := kept_record_of(backend)).is_kept_current:
        kept.renew(lambda: record(backend))
    try:
        if with_videos:
            _ask(backend, "_dump_videos", step)
    except Exception:  # a logger may not work in the actor, and the result must still arrive
        logging.getLogger("torchrl_devicefix").exception("The evaluation's videos could not be dumped.")


def record(backend: Any) -> Record | None:
    snapshot = _ask(backend, "_snapshot_env") if vars(backend).get("_has_evaluated") else None
    return snapshot and {"env": snapshot}


def close(backend: Any) -> None:
    """The actor is about to end, and a trainer saves after that."""
    if not backend.pending:
        kept_record_of(backend).renew(lambda: record(backend))
    backend._has_evaluated = False


def _ask(backend: Any, method: str, *arguments: Any) -> Any:
    """``None`` from an actor that runs without the fixes. A lambda is pickled by value, and imports nothing there."""
    import ray

    call = backend._worker._actor.__ray_call__.remote
    return ray.get(call(lambda actor, *own: getattr(actor._runtime, method, lambda *_: None)(*own), *arguments))
