"""Passes the pose on through the environment, which reaches a child however it is started.

The child poses only when it imports torch, so other Python programs lose no time.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from torchrl_devicefix.swap.catalogue import PACKAGE
from torchrl_devicefix.swap.import_watch import ImportWatch

_VARIABLE = "TORCHRL_DEVICEFIX_POSE"
_SITE = os.path.join(os.path.dirname(__file__), "child_site")

_settings: dict[str, Any] = {}


def pass_on(**settings: Any) -> None:
    """Note settings for later children. They get nothing until ``pose`` is among them."""
    if "pose" in settings and "pose" not in _settings:
        _reach_children_with_their_own_environment()
    _settings.update(settings)
    if "pose" in _settings:
        os.environ.update(_additions(os.environ))


def inherit() -> None:
    """Run by the child's ``sitecustomize``."""
    if _VARIABLE not in os.environ or not importlib.util.find_spec("torch"):
        return
    settings = json.loads(os.environ[_VARIABLE])
    pass_on(**settings)

    def pose_once_torch_is_there() -> None:
        if "torch" in sys.modules and watch in sys.meta_path:
            sys.meta_path.remove(watch)
            _pose(settings)

    # Our own modules are watched too, since one that imports torch is not yet whole when that import ends.
    watch = ImportWatch(["torch", PACKAGE], lambda _: contextlib.nullcontext(), pose_once_torch_is_there)
    sys.meta_path.insert(0, watch)
    watch.report()


def _pose(settings: dict[str, Any]) -> None:
    from torchrl_devicefix.testing.simulator import options, tally
    from torchrl_devicefix.testing.simulator.cuda import pose

    pose.set_up_worker(*settings["pose"])
    options.activate(settings.get("options", []))
    if not tally.is_counting():  # a child may be a run of its own
        tally.join(settings.get("tally"))


def _additions(environment: Mapping[Any, Any]) -> dict[str, str]:
    path = [entry for entry in os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep) if entry]
    return {_VARIABLE: json.dumps(_settings), "PYTHONPATH": os.pathsep.join(path if _SITE in path else [_SITE, *path])}


def _reach_children_with_their_own_environment() -> None:
    start = subprocess.Popen.__init__
    signature = inspect.signature(start)

    @functools.wraps(start)
    def start_posed(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        call = signature.bind(*args, **kwargs)
        given = call.arguments.get("env")
        environment = {os.fsdecode(name): value for name, value in (os.environ if given is None else given).items()}
        if (posed := environment | _additions(environment)) != environment:
            call.arguments["env"] = posed
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = start_posed  # type: ignore[method-assign]
