"""What the layers of an env hold at one moment: attributes, random streams, MuJoCo simulations and emulators."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torchrl_devicefix.envs.gym import reach
from torchrl_devicefix.state import ale_state, mujoco_state, python_state
from torchrl_devicefix.state.guards import guard_items
from torchrl_devicefix.state.python_state import is_a, is_stream
from torchrl_devicefix.state.transaction import on_failure
from torchrl_devicefix.workers.gym_layers import is_core, is_onlooker


class Contents:
    """Reads and writes them by path.

    Attributes:
        objects: The path of each object within the layers, the object, and its plain attributes.
        obstacles: What holds state that cannot be saved. It is passed over.
    """

    def __init__(self, layers: dict[str, Any]) -> None:
        self.layers, self.obstacles = layers, list[str]()
        self._passed_over: set[int] = set()
        self._layer_ids = set(map(id, layers.values()))
        for layer_name, layer in layers.items():
            if is_core(layer_name) and (outside := reach.outside_simulator(layer)):
                self.obstacles.append(f"{type(layer).__name__} keeps its state in {outside}")
            for name, value in python_state.members(layer).items():
                is_suspect = not python_state.is_plain(value) and self._wanted(layer, name, value)
                if is_suspect and not reach.is_space(value) and (kind := reach.obstacle(value, self._wanted)):
                    self.obstacles.append(f"{type(layer).__name__}.{name} holds a {kind}")
                    self._passed_over.add(id(value))
        _, *self.objects = python_state.walk(layers, self._wanted)

    def settings(self) -> dict[str, Any]:
        """For a ledger."""
        models = {path: mujoco_state.read_model(model) for path, (model, _) in self._mujoco().items()}
        return {"python": {path: plain for path, obj, plain in self.objects if not _is_aside(obj)}, "models": models}

    def structure(self) -> dict[str, str]:
        """Each object's type, and each further place that holds it. A load fills objects, and makes none."""
        kinds = {id(obj): _kind(path, obj, plain) for path, obj, plain in self.objects if not _is_aside(obj)}
        held = ((f"{path}.{name}", id(value)) for path, obj, name, value in self._members() if not is_onlooker(obj))
        return {place: kinds[key] for place, key in held if key in kinds and key not in self._layer_ids}

    def read_streams(self) -> list[dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}
        for path, _, name, value in self._members(with_spaces=True):
            if is_stream(value):
                entry = found.setdefault(id(value), {"state": python_state.stream_state(value), "places": []})
                entry["places"].append((path, name))
        return list(found.values())

    def write_streams(self, saved: list[dict[str, Any]]) -> None:
        """Gymnasium makes a stream at its first use, so this env may have none yet."""
        holders, taken = {path: obj for path, obj, _ in self.objects}, set()
        for entry in saved:
            places = [(holders[path], name) for path, name in entry["places"] if path in holders]
            present = [python_state.members(holder).get(name) for holder, name in places]
            stream = next((own for own in present if is_stream(own) and id(own) not in taken), None)
            if stream is None:
                stream = python_state.new_stream(entry["state"])
            taken.add(id(stream))
            on_failure(python_state.set_stream_state, stream, python_state.stream_state(stream))
            python_state.set_stream_state(stream, entry["state"])
            for (holder, name), own in zip(places, present, strict=True):
                if own is not stream:
                    python_state.assign(holder, name, stream)

    def read_engines(self) -> dict[str, Any]:
        physics = {path: mujoco_state.read_data(*pair) for path, pair in self._mujoco().items()}
        return physics | {path: ale_state.read(env) for path, env in self._atari().items()}

    def write_engines(self, saved: Mapping[str, Any], models: Mapping[str, Any]) -> None:
        mujoco, atari = self._mujoco(), self._atari()
        if odd := saved.keys() ^ {*mujoco, *atari}:
            raise ValueError(f"only one of the two has a simulator at {min(odd).removeprefix('env.')}")
        for path, (model, data) in mujoco.items():
            mujoco_state.check_model(model, saved[path])
            on_failure(mujoco_state.write_data, model, data, mujoco_state.read_data(model, data))
            mujoco_state.write_model(model, models[path])
            mujoco_state.write_data(model, data, saved[path])
        for path, env in atari.items():
            ale_state.check(env, saved[path])
            on_failure(ale_state.write, env, ale_state.read(env))
            ale_state.write(env, saved[path])

    def read_cameras(self) -> dict[str, Any]:
        return {path: camera.lookat.copy() for path, camera in self._cameras().items()}

    def write_cameras(self, saved: Mapping[str, Any]) -> None:
        for path, camera in self._cameras().items():
            guard_items(camera.lookat)
            camera.lookat[:] = saved.get(path, camera.lookat)

    def write_attributes(self, values: Mapping[str, Mapping[Any, Any]]) -> None:
        """Give these objects just these plain attributes."""
        python_state.write(self.layers, values, {}, self._wanted)
        for path, obj, plain in self.objects:
            for name in plain.keys() - values.get(path, plain).keys():
                python_state.remove(obj, name)

    def _wanted(self, obj: Any, name: Any, value: Any) -> bool:
        if obj is self.layers:
            return True
        if id(value) in self._layer_ids or id(value) in self._passed_over:
            return False
        return reach.holds_state(obj, name, value)

    def _members(self, with_spaces: bool = False) -> Iterator[tuple[str, Any, Any, Any]]:
        for path, obj, plain in self.objects:
            if with_spaces or not _is_aside(obj):
                yield from ((path, obj, k, v) for k, v in python_state.members(obj).items() if k not in plain)

    def _mujoco(self) -> dict[str, tuple[Any, Any]]:
        found: dict[int, tuple[str, tuple[Any, Any]]] = {}
        for path, obj, name, data in self._members():
            if is_a(data, "mujoco", "MjData"):
                # A copied MjData has a model of its own, and not the one with which the env steps it.
                beside = [own for own in python_state.members(obj).values() if is_a(own, "mujoco", "MjModel")]
                found.setdefault(id(data), (f"{path}.{name}", (beside[0] if len(beside) == 1 else data.model, data)))
        return dict(found.values())

    def _cameras(self) -> dict[str, Any]:
        """Gymnasium aims one at wherever the bodies are in its first frame, unless it was told where to look."""
        renderers = {path: own for path, _, name, own in self._members() if name == "mujoco_renderer"}
        in_use = {path: own for path, own in renderers.items() if getattr(own, "viewer", None) is not None}
        return {path: own.viewer.cam for path, own in in_use.items() if "lookat" not in (own.default_cam_config or {})}

    def _atari(self) -> dict[str, Any]:
        return {path: obj for path, obj, _ in self.objects if is_a(obj, "ale_py.env", "AtariEnv")}


def _is_aside(obj: Any) -> bool:
    return is_stream(obj) or reach.is_space(obj)


def _kind(path: str, obj: Any, plain: dict[Any, Any]) -> str:
    size = f" of {len(obj)}" if isinstance(obj, list | tuple | deque) else ""
    fixed = f" with {list(plain.values())}" if isinstance(obj, tuple) and plain else ""
    return f"{type(obj).__name__}{size}{fixed} at {path.removeprefix('env.')}"
