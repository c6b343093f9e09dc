"""An EGreedyModule with no mask key obeys the mask that ActionMask keeps writing on the env's spec.

That rests on the two sharing one spec. A move gives the module a copy, so the copy remembers its origin.
"""

from __future__ import annotations

import weakref
from typing import Any

from torchrl.data import Composite, TensorSpec

_origins: dict[int, Any] = {}  # by the id of the copy: specs cannot be hashed


def action_spec(module: Any) -> Any:
    """The spec of an exploration module's action, or ``None``."""
    spec = module.spec
    return spec.get(module.action_key, None) if isinstance(spec, Composite) else spec


def remember_origin(copy: TensorSpec, origin: TensorSpec) -> None:
    if copy is not origin and hasattr(origin, "mask"):
        _origins[id(copy)] = _origins.get(id(origin), origin)
        weakref.finalize(copy, _origins.pop, id(copy), None)


def refresh_mask(module: Any) -> None:
    if module.action_mask_key is not None:
        return
    spec = action_spec(module)
    origin = _origins.get(id(spec))
    if origin is not None and (origin.mask is not None or spec.mask is not None):
        spec.update_mask(None if origin.mask is None else origin.mask.to(spec.device))
