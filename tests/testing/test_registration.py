"""Registering is once for a process, so each test starts one."""

from tests.processes import run_code

ATTEMPT = """
        from torchrl_devicefix.testing import simulated_device
        for _ in range(2):
            try:
                simulated_device()
            except RuntimeError as error:
                print(error)
"""


def test_importing_registers_nothing_and_registering_late_is_explained():
    code = f"""
        import torch
        from torchrl_devicefix.testing import late_copies
        from torchrl_devicefix.testing import no_float64
        from torchrl_devicefix.testing import simulated_device
        assert not hasattr(torch, "sim") and torch.Generator is torch._C.Generator
        torch.ones((), requires_grad=True).backward()
        {ATTEMPT}
        torch.ones((), requires_grad=True).backward()
    """
    assert run_code(code).stdout.count("registered too late") == 2


def test_another_backend_in_the_slot_is_named():
    code = f"""
        import torch
        torch.utils.rename_privateuse1_backend("npu")
        {ATTEMPT}
        assert torch.Generator is torch._C.Generator
    """
    assert run_code(code).stdout.count("the backend 'npu' already holds it") == 2


def test_with_the_swap_off_a_fork_is_refused_once_the_device_is_in_use():
    code = """
        import os, sys, torch
        from torchrl_devicefix.testing import simulated_device

        def in_fork():
            if not os.fork():
                try:
                    print(torch.ones(1, device="sim").item(), flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        with torch.inference_mode():
            device = simulated_device()
        in_fork()
        x = torch.ones(2, device=device, requires_grad=True)
        in_fork()
        assert "torchrl" not in sys.modules
        x.exp().sum().backward()  # and the interpreter exits cleanly straight after
    """
    before, after = run_code(code, TORCHRL_DEVICEFIX="0").stdout.splitlines()
    assert before == "1.0"
    assert "use the 'spawn' start method" in after
