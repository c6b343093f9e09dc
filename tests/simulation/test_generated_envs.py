"""Envs that rewire a random graph of aliases, views, containers and objects at each step."""

import collections
import itertools
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.collectors import Collector

from tests.envs.gym.helpers import stored
from tests.simulation.test_shapes import Body
from tests.simulation.toys import EPISODE, nothing, toy
from torchrl_devicefix import ResumeWarning

SAVABLE = {
    "number": lambda pick, other: float(pick(9)),
    "alias": lambda pick, other: other,
    "array": lambda pick, other: np.arange(6.0).reshape(3, 2),
    "large array": lambda pick, other: np.ones(9000),
    "tensor": lambda pick, other: torch.ones(4, dtype=torch.float64),
    "view": lambda pick, other: other[pick(2) :] if isinstance(other, np.ndarray | torch.Tensor) else other,
    "list": lambda pick, other: [other, pick(9)],
    "bulk": lambda pick, other: [other, [0.0], *range(1100)],
    "tuple": lambda pick, other: (other, [pick(9)]),
    "dict": lambda pick, other: {"a": other, (1, 2): 0.0},
    "deque": lambda pick, other: collections.deque([other], maxlen=2),
    "object": lambda pick, other: types.SimpleNamespace(a=other),
    "slots": lambda pick, other: Body(),
    "stream": lambda pick, other: np.random.default_rng(pick(9)),
}
UNSAVABLE = {
    "iterator": lambda pick, other: itertools.count(pick(9)),
    "generator": lambda pick, other: (number for number in itertools.count()),
    "closure": lambda pick, other: lambda box=[0.0]: box,
}
MAKERS = SAVABLE | UNSAVABLE


def reachable(env):
    found, pending = {}, [env.held]
    while pending:
        if id(value := pending.pop()) not in found:
            found[id(value) if not isinstance(value, float | int) else object()] = value
            inner = vars(value) if isinstance(value, types.SimpleNamespace) else value
            if isinstance(inner, dict | list | tuple | collections.deque):
                pending += itertools.islice(inner.values() if isinstance(inner, dict) else inner, 4)
    return list(found.values())


def use(value):
    """Change it, so that whatever shares it shows that."""
    if isinstance(value, np.ndarray | torch.Tensor):
        value += 1
        return float(value.sum())
    if isinstance(value, Body | np.random.Generator):
        return value.move() if isinstance(value, Body) else value.random()
    if isinstance(value, types.FunctionType):
        value()[0] += 1
        return value()[0]
    return next(value) if hasattr(value, "__next__") else value if isinstance(value, float | int) else 1.0


def rewire(env, kinds, pick):
    values = reachable(env)
    new = MAKERS[kinds[pick(len(kinds))]](pick, values[pick(len(values))])
    holder = values[pick(len(values))]
    if isinstance(holder, list | collections.deque):
        holder.insert(0, new) if len(holder) < 2 else holder.__setitem__(pick(2), new)
    else:
        own = (
            vars(holder)
            if isinstance(holder, types.SimpleNamespace)
            else holder
            if isinstance(holder, dict)
            else env.held
        )
        own.pop("abc"[pick(3)], None) if pick(4) == 0 else own.__setitem__("abc"[pick(3)], new)


def generated(seed, built_from, run_with):
    def build(env):
        env.held, stream = {}, np.random.default_rng(seed)
        for _ in range(12):
            rewire(env, built_from, lambda count: int(stream.integers(count)))

    def look(env):
        rewire(env, run_with, env.pick)
        return sum(use(value) * index for index, value in enumerate(reachable(env), 1) if env.pick(3))

    return Collector(toy(build, nothing, look, seed=0), frames_per_batch=3)


def batches(collector, count):
    return torch.cat([collector.next().clone()["next"] for _ in range(count)])


kinds_of = lambda makers: st.lists(st.sampled_from(list(makers)), min_size=1, max_size=5).map(tuple)  # noqa: E731


@pytest.mark.parametrize("makers", [SAVABLE, MAKERS], ids=["savable", "any"])
@settings(max_examples=60)
@given(data=st.data(), seed=st.integers(0, 999), before=st.integers(1, 4), of_target=st.integers(0, 3))
def test_a_load_is_exact_or_starts_a_clean_episode_and_warns(makers, data, seed, before, of_target):
    recipe = seed, data.draw(kinds_of(makers)), data.draw(kinds_of(makers))
    source, target = generated(*recipe), generated(*recipe)
    batches(source, before)
    if of_target:
        batches(target, of_target)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        state = stored(source.state_dict())
        expected = batches(source, 2)
        target.load_state_dict(state)
    found = batches(target, 2)
    if told := [str(warning.message) for warning in said if warning.category is ResumeWarning]:
        assert "starts a new episode" in told[-1]
        assert found["done"].flatten().tolist().index(True) == EPISODE - 1
        assert makers is MAKERS or (of_target > before and "too large" in told[-1])
    else:
        assert torch.equal(found["observation"], expected["observation"])
