"""Collectors on Gymnasium envs."""

import functools
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torchrl.envs import GymEnv, GymWrapper, ParallelEnv, SerialEnv

from tests.envs.dm_control.helpers import assert_same, play
from tests.envs.gym.helpers import (
    Drift,
    Sealed,
    assert_collector_resumes,
    assert_resumes,
    collector,
    normalised,
    seeded,
    stored,
)
from tests.processes import ROOT
from torchrl_devicefix import ResumeWarning
from torchrl_devicefix.state.env_snapshot import obstacles, restore_env, snapshot_env

forked = functools.partial(AsyncVectorEnv, context="fork")


@pytest.fixture
def forking(monkeypatch):
    monkeypatch.setattr(GymEnv, "_async_env", staticmethod(forked))


def pendulum(steps=7):
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=steps))


@pytest.mark.fixes("gym.simulation_state")
def test_a_collector_goes_on_mid_episode():
    assert_collector_resumes(lambda: GymWrapper(pendulum()))


@pytest.mark.parametrize("batched", [SerialEnv, functools.partial(ParallelEnv, mp_start_method="fork")])
def test_torchrls_batched_envs(batched):
    assert_collector_resumes(lambda: batched(2, normalised))


@pytest.mark.parametrize("kind", [SyncVectorEnv, forked])
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_gymnasiums_vector_envs(kind, mode):
    makers = [functools.partial(pendulum, steps) for steps in (3, 4)]
    assert_collector_resumes(lambda: GymWrapper(kind(makers, autoreset_mode=mode)))


@pytest.mark.parametrize("frames", [6, 8])
def test_workers_that_reset_in_their_next_step(frames, forking):
    assert_collector_resumes(lambda: GymEnv("InvertedPendulum-v5", num_envs=2, max_episode_steps=3), frames=frames)


def test_what_runs_in_a_spawned_worker_imports_no_torch():
    script = """
import sys, types, gymnasium
from torchrl_devicefix.envs.gym.simulation import GymSimulation
simulation = GymSimulation(types.SimpleNamespace(), env := gymnasium.make("InvertedPendulum-v5"))
env.reset()
simulation.restore(simulation.capture(), with_episode=True)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize("kind", [SyncVectorEnv, forked])
def test_what_the_script_sets_on_a_vector_env_stays(kind):
    source, target = (GymWrapper(kind([Drift] * 2, autoreset_mode=AutoresetMode.SAME_STEP)) for _ in range(2))
    source.set_attr("wind", 1.0), target.set_attr("wind", 2.0)
    play(source, 2, source.reset())
    target.set_simulation_state(source.get_simulation_state())
    assert (target.get_attr("wind"), target.get_attr("steps")) == ((2.0, 2.0), (2, 2))
    source.close(), target.close()


def test_a_vector_envs_wrappers():
    def make():
        env = SyncVectorEnv([pendulum] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
        env = gymnasium.wrappers.vector.NormalizeReward(env)
        env.autoreset_mode = AutoresetMode.SAME_STEP  # torchrl asks the outermost layer
        return GymWrapper(env)

    assert_collector_resumes(make)


def test_a_worker_that_refuses_its_state_leaves_all_as_they_were():
    def make(second, seed):
        return seeded(GymWrapper(forked([Drift, second], autoreset_mode=AutoresetMode.SAME_STEP)), seed)

    env, twin, other = make(Drift, 0), make(Drift, 0), make(type("Other", (Drift,), {}), 5)
    with pytest.raises(ValueError, match=r"in worker 1.*Other"):
        env.set_simulation_state(other.get_simulation_state())
    assert_same(play(env, 4), play(twin, 4))
    for each in (env, twin, other):
        each.close()
    with pytest.raises(NotImplementedError, match="close"):
        env.get_simulation_state()


def test_the_state_after_the_last_batch_has_closed_the_workers(forking):
    def make(total):
        torch.manual_seed(0)
        return collector(GymEnv("Pendulum-v1", num_envs=2), total_frames=total)

    unbroken = make(20)
    *_, expected = unbroken
    stopped = make(10)
    list(stopped)
    state, resumed = stopped.state_dict(), make(20)
    resumed.load_state_dict(state)
    assert_same(list(resumed)[-1], expected)


def box2d():
    pytest.importorskip("Box2D")
    return gymnasium.make("LunarLander-v3", max_episode_steps=3)


@pytest.mark.parametrize("core", [Sealed, box2d])
def test_without_its_physics_an_env_starts_the_episode_that_was_to_come(core):
    unbroken, resumed = collector(normalised(core)), collector(normalised(core))
    unbroken.next()
    assert unbroken.env.get_simulation_state()["needs_reset"]
    with pytest.warns(ResumeWarning, match="will start a new episode.*(engine|world) holds.*get_simulation_state"):
        state = stored(unbroken.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        unbroken.state_dict()
    with pytest.warns(ResumeWarning, match="starts a new episode.*(engine|world) holds.*get_simulation_state"):
        resumed.load_state_dict(state)
    batch = resumed.next()
    assert torch.equal(batch[0]["observation"], unbroken.env.reset()["observation"])
    assert batch["next", "done"].flatten().tolist()[:3] == [False, False, True]


def test_a_batch_with_one_such_env_holds_no_episode():
    def make():
        return seeded(SerialEnv(2, [normalised, functools.partial(normalised, Sealed)]), 0)

    source, target = make(), make()
    source.rollout(2)
    snapshot = snapshot_env(source)
    assert obstacles(snapshot)
    restore_env(target, snapshot)
    assert_same(target.reset(), source.reset())


class Crowd(Drift):
    """Has another number of objects in each episode."""

    def reset(self, **kwargs):
        self.episode = getattr(self, "episode", 0) + 1
        self.people = [gymnasium.wrappers.utils.RunningMeanStd() for _ in range(self.episode)]
        return super().reset(**kwargs)


def test_objects_that_come_and_go():
    assert_collector_resumes(lambda: normalised(Crowd), batches=2)


def before_wrapping(seed):
    (env := gymnasium.wrappers.NormalizeObservation(Drift())).reset(seed=seed)
    return GymWrapper(env)


def in_a_reset(seed):
    (env := normalised()).reset(seed=seed)
    return env


@pytest.mark.parametrize("make", [lambda seed: seeded(normalised(), seed), before_wrapping, in_a_reset])
def test_another_seed_takes_the_statistics_and_keeps_its_stream(make):
    source, same, other, twin = map(make, (0, 0, 1, 1))
    play(source, 7)
    snapshot = snapshot_env(source)
    assert restore_env(same, snapshot).resumed and restore_env(other, snapshot).another_run
    assert other._env.obs_rms.count == source._env.obs_rms.count
    assert other.unwrapped.np_random.random() == twin.unwrapped.np_random.random()


def test_a_new_collector_with_another_seed_starts_a_clean_episode():
    saved, other = collector(GymWrapper(pendulum())), collector(GymWrapper(pendulum()), seed=1)
    saved.next()
    other.load_state_dict(saved.state_dict())
    assert other.next()["next", "done"].flatten().tolist().index(True) == 6


def test_a_sibling_env_takes_the_statistics_and_starts_anew():
    source, target = (normalised(functools.partial(gymnasium.make, f"CartPole-v{v}")) for v in (0, 1))
    play(source, 5, source.reset())
    with pytest.warns(UserWarning, match="CartPole-v0"):
        assert not restore_env(target, snapshot_env(source)).resumed
    assert np.array_equal(target._env.obs_rms.mean, source._env.obs_rms.mean)


@pytest.mark.fixes("gym.atari", "gym.simulation_state", raises=AttributeError, match="get_simulation_state")
@pytest.mark.parametrize("frameskip", [1, (2, 4)])
def test_atari_with_sticky_actions(frameskip):
    pytest.importorskip("ale_py")
    options = {"frameskip": frameskip, "repeat_action_probability": 0.8}
    source, target = (GymWrapper(gymnasium.make("ALE/Breakout-v5", **options)) for _ in range(2))
    assert_resumes(seeded(source, 0), target, before=70, after=3)
    for _ in range(5):
        play(source, 2), play(target, 1)
        target.set_simulation_state(source.get_simulation_state())
        assert_same(play(target, 3), play(source, 3))
