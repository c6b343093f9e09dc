"""The contract of a loss: however it reached its device or dtype, it trains like its all-CPU twin."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torchrl.objectives import LossModule

from torchrl_devicefix.devices.backends import CPU, full_float32
from torchrl_devicefix.objectives.lazy import has_lazy_tensors
from torchrl_devicefix.state.streams import process_state_kept
from torchrl_devicefix.testing import simulated_device
from torchrl_devicefix.testing.contract import ContractError
from torchrl_devicefix.testing.loss_learning import gradient_faults, target_faults
from torchrl_devicefix.testing.loss_trial import Outcome, Trial
from torchrl_devicefix.testing.scenarios import chosen, describe, report

_META = torch.device("meta")


class _Scenario(NamedTuple):
    updates: int  # how many the twin has had, to be where the scenario leaves the loss
    run: Callable[[Callable[[], Trial], torch.device], Trial]


_SCENARIOS = {
    "move.fresh": _Scenario(0, lambda new, device: new().to(device).without_batch_device()),
    "move.used": _Scenario(1, lambda new, device: new().update().to(device, through_parent=True)),
    "move.back": _Scenario(1, lambda new, device: new().to(device).update().to(CPU)),
    "cast.float64": _Scenario(1, lambda new, device: new().update().to(torch.float64)),
    "cast.bfloat16": _Scenario(1, lambda new, device: new().update().to(torch.bfloat16)),
    "meta.to_empty": _Scenario(0, lambda new, device: new().update().to(_META).to_empty(device).load(new())),
    "meta.assign": _Scenario(1, lambda new, device: new().to(_META).load(new().update().to(device), assign=True)),
    "copy.deepcopy": _Scenario(1, lambda new, device: new().update().deep_copy().to(device)),
    "copy.pickle": _Scenario(1, lambda new, device: new().update().to(device).pickled()),
    "load.resume": _Scenario(1, lambda new, device: new().to(device).load(new().update(), through_parent=True)),
    "load.rollback": _Scenario(0, lambda new, device: new().update().load(new().to(device))),
    "load.assign": _Scenario(0, lambda new, device: new().update().load(new().to(device), assign=True)),
}
_Property = Callable[[Trial], list[str]]


def check_loss(
    make_loss: Callable[[], LossModule],
    batch: TensorDictBase,
    device: torch.device | str | None = None,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    untrained: str | Iterable[str] = (),
) -> None:
    """Check that a loss trains like its all-CPU twin after every move, cast, copy and load.

    Each scenario ends with a forward pass, a backward pass, an optimizer step, a target update and a second forward
    pass. The outputs, the weights, their devices and the ties between them are then compared with the twin's.

    Two more scenarios need no twin. In ``"learn.gradients"``, each of ``loss.parameters()`` that is not frozen must get
    a gradient, and no other weight may. In ``"learn.targets"``, each tensor of a target must converge to its source.

    Args:
        make_loss: Builds the loss and its networks afresh, on the CPU in float32. It is called under a fixed seed.
        batch: An input for the loss, on the CPU. It is not changed.
        device: The second device. By default, the simulated one.
        only: Scenarios to run, such as ``"copy.pickle"``, or groups of them: ``"move"``, ``"cast"``, ``"meta"``,
            ``"copy"``, ``"load"`` and ``"learn"``. By default, all.
        skip: Scenarios or groups to leave out.
        untrained: Attribute paths of weights or networks that the loss holds, but is not meant to train.

    Raises:
        ContractError: The message lists what broke in each scenario, by attribute path.
    """
    if isinstance(make_loss, torch.nn.Module) or not callable(make_loss):
        raise TypeError(f"make_loss must be a function that builds a new loss, but got a {type(make_loss).__name__}.")
    if not is_tensor_collection(batch):
        raise TypeError(f"batch must be a tensordict, but got a {type(batch).__name__}.")
    paths = [untrained] if isinstance(untrained, str) else list(untrained)
    properties: dict[str, _Property] = {
        "learn.gradients": functools.partial(gradient_faults, untrained=paths),
        "learn.targets": target_faults,
    }
    names = chosen({**_SCENARIOS, **properties}, only, skip)
    if device is None:
        device = CPU if _SCENARIOS.keys().isdisjoint(names) else simulated_device()
    second = torch.empty(0, device=device).device
    with process_state_kept(second), full_float32(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _check_factory(make_loss)
        failures, cause = _run([name for name in names if name in _SCENARIOS], make_loss, batch, second)
        for name, find_faults in properties.items():
            if name in names and (faults := find_faults(Trial(make_loss, batch))):
                failures.append(report(name, faults))
    if failures:
        raise ContractError(
            f"The loss failed {len(failures)} of {len(names)} scenarios.\n" + "\n".join(failures)
        ) from cause


def _check_factory(make_loss: Callable[[], LossModule]) -> None:
    first, second = make_loss(), make_loss()
    if not isinstance(first, LossModule):
        raise TypeError(f"make_loss must return a LossModule, but returned a {type(first).__name__}.")
    if first is second or set(first.parameters()) & set(second.parameters()):
        raise ValueError("make_loss must build new networks each time, because the check moves and trains them.")
    if has_lazy_tensors(first):
        raise ValueError("make_loss must run lazy networks once, so that the loss and its twin get the same weights.")
    if any(weight.device != CPU for weight in first.parameters()):
        raise ValueError("make_loss must build the loss on the CPU.")


def _run(
    names: list[str], make_loss: Callable[[], LossModule], batch: TensorDictBase, device: torch.device
) -> tuple[list[str], Exception | None]:
    """A report for each scenario that fails, and the first exception."""
    trials: list[Trial] = []

    def new() -> Trial:
        trials.append(Trial(make_loss, batch))
        return trials[-1]

    @functools.cache
    def twin(updates: int) -> Outcome:
        return (new().update() if updates else new()).outcome()

    failures, cause = [], None
    for name in names:
        expected = twin(_SCENARIOS[name].updates)  # an error here is no fault of a move, and is not caught
        trials.clear()
        try:
            trials.insert(0, _SCENARIOS[name].run(new, device))
            problems = trials[0].differences(expected)
        except Exception as error:
            cause, trial = cause or error, trials[0]
            problems = [describe(error), *trial.strays(), *trial.stray_attributes(), *trial.broken_ties(expected)]
        if problems:
            failures.append(report(name, problems))
    return failures, cause
