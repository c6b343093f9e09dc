"""Records of earlier format versions, brought into today's form. Plain entries have had one form throughout."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.state import codec

_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
DM_CONTROLS_PHYSICS = "core._physics"


def from_version_1(owner: str, data: bytes) -> dict[str, Any]:
    """The record in the form of version 2."""
    return _simulation_1(data) if owner == "simulation" else _collector_1(data)


def from_version_2(owner: str, record: dict[str, Any]) -> dict[str, Any]:
    """Only the simulation of a single env has changed its form. One within another record has a version of its own."""
    return _simulation_2(record) if owner == "simulation" and "changes" in record else record


def copy_from_version_2(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a pickle of a Gymnasium env holds: every value, where a save holds what has changed."""
    models = {
        path: _all_changed({part: _all_changed(own) for part, own in model.items()}, False)
        for path, model in saved["models"].items()
    }
    attributes = _all_changed({path: _all_changed(own) for path, own in saved["python"].items()}, False)
    changes = _all_changed({"python": attributes, "models": _all_changed(models, False)}, False)
    return _simulation_2({**saved, "changes": changes, "layers": {}})


def tensordict_from_version_2(old: Any) -> Any:
    """Outside replay buffers, a tensordict had a code of its own, made of dicts."""
    if not isinstance(old, dict):
        return ["tensor", old, "cpu"]
    if "unbatched" in old:
        return ["unbatched", tensordict_from_version_2(old["unbatched"]), old["batch_size"]]
    if "value" in old:
        kind = ["metadata", old["class"].split(":")] if "class" in old else ["shared"]
        return [*kind, ["object", old["value"]], old["batch_size"]]
    if "fields" in old:
        return [
            "class",
            old["class"].split(":"),
            tensordict_from_version_2(old["fields"]),
            ["object", dict(old["other_fields"])],
        ]
    if "rows" in old:
        return [
            "values" if old["non_tensor"] else "stack",
            list(map(tensordict_from_version_2, old["rows"])),
            old["dim"],
        ]
    entries = {key: tensordict_from_version_2(value) for key, value in old["entries"].items()}
    return ["tensordict", entries, old["batch_size"], old["names"], None]


def _collector_1(data: bytes) -> dict[str, Any]:
    record = codec.torch_loads(data)
    if "env" in record:
        record["env"] = {**_env_1(record["env"]), "shapes": record.pop("shapes", None)}
    return record


def _env_1(snapshot: dict[str, Any]) -> dict[str, Any]:
    for transform in snapshot["transforms"]:
        transform["metadata"] = getattr(transform["state"], "_metadata", None)
    for worker in snapshot.get("workers", ()):
        _env_1(worker)
    return {**snapshot, "shapes": None}


def _simulation_1(data: bytes) -> dict[str, Any]:
    """Version 1 kept no track of what had changed, so all that it holds counts as progress."""
    old = json.loads(data)
    objects, physics = old["python"], old["physics"]
    values = {path: {name: _decoded(code) for name, code in entry.get("values", ())} for path, entry in objects.items()}
    settings = {"python": _all_changed({path: _all_changed(own) for path, own in values.items() if own}, False)}
    if physics is not None:
        settings |= {part: _all_changed(_decoded(physics[part])) for part in ("model", "options")}
        physics = {**physics, "data": _decoded(physics["data"])}
    return {
        "task": old["task"],
        "episode_start": _decoded(old["episode_start"]),
        "changes": _all_changed(settings, False),
        "streams": {path: _decoded(entry["stream"]) for path, entry in objects.items() if "stream" in entry},
        "physics": physics,
    }


def _all_changed(values: Mapping[Any, Any], are_values: bool = True) -> tuple[Any, ...]:
    return "entries", {name: ("value", own) if are_values else own for name, own in values.items()}, None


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
            return codec.rebuild("deque", list(map(_decoded, items)), maxlen)
        case ["in flight", fields]:
            return codec.rebuild("in flight", _decoded(fields))
        case ["enum", name, member]:
            return codec.rebuild("enum", name, _decoded(member))
        case ["namedtuple", name, items]:
            return codec.rebuild("namedtuple", name, list(map(_decoded, items)))
    return code


def _simulation_2(old: dict[str, Any]) -> dict[str, Any]:
    """Its attributes become ``assignments``, which ``simulation.earlier_formats`` applies."""
    changes = _entries(old["changes"])
    record = {key: value for key, value in old.items() if key not in ("changes", "physics")} | {
        "obstacle": old.get("obstacle") and f"{old['obstacle']}.",
        "assignments": {path: _entries(own) for path, own in _entries(changes.get("python")).items() if _entries(own)},
        "drawn": changes["drawn"][1] if "drawn" in changes else {},
        "process_streams": old.get("global_streams", {}),  # an env that drew from them held them
        "structure": old.get("structure", {}),
        "needs_every_path": "layers" not in old,
    }
    if "layers" in old:  # of Gymnasium
        names = {
            path: path.removeprefix("env.") + (".ale" if "emulator" in own else "")
            for path, own in old.get("engines", {}).items()
        }
        engines = {names[path]: own for path, own in old.get("engines", {}).items()}
        models = {names[path]: _entries(_entries(changes.get("models")).get(path)) for path in names}
        record |= {"library": "Gymnasium"}
        record["workers"] = list(map(_simulation_2, old.get("workers", ())))
        record["cameras"] = {path.split(".")[1]: own for path, own in old.get("cameras", {}).items()}
    else:
        record |= {"library": "DMControl", "layers": old["task"]}
        engines = {} if old["physics"] is None else {DM_CONTROLS_PHYSICS: old["physics"]}
        models = dict.fromkeys(engines, changes)
        record["streams"] = [
            {"state": state, "places": [path.rpartition(".")[::2]]} for path, state in old["streams"].items()
        ]
    layers = [*old.get("layers", ["core", "task"]), *(name.partition(".")[0] for name in engines)]
    models = {name: {"changes": _model_2(own), "set_up": {}} for name, own in models.items()}
    return record | {"engines": engines, "models": models, "progress": {"layers": list(dict.fromkeys(layers))}}


def _entries(change: Any) -> dict[Any, Any]:
    """The changes by key within that of a dict."""
    if change and change[0] == "value" and isinstance(change[1], dict):
        return _all_changed(change[1])[1]
    return change[1] if change and change[0] == "entries" else {}


def _model_2(parts: Mapping[str, Any]) -> dict[str, Any]:
    options = _entries(parts.get("options")).items()
    named = {name if "." in name or name.startswith("flg_") else f"opt.{name}": own for name, own in options}
    changes = {}
    for name, change in (_entries(parts.get("model")) | named).items():
        if change[0] == "elements":
            changes[name] = tuple(change[1:])
        elif change[0] == "value":
            changes[name] = np.shape(change[1]), None, np.ravel(change[1])
    return changes
