"""Dumping every video that an evaluation has recorded."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase, TransformedEnv
from torchrl.record import VideoRecorder

from torchrl_devicefix.state.parent_env import flatten
from torchrl_devicefix.workers.calls import call_in_workers
from torchrl_devicefix.workers.nesting import batched_base, layers


def dump_videos(env: EnvBase, **options: Any) -> None:
    """Call ``dump(**options)`` on the env's transforms, also those of a base env or a worker."""
    _dump(env, options, ())


def _dump(env: EnvBase, options: dict[str, Any], workers: tuple[str, ...]) -> None:
    # The workers' recorders share one tag, and would overwrite each other's videos.
    named = {**options, "suffix": "_".join(filter(None, [options.get("suffix"), *workers])) or None}
    for layer in layers(env):
        if isinstance(layer, TransformedEnv) and not workers:
            layer.transform.dump(**options)
        elif isinstance(layer, TransformedEnv):
            for transform in flatten(layer.transform):
                transform.dump(**(named if "suffix" in options or isinstance(transform, VideoRecorder) else options))
    if (batched := batched_base(env)) is not None and not batched.is_closed:
        names = [(f"worker{index}",) for index in range(batched.num_workers)] if batched.num_workers > 1 else [()]
        call_in_workers(batched, _dump, [(options, workers + name) for name in names])
