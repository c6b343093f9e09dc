"""The versioned entries that the plugin adds to state dicts, where stock torchrl ignores them.

A record is one string of bytes. Multi-process collectors and checkpoint back ends each change some Python value on
the way, and ``torch.distributed.checkpoint`` loads a tensor only into one of the same size.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchrl_devicefix.state import codec, migrations, resume_warning

KEY = "devicefix"
VERSION = 3
# True in the state of a simulation that holds its random streams and statistics, but not its running episode.
NEEDS_RESET = "needs_reset"


def stamp(**fields: Any) -> dict[str, Any]:
    """An entry of plain fields."""
    return {"version": VERSION, **fields}


def is_readable(entry: object) -> bool:
    return isinstance(entry, Mapping) and entry.get("version") in range(1, VERSION + 1)


def note(metadata: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """An entry that a module can do without. Empty if there is none that can be read."""
    return metadata[name] if is_readable(metadata.get(name)) else {}


def checked(entry: Any, owner: str, field: str) -> Any:
    """A field of an entry that a load depends on."""
    if not isinstance(entry, Mapping) or not {"version", field} <= entry.keys():
        raise ValueError(f"The {owner}'s state is truncated: its {KEY!r} entry needs a 'version' and {field!r}.")
    if not is_readable(entry):
        raise ValueError(f"The {owner}'s state has format version {entry['version']}; 1 to {VERSION} can be read.")
    return entry[field]


def seal(record: Mapping[str, Any]) -> dict[str, Any]:
    data = codec.dumps(record)
    codec.check_size(len(data) + 4)
    return stamp(data=data + _checksum(data))


def unseal(entry: Any, owner: str) -> dict[str, Any]:
    """The record of ``owner``, in today's form."""
    data = checked(entry, owner, "data")
    try:
        data = data.cpu().contiguous().numpy().data if isinstance(data, torch.Tensor) else memoryview(data)
        codec.check_size(len(data))
        if entry["version"] == 1:
            record = migrations.from_version_1(owner, codec.inflated(data))
        elif _checksum(data[:-4]) == data[-4:]:
            record = dict(codec.loads(data[:-4]))
        else:
            raise ValueError("its checksum is wrong")
        return record if entry["version"] == VERSION else migrations.from_version_2(owner, record)
    except Exception as error:
        raise ValueError(f"The {owner}'s state is truncated or damaged: {error}.") from error


def unseal_simulation(state: Any) -> dict[str, Any]:
    """The record in what a user has passed to ``set_simulation_state``."""
    if not isinstance(state, Mapping) or "data" not in state:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise ValueError(f"Expected a simulation state from get_simulation_state(), but got {found}.")
    return unseal(state, "simulation")


def add_record(state: dict[str, Any], record: Callable[[], Mapping[str, Any]], lost: str) -> None:
    """Our additions never break a save. ``lost`` says what the user does without, if the record cannot be held."""
    try:
        state[KEY] = seal(record())
    except Exception as error:
        resume_warning.warn(f"{lost}, because {str(error).strip() or repr(error)}.")


def read_record(state: Any, owner: str, *required: str) -> dict[str, Any] | None:
    """Check the state of ``owner`` and return its record, or ``None`` if stock torchrl wrote it."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A {owner}'s state is a dict from its state_dict(), but got a {type(state).__name__}.")
    if missing := [key for key in required if key not in state]:
        raise KeyError(f"The {owner}'s state is incomplete: it lacks {', '.join(map(repr, missing))}.")
    return unseal(state[KEY], owner) if KEY in state else None


def _checksum(data: Any) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
