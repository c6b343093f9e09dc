"""A collector's workers can be asked for their statistics while they collect."""

from __future__ import annotations

from typing import Any

from torchrl.collectors import _runner

from torchrl_devicefix.swap import Fix, Upstream, fix_function
from torchrl_devicefix.workers.side_requests import AnsweringPipe, AnsweringQueue

FIX = Fix(
    "collectors.questions",
    "An asynchronous worker drops the batch that it is on when its env's statistics are read.",
    remedy="It answers an evaluation or `copy_env_state`, and delivers the batch.",
)


@fix_function(FIX, "_main_async_collector_impl", _runner)
def _run_worker(upstream: Upstream, pipe_child: Any, queue_out: Any, *args: Any, **kwargs: Any) -> None:
    pipe = AnsweringPipe(pipe_child, kwargs.setdefault("_inner_collector_ref", []))
    upstream(pipe, AnsweringQueue(queue_out, pipe), *args, **kwargs)
