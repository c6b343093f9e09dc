"""Whose fault the error is that ended a run. This imports no torch."""

from __future__ import annotations

import dis
import enum
import os
import re
from types import TracebackType

from torchrl_devicefix.diagnostics.errors import MIXED_DEVICES, causes
from torchrl_devicefix.testing.simulator import NotSimulatedError

_FOLDER = os.path.join(os.path.dirname(__file__), "")
# What PyTorch itself refuses on a GPU.
_NATIVE_FAULT = re.compile(
    r"can't convert \S+ device type tensor|Cannot re-initialize CUDA|No backend type associated with device type"
    r"|derivative for aten::_scaled_dot_product|CUDA out of memory|CUDA error:"
)
# How it fails where it looks for a part of a real backend.
_NATIVE_GAP = re.compile(
    r"PrivateUse1|from the '\w*(sim|CUDA)' backend|not compiled with CUDA|not linked with support for (cuda|sim)"
    r"|without ATen_cuda|no NVIDIA driver|CUDA driver|'torch\._C' has no attribute '_\w*cud|dummy base class"
    r"|getPinnedMemoryAllocator|libcuda\.so|working triton installation|TensorPipe.* sim:\d"
)


class Verdict(enum.Enum):
    PASSED = "Passed"
    DEVICE_FAULT = "The script has a device fault"
    OTHER_FAILURE = "The script failed for another reason"
    NOTHING_CHECKED = "Nothing was checked"
    NOT_SIMULATED = "The simulator cannot run this"


def judge(error: BaseException) -> Verdict:
    """Libraries wrap errors in their own, so the deepest cause that involves the device decides."""
    verdicts = (_judge_one(cause) for cause in reversed(list(causes(error))))
    return next((verdict for verdict in verdicts if verdict is not Verdict.OTHER_FAILURE), Verdict.OTHER_FAILURE)


def _judge_one(error: BaseException) -> Verdict:
    if isinstance(error, NotSimulatedError) or _misses_a_part_of_a_stand_in(error):
        return Verdict.NOT_SIMULATED
    if not isinstance(error, Exception):
        return Verdict.OTHER_FAILURE
    ours, entry = [], error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_code.co_filename.startswith(_FOLDER):
            ours.append(entry)
        entry = entry.tb_next
    if ours and ours[-1].tb_next is None and _instruction(ours[-1]) == "RAISE_VARARGS":
        return Verdict.DEVICE_FAULT
    # These are the types of PyTorch's checks. A script's own KeyError may mention a device too.
    message = str(error) if isinstance(error, RuntimeError | TypeError | ValueError | AssertionError) else ""
    if MIXED_DEVICES.search(message) or _NATIVE_FAULT.search(message):
        return Verdict.DEVICE_FAULT
    if _NATIVE_GAP.search(str(error)) or (ours and "from the 'CPU' backend" in message):
        return Verdict.NOT_SIMULATED
    return Verdict.NOT_SIMULATED if ours and not _passes_a_call_on(ours[-1]) else Verdict.OTHER_FAILURE


def _misses_a_part_of_a_stand_in(error: BaseException) -> bool:
    owner = error.obj if isinstance(error, AttributeError) else None
    return (owner if isinstance(owner, type) else type(owner)).__module__.startswith(__package__)


def _passes_a_call_on(entry: TracebackType) -> bool:
    return "__tracebackhide__" in entry.tb_frame.f_code.co_varnames and "CALL" in _instruction(entry)


def _instruction(entry: TracebackType) -> str:
    # The position may lie in the cache that follows an instruction.
    return [one.opname for one in dis.get_instructions(entry.tb_frame.f_code) if one.offset <= entry.tb_lasti][-1]
