"""Several tasks in one batch, and a seed for each env."""

import copy
import functools

import pytest
import torch
from dm_control.rl import control
from torchrl.envs import DMControlEnv, SerialEnv, check_env_specs

from tests.envs.dm_control.batches import assert_close, exercise
from tests.envs.dm_control.helpers import assert_same, play
from torchrl_devicefix.state.seeds import seeds_given


@pytest.mark.fixes("dm_control.arguments", raises=(TypeError, RuntimeError))
def test_the_tasks_share_the_envs_and_each_env_reports_its_own():
    env = DMControlEnv("walker", ["stand", "walk", "run"], num_envs=5)
    check_env_specs(env)
    assert env.task_name == ["stand", "stand", "walk", "walk", "run"]
    assert env.rollout(3)["next", "task_index"][..., 0].tolist() == [[index] * 3 for index in (0, 0, 1, 1, 2)]


@pytest.mark.parametrize(
    ("domain", "tasks", "limit"),
    [
        ("walker", ["stand", "run"], 0.12),
        ("cartpole", ("swingup", "balance_sparse"), 0.05),
        ("point_mass", ["easy", "hard"], 0.1),
    ],
)
def test_each_env_is_a_single_env_of_its_task(domain, tasks, limit):
    batch = DMControlEnv(domain, task_name=tasks, num_envs=3, time_limit=limit)
    serial = SerialEnv(3, [functools.partial(DMControlEnv, domain, task, time_limit=limit) for task in batch.task_name])
    seed, *steps = exercise(batch, steps=6)
    assert_close(
        [seed, *(own.exclude("task_index", ("next", "task_index")) for own in steps)], exercise(serial, steps=6)
    )


def test_it_resumes_and_is_copied_and_another_order_of_tasks_is_refused():
    make = functools.partial(DMControlEnv, "reacher", num_envs=2, time_limit=0.1)
    env, other = make(["easy", "hard"]), make(["easy", "hard"])
    tensordict = exercise(env)[-1]
    clone, state = copy.deepcopy(env), env.get_simulation_state()
    other.set_simulation_state(state)
    expected = play(env, 8, tensordict.clone())
    for own in (other, clone):
        assert_same(play(own, 8, tensordict.clone()), expected)
    with pytest.raises(ValueError, match="reacher-easy/hard, and this env has 2 envs of reacher-hard/easy"):
        make(["hard", "easy"]).set_simulation_state(state)


def test_an_unstable_env_is_named_by_its_place_in_the_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo may write a log
    env = DMControlEnv("cartpole", ["balance", "swingup"], num_envs=4)
    tensordict = env.rand_action(env.reset())
    tensordict["action"][3] = torch.nan
    with pytest.raises(control.PhysicsError, match="in env 3"):
        env.step(tensordict)


def test_a_list_gives_each_env_its_seed():
    make = functools.partial(DMControlEnv, "reacher", "easy")
    env = make(num_envs=3, seed=[7, 3, 7])
    assert_close(env.reset(), torch.stack([make(seed=seed).reset() for seed in (7, 3, 7)]))
    assert seeds_given(env) != seeds_given(make(num_envs=3, seed=[7, 3, 8]))
    (single := make()).set_seed(4)
    env.set_seed(torch.tensor([1, 4, 2]))
    assert_close(env.reset()[1], single.reset())


def test_a_subclass_gets_the_lists_in_a_serial_env():
    class Mine(DMControlEnv):
        pass

    env = Mine("reacher", ["easy", "hard"], num_envs=2, seed=[1, 2])
    assert_close(env.reset()[1], DMControlEnv("reacher", "hard", seed=2).reset())
    assert list(env.task_name) == ["easy", "hard"]


@pytest.mark.parametrize(
    ("tasks", "options", "error", "message"),
    [
        (
            ["balance", "two_poles"],
            {"num_envs": 2},
            ValueError,
            r"'balance' and 'two_poles'.*'position' has the shape \(3,\)",
        ),
        (["balance", "swingupp"], {"num_envs": 2}, RuntimeError, "Did you mean 'swingup'"),
        (["balance", "swingup"], {"num_envs": 1}, ValueError, "too few for the 2 tasks"),
        (["balance", "swingup"], {}, TypeError, "A list of tasks needs num_envs"),
        ([], {"num_envs": 2}, TypeError, "a list of names"),
        ("balance", {"num_envs": 2, "seed": [1]}, ValueError, "each of the 2 envs, but it has 1"),
        ("balance", {"num_envs": 2, "seed": [1, -1]}, ValueError, "but got -1"),
        ("balance", {"seed": [1, 2]}, ValueError, "A list of seeds needs num_envs"),
    ],
)
def test_a_wrong_list_is_named(tasks, options, error, message):
    with pytest.raises(error, match=message):
        DMControlEnv("cartpole", tasks, **options)
