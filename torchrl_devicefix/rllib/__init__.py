"""The fix for RLlib's DQN. Nothing here imports ray."""

import re
import sys

from torchrl_devicefix.swap import Fix

FIRST_FIXED_RELEASE = (2, 60)


def _fixed_upstream() -> str | None:
    import importlib.metadata  # here, because it would be a fifth of the package's import time

    try:
        version = getattr(sys.modules.get("ray"), "__version__", None) or importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return None
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    return f"ray {version} has this fix itself" if release >= FIRST_FIXED_RELEASE else None


FIXES: tuple[Fix, ...] = (
    Fix(
        "rllib.dqn_exploration",
        "Up to ray 2.59, RLlib's DQN draws its epsilon sample on the CPU and crashes on an accelerator.",
        source="rllib.dqn",
        after="ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module",
        not_needed=_fixed_upstream,
    ),
)
