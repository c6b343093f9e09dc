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
from torchrl.modules.llm import TransformersWrapper
from torchrl.modules.models.cross_group_critic import CrossCriticGroupSpec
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
    return {
        "world_model": parts[modules.WorldModel],
        "policy_prior": prior,
        "q_ensemble": parts[TdMpc2QEnsemble],
        "action_dim": 2,
    }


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
RECURRENT = {"input_size": 2, "hidden_size": 2, "in_key": "observation", "out_key": "features"}
TEAM = {"centralized": False, "share_params": True}
SPECIAL = {
    "TdMpc2Planner": tdmpc2_planner,
    **dict.fromkeys(["QValueModule", "DistributionalQValueModule"], lambda: {"spec": OneHot(2)}),
    **dict.fromkeys(["QValueActor", "DistributionalQValueActor"], lambda: {"spec": OneHot(2), "module": nn.Identity()}),
    **dict.fromkeys(["DreamerV3BlockGRU", "DreamerV3BlockGRUCell"], lambda: {"hidden_size": 8}),
    **dict.fromkeys(["LSTMModule", "GRUModule"], RECURRENT.copy),
    **dict.fromkeys(["MultiAgentMLP", "MultiAgentConvNet"], TEAM.copy),
    "TransformerModule": lambda: {**RECURRENT, "num_heads": 1, "max_seq_len": 4},
    "DreamerV3ImageDecoder": lambda: {"in_features": 8},
    "MLP": lambda: {"out_features": 2},
    "ConsistentDropoutModule": lambda: {"in_keys": "observation"},
    "CrossGroupCritic": lambda: {"group_map": {"team": CrossCriticGroupSpec(2, 2, "observation", "value")}},
    "LMHeadActorValueOperator": lambda: {
        "base_model": nn.ModuleDict({"lm_head": nn.Linear(2, 2), "transformer": nn.Identity()})
    },
    "SafeProbabilisticTensorDictSequential": lambda: {"*": [layer(), build(modules.SafeProbabilisticModule)]},
    "ComposeValueTransform": lambda: {"*": [modules.SymLogValueTransform()]},
}
NOT_BUILT = {
    *("NormalParamWrapper", "EGreedyWrapper", "AdditiveGaussianWrapper", "OrnsteinUhlenbeckProcessWrapper"),  # removed
    *("MultiAgentNetBase", "_CrossGroupNet"),  # built as part of another
    *("SGLangWrapper", "vLLMWrapper", "GPT2RewardModel"),  # they need a server or a download
}


def build(cls):
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    arguments = {one.name: REQUIRED.get(one.name, lambda: 2)() for one in named if one.default is one.empty}
    arguments |= {one.name: GIVEN[one.name]() for one in named if one.name in GIVEN}
    arguments |= SPECIAL.get(cls.__name__, dict)()
    return cls(*arguments.pop("*", ()), **arguments)


def left_behind(module, is_there):
    held = (node for node in walk([("", module)]) if node.is_leaf or isinstance(node.value, torch.device))
    stateless = torch.device("meta")
    return [node.path for node in held if getattr(node.value, "device", None) != stateless and not is_there(node.value)]


BUILT = [cls for cls in every_class() if not inspect.isabstract(cls) and cls.__name__ not in NOT_BUILT]


@pytest.mark.parametrize("cls", BUILT, ids=lambda cls: cls.__name__)
def test_nothing_stays_behind(cls, accelerator):
    try:
        parent = nn.ModuleList([build(cls)])
    except ImportError as error:
        pytest.skip(str(error))
    uncast = left_behind(parent.double(), lambda value: getattr(value, "dtype", None) != torch.float32)
    assert all(path.endswith(("betas", "alphas", "alphas_cumprod")) for path in uncast), uncast  # float32 by design
    unmoved = left_behind(parent.float().to(accelerator), lambda value: getattr(value, "device", value) == accelerator)
    assert set(unmoved) <= {"0.advantage_module._device"}  # an estimator reads that only while it is built


def test_a_transformer_goes_on_and_takes_its_cache_along(accelerator):
    module = build(modules.TransformerModule)
    batch = TensorDict(observation=torch.ones(1, 2), is_init=torch.ones(1, 1, dtype=torch.bool), batch_size=[1])
    with torch.no_grad():
        expected = module(batch.copy())["features"]
        assert not left_behind(module.to(accelerator), lambda value: getattr(value, "device", value) == accelerator)
        torch.testing.assert_close(module(batch.to(accelerator))["features"].cpu(), expected)


@pytest.mark.fixes("modules.attributes", raises=(RuntimeError, AttributeError))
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


@pytest.mark.fixes("modules.llm_device")
def test_a_language_model_sends_its_inputs_to_where_it_is(accelerator):
    assert build(TransformersWrapper).to(accelerator)._device == accelerator
