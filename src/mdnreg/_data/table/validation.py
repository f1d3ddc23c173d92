"""Validation of the table that an estimator receives, in `fit` and in prediction."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_series
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.dask import is_dask
from mdnreg._data.table.columns import to_level
from mdnreg._data.table.readers import Table, as_table
from mdnreg._data.table.schema import TableSchema, encode_table, infer_table_schema
from mdnreg._data.validation import check_columns, check_feature_shape
from mdnreg._utils import arrays
from mdnreg._utils.checks import broadcast_to_columns, check_number
from mdnreg._utils.types import Array, Mask
lazy from mdnreg._data.dask.chunking import as_sized_array

# A column is nearly complete if its missing values are fewer than this, which is too few to learn
# their effect from, and are at most this fraction of the rows.
MIN_EXPECTED_MISSING_COUNT = 10
MAX_RARE_MISSING_FRACTION = 0.02
# A warning is attributed to the first caller outside this package and NumPy, whose `errstate` wraps
# the public methods.
INTERNAL_DIRECTORIES = f"{Path(__file__).parents[2]}{os.sep}", f"{Path(np.__file__).parent}{os.sep}"
DASK_REMEDY = "Pass a data frame or an array that is in memory, such as X.compute()."


def encode_training_table(
    X: Any, categorical_features: Any, sample_weight: Any
) -> tuple[Any, TableSchema]:
    """Return the encoding of a `Table` or Dask array, and a schema that ignores zero weights."""
    if is_dask(X):
        shape = as_sized_array("X", X, count_rows=False).shape
        n_columns = shape[1] if len(shape) == 2 else 0
        is_categorical = check_categorical_features(categorical_features, n_columns, [])
        if is_categorical is not None and is_categorical.any():
            raise TypeError(f"categorical_features does not support a Dask array X. {DASK_REMEDY}")
        return X, TableSchema.from_column_count(n_columns)
    n_rows, n_columns = check_feature_shape(X.shape)
    is_categorical = check_categorical_features(
        categorical_features, n_columns, arrays.get_column_names(X)
    )
    is_active = np.asarray(arrays.broadcast_sample_weight(sample_weight, n_rows) > 0)
    schema = infer_table_schema(X, is_categorical, is_active)
    return encode_table(X, schema), schema


def check_categorical_features(value: Any, n_columns: int, column_names: list[Any]) -> Mask | None:
    """Return a mask of the categorical columns, or None for "from_dtype"."""
    name = "categorical_features"
    if isinstance(value, str) and value == "from_dtype":
        return None
    if is_pandas_series(value) and value.dtype.kind == "b":
        value = value.to_dict()
    if isinstance(value, Mapping):
        value = broadcast_to_columns(name, value, n_columns, column_names, False)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Iterator)
    entries = list(value) if is_collection and getattr(value, "ndim", 1) == 1 else [None]
    if value is None or not entries:
        return np.zeros(n_columns, bool)
    if all(isinstance(entry, bool | np.bool_) for entry in entries):
        return np.array(broadcast_to_columns(name, entries, n_columns))
    if all(isinstance(entry, str) for entry in entries):
        flags = dict.fromkeys(entries, True)
        return np.array(broadcast_to_columns(name, flags, n_columns, column_names, False))
    if all(isinstance(entry, Integral) for entry in entries):
        indices = [check_number(name, entry, 0, integer=True, high=n_columns) for entry in entries]
        return np.isin(np.arange(n_columns), indices)
    raise TypeError(
        f'{name} must be "from_dtype", None, or a list of column names, of column indices or of '
        f"one boolean per column; got {value!r}."
    )


def find_expected_missing(dataset: ChunkedDataset, columns_with_missing: list[int]) -> list[int]:
    """Return those of `columns_with_missing` that are not nearly complete."""
    if not columns_with_missing:
        return []
    counts = np.sum(dataset.map_chunks(_count_missing), axis=0)
    is_expected = (counts >= MIN_EXPECTED_MISSING_COUNT) | (
        counts > MAX_RARE_MISSING_FRACTION * dataset.weight_sum
    )
    return np.flatnonzero(is_expected).tolist()


def _count_missing(chunk: Chunk) -> Array:
    batch = chunk.to_batch()
    return batch.sample_weight @ np.isnan(batch.X)


def require_numeric_schema(estimator: Any) -> None:
    """Raise TypeError unless `estimator` can be applied to the chunks of a Dask array."""
    check_is_fitted(estimator)
    if not estimator._table_schema.is_numeric:
        raise TypeError(
            "X is a Dask array, which a model with categorical, date, time or duration features "
            f"does not support. {DASK_REMEDY}"
        )


def encode_prediction_table(estimator: Any, X: Any) -> NDArray[Any]:
    """Check `X` against the training table, and return its encoding in any real dtype.

    Warn once if it has unseen levels, or missing values in a column that was nearly complete.
    """
    schema: Any = getattr(estimator, "_table_schema", None)
    table: Table
    # The general path would add a few percent to the prediction of one row of an array.
    if (
        schema is not None
        and schema.is_numeric
        and type(X) is np.ndarray
        and X.dtype.kind in "biuf"
        and X.itemsize <= 8
        and X.ndim == 2
        and X.size
        and X.shape[1] == estimator.n_features_in_
        and not hasattr(estimator, "feature_names_in_")
    ):
        table = encoded = X
    else:
        table = as_table(X)
        check_columns(estimator, table, table)
        schema = estimator._table_schema
        encoded = encode_table(table, schema)
    findings = []
    for column in arrays.find_columns_with_missing("X", table, encoded):
        if column not in estimator._expected_missing:
            label = arrays.format_column_label("X", table, column)
            findings.append(f"{label} has missing values, but had few or none during fit.")
    if not schema.is_numeric:
        findings += describe_unseen_levels(table, schema, encoded)
    if findings:
        message = f"{' '.join(findings)} The densities of these rows are widened."
        warnings.warn(message, UserWarning, skip_file_prefixes=INTERNAL_DIRECTORIES)
    return encoded


def copy_for_encoded_input[Estimator](estimator: Estimator) -> Estimator:
    """Return a shallow copy that takes rows of `encode_prediction_table`, and does not warn."""
    result = copy.copy(estimator)
    state = vars(result)
    state.pop("feature_names_in_", None)
    state["_table_schema"] = TableSchema.from_column_count(state["n_features_in_"])
    state["_expected_missing"] = range(state["n_features_in_"])
    return result


def describe_unseen_levels(table: Table, schema: TableSchema, encoded: Array) -> list[str]:
    findings = []
    for column, feature in enumerate(schema.features):
        if feature.levels and (is_unseen := encoded[:, column] == len(feature.levels)).any():
            example = to_level(table.item(int(is_unseen.argmax()), column))
            findings.append(
                f"{arrays.format_column_label('X', table, column)} has levels that were not seen "
                f"during fit, such as {example!r:.80}."
            )
    return findings
