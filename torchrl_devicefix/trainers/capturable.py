"""The trainer's formats that load without a ``Checkpoint`` take a capturable optimizer to the CPU too."""

from __future__ import annotations

from torchrl import trainers

from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.trainers.from_accelerator import fit_optimizers

FIX = Fix(
    "trainers.capturable",
    "A trainer whose optimizer was capturable fails at its first step after a load on the CPU.",
    remedy="The optimizer stops being capturable.",
)


class TrainerOnTheHost(trainers.Trainer):
    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict) -> None:
        upstream(state_dict)
        fit_optimizers([self, *self._modules.values()])
