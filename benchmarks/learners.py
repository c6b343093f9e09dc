"""One update of SAC, TD3, PPO and DQN, in torchrl as its sota scripts make it, and in two peers."""

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl import data, modules, objectives
from torchrl.envs import ExplorationType

OBS, ACT, ROWS, GAMMA, TAU, LR = 17, 6, 2048, 0.99, 0.005, 3e-4
EPSILON = 0.1
SIZES = {"SAC": ((256, 256), 256), "TD3": ((256, 256), 256), "PPO": ((64, 64), 64), "DQN": ((120, 84), 128)}
TINY = ((8, 8), 8)
Update = Callable[[], object]


class Learner(NamedTuple):
    """``memory`` is what the updates sample: a replay buffer, or a list of tensors with ``ROWS`` rows."""

    update: Update
    memory: Any
    actor: Any
    critic: Any


def transitions(name: str) -> TensorDict:
    """With the entries that a Collector gives in the sota scripts."""
    width = 4 if name == "DQN" else OBS

    def side() -> dict:
        flags = {key: torch.rand(ROWS, 1) < 0.01 for key in ("done", "terminated", "truncated")}
        counts = {"step_count": torch.zeros(ROWS, 1, dtype=torch.long), "episode_reward": torch.zeros(ROWS, 1)}
        return {"observation": torch.randn(ROWS, width), **flags, **counts}

    rows = TensorDict({**side(), "next": {**side(), "reward": torch.randn(ROWS, 1)}}, [ROWS])
    rows["collector", "traj_ids"] = torch.zeros(ROWS, dtype=torch.long)
    rows["action"] = F.one_hot(torch.randint(2, (ROWS,))) if name == "DQN" else torch.rand(ROWS, ACT) * 1.8 - 0.9
    if name == "PPO":
        rows["action_log_prob"] = torch.randn(ROWS) * 0.1 - 4
        rows.update({key: torch.randn(ROWS, 1) for key in ("advantage", "value_target", "state_value")})
    return rows


def mlp(inputs: int, outputs: int, cells: tuple, activation: type = nn.ReLU) -> nn.Module:
    return modules.MLP(inputs, outputs, num_cells=list(cells), activation_class=activation)


class UsersNet(nn.Module):
    """The same network as a class of the user's, which is not declared pure."""

    def __init__(self, *args: object) -> None:
        super().__init__()
        self.layers = plain_mlp(*args)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0])


def tanh_actor(net: nn.Module, **options: object) -> nn.Module:
    spec = data.Bounded(-1, 1, (ACT,))
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        default_interaction_type=ExplorationType.RANDOM,
        **options,
    )


def with_torchrl(name: str, cells: tuple, batch: int, mlp: Callable[..., nn.Module] = mlp) -> Update:
    learner = torchrl_learner(name, cells, batch, mlp)
    learner.memory.extend(transitions(name))
    return learner.update


def torchrl_learner(name: str, cells: tuple, batch: int, mlp: Callable[..., nn.Module] = mlp) -> Learner:
    torch.manual_seed(0)
    sampler = data.SamplerWithoutReplacement() if name == "PPO" else data.RandomSampler()
    storage = data.LazyTensorStorage(ROWS if name == "PPO" else 4 * ROWS)
    buffer = data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=batch)
    critic, targets = modules.ValueOperator(mlp(OBS + ACT, 1, cells), ["action", "observation"]), None
    if name == "SAC":
        actor = tanh_actor(nn.Sequential(mlp(OBS, 2 * ACT, cells), NormalParamExtractor(scale_lb=0.1)))
        loss = objectives.SACLoss(actor, critic, loss_function="l2")
    elif name == "TD3":
        spec, net = data.Bounded(-1, 1, (ACT,)), TensorDictModule(mlp(OBS, ACT, cells), ["observation"], ["param"])
        actor = TensorDictSequential(net, modules.TanhModule(["param"], ["action"], spec=spec))
        loss = objectives.TD3Loss(actor, critic, action_spec=spec, loss_function="l2")
    elif name == "PPO":
        net = nn.Sequential(mlp(OBS, ACT, cells, nn.Tanh), AddStateIndependentNormalScale(ACT, scale_lb=1e-8))
        actor, critic = tanh_actor(net, return_log_prob=True), modules.ValueOperator(mlp(OBS, 1, cells, nn.Tanh))
        options = {"entropy_coeff": 0.0, "critic_coeff": 0.25, "loss_critic_type": "l2", "normalize_advantage": True}
        loss = objectives.ClipPPOLoss(actor, critic, **options)
    else:
        actor = modules.QValueActor(mlp(4, 2, cells), spec=data.OneHot(2))
        loss = objectives.DQNLoss(actor, loss_function="l2")
        targets = objectives.HardUpdate(loss, value_network_update_interval=50)
    if name != "PPO":
        loss.make_value_estimator(gamma=GAMMA)
        targets = targets or objectives.SoftUpdate(loss, tau=TAU)

    if name == "TD3":
        critic_adam = torch.optim.Adam(loss.qvalue_network_params.parameters(), LR)
        actor_adam = torch.optim.Adam(loss.actor_network_params.parameters(), LR)
        turns = itertools.cycle((False, True))

        def update() -> None:
            sample = buffer.sample()
            descend(loss.value_loss(sample)[0], critic_adam)
            if next(turns):
                descend(loss.actor_loss(sample)[0], actor_adam)
                targets.step()
    else:
        adam = torch.optim.Adam([p for p in loss.parameters() if p.requires_grad], LR)

        def update() -> None:
            first, *others = (term for key, term in loss(buffer.sample()).items() if key.startswith("loss"))
            descend(sum(others, first), adam)
            if targets:
                targets.step()

    return Learner(update, buffer, actor, critic)


def descend(total: Tensor, adam: torch.optim.Optimizer) -> None:
    total.backward()
    adam.step()
    adam.zero_grad()


def plain_mlp(inputs: int, outputs: int, cells: tuple, activation: type = nn.ReLU) -> nn.Module:
    return nn.Sequential(*mlp(inputs, outputs, cells, activation))


def tanh_log_prob(before_tanh: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    normal = torch.distributions.Normal(loc, scale, validate_args=False).log_prob(before_tanh)
    return (normal - 2 * (math.log(2) - before_tanh - F.softplus(-2 * before_tanh))).sum(-1, keepdim=True)


def plain_learner(name: str, cells: tuple, batch: int) -> Learner:
    """In the manner of CleanRL. Its actor explores, and PPO's also gives the log-probability."""
    torch.manual_seed(0)
    rows, turns = transitions(name), itertools.count(1)
    after = [("next", key) for key in ("observation", "reward", "terminated")]
    keys = ["action_log_prob", "advantage", "value_target"] if name == "PPO" else after
    columns = [rows[key].float() for key in ("observation", "action", *keys)]
    actor = {
        "SAC": plain_mlp(OBS, 2 * ACT, cells),
        "TD3": plain_mlp(OBS, ACT, cells),
        "PPO": plain_mlp(OBS, ACT, cells, nn.Tanh),
        "DQN": plain_mlp(4, 2, cells),
    }[name]
    twins = [plain_mlp(OBS + ACT, 1, cells) for _ in range(2)]
    critics = nn.ModuleList({"PPO": [plain_mlp(OBS, 1, cells, nn.Tanh)], "DQN": []}.get(name, twins))
    extra = nn.Parameter(torch.zeros(ACT if name == "PPO" else ()))  # the log of PPO's scale, or of SAC's alpha
    old_actor, old_critics = (copy.deepcopy(net).requires_grad_(False) for net in (actor, critics))
    frozen = copy.deepcopy(old_critics)  # the critics' own memory, without gradients
    for alias, weight in zip(frozen.parameters(), critics.parameters(), strict=True):
        alias.data = weight.data
    adam = torch.optim.Adam([*actor.parameters(), *critics.parameters(), extra], LR)  # it skips those with no gradient
    followed = [(critics, old_critics)] * (name != "DQN") + [(actor, old_actor)] * (name != "SAC")
    sources, targets = ([p.data for pair in followed for p in pair[side].parameters()] for side in (0, 1))

    def values(nets: nn.ModuleList, observation: Tensor, action: Tensor) -> list[Tensor]:
        both = torch.cat([action, observation], -1)
        return [net(both) for net in nets]

    def act(observation: Tensor) -> tuple[Tensor, Tensor]:
        loc, raw = actor(observation).chunk(2, -1)
        scale = (F.softplus(raw + 0.5254) + 0.01).clamp_min(0.1)
        drawn = loc + scale * torch.randn_like(loc)
        return drawn.tanh(), tanh_log_prob(drawn, loc, scale)

    def sac(observation: Tensor, action: Tensor, following: Tensor, reward: Tensor, ended: Tensor) -> None:
        with torch.no_grad():
            alpha, (next_action, log_prob) = extra.exp(), act(following)
            value = torch.min(*values(old_critics, following, next_action)) - alpha * log_prob
            target = reward + GAMMA * (1 - ended) * value
        first, second = (F.mse_loss(q, target) for q in values(critics, observation, action))
        new_action, log_prob = act(observation)
        actor_loss = (alpha * log_prob - torch.min(*values(frozen, observation, new_action))).mean()
        descend(first + second + actor_loss - (extra * (log_prob.detach() - ACT)).mean(), adam)
        torch._foreach_lerp_(targets, sources, TAU)

    def td3(observation: Tensor, action: Tensor, following: Tensor, reward: Tensor, ended: Tensor) -> None:
        with torch.no_grad():
            noise = (torch.randn_like(action) * 0.2).clamp(-0.5, 0.5)
            next_action = (old_actor(following).tanh() + noise).clamp(-1, 1)
            target = reward + GAMMA * (1 - ended) * torch.min(*values(old_critics, following, next_action))
        first, second = (F.mse_loss(q, target) for q in values(critics, observation, action))
        descend(first + second, adam)
        if next(turns) % 2 == 0:
            descend(-frozen[0](torch.cat([actor(observation).tanh(), observation], -1)).mean(), adam)
            torch._foreach_lerp_(targets, sources, TAU)

    def ppo(observation: Tensor, action: Tensor, old_log_prob: Tensor, advantage: Tensor, target: Tensor) -> None:
        loc, scale = actor(observation), extra.exp()
        log_ratio = tanh_log_prob(action.atanh(), loc, scale) - old_log_prob[:, None]
        ratio, advantage = log_ratio.exp(), (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        with torch.no_grad():
            _logged = -log_ratio.mean(), ((ratio - 1).abs() > 0.2).float().mean()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        entropy = -tanh_log_prob(loc + scale * torch.randn_like(loc), loc, scale).mean()
        descend(0.25 * F.mse_loss(critics[0](observation), target) - gain - 0.0 * entropy, adam)

    def dqn(observation: Tensor, action: Tensor, following: Tensor, reward: Tensor, ended: Tensor) -> None:
        with torch.no_grad():
            target = reward + GAMMA * (1 - ended) * old_actor(following).amax(-1, keepdim=True)
        descend(F.mse_loss((actor(observation) * action).sum(-1, keepdim=True), target), adam)
        if next(turns) % 50 == 0:
            torch._foreach_copy_(targets, sources)

    learn = {"SAC": sac, "TD3": td3, "PPO": ppo, "DQN": dqn}[name]

    def update() -> None:
        index = torch.randint(ROWS, (batch,))
        learn(*(column.index_select(0, index) for column in columns))

    def draw(observation: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = actor(observation), extra.exp()
        drawn = loc + scale * torch.randn_like(loc)
        return drawn.tanh().clamp(-0.999999, 0.999999), tanh_log_prob(drawn, loc, scale)

    explore = {
        "SAC": lambda seen: act(seen)[0],
        "TD3": lambda seen: (actor(seen).tanh() + 0.1 * torch.randn(ACT)).clamp(-1, 1),
        "PPO": draw,
        "DQN": lambda seen: torch.randint(2, ()) if np.random.random() < EPSILON else actor(seen).argmax(),
    }[name]
    return Learner(update, columns, explore, critics)


def with_sb3(name: str, cells: tuple, batch: int, updates: int) -> Update:
    """Returns ``updates`` updates in one call, so that it pays for its logging once."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.logger import Logger

    options = {"n_steps": updates * batch, "n_epochs": 1} if name == "PPO" else {"buffer_size": ROWS}
    env = "CartPole-v1" if name == "DQN" else "HalfCheetah-v4"
    model = getattr(sb3, name)("MlpPolicy", env, batch_size=batch, policy_kwargs={"net_arch": list(cells)}, **options)
    model.set_logger(Logger(None, []))
    buffer = model.rollout_buffer if name == "PPO" else model.replay_buffer
    for key in ("observations", "next_observations", "rewards", "advantages", "returns"):
        if (array := getattr(buffer, key, None)) is not None:
            array[...] = np.random.standard_normal(array.shape)
    buffer.full = True
    return model.train if name == "PPO" else lambda: model.train(updates, batch)
