"""Running one program on stock and with the plugin, and comparing all that it can see."""

import cProfile
import pstats

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torchrl import envs
from torchrl.collectors import Collector

from tests.stock import stock_torchrl


def _stepping(env, steps=6):
    data, seen = env.reset(), []
    for _ in range(steps):
        stepped, data = env.step_and_maybe_reset(env.rand_action(data))
        seen += [stepped, data.copy()]
    return seen


def _past_the_end(env):
    data, seen = env.reset(), []
    for _ in range(5):
        seen.append(env.step(env.rand_action(data)))
        data = env.step_mdp(seen[-1])
    return seen


LOOPS = {
    "step_and_maybe_reset": _stepping,
    "step": _past_the_end,
    "until done": lambda env: [env.rollout(6)],
    "nonstop": lambda env: [env.rollout(6, break_when_any_done=False)],
    "collector": lambda env: [batch.clone() for batch in Collector(env, frames_per_batch=4, total_frames=8)],
}


class Logged(envs.Transform):
    """Notes each call, with the keys that it sees, and scribbles on its input."""

    def __init__(self, log, inverse=None):
        super().__init__()
        self.log, self.inverse = log.append, inverse

    def _inv_call(self, data):
        self.log(("inverse", list(data.keys())))
        return data if self.inverse is None else self.inverse(data)

    def _step(self, inputs, outputs):
        self.log(("step", list(inputs.keys()), [(key, getattr(value, "shape", 0)) for key, value in outputs.items()]))
        inputs.set("scribble", torch.zeros(inputs.shape))
        return outputs

    def _reset(self, inputs, outputs):
        self.log(("reset", list(outputs.keys())))
        return outputs

    def _post_step_mdp_hooks(self, stepped, following):
        self.log(("hook", list(following.keys())))
        return stepped, following


def described(value, storages):
    """Everything about some data, with a number for each piece of memory, so that aliases must agree too."""
    if isinstance(value, list):
        return [described(item, storages) for item in value]
    if isinstance(value, TensorDictBase):
        entries = [(key, described(item, storages)) for key, item in value.items()]
        return type(value), value.shape, value.device, value.names, entries
    if is_tensor_collection(value):
        return value.tolist()
    memory = storages.setdefault(value.untyped_storage().data_ptr(), len(storages))
    return value.dtype, value.shape, value.device, memory, value.detach().cpu().numpy().tobytes()


def outcome(program):
    """``program`` takes a log, and returns data."""
    torch.manual_seed(0)
    log = []
    try:
        data = described(program(log), {})
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return error
    return data, log, torch.rand(1).item()


def assert_as_stock(program, may_fail=False):
    """Returns whether the program runs."""
    with stock_torchrl():
        expected = outcome(program)
    if isinstance(expected, Exception):
        if may_fail:
            return False
        raise expected
    if isinstance(got := outcome(program), Exception):
        raise got
    for ours, theirs in zip(got, expected, strict=True):
        assert ours == theirs
    return True


def functions_called(work):
    with cProfile.Profile() as profile:
        work()
    return {name for file, _, name in pstats.Stats(profile).stats if "torchrl_devicefix" not in file}


def warmed_up(env):
    """A function that takes a step which ends no episode."""
    env.set_seed(0)
    _, data = env.step_and_maybe_reset(env.rand_action(env.reset()))
    env.rand_action(data)
    return lambda: env.step_and_maybe_reset(data.copy())
