"""Streams, events and graphs. All streams are one queue, on which every kernel is done as soon as it is launched."""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicefix.testing.simulator import capture, memory, waits
from torchrl_devicefix.testing.simulator.cuda import arguments, stand_ins

_ids = itertools.count(1)
_thread = threading.local()


def register() -> None:
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    for module in (torch.cuda, torch.cuda.graphs):
        vars(module).update(CUDAGraph=CUDAGraph)
    vars(torch.cuda.graphs).update(
        _cuda_isCurrentStreamCapturing=lambda: capture.current() is not None,
        _graph_pool_handle=lambda: (0, next(_ids)),
    )
    vars(torch.cuda).update(current_stream=current_stream, default_stream=default_stream, set_stream=set_stream)
    vars(torch._C).update(
        _accelerator_getStream=current_stream,
        _accelerator_setStream=set_stream,
        _cuda_getCurrentRawStream=lambda index: current_stream(index).cuda_stream,
    )
    stand_ins.wrap_class("Stream", functools.partial(_for_any_device, Stream))
    stand_ins.wrap_class("Event", functools.partial(_for_any_device, lambda device, **options: Event(**options)))


def _for_any_device(make: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``torch.Stream`` and ``torch.Event``."""
    device = args[0] if args else kwargs.get("device")
    if len(args) > 1 or "stream_id" in kwargs or (device is not None and not arguments.gpu(device)):
        return stock(*args, **kwargs)
    return make(**kwargs | {"device": device})


def _gpu(device: Any) -> torch.device:
    if (gpu := arguments.gpu("cuda" if device is None else device)) is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return gpu


class Stream(torch._C.Stream):
    """``Tensor.record_stream`` insists on the base class."""

    priority: int
    cuda_stream: int
    _device: torch.device

    def __new__(cls, device: Any = None, priority: int = 0) -> Stream:
        gpu = _gpu(device)
        stream = super().__new__(cls, memory.slots[gpu])  # type: ignore[call-arg]
        stream._device, stream.priority, stream.cuda_stream = gpu, priority, next(_ids)
        return stream

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    @property
    def device_index(self) -> int:  # type: ignore[override]
        return self._device.index

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __eq__(self, other: object) -> bool:
        return other is self

    def __ne__(self, other: object) -> bool:
        return other is not self

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> Stream:
        vars(_thread).setdefault("entered", []).append(context := torch.cuda.stream(self))  # type: ignore[arg-type]
        context.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        _thread.entered.pop().__exit__(*exception)

    def synchronize(self) -> None:
        waits.wait()

    def query(self) -> bool:
        waits.wait(reported=False)  # or a loop that polls would never end
        return True

    def is_capturing(self) -> bool:
        return capture.current() is not None and self is current_stream()

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        """There is one queue."""

    def wait_stream(self, stream: Any) -> None:
        """There is one queue."""


def default_stream(device: Any = None) -> Stream:
    return _default_stream(_gpu(device))


@functools.cache
def _default_stream(gpu: torch.device) -> Stream:
    stream = Stream(gpu)
    stream.cuda_stream = 0
    return stream


def current_stream(device: Any = None) -> Stream:
    gpu = _gpu(device)
    return vars(_thread).get(str(gpu)) or _default_stream(gpu)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        torch.cuda.set_device(stream.device)
        vars(_thread)[str(stream.device)] = stream


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> None:
        self.device: torch.device | None = None
        self._is_timed, self._is_shared = enable_timing, interprocess
        self._time: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self.device, self._time = (stream or current_stream()).device, time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        """There is one queue."""

    def synchronize(self) -> None:
        if self._time is not None:
            waits.wait(reported=False)

    def query(self) -> bool:
        if self._time is not None:
            waits.wait(reported=False)  # or a loop that polls would never end
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """In the host's milliseconds."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._time - self._time)

    def __getstate__(self) -> dict[str, Any]:
        if not self._is_shared:
            raise TypeError("cannot pickle 'Event' object unless it was created with interprocess=True")
        return vars(self)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._recording: capture.Recording | None = None
        self._is_complete = False
        self._pool = (0, next(_ids))

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **_: Any) -> None:
        if self._recording is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new instance."
            )
        if current_stream() is default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._recording, self._pool = capture.Recording(), pool or self._pool

    def capture_end(self) -> None:
        if self._recording is None or self._recording is not capture.current():
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._recording.end()
        self._is_complete = True

    def replay(self) -> None:
        __tracebackhide__ = True
        if self._recording is None or not self._is_complete:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if outer := capture.current():
            raise outer.spoil()
        self._recording.replay()

    def reset(self) -> None:
        self._recording, self._is_complete = None, False

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        """A recording needs no further step."""

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Every generator draws anew in a replay."""
