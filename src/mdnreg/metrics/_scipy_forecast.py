"""SciPy's distributions, with the methods that the metrics call on a forecast."""

import copy
from typing import Any, Self

import numpy as np

from mdnreg._utils import scipy_distributions as scipy_api
from mdnreg._utils.types import Array, Indices
from mdnreg.distributions import JointMixture
from mdnreg.distributions._schema import ColumnSchema

# The Gauss-Legendre nodes of the CRPS on each side of the observation. They give about 7 digits
# for a smooth quantile function.
CRPS_NODE_COUNT = 96
# The CRPS of a discrete distribution is summed between these tail probabilities, unless that takes
# more terms than this. The steps of the quantile function are then small enough to integrate.
LATTICE_TAIL_PROBABILITY = 1e-12
MAX_LATTICE_TERMS = 4096
# A highest-density region is a union of these many intervals of equal probability.
HDR_CELL_COUNT = 1000
# A cell with less than this fraction of its tail's probability has lost half its digits.
MIN_RELATIVE_CELL_MASS = 1e-8
TAIL_METHOD_NAMES = "cdf", "ccdf", "logcdf", "logccdf"


def convert_scipy_distribution(model: Any) -> Any:
    """Return a forecast for a distribution of SciPy, and any other `model` unchanged."""
    if scipy_api.is_multivariate_normal(model):
        scales = np.sqrt(np.diag(model.cov))
        factor = np.linalg.cholesky(model.cov / np.outer(scales, scales))
        return JointMixture(1.0, model.mean, scales, correlation_factors=factor)
    return ScipyForecast(model) if scipy_api.is_scipy_distribution(model) else model


class ScipyForecast:
    """A univariate distribution whose parameters are scalars, or have one entry for each row."""

    period = None

    def __init__(self, distribution: Any) -> None:
        self._distribution = scipy_api.restore_normals(distribution)
        lows = np.asarray(distribution.support()[0])
        name = scipy_api.format_scipy_name(distribution)
        if lows.ndim > 1 or not lows.size:
            raise ValueError(
                f"The parameters of model, a {name} distribution, must be scalars or have shape "
                f"(n,); got shape {lows.shape}."
            )
        if np.isnan(lows).any():
            raise ValueError(
                f"model is a {name} distribution with invalid parameters in row "
                f"{np.isnan(lows).argmax()}."
            )
        values = getattr(getattr(distribution, "dist", distribution), "xk", np.zeros(1))
        if (np.diff(values) % 1).any():
            raise ValueError(f"The values of model must differ by integers; got {values}.")
        self._n_all_rows = lows.size
        self._rows: Indices = np.arange(lows.size)
        is_discrete = scipy_api.is_discrete(distribution)
        self.schema = ColumnSchema(resolution=float(is_discrete), is_discrete=is_discrete)
        # The cdf of a discrete random variable interpolates between the integers.
        self._needs_integers = is_discrete and scipy_api.is_random_variable(distribution)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> Self:
        subset = copy.copy(self)
        subset._rows = np.atleast_1d(self._rows[rows])
        return subset

    def logpdf(self, y: Array) -> Array:
        return self._evaluate("logpmf" if self.schema.is_discrete else "logpdf", y.ravel())

    def pmf(self, y: Array) -> Array:
        return self._evaluate("pmf", y) if self.schema.is_discrete else np.zeros(len(y))

    def cdf(self, y: Array) -> Array:
        return self._evaluate("cdf", y)

    def interval(self, coverage: float) -> tuple[Array, Array]:
        tail = (1 - coverage) / 2
        return self._evaluate("icdf", tail), self._evaluate("iccdf", tail)

    def compute_log_cell_density(self, y: Array, resolution: float) -> Array:
        """Return log(P(y - h / 2 < Y <= y + h / 2) / h), for h = `resolution`, in either tail."""
        lows, highs, is_upper = y - resolution / 2, y + resolution / 2, self.cdf(y) > 0.5
        outer, inner = np.where(
            is_upper,
            [self._evaluate("logccdf", lows), self._evaluate("logccdf", highs)],
            [self._evaluate("logcdf", highs), self._evaluate("logcdf", lows)],
        )
        with np.errstate(all="ignore"):
            fractions = -np.expm1(inner - outer)
            log_density = outer + np.log(fractions / resolution)
        at_center = self.logpdf(y) - (np.log(resolution) if self.schema.is_discrete else 0)
        return np.where(fractions > MIN_RELATIVE_CELL_MASS, log_density, at_center)

    def crps(self, y: Array) -> Array:
        """Return twice the integral of the pinball loss over the levels of the quantiles."""
        if self.schema.is_discrete:
            lows, highs = self.interval(1 - 2 * LATTICE_TAIL_PROBABILITY)
            if (n_terms := (highs - lows).max()) <= MAX_LATTICE_TERMS:
                return self._sum_crps(y, lows, int(n_terms))
        nodes, weights = np.polynomial.legendre.leggauss(CRPS_NODE_COUNT)
        # This substitution concentrates the nodes at the ends, where a quantile may diverge.
        angles = np.pi / 4 * (nodes + 1)
        fractions, weights = np.sin(angles) ** 2, np.pi / 4 * weights * np.sin(2 * angles)
        scores = np.zeros(len(y))
        for tail_name, quantile_name, sign in ("cdf", "icdf", 1), ("ccdf", "iccdf", -1):
            tail = self._evaluate(tail_name, y)
            for fraction, weight in zip(fractions, weights, strict=True):
                levels = fraction * tail
                distances = sign * (y - self._evaluate(quantile_name, levels))
                scores += (
                    2 * weight * tail * levels * np.where(np.isfinite(distances), distances, 0)
                )
        return scores

    def hdr(self, coverage: float) -> Array:
        """Return the (n, m, 2) intervals of the highest-density region, padded with NaN."""
        levels = (np.arange(HDR_CELL_COUNT) + 0.5) / HDR_CELL_COUNT
        centers = np.array([self._evaluate("icdf", level) for level in levels])
        log_densities = np.array([self.logpdf(values) for values in centers])
        order = np.argsort(-log_densities, axis=0, kind="stable")
        is_inside = order.argsort(axis=0) < max(round(coverage * HDR_CELL_COUNT), 1)
        is_inside = np.pad(is_inside, [(1, 1), (0, 0)]).T
        # Each row alternates between the start of a run of cells and the index after its end.
        rows, edges = np.nonzero(np.diff(is_inside))
        ranks = np.arange(len(rows)) - rows.searchsorted(rows)
        ends = np.full((len(self), ranks.max() + 1), np.nan)
        if self.schema.is_discrete:
            ends[rows, ranks] = centers[edges - ranks % 2, rows]
        else:
            edge_levels = np.full(ends.shape, np.nan)
            edge_levels[rows, ranks] = edges / HDR_CELL_COUNT
            ends = np.column_stack([self._evaluate("icdf", column) for column in edge_levels.T])
        return ends.reshape(len(self), -1, 2)

    def _sum_crps(self, y: Array, lows: Array, n_terms: int) -> Array:
        """Integrate (cdf(t) - [y <= t])**2 exactly, over `n_terms` unit steps from `lows`."""
        scores = np.maximum(lows - y, 0) + np.maximum(y - lows - n_terms, 0)
        for index in range(n_terms):
            cdf, length_below_y = self.cdf(lows + index), np.clip(y - lows - index, 0, 1)
            scores += cdf**2 * length_below_y + (1 - cdf) ** 2 * (1 - length_below_y)
        return scores

    def _evaluate(self, name: str, values: Any) -> Array:
        """Apply the SciPy method `name` to a scalar, or to a vector that broadcasts to the rows."""
        method, values = scipy_api.get_method(self._distribution, name), np.atleast_1d(values)
        if self._needs_integers and name in TAIL_METHOD_NAMES:
            values = np.floor(values)
        with np.errstate(all="ignore"):
            if self._n_all_rows == 1:
                return np.asarray(method(values), float)
            # A random variable cannot be indexed, so the other rows get a NaN, which SciPy skips.
            arguments = np.full(self._n_all_rows, np.nan)
            arguments[self._rows] = values
            return np.asarray(method(arguments), float)[self._rows]
