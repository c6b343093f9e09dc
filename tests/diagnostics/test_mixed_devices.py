import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import MLP, Actor, ValueOperator
from torchrl.objectives import TD3Loss

from torchrl_devicefix.diagnostics import failing_line
from torchrl_devicefix.diagnostics.mixed_devices import explain_mixed_devices


def sides(error):
    """The names under each device."""
    names = {}
    for line in explain_mixed_devices(error.value).splitlines():
        if line.startswith("  on "):
            side = names.setdefault(line.removeprefix("  on ").rstrip(":"), [])
        elif line.startswith("    "):
            side.append(line.strip())
    return names


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(3)

    def forward(self, data):
        return data.get(("next", "reward")) * self.scale


@pytest.mark.parametrize("with_columns", [True, False], ids=["python 3.11", "python 3.10"])
def test_operands_get_the_callers_names(accelerator, monkeypatch, with_columns):
    if not with_columns:
        monkeypatch.setattr(failing_line, "_at_position", lambda tree, entry: [])
    model, batch = Scaled(), TensorDict(next={"reward": torch.ones(3)}, other=torch.ones(3), device=accelerator)
    with pytest.raises(RuntimeError) as error:
        model(batch)
    assert sides(error) == {
        "cpu": ["self.scale, which is model.scale"],
        str(accelerator): ['data.get(("next", "reward")), which is batch["next"]["reward"]'],
    }
    assert f"test_mixed_devices.py:{Scaled.forward.__code__.co_firstlineno + 1}," in explain_mixed_devices(error.value)


def test_inside_a_loss(accelerator):
    critic = ValueOperator(MLP(4, 1, num_cells=[]), in_keys=["observation", "action"])
    loss = TD3Loss(Actor(nn.Linear(3, 1)), critic, bounds=(-1, 1)).to(accelerator)
    batch = TensorDict(observation=torch.ones(2, 3), action=torch.ones(2, 1), batch_size=[2])
    with pytest.raises(RuntimeError) as error:
        loss.actor_loss(batch)
    assert sides(error)["cpu"] == ['input, which is batch["observation"]']
    assert "loss.actor_network" in sides(error)[str(accelerator)][0]


def test_a_spec_on_the_wrong_side(accelerator):
    def clip(action, spec):
        low = spec.space.low
        return torch.maximum(action, low)

    policy = Actor(nn.Linear(3, 2), spec=Bounded(-1, 1, (2,)))
    with pytest.raises(RuntimeError) as error:
        clip(torch.ones(2, device=accelerator), policy.spec["action"])
    assert sides(error)["cpu"] == ["low", 'policy.spec["action"] (spec)']


def test_a_side_without_a_name_behind_another_error(accelerator):
    x = torch.ones(2, device=accelerator)
    with pytest.raises(ValueError) as error:
        try:
            x + torch.zeros(2)
        except RuntimeError as cause:
            raise ValueError("the step failed") from cause
    assert sides(error) == {str(accelerator): ["x"]}
    assert "The other side has no name" in explain_mixed_devices(error.value)


def test_the_compilers_frames_are_not_read(accelerator):
    action, scale = torch.ones(2, device=accelerator), torch.ones(2)
    with pytest.raises(RuntimeError) as error:
        torch.compile(lambda left, right: left * right, backend="eager")(action, scale)
    assert sides(error) == {"cpu": ["scale"], str(accelerator): ["action"]}


def test_nothing_is_called_again(accelerator):
    queue = [torch.ones(2), torch.ones(2)]
    with pytest.raises(RuntimeError) as error:
        torch.ones(2, device=accelerator) + queue.pop()
    assert sides(error)["cpu"] == ["queue[0]"]
    assert len(queue) == 1


@pytest.mark.parametrize(
    "message",
    [
        "Expected all tensors to be on the same device, but got mat1 is on cpu, different from other tensors on cuda:0",
        "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
        "Input type (MPSFloatType) and weight type (torch.FloatTensor) should be the same",
        "Placeholder storage has not been allocated on MPS device!",
        "Tensor for argument input is on cpu but expected on mps",
        "Input and parameter tensors are not at the same device",
    ],
)
def test_the_wordings_of_real_accelerators(accelerator, message):
    def fail(left, right):
        raise RuntimeError(message)

    with pytest.raises(RuntimeError) as error:
        fail(torch.ones(1), torch.ones(1, device=accelerator))
    assert sides(error) == {"cpu": ["left"], str(accelerator): ["right"]}


def test_other_errors_get_no_explanation(accelerator):
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    x = torch.ones(2, device=accelerator)
    with pytest.raises(RuntimeError) as error:
        x + torch.ones(3, device=accelerator)
    for other in (error.value, Unprintable(), RuntimeError("never raised, on the same device")):
        assert explain_mixed_devices(other) is None
