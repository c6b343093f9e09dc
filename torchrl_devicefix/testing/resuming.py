"""Checking that a run of your own resumes exactly."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torchrl.checkpoint import Checkpoint
from torchrl.collectors import BaseCollector

from torchrl_devicefix.state.streams import process_state_kept
from torchrl_devicefix.testing.contract import ContractError
from torchrl_devicefix.testing.run_state import leaves, run_state

_Run = TypeVar("_Run")


def check_resume(build: Callable[[], _Run], advance: Callable[[_Run], object], *, ignore: Iterable[str] = ()) -> None:
    """Advance a run, save it in a ``Checkpoint``, load that into a new run, and check that both go on alike.

    Args:
        build: Makes a run's components, by name: a dict or a namespace. Those that a ``Checkpoint`` takes are saved.
        advance: Takes what ``build`` made a few steps further. The tensors and numbers that it returns are compared.
        ignore: The paths of attributes that may differ, such as ``"hook.started_at"``.

    Raises:
        ContractError: The runs differ. The message names the first attribute that does.
        TypeError: ``build`` returns no components that can be saved.
    """
    with process_state_kept(), tempfile.TemporaryDirectory() as folder:
        with _built(build) as (run, components):
            advance(run)
            _checkpoint(components).save(file := Path(folder, "checkpoint"))
            saved, result = run_state(components), advance(run)
            unbroken = run_state(components) | dict(leaves("the result of advance", result))
        with _built(build) as (run, components):
            _checkpoint(components).load(file)
            loaded, result = run_state(components), advance(run)
            resumed = run_state(components) | dict(leaves("the result of advance", result))
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    differing = [path for path in _differing(unbroken, resumed) if not _is_under(path, ignored)]
    if not differing:
        return
    for path in _differing(saved, loaded):
        if path in differing:
            values = saved.get(path, "absent"), loaded.get(path, "absent")
            shown = "" if bytes in map(type, values) else ": it was {}, and is {} after the load".format(*values)
            raise ContractError(f"{path} was not saved{shown}.")
    raise ContractError(
        f"{differing[0]} differs once the run goes on, although the components were loaded as they were saved. "
        "Something outside them decides the run, such as a global random stream: add rng=GlobalRNGState()."
    )


@contextlib.contextmanager
def _built(build: Callable[[], _Run]) -> Iterator[tuple[_Run, Mapping[str, Any]]]:
    run = build()
    if not isinstance(run, Mapping) and (hasattr(run, "state_dict") or not hasattr(run, "__dict__")):
        raise TypeError(f"build must return the components by name, as in a dict, but gave a {type(run).__name__}.")
    with contextlib.ExitStack() as close:
        for component in (components := run if isinstance(run, Mapping) else vars(run)).values():
            if isinstance(collector := getattr(component, "__dict__", {}).get("collector", component), BaseCollector):
                close.callback(collector.shutdown)
        yield run, components


def _checkpoint(components: Mapping[str, Any]) -> Checkpoint:
    checkpoint = Checkpoint()
    for name, component in components.items():
        is_json = isinstance(component, dict | list) and Checkpoint._is_json_value(component)
        if is_json or any(hasattr(type(component), method) for method in ("load_state_dict", "dump")):
            checkpoint.register(name, component)
    if not checkpoint.components:
        raise TypeError(f"None of the components {list(components)} has a state_dict, so nothing can be saved.")
    return checkpoint


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [path for path in {**one, **other} if one.get(path) != other.get(path)]


def _is_under(path: str, roots: list[str]) -> bool:
    return any(re.match(rf"(len\()?{re.escape(root)}(?!\w)", path) for root in roots)
