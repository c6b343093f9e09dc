"""The main job, with few updates a batch so that it is quick."""

import importlib.util
import json

import pytest
import torch

from tests.processes import ROOT, run_code

EXAMPLE = ROOT / "examples" / "sac_dmcontrol.py"
# Batches of 30 frames end in the middle of the episodes of 125.
SMALL = {"FRAMES_PER_BATCH": 30, "UPDATES_PER_BATCH": 2, "RANDOM_FRAMES": 60, "BUFFER_FRAMES": 500, "EPISODES": 1}


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("sac_dmcontrol", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(SMALL)
    return module


def train(example, out, frames, *options, device="cpu"):
    return example.main(["--out", str(out), "--frames", str(frames), "--device", str(device), *options])


def returns(trainer):
    return trainer.checkpoint.components["returns"]


def test_a_run_resumed_in_a_new_process_ends_with_the_same_weights(example, tmp_path):
    unbroken = train(example, tmp_path / "unbroken", 300)
    train(example, tmp_path / "resumed", 90)
    done = run_code(
        f"""
        import json, sys, torch
        sys.path.insert(0, {str(EXAMPLE.parent)!r})
        import sac_dmcontrol as example
        vars(example).update({SMALL!r})
        trainer = example.main(["--out", "resumed", "--frames", "300", "--device", "cpu", "--resume"])
        torch.save(trainer.loss_module.state_dict(), "weights.pt")
        print(json.dumps(trainer.checkpoint.components["returns"]))
        """,
        cwd=tmp_path,
        MUJOCO_GL=None,
        DISPLAY=None,
    )
    assert "Resumed at 90 frames" in done.stdout
    assert "300/300" in done.stderr  # the progress bar
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), unbroken.loss_module.state_dict(), rtol=0, atol=0)
    assert json.loads(done.stdout.splitlines()[-1]) == returns(unbroken)
    assert [frames for frames, _ in returns(unbroken)] == [0, 150, 300]
    assert (tmp_path / "resumed" / "returns.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [[], ["--pixels"]], ids=["states", "pixels"])
def test_it_trains_on_the_accelerator_and_resumes_on_the_cpu(example, tmp_path, accelerator, options, monkeypatch):
    monkeypatch.setattr(example, "IMAGE_SIZE", 16)
    first = train(example, tmp_path, 60, *options, device=accelerator)
    assert {parameter.device for parameter in first.loss_module.parameters()} == {accelerator}
    second = train(example, tmp_path, 90, "--resume", *options)
    assert second.collected_frames == 90
    assert returns(second) == returns(first)
    pairs = zip(first.loss_module.parameters(), second.loss_module.parameters(), strict=True)
    assert 0 < max((before.cpu() - after).abs().max() for before, after in pairs) < 0.05  # two more updates


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--resume"], "no checkpoint in"),
        (["--frames", "0"], "must be positive"),
        (["--device", "gpu"], "--device gpu"),
    ],
)
def test_bad_arguments_are_named(example, tmp_path, capsys, options, message):
    with pytest.raises(SystemExit) as caught:
        example.main(["--out", str(tmp_path), *options])
    assert message in f"{caught.value} {capsys.readouterr().err}"
