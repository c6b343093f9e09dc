"""A Collector on cheetah-run with a 64x64 MLP policy: its speed, and its traffic when the policy is on a device.

python benchmarks/collectors.py [DEVICE]
"""

import contextlib
import sys

import torch
from timing import Work, stock, stock_and_plugin
from torchrl.collectors import Collector
from torchrl.envs import DMControlEnv
from torchrl.modules import MLP, Actor

from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.testing import simulated_device

STEPS = 1000


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = MLP(17, 6, num_cells=[64, 64])

    def forward(self, position: torch.Tensor, velocity: torch.Tensor) -> torch.Tensor:
        return self.mlp(torch.cat([position, velocity], -1).float()).tanh().double()


def one_batch(**devices: object) -> Work:
    env = DMControlEnv("cheetah", "run")
    env.set_seed(0)
    torch.manual_seed(0)
    policy = Actor(Network(), in_keys=["position", "velocity"])
    return iter(
        Collector(env, policy, frames_per_batch=STEPS, auto_register_policy_transforms=False, **devices)
    ).__next__


def main() -> None:
    torch.set_num_threads(1)
    before, after = (seconds / STEPS * 1e6 for seconds in stock_and_plugin(one_batch))
    print(f"CPU time of a step: stock {before:.0f} us, plugin {after:.0f} us, {before / after:.2f}x")

    device = torch.device(sys.argv[1]) if len(sys.argv) > 1 else simulated_device()
    if device.type not in ("cuda", "mps", "npu"):
        torch.npu = torch.get_device_module(device)  # stock accepts no other name
    print(f"A step with the policy on {device}, and the env and the storage on the CPU:")
    for name, context in (("stock", stock), ("plugin", contextlib.nullcontext)):
        with context(), count_transfers():  # stock picks its waiting function when it is built
            collect = one_batch(policy_device=device, env_device="cpu", storing_device="cpu")
            with count_transfers() as counted:
                collect()
        print(
            f"  {name}: {counted.uploads / STEPS:.1f} uploads, {counted.downloads / STEPS:.1f} downloads,"
            f" {counted.waits / STEPS:.1f} waits"
        )


if __name__ == "__main__":
    main()
