"""Which operators wait is in tests/testing/test_rules.py."""

import sys
import threading

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded

from torchrl_devicefix.devices.backends import wait_for
from torchrl_devicefix.diagnostics import count_transfers


def counts(report):
    return report.uploads, report.downloads, report.waits


def next_line():
    return sys._getframe(1).f_lineno + 1


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("x.to(device)", (1, 0, 1)),
        ("x.to(device, torch.half, non_blocking=True)", (1, 0, 0)),
        ("torch.tensor([1, 2], device=device)", (1, 0, 1)),
        ("X.to('cpu', non_blocking=True); wait_for(device)", (0, 1, 1)),
        ("X.tolist()", (0, 1, 1)),
        ("X[0].item()", (0, 0, 1)),
        ("X[x.long()]", (1, 0, 1)),
        ("torch.accelerator.synchronize(device)", (0, 0, 1)),
        ("x.clone().requires_grad_().to(device).sum().backward()", (1, 1, 2)),
        ("torch.vmap(lambda row: row.to(device))(x)", (1, 0, 1)),
        ("torch.nn.LSTM(2, 2, device=device)(X[None])", (0, 0, 0)),
        ("(x * 2).double().sum().item(); x.copy_(1); x.to('meta'); X.half()", (0, 0, 0)),
    ],
)
def test_counts(accelerator, statement, expected):
    names = {"x": torch.ones(2), "X": torch.ones(2, device=accelerator), "device": accelerator}
    with count_transfers() as report:
        exec(statement, {**names, "torch": torch, "wait_for": wait_for})
    assert counts(report) == expected


def test_the_table_names_the_users_lines_most_frequent_first(accelerator):
    with count_transfers() as report:
        upload = next_line()
        data = TensorDict(a=torch.ones(1), b=torch.ones(1)).to(accelerator, non_blocking=True)
        for _ in range(3):
            wait = next_line()
            data["a"].item()
    title, header, *rows = str(report).splitlines()
    assert (title, header) == ("Transfers: 2 uploads, 0 downloads, 3 waits", "calls  uploads  downloads  waits  line")
    assert [row.split()[:4] for row in rows] == [["3", "0", "0", "3"], ["2", "2", "0", "0"]]
    assert [row.rpartition("/")[2] for row in rows] == [f"test_transfers.py:{line}" for line in (wait, upload)]


def test_a_line_of_torchrl_comes_with_its_caller(accelerator):
    spec = Bounded(-1, 1, (2,), device=accelerator)
    with count_transfers() as report:
        caller = next_line()
        spec.is_in(spec.zero())
    assert report.lines[0].line.startswith("torchrl/data/tensor_specs.py:")
    assert report.lines[0].called_from.endswith(f"test_transfers.py:{caller}")


def test_a_long_table_is_cut(accelerator):
    with count_transfers() as report:
        exec("x.item()\n" * 30, {"x": torch.ones((), device=accelerator)})
    assert len(report.lines) == 30
    assert str(report).endswith("and 5 calls on 5 other lines")


def test_nesting_threads_and_failures(accelerator):
    x = torch.ones(1, device=accelerator)
    untouched = torch.accelerator.synchronize, threading.Thread._bootstrap_inner
    with count_transfers() as outer:
        with pytest.raises(RuntimeError), count_transfers() as inner:
            x.cpu()
            torch.ones(2).copy_(x.expand(3))
        thread = threading.Thread(target=x.cpu)
        thread.start()
        thread.join()
    x.cpu()
    assert (counts(inner), counts(outer)) == ((0, 1, 1), (0, 2, 2))
    assert (torch.accelerator.synchronize, threading.Thread._bootstrap_inner) == untouched


def test_counting_changes_no_result_and_breaks_no_graph():
    def step(layer, x):
        y = layer(x.double().float())[torch.tensor([1, 0])] * 0.1
        return y.clone().copy_(y).sum()

    layer, x = nn.Linear(2, 2), torch.randn(2, 2)
    expected = step(layer, x)
    with count_transfers() as report:
        assert step(layer, x) == expected
        assert torch.compile(step, backend="aot_eager", fullgraph=True)(layer, x) == expected
    assert str(report) == "Transfers: 0 uploads, 0 downloads, 0 waits"
