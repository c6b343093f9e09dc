import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.modules import TanhNormal

from tests.stock import stock_torchrl
from torchrl_devicefix.diagnostics import count_transfers

NUMBERS = st.sampled_from([-1, -1.0, 1, 1.0, 0, 0.1, -2.5, 3, 1 + 1e-9, -1.001, 1e-50, float("inf"), float("nan")])
DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float64, torch.bfloat16])


@st.composite
def bounds(draw, usual):
    value = st.one_of(st.just(usual), st.just(usual), st.just(2 * usual), NUMBERS)
    shape = draw(st.sampled_from([None, (), (3,), (3,), (2, 3), (4,)]))
    if shape is None:
        return draw(value)
    values = [draw(value)] * torch.Size(shape).numel()
    values[-1] = draw(st.one_of(st.just(values[0]), value))
    return torch.tensor(values, dtype=draw(DTYPES)).view(shape)


def outcome(device="cpu", **options):
    torch.manual_seed(0)
    loc = torch.randn(2, 3).to(device).requires_grad_()
    try:
        distribution = TanhNormal(loc, loc.exp(), **options)
        action = distribution.rsample()
        log_prob = distribution.log_prob(action)
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error), str(error)
    tensors = action, log_prob, *torch.autograd.grad(log_prob.sum(), loc), distribution.low, distribution.high
    described = [(tensor.dtype, tensor.device, repr(tensor.tolist())) for tensor in tensors]
    return described, sorted(vars(distribution)), bool(distribution.non_trivial_min), bool(distribution.non_trivial_max)


@settings(max_examples=150)
@given(bounds(-1.0), bounds(1.0), st.booleans(), st.booleans(), st.sampled_from([None, 0, 2]))
def test_results_and_errors_are_those_of_stock(low, high, tanh_loc, safe_tanh, event_dims):
    options = {"low": low, "high": high, "tanh_loc": tanh_loc, "safe_tanh": safe_tanh, "event_dims": event_dims}
    ours = outcome(**options)
    with stock_torchrl():
        assert ours == outcome(**options)


def test_an_unknown_argument_gets_stocks_error():
    ours = outcome(lowest=0)
    with stock_torchrl():
        assert ours == outcome(lowest=0)
    assert ours[0] is TypeError


@pytest.mark.fixes("modules.tanh_bounds")
@pytest.mark.parametrize("limit", [1.0, 2.0])
@pytest.mark.parametrize("kind", ["numbers", "tensors"])
def test_nothing_waits(sim, kind, limit):
    loc = torch.zeros(2, 3, device=sim)
    high = limit if kind == "numbers" else torch.full((3,), limit, device=sim)
    low = -high
    TanhNormal(loc, loc + 1, low=low, high=high)
    with count_transfers() as transfers:
        TanhNormal(loc, loc + 1, low=low, high=high).rsample_and_log_prob()
    assert (transfers.waits, transfers.downloads, transfers.uploads) == (0, 0, 0)


def test_bounds_on_a_device_are_read_again_after_a_write(accelerator):
    low, high = -torch.ones(3, device=accelerator), torch.ones(3, device=accelerator)
    for write in (lambda: None, lambda: high[1:].mul_(2), lambda: setattr(high, "data", -low), lambda: low.fill_(5)):
        write()
        ours = outcome(accelerator, low=low, high=high)
        with stock_torchrl():
            assert ours == outcome(accelerator, low=low, high=high)
    assert ours == (RuntimeError, "TanhNormal high values must be strictly greater than low values")


def test_a_write_that_torch_does_not_count_is_obeyed_on_the_host_and_refused_on_a_device(sim):
    for device in ("cpu", sim):
        low, high = -torch.ones(3, device=device), torch.ones(3, device=device)
        outcome(device, low=low, high=high)
        high.data.mul_(2)
        ours = outcome(device, low=low, high=high)
        if device == "cpu":
            assert ours == outcome(low=low, high=high.clone())
    assert ours[0] is RuntimeError and "modules.tanh_bounds" in ours[1]
