"""Conversion of one call's arguments to Dask arrays whose chunks contain the same whole rows."""

import math
import uuid
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import funcname
from numpy.typing import NDArray

from mdnreg._data.dask import is_dask
from mdnreg._utils.arrays import as_float_array, as_numeric_array, broadcast_sample_weight
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import serial_blas

# A merged chunk has at most these rows and values, on which a task takes milliseconds or more.
MERGED_CHUNK_ROWS = 2**15
MERGED_CHUNK_VALUES = 2**20
# Merging copies the data, so the chunks must average at most this fraction of that length.
MAX_SHORT_CHUNK_FRACTION = 0.25


class Task:
    """Wraps a function so that it runs with one BLAS thread, and Dask does not traverse it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Dask derives task names from this attribute.
        self.__name__ = funcname(function).strip("_")

    @default_errstate
    def __call__(self, *arguments: Any) -> Any:
        with serial_blas:
            return self._function(*arguments)

    def __dask_tokenize__(self) -> str:
        # Hashing a model or its weights would often take longer than the task itself.
        return uuid.uuid4().hex


def as_sized_array(name: str, data: Any, *, count_rows: bool = True) -> Any:
    """Return `data` as a Dask or NumPy array of known shape. None is returned unchanged.

    If `count_rows` is False, the length may remain unknown, which avoids a pass over the data.
    """
    if not is_dask(data):
        return None if data is None else as_numeric_array(name, data)
    if not isinstance(data, da.Array):
        raise TypeError(
            f"{name} is a Dask {type(data).__name__}, and only Dask arrays are supported. "
            f"Pass {name}.to_dask_array(lengths=True)."
        )
    # The dtype is validated now. Objects and strings are validated when their chunk is computed.
    if data.dtype.kind not in "OSU":
        as_float_array(name, np.empty(0, data.dtype))
    if np.isnan(data.shape[0 if count_rows else 1 :]).any():
        return data.copy().compute_chunk_sizes()
    return data


def make_shape_placeholder(array: Any) -> Any:
    """Return a zero-stride NumPy array with a Dask array's shape, for use in shape checks.

    Any other `array` is returned unchanged.
    """
    if not is_dask(array):
        return array
    return np.broadcast_to(1.0, [1 if np.isnan(size) else size for size in array.shape])


def broadcast_lazy_weights(sample_weight: Any, n_rows: int) -> Any:
    """Like `broadcast_sample_weight`, but a Dask array remains lazy."""
    weights = as_sized_array("sample_weight", sample_weight)
    numpy_weights = broadcast_sample_weight(make_shape_placeholder(weights), n_rows)
    return da.broadcast_to(weights, (n_rows,)) if is_dask(weights) else numpy_weights


def align_chunks(*arrays: Any) -> list[da.Array]:
    """Give arrays of equal length the row chunks of the first Dask array among them.

    Short chunks are merged, since the overhead of their tasks would exceed the work.
    """
    chunk_lengths = next(array.chunks[0] for array in arrays if is_dask(array))
    n_columns = sum(math.prod(array.shape[1:]) for array in arrays)
    max_rows = get_block_size(n_columns, MERGED_CHUNK_VALUES, max_rows=MERGED_CHUNK_ROWS)
    # The mean of unknown lengths is NaN, and such chunks stay as they are.
    if np.mean(chunk_lengths) <= MAX_SHORT_CHUNK_FRACTION * max_rows:
        chunk_lengths = _merge_lengths(chunk_lengths, max_rows)
    return [_rechunk_rows(array, chunk_lengths) for array in arrays]


def _merge_lengths(lengths: tuple[int, ...], max_rows: int) -> tuple[int, ...]:
    """Sum consecutive `lengths` as far as `max_rows` allows."""
    merged = [lengths[0]]
    for length in lengths[1:]:
        if merged[-1] + length <= max_rows:
            merged[-1] += length
        else:
            merged.append(length)
    return tuple(merged)


def _rechunk_rows(array: Any, chunk_lengths: tuple[int, ...]) -> da.Array:
    chunks = (chunk_lengths, *((size,) for size in array.shape[1:]))
    if is_dask(array):
        return array.rechunk(chunks, method="tasks")
    if not array.size or not any(array.strides):
        return da.full(array.shape, next(array.flat, 0), chunks=chunks)
    return _persist_views(array, chunks)


def _persist_views(array: NDArray[Any], chunks: tuple[tuple[int, ...], ...]) -> da.Array:
    """Like `da.from_array`, but makes no copy, and sends the data to a cluster only once."""
    name, bounds = f"array-{uuid.uuid4().hex}", pairwise(np.cumsum([0, *chunks[0]]))
    views = {
        (name, index, 0)[: array.ndim + 1]: array[start:stop]
        for index, (start, stop) in enumerate(bounds)
    }
    return da.Array(views, name, chunks, array.dtype).persist()
