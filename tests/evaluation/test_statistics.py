"""Which statistics an evaluation in a trainer uses, and how those of several workers are read."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import MultiAsyncCollector
from torchrl.envs import ObservationNorm, SerialEnv, StepCounter, TransformedEnv, VecNorm, VecNormV2
from torchrl.trainers import EvaluatorHook

from tests.evaluation.toys import NORMS, WAYS, evaluation, evaluator, forking, linear, normalised, return_of
from tests.trainers.recorder.toys import Walk, make_trainer, recorder, transformed
from torchrl_devicefix import copy_env_state

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Support of VecNormV2", "ignore:Nested")
OBS = ["observation"]


def trained(env, batches=6):
    trainer = make_trainer(linear(), env=env)
    for _ in range(batches):
        trainer.collector.next()
    return trainer


@pytest.mark.fixes("evaluator.hook", "recorder.evaluation")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("norm", "batched"), [("VecNorm", False), ("VecNormV2", False), ("VecNormV2", True)])
def test_blank_normalisers_follow_training(way, norm, batched):
    def make():
        return TransformedEnv(SerialEnv(2, lambda: normalised(norm))) if batched else normalised(norm)

    trainer, prepared = trained(training := normalised(norm, seed=20)), make()
    with evaluation(way, make(), linear(), trainer) as evaluate, evaluation(way, prepared, linear()) as reference:
        for _ in range(2):
            copy_env_state(training, prepared)
            assert evaluate() == reference()
            training.rollout(4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("frozen", [True, False])
def test_statistics_of_its_own_stay_only_if_the_user_has_frozen_them(way, norm, frozen):
    def make():
        env = normalised(norm)
        env.rollout(12, break_when_any_done=False, policy=linear())
        env.transform[0].freeze() if frozen else None
        return env

    trainer, prepared = trained(training := normalised(norm, seed=20)), make()
    if not frozen:
        copy_env_state(training, prepared)
    assert return_of(way, make(), linear(), trainer) == return_of(way, prepared, linear())


@pytest.mark.parametrize("way", WAYS)
def test_an_observation_norm_without_statistics_takes_trainings(way):
    known = lambda: transformed(ObservationNorm(1.0, 0.25, OBS))  # noqa: E731
    blank = transformed(ObservationNorm(in_keys=OBS))
    assert return_of(way, blank, linear(), trained(known(), 0)) == return_of(way, known(), linear())


def test_a_normaliser_that_training_lacks_is_named():
    with pytest.warns(UserWarning, match=r"VecNormV2\(keys=\['observation'\]\) has no statistics"):
        return_of("recorder", normalised(), linear(), trained(Walk(), 0))


def test_a_recorder_added_with_register_op_still_follows_training_after_a_resume():
    def run(state=None):
        trainer, hook = trained(training := normalised(seed=20 if state else 50)), recorder(normalised(), linear())
        trainer.register_op("post_steps_log", hook)
        if state:
            hook.load_state_dict(state)
        trainer.train()
        assert hook.environment.transform[0].loc["observation"] == training.transform[0].loc["observation"]
        return hook.state_dict()

    run(run())


def test_a_process_takes_trainings_statistics_before_its_first_reset():
    def make(*statistics):
        return transformed(NORMS["VecNormV2"](), ObservationNorm(*statistics, in_keys=OBS))

    trainer, prepared = trained(training := make(1.0, 0.25)), make()
    options = {"policy_factory": linear, "backend": "process"}
    with forking(), evaluator(make, **options) as made, evaluator(prepared, linear()) as reference:
        EvaluatorHook(made, every_frames=1).register(trainer)
        prepared.base_env.episodes = -1  # in this process, an evaluation starts with a reset
        copy_env_state(training, prepared)
        assert made.evaluate()["eval/reward"] == reference.evaluate()["eval/reward"]


def test_statistics_from_names_the_source():
    training, prepared = normalised(seed=20), normalised()
    training.rollout(4)
    copy_env_state(training, prepared)
    with evaluator(normalised(), linear(), statistics_from=training) as made:
        assert made.evaluate()["eval/reward"] == return_of("first_done", prepared, linear())


def fed(norm, values):
    env = transformed(norm)
    for value in values:
        env.transform[0]._step(None, TensorDict(observation=torch.tensor([float(value)])))
    return env


def batch_of(envs):
    batch = SerialEnv(len(envs), lambda: Walk())
    batch.start()
    batch._envs[:] = envs
    return batch


@pytest.mark.parametrize("make", [lambda: VecNorm(OBS, decay=1.0, new_api=False), lambda: VecNormV2(OBS, decay=1.0)])
@given(st.lists(st.lists(st.integers(-9, 9), max_size=3), min_size=2, max_size=3, unique_by=sum).filter(any))
def test_workers_pool_to_what_one_normaliser_would_have_learned(make, workers):
    target, single = transformed(make()), fed(make(), [value for values in workers for value in values])
    copy_env_state(batch_of([fed(make(), values) for values in workers]), target)
    torch.testing.assert_close(target.state_dict(), single.state_dict())


def test_moving_averages_pool_without_their_bias():
    source, target = batch_of([fed(VecNormV2(OBS), [value] * 5) for value in (1, 3)]), transformed(VecNormV2(OBS))
    copy_env_state(source, target)
    assert target.transform[0].loc["observation"].item() == pytest.approx(2, abs=1e-3)


def test_one_normaliser_over_as_many_workers_gets_the_pool():
    source = batch_of([fed(VecNormV2(OBS, decay=1.0), [value]) for value in (1, 3)])
    target = TransformedEnv(SerialEnv(2, Walk), VecNormV2(OBS, decay=1.0))
    copy_env_state(source, target)
    assert target.transform.loc["observation"].flatten().tolist() == [2, 2]


@pytest.mark.parametrize("standard", [True, False])
def test_observation_norms_pool_their_means_and_variances(standard):
    def norm(mean, std):
        loc, scale = (mean, std) if standard else (-mean / std, 1 / std)
        return transformed(ObservationNorm(loc, scale, OBS, standard_normal=standard))

    target = transformed(ObservationNorm(in_keys=OBS))
    copy_env_state(batch_of([norm(-2.0, 3.0), norm(6.0, 3.0)]), target)
    torch.testing.assert_close(target.state_dict(), norm(2.0, 5.0).state_dict())


class Endless(Walk):
    def _step(self, tensordict):
        self.steps = 0
        return super()._step(tensordict)


def counted(seed):
    env = TransformedEnv(Endless(), StepCounter())
    env.set_seed(seed)
    return env.append_transform(VecNormV2(OBS, decay=1.0))


@pytest.mark.fixes("collectors.questions", match="lost")
def test_reading_an_asynchronous_collector_loses_no_batch():
    with forking():
        makers = [functools.partial(counted, seed) for seed in (0, 90)]
        collector = MultiAsyncCollector(makers, linear(0.0), frames_per_batch=3)
    target, steps = counted(0), {}
    try:
        for _, batch in zip(range(6), collector, strict=False):
            steps.setdefault(batch["collector", "traj_ids"][0].item(), []).extend(
                batch["step_count"].flatten().tolist()
            )
            copy_env_state(collector, target)
    finally:
        collector.shutdown()
    assert 1 < target.transform[1].loc["observation"] < 91
    assert all(counts == list(range(len(counts))) for counts in steps.values()), f"steps are lost: {steps}"
