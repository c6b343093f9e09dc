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
)
