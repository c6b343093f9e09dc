"""``rand_action`` for DMControl envs: the same numbers from the same generator, with far fewer torch calls."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.fast.stepper import FIX
from torchrl_devicefix.swap import StandIn, Upstream, fix_function

_BOUNDED = StandIn(FIX, Bounded, "rand")
COMPOSITE = StandIn(FIX, Composite, "rand")
_RAND_ACTION = StandIn(FIX, EnvBase, wraps=("rand_action",))


class HostSampler:
    """Draws from a ``Bounded`` spec into numpy arrays."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._bounds = spec, tuple(spec.space)
        self._low, self._high = (bound.numpy(force=True) for bound in self._bounds)
        self._limits = (self._low.tobytes(), self._high.tobytes())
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
            and _BOUNDED.holds(spec)
        )


_samplers: weakref.WeakKeyDictionary[Any, HostSampler] = weakref.WeakKeyDictionary()


def host_sampler(env: Any, spec: Any) -> HostSampler | None:
    """A sampler for the env's action spec, if the spec allows one."""
    sampler = _samplers.get(env)
    if sampler is not None and sampler.is_current(spec):
        return sampler
    if not (isinstance(spec, Bounded) and spec.device.type == "cpu" and _BOUNDED.holds(spec)):
        return None
    low, high = spec.space
    if spec.dtype not in (torch.float32, torch.float64) or not low.dtype == high.dtype == spec.dtype:
        return None
    span = high - low
    # Otherwise rounding could cross a bound, and upstream's clipping would matter.
    if not spec.shape or span.shape != spec.shape or not (span.isfinite() & (span >= 0) & (span + low <= high)).all():
        return None
    with torch.inference_mode(False):  # its scratch tensor is written in any mode
        sampler = _samplers[env] = HostSampler(spec)
    return sampler


# Declared without a subclass, so that no drop-in inherits it: a TransformedEnv that changes the action refuses
# a base env whose class has a rand_action of its own.
@fix_function(FIX, "rand_action", EnvBase)
def _rand_action(env: Any, upstream: Upstream, tensordict: Any = None) -> Any:
    base = env._modules["base_env"] if isinstance(env, TransformedEnv) else env
    if type(tensordict) is not TensorDict or not isinstance(base, stock.DMControlWrapper):
        return upstream(tensordict)
    if tensordict._batch_size or not _RAND_ACTION.holds(EnvBase):
        return upstream(tensordict)
    actions = env.input_spec._specs["full_action_spec"]
    if type(actions) is Composite and len(actions._specs) == 1 and not actions.shape and COMPOSITE.holds(actions):
        ((key, spec),) = actions._specs.items()
        if (sample := host_sampler(env, spec)) is not None:
            return tensordict._set_str(key, torch.from_numpy(sample()), inplace=False, validated=False)
    return upstream(tensordict)
