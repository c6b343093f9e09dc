import re

from tests.processes import ROOT, python


def test_the_unedited_script_runs_on_the_simulated_device_and_evaluates(tmp_path):
    script = ROOT / "examples" / "hydra_recorder" / "train.py"
    small = ["frames=150", "trainer.collector.frames_per_batch=50", "trainer.collector.init_random_frames=100"]
    small += ["trainer.optim_steps_per_batch=2", "trainer.replay_buffer.batch_size=16"]
    done = python("-m", "torchrl_devicefix", "run", "--sim", script, "device=sim", *small, cwd=tmp_path)
    assert "150/150" in done.stderr
    assert len(set(re.findall(r"total_r_evaluation: ([\d.]+)", done.stderr))) == 2
