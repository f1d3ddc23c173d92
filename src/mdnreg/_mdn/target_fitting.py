"""The description of each target before training: its schema, transform, scale and support."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._data.column_statistics import (
    compute_quantiles,
    count_rows_by_value,
    count_unique_values,
    detect_point_masses,
    detect_resolution,
    estimate_location_scale,
)
from mdnreg._data.dataset import Batch
from mdnreg._data.near_ties import merge_near_ties
from mdnreg._data.schema import infer_schema
from mdnreg._margins.defaults import MAX_POINT_MASS_KERNELS
from mdnreg._margins.regression_evidence import build_regression_basis
from mdnreg._margins.transform import ColumnTransform
from mdnreg._margins.transform_selection import RegressionSample, TransformFit, fit_transform
from mdnreg._mdn import defaults
from mdnreg._mdn.families import CircularNormal, Family, Gaussian
from mdnreg._mdn.inputs import InputEncoder
from mdnreg._mdn.range_bounds import release_explained_bounds
from mdnreg._mdn.target_options import TargetOptions
from mdnreg._mdn.targets import Target
from mdnreg._utils.arrays import require_scale_in_range
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Mask


def fit_targets(
    sample: Batch,
    inputs: InputEncoder,
    options: Sequence[TargetOptions],
    workers: Workers,
    rows_per_weight: float | None = 1.0,
) -> tuple[Target, ...]:
    """Describe each target. The columns of `sample.y` may be followed by their censoring flags.

    See `ChunkedDataset` for `rows_per_weight`.
    """
    n_targets = len(options)
    y = sample.y[:, :n_targets]
    censored = sample.y[:, n_targets:] if sample.y.shape[1] > n_targets else np.zeros(y.shape)

    @cache
    def get_sample(j: int) -> RegressionSample:
        observed = Batch(sample.X, y[:, j : j + 1], sample.sample_weight * (censored[:, j] == 0))
        return _make_regression_sample(observed, inputs)

    @cache
    def may_be_curved() -> bool:
        linear = [j for j in range(n_targets) if not options[j].column.period]
        fractions = (get_sample(j).compute_explained_variance() for j in linear)
        return len(linear) > 1 and min(fractions) < defaults.MAX_CURVED_EXPLAINED_VARIANCE

    def fit_column(j: int) -> Target:
        return _fit_target(
            y[:, j],
            censored[:, j],
            sample.sample_weight,
            rows_per_weight,
            options[j],
            partial(get_sample, j),
            may_be_curved,
        )

    return tuple(workers.map(fit_column, range(n_targets)))


def _make_regression_sample(batch: Batch, encoder: InputEncoder) -> RegressionSample:
    # A fixed seed leaves the choice of a transform to the data alone.
    batch = batch.sample_batch(defaults.MAX_REGRESSION_ROWS, np.random.default_rng(0))
    inputs, y = encoder.encode(batch.X)[0], batch.y[:, 0]
    if len(inputs) > defaults.MAX_REGRESSION_INPUTS:
        signs = np.sign(y - np.median(y)) * batch.sample_weight
        associations = np.abs(inputs @ signs)
        order = np.argsort(-associations, kind="stable")
        inputs = inputs[order[: defaults.MAX_REGRESSION_INPUTS]]
    return RegressionSample(build_regression_basis(inputs), y, batch.sample_weight)


def _fit_target(
    y: Array,
    censored: Array,
    sample_weight: Array,
    rows_per_weight: float | None,
    options: TargetOptions,
    make_regression_sample: Callable[[], RegressionSample],
    may_be_curved: Callable[[], bool],
) -> Target:
    """Describe a target from a sample of its (n,) values and censoring flags."""
    period, is_observed = options.column.period, censored == 0
    y = y % period if period else y
    values, counts = count_unique_values(y[is_observed], sample_weight[is_observed])
    row_counts = counts
    if rows_per_weight != 1:
        row_counts = count_rows_by_value(
            y[is_observed], sample_weight[is_observed], rows_per_weight
        )
    # Only rounded values have near ties. Other tiny spacings are those of tiny values.
    merged_values, merged_counts = merge_near_ties(values, counts)
    if merged_values is not values and detect_resolution(values):
        row_counts = merge_near_ties(values, row_counts)[1]
        values, counts = merged_values, merged_counts
    if len(values) < 2:
        raise ValueError(
            f"censored leaves {options.label} with {len(values)} distinct uncensored value(s), "
            "and a density needs at least 2."
        )
    scale = period or estimate_location_scale(values, counts)[1]
    require_scale_in_range(options.label, scale, defaults.MAX_TARGET_SCALE)
    # The extremes may be missing from the sample, and the bounds must contain them.
    unsampled = [v for v in options.value_range or () if not period and not y.min() <= v <= y.max()]
    schema = infer_schema(
        *count_unique_values(
            np.r_[values, unsampled], np.r_[row_counts, [row_counts.min()] * len(unsampled)]
        ),
        options.column,
        options.label,
        censored_values=None if is_observed.all() else (y[censored < 0], y[censored > 0]),
    )
    # An inferred bound may exclude a single outlier.
    is_possible = (values >= schema.low) & (values <= schema.high)
    values, counts, row_counts = values[is_possible], counts[is_possible], row_counts[is_possible]
    censored_fraction = sample_weight @ ~is_observed / sample_weight.sum()
    fit = TransformFit(None)
    if options.may_transform:
        schema = release_explained_bounds(schema, make_regression_sample)
        fit = fit_transform(
            schema,
            values,
            counts,
            make_regression_sample(),
            row_counts=row_counts,
            needs_soft_edges=options.needs_soft_edges,
            may_be_curved=may_be_curved,
        )
    if fit.transform is None:
        family = CircularNormal(period) if period else Gaussian()
        is_point_mass = detect_point_masses(row_counts, MAX_POINT_MASS_KERNELS)
        target = _describe_plain_target(
            family, values, counts, is_point_mass, schema.resolution, fit
        )
    else:
        target = _describe_transformed_target(fit.transform, fit, values, counts)
    if censored_fraction:
        target = _extend_past_censored_values(target, y, censored)
    is_coarse = target.is_coarse or censored_fraction > defaults.MAX_REGRESSOR_CENSORING
    return replace(target, is_coarse=bool(is_coarse))


def _describe_values(
    family: Family, latent: Array, counts: Array, support: ArrayLike | None
) -> Target:
    """Return a target without point masses or rounding, from latent values and their support."""
    location, scale = family.estimate_location_scale(latent, counts)
    standardized, counts = count_unique_values(family.standardize(latent, location, scale), counts)
    if support is None:
        low, high = family.estimate_support(standardized, counts)
    else:
        low, high = family.standardize(np.asarray(support), location, scale)
    in_support = (standardized >= low) & (standardized <= high)
    n_intervals = np.clip(
        counts.sum() / defaults.ROWS_PER_KNOT_INTERVAL,
        defaults.MIN_KNOT_INTERVALS,
        defaults.MAX_KNOT_INTERVALS,
    )
    levels = np.linspace(0, 1, int(n_intervals) + 1)[1:-1]
    knots = np.r_[
        low, compute_quantiles(standardized[in_support], counts[in_support], levels), high
    ]
    knots[np.abs(knots) < defaults.MIN_ABS_KNOT] = 0
    return Target(family, location, scale, 0.0, np.empty(0), np.empty(0), knots)


def _describe_plain_target(
    family: Family,
    values: Array,
    counts: Array,
    is_point_mass: Mask,
    resolution: float,
    fit: TransformFit,
) -> Target:
    """Without a transform, a point mass is a kernel that is as narrow as the rounding."""
    target = _describe_values(
        family, values[~is_point_mass], counts[~is_point_mass], fit.inlier_range
    )
    point_masses = family.standardize(values[is_point_mass], target.location, target.scale)
    resolution /= target.scale
    scale = max(resolution / np.sqrt(12), defaults.MIN_POINT_MASS_SCALE_FRACTION * target.span)
    return replace(
        target,
        resolution=resolution,
        point_masses=point_masses,
        point_mass_scales=np.full(len(point_masses), scale),
        cluster_centers=(fit.minor_cluster_centers - target.location) / target.scale,
    )


def _describe_transformed_target(
    transform: ColumnTransform, fit: TransformFit, values: Array, counts: Array
) -> Target:
    """With a transform, a point mass's kernel lies well inside that value's latent interval."""
    schema, table = transform.schema, transform.warp
    is_kept: Mask = ~np.isin(values, fit.kernel_point_masses)
    values, counts = values[is_kept], counts[is_kept]
    latent = table.forward(values)[0]
    # A discrete value past the extremes gets a kernel of the grid too.
    support = np.asarray(fit.inlier_range) + schema.step * np.array([-1, 1])
    support = np.clip(support, schema.low, schema.high)
    target = _describe_values(Gaussian(), latent, counts, table.forward(support)[0])

    lows, highs, _ = transform.to_intervals(fit.kernel_point_masses)
    depth = defaults.OPEN_INTERVAL_DEPTH * target.scale
    lows = np.where(lows == -np.inf, highs - depth, lows)
    highs = np.where(highs == np.inf, lows + depth, highs)

    edges = table.forward(
        np.array([values - schema.resolution / 2, values + schema.resolution / 2])
    )
    with np.errstate(invalid="ignore"):
        cells = np.nan_to_num(np.diff(edges[0], axis=0)[0] / target.scale, posinf=1.0)
    narrow_cell, median_cell = compute_quantiles(
        *count_unique_values(cells, counts), [defaults.NARROW_CELL_QUANTILE, 0.5]
    )
    centers = table.forward(fit.minor_cluster_centers)[0]
    return replace(
        target,
        resolution=narrow_cell * (defaults.DISCRETE_RESOLUTION_FACTOR if schema.is_discrete else 1),
        point_masses=((lows + highs) / 2 - target.location) / target.scale,
        point_mass_scales=(highs - lows) / (defaults.SCALES_PER_INTERVAL * target.scale),
        transform=transform,
        is_coarse=schema.is_discrete and median_cell > defaults.MAX_REGRESSOR_CELL,
        cluster_centers=(centers - target.location) / target.scale,
    )


def _extend_past_censored_values(target: Target, y: Array, censored: Array) -> Target:
    """Widen the support, so that there are kernels beyond the values that censoring hides."""
    knots, margin = target.knots.copy(), defaults.CENSORED_SUPPORT_MARGIN * target.span
    values = np.clip(target.standardize(y, None)[0], knots[0] - margin, knots[-1] + margin)
    knots[0] = min(knots[0], values[censored < 0].min(initial=np.inf) - margin)
    knots[-1] = max(knots[-1], values[censored > 0].max(initial=-np.inf) + margin)
    return replace(target, knots=knots)
