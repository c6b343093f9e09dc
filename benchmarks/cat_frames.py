"""Online frame stacking, against stock: python benchmarks/cat_frames.py"""

import functools

import torch
from tensordict import TensorDict
from timing import Work, stock_and_plugin
from torchrl.envs import CatFrames

FRAMES = 4
# Name, batch size, frame shape, dtype, and steps in a round.
WORKLOADS = [
    ("3x84x84 float32", (), (3, 84, 84), torch.float32, 500),
    ("64x1x84x84 uint8", (64,), (1, 84, 84), torch.uint8, 100),
    ("17-vector float32", (), (17,), torch.float32, 2000),
]


def stacking(batch: tuple[int, ...], shape: tuple[int, ...], dtype: torch.dtype, steps: int) -> Work:
    transform = CatFrames(FRAMES, dim=-len(shape), in_keys=["frame"], out_keys=["stack"], reset_key="_reset")
    data = TensorDict({"frame": torch.randint(255, batch + shape).to(dtype)}, batch)
    transform._reset(data, data)

    def work() -> None:
        for _ in range(steps):
            transform._step(data, data)

    return work


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{'frame':20}{'stock':>12}{'plugin':>12}{'speed-up':>10}")
    for name, batch, shape, dtype, steps in WORKLOADS:
        stock, plugin = stock_and_plugin(functools.partial(stacking, batch, shape, dtype, steps), rounds=21)
        print(f"{name:20}{stock / steps * 1e6:9.1f} us{plugin / steps * 1e6:9.1f} us{stock / plugin:9.1f}x")
