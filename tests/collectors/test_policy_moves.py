import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import InitTracker
from torchrl.modules import GRUModule

import torchrl_devicefix
from tests.collectors.builders import collector_of, counted, linear_policy
from tests.collectors.test_multi_process import running
from tests.collectors.test_weights import constant_policy
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {
    "nothing": {},
    "storing": {"storing_device": "cpu"},
    "device": {"device": "cpu"},
    "no buffers": {"use_buffers": False},
    "random frames": {"init_random_frames": 8},
    "upstream's loop": {"no_cuda_sync": True},
}


def batches(places, env_on="cpu", recurrent=False, kind=Collector, **options):
    torch.manual_seed(0)
    env, policy = counted(env_on), linear_policy()
    if recurrent:
        memory = GRUModule(2, 2, in_key="observation", out_key="features")
        policy = TensorDictSequential(memory, TensorDictModule(torch.nn.Linear(2, 1), ["features"], ["action"]))
        env.append_transform(InitTracker()).append_transform(memory.make_tensordict_primer())
    collector = iter(collector_of(env, policy, kind=kind, frames_per_batch=4, **options))
    got = []
    for place in places:
        policy.to(place)
        got.append({key: value.cpu() for key, value in next(collector).items(True, True)})
    return got


@pytest.mark.fixes("collectors.policy_moves", raises=RuntimeError, match="device|dtype")
@pytest.mark.parametrize("options", OPTIONS)
def test_the_batches_are_those_of_a_policy_that_stayed(options, accelerator):
    places = ["cpu", accelerator, accelerator, "cpu", torch.float64, torch.float32]
    torch.testing.assert_close(batches(places, **OPTIONS[options]), batches(["cpu"] * 6, **OPTIONS[options]))


@settings(max_examples=15)
@given(data=st.data(), recurrent=st.booleans(), options=st.sampled_from(["nothing", "storing", "no buffers"]))
def test_any_moves_with_the_env_anywhere(accelerator, data, recurrent, options):
    places = data.draw(st.lists(st.sampled_from(["cpu", accelerator]), min_size=2, max_size=3))
    env_on = data.draw(st.sampled_from(["cpu", None, accelerator]))
    expected = batches(["cpu"] * len(places), recurrent=recurrent, **OPTIONS[options])
    torch.testing.assert_close(batches(places, env_on, recurrent, **OPTIONS[options]), expected)


def test_a_recurrent_policy_is_cast():
    torch.testing.assert_close(batches(["cpu", torch.float64], recurrent=True), batches(["cpu"] * 2, recurrent=True))


def test_the_drop_in_follows_with_the_swap_off(accelerator):
    with stock_torchrl():
        torch.testing.assert_close(
            batches(["cpu", accelerator], kind=torchrl_devicefix.Collector), batches(["cpu"] * 2)
        )


def test_a_copy_stays_where_it_was_asked_to_be(accelerator):
    policy = constant_policy(0.0, accelerator)
    collector = collector_of(counted(), policy, policy_device="cpu")
    torch.nn.init.constant_(policy.cpu().to(accelerator).module.bias, 0.5)
    collector.update_policy_weights_()
    assert (collector.next()["action"] == 0.5).all() and collector.policy.module.bias.is_cpu


@pytest.mark.usefixtures("forked")
def test_workers_get_the_weights_of_a_policy_that_has_moved(accelerator):
    with running(MultiSyncCollector, counted, policy := constant_policy(0.0)) as collector:
        collector.next()
        torch.nn.init.constant_(policy.to(accelerator).module.bias, 0.5)
        collector.update_policy_weights_()
        assert (collector.next()["action"] == 0.5).all()


def test_the_fast_loop_follows_the_policy_when_it_is_switched_on_later(accelerator):
    torchrl_devicefix.unpatch()
    torchrl_devicefix.patch(skip="collectors.fast_rollout")
    torchrl_devicefix.patch()
    try:
        torch.testing.assert_close(batches(["cpu", accelerator, "cpu", torch.float64]), batches(["cpu"] * 4))
    finally:
        torchrl_devicefix.unpatch()  # so that the next test gets the usual order
        torchrl_devicefix.patch()
