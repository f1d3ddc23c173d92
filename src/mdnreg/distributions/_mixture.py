"""Mixtures over one target, on the line or on the circle."""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._core import mixture1d as core
from mdnreg._utils.arrays import as_float_array
from mdnreg._utils.checks import check_n_threads
from mdnreg._utils.types import Array
from mdnreg.distributions import _checks as checks
from mdnreg.distributions._base import (
    MAX_VALUES_PER_LANE,
    TILE_ROWS,
    Arguments,
    BaseMixture,
    select_rows,
    sort_univariate_modes,
)
from mdnreg.distributions._defaults import MAX_PRODUCT_KERNELS, MIN_MODE_DIP, MIN_MODE_MASS
from mdnreg.distributions._domain import Domain, QuantileFunction, make_domain
from mdnreg.distributions._results import Interval, Modes
from mdnreg.distributions._tail_mean import compute_tail_mean
lazy from mdnreg.distributions._product import multiply_distributions
lazy from mdnreg.distributions._warped import Warped

# The approximate number of passes over the kernels, which sets the block size of each function.
TAIL_COST, SEARCH_COST, QUADRATURE_COST = 2, 10, 500

_ONE_ROW = np.empty((1, 1))


class Mixture(BaseMixture):
    """One mixture of K kernels over a single target for each of n rows.

    An argument of a method is a scalar or has one value per row, as (n,) or (n, 1), and the result
    has shape (n,). With ``outer=True``, m values are applied to every row and the result is (n, m).
    A distribution of one row accepts any number of values. The methods that take `outer` also
    accept an array of ``shape + (n,)``, as `sample` returns, and the result then has that shape.

    Parameters
    ----------
    weights, means, scales : array_like
        They broadcast to (n, K), so a 1-D array is shared by all rows. Each row of weights sums
        to 1. Arrays of float64 are not copied, and column-major ones are read fastest.
    period : float, optional
        Makes the kernels circular normal, with concentration ``(period / (2 pi scale))**2``. An
        infinite scale is then the uniform density. Without a period the kernels are Gaussian.
    model_variances : array_like, optional
        The part of each kernel's ``scale**2`` that is uncertainty about the model.
    n_threads : int, optional
        The default is every available core. Results do not depend on it.

    Examples
    --------
    >>> from mdnreg.distributions import Mixture
    >>> dist = Mixture([[0.7, 0.3], [0.2, 0.8]], means=[-2.0, 3.0], scales=[0.5, 1.0])
    >>> dist.mode().round(3)
    array([-2.,  3.])
    >>> dist.cdf(0.0).round(3)
    array([0.7  , 0.201])
    >>> Mixture([1.0], [350.0], [20.0], period=360).interval(0.9).high.round()
    array([24.])
    """

    _domain: Domain

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        scales: ArrayLike,
        *,
        period: float | None = None,
        model_variances: ArrayLike | None = None,
        n_threads: int | None = None,
    ) -> None:
        period = checks.check_period(period)
        n_threads = check_n_threads(n_threads)
        arrays = {
            "weights": checks.as_finite_array("weights", weights),
            "means": checks.as_finite_array("means", means),
            "scales": as_float_array("scales", scales),
        }
        if model_variances is not None:
            arrays["model_variances"] = checks.as_finite_array("model_variances", model_variances)
        _, n_kernels = checks.compute_broadcast_shape(
            "(n, K)", {k: (v, 2) for k, v in arrays.items()}
        )
        checks.check_scales(arrays["scales"], period or 0.0)
        if model_variances is not None:
            checks.check_model_variances(arrays["model_variances"], arrays["scales"])
        if period and np.abs(arrays["means"]).max() > period:
            arrays["means"] = np.fmod(arrays["means"], period)
        self._set_parameters(
            checks.check_weights(arrays["weights"], n_kernels),
            arrays["means"],
            arrays["scales"],
            period,
            arrays.get("model_variances"),
            n_threads,
        )

    @classmethod
    def _from_validated(
        cls,
        weights: Array,
        means: Array,
        scales: Array,
        *,
        period: float | None = None,
        model_variances: Array | None = None,
        n_threads: int | None = None,
    ) -> Self:
        """Construct a mixture without validation, from valid 1-D or 2-D float64 arrays."""
        self = cls.__new__(cls)
        self._set_parameters(weights, means, scales, period, model_variances, n_threads)
        return self

    def _set_parameters(
        self,
        weights: Array,
        means: Array,
        scales: Array,
        period: float | None,
        model_variances: Array | None,
        n_threads: int | None,
    ) -> None:
        """Store the parameters, keeping a single row of each array that all rows share."""
        arrays = [weights, means, scales] + ([] if model_variances is None else [model_variances])
        self._n_rows, n_kernels = np.broadcast(*arrays, _ONE_ROW).shape
        self._weights, self._means, self._scales, *optional = [
            checks.collapse_shared_rows(array, (n_kernels,)) for array in arrays
        ]
        self._model_variances = optional[0] if optional else None
        self._domain, self.n_threads = make_domain(period), n_threads

    def __repr__(self) -> str:
        period = f", period {self.period:g}" if self.period else ""
        return f"<Mixture: {self._n_rows} rows, {self._weights.shape[1]} kernels{period}>"

    @property
    def period(self) -> float | None:
        """The period of the target, or None if it is on the line."""
        return self._domain.period or None

    @property
    def means(self) -> Array:
        """The kernels' means: a read-only array of shape (n, K)."""
        return self._broadcast_rows(self._domain.wrap_outputs(self._means))

    def pdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The density at y, per unit of y."""
        with np.errstate(under="ignore"):
            return np.exp(log_density := self.logpdf(y, outer=outer), out=log_density)

    def logpdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log of the density at y, finite until the square of y's distance overflows."""
        return self._evaluate_at(core.logpdf, "y", self._check_targets(y), outer, cost=TAIL_COST)

    def pmf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability of exactly y. It is 0, since every kernel has a density."""
        return np.zeros_like(self.logpdf(y, outer=outer))

    def cdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability below y. For angles it runs from 0 at 0 to 1 at the period."""
        return self._evaluate_tail(core.cdf, y, outer)

    def ccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability above y, accurate where ``1 - cdf(y)`` would round to 0."""
        return self._evaluate_tail(core.ccdf, y, outer)

    def logcdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log of `cdf`, accurate in both tails."""
        return self._evaluate_tail(core.logcdf, y, outer)

    def logccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log of `ccdf`, accurate in both tails."""
        return self._evaluate_tail(core.logccdf, y, outer)

    def icdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        """The quantile: the point with probability u below it."""
        return self._evaluate_quantile(core.icdf, u, outer)

    def iccdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        """The point with probability u above it."""
        return self._evaluate_quantile(core.iccdf, u, outer)

    def support(self) -> Interval:
        """The minimum and the maximum of each row: -inf and inf, or 0 and the period for angles."""
        low, high = (0.0, self.period) if self.period else (-np.inf, np.inf)
        return Interval(np.full(self._n_rows, low), np.full(self._n_rows, high))

    def tail_mean(self, u: ArrayLike, *, outer: bool = False) -> Array:
        """The mean of the quantiles above u, which is also called the expected shortfall.

        It is the mean at u = 0, and the upper end of the support at u = 1. Angles have none.
        """
        if self.period:
            raise ValueError(
                f"tail_mean is undefined for a circular target; got period={self.period:g}."
            )
        return compute_tail_mean(self, u, outer)

    def responsibilities(self, y: ArrayLike) -> Array:
        """The probability that each kernel produced y, of shape (n, K)."""
        column, n_rows = self._pair_with_rows("y", self._check_targets(y))
        out = np.empty((n_rows, self._weights.shape[1]), order="F")
        arguments = self._get_arguments() | {"y": column}
        return self._run_blocks(core.compute_responsibilities, arguments, out, TAIL_COST)

    def multiply(
        self, other: Mixture | Warped, *, max_kernels: int = MAX_PRODUCT_KERNELS
    ) -> Mixture | Warped:
        """The normalized product of this density and that of `other`, row by row.

        It combines a retrieval with a prior, or two independent retrievals. The product of two
        mixtures is exact, and has a kernel for each pair of kernels. If `other` is a `Warped`, the
        product is one too. It has no model variances.

        Parameters
        ----------
        other : Mixture or Warped
            It has the same period. An operand of one row is applied to every row of the other.
        max_kernels : int
            A row with more kernels than this, apart from negligible ones, has similar kernels
            merged. That preserves its mean and its variance.

        Examples
        --------
        >>> retrieval = Mixture([0.6, 0.4], [20.0, 200.0], 12.0, period=360)
        >>> retrieval.multiply(Mixture(1.0, 170.0, 40.0, period=360)).mode().round()
        array([198.])
        """
        return multiply_distributions(self, other, max_kernels)

    def mean(self) -> Array:
        """The mean of each row. For angles it is the mean direction."""
        if self._domain.period:
            return self._compute_moments()[:, 0]
        return self._compute_weighted_mean(self._means)

    def median(self) -> Array:
        """The median of each row. The circle is cut opposite the mean direction."""
        return self._compute_central_quantiles(np.full((1, 1), 0.5), self._n_rows, core.icdf)[0]

    def mode(self) -> Array:
        """The point of greatest density in each row."""
        cost = TAIL_COST if self._shares_kernels else SEARCH_COST
        if self._has_many_kernels:
            cost = QUADRATURE_COST
        return self._run_search(core.find_global_mode, cost)

    def modes(self, min_mass: float = MIN_MODE_MASS, *, min_dip: float = MIN_MODE_DIP) -> Modes:
        """The location and the probability of every mode, in order of decreasing mass.

        The mass of a mode is the probability between the two adjacent local minima of the density,
        regardless of the number of kernels there.

        Parameters
        ----------
        min_mass : float
            A mode with less mass is merged with the neighbour across the higher local minimum.
        min_dip : float
            Two modes are merged unless the density between them falls below that of the lower mode
            by this fraction.

        Returns
        -------
        locations, masses : ndarray of shape (n, n_modes)
            Padded with NaN. The masses of a row sum to 1.
        """
        thresholds = checks.check_merge_thresholds(min_mass, min_dip)
        return sort_univariate_modes(self._collect_pairs(core.find_modes, thresholds, self._n_rows))

    def hdr(self, coverage: ArrayLike) -> Array:
        """The highest-density region: the smallest set that holds the given probability.

        Parameters
        ----------
        coverage : float or array_like of shape (n,)
            Strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (n, n_intervals, 2)
            The endpoints of each interval, sorted by the low endpoint and padded with NaN. For
            angles, ``low > high`` in an interval that crosses 0.
        """
        levels = checks.as_probabilities("coverage", coverage, strict=True)
        column, n_rows = self._pair_with_rows("coverage", levels)
        intervals = self._collect_pairs(
            core.find_highest_density_region, {"coverage": column}, n_rows
        )
        return np.take_along_axis(intervals, np.argsort(intervals[:, :, :1], axis=1), axis=1)

    def interval(self, coverage: ArrayLike) -> Interval:
        """The interval about the median that leaves equal probability on each side.

        For angles, ``low > high`` where the interval crosses 0.

        Parameters
        ----------
        coverage : float or array_like of shape (n,)
            The probability inside the interval.
        """
        levels = checks.as_probabilities("coverage", coverage)
        column, n_rows = self._pair_with_rows("coverage", levels)
        low, high = self._compute_central_quantiles((1 - column) / 2, n_rows, core.icdf, core.iccdf)
        return Interval(low, high)

    def entropy(self) -> Array:
        """The differential entropy of each row, in nats."""
        return self._run_search(core.compute_entropy, QUADRATURE_COST)

    def crps(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The continuous ranked probability score, ``E|Y - y| - E|Y - Y'| / 2``. Lower is better.

        It is in the units of y. Between angles, distance is measured along the shorter arc.
        """
        points = self._check_targets(y)
        if self._domain.period:
            cost: float = QUADRATURE_COST if self._has_many_kernels else self._quantile_cost
            mixture = self._sort_kernels()
            return mixture._evaluate_at(core.compute_circular_crps, "y", points, outer, cost)
        if self._has_many_kernels:
            scores = self._evaluate_at(core.compute_gaussian_crps, "y", points, outer, TAIL_COST)
            pair_terms = self._run_search(core.integrate_pair_distances, QUADRATURE_COST)
            scores -= pair_terms[:, None] if outer else pair_terms
            return scores
        cost = TAIL_COST + self._weights.shape[1] / (32 if self._shares_kernels else 2)
        return self._evaluate_at(core.compute_gaussian_crps, "y", points, outer, cost)

    @property
    def _shares_kernels(self) -> bool:
        return len(self._means) == len(self._scales) == 1

    @property
    def _has_many_kernels(self) -> bool:
        """Whether the core's searches use a tree, and evaluate only the kernels near a point."""
        return self._weights.shape[1] >= core.MIN_INDEXED_KERNELS

    def _sort_kernels(self) -> Mixture:
        """Return the mixture with its kernels in order of their means, if the core needs that."""
        if not self._has_many_kernels:
            return self
        order = self._means.argsort(axis=1)
        weights, means, scales = (
            np.take_along_axis(array, order, axis=1)
            for array in (self.weights, self._means, self._scales)
        )
        return Mixture._from_validated(
            weights, means, scales, period=self.period, n_threads=self.n_threads
        )

    def _run_search(self, function: Callable[..., None], cost: float) -> Array:
        """Return the value for each row of a `function` that scans the whole support."""
        arguments, out = self._sort_kernels()._get_arguments(), np.empty((self._n_rows, 1))
        return self._run_blocks(function, arguments, out, cost)[:, 0]

    @property
    def _quantile_cost(self) -> int:
        return SEARCH_COST * self._domain.tail_cost_factor

    def _get_arguments(self) -> Arguments:
        """Return a new dict of the kernel parameters, as keyword arguments for `mixture1d`."""
        return {
            "weights": self._weights,
            "means": self._means,
            "scales": self._scales,
            "period": self._domain.period,
        }

    def _get_joint_arguments(self) -> Arguments:
        return {
            "weights": self._weights,
            "means": self._means[..., None],
            "scales": self._scales[..., None],
            "factors": None,
            "periods": np.array([self._domain.period]),
        }

    def _check_targets(self, y: ArrayLike) -> Array:
        """Convert y to a finite array. Angles are reduced exactly to (-period, period)."""
        return self._domain.reduce_inputs(checks.as_finite_array("y", y))

    def _pair_with_rows(self, name: str, values: Array) -> tuple[Array, int]:
        """Return `values` as a column, and the number of rows in the result."""
        if values.ndim == 0:
            return values.reshape(1, 1), self._n_rows
        if values.shape[1:] not in ((), (1,)) or self._n_rows not in (1, len(values)):
            raise ValueError(
                f"{name} must be a scalar or have one value for each of the {self._n_rows} rows, "
                f"but has shape {values.shape}. Where a method takes outer=True, that applies "
                "every value to every row."
            )
        checks.check_non_empty(name, values, self._n_rows)
        return values.reshape(-1, 1), len(values)

    def _get_result_shape(self, name: str, values: Array, outer: bool) -> tuple[int, ...]:
        """Validate the shape of `values`, and return that of a method's result for them."""
        if not checks.is_batch(values):
            if not outer:
                return (self._pair_with_rows(name, values)[1],)
        elif outer:
            raise ValueError(f"With outer=True, {name} must be 1-D, but has shape {values.shape}.")
        elif self._n_rows in (1, values.shape[-1]):
            return values.shape
        else:
            raise ValueError(
                f"The last axis of {name} must have one value for each of the {self._n_rows} "
                f"rows, but {name} has shape {values.shape}."
            )
        self._require_output_memory(values.size, "points")
        return self._n_rows, values.size

    def _evaluate_at(
        self,
        function: Callable[..., None],
        name: str,
        values: Array,
        outer: bool,
        cost: float,
        **paired: Array,
    ) -> Array:
        """Apply `function` to validated `values`, which have any shape of a public method's.

        `name` is the parameter that takes the values, in `function` and in the public method.
        `paired` holds further arguments of `function`, each with one entry for each of `values`.
        """
        arguments = self._get_arguments()
        tables = paired | {name: values}
        if not (outer or checks.is_batch(values)):
            n_rows = self._pair_with_rows(name, values)[1]
            arguments |= {key: array.reshape(-1, 1) for key, array in tables.items()}
            return self._run_blocks(function, arguments, np.empty((n_rows, 1)), cost)[:, 0]
        result = np.empty(self._get_result_shape(name, values, outer))
        if not result.size:
            return result
        out = result if outer else result.reshape(-1, self._n_rows).T
        n_table_rows = 1 if outer else self._n_rows
        tables = {key: array.reshape(-1, n_table_rows).T for key, array in tables.items()}
        if self._n_rows < TILE_ROWS and out.shape[1] > MAX_VALUES_PER_LANE:
            # There are too few rows to fill the vector lanes, so vectorize over the values.
            for index, row in enumerate(self):
                rows = slice(index, index + 1)
                columns = {key: select_rows(array, rows).T for key, array in tables.items()}
                row._run_blocks(function, row._get_arguments() | columns, out[rows].T, cost)
        else:
            self._run_blocks(function, arguments | tables, out, cost * out.shape[1])
        return result

    def _compute_expected_excess(self, y: Array) -> Array:
        """Return E[max(Y - y, 0)] for finite y of shape (n, m). One row accepts any n."""
        arguments = self._get_arguments() | {"y": y}
        cost = TAIL_COST * y.shape[1]
        return self._run_blocks(core.compute_expected_excess, arguments, np.empty(y.shape), cost)

    def _evaluate_tail(self, function: Callable[..., None], y: ArrayLike, outer: bool) -> Array:
        points = self._domain.wrap_cdf_inputs(checks.as_finite_array("y", y))
        cost = TAIL_COST * self._domain.tail_cost_factor
        return self._evaluate_at(function, "y", points, outer, cost)

    def _evaluate_quantile(self, function: QuantileFunction, u: ArrayLike, outer: bool) -> Array:
        levels = checks.as_probabilities("u", u)
        quantiles = self._evaluate_at(function, "u", levels, outer, self._quantile_cost)
        return self._domain.clip_quantiles(quantiles)

    def _compute_central_quantiles(
        self, u: Array, n_rows: int, *functions: QuantileFunction
    ) -> Array:
        """Return the quantiles at u for each function, with shape (len(functions), n_rows)."""
        solve_block = partial(self._domain.solve_central_quantiles, functions)
        arguments = {"weights": self._weights, "means": self._means, "scales": self._scales, "u": u}
        out = np.empty((len(functions), n_rows))
        self._run_blocks(solve_block, arguments, out.T, self._quantile_cost)
        return out

    def _collect_pairs(
        self, function: Callable[..., int], arguments: Arguments, n_rows: int
    ) -> Array:
        """Return the pairs that `function` writes for each row, as (n_rows, max_count, 2)."""
        shape = n_rows, core.get_max_mode_count(self._weights.shape[1]), 2
        arguments = self._sort_kernels()._get_arguments() | arguments
        return self._run_ragged_blocks(function, arguments, shape, QUADRATURE_COST)

    def _compute_moments(self) -> Array:
        """Return the mean and the variance of each row, with shape (n, 2)."""
        out = np.empty((self._n_rows, 2), order="F")
        return self._run_blocks(core.compute_moments, self._get_arguments(), out, cost=1)

    def _compute_total_variance(self) -> Array:
        return self._compute_moments()[:, 1]
