"""Every transform with state keeps the contract that users check their own against."""

import pytest
import torch
from torch import nn
from torchrl.envs import Compose, transforms

from tests.stock import stock_torchrl
from torchrl_devicefix.envs.transforms import cat_frames, derived_tensors, normalization, time_max_pool, vecnorm
from torchrl_devicefix.testing import check_transform

OBS = ["observation"]
# The fix, the module of its drop-in, the class, its arguments, and the scenarios that it does not promise.
STATEFUL = [
    ("catframes.state", cat_frames, "CatFrames", lambda: (3, -1, OBS, ["stack"]), ()),
    ("transforms.time_max_pool", time_max_pool, "TimeMaxPool", lambda: (OBS, OBS, 2), ()),
    ("transforms.loc_and_scale", normalization, "ObservationNorm", lambda: (None, None, OBS), ()),
    ("transforms.loc_and_scale", normalization, "ActionScaling", lambda: (), ()),
    # The clones of a VecNorm share its statistics by design.
    ("transforms.vecnorm", vecnorm, "VecNorm", lambda: ([*OBS, "reward"],), ["copy.clone"]),
    ("transforms.vecnorm", vecnorm, "VecNormV2", lambda: ([*OBS, "reward"],), ()),
    ("transforms.rnd", normalization, "RNDTransform", lambda: (nn.Linear(3, 2), nn.Linear(3, 2), OBS), ()),
    ("transforms.derived_tensors", derived_tensors, "ActionDiscretizer", lambda: (4,), ()),
]


def contract_test(fix, module, name, arguments, skip):
    @pytest.mark.fixes(fix, match="transform failed")
    def test(accelerator):
        skipped = [*skip, "load.inside_module"]  # stock fails that one whatever the transform
        check_transform(lambda: getattr(transforms, name)(*arguments()), device=accelerator, skip=skipped)

    return test


globals().update({f"test_{row[2]}": contract_test(*row) for row in STATEFUL})


@pytest.mark.parametrize(("fix", "module", "name", "arguments", "skip"), STATEFUL, ids=[row[2] for row in STATEFUL])
def test_drop_in_with_the_swap_off(fix, module, name, arguments, skip, accelerator):
    with stock_torchrl():
        check_transform(
            lambda: getattr(module, name)(*arguments()), device=accelerator, skip=[*skip, "load.inside_module"]
        )


@pytest.mark.fixes("transforms.env_in_module", match="load.inside_module")
def test_all_together(accelerator):
    def make():
        rows = sorted(STATEFUL, key=lambda row: row[2] == "ObservationNorm")  # no spec can be read through it yet
        return Compose(*(getattr(transforms, name)(*arguments()) for _, _, name, arguments, _ in rows))

    check_transform(make, device=accelerator, only=["move.back", "load.inside_module", "copy.pickle"])


@pytest.mark.fixes("transforms.derived_tensors", match="_horizons")
def test_random_truncation(accelerator):
    def make():
        return Compose(transforms.StepCounter(), transforms.RandomTruncationTransform(1, 3, prob=1.0))

    check_transform(make, device=accelerator, only=["move", "copy"])


def test_uneven_random_action_intervals(accelerator):
    def make():
        sampling = transforms.ActionDiscretizer.SamplingStrategy.RANDOM
        return transforms.ActionDiscretizer(torch.tensor([2, 3]), sampling=sampling)

    check_transform(make, device=accelerator)
