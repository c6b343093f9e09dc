"""Immutable values of the standard library, NumPy, torch and pandas, each as a few plain parts."""

from __future__ import annotations

import datetime as dt
import decimal
import fractions
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from torchrl_devicefix.state.classes import imported, module_of


def dtype_from(description: Any) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:  # its bytes would be taken for addresses
        raise ValueError("it holds an array of objects")
    return dtype


def _clock(value: Any) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo


def dtype_named(name: str) -> Any:
    if not isinstance(dtype := imported("torch", name.removeprefix("torch.")), imported("torch", "dtype")):
        raise ValueError(f"torch has no dtype {name!r}")
    return dtype


def _timestamp(moment: np.datetime64, zone: dt.tzinfo | None) -> Any:
    stamp = imported("pandas", "Timestamp")(moment)
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(zone)


# By package and class: how to take a value apart, and how to make it again.
_SCALARS: dict[str, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    "builtins.complex": (lambda z: (z.real, z.imag), complex),
    "builtins.range": (lambda r: (r.start, r.stop, r.step), range),
    "builtins.slice": (lambda s: (s.start, s.stop, s.step), slice),
    "builtins.ellipsis": (lambda _: (), lambda: ...),
    "datetime.date": (lambda d: (d.year, d.month, d.day), dt.date),
    "datetime.time": (lambda t: (t.fold, *_clock(t)), lambda fold, *parts: dt.time(*parts).replace(fold=fold)),
    "datetime.datetime": (lambda t: (t.date(), t.timetz()), dt.datetime.combine),
    "datetime.timedelta": (lambda t: (t.days, t.seconds, t.microseconds), dt.timedelta),
    "datetime.timezone": (lambda zone: zone.__getinitargs__(), dt.timezone),
    "zoneinfo.ZoneInfo": (lambda zone: (zone.key,), zoneinfo.ZoneInfo),
    "decimal.Decimal": (lambda d: (str(d),), decimal.Decimal),
    "fractions.Fraction": (lambda f: f.as_integer_ratio(), lambda top, bottom: fractions.Fraction(top, bottom)),
    "uuid.UUID": (lambda u: (u.hex,), uuid.UUID),
    "pathlib.PosixPath": (lambda path: (str(path),), pathlib.Path),
    "pathlib.WindowsPath": (lambda path: (path.as_posix(),), pathlib.Path),
    "numpy.dtype": (lambda dtype: (np.lib.format.dtype_to_descr(dtype),), np.lib.format.descr_to_dtype),
    "torch.Size": (tuple, lambda *sizes: imported("torch", "Size")(sizes)),
    "torch.dtype": (lambda dtype: (str(dtype).removeprefix("torch."),), dtype_named),
    "pandas.Timestamp": (lambda t: (t.to_datetime64(), t.tzinfo), _timestamp),
    "pandas.Timedelta": (lambda t: (t.to_timedelta64(),), lambda span: imported("pandas", "Timedelta")(span)),
    "pandas.Period": (
        lambda period: (period.ordinal, period.freqstr),
        lambda ordinal, freq: imported("pandas", "Period")(ordinal=ordinal, freq=freq),
    ),
    "pandas.NaTType": (lambda _: (), lambda: imported("pandas", "Timestamp")("NaT")),
}


def name_of(cls: type) -> str | None:
    """``None`` for a class that is not among them."""
    name = "numpy.dtype" if issubclass(cls, np.dtype) else f"{module_of(cls).partition('.')[0]}.{cls.__name__}"
    return name if name in _SCALARS else None


def taken_apart(name: str, value: Any) -> tuple[Any, ...]:
    return _SCALARS[name][0](value)


def put_together(name: str, parts: tuple[Any, ...]) -> Any:
    return _SCALARS[name][1](*parts)
