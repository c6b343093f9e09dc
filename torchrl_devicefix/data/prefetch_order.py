"""A buffer that prefetches gives the same batches on every run of one seed.

``sample`` waits until each batch that it orders has its indices. The thread then holds the buffer's lock until it has
the rows, so later writes come after. Reading, collating and transforming stay in the background.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, cast

import torch
from tensordict import is_tensor_collection
from torch.utils._python_dispatch import _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves
from torchrl import data
from torchrl.data.replay_buffers.replay_buffers import base, prioritized, prioritized_tensordict, tensordict

from torchrl_devicefix.devices.backends import started_devices
from torchrl_devicefix.devices.own_generators import DrawingFrom, has_generators
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.streams import read_streams
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, fix_function

FIX = Fix(
    "buffers.prefetch",
    "With `prefetch`, the batches depend on the timing of threads, so neither a seed nor a resume repeats them.",
    remedy="Indices are drawn when `sample` orders the batch, and random transforms draw from a stream of the batch.",
)


class _Thread(threading.local):
    sampling: Any = None  # the buffer whose sample() it is in
    when_drawn: Callable[[], None] | None = None
    watch: Callable[[], None] | None = None  # ends the watch of a batch that it has fetched itself


_thread = _Thread()


class _InOrder(data.ReplayBuffer):
    @fix(FIX)
    def sample(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        if not self._prefetch or (executor := self._prefetch_executor) is None:
            return upstream(*args, **kwargs)
        if "submit" not in vars(executor):  # the executor is never pickled
            executor.submit = _Orders(executor)  # type: ignore[method-assign, assignment]
        outer = _thread.sampling, _thread.when_drawn, _thread.watch
        _thread.sampling, _thread.watch = self, None
        # A batch that upstream fetches in this thread, as it does the first, can be watched at no wait.
        _thread.when_drawn = functools.partial(cast(_Orders, executor.submit).watch_here, self)
        try:
            return upstream(*args, **kwargs)
        finally:
            _thread.sampling, _thread.when_drawn, _thread.watch = outer


@fix_function(FIX, "_storage_index", base, prioritized, prioritized_tensordict, tensordict)
def _storage_index(upstream: Upstream, index: Any, storage: Any) -> Any:
    """Every buffer calls this between drawing and reading."""
    if not torch.compiler.is_compiling() and (when_drawn := _thread.when_drawn) is not None:
        _thread.when_drawn = None
        when_drawn()
    return upstream(index, storage)


class _Orders:
    """Stands for an executor's ``submit``. It watches one batch from start to end, to see what the rest need."""

    def __init__(self, executor: futures.ThreadPoolExecutor) -> None:
        self._executor = weakref.ref(executor)  # its threads end when it is freed
        self._watched: object = None
        self._draws = False  # from torch's streams, after the indices
        self._must_wait = False

    def __call__(self, operation: Callable[..., Any], *args: Any) -> futures.Future[Any]:
        buffer, executor = _thread.sampling, self._executor()
        assert executor is not None  # it is its method that has been called
        submit: Any = functools.partial(type(executor).submit, executor)
        # With arguments it waits for an asynchronous update, and under the caller's lock for the caller.
        if buffer is None or args or buffer._replay_lock._is_owned():
            return submit(operation, *args)
        changed_results(FIX)
        if _thread.watch is not None:
            _thread.watch()
            _thread.watch = None
        watches = _pipeline(buffer) != self._watched
        seed = _seed_for_a_batch(buffer) if watches or self._draws else None
        (drawn := threading.Lock()).acquire()
        future = submit(self._fetch, buffer, operation, drawn.release, seed, watches)
        drawn.acquire()
        if watches or self._must_wait:
            futures.wait([future])
        return future

    def watch_here(self, buffer: Any) -> None:
        if _pipeline(buffer) != self._watched:
            _thread.watch = self._start_watch(buffer, lambda: list(read_streams(started_devices()).values()))

    def _fetch(
        self, buffer: Any, operation: Callable[[], Any], release: Callable[[], None], seed: int | None, watches: bool
    ) -> Any:
        with contextlib.ExitStack() as stack:

            def when_drawn() -> None:
                release()
                generators = {} if seed is None else stack.enter_context(_own_streams(seed))
                if watches:
                    ends.append(self._start_watch(buffer, lambda: [own.get_state() for own in generators.values()]))

            ends: list[Callable[[], None]] = []
            _thread.when_drawn = when_drawn
            try:
                result = operation()
            finally:
                if _thread.when_drawn is not None:  # it failed, or has a _sample of its own: the caller waits for all
                    _thread.when_drawn = None
                    release()
            for end in ends:
                end()
            return result

    def _start_watch(self, buffer: Any, streams: Callable[[], list[torch.Tensor]]) -> Callable[[], None]:
        starts, shared = streams(), _shared_state(buffer)

        def end() -> None:
            self._draws = not all(map(torch.equal, starts, streams()))
            self._must_wait, self._watched = shared != _shared_state(buffer), _pipeline(buffer)

        return end


def _pipeline(buffer: Any) -> object:
    """What runs after the indices are drawn."""
    return [id(buffer._collate_fn), *((id(own), own.training) for own in buffer._transform.modules())]


def _shared_state(buffer: Any) -> list[object]:
    """What one batch may change for the next, and no thread can have a copy of."""
    streams = read_streams((), with_python=True)
    state: list[object] = [codec.dumps([streams["python"], streams["numpy"]])]
    if buffer._rng is not None:
        state.append(buffer._rng.get_state().numpy().tobytes())
    with contextlib.suppress(Exception):  # some transforms cannot give their state
        for leaf in tree_leaves(buffer._transform.state_dict()):
            tensors = leaf.values(True, True) if is_tensor_collection(leaf) else [leaf]
            state += [_checksum(own) for own in tensors if isinstance(own, torch.Tensor)]
    return state


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def _seed_for_a_batch(buffer: Any) -> int:
    """It follows from what a checkpoint holds, and moves no stream."""
    position = buffer._counter_value(buffer._sample_call_count_value), len(buffer._prefetch_queue)
    return zlib.crc32(repr(position).encode(), _checksum(torch.get_rng_state()))


@contextlib.contextmanager
def _own_streams(seed: int) -> Iterator[dict[str, torch.Generator]]:
    names = filter(has_generators, ["cpu", *map(str, started_devices())])
    generators = {name: torch.Generator(name).manual_seed(seed) for name in names}
    _push_mode(DrawingFrom(generators))  # not `with`, which sets flags of the whole process without a lock
    try:
        yield generators
    finally:
        _pop_mode()
