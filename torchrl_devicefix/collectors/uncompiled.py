"""A collector's state loads whether or not its policy, or any part of it, was compiled on either side."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torchrl.collectors import Collector, MultiCollector

from torchrl_devicefix.state.compiled_keys import fitted
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "collectors.compiled_state",
    "The state of a collector with a compiled policy does not fit one with that policy uncompiled, nor the reverse.",
    remedy="It loads in both directions, also in a trainer.",
)


def _load_state_dict(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
    with _fitting_policies(self):
        upstream(*args, **kwargs)


class CollectorCompiledState(Collector):
    load_state_dict = fix(FIX)(_load_state_dict)


class MultiCollectorCompiledState(MultiCollector):
    load_state_dict = fix(FIX)(_load_state_dict)


@contextlib.contextmanager
def _fitting_policies(collector: Any) -> Iterator[None]:
    """The state of the user's own policy is in a sealed record, so it is renamed where it arrives."""
    held = (getattr(collector, name, None) for name in ("_policy_w_state_dict", "_orig_policy", "policy"))
    with contextlib.ExitStack() as stack:
        for policy in {policy for policy in held if isinstance(policy, nn.Module)}:
            load = functools.partial(_load_fitted, policy, policy.load_state_dict)
            stack.enter_context(shadowed(policy, load_state_dict=load))
        yield


def _load_fitted(policy: nn.Module, load: Upstream, state: Any, *args: Any, **kwargs: Any) -> Any:
    return load(fitted(state, policy), *args, **kwargs)
