"""The batches that release 0.2.0 has pickled. To write them alone, run this file as ``write.py`` is run, on its folder.

Each model has 12 MB of textures. They are painted grey, so that the file is small.
"""

import io
import lzma
import pickle
import sys
from pathlib import Path

import cloudpickle
import torch
from torchrl.envs import Compose, DMControlEnv, DoubleToFloat, RewardSum, StepCounter, TransformedEnv

from tests.released.runs import plain, play

FILE = "batches.xz"


def batch(domain, task, **kwargs):
    env = DMControlEnv(domain, task, num_envs=3, seed=0, **kwargs)
    env._episodes.pool.physics.model.tex_data[:] = 128
    return env


def transformed(env):
    return TransformedEnv(env, Compose(DoubleToFloat(), RewardSum(), StepCounter(6)))


def torch_dumps(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def torch_loads(data):
    return torch.load(io.BytesIO(data), weights_only=False)


PICKLE, CLOUDPICKLE, TORCH = (pickle.dumps, pickle.loads), (cloudpickle.dumps, pickle.loads), (torch_dumps, torch_loads)
# The env, the steps that it has taken, and how it is stored. A reacher's envs differ in their models.
BATCHES = {
    "fresh": (lambda: batch("reacher", "easy", time_limit=0.19), None, PICKLE),
    "midway": (lambda: batch("reacher", "easy", time_limit=0.19, num_threads=2), 4, TORCH),
    "transformed": (lambda: transformed(batch("cheetah", "run", frame_skip=2)), 8, CLOUDPICKLE),
    "pixels": (
        lambda: batch(
            "cartpole", "swingup", time_limit=0.06, from_pixels=True, render_kwargs={"height": 8, "width": 8}
        ),
        2,
        PICKLE,
    ),
}


def go_on(env, following):
    return plain(play(env, 9, env.reset() if following is None else following))


def write(folder):
    stored = {}
    for name, (make, steps, (dumps, loads)) in BATCHES.items():
        env, following = make(), None
        if steps is not None:
            torch.manual_seed(0)
            following = env.reset()
            for _ in range(steps):
                _, following = env.step_and_maybe_reset(env.rand_action(following))
        data = dumps((env, following))
        stored[name] = data, torch_dumps(go_on(*loads(data)))
    (folder / FILE).write_bytes(lzma.compress(pickle.dumps(stored)))


def read(folder):
    """By name, the pickle of an env and its next input, and what ``go_on`` gave for it under that release."""
    stored = pickle.loads(lzma.decompress((folder / FILE).read_bytes()))
    return {name: (data, torch_loads(results)) for name, (data, results) in stored.items()}


if __name__ == "__main__":
    write(Path(sys.argv[1]))
