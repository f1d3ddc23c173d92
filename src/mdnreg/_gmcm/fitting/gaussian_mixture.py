"""Fitting of a Gaussian mixture to the data, as an alternative to nonparametric margins."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mdnreg._data.dataset import sample_indices
from mdnreg._gmcm import defaults
from mdnreg._gmcm.fitting.copula import fit_mixture
from mdnreg._gmcm.fitting.defaults import MAX_ROWS_WITHOUT_SAMPLING, MAX_SEARCH_ROWS
from mdnreg._gmcm.fitting.em import MixtureFit
from mdnreg._gmcm.fitting.search import BaselineFit
from mdnreg._gmcm.mixture_margin import MixtureMargin
from mdnreg._gmcm.model import JointModel, create_joint_model
from mdnreg._gmcm.prediction import get_block_row_count
from mdnreg._margins import Margin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array
from mdnreg.distributions._schema import ColumnSchema


class GaussianMixtureFit(NamedTuple):
    """The model on the scale of the data, and the result of EM on the standardized scale."""

    model: JointModel
    mixture_fit: MixtureFit
    n_parameters: float


@dataclass(frozen=True)
class GaussianMixtureCandidate:
    """Compares a Gaussian mixture with `baseline`, the model with nonparametric margins.

    `locations`, `scales` and `schemas` have one entry for each column. `options` are passed to
    `fit_mixture`.
    """

    baseline: JointModel
    n_baseline_parameters: float
    locations: Array
    scales: Array
    schemas: list[ColumnSchema]
    options: dict[str, Any]

    @cached_property
    def resolutions(self) -> Array:
        return np.array([schema.resolution for schema in self.schemas])

    def select_by_aic(self, X: Array, sample_weight: Array) -> GaussianMixtureFit | None:
        """Return the Gaussian mixture if its AIC is lower than the baseline's, else None.

        It has no point masses or discrete values, so it does not compete for such columns.
        """
        if any(schema.is_discrete or len(schema.point_masses) for schema in self.schemas):
            return None
        weight_sum, start = sample_weight.sum(), None
        if len(X) > MAX_ROWS_WITHOUT_SAMPLING:
            indices, weights = sample_indices(sample_weight, MAX_SEARCH_ROWS, self.options["rng"])
            sample_fit, difference = self._fit_and_compare(X[indices], weights, weight_sum, None)
            if difference < -defaults.MAX_SAMPLE_LOG_LIKELIHOOD_DEFICIT:
                return None
            if sample_fit.mixture_fit.n_effective_parameters is None:
                start = sample_fit.mixture_fit
        fit, difference = self._fit_and_compare(X, sample_weight, weight_sum, start)
        if fit.mixture_fit.n_effective_parameters is not None:
            return fit if difference > 0 else None
        min_component_rows = weight_sum * fit.model.latent.weights.min()
        is_aic_reliable = min_component_rows > defaults.MIN_COMPONENT_ROWS_FACTOR * (X.shape[1] + 1)
        return fit if is_aic_reliable and difference > 0 else None

    def _fit_and_compare(
        self, X: Array, sample_weight: Array, weight_sum: float, start: MixtureFit | None
    ) -> tuple[GaussianMixtureFit, float]:
        """Fit the mixture to `X`, which may be a sample from data of total weight `weight_sum`.

        Also return its penalized log-likelihood minus the baseline's, in nats per row.
        """
        parts = split_rows(len(X), get_block_row_count(X.shape[1]))
        workers, seed = self.options["workers"], int(self.options["rng"].integers(2**63))
        lows, highs = np.array([(schema.low, schema.high) for schema in self.schemas]).T
        standardized = np.empty(X.shape, order="F")
        baseline_log_densities, log_scale_sums = np.empty((2, len(X)))

        def dequantize_rows(part: slice) -> Array:
            """Add uniform noise to rounded values, so that no component collapses onto a tie."""
            if not self.resolutions.any():
                return X[part]
            rng = np.random.default_rng([seed, part.start])
            rows = X[part] + rng.uniform(-0.5, 0.5, X[part].shape) * self.resolutions
            return np.where((rows < lows) | (rows > highs), X[part], rows)

        def prepare_block(part: slice) -> None:
            rows, limit = dequantize_rows(part), defaults.MAX_ABS_STANDARDIZED_VALUE
            self.baseline.fill_log_density(rows, baseline_log_densities[part])
            with np.errstate(over="ignore"):
                block = np.subtract(rows.T, self.locations[:, None], out=standardized[part].T)
                np.clip(block / self.scales[:, None], -limit, limit, out=block)
            log_scale_sums[part] = np.log(self.scales) @ (block == block)

        def sum_differences(part: slice) -> tuple[float]:
            log_densities = np.empty(part.stop - part.start)
            fit.model.fill_log_density(dequantize_rows(part), log_densities)
            differences = np.clip(
                log_densities - baseline_log_densities[part],
                defaults.MIN_ROW_LOG_LIKELIHOOD_DIFFERENCE,
                defaults.MAX_ROW_LOG_LIKELIHOOD_DIFFERENCE,
            )
            return (float(sample_weight[part] @ differences),)

        workers.run(prepare_block, parts)
        baseline_mean = np.average(baseline_log_densities + log_scale_sums, weights=sample_weight)
        baseline_fit = BaselineFit(
            n_components=len(self.baseline.latent.weights),
            mean_log_likelihood=baseline_mean - self.n_baseline_parameters / weight_sum,
            parameter_penalty=sample_weight.sum() / weight_sum,
        )
        # The baseline's latent variables are near the standardized values, if the mixture is right.
        mixture_fit = fit_mixture(
            standardized,
            sample_weight,
            min_variances=np.full(X.shape[1], defaults.MIN_STANDARDIZED_VARIANCE),
            baseline=None if start else baseline_fit,
            start=start.latent if start else None,
            initial_clusters=self.baseline.latent,
            **self.options,
        )
        fit = self.unstandardize_fit(mixture_fit)
        difference = workers.map_reduce(sum_differences, parts)[0] / sample_weight.sum()
        penalty = _compute_aicc_penalty(fit.n_parameters, weight_sum)
        penalty -= _compute_aicc_penalty(self.n_baseline_parameters, weight_sum)
        return fit, difference - penalty / weight_sum

    def unstandardize_fit(self, mixture_fit: MixtureFit) -> GaussianMixtureFit:
        """Convert a mixture of standardized values to a model on the scale of the data.

        A margin that crosses a bound is truncated. The copula remains that of the mixture.
        """
        weights, means, covariances = mixture_fit.latent.parameters
        means = self.locations + self.scales * means
        scales = self.scales * np.sqrt(covariances.diagonal(0, 1, 2))
        margins = [
            _restrict_to_bounds(MixtureMargin(weights, *pair), schema)
            for schema, *pair in zip(self.schemas, means.T, scales.T, strict=True)
        ]
        latent = mixture_fit.latent.standardize_margins()
        n_parameters = mixture_fit.n_parameters + 2 * len(margins)
        return GaussianMixtureFit(create_joint_model(margins, latent), mixture_fit, n_parameters)


def _compute_aicc_penalty(n_parameters: float, weight_sum: float) -> float:
    """Return Akaike's penalty in nats, with a small-sample correction that at most doubles it."""
    return n_parameters * weight_sum / max(weight_sum - n_parameters, weight_sum / 2)


def _restrict_to_bounds(margin: MixtureMargin, schema: ColumnSchema) -> Margin:
    """Truncate `margin` at given bounds, and at inferred ones that it visibly crosses."""
    probability = margin.compute_probability_outside(schema.low, schema.high)
    is_negligible = probability <= defaults.MAX_PROBABILITY_BEYOND_BOUND
    if schema.is_unconstrained or (is_negligible and not schema.bounds_are_given):
        return margin
    return ColumnTransform(schema, margin.tabulate_truncated(schema.low, schema.high))
