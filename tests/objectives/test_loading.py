import copy
import io

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import ClipPPOLoss, DQNLoss, DTLoss, IQLLoss, SACLoss, TD3Loss, ValueEstimators

from tests.objectives import zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def used(name):
    loss = zoo.factory(name)()
    loss(zoo.batch_for(name))
    return loss


def saved(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_holds(loss, state):
    torch.testing.assert_close(dict(loss.state_dict()), dict(state), rtol=0, atol=0, check_device=False)


def dqn(net):
    return DQNLoss(zoo.greedy(net), action_space="one-hot")


@pytest.mark.fixes("losses.load", raises=RuntimeError, match="Unexpected key")
@pytest.mark.parametrize("name", ["DQNLoss", "REDQLoss", "CQLLoss", "TQCLoss"])
def test_a_fresh_loss_in_a_parent_loads_a_used_ones_checkpoint(name, accelerator):
    state = saved(nn.ModuleDict({"loss": used(name)}))
    parent = nn.ModuleDict({"loss": zoo.factory(name)()}).to(accelerator)
    parent.load_state_dict(state)
    assert_holds(parent, state)


@pytest.mark.fixes("losses.load", raises=RuntimeError, match="Missing key")
def test_a_checkpoint_from_before_the_first_forward_pass_leaves_gamma_alone():
    loss = zoo.factory("REDQLoss")()
    state = saved(loss)
    loss.make_value_estimator(gamma=0.5)
    loss(zoo.batch_for("REDQLoss"))
    loss.load_state_dict(state)
    assert (loss.value_estimator.gamma, loss.target_entropy) == (0.5, -zoo.ACT)


@pytest.mark.fixes("losses.load", raises=RuntimeError, match="more than one element")
@pytest.mark.parametrize("name", ["SACLoss", "TD3Loss"])
def test_an_ensemble_with_a_shared_trunk_loads(name):
    state, loss = saved(used(name)), used(name)
    loss.load_state_dict(state)
    assert_holds(loss, state)


@pytest.mark.parametrize("assign", [False, True])
def test_a_trunk_that_only_the_critics_share_loads(assign):
    def make():
        trunk = zoo.trunk()
        return trunk, TD3Loss(zoo.actor(), [zoo.critic(trunk), zoo.critic(trunk)], bounds=(-1, 1))

    (source_trunk, source), (trunk, loss) = make(), make()
    loss.load_state_dict(saved(source), assign=assign)
    assert_holds(loss, source.state_dict())
    assert torch.equal(trunk.module[0].weight, source_trunk.module[0].weight)


@pytest.mark.fixes("losses.load")
def test_assign_keeps_the_actor_and_the_optimizer_on_the_new_weights(accelerator):
    actor = zoo.actor()
    loss, state = DTLoss(actor), DTLoss(zoo.actor()).to(accelerator).state_dict()
    optimizer = torch.optim.SGD(loss.parameters())
    loss.load_state_dict(state, assign=True)
    weight = loss.actor_network_params["module", "0", "weight"]
    assert actor.module[0].weight is weight is optimizer.param_groups[0]["params"][0]
    assert weight.data_ptr() == state["actor_network_params.module.0.weight"].data_ptr()


@pytest.mark.parametrize("assign", [False, True])
def test_the_critic_that_an_ensemble_was_built_from_has_values_after_the_meta_device(assign, accelerator):
    critic = zoo.critic()
    loss = SACLoss(zoo.policy(), critic).to("meta")
    state = SACLoss(zoo.policy(), zoo.critic()).to(accelerator).state_dict()
    (loss if assign else loss.to_empty(device=accelerator)).load_state_dict(state, assign=assign)
    assert torch.equal(critic.module[0].weight, state["qvalue_network_params.module.0.weight"][0])


@pytest.mark.fixes("losses.load", raises=(RuntimeError, ValueError))
@pytest.mark.parametrize("network_has_run", [False, True])
def test_lazy_layers_take_their_shapes_from_the_checkpoint(network_has_run, accelerator):
    state, loss = saved(dqn(nn.Linear(zoo.OBS, zoo.ACT))), dqn(nn.LazyLinear(zoo.ACT, device=accelerator))
    if network_has_run:
        loss.value_network(zoo.batch_for("DQNLoss").to(accelerator))
    loss.load_state_dict(state)
    loss(zoo.batch_for("DQNLoss").to(accelerator))
    assert all(torch.equal(loss.state_dict()[key].cpu(), value) for key, value in state.items())


@pytest.mark.fixes("losses.load", raises=ValueError, match="uninitialized parameter")
@pytest.mark.parametrize("assign", [False, True])
def test_a_lazy_loss_is_saved_and_loaded_before_it_has_run(assign):
    state, loss = saved(dqn(nn.LazyLinear(zoo.ACT))), dqn(nn.LazyLinear(zoo.ACT))
    loss.load_state_dict(state, assign=assign)
    before = loss(zoo.batch_for("DQNLoss"))["loss"]
    with pytest.warns(UserWarning, match="before its lazy layer"):
        loss.load_state_dict(state, assign=assign)
    assert loss(zoo.batch_for("DQNLoss"))["loss"] == before


@pytest.mark.fixes("losses.load")
def test_the_target_of_a_lazy_network_that_has_run_is_saved():
    loss = dqn(nn.LazyLinear(zoo.ACT))
    loss.value_network(zoo.batch_for("DQNLoss"))
    assert loss.state_dict()["target_value_network_params.module.0.module.weight"].shape == (zoo.ACT, zoo.OBS)


@pytest.mark.parametrize("kind", ["shared trunk", "list of critics"])
def test_lazy_layers_load_where_networks_are_shared_or_stacked(kind):
    def make(layer):
        if kind == "shared trunk":
            trunk = TensorDictModule(layer(zoo.OBS), ["observation"], ["hidden"])
            return ClipPPOLoss(zoo.policy(trunk), zoo.value(trunk), separate_losses=True)
        trunks = [TensorDictModule(layer(zoo.OBS), ["observation"], ["hidden"]) for _ in range(2)]
        return SACLoss(zoo.policy(), [zoo.critic(trunk) for trunk in trunks], delay_qvalue=False)

    source, loss = make(lambda size: nn.Linear(zoo.OBS, size)), make(nn.LazyLinear)
    loss.load_state_dict(saved(source))
    outputs = []
    for each in (source, loss):
        torch.manual_seed(0)
        outputs.append(each(zoo.batch_for("SACLoss")).to_dict())
    torch.testing.assert_close(*outputs)


def _spoil(state, how):
    key = "qvalue_network_params.module.1.module.0.bias"
    if how == "missing":
        del state[key]
    elif how == "unexpected":
        key += "es"
        state[key] = torch.zeros(1)
    elif how == "not a tensor":
        state[key] = "text"
    elif how == "other estimator":
        key = "_value_estimator.lmbda"
        state[key] = torch.tensor(0.9)
    elif how == "unshared trunk":
        key = "qvalue_network_params.module.0.module.0.weight"
        state[key] = torch.rand(state[key].shape)
    else:
        state[key] = torch.zeros(7 if how == "size" else ())
    return key


@pytest.mark.parametrize(
    "how", ["missing", "unexpected", "size", "broadcast", "not a tensor", "other estimator", "unshared trunk"]
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_that_does_not_fit_names_the_key_and_changes_nothing(how, assign):
    state, loss = saved(used("SACLoss")), zoo.factory("SACLoss")()
    key, before = _spoil(state, how), copy.deepcopy(loss.state_dict())
    with pytest.raises(RuntimeError, match=key):
        loss.load_state_dict(state, assign=assign)
    assert_holds(loss, before)
    with pytest.raises(RuntimeError, match=f"0.{key}"):
        nn.ModuleList([loss]).load_state_dict({f"0.{name}": value for name, value in state.items()}, assign=assign)


def test_an_estimator_that_the_loss_cannot_have_is_named():
    loss = DTLoss(zoo.actor())
    with pytest.raises(RuntimeError, match=r"_value_estimator\.gamma"):
        loss.load_state_dict({**loss.state_dict(), "_value_estimator.gamma": torch.tensor(0.9)})


def test_a_load_that_is_not_strict_reports_keys_as_torch_does():
    loss = dqn(nn.LazyLinear(zoo.ACT))
    keys = list(loss.state_dict())
    result = loss.load_state_dict({"other": torch.zeros(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (keys, ["other"])


def test_hooks_that_reshape_entries_run_first():
    loss, source = (IQLLoss(zoo.policy(), zoo.critic(), zoo.value(), num_qvalue_nets=1) for _ in range(2))
    loss.load_state_dict({key: value[None] if "qvalue" in key else value for key, value in source.state_dict().items()})
    assert_holds(loss, source.state_dict())


def test_the_checkpoint_is_not_changed():
    state, loss = saved(zoo.factory("SACLoss")()), used("SACLoss")
    before = dict(state)
    loss.make_value_estimator(ValueEstimators.TDLambda)
    loss.load_state_dict(state)
    assert state.keys() == before.keys() and all(state[key] is before[key] for key in state)


@pytest.mark.parametrize("name", ["CrossQLoss", "DDPGLoss", "MAPPOLoss"])
def test_checkpoints_load_in_both_directions(name):
    ours = saved(used(name).double().float())
    with stock_torchrl():
        theirs, loss = saved(used(name)), zoo.factory(name)()
        loss.load_state_dict(ours)
        assert_holds(loss, ours)
    loss.load_state_dict(theirs)
    assert_holds(loss, theirs)
