"""``rand_action``: the same numbers from the same generator, with far fewer torch calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.compiler import is_compiling
from torchrl.data import Bounded, Composite
from torchrl.envs import EnvBase

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.envs.stepping.stepper import Cached
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function

_FLOATS = (torch.float32, torch.float64)
_SAMPLER = "sampler of actions"


class HostSampler(Cached):
    """Draws from a ``Bounded`` spec into numpy arrays."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._bounds = spec, tuple(spec.space)
        self._low, self._high = (bound.numpy(force=True) for bound in self._bounds)
        self._limits = (self._low.tobytes(), self._high.tobytes())
        self.is_exact = _is_simply_scaled(spec)
        if not self.is_exact:
            return
        self._span = self._high - self._low
        uniform = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        self._draw, self._unit = uniform.uniform_, uniform.numpy()

    def __call__(self) -> np.ndarray:
        self._draw()
        return self._unit * self._span + self._low

    def is_current(self, spec: Any) -> bool:
        """Whether the bounds are still the same. Users change them in place."""
        return (
            spec is self._spec
            and spec.space._low is self._bounds[0]
            and spec.space._high is self._bounds[1]
            and (self._low.tobytes(), self._high.tobytes()) == self._limits
        )


class RandomActions:
    """Gives ``fix`` a faster ``rand_action`` for each env that it ``serves``, under any transforms."""

    def __init__(self, fix: Fix, serves: Callable[[Any], bool]) -> None:
        self.composite = StandIn(fix, Composite, "rand")
        self._bounded = StandIn(fix, Bounded, "rand")
        self._gate = StandIn(fix, EnvBase, wraps=("rand_action",))
        self._serves = serves
        # Declared without a subclass, so that no drop-in inherits it: a TransformedEnv that changes the action refuses
        # a base env whose class has a rand_action of its own.
        fix_function(fix, "rand_action", EnvBase)(self._rand_action)

    def host_sampler(self, env: Any, spec: Any) -> HostSampler | None:
        """A sampler for the env's action spec, if the spec allows one."""
        if not (isinstance(spec, Bounded) and spec.dtype in _FLOATS and spec.device == CPU):
            return None
        if not self._bounded.holds(spec):
            return None
        cache = env.__dict__.get("_cache", {})
        if (sampler := cache.get(_SAMPLER)) is None or not sampler.is_current(spec):
            with torch.inference_mode(False):  # its scratch tensor is written in any mode
                sampler = cache[_SAMPLER] = HostSampler(spec)
        return sampler if sampler.is_exact else None

    def _rand_action(self, env: Any, upstream: Upstream, tensordict: Any = None) -> Any:
        if is_compiling() or type(tensordict) is not TensorDict or tensordict._batch_size:
            return upstream(tensordict)
        if not (self._serves(env._modules.get("base_env", env)) and self._gate.holds(EnvBase)):
            return upstream(tensordict)
        actions = env.input_spec["full_action_spec"]
        if type(actions) is not Composite or len(actions._specs) != 1 or actions.shape or actions.data_cls is not None:
            return upstream(tensordict)
        ((key, spec),) = actions._specs.items()
        if not self.composite.holds(actions) or (sample := self.host_sampler(env, spec)) is None:
            return upstream(tensordict)
        return tensordict._set_str(key, torch.from_numpy(sample()), inplace=False, validated=False)


def _is_simply_scaled(spec: Any) -> bool:
    """Whether rounding can cross no bound, so that upstream's clipping does not matter."""
    low, high = spec.space
    if not low.dtype == high.dtype == spec.dtype or not spec.shape or (span := high - low).shape != spec.shape:
        return False
    return bool((span.isfinite() & (span >= 0) & (span + low <= high)).all())
