"""Store what a release writes, and how each run went on: python -P tests/released/write.py FOLDER

Put a checkout of that release first on PYTHONPATH, without its tests, and this checkout second.
"""

import os
import pickle
import sys
import warnings
from pathlib import Path

import torch

from tests.data.builders import KINDS
from tests.envs.gym.helpers import collector, seeded
from tests.evaluation.toys import forking
from tests.released import later_runs, pickled_batches, runs


def write(folder):
    expected = {}
    for name, make in runs.COLLECTORS.items():
        torch.manual_seed(0)
        expected[f"collector_{name}"] = write_collector(make(0), folder / f"collector_{name}.pt")
    for name, make in runs.SIMULATIONS.items():
        env = make(0)
        runs.play(env, 3, env.reset())
        torch.save(env.get_simulation_state(), folder / f"simulation_{name}.pt")
        expected[f"simulation_{name}"] = runs.plain(runs.play(env, 12))
    for format in runs.TRAINER_FORMATS:
        os.environ["CKPT_BACKEND"] = "memmap" if format == "memmap" else "torch"
        runs.trainer(format, 16, 0, folder / f"trainer_{format}").train()
        resumed = runs.trainer(format, 32, 0).load_from_file(folder / f"trainer_{format}")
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
    torch.save(expected | write_later_runs(folder), folder / "expected.pt")


def write_collector(made, file):
    runs.batches(iterator := iter(made))
    torch.save(made.state_dict(), file)
    following = runs.plain(runs.batches(iterator))
    made.shutdown()
    return following


def write_later_runs(folder):
    expected = {}
    for name, make in later_runs.ENVS.items():
        expected[f"env_{name}"] = write_collector(collector(make(), frames=6), folder / f"env_{name}.pt")
        runs.play(env := seeded(make(), 0), 9, env.reset())
        torch.save(env.get_simulation_state(), folder / f"simulation_of_{name}.pt")
        expected[f"simulation_of_{name}"] = runs.plain(runs.play(env, 9))
        env.close()
    for name, make in later_runs.PICKLED_ENVS.items():
        runs.play(env := make(), 9, env.reset())
        (folder / f"env_{name}.pickle").write_bytes(pickle.dumps(env))
        expected[f"pickle_of_{name}"] = runs.plain(runs.play(env, 9))
    for name, make in later_runs.EVALUATORS.items():
        with forking():
            later_runs.returns(evaluator := make())
            torch.save(evaluator.state_dict(), folder / f"evaluator_{name}.pt")
            expected[f"evaluator_{name}"] = later_runs.returns(evaluator)
            evaluator.shutdown()
    pickled_batches.write(folder)
    (folder / "buffers").mkdir()
    for name in KINDS:
        expected[f"buffer_{name}"] = later_runs.samples(name, later_runs.save_buffer(name, folder / "buffers"))
    return expected


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("Writing with", runs.plugin.__file__)
    (folder := Path(sys.argv[1])).mkdir()
    write(folder)
