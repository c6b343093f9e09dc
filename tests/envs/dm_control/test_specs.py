import collections

import numpy as np
import pytest
import torch
from dm_env import specs
from torchrl.data import Bounded, Categorical, Composite, OneHot, Unbounded
from torchrl.envs import (
    CatFrames,
    DMControlEnv,
    DMControlWrapper,
    DoubleToFloat,
    DTypeCastTransform,
    TransformedEnv,
    check_env_specs,
)

from tests.envs.dm_control.helpers import Walk, assert_same, cartpole, slider
from tests.stock import stock_torchrl
from torchrl_devicefix.testing import no_float64

CPU = torch.device("cpu")


def assert_placed(env, device, dtype):
    for tensor in [*env.specs.values(True, True), *env.rollout(2).values(True, True), *env.action_spec.space]:
        assert tensor.device == device
        assert tensor.dtype == dtype or not tensor.dtype.is_floating_point


@pytest.mark.parametrize("task", [("cartpole", "swingup"), ("walker", "walk"), ("lqr", "lqr_2_1")])
def test_specs_and_seeds_are_stocks(task):
    with stock_torchrl():
        stock = DMControlEnv(*task, _seed=3)
        start = stock.reset()
    env = DMControlEnv(*task, _seed=3)
    assert env.specs == stock.specs
    assert_same(list(env.action_spec.space), list(stock.action_spec.space))
    assert_same(env.reset(), start)


def test_specs_are_cached_and_follow_the_device(accelerator):
    env = cartpole()
    assert env.observation_spec is env.observation_spec
    assert_placed(env.to(accelerator), accelerator, torch.float64)
    env.action_spec = Bounded(0, 1, (1,), dtype=torch.float64)
    assert_placed(env, accelerator, torch.float64)
    assert_placed(env.to("cpu"), CPU, torch.float64)


@pytest.mark.fixes("dm_control.specs", raises=TypeError, match="dtype")
@pytest.mark.parametrize("dtype", [torch.float32, "float32", "torch.float32"])
def test_float32_is_what_double_to_float_gives(dtype):
    def policy(tensordict):
        return tensordict.set("action", tensordict["position"][:1].sin())

    actual = cartpole(dtype=dtype, frame_skip=2).rollout(7, policy, break_when_any_done=False)
    expected = TransformedEnv(cartpole(frame_skip=2), DoubleToFloat()).rollout(7, policy, break_when_any_done=False)
    assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_dtype_holds_for_specs_that_are_set_later(accelerator, dtype):
    env = cartpole(dtype=dtype, device=accelerator)
    mine = Bounded(0, 1, (1,), dtype=torch.float64)
    env.action_spec = mine
    env.full_reward_spec = Composite(reward=Unbounded((1,), dtype=torch.float64))
    env.observation_spec = cartpole().observation_spec
    assert_placed(env, accelerator, dtype)
    assert (mine.dtype, mine.device) == (torch.float64, CPU)


def test_casting_an_env():
    env = cartpole()
    env.rollout(2)
    assert_placed(env.to(torch.float32), CPU, torch.float32)
    assert_placed(env.double(), CPU, torch.float64)
    assert_placed(env.float(), CPU, torch.float32)
    assert_placed(env.to(device="cpu", dtype=torch.float64), CPU, torch.float64)


@pytest.mark.parametrize("dtype", [torch.int32, np.float32, "flaot32"])
def test_a_bad_dtype_is_named(dtype):
    with pytest.raises(ValueError, match="floating-point torch dtype"):
        cartpole(dtype=dtype)


@pytest.mark.fixes("dm_control.specs", raises=TypeError, match="float64")
@pytest.mark.parametrize("moved", [False, True])
def test_a_device_without_float64_gets_float32(sim, moved):
    with no_float64():
        assert_placed(cartpole().to(sim) if moved else cartpole(device=sim), sim, torch.float32)


def test_float64_on_such_a_device_is_refused(sim):
    env = cartpole(dtype=torch.float64)
    with no_float64(), pytest.raises(TypeError, match="has no float64"):
        env.to(sim)
    assert_placed(env, CPU, torch.float64)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("keys", [{}, {"in_keys": ["position", "reward"], "in_keys_inv": ["action"]}])
def test_double_to_float_works_on_such_a_device(sim, keys, moved):
    with no_float64():
        env = TransformedEnv(cartpole(device=None if moved else sim), DoubleToFloat(**keys))
        env.rollout(2)
        assert_placed(env.to(sim), sim, torch.float32)


def test_a_stack_of_float64_frames_goes_along_to_such_a_device(sim):
    env = TransformedEnv(cartpole(), CatFrames(2, dim=-1, in_keys=["position"]))
    last = env.reset()["position"][3:].float()
    with no_float64():
        env.to(sim)
        stacked = env.rand_step()["next", "position"]
        assert_placed(env, sim, torch.float32)
    assert torch.equal(stacked[:3].cpu(), last)


@pytest.mark.fixes("dm_control.double_to_float", raises=TypeError, match="dtype is not")
def test_double_to_float_passes_float32_keys_on():
    env = cartpole()
    env.reward_spec = Unbounded((1,), dtype=torch.float32)
    env = TransformedEnv(env, DoubleToFloat(in_keys=["reward", "position"], out_keys=["reward", "small"]))
    check_env_specs(env)
    assert env.observation_spec["small"].dtype == env.reward_spec.dtype == torch.float32


def test_a_cast_to_float32_passes_them_on_too_and_no_other_cast_does():
    def cast_to(dtype):
        cast = DTypeCastTransform(torch.float64, dtype, in_keys=["position"])
        return TransformedEnv(cartpole(dtype=torch.float32), cast)

    check_env_specs(cast_to(torch.float32))
    with pytest.raises(TypeError, match="dtype is not"):
        check_env_specs(cast_to(torch.float16))


@pytest.mark.fixes("dm_control.specs")
def test_categorical_actions():
    simulator = cartpole()._env
    simulator.action_spec = lambda: specs.DiscreteArray(3)
    assert isinstance(DMControlWrapper(simulator).action_spec, OneHot)
    env = DMControlWrapper(simulator, categorical_action_encoding=True)
    assert isinstance(env.action_spec, Categorical)
    assert env.rollout(1)["action"].item() == env.physics.control()[0]


Pair = collections.namedtuple("Pair", "left right")
VECTOR = specs.Array((2,), np.float64)
PUSH = specs.BoundedArray((), np.float32, -1, 1)
SHAPES = {
    "array": ({"observation_spec": VECTOR, "observe": np.ones(2)}, "observation"),
    "state": ({"observation_spec": {"state": VECTOR}, "observe": {"state": np.ones(2)}}, "observation"),
    "nested": ({"observation_spec": {"arm": {"q": VECTOR}}, "observe": {"arm": {"q": [1.0, 2.0]}}}, ("arm", "q")),
    "pair": ({"observation_spec": Pair(VECTOR, VECTOR), "observe": Pair(np.ones(2), np.ones(2))}, "right"),
    "discrete": ({"observation_spec": {"cell": specs.DiscreteArray(4)}, "observe": {"cell": np.int32(2)}}, "cell"),
    "text": ({"observation_spec": {"goal": specs.StringArray(())}, "observe": {"goal": "left"}}, "goal"),
    "broadcast": ({"action_spec": specs.BoundedArray((2, 2), np.float64, [-1, -2], [1, 2])}, "action"),
    "scalar action": ({"action_spec": PUSH}, "action"),
    "named action": ({"action_spec": {"push": PUSH}}, "push"),
    "named actions": ({"action_spec": {"push": PUSH, "gear": specs.DiscreteArray(2)}}, "gear"),
    "one player": ({"action_spec": [PUSH]}, ("action", "0")),
    "players": (
        {
            "observation_spec": [{"q": VECTOR}] * 2,
            "observe": [{"q": np.ones(2)}] * 2,
            "action_spec": [PUSH] * 2,
            "reward_spec": [specs.Array((), np.float32)] * 2,
            "reward": [np.float32(1), np.float32(-1)],
        },
        ("observation", "1", "q"),
    ),
}


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float32, "categorical_action_encoding": True, "frame_skip": 2}]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_any_structure_of_specs(accelerator, shape, options):
    answers, key = SHAPES[shape]
    simulator = type("Shaped", (Walk,), {name: lambda _, answer=answer: answer for name, answer in answers.items()})()
    env = DMControlWrapper(simulator, **options)
    check_env_specs(env)
    data = env.to(accelerator).rollout(6, break_when_any_done=False)
    assert key in data.keys(True)
    assert data["next", "terminated"].any()
    assert {spec.device for spec in env.specs.values(True)} == {accelerator}


def test_a_composer_env_meets_its_specs():
    check_env_specs(DMControlWrapper(slider(), dtype=torch.float32))
