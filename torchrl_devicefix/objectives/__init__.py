"""Fixes for losses, value estimators and target updaters."""

from torchrl_devicefix.swap import Fix

_AFTER = "torchrl.objectives"

FIXES: tuple[Fix, ...] = (
    Fix(
        "losses.move",
        "Moving or casting a loss unties shared trunks and leaves its networks' buffers and specs behind.",
        source="objectives.moving",
        after=_AFTER,
    ),
    Fix(
        "losses.load",
        "Checkpoints fail to load with shared trunks, with lazy layers or when one side has run; assign=True unties.",
        source="objectives.loading",
        after=_AFTER,
    ),
    Fix(
        "losses.copy",
        "A deep copy of a loss is untied from its own networks, and losses with an ensemble cannot be pickled.",
        source="objectives.copying",
        after=_AFTER,
    ),
    Fix(
        "losses.meta",
        "Losses cannot be built on meta networks, the meta copy refuses lazy layers, and errors give no advice.",
        source="objectives.meta",
        after=_AFTER,
    ),
    Fix(
        "losses.updaters",
        "Target updaters go on updating the old tensors after a deep copy, assign=True or the meta device.",
        source="objectives.updaters",
        after=_AFTER,
    ),
    Fix(
        "losses.discount",
        "Half precision rounds gamma and lambda (0.999 becomes 1), and the meta device loses them.",
        source="objectives.discount",
        after=_AFTER,
    ),
    Fix(
        "losses.forward",
        "Some losses compute in float32 whatever they were cast to, or need the batch to have a device of its own.",
        source="objectives.forward",
        after=_AFTER,
    ),
)
