"""A linear trend that is removed in double precision from targets that it explains almost exactly.

Stochastic training in single precision reproduces a straight line to about three digits. Below that
level its error, and not the noise, would set the width of the density.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lstsq

from mdnreg._data.chunked_dataset import Chunk
from mdnreg._data.column_options import UNBOUNDED
from mdnreg._data.column_statistics import detect_resolution
from mdnreg._data.dataset import Batch
from mdnreg._mdn import defaults
from mdnreg._mdn.target_options import TargetOptions
from mdnreg._utils.types import Array, Indices


@dataclass(frozen=True)
class LinearTrend:
    """(X[:, columns] - centers) @ coefficients. A target without a trend has zero coefficients."""

    columns: Indices
    centers: Array
    coefficients: Array
    # The standard deviation of each column.
    scales: Array

    def evaluate(self, X: Array) -> Array:
        """Return the (n, c) trend. A missing feature takes the value of its center."""
        bound = defaults.MAX_TREND_FEATURE
        deviations = np.clip(X[:, self.columns], -bound, bound) - self.centers
        deviations[np.isnan(deviations)] = 0
        return deviations @ self.coefficients

    def compute_missing_variances(self, X: Array) -> Array:
        """Return the (n, c) variance of the trend that is due to each row's missing features."""
        bound = defaults.MAX_TARGET_SCALE
        with np.errstate(over="ignore"):
            deviations = np.clip(self.coefficients * self.scales[:, None], -bound, bound)
        return np.isnan(X[:, self.columns]) @ deviations**2

    def remove_from_chunk(self, chunk: Chunk) -> Chunk:
        """Return the chunk with residuals as its targets. Any censoring flags are kept."""
        y = chunk.y.astype(np.float64)
        y[:, : self.coefficients.shape[1]] -= self.evaluate(chunk.X.astype(np.float64))
        return replace(chunk, y=y)


def fit_trend(
    sample: Batch, columns: Sequence[int], options: Sequence[TargetOptions]
) -> tuple[LinearTrend | None, Sequence[TargetOptions]]:
    """Return the trend on the given feature `columns`, if any, and the options of the residuals."""
    features, y = sample.X[:, columns], sample.y[:, : len(options)]
    lows, highs = features.min(axis=0), features.max(axis=0)
    is_used = (lows < highs) & (np.maximum(-lows, highs) < defaults.MAX_TREND_FEATURE)
    if not 0 < defaults.MIN_TREND_ROWS_PER_FEATURE * is_used.sum() <= len(sample):
        return None, options
    weights = sample.sample_weight / sample.weight_sum
    centers, ranges = weights @ features[:, is_used], (highs - lows)[is_used]
    roots = np.sqrt(weights)[:, None]
    design = (features[:, is_used] - centers) / ranges * roots
    y_scales = np.abs(y).max(axis=0) + np.finfo(float).tiny
    centered = (y / y_scales - weights @ (y / y_scales)) * roots
    solution = lstsq(design, centered, cond=defaults.TREND_CONDITION, lapack_driver="gelsy")[0]
    residual_norms = np.linalg.norm(centered - design @ solution, axis=0)
    has_trend = residual_norms < defaults.MAX_TREND_RESIDUAL * np.linalg.norm(centered, axis=0)
    # Residuals that are only rounding errors have no density to fit.
    has_trend &= residual_norms > defaults.MIN_TREND_RESIDUAL
    has_trend &= [_may_have_trend(entry) for entry in options]
    if not has_trend.any():
        return None, options
    coefficients = solution / ranges[:, None] * (y_scales * has_trend)
    scales = np.linalg.norm(design, axis=0) * ranges
    trend = LinearTrend(np.asarray(columns, np.intp)[is_used], centers, coefficients, scales)
    return trend, [
        _make_residual_options(entry, values) if is_removed else entry
        for entry, values, is_removed in zip(options, y.T, has_trend, strict=True)
    ]


def _may_have_trend(options: TargetOptions) -> bool:
    column = options.column
    return options.may_transform and not column.discrete and column.bounds in (None, UNBOUNDED)


def _make_residual_options(options: TargetOptions, y: Array) -> TargetOptions:
    """Residuals have the rounding error of the target, but neither its lattice nor its bounds."""
    resolution = options.column.resolution
    if resolution is None:
        resolution = detect_resolution(np.unique(y))
    column = replace(options.column, resolution=resolution, bounds=UNBOUNDED, discrete=False)
    return replace(options, column=column, may_transform=False, value_range=None)
