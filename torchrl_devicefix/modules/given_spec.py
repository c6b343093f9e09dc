"""A spec that the user passed in is never changed."""

from __future__ import annotations

from typing import Any

import torchrl.modules as stock
from torchrl.data import Composite, TensorSpec

from torchrl_devicefix.modules.masks import action_spec
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "modules.given_spec",
    "Exploration modules and TanhModule write masks, keys and loaded bounds into the spec that they were given.",
    remedy="Your spec is not changed.",
)


class EGreedyGivenSpec(stock.EGreedyModule):
    @fix(FIX)
    def forward(self, upstream: Upstream, tensordict: Any) -> Any:
        spec = None if self.action_mask_key is None else action_spec(self)
        if not hasattr(spec, "mask"):
            return upstream(tensordict)
        mask = spec.mask  # type: ignore[union-attr]
        try:
            return upstream(tensordict)
        finally:
            changed_results(FIX)
            spec.mask = mask  # type: ignore[union-attr]


class OrnsteinUhlenbeckGivenSpec(stock.OrnsteinUhlenbeckProcessModule):
    @fix(FIX)
    def __init__(self, upstream: Upstream, spec: Any, *args: Any, **kwargs: Any) -> None:
        upstream(spec.clone() if isinstance(spec, Composite) else spec, *args, **kwargs)


class TanhGivenSpec(stock.TanhModule):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, spec: Any = None, **kwargs: Any) -> None:
        # A leaf is copied too: its bounds become buffers, which a load overwrites.
        upstream(*args, spec=spec.clone() if isinstance(spec, TensorSpec) else spec, **kwargs)
