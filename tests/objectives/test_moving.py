import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import DDPGLoss, DQNLoss, DreamerActorLoss, DTLoss, LossModule, SACLoss, TD3Loss

from tests.objectives import zoo
from tests.stock import stock_torchrl
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.objectives.ties import broken_ties

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
TRUNK = ("module", "0", "module", "0", "weight")


def shared_td3():
    trunk = zoo.trunk()
    return trunk, TD3Loss(zoo.actor(trunk), zoo.critic(trunk), bounds=(-1, 1), separate_losses=True)


def critics_follow(trunk, loss):
    trunk.module[0].weight.data.fill_(0.5)
    return bool((loss.qvalue_network_params[TRUNK] == 0.5).all())


@pytest.mark.fixes("losses.move")
@pytest.mark.parametrize("first", ["loss", "actor"])
def test_critics_keep_sharing_the_trunk(accelerator, first):
    trunk, loss = shared_td3()
    (loss.actor_network if first == "actor" else loss).to(accelerator)
    assert critics_follow(trunk, loss.to(accelerator))


@pytest.mark.fixes("losses.move")
def test_the_users_network_shares_the_buffers_that_the_loss_trains(accelerator):
    actor = zoo.actor()
    loss = DTLoss(actor).to(accelerator)
    loss(zoo.batch_for("DTLoss").to(accelerator))
    assert actor.module[1].mean.device == accelerator
    assert torch.equal(actor.module[1].mean, loss.actor_network_params["module", "1", "mean"])


def test_statistics_of_an_actor_that_moved_and_ran_first_are_kept(accelerator):
    actor = zoo.actor()
    loss = DTLoss(actor)
    actor.to(accelerator)(zoo.batch_for("DTLoss").to(accelerator))
    gathered = actor.module[1].mean.clone()
    assert broken_ties(loss) == [("actor_network.module.1.mean", "actor_network_params.module.1.mean")]
    assert torch.equal(loss.to(accelerator).actor_network_params["module", "1", "mean"], gathered)
    assert broken_ties(loss) == []


def test_a_loss_that_stock_moved_is_mended_with_its_own_statistics(accelerator):
    with stock_torchrl():
        loss = DTLoss(zoo.actor()).to(accelerator)
        loss(zoo.batch_for("DTLoss").to(accelerator))
    trained = loss.actor_network_params["module", "1", "mean"].cpu()
    assert torch.equal(loss.cpu().actor_network.module[1].mean, trained)


def test_parameters_that_the_user_replaced_are_not_overwritten(accelerator):
    loss = DTLoss(zoo.actor())
    loss.actor_network_params["module", "0", "weight"] = nn.Parameter(torch.ones(zoo.ACT, zoo.OBS))
    assert (loss.to(accelerator).actor_network_params["module", "0", "weight"] == 1).all()
    assert not (loss.actor_network.module[0].weight == 1).any()


def test_two_losses_over_one_actor_stay_tied_through_the_meta_device(accelerator):
    def make():
        actor = zoo.actor()
        return nn.ModuleList([DTLoss(actor), DDPGLoss(actor, zoo.critic())])

    assigned, emptied = make().to("meta"), make().to("meta").to_empty(device=accelerator)
    assigned.load_state_dict(make().to(accelerator).state_dict(), assign=True)
    emptied.load_state_dict(make().state_dict())
    for first, second in (assigned, emptied):
        key = ("module", "0", "weight")
        assert (
            first.actor_network_params[key] is second.actor_network_params[key] is first.actor_network.module[0].weight
        )
        assert broken_ties(first) == broken_ties(second) == []


def test_each_tensor_is_uploaded_once_and_a_second_move_uploads_nothing(sim):
    _, loss = shared_td3()
    distinct = len({tensor.data_ptr() for part in (loss, loss.qvalue_network) for tensor in part.state_dict().values()})
    with count_transfers() as first:
        loss.to(sim)
    with count_transfers() as second:
        loss.to(sim)
    assert (first.uploads, second.uploads) == (distinct, 0)


@pytest.mark.fixes("losses.move", raises=TypeError, match="recurse")
def test_to_empty_without_recursion_leaves_the_networks_alone():
    loss = SACLoss(zoo.policy(), zoo.critic()).to_empty(device="meta", recurse=False)
    assert loss.log_alpha.is_meta
    assert not any(weight.is_meta for weight in loss.actor_network.parameters())


def test_a_move_that_fails_leaves_the_ties():
    trunk, loss = shared_td3()

    def refuse_targets(tensor):
        if tensor is loss.target_actor_network_params[TRUNK]:
            raise MemoryError
        return tensor.double()

    with pytest.raises(MemoryError):
        loss._apply(refuse_targets)
    assert critics_follow(trunk, loss.float())


def test_a_borrowed_network_moves_and_never_loses_its_weights(accelerator):
    value_model = zoo.latent_value()
    weight = value_model.module.weight.detach().clone()
    zoo.dreamer_actor(DreamerActorLoss, value_model).to("meta").to_empty(device=accelerator)
    assert torch.equal(value_model.module.weight, weight.to(accelerator))


def test_a_stateless_copy_of_the_users_own_stays_on_meta(accelerator):
    loss = LossModule()
    vars(loss)["stateless"] = nn.Linear(2, 2, device="meta")
    weight = loss.to(accelerator, torch.float64).stateless.weight
    assert weight.is_meta and weight.dtype == torch.float64


def test_a_buffer_that_no_checkpoint_holds_comes_back_from_meta(accelerator):
    loss = LossModule()
    loss.register_buffer("table", torch.arange(3.0), persistent=False)
    assert loss.to("meta").table.is_meta
    assert loss.to_empty(device=accelerator).table.tolist() == [0, 1, 2]


@pytest.mark.fixes("losses.move", raises=(AssertionError, TypeError))
def test_weights_tied_inside_a_network_stay_tied_through_the_meta_device():
    layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    layers[1].weight = layers[0].weight
    loss = DTLoss(TensorDictModule(layers, ["observation"], ["action"])).to("meta").to_empty(device="cpu")
    assert layers[1].weight is layers[0].weight is loss.actor_network_params["module", "1", "weight"]


def test_lazy_layers_go_to_the_meta_device_and_back(accelerator):
    loss = DQNLoss(zoo.greedy(nn.LazyLinear(zoo.ACT)), action_space="one-hot").to("meta").to_empty(device=accelerator)
    assert loss(zoo.batch_for("DQNLoss").to(accelerator))["loss"].isfinite()


def test_a_recurrent_network_uses_its_moved_weights(accelerator):
    actor = TensorDictModule(nn.LSTM(zoo.OBS, zoo.ACT), ["observation"], ["action", "_"])
    loss, batch = DTLoss(actor), zoo.batch_for("DTLoss")
    expected, state = actor(batch.clone())["action"], loss.state_dict()
    loss.to("meta").to_empty(device=accelerator).load_state_dict(state)
    torch.testing.assert_close(actor(batch.to(accelerator))["action"].cpu(), expected)


def test_torchs_option_to_swap_parameters_keeps_an_optimizer_through_the_meta_device():
    trunk, loss = shared_td3()
    before = list(loss.parameters())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        loss.to("meta").to_empty(device="cpu")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert all(old is new for old, new in zip(before, loss.parameters(), strict=True))
    assert critics_follow(trunk, loss)


def test_an_optimizer_with_state_needs_only_to_load_it_again(accelerator):
    loss, batch = DTLoss(zoo.actor()), zoo.batch_for("DTLoss")
    optimizer = torch.optim.Adam(loss.parameters())
    loss(batch)["loss"].backward()
    optimizer.step()
    before = loss.to(accelerator).actor_network.module[0].weight.clone()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert not torch.equal(loss.actor_network.module[0].weight, before)
