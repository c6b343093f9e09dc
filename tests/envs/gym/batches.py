"""A batch on threads, and stock's vector env of the same arguments."""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torchrl.envs import GymEnv

from tests.stock import stock_torchrl
from torchrl_devicefix.workers.gym_layers import is_threaded

forked = functools.partial(AsyncVectorEnv, context="fork")  # a spawned worker takes seconds to import torch


def threaded(name, num_envs=3, **kwargs):
    env = GymEnv(name, num_envs=num_envs, **kwargs)
    assert is_threaded(env.base_env._env)
    return env


def in_processes(name, num_envs=3, kind=forked, **kwargs):
    with mock.patch.object(GymEnv, "_async_env", staticmethod(kind)):
        return GymEnv(name, num_envs=num_envs, **kwargs)


def in_turn(name, num_envs=3, **kwargs):
    """Gymnasium's own envs in this process, where a test can reach them."""
    return in_processes(name, num_envs, SyncVectorEnv, **kwargs)


def on_both(run, name, **kwargs):
    """What ``run`` returns for the batch, and on stock torchrl for its vector env."""
    results = []
    for context, make in ((contextlib.nullcontext, threaded), (stock_torchrl, in_processes)):
        with context():
            torch.manual_seed(0)
            with contextlib.closing(make(name, **kwargs)) as env:
                results.append(run(env))
    return results


def drive(env, steps, tensordict=None, seed=0):
    """Each step and what follows it."""
    if tensordict is None:
        env.set_seed(seed)
        tensordict = env.reset()
    torch.manual_seed(seed)
    results = [tensordict := tensordict.clone()]
    for _ in range(steps):
        stepped, tensordict = env.step_and_maybe_reset(env.rand_action(tensordict.copy()))
        results += [stepped, tensordict]
    return results


def assert_equal(actual, expected):
    """For what a vector env returns: equal bit for bit, in dtypes and in the order of keys too."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_equal(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    else:
        assert actual == expected
