"""The envs inside an env."""

from __future__ import annotations

from collections.abc import Iterator

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv


def layers(env: EnvBase) -> Iterator[EnvBase]:
    """An env and each ``base_env`` under it, outermost first."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from layers(env.base_env)


def batched_base(env: EnvBase) -> SerialEnv | ParallelEnv | None:
    """The serial or parallel env that lies under all transforms, if there is one."""
    *_, base = layers(env)
    return base if isinstance(base, SerialEnv | ParallelEnv) else None
