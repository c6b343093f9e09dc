"""A batch in a pickle: dm_control's own objects and plain values, under a format version, and no class of ours."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from torchrl_devicefix.envs.dm_control.batch.episodes import Episodes
from torchrl_devicefix.envs.dm_control.batch.mixture import Mixture
from torchrl_devicefix.envs.stepping import output_pool
from torchrl_devicefix.state import envelope

# Pickles of release 0.2.0 name this module, and also episodes.Episodes and pool.Pool. Only their attributes are read.
sys.modules["torchrl_devicefix.envs.dm_control.fast.output_pool"] = output_pool


def packed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The state to pickle, from the attributes of an env."""
    own = {name: value for name, value in attributes.items() if name not in ("_episodes", "_outputs")}
    return {**own, envelope.KEY: envelope.stamp(parts=[part.record() for part in attributes["_episodes"].parts])}


def unpacked(state: Mapping[str, Any]) -> dict[str, Any]:
    own = dict(state) if envelope.KEY in state else _from_version_2(state)
    parts = [Episodes.from_record(record) for record in envelope.checked(own.pop(envelope.KEY), "env", "parts")]
    return {**own, "_episodes": parts[0] if isinstance(own["task_name"], str) else Mixture(parts), "_outputs": None}


def _from_version_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.2.0 pickled its objects as they were. It had one task, and no script could edit its models."""
    episodes, pool = vars(state["_episodes"]), vars(state["_episodes"].pool)
    record = {
        **{name: episodes[f"_{name}"] for name in ("bench", "specs", "pixels", "render_kwargs")},
        **{name: episodes[name] for name in ("settings", "tasks", "step_counts", "finished", "starts")},
        **{name: pool[name] for name in ("threads", "state")},
        "first": 0,
        "legacy_step": pool["_stage"] == pool["_velocity_stage"],
        "built_model": pool["baseline"],
        "model": pool["varied"],
        "model_set_up": {},
    }
    has_stepped = state["_outputs"] is not None or bool(record["step_counts"].any())
    return {**state, "_has_stepped": has_stepped, envelope.KEY: envelope.stamp(parts=[record])}
