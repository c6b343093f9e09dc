"""``check_env_specs`` and an ``EnvCreator`` step an env only to look at it. Those are no steps of a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.compiler import is_compiling
from torchrl.envs import EnvBase, EnvCreator, ParallelEnv, SerialEnv, VecNorm, VecNormV2
from torchrl.envs.utils import check_env_specs

from torchrl_devicefix.simulation.watch import Event, watching
from torchrl_devicefix.state.running_stats import COUNT_WITHOUT_STEPS, normalisers_of, only_looking
from torchrl_devicefix.swap import Fix, Upstream, fix_function
from torchrl_devicefix.swap.steering import is_called_by, shadowed
from torchrl_devicefix.workers.calls import held_in_workers
from torchrl_devicefix.workers.nesting import batched_base, innermost_here

FIX = Fix(
    "envs.trials",
    "The few steps of check_env_specs or an EnvCreator pass for a normaliser's statistics, and for the start of a run.",
    remedy="They count as neither.",
)
_PROBED = "_counts_after_probing"


@fix_function(FIX, "rollout", EnvBase)
def _rollout(env: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    # The function itself cannot be wrapped, since a script may have imported it before the plugin.
    if is_compiling() or not is_called_by(check_env_specs):
        return upstream(*args, **kwargs)
    with trial(env):
        return upstream(*args, **kwargs)


@contextlib.contextmanager
def trial(env: EnvBase) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        simulations = [own._simulation() for own in innermost_here(env) if hasattr(type(own), "_simulation")]
        stack.enter_context(watching(simulations, Event.TRIAL))
        pending = [env]
        while pending:
            stack.enter_context(only_looking(normalisers_of(own := pending.pop())))
            if isinstance(batched := batched_base(own), SerialEnv):
                pending += batched._envs
            elif isinstance(batched, ParallelEnv):
                stack.enter_context(held_in_workers(batched, trial))
        yield


def _reset_of_normaliser(norm: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        return upstream(*args, **kwargs)
    with only_looking([norm]):
        return upstream(*args, **kwargs)


fix_function(FIX, "_reset", VecNorm, VecNormV2)(_reset_of_normaliser)


@fix_function(FIX, "init_", EnvCreator)
def _probe(creator: Any, upstream: Upstream) -> Any:
    create, probed = creator.create_env_fn, []
    with contextlib.ExitStack() as stack:

        def create_and_watch(**kwargs: Any) -> Any:
            probed.extend(normalisers_of(env := create(**kwargs)))
            stack.enter_context(only_looking(probed))
            return env

        with shadowed(creator, create_env_fn=create_and_watch):
            result = upstream()
    vars(creator)[_PROBED] = [vars(norm).get(COUNT_WITHOUT_STEPS) for norm in probed]
    return result


@fix_function(FIX, "__call__", EnvCreator)
def _create(creator: Any, upstream: Upstream, **kwargs: Any) -> Any:
    env = upstream(**kwargs)  # with the statistics of the one that was probed
    for norm, count in zip(normalisers_of(env), vars(creator).get(_PROBED, ()), strict=False):
        vars(norm)[COUNT_WITHOUT_STEPS] = count
    return env
