"""Tensors, arrays and plain Python values as bytes, exactly. Reading imports nothing and runs no foreign code."""

from __future__ import annotations

import enum
import io
import math
import pickle
import zipfile
import zlib
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from torchrl_devicefix.state import opcodes, scalars
from torchrl_devicefix.state.classes import class_name, find_class, imported, shadows_a_method

SIZE_LIMIT = 1 << 30
_NATIVE = frozenset((type(None), bool, int, float, str, bytes, list, tuple, dict, set, frozenset))
# A delayed observation of a composer environment, which format versions 1 and 2 hold as a value.
_IN_FLIGHT = ("dm_control.composer.observation.obs_buffer", "InFlightObservation")
_CHUNK = 1 << 14  # zlib inflates a thousandfold at most


class NotPlainError(TypeError):
    """The value holds something other than data."""


def dumps(value: Any) -> bytes:
    """Equal values give equal bytes. It admits all that ``torch.load(weights_only=True)`` does."""
    try:
        try:
            return _written(_NativeWriter, value)  # at the speed of C
        except NotPlainError:
            return _written(_Writer, value)
    except (RecursionError, ValueError) as error:
        raise NotPlainError("it holds itself") from error


def loads(data: bytes | memoryview) -> Any:
    """Raises ``ValueError`` for any bytes that ``dumps`` cannot have written."""
    try:
        return opcodes.read(data, rebuild)
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"it cannot be read ({error!r})") from error


def check_size(size: int) -> None:
    if size > SIZE_LIMIT:
        raise ValueError(f"its record is past the limit of {SIZE_LIMIT >> 20} MiB")


def inflated(data: Any) -> bytes:
    """Counts before it keeps anything, so that a record past the limit never fills the memory."""
    counter, size = zlib.decompressobj(), 0
    for start in range(0, len(data), _CHUNK):
        size += len(counter.decompress(data[start : start + _CHUNK]))
        check_size(size)
    return zlib.decompress(data)


def torch_loads(data: bytes) -> Any:
    import torch  # only here, since Gymnasium's workers may do without it

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > len(data):  # torch.save does not compress
            raise ValueError("it holds an archive that torch has not written")
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def rebuild(*parts: Any) -> Any:
    """The value that the writer took apart."""
    match parts:
        case "array", dtype, shape, bytes(data):
            flat = np.frombuffer(data, scalars.dtype_from(dtype))
            return flat[0] if shape is None else flat.reshape(shape).copy()
        case "tensor", dtype, shape, strides, bytes(data):
            import torch

            tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
            tensor.numpy()[:] = np.frombuffer(data, np.uint8)
            if (tensor := tensor.view(scalars.dtype_named(dtype))).numel() == math.prod(shape):
                return tensor.as_strided(shape, strides)
        case "scalar", name, tuple(own):
            return scalars.put_together(name, own)
        case "OrderedDict", list(items), dict(attributes):
            if not any(shadows_a_method(OrderedDict, name) for name in attributes):
                vars(mapping := OrderedDict(items)).update(attributes)
                return mapping
        case "defaultdict", list(items):
            return defaultdict(None, items)
        case "deque", list(items), maxlen:
            return deque(items, maxlen)
        case "in flight", dict(attributes) if cls := imported(*_IN_FLIGHT):
            observation = object.__new__(cls)
            for name in cls.__slots__:
                setattr(observation, name, attributes[name])
            return observation
        case "enum", name, member if cls := find_class(name, lambda own: issubclass(own, enum.Enum), enum.Enum):
            return cls(member)
        case "namedtuple", name, list(items) if cls := find_class(name, is_namedtuple, tuple):
            return tuple.__new__(cls, items)
        case "torch", bytes(data):
            return torch_loads(data)
    raise ValueError(f"it holds a value that is damaged, or of a type that is not imported here: {parts[:2]!s:.200}")


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _written(writer_class: type[pickle.Pickler], value: Any) -> bytes:
    writer = writer_class(stream := io.BytesIO(), protocol=4)
    writer.fast = True  # no memo
    writer.dump(value)
    return stream.getvalue()


class _NativeWriter(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise NotPlainError


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if (cls := type(value)) in _NATIVE:
            return None
        if (cls is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject and value.itemsize:
            description = np.lib.format.dtype_to_descr(value.dtype)
            return "array", description, value.shape if cls is np.ndarray else None, value.tobytes()
        if cls is OrderedDict:
            return "OrderedDict", list(value.items()), vars(value)  # a state dict has _metadata
        if cls is defaultdict:
            return "defaultdict", list(value.items())
        if cls is deque:
            return "deque", list(value), value.maxlen
        if name := scalars.name_of(cls):
            return "scalar", name, scalars.taken_apart(name, value)
        if isinstance(value, enum.Enum):
            return "enum", class_name(cls), value.value
        if is_namedtuple(cls):
            return "namedtuple", class_name(cls), list(value)
        return _through_torch(value)


def _through_torch(value: Any) -> tuple[Any, ...]:
    import torch

    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)
    if is_plain and value.numel() and not value.is_quantized:
        dense = value.detach().to("cpu", copy=True)  # it keeps a layout such as channels-last
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
        return "tensor", str(dense.dtype).removeprefix("torch."), tuple(dense.shape), dense.stride(), data
    try:
        torch.save(value, stream := io.BytesIO())
        torch_loads(stream.getvalue())
    except Exception as error:  # an object may refuse to be pickled in any way
        raise NotPlainError(f"it holds a {type(value).__name__}, which is no tensor or plain Python value") from error
    return "torch", stream.getvalue()
