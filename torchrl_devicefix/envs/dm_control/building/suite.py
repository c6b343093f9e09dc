"""DMControlEnv: its arguments, rebuilding it, and many workers of it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torchrl.envs
from torchrl._utils import seed_generator
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.batch.making import make_batch
from torchrl_devicefix.envs.dm_control.building import arguments
from torchrl_devicefix.envs.dm_control.building.seeding import seed_of
from torchrl_devicefix.state.seeds import note_seed
from torchrl_devicefix.swap import Fix, Upstream, adds, fix

ARGUMENTS = Fix(
    "dm_control.arguments",
    "DMControlEnv refuses num_envs, render_kwargs and seed, and a subclass ignores num_workers.",
    remedy="It takes them, and a misspelt name gets the nearest right one.",
    after="torchrl.envs.libs.dm_control",
)
REBUILD = Fix(
    "dm_control.rebuild",
    "rebuild_with_kwargs always raises.",
    remedy="It rebuilds the env and its specs.",
    after="torchrl.envs.libs.dm_control",
)
_LIBRARY_MODULES = (stock.__name__, "torchrl_devicefix.envs.dm_control.drop_ins")
_SEEDS = {*arguments.SEED_NAMES, "random"}


class _Workers(stock._DMControlMeta):
    @fix(ARGUMENTS)
    def __call__(cls, upstream: Upstream, *args: Any, num_workers: int | None = None, **kwargs: Any) -> Any:
        if "num_envs" in kwargs or "num_threads" in kwargs:
            if kwargs.get("num_envs") is not None and num_workers not in (None, 1):
                raise ValueError("num_envs steps envs on threads, and num_workers in processes. Give one of them.")
            if cls.__module__ in _LIBRARY_MODULES:
                return make_batch(cls, args, {**kwargs, "num_workers": num_workers}, is_subclass=False)
            try:  # a subclass may have arguments of its own by these names
                return _make(cls, upstream, args, num_workers, dict(kwargs))
            except _UnclaimedBatchError:
                return make_batch(cls, args, {**kwargs, "num_workers": num_workers}, is_subclass=True)
        return _make(cls, upstream, args, num_workers, kwargs)


class _UnclaimedBatchError(TypeError):
    """``num_envs`` or ``num_threads`` has come as far as the task."""


def _make(cls: Any, upstream: Upstream, args: tuple[Any, ...], num_workers: int | None, kwargs: dict[str, Any]) -> Any:
    seed = kwargs.get("seed")
    if num_workers is None or int(num_workers) <= 1 or (cls.__name__ == "DMControlEnv" and seed is None):
        return upstream(*args, num_workers=num_workers, **kwargs)
    arguments.pop_seed(dict(kwargs))
    makers = []
    for _ in range(int(num_workers)):
        makers.append(functools.partial(cls, *args, **kwargs))
        if seed is not None:  # each worker gets the seed that set_seed would give it
            seed = kwargs["seed"] = seed_generator(seed)
    return torchrl.envs.ParallelEnv(len(makers), makers, metadata_from_workers=True)


class _Suite(stock.DMControlEnv):
    @fix(ARGUMENTS)
    def _check_kwargs(self, upstream: Upstream, kwargs: dict[str, Any]) -> None:
        if arguments.is_list(kwargs.get("task_name")):
            error_type = _UnclaimedBatchError if "num_envs" in kwargs else TypeError
            raise error_type(f"A list of tasks needs num_envs, such as num_envs={len(kwargs['task_name'])}.")
        try:
            upstream(kwargs)
        except RuntimeError as error:
            if "is unknown in" not in str(error):
                raise
            tasks, domain = dict(self.available_envs), kwargs["env_name"]
            if domain in tasks:
                advice = f"The domain has no such task. {arguments.hint(kwargs['task_name'], tasks[domain])}"
            else:
                advice = f"There is no such domain. {arguments.hint(domain, tasks)}"
            raise RuntimeError(f"{error}. {advice}") from None

    @fix(ARGUMENTS)
    def _build_env(
        self, upstream: Upstream, env_name: str, task_name: str, _seed: int | None = None, **kwargs: Any
    ) -> Any:
        options = {name: kwargs.pop(name) for name in arguments.WRAPPER_OPTIONS if name in kwargs}
        visualize_reward = bool(kwargs.pop("visualize_reward", False))
        task_kwargs = _task_kwargs(env_name, task_name, {**kwargs, "_seed": _seed})
        given = seed_of(task_kwargs.get("random")) if task_kwargs["_seed"] is None else task_kwargs["_seed"]
        env = upstream(env_name, task_name, **task_kwargs)
        note_seed(self, given)
        env.task.visualize_reward = visualize_reward
        if options.get("render_kwargs") is not None:
            arguments.check_names(options["render_kwargs"], env.physics.render, "render_kwargs")
        # Upstream would pass the wrapper's options to the task too, so they go in a call of their own.
        return super(stock.DMControlEnv, self)._build_env(env, **{"from_pixels": None, "pixels_only": None, **options})

    @fix(REBUILD)
    def rebuild_with_kwargs(self, upstream: Upstream, **new_kwargs: Any) -> None:
        before = dict(self.__dict__)
        before.update(_input_spec=self.input_spec.clone(), _output_spec=self.output_spec.clone())
        try:
            _rebuild(self, new_kwargs)
        except Exception:
            self.__dict__.clear()
            self.__dict__.update(before)
            self.empty_cache()
            self.set_spec_lock_(self.is_spec_locked)
            raise
        before["_env"].close()


class _Transformed(torchrl.envs.TransformedEnv):
    @adds(REBUILD)  # type: ignore[prop-decorator]
    @property
    def rebuild_with_kwargs(self) -> Callable[..., Any]:
        """The base env's ``rebuild_with_kwargs``, after which the transforms follow its new specs and device."""
        rebuild = self.base_env.rebuild_with_kwargs

        def rebuild_and_follow(*args: Any, **kwargs: Any) -> Any:
            result = rebuild(*args, **kwargs)
            if (device := kwargs.get("device")) is not None:
                self.transform.to(device)
            self.empty_cache()
            return result

        return rebuild_and_follow


def _task_kwargs(env_name: str, task_name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Gather and check what goes to the task, which may be given directly or in ``task_kwargs``."""
    from dm_control import suite
    from dm_control.rl import control

    if unclaimed := sorted(kwargs.keys() & {"num_envs", "num_threads"}):
        raise _UnclaimedBatchError(f"{unclaimed[0]} can be given only in the call that makes an env.")
    nested = kwargs.pop("task_kwargs", None) or {}
    make_task = suite._DOMAINS[env_name].SUITE[task_name]
    arguments.check_names(nested, make_task, "task_kwargs")
    if twice := sorted(kwargs.keys() & nested.keys()):
        raise TypeError(f"{twice[0]!r} is given both directly and in task_kwargs.")
    if kwargs.get("seed") is not None and {**kwargs, **nested}.get("random") is not None:
        raise TypeError("seed and random both set the task's random stream. Give one of them.")
    seed = arguments.pop_seed(kwargs)
    own = (*arguments.WRAPPER_OPTIONS, *arguments.ENV_OPTIONS, "seed", "task_kwargs", "visualize_reward")
    arguments.check_names(kwargs, make_task, f"DMControlEnv({env_name!r}, {task_name!r})", own)
    kwargs.update(nested)
    arguments.check_names(kwargs.get("environment_kwargs") or {}, control.Environment, "environment_kwargs")
    return {**kwargs, "_seed": seed}


def _rebuild(env: Any, new: dict[str, Any]) -> None:
    device = new.pop("device", None)
    if "frame_skip" in new:
        frame_skip = new.pop("frame_skip")
        arguments.check_frame_skip(frame_skip)
        env.frame_skip = env.wrapper_frame_skip = frame_skip
    if fixed := [name for name in new if name in arguments.ENV_OPTIONS]:
        raise TypeError(f"A rebuild cannot change {fixed[0]!r}. Make a new env.")
    kwargs = _updated(env._constructor_kwargs, new)
    if "dtype" not in new and env.__dict__.get("_float_dtype") is not None:
        kwargs["dtype"] = env.__dict__["_float_dtype"]  # which .to() may have changed
    env._check_kwargs(kwargs)
    env._constructor_kwargs = kwargs
    given = {**kwargs, **(kwargs.get("task_kwargs") or {})}
    if all(given.get(name) is None for name in _SEEDS):  # the old stream goes on, since set_seed may have seeded it
        kwargs = _updated(kwargs, {"random": copy.deepcopy(env._env.task.random)})
    env._env = env._build_env(**kwargs)
    env._make_specs(env._env)
    env.is_closed = False
    if device is not None:
        env.to(device)


def _updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A new argument replaces an old one under any of its names, whether given directly or in ``task_kwargs``."""
    replaced = {*new, *(new.get("task_kwargs") or ())}
    if replaced & _SEEDS:
        replaced |= _SEEDS
    kwargs = {name: value for name, value in old.items() if name not in replaced}
    if kwargs.get("task_kwargs"):
        kwargs["task_kwargs"] = {name: value for name, value in kwargs["task_kwargs"].items() if name not in replaced}
    return {**kwargs, **new}
