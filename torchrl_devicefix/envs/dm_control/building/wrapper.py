"""DMControlWrapper around any dm_env environment."""

from __future__ import annotations

import warnings
from typing import Any

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.building import arguments, seeding
from torchrl_devicefix.simulation.streams import streams_within
from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.state.seeds import note_seed
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "dm_control.any_env",
    "DMControlWrapper refuses composer envs and the suite's wrappers, and ignores _seed.",
    remedy="It wraps and seeds any dm_env environment.",
    after="torchrl.envs.libs.dm_control",
)
DRAWN_MODEL = Fix(
    "dm_control.drawn_model",
    "The lqr tasks draw their model when they are built, so that set_seed does not make a run repeat.",
    remedy="An env that was built without a seed draws its model anew from the first seed that it gets.",
    after="torchrl.envs.libs.dm_control",
)


class _AnyEnv(stock.DMControlWrapper):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        arguments.check_frame_skip(kwargs.get("frame_skip", 1))
        upstream(*args, **kwargs)

    @fix(FIX)
    def _check_kwargs(self, upstream: Upstream, kwargs: dict[str, Any]) -> None:
        if "env" not in kwargs:
            upstream(kwargs)
        if not is_a(kwargs["env"], "dm_env", "Environment"):
            raise TypeError(
                f"env must be a dm_env.Environment, such as suite.load() returns, but got {type(kwargs['env'])}."
            )

    @fix(FIX)
    def _build_env(self, upstream: Upstream, env: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, stock.DMControlEnv):  # it has seeded the task, which may have drawn numbers since
            return upstream(env, *args, **kwargs)
        known = (*arguments.WRAPPER_OPTIONS, *arguments.ENV_OPTIONS, *arguments.SEED_NAMES)
        for name in kwargs:
            # Only a warning, since upstream ignores what it does not know and scripts may rely on that.
            if name not in known and (near := arguments.nearest(name, known)):
                warnings.warn(f"DMControlWrapper ignores the argument {name!r}. Did you mean {near!r}?", stacklevel=2)
        if kwargs.get("from_pixels") and not hasattr(env, "physics"):
            raise TypeError(f"from_pixels=True needs an env with MuJoCo physics, which {type(env).__name__} lacks.")
        seed = arguments.pop_seed(kwargs)
        given = seeding.seed_of(next(iter(streams_within(env)), None)) if seed is None else seed
        built = upstream(env, *args, **kwargs)
        if seed is not None:
            seeding.seed_streams(env, seed)
            changed_results("dm_control.any_env")
        note_seed(self, given)
        return built

    @fix(FIX)
    def _set_seed(self, upstream: Upstream, _seed: int | None) -> None:
        if _seed is None:
            return
        if seeding.has_suite_stream(self._env):
            upstream(_seed)
        else:
            seeding.seed_streams(self._env, _seed)
            self.reset()

    @fix(DRAWN_MODEL)
    def _init_env(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        seeding.note_drawn_model(self)
        return upstream(*args, **kwargs)

    @fix(DRAWN_MODEL)
    def set_seed(self, upstream: Upstream, seed: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if seed is not None:
            seeding.redraw_model(self, seed)
        return upstream(seed, *args, **kwargs)
