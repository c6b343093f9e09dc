import pytest
import torch
from torch.optim import lr_scheduler
from torchrl.checkpoint import Checkpoint, CheckpointError, StateDictCheckpointAdapter
from torchrl.collectors import MultiSyncCollector

from tests.collectors.builders import HiddenDrift, assert_same, collector_of, counted, gaussian_policy, stacked
from tests.collectors.test_resume import take
from tests.evaluation.toys import forking
from tests.trainers.builders import assert_same_weights, plain_trainer, trained, weights
from torchrl_devicefix.testing import check_resume


@pytest.mark.fixes("checkpoint.loading", raises=CheckpointError)
@pytest.mark.parametrize("payload", ["directory", "torch"])
def test_the_device_of_the_save_need_not_be_here(payload, tmp_path, monkeypatch):
    saved, loaded = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    adapter = StateDictCheckpointAdapter(payload)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(torch.serialization, "location_tag", lambda storage: "cuda:77")
        Checkpoint().register("policy", saved, adapter=adapter).save(tmp_path / "run")
    for file in tmp_path.rglob("state.json"):
        file.write_text(file.read_text().replace('"cpu"', '"cuda:77"'))
    Checkpoint().register("policy", loaded, adapter=adapter).load(tmp_path / "run")
    assert torch.equal(loaded.weight, saved.weight)


@pytest.mark.fixes("checkpoint.loading", match="changed")
def test_a_failed_load_changes_no_component(tmp_path):
    def make(width):
        torch.manual_seed(width)
        collector = collector_of(stacked(HiddenDrift()), gaussian_policy(4))
        return {"a_collector": collector, "counts": {"step": width}, "last": torch.nn.Linear(width, 1)}

    Checkpoint(**make(1)).save(tmp_path / "run")
    expected, run = take(make(2)["a_collector"]), make(2)
    with pytest.raises(CheckpointError, match="'last'"):
        Checkpoint(**run).load(tmp_path / "run")
    assert run["counts"] == {"step": 2}, "changed"
    assert_same(take(run["a_collector"]), expected)


@pytest.mark.fixes("checkpoint.loading", raises=pytest.fail.Exception, match="DID NOT RAISE")
def test_a_short_file_is_refused_unless_its_component_is_not_asked_for(tmp_path):
    checkpoint = Checkpoint(a=torch.nn.Linear(8, 8), b=torch.nn.Linear(1, 1))
    file = next(checkpoint.save(tmp_path / "run").glob("*/*-a/*/*.memmap"))
    file.write_bytes(file.read_bytes()[:4])
    checkpoint.load(tmp_path / "run", components=["b"])
    with pytest.raises(CheckpointError, match="truncated"):
        checkpoint.load(tmp_path / "run")


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4, 4]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [4]
    ),
}


@pytest.mark.parametrize("name", ["a_scheduler", "scheduler"])  # loaded before and after the optimizer
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_go_on(kind, name):
    def build():
        optimizer = torch.optim.Adam((model := torch.nn.Linear(1, 1)).parameters())
        return {"model": model, "optimizer": optimizer, name: SCHEDULERS[kind](optimizer)}

    def advance(run):
        for _ in range(3):
            run["optimizer"].zero_grad()
            run["model"](torch.ones(1)).backward()
            run["optimizer"].step()
            run[name].step()

    check_resume(build, advance)


@forking()
def test_a_loop_over_a_multi_process_collector_needs_no_rng_component():
    def advance(run):
        batch = run["collector"].next()
        return batch["action"], torch.rand(2)

    check_resume(
        lambda: {"collector": MultiSyncCollector([counted] * 2, gaussian_policy(), frames_per_batch=4)},
        advance,
        ignore=["collector.traj_pool"],
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.fixes("trainers.resume", "collectors.resume", raises=(AttributeError, CheckpointError), match="env")
@pytest.mark.parametrize("format", ["directory", None])
def test_a_trainer_loads_after_it_has_trained(format, tmp_path):
    trainer = plain_trainer(save_trainer_file=tmp_path / "run", checkpoint=format and Checkpoint(format=format))
    saved = trained(trainer)
    for weight in trainer.loss_module.parameters():
        weight.data.zero_()
    assert_same_weights(weights(trainer.load_from_file(tmp_path / "run")), saved)
