"""Repeats this process's set-up in the processes that it starts: by multiprocessing, Hydra's launchers or torchrun.

The routes are private to those libraries; ``tests/swap/test_workers.py`` and ``test_launchers.py`` pin them.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from torchrl_devicefix.swap.catalogue import PACKAGE
from torchrl_devicefix.swap.import_watch import ImportWatch
from torchrl_devicefix.swap.steering import OnUnpickle

_set_ups: dict[Callable[..., object], Callable[[], tuple[Any, ...]]] = {}


def repeat_in_workers(set_up: Callable[..., object], arguments: Callable[[], tuple[Any, ...]] = tuple) -> None:
    """Have every worker call ``set_up(*arguments())``, with the arguments read when the worker starts.

    ``set_up`` must be importable and safe to call twice.
    """
    if not _set_ups:
        _hook_into_multiprocessing()
        _watch_launchers()
    _set_ups[set_up] = arguments


def _hook_into_multiprocessing() -> None:
    get_preparation_data = spawn.get_preparation_data

    # This arrives before the worker imports the main script again, whose top level may need the set-up.
    @functools.wraps(get_preparation_data)
    def with_set_ups(name: str) -> dict[str, Any]:
        data = get_preparation_data(name)
        data[PACKAGE] = (OnUnpickle(spawn.prepare, {"sys_path": data["sys_path"]}), _Token())
        return data

    spawn.get_preparation_data = with_set_ups
    # This arrives after it, and so overrules a patch() or unpatch() at that top level.
    multiprocessing.current_process()._config[PACKAGE] = _Token()  # type: ignore[attr-defined]


class _Token:
    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ([OnUnpickle(set_up, *arguments()) for set_up, arguments in _set_ups.items()],)


def _arrive(_results: list[object]) -> _Token:
    """Leave a token in the worker, for the processes that it starts in turn."""
    return _Token()


class _Task:
    """A Hydra task function that takes the set-ups along. It stays one in the job, which may be requeued."""

    def __init__(self, _before: _Token, function: Callable[..., Any], _after: _Token) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Task, (_Token(), self._function, _Token())


def _launch_with_set_ups(instantiate_launcher: Callable[..., Any]) -> Callable[..., Any]:
    def instantiate(plugins: Any, hydra_context: Any, task_function: Any, config: Any) -> Any:
        if not getattr(config.hydra.launcher, "_target_", "").endswith(".BasicLauncher"):  # it starts no process
            task_function = _Task(_Token(), task_function, _Token())
        return instantiate_launcher(plugins, hydra_context=hydra_context, task_function=task_function, config=config)

    return instantiate


def _start_rank_with_set_ups(popen: Callable[..., Any]) -> Callable[..., Any]:
    # By its environment, since the command may be a shell script or stand behind numactl.
    def start(handler: Any, args: Any, env: dict[str, str]) -> Any:
        path = [str(Path(__file__).with_name("rank_site")), *filter(None, [env.get("PYTHONPATH")])]
        set_ups = base64.b64encode(pickle.dumps(_Token())).decode()
        return popen(handler, args, {**env, "PYTHONPATH": os.pathsep.join(path), "TORCHRL_DEVICEFIX_SET_UPS": set_ups})

    return start


def _watch_launchers() -> None:
    """Wrap one method of each launcher, once the program has imported it."""
    torchrun = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
    waiting = {
        "hydra.core.plugins": ("Plugins", "instantiate_launcher", _launch_with_set_ups),
        torchrun: ("SubprocessHandler", "_popen", _start_rank_with_set_ups),
    }

    def wrap_imported() -> None:
        for module, (holder, name, wrap) in list(waiting.items()):
            cls = getattr(sys.modules.get(module), holder, None)
            if method := getattr(cls, name, None):
                del waiting[module]
                setattr(cls, name, functools.wraps(method)(wrap(method)))

    sys.meta_path.insert(0, ImportWatch(list(waiting), lambda _: contextlib.nullcontext(), wrap_imported))
    wrap_imported()
