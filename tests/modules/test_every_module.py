"""Every module of ``torchrl.modules`` is built and moved, so that one which keeps something behind is noticed."""

import importlib
import inspect
import pkgutil

import pytest
import torch
import torchrl.modules as modules
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.distributions import AffineTransform, ComposeTransform, TanhTransform
from torchrl.data import Bounded, Composite, OneHot, Unbounded
from torchrl.envs import ExplorationType, ModelBasedEnvBase, set_exploration_type
from torchrl.modules.models.exploration import gSDEModule
from torchrl.modules.models.tdmpc2 import TdMpc2QEnsemble, _TdMpc2PolicyPrior
from torchrl.objectives.value import TDLambdaEstimator

from tests.objectives import zoo
from torchrl_devicefix.diagnostics.inventory import walk

pytestmark = pytest.mark.filterwarnings("ignore")


def every_class():
    for found in pkgutil.walk_packages(modules.__path__, "torchrl.modules."):
        for cls in vars(importlib.import_module(found.name)).values():
            if isinstance(cls, type) and issubclass(cls, nn.Module) and cls.__module__ == found.name:
                yield cls


def box():
    return Bounded(-torch.ones(2), torch.ones(2))


def squash():
    return ComposeTransform([TanhTransform(), AffineTransform(torch.zeros(2), torch.tensor([1.0, 0.5])).inv])


def layer(inputs="observation", output="action"):
    return Module(nn.Linear(2, 2), [inputs], [output])


class Imagined(ModelBasedEnvBase):
    def __init__(self, device="cpu"):
        step = Module(modules.MLP(5, 3, num_cells=[]), ["state", "action"], ["state"])
        super().__init__(modules.WorldModelWrapper(step, Module(nn.Linear(3, 1), ["state"], ["reward"])), device=device)
        self.observation_spec, self.state_spec = Composite(state=Unbounded(3)), Composite(state=Unbounded(3))
        self.action_spec, self.reward_spec = box(), Unbounded(1)

    def _reset(self, tensordict=None):
        return self.observation_spec.zero()


def advantage():
    return TDLambdaEstimator(gamma=0.9, lmbda=0.9, value_network=Module(nn.Linear(3, 1), ["state"], ["state_value"]))


def tdmpc2_planner():
    loss = zoo.factory("TdMpc2Loss")()
    parts = {type(child): child for child in loss.children()}
    prior = next(child for child in loss.children() if isinstance(getattr(child, "module", None), _TdMpc2PolicyPrior))
    return {"world_model": parts[modules.WorldModel], "policy_prior": prior, "q_ensemble": parts[TdMpc2QEnsemble]}


def rssm(cls):
    return cls(action_spec=box(), hidden_dim=2, rnn_hidden_dim=2, num_categoricals=2, num_classes=2, action_dim=2)


def posterior():
    return modules.RSSMPosteriorV3(hidden_dim=2, num_categoricals=2, num_classes=2, rnn_hidden_dim=2, obs_embed_dim=2)


# By the name of a parameter. One that is required and not listed gets 2. Whatever could hold a tensor is given one.
GIVEN = {
    **dict.fromkeys(["spec", "action_spec"], box),
    **dict.fromkeys(["x0", "high", "max_action", "support"], lambda: torch.ones(2)),
    "low": lambda: -torch.ones(2),
    "c": lambda: torch.tensor(1.5),
    "transform": squash,
    "distribution_kwargs": lambda: {"transforms": [squash()], "high": torch.ones(2)},
    "decision_spec": lambda: Composite(goal=box()),
    "device": lambda: "cpu",
}
REQUIRED = {
    **dict.fromkeys(["module", "policy", "actor", "rssm_prior", "rssm_posterior", "transition_model"], layer),
    **dict.fromkeys(["common_operator", "policy_operator", "value_operator", "reward_model"], layer),
    **dict.fromkeys(["encoder", "dynamics", "reward_head"], layer),
    **dict.fromkeys(["network", "velocity_network", "score_network", "operator", "model", "func"], nn.Identity),
    "in_keys": lambda: ["loc"],
    "out_keys": lambda: ["action"],
    "env": Imagined,
    "advantage_module": advantage,
    "state_shape": lambda: (2,),
    "action_space": lambda: "one-hot",
    "q_networks": lambda: [nn.Linear(2, 2), nn.Linear(2, 2)],
    "prior": lambda: rssm(modules.RSSMPriorV3),
    "posterior": posterior,
    **dict.fromkeys(["p", "dropout", "unimix", "vmin", "log_std_min"], lambda: 0.5),
}
SPECIAL = {
    "TdMpc2Planner": tdmpc2_planner,
    "QValueModule": lambda: {"spec": OneHot(2)},
    "DistributionalQValueModule": lambda: {"spec": OneHot(2)},
}
NOT_BUILT = set()


def build(cls):
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    arguments = {one.name: REQUIRED.get(one.name, lambda: 2)() for one in named if one.default is one.empty}
    arguments |= {one.name: GIVEN[one.name]() for one in named if one.name in GIVEN}
    arguments |= SPECIAL.get(cls.__name__, dict)()
    return cls(*arguments.pop("*", ()), **arguments)


def left_behind(module, is_there):
    for node in walk([("", module)]):
        in_template = node.is_leaf and node.device == torch.device("meta")
        if (node.is_leaf or isinstance(node.value, torch.device)) and not in_template and not is_there(node):
            yield node.path


BUILT = [cls for cls in every_class() if not inspect.isabstract(cls) and cls.__name__ not in NOT_BUILT]


@pytest.mark.parametrize("cls", BUILT, ids=lambda cls: cls.__name__)
def test_nothing_stays_behind(cls, accelerator):
    parent = nn.ModuleList([build(cls)]).double()
    assert not list(left_behind(parent, lambda node: getattr(node.value, "dtype", None) != torch.float32))
    parent.float().to(accelerator)
    assert not list(left_behind(parent, lambda node: getattr(node.value, "device", node.value) == accelerator))


@pytest.mark.fixes("modules.attributes", raises=(RuntimeError, AssertionError))
@pytest.mark.parametrize("through_a_parent", [False, True])
def test_gsde_squashes_as_before_and_the_given_transform_stays(through_a_parent, accelerator):
    noise, inputs = (
        gSDEModule(2, 3, transform=(given := squash())),
        [torch.randn(4, *size) for size in ([2], [3], [2, 3])],
    )
    with set_exploration_type(ExplorationType.RANDOM):
        expected = noise(*inputs)[2]
        (nn.ModuleList([noise]) if through_a_parent else noise).to(accelerator)
        torch.testing.assert_close(noise(*(tensor.to(accelerator) for tensor in inputs))[2].cpu(), expected)
    assert given(torch.ones(2)).is_cpu


@pytest.mark.fixes("modules.planners", raises=(RuntimeError, AssertionError, NotImplementedError))
@pytest.mark.parametrize("cls", [modules.CEMPlanner, modules.MPPIPlanner])
@pytest.mark.parametrize("way", ["to", "batch without a device", "cast", "assign"])
def test_a_planner_plans_where_it_is(cls, way, accelerator):
    planner, batch = build(cls), TensorDict(state=torch.zeros(3), device="cpu")
    if way == "cast":
        assert planner.double()(batch.to(torch.float64))["action"].dtype == torch.float64
        return
    if way == "assign":
        planner.to("meta").load_state_dict(build(cls).to(accelerator).state_dict(), assign=True)
    else:
        planner.to(accelerator)
    batch = batch.to(accelerator)
    assert planner(batch.clear_device_() if "without" in way else batch)["action"].device == accelerator
