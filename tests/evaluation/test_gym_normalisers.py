"""Gymnasium's normalising wrappers are held, copied and borrowed as torchrl's normalisers are."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv

from tests.evaluation.toys import WAYS, evaluation, return_of
from tests.stock import stock_torchrl
from tests.trainers.recorder.toys import make_trainer, recorder
from torchrl_devicefix import copy_env_state

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def normalised():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=4)))


def seeded(inner, seed=0):
    env = TransformedEnv(GymWrapper(inner), StepCounter())
    env.set_seed(seed)
    return env


def policy():
    layer = torch.nn.Linear(3, 1)
    torch.nn.init.constant_(layer.weight, 0.3)
    torch.nn.init.zeros_(layer.bias)
    return TensorDictModule(layer, ["observation"], ["action"])


def run(env, steps=20):
    env.rollout(steps, policy(), break_when_any_done=False)
    return env


def numbers(statistics):
    return np.hstack([statistics.mean, statistics.var, statistics.count]).tolist()


def both_of(inner):
    return numbers(inner.env.obs_rms) + numbers(inner.return_rms)


def freeze_with(inner, source):
    inner.env.obs_rms, inner.return_rms = copy.deepcopy((source.env.obs_rms, source.return_rms))
    inner.env.update_running_mean = inner.update_running_mean = False


@pytest.mark.fixes("evaluator.hook", "recorder.evaluation")
@pytest.mark.parametrize("way", WAYS)
def test_blank_wrappers_follow_training(way):
    training, by_hand = normalised(), normalised()
    trainer = make_trainer(policy(), env=seeded(training, 5))
    with (
        evaluation(way, seeded(normalised()), policy(), trainer) as evaluate,
        evaluation(way, seeded(by_hand), policy()) as reference,
    ):
        for _ in range(2):
            for _ in range(8):
                trainer.collector.next()
            freeze_with(by_hand, training)
            assert evaluate() == reference()


@pytest.mark.fixes("evaluator.evaluation", "recorder.evaluation")
@pytest.mark.parametrize("way", WAYS)
def test_statistics_shared_with_training_are_left_alone(way):
    training, inner = normalised(), normalised()
    run(seeded(training))
    env = seeded(inner)
    inner.env.obs_rms, inner.return_rms = training.env.obs_rms, training.return_rms
    before = both_of(training)
    return_of(way, env, policy())
    assert both_of(training) == before
    assert inner.update_running_mean and inner.env.update_running_mean and inner.return_rms is training.return_rms


def test_blank_wrappers_without_a_source_are_named_and_stay_blank():
    env = seeded(inner := normalised())
    before = both_of(inner)
    with pytest.warns(UserWarning, match="NormalizeReward and NormalizeObservation has no statistics"):
        return_of("recorder", env, policy())
    assert both_of(inner) == before


def vector(kind):
    options = {"context": "fork"} if kind == "Async" else {}
    return getattr(gym.vector, f"{kind}VectorEnv")([normalised] * 2, autoreset_mode="SameStep", **options)


@pytest.mark.parametrize("kind", ["Sync", "Async", "Serial"])
def test_several_envs_are_pooled_written_and_held(kind):
    if kind == "Serial":
        env = SerialEnv(2, lambda: seeded(normalised()))
        env.set_seed(0)
        read = lambda: [worker.base_env._env.env.obs_rms for worker in env._envs]  # noqa: E731
    else:
        env = seeded(inner := vector(kind))
        read = lambda: inner.get_attr("obs_rms")  # noqa: E731
    single = seeded(one := normalised())
    try:
        copy_env_state(run(env), single)
        parts, pooled = read(), one.env.obs_rms
        weights = [part.count for part in parts]
        mean = np.average([part.mean for part in parts], 0, weights)
        square = np.average([part.var + part.mean**2 for part in parts], 0, weights)
        assert not np.allclose(parts[0].mean, parts[1].mean)
        assert numbers(pooled) == pytest.approx([*mean, *(square - mean**2), sum(weights)], rel=1e-4)

        recorder(env, policy(), statistics_from=run(single))(None)
        assert [numbers(part) for part in read()] == [numbers(one.env.obs_rms)] * 2
        run(env, 2)
        assert all(part.count > one.env.obs_rms.count for part in read())
    finally:
        env.close()


def test_other_shapes_are_refused():
    cartpole = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match=r"NormalizeObservation does not fit: it has the shape \(3,\)"):
        copy_env_state(run(seeded(normalised())), seeded(cartpole))


def test_a_resumed_recorder_still_follows_training():
    def train(seed, state=None):
        trainer = make_trainer(policy(), batches=10, env=seeded(training := normalised(), seed))
        hook = recorder(seeded(inner := normalised()), policy())
        hook.register(trainer)
        if state:
            hook.load_state_dict(state)
        trainer.train()
        assert both_of(inner) == both_of(training)
        return hook.state_dict()

    train(2, train(1))


def trained(env):
    trainer = make_trainer(policy(), env=env)
    for _ in range(8):
        trainer.collector.next()
    return trainer


@pytest.mark.parametrize("has_count", [True, False])
@pytest.mark.filterwarnings("error:.*has no statistics")
def test_statistics_set_by_hand_and_frozen_are_used_as_on_stock(has_count):
    def evaluate():
        env = seeded(inner := gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=4)))
        inner.obs_rms, inner.update_running_mean = inner.obs_rms if has_count else SimpleNamespace(), False
        inner.obs_rms.mean, inner.obs_rms.var = np.full(3, 0.5), np.full(3, 2.0)
        hook = recorder(env, policy(), record_frames=4)
        hook.register(trained(seeded(normalised(), 5)))
        return hook(None)["r_evaluation"]

    with stock_torchrl():
        expected = evaluate()
    assert evaluate() == expected


def test_borrowing_does_not_write_into_statistics_that_training_shares():
    trainer = make_trainer(policy(), env=seeded(training := vector("Sync")))
    for index, worker in enumerate(training.envs):
        worker.env.obs_rms.mean[:], worker.env.obs_rms.count = index, 3
    env = seeded(inner := normalised())
    inner.env.obs_rms = training.envs[0].env.obs_rms
    before = both_of(training.envs[0])
    return_of("recorder", env, policy(), trainer)
    assert both_of(training.envs[0]) == before


def test_training_on_tasks_of_several_shapes_lends_what_fits():
    def task(name):
        return lambda: seeded(gym.wrappers.NormalizeObservation(gym.make(name)))

    tasks = SerialEnv(2, [task("Pendulum-v1"), task("MountainCarContinuous-v0")])
    tasks.rollout(12)
    trainer = make_trainer(policy(), env=seeded(normalised()))
    trainer.collector.env = tasks
    return_of("recorder", env := task("Pendulum-v1")(), policy(), trainer)
    assert numbers(env.base_env._env.obs_rms) == numbers(tasks._envs[0].base_env._env.obs_rms)


def test_a_vector_env_is_read_while_another_thread_steps_it():
    env, single, stop = run(seeded(inner := vector("Async"))), seeded(one := normalised()), threading.Event()

    def step():
        while not stop.is_set():
            inner.step(np.zeros((2, 1), np.float32))

    with ThreadPoolExecutor() as pool:
        stepping = pool.submit(step)
        try:
            for _ in range(30):
                copy_env_state(env, single)
        finally:
            stop.set()
        stepping.result()
    env.close()
    assert one.env.obs_rms.count > 40
