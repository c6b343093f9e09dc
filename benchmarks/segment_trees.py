"""Time the NumPy segment trees against torchrl's compiled ones: python benchmarks/segment_trees.py [--build-dir DIR]

Where the compiled ones do not import, they are built once from torchrl's shipped sources, with c++.
"""

import argparse
import contextlib
import functools
import importlib
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
import torchrl
from tensordict import TensorDict
from timing import Work, median_seconds
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

from torchrl_devicefix.data.trees import MinTree, SumTree

SIZE, BATCH, CALLS = 1_000_000, 256, 200


def compiled_trees(folder: Path) -> ModuleType:
    with contextlib.suppress(ImportError):
        return importlib.import_module("torchrl._torchrl")
    if not (library := folder / "_torchrl.so").exists():
        folder.mkdir(exist_ok=True)
        sources, home = Path(torchrl.__file__).with_name("csrc"), Path(torch.__file__).parent
        includes = [home / "include", home / "include/torch/csrc/api/include", sysconfig.get_paths()["include"]]
        command = ["c++", "-O3", "-DNDEBUG", "-std=c++20", "-shared", "-fPIC", *sources.glob("*.cpp"), "-o", library]
        links = [f"-L{home / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10", "-ltorch_python"]
        subprocess.run([*command, *(f"-I{path}" for path in includes), *links], check=True)
    sys.path.append(str(folder))
    return importlib.import_module("_torchrl")


def buffer_with(sums: object, minima: object) -> TensorDictPrioritizedReplayBuffer:
    buffer = TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=LazyTensorStorage(SIZE), batch_size=BATCH)
    buffer.sampler._sum_tree, buffer.sampler._min_tree = sums, minima
    torch.manual_seed(0)
    index = buffer.extend(TensorDict(observation=torch.rand(SIZE - 1, 4), batch_size=[SIZE - 1]))
    buffer.update_priority(index, torch.rand(SIZE - 1))
    return buffer


def through_buffer(buffer: TensorDictPrioritizedReplayBuffer, priorities: torch.Tensor) -> torch.Tensor:
    buffer.update_priority(index := buffer.sample()["index"], priorities)
    return index


def through_sampler(buffer: TensorDictPrioritizedReplayBuffer, priorities: torch.Tensor) -> torch.Tensor:
    index, _ = buffer.sampler.sample(buffer.storage, BATCH)
    buffer.sampler.update_priority(index, priorities)
    return index


def trees_alone(buffer: TensorDictPrioritizedReplayBuffer, priorities: torch.Tensor) -> torch.Tensor:
    sums, minima = buffer.sampler._sum_tree, buffer.sampler._min_tree
    minima.query(0, SIZE - 1)
    index = torch.from_numpy(sums.scan_lower_bound(np.random.uniform(0, sums.query(0, SIZE - 1), BATCH)))
    sums[index] = minima[index] = priorities
    return index


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=Path(tempfile.gettempdir(), f"torchrl-{torch.__version__}"))
    compiled = compiled_trees(parser.parse_args().build_dir)
    buffers = {
        "compiled": buffer_with(compiled.SumSegmentTreeFp32(SIZE), compiled.MinSegmentTreeFp32(SIZE)),
        "numpy": buffer_with(SumTree(SIZE, np.float32), MinTree(SIZE, np.float32)),
    }
    priorities = torch.rand(CALLS, BATCH)
    print(f"{'sample and update':20}{'compiled µs':>14}{'NumPy µs':>12}{'ratio':>9}")
    for step in (through_buffer, through_sampler, trees_alone):
        drawn = {name: [] for name in buffers}

        def work(name: str, step: Work = step, drawn: dict[str, list[torch.Tensor]] = drawn) -> None:
            np.random.seed(len(drawn[name]))
            drawn[name] += [step(buffers[name], row) for row in priorities]

        seconds = median_seconds(
            {name: (contextlib.nullcontext, lambda name=name: functools.partial(work, name)) for name in buffers}
        )
        assert torch.equal(*map(torch.cat, drawn.values())), "the two drew different samples"
        theirs, ours = (1e6 * total / CALLS for total in seconds.values())
        print(f"{step.__name__.replace('_', ' '):20}{theirs:14.0f}{ours:12.0f}{ours / theirs:8.2f}x")


if __name__ == "__main__":
    main()
