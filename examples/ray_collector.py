"""Collect stacked DMControl frames on Ray workers: python examples/ray_collector.py

It joins the cluster that RAY_ADDRESS names, or else starts one on this machine.
"""

import os
import tempfile
from pathlib import Path

import torch
from torchrl.envs import CatFrames, CatTensors, Compose, DMControlEnv, DoubleToFloat, TransformedEnv
from torchrl.modules import MLP, Actor

import torchrl_devicefix  # noqa: F401  # The only line that differs from a stock script. The workers need none.


def make_env() -> TransformedEnv:
    stack = Compose(CatTensors(out_key="observation"), DoubleToFloat(), CatFrames(3, dim=-1, in_keys=["observation"]))
    return TransformedEnv(DMControlEnv("cartpole", "swingup"), stack)


def collect(workers: int) -> None:
    from torchrl.collectors.distributed import RayCollector  # This imports ray, so it follows start_local_ray.

    policy = Actor(MLP(15, 1, num_cells=[64], activate_last_layer=True))
    # This raises, with their names, if any workers lack the driver's version of the package.
    collector = RayCollector([make_env] * workers, policy, frames_per_batch=200, total_frames=600, sync=True)
    try:
        for batch in collector:
            print(f"{batch.numel()} frames, mean reward {batch['next', 'reward'].mean():.4f}")
            with torch.no_grad():  # Your optimiser step goes here.
                for parameter in policy.parameters():
                    parameter.add_(0.01 * torch.randn_like(parameter))
            collector.update_policy_weights_()
    finally:
        collector.shutdown()


def start_local_ray(cpus: int) -> None:
    """Start Ray on loopback. By default it looks for its address, and for a cloud around it, on the network."""
    home = tempfile.mkdtemp()
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=100 * 2**20)


if __name__ == "__main__":
    if "RAY_ADDRESS" not in os.environ:
        start_local_ray(cpus=2)
    collect(workers=2)
