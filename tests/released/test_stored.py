"""What each release has stored loads, and its run goes on as it did then."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torchrl.checkpoint import Checkpoint

import torchrl_devicefix
from tests.data.builders import KINDS
from tests.envs.gym.helpers import collector
from tests.evaluation.toys import forking
from tests.released import later_runs, pickled_batches, runs

since_0_2 = pytest.mark.parametrize("stored", ["0.2.0"], indirect=True)


@pytest.fixture(params=["0.1.0", "0.2.0"])
def stored(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def seed(stored):
    """0.1.0 stored no seed, so its states resume in an env with any."""
    return 1 if stored.name == "0.1.0" else 0


def assert_goes_on(stored, name, results):
    # Another processor, or another MuJoCo, may round differently.
    torch.testing.assert_close(results, torch.load(stored / "expected.pt")[name], rtol=1e-4, atol=1e-5)


def assert_collects_on(stored, name, made):
    try:
        made.load_state_dict(torch.load(stored / f"{name}.pt"))
        assert_goes_on(stored, name, runs.plain(runs.batches(made)))
    finally:
        made.shutdown()


@pytest.mark.parametrize("name", runs.COLLECTORS)
@pytest.mark.usefixtures("served")
def test_a_collector(stored, name, seed):
    torch.manual_seed(1)
    assert_collects_on(stored, f"collector_{name}", runs.COLLECTORS[name](seed))


@pytest.mark.parametrize("name", runs.SIMULATIONS)
def test_a_simulation(stored, name):
    env = runs.SIMULATIONS[name](1)
    env.set_simulation_state(torch.load(stored / f"simulation_{name}.pt"))
    assert_goes_on(stored, f"simulation_{name}", runs.plain(runs.play(env, 12)))


@pytest.mark.parametrize("format", runs.TRAINER_FORMATS)
def test_a_trainer(stored, format, seed, monkeypatch, tmp_path):
    monkeypatch.setenv("CKPT_BACKEND", "memmap" if format == "memmap" else "torch")
    copied = shutil.copytree(stored, tmp_path / "stored")  # a load may map the files for writing
    resumed = runs.trainer(format, 32, seed).load_from_file(copied / f"trainer_{format}")
    assert_goes_on(stored, f"trainer_{format}", runs.trained(resumed))


def test_a_recorder(stored, seed):
    if stored.name == "0.1.0":  # the stored return counts a cut-off episode
        torchrl_devicefix.patch(skip="recorder.whole_episodes")
    hook = runs.evaluation(seed)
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


@since_0_2
@pytest.mark.parametrize("name", later_runs.ENVS)
def test_a_collector_on_each_kind_of_env(stored, name):
    assert_collects_on(stored, f"env_{name}", collector(later_runs.ENVS[name](), frames=6))


@since_0_2
@pytest.mark.parametrize("name", later_runs.ENVS)
@pytest.mark.parametrize("steps", [0, 5])
def test_the_simulation_of_each_kind_of_env(stored, name, steps):
    runs.play(env := later_runs.ENVS[name](), steps, env.reset())
    env.set_simulation_state(torch.load(stored / f"simulation_of_{name}.pt"))
    assert_goes_on(stored, f"simulation_of_{name}", runs.plain(runs.play(env, 9)))
    env.close()


@since_0_2
@pytest.mark.parametrize("name", later_runs.PICKLED_ENVS)
def test_a_pickled_env(stored, name):
    env = pickle.loads((stored / f"env_{name}.pickle").read_bytes())
    state = env.get_simulation_state()
    for _ in range(2):
        assert_goes_on(stored, f"pickle_of_{name}", runs.plain(runs.play(env, 9)))
        env.set_simulation_state(state)


@pytest.fixture(scope="module")
def batches():
    pytest.importorskip("mujoco.batch")
    return pickled_batches.read(Path(__file__).with_name("0.2.0"))


@pytest.mark.parametrize("name", pickled_batches.BATCHES)
def test_a_pickled_batch(batches, name):
    (data, expected), (dumps, loads) = batches[name], pickled_batches.BATCHES[name][-1]
    env, following = loads(data)
    stored_again = loads(dumps((env, following)))
    for results in (pickled_batches.go_on(env, following), pickled_batches.go_on(*stored_again)):
        for step, theirs in zip(results, map(dict, expected), strict=True):
            if "pixels" in theirs:  # another renderer may draw an edge differently
                assert (step.pop("pixels").float() - theirs.pop("pixels")).abs().mean() < 2
            torch.testing.assert_close(step, theirs, rtol=1e-4, atol=1e-5)


def test_a_pickled_batch_has_todays_methods(batches):
    env, following = pickled_batches.torch_loads(batches["midway"][0])
    assert env.num_threads == 2
    assert len(set(env.get_model("geom_pos", "target")[:, 0])) == 3
    env.set_model({("body_mass", "hand"): [1.0, 2.0, 3.0]})
    state, expected = env.get_simulation_state(), pickled_batches.go_on(env, following.clone())
    (other := pickled_batches.BATCHES["midway"][0]()).set_simulation_state(state)
    assert other.get_model("body_mass", "hand").tolist() == [1, 2, 3]
    torch.testing.assert_close(pickled_batches.go_on(other, following), expected, rtol=0, atol=0)


@since_0_2
@pytest.mark.parametrize("name", later_runs.EVALUATORS)
def test_an_evaluator(stored, name):
    with forking():
        (evaluator := later_runs.EVALUATORS[name]()).load_state_dict(torch.load(stored / f"evaluator_{name}.pt"))
        try:
            assert_goes_on(stored, f"evaluator_{name}", later_runs.returns(evaluator))
        finally:
            evaluator.shutdown()


@since_0_2
@pytest.mark.filterwarnings("ignore")
def test_each_kind_of_buffer(stored):
    expected = torch.load(stored / "expected.pt")
    for name, make in KINDS.items():
        file = stored / "buffers" / later_runs.buffer_file(name)
        (by_state := make()).load_state_dict(torch.load(f"{file}.pt"))
        Checkpoint(buffer=(by_dump := make())).load(f"{file}.zip")
        assert later_runs.samples(name, by_state) == later_runs.samples(name, by_dump) == expected[f"buffer_{name}"]
