"""Driving a batched env through resets and partial resets, and comparing what it gives."""

import torch
from tensordict import TensorDictBase


def exercise(env, seed=3, steps=4):
    """Episodes that last under ``steps`` steps end at different times in different envs."""
    torch.manual_seed(0)
    outputs = [torch.tensor(env.set_seed(seed) if seed is not None else 0), tensordict := env.reset()]
    for index in range(2 * steps):
        if index == 1:
            mask = torch.arange(env.batch_size[0], device=env.device)[:, None] == 1
            tensordict = env.reset(tensordict.clone().set("_reset", mask))
        stepped, tensordict = env.step_and_maybe_reset(env.rand_action(tensordict.clone()))
        outputs += [stepped, tensordict]
    return outputs


def assert_close(actual, expected, tolerance=1e-12):
    """The same keys, and the same values but for the rounding of vector operations."""
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(expected, TensorDictBase):
        assert (actual.shape, actual.device, actual.names) == (expected.shape, expected.device, expected.names)
        assert set(actual.keys()) == set(expected.keys())
        for key, value in expected.items():
            assert_close(actual[key], value, tolerance)
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
