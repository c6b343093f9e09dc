"""No worker outlives its parent. The line that tells it so is also the one that ``StopOnSignal`` uses later."""

from __future__ import annotations

from multiprocessing.process import BaseProcess
from typing import Any, cast

from torchrl_devicefix.swap import Fix, fix_function
from torchrl_devicefix.workers import lifelines

FIX = Fix(
    "collectors.orphans",
    "The workers of envs and collectors can live on, and keep their memory, after their parent was killed.",
    remedy="They end within a few seconds.",
    after="torchrl.envs",
)

fix_function(FIX, "start", cast(Any, BaseProcess))(lifelines.start)
