"""The drop-in recorder."""

from __future__ import annotations

from torchrl_devicefix.evaluation.recorder.overrides import _Deterministic, _Evaluation, _HydraPolicy
from torchrl_devicefix.evaluation.recorder.state import RecorderState
from torchrl_devicefix.evaluation.recorder.whole_episodes import WholeEpisodes


class LogValidationReward(_Evaluation, _Deterministic, _HydraPolicy, WholeEpisodes, RecorderState):
    """A trainer hook that evaluates the policy, and leaves training as it found it.

    It takes the arguments of :class:`torchrl.trainers.LogValidationReward`, with these differences.

    Args:
        environment: Any env, or an ``EnvCreator``, on any device. It stays open until training ends.
        exploration_type: Defaults to ``ExplorationType.DETERMINISTIC``.
        statistics_from: An env, an ``EnvCreator`` or a collector. Before each evaluation, its learned statistics are
            copied into ``environment`` with :func:`~torchrl_devicefix.copy_env_state`. Without it, running
            normalisers that you have not frozen take those of the trainer's collector.
    """


Recorder = LogValidationReward
