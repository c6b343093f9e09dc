"""Tells listeners of every upload, download and wait, on any accelerator.

The few operators that matter get a kernel under a dispatch key that PyTorch keeps spare, and a thread that
is watched switches that key on. A ``TorchDispatchMode`` would slow every operator down, change which kernels
run, and miss the upload inside ``torch.tensor(data, device=...)``.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchrl_devicefix.diagnostics.traffic import NOTHING, RULES, WAIT, Traffic, as_tensor

Listener = Callable[[Traffic], None]

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)  # type: ignore[arg-type]
_BELOW_KEY = torch._C._dispatch_keyset_full_after(_KEY)

_listeners: list[Listener] = []
_lock = threading.Lock()
_replacements = contextlib.ExitStack()
_thread = threading.local()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Report the traffic of this thread, and of the threads that start meanwhile."""
    with _lock:
        _register_kernels()
        if not _listeners:
            _watch_python_calls()
        _listeners.append(listener)
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _replacements.close()


def _observed(traffic: Traffic, call: Callable[[], Any]) -> Any:
    """Make the call and report it, but not the calls that it makes in turn."""
    if traffic == NOTHING or getattr(_thread, "inside", False):
        return call()
    _thread.inside = True
    try:
        result = call()
    finally:
        _thread.inside = False
    for listener in tuple(_listeners):
        listener(traffic)
    return result


def _kernel(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    rule = RULES[name]
    source = {"_to_copy": 0, "_local_scalar_dense": 0, "copy_": 1}.get(name)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if source is not None:
            args = (*args[:source], as_tensor(args[source]), *args[source + 1 :])
        traffic = NOTHING if torch.compiler.is_compiling() else rule(*args, **kwargs)
        return _observed(traffic, lambda: op.redispatch(keys & _BELOW_KEY, *args, **kwargs))

    return kernel


@functools.cache  # which also keeps the libraries, and so their kernels, alive
def _register_kernels() -> tuple[torch.library.Library, ...]:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for name in RULES:
        aten.impl(name, _kernel(name), _KEY_NAME, with_keyset=True)
    return everything, aten


def _watch_python_calls() -> None:
    """Explicit waits are no operators, and a new thread does not inherit the key."""
    modules = [getattr(torch, name, None) for name in ("cuda", "mps", "xpu", torch._C._get_privateuse1_backend_name())]
    classes = [getattr(module, name, None) for module in modules for name in ("Stream", "Event")]
    for owner in (torch.accelerator, *modules, *classes):
        if "synchronize" in dir(owner) and owner not in (torch.Stream, torch.Event):  # those two are immutable
            _replace(owner, "synchronize", _counted_as_wait)
    _replace(threading.Thread, "_bootstrap_inner", _with_key_on)


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    if name in vars(owner):
        _replacements.callback(setattr, owner, name, vars(owner)[name])
    else:
        _replacements.callback(delattr, owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original)))


def _counted_as_wait(synchronize: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _observed(WAIT, lambda: synchronize(*args, **kwargs))


def _with_key_on(bootstrap: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def watched(thread: threading.Thread) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
        bootstrap(thread)

    return watched
