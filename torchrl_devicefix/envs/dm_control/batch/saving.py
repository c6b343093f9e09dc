"""Saving and restoring many simulations. What a script has set in their models before the first step is set-up."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.batch.episodes import Episodes
from torchrl_devicefix.envs.dm_control.batch.pool import SuitePool
from torchrl_devicefix.simulation import streams
from torchrl_devicefix.state import codec, envelope, resume_warning
from torchrl_devicefix.state.classes import shadows_a_method
from torchrl_devicefix.state.transaction import on_failure, transaction

_PAINTED = "mat_rgba"  # by visualize_reward, at every step


def save(parts: Sequence[Episodes], name: str, redraws: str) -> dict[str, Any]:
    try:
        first, *others = map(_read, parts)
        return envelope.seal({"task": {"name": name}, **first, "other_tasks": others, "redraws": redraws})
    except (codec.NotPlainError, ValueError) as error:
        raise NotImplementedError(f"The simulation cannot be saved, because {error}.") from error


def restore(parts: Sequence[Episodes], name: str, redraws: str, state: Any) -> None:
    saved = envelope.unseal_simulation(state)
    try:
        if (theirs := saved.get("task", saved.get("layers", {})).get("name", "another kind of env")) != name:
            raise ValueError(f"it was saved with {theirs}, and this env has {name}")
        with transaction():
            differences = [resume_warning.REDRAW] if saved.get("redraws", "") != redraws else []
            for episodes, own in zip(parts, (saved, *saved.get("other_tasks", ())), strict=True):
                on_failure(_write, episodes, copy.deepcopy(_read(episodes)))
                differences += _write(episodes, own)
            resume_warning.warn_of_other_set_up(differences)
    except ValueError as error:
        raise ValueError(f"The simulation state does not fit this env: {error}.") from error


def _read(episodes: Episodes) -> dict[str, Any]:
    painted = _PAINTED if episodes.tasks[0].visualize_reward else None
    return {
        "state": episodes.pool.state,
        "model": {name: rows for name, rows in episodes.pool.varied.items() if name != painted},
        "model_set_up": episodes.pool.set_up,
        "step_counts": episodes.step_counts,
        "finished": episodes.finished,
        "starts": {key: rows for key, rows in episodes.starts.items() if rows.dtype == np.float64},  # no pixels
        "streams": [streams.stream_state(task.random) for task in episodes.tasks],
        "attributes": [episodes.written_attributes(task) for task in episodes.tasks],
    }


def _write(episodes: Episodes, saved: dict[str, Any]) -> list[str]:
    """Returns where the two set-ups differ."""
    pool, their_set_up = episodes.pool, saved.get("model_set_up", {})
    for name, rows in (("state", saved["state"]), *saved["model"].items(), *their_set_up.items()):
        known = pool.state[0] if name == "state" else pool.baseline.get(name)
        if known is None or rows.shape != (pool.size, *known.shape):
            raise ValueError(f"its MuJoCo array {name} has the shape {rows.shape[1:]}, which this env's has not")
    model, differences = _on_own_set_up(pool, saved["model"], their_set_up)
    pool.replace(saved["state"], model)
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
    return differences


def _on_own_set_up(
    pool: SuitePool, saved: Mapping[str, np.ndarray], their_set_up: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """This pool's set-up with the elements that the saved run has changed, and where the set-ups differ otherwise."""
    model, differences = dict(saved), []
    for name in sorted({*pool.set_up, *their_set_up}):
        built = np.broadcast_to(pool.baseline[name], (pool.size, *pool.baseline[name].shape))
        own, theirs = pool.set_up.get(name, built), their_set_up.get(name, built)
        is_progress = saved.get(name, theirs) != theirs
        model[name] = np.where(is_progress, saved.get(name, theirs), own)
        if ((own != theirs) & ~is_progress).any():
            differences.append(f"model.{name}")
    return model, differences
