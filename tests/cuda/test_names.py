"""Every way to say "cuda", and what tensors answer."""

import concurrent.futures
import copy
import io
import pickle
import zipfile

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from torchrl_devicefix.diagnostics import explain_mixed_devices

GPU = torch.device("cuda:0")


def by_default():
    with torch.device("cuda"):
        return torch.tensor([1.0]) * torch.ones(1)


def in_a_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.ones, 1, device="cuda").result()


WAYS = {
    "string": lambda: torch.ones(1, device="cuda"),
    "index": lambda: torch.ones(1, device=0),
    "device of an index": lambda: torch.ones(1, device=torch.device(0)),
    "accelerator": lambda: torch.ones(1, device=torch.accelerator.current_accelerator()),
    "operator": lambda: torch.ops.aten.ones([1], device=GPU),
    "method": lambda: torch.ones(1).cuda(),
    "to": lambda: torch.ones(1).to(0),
    "like": lambda: torch.ones_like(torch.ones(1), device="cuda"),
    "like a tensordict": lambda: torch.ones_like(TensorDict(a=torch.ones(1)).to("cuda"))["a"],
    "new_tensor": lambda: torch.ones(1).cuda().new_tensor([1.0]),
    "type": lambda: torch.ones(1).type("torch.cuda.FloatTensor"),
    "legacy class": lambda: torch.cuda.FloatTensor([1.0]),
    "lazy module": lambda: nn.LazyLinear(1).cuda()(torch.ones(2).cuda()) * 0 + 1,
    "copy": lambda: copy.deepcopy(pickle.loads(pickle.dumps(torch.ones(1).cuda()))),
    "default": by_default,
    "thread": in_a_thread,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_gets_to_the_device(way):
    tensor = WAYS[way]()
    assert (tensor.device, tensor.is_cuda, tensor.get_device(), tensor.tolist()) == (GPU, True, 0, [1.0])
    assert tensor.to("cuda") is tensor and "device='cuda:0'" in repr(tensor)
    assert isinstance(tensor.device, torch.device) and tensor.type() == "torch.cuda.FloatTensor"


def test_errors_name_cuda_and_are_explained():
    weights, batch = torch.ones(2, device="cuda"), torch.ones(2)
    with pytest.raises(TypeError, match="can't convert cuda:0 device"):
        weights.numpy()
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        try:
            weights + batch
        finally:
            explanation = explain_mixed_devices()
    assert "on cpu:\n    batch\n  on cuda:0:\n    weights" in explanation


def test_a_file_names_only_cuda():
    file = io.BytesIO()
    torch.save({"tensor": torch.ones(1).cuda(), "device": GPU, "generator": torch.Generator("cuda")}, file)
    written = zipfile.ZipFile(file).read("archive/data.pkl")
    assert b"cuda:0" in written and b"sim" not in written and b"devicefix" not in written
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)["tensor"].device == GPU


def test_two_gpus_refuse_to_mix_and_pass_gradients(posed):
    first = torch.ones(2, device="cuda:0", requires_grad=True)
    with torch.cuda.device(1):
        second = torch.full((2,), 3.0, device="cuda")
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        first * second
    (first.to("cuda:1") * second).sum().backward()
    assert (first.grad.device, first.grad.tolist()) == (GPU, [3, 3])
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")


def test_data_parallel_gathers_the_gradients(posed):
    layer = nn.Linear(1, 1).cuda()
    nn.DataParallel(layer)(torch.arange(4.0)[:, None]).sum().backward()
    assert layer.weight.grad.item() == 6


def test_sim_keeps_its_name_and_the_hosts_numbers(posed):
    expected = (torch.manual_seed(0), torch.rand(2))[1]
    drawn = (torch.manual_seed(0), torch.rand(2, device="sim"))[1]
    assert str(drawn.device) == "sim:0" and not drawn.is_cuda and torch.equal(drawn.cpu(), expected)


def test_compiled_code_sees_cuda():
    def forward(x):
        return layer(x.to("cuda")) + torch.ones(1, device=layer.weight.device) if layer.weight.is_cuda else None

    layer = nn.Linear(2, 1).cuda()
    result = torch.compile(forward, fullgraph=True)(torch.ones(2))
    result.backward()
    assert torch.allclose(result, forward(torch.ones(2))) and layer.weight.grad.tolist() == [[1, 1]]


def test_what_needs_a_gpu_says_so(posed):
    with pytest.raises(NotImplementedError, match="utilization cannot be simulated"):
        torch.cuda.utilization()
