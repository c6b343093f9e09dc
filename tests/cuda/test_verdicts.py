"""Whose fault an error is, and what children inherit."""

import os
import subprocess
import sys

import pytest
import torch

from torchrl_devicefix.cli.closing_line import sentence
from torchrl_devicefix.testing.simulator import memory
from torchrl_devicefix.testing.simulator.tally import Totals
from torchrl_devicefix.testing.simulator.verdicts import Verdict, judge

FAULT, OTHER, GAP = Verdict.DEVICE_FAULT, Verdict.OTHER_FAILURE, Verdict.NOT_SIMULATED
pytestmark = pytest.mark.usefixtures("posed")


def verdict_on(code):
    with pytest.raises(Exception) as caught:
        exec(code, {"torch": torch, "x": torch.ones(2, device="cuda", requires_grad=True)})
    return judge(caught.value)


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("x + torch.ones(2)", FAULT),
        ("x.detach().numpy()", FAULT),
        ("x.long() @ x.long()", FAULT),
        ("x.to('cuda:9')", FAULT),
        ("x.new_empty(2**40)", FAULT),
        ("x.register_hook(lambda g: g.long() @ g.long()); x.sum().backward()", FAULT),
        ("try: x + torch.ones(2)\nexcept Exception as error: raise KeyError from error", FAULT),
        ("1 / 0", OTHER),
        ("x + x.new_ones(3)", OTHER),
        ("x.detach().copy_(torch.ones(3))", OTHER),
        ("x.view(3)", OTHER),
        ("x.backward()", OTHER),
        ("x.cpu().numpy()", OTHER),
        ("x.to('gpu')", OTHER),
        ("x.cuda(nonsense=1)", OTHER),
        ("torch.device()", OTHER),
        ("torch.ones(-1, device='cuda')", OTHER),
        ("torch.nn.functional.one_hot(x.long(), 1)", OTHER),
        ("x.register_hook(lambda g: 1 / 0); x.sum().backward()", OTHER),
        ("x.register_hook(lambda g: g + g.new_ones(3)); x.sum().backward()", OTHER),
        ("torch.Generator('cuda').manual_seed('one')", OTHER),
        ("torch.cuda.CUDAGraph().raw_cuda_graph()", GAP),
        ("torch.cuda.utilization()", GAP),
        ("torch._C._cuda_getCompiledVersion_of_tomorrow", GAP),
        ("torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.qint8)", GAP),
        ("torch.cudnn_grid_sampler(x, x)", GAP),
    ],
)
def test_an_error_is_laid_at_the_right_door(code, verdict):
    assert verdict_on(code) is verdict


@pytest.mark.parametrize("name", ["_set_storage", "_view", "to_device"])
def test_a_bug_in_the_simulator_is_not_the_scripts(monkeypatch, name):
    x = torch.ones(2, device="cuda")
    monkeypatch.setattr(memory, name, None)
    with pytest.raises(NotImplementedError) as caught:
        x + x
    assert judge(caught.value) is GAP


@pytest.mark.parametrize(
    ("failure", "operators", "children", "verdict"),
    [
        (None, 1, set(), Verdict.PASSED),
        (None, 0, set(), Verdict.NOTHING_CHECKED),
        (None, 1, {FAULT}, FAULT),
        (None, 1, {OTHER}, Verdict.PASSED),
        (OTHER, 0, set(), OTHER),
        (OTHER, 1, {OTHER, FAULT}, FAULT),
        (OTHER, 1, {GAP, FAULT}, GAP),
    ],
)
def test_the_closing_line(failure, operators, children, verdict):
    assert sentence(failure, Totals(operators, 0, 0, 0, 1, children)).startswith(f"{verdict.value}. ")


def test_a_python_without_the_package_is_left_alone(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "sitecustomize.py").write_text("print('its own')")
    command = [tmp_path / "bare" / "bin" / "python", "-c", "import sys; print('devicefix' in str(sys.modules))"]
    done = subprocess.run(command, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("its own\nFalse\n", "")


def test_a_child_that_needs_no_torch_does_not_import_it():
    assert os.system(f"{sys.executable} -c 'import sys; sys.exit(\"torch\" in sys.modules)'") == 0


def test_ray_counts_the_posed_gpus():
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    assert NvidiaGPUAcceleratorManager.get_current_node_num_accelerators() == torch.cuda.device_count()
