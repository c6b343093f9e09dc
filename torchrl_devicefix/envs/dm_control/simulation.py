"""The layers of a DMControl env, and what its kind of env needs beyond the common rule."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

from torchrl_devicefix.envs.dm_control.layers import is_composer, is_pixel_wrapper, layers, physics_of
from torchrl_devicefix.simulation import libraries, streams
from torchrl_devicefix.simulation.kinds import Kind
from torchrl_devicefix.simulation.members import attributes
from torchrl_devicefix.simulation.set_up import Root, SetUp
from torchrl_devicefix.simulation.simulation import Record, Simulation, own_layer
from torchrl_devicefix.state.guards import guard_attributes
from torchrl_devicefix.state.migrations import DM_CONTROLS_PHYSICS
from torchrl_devicefix.state.transaction import on_failure

DRAWN_BY_LQR = ("jnt_stiffness", "dof_damping")  # when it is built
# Plain values on the torchrl env.
EPISODE_START, VARIANT = "_episode_start", "_task_variant"
_OF_THE_PHYSICS = (
    "_data",
    "_named",
    "_contexts",
    "_warnings",
    "_warnings_before",
    "_new_warnings",
    "_warnings_cause_exception",
    "_bindings",
    "_dirty",
)


class DMControlSimulation(Simulation):
    """``simulator`` is the dm_env environment, with its wrappers."""

    library = "DMControl"

    def __init__(self, keeper: Any, simulator: Any) -> None:
        super().__init__(keeper)
        self._simulator, self._all_layers = simulator, layers(simulator)
        self._core = self._all_layers[-1]
        self._task = attributes(self._core).get("_task")
        self.is_rebuilt = is_composer(self._core)

    def roots(self) -> dict[str, Root]:
        roots = {"core": Root(self._core)}
        if self._task is not None:
            roots["task"] = Root(self._task)
        if (physics := physics_of(self._simulator)) is not None and not libraries.is_library(type(physics)):
            roots["physics"] = Root(physics, _OF_THE_PHYSICS, Kind.OBJECT)
        for number, wrapper in enumerate(reversed(self._wrappers()), 1):
            links = [
                name for name, value in attributes(wrapper).items() if any(value is own for own in self._all_layers)
            ]
            roots[f"wrapper{number}"] = Root(wrapper, links if libraries.is_library(type(wrapper)) else ())
        return roots | own_layer(self.keeper)

    def describe_layers(self) -> dict[str, str]:
        env, task = self.keeper, getattr(self._core, "task", self._core)
        description = {"task": type(task).__qualname__, "wrappers": f"{len(self._wrappers())} wrappers"}
        if variant := vars(env).get(VARIANT):
            description["variant"] = variant
        return {"name": f"{env.env_name}-{env.task_name}", **description} if "task_name" in vars(env) else description

    def check_same_kind(self, saved: Mapping[str, Any]) -> None:
        """An env that was built by name and one that was wrapped take each other's states."""
        self.check_library(saved)
        here = self.describe_layers()
        for key, value in saved["layers"].items():
            if here.get(key, value) != value:
                raise ValueError(f"it was saved with {value}, and this env has {here[key]}")

    def under(self, layer: str) -> Collection[str]:
        names = list(self.roots())
        return [] if layer == "task" else ["task", "physics"] if layer == "core" else names[: names.index(layer)]

    def painted_arrays(self) -> Collection[str]:
        return ("mat_rgba",) if getattr(self._task, "visualize_reward", False) else ()

    def drawn_arrays(self) -> Collection[str]:
        return DRAWN_BY_LQR if type(self._task).__module__ == "dm_control.suite.lqr" else ()

    def earlier_root(self) -> Any:
        return self._simulator

    def name(self) -> str:
        return type(self._core if self._task is None else self._task).__name__

    def episode_start(self) -> Any:
        """The random stream from which a composer environment is about to build an episode's model."""
        if not self.is_rebuilt:
            return None
        stream = copy.deepcopy(self._core.random_state)
        if self._core._fixed_initial_state:
            stream.set_state(self._core._fixed_random_state)
        return streams.stream_state(stream)

    def capture(self) -> Record:
        return super().capture() | {"episode_start": vars(self.keeper).get(EPISODE_START) or self.episode_start()}

    def restore_episode(self, set_up: SetUp, saved: Mapping[str, Any]) -> list[str]:
        if self.is_rebuilt:  # a new model leaves no way back but to build the old one again
            before = self.capture()
            on_failure(self._rebuild_and_restore, set_up, before, before["obstacle"] is None)
        guard_attributes(self.keeper, EPISODE_START)
        return self._rebuild_and_restore(set_up, saved, True)

    def _rebuild_and_restore(self, set_up: SetUp, saved: Mapping[str, Any], with_episode: bool) -> list[str]:
        if saved["episode_start"] is not None:
            streams.set_stream_state(self._core.random_state, saved["episode_start"])
            self._core._fixed_random_state = self._core.random_state.get_state()
            self._core.reset()
        vars(self.keeper)[EPISODE_START] = saved["episode_start"]
        if "assignments" in saved and saved["engines"]:  # it does not say where the physics is held
            name = next(iter(set_up.engines()), DM_CONTROLS_PHYSICS)
            saved = {**saved, **{part: {name: saved[part][DM_CONTROLS_PHYSICS]} for part in ("engines", "models")}}
        return super().restore_episode(set_up, saved) if with_episode else []

    def _wrappers(self) -> list[Any]:
        """A pixel wrapper has no state, so a state moves between envs with and without one."""
        return [layer for layer in self._all_layers[:-1] if not is_pixel_wrapper(layer)]


def variant_of(simulator: Any) -> str:
    """What tells walker-walk from walker-run: the suite's tasks share classes, and differ in their settings."""
    task = getattr(layers(simulator)[-1], "task", None)
    if not type(task).__module__.startswith("dm_control.suite."):
        return ""
    settings = {name: value for name, value in vars(task).items() if type(value) in (bool, int, float, str)}
    return ", ".join(f"{name[1:]}={value}" for name, value in settings.items() if name != "_visualize_reward")
