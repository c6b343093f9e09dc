import copy
import inspect
import pickle
import pickletools
import sys
from unittest import mock

import pytest
import torch
import torchrl.envs
from dm_control import manipulation, suite
from dm_control.suite.wrappers import action_noise, action_scale, pixels
from torchrl.envs import DMControlEnv, DMControlWrapper, DoubleToFloat, ObservationNorm, StepCounter, TransformedEnv

from tests.envs.dm_control.helpers import SMALL, Walk, assert_same, cartpole, play, slider
from tests.stock import stock_torchrl
from torchrl_devicefix.envs.dm_control import drop_ins


def load():
    return suite.load("cartpole", "swingup")


class Short(DMControlEnv):
    def __init__(self, seconds, **kwargs):
        super().__init__("cartpole", "swingup", time_limit=seconds, **kwargs)


@pytest.mark.fixes("dm_control.arguments", raises=TypeError, match="unexpected keyword")
def test_new_arguments():
    options = {"render_kwargs": SMALL, "task_kwargs": {"time_limit": 0.029}, "visualize_reward": True}
    env = DMControlEnv("cartpole", "swingup", from_pixels=True, seed=4, **options)
    data = env.rollout(10)
    assert data["pixels"].shape == (3, 12, 16, 3)
    assert env.task.visualize_reward
    assert_same(data["position"][0], cartpole(_seed=4).reset()["position"])  # so pixels_only is off


@pytest.mark.fixes("dm_control.arguments", match="Regex pattern did not match")
@pytest.mark.parametrize(
    ("args", "kwargs", "error", "right"),
    [
        (("cheeta", "run"), {}, RuntimeError, "cheetah"),
        (("humanoid_cmu", "run"), {}, RuntimeError, "humanoid_CMU"),
        (("cartpole", "swing_up"), {}, RuntimeError, "swingup"),
        (("cartpole", "swingup"), {"frameskip": 2}, TypeError, "frame_skip"),
        (("cartpole", "swingup"), {"from_pixel": True}, TypeError, "from_pixels"),
        pytest.param(
            *(("cartpole", "swingup"), {"timelimit": 1}, TypeError, "time_limit"),
            marks=pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python suggests this name itself"),
        ),
        (("cartpole", "swingup"), {"task_kwargs": {"timelimit": 1}}, TypeError, "time_limit"),
        (("cartpole", "swingup"), {"render_kwargs": {"hieght": 1}}, TypeError, "height"),
        (("cartpole", "swingup"), {"environment_kwargs": {"flat_obs": True}}, TypeError, "flat_observation"),
    ],
)
def test_a_misspelling_gets_the_nearest_name(args, kwargs, error, right):
    with pytest.raises(error, match=f"Did you mean '{right}'"):
        DMControlEnv(*args, **kwargs)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"seed": 1, "_seed": 2}, "mean the same"),
        ({"seed": 1, "task_kwargs": {"random": 2}}, "seed and random"),
        ({"time_limit": 1, "task_kwargs": {"time_limit": 2}}, "both directly"),
        ({"task_kwargs": [1]}, "must be a dict"),
    ],
)
def test_conflicting_arguments_are_refused(kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DMControlEnv("cartpole", "swingup", **kwargs)


def test_the_wrapper_explains_bad_input():
    with pytest.warns(UserWarning, match="Did you mean 'from_pixels'"):
        DMControlWrapper(load(), from_pixel=True)
    with pytest.raises(TypeError, match=r"must be a dm_env\.Environment"):
        DMControlWrapper("cartpole")
    with pytest.raises(TypeError, match="needs an env with MuJoCo physics"):
        DMControlWrapper(Walk(), from_pixels=True)
    simulator = Walk()
    env = DMControlWrapper(simulator)
    simulator.rng = mock.Mock(spec=["normal"], normal=lambda size: 0)
    with pytest.warns(UserWarning, match="the seed has no effect"):
        env.set_seed(0)


@pytest.mark.fixes("dm_control.rebuild", raises=TypeError, match="env_name")
def test_rebuild(accelerator):
    env = TransformedEnv(cartpole(), StepCounter()).to(accelerator)
    env.rollout(2)
    env.rebuild_with_kwargs(
        env_name="pendulum", task_kwargs={"time_limit": 0.119}, seed=2, frame_skip=2, dtype="float32"
    )
    expected = DMControlEnv("pendulum", "swingup", time_limit=0.119, seed=2, frame_skip=2, dtype=torch.float32)
    expected = TransformedEnv(expected, StepCounter()).to(accelerator)
    assert env.specs == expected.specs
    assert_same(play(env, 5, env.reset()), play(expected, 5, expected.reset()))


def test_transforms_follow_a_rebuild_on_another_device(accelerator):
    env = TransformedEnv(cartpole(), ObservationNorm(torch.zeros(3), torch.ones(3), in_keys=["position"]))
    env.rebuild_with_kwargs(device=accelerator)
    assert env.rollout(2).device == env.transform.loc.device == accelerator


def test_a_rebuild_keeps_the_stream_of_set_seed():
    env, twin = cartpole(_seed=None), cartpole(_seed=None)
    env.set_seed(3)
    twin.set_seed(3)
    env.rebuild_with_kwargs(time_limit=1)
    assert_same(env.reset(), twin.reset())


@pytest.mark.parametrize("bad", [{"task_name": "run"}, {"timelimit": 1}, {"dtype": "int32"}, {"batch_size": [2]}])
def test_a_failed_rebuild_changes_nothing(bad):
    env, twin = cartpole(), cartpole()
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        env.rebuild_with_kwargs(frame_skip=3, **bad)
    assert_same(play(env, 7, env.reset()), play(twin, 7, twin.reset()))
    env.rebuild_with_kwargs(time_limit=0.019)
    assert env.rollout(9).shape == (2,)


@pytest.mark.fixes("dm_control.arguments", raises=AssertionError)
def test_num_workers_for_a_subclass():
    with mock.patch("torchrl.envs.ParallelEnv", lambda n, makers, **_: torchrl.envs.SerialEnv(n, makers)):
        env = Short(0.029, num_workers=2)
        assert env.batch_size == (2,)
        assert env.rollout(9).shape == (2, 3)


@pytest.mark.usefixtures("served")
def test_workers_get_seeds_of_their_own():
    env = Short(1, num_workers=2, seed=5)
    try:
        starts = env.reset()["position"]
    finally:
        env.close()
    assert_same(starts[0], Short(1, seed=5).reset()["position"])
    assert not torch.equal(*starts)


SIMULATORS = {
    "composer": slider,
    "fixed start": lambda: slider(fixed_initial_state=True),
    "noise": lambda: action_noise.Wrapper(action_scale.Wrapper(load(), 0, 1), scale=0.5),
    "no physics": Walk,
}


@pytest.mark.fixes("dm_control.any_env", raises=TypeError, match="env is not of type")
@pytest.mark.parametrize("name", SIMULATORS)
def test_any_env_is_wrapped_and_seeded(name):
    def run(seed, later):
        env = DMControlWrapper(SIMULATORS[name](), **({} if later else {"_seed": seed}))
        if later:
            env.set_seed(seed)
        return torch.stack(play(env, 8, env.reset()))

    for later in (False, True):
        assert_same(run(1, later), run(1, later))
        assert not torch.equal(run(1, later)["position"], run(2, later)["position"])


def test_a_manipulation_task_is_seeded_as_dm_control_seeds_it():
    env = DMControlWrapper(manipulation.load("reach_site_features"), seed=3)
    simulator = manipulation.load("reach_site_features")
    simulator.random_state.seed(3)
    assert env.reset()["target_position"].tolist() == simulator.reset().observation["target_position"].tolist()


@pytest.mark.fixes("dm_control.any_env")
def test_the_wrapper_honours_its_seed():
    assert_same(DMControlWrapper(load(), _seed=1).reset(), cartpole(_seed=1).reset())


@pytest.mark.fixes("dm_control.copies", raises=RecursionError)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_pixel_env_is_copied(duplicate):
    env = DMControlWrapper(pixels.Wrapper(load(), pixels_only=False, render_kwargs=SMALL))
    play(env, 2, env.reset())
    twin = duplicate(env)
    assert twin._constructor_kwargs["env"] is twin._env is not env._env
    assert_same(play(twin, 2), play(env, 2))
    assert_same(twin.reset(), env.reset())


def test_a_pickle_needs_no_plugin():
    simulator = action_noise.Wrapper(action_scale.Wrapper(load(), 0, 1))
    env = DMControlWrapper(simulator, from_pixels=True, render_kwargs=SMALL, frame_skip=2)
    env = TransformedEnv(env, StepCounter())
    env.rollout(2)
    data = pickle.dumps(env)
    assert not [arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str) and "devicefix" in arg]
    expected = play(env, 2, env.reset())
    with stock_torchrl():
        twin = pickle.loads(data)
        assert_same(play(twin, 2, twin.reset()), expected)


def test_a_shallow_copy_shares_the_simulator():
    env = cartpole(from_pixels=True, render_kwargs=SMALL)
    assert copy.copy(env)._env is env._env


def test_an_env_built_before_the_swap_is_fixed():
    with stock_torchrl():
        env = cartpole()
    state = env.get_simulation_state()
    first = play(env, 7, env.reset())
    env.set_simulation_state(state)
    assert_same(play(env, 7, env.reset()), first)
    assert env.float().rollout(2)["position"].dtype == torch.float32


@pytest.mark.parametrize("swap", [True, False])
def test_the_drop_ins_carry_the_fixes(swap):
    def run():
        env = drop_ins.DMControlEnv("cartpole", "swingup", seed=0, dtype=torch.float32, frame_skip=2)
        env.rebuild_with_kwargs(from_pixels=True, render_kwargs=SMALL)
        env.set_simulation_state(env.get_simulation_state())
        assert isinstance(env, DMControlEnv) and isinstance(env, drop_ins.DMControlWrapper)
        assert TransformedEnv(copy.deepcopy(env), StepCounter(2)).rollout(3)["pixels"].shape == (2, 12, 16, 3)
        doubles = drop_ins.DMControlEnv("cartpole", "swingup")
        assert TransformedEnv(doubles, DoubleToFloat()).rollout(2)["action"].dtype == torch.float32
        assert drop_ins.DMControlWrapper(slider(), seed=0).rollout(9).shape == (6,)

    if swap:
        run()
    else:
        with stock_torchrl():
            run()


def test_the_drop_ins_keep_upstreams_signatures():
    for name in ("DMControlEnv", "DMControlWrapper"):
        ours, theirs = getattr(drop_ins, name), getattr(torchrl.envs, name)
        assert inspect.signature(ours.__init__) == inspect.signature(theirs.__init__)
