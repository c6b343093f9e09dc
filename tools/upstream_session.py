"""One pytest session over a file of torchrl's tests, in a process that may hang or crash."""

from __future__ import annotations

import contextlib
import importlib
import ipaddress
import multiprocessing
import os
import random
import signal
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerProcess, SpawnProcess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from _pytest.runner import runtestprotocol
from _pytest.skipping import evaluate_skip_marks

TRIES = 12  # parameter sets of one function, where a test skips itself as it runs
START_UP_SECONDS = 900  # some files make 100,000 parameter sets


class Outcome(NamedTuple):
    """``test`` is pytest's node id, and ``result`` is passed, skipped or failed."""

    test: str
    result: str
    detail: str = ""


def function_of(test: str) -> str:
    return test.partition("[")[0]


def outcome_of(item: pytest.Item) -> Outcome:
    """Run a test from fixed seeds."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    reports = runtestprotocol(item, log=False, nextitem=None)
    problem = next((report for report in reports if not report.passed), None)
    return Outcome(item.nodeid, problem.outcome, problem.longreprtext) if problem else Outcome(item.nodeid, "passed")


def outcomes(
    file: Path,
    root: Path,
    *,
    plugin: bool,
    seconds: float,
    done: Collection[str] = (),
    only: Collection[str] | None = None,
) -> Iterator[Outcome]:
    """One outcome for each function of the file that is not ``done``, or for each of the tests ``only``.

    A test that takes the session down, or lasts longer than ``seconds``, has failed, and a new session goes on.
    """
    finished = set(done)
    while True:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        if not (pid := os.fork()):
            _serve(_Session(theirs, finished, only), file, root, plugin)
        theirs.close()
        running, whole_file = None, file.relative_to(root).as_posix()
        try:
            while message := _next_message(ours, pid, seconds if running else START_UP_SECONDS):
                if isinstance(message, Outcome):
                    running = None
                    finished.add(function_of(message.test))
                    yield message
                else:
                    running = message
            return
        except (EOFError, TimeoutError) as error:
            yield Outcome(running or whole_file, "failed", "It hangs." if error.args else "It ends its process.")
            if not running:
                return
            finished.add(function_of(running))
        finally:
            _end_group(pid)
            ours.close()


def _next_message(pipe: Connection, pid: int, seconds: float) -> Any:
    """Workers inherit the pipe, so that the end of the session need not close it."""
    for _ in range(round(seconds * 10)):
        if pipe.poll(0.1):
            return pipe.recv()
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not pipe.poll():
            raise EOFError
    raise TimeoutError(seconds)


def _end_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)


def _serve(session: _Session, file: Path, root: Path, plugin: bool) -> None:
    try:
        os.setsid()
        with open(os.devnull, "r+") as nowhere:
            for descriptor in range(3):
                os.dup2(nowhere.fileno(), descriptor)
        sys.modules["ray"] = None  # type: ignore[assignment]  # it counts as a missing library
        sys.addaudithook(_skip_downloads)
        modules = [*["torchrl_devicefix"] * plugin, "torchrl.collectors"]
        for module in modules:
            importlib.import_module(module)
        # A spawned worker still gets all by pickle, but from a server that has imported torchrl once.
        multiprocessing.set_forkserver_preload(modules)
        SpawnProcess._Popen = staticmethod(ForkServerProcess._Popen)  # type: ignore[method-assign]
        pytest.main([str(file), f"--rootdir={root}", "--tb=short", "-p", "no:cacheprovider"], plugins=[session])
    finally:
        os._exit(0)


def _skip_downloads(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        return
    host = arguments[0]
    if event == "socket.connect":
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    with contextlib.suppress(ValueError):
        if not host or host == "localhost" or (ip := ipaddress.ip_address(host)).is_loopback or ip.is_unspecified:
            return
    pytest.skip("It needs a network.")


class _Session:
    """Sends the id of each test as it starts, its outcome as it ends, and ``None`` after the last."""

    def __init__(self, pipe: Connection, done: Collection[str], only: Collection[str] | None) -> None:
        self.pipe, self.done, self.only = pipe, done, only

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and report.nodeid not in self.done:
            self._send(Outcome(report.nodeid, report.outcome, report.longreprtext))

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        functions = defaultdict(list)
        for item in session.items:
            if function_of(item.nodeid) not in self.done and (self.only is None or item.nodeid in self.only):
                functions[function_of(item.nodeid)].append(item)
        for function, items in functions.items():
            random.Random(function).shuffle(items)
            outcome = Outcome(function, "skipped", "Its marks skip it.")
            for _, item in zip(range(TRIES), filter(_is_runnable, items), strict=False):
                self.pipe.send(item.nodeid)
                if (outcome := outcome_of(item)).result != "skipped":
                    break
            self._send(outcome)
        self.pipe.send(None)
        return True

    def _send(self, outcome: Outcome) -> None:
        lacks_library = "ModuleNotFoundError" in outcome.detail and "No module named 'torchrl" not in outcome.detail
        self.pipe.send(outcome._replace(result="skipped") if lacks_library else outcome)


def _is_runnable(item: pytest.Item) -> bool:
    return not evaluate_skip_marks(item) and not item.get_closest_marker("gpu")
