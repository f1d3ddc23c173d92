"""The relative variance that a NaN adds to its row, for columns that had few NaN in training.

A model reads a first NaN as a typical value, and is as confident as if it had been measured. The
error that this causes is simulated by deleting the values of training rows.
"""

from dataclasses import replace

import numpy as np

from mdnreg._data.dataset import Batch, draw_shuffled_rows
from mdnreg._mdn import defaults
from mdnreg._mdn.background import remove_background
from mdnreg._mdn.context import FittedModel, TrainingContext
from mdnreg._mdn.inputs import MISSING_VARIANCE
from mdnreg._mdn.moments import wrap_differences
from mdnreg._mdn.predictor import Predictor
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import serial_blas
from mdnreg._utils.types import Array, Indices, Mask


def fit_missing_variances(model: FittedModel, context: TrainingContext) -> FittedModel:
    """Return `model` with a missing variance on the first input of each column that needs one."""
    sample = context.sample
    # The weighted number of NaN in the whole dataset.
    counts = sample.sample_weight @ np.isnan(sample.X)
    counts *= context.dataset.weight_sum / sample.weight_sum
    columns = np.unique(model.inputs.columns)
    columns = columns[counts[columns] < defaults.MAX_RARE_MISSING_COUNT]
    if not len(columns):
        return model
    with serial_blas:
        simulator = _DeletionSimulator(model, sample)
        # The first pass leaves the second more rows for each column that matters.
        for n_evaluations in defaults.DELETION_EVALUATIONS:
            variances, is_inexact = simulator.match_moments(columns, counts[columns], n_evaluations)
            is_kept = variances > defaults.MIN_MISSING_VARIANCE
            columns, variances = columns[is_kept], variances[is_kept]
            is_inexact = is_inexact[is_kept]
            if not len(columns):
                return model
        simulated = variances.copy()
        if is_inexact.any():
            simulated[is_inexact] = simulator.refine(columns[is_inexact], variances[is_inexact])
        observed, is_seen = np.zeros(len(columns)), counts[columns] > 0
        if is_seen.any():
            observed[is_seen] = simulator.fit_observed(columns[is_seen], variances[is_seen])
    # Real NaN need not occur at random, so they replace the simulation as they accumulate.
    weights = _compute_simulation_weights(counts[columns], defaults.SIMULATED_MISSING_COUNT)
    variances = np.expm1(weights * np.log1p(simulated) + (1 - weights) * np.log1p(observed))
    missing_variances = simulator.distribute_to_inputs(columns, variances)
    return _replace_missing_variances(model, missing_variances)


def _compute_simulation_weights(counts: Array, midpoint: float) -> Array:
    """Return weights that fall from 1 at a count of 0, through 1/2 at `midpoint`, towards 0."""
    return 1 / (1 + (counts / midpoint) ** defaults.MISSING_COUNT_EXPONENT)


def _replace_missing_variances(model: FittedModel, variances: Array) -> FittedModel:
    inputs = model.inputs.replace_missing_variances(variances)
    return replace(model, inputs=inputs)  # type: ignore[type-var]


class _DeletionSimulator:
    """Evaluates a model on training rows with deleted values, with its own generator."""

    def __init__(self, model: FittedModel, sample: Batch) -> None:
        self._sample, self._rng = sample, np.random.default_rng(0)
        self._initial_variances = model.inputs.settings[:, MISSING_VARIANCE]
        # The compiled model points into this private copy of the settings, which `_score` writes.
        model = _replace_missing_variances(model, self._initial_variances)
        self._predictor = Predictor(model.replace_targets(remove_background(model.targets)))
        self._rows = self._draw_rows(np.ones(len(sample), bool), defaults.MAX_DELETION_ROWS)
        self._moments = self._predictor.predict_moments(self._rows.X)

    def distribute_to_inputs(self, columns: Indices, variances: Array) -> Array:
        """Return one missing variance for each input, from one for each of `columns`."""
        encoded, first_inputs = np.unique(self._predictor.model.inputs.columns, return_index=True)
        result = self._initial_variances.copy()
        result[first_inputs[encoded.searchsorted(columns)]] += variances
        return np.minimum(result, defaults.MAX_MISSING_VARIANCE)

    def match_moments(
        self, columns: Indices, counts: Array, n_evaluations: int
    ) -> tuple[Array, Mask]:
        """Return the relative variances that match the mean squared error of the worst target.

        `counts` are the numbers of real NaN. The mask marks the inexact variances: for several
        modes, or for kernels of fixed width.
        """
        n_rows = min(
            max(n_evaluations // len(columns), defaults.MIN_DELETION_ROWS), len(self._rows)
        )
        block_size = get_block_size(n_rows * self._rows.n_features, defaults.MAX_BLOCK_VALUES)
        blocks = np.array_split(columns, -(-len(columns) // block_size))
        means, variances, within = np.concatenate(
            [self._predictor.predict_moments(self._delete(block, n_rows).X) for block in blocks], 2
        ).reshape(3, -1, len(columns), n_rows)
        complete_means, complete_variances, _ = np.array(self._moments)[:, :, None, :n_rows]
        shifts = wrap_differences(means - complete_means, self._predictor.periods)
        # A shift that all rows share is the meaning of NaN, if several real ones have taught it.
        learned = 1 - _compute_simulation_weights(counts, defaults.MISSING_OFFSET_COUNT)
        shifts -= learned[:, None] * shifts.mean(axis=2, keepdims=True)
        excess = np.sum(shifts**2 + complete_variances - variances, axis=2)
        variances, within = variances.sum(axis=2), within.sum(axis=2)
        if self._predictor.model.allocate_kernels(1, with_model_variances=False).is_shared:
            return (excess / variances).max(axis=0), np.ones(len(columns), bool)
        is_multimodal = (within < defaults.MIN_UNIMODAL_FRACTION * variances).any(axis=0)
        # Narrow modes can move without any change in the variance.
        excess = np.where(is_multimodal, np.maximum(excess, np.sum(shifts**2, axis=2)), excess)
        return (excess / within).max(axis=0), is_multimodal

    def refine(self, columns: Indices, variances: Array) -> Array:
        """Return the multiples of `variances` that give deleted rows the highest likelihood."""
        n_rows = defaults.DELETION_EVALUATIONS[-1] // len(columns)
        n_rows = min(max(n_rows, defaults.MIN_DELETION_ROWS), len(self._rows))
        scores = self._score(self._delete(columns, n_rows), columns, variances)
        totals = scores.reshape(len(scores), len(columns), n_rows).sum(axis=2)
        return variances * defaults.MISSING_VARIANCE_FACTORS[totals.argmax(axis=0)]

    def fit_observed(self, columns: Indices, variances: Array) -> Array:
        """Return the multiples of `variances` that the training rows with a real NaN support."""
        batches = [
            self._draw_rows(np.isnan(self._sample.X[:, column]), defaults.MAX_OBSERVED_MISSING_ROWS)
            for column in columns
        ]
        starts = np.cumsum([0, *map(len, batches[:-1])])
        scores = self._score(Batch.concatenate(batches), columns, variances)
        totals = np.add.reduceat(scores, starts, axis=1)
        totals[0] += defaults.MIN_WIDENING_GAIN
        return variances * defaults.MISSING_VARIANCE_FACTORS[totals.argmax(axis=0)]

    def _draw_rows(self, is_eligible: Mask, max_rows: int) -> Batch:
        """Return eligible rows in random order, repeated in proportion to their weights."""
        indices = np.flatnonzero(is_eligible)
        weights, n_rows = self._sample.sample_weight[indices], min(len(indices), max_rows)
        drawn = draw_shuffled_rows(weights, n_rows, self._rng)
        return self._sample[indices[drawn]]

    def _delete(self, columns: Indices, n_rows: int) -> Batch:
        """Return the first `n_rows` rows once for each of `columns`, with NaN in that column."""
        rows = self._rows[np.tile(np.arange(n_rows), len(columns))]
        rows.X[np.arange(len(rows)), np.repeat(columns, n_rows)] = np.nan
        return rows

    def _score(self, rows: Batch, columns: Indices, variances: Array) -> Array:
        """Return the log densities of `rows` for each of MISSING_VARIANCE_FACTORS."""
        model, scores = self._predictor.model, []
        y, censored = model.targets.split_censored(rows.y)
        for factor in defaults.MISSING_VARIANCE_FACTORS:
            settings = model.inputs.settings
            settings[:, MISSING_VARIANCE] = self.distribute_to_inputs(columns, factor * variances)
            scores.append(self._predictor.compute_log_density(rows.X, y, censored, 1))
        # The limit keeps an outlier from deciding, and NaN stands for a density of 0 throughout.
        with np.errstate(invalid="ignore"):
            differences = np.nan_to_num(scores - np.max(scores, axis=0))
        return np.maximum(differences, -defaults.MAX_LOG_DENSITY_CHANGE)
