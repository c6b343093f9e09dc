"""Random streams, autocast, graphs, pinned memory and waits. Each follows PyTorch's documentation or source."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.testing import late_copies


def ones(*shape):
    return torch.ones(shape, device="cuda")


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):  # a failed one keeps its stream
        result = work()
    return graph, result


@pytest.mark.parametrize("draw", [torch.rand_like, torch.bernoulli, nn.functional.dropout])
def test_the_device_has_a_stream_of_its_own(draw):
    half, host, device = ones(64) / 2, torch.get_rng_state(), torch.cuda.get_rng_state()
    first = draw(half)
    assert torch.equal(torch.get_rng_state(), host) and not torch.equal(draw(half), first)
    torch.cuda.set_rng_state(device)
    assert device.numel() == 16 and torch.equal(draw(half), first)


def test_a_generator_serves_only_its_own_side():
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.randint(3, (1,), generator=torch.Generator("cuda"))
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        ones(1).normal_(generator=torch.Generator())


def test_autocast_and_the_scaler():
    layer, scaler = nn.Linear(2, 1).cuda(), torch.amp.GradScaler(init_scale=4.0)
    optimizer, before = torch.optim.Adam(layer.parameters(), fused=True), layer.bias.item()
    with torch.autocast("cuda"):
        output = layer(ones(2))
        assert (output.dtype, output.sum().dtype, output.tanh().dtype) == (torch.float16, torch.float32, torch.float16)
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
    scaler.scale(output.float().sum()).backward()
    assert layer.bias.grad.item() == 4
    layer.weight.grad.fill_(torch.inf)
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), layer.bias.item()) == (2, before)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_cast_that_is_kept_under_no_grad_still_trains(place):
    layer, x = nn.Linear(2, 1, device=place), torch.ones(2, device=place)
    with torch.autocast(place, torch.bfloat16):
        with torch.no_grad():
            layer(x)
        layer(x).sum().backward()
    assert layer.bias.grad.item() == 1


def test_the_autocast_lists_are_pytorchs(posed):
    from torchrl_devicefix.testing.simulator.cuda import autocast

    header = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text()
    for macro, names in (("LOWER_PRECISION_FP", autocast.NARROWED), ("PROMOTE", autocast.PROMOTED)):
        listed = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
        assert set(re.findall(r"_\((\w+)", listed)) == names


def test_a_capture_runs_nothing_and_a_replay_keeps_the_hosts_values():
    total, factor, norm = ones(2), torch.tensor(2.0), nn.BatchNorm1d(1).cuda()
    graph, (result, noise, _) = captured(lambda: (total.add_(1) * factor, torch.rand_like(total), norm(total[:, None])))
    assert total.tolist() == [1, 1] and norm.running_mean.item() == 0
    factor.fill_(10)
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert result.tolist() == [6, 6] and not torch.equal(noise, first)


STEPS = {
    "add": lambda x: x.add_(1),
    "view": lambda x: x[1:].mul_(2).sum().expand(3).clone(),
    "roll": lambda x: x.copy_(x.roll(1)),
    "cast": lambda x: x.double().cumsum(0).float(),
    "out": lambda x: torch.sub(x, x.flip(0), out=x.new_empty(0)),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=6))
def test_replays_equal_eager_runs(names):
    def run(value):
        for name in names:
            value = STEPS[name](value)
        return value

    eager, static = (torch.arange(3.0, device="cuda") for _ in range(2))
    graph, result = captured(lambda: run(static))
    for _ in range(3):
        graph.replay()
        assert (result.tolist(), static.tolist()) == (run(eager).tolist(), eager.tolist())


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.nonzero, torch.Tensor.cpu, lambda x: torch.ones(1).cuda()])
def test_a_capture_refuses_a_wait(posed, wait):
    value = ones(1)
    with pytest.raises(RuntimeError, match="capture"):
        captured(lambda: wait(value))
    assert not torch.cuda.is_current_stream_capturing()


def test_a_pinned_buffer_may_be_reused_only_after_a_wait(posed):
    buffer = torch.full((2,), torch.nan, pin_memory=True)
    buffer.to("cuda", non_blocking=True)
    buffer.copy_(ones(2), non_blocking=True)  # the device itself writes in order
    buffer.to("cuda", non_blocking=True)
    torch.cuda.current_stream().record_event().synchronize()
    buffer.fill_(2).to("cuda", non_blocking=True)
    buffer.fill_(3)
    with pytest.raises(RuntimeError, match=r"overwritten while its non-blocking upload, at \S*test_behaviour.py"):
        torch.cuda.synchronize()


def test_only_a_pinned_download_is_late(posed):
    with late_copies():
        pageable, pinned = torch.zeros(1).copy_(ones(1), non_blocking=True), ones(1).to("cpu", non_blocking=True)
        assert pageable.item() == 1 and pinned.isnan().item()
        torch.accelerator.synchronize()
        assert pinned.item() == 1


CALLS = {
    "number into an element": (lambda x: x.__setitem__(0, 1.0), True),
    "number into a slice": (lambda x: x.__setitem__(slice(2), 1.0), False),
    "number through a mask": (lambda x: x.__setitem__(x > 0, 1.0), False),
    "device scalar through a mask": (lambda x: x.__setitem__(x > 0, x.sum()), True),
    "where with a host scalar": (lambda x: torch.where(x > 0, x, torch.tensor(1.0)), True),
    "product with a host scalar": (lambda x: x * torch.tensor(1.0), False),
    "masked_fill with a tensor": (lambda x: x.masked_fill(x > 0, x[0]), True),
    "histc without a range": (torch.histc, True),
}


@pytest.mark.parametrize("name", CALLS)
def test_waits_are_counted_and_reported(name, recwarn):
    (call, waits), values = CALLS[name], ones(3)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with count_transfers() as report:
            call(values)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert bool(report.waits) == any("called a synchronizing" in str(one.message) for one in recwarn) == waits


def test_memory_figures_follow_the_tensors():
    torch.cuda.reset_peak_memory_stats()
    tensor = torch.empty(2**18, device="cuda")
    held = torch.cuda.memory_allocated()
    del tensor
    assert held - torch.cuda.memory_allocated() == 2**20 and torch.cuda.max_memory_allocated() >= held
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_a_recurrent_layer_has_cudnns_ways():
    layer = nn.GRU(2, 2).cuda()
    assert len({weight.untyped_storage().data_ptr() for weight in layer.parameters()}) == 1
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        layer.eval()(ones(1, 1, 2))[0].sum().backward()
