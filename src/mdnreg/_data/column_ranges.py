"""Validation of training data of any length, through the extreme values of each chunk."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdnreg._data import validation
from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.column_statistics import wrap_angles
from mdnreg._data.dask import is_dask
from mdnreg._utils import arrays
from mdnreg._utils.types import Array
lazy from mdnreg._data.dask.dataset import DaskDataset


class ColumnRanges(NamedTuple):
    """Each column's extreme values, which pass or fail a check exactly when the full data would.

    `stored_X`, `stored_y` and `sample_weight` cover every row. `X` and `y` cover the rows with
    positive weight, and the angles in `y` are wrapped.
    """

    stored_X: Array
    stored_y: Array
    sample_weight: Array
    X: Array
    y: Array


def make_training_dataset(estimator: Any, X: Any, y: Any, sample_weight: Any) -> ChunkedDataset:
    """Wrap the arguments of `fit` without copying, check their shapes, and record the columns."""
    if is_dask(X) or is_dask(y) or is_dask(sample_weight):
        return DaskDataset.from_fit_arguments(estimator, X, y, sample_weight)
    features = validation.check_columns(estimator, X, arrays.as_numeric_array("X", X), reset=True)
    n_rows = len(features)
    targets = np.empty((n_rows, 0))
    if estimator.__sklearn_tags__().target_tags.required:
        targets = validation.check_target_shape(y, n_rows)
    weights = arrays.broadcast_sample_weight(sample_weight, n_rows)
    return ChunkedDataset.from_arrays(features, targets, weights)


def validate_training_data(
    dataset: ChunkedDataset, X: Any, y: Any, periods: list[float | None]
) -> ColumnRanges:
    """Raise ValueError for an invalid value. `X` and `y` only supply column names for errors."""
    chunk_ranges = dataset.map_chunks(partial(_compute_chunk_ranges, periods=periods))
    ranges = ColumnRanges(*map(np.concatenate, zip(*chunk_ranges, strict=True)))
    arrays.find_columns_with_missing("X", X, ranges.stored_X)
    if not arrays.is_valid_weight(ranges.sample_weight).all():
        # The extremes do not record row indices, so a second pass locates the weight.
        index = 0
        for n_valid, invalid_weight in dataset.map_chunks(_find_invalid_weight):
            index += n_valid
            if invalid_weight is not None:
                raise arrays.make_invalid_weight_error(index, invalid_weight)
    arrays.require_valid_sample_weight(ranges.sample_weight)
    arrays.require_finite("y", y, ranges.stored_y)
    return ranges


def _find_invalid_weight(chunk: Chunk) -> tuple[int, float | None]:
    """Return the first invalid weight's index and value, or the stored row count and None."""
    is_valid = arrays.is_valid_weight(chunk.sample_weight)
    if is_valid.all():
        return len(is_valid), None
    index = int(is_valid.argmin())
    return index, float(chunk.sample_weight[index])


def _compute_chunk_ranges(chunk: Chunk, periods: list[float | None]) -> ColumnRanges:
    stored_X, stored_y = _compute_extremes(chunk.X), _compute_extremes(chunk.y)
    X, y = stored_X, stored_y
    if not chunk.mask.all() or any(periods):
        batch = chunk.to_batch()
        with np.errstate(invalid="ignore"):
            X, y = _compute_extremes(batch.X), _compute_extremes(wrap_angles(batch.y, periods))
    return ColumnRanges(stored_X, stored_y, _compute_extremes(chunk.sample_weight[:, None]), X, y)


def _compute_extremes(values: NDArray[Any]) -> Array:
    """Return three rows: each column's minimum, its maximum, and NaN if it contains any."""
    if not len(values):
        return np.empty(values.shape)
    columns = np.ascontiguousarray(values.T, np.float64)
    return np.array([ufunc.reduce(columns, axis=1) for ufunc in (np.fmin, np.fmax, np.minimum)])
