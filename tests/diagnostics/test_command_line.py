"""`run --sim`, `run --transfers` and the explanation, as a user meets them."""

import textwrap

import pytest

from tests.processes import ROOT, python
from torchrl_devicefix.testing import ContractError, check_loss

RUN = ("-m", "torchrl_devicefix", "run")
EXAMPLE = ROOT / "examples" / "custom_loss.py"


def line_of(text, path=EXAMPLE):
    return next(number for number, line in enumerate(path.read_text().splitlines(), 1) if text in line)


def test_the_examples_bug_is_named_after_the_traceback():
    done = python(*RUN, "--sim", "--transfers", EXAMPLE, "--device", "sim", cwd=ROOT, check=False)
    traceback, _, rest = done.stderr.partition("Devices are mixed at ")
    assert done.returncode == 1
    assert "RuntimeError: Expected all tensors to be on the same device" in traceback
    assert rest.startswith(f"examples/custom_loss.py:{line_of('* self.joint_weights')}, in forward")
    assert "on cpu:\n    self.joint_weights" in rest
    assert 'batch["action"]' in rest
    assert f"examples/custom_loss.py:{line_of('demonstrations().to(device)')}" in rest.partition("Transfers:")[2]


def test_the_fixed_example_passes_its_tests(accelerator, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    import custom_loss

    custom_loss.test_training(accelerator)
    custom_loss.test_moves_copies_and_loads(accelerator)
    with pytest.raises(ContractError, match="joint_weights"):
        check_loss(lambda: custom_loss.make_loss(fixed=False), custom_loss.demonstrations(), accelerator, only="move")


def test_the_diagnostics_do_not_know_the_devices_name(tmp_path):
    name = "npx"
    script = f"""
        import torch
        from torchrl_devicefix.testing.simulator import memory

        memory.NAME = "{name}"
        from torchrl_devicefix.diagnostics import audit
        from torchrl_devicefix.testing import simulated_device

        simulated_device()
        layer = torch.nn.Linear(2, 1, device="{name}")
        layer.offset = torch.ones(1)
        print(audit(layer))
        torch.{name}.synchronize()
        layer.bias + layer.offset
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    done = python(*RUN, "--transfers", "train.py", cwd=tmp_path, check=False)
    assert f"belongs on {name}:0" in done.stdout
    assert f"on cpu:\n    layer.offset\n  on {name}:0:\n    layer.bias\n" in done.stderr
    assert f"1  train.py:{line_of('synchronize', tmp_path / 'train.py')}" in done.stderr
