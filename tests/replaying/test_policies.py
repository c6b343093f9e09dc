import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs, modules
from torchrl.collectors import Collector

import torchrl_devicefix
from tests.replaying.runs import bits, mlp, replays, without_replaying
from tests.stock import stock_torchrl
from torchrl_devicefix.replaying import calls

pytestmark = pytest.mark.filterwarnings("ignore")


def stochastic(env):
    net = torch.nn.Sequential(mlp(3, 2), modules.NormalParamExtractor())
    parts = TensorDictModule(net, ["observation"], ["loc", "scale"])
    options = {"distribution_class": modules.TanhNormal, "return_log_prob": True}
    return modules.ProbabilisticActor(parts, ["loc", "scale"], spec=env.action_spec, **options)


def greedy(env):
    actor = modules.QValueActor(mlp(4, 2), spec=env.action_spec)
    return TensorDictSequential(actor, modules.EGreedyModule(env.action_spec, annealing_num_steps=64, eps_end=0.0))


def noisy(env):
    actor = modules.Actor(mlp(3, 1), spec=env.action_spec)
    return TensorDictSequential(actor, modules.AdditiveGaussianModule(env.action_spec))


def recurrent(env):
    memory = modules.GRUModule(3, 4, in_key="observation", out_key="features")
    env.append_transform(memory.make_tensordict_primer())
    return TensorDictSequential(memory, TensorDictModule(mlp(4, 1), ["features"], ["action"]))


def categorical(env):
    logits = TensorDictModule(mlp(4, 2), ["observation"], ["logits"])
    return modules.ProbabilisticActor(logits, ["logits"], distribution_class=modules.OneHotCategorical)


POLICIES = {stochastic: "Pendulum-v1", noisy: "Pendulum-v1", recurrent: "Pendulum-v1"}
POLICIES |= {greedy: "CartPole-v1", categorical: "CartPole-v1"}


def collected(make, **options):
    torch.manual_seed(0)
    env = envs.TransformedEnv(envs.GymEnv(POLICIES[make]), envs.Compose(envs.InitTracker(), envs.StepCounter(7)))
    env.set_seed(0)
    policy, log = make(env).to(options.get("policy_device")), []
    collector = Collector(env, policy, frames_per_batch=16, total_frames=48, **options)
    for batch in collector:
        log += [(key, bits(leaf)) for key, leaf in batch.items(True, True)]
        with torch.no_grad():
            torch._foreach_mul_(list(policy.parameters()), 0.9)
        if make is greedy:
            policy[1].step(16)
        collector.update_policy_weights_()
    return log, collector._wrapped_policy


@pytest.mark.fixes("replaying.policies")
@pytest.mark.parametrize("make", POLICIES)
def test_a_collector_replays_its_policy_with_stocks_batches(make):
    ours, policy = collected(make)
    with stock_torchrl():
        assert ours == collected(make)[0]
    assert replays(policy) >= 25


def test_annealing_needs_no_new_recording():
    assert calls.history_of(collected(greedy)[1], "__call__").attempts == 2


def test_on_the_device(accelerator):
    ours, policy = collected(stochastic, policy_device=accelerator)
    with without_replaying():
        assert ours == collected(stochastic, policy_device=accelerator)[0]
    assert replays(policy) >= 25


@pytest.mark.parametrize(
    "options",
    [{}, {"auto_cast_to_device": True}, {"break_when_any_done": False}, {"callback": lambda env, step: None}],
    ids=lambda options: next(iter(options), "defaults"),
)
def test_a_rollout_follows_the_exploration_type_and_keeps_gradients(eager, options):
    def log():
        torch.manual_seed(0)
        (env := envs.GymEnv("Pendulum-v1")).set_seed(0)
        policy, seen = stochastic(env), []
        for kind in (envs.ExplorationType.RANDOM, envs.ExplorationType.DETERMINISTIC) * 2:
            with envs.set_exploration_type(kind):
                steps = env.rollout(8, policy, **options)
            steps["action_log_prob"].sum().backward()
            seen += map(bits, (steps["action"], *(weight.grad for weight in policy.parameters())))
        return seen, replays(policy)

    ours, count = log()
    with stock_torchrl():
        assert ours == log()[0]
    assert count >= 20


def test_a_plain_module_is_named():
    class Policy(torch.nn.Linear):
        def forward(self, observation):
            return super().forward(observation)

    next(iter(Collector(envs.GymEnv("Pendulum-v1"), Policy(3, 1), frames_per_batch=8)))
    assert "Policy" in next(row.detail for row in torchrl_devicefix.status() if row.name == "replaying.policies")
