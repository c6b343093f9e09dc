"""An Atari env keeps its last steps, without which ALE's state does not go on exactly."""

from __future__ import annotations

from typing import Any

from ale_py import env as stock

from torchrl_devicefix.simulation import ale_state
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "gym.atari",
    "ALE's state lacks the sticky action and a part of the video chip, so a restored game goes on differently.",
    remedy="An Atari env keeps its last steps, from which a load gets both back.",
    after="ale_py.env",
)


class _RecentSteps(stock.AtariEnv):
    @fix(FIX)
    def step(self, upstream: Upstream, action: Any) -> Any:
        with ale_state.stepping(self, action):
            return upstream(action)

    @fix(FIX)
    def reset(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        self.__dict__.pop(ale_state.RECENT_STEPS, None)
        return upstream(*args, **kwargs)
