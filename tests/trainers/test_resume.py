import functools
import shutil

import pytest
import torch
from torchrl.checkpoint import Checkpoint, CheckpointError, GlobalRNGState
from torchrl.envs.transforms import MultiStepTransform

from tests.collectors.builders import collector_of, counted, linear_policy
from tests.stock import stock_torchrl
from tests.trainers.builders import (
    algorithm_trainer,
    assert_same_weights,
    make_env,
    plain_trainer,
    replay_buffer,
    trained,
    weights,
)
from torchrl_devicefix.collectors.drop_ins import Collector
from torchrl_devicefix.trainers.drop_ins import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")
FORMATS = ["directory", "archive", "torch", "memmap"]


@pytest.fixture
def options(request, monkeypatch):
    """Makes the trainer's arguments for a format."""
    if request.param in ("directory", "archive"):
        return lambda: {"checkpoint": Checkpoint(format=request.param)}
    monkeypatch.setenv("CKPT_BACKEND", request.param)
    return dict


def in_formats(*formats):
    return pytest.mark.parametrize("options", formats or FORMATS, indirect=True)


def check_resumes(make, options, file, make_resumed=None):
    expected = trained(make(frames=32))
    make(frames=16, save_trainer_file=file, **options()).train()
    resumed = (make_resumed or make)(frames=32, seed=None, **options()).load_from_file(file)
    assert_same_weights(trained(resumed), expected)
    return resumed


@pytest.mark.fixes("trainers.resume", match="differs")
@in_formats()
def test_a_resumed_run_has_the_same_weights(options, tmp_path):
    check_resumes(plain_trainer, options, tmp_path / "run")


@in_formats("directory", "torch")
@pytest.mark.parametrize("name", ["DQN", "TD3", "PPO"])
def test_algorithm_trainers(name, options, tmp_path):
    resumed = check_resumes(functools.partial(algorithm_trainer, name), options, tmp_path / "run")
    assert name != "DQN" or resumed.greedy_module.eps.item() == pytest.approx(0.68)


@in_formats("directory", "torch", "memmap")
def test_the_transitions_that_a_multi_step_buffer_holds_back(options, tmp_path):
    def make(**kwargs):
        return algorithm_trainer("SAC", replay_buffer=replay_buffer(transform=MultiStepTransform(2, 0.9)), **kwargs)

    check_resumes(make, options, tmp_path / "run")


@in_formats("directory")
def test_a_collector_that_was_behind_the_learner_still_is(sim, options, tmp_path):
    devices = {"policy_device": sim, "storing_device": "cpu"}
    check_resumes(functools.partial(plain_trainer, collector=devices), options, tmp_path / "run")


@in_formats("directory", "torch")
def test_a_collector_without_a_policy(options, tmp_path):
    def make(frames, seed=0, **kwargs):
        trainer = plain_trainer(frames, seed=seed, kind=with_random_actions(frames, seed), **kwargs)
        trainer._post_steps_ops.clear()
        return trainer

    def with_random_actions(frames, seed):
        def build(collector, **kwargs):
            return Trainer(collector=collector_of(make_env(), None, seed, total_frames=frames), **kwargs)

        return build

    check_resumes(make, options, tmp_path / "run")


@in_formats("directory")
def test_the_drop_in_carries_its_fixes_with_the_swap_off(options, tmp_path):
    with stock_torchrl():
        make = functools.partial(plain_trainer, kind=Trainer, collector={"kind": Collector})
        check_resumes(make, options, tmp_path / "run")


@in_formats("directory", "torch", "memmap")
def test_a_checkpoint_from_another_device(sim, options, tmp_path):
    for saved_on, loaded_on in ((sim, "cpu"), ("cpu", sim)):
        first = plain_trainer(
            8, saved_on, buffer=replay_buffer(saved_on), save_trainer_file=tmp_path / "run", **options()
        )
        saved, buffer = trained(first), replay_buffer(loaded_on)
        resumed = plain_trainer(16, loaded_on, seed=1, buffer=buffer, **options()).load_from_file(tmp_path / "run")
        assert_same_weights(weights(resumed), saved)
        resumed.train()
        assert len(buffer) == 16 and buffer.sample()["action"].device == torch.device(loaded_on)


@in_formats("directory", "torch", "memmap")
def test_stock_and_the_plugin_load_each_others_checkpoints(options, tmp_path):
    def save(name):
        return trained(algorithm_trainer("DQN", save_trainer_file=tmp_path / name, **options()))

    def load(name):
        return algorithm_trainer("DQN", frames=24, seed=1, **options()).load_from_file(tmp_path / name)

    ours = save("ours")
    with stock_torchrl():
        theirs = save("theirs")
        assert_same_weights(weights(load("ours")), ours)
    resumed = load("theirs")
    assert_same_weights(weights(resumed), theirs)
    resumed.train()
    assert resumed.greedy_module.eps.item() == pytest.approx(0.76, abs=1e-5)


@in_formats("torch")
def test_a_legacy_checkpoint_names_no_device_that_another_process_could_not_read(sim, options, tmp_path):
    plain_trainer(8, sim, buffer=replay_buffer(sim), save_trainer_file=tmp_path / "run").train()
    state = torch.load(tmp_path / "run", map_location="cpu")
    levels = state["replay_buffer"]["replay_buffer"]["_storage"]["_storage"]._metadata.values()
    assert {level["device"] for level in levels} == {None}


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def damaged_copies(good, folder):
    """Each with one file cut short: one of every kind, in each component."""
    kinds = {}
    for file in sorted(good.rglob("*.*")) if good.is_dir() else [good]:
        if file.is_file():
            kinds[file.relative_to(good).parts[:2], file.suffix] = file.relative_to(good)
    for index, name in enumerate(kinds.values()):
        copy = folder / f"damaged{index}"
        (shutil.copytree if good.is_dir() else shutil.copy)(good, copy)
        halve(copy / name)
        yield copy


@in_formats()
def test_a_truncated_checkpoint_raises_and_changes_nothing(options, tmp_path):
    plain_trainer(seed=1, save_trainer_file=tmp_path / "run", **options()).train()
    expected, trainer = trained(plain_trainer()), plain_trainer(**options())
    for damaged in damaged_copies(tmp_path / "run", tmp_path):
        with pytest.raises(CheckpointError):
            trainer.load_from_file(damaged)
    assert_same_weights(trained(trainer), expected)


@in_formats("directory", "torch")
def test_a_checkpoint_of_another_collector_raises_and_changes_nothing(options, tmp_path):
    other = plain_trainer(seed=1, save_trainer_file=tmp_path / "run", **options())
    stranger = collector_of(counted(), linear_policy())
    other.collector.state_dict = stranger.state_dict
    other.train()
    expected, trainer = trained(plain_trainer()), plain_trainer(**options())
    with pytest.raises((RuntimeError, ValueError), match=r"does not fit this env|Missing key"):
        trainer.load_from_file(tmp_path / "run")
    assert_same_weights(trained(trainer), expected)


@in_formats("directory", "torch")
def test_a_failed_load_leaves_a_wrapped_collector_alone(options, tmp_path):
    make = functools.partial(algorithm_trainer, "OfflineToOnline", frames=8)
    other = make(seed=1, save_trainer_file=tmp_path / "run", **options())
    other.register_module("extra", torch.nn.Linear(1, 1))
    other.train()
    trainer = make(**options())
    trainer.register_module("extra", torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="size mismatch"):
        trainer.load_from_file(tmp_path / "run")
    assert trainer.collector.state_dict()["collector"]["frames"] == 0


def test_an_incomplete_state_is_named():
    trainer = plain_trainer()
    state = trainer.state_dict()
    del state["replay_buffer"]
    with pytest.raises(KeyError, match="lacks 'replay_buffer'"):
        trainer.load_state_dict(state)


def test_a_buffer_that_the_legacy_format_cannot_hold_is_left_out_with_a_warning():
    buffer = replay_buffer()
    buffer.sampler.state_dict = lambda: {"tree": object()}
    with pytest.warns(UserWarning, match="cannot hold the trainer's replay_buffer"):
        algorithm_trainer("DQN", replay_buffer=buffer).state_dict()


@pytest.mark.fixes("trainers.components", raises=RuntimeError, match="non-initialized storage")
def test_a_checkpoint_before_the_first_write(tmp_path):
    trainer = plain_trainer(save_trainer_file=tmp_path / "run", checkpoint=Checkpoint())
    trainer.save_trainer(force_save=True)
    expected = trained(plain_trainer())
    assert_same_weights(trained(plain_trainer(seed=None).load_from_file(tmp_path / "run")), expected)


@pytest.mark.fixes("trainers.components", raises=RuntimeError, match="CUDA is unavailable")
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_random_streams_from_a_machine_with_cuda():
    state = {**GlobalRNGState().state_dict(), "torch_cuda": [torch.zeros(16, dtype=torch.uint8)]}
    expected = torch.rand(2)
    GlobalRNGState().load_state_dict(state)
    assert torch.equal(torch.rand(2), expected)
