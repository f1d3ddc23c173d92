"""Access to the columns of data frames, NumPy arrays and lists of rows."""

import datetime
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pyarrow, is_into_dataframe, is_into_lazyframe
from numpy.typing import NDArray

from mdnreg._data.table.columns import (
    Column,
    LabelColumn,
    UnsupportedColumnError,
    convert_array,
    convert_objects,
    factorize_objects,
    normalize_time_zone,
    parse_time_zone,
    to_level,
)
from mdnreg._utils.arrays import as_numeric_array, format_column_label

type Table = nw.DataFrame[Any] | NDArray[Any]

# Up to this many rows, converting a pandas frame to objects is faster than creating its Series.
MAX_OBJECT_ROWS = 8
# From this many rows, a frame library finds the distinct labels faster than a dict does.
MIN_NATIVE_FACTORIZE_ROWS = 1000


def as_table(X: Any) -> Table:
    """Return a narwhals frame, or an array in which each value has kept its type."""
    if isinstance(X, np.ndarray):
        if X.dtype.kind not in "OSUTMm":
            return as_numeric_array("X", X)
        if isinstance(X, np.ma.MaskedArray):
            if X.dtype.kind in "Mm":
                return X.filled(X.dtype.type("NaT", np.datetime_data(X.dtype)))
            return np.where(np.ma.getmaskarray(X), np.array(None), X.data.astype(object))
        return np.asarray(X)
    if isinstance(X, list | tuple):
        try:
            array = np.asarray(X)
        except ValueError as error:
            raise ValueError(f"X must have rows of equal length: {error}") from None
        # NumPy converts the numbers in a row to text or durations if the row has any.
        if array.dtype.kind in "biufM":
            return array
        return np.asarray([list(row) for row in X] if array.ndim == 2 else X, dtype=object)
    if is_into_dataframe(X):
        return nw.from_native(X, eager_only=True)
    if (pyarrow := get_pyarrow()) and isinstance(X, pyarrow.RecordBatch):
        return nw.from_native(pyarrow.Table.from_batches([X]), eager_only=True)
    if is_into_lazyframe(X):
        raise TypeError(f"X is a {type(X).__name__}, which is lazy. Collect it into a data frame.")
    # The shape check rejects a Series, whatever its dtype.
    return np.asarray(X) if len(getattr(X, "shape", ())) == 1 else as_numeric_array("X", X)


def get_columns(table: Table, *, keep_dtypes: bool) -> list[Any]:
    """Return the columns of a 2-D `table`, as narwhals series or NumPy vectors."""
    if not keep_dtypes and len(table) <= MAX_OBJECT_ROWS and is_pandas_table(table):
        table = nw.to_native(table).to_numpy(object)  # type: ignore[arg-type]
    return list(table.T if isinstance(table, np.ndarray) else table.iter_columns())


def is_pandas_table(table: Table) -> bool:
    return not isinstance(table, np.ndarray) and table.implementation.is_pandas()


def has_category_dtype(source: Any) -> bool:
    return isinstance(source.dtype, nw.Categorical | nw.Enum)


def read_column(
    table: Table, index: int, source: Any, *, as_labels: bool, time_zone: str | None = None
) -> Column:
    """Convert `source`, which is column `index` of `table`.

    Text always gives labels, and other values do if `as_labels`. Datetimes with a time zone are
    converted to `time_zone`, or else to the local time of their own.
    """
    try:
        if isinstance(source, np.ndarray):
            return _read_vector(source, as_labels, time_zone)
        return _read_series(source, as_labels, time_zone)
    except UnsupportedColumnError as error:
        raise TypeError(f"{format_column_label('X', table, index)} {error}") from None


def _read_vector(values: NDArray[Any], as_labels: bool, time_zone: str | None) -> Column:
    if values.dtype.kind in "OSUT":
        return _read_objects(values.tolist(), as_labels, time_zone)
    if not as_labels:
        return convert_array(values)
    distinct, indices = np.unique(values, return_inverse=True)
    labels = distinct if values.dtype.kind in "Mm" else distinct.tolist()
    return LabelColumn(list(map(to_level, labels)), indices)


def _read_objects(values: list[Any], as_labels: bool, time_zone: str | None) -> Column:
    return factorize_objects(values) if as_labels else convert_objects(values, time_zone)


def _read_series(series: nw.Series[Any], as_labels: bool, time_zone: str | None) -> Column:
    if len(series) >= MIN_NATIVE_FACTORIZE_ROWS:
        is_text = isinstance(series.dtype, nw.String)
        is_factorizable = is_text or has_category_dtype(series) or series.dtype.is_integer()
        if is_factorizable and (as_labels or is_text) and (column := _factorize_series(series)):
            return column
    if not as_labels:
        dtype = series.dtype
        if isinstance(dtype, nw.Datetime) and dtype.time_zone:
            return _read_zoned_datetimes(series, dtype.time_zone, time_zone)
        if (
            dtype.is_float()
            or dtype.is_integer()
            or dtype in (nw.Boolean, nw.Datetime, nw.Duration, nw.Date)
        ):
            if isinstance(dtype, nw.Int128 | nw.UInt128):
                series = series.cast(nw.Float64)
            return _read_vector(series.to_numpy(), False, time_zone)
    return _read_objects(series.to_list(), as_labels, time_zone)


def _factorize_series(series: nw.Series[Any]) -> LabelColumn | None:
    """Call the library's own factorization, for which narwhals has no method, if there is one."""
    native, library = series.to_native(), series.implementation
    # An object column may hold any type after the rows from which narwhals infers its dtype.
    if library.is_pandas() and native.dtype != object:
        indices, distinct = native.factorize()
        # The index of a null is -1.
        labels, indices = [None, *distinct.tolist()], indices + 1
    elif library.is_polars():
        distinct = native.unique()
        codes = np.arange(len(distinct))
        labels, indices = distinct.to_list(), native.replace_strict(distinct, codes).to_numpy()
    elif library.is_pyarrow():
        # Arrow cannot merge the dictionaries of chunks if they contain a null.
        values = native.cast(native.type.value_type) if has_category_dtype(series) else native
        encoded = values.dictionary_encode().combine_chunks()
        labels = [*encoded.dictionary.to_pylist(), None]
        indices = encoded.indices.cast("int64").fill_null(len(labels) - 1).to_numpy()
    else:
        return None
    return LabelColumn(list(map(to_level, labels)), indices)


def _read_zoned_datetimes(series: nw.Series[Any], own_zone: str, time_zone: str | None) -> Column:
    time_zone = time_zone or normalize_time_zone(own_zone)
    zone = parse_time_zone(time_zone)
    # Not every library accepts a fixed offset as a zone.
    if isinstance(zone, datetime.timezone):
        utc_values = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        values = utc_values + np.timedelta64(int(zone.utcoffset(None).total_seconds()), "s")
    else:
        local_series = series.dt.convert_time_zone(time_zone) if time_zone else series
        values = local_series.dt.replace_time_zone(None).to_numpy()
    return replace(convert_array(values), time_zone=time_zone)
