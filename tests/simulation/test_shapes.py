"""Progress keeps its shape, and what cannot be saved is named."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import itertools
import queue
import random
import threading
import warnings
import zoneinfo

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import GymEnv, GymWrapper

from tests.envs.dm_control.helpers import play
from tests.envs.gym.helpers import assert_resumes
from tests.simulation.toys import Toy, nothing, outcome, seen, setting, toy
from torchrl_devicefix import ResumeWarning

SAVES = pytest.mark.fixes("gym.simulation_state", raises=AttributeError, match="_simulation_state")


class Body:
    __slots__ = ("__speed", "x")

    def __init__(self):
        self.x = self.__speed = 0.0

    def move(self):
        self.__speed += 1
        self.x += self.__speed
        return self.x

    def rest(self):
        return -self.x


@dataclasses.dataclass(frozen=True)
class Cell:
    row: int


@dataclasses.dataclass(eq=False)
class Town:
    roads: list
    visits: int = 0


class Phase(enum.Enum):
    DAY, NIGHT = 1, 2


def towns(count):
    made = [Town([]) for _ in range(count)]
    for index, town in enumerate(made):
        town.roads += made[(index + 1) % count], made[(index + 7) % count]
    return made


def travel(env):
    env.at = env.at.roads[env.pick(2)]
    env.at.visits += 1
    return sum(town.visits * index for index, town in enumerate(env.towns))


def chain(length):
    head = {"value": 0.0}
    for value in range(length):
        head = {"value": float(value), "next": head}
    return head


def follow(env):
    env.at = env.at["next"]
    return env.at["value"]


def raise_row(env):
    env.row += 1
    return float((env.board.sum(1) * env.board.sum(1)).sum())


def next_day(env):
    env.day += datetime.timedelta(hours=13)
    env.money += decimal.Decimal("0.1")
    env.phase = Phase(3 - env.phase.value)
    return env.day.timestamp() + float(env.money) + env.phase.value


def count_cell(env):
    env.visits[Cell(env.pick(4))] += 1
    return float(list(env.visits.values()) @ np.arange(len(env.visits)))


def switch_method(env):
    env.act = env.body.move if env.pick(3) else env.body.rest
    return env.earlier() + env.act()


def learn(env):
    env.optimizer.zero_grad()
    (loss := env.net(torch.tensor([[env.t + 1.0], [0.0]])).square().sum()).backward()
    env.optimizer.step()
    return loss.item()


def network(env):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))


def with_counter(env):
    count = [0]
    env.tick = lambda: count.__setitem__(0, count[0] + 1) or count[0]


def add_in_both(env):
    env.tensor += 1
    return env.array.sum() + env.tensor.sum().item()


def update_tensordict(env):
    env.state["x"] += 1
    env.state["nested", "y"] = env.state["x"] * 2
    return sum(leaf.item() for leaf in env.state.values(True, True))


def spread_fire(env):
    for row, column in list(env.fire):
        env.fire.add((row + env.pick(3), column + env.pick(3)))
        env.fire.discard((row, column) if len(env.fire) > 9 else None)
    return sum(place * row for place, (row, _) in enumerate(env.fire))


def take_a_cell(env):
    env.free.remove(cell := list(env.free)[env.pick(len(env.free))])
    env.free.add(env.pick(10**6))
    return cell + env.free.pop()


class Settings(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Dice(random.Random):
    rolls = 0


class Router:
    toll = 0

    @functools.cache  # noqa: B019
    def cost(self):
        return self.toll


def count(obj, name):
    setattr(obj, name, getattr(obj, name, 0) + 1)
    return getattr(obj, name)


def heal(env):
    env.me["health"] += 1
    return float(env.units["health"] @ [1, 10, 100])


def raise_toll(env):
    Router.cost.cache_clear()
    env.router.toll += 1


def counted_tensor(env):
    count(tensor := torch.zeros(1), "uses")
    return tensor


UNITS = setting(units=lambda _: np.zeros(3, [("id", "u1"), ("health", "f4")]), me=lambda env: env.units[0])
BOARD = setting(board=lambda _: np.zeros((5, 2)))
ROW = setting(row=lambda env: env.board[env.pick(5)])
EXACT = {
    "objects that come and go": (
        nothing,
        setting(bodies=lambda env: [Body() for _ in range(env.pick(9))]),
        lambda env: sum(body.move() for body in env.bodies),
    ),
    "cycles": (setting(towns=lambda _: towns(30)), setting(at=lambda env: env.towns[env.pick(30)]), travel),
    "cycles in a bulk": (setting(towns=lambda _: towns(1100)), setting(at=lambda env: env.towns[env.pick(30)]), travel),
    "new cycles": (nothing, setting(towns=lambda _: towns(1100), at=lambda env: env.towns[0]), travel),
    "a long chain": (
        setting(chains=lambda _: [chain(2000), *range(2000)]),
        setting(at=lambda env: env.chains[0]),
        follow,
    ),
    "a view": (BOARD, ROW, raise_row),
    "a view of a large array": (setting(board=lambda _: np.zeros((5, 4000))), ROW, raise_row),
    "a view of a new array": (
        nothing,
        setting(board=lambda _: np.zeros((2, 5)).T, row=lambda env: env.board[env.pick(5)][::-1]),
        raise_row,
    ),
    "a view of a tensor": (setting(board=lambda _: torch.zeros(5, 2)), ROW, raise_row),
    "a view of a new tensor": (
        nothing,
        setting(board=lambda _: torch.zeros(50, 2)[40:45], row=lambda env: env.board[1]),
        raise_row,
    ),
    "a tensor on an array": (
        nothing,
        setting(array=lambda _: np.zeros(4), tensor=lambda env: torch.from_numpy(env.array[1:])),
        add_in_both,
    ),
    "an array on a tensor": (
        nothing,
        setting(tensor=lambda _: torch.zeros(4), array=lambda env: env.tensor.numpy()),
        add_in_both,
    ),
    "dates": (
        nothing,
        setting(
            day=lambda env: datetime.datetime(2020, 3, 1 + env.pick(28), tzinfo=zoneinfo.ZoneInfo("UTC")),
            money=lambda _: decimal.Decimal(0),
            phase=lambda _: Phase.DAY,
        ),
        next_day,
    ),
    "dates of pandas": (
        nothing,
        setting(
            day=lambda env: pd.Timestamp(2020, 3, 1 + env.pick(28), tz="UTC"),
            money=lambda _: decimal.Decimal(0),
            phase=lambda _: Phase.DAY,
        ),
        next_day,
    ),
    "objects as keys": (setting(visits=lambda _: collections.Counter()), nothing, count_cell),
    "the order of a set": (setting(free=lambda _: set(range(0, 700, 7))), nothing, take_a_cell),
    "the order of a large set": (setting(free=lambda _: set(range(0, 21000, 7))), nothing, take_a_cell),
    "the order of a new set": (nothing, setting(fire=lambda _: {(0, 0), (5, 5), (9, 1)}), spread_fire),
    "a frozen set of new objects": (
        nothing,
        setting(door=lambda _: Cell(8), room=lambda env: [frozenset([env.door, *map(Cell, range(env.pick(9)))])]),
        lambda env: sum(Cell(row) in env.room[0] for row in range(9)),
    ),
    "keywords of a partial": (
        nothing,
        setting(demand=lambda env: functools.partial(env.np_random.normal, loc=100)),
        lambda env: env.demand(),
    ),
    "a record of a new array": (nothing, UNITS, heal),
    "a record": (UNITS, setting(me=lambda env: env.units[1 + env.pick(2)]), heal),
    "a dict that is its attributes": (
        nothing,
        setting(held=lambda _: Settings()),
        lambda env: count(env.held, "uses") + env.held["uses"],
    ),
    "the attributes of an object": (
        nothing,
        setting(held=lambda _: Town([]), fields=lambda env: vars(env.held)),
        lambda env: count(env.held, "visits") + env.fields["visits"],
    ),
    "an attribute of a stream": (setting(dice=lambda _: Dice(0)), nothing, lambda env: count(env.dice, "rolls")),
    "an attribute of a tensor": (setting(held=lambda _: torch.zeros(1)), nothing, lambda env: count(env.held, "uses")),
    "an attribute of a new tensor": (nothing, setting(held=counted_tensor), lambda env: count(env.held, "uses")),
    "an event": (
        setting(alarm=lambda _: threading.Event()),
        nothing,
        lambda env: env.alarm.is_set() if env.t != 1 else env.alarm.set() or 0,
    ),
    "a helper's cache": (setting(router=lambda _: Router()), raise_toll, lambda env: env.router.cost()),
    "a new defaultdict": (nothing, setting(visits=lambda _: collections.defaultdict(int)), count_cell),
    "an array of objects": (
        nothing,
        setting(bodies=lambda _: np.array([Body(), Body()])),
        lambda env: env.bodies[env.pick(2)].move(),
    ),
    "methods": (
        nothing,
        setting(body=lambda _: Body(), earlier=lambda env: functools.partial(env.body.move)),
        switch_method,
    ),
    "a closure": (with_counter, nothing, lambda env: env.tick()),
    "a network that learns": (
        setting(net=network, optimizer=lambda env: torch.optim.Adam(env.net.parameters())),
        nothing,
        learn,
    ),
    "a new network": (
        nothing,
        setting(net=network),
        lambda env: env.net.train(env.t < 3)(torch.tensor([[env.t + 1.0], [0.0]])).sum().item(),
    ),
    "a tensordict": (nothing, setting(state=lambda _: TensorDict(x=torch.zeros(()))), update_tensordict),
    "streams": (
        setting(own=lambda _: random.Random()),
        setting(of_torch=lambda env: torch.Generator().manual_seed(env.pick(99))),
        lambda env: env.own.random() + torch.rand((), generator=env.of_torch).item(),
    ),
    "spawned streams": (nothing, setting(child=lambda env: env.np_random.spawn(1)[0]), lambda env: env.child.random()),
    "a table and an iterator that stay as they are": (
        setting(
            table=lambda _: pd.DataFrame({"price": [1.0, 2.0], "name": ["a", "b"]}), ids=lambda _: itertools.count()
        ),
        nothing,
        lambda env: env.table.price.iloc[env.t % 2],
    ),
    "a torchrl env": (
        setting(inner=lambda _: GymEnv("Pendulum-v1")),
        lambda env: env.inner.reset(),
        lambda env: env.inner.step(env.inner.full_action_spec.zero())["next", "reward"].item(),
    ),
}
TOLD = {
    "generator": (setting(held=lambda _: (n for n in itertools.count())), nothing, lambda env: next(env.held)),
    "count": (setting(held=lambda _: itertools.count()), nothing, lambda env: next(env.held)),
    "StringIO": (setting(held=lambda _: io.StringIO("1" * 99)), nothing, lambda env: float(env.held.read(1))),
    "function": (nothing, setting(held=lambda env: lambda: env.t), lambda env: env.held()),
    "DataFrame": (nothing, setting(held=lambda env: pd.DataFrame({"x": [env.pick(9)]})), nothing),
    "recarray": (nothing, setting(held=lambda _: np.rec.array([(1, 2.0)])), nothing),
    "Queue": (setting(held=lambda _: queue.Queue()), nothing, nothing),
    "list_iterator": (nothing, setting(held=lambda _: {"deep": [iter([1])]}), nothing),
    "dict_keyiterator": (
        setting(held=lambda _: [*range(2000), iter({1: 1, 2: 2})]),
        lambda env: env.held.append(iter({})),
        nothing,
    ),
}


@SAVES
def test_stock_saves_nothing():
    assert outcome(lambda: toy(*EXACT["cycles"])) == "exact"


@pytest.mark.parametrize("name", EXACT)
def test_it_goes_on_exactly_in_a_new_env_and_in_a_used_one(name):
    assert [outcome(lambda: toy(*EXACT[name]), of_target=steps) for steps in (0, 13)] == ["exact"] * 2


@pytest.mark.parametrize("name", TOLD)
def test_what_cannot_be_saved_is_named(name):
    reason = outcome(lambda: toy(*TOLD[name]))
    assert reason.startswith(f"Toy.held holds a {name}") and "get_simulation_state()" in reason


def test_a_load_fills_the_objects_that_the_script_also_holds():
    source, target = (toy(*EXACT["a network that learns"], seed=0) for _ in range(2))
    held = list(target.unwrapped.net.parameters())
    play(source, 3)
    target.set_simulation_state(source.get_simulation_state())
    assert all(a is b for a, b in zip(held, target.unwrapped.net.parameters(), strict=True))
    assert all(map(torch.equal, held, source.unwrapped.net.parameters()))


def test_a_new_value_is_never_written_into_a_constant_that_the_env_began_with():
    start = np.zeros(2)
    functions = setting(position=lambda _: start), nothing, lambda env: setattr(env, "position", env.position + 1) or 0
    assert outcome(lambda: toy(*functions)) == "exact" and not start.any()


def test_the_attributes_of_a_users_class():
    def make():
        class Counting(Toy):
            history = []

        return GymWrapper(Counting(nothing, lambda env: env.history.append(1), lambda env: len(env.history)))

    source, target = make(), make()
    play(source, 12, source.reset())
    target.set_simulation_state(source.get_simulation_state())
    assert seen(target, 6) == seen(source, 6)


def test_a_view_of_the_physics_that_an_episode_takes():
    class Watching(gymnasium.Wrapper):
        def reset(self, **kwargs):
            self.angle = self.unwrapped.data.qpos[1:]
            return super().reset(**kwargs)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.angle[0], *rest

    assert_resumes(*(GymWrapper(Watching(gymnasium.make("InvertedPendulum-v5"))) for _ in range(2)), before=1, after=2)


class Declared(Toy):
    def __init__(self):
        super().__init__(look=lambda env: setattr(env, "last", next(env.numbers)) or env.last + env.pick(9))
        self.set_simulation_state({"t": 0, "last": -1})

    def get_simulation_state(self):
        return {"t": self.t, "last": self.last}

    def set_simulation_state(self, state):
        self.t, self.last, self.numbers = state["t"], state["last"], (n for n in itertools.count(state["last"] + 1))


class DeclaringWrapper(gymnasium.Wrapper):
    def get_simulation_state(self):
        return self.env.t, self.env.last

    def set_simulation_state(self, state):
        Declared.set_simulation_state(self.env, dict(zip(("t", "last"), state, strict=True)))


def undeclared():
    return Toy(lambda env: vars(env).update(vars(Declared())))


@pytest.mark.parametrize(
    "make",
    [Declared, lambda: DeclaringWrapper(undeclared()), lambda: gymnasium.wrappers.NormalizeObservation(Declared())],
)
def test_a_declaration_wins_over_looking(make):
    assert outcome(lambda: GymWrapper(make()), of_target=3) == "exact"


def test_a_declaration_is_taken_back_by_a_load_that_fails():
    source, target, twin = (GymWrapper(gymnasium.wrappers.TimeLimit(Declared(), steps)) for steps in (8, 9, 9))
    for env, steps in (source, 3), (target, 1), (twin, 1):
        env.set_seed(0), play(env, steps)
    with pytest.raises(ResumeWarning), warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        target.set_simulation_state(source.get_simulation_state())
    assert seen(target, 7) == seen(twin, 7)
