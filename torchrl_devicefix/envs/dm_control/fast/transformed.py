"""The loop of a TransformedEnv around a DMControl env. The transforms themselves run as upstream runs them."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, NonTensor
from torchrl.envs import TransformedEnv
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.batch.env import BatchedDMControlEnv
from torchrl_devicefix.envs.stepping import transitions
from torchrl_devicefix.envs.stepping.flags import is_any_set
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "dm_control.fast_transformed",
    "A TransformedEnv repeats generic checks at every DMControl step.",
    remedy="It skips them, with the same results.",
    after="torchrl.envs.libs.dm_control",
)
_BASES = (stock.DMControlWrapper, BatchedDMControlEnv)
_STEP_MDP = transitions.step_mdp_gate(FIX)


def _has_options(env: Any) -> str | None:
    if env._modules["base_env"]._run_type_checks or _STEP_MDP.replaced(_STEP_MDP.target):
        return "the env has run_type_checks, or step_mdp is patched"
    return transitions.has_loop_options(env)


_LOOP = StandIn(
    FIX,
    TransformedEnv,
    *("step", "_step_proc_data", "_complete_done", "_assert_tensordict_shape", "_step_mdp", "_step_and_maybe_reset"),
    *("maybe_reset", "any_done"),
    wraps=("step_and_maybe_reset", "_rollout_stop_early"),
    unless=_has_options,
)


class _FastTransformed(TransformedEnv):
    @fix(FIX)
    def step_and_maybe_reset(
        self, upstream: Upstream, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        layout = _layout_for(self)
        if layout is None or not transitions.is_plain(tensordict, layout.shape):
            return upstream(tensordict)
        if layout.device not in (None, tensordict._device):
            return upstream(tensordict)
        tensordict, root = _step(self, layout, tensordict)
        return tensordict, self.maybe_reset(root) if _is_any_set(self, root, ("done",)) else root

    @fix(FIX)
    def _rollout_stop_early(self, upstream: Upstream, **options: Any) -> list[TensorDictBase]:
        if _layout_for(self) is None or not transitions.wants_plain_loop(options):
            return upstream(**options)
        return transitions.until_done(self, _advance, options)


class _Layout(NamedTuple):
    step_mdp: Any
    is_flat: bool
    shape: torch.Size
    device: torch.device | None
    reward_shapes: dict[str, torch.Size]
    flags: tuple[str, ...]


_layouts: weakref.WeakKeyDictionary[Any, _Layout] = weakref.WeakKeyDictionary()


def _layout_for(env: Any) -> _Layout | None:
    if not isinstance(env._modules["base_env"], _BASES) or not _LOOP.holds(env):
        return None
    layout = _layouts.get(env)
    # torchrl empties _cache whenever a spec, a transform or the device changes.
    if layout is None or layout.step_mdp is not env._cache.get("_step_mdp"):
        if not (env.is_spec_locked and env.cache_specs):
            _LOOP.decline("the env's specs are not locked and cached")
            return None
        layout = _layouts[env] = _read_layout(env)
    return (
        layout
        if layout.is_flat or _LOOP.decline("the env's specs are nested, or have another batch size than its base")
        else None
    )


def _read_layout(env: Any) -> _Layout:
    groups = (env.full_observation_spec, env.full_reward_spec, env.full_done_spec)
    specs = [spec for group in groups for spec in group.values()]
    is_flat = (
        env.batch_size == (base.batch_size if isinstance(base := env.base_env, BatchedDMControlEnv) else ())
        and env._simple_done
        and not any(isinstance(spec, Composite | NonTensor) for spec in specs)
        and all(spec.shape == (*env.batch_size, 1) for spec in env.full_done_spec.values())
    )
    reward_shapes = {key: spec.shape for key, spec in env.full_reward_spec.items()}
    return _Layout(env._step_mdp, is_flat, env.batch_size, env.device, reward_shapes, tuple(env.full_done_spec.keys()))


def _step(env: Any, layout: _Layout, tensordict: TensorDict) -> tuple[Any, Any]:
    outputs = env._step(tensordict)
    if (
        type(outputs) is TensorDict
        and outputs._batch_size == layout.shape
        and _has_shapes(outputs, layout.reward_shapes)
    ):
        tensordict._set_str("next", outputs, inplace=False, validated=False)
        root = transitions.next_root(layout.step_mdp, tensordict)
    else:
        root = layout.step_mdp(tensordict.set("next", env._step_proc_data(outputs)))
    return env._post_step_mdp_hooks(tensordict, root)


def _has_shapes(outputs: TensorDict, shapes: dict[str, torch.Size]) -> bool:
    entries = outputs._tensordict
    return all(key in entries and entries[key].shape == shape for key, shape in shapes.items())


def _advance(env: Any, tensordict: Any) -> tuple[Any, Any, Any] | None:
    layout = _layout_for(env)
    if layout is None or not transitions.is_plain(tensordict, layout.shape):
        return None
    tensordict, root = _step(env, layout, tensordict)
    return tensordict, root, _is_any_set(env, root, layout.flags)


def _is_any_set(env: Any, root: Any, keys: tuple[str, ...]) -> bool:
    flags = [flag for key in keys if (flag := root._get_str(key, None)) is not None]
    return is_any_set(env._modules["base_env"], flags)
