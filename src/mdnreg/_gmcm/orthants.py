"""The CDF of a Gaussian mixture, for many points at once."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri
lazy from scipy.stats import qmc

from mdnreg._core import copula as core
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.types import Array
lazy from mdnreg._gmcm.latent import LatentMixture

# The maximum number of Sobol points for a row and component. Most use a quarter of them, or fewer.
MAX_DRAWS = 4096
# Standardized limits are clipped to this magnitude, beyond which the normal tail underflows to 0.
MAX_ABS_LIMIT = 40.0
# Under a negative correlation, quadrature subtracts from the product of the marginal probabilities.
# A result below this fraction of that product has lost too many digits, so it is sampled instead.
MIN_QUADRATURE_FRACTION = 1e-7
# The rows in a block for one or two columns, and the product of rows, components and columns for
# more, where each row is sampled.
QUADRATURE_BLOCK_ROWS = 2**14
MONTE_CARLO_BLOCK_COST = 4096
# With many components, this many rows amortize the calls for each one.
MIN_MONTE_CARLO_BLOCK_ROWS = 32
LEGENDRE_NODES, LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(16)


class OrthantIntegrator:
    """Uses quadrature for two columns, and otherwise quasi-random draws that all rows share.

    If `is_upper`, the probabilities are those of exceeding every limit.
    """

    def __init__(
        self, mixture: LatentMixture, rng: np.random.Generator, *, is_upper: bool = False
    ) -> None:
        self._weights, self._means, covariances = mixture.parameters
        self._level_columns = mixture.level_columns
        scales = np.sqrt(covariances.diagonal(0, 1, 2))
        self._correlations = covariances / (scales[:, :, None] * scales[:, None, :])
        self._signed_scales = -scales if is_upper else scales
        self._seed = int(rng.integers(2**63))
        d = self._means.shape[1]
        self.block_row_count = QUADRATURE_BLOCK_ROWS
        if d == 2:
            self._quadratures = [_build_quadrature(rho) for rho in self._correlations[:, 0, 1]]
        elif d > 2:
            self.block_row_count = get_block_size(
                self._means.size, MONTE_CARLO_BLOCK_COST, min_rows=MIN_MONTE_CARLO_BLOCK_ROWS
            )

    @cached_property
    def _draws(self) -> Array:
        if not (n_dimensions := self._means.shape[1] - 1):
            return np.empty((0, MAX_DRAWS))
        return np.ascontiguousarray(qmc.Sobol(n_dimensions, rng=self._seed).random(MAX_DRAWS).T)

    def compute_probabilities(self, y: Array) -> Array:
        """Return the probabilities at (d, n) limits. NaN sets no limit."""
        out = self._integrate_bivariate(y) if len(y) == 2 else self._integrate_by_sampling(y)
        return np.minimum(out, 1.0, out=out)

    def _generate_limits(self, y: Array) -> Iterator[Array]:
        """Yield each component's standardized limits."""
        # A level column's latent variable is standard normal, and independent of the others.
        scales = self._signed_scales[:, :, None]
        level_limits = {
            j: np.sign(scales[:, j]) * ndtri(column.compute_component_cdfs(y[j]))
            for j, column in self._level_columns.items()
        }
        for k, means in enumerate(self._means[:, :, None]):
            standardized = (y - means) / scales[k]
            for j, limits in level_limits.items():
                standardized[j] = limits[k]
            yield np.maximum(np.fmin(standardized, MAX_ABS_LIMIT), -MAX_ABS_LIMIT, order="C")

    def _integrate_by_sampling(self, y: Array) -> Array:
        out = np.zeros(y.shape[1])
        for k, limits in enumerate(self._generate_limits(y)):
            orthant = core.TiltedOrthant(self._correlations[k], self._draws)
            orthant.add_cdf(limits, self._weights[k], out)
        return out

    def _integrate_bivariate(self, y: Array) -> Array:
        out, signs = np.zeros(y.shape[1]), np.sign(self._correlations[:, 0, 1])
        for k, limits in enumerate(self._generate_limits(y)):
            core.add_bivariate_cdf(limits, signs[k], self._quadratures[k], self._weights[k], out)
        if not len(rows := np.flatnonzero(out < MIN_QUADRATURE_FRACTION)):
            return out
        marginals = ndtr(list(self._generate_limits(y[:, rows])))
        products = (self._weights * (signs < 0)) @ marginals.prod(axis=1)
        if len(rows := rows[out[rows] < MIN_QUADRATURE_FRACTION * products]):
            out[rows] = self._integrate_by_sampling(y[:, rows])
        return out


def _build_quadrature(rho: float) -> Array:
    """Return the quadrature rule of `core.add_bivariate_cdf` for the correlation `rho`.

    Substituting cos(angle) for the correlation makes the integrand bounded. It is steepest as the
    magnitude of the correlation approaches 1, so the panels shrink geometrically towards that end.
    """
    min_angle = np.arccos(min(abs(rho), 1 - 1e-16))
    n_panels = 2 + int(np.log2(np.pi / 2 / min_angle))
    edges = min_angle * (np.pi / 2 / min_angle) ** (np.arange(n_panels + 1) / n_panels)
    half_widths = (edges[1:, None] - edges[:-1, None]) / 2
    angles = (edges[:-1, None] + half_widths * (1 + LEGENDRE_NODES)).ravel()
    weights = (half_widths * LEGENDRE_WEIGHTS).ravel()
    return np.array([weights / (2 * np.pi), np.sin(angles) ** -2, 1 / (1 + np.cos(angles))])
