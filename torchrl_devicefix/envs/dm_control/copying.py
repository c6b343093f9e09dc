"""Pickling and deep-copying an env that holds one of the suite's wrappers.

They forward unknown attributes to ``self._env``, so looking for ``__setstate__`` on an empty one never ends.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.layers import attributes, is_a
from torchrl_devicefix.swap import Upstream, adds, fix

FIX = "dm_control.copies"


class _Copies(stock.DMControlWrapper):
    @fix(FIX)
    def __getstate__(self, upstream: Upstream) -> dict[str, Any]:
        state, recipes = upstream(), dict[int, Any]()
        if "_env" in state:
            state["_env"] = _recipe(state["_env"], recipes)
        if "env" in (kwargs := state.get("_constructor_kwargs", {})):
            state["_constructor_kwargs"] = {**kwargs, "env": _recipe(kwargs["env"], recipes)}
        return state

    @adds(FIX)
    def __copy__(self) -> Any:
        # Without this, a shallow copy would hold the recipe, which only pickle and deepcopy carry out.
        clone = type(self).__new__(type(self))
        clone.__setstate__(dict(self.__dict__))
        return clone


class _Call:
    """Turns into the result of a call when it is unpickled or deep-copied. No trace of the plugin is left."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _recipe(env: Any, recipes: dict[int, Any]) -> Any:
    cls = type(env)
    if not any(base.__module__.startswith("dm_control.suite.wrappers.") for base in cls.__mro__):
        return env
    if id(env) not in recipes:
        fields = attributes(env)
        fields["_env"] = _recipe(fields["_env"], recipes)
        if is_a(env, "dm_control.suite.wrappers.action_scale", "Wrapper") and cls.__module__.startswith("dm_control"):
            spec = fields["_action_spec"]  # it holds a local function, which only its constructor can make
            recipes[id(env)] = _Call(cls, fields["_env"], spec.minimum, spec.maximum)
        else:
            empty = _Call(object.__new__, cls)
            filling = [_Call(setattr, empty, name, value) for name, value in fields.items()]
            recipes[id(env)] = _Call(operator.getitem, [empty, *filling], 0)
    return recipes[id(env)]
