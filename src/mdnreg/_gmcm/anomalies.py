"""The probability that a model draws a row of lower density than a given one."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mdnreg._core import kde as core
from mdnreg._gmcm.missing_patterns import group_by_missing_pattern
from mdnreg._gmcm.prediction import Evaluator, for_each_block
from mdnreg._gmcm.repeated_values import PointMassDensities
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Indices, Mask
lazy from mdnreg._gmcm.model import JointModel

# A rank among this many draws has a standard error of at most 0.005.
N_DRAWS = 10_000
# The lowest draws, up to this fraction, are too sparse for ranks and give an exponential tail.
TAIL_FRACTION = 0.005
# The tail's scale is at least this fraction of the draws' range, which matters if they tie.
MIN_RELATIVE_TAIL_SCALE = 0.01
# A missing pattern is evaluated on every draw if at most this many patterns have as many columns.
MAX_EXACT_PATTERNS = 64
# Any other gets only a location and a scale from this many stratified draws. It shares the shape of
# its distribution with the patterns whose column counts round to the same power of SHAPE_BASE.
N_PATTERN_DRAWS = 128
SHAPE_BASE = 1.5
N_SHAPE_PATTERNS = 50
PATTERNS_PER_BLOCK = 16
# Log densities are clipped here, so that their differences and multiples stay finite.
MIN_LOG_DENSITY = -1e250

# Maps the log probabilities of complete rows under the model to those among new rows.
type Calibration = Callable[[Array], Array]


class LowerTail:
    """The distribution function of some draws, continued exponentially below the lowest ones."""

    def __init__(self, draws: Array) -> None:
        self.draws = np.sort(np.maximum(draws, MIN_LOG_DENSITY))
        n_tail = math.ceil(TAIL_FRACTION * len(draws))
        self._threshold, self._log_fraction = self.draws[n_tail], math.log(n_tail / len(draws))
        min_scale = MIN_RELATIVE_TAIL_SCALE * (self.draws[-1] - self._threshold) or 1.0
        excess = self._threshold - np.median(self.draws[:n_tail])
        self._scale = max(excess / math.log(2), min_scale)

    def compute_log_cdf(self, values: Array) -> Array:
        out = np.maximum(values, self._threshold)
        core.compute_fraction_above(self.draws, out)
        np.log(1 - out, out=out)
        if len(rows := (values < self._threshold).nonzero()[0]):
            excesses = np.maximum(values[rows], MIN_LOG_DENSITY) - self._threshold
            out[rows] = self._log_fraction + excesses / self._scale
        return out


class _Draws(NamedTuple):
    """Random rows as a block from `to_observations`, and their (d, n) offsets."""

    observations: Array
    offsets: Array

    def select(self, indices: Indices) -> _Draws:
        return _Draws(*(array.take(indices, axis=-1) for array in self))


class AnomalyScorer:
    """Ranks the density of a row's observed values among draws with the same missing pattern."""

    # Set by the estimator, on first use.
    calibration: Calibration | None = None

    def __init__(self, model: JointModel) -> None:
        self._model, self.isolated_values = model, model.isolated_values
        draws = self.sample_ordinary_rows(N_DRAWS, np.random.default_rng(0))
        self._point_masses = PointMassDensities.from_draws(model, draws)
        offsets: Array = np.zeros(draws.shape[::-1])
        self._draws = _Draws(self._to_observations(draws, offsets), offsets)
        self._log_densities = self._evaluate(
            model.evaluator, self._draws.observations, offsets.sum(axis=0)
        )
        self.complete_tail = LowerTail(self._log_densities)
        self._exact_tails: dict[bytes, LowerTail] = {}
        self._standardized_tails: dict[int, LowerTail] = {}

    def sample_ordinary_rows(self, n_rows: int, rng: np.random.Generator) -> Array:
        """Return up to `n_rows` random rows, of which none has an isolated value."""
        rows = self._model.sample(n_rows, rng, 1)
        if (is_isolated := self.isolated_values.find_entries(rows)) is None:
            return rows
        # With many such columns few rows would remain, so the values are drawn again instead.
        redrawn = self._model.complete_rows(np.where(is_isolated, np.nan, rows), rng, 1)
        if (is_isolated := self.isolated_values.find_entries(redrawn)) is None:
            return redrawn
        is_kept = ~is_isolated.any(axis=1)
        return redrawn[is_kept] if is_kept.sum() > n_rows // 2 else redrawn

    def compute_log_probabilities(
        self, X: Array, calibration: Calibration | None, n_threads: int | None
    ) -> Array:
        """Return the log probability of a density no higher than that of each row of `X`.

        The `calibration` is interpolated geometrically, by the fraction of a row that is observed.
        """
        if (is_isolated := self.isolated_values.find_entries(X)) is not None:
            out = self.compute_log_probabilities(
                np.where(is_isolated, np.nan, X), calibration, n_threads
            )
            rows = np.flatnonzero(is_isolated.any(axis=1))
            terms = self.isolated_values.compute_log_probabilities(X[rows])
            out[rows] += terms.sum(axis=1, where=is_isolated[rows])
            return out
        log_densities, out, fractions = np.empty(len(X)), np.empty(len(X)), np.ones(len(X))

        def rank_as_complete(part: slice) -> None:
            offsets = np.zeros((1, part.stop - part.start))
            y = self._to_observations(X[part], offsets)
            log_densities[part] = self._evaluate(self._model.evaluator, y, offsets[0])
            if (is_missing := np.isnan(X[part])).any():
                fractions[part] -= is_missing.mean(axis=1)
            out[part] = self.complete_tail.compute_log_cdf(log_densities[part])

        for_each_block(rank_as_complete, X, n_threads)
        if len(rows := (fractions < 1).nonzero()[0]):
            out[rows] = self._rank_incomplete(log_densities[rows], np.isnan(X)[rows], n_threads)
        if calibration:
            calibrated = calibration(out)
            if len(rows):
                exponents = fractions[rows]
                calibrated[rows] = -(
                    (-out[rows]) ** (1 - exponents) * (-calibrated[rows]) ** exponents
                )
            out = calibrated
        out[log_densities == -np.inf] = -np.inf
        return out

    def _to_observations(self, rows: Array, offsets: Array) -> Array:
        y = self._model.to_observations(rows, offsets)
        self._point_masses.adjust_offsets(rows, offsets)
        return y

    def _evaluate(self, evaluator: Evaluator, y: Array, offsets: Array) -> Array:
        """Return the log densities, under the ordinary components, at the observations `y`."""
        out, is_ordinary = np.empty(len(offsets)), self._point_masses.is_ordinary_component
        if is_ordinary.all():
            evaluator.compute_log_density(y, None, out)
        else:
            responsibilities = np.empty((len(is_ordinary), len(out)))
            evaluator.compute_responsibilities(y, responsibilities, out)
            out += np.log(responsibilities[is_ordinary].sum(axis=0) + np.finfo(float).tiny)
        return out - offsets

    def _evaluate_pattern(self, draws: _Draws, is_missing: Mask) -> Array:
        """Return the log densities of `draws`, marginalized to the columns that are not missing."""
        columns = np.flatnonzero(~is_missing)
        evaluator = self._model.create_evaluator(self._model.latent.select_columns(columns))
        offsets = draws.offsets[columns].sum(axis=0)
        return self._evaluate(evaluator, draws.observations.take(columns, axis=-2), offsets)

    def _rank_incomplete(self, values: Array, is_missing: Mask, n_threads: int | None) -> Array:
        """Return the log probabilities of the log densities `values`, in (n, d) patterns."""
        order, run_offsets = group_by_missing_pattern(is_missing.T)
        patterns, d = is_missing[order][run_offsets[:-1]], is_missing.shape[1]
        groups = np.split(np.arange(len(values))[order], run_offsets[1:-1])
        counts, out = d - patterns.sum(axis=1), np.zeros(len(values))
        is_exact = np.array([math.comb(d, m) <= MAX_EXACT_PATTERNS for m in range(d + 1)])[counts]
        for index in np.flatnonzero(is_exact & (counts > 0)):
            rows = groups[index]
            out[rows] = self._get_exact_tail(patterns[index]).compute_log_cdf(values[rows])
        exponents = np.round(np.log(np.maximum(counts, 1)) / math.log(SHAPE_BASE))
        shape_counts = np.minimum(np.round(SHAPE_BASE**exponents), d - 1).astype(int)
        for count in np.unique(shape_counts[~is_exact]):
            indices = np.flatnonzero(~is_exact & (shape_counts == count))
            moments = self._estimate_locations_and_scales(patterns[indices], n_threads)
            locations, scales = moments.repeat(np.diff(run_offsets)[indices], axis=1)
            rows = np.concatenate([groups[index] for index in indices])
            tail = self._get_standardized_tail(int(count))
            out[rows] = tail.compute_log_cdf((values[rows] - locations) / scales)
        return out

    @cached_property
    def _stratified_draws(self) -> _Draws:
        """The draws at equally spaced ranks of the complete density."""
        ranks = (np.arange(N_PATTERN_DRAWS) + 0.5) * len(self._log_densities) / N_PATTERN_DRAWS
        return self._draws.select(np.argsort(self._log_densities)[ranks.astype(np.intp)])

    def _estimate_locations_and_scales(self, patterns: Mask, n_threads: int | None) -> Array:
        """Return the (2, p) means and mean absolute deviations of each pattern's log density."""
        out, draws = np.empty((2, len(patterns))), self._stratified_draws

        def fill_block(part: slice) -> None:
            values = np.array(
                [self._evaluate_pattern(draws, pattern) for pattern in patterns[part]]
            )
            out[0, part] = values.mean(axis=1)
            out[1, part] = np.abs(values - out[0, part, None]).mean(axis=1)

        map_row_blocks(fill_block, len(patterns), PATTERNS_PER_BLOCK, n_threads)
        # The scale is 0 if the draws tie, as those of a few discrete columns can.
        out[1] = np.maximum(out[1], 1 / N_PATTERN_DRAWS)
        return out

    def _get_exact_tail(self, pattern: Mask) -> LowerTail:
        if (key := pattern.tobytes()) not in self._exact_tails:
            self._exact_tails[key] = LowerTail(self._evaluate_pattern(self._draws, pattern))
        return self._exact_tails[key]

    def _get_standardized_tail(self, n_observed: int) -> LowerTail:
        """Return the pooled tail of random patterns that have `n_observed` columns."""
        if n_observed not in self._standardized_tails:
            d, n_draws = self._draws.offsets.shape
            patterns = np.tile(np.arange(d) >= n_observed, (N_SHAPE_PATTERNS, 1))
            patterns = np.random.default_rng(0).permuted(patterns, axis=1)
            groups = map(self._draws.select, np.array_split(np.arange(n_draws), len(patterns)))
            values = map(self._evaluate_pattern, groups, patterns, strict=True)
            moments = zip(values, *self._estimate_locations_and_scales(patterns, 1), strict=True)
            standardized = [(value - location) / scale for value, location, scale in moments]
            self._standardized_tails[n_observed] = LowerTail(np.concatenate(standardized))
        return self._standardized_tails[n_observed]
