import types

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, LazyTensorStorage, ListStorage, ReplayBuffer
from torchrl.envs import CatFrames, DeviceCastTransform, GymEnv, ObservationNorm, SerialEnv, TransformedEnv
from torchrl.modules import MLP, Actor, MultiAgentMLP, ValueOperator
from torchrl.objectives import DDPGLoss, TD3Loss
from torchrl.trainers import ReplayBufferTrainer, Trainer

from tests.stock import stock_torchrl
from torchrl_devicefix.diagnostics import audit


def problems(obj):
    return {row.path: row.problem for row in audit(obj).problems}


def policy(*layers):
    return Actor(nn.Sequential(*layers, nn.Linear(3, 1)), spec=Bounded(-1, 1, (1,)))


def critic():
    return ValueOperator(MLP(4, 1, num_cells=[]), in_keys=["observation", "action"])


def pendulum(device="cpu"):
    return GymEnv("Pendulum-v1", device=device)


def test_the_table_starts_with_the_strays(sim):
    module = nn.Linear(2, 1).to(sim)
    module.helper = types.SimpleNamespace(scales={"reward": torch.ones(9)})
    assert str(audit(module)).splitlines() == [
        "Linear: 1 stray (2 on sim:0, 1 on cpu)",
        "problem  path                     kind       device  dtype    note",
        'stray    helper.scales["reward"]  tensor     cpu     float32  belongs on sim:0',
        "         weight                   parameter  sim:0   float32",
        "         bias                     parameter  sim:0   float32",
    ]


def test_the_discount_of_a_new_value_estimator_is_no_stray(accelerator):
    loss = DDPGLoss(policy().to(accelerator), critic().to(accelerator))
    loss.make_value_estimator(gamma=0.9)
    assert not problems(loss)


def test_a_spec_that_stock_leaves_behind(accelerator):
    assert not problems(nn.Sequential(policy()).to(accelerator))
    with stock_torchrl():
        assert problems(nn.Sequential(policy()).to(accelerator)) == {'0._spec["action"]': "stray"}


@pytest.mark.parametrize(
    "make", [lambda: DDPGLoss(policy(), critic()), lambda: TD3Loss(policy(), critic(), bounds=(-1, 1))]
)
def test_the_meta_copy_and_the_template_of_a_loss_are_no_strays(accelerator, make):
    assert not problems(make().to(accelerator))
    with stock_torchrl():
        assert not [row for row in audit(make().to(accelerator)).problems if row.kind == "parameter"]


def test_a_stateless_copy_is_no_stray_but_a_layer_left_on_meta_is(accelerator):
    assert not problems(MultiAgentMLP(3, 1, n_agents=2, centralized=False, share_params=False).to(accelerator))
    assert problems(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1, False, device="meta"))) == {"1.weight": "stray"}


def test_a_trunk_that_stock_unties(accelerator):
    def moved():
        trunk = nn.Linear(3, 3)
        actor, value = (TensorDictModule(nn.Sequential(trunk), ["observation"], [key]) for key in "ab")
        return TD3Loss(actor, value, bounds=(-1, 1), separate_losses=True).to(accelerator)

    assert not problems(moved())
    with stock_torchrl():
        loss = moved()
    first = audit(loss).rows[0]
    assert (first.problem, first.path) == ("broken tie", "qvalue_network_params.module.0.weight")
    assert "qvalue_network.module.0.weight" in first.note
    assert audit(loss).rows[0] == first  # the audit mended nothing


def test_a_weight_that_was_replaced_behind_the_loss():
    actor = policy()
    loss = DDPGLoss(actor, critic())
    actor.module[0].weight = nn.Parameter(torch.ones(1, 3))
    assert problems(loss) == {"actor_network_params.module.0.weight": "broken tie"}


def test_a_transform_that_is_not_with_its_env(accelerator):
    norm = ObservationNorm(torch.zeros(3), torch.ones(3), in_keys=["observation"])
    env = TransformedEnv(pendulum(), norm).to(accelerator)
    assert 'full_action_spec["action"]' in [row.path for row in audit(env).rows]
    assert not problems(env)
    norm.loc = norm.loc.cpu()
    assert list(problems(env).values()) == ["stray"]
    assert audit(env).rows[0].path.endswith(".loc")


def test_envs_that_rightly_span_devices_or_are_not_initialised(accelerator):
    lazy = [ObservationNorm(in_keys=["observation"]), CatFrames(2, dim=-1, in_keys=["observation"])]
    envs = [TransformedEnv(pendulum(), transform) for transform in (DeviceCastTransform(accelerator), *lazy)]
    serial = SerialEnv(2, pendulum, device=accelerator)
    serial.reset()
    assert not problems([*envs, serial])


def test_optimizer_state_left_behind(accelerator):
    module = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(2)).backward()
    optimizer.step()
    module.to(accelerator)
    assert problems(optimizer) == {'state[0]["exp_avg"]': "stray", 'state[0]["exp_avg_sq"]': "stray"}


def test_an_optimizer_whose_parameters_were_replaced():
    module = nn.Linear(2, 1, bias=False)
    run = {"module": module, "optimizer": torch.optim.SGD(module.parameters())}
    assert not problems(run)
    module.load_state_dict(nn.Linear(2, 1, bias=False).state_dict(), assign=True)
    assert problems(run) == {'["optimizer"].param_groups[0]["params"][0]': "broken tie"}


def test_replay_buffers(accelerator):
    buffer = ReplayBuffer(storage=LazyTensorStorage(4, device=accelerator))
    buffer.extend(TensorDict(x=torch.ones(2), batch_size=[2]))
    assert not problems(buffer)
    buffer.storage._storage = buffer.storage._storage.cpu()
    assert problems(buffer) == {'_storage._storage["x"]': "stray"}
    listed = ReplayBuffer(storage=ListStorage(100))
    listed.extend([{"x": torch.ones(1)} for _ in range(100)])
    assert '_storage._storage[*]["x"] (x100)' in str(audit(listed))


@pytest.mark.filterwarnings("ignore")
def test_each_part_of_a_trainer_is_judged_by_its_own_device(accelerator):
    actor = policy().to(accelerator)
    loss = DDPGLoss(actor, critic()).to(accelerator)
    devices = {"policy_device": accelerator, "env_device": "cpu", "storing_device": "cpu"}
    collector = Collector(pendulum(), actor, frames_per_batch=2, total_frames=4, **devices)
    optimizer = torch.optim.Adam(loss.parameters())
    sizes = {"total_frames": 4, "frame_skip": 1, "optim_steps_per_batch": 1}
    trainer = Trainer(collector=collector, loss_module=loss, optimizer=optimizer, progress_bar=False, **sizes)
    hook = ReplayBufferTrainer(ReplayBuffer(storage=LazyTensorStorage(4)), 2)
    hook.register(trainer)
    hook.extend(next(iter(collector)))
    paths = "\n".join(row.path for row in audit(trainer).rows)
    assert all(
        part in paths for part in ("loss_module.actor_network", "env.full_action_spec", "replay_buffer._storage")
    )
    assert not problems(trainer)
    actor.bonus = torch.ones(2)
    assert list(problems(trainer).values()) == list(problems(collector).values()) == ["stray"]


def test_cycles_and_things_without_tensors():
    loop = types.SimpleNamespace(library=torch)
    loop.again = [loop]
    assert str(audit(loop)) == "SimpleNamespace: no tensors or specs"
    for wrong in (None, "loss", DDPGLoss, policy):
        with pytest.raises(TypeError, match="object that holds tensors"):
            audit(wrong)


def test_slots_and_sets_are_searched(accelerator):
    class Limits:
        __slots__ = ("high", "low")

    layer = nn.Linear(2, 2).to(accelerator)
    layer.limits, layer.seen = Limits(), {torch.ones(1)}
    layer.limits.low = torch.ones(1)
    assert [row.path for row in audit(layer).problems] == ["limits.low", "seen[*]"]


def test_a_generator_is_refused_and_not_reported_as_empty():
    with pytest.raises(TypeError, match="holds tensors"):
        audit(nn.Linear(2, 2).parameters())
