"""Rewrite the table in docs/fixes.md from the areas' lists of fixes: python tools/catalogue.py

The symptoms come from the code. The last column is written in the page, and is kept.
"""

import re
from pathlib import Path

from torchrl_devicefix.swap.catalogue import all_fixes

PAGE = Path(__file__).parent.parent / "docs" / "fixes.md"
HEADER = "| Name | On stock torchrl | With the fix |\n|---|---|---|\n"
TABLE = re.compile(re.escape(HEADER) + r"(?:\|.*\n)*")


def behaviours(page: str) -> dict[str, str]:
    return dict(re.findall(r"^\| `([\w.]+)` \| .* \| (.*) \|$", page, re.MULTILINE))


def render(page: str) -> str:
    written = behaviours(page)
    rows = [f"| `{fix.name}` | {fix.reason} | {written.get(fix.name, '')} |\n" for fix in all_fixes().values()]
    return TABLE.sub(lambda _: HEADER + "".join(rows), page)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
