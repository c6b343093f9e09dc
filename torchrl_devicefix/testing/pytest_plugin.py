"""The ``device`` fixture, loaded by ``pytest -p torchrl_devicefix.testing``.

PyTorch's autograd serves one accelerator in a process, and takes the simulated one once that is registered. So on a
machine with a real one, the tests on the simulated device run last, and it is registered only then.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:  # torch is imported after the user's conftest.py, which may set environment variables for it
    import torch

_SIM = "sim"
_devices = pytest.StashKey[list[str]]()
_posed = pytest.StashKey[list[str]]()
_real = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torchrl_devicefix").addoption(
        "--devices",
        metavar="NAMES",
        help="devices of the `device` fixture, such as cpu,sim,cuda:1 (default: cpu, sim and any real accelerator); "
        "without a GPU, the simulated device poses as cuda",
    )


def pytest_configure(config: pytest.Config) -> None:
    import torch

    from torchrl_devicefix.testing.simulator.registration import real_accelerator, simulated_device

    real = real_accelerator()
    real = None if real is None or real.type == _SIM else real
    chosen = config.getoption("--devices")
    if chosen is not None:
        names = [name.strip() for name in chosen.split(",")]
    elif real is not None and real.type == torch._C._get_privateuse1_backend_name():  # it holds the slot
        names = ["cpu", real.type]
    else:
        names = ["cpu", *([real.type] if real else []), _SIM]
    config.stash[_devices] = list(dict.fromkeys(names))
    gpus = [] if real is not None and real.type == "cuda" else [name for name in names if _is_cuda(name)]
    config.stash[_posed] = gpus
    config.stash[_real] = real is not None and any(
        name not in ("cpu", *gpus) and not _is_simulated(name) for name in names
    )
    for name in names:
        try:
            if _is_simulated(name):
                if config.stash[_real]:
                    continue
                simulated_device()  # now, since collecting tests may run a backward pass
            if name in gpus:
                simulated_device(as_cuda=True, gpus=1 + max(torch.device(gpu).index or 0 for gpu in gpus))
            else:  # starting CUDA would rule out forks
                torch.empty(0, device=name)
        except (
            RuntimeError,
            AssertionError,
            ImportError,
            ValueError,
        ) as error:  # torch raises each for a missing backend
            raise pytest.UsageError(f"The device {name!r} cannot be used: {error}") from error


def pytest_report_header(config: pytest.Config) -> str:
    names = (f"{name} (simulated)" if name in config.stash[_posed] else name for name in config.stash[_devices])
    return f"torchrl_devicefix devices: {', '.join(names)}"


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Leave alone a test that parametrises ``device`` itself, or has a fixture of that name."""
    definitions = metafunc._arg2fixturedefs.get("device")
    is_ours = definitions and definitions[-1].func.__module__ == __name__
    if is_ours and not any("device" in call.params for call in metafunc._calls):
        metafunc.parametrize("device", metafunc.config.stash[_devices], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.stash[_real]:
        items.sort(key=lambda item: _is_simulated(getattr(getattr(item, "callspec", None), "params", {}).get("device")))


@pytest.hookimpl(tryfirst=True)
def pytest_exception_interact(call: pytest.CallInfo[object], report: pytest.TestReport | pytest.CollectReport) -> None:
    from torchrl_devicefix.testing.simulator.refusals import explain_refusal

    if call.excinfo and (explanation := explain_refusal(call.excinfo.value)):
        report.sections.append(("simulated device", explanation))


@pytest.fixture
def device(request: pytest.FixtureRequest) -> torch.device:
    """Each of the CPU, any real accelerator and the simulated device. It equals the ``device`` of its tensors."""
    import torch

    from torchrl_devicefix.testing.simulator.registration import simulated_device

    if _is_simulated(request.param):
        simulated_device()
    return torch.empty(0, device=request.param).device


def _is_cuda(name: str) -> bool:
    return name.partition(":")[0] == "cuda"


def _is_simulated(name: object) -> bool:
    return str(name).partition(":")[0] == _SIM
