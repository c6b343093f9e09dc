"""A recorder that Hydra builds evaluates the network in training."""

import functools
import warnings

import pytest
import torch
import torchrl.trainers.algorithms.configs  # noqa: F401
from hydra.utils import instantiate
from omegaconf import OmegaConf

import torchrl_devicefix
from tests.trainers.recorder.toys import make_policy, make_trainer

CONFIG = """
env: {_target_: tests.trainers.recorder.toys.transformed}
actor:
  _target_: tensordict.nn.TensorDictModule
  _convert_: all
  module: {_target_: torch.nn.Linear, in_features: 1, out_features: 1}
  in_keys: [observation]
  out_keys: [action]
critic:
  _target_: torchrl.modules.ValueOperator
  _convert_: all
  module: {_target_: torchrl.modules.MLP, in_features: 2, out_features: 1, num_cells: []}
  in_keys: [observation, action]
loss: {_target_: torchrl.objectives.DDPGLoss, actor_network: "${actor}", value_network: "${critic}"}
recorder:
  _target_: torchrl.trainers.LogValidationReward
  record_interval: 1
  record_frames: 2
  environment: ${env}
  policy_exploration: ${actor}
trainer:
  _target_: torchrl.trainers.algorithms.configs.trainers._make_ddpg_trainer
  collector:
    _target_: torchrl.collectors.Collector
    create_env_fn: ${env}
    policy: ${actor}
    frames_per_batch: 2
  loss_module: ${loss}
  optimizer: {_target_: torch.optim.SGD, _partial_: true}
  target_net_updater: {_target_: torchrl.objectives.SoftUpdate, _partial_: true, tau: 0.5}
  hooks: ["${recorder}"]
  total_frames: 4
  enable_logging: false
  progress_bar: false
  logger: null
  clip_norm: null
  replay_buffer: null
  save_trainer_file: null
  seed: null
  actor_network: null
  critic_network: null
"""


def config(**changes):
    result = OmegaConf.create(CONFIG)
    for key, value in changes.items():
        OmegaConf.update(result, key, value, merge=False)
    return result


def evaluated_and_trained(cfg):
    trainer = instantiate(cfg.trainer)
    return trainer._modules["recorder"].policy_exploration, trainer.loss_module.actor_network


@pytest.mark.fixes("recorder.hydra_policy")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "loss._partial_": True,
            "actor._partial_": True,
            "trainer.actor_network": "${actor}",
            "trainer.critic_network": "${critic}",
            "trainer.collector.policy": None,
        },
    ],
    ids=["plain", "partial"],
)
def test_a_hook_of_the_trainer(changes):
    evaluated, trained = evaluated_and_trained(config(**changes))
    assert evaluated is trained


@pytest.mark.fixes("recorder.hydra_policy")
def test_a_lazy_actor_that_the_script_gives_to_its_loss():
    cfg = config(**{"actor.module": {"_target_": "torch.nn.LazyLinear", "out_features": 1}})
    del cfg.loss, cfg.trainer
    actor, hook = instantiate(cfg.actor), instantiate(cfg.recorder)
    hook.register(make_trainer(actor))
    assert hook.policy_exploration is actor


@pytest.mark.fixes("recorder.hydra_policy")
def test_the_actor_inside_a_sequence():
    sequence = {"_target_": "tensordict.nn.TensorDictSequential", "_args_": ["${actor}"]}
    evaluated, trained = evaluated_and_trained(config(**{"recorder.policy_exploration": sequence}))
    assert evaluated[0] is trained


@pytest.mark.fixes("recorder.hydra_policy")
@pytest.mark.parametrize("route", ["register", "register_op"])
def test_a_script_that_builds_the_parts_one_by_one(route):
    cfg = config(**{"trainer.hooks": None})
    trainer, hook = instantiate(cfg.trainer), instantiate(cfg.recorder)
    hook.register(trainer) if route == "register" else trainer.register_op("post_steps_log", hook)
    trainer.optim_steps_per_batch = 0
    trainer.train()
    assert hook.policy_exploration is trainer.loss_module.actor_network


@pytest.mark.parametrize("name", ["Recorder", "LogValidationReward"])
def test_the_drop_in_as_a_target_with_the_swap_off(name):
    torchrl_devicefix.unpatch()
    evaluated, trained = evaluated_and_trained(config(**{"recorder._target_": f"torchrl_devicefix.{name}"}))
    assert evaluated is trained


def test_a_baseline_with_a_config_of_its_own_is_kept():
    baseline = OmegaConf.to_container(config().actor)
    baseline["module"]["bias"] = True  # the same architecture, from another config
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The recorder's policy")
        evaluated, trained = evaluated_and_trained(config(**{"recorder.policy_exploration": baseline}))
    assert evaluated is not trained


@pytest.mark.fixes("recorder.hydra_policy")
def test_a_partial_recorder_that_the_script_completes():
    cfg = config(**{"trainer.hooks": None, "recorder._partial_": True})
    trainer, hook = instantiate(cfg.trainer), instantiate(cfg.recorder)(record_frames=1)
    hook.register(trainer)
    assert hook.policy_exploration is trainer.loss_module.actor_network


def test_a_partial_recorder_whose_config_is_gone_is_reported():
    partial = instantiate(config(**{"recorder._partial_": True}).recorder)
    with pytest.warns(UserWarning, match="config is out of reach"):
        partial()


@pytest.mark.parametrize("partial", [False, True])
def test_a_policy_that_the_script_passes_is_kept(partial):
    cfg = config(**{"trainer.hooks": None, "recorder._partial_": partial})
    own = instantiate(cfg.actor)
    build = instantiate(cfg.recorder) if partial else functools.partial(instantiate, cfg.recorder)
    hook = build(policy_exploration=own)
    hook.register(instantiate(cfg.trainer))
    assert hook.policy_exploration is own


def test_a_copy_without_a_trained_twin_is_reported():
    hook, trainer = instantiate(config().recorder), make_trainer(make_policy(torch.nn.Tanh()))
    with pytest.warns(UserWarning, match="will not show the progress of training"):
        hook.register(trainer)


def test_statistics_from_a_config_are_taken_from_the_trainers_collector():
    trainer = instantiate(config(**{"recorder.statistics_from": "${env}"}).trainer)
    assert trainer._modules["recorder"].statistics_from is trainer.collector
