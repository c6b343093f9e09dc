"""The layers of a Gymnasium env, in this process and in the workers of an asynchronous vector env."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from torchrl_devicefix.simulation import libraries, streams
from torchrl_devicefix.simulation.members import attributes
from torchrl_devicefix.simulation.set_up import Root
from torchrl_devicefix.simulation.simulation import Record, Simulation, own_layer
from torchrl_devicefix.simulation.watch import Event
from torchrl_devicefix.state.classes import module_of
from torchrl_devicefix.state.guards import guard_items
from torchrl_devicefix.state.resume_warning import REDRAW
from torchrl_devicefix.state.transaction import on_failure, transaction
from torchrl_devicefix.workers import gym_layers, vector_workers
from torchrl_devicefix.workers.gym_layers import CORE, is_core, is_gym, is_onlooker, is_threaded, named_layers

_keeper_in_worker = SimpleNamespace()


class GymSimulation(Simulation):
    """``env`` is the Gymnasium env, with its wrappers."""

    library = "Gymnasium"

    def __init__(self, keeper: Any, env: Any) -> None:
        super().__init__(keeper)
        self._layers = named_layers(env)
        self._core = self._layers[CORE]
        self._workers = _workers_of(self._core)
        if (watch := vars(keeper).get(libraries.SET_UP)) and watch.set_up and not watch.has_stepped:
            outermost = next(layer for layer in self._layers.values() if not is_onlooker(layer))
            if not (own_layer(keeper) or watch.is_within_a_call or watch.set_up.node_of(outermost)):
                del vars(keeper)[libraries.SET_UP]  # the script has wrapped the env within torchrl's

    def roots(self) -> dict[str, Root]:
        roots = own_layer(self.keeper)
        layers = {name: layer for name, layer in self._layers.items() if not is_onlooker(layer) or _is_video(layer)}
        return {name: Root(layer, _left_out(name, layer)) for name, layer in reversed(layers.items())} | roots

    def describe_layers(self) -> dict[str, str]:
        described = gym_layers.describe(self._layers)
        return dict(sorted(described.items(), key=lambda item: not is_core(item[0])))

    def is_wrapper(self, layer: str) -> bool:
        return layer in self._layers and not is_core(layer)

    def under(self, layer: str) -> Collection[str]:
        if layer not in self._layers:
            return ()
        names, prefix = list(self._layers), layer.rpartition("/")[0]
        return [name for name in names[names.index(layer) + 1 :] if name.startswith(f"{prefix}/" if prefix else "")]

    def out_of_sight(self, layers: Collection[str]) -> str | None:
        for name in filter(is_core, layers):
            if is_gym(core := self._layers[name], ".vector", "AsyncVectorEnv") and not _workers_of(core):
                return "the workers of this AsyncVectorEnv cannot be asked for their state"
            if module := _simulator_module(type(core)):
                return f"{type(core).__name__} keeps its state in {module}"
        return None

    def name(self) -> str:
        return type(self._core).__name__

    def begin(self, event: Event) -> None:
        if self._workers:
            self._workers.begin(event)
        super().begin(event)
        if event is not Event.LOAD:
            gym_layers.before_looking(self._layers)

    def finish(self) -> None:
        gym_layers.after_looking(self._layers)
        super().finish()
        if self._workers:
            self._workers.finish()

    def note_step(self) -> None:
        if self._workers:
            self._workers.note_step()
        super().note_step()

    def capture(self) -> Record:
        workers = self._workers.capture() if self._workers else []
        record = super().capture() | {"workers": workers, "autoreset": vector_workers.read_autoreset()}
        if draw := self._redraws():
            record["redraws"] = draw
        if self.keeper is _keeper_in_worker:  # the process has no other use for them
            record["process_streams"] = streams.read_process_streams()
        record["cameras"] = {name: camera.lookat.copy() for name, camera in self._cameras().items()}
        return record | {"obstacle": next(filter(None, (own["obstacle"] for own in (record, *workers))), None)}

    def restore(self, saved: Mapping[str, Any], with_episode: bool, with_streams: bool = True) -> list[str]:
        with transaction():
            differences = super().restore(saved, with_episode, with_streams)
            if with_episode:
                for name, camera in self._cameras().items():
                    guard_items(camera.lookat)
                    camera.lookat[:] = saved["cameras"].get(name, camera.lookat)
                assert self.watch.set_up is not None
                for root in self.watch.set_up.roots.values():  # not only those that a wrapper holds at present
                    gym_layers.skip_first_step_check(named_layers(root.get()))
                gym_layers.skip_first_step_check(self._layers)
                vector_workers.write_autoreset(saved["autoreset"])
                differences += [REDRAW] if saved.get("redraws", "") != self._redraws() else []
            if self._workers and saved["workers"]:
                on_failure(self._restore_workers, self._workers.capture(), True, True)
                differences += self._restore_workers(saved["workers"], with_episode, with_streams)
            return differences

    def _restore_workers(self, records: list[Any], with_episode: bool, with_streams: bool) -> list[str]:
        if len(records) != self._core.num_envs:
            raise ValueError(f"it is of {len(records)} worker processes, and this env has {self._core.num_envs}")
        arguments = [(own, with_episode and not own["obstacle"], with_streams) for own in records]
        return [place for places in self._workers.restore(arguments) for place in places]

    def _redraws(self) -> str:
        return self._core._describe_draw() if is_threaded(self._core) else ""

    def _cameras(self) -> dict[str, Any]:
        """Gymnasium aims one at wherever the bodies are in its first frame, unless it was told where to look."""
        of_mujoco = {
            name: own
            for name, own in self._layers.items()
            if is_gym(own, ".envs.mujoco.mujoco_env", "MujocoEnv", "gymnasium")
        }
        renderers = {name: vars(own).get("mujoco_renderer") for name, own in of_mujoco.items()}
        in_use: dict[str, Any] = {
            name: own for name, own in renderers.items() if getattr(own, "viewer", None) is not None
        }
        return {name: own.viewer.cam for name, own in in_use.items() if "lookat" not in (own.default_cam_config or {})}


class _InProcesses:
    """The simulations in the workers of an asynchronous vector env."""

    def __init__(self, core: Any) -> None:
        self._core = core

    def begin(self, event: Event) -> None:
        vector_workers.call_if_idle(self._core, _in_worker, "begin", event)

    def finish(self) -> None:
        vector_workers.call_if_idle(self._core, _in_worker, "finish")

    def note_step(self) -> None:
        vector_workers.call_if_idle(self._core, _in_worker, "note_step")

    def capture(self) -> list[Record]:
        return vector_workers.call_each(self._core, _in_worker, [("capture",)] * self._core.num_envs)

    def restore(self, arguments: list[tuple[Any, ...]]) -> list[list[str]]:
        return vector_workers.call_each(self._core, _in_worker, [("restore", *own) for own in arguments])


def _workers_of(core: Any) -> Any:
    if is_threaded(core):
        return core._simulations
    return _InProcesses(core) if vector_workers.count(core) else None


def _in_worker(env: Any, method: str, *arguments: Any) -> Any:
    return getattr(GymSimulation(_keeper_in_worker, env), method)(*arguments)


def _is_video(layer: Any) -> bool:
    return type(layer).__name__ == "RecordVideo"


def _left_out(name: str, layer: Any) -> Collection[str]:
    if _is_video(layer):
        return tuple(attributes(layer).keys() - {"episode_id", "step_id"} | {"_video_name", "recorded_frames"})
    if is_gym(layer, ".vector", "AsyncVectorEnv"):  # the rest is in its workers
        return tuple(key for key, value in attributes(layer).items() if not is_gym(value, ".spaces", "Space"))
    if is_gym(layer, ".vector", "SyncVectorEnv"):
        return ("envs",)
    # A user's wrapper may take another env for each episode. The library's may have a checker in between, or not.
    return () if is_core(name) or not libraries.is_library(type(layer)) else ("env",)


def _simulator_module(cls: type) -> str | None:
    """An env that calls such a module holds no sign of its simulation."""
    for base in cls.__mro__ if not sys.modules.keys().isdisjoint(libraries.SIMULATOR_MODULES) else ():
        for value in getattr(sys.modules.get(module_of(base)), "__dict__", {}).values():
            if type(value) is ModuleType and value.__name__ in libraries.SIMULATOR_MODULES:
                return value.__name__
    return None
