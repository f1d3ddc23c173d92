"""The design effects of groups and of the row order on the density of all columns of a dataset."""

from functools import partial

import numpy as np

from mdnreg._data import design_effect
from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.dataset import Batch
from mdnreg._utils.types import Array, Indices, Mask

# Rows with the correlation r have the correlation r**k in a polynomial of degree k. The shape of a
# density depends on such terms, so it has more evidence than the mean.
CORRELATION_POWER = 2
# Correlations are estimated from at most this many rows, and this many values.
MAX_CORRELATION_ROWS = 50_000
MAX_CORRELATION_VALUES = 2**19
# Large data are sampled in runs of this many rows, after ordering them by group.
GROUP_RUN_ROWS = 256
# Dependence is tested on this many rows, by whether a value is closer to the next one than to the
# one at this lag. A longer lag would also detect the ends of a few clusters.
MAX_TEST_ROWS = 4096
TEST_LAG = 3
# The serial design effect is raised to this power. Slow cycles dominate it, but the fine structure
# of a density decorrelates within a few rows. With whole months or years of sea states held out,
# 0.2 to 0.3 predicts best, and 1 loses up to 0.6 nats.
SERIAL_EXPONENT = 0.25


def apply_design_effects(dataset: ChunkedDataset, groups: Indices | None) -> ChunkedDataset:
    """Divide the weights by the design effects of `groups`, a code for each row, and of order."""
    max_rows = min(MAX_CORRELATION_ROWS, MAX_CORRELATION_VALUES // dataset.n_features + 1)
    if groups is not None:
        dataset = dataset.temper(1 / _estimate_group_effects(dataset, groups, max_rows), "groups")
    head = Batch.concatenate(dataset.map_chunks(partial(_take_head, max_rows), dataset.row_starts))
    # Consecutive groups are also serial dependence, which must not count twice.
    effect = estimate_serial_effect(head.X.T) / dataset.design_effects["groups"]
    return dataset.temper(1 / effect, "row order") if effect > 1 else dataset


def _take_head(max_rows: int, chunk: Chunk, start: int) -> Batch:
    """Return the rows of `chunk` that are among the dataset's first `max_rows`."""
    row_count = len(chunk)
    return chunk.to_batch(None if start + row_count <= max_rows else np.arange(max_rows - start))


def _estimate_group_effects(dataset: ChunkedDataset, groups: Indices, max_rows: int) -> Array:
    """Return each row's design effect."""
    stride = -(-len(groups) // max_rows)
    is_sampled = np.empty(len(groups), bool)
    is_sampled[groups.argsort(kind="stable")] = (
        np.arange(len(groups)) // GROUP_RUN_ROWS % stride == 0
    )
    indices = map(np.flatnonzero, np.split(is_sampled, dataset.row_starts[1:]))
    values = Batch.concatenate(dataset.map_chunks(Chunk.to_batch, list(indices))).X.T
    correlations, n_pairs = design_effect.compute_intraclass_correlations(
        values, groups[is_sampled]
    )
    if not design_effect.is_significant(correlations.max(), n_pairs):
        return np.ones(len(groups))
    correlation = float(np.mean(correlations**CORRELATION_POWER))
    return design_effect.compute_group_design_effects(groups, correlation)


def estimate_serial_effect(values: Array) -> float:
    """Return the design effect of the order of the n rows in (d, n) `values`."""
    if not _find_dependent_columns(values).any():
        return 1.0
    values = values[:, :MAX_CORRELATION_ROWS]
    # The expansion of a table of counts has runs of equal rows.
    differs = (values[:, 1:] != values[:, :-1]) & ~np.isnan(values[:, 1:])
    is_varying = differs.any(axis=1)
    values = values[is_varying][:, np.r_[True, differs.any(axis=0)]]
    # An order that a column determines contains no further information.
    if design_effect.find_sorted(values).any() or not _find_dependent_columns(values).any():
        return 1.0
    effects = [
        design_effect.compute_serial_design_effect(np.maximum(row, 0) ** CORRELATION_POWER)
        for row in design_effect.compute_autocorrelations(values)
    ]
    # The harmonic mean protects independent columns from a single dependent one.
    return float(np.mean(np.reciprocal(effects)) ** -SERIAL_EXPONENT)


def _find_dependent_columns(values: Array) -> Mask:
    """Apply a sign test, in which rows that are exchangeable with their neighbors score 0.

    Rows that are sorted by a cluster label or any other hidden variable are exchangeable in this
    sense, although their autocorrelation is high.
    """
    halves = 0.5 * values[:, :MAX_TEST_ROWS]
    if halves.shape[1] <= TEST_LAG:
        return np.zeros(len(values), bool)
    first = halves[:, :-TEST_LAG]
    near, far = np.abs(halves[:, 1 : 1 - TEST_LAG] - first), np.abs(halves[:, TEST_LAG:] - first)
    closer, farther = (near < far).sum(axis=1), (near > far).sum(axis=1)
    return closer - farther > design_effect.MIN_CORRELATION_DEVIATION * np.sqrt(closer + farther)
