"""The envs inside an env."""

from __future__ import annotations

from collections.abc import Iterator

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv


def layers(env: EnvBase) -> Iterator[EnvBase]:
    """An env and each ``base_env`` under it, outermost first."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from layers(env.base_env)


def innermost_here(env: EnvBase) -> Iterator[EnvBase]:
    """The envs under all transforms and serial envs, which are started. Those of a ParallelEnv are elsewhere."""
    *_, base = layers(env)
    if isinstance(base, SerialEnv):
        if base.is_closed:
            base.start()
        for worker in base._envs:
            yield from innermost_here(worker)
    elif not isinstance(base, ParallelEnv):
        yield base


def batched_base(env: EnvBase) -> SerialEnv | ParallelEnv | None:
    """The serial or parallel env that lies under all transforms, if there is one."""
    *_, base = layers(env)
    return base if isinstance(base, SerialEnv | ParallelEnv) else None
