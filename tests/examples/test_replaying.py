"""Each example that trains ends with the same weights whether its calls are replayed or not."""

import importlib.util

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.processes import ROOT
from tests.replaying.runs import bits, eagerly, without_replaying
from torchrl_devicefix.replaying import program

SAC = {"FRAMES_PER_BATCH": 20, "UPDATES_PER_BATCH": 4, "RANDOM_FRAMES": 20, "BUFFER_FRAMES": 500, "EPISODES": 1}
RUNS = {
    "ppo_dmcontrol": ({"ENVS": 4, "STEPS_PER_BATCH": 10, "MINIBATCHES": 2}, "--frames 80"),
    "sac_dmcontrol": (SAC, "--frames 60 --device cpu"),
    "resumable_td3": ({"RANDOM_BATCHES": 1}, "--batches 3 --batch-frames 15 --updates 3"),
}


def weights_of(name, folder):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    example, trained = importlib.util.module_from_spec(spec), {}
    spec.loader.exec_module(example)
    vars(example).update(RUNS[name][0])
    options = [*RUNS[name][1].split(), "--out", str(folder)]
    with register_optimizer_step_post_hook(lambda optimizer, *_: trained.update({optimizer: None})):
        example.main(example.parse(options) if name == "resumable_td3" else options)
    return [bits(weight) for optimizer in trained for group in optimizer.param_groups for weight in group["params"]]


@pytest.mark.parametrize("name", RUNS)
def test_the_weights_are_the_same(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    replayed, run = set(), program.Program.run
    monkeypatch.setattr(program.Program, "run", lambda own, arguments: replayed.add(own) or run(own, arguments))
    with eagerly():
        ours = weights_of(name, tmp_path / "on")
    assert ours and any(own.fused for own in replayed) and len(replayed) > 1
    with without_replaying():
        assert ours == weights_of(name, tmp_path / "off")
