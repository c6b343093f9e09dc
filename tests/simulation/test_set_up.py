"""What counts as an env's set-up, and what knowing it costs."""

import copy
import gc
import pickle
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torchrl.envs import GymEnv, GymWrapper, ParallelEnv, SerialEnv, check_env_specs

from tests.envs.dm_control.helpers import play
from tests.simulation.toys import Toy, nothing, outcome, setting, toy
from tests.stock import stock_torchrl
from torchrl_devicefix import ResumeWarning
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.simulation import digests, memory, set_up
from torchrl_devicefix.state.env_snapshot import restore_env, snapshot_env

LARGE = 1 << 18


def holding(value, begin=nothing, look=nothing):
    return toy(setting(held=lambda _: value), begin, look)


def loaded(target, source):
    """The places of which the load warns."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        target.set_simulation_state(source.get_simulation_state())
    return [str(own.message).split(", in ")[1].split(". It")[0] for own in said if own.category is ResumeWarning]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: np.full(3, n),
        lambda n: np.full(LARGE, n),
        lambda n: torch.full((LARGE,), n),
        lambda n: [{"price": float(n)} for _ in range(2000)],
        lambda n: [{"tags": {str(n), "a", "b"}} for _ in range(2000)],
        lambda n: {str(n)},
        lambda n: [np.sin, np.cos][n - 1],
    ],
)
def test_an_argument_stays_and_is_named_only_if_it_differs(make):
    source, other, alike = holding(make(1)), holding(own := make(2)), holding(make(1))
    source.rollout(3)
    assert (loaded(other, source), loaded(alike, source)) == (["Toy.held"], [])
    assert other.unwrapped.held is own and other.unwrapped.t == 3
    assert len(source.get_simulation_state()["data"]) < 3000


@pytest.mark.parametrize("resets", [0, 1, 9])
def test_what_the_script_sets_is_set_up_after_any_number_of_resets(resets):
    def make(value):
        env = holding(
            {"gravity": 0, "level": 0, "data": np.zeros(LARGE)}, lambda env: env.held.update(level=env.pick(99))
        )
        for _ in range(resets):
            env.reset()
        env.unwrapped.held["gravity"] = env.unwrapped.held["data"][5] = value
        env.rollout(2)
        return env

    source, target = make(1), make(2)
    assert loaded(target, source) == ["Toy.held['gravity'], Toy.held['data']"]
    held = target.unwrapped.held
    assert (held["gravity"], held["data"][5], held["level"]) == (2, 2, source.unwrapped.held["level"])


@pytest.mark.fixes("envs.trials", raises=AttributeError, match="_simulation_state")
def test_a_check_is_no_step():
    source, target = holding(0), holding(0)
    for value, env in enumerate((source, target), 1):
        check_env_specs(env)
        env.unwrapped.held = value
        env.rollout(2)
    assert loaded(target, source) == ["Toy.held"] and target.unwrapped.held == 2


@pytest.mark.parametrize("batched", [SerialEnv, lambda *args: ParallelEnv(*args, mp_start_method="fork")])
def test_a_check_is_no_step_in_workers_either(batched):
    source, target = (batched(2, lambda: holding(0)) for _ in range(2))
    for value, env in enumerate((source, target), 1):
        check_env_specs(env)
        env.set_wrapper_attr("held", value)
        env.rollout(2)
    with pytest.warns(ResumeWarning, match="Toy.held"):
        assert restore_env(target, snapshot_env(source)).resumed
    assert list(target.get_wrapper_attr("held")) == [2, 2]
    source.close(), target.close()


def test_a_large_value_that_the_first_reset_shuffles_is_progress():
    functions = (
        setting(held=lambda _: np.arange(LARGE)),
        lambda env: env.np_random.shuffle(env.held),
        lambda env: env.held[env.t],
    )
    assert outcome(lambda: toy(*functions), before=2) == "exact"


def erode(env):
    env.held[1] -= env.t
    return 0.0


def test_a_large_value_that_changed_after_the_save_is_rolled_back():
    (env := holding(np.ones(LARGE), look=erode)).reset()
    state = env.get_simulation_state()
    env.rollout(2)
    env.set_simulation_state(state)
    assert env.unwrapped.held.all()


def test_one_of_which_there_is_no_copy_stops_the_load():
    (env := holding([1.0] * 2000, look=erode)).reset()
    state = env.get_simulation_state()
    env.rollout(2)
    with pytest.raises(ValueError, match=r"Toy\.held has changed, and is too large"):
        env.set_simulation_state(state)
    assert (env.unwrapped.held[1], env.unwrapped.t) == (-2, 2)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, checksum = [], memory.checksum
    monkeypatch.setattr(memory, "checksum", lambda own: sizes.append(memory.size_of(own)) or checksum(own))
    return sizes


def test_views_and_shared_data_are_read_three_times_and_never_copied(bytes_read):
    data = np.ones(1 << 21)
    views = [data[start:] for start in range(50)], [data[start:] for start in range(2000)]
    (env := SerialEnv(4, lambda: holding(views))).start()
    bytes_read.clear()
    tracemalloc.start()
    try:
        env.set_seed(0)
        for _ in range(9):
            env.reset()
        env.rollout(12, break_when_any_done=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert bytes_read == [data.nbytes] * 3
    assert peak < data.nbytes / 4


@pytest.mark.parametrize("make", [np.ones, torch.ones, lambda size: np.ones(size)[1:]])
def test_the_set_up_lets_go_of_a_large_value_at_the_next_reset(make):
    (env := holding(value := make(LARGE))).rollout(2)
    watched, env.unwrapped.held, value = weakref.ref(value), None, None
    env.reset()
    assert watched() is None
    assert not env.get_simulation_state()["needs_reset"]


def test_a_large_value_that_each_episode_builds_anew_is_not_taken_for_the_first():
    build = setting(held=lambda _: [0.0] * 2000)
    for before in range(4, 25, 5):  # Python hands the same address out again and again
        assert outcome(lambda: toy(build, build, lambda env: env.held[1]), before) == "exact"


def test_an_env_can_resize_its_array():
    env = holding(np.zeros(LARGE), look=lambda env: env.held.resize(len(env.held) + 1, refcheck=False) or 0.0)
    env.rollout(2)
    assert len(env.unwrapped.held) == LARGE + 3


def test_a_class_is_freed_with_its_envs():
    (env := GymWrapper((cls := type("Trial", (Toy,), {}))())).rollout(2)
    env.set_simulation_state(env.get_simulation_state())
    watched, env, cls = weakref.ref(cls), None, None
    gc.collect(), gc.collect()
    assert watched() is None


def test_an_env_past_the_limit_is_not_read_and_its_streams_are_still_saved(monkeypatch, bytes_read):
    for module in (digests, set_up):
        monkeypatch.setattr(module, "MOST_BYTES", 1 << 20)
    source, target = (holding(np.ones(LARGE), look=lambda env: env.pick(999)) for _ in range(2))
    source.rollout(2)
    with pytest.warns(ResumeWarning, match="not looked into, because it holds more than"):
        target.set_simulation_state(source.get_simulation_state())
    assert not bytes_read
    assert target.reset()["observation"] == source.reset()["observation"]


def test_a_devices_memory_is_read_only_by_a_save(sim):
    def look(env):
        env.counts += 1
        env.latest = env.counts * env.table[0]
        env.norm(torch.arange(2.0, device=sim)[:, None] + env.counts[0])
        return 0.0

    def make(value):
        tensors = {
            "table": lambda _: torch.full((LARGE,), value, device=sim),
            "counts": lambda _: torch.zeros(2, device=sim),
        }
        return toy(setting(**tensors, norm=lambda _: torch.nn.BatchNorm1d(1).to(sim)), nothing, look)

    source, target = make(1.0), make(2.0)
    with count_transfers() as transfers:
        source.rollout(3)
    assert (transfers.downloads, transfers.waits) == (0, 0)
    assert loaded(target, source) == ["Toy.table"]
    theirs, own = source.unwrapped, target.unwrapped
    assert (own.table[0].item(), own.counts.tolist(), own.latest.tolist(), own.latest.device) == (
        2,
        [4, 4],
        [4, 4],
        sim,
    )
    assert own.norm.running_mean.item() == theirs.norm.running_mean.item()


@pytest.mark.parametrize("name", ["Humanoid-v5", "CartPole-v1"])
def test_a_pickle_has_about_stocks_size(name):
    def size():
        (env := GymEnv(name)).set_seed(0)
        env.rollout(3)
        return len(pickle.dumps(env))

    with stock_torchrl():
        of_stock = size()
    assert size() < 1.5 * of_stock


def test_a_copy_is_set_up_as_it_was_copied():
    play(env := holding([0], look=erode_first), 2, env.reset())
    first, second = copy.deepcopy(env), copy.deepcopy(env)
    play(first, 2)
    assert loaded(second, first) == [] and second.unwrapped.held == first.unwrapped.held != env.unwrapped.held


def erode_first(env):
    env.held[0] -= 1
    return 0.0


def test_a_step_that_was_interrupted_leaves_no_episode_to_save():
    def look(env):
        if env.t == 2:
            raise KeyboardInterrupt
        return 0.0

    with pytest.raises(KeyboardInterrupt):
        (env := holding(0, look=look)).rollout(3)
    with pytest.warns(ResumeWarning, match="did not end"):
        assert env.get_simulation_state()["needs_reset"]
    env.reset()
    assert not env.get_simulation_state()["needs_reset"]
