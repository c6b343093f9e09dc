"""Programs that are right on stock, and that the global hooks or the wrappers could disturb."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor
from torch import nn
from torchrl.data import OneHot
from torchrl.modules import EGreedyModule
from torchrl.objectives import SoftUpdate

from tests.objectives import zoo
from tests.objectives.test_buffers import Reassigns, dqn
from torchrl_devicefix.objectives import registry

pytestmark = pytest.mark.filterwarnings("ignore")


def test_modules_can_be_built_inside_a_graph():
    def scale(x, spec):
        return NormalParamExtractor()(x)[1] * EGreedyModule(spec, eps_init=0.5).eps

    arguments = torch.randn(4), OneHot(2)
    assert torch.equal(torch.compile(scale, backend="eager", fullgraph=True)(*arguments), scale(*arguments))


def test_an_optimizer_need_not_be_hashable():
    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return self is other

    weight = nn.Parameter(torch.ones(()))
    weight.backward()
    Comparable([weight], lr=0.25).step()
    assert weight == 0.75


def test_a_target_may_have_a_sparse_buffer():
    graph = nn.Identity()
    graph.register_buffer("edges", torch.eye(2).to_sparse())
    loss = dqn(graph)
    updater = SoftUpdate(loss, tau=0.5)
    loss.value_network_params["module", "0", "module", "0", "edges"].mul_(2)
    updater.step()
    assert loss.target_value_network_params["module", "0", "module", "0", "edges"].sum() == 4


def test_a_module_in_no_loss_looks_at_none(monkeypatch):
    loss, bystander = dqn(layer := Reassigns(zoo.OBS)), nn.BatchNorm1d(2)
    assert list(registry.losses_over(layer)) == [loss]
    monkeypatch.setattr(registry, "living", None)  # any look at the losses would raise
    bystander.running_mean = torch.ones(2)
    assert not list(registry.losses_over(bystander))


def test_a_loss_may_be_built_while_another_module_reassigns_a_buffer():
    """As by another thread."""
    losses = [dqn(layer := Reassigns(zoo.OBS)), dqn(layer)]
    found = registry.losses_over(layer)
    first = next(found)
    losses.append(dqn())
    assert [first, *found] == losses[:2]


def test_a_subclass_is_not_asked_to_move_before_it_is_built():
    class WithTable(EGreedyModule):
        def __init__(self):
            super().__init__(OneHot(2), device="cpu")
            self.table = torch.zeros(1)

        def _apply(self, fn):
            self.table = fn(self.table)
            return super()._apply(fn)

    assert WithTable().double().table.dtype == torch.float64
