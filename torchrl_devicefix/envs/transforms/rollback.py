"""A load that fails leaves every transform as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrl_devicefix.envs.transforms.surroundings import forget_derived
from torchrl_devicefix.swap import Upstream, fix

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class Transform(torchrl.envs.Transform):
    """``torchrl.envs.Transform`` whose ``load_state_dict`` loads everything or nothing."""

    @fix("transforms.failed_load")
    def load_state_dict(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        with _restored_on_error(self):
            return upstream(*args, **kwargs)


@contextlib.contextmanager
def _restored_on_error(transform: nn.Module) -> Iterator[None]:
    # A load either rebinds a name or writes into a tensor, so both are recorded.
    modules = list(transform.modules())
    namespaces: list[Any] = [vars(module) for module in modules]
    namespaces += [vars(module).get(registry) for module in modules for registry in _REGISTRIES]
    bindings = [(namespace, dict(namespace.items())) for namespace in namespaces if isinstance(namespace, dict)]
    held = [value for _, names in bindings for value in names.values()]
    groups = [value for value in held if isinstance(value, TensorDictBase)]
    keys = [(group, set(group.keys(True, True))) for group in groups]
    held += [leaf for group in groups for leaf in group.values(True, True)]
    values = [(tensor, tensor.detach().clone()) for tensor in held if _has_values(tensor)]
    try:
        yield
    except Exception:
        for namespace, names in bindings:
            namespace.clear()
            namespace.update(names)
        for group, before in keys:
            for added in set(group.keys(True, True)) - before:
                del group[added]
        for tensor, value in values:
            if not torch.equal(tensor, value):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(value)
        forget_derived(transform)
        raise


def _has_values(value: object) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and not value.is_meta
