"""A continuous `Warped` distribution under an increasing affine map that differs by row."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from mdnreg._utils.arrays import as_sample_weight
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array, Seed
from mdnreg.distributions import _checks as checks
from mdnreg.distributions._base import VariancePart
from mdnreg.distributions._defaults import MIN_MODE_DIP, MIN_MODE_MASS
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._results import Interval, Modes
from mdnreg.distributions._warped import VALUES_PER_BLOCK, Warped

# `average` gives each row a kernel between adjacent quantiles at these normal scores.
AVERAGE_NORMAL_SCORES = np.linspace(-6, 6, 241)
# Kernels whose scale is this fraction of their spacing sum to a density with a ripple of 0.2%.
AVERAGE_SCALE_FRACTION = 0.6
# The kernels of this many rows take a few MB.
AVERAGE_BLOCK_ROWS = 1024


class RescaledWarped(Warped):
    """The distribution of offsets + factors * W, for a `Warped` W without point masses.

    A shared transform cannot move one row past its bounds, which extrapolation has to.
    """

    def __init__(self, original: Warped, offsets: Array, factors: Array) -> None:
        super().__init__(original._base, original._transform)
        self._offsets, self._factors = offsets, factors

    def __getitem__(self, rows: int | slice | ArrayLike) -> Self:
        subset, indices = super().__getitem__(rows), np.arange(len(self))[rows]  # type: ignore[index]
        subset._offsets = np.atleast_1d(self._offsets[indices])
        subset._factors = np.atleast_1d(self._factors[indices])
        return subset

    def average(self, sample_weight: ArrayLike | None = None) -> Mixture:  # type: ignore[override]
        """The weighted mean of the rows' densities, as a `Mixture`: they share no transform."""
        row_weights = as_sample_weight(sample_weight, len(self))
        row_weights /= row_weights.max()
        levels = ndtr(AVERAGE_NORMAL_SCORES)
        kernels = np.empty((3, 0))
        for rows in split_rows(len(self), AVERAGE_BLOCK_ROWS):
            quantiles = self[rows].icdf(levels, outer=True)
            widths = np.diff(quantiles)
            block = [
                np.outer(row_weights[rows], np.diff(levels)),
                quantiles[:, :-1] + widths / 2,
                np.clip(AVERAGE_SCALE_FRACTION * widths, checks.MIN_SCALE, checks.MAX_SCALE),
            ]
            weights, means, scales = np.hstack([kernels, np.reshape(block, (3, -1))])
            if weights.any():
                mixture = Mixture(1.0, means[:, None], scales[:, None], n_threads=self.n_threads)
                result = mixture.average(weights)
                kernels = np.vstack([weights.sum() * result.weights, result.means, result.scales])
        return result

    @property
    def _original(self) -> Warped:
        return Warped(self._base, self._transform)

    def _rescale(self, values: Array) -> Array:
        """Map values of W whose first axis is the rows."""
        return (self._offsets + self._factors * values.T).T

    def _rescale_quantiles(self, values: Array, outer: bool) -> Array:
        """Map values of W whose row axis is the first if `outer`, and otherwise the last."""
        return self._rescale_in_place(values.T).T if outer else self._rescale_in_place(values)

    def _rescale_in_place(self, values: Array) -> Array:
        """Map values of W whose last axis is the rows."""
        values *= self._factors
        values += self._offsets
        return values

    def _get_factors(self, outer: bool) -> Array:
        """Return the factors, shaped to broadcast with the result of a method."""
        return self._factors[:, None] if outer else self._factors

    def _evaluate(self, method: Callable[..., Array], y: ArrayLike, outer: bool) -> Array:
        """Return `method` of W at the values that map to `y`."""
        values = checks.as_finite_array("y", y)
        self._base._get_result_shape("y", values, outer)
        if not outer:
            return method(self._original, self._restore(checks.align_with_result(values)))
        result = np.empty((len(self), values.size))
        for rows in split_rows(len(self), get_block_size(values.size, VALUES_PER_BLOCK)):
            subset = self[rows]
            result[rows] = method(subset._original, subset._restore(values.reshape(1, -1, 1)))[0].T
        return result

    def _restore(self, y: Array) -> Array:
        """Return the values of W that map to `y`, whose last axis is the rows."""
        with np.errstate(over="ignore"):
            return np.nan_to_num((y - self._offsets) / self._factors)

    @property
    def means(self) -> Array:
        return self._rescale(self._original.means)

    @property
    def scales(self) -> Array:
        return self._factors[:, None] * self._original.scales

    def logpdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        log_density = self._evaluate(Warped.logpdf, y, outer)
        log_density -= np.log(self._get_factors(outer))
        return log_density

    def cdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        return self._evaluate(Warped.cdf, y, outer)

    def ccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        return self._evaluate(Warped.ccdf, y, outer)

    def logcdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        return self._evaluate(Warped.logcdf, y, outer)

    def logccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        return self._evaluate(Warped.logccdf, y, outer)

    def crps(self, y: ArrayLike, *, outer: bool = False) -> Array:
        scores = self._evaluate(Warped.crps, y, outer)
        scores *= self._get_factors(outer)
        return scores

    def responsibilities(self, y: ArrayLike) -> Array:
        column, _ = self._base._pair_with_rows("y", checks.as_finite_array("y", y))
        return self._original.responsibilities(self._restore(column[:, 0]))

    def icdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        return self._rescale_quantiles(self._original.icdf(u, outer=outer), outer)

    def iccdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        return self._rescale_quantiles(self._original.iccdf(u, outer=outer), outer)

    def tail_mean(self, u: ArrayLike, *, outer: bool = False) -> Array:
        return self._rescale_quantiles(self._original.tail_mean(u, outer=outer), outer)

    def median(self) -> Array:
        return self._rescale(self._original.median())

    def mean(self) -> Array:
        return self._rescale(self._original.mean())

    def mode(self) -> Array:
        return self._rescale(self._original.mode())

    def modes(self, min_mass: float = MIN_MODE_MASS, *, min_dip: float = MIN_MODE_DIP) -> Modes:
        locations, masses = self._original.modes(min_mass, min_dip=min_dip)
        return Modes(self._rescale(locations), masses)

    def hdr(self, coverage: ArrayLike) -> Array:
        return self._rescale(self._original.hdr(coverage))

    def interval(self, coverage: ArrayLike) -> Interval:
        return Interval(*map(self._rescale, self._original.interval(coverage)))

    def support(self) -> Interval:
        return Interval(*map(self._rescale, self._original.support()))

    def sample(self, shape: int | Sequence[int] = (), *, rng: Seed = None) -> Array:
        return self._rescale_in_place(self._original.sample(shape, rng=rng))

    def variance(self, part: VariancePart = "total") -> Array:
        with np.errstate(over="ignore", under="ignore"):
            return self._factors**2 * self._original.variance(part)

    def standard_deviation(self) -> Array:
        return self._factors * self._original.standard_deviation()

    def entropy(self) -> Array:
        return self._original.entropy() + np.log(self._factors)
