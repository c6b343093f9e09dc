"""The rules of the simulated device. ``pytest --device cuda`` checks the same table against a GPU."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch import nn

from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.testing import late_copies
from torchrl_devicefix.testing.simulator.mixing import TAKE_HOST_SCALARS

RUNS, WAITS = "runs", "waits"
MIXED = "same device|should be the same"

# A statement, and whether it runs without waiting, waits, or raises. Names in capitals are on the device.
RULES = [
    # TensorIterator::compute_types lets a 0-dim CPU tensor in as an input.
    ("assert (X + scalar).device == device", RUNS),
    ("assert (scalar * X).device == device", RUNS),
    ("assert (SCALAR - scalar).device == device", RUNS),
    ("X.mul_(scalar)", RUNS),
    ("torch.maximum(X, scalar)", RUNS),
    ("X > scalar", RUNS),
    ("X.fill_(scalar)", RUNS),
    ("X.masked_fill_(MASK, scalar)", RUNS),
    ("X + x", MIXED),
    ("X + x[:1]", MIXED),
    ("x + SCALAR", MIXED),
    ("scalar.add_(SCALAR)", MIXED),
    ("torch.add(X, X, out=x)", MIXED),
    ("torch.where(mask, X, X)", MIXED),
    ("X.masked_fill(mask, 0)", MIXED),
    # The check that torchgen writes for every other operator makes no such exception.
    ("X.clamp(min=scalar)", MIXED),
    ("torch.logaddexp(X, scalar)", MIXED),
    ("torch.stack([SCALAR, scalar])", MIXED),
    ("torch.cat([X, x])", MIXED),
    ("X @ x", MIXED),
    ("X.gather(0, index)", MIXED),
    ("X.index_select(0, index)", MIXED),
    ("nn.Linear(3, 1)(X)", MIXED),
    ("nn.Conv1d(1, 1, 1)(X[None])", MIXED),
    ("nn.Embedding(3, 1)(INDEX)", MIXED),
    # TensorAdvancedIndexing.cpp: reading takes CPU indices, and writing moves indices in either direction.
    ("assert X[index].device == device", WAITS),
    ("assert X[mask].device == device", WAITS),
    ("x[INDEX]", "indices should be either on cpu or on the same device"),
    ("x[INDEX] = x[:2] + 5; assert x.tolist() == [7, 2, 6]", WAITS),
    ("X[index] = X[:2] + 1", WAITS),
    ("X[INDEX] = scalar", WAITS),
    ("X[INDEX] = x[:2]", MIXED),
    ("X[INDEX]", RUNS),
    ("X[MASK] = 0", RUNS),
    ("assert x[INDEX[0]].is_cpu", WAITS),
    # Copy.cu: a copy to or from the host synchronises the stream unless it is non-blocking.
    ("x.to(device)", WAITS),
    ("X.cpu()", WAITS),
    ("x.copy_(X)", WAITS),
    ("X[:] = x", WAITS),
    ("torch.tensor([1.0], device=device)", WAITS),
    ("x.to(device, non_blocking=True)", RUNS),
    ("assert X.to('cpu', non_blocking=True).is_pinned()", RUNS),
    ("X.clone().half()", RUNS),
    ("torch.zeros(3, device=device)", RUNS),
    ("X[:0].cpu()", RUNS),
    ("X.bernoulli_(x / 4)", WAITS),  # DistributionTemplates.h brings the probabilities over
    # The host needs a value, or a shape that depends on values.
    ("SCALAR.item()", WAITS),
    ("bool(SCALAR)", WAITS),
    ("X.tolist()", WAITS),
    ("X.nonzero()", WAITS),
    ("X[MASK]", WAITS),
    ("X.masked_select(MASK)", WAITS),
    ("X.unique()", WAITS),
    ("torch.equal(X, X + 1)", WAITS),
    ("torch.normal(X, X)", WAITS),
    ("torch.repeat_interleave(INDEX)", WAITS),
    ("torch.repeat_interleave(INDEX, output_size=2)", RUNS),
    ("X.sum()", RUNS),
    # What only the host can do.
    ("X.numpy()", "convert .* device type tensor to numpy"),
    ("X.pin_memory()", "only dense CPU tensors can be pinned"),
    ("torch.rand(3, device=device, generator=torch.Generator())", "device type for generator but found 'cpu'"),
    ("torch.rand(3, device=device, generator=torch.Generator(device))", RUNS),
    # Module._apply keeps a Parameter if TensorImpl::has_compatible_shallow_copy_type allows `.data =`.
    ("weight = layer.weight; assert layer.to(device).weight is weight and weight.device == device", WAITS),
    ("weight = layer.to(device).weight; assert layer.cpu().weight is weight", WAITS),
    ("weight = layer.to(device).weight; assert layer.to('meta').weight is not weight", WAITS),
    ("buffer = layer.running_mean; assert layer.to(device).running_mean is not buffer", WAITS),
    ("layer.weight.grad = x; assert layer.to(device).weight.grad.device == device", WAITS),
    ("assert X.to(device.type) is X and X.is_shared()", RUNS),
]


def namespace(device):
    host = {
        "x": torch.tensor([1.0, 2.0, 3.0]),
        "scalar": torch.tensor(2.0),
        "mask": torch.tensor([True, False, True]),
        "index": torch.tensor([2, 0]),
    }
    on_device = {name.upper(): tensor.to(device) for name, tensor in host.items()}
    return {**host, **on_device, "layer": nn.BatchNorm1d(3), "device": device, "torch": torch, "nn": nn}


def waits(statement, names):
    """Asks the device itself: CUDA can raise at a wait, and the simulated one delivers a late copy."""
    if names["device"].type == "sim":
        with late_copies():
            canary = names["SCALAR"].to("cpu", non_blocking=True)
            exec(statement, names)
            return not canary.isnan()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        try:
            exec(statement, names)
        except RuntimeError as error:
            assert "synchronizing" in str(error)
            return True
    return False


@pytest.mark.parametrize(("statement", "outcome"), RULES, ids=[statement for statement, _ in RULES])
def test_rule(accelerator, statement, outcome):
    if accelerator.type not in ("sim", "cuda"):
        pytest.skip("these are CUDA's rules")
    if outcome not in (RUNS, WAITS):
        with pytest.raises((RuntimeError, TypeError), match=outcome):
            exec(statement, namespace(accelerator))
        return
    names = namespace(accelerator)
    with count_transfers() as report:
        exec(statement, names)
    assert bool(report.waits) == waits(statement, namespace(accelerator)) == (outcome == WAITS)


def test_pytorch_generates_no_device_check_for_operators_that_take_host_scalars():
    declarations = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    unchecked = {
        re.split(r"[.(]", entry["func"])[0].strip("_")
        for entry in yaml.load(declarations, yaml.CSafeLoader)
        if entry.get("device_check") == "NoCheck"
    }
    assert unchecked >= TAKE_HOST_SCALARS
