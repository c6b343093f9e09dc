"""Why an installed library does without a fix. ``status`` may ask before it is imported, and must not import it."""

from __future__ import annotations

import inspect
import re
import sys

_OLDEST_REVIEWED_TENSORDICT = (0, 15, 7)


def compiled_trees() -> str | None:
    return "torchrl's compiled segment trees import" if "torchrl._torchrl" in sys.modules else None


def older_tensordict() -> str | None:
    tensordict = sys.modules.get("tensordict")
    if tensordict and tuple(map(int, re.findall(r"\d+", tensordict.__version__)[:3])) < _OLDEST_REVIEWED_TENSORDICT:
        return f"it speeds up code that tensordict has from {'.'.join(map(str, _OLDEST_REVIEWED_TENSORDICT))} on"
    return None


def native_apply() -> str | None:
    torch = sys.modules.get("torch")
    is_native = torch and inspect.isbuiltin(torch.autograd.Function.apply)
    return "this torch applies autograd functions in C++, with no shorter way" if is_native else None
