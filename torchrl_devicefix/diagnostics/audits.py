"""A table of where an object's tensors and specs live."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

import torch
from tensordict.nn import TensorDictParams
from torch import nn
from torch.nn.parameter import is_lazy

from torchrl_devicefix.diagnostics.expected_devices import ANYWHERE, Home, home_of
from torchrl_devicefix.diagnostics.inventory import Node, instance_of, is_updater, walk
from torchrl_devicefix.diagnostics.tables import counted, table

_STRAY, _BROKEN_TIE, _UNTRAINED = "stray", "broken tie", "untrained weight"


class AuditRow(NamedTuple):
    """One tensor, spec or faulty updater. ``problem`` is "broken tie", "untrained weight", "stray" or empty."""

    problem: str
    path: str
    kind: str
    device: torch.device | None
    dtype: torch.dtype | None
    note: str


class Audit:
    """What ``audit`` found. Printing it gives a table.

    Attributes:
        rows: Every tensor and spec, with the problems first.
    """

    def __init__(self, title: str, rows: list[AuditRow]) -> None:
        self._title = title
        self.rows = sorted(rows, key=lambda row: (_BROKEN_TIE, _UNTRAINED, _STRAY, "").index(row.problem))

    @property
    def problems(self) -> list[AuditRow]:
        """The broken ties, the untrained weights and the strays."""
        return [row for row in self.rows if row.problem]

    def __repr__(self) -> str:
        if not self.rows:
            return f"{self._title}: no tensors or specs"
        problems = collections.Counter(row.problem for row in self.problems)
        verdict = " and ".join(counted(number, problem) for problem, number in problems.items()) or "no problems"
        devices = collections.Counter(row.device for row in self.rows if row.device is not None)
        places = ", ".join(f"{number} on {device}" for device, number in devices.most_common())
        cells = [
            (
                row.problem,
                row.path + (f" (x{repeats})" if repeats > 1 else ""),
                row.kind,
                row.device or "-",
                str(row.dtype or "-").removeprefix("torch."),
                row.note,
            )
            for row, repeats in collections.Counter(self.rows).items()
        ]
        header = ("problem", "path", "kind", "device", "dtype", "note")
        shown = [column for column in range(len(header)) if any(row[column] for row in cells)]
        body = table([header[column] for column in shown], [[row[column] for column in shown] for row in cells])
        return f"{self._title}: {verdict}{f' ({places})' if places else ''}\n{body}"


def audit(obj: Any) -> Audit:
    """List where the tensors and specs of an object live, with strays and broken ties first.

    Args:
        obj: A loss, policy, env, collector, replay buffer, optimizer, trainer or tensordict, or a dict or a list
            of those. It is not changed, and what its worker processes hold is not seen.

    Raises:
        TypeError: ``obj`` is a class, a function, a generator or a plain value.
    """
    if isinstance(obj, type | FunctionType | GeneratorType | str | bytes | int | float | None):
        raise TypeError(f"audit takes an object that holds tensors, such as a loss or an env, but got {obj!r}.")
    nodes = list(walk([("", obj)]))
    homes: dict[Node | None, Home] = {None: ANYWHERE}
    for node in nodes:
        homes[node] = home_of(node, homes[node.parent])
    losses = [node for node in nodes if _is_loss(node.value)]
    untied = dict(pair for loss in losses for pair in _untied_weights(loss)) | dict(_untied_optimizers(nodes))
    unused = {key for loss in losses for key in _unused_weights(loss.value)}
    own_losses = [loss for loss in losses if not any(is_updater(above.value) for above in loss.lineage())]
    untrained = set(_untrained_weights(nodes, own_losses))
    rows = list(_foreign_updaters(nodes, own_losses))
    for node in sorted((node for node in nodes if node.is_leaf), key=lambda node: node.position):
        problem, note, home = "", "", homes[node]
        if id(node.value) in untied:
            problem, note = _BROKEN_TIE, untied[id(node.value)]
        elif id(node.value) in untrained:
            problem, note = _UNTRAINED, "no optimizer here steps it"
        elif id(node.value) in unused or _is_in_stateless_copy(node):
            note = "only lends its shape"
        elif home and node.device is not None and node.device not in home:
            problem, note = _STRAY, f"belongs on {' or '.join(sorted(map(str, home)))}"
        rows.append(AuditRow(problem, node.path or "(itself)", _kind(node), node.device, node.value.dtype, note))
    return Audit(type(obj).__name__, rows)


def _kind(node: Node) -> str:
    if not isinstance(node.value, torch.Tensor):
        return "spec"
    if isinstance(node.value, nn.Parameter):
        return "parameter"
    owner = node.parent.value if node.parent else None
    return "buffer" if isinstance(owner, nn.Module) and node.step[1:] in owner._buffers else "tensor"


def _untied_weights(loss: Node) -> Iterator[tuple[int, str]]:
    """The tensors of a loss's networks and of its ``<name>_params`` that should be one, and are two."""
    from torchrl_devicefix.objectives.slots import functional_pairs, slots_of
    from torchrl_devicefix.objectives.ties import aliases, broken_ties

    tensors = {slot.path: slot.get() for slot in slots_of(loss.value)}
    prefix = f"{loss.path}." if loss.path else ""
    broken = broken_ties(loss.value)
    # A move would not mend a weight that was replaced with other values, but the loss trains the old one all the same.
    for own, held in itertools.chain.from_iterable(functional_pairs(loss.value)):
        is_comparable = not (held.owner.batch_dims or is_lazy(own.get()) or is_lazy(held.get()))
        if is_comparable and not aliases(held.get(), own.get()) and (held.path, own.path) not in broken:
            broken.append((own.path, held.path))
    for lead, stale in broken:
        yield id(tensors[stale]), f"came apart from {prefix}{lead}"


def _unused_weights(loss: nn.Module) -> Iterator[int]:
    """A loss calls an ensemble's network with other weights than its own."""
    from torchrl_devicefix.objectives.ties import find_ties, templates

    yield from (id(own.get()) for own, _ in templates(loss, find_ties(loss)))


def _is_in_stateless_copy(leaf: Node) -> bool:
    """For functional calls, torchrl keeps a meta network out of its owner's sight, or beside its real weights."""
    if leaf.device != torch.device("meta"):
        return False
    for node in leaf.lineage():
        owner = node.parent.value if node.parent else None
        if isinstance(node.value, nn.Module) and isinstance(owner, nn.Module):
            has_real_weights = any(isinstance(child, TensorDictParams) for child in owner.children())
            is_beside_them = has_real_weights and not (_is_loss(owner) or isinstance(node.value, TensorDictParams))
            if is_beside_them or node.step[1:] not in owner._modules:
                return True
    return False


def _is_loss(value: object) -> bool:
    return instance_of(value, "torchrl.objectives", "LossModule")


def _untied_optimizers(nodes: list[Node]) -> Iterator[tuple[int, str]]:
    """The parameters that an optimizer still steps after the modules beside it have replaced them."""
    optimizers = [node.value for node in nodes if isinstance(node.value, torch.optim.Optimizer)]
    modules = [node.value for node in nodes if isinstance(node.value, nn.Module)]
    if not optimizers or not modules:
        return
    held = {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in held:
                yield id(parameter), "the optimizer steps it, but no module here holds it"


def _untrained_weights(nodes: list[Node], losses: list[Node]) -> Iterator[int]:
    """The parameters of a loss that all the optimizers beside it lack, such as SAC's ``log_alpha``."""
    optimizers = [node.value for node in nodes if isinstance(node.value, torch.optim.Optimizer)]
    stepped = {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
    for loss in losses if optimizers else ():
        yield from (
            id(weight) for weight in loss.value.parameters() if weight.requires_grad and id(weight) not in stepped
        )


def _foreign_updaters(nodes: list[Node], losses: list[Node]) -> Iterator[AuditRow]:
    """The updaters whose loss is none of those beside them."""
    for node in nodes if losses else ():
        if is_updater(node.value) and not any(loss.value is node.value.loss_module for loss in losses):
            others = " or ".join(loss.path or "this one" for loss in losses)
            note = f"updates the targets of another {type(node.value.loss_module).__name__} than {others}"
            yield AuditRow(_BROKEN_TIE, node.path, "updater", None, None, note)
