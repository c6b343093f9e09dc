"""A load restores what the run has changed, and leaves what the script has set up."""

import argparse
import tracemalloc

import mujoco
import numpy as np
import pytest
from dm_control import mujoco as dm_mujoco
from dm_control.rl import control
from dm_control.suite import base
from dm_control.suite.wrappers import action_scale
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torchrl.envs import DMControlEnv, DMControlWrapper

from tests.envs.dm_control.helpers import assert_same, play
from tests.stock import stock_torchrl
from torchrl_devicefix import ResumeWarning

MODEL = """<mujoco><option>{flags}</option><worldbody><geom type="plane" size="2 2 .1"/>
<body pos="0 0 .3"><joint type="slide" axis="1 0 0" name="slide"/><geom size=".1"/></body>
<body mocap="true" pos="-1 0 .3"><geom size=".1"/></body>
<body pos="1 1 {height}"><freejoint/><geom type="box" size=".1 .1 .1"/></body>
</worldbody><actuator><motor joint="slide" ctrlrange="-1 1"/></actuator></mujoco>"""


class Plain(base.Task):
    def __init__(self, held=None):
        super().__init__(random=0)
        self.held, self.bonus = held, 0.0

    def initialize_episode(self, physics):
        physics.data.qpos[0] = self.random.uniform(-0.1, 0.1)

    def get_observation(self, physics):
        return {"position": physics.position()}

    def get_reward(self, physics):
        return self.bonus


class Curriculum(Plain):
    """Draws an inertia in each episode, and makes a change that is rare in the middle of one."""

    def __init__(self):
        super().__init__()
        self.steps, self.level, self.seen = 0, 0, []

    def initialize_episode(self, physics):
        super().initialize_episode(physics)
        physics.model.dof_armature[0] = self.random.uniform(1, 5)

    def after_step(self, physics):
        self.steps += 1
        if self.steps % 5 == 0:
            self.level += 1
            self.seen.append(self.steps)
            physics.model.actuator_gear[0, 0] += 1

    def get_reward(self, physics):
        return self.bonus + self.level + len(self.seen)


def make(task, flags="", height=1.0, steps=4, n_sub_steps=1):
    physics = dm_mujoco.Physics.from_xml_string(MODEL.format(flags=flags, height=height))
    time_limit = physics.timestep() * n_sub_steps * (steps - 0.5)
    return DMControlWrapper(control.Environment(physics, task, time_limit, n_sub_steps=n_sub_steps))


def assert_resumes(source, target, before, after=8):
    play(source, before, source.reset())
    state, expected = source.get_simulation_state(), play(source, after)
    target.set_simulation_state(state)
    assert_same(play(target, after), expected)


@pytest.mark.parametrize("holder", [lambda values: argparse.Namespace(**values), dict, OmegaConf.create])
@pytest.mark.parametrize("in_a_wrapper", [False, True])
def test_settings_that_a_task_or_a_wrapper_holds(holder, in_a_wrapper):
    def holding(held):
        if not in_a_wrapper:
            return make(Plain(held))
        wrapper = action_scale.Wrapper(make(Plain())._env, -2, 2)
        wrapper.held = held
        return DMControlWrapper(wrapper)

    source, own = holding(holder({"lr": 1e-3, "out": "first"})), holder({"lr": 1e-4, "folder": "second"})
    assert_resumes(source, holding(own), before=2, after=3)
    assert own == holder({"lr": 1e-4, "folder": "second"})


def configure(env, value):
    model = env.physics.model
    model.opt.gravity[2], model.body_mass[3], model.geom_rgba[1], model.vis.headlight.ambient[0] = [value] * 4
    env.task.bonus = value


def configuration(env):
    model = env.physics.model
    places = model.opt.gravity[2], model.body_mass[3], model.geom_rgba[1, 0], model.vis.headlight.ambient[0]
    return (*places, env.task.bonus)


@pytest.mark.parametrize("source_edits", [None, "before a reset", "after a reset"])
@pytest.mark.parametrize("target_edits", [None, "before a reset", "after a reset", "after a check"])
def test_physics_and_colours_that_the_script_has_set(source_edits, target_edits):
    source, target = make(Curriculum()), make(Curriculum())
    for env, moment, value in (source, source_edits, 0.25), (target, target_edits, 0.75):
        if moment in ("after a reset", "after a check"):
            env.reset() if moment == "after a reset" else env.check_env_specs()
        if moment:
            configure(env, value)
        if moment == "before a reset":
            env.reset()
    expected = configuration(target)
    play(source, 2, source.reset())
    target.set_simulation_state(source.get_simulation_state())
    assert configuration(target) == expected
    assert target.physics.model.dof_armature[0] == source.physics.model.dof_armature[0]
    assert (target.task.steps, target.task.level, target.physics.model.actuator_gear[0, 0]) == (2, 0, 1)


def test_the_script_and_the_task_share_an_array():
    source, target = make(Curriculum()), make(Curriculum())
    target.reset()
    target.physics.model.dof_armature[3] = 7
    play(source, 6, source.reset())
    target.set_simulation_state(source.get_simulation_state())
    assert target.physics.model.dof_armature[[0, 3]].tolist() == [source.physics.model.dof_armature[0], 7]


def test_a_large_constant_is_neither_copied_nor_stored():
    table = np.ones(50 << 17)
    source, target = make(Plain(table)), make(Plain(table))
    tracemalloc.start()
    try:
        play(source, 2, source.reset())
        target.set_simulation_state(state := source.get_simulation_state())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes / 10
    assert len(state["data"]) < 100_000
    assert target.task.held is table


def test_a_large_table_that_the_run_fills_is_progress():
    class Visits(Plain):
        def after_step(self, physics):
            self.held[self.random.randint(3)] += 1

        def get_reward(self, physics):
            return self.held[:3].prod()

    assert_resumes(*(make(Visits(np.zeros(1 << 18))) for _ in range(2)), before=6)


def test_a_rollback_takes_back_what_first_changed_after_the_save():
    env = make(Curriculum())
    assert_resumes(env, env, before=2, after=12)


@settings(max_examples=15)
@given(operations=st.lists(st.sampled_from(["reset", "step", "step", "edit", "save", "load"]), max_size=14))
def test_any_order_of_resets_steps_edits_saves_and_loads(operations):
    """Nothing that an edit sets changes the course of the cart, so a state always has the same future."""
    env, edits = make(Curriculum()), 0
    env.reset()

    def future():
        return [step["position"][0] for step in play(env, 6)] + [env.reset()["position"][0]]

    state, saved, expected = env.get_simulation_state(), configuration(env), future()
    for operation in [*operations, "load"]:
        if operation == "edit":
            configure(env, (edits := edits + 1) / 16)
        elif operation == "save":
            state, saved, expected = env.get_simulation_state(), configuration(env), future()
        elif operation == "load":
            env.set_simulation_state(state)
            assert configuration(env) == saved  # an edit after the first step is progress
            assert_same(future(), expected)
        else:
            env.reset() if operation == "reset" else play(env, 3)


def test_sleeping_bodies():
    source, target = (make(Plain(), '<flag sleep="enable"/>', 0.1, steps=99, n_sub_steps=20) for _ in range(2))
    signature = target.physics.data.signature
    assert_resumes(source, target, before=40)
    assert (target.physics.data.tree_asleep >= 0).any()
    assert target.physics.data.signature == signature != 0


@pytest.mark.parametrize("field", ["mocap_pos", "qvel", "geom_size"])
def test_a_task_that_makes_edits_after_each_step(field):
    class Meddling(Plain):
        def after_step(self, physics):
            draw = self.random.uniform(0.17, 0.2)
            if field == "mocap_pos":
                physics.data.mocap_pos[0, 0] = physics.data.qpos[0] - draw
            elif field == "qvel":
                physics.data.qvel[3] -= draw
            else:
                physics.model.geom_size[3, 2] = draw

    assert_resumes(*(make(Meddling(), height=0.09, steps=99) for _ in range(2)), before=3)


def test_whatever_a_task_draws_in_the_model():
    class Drawing(Plain):
        def initialize_episode(self, physics):
            model, draw = physics.model, self.random.uniform
            model.opt.viscosity, model.opt.iterations, model.stat.meaninertia = draw(), 1 + int(draw(9)), draw()
            model.vis.global_.fovy, model.vis.headlight.diffuse, model.body_gravcomp[3] = draw(9, 90), draw(size=3), 0.5
            mujoco.mj_setConst(model.ptr, mujoco.MjData(model.ptr))

    source, target = make(Drawing(), steps=99), make(Drawing(), steps=99)
    assert_resumes(source, target, before=2)
    assert target.physics.model.ptr.vis == source.physics.model.ptr.vis
    assert target.physics.model.ptr.opt == source.physics.model.ptr.opt


def test_a_view_of_the_physics_stays_one():
    class Watching(Plain):
        def get_reward(self, physics):
            return float(self.held[0])

    source, target = make(Watching()), make(Watching())
    for env in source, target:
        env.task.held = env.physics.data.qpos[:1]
    assert_resumes(source, target, before=2)


def lqr_run(seed, **options):
    env = DMControlEnv("lqr", "lqr_2_1", **options)
    env.set_seed(seed)
    return play(env, 3)


@pytest.mark.fixes("dm_control.drawn_model")
def test_a_seed_reaches_a_model_that_was_drawn_at_construction():
    assert_same(lqr_run(4), lqr_run(4, _seed=4))


def test_a_drawn_model_that_was_seeded_or_edited_stays():
    with stock_torchrl():
        expected = lqr_run(4, _seed=1)
    assert_same(lqr_run(4, _seed=1), expected)
    env = DMControlEnv("lqr", "lqr_2_1")
    stiffness = env.physics.model.jnt_stiffness
    stiffness[0] = 3
    env.set_seed(0)
    first = stiffness.copy()
    env.set_seed(1)
    assert stiffness.tolist() == first.tolist() == [3, first[1]]


def test_what_a_task_draws_in_its_constructor_is_set_up():
    class Goal(Plain):
        def __init__(self):
            super().__init__()
            self.bonus = np.random.default_rng().uniform()

    source, target = make(Goal()), make(Goal())
    own = target.task.bonus
    with pytest.warns(ResumeWarning, match=r"Goal\.bonus"):
        target.set_simulation_state(source.get_simulation_state())
    assert target.task.bonus == own


def test_a_rollback_takes_back_a_large_table_that_first_changed_after_the_save():
    class Worn(Plain):
        def after_step(self, physics):
            self.held[1] -= 1

    (env := make(Worn(np.ones(1 << 18)))).reset()
    state = env.get_simulation_state()
    env.rollout(2)
    env.set_simulation_state(state)
    assert env.task.held.all()
