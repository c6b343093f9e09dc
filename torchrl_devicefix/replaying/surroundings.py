"""The settings of torch under which a call is made."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import _C
from torch._C._dynamo import eval_frame
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from torchrl_devicefix.devices.backends import is_any_captured, kernel_choices
from torchrl_devicefix.swap import switchboard


def objection() -> str | None:
    """Why no call is recorded or replayed just now: each of these wants to see the call itself."""
    if _C._is_any_autocast_enabled():
        return "runs under autocast"
    if _C._len_torch_dispatch_stack() or (_C._len_torch_function_stack() and not _has_only_a_default_device()):
        return "runs under a mode of torch's"
    if torch.is_inference_mode_enabled():
        return "runs in inference mode"
    if torch.is_anomaly_enabled():
        return "runs in anomaly mode"
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "runs under a transform of torch.func"
    if _C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return "runs under hooks for saved tensors"
    if eval_frame.get_eval_frame_callback() or _C._is_tracing() or is_any_captured():
        return "is being compiled, traced or captured"
    if _C._autograd._profiler_enabled():
        return "runs under torch's profiler"
    return None


@contextlib.contextmanager
def as_at_a_call() -> Iterator[None]:
    """Within a backward pass, leave the modes that were entered for it. The call ran under none of them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_C.DisableTorchFunction())
        if _C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if _C._are_functorch_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        if (message := _C._autograd._saved_tensors_hooks_get_disabled_error_message()) is not None:
            _C._autograd._saved_tensors_hooks_enable()
            stack.callback(_C._autograd._saved_tensors_hooks_disable, message, False)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        with torch.enable_grad(), _C._DisableAutocast():
            yield


def is_profiled() -> bool:
    """Recording needs the one place that Python has for a profiler."""
    return sys.getprofile() is not None


def settings() -> list[Any]:
    """What a call may depend on and its footprint does not show."""
    device = torch.get_default_device() if _C._len_torch_function_stack() else None
    return [torch.is_grad_enabled(), torch.get_default_dtype(), device, kernel_choices(), switchboard.selected()]


def _has_only_a_default_device() -> bool:
    return all(type(mode) is DeviceContext for mode in torch.overrides._get_current_function_mode_stack())
