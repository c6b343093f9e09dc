"""DeviceCastTransform between the CPU and an accelerator that is neither CUDA nor MPS."""

import pickle

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import (
    CatFrames,
    Compose,
    DeviceCastTransform,
    DoubleToFloat,
    InitTracker,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
    TimeMaxPool,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)

from tests.envs.transforms.envs import Ticker, assert_same, ticker
from torchrl_devicefix.testing import late_copies, no_float64

pytestmark = pytest.mark.filterwarnings("ignore:Support of VecNormV2", "ignore:Nested TransformedEnvs")
OBS = ["observation"]
fixes = pytest.mark.fixes("transforms.device_cast", raises=(AttributeError, TypeError, RuntimeError, AssertionError))


def stateful():
    norm = ObservationNorm(torch.ones(3), torch.ones(3), OBS)
    return [norm, VecNormV2(OBS), TimeMaxPool(OBS, T=2), CatFrames(2, -1, OBS, ["stack"])]


def outputs(env):
    return env.rollout(7, break_when_any_done=False).exclude("action").to("cpu").to_dict()


def uneven_batch(device):
    return SerialEnv(2, [lambda: Ticker(device=device, horizon=2), lambda: Ticker(device=device, horizon=3)])


@fixes
@pytest.mark.parametrize("upwards", [True, False])
@pytest.mark.parametrize("cast_first", [True, False])
def test_transforms_on_either_side_give_the_same_data(upwards, cast_first, sim):
    origin, device = ("cpu", sim) if upwards else (sim, torch.device("cpu"))

    def chain(*cast):
        others = [*stateful(), StepCounter(), InitTracker(), RewardSum()]
        return Compose(*cast, *others) if cast_first else Compose(*others, *cast)

    env = TransformedEnv(uneven_batch(origin), chain(DeviceCastTransform(device)))
    with late_copies():
        data = outputs(env)
    torch.testing.assert_close(data, outputs(TransformedEnv(uneven_batch("cpu"), chain())))
    assert env.reset().device == device


@fixes
@pytest.mark.parametrize("keys", [None, ["action"]])
def test_actions_go_to_orig_device(keys, accelerator):
    env = ticker(DeviceCastTransform(accelerator, "cpu", in_keys_inv=keys), device=None)
    assert env.transform.inv(TensorDict(action=torch.ones(2), device=accelerator))["action"].device.type == "cpu"


@fixes
@pytest.mark.parametrize("keys", [None, OBS])
def test_downloads_are_waited_for(keys, sim):
    cast = DeviceCastTransform("cpu", sim, in_keys=keys, in_keys_inv=keys)
    with late_copies():
        data = cast(TensorDict(observation=torch.ones(3, device=sim)))
        assert data["observation"].tolist() == [1, 1, 1]
        assert cast.inv(data)["observation"].device == sim


@fixes
def test_some_keys_only(accelerator):
    env = ticker(DeviceCastTransform(accelerator, in_keys=OBS, in_keys_inv=["action"]))
    check_env_specs(env)
    data = env.rollout(3)
    assert (data["observation"].device, data["next", "reward"].device.type) == (accelerator, "cpu")


@fixes
@pytest.mark.parametrize("origin", ["cpu", None])
def test_float64_stays_off_the_device_in_a_wrapped_env_and_a_collector(origin, sim):
    norm = ObservationNorm(torch.ones(3).double(), torch.ones(3).double(), OBS, standard_normal=True).float()
    with no_float64():
        env = ticker(norm, DoubleToFloat(), DeviceCastTransform(sim, "cpu"), dtype=torch.float64, device=origin)
        env = TransformedEnv(env, InitTracker())
        collector = Collector(env, frames_per_batch=4, total_frames=4, device=sim, max_frames_per_traj=3)
        assert next(iter(collector))["observation"].device == sim


@fixes
def test_moving_the_env_redirects_the_cast(accelerator):
    env, twin = ticker(DeviceCastTransform(accelerator), *stateful()), ticker(*stateful())
    for device in (accelerator, torch.device("cpu"), accelerator):
        assert env.to(device).device == env.observation_spec.device == device
        torch.testing.assert_close(outputs(env), outputs(twin))
    assert env.base_env.device.type == "cpu"


def test_a_pickle_needs_no_plugin(accelerator):
    env = ticker(DeviceCastTransform(accelerator, "cpu"))
    env.rollout(2)
    assert b"devicefix" not in pickle.dumps(env)
    assert_same(outputs(pickle.loads(pickle.dumps(env))), outputs(env))


def test_an_inserted_transform_goes_to_its_side_of_the_cast(accelerator):
    before, after = (ObservationNorm(torch.zeros(3), torch.ones(3), in_keys=["observation"]) for _ in range(2))
    env = ticker(DeviceCastTransform(accelerator)).insert_transform(1, after).insert_transform(0, before)
    assert env.rollout(2).device == after.loc.device == accelerator
    assert before.loc.device.type == "cpu"
