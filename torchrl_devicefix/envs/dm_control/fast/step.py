"""``_step``, ``step`` and ``step_and_maybe_reset`` without the checks that the specs make needless."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.fast import frame_skip
from torchrl_devicefix.envs.dm_control.fast.stepper import FIX, READERS, Stepper, has_step_options, stepper_for
from torchrl_devicefix.envs.stepping.transitions import has_loop_options, is_plain, next_root, step_mdp_gate
from torchrl_devicefix.swap import StandIn, Upstream, fix

STEP_METHODS = (*READERS, "_step", "_step_proc_data", "_complete_done", "_assert_tensordict_shape")
LOOP_METHODS = (*STEP_METHODS, "step", "_step_mdp", "_step_and_maybe_reset", "maybe_reset", "any_done")

_STEP_MDP = step_mdp_gate(FIX)


def _checks_types(env: Any) -> str | None:
    return "the env has run_type_checks" if env._run_type_checks else has_step_options(env)


def has_hooks_between_steps(env: Any) -> str | None:
    if env._post_step_mdp_hooks is not None or _STEP_MDP.replaced(_STEP_MDP.target):
        return "something is hooked in between one step and the next"
    return has_loop_options(env) or _checks_types(env)


_IGNORES_SKIPPED_FRAMES = StandIn(FIX, stock.DMControlWrapper, "_output_transform", "read_done", wraps=("_step",))
_READERS = StandIn(FIX, stock.DMControlWrapper, *READERS, wraps=("_step",), unless=has_step_options)
_STEP = StandIn(FIX, stock.DMControlWrapper, *STEP_METHODS, wraps=("step",), unless=_checks_types)
_DONE = StandIn(FIX, stock.DMControlWrapper, wraps=("_complete_done",))
LOOP = StandIn(
    FIX,
    stock.DMControlWrapper,
    *LOOP_METHODS,
    wraps=("step_and_maybe_reset", "_rollout_stop_early"),
    unless=has_hooks_between_steps,
)


class _FastStep(stock.DMControlWrapper):
    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        stepper = stepper_for(self, _READERS)
        if stepper is not None and type(tensordict) is TensorDict and not tensordict._batch_size:
            action = tensordict._tensordict.get(stepper.action_key)
            if type(action) is Tensor:
                return stepper.step(self, action)[0]
        if self.wrapper_frame_skip == 1 or not _IGNORES_SKIPPED_FRAMES.holds(self):
            return upstream(tensordict)
        with frame_skip.rendering_last_of(self.wrapper_frame_skip, frame_skip.pixel_wrappers(self._env)):
            return upstream(tensordict)

    @fix(FIX)
    def _complete_done(cls, upstream: Upstream, done_spec: Any, data: TensorDictBase) -> TensorDictBase:
        # A TransformedEnv calls this after every _step, which has set all the flags.
        if type(data) is TensorDict and not data._batch_size and not done_spec.shape and _DONE.holds(_DONE.target):
            entries = data._tensordict
            for key, spec in done_spec._specs.items():
                if type(spec) is not Categorical or key not in entries or entries[key].shape != spec.shape:
                    break
            else:
                return data
        return upstream(done_spec, data)

    @fix(FIX)
    def step(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        stepper = stepper_for(self, _STEP)
        if stepper is None or _step_in_place(self, stepper, tensordict) is None:
            return upstream(tensordict)
        return tensordict

    @fix(FIX)
    def step_and_maybe_reset(
        self, upstream: Upstream, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        device = self.__dict__["_device"]
        result = advance(self, tensordict) if device is None or tensordict.device == device else None
        if result is None:
            return upstream(tensordict)
        _, root, done = result
        return tensordict, self.maybe_reset(root) if done else root


def advance(env: Any, tensordict: Any) -> tuple[TensorDict, TensorDict, bool] | None:
    stepper = stepper_for(env, LOOP)
    if stepper is None or (done := _step_in_place(env, stepper, tensordict)) is None:
        return None
    return tensordict, next_root(stepper.step_mdp, tensordict), done


def _step_in_place(env: Any, stepper: Stepper, tensordict: Any) -> bool | None:
    """Write "next", and return the done flag without asking the device. ``None`` leaves the step to upstream."""
    if not is_plain(tensordict) or type(action := tensordict._tensordict.get(stepper.action_key)) is not Tensor:
        return None
    outputs, done = stepper.step(env, action)
    tensordict._set_str("next", outputs, inplace=False, validated=tensordict._device == stepper.device)
    return done
