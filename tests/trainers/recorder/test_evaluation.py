"""What the recorder evaluates, and on which envs and devices."""

import pickle

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Composite, Unbounded
from torchrl.envs import (
    EnvCreator,
    ExplorationType,
    InitTracker,
    ObservationNorm,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    VecNormV2,
)
from torchrl.modules import AdditiveGaussianModule, LSTMModule
from torchrl.record import VideoRecorder
from torchrl.record.loggers import CSVLogger
from torchrl.trainers import LogValidationReward

import torchrl_devicefix
from tests.stock import stock_torchrl
from tests.trainers.recorder.toys import Walk, make_policy, make_trainer, recorder, transformed
from torchrl_devicefix.diagnostics import count_transfers

KINDS = {
    "plain": Walk,
    "serial": lambda: SerialEnv(2, Walk),
    "creator": lambda: EnvCreator(Walk),
    "function": lambda: Walk,
}


@pytest.mark.parametrize("exploration", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
@pytest.mark.parametrize(
    "options",
    [
        {"record_frames": 8},
        {"record_frames": 3, "record_episodes": 2},
        {"record_frames": None, "record_episodes": 2},
        {"record_frames": 3, "frame_skip": 2},
    ],
)
@pytest.mark.parametrize("base", ["plain", "serial"])
def test_seeded_results_are_stocks(base, options, exploration):
    def evaluate():
        torch.manual_seed(0)
        env = TransformedEnv(KINDS[base]())
        policy = TensorDictSequential(make_policy(), AdditiveGaussianModule(env.action_spec))
        keys = [("next", "reward"), "action"]
        return recorder(env, policy, exploration_type=exploration, log_keys=keys, **options)(None)

    with stock_torchrl():
        expected = evaluate()
    torch.testing.assert_close(evaluate(), expected, rtol=0, atol=0)


@pytest.mark.fixes("recorder.evaluation", raises=(AttributeError, TypeError))
@pytest.mark.parametrize("kind", ["plain", "serial", "creator", "function"])
def test_any_kind_of_env(kind):
    still = TensorDictModule(torch.zeros_like, ["observation"], ["action"])
    result = recorder(KINDS[kind](), still, record_frames=4)(None)
    assert result["total_r_evaluation"] == 4


@pytest.mark.parametrize("env_place", [None, "cpu", "accelerator"])
@pytest.mark.parametrize("policy_place", ["cpu", "accelerator"])
@pytest.mark.parametrize("swap", [True, False], ids=["swap", "drop-in"])
def test_env_and_policy_on_any_devices(accelerator, env_place, policy_place, swap):
    places = {"accelerator": accelerator}
    policy = make_policy()
    expected = recorder(Walk(), policy)(None)["total_r_evaluation"]
    if not swap:
        torchrl_devicefix.unpatch()
    env, policy = Walk(places.get(env_place, env_place)), policy.to(places.get(policy_place, policy_place))
    result = recorder(env, policy, LogValidationReward if swap else torchrl_devicefix.Recorder)(None)
    torch.testing.assert_close(result["total_r_evaluation"].cpu(), expected)


@pytest.mark.fixes("recorder.evaluation", raises=RuntimeError, match="same device")
def test_a_policy_on_the_accelerator_with_an_env_without_a_device(accelerator):
    assert recorder(transformed(), make_policy().to(accelerator))(None)["r_evaluation"].isfinite()


@pytest.mark.fixes("recorder.deterministic")
def test_it_does_not_explore_by_default():
    env = transformed()
    still = TensorDictModule(torch.zeros_like, ["observation"], ["action"])
    policy = TensorDictSequential(still, AdditiveGaussianModule(env.action_spec))
    hook = LogValidationReward(
        record_interval=1, record_frames=3, environment=env, policy_exploration=policy, log_keys=["action"]
    )
    assert not hook(None)["action"].any()


def shifted(loc=0.0):
    return transformed(ObservationNorm(loc, 1.0, in_keys=["observation"]))


@pytest.mark.fixes("recorder.evaluation")
@pytest.mark.parametrize("batched", [SerialEnv, ParallelEnv])
def test_workers_keep_their_statistics_and_seeds(batched):
    workers = batched(1, shifted, **({"mp_start_method": "fork"} if batched is ParallelEnv else {}))
    workers.set_seed(10)
    workers.load_state_dict(shifted(100.0).state_dict())
    hook = recorder(TransformedEnv(workers), record_frames=1, log_keys=["observation"])
    try:
        assert [hook(None)["observation"].item() for _ in range(2)] == [111, 112]
    finally:
        workers.close(raise_if_closed=False)


@pytest.mark.fixes("recorder.evaluation")
@pytest.mark.parametrize("route", ["register", "register_op"])
def test_the_env_is_closed_once_when_training_ends(route):
    env, trainer, closings = transformed(), make_trainer(), []
    hook = recorder(env, record_interval=2)
    hook.register(trainer) if route == "register" else trainer.register_op("post_steps_log", hook)
    trainer.register_op("shutdown", lambda: closings.append(env.closings))
    trainer.train()
    assert (closings, env.closings) == ([0], 1)


def test_the_drop_in_closes_its_env_when_training_fails_with_the_swap_off():
    torchrl_devicefix.unpatch()
    env, trainer = Walk(), make_trainer()
    recorder(env, cls=torchrl_devicefix.Recorder).register(trainer)
    trainer.register_op("post_steps_log", lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert env.closings == 1


def test_statistics_outlive_the_end_of_training_and_saving_starts_no_workers():
    env, trainer = ParallelEnv(1, shifted, mp_start_method="fork"), make_trainer(batches=1)
    env.load_state_dict(shifted(100.0).state_dict())
    hook = recorder(env, record_frames=1, log_keys=["observation"])
    hook.register(trainer)
    trainer.train()
    assert hook.state_dict()["recorder_state_dict"]["worker0"]["transforms.0.loc"] == 100
    assert env.is_closed
    assert hook(None)["observation"].item() > 100
    env.close()


class Filmed(Walk):
    def __init__(self):
        super().__init__()
        self.observation_spec = self.observation_spec.clone().set("pixels", Unbounded((4, 4, 3), dtype=torch.uint8))

    def _reset(self, tensordict):
        return super()._reset(tensordict).set("pixels", torch.zeros(4, 4, 3, dtype=torch.uint8))

    def _step(self, tensordict):
        return super()._step(tensordict).set("pixels", torch.zeros(4, 4, 3, dtype=torch.uint8))


@pytest.mark.fixes("recorder.evaluation")
@pytest.mark.parametrize("place", ["inner", "serial", "parallel"])
def test_videos_are_dumped_wherever_they_are_recorded(tmp_path, place):
    def make():
        video = VideoRecorder(CSVLogger("run", str(tmp_path), video_format="pt"), "video", skip=1)
        return TransformedEnv(Filmed(), video)

    inner = {
        "inner": make,
        "serial": lambda: SerialEnv(2, make),
        "parallel": lambda: ParallelEnv(2, make, mp_start_method="fork"),
    }[place]()
    recorder(TransformedEnv(inner, auto_unwrap=False), suffix="eval")(None)
    inner.close(raise_if_closed=False)
    names = sorted(file.name for file in tmp_path.rglob("*.pt"))
    assert names == (["video_eval_0.pt"] if place == "inner" else [f"video_eval_worker{i}_0.pt" for i in range(2)])


def test_a_failed_evaluation_leaves_no_frames_for_the_next_video(tmp_path):
    def failing(tensordict):
        raise ArithmeticError

    env = TransformedEnv(Filmed(), VideoRecorder(CSVLogger("run", str(tmp_path), video_format="pt"), "video", skip=1))
    recorder(env)(None)
    with pytest.raises(ArithmeticError):
        recorder(env, failing)(None)
    recorder(env)(None)
    first, second = (torch.load(file) for file in tmp_path.rglob("*.pt"))
    assert first.shape == second.shape


def test_a_step_goes_up_to_the_policy_in_one_copy(sim):
    hook = recorder(transformed(), make_policy().to(sim), record_frames=4)
    with count_transfers() as transfers:
        hook(None)
    assert (transfers.uploads, transfers.downloads) == (4, 4)


@pytest.mark.parametrize(
    ("environment", "message"), [(None, "got None"), ("Pendulum-v1", "got a str"), (dict, "made a dict, not an env")]
)
def test_something_that_is_no_env_is_named(environment, message):
    with pytest.raises(TypeError, match=message):
        recorder(environment)(None)


def test_its_pickle_does_not_need_the_plugin():
    hook = recorder(transformed(), make_policy(), out_keys={("next", "reward"): "r"})
    hook(None)
    assert b"torchrl_devicefix" not in pickle.dumps(hook)


@pytest.mark.fixes("recorder.evaluation")
def test_a_batch_of_batches_logs_the_return_of_one_env():
    nested = TransformedEnv(SerialEnv(2, lambda: SerialEnv(2, Walk)))
    policy = TensorDictModule(torch.zeros_like, ["observation"], ["action"])
    result = recorder(nested, policy, record_frames=3)(None)
    assert result["total_r_evaluation"] == 3 * result["r_evaluation"]


class Team(Walk):
    """Its flags and rewards are nested, and there are none at the root."""

    def __init__(self):
        super().__init__()
        self.full_reward_spec = Composite(team=self.full_reward_spec.clone())
        self.full_done_spec = Composite(team=self.full_done_spec.clone())

    def _reset(self, tensordict):
        return super()._reset(tensordict).update(self.full_done_spec.zero())

    def _step(self, tensordict):
        step = super()._step(tensordict)
        if self.steps > 4:
            raise TimeoutError("stepped past the end of the episode")
        step["terminated"] = step["done"]
        return step.select("observation").set("team", step.exclude("observation"))


@pytest.mark.fixes("recorder.evaluation", raises=(TypeError, TimeoutError), match="NoneType|past the end")
@pytest.mark.parametrize(("length", "shape"), [({"record_frames": 8}, (2, 4)), ({"record_episodes": 1}, (1, 4))])
def test_an_env_whose_flags_and_rewards_are_nested(length, shape):
    env, reward = TransformedEnv(Team()), ("next", "team", "reward")
    assert recorder(env, log_keys=[reward], **{"record_frames": None, **length})(None)[reward].shape[:2] == shape
    with pytest.raises(KeyError, match=r"rollout lacks.*'next', 'team', 'reward'"):
        recorder(env)(None)
    with pytest.raises(ValueError, match="needs a root 'done'"):
        recorder(SerialEnv(2, Team), record_episodes=1)(None)


@pytest.mark.fixes("recorder.evaluation", raises=KeyError, match="is_init")
def test_a_recurrent_policy_on_an_env_without_its_transforms(accelerator):
    lstm = LSTMModule(input_size=1, hidden_size=1, in_key="observation", out_key="action", python_based=True)
    expected = recorder(transformed(InitTracker(), lstm.make_tensordict_primer()), lstm)(None)
    env = transformed()
    assert recorder(env, lstm)(None) == expected
    assert not len(env.transform)
    moved = recorder(transformed(), lstm.to(accelerator))(None)
    torch.testing.assert_close(moved["r_evaluation"], expected["r_evaluation"])


@pytest.mark.fixes("recorder.evaluation", raises=RuntimeError, match="same device")
def test_a_method_of_a_module_as_the_policy(accelerator):
    policy = make_policy(torch.nn.Dropout(1.0)).to(accelerator)
    assert recorder(transformed(), policy.forward, record_frames=4, log_keys=["action"])(None)["action"].all()


class Broken(Walk):
    def _step(self, tensordict):
        raise ZeroDivisionError


def test_the_death_of_a_worker_is_not_buried_under_errors_of_the_clean_up():
    env, trainer = ParallelEnv(2, [Walk, Broken], mp_start_method="fork"), make_trainer(batches=1)
    recorder(env).register(trainer)
    with pytest.raises(RuntimeError, match="worker 1") as caught:
        trainer.train()
    assert "rollout" in [entry.name for entry in caught.traceback]


def test_an_evaluation_after_training_has_the_collectors_last_statistics():
    training, env = (transformed(VecNormV2(["observation"])) for _ in range(2))
    trainer = make_trainer(env=training)
    hook = recorder(env, record_interval=3, statistics_from=trainer.collector)
    hook.register(trainer)
    trainer.train()
    assert hook(None)["r_evaluation"].isfinite()
    assert env.transform[0].loc["observation"] == training.transform[0].loc["observation"]


@pytest.mark.fixes("recorder.whole_episodes")
@pytest.mark.parametrize("base", ["plain", "serial"])
def test_a_cut_off_episode_is_left_out_of_the_return(base):
    def logs(frames):
        env = TransformedEnv(KINDS[base]())
        return recorder(env, policy, record_frames=frames, out_keys={("next", "reward"): "r"})(None)

    policy = make_policy()
    cut, whole = logs(9), logs(8)
    assert cut.keys() == {"r", "total_r", "log_pbar"}
    assert cut["total_r"] == whole["total_r"]
    assert cut["r"] != whole["r"]
