"""The PPO example, at a scale at which it learns in seconds."""

import importlib.util

import torch

from tests.processes import ROOT


def test_it_learns_and_plots_its_returns(tmp_path):
    spec = importlib.util.spec_from_file_location("ppo_dmcontrol", ROOT / "examples" / "ppo_dmcontrol.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    vars(example).update(ENVS=16, FRAME_SKIP=10, STEPS_PER_BATCH=100, MINIBATCHES=2, LEARNING_RATE=3e-3)
    threads = torch.get_num_threads()
    points = example.main(["--frames", "12800", "--out", str(tmp_path)])
    torch.set_num_threads(threads)
    assert [frames for frames, _ in points] == list(range(1600, 12801, 1600))
    assert points[-1][1] > 1.5 * points[0][1]
    assert (tmp_path / "returns.png").stat().st_size
