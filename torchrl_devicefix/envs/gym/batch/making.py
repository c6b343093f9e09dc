"""``GymEnv(name, num_envs=N)`` gets threads where they give the same results, and Gymnasium's processes elsewhere."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torchrl.envs.libs import gym as stock

from torchrl_devicefix.envs.gym.batch import review
from torchrl_devicefix.envs.stepping.batch.pool import checked_count, missing_batch
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix
from torchrl_devicefix.workers.gym_layers import named_layers

FIX = Fix(
    "gym.batch",
    "GymEnv(name, num_envs=N) starts N interpreters, and its step takes several times as long as the physics.",
    remedy="Gymnasium's own MuJoCo envs step on threads, with the same results, and each can have its own physics.",
    source="envs.gym.batch.loop",
    after="torchrl.envs.libs.gym",
)
_REASONS = StandIn(FIX, stock.GymEnv)  # it only notes them: review.py watches Gymnasium
_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")
_CALLBACKS = ("control", "passive", "sensor", "contactfilter", "act_dyn", "act_gain", "act_bias")


class _Threads(stock.GymEnv):
    @fix(FIX)
    def _build_env(self, upstream: Upstream, env_name: Any, **kwargs: Any) -> Any:
        if "num_threads" in kwargs and review.may_have_formulas(env_name):  # another env may have such an argument
            threads = checked_count("num_threads", kwargs.pop("num_threads"))
            if threads is not None and not kwargs.get("num_envs"):
                raise TypeError("num_threads needs num_envs: a single env steps on the caller's thread.")
        return upstream(env_name, **kwargs)

    @fix(FIX)
    def _async_env(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        env = None
        if (reason := _objection_to_call(self, args, kwargs)) is None:
            reason = _objection_to_env(env := args[0][0]())
        if reason is None:
            from torchrl_devicefix.envs.gym.batch.vector_env import ThreadedVectorEnv

            threads = checked_count("num_threads", self._constructor_kwargs.get("num_threads"))
            return ThreadedVectorEnv(args[0], env, threads)
        if env is not None:
            env.close()
        _REASONS.decline(f"{reason}, so Gymnasium's processes run it")
        return upstream(*args, **kwargs)


def _objection_to_call(env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if type(env) is not stock.GymEnv:
        return f"{type(env).__name__} is a subclass of GymEnv"
    makers = args[0] if len(args) == 1 and not kwargs else [None]
    if type(make := makers[0]) is not functools.partial or any(other is not make for other in makers):
        return "the vector env has other arguments than GymEnv gives it"
    if make.func is not getattr(sys.modules.get("gymnasium.envs.registration"), "make", None):
        return "the env is not made by gymnasium.make"
    if not review.may_have_formulas(make.args[0]):
        return f"{getattr(make.args[0], 'id', make.args[0])} is none of Gymnasium's MuJoCo envs of version 4 or 5"
    return missing_batch()


def _objection_to_env(env: Any) -> str | None:
    import gymnasium
    import mujoco

    *wrappers, core = named_layers(env).values()
    env_id, cls = core.spec.id, type(core)
    if env_id not in review.FORMULAS or cls is not review.env_class(env_id):
        return f"{env_id} is registered as {cls.__module__}.{cls.__name__}"
    kinds = [getattr(gymnasium.wrappers, name) for name in _WRAPPERS]
    for wrapper in wrappers:
        if type(wrapper) not in kinds:
            return f"{env_id} has the wrapper {type(wrapper).__name__}"
        kinds.remove(type(wrapper))
    if gymnasium.vector.AsyncVectorEnv.__module__ != "gymnasium.vector.async_vector_env":
        return "gymnasium.vector.AsyncVectorEnv has been replaced"
    if name := review.unreviewed(env_id):
        return f"{name} is patched, or is not the reviewed one"
    if core.render_mode == "human" or (core.render_mode is not None and sys.platform != "linux"):
        return f"render_mode={core.render_mode!r} needs the main thread of a process"
    if core.model.nplugin or core.model.nflex or core.model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP):
        return "the model has plugins, flexes or sleeping bodies, whose state the threads cannot be given"
    if any(callable(getattr(mujoco, f"get_mjcb_{name}")()) for name in _CALLBACKS):
        return "MuJoCo has a callback of the script's"
    return None
