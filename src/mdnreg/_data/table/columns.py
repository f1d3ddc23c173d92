"""One column of a table, in a form that does not depend on the library that stored it."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, StrEnum
from functools import cache, lru_cache
from numbers import Integral, Real
from types import NoneType
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from narwhals.dependencies import get_pandas
from numpy.typing import NDArray

from mdnreg._utils.types import Array, Indices

type Level = str | bool | int | float

UTC_OFFSET_PATTERN = re.compile(r"(?:UTC)?([+-]\d\d:\d\d)")
# dateutil describes a zone by the path of its file.
ZONE_FILE_PATTERN = re.compile(r"zoneinfo/([-+/\w]+)")


class Kind(StrEnum):
    """What a column holds. Model files store these values."""

    NUMBER = "number"
    BOOLEAN = "boolean"
    CATEGORY = "category"
    # In days since 1970-01-01, in local time.
    DATETIME = "datetime"
    # In seconds.
    DURATION = "duration"
    # In hours since midnight.
    TIME = "time"
    # Only nulls, whatever the dtype.
    EMPTY = "empty"
    # Labels that identify rows. A GMCM ignores them, and does not store them.
    IDENTIFIER = "identifier"


# The first match applies: a bool and a timedelta64 are also instances of Real.
KINDS_BY_TYPE: tuple[tuple[Any, Kind], ...] = (
    (bool | np.bool_, Kind.BOOLEAN),
    (datetime.timedelta | np.timedelta64, Kind.DURATION),
    (datetime.date | np.datetime64, Kind.DATETIME),
    (datetime.time, Kind.TIME),
    (Real | Decimal, Kind.NUMBER),
    (str | bytes | Enum, Kind.CATEGORY),
)


@dataclass(frozen=True)
class NumericColumn:
    """Values in the unit of `kind`, with NaN for a null. Dates are local to `time_zone`."""

    kind: Kind
    values: Array
    time_zone: str | None = None


@dataclass(frozen=True)
class LabelColumn:
    """Row i has the value `labels[indices[i]]`. None is a null, and labels may repeat."""

    labels: list[Level | None]
    indices: Indices


type Column = NumericColumn | LabelColumn


class UnsupportedColumnError(TypeError):
    """Its message continues a sentence that starts with the column's label."""


def convert_array(values: NDArray[Any]) -> NumericColumn:
    """Convert a vector with a boolean, real, datetime64 or timedelta64 dtype."""
    match values.dtype.kind:
        case "b":
            return NumericColumn(Kind.BOOLEAN, values.astype(np.float64))
        case "i" | "u" | "f":
            return NumericColumn(Kind.NUMBER, values.astype(np.float64, copy=False))
        case "M":
            return NumericColumn(Kind.DATETIME, _count_units(values, "D"))
        case "m" if np.datetime_data(values.dtype)[0] not in ("Y", "M"):
            return NumericColumn(Kind.DURATION, _count_units(values, "s"))
        case "c":
            raise UnsupportedColumnError("holds complex numbers. Complex data not supported.")
    raise UnsupportedColumnError(f"has the dtype {values.dtype}, which is not supported.")


def _count_units(values: NDArray[Any], unit: Any) -> Array:
    """Whole units and the remainder are converted separately, so the dtype's unit has no effect."""
    whole_units = values.astype(f"{values.dtype.kind}8[{unit}]")
    return whole_units.view(np.int64) + (values - whole_units) / np.timedelta64(1, unit)


def convert_objects(values: Sequence[Any], time_zone: str | None) -> Column:
    """Convert Python objects by their types. Datetimes with a zone are moved to `time_zone`."""
    types = set(map(type, values))
    if str in types:
        return factorize_objects(values)
    if types <= {float, int, NoneType}:
        return NumericColumn(Kind.NUMBER, _convert_numbers(values))
    is_present = [not is_null(value) for value in values]
    present = [value for value, keep in zip(values, is_present, strict=True) if keep]
    kinds = {_get_kind(value_type) for value_type in set(map(type, present))}
    if Kind.CATEGORY in kinds:
        return factorize_objects(values)
    if kinds == {Kind.NUMBER, Kind.BOOLEAN}:
        kinds = {Kind.NUMBER}
    if len(kinds) > 1:
        raise UnsupportedColumnError(f"mixes {' and '.join(sorted(kinds))} values.")
    kind = kinds.pop() if kinds else Kind.EMPTY
    if kind is Kind.DATETIME:
        time_zone = time_zone or _find_common_time_zone(present)
        zone = parse_time_zone(time_zone)
        numbers = _count_units(np.array([_to_datetime64(value, zone) for value in present]), "D")
    elif kind is Kind.DURATION:
        numbers = convert_array(np.array([_to_timedelta64(value) for value in present])).values
    elif kind is Kind.TIME:
        numbers = np.array([_count_hours(value) for value in present])
    else:
        numbers = _convert_numbers(present)
    result = np.full(len(values), np.nan)
    result[is_present] = numbers
    return NumericColumn(kind, result, time_zone if kind is Kind.DATETIME else None)


def _convert_numbers(values: Sequence[Any]) -> Array:
    try:
        return np.array(values, np.float64)
    except OverflowError:
        raise UnsupportedColumnError("holds an integer that is too large for float64.") from None


def is_null(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT, `pandas.NA` or masked."""
    if value is None or value is np.ma.masked:
        return True
    if (pandas := get_pandas()) and value is pandas.NA:
        return True
    # NaN and NaT differ from themselves. An array's comparison is not a scalar.
    return (differs := value != value) is True or differs is np.True_


@cache
def _get_kind(value_type: type) -> Kind:
    if (pandas := get_pandas()) and value_type is pandas.Period:
        return Kind.DATETIME
    for types, kind in KINDS_BY_TYPE:
        if issubclass(value_type, types):
            return kind
    raise _make_type_error(value_type)


def _make_type_error(value_type: type) -> UnsupportedColumnError:
    return UnsupportedColumnError(
        f"holds a value of type {value_type.__name__}. Each value of this argument must be a "
        "string, a real number, a boolean, a date, a time or a duration."
    )


@lru_cache
def parse_time_zone(name: str | None) -> datetime.tzinfo | None:
    """Return the zone of an IANA name or a UTC offset, or None for any other `name`."""
    if name is None:
        return None
    try:
        if match := UTC_OFFSET_PATTERN.fullmatch(name):
            return datetime.datetime.strptime(match[1], "%z").tzinfo
        return ZoneInfo(name)
    except KeyError, OSError, ValueError:
        return None


def normalize_time_zone(description: str) -> str | None:
    """Return a name that `parse_time_zone` accepts, given a library's text for a zone."""
    if description == "tzutc()":
        return "UTC"
    name = match[1] if (match := ZONE_FILE_PATTERN.search(description)) else description
    return name if parse_time_zone(name) else None


def _find_common_time_zone(values: Sequence[Any]) -> str | None:
    names = {str(zone) for value in values if (zone := getattr(value, "tzinfo", None))}
    return normalize_time_zone(names.pop()) if len(names) == 1 else None


def _to_datetime64(value: Any, zone: datetime.tzinfo | None) -> np.datetime64:
    # A pandas Period stands for its start.
    value = getattr(value, "start_time", value)
    if getattr(value, "tzinfo", None):
        value = (value.astimezone(zone) if zone else value).replace(tzinfo=None)
    return np.datetime64(value, "us")


def _to_timedelta64(value: Any) -> np.timedelta64:
    # NumPy would drop the nanoseconds of a pandas Timedelta.
    return value.to_timedelta64() if hasattr(value, "to_timedelta64") else np.timedelta64(value)


def _count_hours(time: datetime.time) -> float:
    return time.hour + time.minute / 60 + (time.second + time.microsecond / 1e6) / 3600


def factorize_objects(values: Sequence[Any]) -> LabelColumn:
    """Return hashable `values` as labels, in time linear in their number."""
    try:
        index_by_value = {value: index for index, value in enumerate(dict.fromkeys(values))}
    except TypeError:
        unhashable = next((value for value in values if not value.__hash__), values[0])
        raise _make_type_error(type(unhashable)) from None
    indices = np.fromiter(map(index_by_value.__getitem__, values), np.intp, len(values))
    return LabelColumn(list(map(to_level, index_by_value)), indices)


def to_level(value: Any) -> Level | None:
    """Return the form of a label that all libraries and dtypes share, or None for a null."""
    if type(value) in (str, int, bool):
        return value
    if is_null(value):
        return None
    match value:
        case Enum():
            return to_level(value.value)
        case np.bool_():
            return bool(value)
        case bytes():
            return value.decode(errors="backslashreplace")
        case datetime.date() | np.datetime64():
            return str(_to_datetime64(value, datetime.UTC))
        case datetime.timedelta() | np.timedelta64():
            return str(np.timedelta64(value, "us"))
        case Integral():
            return int(value)
        case Real() | Decimal():
            number = float(value)
            if np.isinf(number):
                raise UnsupportedColumnError("contains infinity.")
            return int(value) if number.is_integer() else number  # type: ignore[arg-type]
    return str(value)
