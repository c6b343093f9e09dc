"""Small trainers on a small env."""

import torch
from tensordict.nn import TensorDictSequential
from torchrl import objectives
from torchrl.data import Bounded, LazyTensorStorage, OneHot, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import RewardSum, Transform
from torchrl.modules import MLP, AdditiveGaussianModule, EGreedyModule, QValueActor, ValueOperator
from torchrl.trainers import ReplayBufferTrainer, Trainer, UpdateWeights, algorithms
from torchrl.trainers.trainers import TargetNetUpdaterHook

from tests.collectors.builders import collector_of, gaussian_policy, linear_policy, stacked

SPEC = Bounded(-1, 1, (1,))
CHOICE = OneHot(2)


class LeftOrRight(Transform):
    def __init__(self):
        super().__init__(in_keys_inv=["action"], out_keys_inv=["action"])

    def _inv_apply_transform(self, action):
        return (action[..., :1] - action[..., 1:]).float()

    def transform_action_spec(self, spec):
        spec["action"] = CHOICE.clone()
        return spec


def make_env():
    return stacked().append_transform(RewardSum(["reward"], ["reward_sum"]))


def critic(*keys):
    return ValueOperator(MLP(4 + len(keys), 1, num_cells=[4]), in_keys=["observation", *keys])


def replay_buffer(device="cpu", kind=TensorDictReplayBuffer, **options):
    return kind(storage=LazyTensorStorage(64, device=device), batch_size=4, **options)


def _common(env, policy, loss, frames, device, seed, **collector_options):
    loss.to(device)
    policy.to(device)
    return {
        "collector": collector_of(env, policy, seed, total_frames=frames, **collector_options),
        "loss_module": loss,
        "optimizer": torch.optim.Adam(loss.parameters(), 0.01),
        "total_frames": frames,
        "frame_skip": 1,
        "optim_steps_per_batch": 2,
        "progress_bar": False,
    }


def algorithm_trainer(name, frames=16, device="cpu", seed=0, **options):
    torch.manual_seed(99 if seed is None else seed)
    env, policy, own = make_env(), gaussian_policy(4, spec=SPEC), {"replay_buffer": replay_buffer()}
    if name == "DQN":
        actor = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], spec=CHOICE)
        own["greedy_module"] = EGreedyModule(CHOICE, eps_init=1.0, eps_end=0.0, annealing_num_steps=100)
        env, policy = env.append_transform(LeftOrRight()), TensorDictSequential(actor, own["greedy_module"])
        loss = objectives.DQNLoss(actor, action_space="one-hot")
    elif name == "DDPG":
        policy = linear_policy(4)
        loss = objectives.DDPGLoss(policy, critic("action"))
    elif name == "TD3":
        actor, own["exploration_module"] = linear_policy(4), AdditiveGaussianModule(SPEC)
        policy = TensorDictSequential(actor, own["exploration_module"])
        loss = objectives.TD3Loss(actor, critic("action"), action_spec=SPEC)
    elif name == "IQL":
        loss = objectives.IQLLoss(policy, critic("action"), critic())
    elif name == "OfflineToOnline":
        loss = objectives.SACLoss(policy, critic("action"), action_spec=SPEC)
        own["replay_buffer"].extend(make_env().rollout(4))
        own |= {"offline_steps": 1, "enable_logging": False}
    elif name in ("SAC", "CQL"):
        loss = getattr(objectives, f"{name}Loss")(policy, critic("action"), action_spec=SPEC)
    else:
        loss = getattr(objectives, "ClipPPOLoss" if name == "PPO" else f"{name}Loss")(policy, critic())
        own = {"replay_buffer": replay_buffer(sampler=SamplerWithoutReplacement()), "num_epochs": 2}
    common = _common(env, policy, loss, frames, device, seed, storing_device="cpu")
    if "num_epochs" not in own:
        own["target_net_updater"] = objectives.HardUpdate(loss, value_network_update_interval=3)
    if name == "TD3":
        actor_parameters = list(loss.actor_network_params.values(True, True))
        own["optimization_stepper"] = algorithms.td3.TD3OptimizationStepper(
            torch.optim.Adam(actor_parameters), torch.optim.Adam(loss.qvalue_network_params.values(True, True))
        )
        common["optimizer"] = None
    return getattr(algorithms, f"{name}Trainer")(**{**common, **own, **options})


def plain_trainer(frames=16, device="cpu", seed=0, kind=Trainer, buffer=None, collector=None, **options):
    """Its collector falls behind the learner if it has a copy, and its hooks count, unregistered."""
    torch.manual_seed(99 if seed is None else seed)
    policy = gaussian_policy(4, spec=SPEC)
    loss = objectives.SACLoss(policy, critic("action"), action_spec=SPEC)
    common = _common(make_env(), policy, loss, frames, device, seed, init_random_frames=8, **(collector or {}))
    trainer = kind(**common, **options)
    ReplayBufferTrainer(replay_buffer() if buffer is None else buffer).register(trainer)
    trainer.register_op(
        "post_optim", TargetNetUpdaterHook(objectives.HardUpdate(loss, value_network_update_interval=3))
    )
    trainer.register_op("post_steps", UpdateWeights(trainer.collector, 3))
    return trainer


def weights(trainer):
    state = trainer.loss_module.state_dict()
    return {key: value.detach().cpu().clone() for key, value in state.items() if isinstance(value, torch.Tensor)}


def trained(trainer):
    trainer.train()
    return weights(trainer)


def assert_same_weights(got, expected):
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        assert torch.equal(got[key], value), f"{key} differs"
