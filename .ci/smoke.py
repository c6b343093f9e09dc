"""Under `run --sim`: no fix is skipped, and a collector runs on the simulated GPU."""

import importlib
import sys
from importlib import metadata

import torch
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import Actor

import torchrl_devicefix
from torchrl_devicefix.swap.catalogue import all_fixes

print({name: metadata.version(name) for name in ("torch", "tensordict", "numpy", "gymnasium", "mujoco", "dm_control")})
if sys.argv[1] == "cuda-build":
    assert any(name.startswith("nvidia") for name in metadata.requires("torch") or ()), "this is torch's CPU build"
for fix in all_fixes().values():
    if fix.after.startswith("torchrl"):
        importlib.import_module(fix.after)
skipped = [(row.name, row.detail) for row in torchrl_devicefix.status() if row.state == "skipped"]
assert not skipped, skipped
policy = Actor(torch.nn.Linear(3, 1)).cuda()
assert Collector(GymEnv("Pendulum-v1", device="cuda"), policy, frames_per_batch=5).next()["action"].is_cuda
