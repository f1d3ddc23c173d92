"""A sample of a large dataset that spans the range of every column."""

from functools import partial

import numpy as np

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.dataset import Batch
from mdnreg._utils.types import Array, Mask


def add_extreme_rows(
    sample: Batch, dataset: ChunkedDataset, max_rows: int, rng: np.random.Generator
) -> Batch:
    """Append the rows of `dataset` that lie outside the range of `sample`, at their true weight.

    Without them, a margin with a bounded support could give some training rows a density of zero.
    """
    lows, highs = np.fmin.reduce(sample.X), np.fmax.reduce(sample.X)
    outside = dataset.filter_rows(partial(_is_outside_range, lows, highs))
    if not len(outside):
        return sample
    extremes = outside.sample_batch(max_rows, rng)
    fraction = outside.weight_sum / dataset.weight_sum
    extremes = extremes.scale_weights(fraction * sample.weight_sum / extremes.weight_sum)
    return Batch.concatenate([sample, extremes])


def _is_outside_range(lows: Array, highs: Array, chunk: Chunk, start: int) -> Mask:
    """Return, for each selected row of `chunk`, whether any value is outside its column's range."""
    X = chunk.to_batch().X
    is_inside = np.isnan(X) | ((lows <= X) & (highs >= X))
    return np.logical_not(is_inside.all(axis=1))
