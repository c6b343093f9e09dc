"""What surviving preemption costs: python benchmarks/preemption.py [FOLDER]

A flush and a background thread cost waiting, so these figures are wall time as well as CPU time. Each is the median of
interleaved rounds. FOLDER is on the disk to measure; the default is the current one.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from timing import Work, stock
from torchrl import data
from torchrl.checkpoint import Checkpoint
from torchrl.modules import MLP

from torchrl_devicefix.swap import changed_results


def compare(title: str, works: Mapping[str, tuple[Callable[[], Any], Work]], rounds: int = 15) -> None:
    """The last is the plugin's."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, (context, work) in works.items():
            with context():
                wall, cpu = time.perf_counter(), time.process_time()
                work()
                times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    *others, (_, (wall, cpu)) = [
        (name, [statistics.median(column) for column in zip(*rows[1:], strict=True)]) for name, rows in times.items()
    ]
    ratios = (f"{wall / own[0]:.2f}x wall and {cpu / own[1]:.2f}x CPU of {name}" for name, own in others)
    print(f"{title}: {wall * 1e3:.0f} ms; {'; '.join(ratios)}")


def saves(title: str, folder: Path, **components: Any) -> None:
    checkpoint = Checkpoint(**components)
    files = [file.read_bytes() for file in checkpoint.save(folder / "plugin").rglob("*") if file.is_file()]

    def write_and_flush() -> None:
        for number, content in enumerate(files):
            with open(folder / f"{number}.new", "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(folder / f"{number}.new", folder / str(number))

    works = {
        "writing and flushing the same files": (contextlib.nullcontext, write_and_flush),
        "stock, which does not flush": (stock, lambda: checkpoint.save(folder / "stock")),
        "plugin": (contextlib.nullcontext, lambda: checkpoint.save(folder / "plugin")),
    }
    compare(f"{title}, {sum(map(len, files)) / 1e6:.0f} MB in {len(files)} files", works, rounds=7)


def filled(shape: tuple[int, ...], rows: int, **options: Any) -> data.ReplayBuffer:
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(rows), **options)
    buffer.extend(TensorDict(observation=torch.rand(rows, *shape), action=torch.rand(rows, 6), batch_size=[rows]))
    return buffer


def prefetching(title: str, shape: tuple[int, ...], learns: bool = True, **options: Any) -> None:
    network = MLP(17, 1, num_cells=[256, 256])

    def loop() -> Work:
        buffer = filled(shape, 2000, batch_size=256, prefetch=3, **options)

        def work() -> None:
            for _ in range(30):
                batch = buffer.sample()
                if learns:
                    network(batch["observation"].flatten(1)[:, :17]).sum().backward()
            buffer.synchronize()

        return work

    compare(title, {"stock": (stock, loop()), "plugin": (contextlib.nullcontext, loop())})


def noisy(batch: TensorDict) -> TensorDict:
    return batch.set("observation", batch["observation"] + torch.randn_like(batch["observation"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as folder:
        saves("Saving a buffer", Path(folder), buffer=filled((250,), 100_000))
        saves("Saving networks", Path(folder), networks=MLP(256, 256, num_cells=[256] * 49))
    prefetching("30 updates on prefetched states", (17,), transform=lambda batch: batch.to("cpu"))
    prefetching("30 updates on prefetched images", (3, 32, 32))
    prefetching("30 updates on prefetched images with noise", (3, 32, 32), transform=noisy)
    prefetching("30 prefetched batches and no other work", (17,), learns=False)
    seconds = min(timeit.repeat(lambda: changed_results("buffers.prefetch"), number=100_000, repeat=5)) / 100_000
    print(f"Noting again that a fix has changed results: {seconds * 1e9:.0f} ns")
