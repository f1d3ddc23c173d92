"""Prediction on Dask arrays, by applying a fitted estimator's in-memory method to each chunk."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.utils import funcname
from numpy.typing import NDArray

from mdnreg._data import validation
from mdnreg._data.dask import is_dask
from mdnreg._data.dask.chunking import (
    Task,
    align_chunks,
    as_sized_array,
    broadcast_lazy_weights,
    make_shape_placeholder,
)
from mdnreg._utils.arrays import as_numeric_array, compute_if_dask
from mdnreg._utils.limits import get_block_size

# `compute_row_parts` computes small chunks together, up to this many values.
PART_VALUES = 2**22


def map_rows(method: Callable[..., Any], estimator: Any, X: Any, *y: Any) -> Any:
    """Return the lazy result of the row-wise `method(estimator, X, *y)`.

    Invalid shapes and parameters raise now. Invalid values raise when their chunk is computed.
    """
    features = as_sized_array("X", X, count_rows=bool(y))
    n_rows = len(validation.check_columns(estimator, X, make_shape_placeholder(features)))
    targets = [as_sized_array("y", values) for values in y]
    for values in targets:
        validation.check_target_shape(make_shape_placeholder(values), n_rows)

    model = copy.copy(estimator)
    model.n_threads = 1
    # The feature names were checked above, and chunks have none.
    vars(model).pop("feature_names_in_", None)
    arrays = align_chunks(features, *targets)
    # A call on one row of zeros gives the result's dtype and trailing shape.
    zero_rows = [np.zeros((1, *array.shape[1:])) for array in arrays]
    empty_result = np.asarray(method(model, *zero_rows))[:0]
    # Index "i" runs over rows. Every other axis is a single chunk, and has its own index.
    indexed_arrays = []
    for array, subscripts in zip(arrays, ("ij", "ik", "il"), strict=False):
        indexed_arrays += [array, subscripts[: array.ndim]]
    new_axes = dict(zip("mn", empty_result.shape[1:], strict=False))
    return da.blockwise(
        Task(partial(_apply_to_chunks, method, model, empty_result)),
        "i" + "".join(new_axes),
        *indexed_arrays,
        new_axes=new_axes,
        concatenate=True,
        align_arrays=False,
        meta=empty_result,
        token=funcname(method).strip("_"),
    )


def count_rows(X: Any) -> int:
    """Return the length of `X`, computing any unknown chunk sizes."""
    return len(as_sized_array("X", X))


def _apply_to_chunks(
    method: Callable[..., Any], model: Any, empty_result: NDArray[Any], *chunks: Any
) -> NDArray[Any]:
    return np.asarray(method(model, *chunks)) if len(chunks[0]) else empty_result


def compute_dask_weighted_mean(values: Any, sample_weight: Any) -> float:
    """Like `validation.compute_weighted_mean`, for a Dask array of `values`."""
    weights = None
    if sample_weight is not None:
        values = as_sized_array("X", values)
        values, weights = align_chunks(values, broadcast_lazy_weights(sample_weight, len(values)))
        weights = weights.map_blocks(Task(_convert_weights), meta=np.empty(0))
    weighted_sum, weight_sum = compute_dask_sum_and_count(values, weights)
    return weighted_sum / weight_sum


def compute_dask_sum_and_count(values: Any, weights: Any = None) -> tuple[float, float]:
    """Compute the two sums of `validation.compute_weighted_sums` in one pass over the chunks."""
    weighted_sum, weight_sum = dask.compute(*validation.compute_weighted_sums(values, weights))
    if not weight_sum:
        raise ValueError("X has 0 sample(s) while a minimum of 1 is required.")
    return float(weighted_sum), float(weight_sum)


def _convert_weights(chunk: Any) -> NDArray[Any]:
    return as_numeric_array("sample_weight", chunk).astype(np.float64)


def compute_row_parts(X: Any, y: Any) -> Iterator[tuple[Any, Any]]:
    """Yield consecutive rows of the Dask array `X`, and of `y` unless it is None, in memory."""
    if y is not None:
        y = as_sized_array("y", y) if is_dask(y) else y
        validation.check_target_shape(make_shape_placeholder(y), len(X))
    max_rows = get_block_size(math.prod(X.shape[1:]), PART_VALUES, min_rows=max(X.chunks[0]))
    for start in range(0, len(X), max_rows):
        rows = slice(start, start + max_rows)
        # Slicing a frame by rows keeps its column names, which the caller checks.
        targets = None if y is None else getattr(y, "iloc", y)[rows]
        yield compute_if_dask(X[rows]), compute_if_dask(targets)


def load_into_memory(X: Any) -> Any:
    """Compute the Dask array `X`. Raise ValueError if it is larger than the memory."""
    return compute_if_dask(as_sized_array("X", X))
