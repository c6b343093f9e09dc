"""``step``, ``step_and_maybe_reset`` and a rollout's loop, without the checks that an env's specs make needless."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch.compiler import is_compiling

from torchrl_devicefix.envs.stepping import transitions
from torchrl_devicefix.envs.stepping.flags import is_any_set
from torchrl_devicefix.envs.stepping.stepper import Step, Stepper
from torchrl_devicefix.envs.stepping.transitions import is_open, is_plain, next_root
from torchrl_devicefix.swap import Fix, StandIn, Upstream, adds, fix, fix_function

_S = TypeVar("_S", bound=Stepper)
_IN_A_STEP = ("_step_proc_data", "_complete_done", "_assert_tensordict_shape")
_IN_THE_LOOP = ("step", "_step_mdp", "_step_and_maybe_reset", "maybe_reset", "any_done")
_NOTHING: dict[str, Any] = {}
_is_autocast_enabled = torch._C._is_any_autocast_enabled


class Adapter(Generic[_S]):
    """The fast paths of one class of envs.

    Args:
        fix: The fix that they belong to.
        target: torchrl's class.
        kind: The stepper, which is made anew whenever an env's specs change.
        bypassed: The methods whose work the stepper does.
        also: As for a ``StandIn``.
        unless: Says why an env needs upstream's code for now, or returns ``None``.
        serves: Whether an env is this fix's business at all.
    """

    def __init__(
        self,
        fix: Fix,
        target: type,
        kind: Callable[[Any], _S],
        *bypassed: str,
        also: tuple[StandIn, ...] = (),
        unless: Callable[[Any], str | None] = lambda env: None,
        serves: Callable[[Any], bool] | None = None,
    ) -> None:
        self._fix, self._target, self._kind, self._bypassed = fix, target, kind, bypassed
        self._name, self._unless, self._serves = fix.name, unless, serves
        self._also_in_the_loop = (*also, transitions.step_mdp_gate(fix))
        self._direct = StandIn(fix, target, *bypassed, "_complete_done", also=also, unless=unless)
        self._single = StandIn(fix, target, *bypassed, *_IN_A_STEP, wraps=("step",), also=also, unless=self._objection)
        self._loop = self.loop_gate(wraps=("step_and_maybe_reset", "_rollout_stop_early"))

    def loop_gate(self, *bypassed: str, wraps: tuple[str, ...]) -> StandIn:
        """For a fast path that goes from one step to the next, and bypasses these methods too."""
        names = (*self._bypassed, *_IN_A_STEP, *_IN_THE_LOOP, *bypassed)
        return StandIn(
            self._fix, self._target, *names, wraps=wraps, also=self._also_in_the_loop, unless=self._objection
        )

    def overrides(self) -> dict[str, Any]:
        """For ``@shared``, on a subclass of a target that has a ``DirectStepper``."""
        wrapped = {name: fix(self._fix)(body) for name, body in self._bodies().items()}
        return {
            **wrapped,
            "_direct_stepper": adds(self._fix)(lambda env: self.stepper_for(env, self._direct)),
            "_direct_steppers": adds(self._fix)(lambda env, twins: self._steppers_of(twins)),
        }

    def install(self) -> None:
        """For a target whose fast paths no drop-in inherits."""
        for name, body in self._bodies().items():
            fix_function(self._fix, name, self._target)(body)  # type: ignore[arg-type]

    def stepper_for(self, env: Any, gate: StandIn) -> _S | None:
        """The env's stepper, or ``None`` if a subclass, an option or a spec needs upstream's code."""
        if (self._serves is not None and (is_compiling() or not self._serves(env))) or not gate.holds(env):
            return None
        own = env.__dict__
        stepper: _S | None = own.get("_cache", _NOTHING).get(self._name)  # unlocking the specs empties it
        if stepper is None or not stepper.is_current(env):
            if not own.get("_is_spec_locked") or not own.get("cache_specs", True) or "_cache" not in own:
                gate.decline("the env's specs are not locked and cached")
                return None
            stepper = own["_cache"][self._name] = self._kind(env)
        return stepper if stepper.objection is None or gate.decline(stepper.objection) else None

    def step(self, env: Any, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        stepper = self.stepper_for(env, self._single)
        if stepper is None or not is_plain(tensordict, stepper.shape):
            return upstream(tensordict)
        if (step := stepper.step(env, tensordict)) is None:
            return upstream(tensordict)
        self._write_next(env, stepper, tensordict, step)
        return tensordict

    def step_and_maybe_reset(
        self, env: Any, upstream: Upstream, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        stepper = self.stepper_for(env, self._loop)
        if stepper is None or type(tensordict) is not TensorDict:
            return upstream(tensordict)
        if stepper.device is not None and tensordict._device != stepper.device:
            tensordict = tensordict.to(stepper.device)
        if not is_plain(tensordict, stepper.shape) or (step := stepper.step(env, tensordict)) is None:
            return upstream(tensordict)
        step_mdp = env._cache.get("_step_mdp")
        if step[1] and step_mdp and env._post_step_mdp_hooks is None and _takes(tensordict, outputs := step[0]):
            tensordict._tensordict["next"] = outputs  # most steps end here
            return tensordict, next_root(step_mdp, tensordict)
        stepped, root, is_done = self._transition(env, stepper, tensordict, step, ("done",))
        return stepped, env.maybe_reset(root) if is_done else root

    def advance(self, env: Any, tensordict: Any) -> tuple[Any, Any, bool] | None:
        """A ``transitions.Advance``."""
        stepper = self.stepper_for(env, self._loop)
        if stepper is None or not is_plain(tensordict, stepper.shape):
            return None
        step = stepper.step(env, tensordict)
        return None if step is None else self._transition(env, stepper, tensordict, step, stepper.flags)

    def rollout_stop_early(self, env: Any, upstream: Upstream, **options: Any) -> list[TensorDictBase]:
        if self.stepper_for(env, self._loop) is None or not transitions.wants_plain_loop(options):
            return upstream(**options)
        return transitions.until_done(env, self.advance, options)

    def _steppers_of(self, twins: list[Any]) -> list[_S | None]:
        """For envs of one class, which is examined once."""
        gate, name = self._direct, self._name
        if self.stepper_for(twins[0], gate) is None:
            return [None]
        return [
            stepper
            if (stepper := env._cache.get(name))
            and gate.holds_for_a_twin(env)
            and stepper.is_current(env)
            and not stepper.objection
            else self.stepper_for(env, gate)
            for env in twins
        ]

    def _bodies(self) -> dict[str, Callable[..., Any]]:
        return {
            "step": self.step,
            "step_and_maybe_reset": self.step_and_maybe_reset,
            "_rollout_stop_early": self.rollout_stop_early,
        }

    def _transition(
        self, env: Any, stepper: Stepper, tensordict: Any, step: Step, flags: tuple[str, ...]
    ) -> tuple[Any, Any, bool]:
        if self._write_next(env, stepper, tensordict, step):
            root = next_root(env._cache.get("_step_mdp") or env._step_mdp, tensordict)
        else:
            root = env._step_mdp(tensordict)
        if env._post_step_mdp_hooks is not None:
            tensordict, root = stepper.run_hooks(env, tensordict, root)
        elif step[1]:
            return tensordict, root, False
        return tensordict, root, is_any_set(env, root, flags)

    def _write_next(self, env: Any, stepper: Stepper, tensordict: Any, step: Step) -> bool:
        """Returns whether the outputs are plain."""
        outputs, is_midway = step
        is_current = env._cache.get(self._name) is stepper  # a step may change the specs
        if not (is_current and (is_midway or stepper.is_complete(outputs))):
            outputs = stepper.completed(env, outputs) if is_current else env._step_proc_data(outputs)
            is_current = is_current and stepper.is_complete(outputs)
        if is_current and _takes(tensordict, outputs):
            tensordict._tensordict["next"] = outputs
        else:
            tensordict.set("next", outputs)
        return is_current

    def _objection(self, env: Any) -> str | None:
        own = env.__dict__
        if own.get("_run_type_checks", True) or _is_autocast_enabled():
            return "the env has run_type_checks, or autocast is on"
        if own.get("_compiled_step_and_maybe_reset") or own.get("_torchrl_native_autoreset"):
            return "the env is compiled, or resets by itself"
        return self._unless(env)


def _takes(tensordict: Any, outputs: Any) -> bool:
    """Whether ``set`` would only store these outputs, which have the tensordict's batch size."""
    device = tensordict._device
    return (device is None or device == outputs._device) and is_open(tensordict) and outputs is not tensordict
