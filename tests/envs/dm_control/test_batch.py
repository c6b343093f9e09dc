"""DMControlEnv(num_envs=N). Its reference is a SerialEnv."""

import copy
import functools
import gc
import importlib.util
import multiprocessing
import os
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from dm_control import suite
from dm_control.mujoco import engine
from dm_control.rl import control
from hypothesis import given
from hypothesis import strategies as st
from torchrl.collectors import Collector
from torchrl.envs import (
    CatFrames,
    CatTensors,
    Compose,
    DMControlEnv,
    EnvBase,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)
from torchrl.trainers import LogValidationReward

import torchrl_devicefix
from tests.envs.dm_control.batches import assert_close, exercise
from tests.envs.dm_control.helpers import SMALL, assert_same, cartpole, play
from tests.stock import stock_torchrl
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.envs.dm_control.batch.env import BatchedDMControlEnv, seed_chain


def reacher(**kwargs):
    """Its resets write to the model, and its episodes last 3 frames."""
    return DMControlEnv("reacher", "easy", time_limit=0.059, **kwargs)


def pair(make, size=3, **kwargs):
    single = make(**kwargs)
    return make(num_envs=size, **kwargs), SerialEnv(size, lambda: copy.deepcopy(single))


def thread_ids():
    return set(os.listdir("/proc/self/task"))


@pytest.mark.fixes("dm_control.arguments", raises=TypeError, match="num_envs")
def test_num_envs_makes_one_env_with_a_batch_size():
    env = cartpole(num_envs=4)
    assert env.batch_size == (4,)
    check_env_specs(env)


def test_the_drop_in_takes_num_envs_with_the_swap_off():
    with stock_torchrl():
        env = torchrl_devicefix.DMControlEnv("cartpole", "balance", num_envs=1, seed=0, dtype="float32")
        check_env_specs(env)
    assert type(env) is BatchedDMControlEnv and env.batch_size == (1,)


@functools.cache
def shared_pair(frame_skip):
    return pair(reacher, frame_skip=frame_skip)


MASKS = st.lists(st.booleans(), min_size=3, max_size=3).filter(any)
OPERATIONS = st.tuples(st.sampled_from(["step", "loop", "_step", "_reset", "seed", "close", "reload"]), MASKS)


@given(st.sampled_from([1, 2]), st.lists(OPERATIONS, min_size=3, max_size=12))
def test_any_sequence_of_operations_gives_what_a_serial_env_gives(frame_skip, operations):
    def run(env):
        torch.manual_seed(0)
        env.set_seed(1)
        results = [tensordict := env.reset()]
        for name, chosen in operations:
            mask, tensordict = torch.tensor(chosen), env.rand_action(tensordict.exclude("next").clone())
            if name == "loop":
                stepped, tensordict = env.step_and_maybe_reset(tensordict)
                results.append(stepped)
            elif name == "step":  # also past the end of an episode
                tensordict = env.step(tensordict)
            elif name == "_step":
                tensordict = env.step(tensordict.set("_step", mask))
            elif name == "_reset":
                tensordict = env.reset(tensordict.set("_reset", mask[:, None]))
            elif name == "seed":
                results.append(torch.tensor(env.set_seed(7, static_seed=chosen[0])))
            elif type(env) is BatchedDMControlEnv:
                env.close() if name == "close" else env.set_simulation_state(env.get_simulation_state())
            results.append(tensordict)
        return results

    assert_close(*map(run, shared_pair(frame_skip)))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32, "frame_skip": 2},
        {"dtype": torch.bfloat16},
        {"environment_kwargs": {"flat_observation": True, "legacy_step": False}, "device": "cpu"},
        {"from_pixels": True, "render_kwargs": SMALL, "visualize_reward": True, "frame_skip": 2},
        {"from_pixels": True, "pixels_only": True, "render_kwargs": SMALL},
    ],
    ids=str,
)
def test_options_mean_what_they_mean_for_one_env(options):
    batch, serial = pair(reacher, 2, **options)
    if "environment_kwargs" in options:  # a copy of the physics forgets legacy_step
        serial = SerialEnv(2, functools.partial(reacher, **options))
    assert batch.specs == serial.specs
    assert_close(exercise(batch, steps=2), exercise(serial, steps=2))


def test_each_env_renders_its_own_terrain():
    batch = DMControlEnv("quadruped", "escape", num_envs=2, seed=0, from_pixels=True, render_kwargs=SMALL)
    single = DMControlEnv("quadruped", "escape", seed=0, from_pixels=True, render_kwargs=SMALL)
    assert torch.equal(batch.reset()["pixels"][0], single.reset()["pixels"])


@pytest.mark.parametrize(("domain", "task"), [("reacher", "easy"), ("lqr", "lqr_2_1")])
def test_seed_gives_each_env_its_own_and_the_thread_count_changes_nothing(domain, task):
    make = functools.partial(DMControlEnv, domain, task)
    serial = SerialEnv(2, [functools.partial(make, _seed=seed) for seed in seed_chain(5, 2)])
    one, two = (exercise(make(num_envs=2, num_threads=threads, seed=5), seed=None) for threads in (1, 2))
    assert_same(one, two)
    assert_close(one, exercise(serial, seed=None))


def test_envs_without_a_seed_differ_and_envs_with_one_stream_share_it():
    assert len(reacher(num_envs=3).reset()["to_target"].unique(dim=0)) == 3
    single = DMControlEnv("cheetah", "run", random=np.random.RandomState(0))
    batch = DMControlEnv("cheetah", "run", num_envs=3, num_threads=2, random=np.random.RandomState(0))
    assert_close(batch.reset(), torch.stack([single.reset() for _ in range(3)]))


def test_transforms_rollouts_and_collectors_give_what_they_give_on_a_serial_env():
    def run(base):
        join = CatTensors(["position", "to_target"], "observation")
        stack = CatFrames(2, dim=-1, in_keys=["observation"])
        env = TransformedEnv(base, Compose(join, VecNormV2(["observation"]), stack, StepCounter(), RewardSum()))
        results = exercise(env)
        for options in ({}, {"break_when_any_done": False}, {"break_when_all_done": True}):
            results += [env.rollout(7, **options), base.rollout(7, **options)]
        return [*results, *(batch.clone() for batch in Collector(env, None, frames_per_batch=12, total_frames=24))]

    for actual, expected in zip(*map(run, pair(reacher)), strict=True):
        assert_close(actual, expected, tolerance=1e-6)  # the normalisation magnifies any rounding


def test_the_recorder_logs_what_it_logs_on_a_serial_env():
    def record(env):
        torch.manual_seed(0)
        env.set_seed(0)
        recorder = LogValidationReward(
            record_interval=1, record_frames=5, policy_exploration=env.rand_action, environment=env
        )
        return recorder(None)

    torch.testing.assert_close(*map(record, pair(cartpole)))


def shaped(reward):
    return lambda task, physics: reward(task, physics) + physics.data.qpos[0]


def pushed(before_step):
    def push(task, action, physics):
        physics.data.qfrc_applied[0] = task.random.randn()
        before_step(task, action / 2, physics)

    return push


def randomised(initialize):
    def randomise(task, physics):
        physics.model.opt.gravity[2] = -task.random.uniform(5, 15)
        physics.model.opt.density = task.random.uniform(0, 100)
        task._sparse = bool(task.random.rand() < 0.5)
        initialize(task, physics)

    return randomise


PATCHES = {
    "reward": (suite.cartpole.Balance, "get_reward", shaped),
    "termination": (control.Task, "get_termination", lambda _: lambda _, p: 0.0 if p.data.ctrl[0] > 0.5 else None),
    "action": (suite.base.Task, "before_step", pushed),
    "physics": (engine.Physics, "step", lambda step: lambda physics, count: step(physics, 2 * count)),
    "reading": (engine.Physics, "velocity", lambda velocity: lambda physics: -velocity(physics)),
    "tolerance": (suite.cartpole.rewards, "_sigmoids", lambda sigmoids: lambda *args: sigmoids(*args) / 2),
    "reset": (suite.cartpole.Balance, "initialize_episode", randomised),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_on_dm_control_takes_effect_whenever_it_is_made(name):
    def run(env):
        holder, attribute, wrap = PATCHES[name]
        results = [exercise(env, steps=3)]
        with mock.patch.object(holder, attribute, wrap(getattr(holder, attribute))):
            results.append(exercise(env, steps=3))
        return [*results, exercise(env, steps=3)]

    batch, serial = pair(cartpole)
    with stock_torchrl():
        expected = run(copy.deepcopy(serial))
    assert (expected[0][-2] != expected[1][-2]).any()
    assert_close(run(batch), expected)
    assert_same(run(serial), expected)


def test_a_patch_on_a_step_method_takes_effect():
    env = cartpole(num_envs=2)
    for holder, name in ((EnvBase, "step"), (BatchedDMControlEnv, "_step")):
        with mock.patch.object(holder, name, autospec=True, side_effect=getattr(holder, name)) as method:
            play(env, 2, env.reset())
        assert method.call_count == 2


def test_a_subclass_runs_in_a_serial_env_unless_it_takes_the_argument_itself():
    class Doubled(DMControlEnv):
        def read_reward(self, reward):
            return super().read_reward(2 * reward)

    class Own(DMControlEnv):
        def __init__(self, *args, **kwargs):
            kwargs.pop("num_envs")
            super().__init__(*args, **kwargs)

    doubled, plain = (exercise(cls("cartpole", "balance", num_envs=2)) for cls in (Doubled, DMControlEnv))
    assert_close(doubled[-2]["next", "reward"], 2 * plain[-2]["next", "reward"])
    assert Own("cartpole", "balance", num_envs=2).batch_size == ()


def test_a_task_that_a_script_adds_to_the_suite_runs_in_a_serial_env(monkeypatch):
    def make(random=None):
        simulator = suite.cartpole.balance(random=random)
        simulator.task.get_reward = lambda physics: float(simulator._step_count)
        return simulator

    monkeypatch.setitem(suite.cartpole.SUITE._tasks, "balance", make)
    rewards = DMControlEnv("cartpole", "balance", num_envs=2).rollout(3)["next", "reward"]
    assert rewards.squeeze(-1).tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_from_the_same_place(duplicate):
    env = reacher(num_envs=3, seed=0)
    tensordict = exercise(env)[-1]
    other = duplicate(env)
    assert_same(play(other, 5, tensordict.clone()), play(env, 5, tensordict.clone()))
    assert other._episodes.tasks_are_alike  # or it would step without the formulas


@pytest.mark.parametrize(
    ("domain", "task"), [("reacher", "easy"), ("hopper", "hop"), ("lqr", "lqr_2_1"), ("point_mass", "hard")]
)
def test_a_simulation_state_resumes_exactly(domain, task, tmp_path):
    env, other = (DMControlEnv(domain, task, num_envs=2, time_limit=0.13, _seed=seed) for seed in (0, 1))
    tensordict = exercise(env)[-1]
    torch.save(env.get_simulation_state(), tmp_path / "state")
    other.rollout(2)
    other.set_simulation_state(torch.load(tmp_path / "state", weights_only=True))
    assert_same(play(other, 10, tensordict.clone()), play(env, 10, tensordict.clone()))


def test_a_collector_resumes_exactly_and_another_seed_is_another_run():
    def collector(seed):
        env = TransformedEnv(reacher(num_envs=2, seed=seed), StepCounter())
        return Collector(env, None, frames_per_batch=8, total_frames=800)

    first, resumed, other = collector(0), collector(0), collector(1)
    first.next()
    state = copy.deepcopy(first.state_dict())
    results = []
    for each in (first, resumed, other):
        if each is not first:
            each.load_state_dict(copy.deepcopy(state))
        torch.manual_seed(0)
        results.append(each.next()["next", "to_target"].clone())
    assert torch.equal(results[1], results[0])
    assert not torch.equal(results[2], results[0])


def test_a_state_that_does_not_fit_changes_nothing():
    make = functools.partial(DMControlEnv, "cartpole", "three_poles", seed=0)
    env, single = make(num_envs=2), make()
    env.rollout(2)
    before = env.get_simulation_state()
    misfits = {
        "3 envs of cartpole-three_poles": make(num_envs=3).get_simulation_state(),
        "saved with cartpole-three_poles": single.get_simulation_state(),
        "has the shape": make(num_envs=2, num_poles=4).get_simulation_state(),
        "damaged": {**before, "data": before["data"][:-9]},
        "Expected a simulation state": {},
    }
    for message, state in misfits.items():
        with pytest.raises(ValueError, match=message):
            env.set_simulation_state(state)
        assert env.get_simulation_state() == before
    with pytest.raises(ValueError, match="2 envs of"):
        single.set_simulation_state(before)


def test_an_unstable_simulation_raises_and_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo may write a log
    env = cartpole(num_envs=4, num_threads=2)
    tensordict = env.rand_action(env.reset())
    tensordict["action"][2:] = torch.nan
    with pytest.raises(control.PhysicsError, match=r"mjWARN_BADCTRL, in env 2 \(and also in \[3\]\)"):
        env.step(tensordict)
    assert env.rollout(3)["next", "position"].isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(({"num_envs": bad}, ValueError, "num_envs must be an integer") for bad in (0, -1, 2.0, "2", True)),
        *(({"num_envs": 2, "num_threads": bad}, ValueError, "num_threads must be") for bad in (0, 1.5)),
        ({"num_threads": 2}, TypeError, "num_threads needs num_envs"),
        ({"num_envs": 2, "num_workers": 2}, ValueError, "num_workers in processes"),
        ({"num_envs": 2, "batch_size": [3]}, ValueError, "batch_size"),
        ({"num_envs": 2, "seed": -1}, ValueError, "seed must be"),
        ({"num_env": 2}, TypeError, "Did you mean 'num_envs'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        DMControlEnv("cartpole", "balance", **arguments)


def test_a_bad_action_is_named():
    env = reacher(num_envs=2)
    with pytest.raises(KeyError, match="needs an 'action'"):
        env.step(env.reset())
    with pytest.raises(ValueError, match=r"shape \(2, 2\), but it has \(2, 3\)"):
        env.step(env.reset().set("action", torch.zeros(2, 3)))


def test_an_older_mujoco_is_told_which_version_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    assert importlib.util.find_spec("mujoco.batch") is None
    with pytest.raises(ImportError, match=r"mujoco>=4\.2"):
        cartpole(num_envs=2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_follow_the_affinity_and_end_with_close():
    assert cartpole(num_envs=1024).num_threads == len(os.sched_getaffinity(0))
    env = reacher(num_envs=4, num_threads=4)
    gc.collect()
    before = thread_ids()
    kept = env.rollout(2)
    started = thread_ids() - before
    assert len(started) == 3
    env.close()
    assert not started & thread_ids() and kept.shape == (4, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_steps_and_closes_the_env():
    env = reacher(num_envs=4, num_threads=2, seed=0)
    tensordict = exercise(env)[-1]

    def child(queue):
        last = play(env, 4, tensordict)[-1]["position"].tolist()
        env.close()
        gc.collect()
        queue.put(last)

    context = multiprocessing.get_context("fork")
    process = context.Process(target=child, args=(queue := context.Queue(),), daemon=True)
    process.start()
    try:
        assert queue.get(timeout=60) == play(env, 4, tensordict)[-1]["position"].tolist()
    finally:
        process.kill()


def test_it_follows_a_move_and_a_cast(accelerator):
    env = cartpole(num_envs=2).float()
    expected = play(env, 7, env.reset())
    moved = cartpole(num_envs=2).to(accelerator, torch.float32)
    torch.manual_seed(1)
    tensordict = moved.reset()
    for outputs in expected:
        action = env.action_spec.rand().to(accelerator)
        stepped, tensordict = moved.step_and_maybe_reset(tensordict.set("action", action))
        assert stepped["next"].device == accelerator
        assert_close(stepped["next"].cpu().clear_device_(), outputs)
    check_env_specs(moved)


@pytest.mark.parametrize("transformed", [False, True])
def test_a_step_on_a_device_is_one_upload_one_download_and_one_wait(sim, transformed):
    env = cartpole(num_envs=16, device=sim)
    env = TransformedEnv(env, CatTensors(["position", "velocity"], "observation")) if transformed else env
    tensordict = env.rand_action(env.reset())
    with count_transfers() as counts:
        env.step_and_maybe_reset(tensordict)
    assert (counts.uploads, counts.downloads, counts.waits) == (1, 1, 1)


@pytest.mark.parametrize("task", ["swingup", "swingup_sparse", "balance_sparse"])
def test_a_whole_episode_of_the_cheapest_physics_equals_stock(task):
    """Its steps work out no frames, and write into outputs that were made in advance."""
    batch, serial = pair(functools.partial(DMControlEnv, "cartpole", task, time_limit=0.6), 2, frame_skip=2)
    assert_close(exercise(batch, steps=20), exercise(serial, steps=20))
    assert not batch._episodes.pool.keeps_data


def test_a_pole_that_a_reset_has_tilted_is_read_from_its_frame():
    def tilt(task, physics, initialize=suite.cartpole.Balance.initialize_episode):
        physics.model.body_quat[2] = np.array([1, 0, lean := task.random.rand(), 0]) / np.hypot(1, lean)
        initialize(task, physics)

    batch, serial = pair(cartpole)
    exercise(batch)
    with mock.patch.object(suite.cartpole.Balance, "initialize_episode", tilt):
        assert_close(exercise(batch), exercise(serial))


def test_a_step_without_frames_raises_as_soon_as_the_state_is_too_large(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = cartpole(num_envs=2)
    tensordict = env.rand_action(env.rollout(2)[:, -1].exclude("next"))
    pool = env._episodes.pool
    pool.running.batch.bind("qpos")[1, 1], pool.running.batch.bind("qvel")[1, 1] = 1e10 - 1e-3, 1
    with pytest.raises(control.PhysicsError, match="mjWARN_BADQPOS, in env 1"):
        env.step(tensordict)


def test_outputs_are_not_shared_with_later_steps_or_with_a_copy():
    env = DMControlEnv("cartpole", "swingup", num_envs=2, seed=0)
    tensordict = exercise(env)[-1]
    other = copy.deepcopy(env)
    assert_same(steps := play(other, 20, tensordict.clone()), play(env, 20, tensordict.clone()))
    assert len({step["position"].untyped_storage().data_ptr() for step in steps}) == 20
