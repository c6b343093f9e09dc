"""Each env of a batch is saved as a worker's is, so that a state moves between the two kinds of vector env."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torchrl_devicefix.envs.gym.batch.episodes import Episodes
from torchrl_devicefix.envs.gym.simulation import GymSimulation
from torchrl_devicefix.envs.stepping.batch.pool import write_field
from torchrl_devicefix.simulation.simulation import Record
from torchrl_devicefix.simulation.watch import Event
from torchrl_devicefix.state.transaction import outside_any_transaction


class Simulations:
    """Answers what ``GymSimulation`` asks of workers.

    Watching every env from the start would take longer than building the batch. Until a script edits them, their
    set-up is what was built, so the watches are opened only then, or at the first save or load.
    """

    def __init__(self, episodes: Episodes) -> None:
        self._episodes, self._members, self._pool = episodes, episodes.members, episodes.pool
        self._keepers: list[SimpleNamespace] = []
        self._open_calls: list[Event] = []
        self._has_stepped = False
        self._built_model = {name: rows.copy() for name, rows in self._pool.varied.items()}
        stacks = [self._members.layers(index) for index in range(self._pool.size)]
        self._built = [([dict(vars(layer)) for layer in stack], stack[-1].init_qpos.copy()) for stack in stacks]

    def begin(self, event: Event) -> None:
        self._open_calls.append(event)
        self._tell("begin", event)

    def finish(self) -> None:
        self._open_calls.pop()
        self._tell("finish")

    def note_step(self) -> None:
        self._tell("note_step")
        self._has_stepped |= not self._open_calls

    def before_an_edit(self) -> None:
        if not self._has_stepped:
            self._open()

    def capture(self) -> list[Record]:
        with self._between_calls():
            return [self._capture(index) for index in range(self._pool.size)]

    def restore(self, arguments: list[tuple[Any, ...]]) -> list[list[str]]:
        differences = []
        with self._between_calls():
            for index, own in enumerate(arguments):
                try:
                    differences.append(self._restore(index, *own))
                except ValueError as error:
                    raise ValueError(f"in env {index}, {error}") from error
        return differences

    @contextlib.contextmanager
    def _between_calls(self) -> Iterator[None]:
        with self._episodes.turn as is_within_a_call:
            if is_within_a_call or self._pool.is_closed:
                raise RuntimeError(f"the vector env is {'in the middle of a call' if is_within_a_call else 'closed'}")
            self._open()
            yield

    def _capture(self, index: int) -> Record:
        with self._members.on_bench(index, may_change=False) as env:
            record = GymSimulation(self._keepers[index], env).capture()
        return record | {"autoreset": bool(self._episodes.has_ended[index])}

    def _restore(self, index: int, saved: Mapping[str, Any], with_episode: bool, with_streams: bool) -> list[str]:
        # Once the env has left the bench, only loading another record can undo this. The process's streams are the
        # script's here, and no worker's.
        own: Record = {**saved, "process_streams": {}, "autoreset": None}
        with outside_any_transaction(), self._members.on_bench(index) as env:
            differences = GymSimulation(self._keepers[index], env).restore(own, with_episode, with_streams)
        if with_episode and saved["autoreset"] is not None:
            self._episodes.has_ended[index] = saved["autoreset"]
        return differences

    def _tell(self, method: str, *arguments: Any) -> None:
        for index, keeper in enumerate(self._keepers) if not (self._has_stepped or self._pool.is_closed) else ():
            with self._episodes.turn, self._members.on_bench(index, may_change=False) as env:
                getattr(GymSimulation(keeper, env), method)(*arguments)

    def _open(self) -> None:
        for index in range(len(self._keepers), self._pool.size):
            with self._members.on_bench(index, may_change=False) as env:
                with self._as_built(index):
                    (simulation := GymSimulation(keeper := SimpleNamespace(), env)).begin(Event.RESET)
                simulation.finish()
                if self._has_stepped:
                    simulation.note_step()
                for event in self._open_calls if not self._has_stepped else ():
                    simulation.begin(event)
            self._keepers.append(keeper)

    @contextlib.contextmanager
    def _as_built(self, index: int) -> Iterator[None]:
        pool, layers, (attributes, first_pose) = self._pool, self._members.layers(index), self._built[index]
        pose = attributes[-1]["init_qpos"]  # Pusher's reset writes into it
        now, pose_now = [vars(layer) for layer in layers], pose.copy()
        try:
            for layer, own in zip(layers, attributes, strict=True):
                layer.__dict__ = dict(own)
            pose[...] = first_pose
            for name in pool.varied:
                built = self._built_model[name][index] if name in self._built_model else pool.baseline[name]
                write_field(pool.model, name, built)
            yield
        finally:
            for layer, own in zip(layers, now, strict=True):
                layer.__dict__ = own
            pose[...] = pose_now
            pool.load_model(index)
