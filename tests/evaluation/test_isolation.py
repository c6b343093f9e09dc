"""The policy, the random streams and the statistics of an evaluation, with the recorder and with the Evaluator."""

import contextlib
import random
import threading

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvCreator, SerialEnv, check_env_specs

from tests.evaluation.toys import NORMS, WAYS, evaluation, evaluator, linear, normalised, return_of
from tests.trainers.recorder.toys import Walk, make_trainer, recorder, transformed

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Support of VecNormV2", "ignore:Nested")
FIXES = "evaluator.evaluation", "recorder.evaluation"
DRAWS = {
    "rand": lambda: torch.rand(1),
    "randn_like": lambda: torch.randn_like(torch.ones(1)),
    "randint_like": lambda: torch.randint_like(torch.ones(1), 999),
    "gumbel_softmax": lambda: nn.functional.gumbel_softmax(torch.ones(2))[:1],
    "dropout": lambda: nn.functional.dropout(torch.arange(99.0), training=True).sum(0, keepdim=True),
    "beta": lambda: torch.distributions.Beta(torch.ones(1), torch.ones(1)).sample(),
    "trunc_normal": lambda: nn.init.trunc_normal_(torch.empty(1)),
}
OF_OTHERS = {
    "numpy": lambda: torch.tensor([np.random.rand()]).float(),
    "python": lambda: torch.tensor([random.random()]),
}


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.steps, self.last, self.log = nn.Parameter(torch.ones(1)), 0, torch.zeros(1), []

    def forward(self, observation):
        self.steps += 1
        self.log.append(self.steps)
        return self.last.add_(self.gain * self.steps / 100).clone()


@pytest.mark.fixes(*FIXES)
@pytest.mark.parametrize("way", WAYS)
def test_it_runs_the_policy_as_it_is_and_changes_none_of_it(way):
    network, env = Remembering(), transformed()
    with evaluation(way, env, TensorDictModule(network, ["observation"], ["action"])) as evaluate:

        def from_the_same_start():
            env.base_env.episodes = 0
            return evaluate()

        evaluate()
        returns = [from_the_same_start(), from_the_same_start()]
        assert (network.steps, network.last.item(), network.log) == (0, 0, [])
        network.steps = 10
        assert returns[0] == returns[1] < from_the_same_start()


class Expert(nn.Module):
    def __init__(self, world):
        super().__init__()
        self.world = world

    def forward(self, observation):
        return torch.tensor([self.world["steps"] / 10])


class Telling(Walk):
    def _step(self, tensordict):
        self.world["steps"] += 1
        return super()._step(tensordict).set("reward", tensordict["action"].clone())


@pytest.mark.parametrize("way", WAYS)
def test_a_policy_that_reads_the_simulation_sees_it_move(way):
    (env := Telling()).world = {"steps": 0}
    policy = TensorDictModule(Expert(env.world), ["observation"], ["action"])
    assert return_of(way, env, policy) == pytest.approx(0.6)


def test_what_closing_does_to_the_recorders_env_is_not_saved():
    class Closing(Walk):
        def close(self, **kwargs):
            self.seed = None

    trainer, hook = make_trainer(linear()), recorder(Closing(), linear())
    hook.register(trainer)
    trainer.train()
    (resumed := recorder(Closing(), linear())).load_state_dict(hook.state_dict())
    assert (resumed.environment.seed, resumed.environment.episodes) == (0, hook.environment.episodes)


@contextlib.contextmanager
def idle_thread():
    stop = threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def streams():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


class Flat(Walk):
    def _step(self, tensordict):
        return super()._step(tensordict).set("reward", tensordict["action"].clone())


def drawing(draw):
    return TensorDictModule(draw, [], ["action"])


@pytest.mark.parametrize("way", ["recorder", "per_env"])
@pytest.mark.parametrize("beside", [contextlib.nullcontext, idle_thread])
@pytest.mark.parametrize("name", ["rand", "gumbel_softmax", *OF_OTHERS])
def test_each_evaluation_draws_anew_and_training_does_not_notice(way, beside, name):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    with beside(), evaluation(way, Flat(), drawing((DRAWS | OF_OTHERS)[name])) as evaluate:
        before = streams()
        returns = [evaluate() for _ in range(3)]
        assert streams() == before
    assert len(set(returns)) == 3


@pytest.mark.parametrize("name", DRAWS)
def test_the_background_draws_what_a_blocking_evaluation_does_whichever_operator_draws(name):
    with evaluator(Flat(), drawing(DRAWS[name])) as made, evaluator(Flat(), drawing(DRAWS[name])) as blocking:
        before = streams()
        returns = [made.trigger_eval() and made.wait(30)["eval/reward"] for _ in range(2)]
        assert streams() == before
        assert returns == [blocking.evaluate()["eval/reward"] for _ in range(2)]


@pytest.mark.parametrize("way", WAYS)
def test_seeding_again_repeats_an_evaluation(way):
    with evaluation(way, Flat(), drawing(lambda: DRAWS["rand"]() + OF_OTHERS["numpy"]())) as evaluate:
        evaluate()
        returns = [(torch.manual_seed(1), np.random.seed(1), evaluate())[2] for _ in range(2)]
    assert returns[0] == returns[1]


def test_an_env_that_seeds_torch_in_the_background_leaves_trainings_stream_alone():
    with evaluator(Flat(), drawing(lambda: torch.manual_seed(7) and torch.rand(1))) as made:
        before = streams()
        assert made.trigger_eval() and made.wait(30)["eval/reward"] == pytest.approx(
            4 * torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
        )
    assert streams() == before


def test_a_resumed_recorder_and_evaluator_go_on_with_their_streams():
    policy = drawing(lambda: DRAWS["rand"]() + OF_OTHERS["numpy"]())
    first, second = recorder(Flat(), policy), recorder(Flat(), policy)
    first(None)
    second.load_state_dict(first.state_dict())
    assert second(None)["r_evaluation"] == first(None)["r_evaluation"]
    with evaluator(Flat(), policy) as first, evaluator(Flat, policy_factory=lambda _: policy) as second:
        first.evaluate()
        second.load_state_dict(first.state_dict())
        assert second.evaluate()["eval/reward"] == first.evaluate()["eval/reward"]


def test_a_later_evaluation_does_not_take_back_what_the_env_shares_with_training():
    def sharing():
        (env := Walk()).opponent = nn.Linear(1, 1).requires_grad_(False)
        env.opponent.bias.zero_(), env.opponent.weight.zero_()
        return env

    with evaluator(saved := sharing(), linear()) as first, evaluator(env := sharing(), linear()) as second:
        first.evaluate()
        saved.opponent.bias += 1
        second.load_state_dict(first.state_dict())
        env.opponent.bias += 1
        assert second.evaluate()["eval/reward"] == first.evaluate()["eval/reward"]
    assert env.opponent.bias == 2


def checked(norm):
    check_env_specs(env := normalised(norm))
    env.reset()
    return env


LOOKED_AT = {
    "checked": checked,
    "from a creator": lambda norm: EnvCreator(lambda: normalised(norm))(),
    "checked in workers": lambda norm: (env := SerialEnv(2, lambda: normalised(norm))).check_env_specs() or env,
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("how", LOOKED_AT)
def test_looking_at_an_env_gives_a_normaliser_no_statistics_and_one_step_does(norm, how):
    env = LOOKED_AT[how](norm)
    with pytest.warns(UserWarning, match="has no statistics"):
        return_of("recorder", env, linear())
    env.rollout(1)
    with pytest.raises(pytest.fail.Exception), pytest.warns(UserWarning, match="has no statistics"):
        return_of("recorder", env, linear())


def test_hydra_never_replaces_a_policy_whose_weights_the_script_has_set():
    from hydra.utils import instantiate

    def registered(sets_weights):
        layers = {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "torch.nn.Linear", "_args_": [1, 1]}]}
        policy = {
            "_target_": "tensordict.nn.TensorDictModule",
            "_args_": [layers, ["observation"], ["action"]],
            "_convert_": "all",
        }
        options = {"record_interval": 1, "record_frames": 4, "policy_exploration": policy}
        hook = instantiate(
            {
                "_target_": "torchrl.trainers.LogValidationReward",
                **options,
                "environment": {"_target_": f"{Walk.__module__}.Walk"},
            }
        )
        if sets_weights:
            hook.policy_exploration.module[0].bias.data.fill_(1)
        hook.register(make_trainer(learner := linear()))
        return hook.policy_exploration is learner

    assert (registered(False), registered(True)) == (True, False)
