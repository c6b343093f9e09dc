"""Names the tensors, tensordict keys and specs on each side of a mixed-device error.

It reads only the traceback, so it costs nothing until there is one, and needs no help from the device.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import TracebackType
from typing import Any

import torch

from torchrl_devicefix.diagnostics.errors import MIXED_DEVICES, causes
from torchrl_devicefix.diagnostics.failing_line import operands
from torchrl_devicefix.diagnostics.sources import library_path, source_line

_OUR_KERNELS = ("torchrl_devicefix/diagnostics/", "torchrl_devicefix/testing/simulator/")
_CALL_COMPILED_CODE = ("/eval_frame.py", "/external_utils.py")
_NAMES_A_SIDE = 12
_MOST_VALUES = 50_000  # a replay buffer may hold millions


def explain_mixed_devices(error: BaseException | None = None) -> str | None:
    """Describe the two sides of a mixed-device error, or of the one that caused ``error``.

    By default it is the error that is being handled, or else the last one that a notebook or a prompt has shown.
    Returns ``None`` for any other error, and where the sides cannot be found. It never raises.
    """
    error = error or sys.exc_info()[1] or getattr(sys, "last_value", None)
    try:
        chain = [cause for cause in causes(error) if cause.__traceback__]
        mixed = [index for index, cause in enumerate(chain) if MIXED_DEVICES.search(str(cause))]
        return _explain(list(_entries(chain[: mixed[-1] + 1]))) if mixed else None
    except Exception:
        return None


def _entries(chain: list[BaseException]) -> Iterator[TracebackType]:
    """The calls down to the failing one, without the compiler, or the kernels of a backend written in Python."""
    for error in chain:
        entry = error.__traceback__
        while entry is not None and not (error is chain[-1] and _is_kernel(entry)):
            path = library_path(entry.tb_frame.f_code.co_filename) or ""
            if not path.startswith("torch/_dynamo/"):
                yield entry
            elif not path.endswith(_CALL_COMPILED_CODE):
                return  # Dynamo's variables point to interpreter frames that are gone, and reading one can crash
            entry = entry.tb_next


def _is_kernel(entry: TracebackType) -> bool:
    code = entry.tb_frame.f_code
    given = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    arguments = (entry.tb_frame.f_locals.get(name) for name in given)
    is_ours = (library_path(code.co_filename) or "").startswith(_OUR_KERNELS)
    return is_ours or any(isinstance(argument, torch._ops.OpOverload) for argument in arguments)


def _explain(entries: list[TracebackType]) -> str | None:
    names = _Names(entries)
    lines = [(entry, _leaves(operands(entry))) for entry in reversed(entries)]
    failing, read = next(((entry, leaves) for entry, leaves in lines if leaves), lines[0])
    near = _leaves(_variables(failing)) + [leaf for _, leaves in lines for leaf in leaves]
    devices = sorted({leaf.device for leaf in read + near}, key=str)
    if not devices:
        return None
    code = failing.tb_frame.f_code
    text = [f"Devices are mixed at {source_line(code.co_filename, failing.tb_lineno)}, in {code.co_name}."]
    if read:
        text += ["That line reads", *_sides(read, names, as_written=True)]
        if len({leaf.device for leaf in read}) == 1:
            text.append("  The other side has no name: look for a tensor that this line makes, or a call returns.")
    known = {_identity(leaf.value) for leaf in read}
    traced = {leaf.device for leaf in read if names.has_owner(leaf)}  # those sides need no more hints
    if others := [leaf for leaf in near if leaf.device not in traced and _identity(leaf.value) not in known]:
        text += ["The calls that led there also hold", *_sides(others, names, as_written=False)]
    return "\n".join(text)


def _variables(entry: TracebackType) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in entry.tb_frame.f_locals.items() if not name.startswith("__")]


def _leaves(roots: Iterable[tuple[str, Any]]) -> list[Any]:
    from torchrl_devicefix.diagnostics.inventory import walk  # it imports torchrl

    nodes = itertools.islice(walk(roots), _MOST_VALUES)
    return [node for node in nodes if node.is_leaf and node.device is not None]


def _sides(leaves: list[Any], names: _Names, as_written: bool) -> Iterator[str]:
    sides: dict[str, dict[Hashable, str]] = {}
    for leaf in leaves:
        name = names.of(leaf)
        label = f"{leaf.path}, which is {name}" if as_written and name != leaf.path else name
        kind = "" if isinstance(leaf.value, torch.Tensor) else " (spec)"
        sides.setdefault(str(leaf.device), {}).setdefault(name, label + kind)
    for device, labels in sorted(sides.items()):
        yield f"  on {device}:"
        yield from (f"    {label}" for label in list(labels.values())[:_NAMES_A_SIDE])
        if len(labels) > _NAMES_A_SIDE:
            yield f"    and {len(labels) - _NAMES_A_SIDE} more"


class _Names:
    """What the outermost caller that can reach a value calls it: ``batch["observation"]``, and not ``input``."""

    def __init__(self, entries: list[TracebackType]) -> None:
        self._nodes: dict[Hashable, Any] = {}
        for entry in entries:
            roots = _variables(entry)
            if library_path(entry.tb_frame.f_code.co_filename) is None:
                roots = operands(entry) + roots
            else:
                roots = [(type(value).__name__ if name == "self" else name, value) for name, value in roots]
            for leaf in _leaves(roots):
                self._nodes.setdefault(_identity(leaf.value), leaf)

    def of(self, leaf: Any) -> str:
        return self._nodes.get(_identity(leaf.value), leaf).path

    def has_owner(self, leaf: Any) -> bool:
        """Whether the value was found inside something, and is more than a temporary."""
        return not self.of(leaf).isidentifier()


def _identity(value: Any) -> Hashable:
    """The same for a tensor, its detached or reshaped aliases, and what ``vmap`` makes of it."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return id(value)
    while torch._C._functorch.is_functorch_wrapped_tensor(value):
        value = torch._C._functorch.get_unwrapped(value)
    if not torch._C._has_storage(value) or value.is_nested:
        return id(value)
    return value.untyped_storage()._cdata, value.storage_offset()
