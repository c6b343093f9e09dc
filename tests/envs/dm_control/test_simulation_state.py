import collections
import io
import itertools

import dm_env
import numpy as np
import pytest
import torch
from dm_control import manipulation, suite
from dm_control.suite.wrappers import action_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.envs import DMControlEnv, DMControlWrapper, StepCounter, TransformedEnv

from tests.envs.dm_control.helpers import SMALL, Walk, assert_same, cartpole, play, slider
from torchrl_devicefix.state import codec


def assert_resumes(source, target, before=2, after=6):
    play(source, before, source.reset())
    file = io.BytesIO()
    torch.save(source.get_simulation_state(), file)
    target.set_simulation_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(play(target, after), play(source, after))


@pytest.mark.fixes("dm_control.simulation_state", raises=AttributeError, match="get_simulation_state")
def test_an_episode_goes_on_in_another_env():
    assert_resumes(TransformedEnv(cartpole()), cartpole(_seed=1))


@pytest.mark.parametrize(
    "task",
    [
        *("cheetah-run", "finger-turn_hard", "fish-swim", "hopper-hop", "humanoid_CMU-run", "lqr-lqr_6_2"),
        *("manipulator-insert_peg", "point_mass-hard", "quadruped-escape", "reacher-hard", "stacker-stack_2"),
        *("swimmer-swimmer6", "dog-stand"),
    ],
)
def test_randomised_models_contacts_and_task_state(task):
    source, target = (DMControlEnv(*task.split("-"), seed=seed) for seed in (0, 1))
    source._env._step_limit = target._env._step_limit = 20
    assert_resumes(source, target, before=16)


@pytest.mark.parametrize(
    "make",
    [
        slider,
        lambda seed: slider(seed, fixed_initial_state=True),
        Walk,
        lambda seed: action_noise.Wrapper(suite.load("cartpole", "swingup", {"random": seed}), 0.3),
    ],
)
@pytest.mark.parametrize("before", [0, 3, 9])
def test_other_kinds_of_env(make, before):
    assert_resumes(DMControlWrapper(make(0)), DMControlWrapper(make(1)), before, after=9)


def test_a_manipulation_task():
    assert_resumes(*(DMControlWrapper(manipulation.load("lift_brick_features", seed)) for seed in (0, 1)), after=3)


@settings(max_examples=12)
@given(operations=st.lists(st.sampled_from(["step", "reset", "seed", "save", "load"]), max_size=12))
def test_a_state_leads_to_the_same_future_whatever_came_between(operations):
    env = cartpole(steps=3)
    state, future = env.get_simulation_state(), play(env, 4)
    for operation in [*operations, "load"]:
        if operation == "save":
            state, future = env.get_simulation_state(), play(env, 4)
        elif operation == "load":
            env.set_simulation_state(state)
            assert_same(play(env, 4), future)
        else:
            {"step": env.rand_step, "reset": env.reset, "seed": lambda: env.set_seed(7)}[operation]()


def test_changed_terrain_and_textures_are_rendered():
    source, target = (
        DMControlEnv("quadruped", "escape", seed=s, from_pixels=True, render_kwargs=SMALL) for s in (0, 1)
    )
    play(source, 1, source.reset())
    source.physics.model.tex_data[:] //= 2
    source.physics._free_rendering_contexts()
    target.reset()
    assert_resumes(source, target, after=1)


def test_options_stay_with_the_env(accelerator):
    source = cartpole()
    target = cartpole(steps=9, device=accelerator, from_pixels=True, render_kwargs=SMALL, visualize_reward=True)
    play(source, 2, source.reset())
    state = source.get_simulation_state()
    target.set_simulation_state(state)
    assert [step["done"].item() for step in play(target, 7)] == [False] * 6 + [True]
    assert target.task.visualize_reward


def test_the_state_dict_holds_no_simulation():
    assert not cartpole().state_dict()
    assert not TransformedEnv(cartpole(), StepCounter()).state_dict()


def flipped(state):
    data = bytearray(state["data"])
    data[100] ^= 1
    return {**state, "data": bytes(data)}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {**state, "data": state["data"][:-9]}, "truncated or damaged"),
        (flipped, "truncated or damaged"),
        (lambda state: {**state, "version": 99}, "format version 99"),
        (lambda state: {"version": 1}, "Expected a simulation state"),
        (lambda state: None, "Expected a simulation state"),
        (lambda state: DMControlEnv("cartpole", "balance").get_simulation_state(), "saved with cartpole-balance"),
        (lambda state: DMControlWrapper(Walk()).get_simulation_state(), "saved with Walk"),
        (lambda state: DMControlWrapper(suite.load("cartpole", "two_poles")).get_simulation_state(), "other bodies"),
    ],
)
def test_a_bad_state_changes_nothing(spoil, message):
    env, twin = cartpole(), cartpole()
    state = spoil(cartpole(_seed=1).get_simulation_state())
    for each in (env, twin):
        play(each, 2, each.reset())
    with pytest.raises(ValueError, match=message):
        env.set_simulation_state(state)
    assert_same(play(env, 6), play(twin, 6))


def test_a_composer_state_that_does_not_fit_changes_nothing():
    other = slider(1)
    other.task._body.add("site", name="extra")
    other = DMControlWrapper(other)
    other.reset()
    env, twin = DMControlWrapper(slider(0)), DMControlWrapper(slider(0))
    for each in (env, twin):
        play(each, 2, each.reset())
    with pytest.raises(ValueError, match="does not fit"):
        env.set_simulation_state(other.get_simulation_state())
    assert_same(play(env, 9), play(twin, 9))


def test_wrapped_tasks_of_one_class_are_told_apart():
    standing, running = (DMControlWrapper(suite.load("walker", task)) for task in ("stand", "run"))
    with pytest.raises(ValueError, match="saved with move_speed=0, and this env has move_speed=8"):
        running.set_simulation_state(standing.get_simulation_state())
    running.set_simulation_state(DMControlEnv("walker", "run", visualize_reward=True).get_simulation_state())


def test_state_outside_python_is_not_passed_over():
    simulator = Walk()
    simulator.emulator = (number for number in itertools.count())
    with pytest.raises(NotImplementedError, match=r"Walk\.emulator"):
        DMControlWrapper(simulator).get_simulation_state()


def test_a_random_maze_is_known_to_be_out_of_reach():
    simulator = slider()
    simulator.task.maze = pytest.importorskip("labmaze").RandomMaze()
    with pytest.warns(UserWarning, match="layout of a random maze"):
        env = DMControlWrapper(simulator, seed=0)
    with pytest.raises(NotImplementedError, match="labmaze"):
        env.get_simulation_state()


def test_values_keep_their_types():
    value = {
        1: (np.float32(0.1), 2**70, None, {"a"}),
        "recent": collections.deque([dm_env.restart(np.arange(3, dtype=np.int8))], maxlen=2),
    }
    assert repr(codec.loads(codec.dumps(value))) == repr(value)
