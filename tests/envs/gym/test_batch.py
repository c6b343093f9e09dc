"""GymEnv(name, num_envs=N) on threads gives what stock's gives, bit for bit."""

import contextlib
import functools
import multiprocessing
import sys
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    GymEnv,
    InitTracker,
    RewardSum,
    StepCounter,
    TransformedEnv,
    check_env_specs,
    default_info_dict_reader,
)

import torchrl_devicefix
from tests.envs.dm_control.helpers import assert_same
from tests.envs.gym.batches import assert_equal, drive, in_processes, on_both, threaded
from tests.evaluation.toys import forking
from tests.processes import run_code
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.envs.gym.batch import loop
from torchrl_devicefix.envs.gym.batch.review import FORMULAS
from torchrl_devicefix.envs.gym.batch.vector_env import ThreadedVectorEnv

pytest.importorskip("mujoco.batch")
pytestmark = pytest.mark.filterwarnings("ignore:.*out of date", "ignore:.*multi-threaded")


def vector_pair(name, size=3, **kwargs):
    make = functools.partial(gymnasium.make, name, disable_env_checker=True, **kwargs)
    return ThreadedVectorEnv([make] * size, make(), 2), SyncVectorEnv([make] * size)


def stagger(vector):
    """So that the episodes of any env end at different times."""
    vector.set_attr("_max_episode_steps", [5, 7, 40])


def stepped(vector, steps, dtype=np.float32, scale=1.0):
    actions = np.random.default_rng(0).uniform(-scale, scale, (steps, *vector.action_space.shape)).astype(dtype)
    return [vector.step(action) for action in actions]


@pytest.mark.fixes("gym.batch")
def test_no_process_is_started():
    before = set(multiprocessing.active_children())
    with forking(), contextlib.closing(GymEnv("Hopper-v5", num_envs=2)) as env:
        assert isinstance(env.base_env._env, AsyncVectorEnv)
        assert set(multiprocessing.active_children()) <= before


def test_every_mujoco_env_that_can_be_built_has_formulas():
    entries = {name: str(spec.entry_point) for name, spec in gymnasium.registry.items()}
    assert {name for name, entry in entries.items() if entry.startswith("gymnasium.envs.mujoco.")} == {
        *FORMULAS,
        "Pusher-v4",
    }


@pytest.mark.parametrize("name", FORMULAS)
def test_each_env_equals_stock_over_resets(name):
    def run(env):
        specs, after_building = env.specs.clone(), torch.rand(1)
        stagger(env)
        return specs, [after_building, *drive(env, 16)]

    (specs, actual), (stock_specs, expected) = on_both(run, name)
    assert specs == stock_specs
    assert sum(step["next", "done"].sum() for step in expected[2::2]) >= 4
    assert_same(actual, expected)


OPTIONS = [
    ("Ant-v4", {"use_contact_forces": True, "terminate_when_unhealthy": False, "healthy_z_range": (0.5, 0.7)}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "main_body": "aux_1", "healthy_reward": 2, "frame_skip": 3}),
    ("Ant-v5", {"contact_force_range": [-3, 5], "exclude_current_positions_from_observation": False}),
    ("HalfCheetah-v5", {"ctrl_cost_weight": np.float64(0.3), "forward_reward_weight": 2, "reset_noise_scale": 0.5}),
    ("HalfCheetah-v5", {"ctrl_cost_weight": np.float32(0.3), "max_episode_steps": -1}),
    ("Hopper-v5", {"healthy_state_range": (-1, 1), "healthy_z_range": np.array([1.2, 2.0]), "healthy_reward": 3}),
    ("Hopper-v4", {"terminate_when_unhealthy": False, "exclude_current_positions_from_observation": False}),
    ("Humanoid-v5", {"include_cinert_in_observation": False, "include_cvel_in_observation": False}),
    ("Humanoid-v5", {"contact_cost_range": (0.01, 0.1), "terminate_when_unhealthy": False}),
    ("HumanoidStandup-v5", {"include_qfrc_actuator_in_observation": False, "impact_cost_weight": 1e-3}),
    ("InvertedDoublePendulum-v5", {"healthy_reward": 7}),
    ("Pusher-v5", {"reward_near_weight": 3, "reward_control_weight": 1}),
    ("Swimmer-v5", {"exclude_current_positions_from_observation": False, "ctrl_cost_weight": 0}),
    ("Walker2d-v5", {"xml_file": "walker2d.xml", "healthy_angle_range": (-0.1, 0.1)}),
]


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in FORMULAS), *OPTIONS], ids=str)
def test_the_vector_env_returns_what_gymnasiums_does(name, options):
    """With the rewards in float64, and the masks of the info entries."""

    def run(vector):
        if "max_episode_steps" not in options:
            stagger(vector)
        return [vector.reset(seed=1), *stepped(vector, 45), *stepped(vector, 3, np.float64, 3)]

    assert_equal(*map(run, vector_pair(name, **options)))


def test_a_capped_cost_makes_an_info_entry_an_integer_as_on_stock():
    def run(vector):
        vector.reset(seed=0)
        qpos = vector.get_attr("init_qpos")[0]
        vector.call("set_state", qpos, np.r_[0, 0, -30.0, np.zeros(20)])
        return stepped(vector, 4)

    actual, expected = map(run, vector_pair("HumanoidStandup-v4"))
    assert np.int64 in [step[4]["reward_impact"].dtype for step in expected]
    assert_equal(actual, expected)


def test_an_unstable_env_goes_on_as_on_stock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log

    def run(vector):
        vector.reset(seed=0)
        return [*stepped(vector, 1, scale=1e30), vector.step(np.full((3, 3), np.nan)), *stepped(vector, 3)]

    with np.errstate(all="ignore"):
        assert_equal(*map(run, vector_pair("Hopper-v5")))


def heavier(vector):
    models = [own.__copy__() for own in vector.get_attr("model")]
    for index, model in enumerate(models):
        model.body_mass[1:] *= 1 + index
        model.opt.timestep *= 1 + index / 10
    vector.set_attr("model", models)


def repainted(vector):
    models = [own.__copy__() for own in vector.get_attr("model")]
    models[1].tex_data[0] += 1
    models[1].opt.gravity[2] = -3
    vector.set_attr("model", models)


def pushed(vector):
    each = [own.__copy__() for own in vector.get_attr("data")]
    each[0].xfrc_applied[1, 0] = 40
    vector.set_attr("data", each)


def data_of(vector):
    return [[np.array(getattr(own, name)) for name in ("xpos", "cacc", "efc_force")] for own in vector.get_attr("data")]


def in_two_halves(vector):
    action = np.full(vector.action_space.shape, 0.3, np.float32)
    if not isinstance(vector, AsyncVectorEnv):
        return vector.step(action)
    vector.step_async(action)
    action[...] = 0
    return vector.step_wait(timeout=1)


OPERATIONS = {
    "steps": lambda vector: stepped(vector, 3),
    "halves": in_two_halves,
    "list of actions": lambda vector: vector.step(list(np.ones(vector.action_space.shape))),
    "reset": lambda vector: vector.reset(),
    "seeds": lambda vector: vector.reset(seed=[5, None, 6]),
    "mask": lambda vector: vector.reset(options={"reset_mask": np.array([False, True, False])}),
    "weights": lambda vector: vector.set_attr("_ctrl_cost_weight", [0.0, 0.5, 1.0]),
    "one weight": lambda vector: vector.set_attr("_ctrl_cost_weight", 0.25),
    "frame_skip": lambda vector: vector.set_attr("frame_skip", [2, 2, 1]),
    "one frame_skip": lambda vector: vector.set_attr("frame_skip", 2),
    "method": lambda vector: vector.set_attr("control_cost", np.max),
    "counts": lambda vector: [vector.get_attr(name) for name in ("_elapsed_steps", "has_reset", "dt")],
    "late": lambda vector: vector.set_attr("_elapsed_steps", [3, 0, 39]),
    "streams": lambda vector: vector.set_attr("np_random", [np.random.default_rng(seed) for seed in range(3)]),
    "set_state": lambda vector: vector.call(
        "set_state", vector.get_attr("init_qpos")[0] + 0.01, vector.get_attr("init_qvel")[0]
    ),
    "state": lambda vector: [vector.call("state_vector"), [own.copy() for own in vector.call("get_body_com", "torso")]],
    "data": data_of,
    **{edit.__name__: edit for edit in (heavier, repainted, pushed)},
}


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sampled_from(["Ant-v5", "Humanoid-v4", "Hopper-v5"]), st.lists(st.sampled_from(list(OPERATIONS)), max_size=8))
def test_any_sequence_of_calls_gives_what_gymnasium_gives(name, operations):
    def run(vector):
        stagger(vector)
        vector.reset(seed=0)
        return [[OPERATIONS[own](vector), stepped(vector, 2)] for own in operations]

    assert_equal(*map(run, vector_pair(name)))


def test_each_call_through_torchrl_gives_what_stocks_workers_give():
    def run(env):
        vector = env.base_env._env
        env.set_seed(0)
        stagger(env)
        return [[operation(vector), stepped(vector, 2)] for operation in OPERATIONS.values()] + [env.np_random_seed]

    assert_equal(*on_both(run, "Ant-v5"))


def test_what_a_call_returns_or_takes_is_a_copy():
    env, pose = threaded("Hopper-v5"), np.ones(6)
    env.get_attr("model")[0].body_mass[:] = 0
    env.get_attr("init_qpos")[0][:] = 7
    assert env.get_model("body_mass").any(1).all() and env.get_attr("init_qpos")[0][0] == 0
    env.set_attr("init_qpos", pose)
    pose[:] = 2
    assert np.all(np.array(env.get_attr("init_qpos")) == 1)


def test_a_call_that_fails_raises_and_leaves_the_env_usable():
    env = threaded("Hopper-v5")
    vector = env.base_env._env
    for error, message, call in [
        (AttributeError, "nothing", lambda: env.get_attr("nothing")),
        (ValueError, "use `step` directly", lambda: env.call("step")),
        (ValueError, "Action dimension mismatch", lambda: vector.step(np.zeros((3, 2)))),
        (ValueError, "length equal", lambda: env.set_attr("frame_skip", [1])),
        (gymnasium.error.NoAsyncCallError, "without any prior", vector.step_wait),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert env.rollout(2).shape == (3, 2)
    env.close()
    for call in (vector.reset, lambda: stepped(vector, 1), lambda: env.get_data("qpos")):
        with pytest.raises(gymnasium.error.ClosedEnvironmentError):
            call()


def test_it_renders_each_env_and_leaves_the_scripts_own_context_current():
    options = {"render_mode": "rgb_array", "width": 32, "height": 32}
    singles = [gymnasium.make("Hopper-v5", **options) for _ in range(2)]
    expected = []
    for seed, single in enumerate(singles):
        single.reset(seed=seed)
        single.step(np.full(3, seed, np.float32))
        expected.append(single.render())
    env = threaded("Hopper-v5", 2, **options)
    env.base_env._env.reset(seed=0)
    env.base_env._env.step(np.array([[0] * 3, [1] * 3], np.float32))
    for _ in range(2):
        assert_equal(list(env.render()), expected)
    env.close()
    assert_equal(singles[1].render(), expected[1])


def test_an_env_that_has_rendered_and_is_dropped_ends_its_thread():
    """In a process of its own, since the fault is a hang."""
    run_code("""
        import faulthandler, gc, threading, torchrl_devicefix
        from torchrl.envs import GymEnv
        faulthandler.dump_traceback_later(120, exit=True)
        for _ in range(2):
            env = GymEnv("Hopper-v5", num_envs=2, render_mode="rgb_array", width=32, height=32)
            env.reset(), env.render()
            assert "rendering" in [thread.name for thread in threading.enumerate()]
            del env
            gc.collect()
            assert "rendering" not in [thread.name for thread in threading.enumerate()]
    """)


@pytest.mark.parametrize(
    "options",
    [{"frame_skip": 3}, {"device": "cpu", "disable_env_checker": False}, {"num_envs": 1}, {"max_episode_steps": 4}],
    ids=str,
)
def test_rollouts_transforms_and_collectors_equal_stock(options):
    def policy(data):
        extra = TensorDict(scale=torch.ones(*data.shape, 2), batch_size=data.shape)
        return data.update(
            {"action": torch.rand(*data.shape, 1) * 6 - 3, "noise": torch.rand(data.shape), "more": extra}
        )

    def run(base):
        rollout = functools.partial(base.rollout, 12, trust_policy=True)
        results = [*drive(base, 12), rollout(policy), rollout(policy, break_when_any_done=False)]
        results.append(
            rollout(lambda data: policy(data).apply(torch.Tensor.double).select("action"), break_when_any_done=False)
        )
        env = TransformedEnv(base, Compose(DoubleToFloat(), InitTracker(), RewardSum(), StepCounter()))
        results += drive(env, 12)
        collectors = []  # one that is dropped closes its env
        for own in (base, env):
            collectors.append(Collector(own, policy, frames_per_batch=24, trust_policy=True))
            results += [collectors[-1].next().clone() for _ in range(2)]
        return results

    assert_same(*on_both(run, "InvertedPendulum-v5", **options))


def test_the_usual_loop_stays_in_numpy_unless_something_on_its_way_is_patched():
    env = threaded("Hopper-v5")
    tensordict = drive(env, 1)[-1]
    with mock.patch.object(loop, "stepped", wraps=loop.stepped) as stepped_here:
        drive(env, 2, tensordict)
        for holder, name in ((GymEnv, "_step"), (TransformedEnv, "maybe_reset"), (type(env.transform), "_step")):
            with mock.patch.object(holder, name, autospec=True, side_effect=getattr(holder, name)) as patch:
                drive(env, 1, tensordict)
            assert patch.call_count == 1
    assert stepped_here.call_count == 2


def test_a_scripts_info_reader_and_a_reset_that_stock_refuses():
    def run(env):
        env.base_env.set_info_dict_reader(
            default_info_dict_reader(["x_velocity"], [env.observation_spec["x_velocity"]])
        )
        results = drive(env, 25)
        with pytest.raises(RuntimeError, match="Cannot partially reset"):
            env.maybe_reset(results[-1].set("done", torch.tensor([[True], [True], [False]])))
        return results[:-1]

    assert_same(*on_both(run, "Hopper-v5"))


def test_later_steps_leave_earlier_outputs_alone_and_the_thread_count_changes_nothing():
    one, two = (threaded("Humanoid-v5", 2, num_threads=threads, max_episode_steps=3) for threads in (1, 2))
    assert (one.num_threads, two.num_threads) == (1, 2)
    first = drive(one, 5)
    kept = [own.clone() for own in first]
    drive(one, 5, seed=1)
    assert_same(first, kept)
    assert_same(drive(two, 5), kept)


def test_on_a_device_it_gives_the_same_and_a_step_is_one_upload_and_one_download(sim):
    env, host = threaded("Hopper-v5", device=sim), threaded("Hopper-v5")
    check_env_specs(env)
    expected = drive(host, 30)
    env.set_seed(0)
    tensordict = env.reset()
    for index, step in enumerate(expected[1::2]):
        tensordict["action"] = step["action"].to(sim)
        with count_transfers() as counts:
            outputs, tensordict = env.step_and_maybe_reset(tensordict)
        assert index > 0 or (counts.uploads, counts.downloads, counts.waits) == (1, 1, 1)
        assert_same(outputs["next"].cpu().clear_device_(), step["next"])


def why_not_threads(make):
    with forking(), contextlib.closing(make()) as env:
        assert type(env.base_env._env) is AsyncVectorEnv
        assert env.rollout(2).shape == (1, 2)
    return next(own.detail for own in torchrl_devicefix.status() if own.name == "gym.batch")


def test_anything_else_gets_stocks_vector_env_and_status_says_why(monkeypatch):
    class Mine(GymEnv):
        pass

    hopper, spec = functools.partial(GymEnv, "Hopper-v5", num_envs=1), gymnasium.spec("Hopper-v5")
    cls = type(gymnasium.make("Hopper-v5").unwrapped)
    assert "Mine is a subclass" in why_not_threads(lambda: Mine("Hopper-v5", num_envs=1))
    assert "Pendulum-v1 is none of" in why_not_threads(lambda: GymEnv("Pendulum-v1", num_envs=1))
    with mock.patch.object(spec, "entry_point", type("Own", (cls,), {})):
        assert "registered as" in why_not_threads(hopper)
    with mock.patch.object(spec, "additional_wrappers", (gymnasium.wrappers.ClipAction.wrapper_spec(),)):
        assert "has the wrapper ClipAction" in why_not_threads(hopper)
    with mock.patch.object(cls, "control_cost", lambda *_: 0.0):
        assert "HopperEnv.control_cost is not the reviewed" in why_not_threads(hopper)
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    assert "needs mujoco.batch" in why_not_threads(hopper)


def test_a_model_with_sleeping_bodies_gets_stocks_vector_env(tmp_path):
    text = Path(gymnasium.make("Ant-v5").unwrapped.fullpath).read_text()
    option = '<option timestep="0.01"><flag sleep="enable"/></option>'
    (tmp_path / "ant.xml").write_text(text.replace('<option integrator="RK4" timestep="0.01"/>', option))
    assert "sleeping" in why_not_threads(lambda: GymEnv("Ant-v5", num_envs=1, xml_file=str(tmp_path / "ant.xml")))


def test_bad_thread_counts_are_named():
    with pytest.raises(ValueError, match="num_threads must be an integer"):
        GymEnv("Hopper-v5", num_envs=2, num_threads=0)
    with pytest.raises(TypeError, match="num_threads needs num_envs"):
        GymEnv("Hopper-v5", num_threads=2)
    with pytest.raises(TypeError, match="num_threads"):
        in_processes("Pendulum-v1", num_threads=2)
