"""Every task of the suite, in a batch and in an unedited SerialEnv, against a stock SerialEnv."""

import copy

import numpy as np
import pytest
from dm_control import suite
from torchrl.envs import DMControlEnv, SerialEnv

from tests.envs.dm_control.batches import assert_close, exercise
from tests.envs.dm_control.helpers import assert_same
from tests.stock import stock_torchrl
from torchrl_devicefix.envs.dm_control.batch.env import BatchedDMControlEnv
from torchrl_devicefix.envs.dm_control.building.seeding import seed_of
from torchrl_devicefix.envs.dm_control.fast.suite_step import SuiteStep

WITH_FORMULAS = "acrobot ball_in_cup cartpole cheetah finger hopper humanoid pendulum quadruped reacher walker"


def cut_short(simulator):
    simulator._step_limit = 3


@pytest.mark.parametrize(("domain", "task"), suite.ALL_TASKS)
def test_a_task_gives_what_it_gives_on_stock(domain, task):
    batch = DMControlEnv(domain, task, num_envs=2, num_threads=2, _seed=0)
    assert type(batch) is BatchedDMControlEnv
    with stock_torchrl():
        single = DMControlEnv(domain, task, _seed=0)
        for simulator in (single._env, batch._episodes._bench):
            cut_short(simulator)
        serial = SerialEnv(2, lambda: copy.deepcopy(single))
        expected = exercise(serial)
    states = [physics.get_state(batch._episodes.pool._integration) for physics in serial.physics]

    assert (seed_of(single.task.random) == 0) == (domain != "lqr")  # a batch builds each env only there
    assert batch.specs == serial.specs
    assert_close(exercise(batch), expected)
    assert batch._episodes.pool.state.tobytes() == np.array(states).tobytes()
    assert_same(exercise(serial), expected)

    has_formulas = domain in WITH_FORMULAS.split()
    assert (batch._episodes.pool.running.formulas is not None) == has_formulas
    assert (SuiteStep(single._env).objection() is None) == has_formulas
    if has_formulas:
        check_formulas(single._env, batch._episodes)


def check_formulas(simulator, episodes, count=25):
    """In states all over the place, which a few random steps do not reach, so that sparse rewards are paid too."""
    physics, task, random = simulator.physics, simulator.task, np.random.default_rng(0)
    simulator.reset()
    formulas, pool = SuiteStep(simulator)._formulas, episodes.pool
    pool.adopt(1, physics.model.ptr)
    for spread in np.geomspace(0.01, 3, count):
        physics.data.qpos[:] = physics.model.qpos0 + spread * random.normal(size=physics.model.nq)
        physics.data.qvel[:] = random.choice([0.1, 3, 20]) * random.normal(size=physics.model.nv)
        physics.data.ctrl[:] = random.uniform(-1.2, 1.2, physics.model.nu)
        pool.state[1] = physics.get_state(pool._integration)
        physics.forward()
        expected = {**task.get_observation(physics), "reward": task.get_reward(physics)}
        of_one = {**formulas.observe(task), "reward": formulas.reward(task)}
        vectorised = episodes._formulas()
        pool.settle(None)
        pool.running.batch.forward()
        of_many = {**vectorised.observe(task), "reward": vectorised.reward(task)}
        assert list(of_one) == list(of_many) == list(expected)
        for key, value in expected.items():
            assert np.asarray(of_one[key], float).tobytes() == np.asarray(value, float).tobytes(), key
            np.testing.assert_allclose(of_many[key][..., 1], value, rtol=1e-12, atol=1e-12, err_msg=key)
