"""Fixes for actors and exploration modules."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = (
    Fix(
        "modules.specs",
        "Specs of actors and exploration modules stay behind in most moves, and a cast turns integer specs to floats.",
        source="modules.specs",
        after="torchrl.modules",
    ),
    Fix(
        "modules.distribution_bounds",
        "Tensors in distribution_kwargs keep their device and dtype when the actor is moved or cast.",
        source="modules.distribution_bounds",
        after="torchrl.modules",
    ),
)
