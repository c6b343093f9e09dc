"""What an Evaluator does to the policy, the env and the random streams of training."""

import copy
import math
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Evaluator
from torchrl.collectors.distributed._ray_eval_runtime import RayEvalRuntime
from torchrl.envs import ExplorationType, InitTracker, ParallelEnv, SerialEnv, TransformedEnv
from torchrl.modules import AdditiveGaussianModule, LSTMModule
from torchrl.record import VideoRecorder
from torchrl.record.loggers import CSVLogger
from torchrl.trainers import EvaluatorHook

from tests.evaluation.toys import NORMS, WAYS, evaluator, forking, linear, normalised, return_of
from tests.stock import stock_torchrl
from tests.trainers.recorder.test_evaluation import Filmed
from tests.trainers.recorder.toys import Walk, make_trainer
from torchrl_devicefix import copy_env_state

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The evaluation env's", "ignore:Nested")
FIX = "evaluator.evaluation"


class Same(Walk):
    """Every episode starts at 1. A constant action ``a`` returns 4 + 10 a."""

    def _reset(self, tensordict):
        self.episodes = 0
        return super()._reset(tensordict)


class Drawn(Walk):
    def _reset(self, tensordict):
        reset = super()._reset(tensordict)
        self.position = torch.rand(1) + torch.randn_like(self.position)
        return reset.set("observation", self.position)


def constant(action):
    return linear(0.0, action)


def action_of(result):
    return round((result["eval/reward"] - 4) / 10, 4)


def in_background(made, weights=None):
    made.trigger_eval(weights)
    return made.wait(30)


def blocking(made, weights=None):
    return made.evaluate(weights)


@pytest.mark.parametrize("sampling", ["first_done", "per_env"])
@pytest.mark.parametrize("run", [blocking, in_background])
def test_seeded_results_are_stocks(sampling, run):
    def results():
        torch.manual_seed(0)
        policy = TensorDictSequential(linear(), AdditiveGaussianModule(Walk().action_spec))
        options = {"episode_sampling": sampling, "exploration_type": ExplorationType.RANDOM, "num_trajectories": 2}
        with evaluator(Drawn(), policy, **options) as made:
            return [run(made)["eval/reward"] for _ in range(3)]

    with stock_torchrl():
        expected = results()
    assert results() == expected
    assert len(set(expected)) == 3


def test_seeding_again_gives_the_same_episodes():
    with evaluator(Drawn(), linear(), episode_sampling="per_env") as made:
        returns = [torch.manual_seed(1) and made.evaluate()["eval/reward"] for _ in range(2)]
    assert returns[0] == returns[1]


@pytest.mark.fixes(FIX)
@pytest.mark.parametrize("run", [blocking, in_background])
def test_trainings_random_stream_stays_where_it_is(run):
    with evaluator(Drawn, policy_factory=lambda env: linear()) as made:
        before = torch.get_rng_state()
        run(made), run(made)
        assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.fixes(FIX)
@pytest.mark.parametrize("run", [blocking, in_background])
@pytest.mark.parametrize("route", ["policy", "factory"])
def test_a_snapshot_leaves_the_policy_alone(run, route):
    policy = linear(0.0, 0.5, nn.Dropout().eval(), nn.Dropout())
    modes = [module.training for module in policy.modules()]
    snapshot = Evaluator.extract_weights(policy).apply(lambda weight: weight / 2)
    with evaluator(Same, **{"policy": policy} if route == "policy" else {"policy_factory": lambda _: policy}) as made:
        assert action_of(run(made, snapshot)) == 0.25
    assert policy.module[0].bias == 0.5
    assert [module.training for module in policy.modules()] == modes


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(["train", "snapshot", "current"]), st.integers(1, 9)), max_size=6))
def test_it_evaluates_the_weights_that_it_should(operations):
    policy, own = constant(0.0), 0.0
    with evaluator(Same(), policy) as made:
        for name, tenths in operations:
            if name == "train":
                own += tenths / 100
                policy.module[0].bias.data.fill_(own)
            elif name == "snapshot":
                loaded = tenths / 10
                assert action_of(made.evaluate(constant(loaded))) == loaded
            else:
                assert action_of(made.evaluate()) == pytest.approx(own)
            assert policy.module[0].bias.item() == pytest.approx(own)


def test_it_says_once_that_earlier_weights_do_not_stay():
    with evaluator(Same(), constant(0.5)) as made:
        made.evaluate(constant(0.25))
        with pytest.warns(UserWarning, match="not the weights that you passed before") as said:
            actions = [action_of(made.evaluate(weights)) for weights in (None, constant(0.25), None)]
    assert (actions, sum("passed before" in str(own.message) for own in said)) == ([0.5, 0.25, 0.5], 1)


class Gate(nn.Module):
    """Holds the evaluation at its next step, until the test lets it go."""

    def __init__(self):
        super().__init__()
        self.reached, self.open = threading.Event(), threading.Event()

    def forward(self, x):
        self.reached.set()
        assert self.open.wait(30)
        return x


@pytest.mark.fixes(FIX)
def test_training_goes_on_during_an_evaluation_and_a_queued_one_gets_the_weights_of_its_request():
    policy = linear(0.0, 0.1, gate := Gate())
    with evaluator(Same(), policy, busy_policy="queue", episode_sampling="per_env") as made:
        made.trigger_eval()
        assert gate.reached.wait(30)
        was_training = policy.training
        policy.module[0].bias.data.fill_(0.2)
        made.trigger_eval()
        policy.module[0].bias.data.fill_(0.3)
        gate.open.set()
        assert [action_of(made.wait(30)) for _ in range(2)] == [0.1, 0.2]
    assert was_training


class Indirect(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.layer, self.lock = constant(0.5).module[0], threading.Lock()
        layer, holder = self.layer, type("Holder", (), {})()
        holder.layer = layer
        self.call = {
            "method": layer.forward,
            "closure": lambda x: layer(x),
            "object": lambda x: holder.layer(x),
            "compiled": torch.compile(layer, backend="eager") if route == "compiled" else None,
        }[route]

    def forward(self, x):
        return self.call(x)


@pytest.mark.parametrize("route", ["method", "closure", "object", "compiled"])
def test_a_policy_that_calls_its_layers_by_a_detour(route):
    policy = TensorDictModule(Indirect(route), ["observation"], ["action"])
    policy.module.layer(torch.zeros(1)).backward()
    snapshot = Evaluator.extract_weights(policy).apply(lambda weight: weight / 2)
    with evaluator(Same(), policy) as made:
        made.trigger_eval(snapshot)
        assert policy.module.layer.bias == 0.5 and policy.training
        assert action_of(made.wait(30)) == 0.25
        assert action_of(made.evaluate()) == 0.5


def test_a_lazy_policy_takes_its_shape_once():
    policy = TensorDictModule(nn.LazyLinear(1), ["observation"], ["action"])
    with evaluator(Same(), policy) as made:
        made.evaluate()
        policy.module.weight.data.zero_(), policy.module.bias.data.fill_(0.5)
        assert action_of(made.evaluate()) == 0.5


@pytest.mark.parametrize("sampling", ["first_done", "per_env"])
def test_it_follows_a_policy_to_another_device(accelerator, sampling):
    policy = constant(0.5).to(accelerator)
    with evaluator(Same(), policy, episode_sampling=sampling) as made:
        assert [action_of(made.evaluate(weights)) for weights in (None, constant(0.25))] == [0.5, 0.25]


@pytest.mark.fixes(FIX, raises=(AssertionError, RuntimeError))
def test_weights_reach_the_collectors_copy_on_its_device(accelerator):
    with evaluator(Same(accelerator), constant(0.5), collector_kwargs={"device": accelerator}) as made:
        assert [action_of(made.evaluate(weights)) for weights in (None, constant(0.25))] == [0.5, 0.25]


@pytest.mark.fixes(FIX)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("place", ["inner", "serial", "parallel"])
def test_statistics_are_held_wherever_they_are(norm, place):
    make = lambda: normalised(norm)  # noqa: E731
    batched = {"serial": lambda: SerialEnv(1, make), "parallel": lambda: ParallelEnv(1, make, mp_start_method="fork")}
    holder = batched.get(place, make)()
    env = TransformedEnv(holder, auto_unwrap=False)
    env.rollout(4)
    before = copy.deepcopy(holder.state_dict())
    with evaluator(env, linear()) as made:
        made.evaluate()
        torch.testing.assert_close(holder.state_dict(), before, rtol=0, atol=0)


@pytest.mark.fixes(FIX, raises=pytest.fail.Exception, match="DID NOT WARN")
@pytest.mark.parametrize("norm", NORMS)
def test_a_normaliser_without_statistics_warns_and_later_ones_count(norm):
    training, env, prepared = (normalised(norm) for _ in range(3))
    training.rollout(12, break_when_any_done=False)
    copy_env_state(training, prepared)
    with evaluator(env, linear()) as made, evaluator(prepared, linear()) as reference:
        with pytest.warns(UserWarning, match=f"{norm}.*has no statistics"):
            first = made.evaluate()["eval/reward"]
        assert math.isfinite(first)
        reference.evaluate()
        copy_env_state(training, env)
        assert made.evaluate()["eval/reward"] == reference.evaluate()["eval/reward"]


@pytest.mark.fixes(FIX, "recorder.evaluation", raises=(AssertionError, KeyError))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has", ["tracker", "primer", "neither"])
@pytest.mark.parametrize("base", [Walk, lambda: SerialEnv(2, Walk)], ids=["plain", "serial"])
def test_a_recurrent_policy_keeps_its_memory(way, has, base):
    lstm = LSTMModule(input_size=1, hidden_size=1, in_key="observation", out_key="action")

    def env(*names):
        made = TransformedEnv(base())
        for name in set(names) - {"neither"}:
            made.append_transform(InitTracker() if name == "tracker" else lstm.make_tensordict_primer())
        return made

    assert return_of(way, env(has), lstm) == return_of(way, env("tracker", "primer"), lstm)


@pytest.mark.fixes(FIX)
@pytest.mark.parametrize("sampling", ["first_done", "per_env"])
def test_the_videos_of_workers_are_dumped(tmp_path, sampling):
    def make():
        video = VideoRecorder(CSVLogger("run", str(tmp_path), video_format="pt"), "video", skip=1)
        return TransformedEnv(Filmed(), video)

    with evaluator(SerialEnv(2, make), linear(), episode_sampling=sampling) as made:
        made.evaluate(step=7)
    assert sorted(file.name for file in tmp_path.rglob("*.pt")) == [f"video_worker{i}_7.pt" for i in range(2)]


class FailsOnce(Same):
    failures = 1

    def _step(self, tensordict):
        self.failures -= 1
        if self.failures == 0:
            raise ZeroDivisionError
        return super()._step(tensordict)


@pytest.mark.fixes("evaluator.errors", raises=pytest.fail.Exception, match="DID NOT RAISE")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_in_the_thread_is_raised_and_the_next_evaluation_runs(_on_stock, request):
    policy = constant(0.5)
    with evaluator(FailsOnce(), policy) as made:
        made.trigger_eval()
        with pytest.raises(ZeroDivisionError):
            made.wait(0.5 if request.node.get_closest_marker("on_stock") else 30)
        assert action_of(in_background(made)) == 0.5
    assert policy.training


def with_dropout(env=None):
    return linear(0.0, 0.5, nn.Dropout(1.0))


@pytest.mark.fixes(FIX)
def test_a_process_evaluates_in_eval_mode_and_reports_no_episode_of_earlier_weights():
    with forking(), evaluator(Same, policy_factory=with_dropout, backend="process", frames_per_batch=12) as made:
        actions = [action_of(made.evaluate(linear(0.0, bias, nn.Dropout()))) for bias in (0.5, 0.25)]
    assert actions == [0.5, 0.25]


@pytest.mark.fixes("evaluator.ray")
def test_the_runtime_of_a_ray_actor_evaluates_in_eval_mode():
    assert RayEvalRuntime(Same(), with_dropout()).eval(None, 4, ("next", "reward"), True, True)["reward"] == 9 / 4


class Resumable(Walk):
    def get_simulation_state(self):
        return {"episodes": self.episodes}

    def set_simulation_state(self, state):
        self.episodes = state["episodes"]


@pytest.mark.fixes("evaluator.state", "evaluator.hook")
@pytest.mark.parametrize("through_hook", [False, True])
def test_a_resumed_evaluator_goes_on_with_the_next_episodes(through_hook):
    with evaluator(Resumable(), linear()) as unbroken, evaluator(Resumable, policy_factory=lambda _: linear()) as later:
        source, target = (EvaluatorHook(one, every_frames=1) if through_hook else one for one in (unbroken, later))
        unbroken.evaluate()
        state = source.state_dict()
        target.load_state_dict(state)
        assert later.evaluate()["eval/reward"] == unbroken.evaluate()["eval/reward"]
        with stock_torchrl():
            target.load_state_dict(state)


def test_a_damaged_state_changes_nothing():
    with evaluator(Resumable(), linear()) as made:
        made.evaluate()
        state = made.state_dict()
        state["devicefix"]["data"] = state["devicefix"]["data"][:-1]
        with pytest.raises(ValueError, match="truncated or damaged"):
            made.load_state_dict({**state, "step_counter": 9})
        assert made.state_dict()["step_counter"] == 1


def test_a_trainer_collects_the_same_with_and_without_the_hook():
    def collected(evaluating):
        torch.manual_seed(0)
        policy = TensorDictSequential(linear(), AdditiveGaussianModule(Walk().action_spec))
        trainer, actions = make_trainer(policy, batches=8), []
        trainer.register_op("post_steps_log", lambda batch: actions.append(batch["action"]))
        if evaluating:
            made = Evaluator(Drawn(), policy, num_trajectories=2, max_steps=4)
            EvaluatorHook(made, every_frames=2, policy="loss_module", run_at_start=True).register(trainer)
        trainer.train()
        assert ("evaluation/reward" in trainer._log_dict) == evaluating
        return torch.cat(actions)

    assert torch.equal(collected(True), collected(False))
