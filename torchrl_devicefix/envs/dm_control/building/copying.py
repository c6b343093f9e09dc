"""Pickling and deep-copying an env that holds one of the suite's wrappers.

They forward unknown attributes to ``self._env``, so looking for ``__setstate__`` on an empty one never ends.
"""

from __future__ import annotations

import operator
from typing import Any

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.simulation.members import attributes
from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.swap.steering import OnUnpickle

FIX = Fix(
    "dm_control.copies",
    "Unpickling or deep-copying a pixel env ends in a RecursionError.",
    remedy="Pixel envs pickle and deep-copy.",
    after="torchrl.envs.libs.dm_control",
)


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


def _recipe(env: Any, recipes: dict[int, Any]) -> Any:
    cls = type(env)
    if not any(base.__module__.startswith("dm_control.suite.wrappers.") for base in cls.__mro__):
        return env
    if id(env) not in recipes:
        fields = attributes(env)
        fields["_env"] = _recipe(fields["_env"], recipes)
        if is_a(env, "dm_control.suite.wrappers.action_scale", "Wrapper") and cls.__module__.startswith("dm_control"):
            spec = fields["_action_spec"]  # it holds a local function, which only its constructor can make
            recipes[id(env)] = OnUnpickle(cls, fields["_env"], spec.minimum, spec.maximum)
        else:
            empty = OnUnpickle(object.__new__, cls)
            filling = [OnUnpickle(setattr, empty, name, value) for name, value in fields.items()]
            recipes[id(env)] = OnUnpickle(operator.getitem, [empty, *filling], 0)
    return recipes[id(env)]
