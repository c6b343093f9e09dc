"""Amounts of memory as people write them. GB is 2**30 bytes here, as it is on a graphics card's box."""

from __future__ import annotations

import re

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(size: str | int) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(?:i?B)?|B)", size, re.I) if isinstance(size, str) else None
    count = int(float(match[1]) * 1024 ** "BKMGT".index((match[2] or "B").upper())) if match else size
    if type(count) is not int or count < 1:
        raise ValueError(f"Expected an amount of memory with its unit, such as 8GB or 512MB, but got {size!r}.")
    return count


def format_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{count / 1024**power:.2f} {_UNITS[power]}" if power else f"{count} bytes"
