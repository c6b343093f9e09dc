"""Fixes that carry the driver's selection to workers on other machines."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = (
    Fix(
        "cluster.ray",
        "The actors of RayCollector and RayEvalWorker start in fresh interpreters and run without the fixes.",
        source="cluster.ray_actors",
        after="torchrl.collectors.distributed",
        carrier=True,
    ),
    Fix(
        "cluster.distributed",
        "The submitit jobs of the torch.distributed collectors start in fresh interpreters and run without the fixes.",
        source="cluster.distributed",
        after="torchrl.collectors.distributed",
        carrier=True,
    ),
)
