"""The steps and comparisons that the contract checks of envs and transforms are made of."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, ObservationNorm, TransformedEnv

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.testing.scenarios import seed, tensors_off
from torchrl_devicefix.workers.nesting import layers

_STEPS = 4
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Caches of views on other objects, which are rebuilt on demand.
_CACHES = {"_parent", "_container", "_cache", "_step_mdp_value"}


class Trial:
    """The envs of one scenario, and what has gone wrong with them."""

    def __init__(self, make_env: Callable[[], EnvBase], device: torch.device) -> None:
        self.device = device
        self.problems: list[str] = []
        self._make_env = make_env
        self._envs: list[EnvBase] = []
        self._suspect: tuple[EnvBase, torch.device] | None = None

    def new(self) -> EnvBase:
        seed(0, self.device)
        return self.keep(self._make_env())

    def keep(self, env: EnvBase) -> EnvBase:
        self._envs.append(env)
        return env

    def close(self) -> None:
        for env in self._envs:
            env.close(raise_if_closed=False)

    def used(self, env: EnvBase, seed_: int = 0) -> EnvBase:
        self.rollout(env, seed_)
        return env

    def rollout(self, env: EnvBase, seed_: int = 0) -> dict[str, Tensor]:
        """A few seeded steps from a reset."""
        seed(seed_, self.device)
        env.set_seed(seed_)
        for module in env.modules():
            if isinstance(module, ObservationNorm) and not module.initialized:
                time = len(env.batch_size)
                module.init_stats(_STEPS, reduce_dim=tuple(range(time + 1)), cat_dim=time, key=module.in_keys[0])
        return tensors(env.rollout(_STEPS, break_when_any_done=False))

    def move(self, env: EnvBase, device: torch.device) -> EnvBase:
        """Move an env, and check that its state, specs and data arrive."""
        before = saved(env)
        env = env.to(device)
        self._suspect = (env, device)
        self.expect_same("the move changed", saved(env), before)
        self.expect_works_on(env, device)
        return env

    def expect_works_on(self, env: EnvBase, device: torch.device) -> None:
        self._suspect = (env, device)
        data = {f"rollout{path}": tensor for path, tensor in self.rollout(env).items()}
        specs = {f"{name}{path}": spec for name in ("input_spec", "output_spec") for path, spec in _specs(env, name)}
        owned = {path: tensor for path, tensor in _placed(env) if not _on_host_for_others(tensor)}
        for path, thing in {**owned, **specs, **data}.items():
            if not _is_on(thing, device):
                self.problems.append(f"{path} is on {thing.device}, not {device}")

    def strays(self) -> list[str]:
        """The likely causes of an error: any tensor, registered or not, that is not where its env was sent."""
        if self._suspect is None:
            return []
        env, device = self._suspect
        held = tensors_off(device, env).items()
        return [f"{_public_path(path)} is on {tensor.device}, not {device}" for path, tensor in held]

    def expect_same(self, verb: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
        self.problems += [f"{verb} {path}" for path in differences(found, expected)]

    def expect_apart(self, env: EnvBase, other: Mapping[str, Tensor], whose: str) -> None:
        addresses = {_address(tensor) for tensor in other.values() if tensor.numel()}
        for path, tensor in tensors(env).items():
            if tensor.numel() and _address(tensor) in addresses:
                self.problems.append(f"{path} shares memory with {whose}")


def tensors(value: Any, path: str = "", seen: set[int] | None = None) -> dict[str, Tensor]:
    """Every tensor with values that a module, a tensordict or a state dict holds, by attribute path."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        return {} if is_lazy(value) else {path.lstrip("."): value}
    if id(value) in seen or isinstance(value, TensorSpec):
        return {}
    if isinstance(value, TensorDictBase):
        members = [(f"[{key!r}]", leaf) for key, leaf in value.items(True, True)]
    elif isinstance(value, nn.Module):
        names = {name: item for name, item in vars(value).items() if name not in (*_REGISTRIES, *_CACHES)}
        names.update(item for registry in _REGISTRIES for item in getattr(value, registry).items())
        members = [(f".{_public(name)}", item) for name, item in names.items()]
    elif isinstance(value, dict):
        members = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        members = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        return {}
    seen.add(id(value))
    return {key: tensor for step, member in members for key, tensor in tensors(member, path + step, seen).items()}


def host_copies(found: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {path: tensor.detach().to(CPU, copy=True) for path, tensor in found.items()}


def saved(env: nn.Module) -> dict[str, Tensor]:
    return host_copies(tensors(env.state_dict(), "state_dict()"))


def through_a_file(state: Any) -> Any:
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location=CPU, weights_only=True)


def differences(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    return [path for path in {**expected, **found} if not _same(found.get(path), expected.get(path))]


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return False
    if not first.numel() and not second.numel():
        return True
    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and torch.allclose(first.cpu(), second.cpu(), rtol=0, atol=0, equal_nan=True)


def _public(name: str) -> str:
    return "transform" if name == "_transform" else name


def _public_path(path: str) -> str:
    return ".".join(map(_public, path.split(".")))


def _placed(env: EnvBase) -> Iterator[tuple[str, Tensor]]:
    """What has to be on the env's device. A simulator may keep other tensors on the host."""
    for name, tensor in (*env.named_parameters(), *env.named_buffers()):
        yield _public_path(name), tensor
    for layer in layers(env):
        if isinstance(layer, TransformedEnv):
            extra = {key: value for key, value in layer.state_dict().items() if key.endswith("_extra_state")}
            yield from tensors(extra, "state_dict()").items()


def _specs(env: EnvBase, name: str) -> Iterator[tuple[str, TensorSpec]]:
    for key, spec in getattr(env, name).items(True, True):
        if spec is not None and not isinstance(spec, Composite):
            yield f"[{key!r}]", spec


def _is_on(thing: Any, device: torch.device) -> bool:
    return (thing.device or CPU) == device


def _on_host_for_others(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.device == CPU and tensor.is_shared()


def _address(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()
