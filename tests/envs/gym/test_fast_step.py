"""Gymnasium's adapter. tests/envs/stepping compares it with stock on generated envs."""

import functools
from unittest import mock

import gymnasium
import pytest
import torch
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import OneHot, TensorSpec, Unbounded
from torchrl.envs import EnvBase, GymEnv, GymLikeEnv, GymWrapper

from tests.envs.gym.helpers import Drift, seeded
from tests.envs.stepping.programs import LOOPS, assert_as_stock, functions_called, warmed_up
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.simulation.libraries import SET_UP

pendulum = functools.partial(GymEnv, "Pendulum-v1")


def counted(env):
    return envs.TransformedEnv(env, envs.Compose(envs.DoubleToFloat(), envs.RewardSum(), envs.StepCounter()))


HOLDERS = {
    "bare": lambda make, **device: make(**device),
    "transformed": lambda make, **device: counted(make(**device)),
    "serial": lambda make, **device: envs.SerialEnv(2, make, **device),
    "transformed serial": lambda make, **device: counted(envs.SerialEnv(2, make, **device)),
}


@pytest.mark.fixes("gym.fast_step")
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_step_asks_no_spec(holder):
    step = warmed_up(HOLDERS[holder](functools.partial(GymEnv, "CartPole-v1")))
    assert not {"read_action", "read_obs", "read_done", "_encode_eager", "_complete_done"} & functions_called(step)


@pytest.mark.fixes("gym.fast_step")
@pytest.mark.parametrize("holder", HOLDERS)
def test_transfers_of_a_step(sim, holder):
    step = warmed_up(HOLDERS[holder](pendulum, device=sim))
    with count_transfers() as transfers:
        step()
    assert (transfers.uploads, transfers.downloads, transfers.waits) == (1, 1, 1)


@pytest.mark.fixes("gym.fast_step")
def test_transfers_of_a_collector_that_is_all_on_a_device(sim):
    with mock.patch.object(torch, "npu", torch.get_device_module(sim), create=True):  # stock accepts no other name
        collector = Collector(
            pendulum(), lambda td: td.set("action", td["observation"][:1]), frames_per_batch=20, device=sim
        )
        next(batches := iter(collector))
        with count_transfers() as transfers:
            next(batches)
    assert (transfers.uploads, transfers.downloads, transfers.waits) == (20, 20, 20)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v4"])
def test_a_device_gives_the_hosts_data(sim, holder, name):
    def run(device):
        env = seeded(HOLDERS[holder](functools.partial(GymEnv, name, max_episode_steps=3), device=device), 0)
        action = torch.zeros(env.action_spec.shape, dtype=torch.int64).index_fill_(-1, torch.tensor(1), 1).to(device)
        return env.rollout(8, lambda td: td.set("action", action), break_when_any_done=False).cpu()

    assert (run(sim) == run("cpu")).all()


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("Taxi-v4"),
        lambda: counted(GymEnv("Hopper-v5", frame_skip=2, max_episode_steps=7)),
        lambda: GymWrapper(gymnasium.vector.SyncVectorEnv([Drift] * 2, autoreset_mode="SameStep")),
    ],
)
def test_the_librarys_envs_give_stocks_results(make, loop):
    assert_as_stock(lambda _: LOOPS[loop](seeded(make(), 0)))


def test_the_workers_of_a_parallel_env_take_the_fast_step():
    class Profiled(GymEnv):
        def calls_of_a_step(self):
            return functions_called(warmed_up(self))

    env = envs.ParallelEnv(1, functools.partial(Profiled, "Pendulum-v1"), mp_start_method="fork")
    try:
        env.reset()
        assert "read_obs" not in env.calls_of_a_step()[0]
    finally:
        env.close()


def _unlock_and_replace(env):
    env.output_spec.unlock_(recurse=True)["full_observation_spec", "observation"] = Unbounded(3, dtype=torch.float64)


EDITS = {
    "another reward spec": lambda env: setattr(env, "reward_spec", Unbounded((1, 1), dtype=torch.float64)),
    "a dtype in place": lambda env: setattr(env.observation_spec["observation"], "dtype", torch.float64),
    "a spec behind torchrl's back": _unlock_and_replace,
    "an encoder": lambda env: setattr(env.reward_spec, "encode", lambda value, **_: torch.tensor([7.0])),
    "a decoder": lambda env: setattr(env.action_spec, "to_numpy", lambda value, **_: -value.numpy()),
    "a wrapper": lambda env: setattr(env, "_env", gymnasium.wrappers.TransformReward(env._env, abs)),
    "a frame skip": lambda env: setattr(env, "wrapper_frame_skip", 3),
    "fast encoding": lambda env: env.fast_encoding(),
    "narrower bounds": lambda env: env.action_spec.space.high.fill_(0),
}


@pytest.mark.filterwarnings("ignore:memoized")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_two_steps_takes_effect(edit):
    def program(_):
        before = LOOPS["step_and_maybe_reset"](env := seeded(pendulum(), 0))
        EDITS[edit](env)
        return before + LOOPS["step_and_maybe_reset"](env)

    assert_as_stock(program)


PATCHED = [
    *((EnvBase, name) for name in ("step", "_step_and_maybe_reset", "maybe_reset", "reset", "_step_proc_data")),
    *((EnvBase, name) for name in ("_reset_check_done", "rand_action")),
    *((GymLikeEnv, name) for name in ("_step", "read_obs", "read_reward", "read_action", "read_done")),
    *((envs.Transform, "inv"), (envs.Transform, "_inv_call"), (envs.Compose, "_step"), (envs.TransformedEnv, "_step")),
    *((envs.StepCounter, "_step"), (envs.RewardSum, "_step"), (OneHot, "to_numpy"), (TensorSpec, "to_numpy")),
]


@pytest.mark.parametrize(("cls", "name"), PATCHED, ids=lambda value: getattr(value, "__name__", value))
def test_a_late_patch_is_called_as_often_as_on_stock(cls, name):
    make = functools.partial(GymEnv, "CartPole-v1" if cls is OneHot else "Pendulum-v1", max_episode_steps=4)

    def program(log):
        for holder in HOLDERS.values():
            LOOPS["nonstop"](env := seeded(holder(make), 0))
            with mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name)) as patch:
                LOOPS["step_and_maybe_reset"](env)
            log.append(patch.call_count)
        return []

    assert_as_stock(program)


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_watch_hears_of_the_first_step_and_of_one_that_fails(holder):
    data = (env := HOLDERS[holder](pendulum)).reset()
    inner = getattr(env, "base_env", env)
    inner = inner._envs[0] if isinstance(inner, envs.SerialEnv) else inner
    watch = vars(inner)[SET_UP]
    assert not watch.has_stepped
    _, data = env.step_and_maybe_reset(env.rand_action(data))
    assert watch.has_stepped and not watch.was_interrupted
    with mock.patch.object(inner._env, "step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        env.step_and_maybe_reset(env.rand_action(data))
    assert watch.was_interrupted


def test_steps_made_in_inference_mode_do_not_leak_out_of_it():
    step = warmed_up(pendulum())
    with torch.inference_mode():
        assert step()[0]["next", "reward"].is_inference()
    assert not step()[0]["next", "reward"].is_inference()


@pytest.mark.fixes("gym.fast_step")
def test_an_attribute_of_the_simulator_is_found_without_listing_all():
    env = pendulum()
    assert "__dir__" not in functions_called(lambda: env.unwrapped)
    assert env.unwrapped is env._env.unwrapped
    assert not hasattr(env, "nothing_of_the_kind")
