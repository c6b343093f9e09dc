"""A step of a TransformedEnv. Its transforms are called as upstream calls them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import Compose, DTypeCastTransform, EnvBase, Transform, TransformedEnv

from torchrl_devicefix.envs.stepping.adapter import Adapter
from torchrl_devicefix.envs.stepping.stepper import Step, Stepper, direct_stepper, is_watched
from torchrl_devicefix.envs.stepping.transitions import is_plain, step_copy
from torchrl_devicefix.simulation.watch import stepping
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function
from torchrl_devicefix.swap.overrides import stock_attribute

_PASSES = ("_inv_call", "_step", "_post_step_mdp_hooks")
_STOCK_STEP = stock_attribute(TransformedEnv, "_step")
# These do nothing for a transform that has no in_keys_inv.
_INVERSES_BY_KEY = tuple(stock_attribute(kind, "_inv_call") for kind in (Transform, DTypeCastTransform))


def install(fix: Fix, serves: Callable[[Any], bool]) -> None:
    """Give ``fix`` the fast paths of each TransformedEnv whose base env it ``serves``."""
    gates = _Gates(fix)
    adapter = Adapter(
        fix,
        TransformedEnv,
        lambda env: _TransformedStepper(env, gates),
        *("_step", "_post_step_mdp_hooks"),
        also=(gates.inverse,),
        unless=gates.objection,
        serves=lambda env: serves(env._modules["base_env"]),
    )
    adapter.install()
    inner = StandIn(fix, TransformedEnv, wraps=("_step",), also=(gates.inverse,), unless=gates.objection)

    @fix_function(fix, "_step", TransformedEnv)
    def _step(env: Any, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        stepper = adapter.stepper_for(env, inner)
        if stepper is None or not is_plain(tensordict, stepper.shape):
            return upstream(tensordict)
        return stepper.step(env, tensordict)[0]


class _Gates:
    def __init__(self, fix: Fix) -> None:
        self.compose = StandIn(fix, Compose, "inv", *_PASSES)
        self.single = StandIn(fix, Transform, "inv")
        self.inverse = StandIn(fix, Transform, "_inv_call")
        self.done = StandIn(fix, EnvBase, "_complete_done")
        StandIn(fix, DTypeCastTransform, "_inv_call")  # for the review of its source

    def objection(self, env: Any) -> str | None:
        transform = env._modules.get("_transform")
        if transform is None or not (self.compose if isinstance(transform, Compose) else self.single).holds(transform):
            return "the env's transform has a pass of its own"
        return "the env has run_type_checks" if env._modules["base_env"].run_type_checks else None


class _TransformedStepper(Stepper):
    def __init__(self, env: Any, gates: _Gates) -> None:
        super().__init__(env)
        self._gates = gates
        self._base = base = env._modules["base_env"]
        self._base_device = base.__dict__.get("_device")
        self._base_is_watched = is_watched(base)
        self._transforms = _transforms_of(env)

    def is_current(self, env: Any) -> bool:
        base = env._modules["base_env"]
        is_same = base is self._base and base.__dict__.get("_device") == self._base_device
        return is_same and _transforms_of(env) == self._transforms

    def step(self, env: Any, tensordict: TensorDict) -> Step:
        if self._base_is_watched:  # an error in a transform interrupts the base env's step too
            return stepping(self._base, self._step, env, tensordict), False
        return self._step(env, tensordict), False

    def completed(self, env: Any, outputs: Any) -> Any:
        return env._step_proc_data(outputs)  # which leaves the flags of a TransformedEnv alone

    def run_hooks(self, env: Any, stepped: Any, root: Any) -> tuple[Any, Any]:
        for transform in _transforms_of(env):
            stepped, root = transform._post_step_mdp_hooks(stepped, root)
        hooks = self._base._post_step_mdp_hooks
        return (stepped, root) if hooks is None else hooks(stepped, root)

    def _step(self, env: Any, tensordict: TensorDict) -> Any:
        inputs = step_copy(tensordict)
        for transform in reversed(self._transforms):
            invert = transform._inv_call
            if getattr(invert, "__func__", None) not in _INVERSES_BY_KEY or transform.in_keys_inv != []:
                inputs = invert(inputs)
        if type(inputs) is not TensorDict or "next" in inputs._tensordict or "_step" in inputs._tensordict:
            return _finish_with_upstream(env, tensordict, inputs)
        outputs = self._step_base(inputs)
        for transform in self._transforms:
            outputs = transform._step(inputs, outputs)
        return outputs

    def _step_base(self, inputs: TensorDict) -> Any:
        base = self._base
        stepper = None if inputs._batch_size else direct_stepper(base)
        if stepper is not None and (step := stepper.step(base, inputs)) is not None:
            outputs, is_midway = step
            if is_midway:
                return outputs
        else:
            outputs = base._step(inputs)
        done_spec = base.full_done_spec
        if not (_has_every_flag(done_spec, outputs) and self._gates.done.holds(base)):
            base._complete_done(done_spec, outputs)
        return outputs


def _transforms_of(env: Any) -> list[Any]:
    transform = env._modules["_transform"]
    chain = transform._modules.get("transforms") if isinstance(transform, Compose) else None
    return [transform] if chain is None else list(chain._modules.values())


def _has_every_flag(done_spec: Any, outputs: Any) -> bool:
    if type(outputs) is not TensorDict or type(done_spec) is not Composite or outputs._batch_size != done_spec.shape:
        return False
    entries = outputs._tensordict
    for key, spec in done_spec._specs.items():
        if type(flag := entries.get(key)) is not Tensor or flag.shape != spec.shape:
            return False
    return True


def _finish_with_upstream(env: Any, tensordict: TensorDict, inputs: Any) -> Any:
    """For a step whose inverse pass has run, and has made it a partial one or has set outputs in advance."""
    own = vars(env._modules["_transform"])

    def inverted_already(_: Any) -> Any:
        del own["inv"]
        return inputs

    own["inv"] = inverted_already
    return _STOCK_STEP(env, tensordict)
