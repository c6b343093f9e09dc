"""Every loss trains the weights that it should and moves its targets, whatever layers its networks have."""

import functools

import pytest
import torch
from torchrl.objectives import SoftUpdate

from tests.objectives import layers, zoo
from tests.stock import stock_torchrl
from torchrl_devicefix.testing.loss_learning import gradient_faults, target_faults
from torchrl_devicefix.testing.loss_trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore")
KINDS = ["batch norm", "noisy", "recurrent", "lazy", "frozen"]
# torchrl raises for an unshaped lazy layer in an ensemble, in a trunk kept apart, or in what it freezes or copies.
ENSEMBLES = ("CQL", "CrossQ", "DiscreteIQL", "DiscreteSAC", "DoubleREDQ", "FQL", "IQL", "REDQ", "SAC", "TD3", "TQC")
ENSEMBLES += ("TransitiveQ",)
NEED_SHAPES = (*ENSEMBLES, "A2CLoss/vtrace", "ClipPPO", "DreamerActor", "DreamerV3Actor", "DreamerV3Loss", "RND")


def takes_lazy_layers(name):
    return not name.startswith(NEED_SHAPES) and not name.endswith("apart") and name != "DDPGLoss"


def faults(name, layer, dtype):
    trial = Trial(functools.partial(layers.build, name, layer), zoo.batch_for(name)).to(dtype)
    trial.updaters = [SoftUpdate(updater.loss_module, tau=0.5) for updater in trial.updaters]  # torchrl's own class
    found = gradient_faults(trial)
    gradients = [weight.grad for weight in trial.loss.parameters() if weight.grad is not None]
    assert name == "ExponentialQuadraticCost" or any(gradient.any() for gradient in gradients), name
    return [f"{name}: {fault}" for fault in found + target_faults(trial)]


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_reach_the_trained_weights_and_targets_converge(kind):
    chosen = [one for one in layers.combinations(KINDS, 3) if one[1] == kind]
    chosen = [one for one in chosen if kind != "lazy" or takes_lazy_layers(one[0])]
    assert chosen
    assert [fault for one in chosen for fault in faults(*one)] == []


@pytest.mark.fixes("losses.noise", match="sigma gets no gradient")
@pytest.mark.parametrize("name", ["DQNLoss", "TD3BCLoss", "PPOLoss"])
def test_noise_scales_train(name):
    assert not faults(name, "noisy", torch.float32)


@pytest.mark.fixes("losses.frozen", match="was frozen")
@pytest.mark.parametrize("name", ["SACLoss/shared", "REDQLoss", "DreamerActorLoss"])
def test_frozen_layers_stay_frozen(name):
    assert not faults(name, "frozen", torch.float32)


@pytest.mark.fixes("losses.shared_targets", match="does not follow")
@pytest.mark.parametrize("name", ["DDPGLoss/apart", "SACLoss/apart"])
def test_the_target_of_a_shared_trunk_converges(name):
    assert not faults(name, "plain", torch.float32)


@pytest.mark.fixes("losses.vmap", raises=RuntimeError, match="Batching rule|memory location")
@pytest.mark.parametrize(("name", "layer"), [("SACLoss", "recurrent"), ("TD3Loss", "batch renorm")])
def test_ensembles_take_layers_that_vmap_refuses(name, layer):
    assert not faults(name, layer, torch.float32)


@pytest.mark.skipif(not layers.FLOW_IS_TRACED, reason="needs torch 2.14")
def test_the_pair_that_is_left_out_does_not_run_on_stock():
    with stock_torchrl(), pytest.raises(Exception, match=r"(?i)scan|RNN"):
        layers.build("FQLLoss", "recurrent")(zoo.batch_for("FQLLoss"))
