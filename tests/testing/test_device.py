"""What a training script needs of the simulated device."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchrl.checkpoint import GlobalRNGState

from torchrl_devicefix.testing import simulated_device
from torchrl_devicefix.testing.simulator.memory import host_storage

NETWORKS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(), nn.ELU(), nn.Linear(8, 1)),
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(2, 4, 2, bias=False), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.ConvTranspose1d(4, 2, 2, groups=2)
    ),
    "lstm": lambda: nn.LSTM(4, 3, num_layers=2),
    "gru": lambda: nn.GRU(4, 3, bias=False, bidirectional=True),
}


def train(network, device):
    torch.manual_seed(0)
    network = network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(3):
        output = network(torch.randn(5, 2, 4, device=device))
        optimizer.zero_grad()
        (output[0] if isinstance(output, tuple) else output).square().mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
    return network.state_dict()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_seeded_network_trains_as_on_the_cpu(sim, name):
    weights = train(NETWORKS[name], sim)
    assert {weight.device for weight in weights.values()} == {sim}
    torch.testing.assert_close(weights, train(NETWORKS[name], "cpu"), check_device=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.complex64])
def test_python_numbers_promote_and_round_as_on_the_cpu(sim, dtype):
    def compute(x):
        return x * 0.123, 1 - x, x**2, x / 3, torch.where(x == 1, x, 7), x.conj() @ x

    x = torch.arange(5).to(dtype)
    torch.testing.assert_close(compute(x.to(sim)), compute(x), check_device=False, rtol=0, atol=0)


def test_backward_in_another_thread(sim):
    x = torch.ones(2, device=sim, requires_grad=True)
    thread = threading.Thread(target=(x * 3).sum().backward)
    thread.start()
    thread.join()
    assert x.grad.tolist() == [3, 3]


def test_the_error_of_a_backward_hook_arrives_in_any_thread(sim):
    total = torch.ones(2, device=sim, requires_grad=True).sum()
    total.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        total.backward()
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        pool.submit(total.backward).result()


def test_inference_mode_vmap_autocast_and_default_device(sim):
    with torch.inference_mode(), torch.autocast("sim"), torch.device(sim):
        result = torch.vmap(torch.dot)(torch.ones(2, 3), torch.tensor([[1.0] * 3, [2.0] * 3]))
    assert (result.device, result.is_inference(), result.tolist()) == (sim, True, [3, 6])


def test_under_a_dispatch_mode(sim):
    with FlopCounterMode(display=False) as counter:
        torch.tensor([[1.0, 2.0]], device=sim) @ torch.ones(2, 2, device=sim)
    assert counter.get_total_flops() == 8


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


COPIES = {
    "deepcopy": copy.deepcopy,
    "save": lambda value: torch.load(saved(value)),
    "legacy save": lambda value: torch.load(saved(value, _use_new_zipfile_serialization=False), weights_only=False),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_keep_their_ties_and_leave_the_original(sim, how):
    x = torch.zeros(3, device=sim)
    whole, part = COPIES[how]([x, x[1:]])
    part += 1
    assert (whole.device, whole.tolist(), x.tolist()) == (sim, [0, 1, 1], [0, 0, 0])


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("source", "target"), [("sim", None), ("sim", "cpu"), ("cpu", "sim")])
def test_map_location(sim, tmp_path, source, target, mmap):
    state = {"full": torch.arange(3, device=source), "empty": torch.empty(0, device=source)}
    torch.save(state, tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", map_location=target, mmap=mmap)
    torch.testing.assert_close(loaded, {name: tensor.to(target or source) for name, tensor in state.items()})


def test_a_global_rng_checkpoint_covers_the_device(sim):
    state = GlobalRNGState().state_dict()
    first = torch.rand(3, device=sim)
    GlobalRNGState().load_state_dict(torch.load(saved(state), map_location=sim))
    assert torch.equal(torch.rand(3, device=sim), first)


def test_generators(sim):
    generator = torch.Generator(device="sim").manual_seed(1)
    twins = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator.clone_state()]
    untouched = torch.get_rng_state()
    expected = torch.rand(3, generator=torch.Generator().manual_seed(1)).tolist()
    for each in (generator, *twins):
        assert each.device == sim
        assert torch.rand(3, device=sim, generator=each).tolist() == expected
    assert torch.equal(torch.get_rng_state(), untouched)


def test_other_generators_stay_pytorchs_own(sim):
    assert type(torch.Generator()) is torch._C.Generator
    assert isinstance(torch.default_generator, torch.Generator)


def test_pinned_memory(sim):
    x = torch.ones(3)
    pinned = x.pin_memory()
    assert [tensor.is_pinned() for tensor in (x, pinned, pinned[1:], pinned.clone())] == [False, True, True, False]
    assert pinned.pin_memory() is pinned


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("torch.ones(1, device='sim:1')", "one simulated device"),
        ("x.to('sim:1')", "one simulated device"),
        ("torch.Generator('sim:1')", "one simulated device"),
        ("torch.UntypedStorage(1, device='sim:1')", "one simulated device"),
        ("torch.sim.set_device(1)", "one simulated device"),
        ("x.untyped_storage()._share_fd_cpu_()", "does not support UntypedStorage._share_fd_cpu_"),
        ("torch.empty(1, pin_memory=True)", "Pinned"),
    ],
)
def test_what_is_missing_is_refused(sim, statement, message):
    with pytest.raises(RuntimeError, match=message):
        exec(statement, {"torch": torch, "x": torch.ones(1, device=sim)})


def test_a_tensor_takes_the_devices_streams(sim):
    with torch.sim.Stream(priority=-1) as stream:
        torch.ones(1, device=sim).record_stream(stream)
    assert stream.device == sim


@pytest.mark.parametrize("source", ["cpu", "sim"])
def test_the_default_compiler(sim, source):
    x = torch.ones(2, device=source, requires_grad=True)
    torch.compile(lambda x: (x.to(sim) * 3).sum().cpu(), fullgraph=True)(x).backward()
    assert x.grad.tolist() == [3, 3]


def test_what_would_ask_for_an_allocator(sim):
    x = torch.ones(2, dtype=torch.uint8, device=sim)
    assert x.untyped_storage().new().device == sim
    assert torch.UntypedStorage([1, 2], device=sim).clone().tolist() == [1, 2]
    assert (x._lazy_clone().add_(1).tolist(), x.tolist()) == ([2, 2], [1, 1])
    assert torch.accelerator.memory_allocated() == 0


def test_code_that_did_not_name_the_device_does_not_get_it(sim):
    assert simulated_device() == sim
    assert torch.accelerator.current_accelerator() != torch.device("sim")
    assert torch.accelerator.is_available() == (torch.cuda.is_available() or torch.mps.is_available())


def test_memory_is_freed_without_the_garbage_collector(sim):
    gc.disable()
    try:
        x = torch.ones(3, device=sim, requires_grad=True)
        y = x.exp()
        y.sum().backward()
        ForkingPickler.loads(ForkingPickler.dumps(x.grad))
        storages = [weakref.ref(host_storage(tensor.untyped_storage())) for tensor in (x, y, x.grad)]
        view = y.detach()[1:]
        del x, y
        assert [storage() is not None for storage in storages] == [False, True, False]
        del view
        assert storages[1]() is None
    finally:
        gc.enable()


def send(tensor):
    """Sharing changes nothing that the sender can see."""
    return ForkingPickler.loads(ForkingPickler.dumps(tensor))


STEPS = {
    "view": lambda x: x[1:],
    "clone": torch.clone,
    "add in place": lambda x: x.add_(1),
    "grow": lambda x: x.clone().resize_(len(x) + 2).fill_(5),
    "out": lambda x: torch.cumsum(x, 0, out=x.new_empty(0)),
    "share": send,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
}


@given(steps=st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 20)), max_size=12))
def test_aliases_behave_as_on_the_cpu(sim, steps):
    def run(device):
        tensors = [torch.arange(4.0, device=device)]
        for name, which in steps:
            tensors.append(STEPS[name](tensors[which % len(tensors)]))
        tensors[-1].mul_(2)
        return [tensor.tolist() for tensor in tensors]

    assert run(sim) == run("cpu")
