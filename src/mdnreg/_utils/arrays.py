"""Conversion of array-likes to float64, with errors that name the argument and the column.

scikit-learn's `check_array` is not used. It takes longer than a small prediction, and it replaces
the process's warning filters, which is not thread-safe.

In each function, `name` is the argument's name and `data` is the object that the user passed.
"""

import datetime
import math
from collections import Counter
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.limits import require_memory
from mdnreg._utils.types import Array, Mask

# Column labels, as types that a model file can store.
type Labels = tuple[int | float | str, ...]

# `float()` accepts some values of these types, but none is a real-valued measurement.
NON_REAL_TYPES = (
    str,
    bytes,
    complex,
    datetime.date,
    datetime.timedelta,
    np.datetime64,
    np.timedelta64,
)
# Up to this array size, Python's `sum` takes less time than the overhead of a NumPy reduction.
MAX_PYTHON_SUM_SIZE = 256
# `compute_observed_range` reads this many rows first, which avoids a full pass on most columns.
RANGE_PREFIX_ROWS = 64
# The smallest sample from which a density is estimated.
MIN_ROWS = 3
# Above this sum, adding a weight of 1 no longer changes a float64.
MAX_WEIGHT_SUM = 1e16


def get_column_names(data: Any) -> list[Any]:
    """Return the column labels of a data frame, or an empty list for any other container."""
    # The `columns` of an Arrow table are its arrays.
    if hasattr(type(data), "column_names"):
        return list(data.column_names)
    return list(getattr(data, "columns", ()))


def normalize_labels(labels: Iterable[Any]) -> Labels:
    """Return integers and finite floats as Python numbers, and any other label as its text."""
    return tuple(map(_normalize_label, labels))


def _normalize_label(label: Any) -> int | float | str:
    if isinstance(label, Integral):
        return int(label)
    return float(label) if isinstance(label, float) and math.isfinite(label) else str(label)


def require_column_order(name: str, labels: Labels, expected: Labels) -> None:
    """Raise ValueError if `labels` permute `expected`, or have one of its names at another index.

    Other differences are accepted, since a frame that was made from an array has the labels 0, 1...
    """
    if labels == expected:
        return
    has_moved_name = any(
        isinstance(label, str) and label != expected_label and label in expected
        for label, expected_label in zip(labels, expected, strict=False)
    )
    if has_moved_name or Counter(labels) == Counter(expected):
        raise ValueError(
            f"{name} has the columns {list(labels)}, but training had the order {list(expected)}."
        )


def format_column_label(name: str, data: Any, column: int) -> str:
    """Return the text by which an error message refers to a column of `data`."""
    if column_names := get_column_names(data):
        return f"{name} column {column_names[column]!r}"
    array = data if hasattr(data, "ndim") else np.asarray(data)
    return f"{name} column {column}" if array.ndim == 2 else name


def compute_if_dask(data: Any) -> Any:
    """Compute a Dask array, and keep any mask of its chunks, which `np.asarray` would discard."""
    if not isinstance(getattr(data, "_meta", None), np.ndarray):
        return data
    # The chunks and their concatenation exist at the same time. An unknown size is NaN, and passes.
    operation = f"Collecting a Dask array of shape {data.shape}"
    require_memory(2 * data.nbytes, operation, "Process fewer rows at a time, with map_blocks.")
    return data.compute()


def as_float_array(name: str, data: Any) -> Array:
    """Convert `data` to float64, copying only if necessary. Missing values become NaN."""
    if type(data) is np.ndarray and data.dtype == np.float64 and data.flags.aligned:
        return data
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is sparse, which is not supported. Pass {name}.toarray().")
    data = compute_if_dask(data)
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.nan, as_float_array(name, data.data))
    if hasattr(data, "columns") and hasattr(data, "dtypes"):
        dtypes = list(data.dtypes)
        # polars would silently cast a temporal column to the dtype of the other columns.
        for column, dtype in enumerate(dtypes):
            if str(dtype).lower().startswith(("date", "time", "duration")):
                raise _make_non_real_error(format_column_label(name, data, column), dtype)
    else:
        dtypes = [getattr(data, "dtype", None)]
    if hasattr(data, "iloc") and all(dtype.kind in "biuf" for dtype in dtypes):
        # Mixed and nullable pandas columns would otherwise be converted to dtype object.
        data = data.to_numpy(np.float64, na_value=np.nan)
    elif hasattr(data, "iloc") and any(dtype == "category" for dtype in dtypes):
        # pandas would cast the NaN in a category of integers to an integer.
        data = data.astype(object)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind in "OSU":
        array = _convert_objects(name, data)
    if array.dtype.kind == "c":
        raise ValueError(f"{name} must be an array of real numbers. Complex data not supported.")
    if array.dtype.kind not in "biuf":
        raise _make_non_real_error(name, array.dtype)
    return array.astype(np.float64, copy=not array.flags.aligned)


def as_numeric_array(name: str, data: Any) -> NDArray[Any]:
    """Like `as_float_array`, but a numeric NumPy array keeps its dtype.

    The caller converts it block by block, so a large array is never copied whole.
    """
    if type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biuf" and data.itemsize <= 8:
        return np.asarray(data)
    return as_float_array(name, data)


def _convert_objects(name: str, data: Any) -> Array:
    """Convert an array of Python objects to float64, rejecting any of `NON_REAL_TYPES`."""
    elements = np.asarray(data, dtype=object)
    if hasattr(data, "iloc"):
        elements = np.where(data.isna(), np.nan, elements)
    element_types = set(map(type, elements.flat))
    if any(issubclass(element_type, NON_REAL_TYPES) for element_type in element_types):
        index, element = next(
            pair for pair in np.ndenumerate(elements) if isinstance(pair[1], NON_REAL_TYPES)
        )
        label = format_column_label(name, data, index[-1]) if index else name
        raise _make_non_real_error(label, repr(element))
    try:
        return elements.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None


def _make_non_real_error(label: str, actual: object) -> TypeError:
    return TypeError(f"{label} must be an array of real numbers, but holds {actual}.")


def find_columns_with_missing(name: str, data: Any, values: Array) -> list[int]:
    """Return the indices of the columns of (n, d) `values` that contain NaN.

    Raise ValueError if a column contains infinity.
    """
    # A finite sum proves a column finite, without allocating a mask as large as the data.
    if values.size <= MAX_PYTHON_SUM_SIZE and math.isfinite(sum(values.ravel().tolist())):
        return []
    with np.errstate(all="ignore"):
        candidates = np.flatnonzero(~np.isfinite(np.einsum("ij->j", values))).tolist()
    for column in candidates:
        if np.isinf(values[:, column]).any():
            raise ValueError(f"{format_column_label(name, data, column)} contains infinity.")
    return [column for column in candidates if np.isnan(values[:, column]).any()]


def require_finite(name: str, data: Any, values: Array) -> None:
    """Raise ValueError if (n, d) `values` contains NaN or infinity."""
    if columns := find_columns_with_missing(name, data, values):
        raise ValueError(f"{format_column_label(name, data, columns[0])} contains NaN.")


def compute_observed_range(column: Array, threshold: float) -> float:
    """Return max - min of the non-NaN values in `column`.

    If the range of the first `RANGE_PREFIX_ROWS` values exceeds `threshold`, return that instead.
    """
    for values in column[:RANGE_PREFIX_ROWS], column:
        minimum = np.fmin.reduce(values, initial=np.inf)
        maximum = np.fmax.reduce(values, initial=-np.inf)
        if (value_range := float(maximum) - float(minimum)) > threshold:
            break
    return value_range


def require_variation(name: str, data: Any, values: Array) -> None:
    """Raise ValueError unless every column of (n, d) `values` has two distinct non-NaN values."""
    for column, column_values in enumerate(values.T):
        if not compute_observed_range(column_values, 0.0) > 0:
            state = "empty" if np.isnan(column_values).all() else "constant"
            raise ValueError(
                f"{format_column_label(name, data, column)} is {state}, so it has no density."
            )


def require_scale_in_range(label: str, scale: float, max_scale: float) -> None:
    """Raise ValueError unless 1 / `max_scale` < `scale` < `max_scale`."""
    if not 1 / max_scale < scale < max_scale:
        raise ValueError(
            f"{label} has a spread of {scale:.3g}, which is "
            f"outside {1 / max_scale:g} to {max_scale:g}. Rescale it."
        )


def broadcast_sample_weight(sample_weight: Any, n_rows: int) -> NDArray[Any]:
    """Return a view of `sample_weight` with shape (n_rows,). Its values are not checked."""
    weights = (
        np.float64(1) if sample_weight is None else as_numeric_array("sample_weight", sample_weight)
    )
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows.")
    return np.broadcast_to(weights, n_rows)


def is_valid_weight(sample_weight: NDArray[Any]) -> Mask:
    """Return a mask of the weights that are finite and non-negative."""
    return np.isfinite(sample_weight) & (sample_weight >= 0)


def make_invalid_weight_error(index: int, weight: float) -> ValueError:
    return ValueError(
        f"sample_weight must be finite and non-negative; got sample_weight[{index}]={weight:g}."
    )


def require_valid_sample_weight(sample_weight: NDArray[Any]) -> None:
    """Raise ValueError unless the weights are finite, non-negative and not all zero."""
    is_valid = is_valid_weight(sample_weight)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise make_invalid_weight_error(index, float(sample_weight[index]))
    if not sample_weight.any():
        raise ValueError("sample_weight is all zero.")


def as_sample_weight(sample_weight: Any, n_rows: int) -> Array:
    """Return validated weights as a new (n_rows,) array. None gives every row a weight of 1."""
    if sample_weight is None:
        return np.ones(n_rows)
    weights = broadcast_sample_weight(sample_weight, n_rows)
    require_valid_sample_weight(weights)
    return weights.astype(np.float64)


def require_enough_rows(name: str, n_rows: int) -> None:
    """Raise ValueError if `n_rows`, the number of rows of positive weight, is too small."""
    if n_rows < MIN_ROWS:
        raise ValueError(f"{name} has {n_rows} sample(s); a density needs {MIN_ROWS}.")


def require_frequency_sum(weight_sum: float) -> None:
    """Raise ValueError unless `weight_sum` is a plausible row count."""
    if not MIN_ROWS <= weight_sum <= MAX_WEIGHT_SUM:
        raise ValueError(
            f'sample_weight sums to {weight_sum:.3g}, and weight_type="frequency" needs a sum of '
            f'{MIN_ROWS} to {MAX_WEIGHT_SUM:g}. Use weight_type="relative" if they are not counts.'
        )
