import pytest
import torch
from tensordict import TensorDict

from torchrl_devicefix.testing import late_copies, no_float64
from torchrl_devicefix.testing.simulator import in_flight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_a_download_is_wrong_everywhere_until_the_wait(sim, dtype):
    expected = torch.tensor([0, 1, 1], dtype=dtype)
    x = expected.to(sim)
    with late_copies():
        downloads = [x.to("cpu", non_blocking=True), torch.empty_like(expected).copy_(x, non_blocking=True)]
        x.zero_()  # it comes later in the queue
        assert all((download != expected).all() for download in downloads)
        torch.sim.synchronize()
        assert all(torch.equal(download, expected) for download in downloads)


@pytest.mark.parametrize(
    "wait",
    [
        lambda: torch.accelerator.synchronize(),
        lambda: torch.accelerator.synchronize("sim"),
        lambda: torch.sim.current_stream().synchronize(),
        lambda: torch.sim.current_stream().record_event().synchronize(),
        lambda: TensorDict(x=torch.ones(1, device="sim")).to("cpu"),
    ],
)
def test_ways_to_wait(sim, wait):
    with late_copies():
        download = torch.ones(1, device=sim).to("cpu", non_blocking=True)
        wait()
        assert download == 1


def test_an_upload_queued_behind_a_download_gets_the_values(sim):
    with late_copies():
        assert torch.ones(1, device=sim).to("cpu", non_blocking=True).to(sim, non_blocking=True) == 1


def test_late_copies_nest_and_end_with_a_wait(sim):
    x = torch.ones(1, device=sim, requires_grad=True)
    with late_copies():
        with late_copies():
            download = x.to("cpu", non_blocking=True)
        assert download.isnan()
    assert download == 1
    assert x.to("cpu", non_blocking=True) == 1
    download.sum().backward()
    assert x.grad == 1


def test_a_loop_that_never_waits_holds_little_memory(sim):
    x = torch.ones(2**20, device=sim)
    with late_copies():
        first = x.to("cpu", non_blocking=True)
        for _ in range(40):
            last = x.to("cpu", non_blocking=True)
        assert len(in_flight.copies) <= 16
        assert first.eq(1).all() and last.isnan().all()


@pytest.mark.parametrize(
    "statement",
    [
        "x.double()",
        "torch.zeros(1, dtype=torch.float64, device='sim')",
        "torch.ones(1).double().to('sim')",
        "torch.tensor([1j], dtype=torch.complex128, device='sim')",
        "x.sum(dtype=torch.float64)",
        "torch.nn.Linear(1, 1).double().to('sim')",
    ],
)
def test_no_float64_refuses(sim, statement):
    names = {"torch": torch, "x": torch.ones(1, device=sim)}
    with no_float64(), pytest.raises(TypeError, match="Please use float32"):
        exec(statement, names)
    exec(statement, names)


def test_no_float64_allows_what_stays_on_the_host(sim):
    with no_float64():
        x = torch.ones(1, dtype=torch.float64).to(sim, torch.float32) * 0.5 + torch.tensor(1.0, dtype=torch.float64)
        assert x.cpu().double().item() == 1.5


def test_no_float64_lets_a_tensor_be_printed(sim):
    with no_float64():
        assert repr(torch.tensor([1.5, 2.0], device=sim)) == "tensor([1.5000, 2.0000], device='sim:0')"
