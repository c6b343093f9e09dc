"""An env remembers the seeds that it is given."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase

from torchrl_devicefix.state.seeds import note_seed
from torchrl_devicefix.swap import Fix, Upstream, fix_function

FIX = Fix(
    "envs.seeds",
    "An env forgets its seed, so a load cannot tell a resumed run from a seed sweep.",
    remedy="With the saved run's seed, or none, a load resumes. With another, the env keeps its own random streams.",
)


@fix_function(FIX, "set_seed", EnvBase)
def _set_seed(env: Any, upstream: Upstream, seed: Any = None, *args: Any, **kwargs: Any) -> Any:
    result = upstream(seed, *args, **kwargs)
    # torchrl's own envs, and those written after its tutorial, draw a 64-bit seed when they are given none.
    is_being_built = "_is_spec_locked" not in vars(env)
    if not (is_being_built and isinstance(seed, int) and seed >> 32):
        note_seed(env, seed)
    return result
