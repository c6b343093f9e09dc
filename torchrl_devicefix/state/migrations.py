"""Records of earlier format versions, brought into today's form. Plain entries have had one form throughout."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from typing import Any

from torchrl_devicefix.state import codec
from torchrl_devicefix.state.changes import ENTRIES, VALUE

_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def _collector(data: bytes) -> dict[str, Any]:
    record = codec.torch_loads(data)
    if "env" in record:
        record["env"] = {**_env(record["env"]), "shapes": record.pop("shapes", None)}
    return record


def _env(snapshot: dict[str, Any]) -> dict[str, Any]:
    for transform in snapshot["transforms"]:
        transform["metadata"] = getattr(transform["state"], "_metadata", None)
    for worker in snapshot.get("workers", ()):
        _env(worker)
    return {**snapshot, "shapes": None}


def _simulation(data: bytes) -> dict[str, Any]:
    """Version 1 kept no track of what had changed, so all that it holds counts as progress."""
    old = json.loads(data)
    objects, physics = old["python"], old["physics"]
    values = {path: {name: _decoded(code) for name, code in entry.get("values", ())} for path, entry in objects.items()}
    settings = {"python": (ENTRIES, {path: _all_changed(own) for path, own in values.items() if own}, None)}
    if physics is not None:
        settings |= {part: _all_changed(_decoded(physics[part])) for part in ("model", "options")}
        physics = {**physics, "data": _decoded(physics["data"])}
    return {
        "task": old["task"],
        "episode_start": _decoded(old["episode_start"]),
        "changes": (ENTRIES, settings, None),
        "streams": {path: _decoded(entry["stream"]) for path, entry in objects.items() if "stream" in entry},
        "physics": physics,
    }


def _all_changed(values: dict[Any, Any]) -> tuple[Any, ...]:
    return ENTRIES, {name: (VALUE, value) for name, value in values.items()}, None


def _decoded(code: Any) -> Any:
    match code:
        case ["numpy", dtype, shape, text]:
            return codec.rebuild("array", dtype, shape, base64.b64decode(text))
        case [kind, items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(_decoded, items))
        case ["dict" | "OrderedDict" | "defaultdict" as kind, items]:
            pairs = [(_decoded(key), _decoded(item)) for key, item in items]
            return dict(pairs) if kind == "dict" else codec.rebuild(kind, pairs, *([{}] * (kind == "OrderedDict")))
        case ["deque", items, maxlen]:
            return codec.rebuild("deque", map(_decoded, items), maxlen)
        case ["in flight", fields]:
            return codec.rebuild("in flight", _decoded(fields))
        case ["enum", name, member]:
            return codec.rebuild("enum", name, _decoded(member))
        case ["namedtuple", name, items]:
            return codec.rebuild("namedtuple", name, map(_decoded, items))
    return code


FROM_VERSION_1: dict[str, Callable[[bytes], dict[str, Any]]] = {
    "collector": _collector,
    "recorder": _collector,
    "simulation": _simulation,
}
