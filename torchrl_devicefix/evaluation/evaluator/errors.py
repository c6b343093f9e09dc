"""An evaluation that raises in its thread reaches whoever asks for its result."""

from __future__ import annotations

import functools
import logging
from typing import Any

from torchrl.collectors import Evaluator
from torchrl.collectors._evaluator import _ThreadEvalBackend

from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "evaluator.errors",
    "After an error in its thread an Evaluator stays pending, skips every later request, and wait() never returns.",
    remedy="`poll` or `wait` raises the error, and the next request is taken.",
    after="torchrl.collectors",
)


class _Failure(dict[str, Any]):
    """Travels as a result does."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error


class _Catching:
    """The backend as its thread sees it. An override of ``_run_eval`` could hide the error from the other ones."""

    __slots__ = ("__dict__", "backend")

    def __init__(self, backend: Any) -> None:
        self.backend, self.__dict__ = backend, vars(backend)

    def _run_eval(self, weights_dict: Any) -> dict[str, Any]:
        try:
            return self.backend._run_eval(weights_dict)
        except Exception as error:
            if self.backend._shutdown_flag:
                raise
            logging.getLogger("torchrl_devicefix").exception("An evaluation has failed.")  # a script may never ask
            return _Failure(error)


class _Backend(_ThreadEvalBackend):
    @fix(FIX)
    def _ensure_thread(self, upstream: Upstream) -> None:
        with shadowed(self, _eval_loop=functools.partial(type(self)._eval_loop, _Catching(self))):
            upstream()


class _Evaluator(Evaluator):
    @fix(FIX)
    def _finalize(self, upstream: Upstream, raw: dict[str, Any]) -> dict[str, Any]:
        return raw if isinstance(raw, _Failure) else upstream(raw)

    @fix(FIX)
    def _invoke_on_result(self, upstream: Upstream, result: dict[str, Any]) -> None:
        if not isinstance(result, _Failure):
            upstream(result)

    @fix(FIX)
    def _pop_ready_result(self, upstream: Upstream) -> dict[str, Any] | None:
        if isinstance(result := upstream(), _Failure):
            raise result.error
        return result
