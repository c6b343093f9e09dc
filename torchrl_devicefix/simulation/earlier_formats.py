"""Loading a simulation of format version 1 or 2, as ``state.migrations`` hands it over.

Those held plain attributes by dotted path, for objects that the loading env had to have already, and no set-up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_devicefix.simulation import memory, streams
from torchrl_devicefix.simulation.kinds import Kind, kind_of
from torchrl_devicefix.simulation.members import WITH_NAMES, members, write_members
from torchrl_devicefix.simulation.nodes import GONE, Node
from torchrl_devicefix.simulation.set_up import SetUp
from torchrl_devicefix.state.classes import is_a, shadows_a_method
from torchrl_devicefix.state.guards import guard_items, refill

if TYPE_CHECKING:
    from torchrl_devicefix.simulation.simulation import Simulation

_SETTINGS = (("argparse", "Namespace"), ("omegaconf", "Container"))  # version 1 holds them, and no release loaded them


def restore(simulation: Simulation, set_up: SetUp, saved: Mapping[str, Any], layers: Collection[str]) -> None:
    for path, kind in saved["structure"].items():
        if (own := _find(simulation, path)) is GONE or not _is_described_by(own, kind):
            raise ValueError(f"as {path.removeprefix('env.')} it was saved with a {kind}, which this env lacks")
    restore_attributes(simulation, set_up, saved, None)
    for path, (values, constants) in saved["drawn"].items():
        own = _members(holder := _find(simulation, path))
        if all(name in own and np.array_equal(own[name], value) for name, value in constants.items()):
            _assign(holder, {name: ("value", value) for name, value in values.items()}, set_up)
    restore_streams(simulation, saved)


def restore_attributes(
    simulation: Simulation, set_up: SetUp, saved: Mapping[str, Any], layers: Collection[str] | None
) -> None:
    """``None`` stands for all layers."""
    _take_back_values(set_up, layers)
    for path, changes in saved["assignments"].items():
        if layers is None or [*path.split("."), ""][1] in layers:
            if (holder := _find(simulation, path)) is not GONE:
                _assign(holder, changes, set_up)
            elif saved["needs_every_path"]:
                raise ValueError(f"this env has nothing like its {path}")


def restore_streams(simulation: Simulation, saved: Mapping[str, Any]) -> None:
    found = []
    for entry in saved["streams"]:
        holders = ((_find(simulation, path), str(name)) for path, name in entry["places"])
        places = [
            (own, next((key for key in _members(own) if str(key) == name), name))
            for own, name in holders
            if own is not GONE
        ]
        found.append((entry["state"], places))
    streams.write_streams(found)


def _find(simulation: Simulation, path: str) -> Any:
    obj, rest = simulation.earlier_root(), f"{path}.".removeprefix("env.")
    while obj is not GONE:
        while is_a(obj, "dm_control.suite.wrappers.pixels", "Wrapper"):
            obj = obj._env
        if any(is_a(obj, *name) for name in _SETTINGS):
            return {}
        if not rest:
            break
        own = _members(obj)
        key = max((key for key in own if rest.startswith(f"{key}.")), key=lambda key: len(str(key)), default=GONE)
        obj, rest = own.get(key, GONE), rest.removeprefix(f"{key}.")
    return obj


def _is_described_by(obj: Any, kind: str) -> bool:
    size = f" of {len(obj)}" if isinstance(obj, list | tuple | deque) else ""
    return kind.startswith(f"{type(obj).__name__}{size} ")


def _members(obj: Any) -> dict[Any, Any]:
    return members(obj, _kind(obj))


def _kind(obj: Any) -> Kind:
    return Kind.OBJECT if (kind := kind_of(obj)) is Kind.DECLARED else kind


def _take_back_values(set_up: SetUp, layers: Collection[str] | None) -> None:
    """The loading env's own progress. The objects that it has made stay, since the record fills those."""
    for node in set_up.changed_leaves():
        if (layers is None or node.layer in layers) and isinstance(node.content, bytes):
            guard_items(own := memory.bytes_of(node.get()))
            own[:] = np.frombuffer(node.content, np.uint8)
    for node, now, keys in list(set_up.changed_members()):
        if (layers is None or node.layer in layers) and node.members is not None and node.kind is not Kind.CLASS:
            old = {key: value for key, value in node.members.items() if type(value) is not Node}
            plain = {key for key in keys if _is_plain(now.get(key)) and (key in old or node.kind not in WITH_NAMES)}
            new = {key: value for key, value in now.items() if key not in plain} | {
                key: old[key] for key in keys if key in plain and key in old
            }
            write_members(
                node.get(),
                node.kind,
                dict(sorted(new.items(), key=lambda item: (type(item[0]) is str, item[0])))
                if node.kind is Kind.SEQUENCE
                else new,
                now,
            )


def _is_plain(value: Any) -> bool:
    if (kind := kind_of(value)) in (Kind.MAPPING, Kind.SEQUENCE, Kind.FROZEN):
        return all(own is value or _is_plain(own) for own in members(value, kind).values())
    return kind in (Kind.VALUE, Kind.MEMORY, Kind.VIEW, Kind.TENSOR)


def _assign(holder: Any, changes: Mapping[Any, Any], set_up: SetUp) -> None:
    if (kind := _kind(holder)) not in (Kind.OBJECT, Kind.MAPPING, Kind.SEQUENCE):
        return
    new = dict(old := members(holder, kind))
    for key, change in changes.items():
        if kind is Kind.OBJECT and shadows_a_method(type(holder), key):
            raise ValueError(f"it would replace the method {key} of a {type(holder).__name__}")
        if change[0] == "gone":
            new.pop(key) if key in old and _is_plain(old[key]) else None  # or it had only stopped being plain
        elif key not in old or _is_plain(old[key]) or (change[0] == "value" and kind_of(old[key]) is Kind.SEQUENCE):
            new[key] = _in_place_of(old.get(key), _changed(old.get(key), change, key), set_up)
    write_members(holder, kind, new, old)


def _changed(value: Any, change: Any, key: Any) -> Any:
    match change:
        case "value", new:
            return new
        case "elements", shape, indices, values if isinstance(value, np.ndarray) and value.shape == shape:
            (array := value.copy()).flat[indices] = values
            return array
        case "entries", changes, order if isinstance(value, dict):
            entries = {**value, **{k: _changed(value.get(k), own, k) for k, own in changes.items() if own[0] != "gone"}}
            (new := value.copy()).clear()
            new.update(
                {
                    k: entries[k]
                    for k in (*(order or ()), *entries)
                    if k in entries and changes.get(k, ("",))[0] != "gone"
                }
            )
            return new
    raise ValueError(f"this env has nothing like its {key}")


def _in_place_of(current: Any, value: Any, set_up: SetUp) -> Any:
    """Containers are filled in place, and so are the set-up's arrays if views or other holders share them."""
    if type(current) is not type(value) or current is value:
        return value
    if isinstance(current, np.ndarray):
        is_shared = current.base is not None or (
            (node := set_up.node_of(current)) is not None and len(node.holders) > 1
        )
        if not (is_shared and (current.shape, current.dtype) == (value.shape, value.dtype) and current.flags.writeable):
            return value
        guard_items(current)
        current[...] = value
    elif isinstance(current, dict | list | deque | set):
        guard_items(current)
        refill(
            current,
            {k: _in_place_of(current.get(k), v, set_up) for k, v in value.items()}
            if isinstance(current, dict)
            else value,
        )
    else:
        return value
    return current
