"""Mixtures over several targets."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self, overload

import numpy as np
from narwhals.dependencies import is_pandas_series
from numpy.typing import ArrayLike
lazy from scipy.special import i0e, i1e

from mdnreg._core import mixture_nd as core
from mdnreg._utils.arrays import (
    Labels,
    as_float_array,
    get_column_names,
    normalize_labels,
    require_column_order,
)
from mdnreg._utils.checks import broadcast_to_columns, check_n_threads
from mdnreg._utils.types import Array
from mdnreg.distributions import _checks as checks
from mdnreg.distributions._base import (
    TILE_ROWS,
    Arguments,
    BaseMixture,
    select_rows,
    sort_modes_by_mass,
)
from mdnreg.distributions._conditional import check_given, condition_kernels
from mdnreg.distributions._defaults import MAX_PRODUCT_KERNELS, MIN_JOINT_MODE_DIP, MIN_MODE_MASS
from mdnreg.distributions._domain import wrap_angles
from mdnreg.distributions._factors import DeferredFactors, select_target_factors
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._results import Interval, Modes
lazy from mdnreg.distributions._joint_warped import JointWarped
lazy from mdnreg.distributions._product import multiply_distributions

type Periods = Sequence[float | None] | None


class UnivariateMethodsMixin:
    """The methods that need a single target. Each raises an error that points to `marginal`."""

    def _raise_univariate_only(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        """Not defined for several targets: call it on ``marginal(j)``."""
        raise ValueError(
            f"This method is one-dimensional, but the distribution has {len(self.period)} "
            "targets. Call it on marginal(j), the distribution of target j."
        )

    cdf = ccdf = logcdf = logccdf = icdf = iccdf = _raise_univariate_only
    median = interval = hdr = crps = entropy = tail_mean = _raise_univariate_only


class JointMixture(UnivariateMethodsMixin, BaseMixture):
    """One mixture of K kernels over c targets for each of n rows.

    A point y has shape (n, c), or (c,) to use it for every row. With ``outer=True``, (m, c) points
    are applied to every row and the result is (n, m). The densities also accept points of
    ``shape + (n, c)``, as `sample` returns, and give ``shape + (n,)``. Quantiles, intervals and the
    other one-dimensional methods belong to `marginal`.

    Parameters
    ----------
    weights : array_like
        Broadcasts to (n, K). Each row sums to 1.
    means, scales : array_like
        They broadcast to (n, K, c), so (K, c) is shared by all rows. Scales are marginal standard
        deviations. Arrays of float64 are not copied, and those contiguous along rows are fastest.
    period : float, or sequence of c floats or Nones, optional
        A target with a period is circular normal within each kernel, as in `Mixture`. One number
        applies to every target.
    correlation_factors : array_like of shape (n, K, c, c) or (K, c, c), optional
        The lower Cholesky factor of each kernel's correlation matrix, equal to the identity in the
        rows and columns of circular targets. By default targets are independent within a kernel.
    model_variances : array_like, optional
        The part of each ``scale**2`` that is uncertainty about the model.
    n_threads : int, optional
        The default is every available core. Results do not depend on it.

    Examples
    --------
    >>> from mdnreg.distributions import JointMixture
    >>> means = [[8.0, 40.0], [9.0, 220.0]]
    >>> wind = JointMixture([0.6, 0.4], means, scales=[1.0, 15.0], period=[None, 360])
    >>> wind.mode().round(3)
    array([[ 8., 40.]])
    >>> wind.marginal(0).mean().round(3)
    array([8.4])
    """

    _ROW_ARRAY_NAMES = (*BaseMixture._ROW_ARRAY_NAMES, "_factors")

    _factors: Array | DeferredFactors | None
    _periods: Array
    # The column labels of the training targets, if a model predicted this distribution.
    _target_labels: Labels = ()

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        scales: ArrayLike,
        *,
        period: float | Periods = None,
        correlation_factors: ArrayLike | None = None,
        model_variances: ArrayLike | None = None,
        n_threads: int | None = None,
    ) -> None:
        n_threads = check_n_threads(n_threads)
        weights = checks.as_finite_array("weights", weights)
        means, scales = checks.as_finite_array("means", means), as_float_array("scales", scales)
        arrays = {"weights": (weights, 2), "means": (means, 3), "scales": (scales, 3)}
        variances = factors = None
        if model_variances is not None:
            variances = checks.as_finite_array("model_variances", model_variances)
            arrays["model_variances"] = variances, 3
        _, n_kernels, n_targets = checks.compute_broadcast_shape("(n, K, c)", arrays)
        periods = [
            checks.check_period(entry)
            for entry in broadcast_to_columns("period", period, n_targets)
        ]
        is_circular = np.array([entry is not None for entry in periods])
        if correlation_factors is not None:
            factors = checks.as_finite_array("correlation_factors", correlation_factors)
            if factors.shape[-2:] != (n_targets, n_targets):
                raise ValueError(
                    f"correlation_factors must end in shape ({n_targets}, {n_targets}), "
                    f"but has shape {factors.shape}."
                )
            arrays["correlation_factors"] = factors, 4
            n_kernels = checks.compute_broadcast_shape("(n, K, c, c)", arrays)[1]
            checks.check_correlation_factors(factors, is_circular)
        checks.check_scales(scales, np.array([entry or 0.0 for entry in periods]))
        if variances is not None:
            checks.check_model_variances(variances, scales)
        moduli = np.array([entry or np.inf for entry in periods])
        if (np.abs(means) > moduli).any():
            means = np.fmod(means, moduli)
        weights = checks.check_weights(weights, n_kernels)
        self._set_parameters(weights, means, scales, periods, factors, variances, n_threads)

    @classmethod
    def _from_validated(
        cls,
        weights: Array,
        means: Array,
        scales: Array,
        *,
        period: Periods = None,
        correlation_factors: Array | None = None,
        model_variances: Array | None = None,
        n_threads: int | None = None,
    ) -> Self:
        """Construct a mixture without validation, from valid float64 arrays."""
        self = cls.__new__(cls)
        self._set_parameters(
            weights, means, scales, period, correlation_factors, model_variances, n_threads
        )
        return self

    def _set_parameters(
        self,
        weights: Array,
        means: Array,
        scales: Array,
        period: Periods,
        factors: Array | None,
        model_variances: Array | None,
        n_threads: int | None,
    ) -> None:
        """Store the parameters, keeping a single row of each array that all rows share."""
        self._n_rows, n_kernels, n_targets = np.broadcast(
            np.atleast_2d(weights)[..., None],
            means,
            scales,
            0.0 if factors is None else factors[..., 0],
            0.0 if model_variances is None else model_variances,
        ).shape
        self._weights = checks.collapse_shared_rows(weights, (n_kernels,))
        self._means = checks.collapse_shared_rows(means, (n_kernels, n_targets))
        self._scales = checks.collapse_shared_rows(scales, (n_kernels, n_targets))
        self._factors = (
            None
            if factors is None
            else checks.collapse_shared_rows(factors, (n_kernels, n_targets, n_targets))
        )
        self._model_variances = (
            None
            if model_variances is None
            else checks.collapse_shared_rows(model_variances, (n_kernels, n_targets))
        )
        self._periods = (
            np.zeros(n_targets) if period is None else np.array([p or 0 for p in period], float)
        )
        self.n_threads = n_threads

    def __repr__(self) -> str:
        _, n_kernels, n_targets = self._means.shape
        return f"<JointMixture: {self._n_rows} rows, {n_kernels} kernels, {n_targets} targets>"

    @property
    def period(self) -> tuple[float | None, ...]:
        """The period of each target, or None for one on the line."""
        return tuple(period or None for period in self._periods.tolist())

    @property
    def means(self) -> Array:
        """The kernels' means: a read-only array of shape (n, K, c)."""
        return self._broadcast_rows(self._wrap_points(self._means))

    @property
    def correlation_factors(self) -> Array | None:
        """The Cholesky factors of the kernels' correlations: a read-only (n, K, c, c) array."""
        return None if self._factors is None else self._broadcast_rows(np.asarray(self._factors))

    @overload
    def marginal(self, j: int) -> Mixture: ...

    @overload
    def marginal(self, j: Sequence[int]) -> JointMixture: ...

    def marginal(self, j: Any) -> Mixture | JointMixture:
        """The distribution of target j, or the joint one of a sequence of targets, in that order.

        Negative indices count from the last target.
        """
        if np.iterable(j):
            return self._select_targets(checks.check_target_indices("j", j, len(self._periods)))
        j = checks.check_target_index("j", j, len(self._periods))
        variances = self._model_variances
        return Mixture._from_validated(
            self.weights,
            self._means[:, :, j],
            self._scales[:, :, j],
            period=self.period[j],
            model_variances=None if variances is None else variances[:, :, j],
            n_threads=self.n_threads,
        )

    def conditional(self, given: Mapping[int, ArrayLike]) -> Mixture | JointMixture:
        """The distribution of the other targets, in their order, given the values of some.

        It is a `Mixture` if one target remains, and has no model variances.

        Parameters
        ----------
        given : dict
            Maps the index of a target to a scalar, or to one value for each row. A distribution of
            one row accepts any number of values, and the result has a row for each.

        Examples
        --------
        >>> dist = JointMixture(1.0, [0.0, 0.0], 1.0, correlation_factors=[[1, 0], [0.6, 0.8]])
        >>> dist.conditional({0: [1.0, 2.0]}).mean()
        array([0.6, 1.2])
        """
        indices, values = check_given(given, self._n_rows, len(self._periods))
        result = self._condition_on_intervals(indices, values, values)
        return result if len(result.period) > 1 else result.marginal(0)

    def multiply(
        self, other: JointMixture | JointWarped, *, max_kernels: int = MAX_PRODUCT_KERNELS
    ) -> JointMixture | JointWarped:
        """The normalized product of this density and that of `other`. See `Mixture.multiply`.

        `other` has the same targets. The product is exact if it is a `JointMixture`.
        """
        return multiply_joint_distributions(self, other, max_kernels)

    def pdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The density at y. With many targets it may underflow where `logpdf` does not."""
        with np.errstate(under="ignore"):
            return np.exp(log_density := self.logpdf(y, outer=outer), out=log_density)

    def logpdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log of the density at y."""
        return self._compute_log_likelihood(self._check_targets(y), None, outer)

    def pmf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability of exactly y, which is 0: every kernel has a density."""
        return np.zeros_like(self.logpdf(y, outer=outer))

    def support(self) -> Interval:
        """The minimum and the maximum of each target, each of shape (n, c)."""
        return stack_supports(self._get_marginals())

    def responsibilities(self, y: ArrayLike) -> Array:
        """The probability that each kernel produced y, of shape (n, K)."""
        n_columns = 1 + self._weights.shape[1]
        return self._compute_posterior(self._check_targets(y), None, n_columns)[:, 1:]

    def mean(self) -> Array:
        """The mean of each target, of shape (n, c). For angles it is the mean direction."""
        means = self._compute_weighted_mean(self._means)
        for j in np.flatnonzero(self._periods).tolist():
            means[:, j] = self.marginal(j).mean()
        return means

    def covariance(self) -> Array:
        """The covariance of the targets, of shape (n, c, c), with `variance` on its diagonal.

        Off the diagonal an angle enters as ``sin(angle - mean direction)``, scaled by
        ``period / 2 pi`` so that a narrow distribution has its ordinary covariance.
        """
        n_targets = len(self._periods)
        arguments = self._get_joint_arguments() | {"mixture_mean": self.mean()}
        out = np.empty((self._n_rows, n_targets, n_targets))
        self._run_blocks(compute_cross_covariance, arguments, out, cost=4 * n_targets**2)
        out[:, range(n_targets), range(n_targets)] = self._compute_total_variance()
        return out

    def mode(self) -> Array:
        """The highest local maximum found by ascent from the kernels' means: shape (n, c)."""
        out = np.empty((self._n_rows, len(self._periods)))
        self._run_blocks(core.find_global_mode, self._get_joint_arguments(), out, self._ascent_cost)
        return self._wrap_points(out)

    def modes(
        self, min_mass: float = MIN_MODE_MASS, *, min_dip: float = MIN_JOINT_MODE_DIP
    ) -> Modes:
        """The location and the probability of every mode, in order of decreasing mass.

        The mass of a mode is the total weight of the kernels whose means lie in its basin.

        Parameters
        ----------
        min_mass : float
            Each kernel of a mode with less mass is assigned to the nearest remaining mode.
        min_dip : float
            Two modes are merged unless the density on the segment between them falls below that of
            the lower mode by this fraction. The default merges the oscillations of a flat density.

        Returns
        -------
        locations : ndarray of shape (n, n_modes, c)
        masses : ndarray of shape (n, n_modes)
            Both are padded with NaN. The masses of a row sum to 1.
        """
        thresholds = checks.check_merge_thresholds(min_mass, min_dip)
        _, n_kernels, n_targets = self._means.shape
        shape = self._n_rows, n_kernels, n_targets + 1
        arguments = self._get_joint_arguments() | thresholds
        modes = sort_modes_by_mass(
            self._run_ragged_blocks(core.find_modes, arguments, shape, self._ascent_cost)
        )
        return Modes(self._wrap_points(modes.locations), modes.masses)

    def _get_joint_arguments(self) -> Arguments:
        return {
            "weights": self._weights,
            "means": self._means,
            "scales": self._scales,
            "factors": self._factors,
            "periods": self._periods,
        }

    def _compute_block_size(self, cost: float) -> int:
        block_size = super()._compute_block_size(cost)
        if isinstance(self._factors, DeferredFactors):
            return min(block_size, self._factors.block_size)
        return block_size

    @property
    def _ascent_cost(self) -> int:
        """The approximate number of passes that mode ascent makes over the kernels."""
        return 25 * len(self._periods) ** 2

    def _condition_on_intervals(
        self, indices: list[int], lows: Array, highs: Array
    ) -> JointMixture:
        """Return the other targets, given that `indices` lie between (n, g) or (1, g) ends."""
        periods = np.delete(self._periods, indices).tolist()
        parameters = condition_kernels(self, indices, lows, highs)
        result = JointMixture._from_validated(
            **parameters, period=periods, n_threads=self.n_threads
        )
        result._set_target_labels(
            tuple(label for j, label in enumerate(self._target_labels) if j not in indices)
        )
        return result

    def _select_targets(self, indices: list[int]) -> JointMixture:
        factors, variances = self._factors, self._model_variances
        result = JointMixture._from_validated(
            self.weights,
            self._means[:, :, indices],
            self._scales[:, :, indices],
            period=self._periods[indices].tolist(),
            correlation_factors=None
            if factors is None
            else select_target_factors(factors, indices),
            model_variances=None if variances is None else variances[:, :, indices],
            n_threads=self.n_threads,
        )
        if self._target_labels:
            result._set_target_labels(tuple(self._target_labels[j] for j in indices))
        return result

    def _set_target_labels(self, labels: Labels) -> None:
        self._target_labels = labels

    def _check_target_order(self, name: str, y: Any) -> None:
        """Check the labels of a frame, or the index of a Series, which is one point."""
        if self._target_labels and type(y) is not np.ndarray:
            labels = y.index if is_pandas_series(y) else get_column_names(y)
            require_column_order(name, normalize_labels(labels), self._target_labels)

    def _get_marginals(self) -> list[Mixture]:
        return [self.marginal(j) for j in range(len(self._periods))]

    def _wrap_points(self, points: Array) -> Array:
        """Return `points` with each circular target wrapped to [0, period)."""
        if self._periods.any():
            points = points.copy(order="K")
            for j in np.flatnonzero(self._periods):
                points[..., j] = wrap_angles(points[..., j], self._periods[j])
        return points

    def _check_targets(self, y: ArrayLike) -> Array:
        """Convert y to a finite array of points. Angles are reduced to (-period, period)."""
        self._check_target_order("y", y)
        points, n_targets = checks.as_finite_array("y", y), len(self._periods)
        if points.shape[-1:] != (n_targets,):
            raise ValueError(
                f"y must have shape (n, {n_targets}), ({n_targets},) or (..., n, {n_targets}), "
                f"but has shape {points.shape}."
            )
        if np.count_nonzero(self._periods):
            return np.fmod(points, np.where(self._periods, self._periods, np.inf))
        return points

    def _compute_log_likelihood(self, points: Array, highs: Array | None, outer: bool) -> Array:
        """Return the log likelihood of `points`, or of the intervals from them to `highs`."""
        if points.ndim < 3 and not outer:
            return self._compute_posterior(points, highs)[:, 0]
        n_targets = len(self._periods)
        result: Array
        if outer:
            if points.ndim > 2:
                raise ValueError(
                    f"With outer=True, y must have shape (m, {n_targets}), "
                    f"but has shape {points.shape}."
                )
            self._require_output_memory(points.size // n_targets, "points")
            result = np.empty((self._n_rows, points.size // n_targets))
        elif self._n_rows in (1, points.shape[-2]):
            result = np.empty(points.shape[:-1])
        else:
            raise ValueError(
                f"y must have one point for each of the {self._n_rows} rows on its last two axes, "
                f"but has shape {points.shape}."
            )
        if result.size:
            shape = -1, 1 if outer else self._n_rows, n_targets
            tables = {"y": points} if highs is None else {"y": points, "y_high": highs}
            self._fill_log_likelihoods(
                {name: array.reshape(shape).swapaxes(0, 1) for name, array in tables.items()},
                result if outer else result.reshape(-1, self._n_rows).T,
            )
        return result

    def _fill_log_likelihoods(self, tables: Arguments, out: Array) -> None:
        """Fill `out`, of shape (n, m), for `tables` of points of shape (n, m, c) or (1, m, c)."""
        cost = 2 * len(self._periods)
        if self._n_rows < min(TILE_ROWS, out.shape[1]):
            # There are too few rows to fill the vector lanes, so vectorize over the points.
            for index, row in enumerate(self):
                rows = slice(index, index + 1)
                arguments = row._get_joint_arguments()
                arguments |= {name: select_rows(array, rows)[0] for name, array in tables.items()}
                row._run_blocks(core.compute_posterior, arguments, out[rows].T, cost)
        else:
            arguments = self._get_joint_arguments()
            arguments |= {name: array.reshape(len(array), -1) for name, array in tables.items()}
            self._run_blocks(core.compute_posterior, arguments, out, cost * out.shape[1])

    def _compute_posterior(self, points: Array, highs: Array | None, n_columns: int = 1) -> Array:
        """Return the log likelihood, then the responsibilities if `n_columns` > 1."""
        if points.ndim == 1:
            points, n_rows = points[None], self._n_rows
        elif points.ndim == 2 and self._n_rows in (1, len(points)):
            checks.check_non_empty("y", points, self._n_rows)
            n_rows = len(points)
        else:
            raise ValueError(
                f"y must have one point for each of the {self._n_rows} rows, but has shape "
                f"{points.shape}. With outer=True, pdf and logpdf apply every point to every row."
            )
        out = np.empty((n_rows, n_columns), order="F")
        arguments = self._get_joint_arguments()
        arguments["y"] = points
        if highs is not None:
            arguments["y_high"] = highs.reshape(points.shape)
        return self._run_blocks(core.compute_posterior, arguments, out, cost=2 * len(self._periods))

    def _compute_total_variance(self) -> Array:
        return np.column_stack([marginal.variance() for marginal in self._get_marginals()])


def multiply_joint_distributions(first: Any, second: Any, max_kernels: int) -> Any:
    """Return the product, after checking that the targets of the operands are in the same order."""
    labels, other_labels = first._target_labels, getattr(second, "_target_labels", ())
    require_column_order("other", other_labels, labels)
    product = multiply_distributions(first, second, max_kernels)
    product._set_target_labels(labels or other_labels)
    return product


def stack_supports(marginals: Sequence[Any]) -> Interval:
    """Return the supports of c `marginals` as one interval whose ends have shape (n, c)."""
    lows, highs = zip(*(marginal.support() for marginal in marginals), strict=True)
    return Interval(np.column_stack(lows), np.column_stack(highs))


def compute_cross_covariance(
    weights: Array,
    means: Array,
    scales: Array,
    factors: Array | None,
    periods: Array,
    mixture_mean: Array,
    out: Array,
) -> None:
    """Write the off-diagonal covariances of a block of rows to `out`."""
    offsets = means - mixture_mean[:, None]
    for j in np.flatnonzero(periods):
        radius = periods[j] / (2 * np.pi)
        length = _compute_resultant_length((radius / scales[..., j]) ** 2)
        offsets[..., j] = radius * length * np.sin(offsets[..., j] / radius)
    sqrt_weights = np.sqrt(weights)[..., None]
    offsets *= sqrt_weights
    out[:] = offsets.transpose(0, 2, 1) @ offsets
    if factors is not None:
        loadings = (sqrt_weights * np.where(periods, 0.0, scales))[..., None] * factors
        out += (loadings @ loadings.transpose(0, 1, 3, 2)).sum(axis=1)


def _compute_resultant_length(concentration: Array) -> Array:
    """Return the mean resultant length of a circular normal, I1 / I0 at `concentration`."""
    return i1e(concentration) / i0e(concentration)
