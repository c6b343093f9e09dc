"""The progress of a Gymnasium env, in this process and in the workers of an asynchronous vector env."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torchrl_devicefix.envs.gym.contents import Contents
from torchrl_devicefix.state import changes, global_draws
from torchrl_devicefix.state.ledger import Ledger
from torchrl_devicefix.state.run_code import RunCode
from torchrl_devicefix.state.transaction import on_failure, transaction
from torchrl_devicefix.workers import vector_workers
from torchrl_devicefix.workers.gym_layers import CORE, describe, is_core, layer_of, named_layers, skip_first_step_check

_keeper_in_worker = SimpleNamespace()


class Simulation:
    """A view of an env.

    Args:
        env: The Gymnasium env, with its wrappers.
        keeper: The object on which its ledger is kept.
    """

    def __init__(self, env: Any, keeper: object) -> None:
        self._env, self._keeper = env, keeper
        self._ledger = Ledger(keeper, lambda: self._contents().settings(), lambda: self._contents().objects)

    def note(self, event: str) -> None:
        """Call this method of every ledger."""
        if self._ledger.is_watching or event == "after_trial":
            self._in_workers("note", event)
        getattr(self._ledger, event)()

    def capture(self, is_a_save: bool = True) -> dict[str, Any]:
        contents = self._contents()
        workers = self._in_workers("capture", is_a_save)
        obstacles = [*contents.obstacles, *(worker["obstacle"] for worker in workers if worker["obstacle"])]
        record = {
            "task": {"task": type(contents.layers[CORE]).__name__},
            "layers": describe(contents.layers),
            "obstacle": obstacles[0] if obstacles else None,
            "changes": _completed(self._ledger.progress(is_a_save), contents),
            "streams": contents.read_streams(),
            "global_streams": global_draws.read(self._keeper),
            "workers": workers,
        }
        if obstacles:
            return record | {"changes": _of_wrappers(record, contents)}
        episode = {"structure": contents.structure(), "engines": contents.read_engines()}
        return record | episode | {"cameras": contents.read_cameras(), "autoreset": vector_workers.read_autoreset()}

    def restore(self, saved: Mapping[str, Any], with_episode: bool, with_streams: bool = True) -> None:
        """Without the episode, it takes the statistics of the wrappers that both envs have, and then needs a reset."""
        contents = self._contents()
        with transaction():
            self._ledger.before_load()
            if with_episode:
                self._restore_episode(saved, contents)
            else:
                progress = _of_wrappers(saved, contents)
                values = self._ledger.settings_with(progress, RunCode(contents.objects), in_part=True)["python"]
                contents.write_attributes({path: values[path] for path in _wrapper_paths(saved, contents)})
            if with_streams:
                contents.write_streams(saved["streams"])
                global_draws.write(self._keeper, saved["global_streams"])
            if before := self._in_workers("capture", False):
                on_failure(self._restore_workers, before, True, True)
                self._restore_workers(saved["workers"], with_episode, with_streams)
            self._ledger.after_load()

    def check_same_kind(self, saved: Mapping[str, Any]) -> None:
        if difference := _first_difference(saved["layers"], describe(named_layers(self._env))):
            raise ValueError(difference)

    def _restore_episode(self, saved: Mapping[str, Any], contents: Contents) -> None:
        self.check_same_kind(saved)
        if contents.obstacles:
            raise ValueError(f"its episode cannot be set, because {contents.obstacles[0]}")
        if difference := _first_difference(saved["structure"], contents.structure()):
            raise ValueError(difference)
        progress = _within(saved["changes"], {path for path, _, _ in contents.objects})
        settings = self._ledger.settings_with(progress, RunCode(contents.objects))
        contents.write_engines(saved["engines"], settings["models"])  # first, for attributes that are views of them
        contents.write_attributes(settings["python"])
        contents.write_cameras(saved["cameras"])
        skip_first_step_check(contents.layers)
        vector_workers.write_autoreset(saved["autoreset"])

    def _restore_workers(self, records: list[Any], with_episode: bool, with_streams: bool) -> None:
        core = named_layers(self._env)[CORE]
        if len(records) != core.num_envs:
            raise ValueError(f"it is of {len(records)} worker processes, and this env has {core.num_envs}")
        arguments = [("restore", own, with_episode and not own["obstacle"], with_streams) for own in records]
        vector_workers.call_each(core, _in_worker, arguments)

    def _in_workers(self, *arguments: Any) -> list[Any]:
        core = named_layers(self._env)[CORE]
        return vector_workers.call_each(core, _in_worker, [arguments] * vector_workers.count(core))

    def _contents(self) -> Contents:
        return Contents(named_layers(self._env))


def _in_worker(env: Any, method: str, *arguments: Any) -> Any:
    global_draws.note(_keeper_in_worker, global_draws.LIBRARIES)  # the process has no other use for them
    return getattr(Simulation(env, _keeper_in_worker), method)(*arguments)


def _completed(progress: changes.Change, contents: Contents) -> changes.Change:
    """With the whole of each variable, since either env may have been reset or stepped before torchrl wrapped it."""
    code = RunCode(contents.objects)
    attributes = dict(changes.entries(changes.entries(progress).get("python")))
    for path, plain in contents.settings()["python"].items():
        own = changes.entries(attributes.get(path))
        names = {name for name, part in own.items() if part[0] == changes.ELEMENTS} | code.assigned_by(path)
        if attributes.get(path, (changes.ENTRIES,))[0] == changes.ENTRIES:
            whole = {name: (changes.VALUE, value) for name, value in plain.items() if name in names}
            attributes[path] = (changes.ENTRIES, own | whole, None)
    return changes.with_part(progress, ("python",), (changes.ENTRIES, attributes, None))


def _wrapper_paths(saved: Mapping[str, Any], contents: Contents) -> set[str]:
    here = describe(contents.layers)
    fitting = {name for name in contents.layers if not is_core(name) and here.get(name) == saved["layers"].get(name)}
    return {path for path in contents.settings()["python"] if layer_of(path) in fitting}


def _of_wrappers(saved: Mapping[str, Any], contents: Contents) -> changes.Change:
    attributes = changes.entries(_within(saved["changes"], _wrapper_paths(saved, contents))).get("python")
    return changes.with_part(None, ("python",), attributes)


def _within(progress: changes.Change, paths: set[str]) -> changes.Change:
    attributes = changes.entries(changes.entries(progress).get("python"))
    kept = {path: own for path, own in attributes.items() if path in paths and own != changes.GONE}
    return changes.with_part(progress, ("python",), (changes.ENTRIES, kept, None))


def _first_difference(saved: Mapping[str, str], here: Mapping[str, str]) -> str | None:
    for key in sorted({*saved, *here}, key=lambda key: not is_core(key)):
        if saved.get(key) != here.get(key):
            there, own = (f"a {side[key]}" if key in side else "nothing" for side in (saved, here))
            return f"as {key.removeprefix('env.')} it was saved with {there}, and this env has {own}"
    return None
