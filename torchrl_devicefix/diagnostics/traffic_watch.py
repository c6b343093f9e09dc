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

from torchrl_devicefix.devices.backends import IN_TREE, out_of_tree_name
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
    """Explicit waits are no operators, a backend may yet be registered, and a thread does not inherit the key."""
    for name in ("accelerator", *IN_TREE, out_of_tree_name()):
        _watch_waits_of(getattr(torch, name, None))
    _replace(torch, "_register_device_module", _with_waits_watched)
    _replace(threading.Thread, "_bootstrap_inner", _with_key_on)


def _watch_waits_of(module: object) -> None:
    for owner in (module, getattr(module, "Stream", None), getattr(module, "Event", None)):
        if hasattr(owner, "synchronize"):
            with contextlib.suppress(TypeError):  # a class written in C cannot be changed
                _replace(owner, "synchronize", _counted_as_wait)


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original, is_own = getattr(owner, name), name in vars(owner)
    wrapper = functools.wraps(original)(wrap(original))
    setattr(owner, name, wrapper)

    @_replacements.callback
    def put_back() -> None:
        if vars(owner).get(name) is not wrapper:
            return  # someone has replaced it since, and theirs must stay
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def _with_waits_watched(register: Callable[[str, object], None]) -> Callable[[str, object], None]:
    def watched(device_type: str, module: object) -> None:
        register(device_type, module)
        if _listeners:
            _watch_waits_of(module)

    return watched


def _counted_as_wait(synchronize: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _observed(WAIT, lambda: synchronize(*args, **kwargs))


def _with_key_on(bootstrap: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def watched(thread: threading.Thread) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
        bootstrap(thread)

    return watched
