"""Keeps Dynamo out of the simulator. On a GPU this code is native, so a compiler never meets it."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch._C._dynamo import eval_frame

_FOLDER = os.path.dirname(__file__)


def hide_from_dynamo() -> None:
    """Have it skip every function of the modules that are loaded, and whatever those call."""
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for name, module in list(sys.modules.items()):
        if name.startswith(__package__):
            for member in list(vars(module).values()):
                for code in _code_in(member):
                    eval_frame.set_code_exec_strategy(code, skip)


def _code_in(value: Any) -> Iterator[CodeType]:
    parts: Any = ()
    if isinstance(value, CodeType):
        if value.co_filename.startswith(_FOLDER):
            yield value
            parts = value.co_consts
    elif isinstance(value, property):
        parts = (value.fget, value.fset)
    elif isinstance(value, type):
        parts = [part for part in vars(value).values() if not isinstance(part, type)]
    elif not inspect.ismodule(value) and (callable(value) or isinstance(value, classmethod)):
        parts = (getattr(value, "__code__", None), getattr(value, "__wrapped__", None))
    for part in parts:
        yield from _code_in(part)
