"""Real steps of an env whose reward is penalised by the divergence from a reference model."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, TransformedEnv
from torchrl.envs.llm.transforms import KLRewardTransform, RetrieveLogProb

from tests.objectives.zoo import ROWS, STEPS, WORDS, LanguageModel, batch_for
from tests.stock import stock_torchrl
from torchrl_devicefix.envs.llm import kl

pytestmark = pytest.mark.filterwarnings("ignore:.*device.*deprecated")


class Dialogue(EnvBase):
    """Gives each token a reward of 1."""

    input_mode = "tokens"

    def __init__(self, device):
        super().__init__(device=device, batch_size=(ROWS,))
        self.observation_spec = Composite(turn=Unbounded((ROWS, 1)), shape=(ROWS,))
        self.action_spec = Categorical(WORDS, (ROWS, STEPS))
        self.reward_spec = Unbounded((ROWS, STEPS, 1))

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        return self.observation_spec.zero().update(self.full_done_spec.zero()).update(self.full_reward_spec.one())

    def _set_seed(self, seed):
        pass


def transform(transform_class=KLRewardTransform, model_on="cpu", **kwargs):
    torch.manual_seed(0)
    return transform_class(LanguageModel().to(model_on), coef=torch.tensor([0.1]), **kwargs)


def reward(penalty, device="cpu"):
    env = TransformedEnv(Dialogue(device), penalty)
    turn = batch_for("GRPOLoss").exclude("next")
    result = env.step(turn if device is None else turn.to(device))["next"]
    assert {leaf.device for leaf in result.values(True, True)} == {torch.empty(0, device=device).device}
    return result["reward"].detach().cpu()


def places(penalty):
    return {penalty.coef.device, penalty.ref_model.logits.weight.device, penalty.device or penalty.coef.device}


def assigned(device):
    penalty = transform(device="cpu").to("meta")
    penalty.load_state_dict(transform().to(device).state_dict(), assign=True)
    return penalty


def test_the_penalty_is_the_scaled_difference_of_log_probabilities():
    penalty, turn = transform(), batch_for("GRPOLoss")
    reference = penalty.ref_model(turn.copy())["log_probs", "full"]
    with stock_torchrl():
        expected = reward(transform())
    torch.testing.assert_close(expected, 1 - 0.1 * (turn["log_probs", "full"] - reference).unsqueeze(-1))
    assert torch.equal(reward(penalty), expected)


@pytest.mark.fixes("kl.move", raises=(AssertionError, RuntimeError))
@pytest.mark.parametrize(
    "place",
    [
        lambda device: transform(device=device),
        lambda device: transform(model_on=device),
        lambda device: transform(device=device).cpu(),
        lambda device: nn.ModuleList([transform(device="cpu")]).to(device)[0],
        assigned,
    ],
    ids=["argument", "model first", "cpu()", "parent", "assign"],
)
def test_model_coefficient_and_inputs_stay_together(place, accelerator):
    penalty = place(accelerator)
    assert len(places(penalty)) == 1
    torch.testing.assert_close(reward(penalty), reward(transform()))


@pytest.mark.parametrize("env_on", ["cpu", "the device", "no device"])
def test_a_step_returns_to_where_its_data_came_from(env_on, accelerator):
    device = {"cpu": "cpu", "the device": accelerator, "no device": None}[env_on]
    penalty = transform()
    env = TransformedEnv(Dialogue(device), penalty)
    penalty.ref_model.to("cpu" if device == accelerator else accelerator)
    turn = batch_for("GRPOLoss").exclude("next")
    result = env.step(turn if device is None else turn.to(device))["next", "reward"]
    torch.testing.assert_close(result, reward(transform()).to(device))


def test_a_cast_and_a_copy_keep_the_step(accelerator):
    penalty = copy.deepcopy(transform(device=accelerator).double())
    torch.testing.assert_close(reward(penalty, accelerator).float(), reward(transform()))


def test_the_drop_in_works_with_the_swap_off(accelerator):
    with stock_torchrl():
        penalty = transform(kl.KLRewardTransform, device=accelerator)
        torch.testing.assert_close(reward(penalty), reward(transform()))


@pytest.mark.fixes("kl.move", raises=RuntimeError, match="same device")
def test_retrieve_log_prob_follows_its_model(accelerator):
    model = LanguageModel()
    expected = model(batch_for("GRPOLoss"))["log_probs", "full"]
    retrieve = RetrieveLogProb(model, assistant_only=False, device=accelerator).cpu()
    turn = batch_for("GRPOLoss").set("next", TensorDict(batch_size=[ROWS]))
    torch.testing.assert_close(retrieve(turn)["next", "log_probs", "full"], expected)


@pytest.mark.fixes("kl.compose", raises=AttributeError)
def test_it_works_in_a_compose_with_and_without_an_env(accelerator):
    expected = reward(transform())
    torch.testing.assert_close(reward(Compose(transform()).to(accelerator)), expected)
    turn = batch_for("GRPOLoss").set(("next", "reward"), torch.ones(ROWS, STEPS, 1))
    torch.testing.assert_close(Compose(transform()).to(accelerator)(turn)["next", "reward"], expected)


@pytest.mark.fixes("kl.move", raises=(KeyError, RuntimeError))
@pytest.mark.parametrize("data_on", ["cpu", None])
def test_retrieve_log_prob_writes_into_its_input(data_on, accelerator):
    model = LanguageModel()
    expected = model(batch_for("GRPOLoss"))["log_probs", "full"]
    turn = batch_for("GRPOLoss").select("tokens")
    turn = turn if data_on is None else turn.to(data_on)
    result = RetrieveLogProb(model, assistant_only=False).to(accelerator)(turn)
    torch.testing.assert_close(turn["log_probs", "full"], expected)
    assert result is turn
