"""Running one of upstream's methods in another dtype than the one that it spells out."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def dtype_of(module: nn.Module) -> torch.dtype:
    """The dtype of the first floating-point parameter. float32 if there is none."""
    return next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)


class Recast(TorchFunctionMode):
    """Cast the ``source`` tensors that the code of one Python module makes to ``target``.

    The networks that this code calls are left alone: a layer may have its reasons to ask for float32.

    Args:
        module: The name of the Python module.
        source: The dtype to replace.
        target: The dtype to replace it with.
        only: Limits the cast to the results of this torch function.
    """

    def __init__(self, module: str, source: torch.dtype, target: torch.dtype, only: object = None) -> None:
        super().__init__()
        self._module, self._source, self._target, self._only = module, source, target, only

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        applies = sys._getframe(1).f_globals.get("__name__") == self._module and self._only in (None, func)
        if applies and func is torch.Tensor.float and self._source == torch.float32:
            return args[0].to(self._target)  # without a detour that would round float64
        result = func(*args, **(kwargs or {}))
        # Uniform draws are compared with probabilities, which rounding would shift.
        if applies and func is not torch.rand and isinstance(result, torch.Tensor) and result.dtype == self._source:
            return result.to(self._target)
        return result

    def run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return method(*args, **kwargs)


def run_in(dtype: torch.dtype, module: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a method of ``module`` that cannot work unless its float32 is ``dtype``."""
    if dtype == torch.float32:
        return method(*args, **kwargs)
    if torch.compiler.is_compiling():  # compiled code has no frames to look at
        return torch.compiler.disable(run_in)(dtype, module, method, *args, **kwargs)
    return Recast(module, torch.float32, dtype).run(method, *args, **kwargs)
