"""Multi-process collectors with an accelerator whose memory cannot be shared between processes.

Their workers store on the CPU, and the main process moves each batch on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import MultiAsyncCollector, MultiCollector, MultiSyncCollector

from torchrl_devicefix.devices.backends import CPU, is_accelerator, is_process_private
from torchrl_devicefix.devices.location import devices_in, weights_device
from torchrl_devicefix.devices.specs import follow
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "collectors.workers",
    "A multi-process collector cannot store on an accelerator other than CUDA, nor find its policy there.",
    remedy="It does both.",
)
_OUTSIDE_THE_WEIGHTS = ("_spec", "spec", "non_trivial", "distribution_kwargs")


class MultiCollectorDevices(MultiCollector):
    policy_device: tuple[torch.device | None, ...]

    @fix(FIX)
    def _run_processes(self, upstream: Upstream) -> None:
        # Such weights reach the workers through the host, so the workers cannot tell where they belong.
        if is_process_private(home := weights_device(self.policy)):
            self.policy_device = tuple(device or home for device in self.policy_device)
        stores = []
        for store, *others in zip(self.storing_device, self.policy_device, self.env_device, strict=True):
            stores.append(CPU if any(map(is_process_private, others if store is None else [store])) else store)
        with shadowed(self, storing_device=tuple(stores)), _specs_on_the_host(self.policy, self.policy_device):
            upstream()

    @fix(FIX)
    def _add_collector_outputs_to_fake_td(self, upstream: Upstream, fake_td: TensorDictBase) -> TensorDictBase:
        # Upstream lays out an empty replay buffer by running the user's policy on the env's data, wherever each is.
        home = weights_device(getattr(self, "policy", None))
        if home is None or devices_in(fake_td) <= {home}:
            return upstream(fake_td)
        filled = upstream(fake_td.to(home, non_blocking=False))
        added = filled.exclude(*fake_td.keys(True, True)).to(fake_td.device or CPU, non_blocking=False)
        return fake_td.update(added.clear_device_())


class MultiSyncCollectorDevices(MultiSyncCollector):
    @fix(FIX)
    def iterator(self, upstream: Upstream) -> Iterator[TensorDictBase]:
        device, *others = set(self.storing_device)
        # Batches from different devices meet on the CPU.
        return upstream() if others or not is_process_private(device) else _moved_batches(self, upstream(), device)


class MultiAsyncCollectorDevices(MultiAsyncCollector):
    @fix(FIX)
    def _get_from_queue(self, upstream: Upstream, timeout: float | None = None) -> tuple[int, int, TensorDictBase]:
        worker, count, batch = upstream(timeout=timeout)
        device = self.storing_device[worker]
        if batch is not None and is_process_private(device):
            batch = batch.to(device, non_blocking=False)
        elif batch is not None and device is None and None in self._postproc_per_device:
            self._postproc_per_device.setdefault(batch.device, self._postproc_per_device[None])
        return worker, count, batch


@contextlib.contextmanager
def _specs_on_the_host(policy: object, targets: tuple[torch.device | None, ...]) -> Iterator[None]:
    """A policy is pickled without its weights, but with its specs and bounds. Each worker moves them on."""
    # A worker on the CPU would start CUDA only to receive them.
    stays_behind = is_accelerator if CPU in targets and None not in targets else is_process_private
    with contextlib.ExitStack() as undo:
        for part in policy.modules() if isinstance(policy, torch.nn.Module) else ():
            held = {name: vars(part)[name] for name in _OUTSIDE_THE_WEIGHTS if name in vars(part)}
            hosted = follow(held, lambda probe: probe.cpu() if stays_behind(probe.device) else probe)
            if hosted is not held:
                undo.enter_context(shadowed(part, **hosted))
        yield


def _moved_batches(collector: Any, batches: Iterator[TensorDictBase], device: torch.device) -> Iterator[TensorDictBase]:
    def move_first(batch: TensorDictBase) -> TensorDictBase:
        batch = batch.to(device, non_blocking=False)
        if not postproc:
            return batch
        return (postproc.to(device) if hasattr(postproc, "to") else postproc)(batch)

    while True:
        postproc = collector.postproc
        with shadowed(collector, postproc=move_first):
            try:
                batch = next(batches)
            except StopIteration:
                return
        yield batch
