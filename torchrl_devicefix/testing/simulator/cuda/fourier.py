"""cuFFT takes half precision. PyTorch's native code refuses it for any other device before a kernel is asked."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicefix.testing.simulator.cuda import stand_ins

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def register() -> None:
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
        for suffix in ("", "2", "n"):
            stand_ins.wrap_function(torch.fft, kind + suffix, functools.partial(_transform, kind, suffix))


def _transform(kind: str, suffix: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    data = args[0] if args else kwargs.get("input")
    if not (isinstance(data, torch.Tensor) and data.dtype in _WIDER and data.is_cuda):
        return stock(*args, **kwargs)
    named = dict(zip(("input", "s" if suffix else "n", "dim", "norm"), args, strict=False)) | kwargs
    out = named.pop("out", None)
    result = stock(**named | {"input": data.to(_WIDER[data.dtype])})
    asked = named.get("s" if suffix else "n")
    dims = named.get("dim")
    if dims is None:
        dims = range(-{"": 1, "2": 2, "n": len(asked) if suffix and asked else data.ndim}[suffix], 0)
    dims = [dims] if isinstance(dims, int) else list(dims)
    sizes = [result.size(dim) for dim in dims]
    if kind in ("rfft", "ihfft"):  # the result holds half of the last dimension
        last = asked if asked is None or not suffix else asked[-1]
        sizes[-1] = data.size(dims[-1]) if last in (None, -1) else last
    if any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, "
            f"but got a signal size of {sizes}"
        )
    result = result.to(_NARROWER[result.dtype])
    return result if out is None else out.resize_(result.shape).copy_(result)
