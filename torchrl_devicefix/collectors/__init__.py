"""Fixes for the collectors that run on one machine."""

from torchrl_devicefix.swap import Fix

_AFTER = "torchrl.collectors"

FIXES: tuple[Fix, ...] = (
    Fix(
        "collectors.waits",
        "A collector refuses accelerators other than CUDA, MPS and NPU, and lets an env read an action in flight.",
        source="collectors.devices",
        after=_AFTER,
    ),
    Fix(
        "collectors.placement",
        "A collector ignores where the policy's weights are, and fails when the policy and the env are apart.",
        source="collectors.devices",
        after=_AFTER,
    ),
    Fix(
        "collectors.resume",
        "A resumed collector replays its first episodes and mixes the frames of two; a failed load changes it.",
        source="collectors.resume",
        after=_AFTER,
    ),
    Fix(
        "collectors.fast_rollout",
        "A collector spends much of a step on bookkeeping, and copies each entry to the policy's device by itself.",
        source="collectors.fast_rollout",
        after=_AFTER,
    ),
    Fix(
        "collectors.weights",
        "update_policy_weights_ fails on a module or a dict, and ignores weights_dict.",
        source="collectors.weights",
        after=_AFTER,
    ),
    Fix(
        "collectors.workers",
        "A multi-process collector cannot store on an accelerator other than CUDA, nor find its policy there.",
        source="collectors.multi_devices",
        after=_AFTER,
    ),
    Fix(
        "collectors.resume_workers",
        "A state that does not fit kills a collector's workers, and saving a running asynchronous one stalls it.",
        source="collectors.multi_resume",
        after=_AFTER,
    ),
    Fix(
        "collectors.async_batched",
        "AsyncBatchedCollector mixes devices unless it is told where both the policy and the envs are.",
        source="collectors.async_batched",
        after=_AFTER,
    ),
)
