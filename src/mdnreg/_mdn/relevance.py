"""How much a fitted model gains from its features, and from each one given the others.

A model that is refitted without a column loses the mutual information between that column and y,
given the other columns. It is estimated from groups of rows that differ only in that column, by
how well a draw of y identifies its row within the group. The draws come from the model, so the
estimate does not reward memorized training targets.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from mdnreg._data.dataset import draw_shuffled_rows
from mdnreg._mdn import defaults
from mdnreg._mdn.background import remove_background
from mdnreg._mdn.context import FittedModel, TrainingContext
from mdnreg._mdn.moments import Moments, compute_moments, wrap_differences
from mdnreg._mdn.predictor import Distribution, Predictor
from mdnreg._mdn.replacements import draw_replacements
from mdnreg._utils.parallel import serial_blas
from mdnreg._utils.types import Array, Indices


class Relevance(NamedTuple):
    """`gain` is in nats per row. `fractions` sum to 1, or are all 0 if `gain` is."""

    gain: float
    fractions: Array


def compute_relevance(
    model: FittedModel, context: TrainingContext, n_parameters: float, n_iter: int
) -> Relevance:
    """Return the gain over the unconditional density, and each column's fraction of the relevance.

    The effective `n_parameters` sets the correction for overfitting. The work is proportional to
    `n_iter`, the number of training steps.
    """
    n_evaluations = defaults.EVALUATIONS_PER_STEP * (n_iter + len(context.sample))
    n_evaluations = np.clip(n_evaluations, *defaults.EVALUATION_RANGE) / len(model.targets) ** 0.5
    with serial_blas:
        estimator = _InformationEstimator(model, context)
        # On noise, twice the fitted information is chi-squared, with one degree per parameter.
        bias = n_parameters / (2 * context.dataset.weight_sum)
        standard_error = np.sqrt(max(n_parameters, 1) / 2) / context.dataset.weight_sum
        gain = estimator.estimate_total_information() - bias
        if not gain > defaults.GAIN_SIGNIFICANCE * standard_error:
            return Relevance(0.0, np.zeros(context.dataset.n_features))
        losses = estimator.estimate_drop_losses(n_evaluations)
    if not losses.sum() > 0:
        return Relevance(0.0, np.zeros(len(losses)))
    return Relevance(float(gain), losses / losses.sum())


class _InformationEstimator:
    """Evaluates a model on perturbed training rows, with its own generator and one thread."""

    def __init__(self, model: FittedModel, context: TrainingContext) -> None:
        self._rng = np.random.default_rng(0)
        self._targets = remove_background(model.targets)
        self._predictor = Predictor(model.replace_targets(self._targets), context.trend)
        sample = context.sample
        n_rows = max(min(len(sample), defaults.RELEVANCE_ROWS), defaults.GROUP_SIZE)
        rows = sample[draw_shuffled_rows(sample.sample_weight, n_rows, self._rng)]
        self._X = rows.X
        self._used_columns = np.flatnonzero([len(feature.values) for feature in context.features])
        self._whitening = np.eye(len(self._targets))
        if len(self._targets) > 1:
            self._whitening = self._compute_whitening(rows.y)

    def estimate_total_information(self) -> float:
        """Return the mutual information between y and all the features."""
        size = min(defaults.TOTAL_GROUP_SIZE, len(self._X))
        n_groups = max(defaults.TOTAL_GROUP_COUNT // int(len(self._targets) ** 0.5), 1)
        indices = np.arange(n_groups * size).reshape(n_groups, size) % len(self._X)
        return self._estimate_information(lambda groups: self._X[indices[groups]], n_groups, size)

    def estimate_drop_losses(self, n_evaluations: float) -> Array:
        """Return the log density per row that a refit without each column would lose."""
        n_features = self._X.shape[1]
        if n_features == 1:
            return np.ones(1)
        marginal = self._screen_columns(n_evaluations)
        leading = np.argsort(-marginal, kind="stable")[: defaults.MAX_MATCHED_COLUMNS]
        columns = leading[marginal[leading] >= defaults.MIN_MATCHED_FRACTION * marginal.max()]
        n_groups = int(n_evaluations / (defaults.GROUP_SIZE * max(len(columns), 2)))
        rows = np.arange(max(n_groups, defaults.MIN_GROUP_COUNT)) % len(self._X)
        replacements = draw_replacements(self._X, columns, leading, rows)
        conditional = np.array(
            [
                self._estimate_conditional_information(rows, column, values)
                for column, values in zip(columns, replacements, strict=True)
            ]
        )
        # The other columns are assumed to be as redundant as these are.
        ratios = conditional / np.maximum(marginal[columns], np.finfo(np.float32).tiny)
        losses = marginal * min(np.median(ratios), 1)
        losses[columns] = conditional
        return losses + defaults.MARGINAL_RELEVANCE_WEIGHT * marginal

    def _screen_columns(self, n_evaluations: float) -> Array:
        """Return a rough estimate of each column's information, if it were independent of the rest.

        Replacing a value changes the log density by D. For a small change the information is
        E D**2 / 4, and for a large shift of the mean it grows logarithmically.
        """
        n_features = self._X.shape[1]
        n_rows = int(defaults.SCREENING_FRACTION * n_evaluations / len(self._used_columns))
        n_rows = min(max(n_rows, defaults.MIN_SCREENING_ROWS), len(self._X))
        X, donors = self._X[:n_rows], np.roll(self._X, -n_rows - 1, axis=0)[:n_rows]
        y = self._predictor.predict_statistic(lambda dist: dist.sample(rng=self._rng), X, 1)
        y = y.reshape(n_rows, -1)
        log_densities = self._predictor.compute_log_density(X, y, None, 1)
        mean_squares = np.zeros(n_features)
        for block in _split_range(len(self._used_columns), defaults.MAX_BLOCK_VALUES // X.size):
            columns = self._used_columns[block]
            perturbed = np.tile(X, (len(columns), 1, 1))
            perturbed[np.arange(len(columns)), :, columns] = donors.T[columns]
            changed = self._predictor.compute_log_density(
                perturbed.reshape(-1, n_features), np.tile(y, (len(columns), 1)), None, 1
            )
            with np.errstate(invalid="ignore"):
                changes = np.nan_to_num(changed.reshape(-1, n_rows) - log_densities)
            changes = np.minimum(np.abs(changes), defaults.MAX_LOG_DENSITY_CHANGE)
            mean_squares[columns] = np.mean(changes**2, axis=1)
        return np.log1p(mean_squares / 2) / 2

    def _estimate_conditional_information(self, rows: Indices, column: int, values: Array) -> float:
        """Each of `rows` gives one group, in which `column` takes that row's `values`."""

        def make_groups(groups: slice) -> Array:
            X = np.repeat(self._X[rows[groups], None], values.shape[1], axis=1)
            X[..., column] = values[groups]
            return X

        return self._estimate_information(make_groups, *values.shape)

    def _estimate_information(
        self, make_groups: Callable[[slice], Array], n_groups: int, size: int
    ) -> float:
        """Return the information that y has about the variation within groups of `size` rows.

        The mixture over a group bounds it from below, and the mixture over the other rows from
        above. They diverge for precise targets, so between them a Gaussian formula decides.
        """
        row_values = self._X.shape[1] + self._predictor.bytes_per_row // 8
        posteriors, shifts, log_variances = [], [], []
        for groups in _split_range(n_groups, defaults.MAX_BLOCK_VALUES // (size * row_values)):
            X = make_groups(groups).reshape(-1, self._X.shape[1])
            distribution = self._predictor.predict_distribution(X, 1, with_model_variances=False)
            posteriors.append(self._compute_posteriors(distribution, size))
            moments = self._compute_moments(distribution)
            means = moments.means.reshape(len(self._targets), -1, size)
            shifts.append((means - np.roll(means, 1, axis=2)).reshape(len(means), -1))
            log_variances.append(np.log(moments.variances))
        differences = wrap_differences(np.hstack(shifts), self._predictor.periods)
        scales = np.exp(np.hstack(log_variances).mean(axis=1, keepdims=True) / 2)
        whitened = self._whitening @ (differences / scales)
        eigenvalues = np.linalg.eigvalsh(whitened @ whitened.T / (2 * whitened.shape[1]))
        gaussian = np.log1p(np.maximum(eigenvalues, 0)).sum() / 2
        weights = np.concatenate(posteriors)
        negative_entropy = xlogy(weights, weights).sum(axis=1).mean()
        # The factor removes the first-order bias from each row's presence in its own mixture.
        lower = (np.log(size) + negative_entropy) * size / (size - 1)
        min_remainder = np.exp(-min(gaussian, defaults.MAX_INFORMATION_EXPONENT)) / 2
        remainders = np.maximum(1 - weights, min_remainder)
        upper = np.log(size - 1) + negative_entropy - xlogy(weights, remainders).sum(axis=1).mean()
        return float(max(min(gaussian, upper), lower, 0))

    def _compute_posteriors(self, distribution: Distribution, size: int) -> Array:
        """Draw y from each row, and return the (n, size) posteriors over the rows of its group."""
        y = distribution.sample(rng=self._rng)
        draws = np.repeat(y.reshape(-1, size, *y.shape[1:]).swapaxes(0, 1), size, axis=1)
        log_densities = np.nan_to_num(
            list(map(distribution.logpdf, draws)), posinf=0, neginf=-1e300
        )
        log_densities = log_densities.reshape(-1, size)
        densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
        return densities / densities.sum(axis=1, keepdims=True)

    def _compute_moments(self, distribution: Distribution) -> Moments:
        latent = getattr(distribution, "_base", distribution)
        shape = *latent.weights.shape, len(self._targets)
        means, scales = latent.means.reshape(shape).T, latent.scales.reshape(shape).T
        return compute_moments(latent.weights.T, means, scales, self._targets)

    def _compute_whitening(self, y: Array) -> Array:
        """Return W, such that W.T @ W inverts the correlations of the training residuals."""
        moments = self._predictor.predict_moments(self._X)
        latent = [
            target.location + target.scale * values
            for target, values in zip(
                self._targets.columns, self._targets.standardize(y).values, strict=True
            )
        ]
        residuals = wrap_differences(latent - moments.means, self._predictor.periods)
        limit = defaults.MAX_STANDARDIZED_RESIDUAL
        residuals = np.clip(residuals / np.sqrt(moments.variances), -limit, limit)
        # One pseudo-observation for each target keeps the matrix invertible.
        scatter = residuals @ residuals.T + np.eye(len(residuals))
        norms = np.sqrt(np.diag(scatter))
        return np.linalg.inv(np.linalg.cholesky(scatter / np.outer(norms, norms)))


def _split_range(length: int, max_size: int) -> Iterator[slice]:
    size = max(max_size, 1)
    return (slice(start, start + size) for start in range(0, length, size))
