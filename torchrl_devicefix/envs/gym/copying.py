"""Copies of the envs that Gymnasium pickles as the arguments of their constructor, such as MuJoCo's and Atari's."""

from __future__ import annotations

import contextlib
from typing import Any

from torchrl.envs.libs import gym as stock

from torchrl_devicefix.envs.gym import rebuilt_layers
from torchrl_devicefix.envs.gym.simulation import GymSimulation
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.state import codec, envelope, migrations, resume_warning
from torchrl_devicefix.state.seeds import seeds_of_run
from torchrl_devicefix.swap import Fix, Upstream, adds, changed_results, fix
from torchrl_devicefix.workers.gym_layers import seed_of

FIX = Fix(
    "gym.copies",
    "A deep copy or a pickle of a MuJoCo or Atari env is a new, unseeded env under the old one's wrappers.",
    remedy="It goes on from the original's state.",
    after="torchrl.envs.libs.gym",
)
# Plain values in a pickle, which stock torchrl takes for one more attribute.
_LEFT_OUT = "_state_that_pickle_leaves_out"


class _Copies(stock.GymWrapper):
    @fix(FIX)
    def __getstate__(self, upstream: Upstream) -> dict[str, Any]:
        state = upstream()
        with contextlib.suppress(Exception):  # the copy is then what it is on stock
            is_seeded = bool(seeds_of_run(self)) or seed_of(self._env) is not None
            if layers := rebuilt_layers.read(GymSimulation(self, self._env), with_streams=is_seeded):
                return {**state, _LEFT_OUT: envelope.stamp(layers=layers)}
        return state

    @fix(FIX)
    def __setstate__(self, upstream: Upstream, state: dict[str, Any]) -> None:
        upstream({name: value for name, value in state.items() if name != _LEFT_OUT})
        if (saved := state.get(_LEFT_OUT)) is None:
            return
        simulation = GymSimulation(self, self._env)
        changed_results(FIX)
        try:
            if isinstance(saved, bytes):
                record = migrations.copy_from_version_2(codec.loads(saved))
                simulation.restore(
                    {**record, "layers": simulation.describe_layers(), "autoreset": None}, with_episode=True
                )
                del self.__dict__[SET_UP]  # a copy is set up as it was copied
            else:
                rebuilt_layers.write(simulation, envelope.checked(saved, "env", "layers"))
        except ValueError as error:
            resume_warning.warn(f"The copy of the env needs a reset, because {error}.")

    @adds(FIX)
    def __copy__(self) -> Any:
        # A shallow copy shares the simulation, so there is nothing to carry over.
        clone = type(self).__new__(type(self))
        clone.__setstate__(super(stock.GymWrapper, self).__getstate__())
        return clone
