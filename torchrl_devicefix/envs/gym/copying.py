"""Copies of the envs that Gymnasium pickles as the arguments of their constructor, such as MuJoCo's and Atari's."""

from __future__ import annotations

import contextlib
import warnings
from multiprocessing.context import get_spawning_popen
from typing import Any

from torchrl.envs.libs import gym as stock

from torchrl_devicefix.envs.gym.contents import Contents
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.seeds import seeds_of_run
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.workers.gym_layers import is_gym, named_layers

FIX = Fix(
    "gym.copies",
    "A deep copy or a pickle of a MuJoCo or Atari env is a new, unseeded env under the old one's wrappers.",
    remedy="It goes on from the original's state.",
    after="torchrl.envs.libs.gym",
)
# Bytes in a pickle, which stock torchrl takes for one more attribute.
_LEFT_OUT = "_state_that_pickle_leaves_out"


class _Copies(stock.GymWrapper):
    @fix(FIX)
    def __getstate__(self, upstream: Upstream) -> dict[str, Any]:
        state = upstream()
        # Workers that are started with one unseeded env rely on each getting a stream of its own.
        if get_spawning_popen() is None or seeds_of_run(self):
            with contextlib.suppress(Exception):  # the copy is then what it is on stock
                if (contents := _rebuilt_by_pickle(self)).layers and not contents.obstacles:
                    parts = {"engines": contents.read_engines(), "streams": contents.read_streams()}
                    return {**state, _LEFT_OUT: codec.dumps(contents.settings() | parts)}
        return state

    @fix(FIX)
    def __setstate__(self, upstream: Upstream, state: dict[str, Any]) -> None:
        upstream({name: value for name, value in state.items() if name != _LEFT_OUT})
        if _LEFT_OUT in state:
            try:
                saved, contents = codec.loads(state[_LEFT_OUT]), _rebuilt_by_pickle(self)
                with transaction():
                    contents.write_engines(saved["engines"], saved["models"])
                    contents.write_attributes(saved["python"])
                    contents.write_streams(saved["streams"])
            except ValueError as error:
                warnings.warn(f"The copy of the env needs a reset, because {error}.", stacklevel=2)

    @adds(FIX)
    def __copy__(self) -> Any:
        # A shallow copy shares the simulation, so there is nothing to carry over.
        clone = type(self).__new__(type(self))
        clone.__setstate__(super(stock.GymWrapper, self).__getstate__())
        return clone


def _rebuilt_by_pickle(env: Any) -> Contents:
    layers = named_layers(vars(env)["_env"])
    return Contents({name: layer for name, layer in layers.items() if is_gym(layer, ".utils", "EzPickle")})
