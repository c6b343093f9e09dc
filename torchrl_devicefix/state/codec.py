"""Tensors, arrays and plain Python values as bytes, exactly. Reading imports nothing and runs no foreign code."""

from __future__ import annotations

import enum
import io
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

_NATIVE = frozenset((type(None), bool, int, float, str, bytes, list, tuple, dict, set, frozenset))
ARRAY_KINDS = "biufcSUMm"
# A delayed observation of a composer environment, on its way to the agent.
_IN_FLIGHT = ("dm_control.composer.observation.obs_buffer", "InFlightObservation")


class NotPlainError(TypeError):
    """The value holds something other than data."""


def dumps(value: Any, with_torch: bool = True) -> bytes:
    """Equal values give equal bytes. ``with_torch`` admits all that ``torch.load(weights_only=True)`` does."""
    if (data := dumps_native(value)) is not None:
        return data
    stream = io.BytesIO()
    writer = _Writer(stream, protocol=4)
    writer.fast, writer.with_torch = True, with_torch
    try:
        writer.dump(value)
    except (RecursionError, ValueError) as error:
        raise NotPlainError("it holds itself") from error
    return stream.getvalue()


def dumps_native(value: Any) -> bytes | None:
    """The same for a value of built-in types alone, at the speed of C. ``None`` for any other."""
    writer = _NativeWriter(stream := io.BytesIO(), protocol=4)
    writer.fast = True
    try:
        writer.dump(value)
    except (NotPlainError, RecursionError, ValueError):
        return None
    return stream.getvalue()


def loads(data: Any) -> Any:
    return _Reader(io.BytesIO(data)).load()


def is_tensor(value: Any) -> bool:
    """Of torch's own class. Here torch is imported only for tensors, since Gymnasium's workers may do without it."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def torch_loads(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def rebuild(*parts: Any) -> Any:
    """The value that the writer took apart."""
    match parts:
        case "array", dtype, shape, data:
            flat = np.frombuffer(data, dtype)
            return flat[0] if shape is None else flat.reshape(shape).copy()
        case "tensor", dtype, shape, strides, data:
            import torch

            tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
            tensor.numpy()[:] = np.frombuffer(data, np.uint8)
            return tensor.view(getattr(torch, dtype)).as_strided(shape, strides)
        case "OrderedDict", items, attributes:
            vars(mapping := OrderedDict(items)).update(attributes)
            return mapping
        case "defaultdict", items:
            return defaultdict(None, items)
        case "deque", items, maxlen:
            return deque(items, maxlen)
        case "in flight", attributes:
            observation = object.__new__(_find_class(_IN_FLIGHT))
            for name, item in attributes.items():
                setattr(observation, name, item)
            return observation
        case "enum", name, member if issubclass(cls := _find_class(name), enum.Enum):
            return cls(member)
        case "namedtuple", name, items if issubclass(cls := _find_class(name), tuple):
            return tuple.__new__(cls, items)
        case "torch", data:
            return torch_loads(data)
    raise ValueError(f"it holds a value of a type that is not imported here: {parts[:2]}")


class _NativeWriter(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise NotPlainError


class _Writer(pickle.Pickler):
    with_torch: bool

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if (cls := type(value)) in _NATIVE:
            return None
        if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in ARRAY_KINDS and value.itemsize:
            return "array", value.dtype.str, value.shape if cls is np.ndarray else None, value.tobytes()
        if cls is OrderedDict:
            return "OrderedDict", list(value.items()), vars(value)  # a state dict has _metadata
        if cls is defaultdict:
            return "defaultdict", list(value.items())
        if cls is deque:
            return "deque", list(value), value.maxlen
        name = getattr(cls, "__module__", ""), cls.__qualname__
        if name == _IN_FLIGHT:
            return "in flight", {slot: getattr(value, slot) for slot in cls.__slots__}
        if isinstance(value, enum.Enum) and _find_class(name) is cls:
            return "enum", name, value.value
        if isinstance(value, tuple) and hasattr(cls, "_fields") and _find_class(name) is cls:
            return "namedtuple", name, list(value)
        if not self.with_torch:
            raise NotPlainError(f"it holds a {cls.__name__}")
        import torch

        plain = cls is torch.Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)
        if plain and value.numel() and not value.is_quantized:
            dense = value.detach().to("cpu", copy=True)  # it keeps a layout such as channels-last
            data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
            return "tensor", str(dense.dtype).removeprefix("torch."), tuple(dense.shape), dense.stride(), data
        try:
            torch.save(value, stream := io.BytesIO())
            torch_loads(stream.getvalue())
        except Exception as error:  # an object may refuse to be pickled in any way
            raise NotPlainError(f"it holds a {cls.__name__}, which is no tensor or plain Python value") from error
        return "torch", stream.getvalue()


class _Reader(pickle.Unpickler):
    def persistent_load(self, parts: tuple[Any, ...]) -> Any:
        return rebuild(*parts)

    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"it names {module}.{name}, and a record holds only data")


def _find_class(name: tuple[str, str]) -> Any:
    found = getattr(sys.modules.get(name[0]), name[1], None)
    return found if isinstance(found, type) else object
