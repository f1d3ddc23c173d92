"""The inputs of categorical features: random effects, and indicators of the frequent levels.

For each response, the model is the sum of a surrogate of the other inputs and one effect for each
categorical feature, with the prior N(0, t noise). Backfitting finds the effects, and the evidence
selects each t. Time and memory are linear in the rows and in the levels.

The posterior mean of a rare level's effect contains the noise of that level's training rows. So
training sees a posterior draw, whose residuals have the noise's variance, and prediction uses the
mean and adds the posterior variance.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from mdnreg._data.dataset import Batch
from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.defaults import MAX_ABS_COMPRESSED_INPUT, MAX_DESCRIPTION_VALUES
from mdnreg._mdn.inputs import Encoding, InputDefinition, InputEncoder
from mdnreg._mdn.screening import defaults
from mdnreg._mdn.screening.responses import compute_location_responses, compute_shape_responses
from mdnreg._mdn.screening.surrogate import fit_ridge, fit_surrogate
from mdnreg._mdn.screening.terms import TermScreener
from mdnreg._utils.types import Array, Indices

# The knot of a null in a level's table. The levels' codes and that of an unseen level follow it.
NULL_CODE = -1


class LevelEncoding(NamedTuple):
    """A `context` to train on, and the encoder that then replaces its `inputs` in the model.

    The two encoders differ only in the values of their random effects.
    """

    context: TrainingContext
    prediction_inputs: InputEncoder
    # The nats of log evidence that fitting the effects has cost.
    penalty: float


@dataclass(frozen=True)
class Effects:
    """The posterior of one feature's effects on one response, with an entry for each code."""

    means: Array
    # Relative to `noise_variance`.
    variances: Array
    noise_variance: float
    # The Kullback-Leibler divergence from the prior, in nats.
    divergence: float


@dataclass(frozen=True)
class Grouping:
    """The rows of a sample, grouped by one categorical feature."""

    column: int
    # For each row, its code less NULL_CODE.
    indices: Indices
    # These sum to each level's effective number of rows. However heavy a row is, it cannot tell its
    # level's effect from its own noise.
    row_weights: Array
    # For each code: the sum of `row_weights`, and the fraction of the sample's weight.
    counts: Array
    fractions: Array

    @classmethod
    def from_codes(cls, column: int, codes: Array, n_levels: int, sample_weight: Array) -> Grouping:
        indices = np.nan_to_num(codes, nan=NULL_CODE).astype(np.intp) - NULL_CODE
        weights = sample_weight / sample_weight.sum()
        fractions = np.bincount(indices, weights, n_levels + 1 - NULL_CODE)
        relative_weights = weights / np.maximum(fractions[indices], np.finfo(float).tiny)
        squares = np.bincount(indices, relative_weights**2)
        row_weights = relative_weights / np.maximum(squares[indices], np.finfo(float).tiny)
        counts = np.bincount(indices, row_weights, len(fractions))
        return cls(column, indices, row_weights, counts, fractions)

    @property
    def is_identifier(self) -> bool:
        """Whether nearly every row has its own level, as would nearly every new row."""
        is_singleton = np.bincount(self.indices, minlength=len(self.counts)) == 1
        return bool(self.fractions @ is_singleton > defaults.MAX_SINGLETON_FRACTION)

    def fit_effects(self, residuals: Array) -> Effects | None:
        """Return the effects on `residuals`, or None if the evidence does not support any."""
        n_rows = self.counts.sum()
        centered = residuals - residuals @ self.row_weights / n_rows
        sums = np.bincount(self.indices, centered * self.row_weights, len(self.counts))
        noise_floor = defaults.MIN_NOISE_VARIANCE * n_rows
        sum_of_squares = centered**2 @ self.row_weights + noise_floor

        def compute_posterior(log_ratio: float) -> tuple[float, Array, float]:
            """Return the negative log evidence, the relative variances and the noise variance."""
            variances = 1 / (np.exp(-log_ratio) + self.counts)
            error = max(sum_of_squares - variances @ sums**2, noise_floor)
            log_determinant = (log_ratio - np.log(variances)).sum()
            loss = ((n_rows - 1) * np.log(error / sum_of_squares) + log_determinant) / 2
            return loss, variances, error / n_rows

        log_ratio = minimize_scalar(
            lambda value: compute_posterior(value)[0],
            bounds=np.log(defaults.PRIOR_VARIANCE_RATIOS[[0, -1]]),
            options={"xatol": defaults.LOG_RATIO_TOLERANCE},
        ).x
        loss, variances, noise = compute_posterior(log_ratio)
        if -loss < defaults.MIN_TERM_GAIN:
            return None
        means, shrinkage = variances * sums, variances * np.exp(-log_ratio)
        terms = shrinkage - 1 - np.log(shrinkage) + means**2 * np.exp(-log_ratio) / noise
        return Effects(means, variances, noise, float(terms.sum() / 2))

    def define_input(self, values: Array, variances: Array) -> InputDefinition:
        table = np.column_stack([np.arange(len(values)) + NULL_CODE, values, variances])
        return InputDefinition(self.column, Encoding.TABLE, NULL_CODE, table=table)

    def define_indicators(self) -> list[InputDefinition]:
        """Return indicators of the frequent levels, through which they interact with other inputs.

        The most frequent level is the reference. A level that was not seen gets the mean.
        """
        order = np.argsort(-self.fractions, kind="stable")[1:]
        inputs = []
        for index in order[self.fractions[order] >= defaults.MIN_INDICATOR_FRACTION]:
            values = np.where(self.counts > 0, 0, self.fractions[index])
            values[index] = 1
            inputs.append(self.define_input(values, np.zeros(len(values))))
        return inputs


def add_level_effects(context: TrainingContext) -> LevelEncoding:
    """Replace the inputs of the categorical features of `context` by effects and indicators."""
    max_levels = max((feature.description.n_levels for feature in context.features), default=0)
    if not max_levels:
        return LevelEncoding(context, context.inputs, 0.0)
    sample = context.sample
    max_rows = min(
        defaults.ROWS_PER_LEVEL * max_levels,
        defaults.MAX_EFFECT_ROWS,
        MAX_DESCRIPTION_VALUES // sample.n_features,
    )
    if len(sample) < min(max_rows, len(context.dataset)):
        sample = context.dataset.sample_batch(max_rows, context.rng)
    groupings, definitions = [], []
    for feature in context.features:
        if n_levels := feature.description.n_levels:
            codes = sample.X[:, feature.column]
            groupings += [
                Grouping.from_codes(feature.column, codes, n_levels, sample.sample_weight)
            ]
        else:
            definitions += feature.define_inputs()
    groupings = [grouping for grouping in groupings if not grouping.is_identifier]
    model = _EffectModel(context, sample, InputEncoder.fit(definitions, context.sample), groupings)
    responses = compute_location_responses(context.targets, sample)
    locations, residuals = zip(*map(model.fit_response, responses), strict=True)
    responses = compute_shape_responses(
        np.array(residuals), sample.sample_weight, defaults.MAX_SHAPE_DEGREE
    )
    shapes = [model.fit_response(response)[0] for response in responses]

    drawn_definitions, penalty = list(definitions), 0.0
    for index, grouping in enumerate(groupings):
        # The location effects come first, and the first input carries their largest variance.
        variances = np.zeros(len(grouping.counts))
        for fit in locations:
            if index in fit:
                variances = np.maximum(variances, fit[index][0].variances)
        for effects, draws in (fit[index] for fit in (*locations, *shapes) if index in fit):
            magnitude = max(np.abs(draws).max(), np.abs(effects.means).max())
            scale = max(
                np.sqrt(grouping.fractions @ draws**2), magnitude / MAX_ABS_COMPRESSED_INPUT
            )
            definitions.append(grouping.define_input(effects.means / scale, variances))
            drawn_definitions.append(grouping.define_input(draws / scale, variances))
            variances, penalty = np.zeros(len(variances)), penalty + effects.divergence
        indicators = grouping.define_indicators()
        definitions += indicators
        drawn_definitions += indicators
    training = InputEncoder.fit(drawn_definitions, sample)
    tables = InputEncoder.from_definitions(definitions, MAX_ABS_COMPRESSED_INPUT).tables
    return LevelEncoding(
        replace(context, inputs=training), replace(training, tables=tables), penalty
    )


class _EffectModel:
    """Regresses responses on the dense `inputs` and on the random effects of `groupings`."""

    def __init__(
        self,
        context: TrainingContext,
        sample: Batch,
        inputs: InputEncoder,
        groupings: list[Grouping],
    ) -> None:
        self._groupings, self._rng = groupings, context.rng
        self._sample_weight, self._screener = sample.sample_weight, None
        if len(inputs) and groupings:
            self._screener = TermScreener(inputs.encode(sample.X)[0], sample.sample_weight)
        # For rows outside the sample, the posterior means have an error already. Smaller draws keep
        # the variance of all rows' residuals at that of the noise.
        self._draw_variance = max(2 * len(sample) / len(context.dataset) - 1, 0)

    def fit_response(self, response: Array) -> tuple[dict[int, tuple[Effects, Array]], Array]:
        """Return the effects and draws of each supported grouping, and the draws' residuals."""
        fits: dict[int, Effects] = {}
        contributions = np.zeros((len(self._groupings), len(response)))
        for _ in range(defaults.N_EFFECT_SELECTIONS):
            regressors = self._select_regressors(response - contributions.sum(axis=0))
            for _ in range(defaults.MAX_BACKFITTING_SWEEPS):
                partial = response - contributions.sum(axis=0)
                residuals = self._remove_regressors(partial, regressors)
                max_change = 0.0
                for index, grouping in enumerate(self._groupings):
                    residuals += contributions[index]
                    fits.pop(index, None)
                    contribution = np.zeros(len(response))
                    if effects := grouping.fit_effects(residuals):
                        fits[index], contribution = effects, effects.means[grouping.indices]
                    max_change = max(max_change, np.std(contribution - contributions[index]))
                    contributions[index] = contribution
                    residuals -= contribution
                if max_change <= defaults.BACKFITTING_TOLERANCE * np.std(residuals):
                    break
            if not fits:
                break
        results = {}
        for index, effects in fits.items():
            grouping = self._groupings[index]
            # The network can tell a frequent level from the others, and would learn its deviation.
            is_drawn = (grouping.counts > 0) & (grouping.fractions < defaults.MAX_DRAWN_FRACTION)
            variances = is_drawn * self._draw_variance * effects.noise_variance * effects.variances
            deviations = np.sqrt(variances) * self._rng.standard_normal(len(variances))
            results[index] = effects, effects.means + deviations
            residuals -= deviations[grouping.indices]
        return results, residuals

    def _select_regressors(self, response: Array) -> Array:
        """Return the functions of the dense inputs that explain `response`, times root weights."""
        if (screener := self._screener) is None:
            return np.empty((0, len(response)))
        centered = response - np.average(response, weights=self._sample_weight)
        surrogate = fit_surrogate(screener, centered)
        linear = screener.inputs[surrogate.linear.mean != 0] * screener.root_weights
        scale = np.sqrt(screener.weight_sum)
        return np.vstack([linear, *(scale * term.functions for term in surrogate.nonlinear_terms)])

    def _remove_regressors(self, response: Array, regressors: Array) -> Array:
        """Return the centered residuals of a ridge regression."""
        centered = response - np.average(response, weights=self._sample_weight)
        if not len(regressors):
            return centered
        roots = np.sqrt(self._sample_weight)
        rows = np.vstack([regressors, centered * roots])
        posterior = fit_ridge(rows @ rows.T, np.ones(len(regressors)), self._sample_weight.sum())
        return centered - posterior.mean @ regressors / roots
