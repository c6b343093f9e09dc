"""check_transform and check_env find the faults that users write, and name them."""

import pytest
import torch
from torchrl.envs import CatFrames, GymEnv, SerialEnv, Transform, TransformedEnv

from tests.envs.transforms.envs import Ticker, ticker
from torchrl_devicefix.testing import ContractError, check_env, check_transform


class Centre(Transform):
    """Subtracts a running mean."""

    def __init__(self):
        super().__init__(["observation"], ["observation"])
        self.keep(torch.zeros(3))

    def keep(self, mean):
        self.register_buffer("mean", mean)

    def _apply_transform(self, value):
        self.mean = self.mean.lerp(value, 0.5)
        return value - self.mean


class NoBuffer(Centre):
    def keep(self, mean):
        self.mean = mean


class InPlace(Centre):
    def _apply_transform(self, value):
        return value - self.mean.lerp_(value, 0.5)


class Adopting(Centre):
    def _load_from_state_dict(self, state, prefix, *args):
        self.mean = state[f"{prefix}mean"]


class Counting(Centre):
    steps = 0

    def _apply_transform(self, value):
        self.steps += 1
        return value * self.steps


class WithDistribution(Centre):
    def keep(self, mean):
        self.noise = torch.distributions.Normal(mean, 1)

    def _apply_transform(self, value):
        return value + self.noise.sample()


def test_a_sound_transform_passes_and_no_random_number_is_used(accelerator):
    before = torch.get_rng_state()
    check_transform(Centre, device=accelerator)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("faulty", "scenario", "message"),
    [
        (NoBuffer, "move.used", r"RuntimeError at test_envs.py:\d+: .*\n    transform.mean is on cpu, not "),
        (NoBuffer, "load.resume", r"other values for rollout.*\n    transform.mean differs from the original's"),
        (InPlace, "copy.clone", "running the clone changed the original's transform.mean\n.*override it"),
        (Counting, "load.resume", "the resumed env gives other values"),
        (WithDistribution, "move.fresh", "\n    transform.noise.loc is on cpu"),
        (Adopting, "load.live", "transform.mean shares memory with the state dict"),
        (Adopting, "load.into_fresh", "transform.mean is on cpu"),
    ],
)
def test_a_fault_is_named(faulty, scenario, message, accelerator):
    with pytest.raises(ContractError, match=f"(?s)failed 1 of 1 scenarios.\n{scenario}:.*{message}"):
        check_transform(faulty, device=accelerator, only=scenario)


def test_a_transform_on_the_users_env(accelerator):
    def pixels():
        return Ticker(batch=(2,), frame=(1, 4, 4), dtype=torch.uint8, key="pixels", device=None)

    check_transform(lambda: CatFrames(2, -3, ["pixels"]), pixels, accelerator)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("CartPole-v1"),
        lambda: TransformedEnv(SerialEnv(2, Ticker), CatFrames(2, -1, ["observation"])),
        lambda: SerialEnv(2, lambda: ticker(Centre())),
    ],
    ids=["gym", "over a batch", "in a batch"],
)
def test_sound_envs_pass(make, accelerator):
    check_env(make, accelerator)


class Offset(Ticker):
    def __init__(self):
        super().__init__()
        self.offset = torch.ones(3)

    def _observe(self):
        return super()._observe().apply(lambda value: value + self.offset)


def test_an_envs_stray_tensor_is_named(accelerator):
    with pytest.raises(ContractError, match=r"move.fresh:\n.*\n    offset is on cpu"):
        check_env(Offset, accelerator, only="move")


def test_wrong_arguments(accelerator):
    instance = Centre()
    with pytest.raises(TypeError, match="must be a function"):
        check_transform(instance)
    with pytest.raises(ValueError, match="each time"):
        check_transform(lambda: instance)
    with pytest.raises(TypeError, match="returned a Centre"):
        check_env(Centre)
    with pytest.raises(ValueError, match="no scenario named 'moves'"):
        check_env(Ticker, only="moves")
    with pytest.raises(ValueError, match="on the CPU"):
        check_env(lambda: Ticker(device=accelerator), accelerator)
