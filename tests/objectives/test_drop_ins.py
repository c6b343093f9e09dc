"""What a drop-in loss must do for itself, because it is a subclass or because the swap is off."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.objectives import zoo
from tests.stock import stock_torchrl
from torchrl_devicefix.objectives import losses

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
SELECT = """
from tests.objectives import zoo
from torchrl_devicefix import DDPGLoss

loss = zoo.factory("DDPGLoss", DDPGLoss)().select_out_keys("loss_actor")
assert loss.out_keys == ["loss_actor"] and "loss_value" not in loss(zoo.batch_for("DDPGLoss"))
"""


def test_out_keys_can_be_selected(request):
    # In a new process, because the first instance of torchrl's own class would repair its subclasses too.
    result = subprocess.run([sys.executable, "-c", SELECT], cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_gamma_outlasts_meta_with_the_swap_off():
    with stock_torchrl():
        make = zoo.factory("DDPGLoss", losses.DDPGLoss)
        with torch.device("meta"):
            loss = make()
            loss.make_value_estimator(gamma=0.25)
        loss.to_empty(device="cpu").load_state_dict(make().state_dict())
    assert loss.value_estimator.gamma == 0.25


def test_lazy_buffers_get_targets_with_the_swap_off():
    with stock_torchrl():
        actor = zoo.greedy(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(zoo.ACT)))
        assert losses.DQNLoss(actor, action_space="one-hot")(zoo.batch_for("DQNLoss"))["loss"].isfinite()
