"""The trainer under upstream's name, with its own fixes."""

from __future__ import annotations

from typing import Any

from torchrl_devicefix.trainers.batches import TrainerBatches
from torchrl_devicefix.trainers.global_streams import GlobalRNGState
from torchrl_devicefix.trainers.resume import TrainerOnTheHost, TrainerResume, TrainerState


class Trainer(TrainerOnTheHost, TrainerResume, TrainerBatches):
    """A ``torchrl.trainers.Trainer`` that brings batches to its loss and resumes exactly."""

    def _sync_checkpoint_components(self, checkpoint: Any = None) -> Any:
        self._checkpoint_state = TrainerState(self)
        checkpoint = self.checkpoint if checkpoint is None else checkpoint
        if checkpoint is not None and "rng" not in checkpoint:
            checkpoint.register("rng", GlobalRNGState())
        return super()._sync_checkpoint_components(checkpoint)
