"""Policies that ask more of a collector than a plain network does."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Composite, LazyTensorStorage, ReplayBuffer
from torchrl.envs import SerialEnv
from torchrl.modules import Actor, ConsistentDropoutModule

import torchrl_devicefix
from tests.collectors.builders import Drift, assert_same, collector_of, counted, linear_policy, through_a_file
from tests.collectors.test_resume import take

PUSH = ("action", "push")


class NestedDrift(Drift):
    def __init__(self):
        super().__init__()
        self.full_action_spec = Composite(action=Composite(push=self.action_spec))

    def _step(self, tensordict):
        return super()._step({"action": tensordict[PUSH]})


def nested_batches(buffered=False, **options):
    torch.manual_seed(0)
    policy = TensorDictModule(torch.nn.Linear(2, 1), ["observation"], [PUSH])
    if buffered:
        options["replay_buffer"] = ReplayBuffer(storage=LazyTensorStorage(16))
    batches = take(collector_of(NestedDrift(), policy, **options))
    return [options["replay_buffer"][:]] if buffered else batches


@pytest.mark.parametrize("skip", [(), "collectors.fast_rollout"], ids=["fast loop", "upstream's loop"])
@pytest.mark.parametrize("argument", ["policy_device", "env_device"])
@pytest.mark.parametrize("options", [{"init_random_frames": 8}, {"buffered": True}], ids=str)
def test_a_nested_action_apart_from_the_env(sim, skip, argument, options):
    torchrl_devicefix.patch(skip=skip)
    got = nested_batches(**options, **{argument: sim})
    if "init_random_frames" in options and argument == "env_device":  # it draws from the device's own stream
        assert got[0][PUSH].is_cpu and got[1][PUSH].is_cpu
    else:
        assert_same(got, nested_batches(**options))


def lazy_policy():
    torch.manual_seed(0)
    layers = [torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d(), torch.nn.LazyLinear(1)]
    return Actor(torch.nn.Sequential(*layers))


def test_a_lazy_policy_is_copied_to_another_device(sim):
    policy, reference = lazy_policy(), lazy_policy()
    expected = take(collector_of(SerialEnv(2, counted), reference))
    torch.manual_seed(0)
    collector = collector_of(SerialEnv(2, counted), policy, policy_device=sim)
    assert_same(take(collector), expected)
    assert policy.module[1].training and policy.module[1].num_batches_tracked == 0
    collector.update_policy_weights_()


def test_a_lazy_policy_that_cannot_run_on_made_up_data_says_so(sim):
    policy = TensorDictModule(torch.nn.LazyLinear(1), ["missing"], ["action"])
    with pytest.raises(RuntimeError, match="Run it once on real data"):
        collector_of(counted(), policy, policy_device=sim)


@pytest.mark.fixes("collectors.resume", match="differs")
def test_consistent_dropout_resumes_although_its_mask_has_another_name():
    def make(seed):
        dropout = ConsistentDropoutModule(0.5, "observation", input_shape=(2,))
        env = SerialEnv(2, counted).append_transform(dropout.make_tensordict_primer())
        return collector_of(env, TensorDictSequential(dropout, linear_policy()), seed), dropout.in_keys[1]

    (first, old), (resumed, new) = make(0), make(None)
    batches = iter(first)
    take(batches, 1)
    state, expected = through_a_file(first.state_dict()), take(batches)
    resumed.load_state_dict(state)
    assert_same(take(resumed), expected, ignore=[old, new, ("next", old), ("next", new)])
