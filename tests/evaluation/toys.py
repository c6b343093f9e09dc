"""Both ways to evaluate behind one call, so that one test holds for the two."""

import contextlib

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Evaluator
from torchrl.envs import VecNorm, VecNormV2
from torchrl.trainers import EvaluatorHook

from tests.trainers.recorder.toys import recorder, transformed

NORMS = {
    "VecNorm": lambda: VecNorm(["observation"], new_api=False),
    "VecNormV2": lambda: VecNormV2(["observation"]),
}
WAYS = ["recorder", "first_done", "per_env"]


def normalised(kind="VecNormV2", seed=0):
    env = transformed(NORMS[kind]())
    env.set_seed(seed)
    return env


def linear(weight=0.5, bias=0.0, *layers):
    layer = torch.nn.Linear(1, 1)
    with torch.no_grad():
        layer.weight.fill_(weight)
        layer.bias.fill_(bias)
    return TensorDictModule(torch.nn.Sequential(layer, *layers), ["observation"], ["action"])


@contextlib.contextmanager
def evaluator(env, policy=None, **options):
    made = Evaluator(env, policy, **{"num_trajectories": 1, "max_steps": 4, **options})
    try:
        yield made
    finally:
        made.shutdown()


@contextlib.contextmanager
def evaluation(way, env, policy, trainer=None):
    """A function that gives the return of one episode."""
    if way == "recorder":
        hook = recorder(env, policy, record_frames=4)
        if trainer:
            hook.register(trainer)
        yield lambda: hook(None)["total_r_evaluation"].item()
        return
    with evaluator(env, policy, episode_sampling=way, num_trajectories=env.batch_size.numel()) as made:
        if trainer:
            EvaluatorHook(made, every_frames=1, policy="loss_module").register(trainer)
        yield lambda: made.evaluate()["eval/reward"]


def return_of(way, env, policy, trainer=None):
    with evaluation(way, env, policy, trainer) as evaluate:
        return evaluate()


@contextlib.contextmanager
def forking():
    """A spawned worker takes seconds to import torch."""
    before = torch.multiprocessing.get_start_method(allow_none=True)
    torch.multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        torch.multiprocessing.set_start_method(before, force=True)
