"""The reader of records. It knows only the pickle opcodes that the writer emits, so a record is a tree of data.

Without a memo, no record is larger in memory than in proportion to its bytes.
"""

from __future__ import annotations

import io
import pickletools
from collections.abc import Callable
from typing import Any

DEEPEST = 2000  # hashing a much deeper tuple overflows the C stack
_LITERALS = frozenset(
    (
        *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "NONE"),
        *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
    )
)
_EMPTY: dict[str, Callable[[], Any]] = {
    **{"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set, "EMPTY_TUPLE": tuple},
    **{"NEWFALSE": bool, "NEWTRUE": lambda: True},
}
# How many items each takes from the stack; None for all since the last mark.
_MAKERS: dict[str, int | None] = {
    "TUPLE1": 1,
    "TUPLE2": 2,
    "TUPLE3": 3,
    "TUPLE": None,
    "FROZENSET": None,
    "BINPERSID": 1,
}
_FILLERS: dict[str, tuple[int | None, type]] = {
    **{"APPEND": (1, list), "APPENDS": (None, list), "ADDITEMS": (None, set)},
    **{"SETITEM": (2, dict), "SETITEMS": (None, dict)},
}


def read(data: bytes | memoryview, rebuild: Callable[..., Any]) -> Any:
    """``rebuild`` makes the values that the writer has taken apart."""
    stack: list[Any] = []
    depths: list[int] = []
    marks: list[int] = []

    def take(count: int | None) -> tuple[list[Any], int]:
        start = marks.pop() if count is None else len(stack) - count
        if not (marks[-1] if marks else 0) <= start <= len(stack):
            raise ValueError("its items are out of order")
        items, depth = stack[start:], max(depths[start:], default=0) + 1
        if depth > DEEPEST:
            raise ValueError(f"it is nested more than {DEEPEST} deep")
        del stack[start:], depths[start:]
        return items, depth

    for opcode, argument, _ in pickletools.genops(io.BytesIO(data)):
        if (name := opcode.name) in _LITERALS or name in _EMPTY:
            stack.append(argument if name in _LITERALS else _EMPTY[name]())
            depths.append(0)
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _MAKERS:
            items, depth = take(_MAKERS[name])
            stack.append(
                rebuild(*items[0]) if name == "BINPERSID" else (frozenset if name == "FROZENSET" else tuple)(items)
            )
            depths.append(depth)
        elif name in _FILLERS:
            items, depth = take(_FILLERS[name][0])
            _fill(stack[-1], _FILLERS[name][1], items)
            depths[-1] = max(depths[-1], depth)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the pickle opcode {name}, and a record holds only data")
    (value,) = stack
    return value


def _fill(container: Any, cls: Any, items: list[Any]) -> None:
    if type(container) is not cls:
        raise ValueError(f"it fills a {type(container).__name__} as if it were a {cls.__name__}")
    (cls.extend if cls is list else cls.update)(
        container, zip(items[::2], items[1::2], strict=True) if cls is dict else items
    )
