"""Saving, copying and evaluating GymEnv(name, num_envs=N) on threads."""

import contextlib
import copy
import multiprocessing
import sys
import threading

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Evaluator
from torchrl.envs import DoubleToFloat, RewardSum, TransformedEnv
from torchrl.trainers import LogValidationReward

from tests.envs.dm_control.helpers import assert_same
from tests.envs.gym.batches import assert_equal, drive, in_processes, threaded
from tests.envs.gym.helpers import assert_collector_resumes, stored
from torchrl_devicefix import ResumeWarning

pytest.importorskip("mujoco.batch")
pytestmark = pytest.mark.filterwarnings("error::torchrl_devicefix.ResumeWarning", "ignore:.*out of date")


def staggered(make, name):
    (env := make(name)).set_attr("_max_episode_steps", [2, 3, 7])
    return env


@pytest.mark.parametrize("name", ["Ant-v5", "Humanoid-v5", "Pusher-v5", "Reacher-v4"])
def test_a_state_moves_between_threads_and_processes_also_with_a_reset_pending(name):
    envs = [staggered(make, name) for make in (threaded, in_processes, threaded)]
    tensordict = drive(envs[0], 5)[-1]
    assert envs[0].get_attr("_elapsed_steps") == (2, 1, 5)
    state, before = stored(envs[0].get_simulation_state()), np.random.get_state()[1].copy()
    expected = drive(envs[0], 6, tensordict)
    for env in (*envs[1:], envs[0]):
        env.set_simulation_state(state)
        state = stored(env.get_simulation_state())
        assert_same(drive(env, 6, tensordict), expected)
    envs[1].close()
    assert np.array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize("kinds", [(threaded, in_processes), (in_processes, threaded), (threaded, threaded)])
def test_an_env_that_no_script_has_edited_has_the_set_up_that_it_was_built_with(kinds):
    source, target = (make("Pusher-v5", 2, max_episode_steps=3) for make in kinds)
    with contextlib.closing(source), contextlib.closing(target):
        tensordict = drive(source, 2)[-1]
        drive(target, 1, seed=5)
        source.set_attr("_reward_near_weight", [1.0, 2.0])
        target.set_simulation_state(source.get_simulation_state())
        assert_same(drive(target, 6, tensordict), drive(source, 6, tensordict))


def test_what_a_script_sets_before_the_first_step_is_set_up():
    source, target = threaded("Hopper-v5", 2), threaded("Hopper-v5", 2)
    target.reset()
    target.set_attr("_ctrl_cost_weight", [1e-3, 0.5])
    drive(source, 2)
    with pytest.warns(ResumeWarning, match="_ctrl_cost_weight"):
        target.set_simulation_state(source.get_simulation_state())
    assert target.get_attr("_ctrl_cost_weight") == (1e-3, 0.5)
    assert_equal(target.call("state_vector"), source.call("state_vector"))


def test_a_state_that_does_not_fit_changes_nothing():
    env, untouched = threaded("Hopper-v5", 2), threaded("Hopper-v5", 2)
    starts = [drive(own, 2)[-1] for own in (env, untouched)]
    for other in (threaded("Hopper-v5", 3), threaded("Hopper-v4", 2)):
        with pytest.raises(ValueError, match="does not fit"):
            env.set_simulation_state(other.get_simulation_state())
    assert_same(drive(env, 3, starts[0]), drive(untouched, 3, starts[1]))


def test_a_save_waits_for_a_step_on_another_thread_and_is_refused_within_one():
    env = threaded("Hopper-v5", 2)
    env.set_attr("_max_episode_steps", [1, 9])
    tensordict, savers, states = drive(env, 1)[-1], [], []

    def draw(random, model):
        with pytest.raises(NotImplementedError, match="in the middle of a call"):
            env.get_simulation_state()
        savers.append(threading.Thread(target=lambda: states.append(env.get_simulation_state())))
        savers[0].start()
        savers[0].join(0.2)
        return {"opt.gravity": [0, 0, -2]}

    env.redraw_model(draw)
    drive(env, 1, tensordict)
    savers[0].join()
    env.set_model({"opt.gravity": [0, 0, -7]})
    with pytest.warns(ResumeWarning, match="redraw_model"):  # its lists have grown since the save
        env.set_simulation_state(states[0])
    assert env.get_model("opt.gravity")[:, 2].tolist() == [-2, -9.81]
    assert env.get_attr("_elapsed_steps") == (0, 2)


def test_a_collector_resumes_under_transforms():
    def make():
        return TransformedEnv(staggered(threaded, "Ant-v5"), DoubleToFloat()).append_transform(RewardSum())

    assert_collector_resumes(make, frames=15)


def test_a_copy_goes_on_and_copies_of_an_unseeded_env_differ():
    env = staggered(threaded, "Humanoid-v5")
    assert not torch.equal(*(copy.deepcopy(env).reset()["observation"] for _ in range(2)))
    tensordict = drive(env, 5)[-1]
    clone = copy.deepcopy(env)
    state, expected = clone.get_simulation_state(), drive(env, 6, tensordict)
    for _ in range(2):
        assert_same(drive(clone, 6, tensordict), expected)
        clone.set_simulation_state(state)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_goes_on():
    env = threaded("Ant-v5", num_threads=2)
    tensordict = drive(env, 3)[-1]

    def rewards():
        return drive(env, 3, tensordict)[1]["next", "reward_forward"].tolist()

    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    process = context.Process(target=lambda: (queue.put(rewards()), env.close()), daemon=True)
    process.start()
    try:
        assert queue.get(timeout=60) == rewards()
    finally:
        process.kill()


def test_the_recorder_and_the_evaluator_report_what_they_do_on_processes():
    def scores(make):
        env = make("InvertedPendulum-v5", 2)
        env.set_seed(0)
        torch.manual_seed(0)
        policy = TensorDictModule(torch.nn.Linear(4, 1).double(), ["observation"], ["action"])
        hook = LogValidationReward(record_interval=1, record_frames=30, policy_exploration=policy, environment=env)
        found = [float(hook(None)["total_r_evaluation"])]
        env = make("InvertedPendulum-v5", 2)
        env.set_seed(0)
        evaluator = Evaluator(env, policy, num_trajectories=4, max_steps=30)
        try:
            return [*found, evaluator.evaluate()["eval/reward"]]
        finally:
            evaluator.shutdown()

    assert scores(threaded) == scores(in_processes)
