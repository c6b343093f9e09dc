"""Fixes for the recorder hook, LogValidationReward."""

from torchrl_devicefix.swap import Fix

_SOURCE, _AFTER = "trainers.recorder.hook", "torchrl.trainers"

FIXES: tuple[Fix, ...] = (
    Fix(
        "recorder.evaluation",
        "The recorder takes only a TransformedEnv, closes it on every call, and disturbs training.",
        _SOURCE,
        _AFTER,
    ),
    Fix(
        "recorder.state",
        "A resumed recorder forgets its workers' statistics and repeats its first episodes; a failed load changes it.",
        _SOURCE,
        _AFTER,
    ),
    Fix("recorder.deterministic", "The recorder explores by default, against its documentation.", _SOURCE, _AFTER),
    Fix("recorder.hydra_policy", "A recorder given ${actor} by Hydra evaluates an untrained copy.", _SOURCE, _AFTER),
)
