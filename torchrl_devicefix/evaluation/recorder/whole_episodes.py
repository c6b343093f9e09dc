"""The return that the recorder logs is that of whole episodes."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torchrl.trainers import LogValidationReward

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "recorder.whole_episodes",
    "The stub of an episode that record_frames cuts off counts as a whole one in total_r_evaluation.",
    remedy="It is left out of that figure, unless no episode has ended.",
    after="torchrl.trainers",
)
_REWARD = ("next", "reward")
# The same entries, spelt so that upstream logs them step by step and no key of the user's is among them.
_REWARDS, _DONES = (("next",), "reward"), (("next",), "done")


class WholeEpisodes(LogValidationReward):
    @fix(FIX)
    def __call__(self, upstream: Upstream, batch: TensorDictBase | None) -> dict[str, Any] | None:
        # With record_episodes, torchrl documents record_frames as the length at which an episode counts as over.
        if self.record_episodes is not None or _REWARD not in self.log_keys or self._count % self.record_interval:
            return upstream(batch)
        names: dict[Any, Any] = {key: self.out_keys[key] for key in self.log_keys}
        names |= {_REWARDS: _REWARDS, _DONES: _DONES}
        with shadowed(self, log_keys=[*self.log_keys, _REWARDS, _DONES], out_keys=names):
            logs = upstream(batch)
        rewards, whole = logs.pop(_REWARDS), logs.pop(_DONES).flatten(1).any(1)  # a row for each episode
        if whole.any() and not whole.all():
            changed_results(FIX)
            logs["total_" + names[_REWARD]] = rewards[whole].sum(1).mean()
        return logs
