"""A test of whether identical rows are more frequent than independent samples could make them.

Independent samples fall in one cell of the recorded resolution about as often as in two adjacent
cells. Copies of a row fall only in the same cell.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from mdnreg._data.column_statistics import detect_resolution
from mdnreg._utils.types import Array, Indices, Mask

# Tied pairs are in excess above this multiple of their expected number, plus this many. The factor
# allows for a discrete distribution that is not smooth.
MIN_EXCESS_RATIO = 4.0
MIN_EXCESS_PAIRS = 10.0
# Fewer tied pairs a row would change the effective sample size by less than this fraction.
MIN_PAIRS_PER_ROW = 0.02
# Larger data are first tested on a sample, which shows no excess for most rounded data.
PRETEST_ROWS = 8192
MIN_PRETESTED_ROWS = 4 * PRETEST_ROWS
# A column with fewer distinct values has levels, whatever their spacing. Fewer distinct rows are a
# table of counts, unless they are continuous.
MIN_DISTINCT_VALUES = 20
# Two spacings are equal within this ratio, as 20% of those between continuous values are.
MAX_SPACING_RATIO = 1.5
# Values lie on a transformed lattice, as logs of counts do, where this fraction of the spacings in
# a window of this size equal the next one.
MIN_REGULAR_FRACTION = 0.7
REGULAR_WINDOW = 9
# This many repeated values on a lattice, among unrounded ones, are heaps on round numbers.
MIN_HEAP_COUNT = 10
# A row is not tested if independent columns would give it this fraction of a typical row's count.
MAX_CHANCE_COUNT = 0.25
# The typical count is this quantile, which point masses do not raise.
TYPICAL_COUNT_QUANTILE = 0.25
# A count is an outlier above this multiple of (1 + this quantile of the counts).
OUTLIER_COUNT_RATIO = 4.0
OUTLIER_COUNT_QUANTILE = 0.9
# The test must cover this fraction of the distinct rows, since its result is applied to all.
MIN_TESTED_FRACTION = 0.2
# Unless they are continuous in two columns, this fraction of the tested rows must be repeated, so
# that a few small point masses are not duplication. In a bootstrap sample it is 42%.
MIN_REPEATED_FRACTION = 0.15
# The variance of the number of copies over its mean is at most this. Resampling gives at most 1.
MAX_COPY_DISPERSION = 1.5
# A sample that leaves most adjacent cells empty also has rare rows, so this quantile of its counts
# is below this count.
SMALL_COUNT_QUANTILE = 0.05
MIN_LARGE_COUNT = 5


@dataclass(frozen=True)
class ExcessTies:
    """Rows with excess ties. `codes` maps each row to a distinct row, which the others describe."""

    codes: Indices
    first_rows: Indices
    # False for point masses and common discrete values, whose ties are real.
    is_tested: Mask
    # A larger count is an outlier.
    max_count: float
    # Whether the rows may be irregularly spaced levels, such as list prices or indicator columns.
    may_be_discrete: bool


class _ColumnTies(NamedTuple):
    """What one column shows about each distinct row."""

    # The index of its value among the sorted unique values.
    ranks: Indices
    # Whether the next unique value is one step of the resolution above its value.
    has_next: Mask
    # The probability that an independent row has its value.
    tie_probabilities: Array
    # Whether no other distinct row has its value, which is neither 0 nor an extreme.
    is_unique: Mask


def mix_bits(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the SplitMix64 hash of each key."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def hash_rows(values: Array) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each row of (n, d) `values`. All NaNs are equal, and so are 0, -0."""
    bits = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    # A product carries no information downwards, and small integers have only high bits.
    bits ^= bits >> 32
    return bits @ _make_multipliers(values.shape[1])


def _make_multipliers(column_count: int) -> NDArray[np.uint64]:
    return mix_bits(np.arange(column_count, dtype=np.uint64)) | np.uint64(1)


def find_excess_ties(values: Array, counts: Array, fraction: float = 1.0) -> ExcessTies | None:
    """Test the rows of (n, d) `values`, which occur `counts` times. Return None without an excess.

    They are a uniform random `fraction` of the data's rows.
    """
    if len(values) > MIN_PRETESTED_ROWS and fraction == 1 and counts.max() == 1:
        rows = np.random.default_rng(0).choice(len(values), PRETEST_ROWS, replace=False)
        if not find_excess_ties(values[rows], counts[rows], PRETEST_ROWS / len(values)):
            return None
    _, first_rows, codes = np.unique(hash_rows(values), return_index=True, return_inverse=True)
    totals, squares = np.bincount(codes, counts), np.bincount(codes, counts**2)
    # Subsampling keeps a pair of two stored rows less often than a pair within one row's count.
    tied_pairs = squares - totals + (totals**2 - squares) / fraction
    if tied_pairs.sum() <= max(MIN_EXCESS_PAIRS, MIN_PAIRS_PER_ROW * totals.sum()):
        return None
    columns = [_describe_column(column[first_rows], totals) for column in values.T]
    is_continuous = sum(column.is_unique.astype(int) for column in columns) >= 2
    if len(totals) < MIN_DISTINCT_VALUES and np.mean(is_continuous) < 0.5:
        return None
    chance_counts = np.full(len(totals), totals.sum())
    for column in columns:
        chance_counts *= column.tie_probabilities
    typical_count, high_count = np.quantile(
        totals, [TYPICAL_COUNT_QUANTILE, OUTLIER_COUNT_QUANTILE]
    )
    max_count = OUTLIER_COUNT_RATIO * (1 + high_count)
    is_tested = chance_counts < MAX_CHANCE_COUNT * typical_count
    is_tested &= is_continuous | (totals <= max_count)
    if is_tested.mean() < MIN_TESTED_FRACTION:
        return None
    neighbor_counts = _count_neighbors(columns, totals)
    chance_counts += neighbor_counts
    n_tied, n_expected = tied_pairs @ is_tested, (totals * chance_counts) @ is_tested / fraction
    is_isolated = is_tested & (neighbor_counts == 0)
    lacks_rare_rows = fraction == 1 and has_no_small_counts(totals) and is_isolated.mean() > 0.5
    if n_tied <= MIN_EXCESS_RATIO * n_expected + MIN_EXCESS_PAIRS and not lacks_rare_rows:
        return None
    repeat_rates = (squares > totals) + (totals**2 > squares) / fraction
    is_widespread = repeat_rates[is_tested].mean() >= MIN_REPEATED_FRACTION
    are_continuous = bool(tied_pairs @ (is_tested & is_continuous) > n_tied / 2)
    if not (is_widespread or are_continuous):
        return None
    is_overdispersed = totals[is_tested].var() > MAX_COPY_DISPERSION * totals[is_tested].mean()
    has_only_levels = all(column.ranks.max() < MIN_DISTINCT_VALUES for column in columns)
    is_table = has_only_levels and totals.mean() > MIN_LARGE_COUNT
    may_be_discrete = bool(is_overdispersed or is_table) and not are_continuous
    return ExcessTies(codes, first_rows, is_tested, max_count, may_be_discrete)


def may_have_excess_ties(unique_values: Array, counts: Array) -> bool:
    """Test one column from its sorted values, with shortcuts for rare ties and for rounding."""
    if len(counts) < MIN_DISTINCT_VALUES or np.mean(counts > 1) < MIN_REPEATED_FRACTION:
        return False
    spacings = np.diff(0.5 * unique_values)
    is_step = spacings / MAX_SPACING_RATIO < spacings.min()
    n_expected = (counts[1:] * counts[:-1]) @ is_step
    if counts @ (counts - 1) <= MIN_EXCESS_RATIO * n_expected:
        return False
    return find_excess_ties(unique_values[:, None], counts) is not None


def has_no_small_counts(counts: Array) -> bool:
    return bool(np.quantile(counts, SMALL_COUNT_QUANTILE) >= MIN_LARGE_COUNT)


def _describe_column(column: Array, totals: Array) -> _ColumnTies:
    """Describe one column of the distinct rows, whose counts are `totals`."""
    values, ranks, row_counts = np.unique(column, return_inverse=True, return_counts=True)
    value_totals = np.bincount(ranks, totals)
    observed = values[~np.isnan(values)]
    has_next, other_totals = np.zeros(len(values), bool), value_totals[ranks] - totals
    if len(observed) < MIN_DISTINCT_VALUES:
        has_next[:-1], other_totals = True, value_totals[ranks]
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            resolution = detect_resolution(observed)
            has_next[: len(observed) - 1] = find_lattice_steps(np.diff(observed), resolution)
            repeated = observed[value_totals[: len(observed)] > value_totals.min()]
            if not resolution and len(repeated) >= MIN_HEAP_COUNT and detect_resolution(repeated):
                other_totals = value_totals[ranks] - value_totals.min()
    is_unique = (row_counts == 1) & (values != 0)
    is_unique[0] = is_unique[len(observed) - 1 :] = False
    return _ColumnTies(ranks, has_next[ranks], other_totals / totals.sum(), is_unique[ranks])


def find_lattice_steps(spacings: Array, resolution: float) -> Mask:
    """Return which `spacings` are one step of a lattice, or of a smooth transform of one."""
    is_equal = np.abs(np.diff(np.log(spacings))) < np.log(MAX_SPACING_RATIO)
    fractions = uniform_filter1d(np.r_[is_equal[0], is_equal].astype(float), REGULAR_WINDOW)
    return (fractions > MIN_REGULAR_FRACTION) | (spacings < MAX_SPACING_RATIO * resolution)


def _count_neighbors(columns: list[_ColumnTies], totals: Array) -> Array:
    """Return the mean count of each row's two adjacent cells, summed over the columns."""
    multipliers = _make_multipliers(len(columns))
    keys = np.zeros(len(totals), np.uint64)
    for column, multiplier in zip(columns, multipliers, strict=True):
        keys += column.ranks.astype(np.uint64) * multiplier
    order, neighbor_counts = keys.argsort(), np.zeros(len(totals))
    sorted_keys = keys[order]
    for column, multiplier in zip(columns, multipliers, strict=True):
        rows = order[column.has_next[order]]
        next_keys = keys[rows] + multiplier
        matches = order[sorted_keys.searchsorted(next_keys) % len(keys)]
        is_found = keys[matches] == next_keys
        rows, matches = rows[is_found], matches[is_found]
        neighbor_counts[rows] += totals[matches] / 2
        neighbor_counts[matches] += totals[rows] / 2
    return neighbor_counts
