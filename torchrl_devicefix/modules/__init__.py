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
    Fix(
        "modules.given_spec",
        "Exploration modules and TanhModule write masks, keys and loaded bounds into the spec that they were given.",
        source="modules.given_spec",
        after="torchrl.modules",
    ),
    Fix(
        "exploration.action_device",
        "Exploration modules raise on actions from another device, or draw their noise on the wrong one.",
        source="modules.action_device",
        after="torchrl.modules",
    ),
    Fix(
        "exploration.annealing",
        "Epsilon and sigma drift or stall on long schedules and in half precision, and step(n) loops n times.",
        source="modules.annealing",
        after="torchrl.modules",
    ),
)
