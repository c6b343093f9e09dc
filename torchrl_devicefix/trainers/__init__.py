"""Fixes for the trainers."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = (
    Fix(
        "trainers.batches",
        "A trainer leaves sampled batches on the replay buffer's device, wherever the loss is.",
        source="trainers.batches",
        after="torchrl.trainers",
    ),
    Fix(
        "trainers.resume",
        "A resumed trainer anneals twice and forgets counters and random streams; a failed load changes it.",
        source="trainers.resume",
        after="torchrl.trainers",
    ),
    Fix(
        "trainers.components",
        "An empty replay buffer cannot be saved, and buffers and random streams do not load on another device.",
        source="trainers.components",
        after="torchrl.trainers",
    ),
)
