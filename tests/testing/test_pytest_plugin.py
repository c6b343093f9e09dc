import re
import textwrap

from tests.processes import python

USERS_TESTS = """
    import sys
    import pytest
    import torch

    torch.ones((), requires_grad=True).backward()  # while tests are collected

    def test_bug(device):
        torch.ones(2, device=device) + torch.ones(2)

    def test_backward(device):
        x = torch.ones((), device=device, requires_grad=True)
        x.backward()
        assert x.grad.device == device

    def test_pinned():
        torch.empty(1, pin_memory=True)

    @pytest.mark.parametrize("device", ["mine"])
    def test_own_parameter(device):
        assert device == "mine"

    class TestOwnFixture:
        @pytest.fixture
        def device(self):
            return "mine"

        def test_own_fixture(self, device):
            assert device == "mine" and "torchrl" not in sys.modules
"""

# `meta` stands in for a GPU.
WITH_AN_ACCELERATOR = """
    import torch
    from torchrl_devicefix.testing.simulator import registration

    registration.real_accelerator = lambda: torch.device("meta")
"""
TWO_TESTS = """
    import torch

    def test_first(device):
        assert hasattr(torch, "sim") == (device.type == "sim")

    test_second = test_first
"""


def run_pytest(folder, *arguments, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    plugin = ("-m", "pytest", "-v", "-p", "torchrl_devicefix.testing")
    done = python(*plugin, *arguments, cwd=folder, check=False, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    return re.findall(r"::(test_\S+) (PASSED|FAILED|ERROR)", done.stdout), done.stdout + done.stderr


def test_the_fixture_finds_a_device_bug(tmp_path):
    results, output = run_pytest(tmp_path, "--devices=cpu,sim", test_user=USERS_TESTS)
    assert results == [
        ("test_bug[cpu]", "PASSED"),
        ("test_bug[sim]", "FAILED"),
        ("test_backward[cpu]", "PASSED"),
        ("test_backward[sim]", "PASSED"),
        ("test_pinned", "FAILED"),
        ("test_own_parameter[mine]", "PASSED"),
        ("test_own_fixture", "PASSED"),
    ], output
    assert "Expected all tensors to be on the same device" in output
    assert output.count("cannot allocate pinned memory") == 1
    assert "kernels.py" not in output


def test_beside_a_real_accelerator_the_simulated_one_is_registered_last(tmp_path):
    results, output = run_pytest(tmp_path, conftest=WITH_AN_ACCELERATOR, test_user=TWO_TESTS)
    order = ["first[cpu]", "first[meta]", "second[cpu]", "second[meta]", "first[sim]", "second[sim]"]
    assert results == [(f"test_{name}", "PASSED") for name in order], output
    assert "backward passes on meta may fail" in output


def test_without_a_gpu_cuda_is_simulated(tmp_path):
    results, output = run_pytest(tmp_path, "--devices=cuda:1,sim", "-k", "bug or backward", test_user=USERS_TESTS)
    outcomes = {"bug": "FAILED", "backward": "PASSED"}
    assert results == [(f"test_{test}[{name}]", outcomes[test]) for test in outcomes for name in ("cuda:1", "sim")]
    assert "cuda:1 and cpu" in output


def test_a_device_that_does_not_exist_is_a_usage_error(tmp_path):
    assert "The device 'gpu' cannot be used" in run_pytest(tmp_path, "--devices=gpu")[1]
