"""Takes the arguments of a call apart, and writes the code that puts its results together."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from tensordict import TensorDict, is_tensorclass

from torchrl_devicefix.replaying.purity import NotReplayableError

_PLAIN = (type(None), bool, int, float, str)


class Arguments:
    """The tensors and the tensordicts among the arguments, each once, and in ``structure`` all else about them."""

    __slots__ = ("structure", "tensordicts", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.tensordicts: list[Any] = []
        self.structure: list[Any] = [*kwargs]
        self._add((*args, *kwargs.values()))
        for group in (self.tensors, self.tensordicts):
            places = list(map(id, group))
            if len(set(places)) < len(places):
                self.structure.append(list(map(places.index, places)))
                group[:] = dict(zip(places, group, strict=True)).values()

    def _add(self, values: Any) -> None:
        for place, value in enumerate(values):
            kind = type(value)
            if kind is torch.Tensor:
                self.tensors.append(value)
            elif kind is TensorDict:
                self.tensordicts.append(value)
                self.structure += place, _form(value), list(value._tensordict)
                self._add(value._tensordict.values())
                self.structure.append(None)
            elif kind in _PLAIN:
                self.structure += place, repr(value)
            else:
                raise NotReplayableError(f"is given a {kind.__name__}")


def _form(data: Any) -> tuple[Any, ...]:
    names = data._td_dim_names
    return data._batch_size, data._device, names and tuple(names), data._is_locked, data._is_shared, data._is_memmap


def assembled(entries: dict[str, Any], batch_size: torch.Size, device: Any, names: Any) -> TensorDict:
    return TensorDict._new_unsafe(entries, batch_size, device, names and list(names), nested=False)


def _tensorclass(cls: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


class Outcome:
    """What a call returns, and what it does to the tensordicts that it is given, which are named d0, d1 and so on."""

    def __init__(self, arguments: Arguments) -> None:
        self._given = arguments.tensordicts
        self._before = [(_form(own), dict(own._tensordict)) for own in self._given]

    def code(self, result: Any, name: Callable[[Any], str], held: Container[Any]) -> list[str]:
        """``name`` gives the text for a tensor or a constant. ``held`` has the objects that the module holds."""
        lines: list[str] = []
        names = {id(own): f"d{place}" for place, own in enumerate(self._given)}

        def text(value: Any) -> str:
            kind = type(value)
            if kind is torch.Tensor or kind is torch.nn.Parameter or kind in _PLAIN:
                return name(value)
            if kind is tuple:
                return f"({''.join(f'{text(item)}, ' for item in value)})"
            if id(value) not in names:
                if value in held or not (kind in (TensorDict, dict, list) or is_tensorclass(kind)):
                    raise NotReplayableError(f"returns a {kind.__name__}" + " that it keeps" * (value in held))
                source = build(value)
                names[id(value)] = f"d{len(self._given) + len(lines)}"
                lines.append(f"{names[id(value)]} = {source}")
            return names[id(value)]

        def build(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, dict):
                return "{" + ", ".join(f"{text(key)}: {text(item)}" for key, item in value.items()) + "}"
            if type(value) is not TensorDict:
                return f"{name(_tensorclass)}({name(type(value))}, {build(vars(value))})"
            if any(_form(value)[3:]):
                raise NotReplayableError("returns a locked tensordict")
            return f"{name(assembled)}({build(value._tensordict)}, {', '.join(map(name, _form(value)[:3]))})"

        for own, (form, before) in zip(self._given, self._before, strict=True):
            if _form(own) != form or own in held:
                raise NotReplayableError("changes the shape, device, names or lock of its input, or keeps it")
            now, entries = own._tensordict, f"{names[id(own)]}._tensordict"
            if list(now)[: len(before)] != list(before):
                source = build(now)
                lines += f"{entries}.clear()", f"{entries}.update({source})"
                continue
            for key, value in now.items():
                if before.get(key) is not value:
                    source = text(value)
                    lines.append(f"{entries}[{key!r}] = {source}")
        source = text(result)
        return [*lines, f"return {source}"]
