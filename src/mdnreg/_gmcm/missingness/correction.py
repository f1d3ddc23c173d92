"""The correction of margins that were fitted to the observed values alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mdnreg._data.column_options import ColumnOptions
from mdnreg._data.dataset import Batch
from mdnreg._gmcm.missingness import defaults
from mdnreg._gmcm.missingness.selection import find_biased_columns, group_columns, rank_levels
from mdnreg._gmcm.missingness.working_model import estimate_complete_margins
from mdnreg._gmcm.transforms import NormalScoreTransform
from mdnreg._margins import METHODS, Margin, create_margin_distribution
from mdnreg._margins.column import Column
from mdnreg._margins.estimate import MarginEstimator
from mdnreg._margins.transform import ColumnTransform
from mdnreg._mdn.range_bounds import find_range_bounds
from mdnreg._utils.scipy_distributions import is_scipy_distribution
from mdnreg._utils.types import Array
lazy from mdnreg._gmcm.fitting.joint import ColumnConfig, MarginFit

type MarginFitter = Callable[[Array, Array, ColumnConfig], MarginFit]


def correct_margins(
    X: Array,
    sample_weight: Array,
    fits: Sequence[MarginFit],
    configs: Sequence[ColumnConfig],
    fit_margin: MarginFitter,
    options: dict[str, Any],
) -> list[MarginFit]:
    """Return `fits`, corrected in each column whose missingness depends on the other columns.

    `fit_margin` made them from the observed values of `X`. `options` are those of `fit_mixture`.
    """
    fits = list(fits)
    if X.shape[1] == 1 or not np.isnan(X.min()):
        return fits
    sample = Batch(X, X[:, :0], sample_weight).sample_batch(
        defaults.MAX_ROWS, np.random.default_rng(0)
    )
    rows, weights, margins = sample.X.copy(), sample.sample_weight, [fit.margin for fit in fits]
    z = NormalScoreTransform(margins).to_normal_scores(rows, np.nan).T
    z[np.abs(z) > defaults.MAX_ABS_WORKING_VALUE] = np.nan
    categories = [j for j, config in enumerate(configs) if config.n_levels > 2]
    relevances = {
        j: relevance
        for j, relevance in find_biased_columns(rows, z, weights, categories).items()
        if not is_scipy_distribution(configs[j].method)
    }
    if not relevances:
        return fits

    # The working model needs ordered values, and a table for each margin that it completes. Other
    # columns get a substitute, whose completion gives weights to the observed values.
    substitutes = {*categories, *(j for j in relevances if configs[j].method not in METHODS)}
    for j in sorted(substitutes):
        config = configs[j]._replace(method="auto")
        if j in categories:
            others = [
                k for k in range(len(fits)) if k != j and (j in relevances or k in relevances)
            ]
            rows[:, j] = rank_levels(rows[:, j], z[:, others], np.isnan(rows[:, others]), weights)
        else:
            config = config._replace(options=ColumnOptions(bounds=config.options.bounds))
        margins[j] = fit_margin(*_select_observed(rows[:, j], weights), config).margin

    def complete_group(targets: list[int], columns: Any) -> dict[int, Margin]:
        indices = columns.searchsorted(targets).tolist()
        selected = [margins[j] for j in columns]
        results = estimate_complete_margins(rows[:, columns], weights, selected, indices, options)
        return dict(zip(targets, results, strict=True))

    for targets, columns in group_columns(relevances, sample.weight_sum):
        completed, is_stale = complete_group(targets, columns), False
        for j in set(targets) - substitutes:
            observed = _select_observed(X[:, j], sample_weight)
            if fit := _release_bounds(*observed, fits[j], completed[j], configs[j]):
                fits[j], margins[j], is_stale = fit, fit.margin, True
        for j, margin in (complete_group(targets, columns) if is_stale else completed).items():
            if j in substitutes:
                x, _ = _select_observed(sample.X[:, j], weights)
                new_weights = _reweight_values(*_select_observed(rows[:, j], weights), margin)
                fits[j] = fit_margin(x, new_weights, configs[j]._replace(rows_per_weight=None))
            else:
                fits[j] = fits[j]._replace(margin=margin)
    return fits


def _select_observed(x: Array, sample_weight: Array) -> tuple[Array, Array]:
    is_observed = ~np.isnan(x)
    return x[is_observed], sample_weight[is_observed]


def _reweight_values(x: Array, sample_weight: Array, margin: Margin) -> Array:
    """Return weights of the same sum, under which `x` follows `margin`."""
    values, indices = np.unique(x, return_inverse=True)
    cumulative = create_margin_distribution(margin).cdf(values[:-1] / 2 + values[1:] / 2)
    probabilities = np.maximum(np.diff(cumulative, prepend=0, append=1), np.finfo(float).eps)
    factors = probabilities / np.bincount(indices, sample_weight)
    return sample_weight * factors[indices] * sample_weight.sum()


def _release_bounds(
    x: Array, sample_weight: Array, fit: MarginFit, completed: Margin, config: ColumnConfig
) -> MarginFit | None:
    """Refit the observed values without the inferred bounds against which missing values pile up.

    Return None if there is no such bound.
    """
    if not isinstance(fit.margin, ColumnTransform):
        return None
    schema, distribution = fit.margin.schema, create_margin_distribution(completed)
    tails = np.r_[distribution.cdf(x.min()), distribution.ccdf(x.max())]
    is_released = find_range_bounds(schema) & (tails > defaults.MAX_PROBABILITY_AT_BOUND)
    if schema.is_discrete or not is_released.any():
        return None
    low, high = np.where(is_released, [-np.inf, np.inf], [schema.low, schema.high]).tolist()
    schema, column = (
        replace(schema, low=low, high=high),
        Column(x, sample_weight, config.rows_per_weight),
    )
    estimator = replace(
        MarginEstimator.from_options(column, config.options, config.label), schema=schema
    )
    return fit._replace(margin=estimator.estimate_margin(config.method), schema=schema)
