"""Reading errors, without importing torch."""

from __future__ import annotations

import re
from collections.abc import Iterator

MIXED_DEVICES = re.compile(
    r"(same|different|two|other) devices?\b|devices? (mismatch|differ|must match)"
    r"|input type \(.*\) and (weight|bias) type \(.*(cuda|mps|xpu).*\)|input type \(.*(cuda|mps|xpu).*\) and"
    r"|placeholder storage has not been allocated on|is on \S+,? (device )?but|expected (a )?device .* but",
    re.IGNORECASE,
)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it, outermost first."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
