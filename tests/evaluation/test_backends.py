"""The state of the process backend, and what an evaluation in the background shares with its caller."""

import threading

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import EnvCreator, GymEnv, SerialEnv, StepCounter, Transform, TransformedEnv

from tests.evaluation.toys import evaluator, forking, linear, normalised
from tests.trainers.recorder.toys import Walk, recorder, transformed


class Noisy(Walk):
    def _step(self, tensordict):
        outcome = super()._step(tensordict)
        return outcome.set("reward", torch.rand(1, device=self.device))


def pendulum():
    (env := GymEnv("Pendulum-v1")).set_seed(0)
    return env


def acting(action, width=3):
    layer = torch.nn.Linear(width, 1).requires_grad_(False)
    layer.weight.zero_(), layer.bias.fill_(action)
    return TensorDictModule(layer, ["observation"], ["action"])


def in_a_process(env, width=1):
    return evaluator(env, policy_factory=lambda _=None: acting(0.0, width), backend="process", frames_per_batch=6)


@pytest.mark.fixes("evaluator.state")
@pytest.mark.parametrize("weights", [None, acting(0.25)], ids=["goes on", "resets"])
def test_a_process_goes_on_with_the_unbroken_runs_episodes(weights):
    with forking(), in_a_process(pendulum, 3) as first, in_a_process(pendulum, 3) as second:
        first.evaluate(weights)
        second.load_state_dict(first.state_dict())
        expected, resumed = ([made.evaluate(weights)["eval/reward"] for _ in range(2)] for made in (first, second))
    assert resumed == expected


def test_its_load_leaves_the_statistics_that_it_shares_with_training():
    creator = EnvCreator(normalised)
    (training := creator()).rollout(12, break_when_any_done=False)
    with forking(), in_a_process(creator) as made:
        made.evaluate()
        state = made.state_dict()
        training.rollout(12, break_when_any_done=False)
        before = training.transform[-1]._loc.clone()
        made.load_state_dict(state)
        made.evaluate()
    assert (training.transform[-1]._loc == before).all()


@pytest.mark.fixes("evaluator.evaluation")
def test_the_background_leaves_the_stream_of_a_device_where_it_is(accelerator):
    backend = torch.get_device_module(accelerator)
    with evaluator(Noisy(accelerator), linear().to(accelerator), episode_sampling="per_env") as made:
        before = backend.get_rng_state(accelerator)
        returns = {made.trigger_eval() and made.wait(30)["eval/reward"] for _ in range(2)}
    assert len(returns) == 2
    assert torch.equal(backend.get_rng_state(accelerator), before)


def test_a_request_that_has_left_the_queue_keeps_its_weights():
    policy, taken, go_on = linear(0.0, 0.25), threading.Event(), threading.Event()
    options = {"busy_policy": "queue", "metrics_fn": lambda steps: {"action": steps["action"].flatten()[0].item()}}
    with evaluator(Walk(), policy, **options) as made:
        submit, run = made._backend.submit, made._backend._run_eval
        made._backend.submit = lambda *request: (taken.set(), go_on.wait(30), submit(*request))
        actions = []
        made._backend._run_eval = lambda weights: actions.append((result := run(weights))["custom/action"]) or result
        made.trigger_eval()
        taken.wait(30)
        policy.module[0].bias.data.fill_(0.5)
        made.trigger_eval()
        go_on.set()
        made.wait(30)
    assert actions[0] == 0.25


class Unsaveable(Transform):
    def _call(self, step):
        return step

    def _reset(self, _, step):
        return step

    def get_extra_state(self):
        raise OSError("the sensor is busy")


def test_an_inner_transform_that_stock_never_asks_does_not_break_a_save():
    def make():
        return TransformedEnv(SerialEnv(1, lambda: transformed(Unsaveable())), StepCounter())

    for owner, entry in ((Collector(make(), linear(), frames_per_batch=2), "frames"), (recorder(make()), "_count")):
        with pytest.warns(UserWarning, match="the sensor is busy"):
            assert owner.state_dict()[entry] == 0
