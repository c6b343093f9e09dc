import pickle

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.objectives import (
    ClipPPOLoss,
    DDPGLoss,
    DQNLoss,
    DreamerActorLoss,
    LossModule,
    QMixerLoss,
    SACLoss,
    TD3Loss,
)

from tests.objectives import zoo
from torchrl_devicefix.testing.loss_trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater", "ignore::FutureWarning", "ignore:The name")


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_every_loss_is_built_on_meta_and_brought_back(name):
    source = Trial(zoo.factory(name), zoo.batch_for(name))
    with torch.device("meta"):
        trial = Trial(zoo.factory(name), source.batch)
    assert all(weight.is_meta for weight in trial.loss.parameters())
    trial.to_empty(torch.device("cpu")).load(source)
    # These two losses borrow networks, which have checkpoints of their own.
    for path in ("value_model", "actor_loss.continuation_model") if "Dreamer" in name else ():
        owner, _, role = path.rpartition(".")
        if hasattr(source.loss, path.partition(".")[0]):
            ours, theirs = (getattr(each.loss.get_submodule(owner), role) for each in (trial, source))
            ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(trial.forward(), source.forward())


@pytest.mark.fixes("losses.meta", raises=RuntimeError, match="meta")
@pytest.mark.parametrize(
    "build",
    [
        lambda: TD3Loss(zoo.actor().to("meta"), zoo.critic().to("meta"), bounds=(-1, 1)),
        lambda: ClipPPOLoss(zoo.policy().to("meta"), zoo.value().to("meta")),
    ],
)
def test_a_loss_is_built_from_meta_networks(build):
    assert all(tensor.is_meta for tensor in build().state_dict().values())


def test_arguments_are_still_read_and_checked_on_meta():
    with torch.device("meta"):
        assert not ClipPPOLoss(zoo.policy(), zoo.value(), critic_coeff=-1.0)._has_critic
        assert ClipPPOLoss(zoo.policy(), zoo.value(), critic_coeff=0.5)._has_critic
        with pytest.raises(ValueError, match="bound"):
            TD3Loss(zoo.actor(), zoo.critic(), bounds=(1, -1))


@pytest.mark.fixes("losses.meta", raises=ValueError, match="uninitialized")
def test_the_meta_copy_keeps_the_kind_of_each_tensor():
    weight, buffer, lazy = map(
        LossModule._make_meta_params, (nn.Parameter(torch.ones(2)), torch.ones(2), nn.UninitializedParameter())
    )
    assert all(tensor.is_meta and not tensor.requires_grad for tensor in (weight, buffer, lazy))
    assert [isinstance(tensor, nn.Parameter) for tensor in (weight, buffer, lazy)] == [True, False, True]
    assert is_lazy(lazy)


@pytest.mark.fixes("losses.meta", raises=ValueError, match="uninitialized")
def test_losses_with_a_meta_copy_accept_lazy_layers():
    actor = TensorDictModule(nn.LazyLinear(zoo.ACT), ["observation"], ["action"])
    assert DDPGLoss(actor, zoo.critic(), delay_actor=False)(zoo.batch_for("DDPGLoss"))["loss_value"].isfinite()
    mixer = TensorDictModule(nn.LazyLinear(1), ["chosen_action_value"], ["chosen_action_value"])
    assert any(map(is_lazy, QMixerLoss(zoo.greedy(), mixer, action_space="one-hot").parameters()))


@pytest.mark.fixes("losses.meta", raises=(AssertionError, pytest.fail.Exception))
@pytest.mark.parametrize("entry", ["__call__", "forward", "actor_loss"])
def test_running_on_meta_says_what_to_do(entry):
    loss = SACLoss(zoo.policy(), zoo.critic()).to("meta")
    with pytest.raises(RuntimeError, match=r"log_alpha and .* meta device.*to_empty.*assign=True"):
        getattr(loss, entry)(zoo.batch_for("SACLoss"))


def test_a_loss_that_is_partly_on_meta_names_what_is():
    loss = zoo.factory("DDPGLoss")()
    state = {key: value for key, value in loss.state_dict().items() if not key.startswith("target_value")}
    loss.to("meta").load_state_dict(state, assign=True, strict=False)
    with pytest.raises(RuntimeError, match=r"target_value_network_params.*to_empty"):
        loss(zoo.batch_for("DDPGLoss"))


def test_a_meta_batch_still_gives_shapes():
    assert zoo.factory("DTLoss")().to("meta")(zoo.batch_for("DTLoss").to("meta"))["loss"].is_meta


@pytest.mark.fixes("losses.meta", raises=ValueError, match="uninitialized")
def test_lazy_buffers_get_targets_and_load(accelerator):
    def make():
        return DQNLoss(zoo.greedy(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(zoo.ACT))), action_space="one-hot")

    source, batch = make(), zoo.batch_for("DQNLoss")
    source(batch)
    loss = make().to("meta").to_empty(device=accelerator)
    loss.load_state_dict(source.state_dict())
    torch.testing.assert_close(loss(batch.to(accelerator))["loss"].cpu(), source(batch)["loss"])


@pytest.mark.parametrize("assign", [False, True])
def test_an_imagination_env_comes_back_from_meta(assign, accelerator):
    source, parts = (zoo.factory("DreamerActorLoss")() for _ in range(2))
    loss = DreamerActorLoss(parts.actor_model.to("meta"), parts.value_model, parts.model_based_env.to("meta"))
    with pytest.warns(UserWarning, match="Bounded spec"):
        (loss if assign else loss.to_empty(device=accelerator)).load_state_dict(
            source.to(accelerator).state_dict(), assign=assign
        )
    assert loss(zoo.batch_for("DreamerActorLoss").to(accelerator))[0]["loss_actor"].isfinite()


@pytest.mark.fixes("losses.meta", raises=ValueError, match="uninitialized")
def test_the_meta_copy_accepts_lazy_buffers():
    def normalised(outputs):
        return nn.Sequential(nn.LazyLinear(outputs), nn.LazyBatchNorm1d())

    loss = DDPGLoss(TensorDictModule(normalised(zoo.ACT), ["observation"], ["action"]), zoo.critic(), delay_actor=True)
    assert loss(zoo.batch_for("DDPGLoss"))["loss_value"].isfinite()
    mixer = TensorDictModule(normalised(1), ["chosen_action_value"], ["chosen_action_value"])
    loss = QMixerLoss(zoo.greedy(), mixer, action_space="one-hot")
    assert b"devicefix" not in pickle.dumps(loss)
    assert any(map(is_lazy, loss.mixer_network.buffers()))


@pytest.mark.fixes("losses.meta", raises=RuntimeError, match="meta")
def test_the_usual_gaussian_actor_is_built_under_meta():
    def make():
        net = nn.Sequential(nn.Linear(zoo.OBS, 2 * zoo.ACT), NormalParamExtractor())
        return SACLoss(zoo.stochastic(zoo.head(net, [], ["loc", "scale"])), zoo.critic())

    source = Trial(make, zoo.batch_for("SACLoss"))
    with torch.device("meta"):
        trial = Trial(make, source.batch)
    torch.testing.assert_close(trial.load(source, assign=True).forward(), source.forward(), rtol=0, atol=0)
