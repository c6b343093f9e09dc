"""The emulator of an Atari env.

ALE's own state leaves out the action that a sticky frame repeats, and a part of the video chip. Both follow from the
last steps, so those are kept, and played again before the state is set.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.simulation.libraries import RECENT_STEPS
from torchrl_devicefix.simulation.streams import new_stream
from torchrl_devicefix.swap.steering import shadowed

# The env keeps up to two runs of steps, each with the emulator and the stream at its start.
_RUN_LENGTH = 64


@contextlib.contextmanager
def stepping(env: Any, action: Any) -> Iterator[None]:
    runs = vars(env).get(RECENT_STEPS, [])
    if not runs or len(runs[-1]["actions"]) == _RUN_LENGTH:
        start = {"emulator": _emulator(env), "stream": env.np_random.bit_generator.state, "actions": []}
        runs = vars(env)[RECENT_STEPS] = [*runs[-1:], start]
    yield  # an action that the env refuses is not kept
    runs[-1]["actions"].append(np.array(action) if env.continuous else int(action))


def read(env: Any) -> dict[str, Any]:
    return {"game": env._game, "emulator": _emulator(env), "recent": copy.deepcopy(vars(env).get(RECENT_STEPS, []))}


def check(env: Any, saved: Mapping[str, Any]) -> None:
    if saved["game"] != env._game:
        raise ValueError(f"it was saved with the game {saved['game']}, and this env has {env._game}")


def write(env: Any, saved: Mapping[str, Any]) -> None:
    import ale_py

    env.ale.reset_game()
    if runs := saved["recent"]:
        env.ale.restoreState(ale_py.ALEState(runs[0]["emulator"]))
        stream = new_stream(runs[0]["stream"])  # it decides a random frame skip
        with shadowed(env, _np_random=stream, **{RECENT_STEPS: []}):
            for action in (action for run in runs for action in run["actions"]):
                ale_py.AtariEnv.step(env, action)
    env.ale.restoreState(ale_py.ALEState(saved["emulator"]))
    vars(env)[RECENT_STEPS] = copy.deepcopy(runs)


def _emulator(env: Any) -> bytes:
    return env.ale.cloneState(include_rng=True).serialize()


def keep_stream(env: Any, write: Callable[[], None]) -> None:
    """After ``write``, the emulator's sticky actions still come from the random stream that it had."""
    own = env.ale.cloneState(include_rng=True)
    write()
    game = env.ale.cloneState(include_rng=False)
    env.ale.restoreState(own)
    env.ale.restoreState(game)
