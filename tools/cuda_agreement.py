"""Measure the posed CUDA against what PyTorch's tests record of real GPUs: op_db, module_db and optim_db.

    torchrl-devicefix run --sim tools/cuda_agreement.py [--sample N] [--seed S] [NAME ...]

It needs expecttest. It lists each disagreement, and exits with 1 if a table is below 99.9%.
"""

from __future__ import annotations

import argparse
import collections
import copy
import itertools
import random
import sys
import unittest
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

TARGET = 0.999
SAMPLES = 40
TEST_CLASSES = ("TestCommon", "TestModule", "TestOptimRenewed")
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)
#: The table, what was tried, and how it disagrees.
Finding = tuple[str, str, str | None]


def is_checked_on_cuda(entry: Any, test: str, dtype: torch.dtype | None = None) -> bool:
    """A record counts only if PyTorch runs that test of it on a GPU, and expects it to pass."""
    for note in entry.decorators:
        applies = getattr(note, "test_name", "") in (None, test) and note.device_type in (None, "cuda")
        applies = applies and note.cls_name in (None, *TEST_CLASSES)
        if applies and (note.dtypes is None or dtype in note.dtypes) and note.active_if is True:
            names = (getattr(one, "__qualname__", "") for one in note.decorators)
            if unittest.expectedFailure in note.decorators or any(name.startswith("skip.") for name in names):
                return False
    return True


def failure(attempt: Callable[..., object], *args: Any, **kwargs: Any) -> str | None:
    try:
        attempt(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"
    return None


def refusal(attempt: Callable[..., object], *args: Any, **kwargs: Any) -> str | None:
    return None if failure(attempt, *args, **kwargs) else "runs, but CUDA refuses"


def call(op: Any, sample: Any) -> None:
    if op(sample.input, *sample.args, **sample.kwargs) is NotImplemented:
        raise TypeError("unsupported operand types")


def outcomes(op: Any, dtype: torch.dtype) -> Iterator[str | None]:
    """PyTorch makes its record with inputs that require gradients, wherever the dtype allows that."""
    with_gradients = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    try:
        for sample in itertools.islice(op.sample_inputs_func(op, "cuda", dtype, with_gradients), SAMPLES):
            yield failure(call, op, sample)
    except Exception as error:
        yield f"in making samples, {error!r:.140}"


def check_operator(op: Any) -> Iterator[Finding]:
    """As in PyTorch's own test, a dtype that works for only some samples may be recorded either way."""
    for dtype in DTYPES if is_checked_on_cuda(op, "test_dtypes") else ():
        is_listed, seen = dtype in op.supported_dtypes("cuda"), []
        for outcome in outcomes(op, dtype):
            seen.append(outcome)
            if agrees := (outcome is None) == is_listed:
                break
        if seen:
            yield "op_db dtypes", str(dtype), None if agrees else seen[0] or "runs, but CUDA refuses"
    if op.error_inputs_func and is_checked_on_cuda(op, "test_errors"):
        for index, bad in enumerate(op.error_inputs_func(op, "cuda")):
            yield "op_db error inputs", f"#{index}", refusal(call, op, bad.sample_input)


def on_cpu(value: Any) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().cpu().requires_grad_(leaf.requires_grad)
        return leaf

    return tree_map(move, value, is_leaf=lambda leaf: isinstance(leaf, torch.Size))


def run_module(module: torch.nn.Module, args: Any, kwargs: Any) -> list[Any]:
    """Its outputs and the gradients of its parameters."""
    outputs = [leaf for leaf in tree_leaves(module(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    if module.training and (losses := [output.real.sum() for output in outputs if output.requires_grad]):
        sum(losses).backward()
    return [*outputs, *(parameter.grad for parameter in module.parameters())]


def compare_module(entry: Any, sample: Any, training: bool) -> None:
    module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    module = module.to("cuda", torch.float64).train(training)
    inputs = (sample.forward_input.args, sample.forward_input.kwargs)
    if entry.is_lazy:
        module(*inputs[0], **inputs[1])
    twin, stream = copy.deepcopy(module).cpu(), torch.cuda.get_rng_state()
    expected, found = run_module(twin, *on_cpu(inputs)), run_module(module, *inputs)
    if torch.equal(stream, torch.cuda.get_rng_state()):  # the devices draw different numbers
        torch.testing.assert_close(on_cpu(found), on_cpu(expected), equal_nan=True)


def check_module(entry: Any) -> Iterator[Finding]:
    """PyTorch records that each module runs on CUDA in its dtypes, and that float64 gives the CPU's results."""

    def samples(dtype: torch.dtype, training: bool) -> list[Any]:
        made = entry.module_inputs_func(entry, device="cuda", dtype=dtype, requires_grad=True, training=training)
        return [sample for sample in made if sample.forward_input is not None][:SAMPLES]

    def forward(dtype: torch.dtype, training: bool) -> None:
        for sample in samples(dtype, training):
            module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            module.to("cuda", dtype).train(training)(*sample.forward_input.args, **sample.forward_input.kwargs)

    def compare(training: bool) -> None:
        for sample in samples(torch.float64, training):
            compare_module(entry, sample, training)

    def misuse(sample: Any) -> None:
        module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        if sample.forward_input is not None:
            module(*sample.forward_input.args, **sample.forward_input.kwargs)

    for training in (True, False) if entry.train_and_eval_differ else (True,):
        for dtype in entry.supported_dtypes("cuda"):
            if is_checked_on_cuda(entry, "test_forward", dtype):
                yield "module_db", f"{dtype}, {training=}", failure(forward, dtype, training)
        if is_checked_on_cuda(entry, "test_cpu_gpu_parity", torch.float64):
            yield "module_db", f"against the CPU, {training=}", failure(compare, training)
    if entry.module_error_inputs_func and is_checked_on_cuda(entry, "test_errors"):
        inputs = entry.module_error_inputs_func(entry, "cuda", torch.float32, requires_grad=False, training=True)
        for index, bad in enumerate(inputs):
            yield "module_db error inputs", f"#{index}", refusal(misuse, bad.module_error_input)


def optimized(entry: Any, device: str, options: dict[str, Any]) -> torch.Tensor:
    weight = torch.nn.Parameter(torch.linspace(-1, 1, 6, device=device).view(2, 3))
    optimizer = entry.optim_cls([weight], **copy.deepcopy(options))

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := (weight - 2).square().sum()).backward()
        if entry.only_supports_sparse_grads:
            weight.grad = weight.grad.to_sparse()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return weight.detach().cpu()


def check_optimizer(entry: Any) -> Iterator[Finding]:
    """Each recorded configuration, in each implementation that CUDA has, takes the steps of the CPU's plain loop."""

    def compare(options: dict[str, Any], implementation: dict[str, bool]) -> None:
        plain = {name: value for name, value in on_cpu(options).items() if name != "capturable"}
        torch.testing.assert_close(optimized(entry, "cuda", options | implementation), optimized(entry, "cpu", plain))

    def misuse(bad: Any) -> None:
        entry.optim_cls(bad.params, **bad.kwargs).step()

    kinds = [kind for kind in entry.supported_impls if kind == "foreach" or "cuda" in entry.supports_fused_on]
    implementations = [{kind: True} for kind in kinds if kind != "differentiable"]
    for sample in entry.optim_inputs_func(device="cuda"):
        for implementation in (*implementations, {"foreach": False} if "foreach" in kinds else {}):
            yield "optim_db", f"{sample.desc}, {implementation}", failure(compare, sample.kwargs, implementation)
    if entry.optim_error_inputs_func and is_checked_on_cuda(entry, "test_errors"):
        for index, bad in enumerate(entry.optim_error_inputs_func(device="cuda", dtype=torch.float32)):
            with warnings.catch_warnings():
                warnings.simplefilter("error" if issubclass(bad.error_type, Warning) else "ignore")
                outcome = refusal(misuse, bad.optimizer_error_input)
            yield "optim_db error inputs", f"#{index}", outcome


def tables() -> list[tuple[Callable[[Any], Iterator[Finding]], dict[str, Any]]]:
    # The import defines kernels in CUDA C, which only a GPU can compile. Their entries are left out.
    stand_ins = dict.fromkeys(("_create_jit_fn", "_create_multi_output_jit_fn"), lambda *_, **__: print)
    with mock.patch.multiple(torch.cuda.jiterator, **stand_ins):
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
        from torch.testing._internal.common_optimizers import optim_db
    return [
        (check_operator, {op.full_name: op for op in op_db if "jiterator" not in op.name}),
        (check_module, {entry.name: entry for entry in module_db}),
        (check_optimizer, {entry.name: entry for entry in optim_db}),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators, modules or optimizers, as the tables name them")
    parser.add_argument("--sample", type=int, metavar="N", help="try only N entries of each table")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA here; start this with `torchrl-devicefix run --sim`")
    everything = tables()
    if unknown := set(options.names).difference(*(entries for _, entries in everything)):
        parser.error(f"no table has {sorted(unknown)}")
    warnings.simplefilter("ignore")
    tried, agreed = collections.Counter[str](), collections.Counter[str]()
    for check, entries in everything:
        names = [name for name in entries if name in options.names or not options.names]
        if options.sample:
            names = random.Random(options.seed).sample(names, min(options.sample, len(names)))
        for name in names:
            torch.manual_seed(options.seed)
            for table, case, problem in check(entries[name]):
                tried[table] += 1
                agreed[table] += problem is None
                if problem:
                    print(f"{name} [{case}] {problem}", flush=True)
    for table, count in tried.items():
        print(f"{table}: {agreed[table]} of {count} agree ({agreed[table] / count:.2%})")
    return int(any(agreed[table] < TARGET * count for table, count in tried.items()))


if __name__ == "__main__":
    sys.exit(main())
