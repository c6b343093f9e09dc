"""An env that has not been reset goes through each of the Trainer's checkpoint formats."""

import pytest
import torch
from torchrl.checkpoint import Checkpoint, StateDictCheckpointAdapter
from torchrl.envs import CatFrames, TimeMaxPool

from tests.envs.transforms.envs import assert_same, snapshot, ticker, used


def make():
    return ticker(CatFrames(3, -1, ["observation"]), TimeMaxPool(["observation"], T=2))


def through_torch_save(source, target, path):
    torch.save(source.state_dict(), path)
    target.load_state_dict(torch.load(path, weights_only=True, mmap=True))


def through_checkpoint(payload_format):
    def route(source, target, path):
        adapter = StateDictCheckpointAdapter(payload_format)
        Checkpoint().register("env", source, adapter=adapter).save(path)
        Checkpoint().register("env", target, adapter=adapter).load(path)

    return route


ROUTES = {name: through_checkpoint(name) for name in ("directory", "archive", "consolidated", "torch")}


@pytest.mark.fixes("catframes.state", "transforms.time_max_pool", raises=ValueError, match="uninitialized")
@pytest.mark.parametrize("route", [through_torch_save, *ROUTES.values()], ids=["torch.save", *ROUTES])
def test_unused_and_used_state_survive_a_file(route, tmp_path):
    target = used(make())
    route(make(), target, tmp_path / "unused")
    assert_same(snapshot(target), snapshot(make()))
    source = used(make())
    route(source, target, tmp_path / "used")
    assert_same(snapshot(target), snapshot(source))
