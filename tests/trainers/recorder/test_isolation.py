"""Evaluating changes nothing in training."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import (
    CatFrames,
    EnvCreator,
    ExplorationType,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)

import torchrl_devicefix
from tests.collectors.builders import counted, gaussian_policy
from tests.trainers.recorder.toys import Walk, make_policy, recorder, transformed

NORMS = {
    "VecNorm": lambda: VecNorm(["observation", "reward"], new_api=False),
    "VecNormV2": lambda: VecNormV2(["observation", "reward"]),
}


class Noisy(nn.Module):
    def __init__(self, fail):
        super().__init__()
        self.fail = fail

    def forward(self, x):
        x = x + torch.rand_like(x) + np.random.rand() + random.random()
        if self.fail:
            raise ZeroDivisionError
        return x


def evaluate(hook, fail):
    with pytest.raises(ZeroDivisionError) if fail else contextlib.nullcontext():
        hook(None)


@pytest.mark.fixes("recorder.evaluation")
@pytest.mark.parametrize("fail", [False, True], ids=["returns", "raises"])
def test_each_module_gets_its_mode_back(fail):
    policy, env = make_policy(nn.Dropout().eval(), nn.Dropout(), Noisy(fail)), transformed(NORMS["VecNormV2"]().eval())
    before = [module.training for root in (policy, env) for module in root.modules()]
    evaluate(recorder(env, policy), fail)
    assert [module.training for root in (policy, env) for module in root.modules()] == before


@pytest.mark.fixes("recorder.evaluation")
@pytest.mark.parametrize("fail", [False, True], ids=["returns", "raises"])
def test_the_random_streams_go_on_undisturbed(accelerator, fail):
    def draws(hook=None):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        if hook:
            evaluate(hook, fail)
        return torch.rand(()).item(), torch.rand((), device=accelerator).item(), np.random.rand(), random.random()

    assert draws(recorder(transformed(device=accelerator), make_policy(Noisy(fail)).to(accelerator))) == draws()


@pytest.mark.fixes("recorder.evaluation")
def test_a_policys_own_generator_goes_on_undisturbed():
    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()
    recorder(counted(), gaussian_policy(generator=generator), exploration_type=ExplorationType.RANDOM)(None)
    assert torch.equal(generator.get_state(), before)


@pytest.mark.fixes("recorder.evaluation")
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("place", ["outer", "inner", "serial", "parallel"])
def test_running_statistics_are_held_and_then_run_again(norm, place):
    make = lambda: transformed(NORMS[norm]())  # noqa: E731
    holder = {
        "serial": lambda: SerialEnv(1, make),
        "parallel": lambda: ParallelEnv(1, make, mp_start_method="fork"),
    }.get(place, make)()
    env = holder if place == "outer" else TransformedEnv(holder, auto_unwrap=False)
    try:
        env.rollout(4)
        before = copy.deepcopy(holder.state_dict())
        recorder(env)(None)
        torch.testing.assert_close(holder.state_dict(), before, rtol=0, atol=0)
        env.rollout(4)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(holder.state_dict(), before)
    finally:
        env.close(raise_if_closed=False)


@pytest.mark.parametrize("norm", NORMS)
def test_statistics_without_data_give_finite_results_and_stay_empty(norm):
    env = transformed(NORMS[norm]())
    before = copy.deepcopy(env.state_dict())
    assert recorder(env, make_policy())(None)["r_evaluation"].isfinite()
    assert str(env.state_dict()) == str(before)


def test_statistics_that_a_creator_shares_with_training_are_left_alone():
    creator = EnvCreator(lambda: transformed(NORMS["VecNormV2"]()))
    training = creator()
    training.rollout(4)
    before = copy.deepcopy(training.state_dict())
    recorder(creator)(None)
    torch.testing.assert_close(training.state_dict(), before, rtol=0, atol=0)


def test_a_frozen_normaliser_stays_frozen():
    env = transformed(NORMS["VecNormV2"]())
    env.rollout(4)
    env.transform[0].freeze()
    recorder(env)(None)
    assert env.transform[0].frozen


@pytest.mark.fixes("recorder.evaluation")
def test_no_inference_tensors_are_left_in_the_env_or_a_lazy_policy():
    env = transformed(CatFrames(2, dim=-1, in_keys=["observation"]))
    policy = TensorDictModule(nn.LazyLinear(1), ["observation"], ["action"])
    recorder(env, policy)(None)
    left = [env.base_env.position, *env.state_dict().values(), *policy.parameters()]
    assert not any(tensor.is_inference() for tensor in left)


def test_parallel_workers_do_not_take_trainings_threads_with_the_swap_off():
    torchrl_devicefix.unpatch()
    env, threads = ParallelEnv(2, Walk, mp_start_method="fork"), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        recorder(env, cls=torchrl_devicefix.Recorder)(None)
        assert torch.get_num_threads() == 3
    finally:
        env.close()
        torch.set_num_threads(threads)
