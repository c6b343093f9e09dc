"""``torch.compile`` as users call it."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("options", [{}, {"mode": "max-autotune"}, {"backend": "cudagraphs"}], ids=str)
def test_a_function_with_a_graph_break_trains(options):
    def double_twice(x):
        x = 2 * x
        torch._dynamo.graph_break()
        return (2 * x.to("cuda")).sum()

    x = torch.ones(2, device="cuda", requires_grad=True)
    torch.compile(double_twice, **options)(x).backward()
    assert x.grad.tolist() == [4, 4]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_the_scripts_frames_are_compiled(device):
    files = set()

    def backend(graph, inputs):
        files.add(torch._guards.TracingContext.get().traced_code[0].co_filename)
        return graph

    def increment(x):
        return x + 1

    @torch.compile(backend=backend)
    def loop(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = increment(x.to(x.device) * 2)
        return x

    assert loop(torch.zeros(1, device=device)).item() == 3 and files == {__file__}


def test_a_compiled_function_still_refuses_mixed_devices():
    with pytest.raises(RuntimeError, match="devices"):
        torch.compile(torch.add)(torch.ones(2, device="cuda"), torch.ones(2))


def test_an_output_lasts_until_the_next_call():
    step, x = torch.compile(lambda x: (x + 1, x[:1]), mode="reduce-overhead"), torch.ones(2, device="cuda")
    made, view_of_input = step(x)
    kept, view = made.clone(), made[1:]
    assert step(x)[0].tolist() == kept.tolist() == [2, 2] and view_of_input.item() == 1
    for stale in (made, view):
        with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
            stale.sum()


def test_outputs_last_while_a_backward_pass_is_due_unless_a_step_is_marked():
    layer, x = torch.compile(nn.Linear(2, 1).cuda(), mode="reduce-overhead"), torch.ones(2, device="cuda")
    (layer(x) + layer(x)).backward()
    assert layer.bias.grad.item() == 2
    first = layer(x)
    torch.compiler.cudagraph_mark_step_begin()
    layer(x)
    with pytest.raises(RuntimeError, match="overwritten"):
        first.item()


@pytest.mark.parametrize(
    ("function", "mode"), [(lambda x: x + 1, "default"), (lambda x: x.mul_(1) + 1, "reduce-overhead")]
)
def test_outputs_last_where_no_graph_is_captured(function, mode):
    step, x = torch.compile(function, mode=mode), torch.ones(1, device="cuda")
    assert torch.cat([step(x), step(x)]).tolist() == [2, 2]


def test_a_checkpointed_block_draws_the_same_mask_again():
    def block(x):
        return torch.utils.checkpoint.checkpoint(lambda x: nn.functional.dropout(x).sin(), x, use_reentrant=False)

    x = torch.ones(64, device="cuda", requires_grad=True)
    (output := torch.compile(block, fullgraph=True)(x)).sum().backward()
    assert torch.equal(output == 0, x.grad == 0) and 0 < (output == 0).sum() < 64
