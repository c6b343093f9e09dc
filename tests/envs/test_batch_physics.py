"""Each env of a batch has its own physics. The reference is single envs that are set up alike."""

import copy
import functools
import pickle
import warnings

import cloudpickle
import gymnasium
import mujoco
import numpy as np
import pytest
import torch
from torchrl.envs import DMControlEnv, SerialEnv, StepCounter, TransformedEnv, check_env_specs

from tests.envs.dm_control.batches import assert_close, exercise
from tests.envs.dm_control.helpers import assert_same, play
from tests.envs.gym.batches import drive, in_turn, threaded
from tests.envs.gym.helpers import assert_collector_resumes, stored
from torchrl_devicefix import ResumeWarning

pytest.importorskip("mujoco.batch")
BATCHES = {
    "gym": lambda: threaded("Hopper-v5", max_episode_steps=4),
    "dm_control": lambda: DMControlEnv("hopper", "hop", num_envs=3, time_limit=0.07),
    "tasks": lambda: DMControlEnv("hopper", ["stand", "hop"], num_envs=3, time_limit=0.07),
}
each_batch = pytest.mark.parametrize("make", BATCHES.values(), ids=BATCHES)


def draw(random, model):
    return {
        "body_mass": model["body_mass"] * random.uniform(0.5, 2, model["body_mass"].shape),
        "geom_friction": model["geom_friction"] * random.uniform(0.5, 2),
        "geom_size": model["geom_size"] * random.uniform(1, 1.3),
        "site_size": model["site_size"] * 2,
        "opt.gravity": [0, 0, -random.uniform(5, 15)],
    }


def draw_for_gym(random, model):
    fields = ("body_mass", "geom_friction", "geom_size", "dof_armature", "opt.timestep")
    return {field: model[field] * random.uniform(0.8, 1.3) for field in fields}


def masses(random, model):
    return {("body_mass", "torso"): model["body_mass", "torso"] * random.uniform(0.5, 2)}


class Built(dict):
    def __init__(self, model):
        self.model = copy.copy(model)

    def __missing__(self, field):
        return np.array(getattr(self.model.opt, field[4:]) if field[:4] == "opt." else getattr(self.model, field))


def write(model, values):
    for field, value in values.items():
        setattr(model.opt, field[4:], value) if field[:4] == "opt." else np.copyto(getattr(model, field), value)
    mujoco.mj_setConst(model, mujoco.MjData(model))


def cores(env):
    return [own.unwrapped for own in env.base_env._env.envs]


@pytest.mark.parametrize("name", ["Humanoid-v5", "HalfCheetah-v5", "Ant-v5"])
def test_gymnasiums_envs_with_values_that_are_set_and_then_redrawn(name):
    batch, singles = threaded(name, max_episode_steps=5), in_turn(name, max_episode_steps=5)
    built = Built(cores(singles)[0].model)
    rows = [draw_for_gym(np.random.default_rng(seed), built) for seed in range(3)]
    for steps in (0, 2):  # right after a reset, and within an episode
        actual, expected = drive(batch, steps), drive(singles, steps)
        rows.reverse()
        batch.set_model({field: np.stack([own[field] for own in rows]) for field in rows[0]})
        for core, own in zip(cores(singles), rows, strict=True):
            write(core.model, own)
        assert_same(drive(batch, 7, actual[-1]), drive(singles, 7, expected[-1]))

    def redrawn(core, reset_model):
        write(core.model, draw_for_gym(core.np_random, built))
        return reset_model()

    batch.redraw_model(draw_for_gym)
    for core in cores(singles):
        core.reset_model = functools.partial(redrawn, core, core.reset_model)
    for env in (batch, singles):
        env.set_attr("_max_episode_steps", [2, 3, 5])
    assert_same(drive(batch, 9), drive(singles, 9))
    for env in (batch, singles):
        env.set_attr("_ctrl_cost_weight", [0, 1, 2])  # no formula serves them now
    assert_same(drive(batch, 6), drive(singles, 6))
    for field in ("qpos", "xpos", "cfrc_ext", "qacc", "time"):
        assert np.array_equal(batch.get_data(field), [getattr(core.data, field) for core in cores(singles)])
    for field in ("body_subtreemass", "geom_rbound", "dof_invweight0"):
        assert np.array_equal(batch.get_model(field), [getattr(core.model, field) for core in cores(singles)])


@pytest.mark.parametrize(
    ("domain", "task"),
    [
        ("cheetah", "run"),
        ("reacher", "easy"),
        ("finger", "turn_easy"),
        ("ball_in_cup", "catch"),
        ("quadruped", "fetch"),
    ],
)
def test_dm_controls_envs_with_values_that_are_redrawn(domain, task):
    make = functools.partial(DMControlEnv, domain, task, time_limit=0.06)
    batch, single = make(num_envs=2, num_threads=2), make()
    built = Built(single.physics.model.ptr)
    sizes = draw if single.physics.model.nsite else lambda *args: draw_for_gym(*args) | {"opt.timestep": 0.01}

    def randomised():
        simulator = (env := copy.deepcopy(single))._env
        reset = simulator.reset
        simulator.reset = lambda: (write(simulator.physics.model.ptr, sizes(simulator.task.random, built)), reset())[1]
        return env

    batch.redraw_model(sizes)
    serial = SerialEnv(2, randomised)
    assert_close(exercise(batch), exercise(serial))
    for field in ("qpos", "xpos"):
        assert np.array_equal(batch.get_data(field), [getattr(physics.data, field) for physics in serial.physics])
    assert np.array_equal(batch.get_model("dof_M0"), [physics.model.dof_M0 for physics in serial.physics])


def test_dm_controls_envs_with_values_that_are_set_within_an_episode():
    make = functools.partial(DMControlEnv, "cartpole", "swingup")
    batch, serial = make(num_envs=2), SerialEnv(2, make)
    starts = [exercise(env)[-1] for env in (batch, serial)]
    batch.set_model({("body_mass", "pole_1"): torch.tensor([0.5, 2]), "opt.gravity": [0, 0, -3]})
    for physics, mass in zip(serial.physics, (0.5, 2), strict=True):
        physics.named.model.body_mass["pole_1"] = mass
        write(physics.model.ptr, {"opt.gravity": [0, 0, -3]})
        physics.forward()
    assert_close(play(batch, 5, starts[0]), play(serial, 5, starts[1]))
    assert np.array_equal(batch.get_data("xpos", "pole_1"), [own.named.data.xpos["pole_1"] for own in serial.physics])


def test_parts_by_name():
    env = threaded("Ant-v5", 2)
    env.rollout(2)
    qpos, damping = env.get_data("qpos"), env.get_model("dof_damping")
    assert np.array_equal(env.get_data("qpos", "root"), qpos[:, :7])
    assert np.array_equal(env.get_data("qpos", "hip_1"), qpos[:, 7])
    assert np.array_equal(env.get_data("xmat", "torso"), env.get_data("xmat")[:, 1])
    env.set_model({("dof_damping", "hip_1"): [3, 4], ("geom_friction", "floor"): [2, 0, 0]})
    damping[:, 6] = 3, 4
    assert np.array_equal(env.get_model("dof_damping"), damping)
    assert [own.geom("floor").friction.tolist() for own in env.get_attr("model")] == [[2, 0, 0]] * 2
    qpos[:] = 0
    assert env.get_data("qpos").any()


WRONG = [
    ({"body_mas": 1}, KeyError, "'body_mas'.*Did you mean 'body_mass'"),
    ({"gravity": [0, 0, 0]}, KeyError, "Did you mean 'opt.gravity'"),
    ({"qpos": 0}, KeyError, "a field of the data"),
    ({"tendon_stiffness": 0}, KeyError, "is empty, because the model has no object"),
    ({("body_mass", "toso"): 1}, KeyError, "no part named 'toso'.*Did you mean 'torso'"),
    ({("body_mass", "floor"): 1}, KeyError, "no part named 'floor'"),
    ({("body_mass", 1): 1}, TypeError, "a field and a name"),
    ({("body_mass", "torso"): [1, 2]}, ValueError, r"'torso'\) must have the shape .* has \(2,\)"),
    ({"opt.gravity": [0, 0, np.nan]}, ValueError, "'opt.gravity' must be finite"),
    ({"opt.gravity": "down"}, ValueError, "'opt.gravity' must be an array of numbers"),
    ({("body_subtreemass", "torso"): 1}, ValueError, "MuJoCo derives it"),
    ({("geom_bodyid", "floor"): 1}, ValueError, "structure"),
    ({("body_gravcomp", "torso"): 1}, ValueError, "'body_gravcomp'.*all envs share"),
]


@each_batch
def test_a_wrong_name_or_shape_is_named_and_changes_nothing(make):
    env, untouched = make(), make()
    tensordict, expected = drive(env, 2)[-1], drive(untouched, 2)[-1]
    for values, error, message in WRONG:
        values = {"opt.density": 900, **values}
        with pytest.raises(error, match=message):
            env.set_model(values)
        answers = iter([{"opt.density": 900}, {}, values] * 2)
        env.redraw_model(lambda random, _, answers=answers: (random.uniform(), next(answers))[1])
        for call in (env.reset, functools.partial(env.set_seed, 5)):
            with pytest.raises(error, match=message):
                call()
    with pytest.raises(TypeError, match="takes a function"):
        env.redraw_model({})
    with pytest.raises(KeyError, match="a field of the model"):
        env.get_data("body_mass")
    env.redraw_model(None)
    assert_same(drive(env, 9, tensordict), drive(untouched, 9, expected))


def randomised(make):
    env = make()
    env.set_model({("geom_friction", "floor"): [[0.2, 0, 0], [1, 0, 0], [3, 0, 0]]})
    env.redraw_model(masses)
    return env


@each_batch
@pytest.mark.filterwarnings("error::torchrl_devicefix.ResumeWarning")
def test_a_resume_and_a_copy_are_exact(make):
    env, other = randomised(make), randomised(make)
    tensordict = drive(env, 6)[-1]
    env.set_model({"opt.gravity": [0, 0, -4]})  # after the first step, so progress
    clones = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    state = stored(env.get_simulation_state())
    expected = drive(env, 10, tensordict)
    assert len(np.unique(env.get_model("body_mass", "torso"))) == 3
    for own in (other, env):
        own.set_simulation_state(state)
    for own in (other, env, *clones):
        assert_same(drive(own, 10, tensordict), expected)
    assert_collector_resumes(lambda: TransformedEnv(randomised(make), StepCounter()), frames=18)


@each_batch
def test_a_load_keeps_what_was_set_before_the_first_step_and_says_so(make):
    env, other = randomised(make), make()
    drive(env, 2)
    check_env_specs(other)
    other.set_model({"opt.gravity": [0, 0, -1]})
    friction, state = other.get_model("geom_friction"), env.get_simulation_state()
    with warnings.catch_warnings(), pytest.raises(ResumeWarning):
        warnings.simplefilter("error", ResumeWarning)
        built = other.get_model("body_mass")
        other.set_simulation_state(state)
    assert np.array_equal(other.get_model("body_mass"), built)
    with pytest.warns(ResumeWarning, match="redraw_model.*geom_friction.*opt.gravity"):
        other.set_simulation_state(state)
    assert other.get_model("opt.gravity")[:, 2].tolist() == [-1] * 3
    assert np.array_equal(other.get_model("geom_friction"), friction)
    assert np.array_equal(other.get_model("body_mass"), env.get_model("body_mass"))


def gravity(random, model, most=10):
    return {"opt.gravity": [0, 0, -random.uniform(1, most)]}


def gravity_up_to(most):
    return lambda random, model: gravity(random, model, most)


@each_batch
@pytest.mark.filterwarnings("error::torchrl_devicefix.ResumeWarning")
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (masses, gravity),
        (functools.partial(gravity, most=5), functools.partial(gravity, most=20)),
        (gravity_up_to(5), gravity_up_to(20)),
    ],
)
def test_a_load_warns_of_another_function_for_redrawing(make, first, second):
    env, other = make(), make()
    for draw in (first, second):
        env.redraw_model(draw)
        drive(env, 2)
    other.redraw_model(first)
    with pytest.raises(ResumeWarning, match="redraw_model"):
        other.set_simulation_state(state := stored(env.get_simulation_state()))
    other.redraw_model(cloudpickle.loads(cloudpickle.dumps(second)))
    other.set_simulation_state(state)
    assert_same(other.reset(), env.reset())


def test_an_env_with_a_model_of_its_own_says_so():
    env = threaded("Hopper-v5", 2)
    env.set_attr("model", [env.get_attr("model")[0], gymnasium.make("Hopper-v5", width=2000).unwrapped.model])
    with pytest.raises(ValueError, match="Env 1 was given a model of its own"):
        env.get_model("body_mass")
    assert env.rollout(2).shape == (2, 2)
