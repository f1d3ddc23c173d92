"""Rescaling of a dataset's weights, so that they sum to the number of independent rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdnreg._data.chunked_dataset import MIN_WEIGHT, Cause, Chunk, ChunkedDataset
from mdnreg._data.dataset import Batch
from mdnreg._data.excess_ties import (
    MIN_DISTINCT_VALUES,
    ExcessTies,
    find_excess_ties,
    has_no_small_counts,
    hash_rows,
    mix_bits,
)
from mdnreg._data.groups import factorize_labels
from mdnreg._utils import arrays
from mdnreg._utils.checks import check_choice
from mdnreg._utils.types import Array, Indices, Mask

WEIGHT_TYPES = ("auto", "relative", "frequency")
# Ties are tested on all rows up to both these sizes. A larger dataset is tested on a random sample
# of this many values or rows, whichever is more, and its duplicates are not merged.
MAX_TESTED_VALUES = 2**21
MAX_TESTED_ROWS = 250_000
SAMPLE_VALUES = 2**18
MIN_SAMPLE_ROWS = 2000
# A table of counts lists a row once, and has small counts. Integer weights are therefore relative
# if, among this many rows, this fraction repeat another and hardly any weight is small.
MIN_SURVEY_ROWS = 40
MIN_SURVEY_REPEATED_FRACTION = 0.02
# Integer weights with excess ties can be a table's counts only if this fraction of them are 1.
MIN_SINGLE_FRACTION = 0.1
# Relative weights that are worth fewer rows than this are concentrated on one row.
MIN_KISH_SIZE = 1.5


class _TieSample(NamedTuple):
    """The values and weights of a uniform random `fraction` of a dataset's rows."""

    values: Array
    weights: Array
    fraction: float


def rescale_weights(dataset: ChunkedDataset, weight_type: Any, name: str) -> ChunkedDataset:
    """Return `dataset` with weights that allow for relative weights and for duplicate rows.

    Duplicates are merged into their first copy. `name` is the data's name in errors.
    """
    check_choice("weight_type", weight_type, WEIGHT_TYPES)
    arrays.require_enough_rows(name, len(dataset))
    if weight_type == "frequency":
        arrays.require_frequency_sum(dataset.weight_sum)
        return dataset
    minima, maxima, integer_flags = zip(*dataset.map_chunks(_describe_weights), strict=True)
    is_unweighted = min(minima) == max(maxima) == 1
    if not is_unweighted:
        is_countable = all(integer_flags) and dataset.weight_sum <= arrays.MAX_WEIGHT_SUM
        if weight_type == "auto" and is_countable and (table := _read_count_table(dataset)):
            return table
        dataset = _scale_to_kish_size(dataset, max(maxima))
        if min(minima) == max(maxima):
            dataset.rows_per_weight = 1.0
    if not _has_repeats(dataset, with_targets=True):
        return dataset
    sample = _sample_rows(dataset, with_targets=True)
    ties = find_excess_ties(sample.values, np.ones(len(sample.values)), sample.fraction)
    if ties is None or ties.may_be_discrete:
        return dataset
    return _merge_duplicates(dataset, sample, ties, limits_counts=is_unweighted)


def find_repeated_features(dataset: ChunkedDataset) -> Indices | None:
    """Return a group code for each active row, if feature vectors recur in excess of chance."""
    if not _has_repeats(dataset, with_targets=False):
        return None
    values, weights, fraction = _sample_rows(dataset, with_targets=False)
    counts = weights if dataset.rows_per_weight else np.ones(len(weights))
    ties = find_excess_ties(values, np.maximum(np.rint(counts), 1), fraction)
    if ties is None:
        return None
    if np.count_nonzero(ties.is_tested & (np.bincount(ties.codes) > 1)) < MIN_DISTINCT_VALUES:
        return None
    keys = np.concatenate(dataset.map_chunks(partial(_hash_chunk, False, 1.0), dataset.row_starts))
    # The rows of a vector that ties by chance are each a group.
    is_single = np.isin(keys, hash_rows(values[ties.first_rows[~ties.is_tested]]))
    keys[is_single] = mix_bits(np.flatnonzero(is_single).astype(np.uint64))
    return factorize_labels(keys)


def _describe_weights(chunk: Chunk) -> tuple[float, float, bool]:
    """Return the minimum and maximum of the active weights, and whether all are integers."""
    weights = chunk.get_active_weights()
    is_integer = bool((weights == np.rint(weights)).all())
    return weights.min(initial=np.inf), weights.max(initial=0), is_integer


def _read_count_table(dataset: ChunkedDataset) -> ChunkedDataset | None:
    """Return the equivalent of the expanded rows, or None if the integer weights are relative."""
    values, weights, fraction = _sample_rows(dataset, with_targets=True)
    if (
        len(weights) >= MIN_SURVEY_ROWS
        and has_no_small_counts(weights)
        and len(np.unique(hash_rows(values))) <= (1 - MIN_SURVEY_REPEATED_FRACTION) * len(weights)
    ):
        return None
    ties = find_excess_ties(values, weights, fraction)
    if ties is None:
        return dataset
    if np.mean(weights == 1) < MIN_SINGLE_FRACTION:
        return None
    if ties.may_be_discrete:
        return dataset
    if not (weights[~ties.is_tested[ties.codes]] > ties.max_count).any():
        return None
    # This is a table of duplicated rows with a point mass, whose count Kish's size would discard.
    totals = np.bincount(ties.codes, weights)[ties.is_tested]
    table = dataset.temper(float(totals.sum() / (totals @ totals)), "duplicates")
    table.rows_per_weight = 1.0
    return table


def _scale_to_kish_size(dataset: ChunkedDataset, max_weight: float) -> ChunkedDataset:
    """Rescale the weights w to sum to (sum w)^2 / sum w^2."""
    sums = dataset.map_chunks(partial(_sum_weight_powers, max_weight))
    weight_sum, square_sum = np.sum(sums, axis=0).tolist()
    if (kish_size := weight_sum**2 / square_sum) < MIN_KISH_SIZE:
        raise ValueError(
            f"sample_weight is concentrated on one row: its effective sample size is "
            f"{kish_size:.3g}, and a density needs {MIN_KISH_SIZE}."
        )
    factor = max(kish_size, arrays.MIN_ROWS) / weight_sum
    scaled = dataset.transform_chunks(partial(_rescale_chunk, max_weight, factor))
    return _record_cause(scaled, "weights", len(dataset))


def _sum_weight_powers(unit: float, chunk: Chunk) -> tuple[float, float]:
    weights = chunk.get_active_weights() / unit
    return weights.sum(), weights @ weights


def _rescale_chunk(unit: float, factor: float, chunk: Chunk) -> Chunk:
    weights = chunk.get_active_weights() / unit * factor
    return chunk.replace_weights(np.maximum(weights, MIN_WEIGHT))


def _record_cause(dataset: ChunkedDataset, cause: Cause, previous_size: float) -> ChunkedDataset:
    """Record on a new `dataset` that its weights are not counts of rows."""
    dataset.design_effects[cause] = previous_size / dataset.weight_sum
    dataset.rows_per_weight = None
    return dataset


def _merge_duplicates(
    dataset: ChunkedDataset, sample: _TieSample, ties: ExcessTies, *, limits_counts: bool
) -> ChunkedDataset:
    """Sum the weights of each row's copies, and divide all weights by the design effect.

    If `limits_counts`, the counts of a few outliers are clipped, since they would otherwise
    determine the effective sample size.
    """
    weights, is_tested = sample.weights, ties.is_tested
    totals, squares = np.bincount(ties.codes, weights), np.bincount(ties.codes, weights**2)
    if sample.fraction < 1:
        cross_terms = (totals**2 - squares) @ is_tested / sample.fraction
        return dataset.temper(float(1 / (1 + cross_terms / (squares @ is_tested))), "duplicates")
    is_outlier = is_tested & (totals > ties.max_count)
    if limits_counts and np.count_nonzero(is_outlier) < MIN_DISTINCT_VALUES:
        totals[is_outlier] = squares[is_outlier] = 1
    merged = np.where(is_tested[ties.codes], 0, weights)
    merged[ties.first_rows[is_tested]] = totals[is_tested]
    factor = max(squares @ is_tested / (totals**2 @ is_tested), arrays.MIN_ROWS / merged.sum())
    parts = np.split(merged * factor, dataset.row_starts[1:])
    result = dataset.transform_chunks(Chunk.replace_weights, parts)
    return _record_cause(result, "duplicates", dataset.weight_sum)


def _get_sample_fraction(dataset: ChunkedDataset) -> float:
    column_count = dataset.n_features + dataset.n_targets
    if len(dataset) <= min(MAX_TESTED_ROWS, MAX_TESTED_VALUES // column_count):
        return 1.0
    return min(1.0, max(SAMPLE_VALUES // column_count, MIN_SAMPLE_ROWS) / len(dataset))


def _draw_row_mask(fraction: float, chunk: Chunk, start: int) -> Mask:
    """Select active rows at random, by their indices, so that the chunking does not matter."""
    indices = np.arange(start, start + len(chunk), dtype=np.uint64)
    return mix_bits(indices) < fraction * 2.0**64


def _gather_rows(fraction: float, chunk: Chunk, start: int) -> Batch:
    if fraction == 1:
        return chunk.to_batch()
    return chunk.to_batch(np.flatnonzero(_draw_row_mask(fraction, chunk, start)))


def _get_values(batch: Batch, with_targets: bool) -> Array:
    return np.hstack([batch.X, batch.y]) if with_targets and batch.y.shape[1] else batch.X


def _hash_chunk(with_targets: bool, fraction: float, chunk: Chunk, start: int) -> NDArray[Any]:
    return hash_rows(_get_values(_gather_rows(fraction, chunk, start), with_targets))


def _has_repeats(dataset: ChunkedDataset, *, with_targets: bool) -> bool:
    """Return whether two rows of `_sample_rows` are equal, without holding them in memory."""
    task = partial(_hash_chunk, with_targets, _get_sample_fraction(dataset))
    keys = np.sort(np.concatenate(dataset.map_chunks(task, dataset.row_starts)))
    return bool((keys[1:] == keys[:-1]).any())


def _sample_rows(dataset: ChunkedDataset, *, with_targets: bool) -> _TieSample:
    fraction = _get_sample_fraction(dataset)
    batches = dataset.map_chunks(partial(_gather_rows, fraction), dataset.row_starts)
    batch = Batch.concatenate(batches)
    return _TieSample(_get_values(batch, with_targets), batch.sample_weight, fraction)
