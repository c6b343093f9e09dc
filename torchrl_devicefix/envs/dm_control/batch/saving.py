"""Saving and restoring many simulations. A script cannot edit their models, so all that differs there is progress."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.batch.episodes import Episodes
from torchrl_devicefix.simulation import streams
from torchrl_devicefix.state import codec, envelope
from torchrl_devicefix.state.classes import shadows_a_method
from torchrl_devicefix.state.transaction import on_failure, transaction

_PAINTED = "mat_rgba"  # by visualize_reward, at every step


def save(episodes: Episodes, name: str) -> dict[str, Any]:
    try:
        return envelope.seal({"task": {"name": name}, **_read(episodes)})
    except (codec.NotPlainError, ValueError) as error:
        raise NotImplementedError(f"The simulation cannot be saved, because {error}.") from error


def restore(episodes: Episodes, name: str, state: Any) -> None:
    saved = envelope.unseal_simulation(state)
    try:
        if (theirs := saved.get("task", saved.get("layers", {})).get("name", "another kind of env")) != name:
            raise ValueError(f"it was saved with {theirs}, and this env has {name}")
        with transaction():
            on_failure(_write, episodes, copy.deepcopy(_read(episodes)))
            _write(episodes, saved)
    except ValueError as error:
        raise ValueError(f"The simulation state does not fit this env: {error}.") from error


def _read(episodes: Episodes) -> dict[str, Any]:
    painted = _PAINTED if episodes.tasks[0].visualize_reward else None
    return {
        "state": episodes.pool.state,
        "model": {name: rows for name, rows in episodes.pool.varied.items() if name != painted},
        "step_counts": episodes.step_counts,
        "finished": episodes.finished,
        "starts": {key: rows for key, rows in episodes.starts.items() if rows.dtype == np.float64},  # no pixels
        "streams": [streams.stream_state(task.random) for task in episodes.tasks],
        "attributes": [episodes.written_attributes(task) for task in episodes.tasks],
    }


def _write(episodes: Episodes, saved: dict[str, Any]) -> None:
    episodes.pool.replace(saved["state"], saved["model"])
    episodes.step_counts, episodes.finished = saved["step_counts"], saved["finished"]
    episodes.frames_left = 0
    for key, rows in saved["starts"].items():
        if key in episodes.starts:
            episodes.starts[key][...] = rows
    for task, stream, attributes in zip(episodes.tasks, saved["streams"], saved["attributes"], strict=True):
        streams.set_stream_state(task.random, stream)
        if any(shadows_a_method(type(task), name) for name in attributes):
            raise ValueError(f"it would replace a method of a {type(task).__name__}")
        task.__dict__ = {**episodes.settings, **attributes, "_random": task.random}
    episodes.tasks_are_alike = all(map(episodes.settings.keys().isdisjoint, saved["attributes"]))
