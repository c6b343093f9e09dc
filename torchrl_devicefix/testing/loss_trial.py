"""One loss under test, with the optimizer and the target updater that a user would hold next to it."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torchrl.objectives import LossModule

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.objectives.constants import DISCOUNTS
from torchrl_devicefix.objectives.slots import Slot, slots_of
from torchrl_devicefix.objectives.ties import aliases, find_ties, templates
from torchrl_devicefix.objectives.updaters import SoftUpdate
from torchrl_devicefix.testing.scenarios import seed, tensors_off

_HALF = (torch.float16, torch.bfloat16)


class _HostRandom(TorchDispatchMode):
    """Draws in float32 on the CPU, so that a seed gives the same numbers on every device and in every dtype."""

    supports_higher_order_operators = True  # on newer torch, FQL's policy calls scan

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        with torch.random.fork_rng(devices=[]):
            result = op(*args, **kwargs)
        return tree_map(lambda out, drawn: out.copy_(drawn), result, op(*host_args, **host_kwargs))


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(CPU, copy=True).to(_on_host(value.dtype))
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32
    return CPU if isinstance(value, torch.device) else value


@functools.cache
def _draws_like_the_cpu(device: torch.device) -> bool:
    seed(1, CPU)
    expected = torch.randn(3)
    seed(1, device)
    return torch.equal(torch.randn(3, device=device).cpu(), expected)


def _seeded(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
    natural = dtype in _HALF or (dtype == torch.float32 and _draws_like_the_cpu(device))
    seed(1, device)
    return contextlib.nullcontext() if natural else _HostRandom()


@dataclass
class Outcome:
    """What a loss computed in one update, and what it held afterwards, by attribute path."""

    tensors: dict[str, torch.Tensor]
    ties: list[list[str]]


class Trial:
    """A loss that is built on the CPU. Its methods are the steps of a scenario, and return the trial to go on with."""

    def __init__(self, make_loss: Callable[[], LossModule], batch: TensorDictBase) -> None:
        seed(0, CPU)
        self.loss, self.batch = make_loss(), batch
        self.device, self.dtype, self.batch_has_device = CPU, torch.float32, True
        self.updaters = [SoftUpdate(loss, tau=0.25) for _, loss in losses_in(self.loss) if _has_targets(loss)]
        self.renew_optimizer()

    def renew_optimizer(self) -> Trial:
        self.optimizer = torch.optim.SGD([{"params": list(self.loss.parameters())}], lr=0.01)
        return self

    def to(self, where: torch.device | torch.dtype, through_parent: bool = False) -> Trial:
        (nn.ModuleList([self.loss]) if through_parent else self.loss).to(where)
        if isinstance(where, torch.dtype):
            self.dtype = where
        else:
            self.device = where
        return self

    def to_empty(self, device: torch.device) -> Trial:
        self.loss.to_empty(device=device)
        self.device = device
        return self.renew_optimizer()  # torch replaces a Parameter that enters or leaves the meta device

    def without_batch_device(self) -> Trial:
        self.batch_has_device = False
        return self

    def scramble(self) -> Trial:
        """Spoil the weights, so that a load that does nothing, or a copy that still uses them, cannot pass."""
        for weight in self.loss.parameters():
            weight.data.fill_(torch.nan)
        return self

    def load(self, source: Trial, assign: bool = False, through_parent: bool = False) -> Trial:
        reader, writer = (nn.ModuleList([one.loss]) if through_parent else one.loss for one in (self, source))
        state = {key: _detached_copy(value) for key, value in writer.state_dict().items()}
        self.scramble()
        reader.load_state_dict(state, assign=assign)
        if assign:
            self.device, self.dtype = source.device, source.dtype
            self.renew_optimizer()
        return self

    def deep_copy(self) -> Trial:
        twin = copy.deepcopy(self)
        self.scramble()
        return twin

    def pickled(self) -> Trial:
        # A class or a lambda that a test defines locally is no fault of the loss, so it is passed by reference.
        local: list[object] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                stateless = isinstance(value, type) or (isinstance(value, FunctionType) and not value.__closure__)
                if not stateless or "<" not in value.__qualname__ or value.__module__.startswith("torchrl."):
                    return None
                local.append(value)
                return len(local) - 1

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> object:
                return local[index]

        file = io.BytesIO()
        Pickler(file).dump(self)
        self.scramble()
        return Unpickler(io.BytesIO(file.getvalue())).load()

    def forward(self) -> dict[str, torch.Tensor]:
        batch = self.batch.clone().apply(lambda leaf: leaf.to(self.dtype) if leaf.is_floating_point() else leaf)
        batch = batch.to(self.device)
        with _seeded(self.device, self.dtype):
            output = self.loss(batch if self.batch_has_device else batch.clear_device_())
        output = output[0] if isinstance(output, tuple) else output
        leaves = output.items(True, True)
        return {key if isinstance(key, str) else ".".join(key): leaf for key, leaf in leaves if torch.is_tensor(leaf)}

    def backward(self) -> None:
        """A forward pass, and a backward pass from the outputs that are losses."""
        self._output = self.forward()
        trainable = {key: term.sum() for key, term in self._output.items() if term.requires_grad}
        if terms := [term for key, term in trainable.items() if "loss" in key] or list(trainable.values()):
            sum(terms[1:], terms[0]).backward()
        self._output = {key: term.detach() for key, term in self._output.items()}

    def update(self) -> Trial:
        """Forward, backward, an optimizer step and a target update."""
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for updater in self.updaters:
            updater.step()
        return self

    def outcome(self) -> Outcome:
        """Update once and look at everything."""
        self.update()
        tensors = {f"output[{key!r}]": term for key, term in self._output.items()}
        tensors |= {f"next output[{key!r}]": term.detach() for key, term in self.forward().items()}
        ties = []
        for prefix, loss in losses_in(self.loss):
            # Each member of an ensemble has its own weights. Those of the network that it was made from are unused.
            found = find_ties(loss)
            unused = {id(own.get()) for own, _ in templates(loss, found)}
            used = (slot for slot in slots_of(loss, prefix) if slot.owned and id(slot.get()) not in unused)
            tensors |= {slot.path: slot.get().detach() for slot in used}
            ties += [[prefix + slot.path for slot in tie.held] for tie in found if len(tie.held) > 1]
        return Outcome(tensors, ties)

    def differences(self, twin: Outcome) -> list[str]:
        """Update once, and say what differs from the same update of the all-CPU twin."""
        untied = self.broken_ties(twin)
        tensors = self.outcome().tensors
        wrong = [
            f"{path} is missing" for path, want in twin.tensors.items() if path not in tensors and not want.is_meta
        ]
        for path in tensors.keys() & twin.tensors.keys():
            if problem := self._compare(path, tensors[path], twin.tensors[path]):
                wrong.append(f"{path} {problem}")
        return [*untied, *self.strays(), *sorted(wrong, key=lambda line: (not line.startswith("output"), line))]

    def _compare(self, path: str, got: torch.Tensor, want: torch.Tensor) -> str | None:
        if want.is_meta or got.is_meta:
            return None if want.is_meta else "is on the meta device"
        if got.shape != want.shape:
            return f"has the shape {tuple(got.shape)} instead of {tuple(want.shape)}"
        if self.dtype == torch.float64 and path.startswith("output['loss") and got.dtype != torch.float64:
            return f"is {got.dtype}"
        got, want = got.cpu().double(), want.double()
        if path.rpartition(".")[2] in DISCOUNTS:
            return None if torch.allclose(got, want, rtol=1e-6) else f"is {got.tolist()} instead of {want.tolist()}"
        if self.dtype in _HALF:  # rounding flips clips and argmaxes, so that no tolerance would do
            return None if (got.isfinite() | ~want.isfinite()).all() else "is not finite"
        if torch.allclose(got, want, rtol=1e-3, atol=1e-4, equal_nan=True):
            return None
        return f"differs from the CPU twin's by {(got - want).abs().max():.2g}"

    def _slots(self) -> list[Slot]:
        return [slot for prefix, loss in losses_in(self.loss) for slot in slots_of(loss, prefix)]

    def broken_ties(self, twin: Outcome) -> list[str]:
        held = {slot.path: slot.get() for slot in self._slots()}
        broken = []
        for paths in twin.ties:
            lead, *followers = [path for path in paths if path in held] or [""]
            broken += [f"{path} is untied from {lead}" for path in followers if not aliases(held[path], held[lead])]
        return broken

    def strays(self) -> list[str]:
        """Parameters and buffers on another device."""
        owned = ((slot.path, slot.get()) for slot in self._slots() if slot.owned)
        return [
            f"{path} is on {tensor.device}"
            for path, tensor in owned
            if not tensor.is_meta and tensor.device != self.device and (tensor.ndim or tensor.device != CPU)
        ]

    def stray_attributes(self) -> list[str]:
        """Other tensors on another device. They may be so on purpose, and matter only after an error."""
        owned = {id(slot.get()) for slot in self._slots() if slot.owned}
        return [
            f"{path} is on {tensor.device}: a plain attribute does not move; "
            + ("register its module" if isinstance(tensor, nn.Parameter) else "make it a buffer")
            for path, tensor in tensors_off(self.device, self.loss).items()
            if tensor.ndim and id(tensor) not in owned and "_cache" not in path
        ]


def losses_in(root: nn.Module) -> list[tuple[str, LossModule]]:
    return [(name and f"{name}.", module) for name, module in root.named_modules() if isinstance(module, LossModule)]


def _has_targets(loss: LossModule) -> bool:
    return any(name.startswith("target_") and name.endswith("_params") for name, _ in loss.named_children())


def _detached_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
