import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Bounded
from torchrl.envs import DMControlEnv, InitTracker, SerialEnv
from torchrl.modules import AdditiveGaussianModule, GRUModule

import torchrl_devicefix
from tests.collectors.builders import (
    Drift,
    assert_same,
    collector_of,
    counted,
    gaussian_policy,
    linear_policy,
    policy_with_a_fixed_scale,
)
from tests.stock import stock_torchrl
from torchrl_devicefix.devices.step_mover import StepMover
from torchrl_devicefix.testing import late_copies, no_float64

ARGUMENTS = ("policy_device", "env_device", "storing_device", "device")
PLACES = (None, "cpu", "accelerator")
ENVS = {
    "single": counted,
    "serial": lambda device: SerialEnv(2, counted, device=device),
    "serial without buffers": lambda device: SerialEnv(2, counted, device=device, use_buffers=False),
}
POLICIES = {
    "random": lambda: None,
    "linear": linear_policy,
    "with a spec": lambda: linear_policy(spec=Bounded(-9, 9, (1,))),
    "gaussian": gaussian_policy,
    "with a tensor setting": policy_with_a_fixed_scale,
}


def run(env="single", policy="linear", env_home=None, policy_home=None, **options):
    torch.manual_seed(0)
    env, policy = ENVS[env](env_home), POLICIES[policy]()
    if policy is not None and policy_home is not None:
        policy.to(policy_home)
    collector = collector_of(env, policy, frames_per_batch=6, total_frames=12, **options)
    torch.manual_seed(1)
    return list(collector)


@functools.cache
def on_the_cpu(**options):
    with stock_torchrl():
        return run(**options)


def check(sim, places, env_home=None, policy_home=None, **options):
    expected = on_the_cpu(**options)
    resolve = {None: None, "cpu": torch.device("cpu"), "accelerator": sim}.get
    devices = dict(zip(ARGUMENTS, map(resolve, places), strict=True))
    with late_copies():
        got = run(env_home=resolve(env_home), policy_home=resolve(policy_home), **devices, **options)
        assert_same(got, expected)
    if store := devices["storing_device"] or devices["device"]:
        assert {value.device for batch in got for value in batch.values(True, True)} == {store}


@pytest.mark.parametrize("places", list(itertools.product(PLACES, repeat=4)), ids=str)
def test_every_combination_of_device_arguments(sim, places):
    check(sim, places, init_random_frames=6)


@pytest.mark.parametrize("skip", [(), "collectors.fast_rollout"], ids=["fast loop", "upstream's loop"])
def test_any_env_policy_and_option(sim, skip):
    torchrl_devicefix.patch(skip=skip)

    @settings(max_examples=20)
    @given(
        places=st.tuples(*[st.sampled_from(PLACES)] * 4),
        env=st.sampled_from(list(ENVS)),
        policy=st.sampled_from(list(POLICIES)),
        env_home=st.sampled_from(PLACES),
        policy_home=st.sampled_from(PLACES),
        use_buffers=st.booleans(),
        init_random_frames=st.sampled_from([0, 6]),
    )
    def holds(places, **options):
        check(sim, places, **options)

    holds()


@pytest.mark.parametrize("to_the_host", [False, True])
def test_the_copy_of_a_policy_takes_its_specs_and_bounds_along(accelerator, to_the_host):
    home, there = (accelerator, torch.device("cpu")) if to_the_host else (torch.device("cpu"), accelerator)
    policy = policy_with_a_fixed_scale().to(home)
    collector = collector_of(counted(), policy, policy_device=there)
    assert next(iter(collector))["loc"].device == there
    for actor, device in [(collector.policy, there), (policy, home)]:
        assert actor[-1].distribution_kwargs["scale"].device == actor[-1].spec["action"].device == device


@pytest.mark.parametrize("argument", ["device", "env_device"])
def test_random_actions_on_a_device_without_float64(sim, argument):
    with no_float64():
        batch = next(iter(collector_of(DMControlEnv("cartpole", "swingup"), **{argument: sim})))
    assert batch["action"].dtype == batch["position"].dtype == torch.float32


@pytest.mark.fixes("collectors.waits", raises=RuntimeError, match="Non supported device")
def test_any_accelerator_is_accepted(sim):
    assert run(device=sim)[0]["action"].device == sim


@pytest.mark.fixes("collectors.waits", match="differs")
def test_a_host_env_reads_no_action_in_flight(sim):
    env, policy = Drift("cpu"), lambda td: td.set("action", torch.ones(1, device=sim))
    with late_copies():  # no argument names the accelerator, and the interruptor selects upstream's loop
        never = type("Interruptor", (), {"collection_stopped": lambda self: False})()
        collector = collector_of(env, policy, env_device="cpu", storing_device="cpu", interruptor=never)
        batch = next(iter(collector))
    assert torch.equal(batch["next", "observation"], batch["observation"] + 1), "the observation differs"


@pytest.mark.fixes("collectors.placement", raises=RuntimeError, match="same device")
@pytest.mark.parametrize("on_accelerator", ["policy", "env"])
def test_the_policy_device_is_taken_from_the_weights(accelerator, on_accelerator):
    policy_home, env_home = (accelerator, None) if on_accelerator == "policy" else (torch.device("cpu"), accelerator)
    policy = linear_policy().to(policy_home)
    collector = collector_of(counted(env_home), policy)
    assert next(iter(collector))["action"].device == collector.policy_device == policy_home
    assert collector.policy is policy


def test_an_inferred_device_keeps_the_users_exploration_module(accelerator):
    noise = AdditiveGaussianModule(Bounded(-1, 1, (1,)))
    collector = collector_of(counted(), TensorDictSequential(linear_policy().to(accelerator), noise))
    assert next(iter(collector))["action"].device == accelerator
    assert collector.policy[1] is noise


def test_a_policy_spread_over_devices_places_its_own_inputs(accelerator):
    class Spread(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.far, self.near = torch.nn.Linear(2, 2, device=accelerator), torch.nn.Linear(2, 1)

        def forward(self, observation):
            return self.near(self.far(observation.to(accelerator)).cpu())

    collector = collector_of(counted(), TensorDictModule(Spread(), ["observation"], ["action"]))
    assert next(iter(collector))["action"].is_cpu and collector.policy_device is None


@pytest.mark.fixes("collectors.placement", raises=TypeError, match="set")
def test_a_policy_with_a_spec_works_apart_from_the_env():
    assert_same(run(policy="with a spec", policy_device="cpu"), run(policy="with a spec"))


@pytest.mark.parametrize("skip", [(), "collectors.fast_rollout"], ids=["fast loop", "upstream's loop"])
@pytest.mark.parametrize("on_accelerator", ["policy", "env"])
def test_a_recurrent_policy_apart_from_the_env_needs_no_storing_device(sim, on_accelerator, skip):
    def batches(policy_home, env_home):
        torch.manual_seed(0)
        memory = GRUModule(2, 3, in_key="observation", out_key="features")
        env = counted(env_home).append_transform(InitTracker()).append_transform(memory.make_tensordict_primer())
        policy = TensorDictSequential(memory, linear_policy(3, in_keys=["features"])).to(policy_home)
        return list(collector_of(env, policy, frames_per_batch=3, total_frames=6, init_random_frames=3))

    torchrl_devicefix.patch(skip=skip)
    with late_copies():
        got = batches(sim, None) if on_accelerator == "policy" else batches("cpu", sim)
    assert_same(got, batches("cpu", None))


def test_entries_that_travel_together_arrive_aligned_as_if_they_had_travelled_alone(accelerator):
    data = TensorDict(count=torch.ones(1, dtype=torch.int64), first=torch.ones(3), second=torch.ones(15))
    arrived = StepMover().move(data.to(accelerator), torch.device("cpu"))
    assert (arrived == data).all()
    assert {entry.data_ptr() % 64 for entry in arrived.values()} == {0}
