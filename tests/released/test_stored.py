"""What each release has stored loads, and its run goes on as it did then."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

import torchrl_devicefix
from tests.released import runs


@pytest.fixture(params=["0.1.0"])
def stored(request):
    return Path(__file__).with_name(request.param)


def assert_goes_on(stored, name, results):
    # Another processor, or another MuJoCo, may round differently.
    torch.testing.assert_close(results, torch.load(stored / "expected.pt")[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", runs.COLLECTORS)
@pytest.mark.usefixtures("served")
def test_a_collector(stored, name):
    torch.manual_seed(1)
    collector = runs.COLLECTORS[name](1)
    try:
        collector.load_state_dict(torch.load(stored / f"collector_{name}.pt"))
        assert_goes_on(stored, f"collector_{name}", runs.plain(runs.batches(collector)))
    finally:
        collector.shutdown()


@pytest.mark.parametrize("name", runs.SIMULATIONS)
def test_a_simulation(stored, name):
    env = runs.SIMULATIONS[name](1)
    env.set_simulation_state(torch.load(stored / f"simulation_{name}.pt"))
    assert_goes_on(stored, f"simulation_{name}", runs.plain(runs.play(env, 12)))


@pytest.mark.parametrize("format", runs.TRAINER_FORMATS)
def test_a_trainer(stored, format, monkeypatch, tmp_path):
    monkeypatch.setenv("CKPT_BACKEND", "memmap" if format == "memmap" else "torch")
    copied = shutil.copytree(stored, tmp_path / "stored")  # a load may map the files for writing
    resumed = runs.trainer(format, 32, 1).load_from_file(copied / f"trainer_{format}")
    assert_goes_on(stored, f"trainer_{format}", runs.trained(resumed))


def test_a_recorder(stored):
    torchrl_devicefix.patch(skip="recorder.whole_episodes")  # the stored return counts a cut-off episode
    hook = runs.evaluation(1)
    hook.load_state_dict(torch.load(stored / "recorder.pt"))
    assert_goes_on(stored, "recorder", runs.scores(hook))


def test_notes_in_the_metadata_of_modules(stored):
    modules, env = runs.noted_modules()
    modules.load_state_dict(torch.load(stored / "modules.pt"))
    assert modules["greedy"]._annealed_steps == 7
    assert_goes_on(stored, "modules", env.reset()["traj_count"])


def test_pickles_of_drop_ins(stored):
    objects = pickle.loads((stored / "drop_ins.pickle").read_bytes())
    assert all(cls is getattr(torchrl_devicefix, name) for name, cls in objects["classes"].items())
    assert type(objects["hash"]) is torchrl_devicefix.Hash
    assert_goes_on(stored, "drop_ins", runs.plain(runs.use_drop_ins(objects)))
