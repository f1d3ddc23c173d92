"""The inverse of `encode_table`: from one number per cell to a table with the training dtypes."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from mdnreg._data.table.columns import Kind, LabelColumn, Level, parse_time_zone, to_level
from mdnreg._data.table.formats import (
    ColumnFormat,
    TableFormat,
    build_column,
    describe_dtype,
    get_library,
)
from mdnreg._data.table.identifiers import generate_identifiers
from mdnreg._data.table.readers import Table, get_columns, read_column
from mdnreg._data.table.schema import FeatureSchema, TableSchema
from mdnreg._utils.types import Array, Mask

SECONDS_PER_UNIT = {Kind.DATETIME: 86_400, Kind.DURATION: 1, Kind.TIME: 3600}
MICROSECONDS_PER_DAY = 86_400 * 10**6
# In microseconds: the range of a dtype in nanoseconds, and that of Python's datetime.
NANOSECOND_RANGE = -9.2e15, 9.2e15
DATETIME_RANGE = -6.2e16, 2.5e17
INTEGER_DTYPE_PATTERN = re.compile(r"u?int(?:8|16|32|64)?(?=128|$)")


def decode_table(
    encoded: Array,
    schema: TableSchema,
    table_format: TableFormat,
    labels: Sequence[Any],
    source: Table | None = None,
    is_observed: Mask | None = None,
) -> Any:
    """Return the (n, d) `encoded` as a table in `table_format`, with the column `labels`.

    The cells in `is_observed` are not rounded to their dtype. If they came from the table `source`,
    what the encoding lost is taken from it: unseen levels, identifiers, last digits and the index.
    """
    library, columns = table_format.library, []
    is_observed = np.zeros(encoded.shape, bool) if is_observed is None else is_observed
    sources = [] if source is None else get_columns(source, keep_dtypes=True)
    is_same_library = source is not None and get_library(source) == library != "numpy"
    for index, (feature, form) in enumerate(
        zip(schema.features, table_format.columns, strict=True)
    ):
        numbers, is_kept = encoded[:, index], is_observed[:, index]
        original = sources[index] if is_same_library else None
        is_same_dtype = original is not None and describe_dtype(library, original) == form
        if original is not None and is_same_dtype and is_kept.all():
            columns.append(original.to_native())
            continue
        if feature.kind in (Kind.CATEGORY, Kind.IDENTIFIER):
            source_labels = None
            if source is not None:
                source_labels = read_column(source, index, sources[index], as_labels=True)
            values, form = _decode_labels(numbers, feature, form, is_kept, source_labels)
            is_missing = np.equal(values, np.array(None))
        else:
            is_missing = np.isnan(numbers)
            values, form = _decode_numbers(numbers, feature, form, is_kept)
        if library == "numpy":
            if form.dtype == "object":
                values = _insert_nulls(values, is_missing)
            elif values.dtype == object:
                # These are the levels of a numeric array.
                values = values.astype(np.float64)
            columns.append(values)
            continue
        column = build_column(library, values, is_missing, form)
        if original is not None and is_same_dtype and values.dtype.kind in "iuMm":
            column = _restore_values(column, original, is_kept)
        columns.append(column)
    return _assemble_table(library, columns, labels, source if is_same_library else None)


def _decode_labels(
    codes: Array, feature: FeatureSchema, form: ColumnFormat, is_kept: Mask, source: Any
) -> tuple[NDArray[Any], ColumnFormat]:
    """Return objects with None for a null, and `form` with categories that include them all."""
    category_by_level = {to_level(category): category for category in form.categories}
    levels = [category_by_level.get(level, level) for level in feature.levels.values]
    indices = np.nan_to_num(np.rint(codes), nan=len(levels)).astype(np.intp)
    if form.first_identifier is None:
        values = _to_object_array([*levels, None])[indices]
    else:
        values = _to_object_array(generate_identifiers(form.first_identifier, len(codes)))
    if isinstance(source, LabelColumn):
        labels = [category_by_level.get(label, label) for label in source.labels]
        source_values = _to_object_array(labels)[source.indices]
        is_restored = ~is_kept & np.not_equal(source_values, np.array(None))
        values[is_restored] = source_values[is_restored]
    if form.dtype in ("category", "Enum"):
        categories = dict.fromkeys([*form.categories, *values])
        categories.pop(None, None)
        form = replace(form, categories=tuple(categories))
    elif any(isinstance(value, str) for value in set(values) - set(levels)) and not (
        any(isinstance(level, str) for level in (*levels, form.first_identifier))
    ):
        # A numeric dtype cannot hold this unseen level.
        form = form if form.dtype == "object" else ColumnFormat()
    return values, form


def _to_object_array(values: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def _insert_nulls(values: NDArray[Any], is_missing: Mask) -> NDArray[Any]:
    objects = values.astype(object)
    objects[is_missing] = None
    return objects


def _decode_numbers(
    numbers: Array, feature: FeatureSchema, form: ColumnFormat, is_kept: Mask
) -> tuple[NDArray[Any], ColumnFormat]:
    """Return NumPy values, and `form` unless its dtype cannot hold those in `is_kept`."""
    if feature.kind in SECONDS_PER_UNIT:
        if form.dtype == "zoned":
            form = replace(form, arguments=(*form.arguments, feature.time_zone))
        return _decode_temporal(numbers, feature, form), form
    dtype = get_integer_dtype(feature, form)
    if dtype is None:
        return numbers, form
    integers = np.clip(np.rint(np.nan_to_num(numbers)), *get_integer_limits(dtype))
    if (integers != numbers)[is_kept].any():
        return numbers, form if form.dtype == "object" else ColumnFormat()
    return integers.astype(dtype), form


def get_integer_dtype(feature: FeatureSchema, form: ColumnFormat) -> np.dtype[Any] | None:
    """Return the NumPy dtype of a column that holds only integers or booleans, and else None."""
    if feature.kind is Kind.BOOLEAN and form.dtype:
        return np.dtype(bool)
    name = form.arguments[0] if form.dtype in ("arrow", "object") and form.arguments else form.dtype
    match = INTEGER_DTYPE_PATTERN.match(str(name).lower())
    return np.dtype(match[0]) if match and feature.kind is Kind.NUMBER else None


def get_integer_limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Return the extreme floats that `dtype` holds."""
    if dtype.kind == "b":
        return 0.0, 1.0
    limits = np.iinfo(dtype)
    return float(limits.min), float(np.floor(np.nextafter(limits.max + 1.0, 0)))


def _decode_temporal(numbers: Array, feature: FeatureSchema, form: ColumnFormat) -> NDArray[Any]:
    is_missing, numbers = np.isnan(numbers), np.nan_to_num(numbers)
    factor = SECONDS_PER_UNIT[feature.kind] * 10**6
    is_nanosecond = "ns" in form.arguments or "[ns]" in f"{form.dtype}{form.arguments}"
    low, high = NANOSECOND_RANGE if is_nanosecond else DATETIME_RANGE
    fractions, units = np.modf(np.clip(numbers, low / factor, high / factor))
    microseconds = units.astype(np.int64) * factor + np.rint(fractions * factor).astype(np.int64)
    if feature.kind is Kind.TIME:
        instants = (microseconds % MICROSECONDS_PER_DAY).view("M8[us]").tolist()
        return _insert_nulls(_to_object_array([value.time() for value in instants]), is_missing)
    values = microseconds.view("m8[us]" if feature.kind is Kind.DURATION else "M8[us]")
    zone = parse_time_zone(feature.time_zone)
    if zone and form.dtype not in ("", "object"):
        # Every change of UTC offset since 1900 is at a whole minute.
        minutes, indices = np.unique(values.astype("M8[m]"), return_inverse=True)
        offsets: list[datetime.timedelta | None] = list(map(zone.utcoffset, minutes.tolist()))
        values = values - np.array(offsets, "m8[us]")[indices]
    values[is_missing] = "NaT"
    return values


def _restore_values(column: Any, original: nw.Series[Any], is_kept: Mask) -> Any:
    """Return `column` with the values of `original` in `is_kept`, whose digits float64 may lack."""
    if not is_kept.any():
        return column
    if original.implementation.is_pyarrow():
        column = import_module("pyarrow").chunked_array([column])
    indices = np.flatnonzero(is_kept).tolist()
    series = nw.from_native(column, series_only=True)
    return series.scatter(indices, original[indices]).to_native()


def _assemble_table(
    library: str, columns: list[Any], labels: Sequence[Level], source: Any | None
) -> Any:
    if library == "numpy":
        return np.column_stack(columns)
    module = import_module(library)
    if library != "pandas":
        create_table = module.DataFrame if library == "polars" else module.table
        return create_table(dict(zip(map(str, labels), columns, strict=True)))
    frame = module.concat([column.reset_index(drop=True) for column in columns], axis=1)
    frame.columns = list(labels)
    return frame if source is None else frame.set_axis(source.to_native().index)
