"""An Evaluator's state, and its trainer hook's, holds its env and its random streams."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torchrl.collectors import Evaluator
from torchrl.collectors._evaluator import _ThreadEvalBackend

from torchrl_devicefix.evaluation.evaluator import ray_backend
from torchrl_devicefix.evaluation.evaluator.kept_record import kept_record_of
from torchrl_devicefix.evaluation.evaluator.session import session_of
from torchrl_devicefix.evaluation.statistics.sources import read_statistics
from torchrl_devicefix.state import envelope, resume_warning
from torchrl_devicefix.state.env_snapshot import obstacles
from torchrl_devicefix.state.transaction import on_success, transaction
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "evaluator.state",
    "A resumed Evaluator repeats its first episodes.",
    remedy="It goes on with the episodes that the unbroken run would have.",
    after="torchrl.collectors",
)


class _Evaluator(Evaluator):
    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        return with_env(self, upstream())

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        load_with_env(self, state_dict, upstream)


def with_env(evaluator: Any, state: dict[str, Any]) -> dict[str, Any]:
    """While an evaluation runs, it is the env from before that one, which a resumed trainer asks for again."""
    backend, kept = evaluator._backend, kept_record_of(evaluator._backend)
    if not (evaluator.pending and kept.is_kept_current):
        kept.renew(
            lambda: (
                session_of(backend).record(backend)
                if isinstance(backend, _ThreadEvalBackend)
                else ray_backend.record(backend)
            )
        )
    if (record := kept.record) is not None:
        envelope.add_record(state, lambda: record, "The evaluation env is left out of the state")
        resume_warning.warn_at_save(evaluator, [] if _is_of_a_collector(record) else obstacles(record["env"]))
    return state


def load_with_env(evaluator: Any, state: Mapping[str, Any], load_the_rest: Callable[[Any], object]) -> None:
    record, backend = envelope.read_record(state, "evaluator"), evaluator._backend
    with transaction():
        if record is not None and _is_of_a_collector(record) != getattr(backend, "_use_multi_collector", False):
            resume_warning.warn("The evaluation env starts afresh, since it was saved with another backend.")
        elif record is not None:
            kept_record_of(backend).make_due(record)
            on_success(changed_results, FIX)
            # At once where that can be: by the next evaluation, what the env shares with training has moved on.
            if getattr(backend, "_env", None) is not None and "_session" in vars(backend) and not evaluator.pending:
                session_of(backend).load_now(backend, read_statistics(evaluator))
        load_the_rest(state)


def _is_of_a_collector(record: Mapping[str, Any]) -> bool:
    """The process backend's collector runs on from one evaluation to the next, so its env alone is not enough."""
    return "collector" in record["env"]
