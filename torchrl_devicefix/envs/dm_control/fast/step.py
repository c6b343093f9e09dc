"""DMControl's adapter to the fast step."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.fast import frame_skip
from torchrl_devicefix.envs.dm_control.fast.stepper import FIX, READERS, Stepper, has_step_options
from torchrl_devicefix.envs.stepping.adapter import Adapter
from torchrl_devicefix.swap import StandIn, Upstream, fix, shared

ADAPTER = Adapter(FIX, stock.DMControlWrapper, Stepper, *READERS, "_step", unless=has_step_options)
_IGNORES_SKIPPED_FRAMES = StandIn(FIX, stock.DMControlWrapper, "_output_transform", "read_done", wraps=("_step",))
_READERS = StandIn(FIX, stock.DMControlWrapper, *READERS, wraps=("_step",), unless=has_step_options)


def is_dm_control(env: Any) -> bool:
    return stock.DMControlWrapper in type(env).__mro__


@shared(**ADAPTER.overrides())
class _FastStep(stock.DMControlWrapper):
    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        stepper = ADAPTER.stepper_for(self, _READERS)
        is_plain = type(tensordict) is TensorDict and not tensordict._batch_size
        if stepper is not None and is_plain and (step := stepper.step(self, tensordict)) is not None:
            return step[0]
        if self.wrapper_frame_skip == 1 or not _IGNORES_SKIPPED_FRAMES.holds(self):
            return upstream(tensordict)
        with frame_skip.rendering_last_of(self.wrapper_frame_skip, frame_skip.pixel_wrappers(self._env)):
            return upstream(tensordict)
