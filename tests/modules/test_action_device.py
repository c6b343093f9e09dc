import numpy as np
import pytest
import torch
import torchrl.modules
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.data import Categorical, MultiCategorical, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

from tests.modules.builders import DROP_INS, EXPLORERS, actions, box
from tests.stock import stock_torchrl
from torchrl_devicefix.diagnostics import count_transfers

every_explorer = pytest.mark.parametrize("kind", EXPLORERS)


class RandomDevices(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.seen.add(result.device)
        return result


def explore(module, data, calls=3):
    torch.manual_seed(0)
    for _ in range(calls):
        data = module(data)
    return data


@pytest.mark.fixes("exploration.action_device", raises=(AssertionError, RuntimeError))
@every_explorer
@pytest.mark.parametrize("direction", ["action on device", "module on device"])
def test_noise_is_drawn_where_the_action_is(kind, direction, accelerator):
    cpu = torch.device("cpu")
    module_device, device = (cpu, accelerator) if direction == "action on device" else (accelerator, cpu)
    module = EXPLORERS[kind]().to(module_device)
    buffers = list(module.buffers())
    with RandomDevices() as random:
        action = explore(module, actions(device))["action"]
    assert random.seen == {device} and action.device == device
    assert action.abs().sum() > 0 and box().is_in(action.cpu())
    assert all(now is before for now, before in zip(module.buffers(), buffers, strict=True))


@every_explorer
@pytest.mark.parametrize("ns", [torchrl.modules, DROP_INS], ids=["swap", "drop-in"])
def test_seeded_results_are_those_of_stock_on_the_cpu(kind, ns, sim):
    with stock_torchrl():
        expected = explore(EXPLORERS[kind](), actions())
        after = torch.get_rng_state()
    for module_device, device in [("cpu", "cpu"), ("cpu", sim), (sim, sim), (sim, "cpu")]:
        if ns is DROP_INS:
            with stock_torchrl():
                data = explore(EXPLORERS[kind](ns).to(module_device), actions(device))
        else:
            data = explore(EXPLORERS[kind](ns).to(module_device), actions(device))
        assert (data.cpu() == expected).all() and torch.equal(torch.get_rng_state(), after)


@pytest.mark.parametrize("name", ["EGreedyModule", "AdditiveGaussianModule", "OrnsteinUhlenbeckProcessModule"])
def test_a_module_left_on_the_cpu_uploads_nothing_after_its_first_call(name, sim):
    spec = OneHot(2, dtype=torch.float32) if name == "EGreedyModule" else box()
    module, data = getattr(torchrl.modules, name)(spec), actions(sim)
    module(data)
    with count_transfers() as transfers:
        module(data)
    assert transfers.uploads == transfers.downloads == 0


@pytest.mark.fixes("exploration.action_device", raises=RuntimeError, match="same device")
@pytest.mark.parametrize("spec", [Categorical(3), OneHot(3), MultiCategorical([1, 2])], ids=lambda s: type(s).__name__)
def test_egreedy_with_a_nested_key_and_a_mask(spec, accelerator):
    module = torchrl.modules.EGreedyModule(spec, action_key=("agents", "action"), action_mask_key=("agents", "mask"))
    mask = torch.tensor([isinstance(spec, MultiCategorical), False, True])
    data = TensorDict(agents=TensorDict(action=spec.zero(), mask=mask)).to(accelerator)
    assert module(data)["agents", "action"].tolist() in (2, [False, False, True], [0, 1])
    assert spec.mask is None


@pytest.mark.fixes("exploration.action_device", raises=(RuntimeError, TypeError))
@pytest.mark.parametrize("x0", [torch.tensor([0.1, 0.2]), np.array([0.1, 0.2], np.float32)], ids=["tensor", "array"])
def test_ornstein_uhlenbeck_with_an_offset_for_each_dimension(x0, sim):
    expected = explore(EXPLORERS["OU"](x0=torch.as_tensor(x0)), actions())["action"]
    assert torch.equal(explore(EXPLORERS["OU"](x0=x0), actions().to(sim))["action"].cpu(), expected)


@every_explorer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_module_keeps_the_dtype_of_the_action(kind, dtype):
    assert explore(EXPLORERS[kind]().to(dtype), actions(dtype=dtype))["action"].dtype == dtype


@every_explorer
def test_nothing_is_drawn_when_not_exploring(kind, accelerator):
    with set_exploration_type(ExplorationType.DETERMINISTIC), RandomDevices() as random:
        action = EXPLORERS[kind]()(actions(accelerator))["action"]
    assert not random.seen and not action.any()


@every_explorer
def test_forward_compiles_to_one_graph(kind):
    expected = explore(EXPLORERS[kind](), actions(), calls=1)["action"]
    compiled = torch.compile(EXPLORERS[kind](), backend="eager", fullgraph=True)
    assert torch.equal(explore(compiled, actions(), calls=1)["action"], expected)
