"""A Checkpoint loads on any machine, whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torchrl.checkpoint import Checkpoint, StateDictCheckpointAdapter, _checkpoint

from torchrl_devicefix.devices.backends import named, usable
from torchrl_devicefix.state.checkpoints import prepare_load
from torchrl_devicefix.state.reading import read_whole
from torchrl_devicefix.state.streams import loading_a_whole_run
from torchrl_devicefix.swap import Fix, Upstream, fix, fix_function

FIX = Fix(
    "checkpoint.loading",
    "A Checkpoint needs map_location where its device is missing, takes short files, and can stop half loaded.",
    remedy="It loads on any machine, whole or not at all.",
)


class _Loading(Checkpoint):
    @fix(FIX)
    def load(self, upstream: Upstream, path: str | Path, **options: Any) -> Any:
        names = self._selection(options.get("components"))

        def load(source: Path) -> Any:
            if (options.get("strict") or self.strict) == "error":  # else the caller wants whatever can be loaded
                prepare_load(self, source, names)
            return upstream(source, **options)

        with loading_a_whole_run():
            return read_whole(self._local_path(path), load, _of_components(names))

    @fix(FIX)
    def read_component(cls, upstream: Upstream, path: str | Path, name: str, **options: Any) -> Any:
        return read_whole(cls._local_path(path), lambda at: upstream(at, name, **options), _of_components([name]))


def _of_components(names: Iterable[str]) -> Callable[[Path], bool]:
    """Tells the entries of a checkpoint that a load of these components reads. Their folders begin with a number."""
    folders = {Checkpoint._component_dir(0, name).partition("-")[2] for name in names}
    return lambda entry: len(entry.parts) < 2 or entry.parts[1].partition("-")[2] in folders


class _TorchPayload(StateDictCheckpointAdapter):
    @fix(FIX)
    def load(self, upstream: Upstream, component: Any, path: Path, *, map_location: Any, **options: Any) -> Any:
        given = map_location is not None or "map_location" in options["tensor_load_kwargs"]
        if not given and (path / self.state_torch).exists():
            map_location = _storage_on_the_host_if_need_be
        return upstream(component, path, map_location=map_location, **options)


@fix_function(FIX, "_mapped_device", _checkpoint)
def _mapped_device(upstream: Upstream, saved_device: str, map_location: Any) -> torch.device:
    return upstream(saved_device, "cpu" if map_location is None and not _is_here(saved_device) else map_location)


def _storage_on_the_host_if_need_be(storage: Any, saved_device: str) -> Any:
    return None if _is_here(saved_device) else storage


def _is_here(device: str) -> bool:
    return device == "meta" or str(usable(named(device))) == device
