"""The fix for RLlib's DQN. Nothing here imports ray."""

import re
import sys

FIRST_FIXED_RELEASE = (2, 60)


def fixed_upstream() -> str | None:
    import importlib.metadata  # here, because it would be a fifth of the package's import time

    try:
        version = getattr(sys.modules.get("ray"), "__version__", None) or importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return None
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    return f"ray {version} has this fix itself" if release >= FIRST_FIXED_RELEASE else None
