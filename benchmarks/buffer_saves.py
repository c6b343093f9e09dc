"""Time and extra memory of saving and loading a replay buffer: python benchmarks/buffer_saves.py [--gigabytes 2 0.2]

Times are given as multiples of writing the same bytes to a new file. Memory is the growth of the process's peak
resident size, less the rows that a new buffer has to take, as a share of the buffer's size. It needs Linux.
"""

import argparse
import contextlib
import gc
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tensordict import TensorDict
from timing import Work, stock
from torchrl.checkpoint import Checkpoint
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

FRAME = (4, 84, 84)
ROW_BYTES = 2 * 4 * 84 * 84


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(work: Work) -> tuple[float, int]:
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak
    before, start = resident("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - start, resident("VmHWM") - before


def new_buffer(rows: int) -> TensorDictReplayBuffer:
    return TensorDictReplayBuffer(storage=LazyTensorStorage(rows), batch_size=32)


def full_buffer(rows: int) -> TensorDictReplayBuffer:
    buffer, pixels = new_buffer(rows), torch.randint(256, (256, *FRAME), dtype=torch.uint8)
    while len(buffer) < rows:
        buffer.extend(TensorDict({"pixels": pixels, ("next", "pixels"): pixels}, [256]))
    return buffer


def seconds_to_write(buffer: TensorDictReplayBuffer, file: Path) -> float:
    """The second of two writes, since a virtual machine is several times slower on pages that it has left idle."""
    for _ in range(2):
        start = time.perf_counter()
        with file.open("wb") as stream:
            for tensor in buffer[:].values(True, True):
                stream.write(tensor.numpy().data)
        seconds = time.perf_counter() - start
        file.unlink()
    return seconds


def operations(buffer: TensorDictReplayBuffer, path: Path) -> Iterator[tuple[str, Callable[[], object], bool]]:
    """Each with whether it fills a new buffer."""
    rows = len(buffer)
    new = new_buffer(rows)  # freeing it is not timed
    yield "dumps", lambda: buffer.dumps(path), False
    yield "loads, used buffer", lambda: buffer.loads(path), False
    yield "loads, new buffer", lambda: new.loads(path), True
    new = new_buffer(rows)
    shutil.rmtree(path)
    yield "Checkpoint.save", lambda: Checkpoint(buffer=buffer).save(path), False
    yield "Checkpoint.load, used buffer", lambda: Checkpoint(buffer=buffer).load(path), False
    shutil.rmtree(path)
    state = buffer.state_dict()
    yield "load_state_dict, new buffer", lambda: new.load_state_dict(state), True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[2, 0.2])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for gigabytes in arguments.gigabytes:
        rows = round(gigabytes * 1e9 / ROW_BYTES)
        buffer, size, writes, results = full_buffer(rows), rows * ROW_BYTES, [], defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(arguments.rounds):
                for contender, context in (("stock", stock), ("plugin", contextlib.nullcontext)):
                    with context():
                        for name, work, fills in operations(buffer, Path(folder, "saved")):
                            gc.collect()  # a dropped buffer is in a reference cycle
                            writes.append(seconds_to_write(buffer, Path(folder, "bytes")))
                            seconds, memory = measured(work)
                            results[name, contender].append((seconds, max(0, memory / size - fills)))
        write = statistics.median(writes)
        print(f"\n{gigabytes} GB, written in {write:.2f} s\n{'':30}{'stock':>16}{'plugin':>16}")
        for name in dict.fromkeys(name for name, _ in results):
            cells = (zip(*results[name, contender], strict=True) for contender in ("stock", "plugin"))
            print(f"{name:30}" + "".join(f"{statistics.median(t) / write:8.2f}x{max(m):7.1%}" for t, m in cells))


if __name__ == "__main__":
    main()
