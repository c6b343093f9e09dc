"""The methods that give and take a simulation's state, for a torchrl env that has ``_simulation()``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl_devicefix.simulation.simulation import damage_as_misfit
from torchrl_devicefix.state import envelope, resume_warning
from torchrl_devicefix.state.envelope import NEEDS_RESET
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Fix, adds


def get_simulation_state(self: Any) -> dict[str, Any]:
    """Save the env's progress: its physics, its random streams, and all that its resets and steps have changed.

    Returns:
        A dict of plain values, which ``torch.load(weights_only=True)`` accepts. Its ``"needs_reset"`` is true if the
        episode cannot be saved, and ``"reason"`` then says why, as does a ``ResumeWarning`` the first time. Such a
        state holds the random streams and the statistics of Gymnasium's wrappers.

    Raises:
        NotImplementedError: Nothing can be saved, as of a vector env whose workers have ended.
    """
    state = quietly_saved(self)
    resume_warning.warn_at_save(self._simulation().watch, [state["reason"]])
    return state


def quietly_saved(self: Any) -> dict[str, Any]:
    try:
        record = self._simulation().capture()
        try:
            entry = envelope.seal(record)
        except ValueError as error:
            record |= {"obstacle": f"{error}.", "progress": None, "engines": {}, "models": {}, "workers": []}
            entry = envelope.seal(record)
    except Exception as error:
        raise NotImplementedError(f"The simulation cannot be saved: {error}") from error
    return entry | {NEEDS_RESET: record["obstacle"] is not None, "reason": record["obstacle"] or ""}


def set_simulation_state(self: Any, state: Mapping[str, Any]) -> None:
    """Give the env its own set-up and the saved progress. A ``ResumeWarning`` names where the two set-ups differ.

    Call ``reset`` next if the state's ``"needs_reset"`` is true, of which it also warns.

    Raises:
        ValueError: The state is damaged, or of another env or format. The env is then as it was.
    """
    with transaction():
        if reason := quietly_loaded(self, state):
            resume_warning.warn(f"The state holds no episode, so the env needs a reset: {reason}")


def quietly_loaded(self: Any, state: Mapping[str, Any]) -> str | None:
    """Returns why the state holds no episode, if it holds none."""
    saved, simulation = envelope.unseal_simulation(state), self._simulation()
    try:
        with damage_as_misfit(), transaction():
            simulation.check_same_kind(saved)
            resume_warning.warn_of_other_set_up(simulation.restore(saved, with_episode=saved["obstacle"] is None))
    except ValueError as error:
        raise ValueError(f"The simulation state does not fit this env: {error}.") from error
    return saved["obstacle"]


def load_statistics(self: Any, state: Mapping[str, Any], with_streams: bool) -> bool:
    """Take what the state's wrappers have learned, and its random streams on request. Say if the env needs a reset."""
    saved, simulation = envelope.unseal_simulation(state), self._simulation()
    if saved.get("library") != simulation.library:
        return False
    before = simulation.capture()
    with damage_as_misfit():
        simulation.restore(saved, with_episode=False, with_streams=with_streams)
    return with_streams or envelope.seal(simulation.capture()) != envelope.seal(before)


METHODS: dict[str, Any] = {
    "get_simulation_state": get_simulation_state,
    "set_simulation_state": set_simulation_state,
    "_save_simulation": quietly_saved,
    "_load_simulation": quietly_loaded,
    "_load_statistics": load_statistics,
}


def methods(fix: Fix) -> dict[str, Any]:
    """For ``shared``."""
    return {name: adds(fix)(function) for name, function in METHODS.items()}
