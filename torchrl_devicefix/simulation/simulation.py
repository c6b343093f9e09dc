"""Saving and loading one env: the same rule for every library. A subclass says what the layers of its envs are."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torchrl_devicefix.simulation import comparison, earlier_formats, libraries, streams
from torchrl_devicefix.simulation.engines import Engine, MuJoCo
from torchrl_devicefix.simulation.kinds import Kind
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.loading import Loader
from torchrl_devicefix.simulation.mujoco_model import ModelSetUp
from torchrl_devicefix.simulation.saving import Survey, UnsavableError, Writer
from torchrl_devicefix.simulation.set_up import Root, SetUp
from torchrl_devicefix.simulation.watch import Event, Watch, watching
from torchrl_devicefix.state.guards import guard_attributes
from torchrl_devicefix.state.resume_warning import DECLARE_IT
from torchrl_devicefix.state.transaction import held_to_the_end, transaction

Record = dict[str, Any]
SELF = "self"  # the layer that is the torchrl env itself


class Simulation:
    """A view of an env, on whose ``keeper`` the watch is kept.

    Attributes:
        library: A state of another library's env never fits.
        is_rebuilt: A load repeats the reset that began the episode, which builds the model anew.
    """

    library = ""
    is_rebuilt = False

    def __init__(self, keeper: Any) -> None:
        self.keeper = keeper

    def roots(self) -> dict[str, Root]:
        """The layers by name, each before those that wrap it."""
        raise NotImplementedError

    def describe_layers(self) -> dict[str, str]:
        """What a layer must be in order to take the state of another."""
        raise NotImplementedError

    def is_wrapper(self, layer: str) -> bool:
        """What a wrapper has learned is loaded even where the episode is not."""
        return False

    def under(self, layer: str) -> Collection[str]:
        """The layers that a wrapper holds."""
        return ()

    def painted_arrays(self) -> Collection[str]:
        """Those of the model that each step writes only for rendering."""
        return ()

    def drawn_arrays(self) -> Collection[str]:
        """Those of the model that the library draws at random when it builds the env."""
        return ()

    def out_of_sight(self, layers: Collection[str]) -> str | None:
        """What keeps state of these layers, although they hold no sign of it."""
        return None

    @property
    def watch(self) -> Watch:
        watch = vars(self.keeper).get(SET_UP)
        own = watch and watch.set_up and watch.set_up.roots.get(SELF)
        if watch is None or (own and own.get() is not self.keeper):  # the latter in a shallow copy
            watch = vars(self.keeper)[SET_UP] = Watch()
        return watch

    def begin(self, event: Event) -> None:
        self.watch.begin(self._reviewed_roots, self.keeper, event)

    def finish(self) -> None:
        self.watch.finish()

    def note_step(self) -> None:
        self.watch.note_step(self._reviewed_roots, self.keeper)

    def capture(self) -> Record:
        """With an ``obstacle``, it holds only the random streams and the progress of the wrappers."""
        self.watch.look(self._reviewed_roots, self.keeper, with_large=True)
        record: Record = {"library": self.library, "layers": self.describe_layers(), "home": str(self._home())}
        record |= {"streams": [], "progress": None}
        with contextlib.suppress(Exception):  # then the set-up is not known either
            record["streams"] = streams.read_streams(self.layers())
        if (set_up := self.watch.set_up) is None:
            return record | {
                "obstacle": f"{self.name()} is not looked into, because {self.watch.failure}. {DECLARE_IT}"
            }
        try:
            return record | self._progress_of(set_up)
        except Exception as error:  # such as a property of the env's that raises
            return record | {"obstacle": f"{self.name()} cannot be looked into ({error!r}). {DECLARE_IT}"}

    def _progress_of(self, set_up: SetUp) -> Record:
        set_up.find_engines()
        survey, layers = Survey(set_up), list(dict.fromkeys(node.layer for node in set_up.roots.values()))
        declared = [name for name, node in set_up.roots.items() if node.kind is Kind.DECLARED]
        covered = {own for name in declared for own in self.under(name)}
        layers = [layer for layer in layers if layer not in covered or _can_be_saved(survey, layer)]
        try:
            if hidden := self.out_of_sight(set(layers) - covered - set(declared)):
                raise UnsavableError(hidden)
            if not self.watch.was_interrupted:
                return self._episode(survey, layers)
            obstacle = f"{self.name()} was saved after a step or a reset that did not end. Save between two steps."
        except UnsavableError as error:
            obstacle = f"{error}. {DECLARE_IT}"
        wrappers = [layer for layer in layers if self.is_wrapper(layer) and _can_be_saved(survey, layer)]
        return {"obstacle": obstacle, "progress": _progress(Writer(survey, wrappers), wrappers)}

    def restore(self, saved: Mapping[str, Any], with_episode: bool, with_streams: bool = True) -> list[str]:
        """Name the places where the two set-ups differ. Without the episode, the env then needs a reset.

        Raises:
            ValueError: The record does not fit. The env is then as it was.
        """
        with damage_as_misfit(), transaction(), held_to_the_end(watching([self], Event.LOAD)):
            if with_streams:
                streams.write_process_streams(saved.get("process_streams", {}))
            if not with_episode:
                self.restore_wrappers(saved, with_streams)
                return []
            self.check_same_kind(saved)
            if self.watch.set_up is None:
                raise ValueError(f"{self.name()} is not looked into, because {self.watch.failure}")
            guard_attributes(self.watch, "was_interrupted")
            self.watch.was_interrupted = False
            return self.restore_episode(self.watch.set_up, saved)

    def check_same_kind(self, saved: Mapping[str, Any]) -> None:
        self.check_library(saved)
        there, here = saved["layers"], self.describe_layers()
        for key in {**here, **there}:
            if there.get(key) != here.get(key):
                one, other = (f"a {side[key]}" if key in side else "nothing" for side in (there, here))
                raise ValueError(f"as {key} it was saved with {one}, and this env has {other}")

    def check_library(self, saved: Mapping[str, Any]) -> None:
        if saved.get("library") != self.library:
            what = saved.get("task", {}).get("name")  # a batch of DMControl envs
            raise ValueError(f"it was saved with {what}" if what else f"it is not of a {self.library} env")

    def restore_episode(self, set_up: SetUp, saved: Mapping[str, Any]) -> list[str]:
        set_up.find_engines()
        progress = saved["progress"]
        layers = [layer for layer in progress["layers"] if layer in set_up.roots]
        engines = self._fitting_engines(set_up, saved["engines"], layers)
        if "assignments" in saved:
            earlier_formats.restore(self, set_up, saved, layers)
            differences = []
        else:
            (loader := self._loader(set_up, saved, layers, with_streams=True)).write()
            here = comparison.describe(set_up, loader.replaced, saved["has_sets"])
            differences = comparison.differences(saved["set_up"], here, layers)
        for name, engine in engines.items():
            if isinstance(engine, MuJoCo):
                model, own = set_up.models.get(name) or ModelSetUp(), saved["models"][name]
                engine.note_written(model.restore(engine.model, own["changes"], self.is_rebuilt, self.painted_arrays()))
                checksums = model.describe(own["changes"], self.painted_arrays())
                differences += [
                    f"model.{key}" for key, value in own["set_up"].items() if checksums.get(key, value) != value
                ]
            engine.write(saved["engines"][name])
        if "assignments" not in saved:
            if saved["is_partly_declared"]:
                streams.write_streams(streams.located(self.layers(), saved["streams"]))
            loader.write_declared()
        return differences

    def restore_wrappers(self, saved: Mapping[str, Any], with_streams: bool) -> None:
        here, set_up = self.describe_layers(), self.watch.set_up
        layers = (saved["progress"] or {}).get("layers", ())
        fitting = [own for own in layers if self.is_wrapper(own) and here.get(own) == saved["layers"].get(own)]
        for layer in fitting if set_up is not None else ():
            with contextlib.suppress(ValueError), damage_as_misfit(), transaction():
                assert set_up is not None
                if "assignments" in saved:
                    earlier_formats.restore_attributes(self, set_up, saved, [layer])
                else:
                    (loader := self._loader(set_up, saved, [layer], with_streams)).write()
                    loader.write_declared()
        if with_streams and "assignments" in saved:
            earlier_formats.restore_streams(self, saved)
        elif with_streams and saved["streams"]:
            for stream in streams.located(self.layers(), saved["streams"]):
                with contextlib.suppress(ValueError), damage_as_misfit():  # as one of another type of device
                    streams.write_streams([stream])

    def layers(self) -> dict[str, Any]:
        return {name: root.obj for name, root in self._reviewed_roots().items()}

    def earlier_root(self) -> Any:
        """What format versions 1 and 2 called "env"."""
        return self.layers()

    def name(self) -> str:
        return type(self.keeper).__name__

    def _episode(self, survey: Survey, layers: list[str]) -> Record:
        set_up, painted = survey.set_up, self.painted_arrays()
        writer, engines, models = Writer(survey, layers, self.is_rebuilt), {}, {}
        is_declared = any(node.kind is Kind.DECLARED for node in set_up.roots.values())
        for name, (layer, *_) in self.roots().items():
            if not (set_up.node_of(layer) or writer.has_written(layer) or id(layer) in survey.within or is_declared):
                raise UnsavableError(f"its {name}, a {type(layer).__name__}, was put in after the env was set up")
        for name, engine in _engines_of(set_up, layers).items():
            if engine is None:
                raise UnsavableError(f"{name} is an emulator outside an AtariEnv, which cannot be saved")
            engines[name] = engine.read()
            if engine.model is not None:
                model = set_up.models.get(name) or ModelSetUp()
                changes = model.progress(engine.model, painted, self.drawn_arrays())
                models[name] = {
                    "changes": changes,
                    "set_up": {} if self.is_rebuilt else model.describe(changes, painted),
                }
        return {
            "obstacle": None,
            "progress": _progress(writer, layers),
            "set_up": comparison.describe(set_up, writer.replaced, survey.has_sets),
            "has_sets": survey.has_sets,
            "is_partly_declared": len(layers) < len({node.layer for node in set_up.roots.values()}),
            "engines": engines,
            "models": models,
        }

    def _reviewed_roots(self) -> dict[str, Root]:
        if unreviewed := libraries.unreviewed_base(type(self.keeper)):
            raise NotImplementedError(f"the plugin does not know where a {unreviewed} keeps its state")
        return self.roots()

    def _home(self) -> Any:
        return vars(self.keeper).get("_device") or "cpu"

    def _place(self, device: str, saved_home: str) -> Any:
        """Where memory goes that an env on ``saved_home`` had on ``device``."""
        from torchrl_devicefix.devices.backends import named, usable  # it imports torch

        return self._home() if device == saved_home else usable(named(device))

    def _loader(self, set_up: SetUp, saved: Mapping[str, Any], layers: list[str], with_streams: bool) -> Loader:
        return Loader(
            set_up, saved["progress"], layers, lambda device: self._place(device, saved["home"]), with_streams
        )

    def _fitting_engines(self, set_up: SetUp, saved: Mapping[str, Any], layers: list[str]) -> dict[str, Engine]:
        engines = {name: engine for name, engine in _engines_of(set_up, layers).items() if engine is not None}
        if odd := saved.keys() ^ engines.keys():
            raise ValueError(f"only one of the two has a simulator at {min(odd)}")
        for name, engine in engines.items():
            engine.prepare(saved[name])
        return engines


def own_layer(env: object) -> dict[str, Root]:
    """A torchrl wrapper holds nothing of the simulation, but a user's subclass of one may."""
    return {} if libraries.is_library(type(env)) else {SELF: Root(env, (), Kind.OBJECT)}


def _engines_of(set_up: SetUp, layers: Collection[str]) -> dict[str, Engine | None]:
    return {
        name: engine for name, engine in set_up.engines().items() if name.partition(".")[0].partition(":")[0] in layers
    }


def _progress(writer: Writer, layers: list[str]) -> Record:
    return {"layers": layers, "entries": writer.entries, "changes": writer.changes}


def _can_be_saved(survey: Survey, layer: str) -> bool:
    try:
        Writer(survey, [layer])
    except UnsavableError:
        return False
    return True


@contextlib.contextmanager
def damage_as_misfit() -> Iterator[None]:
    """A record may hold any data, and a load then fails in any way."""
    try:
        yield
    except (ValueError, Warning):
        raise
    except Exception as error:
        raise ValueError(f"it cannot be applied ({error!r})") from error
