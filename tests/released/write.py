"""Store what a release writes, and how each run went on: python -P tests/released/write.py FOLDER

Put a checkout of that release first on PYTHONPATH, without its tests, and this checkout second.
"""

import os
import pickle
import sys
import warnings
from pathlib import Path

import torch

from tests.released import runs


def write(folder):
    expected = {}
    for name, make in runs.COLLECTORS.items():
        torch.manual_seed(0)
        collector = make(0)
        iterator = iter(collector)
        runs.batches(iterator)
        torch.save(collector.state_dict(), folder / f"collector_{name}.pt")
        expected[f"collector_{name}"] = runs.plain(runs.batches(iterator))
        collector.shutdown()
    for name, make in runs.SIMULATIONS.items():
        env = make(0)
        runs.play(env, 3, env.reset())
        torch.save(env.get_simulation_state(), folder / f"simulation_{name}.pt")
        expected[f"simulation_{name}"] = runs.plain(runs.play(env, 12))
    for format in runs.TRAINER_FORMATS:
        os.environ["CKPT_BACKEND"] = "memmap" if format == "memmap" else "torch"
        runs.trainer(format, 16, 0, folder / f"trainer_{format}").train()
        resumed = runs.trainer(format, 32, 1).load_from_file(folder / f"trainer_{format}")
        expected[f"trainer_{format}"] = runs.trained(resumed)

    hook = runs.evaluation(0)
    runs.scores(hook)
    torch.save(hook.state_dict(), folder / "recorder.pt")
    expected["recorder"] = runs.scores(hook)

    modules, env = runs.noted_modules()
    env.rollout(12, break_when_any_done=False)
    modules["greedy"].step(7)
    torch.save(modules.state_dict(), folder / "modules.pt")
    expected["modules"] = env.reset()["traj_count"]

    (folder / "drop_ins.pickle").write_bytes(pickle.dumps(objects := runs.drop_ins()))
    expected["drop_ins"] = runs.plain(runs.use_drop_ins(objects))
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("Writing with", runs.plugin.__file__)
    (folder := Path(sys.argv[1])).mkdir()
    write(folder)
