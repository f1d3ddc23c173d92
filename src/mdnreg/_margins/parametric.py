"""Margins from the continuous distributions of `scipy.stats`, which is imported on first use."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtr, ndtri_exp

from mdnreg._data.column_statistics import compute_quantiles, estimate_location_scale
from mdnreg._margins import defaults
from mdnreg._margins.column import Column
from mdnreg._utils import scipy_distributions as scipy_api
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array
from mdnreg.distributions._warp import LOG_SQRT_TWO_PI

LOG_SMALLEST_SUBNORMAL = float(np.log(np.finfo(float).smallest_subnormal))
# Beyond this normal score, the tail probability underflows.
UNDERFLOW_NORMAL_SCORE = 37.0


@dataclass(frozen=True)
class ScipyMargin(PickleFieldsMixin):
    """A family with its shapes, location and scale, or a random variable with no `parameters`.

    `family` is a copy, which keeps any state such as the parameterization of ``levy_stable``.
    """

    family: Any
    parameters: Array

    @classmethod
    def from_distribution(cls, distribution: Any, x: Array, sample_weight: Array) -> Self:
        """Fit a family such as ``scipy.stats.gamma`` to `x`, or keep a given distribution."""
        family = _copy_family(distribution)
        if scipy_api.is_random_variable(distribution):
            parameters = np.empty(0)
        elif scipy_api.is_scipy_distribution(distribution):
            parameters = _get_frozen_parameters(family, distribution)
        else:
            parameters = _fit_parameters(family, Column(x, sample_weight))
        margin = cls(family, parameters)
        low, high = margin.support
        if np.ndim(low):
            raise ValueError(
                f"The parameters of a {margin.name} margin must be scalars; got shape {low.shape}."
            )
        if np.isnan(low) or not np.isfinite(parameters).all():
            description = parameters.tolist() or f"of {margin._working_copy}"
            raise ValueError(f"{margin.name} does not allow the parameters {description}.")
        if x.min() < low or x.max() > high:
            raise ValueError(
                f"The data range [{x.min():g}, {x.max():g}] is outside the support "
                f"[{low:g}, {high:g}] of this {margin.name} distribution."
            )
        return margin

    @property
    def name(self) -> str:
        return scipy_api.format_scipy_name(self._working_copy)

    @property
    def support(self) -> tuple[Any, Any]:
        return self._evaluate("support")

    def forward(self, x: Array) -> tuple[Array, Array]:
        values, (low, high), scale = np.ravel(x), self.support, self._compute_scale()
        # A fit often puts an end of the support on a value, whose normal score must stay finite.
        inset = 1e-12 * scale
        with np.errstate(all="ignore"):
            interior = np.where(values == low, np.nextafter(low + inset, high), values)
            interior = np.where(values == high, np.nextafter(high - inset, low), interior)
            is_upper = interior > self._evaluate("median")
            log_tail = np.empty(len(values))
            log_tail[is_upper] = self._evaluate("logccdf", interior[is_upper])
            log_tail[~is_upper] = self._evaluate("logcdf", interior[~is_upper])
            log_density = self._evaluate("logpdf", interior)
            # Many families take the log of a tail probability that has underflowed. That far out,
            # the log of the standardized density approximates it to within a few percent.
            has_underflowed = log_tail == -np.inf
            log_tail[has_underflowed] = np.minimum(
                log_density[has_underflowed] + np.log(scale), LOG_SMALLEST_SUBNORMAL
            )
            z = np.where(is_upper, -1, 1) * ndtri_exp(log_tail)
            log_derivative = log_density + 0.5 * z * z + LOG_SQRT_TWO_PI
        z[(values < low) | (values == -np.inf)] = -np.inf
        z[(values > high) | (values == np.inf)] = np.inf
        log_derivative[np.isinf(z)] = -np.inf
        return z.reshape(np.shape(x)), log_derivative.reshape(np.shape(x))

    def inverse(self, z: Array) -> Array:
        normal_scores = np.ravel(z)
        magnitudes = np.minimum(np.abs(normal_scores), UNDERFLOW_NORMAL_SCORE)
        tail = ndtr(-np.where(np.isinf(normal_scores), np.inf, magnitudes))
        x, is_upper = np.empty(len(normal_scores)), normal_scores > 0
        with np.errstate(all="ignore"):
            x[is_upper] = self._evaluate("iccdf", tail[is_upper])
            x[~is_upper] = self._evaluate("icdf", tail[~is_upper])
        return x.reshape(np.shape(z))

    @property
    def knots(self) -> Array:
        points = self.inverse(np.linspace(-8, 8, 257))
        return np.unique(points[np.isfinite(points)])

    @cached_property
    def _working_copy(self) -> Any:
        """A random variable caches state when it is used, which must not reach a pickle."""
        if not scipy_api.is_random_variable(self.family):
            return self.family
        return scipy_api.restore_normals(copy.deepcopy(self.family))

    def _evaluate(self, name: str, *arguments: Any) -> Any:
        return scipy_api.get_method(self._working_copy, name, *self.parameters)(*arguments)

    def _compute_scale(self) -> float:
        """Return the scale parameter, or the interquartile range of a random variable."""
        if len(self.parameters):
            return self.parameters[-1]
        return np.ptp(self._evaluate("icdf", np.array([0.25, 0.75])))


def _copy_family(distribution: Any) -> Any:
    """Return a copy of the family of a frozen distribution, or else of `distribution` itself."""
    if not (
        scipy_api.is_scipy_distribution(distribution) or scipy_api.is_scipy_family(distribution)
    ):
        raise TypeError(
            "A margin must be a continuous family or distribution of SciPy, such as scipy.stats."
            f"gamma, scipy.stats.gamma(2.0) or scipy.stats.Normal(); got {distribution!r}."
        )
    if scipy_api.is_discrete(distribution):
        raise TypeError(
            f"A margin must be continuous, but {scipy_api.format_scipy_name(distribution)} is "
            'discrete. Use marginals="auto" with discrete=True.'
        )
    return scipy_api.restore_normals(copy.deepcopy(getattr(distribution, "dist", distribution)))


def _get_frozen_parameters(family: Any, frozen: Any) -> Array:
    """Return the shapes, location and scale of a frozen distribution or a histogram."""
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    values = {"loc": 0.0, "scale": 1.0}
    if hasattr(frozen, "dist"):
        values |= dict(zip(names, frozen.args, strict=False)) | frozen.kwds
    for name, value in values.items():
        if np.ndim(value):
            raise ValueError(
                f"The parameters of a {family.name} margin must be scalars; "
                f"got {name} of shape {np.shape(value)}."
            )
    return np.array([values[name] for name in names], dtype=float)


def _fit_parameters(family: Any, column: Column) -> Array:
    """Maximize the likelihood, on standardized values since SciPy's optimizers depend on scale."""
    values, counts = column.value_counts
    location, scale = estimate_location_scale(values, counts)
    values = (values - location) / scale
    max_rows = max(defaults.MAX_REPEATED_ROWS, len(column.x))
    can_repeat_rows = column.weight_sum <= max_rows and (counts == np.rint(counts)).all()
    if can_repeat_rows:
        sample = values.repeat(counts.astype(np.intp))
    else:
        levels = np.arange(0.5, defaults.N_INITIAL_FIT_QUANTILES) / defaults.N_INITIAL_FIT_QUANTILES
        # The extremes are included so that the support of the initial fit covers every value.
        sample = np.r_[values[0], compute_quantiles(values, counts, levels), values[-1]]

    def compute_loss(parameters: Array) -> float:
        mean_log_likelihood = counts @ family.logpdf(values, *parameters) / column.weight_sum
        return -mean_log_likelihood if np.isfinite(mean_log_likelihood) else np.inf

    with np.errstate(all="ignore"):
        parameters = np.array(family.fit(sample), dtype=float)
        if not can_repeat_rows:
            options = {"xatol": 1e-6, "fatol": 1e-10}
            parameters = minimize(compute_loss, parameters, method="Nelder-Mead", options=options).x
    # If the support ends on an extreme value, rounding must not leave that value outside it.
    low, high = family.support(*parameters)
    tolerance = 1e-15 * (abs(location) / scale + np.abs(values).max())
    if values[0] - low < tolerance:
        parameters[-2] -= tolerance
        high -= tolerance
    if high - values[-1] < tolerance:
        span = abs(high - parameters[-2])
        if span > tolerance:
            parameters[-1] *= 1 + 3 * tolerance / span
        else:
            parameters[-2] += tolerance
    parameters[-2:] *= scale
    parameters[-2] += location
    return parameters
