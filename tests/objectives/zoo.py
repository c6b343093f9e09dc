"""A tiny instance of every loss in torchrl, with a batch for it."""

import functools

import torch
import torchrl.modules as modules
import torchrl.objectives as objectives
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl.data import Bounded, Composite, OneHot, Unbounded
from torchrl.envs.model_based.dreamer import DreamerEnv
from torchrl.modules.llm import LLMWrapperBase
from torchrl.modules.models.tdmpc2 import TdMpc2QEnsemble, _TdMpc2PolicyPrior
from torchrl.objectives import deprecated, llm

ROWS, STEPS, OBS, ACT, AGENTS, BINS, WORDS = 4, 4, 3, 2, 2, 5, 6


class Net(nn.Sequential):
    """Concatenates its inputs. Its normalisation gives every loss buffers that training changes."""

    def __init__(self, inputs, outputs, *tail):
        super().__init__(nn.Linear(inputs, outputs), Centred(outputs), *tail)

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


class Centred(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.full((size,), 0.1))

    def forward(self, x):
        if not torch._C._are_functorch_transforms_active():
            self.mean.lerp_(x.detach().reshape(-1, x.shape[-1]).mean(0).to(self.mean.dtype), 0.1)
        return x - self.mean


class LocAndScale(nn.Module):
    def forward(self, x):
        loc, scale = x.chunk(2, -1)
        return loc, scale.sigmoid() + 0.1


def box():
    with torch.device("cpu"):
        return Bounded(-2.0, 1.5, (ACT,), device="cpu")


def one_hot():
    return OneHot(ACT, device="cpu", dtype=torch.int64)


def trunk():
    return Module(Net(OBS, OBS), ["observation"], ["hidden"])


def head(net, inputs, outputs, shared=None):
    if shared is None:
        return Module(net, ["observation", *inputs], outputs)
    return Sequence(shared, Module(net, ["hidden", *inputs], outputs))


def stochastic(module, **kwargs):
    kwargs.setdefault("distribution_class", modules.TanhNormal)
    return modules.ProbabilisticActor(module, ["loc", "scale"], spec=box(), return_log_prob=True, **kwargs)


def policy(shared=None):
    bounds = {"low": box().low, "high": box().high}
    return stochastic(head(Net(OBS, 2 * ACT, LocAndScale()), [], ["loc", "scale"], shared), distribution_kwargs=bounds)


def discrete_policy():
    logits = head(Net(OBS, ACT), [], ["logits"])
    return modules.ProbabilisticActor(logits, ["logits"], spec=one_hot(), distribution_class=modules.OneHotCategorical)


def actor(shared=None):
    return head(Net(OBS, ACT), [], ["action"], shared)


def critic(shared=None, outputs=1):
    return head(Net(OBS + ACT, outputs), ["action"], ["state_action_value"], shared)


def value(shared=None, key="state_value", outputs=1):
    return head(Net(OBS, outputs), [], [key], shared)


def greedy(net=None):
    return modules.QValueActor(Net(OBS, ACT) if net is None else net, spec=one_hot())


def atoms():
    net = Net(OBS, BINS * ACT, nn.Unflatten(-1, (BINS, ACT)))
    return modules.DistributionalQValueActor(net, torch.linspace(-2, 2, BINS), spec=one_hot())


def team_net(outputs, share):
    return modules.MultiAgentMLP(OBS, outputs, AGENTS, centralized=False, share_params=share, depth=0)


def team(loss_class, **kwargs):
    seen, loc, scale, action = (("agents", key) for key in ("observation", "loc", "scale", "action"))
    net = Module(nn.Sequential(team_net(2 * ACT, True), LocAndScale()), [seen], [loc, scale])
    agents = modules.ProbabilisticActor(net, [loc, scale], [action], distribution_class=modules.TanhNormal)
    loss = loss_class(agents, Module(team_net(1, False), [seen], [("agents", "state_value")]), **kwargs)
    loss.set_keys(action=action, sample_log_prob=("agents", "log_prob"), value=("agents", "state_value"))
    return loss


def mixer(loss_class):
    action, values, chosen = (("agents", key) for key in ("action", "action_value", "chosen_action_value"))
    pick = modules.QValueModule("categorical", values, out_keys=[action, values, chosen])
    local = modules.SafeSequential(Module(team_net(ACT, True), [("agents", "observation")], [values]), pick)
    mix = modules.QMixer((OBS,), 4, AGENTS, torch.get_default_device())
    return loss_class(local, Module(mix, [chosen, "observation"], ["chosen_action_value"]), action_space="categorical")


def flow(loss_class):
    with torch.device("cpu"):  # the policies cannot be built on the meta device
        velocity = modules.FlowMatchingPolicy(Net(OBS + ACT + 1, ACT), ACT, 2)
        one_step = modules.OneStepPolicy(Net(OBS + ACT, ACT), ACT)
    here = torch.get_default_device()
    return loss_class(velocity.to(here), one_step.to(here), critic())


def chunked(loss_class):
    chunk = Module(Net(OBS, STEPS * ACT, nn.Unflatten(-1, (STEPS, ACT))), ["observation"], ["action_pred"])
    return loss_class(Sequence(chunk, head(Net(OBS, 4, LocAndScale()), [], ["mu", "log_var"])))


def goal_conditioned(loss_class):
    net = head(Net(2 * OBS, 2 * ACT, LocAndScale()), ["goal"], ["loc", "scale"])
    reaches = head(Net(2 * OBS + ACT, 1), ["goal", "action"], ["state_action_value"])
    return loss_class(stochastic(net, distribution_class=modules.IndependentNormal), reaches)


def world_model(**heads):
    return modules.WorldModel(
        Module(Net(OBS, OBS), ["observation"], ["latent"]),
        Module(Net(OBS + ACT, OBS), ["latent", "action"], [("next", "latent")]),
        **{name: Module(Net(OBS + ACT, n), ["latent", "action"], [("next", key)]) for name, (key, n) in heads.items()},
    )


def tdmpc2(loss_class):
    outputs = ["action", "mean", "log_std", "entropy", "scaled_entropy"]
    prior = Module(_TdMpc2PolicyPrior(Net(OBS, 2 * ACT), -3.0, 1.0), ["latent"], outputs)
    critics = TdMpc2QEnsemble([nn.Linear(OBS + ACT, BINS) for _ in range(2)], num_bins=BINS, vmin=-2, vmax=2)
    return loss_class(world_model(reward_head=("reward_logits", BINS)), prior, critics, horizon=STEPS, discount=0.999)


def predictor(key, outputs, *tail):
    keys = key if isinstance(key, list) else [key]
    return Module(Net(OBS, outputs, *tail), ["observation"], [("next", key) for key in keys])


def dreamer_model(loss_class):
    beliefs = [predictor([f"{side}_mean", f"{side}_std"], 4, LocAndScale()) for side in ("prior", "posterior")]
    decoder = predictor("reco_pixels", 4, nn.Unflatten(-1, (1, 2, 2)))
    return loss_class(Sequence(Sequence(*beliefs, decoder), predictor("reward", 1)), free_nats=0)


def dreamer_v3_model(loss_class):
    logits = [predictor(f"{side}_logits", 4, nn.Unflatten(-1, (2, 2))) for side in ("prior", "posterior")]
    heads = [predictor(key, n) for key, n in {"state": OBS, "belief": OBS, "reward_logits": BINS}.items()]
    decoder = predictor("reco_pixels", 4, nn.Unflatten(-1, (1, 2, 2)))
    model = Sequence(*logits, *heads, decoder, predictor("continue_pred", 1))
    options = {"num_reward_bins": BINS, "lambda_continue": 1.0, "free_bits": 0.0, "reco_symlog": False}
    return loss_class(model, detach_output=False, **options)


def latent_value():
    return Module(nn.Linear(OBS, 1), ["state"], ["state_value"])


def dreamer_actor(loss_class, value_model=None, **kwargs):
    step = Module(Net(OBS + ACT, 2 * OBS, LocAndScale()), ["state", "action"], ["state", "belief"])
    model = modules.WorldModelWrapper(step, Module(Net(OBS, 1), ["state"], ["reward"]))
    here = torch.get_default_device()
    with torch.device("cpu"):
        env = DreamerEnv(nn.Identity(), (OBS,), (OBS,))
        env.observation_spec = env.state_spec = Composite(state=Unbounded(OBS), belief=Unbounded(OBS))
        env.action_spec, env.reward_spec = box(), Unbounded(1)
    env.world_model = model.to(here)
    imagined = stochastic(Module(Net(OBS, 2 * ACT, LocAndScale()), ["state"], ["loc", "scale"]))
    return loss_class(imagined, value_model or latent_value(), env, imagination_horizon=2, **kwargs)


def dreamer_v3(loss_class):
    shared = latent_value()
    goes_on = Module(nn.Sequential(nn.Linear(OBS, 1), nn.Sigmoid()), ["state"], ["continuation"])
    actor_loss = dreamer_actor(objectives.DreamerV3ActorLoss, shared, continuation_model=goes_on)
    value_loss = objectives.DreamerV3ValueLoss(shared, actor_loss=actor_loss, slow_critic_regularization=1.0)
    return loss_class(dreamer_v3_model(objectives.DreamerV3ModelLoss), actor_loss, value_loss)


class LanguageModel(LLMWrapperBase):
    """Gives each token a log-probability from its predecessor. It reads ``history`` as tokens."""

    generate, pad_output, input_mode, tokenizer, log_probs_key = False, True, "tokens", "unused", "log_probs"

    def __init__(self, source="tokens"):
        nn.Module.__init__(self)
        self.in_keys, self.out_keys = [(source, "full")], [("log_probs", "full")]
        self.logits = nn.Embedding(WORDS, WORDS)

    def _get_sft_dist(self, batch):
        tokens = batch[self.in_keys[0]]
        return modules.LLMMaskedCategorical(self.logits(tokens.roll(1, -1)), mask=tokens >= 0)

    def forward(self, batch):
        return batch.set(self.out_keys[0], self._get_sft_dist(batch).log_prob(batch[self.in_keys[0]]))


def sharing(loss_class, *makers, **kwargs):
    """A loss whose networks all start with one trunk."""
    shared = trunk()
    return loss_class(*(make(shared) for make in makers), **kwargs)


def _critics(shared=None):
    return [critic(shared), critic(shared)]


def _with_estimator(loss, kind, **kwargs):
    loss.make_value_estimator(kind, **kwargs)
    return loss


_APART = {"separate_losses": True}
_BOUNDS = {"bounds": (-1.0, 1.0)}
# The name of the class, then "/" and a variant: how to build one from that class.
BUILDERS = {
    "A2CLoss": lambda cls: sharing(cls, policy, value),
    "A2CLoss/vtrace": lambda cls: _with_estimator(cls(policy(), value()), objectives.ValueEstimators.VTrace),
    "ACTLoss": chunked,
    "BCLoss": lambda cls: cls(policy()),
    "CISPOLoss": lambda cls: cls(LanguageModel()),
    "CQLLoss": lambda cls: cls(policy(), critic(), num_random=2, with_lagrange=True),
    "ClipPPOLoss": lambda cls: sharing(cls, policy, value, clip_value=0.5, delay_actor=True, **_APART),
    "CrossQLoss": lambda cls: sharing(cls, policy, critic),
    "DAPO": lambda cls: cls(LanguageModel(), clip_epsilon=(0.2, 0.3)),
    "DDPGLoss": lambda cls: sharing(cls, actor, critic, delay_actor=True, **_APART),
    "DQNLoss": lambda cls: cls(greedy(), action_space="one-hot", double_dqn=True),
    "DTLoss": lambda cls: cls(actor()),
    "DiffusionBCLoss": lambda cls: cls(modules.DiffusionActor(ACT, score_network=Net(OBS + ACT + 1, ACT), num_steps=3)),
    "DiscreteCQLLoss": lambda cls: cls(greedy(), action_space="one-hot"),
    "DiscreteIQLLoss": lambda cls: cls(
        discrete_policy(), value(key="state_action_value", outputs=ACT), value(), action_space="one-hot"
    ),
    "DiscreteSACLoss": lambda cls: cls(
        discrete_policy(), value(key="action_value", outputs=ACT), action_space="one-hot", num_actions=ACT
    ),
    "DistillationLoss": lambda cls: cls(LanguageModel("history")),
    "DistributionalDQNLoss": lambda cls: cls(atoms(), gamma=0.999),
    "DoubleREDQLoss_deprecated": lambda cls: cls(policy(), critic(), num_qvalue_nets=3),
    "DreamerActorLoss": dreamer_actor,
    "DreamerModelLoss": dreamer_model,
    "DreamerV3ActorLoss": dreamer_actor,
    "DreamerV3Loss": dreamer_v3,
    "DreamerV3ModelLoss": dreamer_v3_model,
    "DreamerV3ValueLoss": lambda cls: cls(value(), slow_critic_regularization=1.0),
    "DreamerValueLoss": lambda cls: cls(value()),
    "ExponentialQuadraticCost": lambda cls: cls(torch.ones(OBS), 2 * torch.eye(OBS)),
    "FQLLoss": flow,
    "GAILLoss": lambda cls: cls(head(Net(OBS + ACT, 1, nn.Sigmoid()), ["action"], ["d_logits"]), use_grad_penalty=True),
    "GRPOLoss": lambda cls: cls(LanguageModel(), kl_to_ref_coeff=0.1),
    "IPPOLoss": team,
    "IQLLoss": lambda cls: sharing(cls, policy, critic, value, num_qvalue_nets=1, **_APART),
    "KLPENPPOLoss": lambda cls: cls(policy(), value()),
    "MAPPOLoss": lambda cls: team(cls, value_norm=modules.PopArtValueNorm(beta=0.9)),
    "OnlineDTLoss": lambda cls: cls(policy()),
    "PPOLoss": lambda cls: cls(policy(), value(), functional=False),
    "QMixerLoss": mixer,
    "REDQLoss": lambda cls: cls(policy(), critic(), num_qvalue_nets=3),
    "REDQLoss_deprecated": lambda cls: cls(policy(), critic(), num_qvalue_nets=3),
    "RNDLoss": lambda cls: cls(Net(OBS, 4), Net(OBS, 4), update_fraction=0.5),
    "ReinforceLoss": lambda cls: cls(policy(), value(), delay_value=True),
    "RewardModelLoss": lambda cls: cls(value(key="score"), center_coeff=0.1),
    "SACLoss": lambda cls: sharing(cls, policy, critic, min_alpha=0.1, max_alpha=5.0, **_APART),
    "SACLoss/v1": lambda cls: cls(policy(), critic(), value(), delay_actor=True, deactivate_vmap=True),
    "SFTLoss": lambda cls: cls(LanguageModel("history"), loss_function="minor_sft"),
    "TD3BCLoss": lambda cls: cls(actor(), critic(), action_spec=box()),
    "TD3Loss": lambda cls: sharing(cls, actor, _critics, **_BOUNDS),
    "TQCLoss": lambda cls: cls(policy(), critic(outputs=BINS), num_qvalue_nets=2),
    "TdMpc2Loss": tdmpc2,
    "TransitiveQLoss": goal_conditioned,
    "WorldModelLoss": lambda cls: cls(
        world_model(reward_head=("reward", 1), done_head=("done", 1)), losses=["reward", "done"]
    ),
}
_IN_TIME = ("Dreamer", "TdMpc2", "TransitiveQ")
_LANGUAGE = ("CISPO", "DAPO", "Distillation", "GRPO", "SFT")


def class_name(name):
    return name.partition("/")[0]


def stock_class(name):
    name = class_name(name)
    return next(getattr(module, name) for module in (objectives, llm, deprecated) if hasattr(module, name))


def factory(name, loss_class=None):
    return functools.partial(BUILDERS[name], loss_class or stock_class(name))


def batch_for(name):
    generator = torch.Generator().manual_seed(0)
    in_time = name.startswith(_IN_TIME) and not name.endswith("ActorLoss")
    size = (ROWS, STEPS) if in_time else (ROWS,)

    def draw(*shape):
        return torch.rand(*size, *shape, generator=generator) * 1.6 - 0.8

    if name.startswith(_LANGUAGE):
        return _language_batch(draw)
    if name == "ExponentialQuadraticCost":
        return TensorDict(observation={"mean": draw(OBS), "var": draw(OBS).exp().diag_embed()}, batch_size=size)
    done = draw(1) > 0.5
    after = {"observation": draw(OBS), "reward": draw(1), "done": done, "terminated": done.clone()}
    batch = TensorDict(observation=draw(OBS), action=draw(ACT), next=after, batch_size=size)
    batch.update({"action_log_prob": draw() - 2, "loc": draw(ACT), "scale": draw(ACT) + 1.5})
    if "DQN" in name or "Discrete" in name:
        batch["action"] = nn.functional.one_hot(batch["action"].argmax(-1), ACT)
    elif name.startswith("Dreamer"):
        batch.update({"state": draw(OBS), "belief": draw(OBS), "lambda_target": draw(1)})
        batch["next", "pixels"] = (draw(1, 2, 2).abs() * 255).to(torch.uint8 if "V3" in name else torch.float32) // 64
    elif name in ("IPPOLoss", "MAPPOLoss", "QMixerLoss"):
        action = draw(AGENTS, ACT).argmax(-1) if name == "QMixerLoss" else draw(AGENTS, ACT)
        agents = {"observation": draw(AGENTS, OBS), "action": action, "log_prob": draw(AGENTS) - 2}
        batch["agents"] = TensorDict(agents, [ROWS, AGENTS])
        batch["next", "agents"] = TensorDict({"observation": draw(AGENTS, OBS)}, [ROWS, AGENTS])
    extras = {
        "ACTLoss": {objectives.ACTLoss.default_keys.action_chunk: draw(STEPS, ACT)},
        "GAILLoss": {"collector_observation": draw(OBS), "collector_action": draw(ACT)},
        "RewardModelLoss": {("chosen", "observation"): draw(OBS), ("rejected", "observation"): draw(OBS)},
        "TransitiveQLoss": {"step_offset": torch.arange(STEPS).repeat(ROWS, 1)},
    }
    return batch.update(extras.get(name, {}))


def _language_batch(draw):
    tokens, everywhere = draw(STEPS, WORDS).argmax(-1), torch.ones(ROWS, STEPS, dtype=torch.bool)
    entries = {
        ("tokens", "full"): tokens,
        ("history", "full"): tokens.clone(),
        ("log_probs", "full"): draw(STEPS) - 2,
        ("masks", "all_assistant_mask"): everywhere,
        ("masks", "all_attention_mask"): everywhere.clone(),
        ("next", "ref_log_probs", "full"): draw(STEPS) - 2,
        ("next", "teacher_log_probs", "full"): draw(STEPS) - 2,
        "advantage": draw(1, 1),
    }
    return TensorDict(entries, [ROWS])
