"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns of numbers are aligned to the right, and others to the left."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    justify = [str.rjust if isinstance(cell, int) else str.ljust for cell in (rows[0] if rows else header)]
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(justify, row, widths, strict=True)).rstrip()
        for row in cells
    )


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
