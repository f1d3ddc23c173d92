"""Fitting of the joint density: the margins, their copula, and a Gaussian mixture alternative."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from mdnreg._data.bounds import drop_single_outliers
from mdnreg._data.column_options import UNBOUNDED, ColumnOptions
from mdnreg._gmcm import defaults
from mdnreg._gmcm.fitting.copula import fit_copula
from mdnreg._gmcm.fitting.defaults import MAX_INITIAL_CLUSTERS
from mdnreg._gmcm.fitting.em import MixtureFit
from mdnreg._gmcm.fitting.gaussian_mixture import GaussianMixtureCandidate
from mdnreg._gmcm.fitting.margin_clusters import create_initial_clusters
from mdnreg._gmcm.fitting.stochastic_em import fit_interval_copula, has_intervals
from mdnreg._gmcm.missingness.correction import correct_margins
from mdnreg._gmcm.model import JointModel, create_joint_model
from mdnreg._gmcm.prediction import get_block_row_count
from mdnreg._gmcm.transforms import NormalScoreTransform
from mdnreg._margins import METHODS, Margin, RankMargin, ScipyMargin
from mdnreg._margins.column import Column
from mdnreg._margins.estimate import MarginEstimator
from mdnreg._utils.parallel import Workers, split_rows
from mdnreg._utils.scipy_distributions import is_scipy_distribution
from mdnreg._utils.types import Array
from mdnreg.distributions._schema import ColumnSchema


@dataclass(frozen=True)
class JointFit:
    """A fitted model, the optimizer's result for its latent mixture, and its parameter count."""

    model: JointModel
    mixture_fit: MixtureFit
    n_parameters: float
    # Set only if the Gaussian mixture was selected over nonparametric margins, truncated or not.
    gaussian_mixture: GaussianMixtureCandidate | None = None


class ColumnConfig(NamedTuple):
    """A column's method name or SciPy distribution, its options, and its name in errors.

    `rows_per_weight` is that of the dataset. `n_levels` is 0 unless the column is categorical.
    """

    method: Any
    options: ColumnOptions
    label: str
    rows_per_weight: float | None = 1.0
    n_levels: int = 0


class MarginFit(NamedTuple):
    """A margin and its effective number of parameters.

    The column's robust location, robust scale and schema are set only by the "auto" method. So is
    `inlier_range`, which is finite on a side where the column has one isolated outlier.
    """

    margin: Margin
    n_parameters: float
    location: float = 0.0
    scale: float = 1.0
    schema: ColumnSchema = ColumnSchema()
    inlier_range: tuple[float, float] = UNBOUNDED


def fit_joint(
    X: Array, sample_weight: Array, configs: Sequence[ColumnConfig], **options: Any
) -> JointFit:
    """Fit the joint density of the (n, d) `X`, which may contain NaN.

    `configs` has one entry for each column. `options` are passed to `fit_copula`.
    """
    workers: Workers = options["workers"]

    def fit_column(j: int) -> MarginFit:
        x, weights = np.ascontiguousarray(X[:, j]), sample_weight
        if not (is_observed := x == x).all():
            x, weights = x[is_observed], weights[is_observed]
        try:
            return _fit_margin(x, weights, configs[j])
        finally:
            options["progress"]()

    observed_fits = list(workers.map(fit_column, range(X.shape[1])))
    margin_fits = correct_margins(X, sample_weight, observed_fits, configs, _fit_margin, options)
    margins = [fit.margin for fit in margin_fits]
    max_clusters = min(options["n_components"] or MAX_INITIAL_CLUSTERS, MAX_INITIAL_CLUSTERS)
    initial_clusters = create_initial_clusters(X, sample_weight, margins, max_clusters)
    if any(map(has_intervals, margins)):
        intervals = NormalScoreTransform(margins).to_nearest_intervals(X)
        is_categorical = [config.n_levels > 0 for config in configs]
        mixture_fit = fit_interval_copula(
            intervals, sample_weight, is_categorical, initial_clusters=initial_clusters, **options
        )
    else:
        z = _compute_normal_scores(margins, X, workers)
        # An isolated outlier is treated as missing, or the search would add components to fit it.
        for j, (low, high) in enumerate(fit.inlier_range for fit in margin_fits):
            if (low, high) != UNBOUNDED:
                z[(X[:, j] < low) | (X[:, j] > high), j] = np.nan
        mixture_fit = fit_copula(z, sample_weight, initial_clusters=initial_clusters, **options)
    n_parameters = mixture_fit.n_parameters + sum(fit.n_parameters for fit in margin_fits)
    copula_fit = JointFit(
        create_joint_model(margins, mixture_fit.latent), mixture_fit, n_parameters
    )
    if any(config.method != "auto" or config.options.period for config in configs):
        return copula_fit
    candidate = GaussianMixtureCandidate(
        baseline=copula_fit.model,
        n_baseline_parameters=n_parameters,
        locations=np.array([fit.location for fit in margin_fits]),
        scales=np.array([fit.scale for fit in margin_fits]),
        schemas=[fit.schema for fit in margin_fits],
        options=options,
    )
    selected = candidate.select_by_aic(X, sample_weight)
    # Components that only describe the shape of a margin extrapolate badly to the missing values.
    is_corrected = any(map(is_not, margin_fits, observed_fits, strict=True))
    if (
        selected
        and is_corrected
        and len(selected.model.latent.weights) > len(mixture_fit.latent.weights)
    ):
        return copula_fit
    return JointFit(*selected, gaussian_mixture=candidate) if selected else copula_fit


def _fit_margin(x: Array, sample_weight: Array, config: ColumnConfig) -> MarginFit:
    """Fit the margin of the observed values `x`."""
    method, options, label, rows_per_weight, n_levels = config
    if options.period and not (isinstance(method, str) and method in METHODS):
        raise ValueError(
            f"period={options.period:g} for {label} requires marginals to be one of {METHODS}; "
            f"got {method!r}."
        )
    if not isinstance(method, str):
        return _fit_scipy_margin(x, sample_weight, config)
    if method == "ranks":
        return MarginFit(RankMargin.fit(x, sample_weight), 0)
    estimator = MarginEstimator.from_options(
        Column(x, sample_weight, rows_per_weight), options, label
    )
    if n_levels:
        frequencies = estimator.estimate_categorical_margin()
        return MarginFit(frequencies, n_levels - 1, schema=estimator.schema)
    if method == "auto" and options.discrete is None:
        estimator = estimator.add_repeated_values()
    margin, column = estimator.estimate_margin(method), estimator.smooth_column
    n_parameters = defaults.KDE_PARAMETER_FACTOR * column.weight_sum**0.2
    n_parameters += len(estimator.schema.point_masses)
    if method != "auto" or options.period:
        return MarginFit(margin, n_parameters)
    inlier_range = _find_range_without_outliers(column)
    return MarginFit(margin, n_parameters, *column.location_scale, estimator.schema, inlier_range)


def _find_range_without_outliers(column: Column) -> tuple[float, float]:
    """Return limits that exclude one isolated outlier at either end, or else are infinite."""
    inliers, _ = drop_single_outliers(column.distinct_value_counts[0], column.row_counts)
    low = inliers[0] if inliers[0] > column.min_value else -np.inf
    return low, inliers[-1] if inliers[-1] < column.max_value else np.inf


def _fit_scipy_margin(x: Array, sample_weight: Array, config: ColumnConfig) -> MarginFit:
    prefix = f"marginals for {config.label}"
    try:
        margin = ScipyMargin.from_distribution(config.method, x, sample_weight)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{prefix}: {error}") from None
    if bounds := config.options.bounds:
        low, high = margin.support
        if low < bounds[0] or high > bounds[1]:
            raise ValueError(
                f"{prefix}: the support [{low:g}, {high:g}] of this {margin.name} distribution "
                f"exceeds bounds=({bounds[0]:g}, {bounds[1]:g})."
            )
    return MarginFit(margin, 0 if is_scipy_distribution(config.method) else len(margin.parameters))


def _compute_normal_scores(margins: Sequence[Margin], X: Array, workers: Workers) -> Array:
    """Return the (n, d) normal scores of `X`, in column-major order, with NaN beyond a bound."""
    z, transform = np.empty(X.shape, order="F"), NormalScoreTransform(margins)
    parts = split_rows(len(X), get_block_row_count(X.shape[1]))
    workers.run(
        lambda part: np.copyto(z[part].T, transform.to_normal_scores(X[part], np.nan)), parts
    )
    return z
