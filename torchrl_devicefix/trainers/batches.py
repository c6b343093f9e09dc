"""A trainer brings each batch to the networks that read it."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torchrl import trainers

from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.devices.location import devices_in, weights_device
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "trainers.batches",
    "A trainer leaves sampled batches on the replay buffer's device, wherever the loss is.",
    remedy="It moves them to the loss's device.",
)


class TrainerBatches(trainers.Trainer):
    @fix(FIX)
    def _process_optim_batch_hook(self, upstream: Upstream, batch: TensorDictBase) -> TensorDictBase:
        return _brought_to(self.loss_module, upstream(batch))


class ValueEstimatorHook(trainers.trainers.ValueEstimatorHook):
    """A ``ValueEstimatorHook`` that brings the batch to its estimator's device."""

    @fix(FIX)
    def __call__(self, upstream: Upstream, batch: TensorDictBase | None) -> TensorDictBase | None:
        if batch is None:
            return upstream(batch)
        # An estimator does not count its value network among its own modules.
        network = getattr(self.value_estimator, "value_network", None)
        moved = _brought_to(self.value_estimator if weights_device(network, or_first=True) is None else network, batch)
        estimated = upstream(moved)
        if moved is not batch and estimated is moved:  # the logging hooks read the estimates from the collected batch
            batch.update(estimated.exclude(*batch.keys(True, True)))
        return estimated


def _brought_to(module: object, batch: Any) -> Any:
    """Leaves alone a module that is spread over devices, which has to place its inputs itself."""
    if not isinstance(batch, TensorDictBase):
        return batch
    devices = devices_in(batch) | {weights_device(module, or_first=True)}
    if len(devices) == 1 or not any(map(is_accelerator, devices)) or (device := weights_device(module)) is None:
        return batch
    return batch.to(device, non_blocking=False)
