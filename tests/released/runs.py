"""The runs whose state each release has stored. A stored state is tied to its run, so add runs and change none."""

import itertools

import torch
from tensordict import TensorDict
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import MultiSyncCollector
from torchrl.data import Bounded
from torchrl.envs import CatFrames, DMControlEnv, DMControlWrapper, SerialEnv, TrajCounter, TransformedEnv
from torchrl.modules import EGreedyModule

import torchrl_devicefix as plugin
from tests.collectors.builders import collector_of, counted, gaussian_policy, linear_policy, parallel, stacked
from tests.envs.dm_control.helpers import Walk, play, slider
from tests.trainers.builders import SPEC, algorithm_trainer, critic, weights
from tests.trainers.recorder.toys import recorder


def reacher(seed=None):
    """Its task draws a part of the model at each reset."""
    return DMControlEnv("reacher", "easy", time_limit=0.19, seed=seed)


def multi_collector(seed):
    collector = MultiSyncCollector([stacked] * 2, gaussian_policy(4), frames_per_batch=8, cat_results="stack")
    collector.set_seed(seed)
    return collector


COLLECTORS = {
    "dm_control": lambda seed: collector_of(
        TransformedEnv(reacher(), CatFrames(N=2, dim=-1, in_keys=["position"])), None, seed
    ),
    "parallel": lambda seed: collector_of(stacked(parallel(counted)), gaussian_policy(4, generator=seed), seed),
    "trajectories": lambda seed: collector_of(
        SerialEnv(2, stacked), gaussian_policy(4), seed, trajs_per_batch=1, traj_format="cat"
    ),
    "multi": multi_collector,
}
SIMULATIONS = {
    "suite": reacher,
    "composer": lambda seed: DMControlWrapper(slider(seed)),
    "python": lambda seed: DMControlWrapper(Walk(seed)),
}
TRAINER_FORMATS = ("directory", "archive", "torch", "memmap")


def batches(collector, count=2):
    return [batch.exclude("collector").clone() for batch in itertools.islice(collector, count)]


def trainer(format, frames, seed, file=None):
    checkpoint = Checkpoint(format=format) if format in ("directory", "archive") else None
    return algorithm_trainer("DQN", frames, seed=seed, checkpoint=checkpoint, save_trainer_file=file)


def trained(trainer):
    trainer.train()
    return weights(trainer)


def evaluation(seed):
    torch.manual_seed(0)
    env = SerialEnv(2, stacked)
    env.set_seed(seed)
    return recorder(env, linear_policy(4))


def scores(hook):
    return {key: value for key, value in hook(None).items() if isinstance(value, torch.Tensor)}


def noted_modules():
    """Modules that keep a part of their state in the metadata of a state dict."""
    env = stacked().append_transform(TrajCounter())
    return torch.nn.ModuleDict({"env": env.transform, "greedy": EGreedyModule(SPEC, annealing_num_steps=10**9)}), env


def drop_ins():
    """An instance from each module that defines drop-ins which pickle, and every drop-in class."""
    torch.manual_seed(0)
    transforms = plugin.Compose(
        plugin.CatFrames(N=2, dim=-1, in_keys=["position"]),
        plugin.TimeMaxPool(["velocity"], T=2),
        plugin.ObservationNorm(1.0, 2.0, in_keys=["velocity"]),
        plugin.VecNormV2(["position"]),
    )
    env = plugin.TransformedEnv(plugin.DMControlWrapper(Walk(0)), plugin.CatFrames(N=2, dim=-1, in_keys=["position"]))
    env.reset()
    actor = plugin.Actor(torch.nn.Linear(4, 1), spec=SPEC)
    return {
        "classes": {name: getattr(plugin, name) for name in plugin.__all__ if name[0].isupper()},
        "env": env,
        "transforms": transforms,
        "hash": plugin.Hash(["observation"], ["hash"]),
        "noise": plugin.AdditiveGaussianModule(Bounded(-1, 1, (1,))),
        "loss": plugin.DDPGLoss(actor, critic("action")),
    }


def use_drop_ins(objects):
    torch.manual_seed(0)
    step = {"observation": torch.ones(2, 4), "reward": torch.ones(2, 1), "done": torch.zeros(2, 1, dtype=torch.bool)}
    batch = TensorDict({"observation": torch.rand(2, 4), "action": torch.rand(2, 1), "next": step}, [2])
    return [*play(objects["env"], 5), objects["loss"](batch).detach(), objects["noise"](batch.select("action"))]


def plain(results):
    """Tensors in dicts and lists, which any later version of tensordict reads."""
    return [result.flatten_keys().to_dict() if hasattr(result, "to_dict") else result for result in results]
