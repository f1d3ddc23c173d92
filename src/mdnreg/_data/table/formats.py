"""How a table was stored: its library and dtypes, described by values that a model file can hold.

Each library has one function that describes a dtype, and one that builds a column of that dtype.
"""

import datetime
from dataclasses import dataclass
from decimal import Decimal
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from mdnreg._data.table.columns import Level, is_null, parse_time_zone
from mdnreg._data.table.readers import Table, get_columns
from mdnreg._utils.types import Mask

LIBRARIES = "numpy", "pandas", "polars", "pyarrow"


@dataclass(frozen=True)
class ColumnFormat:
    """A dtype's name and arguments in its library. An empty name stands for the default dtype.

    `categories` are those of a dtype that lists them. `first_identifier` is set for a column of
    identifiers: no training row has that number or a higher one.
    """

    dtype: str = ""
    arguments: tuple[Level | None, ...] = ()
    categories: tuple[Any, ...] = ()
    first_identifier: Level | None = None

    @property
    def is_ordered(self) -> bool:
        """Whether the order of `categories` is that of the values."""
        return self.dtype == "Enum" or (self.dtype == "category" and self.arguments[0] is True)


@dataclass(frozen=True)
class TableFormat:
    library: str
    columns: tuple[ColumnFormat, ...]

    @classmethod
    def from_column_count(cls, n_columns: int, library: str = "numpy") -> TableFormat:
        """Return the format in which every column has its default dtype."""
        return cls(library, (ColumnFormat(),) * n_columns)

    @classmethod
    def from_table(cls, table: Table) -> TableFormat:
        library = get_library(table)
        if library == "numpy":
            is_object = not isinstance(table, np.ndarray) or table.dtype.kind in "OSUT"
            return cls(library, (ColumnFormat("object" if is_object else ""),) * table.shape[1])
        columns = get_columns(table, keep_dtypes=True)
        return cls(library, tuple(describe_dtype(library, column) for column in columns))


def get_library(table: Table) -> str:
    """Return the entry of LIBRARIES that stores `table`, or "numpy" if there is none."""
    name = "numpy" if isinstance(table, np.ndarray) else table.implementation.value
    return name if name in LIBRARIES else "numpy"


def describe_dtype(library: str, column: nw.Series[Any]) -> ColumnFormat:
    native = column.to_native()
    if library == "pandas":
        return _describe_pandas_dtype(native)
    if library == "polars":
        return _describe_polars_dtype(native.dtype)
    return _describe_arrow_type(native.type)


def build_column(library: str, values: NDArray[Any], is_missing: Mask, form: ColumnFormat) -> Any:
    """Return a native column. `values` are in UTC if the dtype has a time zone."""
    build = {"pandas": _build_pandas, "polars": _build_polars, "pyarrow": _build_arrow}[library]
    return build(import_module(library), values, is_missing, form)


def _describe_pandas_dtype(series: Any) -> ColumnFormat:
    dtype = series.dtype
    if dtype == "category":
        arguments = bool(dtype.ordered), str(dtype.categories.dtype)
        return ColumnFormat("category", arguments, tuple(dtype.categories))
    if hasattr(dtype, "pyarrow_dtype"):
        arrow = _describe_arrow_type(dtype.pyarrow_dtype)
        return ColumnFormat("arrow", (arrow.dtype, *arrow.arguments))
    if getattr(dtype, "tz", None):
        return ColumnFormat("zoned", (dtype.unit,))
    if dtype == "object":
        element = next((value for value in series if not is_null(value)), None)
        names = {datetime.date: "date", Decimal: "decimal", int: "int"}
        return ColumnFormat("object", (names.get(type(element)),))
    return ColumnFormat(f"string[{dtype.storage}]" if str(dtype) == "string" else str(dtype))


def _build_pandas(pandas: Any, values: NDArray[Any], is_missing: Mask, form: ColumnFormat) -> Any:
    if form.dtype == "arrow":
        arrow_form = ColumnFormat(str(form.arguments[0]), form.arguments[1:])
        array = build_column("pyarrow", values, is_missing, arrow_form)
        return pandas.Series(array, dtype=pandas.ArrowDtype(array.type))
    series, dtype = (
        pandas.Series(values, dtype=object if values.dtype == object else None),
        form.dtype,
    )
    if dtype == "category":
        return _build_pandas_category(pandas, series, form)
    if dtype == "zoned":
        zone = parse_time_zone(str(form.arguments[1])) or datetime.UTC
        return series.dt.as_unit(form.arguments[0]).dt.tz_localize("UTC").dt.tz_convert(zone)
    if dtype == "object":
        if form.arguments == ("date",) and values.dtype.kind == "M":
            series = series.dt.date
        elif form.arguments == ("decimal",):
            series = series.map(lambda value: Decimal(str(value)), na_action="ignore")
        return series.astype(object).mask(is_missing, None)
    if not dtype:
        series = series.infer_objects()
    elif dtype.startswith("period"):
        series = series.astype("M8[us]").dt.to_period(pandas.api.types.pandas_dtype(dtype).freq)
    elif values.dtype == object and is_missing.any() and dtype.startswith(("int", "uint", "bool")):
        return series.convert_dtypes()
    else:
        series = series.astype(dtype)
    if not is_missing.any():
        return series
    return (series.convert_dtypes() if series.dtype.kind in "biu" else series).mask(is_missing)


def _build_pandas_category(pandas: Any, series: Any, form: ColumnFormat) -> Any:
    """`series` holds entries of `form.categories`, which lists every value."""
    is_ordered, categories_dtype = form.arguments
    categories = pandas.Index(form.categories, dtype=object, tupleize_cols=False)
    codes = categories.get_indexer(series)
    try:
        converted = categories.astype(categories_dtype)
    except TypeError, ValueError:
        # A model file holds intervals as text, and an unseen level may have another type.
        converted = categories
    categories = converted if converted.is_unique else categories
    return pandas.Series(pandas.Categorical.from_codes(codes, categories, ordered=is_ordered))


def _describe_polars_dtype(dtype: Any) -> ColumnFormat:
    name = dtype.base_type().__name__
    attributes = "time_unit", "time_zone", "precision", "scale"
    arguments = tuple(getattr(dtype, key) for key in attributes if hasattr(dtype, key))
    return ColumnFormat(name, arguments, tuple(dtype.categories) if name == "Enum" else ())


def _build_polars(polars: Any, values: NDArray[Any], is_missing: Mask, form: ColumnFormat) -> Any:
    series = polars.Series(values.tolist() if values.dtype == object else values, strict=False)
    series = series.scatter(np.flatnonzero(is_missing), None) if is_missing.any() else series
    if not form.dtype or form.dtype == "Object":
        return series
    dtype = getattr(polars, form.dtype, None)
    if not (isinstance(dtype, type) and issubclass(dtype, polars.DataType)):
        raise ValueError(f"{form.dtype!r:.60} is not a polars dtype.")
    if form.dtype in ("Enum", "Categorical"):
        series = series.cast(polars.String)
    elif series.dtype == polars.String and form.dtype in ("Date", "Datetime"):
        series = series.str.to_datetime()
    arguments = [list(map(str, form.categories))] if form.dtype == "Enum" else form.arguments
    return series.cast(dtype(*arguments))


def _describe_arrow_type(dtype: Any) -> ColumnFormat:
    if hasattr(dtype, "index_type"):
        arguments = str(dtype.index_type), str(dtype.value_type), dtype.ordered
        return ColumnFormat("dictionary", arguments)
    if hasattr(dtype, "tz"):
        return ColumnFormat("timestamp", (dtype.unit, dtype.tz))
    if hasattr(dtype, "precision"):
        return ColumnFormat("decimal", (dtype.precision, dtype.scale))
    return ColumnFormat(str(dtype))


def _build_arrow(pyarrow: Any, values: NDArray[Any], is_missing: Mask, form: ColumnFormat) -> Any:
    array = pyarrow.array(values, mask=is_missing)
    match form.dtype, form.arguments:
        case "", _:
            return array
        case "dictionary", (index_type, value_type, is_ordered):
            encoded = array.cast(value_type).dictionary_encode()
            indices = encoded.indices
            if len(encoded.dictionary) <= np.iinfo(str(index_type)).max:
                indices = indices.cast(index_type)
            return pyarrow.DictionaryArray.from_arrays(
                indices, encoded.dictionary, ordered=is_ordered
            )
        case "timestamp", _:
            return array.cast("timestamp[us]").cast(pyarrow.timestamp(*form.arguments), safe=False)
        case "decimal", _:
            return array.cast("float64").cast(pyarrow.decimal128(*form.arguments), safe=False)
    if form.dtype.startswith("date"):
        array = array.cast("timestamp[us]")
    return array.cast(form.dtype, safe=False)
