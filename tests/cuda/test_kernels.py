"""What CUDA's kernels take, refuse and keep, where that differs from the CPU."""

import contextlib
import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")


def rand(*shape, **options):
    return torch.rand(shape, device="cuda", **options)


@contextlib.contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@given(st.lists(st.sampled_from(["read", "read without grad", "step", "nested block", "new block"]), max_size=8))
def test_autocast_keeps_weights_as_the_cpus_does(steps):
    def trace(device):
        weight, seen = torch.ones(1, 1, device=device, requires_grad=True), []
        with contextlib.ExitStack() as blocks:
            for step in ("new block", "read", *steps, "read"):
                if step == "new block":
                    blocks.close()
                if step.endswith("block"):
                    blocks.enter_context(torch.autocast(device, torch.bfloat16))
                elif step == "step":
                    weight.data += 1
                else:
                    with torch.set_grad_enabled(step == "read"):
                        seen.append(((product := weight @ weight).item(), product.requires_grad))
        return seen

    assert trace("cuda") == trace("cpu")


@pytest.mark.parametrize(
    ("call", "is_refused"),
    [
        (nn.AdaptiveAvgPool2d(3), True),
        (nn.AdaptiveAvgPool2d(1), False),
        (nn.AdaptiveMaxPool2d(3), True),
        (nn.MaxPool2d(2), False),
        (nn.Upsample(scale_factor=2, mode="bicubic"), True),
        (nn.Upsample(scale_factor=2, mode="bilinear"), False),
        (lambda x: x.median(0).values, True),
        (torch.median, False),
        (lambda x: functional.nll_loss(x, x[:, 0].long()), True),
        (lambda x: functional.nll_loss(x, x[:, 0].long(), reduction="none"), False),
        (lambda x: functional.embedding_bag(x[0, 0].long(), x[0, 0], mode="max"), True),
        (lambda x: functional.embedding_bag(x[0, 0].long(), x[0, 0]), False),
    ],
)
def test_deterministic_mode(call, is_refused):
    x = rand(2, 2, 4, 4, requires_grad=True)
    expectation = pytest.raises(RuntimeError, match="deterministic") if is_refused else contextlib.nullcontext()
    with deterministic(), expectation:
        call(x).sum().backward()
    assert (x.grad is None) == is_refused


def test_deterministic_mode_may_only_warn():
    with deterministic(warn_only=True), pytest.warns(UserWarning, match="deterministic implementation"):
        rand(3).histc()


def curvature(function, x):
    (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


def attend(x):
    return functional.scaled_dot_product_attention(x, x, x)


def test_only_fused_attention_lacks_a_second_derivative():
    x = rand(1, 2, 4, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="attention_backward is not implemented"):
        curvature(attend, x)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(curvature(attend, x), curvature(attend, x.cpu().detach().requires_grad_()).cuda())
    assert curvature(attend, x.double()).isfinite().all() and curvature(attend, x[0]).isfinite().all()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        attend(x)


def test_only_cudnn_lacks_a_second_derivative():
    layer, x = nn.LSTM(2, 2).cuda(), rand(3, 1, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="_cudnn_rnn_backward"):
        curvature(lambda x: layer(x)[0], x)
    assert curvature(lambda x: layer(x.detach())[0].detach() * x, x).any()
    with torch.backends.cudnn.flags(enabled=False):
        assert curvature(lambda x: layer(x)[0], x).any()


def test_memory_runs_out_and_comes_back(posed):
    free, _ = torch.cuda.mem_get_info()
    held = [torch.empty((free - 2**20) // 24, dtype=torch.uint8, device="cuda") for _ in range(24)]
    for size in (2**19, 2**50):
        with pytest.raises(torch.OutOfMemoryError, match="tensors, not workspaces"):
            torch.zeros(size, device="cuda")
    attend(rand(1, 1, 1024, 4, requires_grad=True)).sum().backward()  # its scores would take 4 MiB
    assert torch.zeros(2**19, device="cuda:1").is_cuda
    held[0].untyped_storage().resize_(0)
    assert torch.zeros(2**19, device="cuda").is_cuda


def test_a_process_may_limit_its_share(posed):
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="allowed 1%"):
            torch.empty(2**28, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_dtypes_that_only_one_side_takes():
    half = rand(4, 4).half()
    assert_close(torch.addmm(half, half, half, out_dtype=torch.float32), half.float() + half.float() @ half.float())
    assert torch.fft.rfft(half).dtype == torch.complex32
    assert torch.arange(4, device="cuda").histc(2).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="powers of two"):
        torch.fft.rfft(half[:, :3])
    with pytest.raises(RuntimeError, match="expected scalar type Half"):
        nn.LayerNorm(4).cuda()(half)
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        half.long() @ half[0].long()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors(layout):
    dense, features = torch.rand(3, 3).tril(), rand(3, 2, requires_grad=True)
    matrix = dense.to_sparse(layout=layout).cuda()
    matrix.mul_(2)
    torch.sparse.mm(matrix, features).sum().backward()
    assert (matrix.device, matrix.layout) == (features.device, layout)
    assert_close(matrix.cpu().to_dense(), 2 * dense)
    assert_close(features.grad[:, 0].cpu(), 2 * dense.sum(0))
    with pytest.raises(RuntimeError, match="same device"):
        torch.sparse.mm(matrix, torch.ones(3, 2))


def test_sparse_gradients_accumulate():
    table = nn.Embedding(3, 1, sparse=True).cuda()
    for rows in ([0, 2], [2]):
        table(torch.tensor(rows, device="cuda")).sum().backward()
    assert table.weight.grad.to_dense().flatten().tolist() == [1, 0, 2]


@torch.no_grad()
def test_an_encoder_evaluates_a_padded_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 4), torch.arange(3) >= torch.tensor([[1], [3]])
    found = copy.deepcopy(encoder).cuda()(x.cuda(), src_key_padding_mask=padding.cuda())
    assert_close(found.cpu(), encoder(x, src_key_padding_mask=padding), atol=1e-4, rtol=0)


def test_the_default_tensor_type_can_be_set_and_taken_back():
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    try:
        assert {one.type() for one in (torch.ones(1), torch.Tensor([1]))} == {"torch.cuda.DoubleTensor"}
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert {one.type() for one in (torch.ones(1), torch.Tensor([1]))} == {"torch.FloatTensor"}


def test_torchscript_loads_onto_the_device():
    torch.jit.save(torch.jit.script(layer := nn.Linear(2, 1)), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")
    assert_close(loaded(torch.ones(2, device="cuda")), layer(torch.ones(2)).cuda())


def test_the_profiler_and_the_builds_facts(capfd):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rand(2, 2) @ rand(2, 2)
    assert "mm" in profile.key_averages().table(sort_by="cuda_time_total") and "Failed" not in capfd.readouterr().err
    least, greatest = torch.cuda.Stream.priority_range()
    assert greatest < least and torch.version.cuda and torch.backends.cuda.is_built()
