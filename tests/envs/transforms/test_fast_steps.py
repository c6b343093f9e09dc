"""tests/envs/stepping compares these steps with stock's on generated envs."""

import pytest
from torchrl import envs

from tests.envs.stepping.programs import LOOPS, assert_as_stock, functions_called, warmed_up

pytestmark = pytest.mark.filterwarnings("ignore:This class is to be deprecated")


def pendulum(*transforms):
    (env := envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.Compose(*transforms))).set_seed(0)
    return env


@pytest.mark.fixes("transforms.fast_steps")
@pytest.mark.parametrize(
    "make", [envs.StepCounter, lambda: envs.StepCounter(9), envs.RewardSum, envs.InitTracker, envs.VecNorm]
)
def test_no_key_is_looked_up(make):
    assert not {"truncated_keys", "_nested_keys"} & functions_called(warmed_up(pendulum(make())))


def test_settings_that_change_between_steps_take_effect():
    def program(_):
        env = pendulum(norm := envs.VecNorm(), counter := envs.StepCounter())
        steps = LOOPS["step_and_maybe_reset"](env)
        norm.decay, norm.eps, counter.max_steps = 0.5, 0.1, 2
        steps += LOOPS["step_and_maybe_reset"](env)
        norm.freeze()
        return [*steps, *LOOPS["step_and_maybe_reset"](env), norm._td]

    assert_as_stock(program)
