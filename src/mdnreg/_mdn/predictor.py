"""Densities and distributions from a fitted model, computed in blocks of rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np

from mdnreg._core import mdn as core
from mdnreg._mdn.context import FittedModel, KernelArrays
from mdnreg._mdn.extrapolation import Extrapolation
from mdnreg._mdn.moments import Moments, compute_moments
from mdnreg._mdn.trend import LinearTrend
from mdnreg._utils.arrays import as_float_array
from mdnreg._utils.limits import get_block_size, require_memory
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Indices
from mdnreg.distributions import JointMixture, JointWarped, Mixture, Warped
from mdnreg.distributions._factors import DeferredFactors
from mdnreg.distributions._transform import Transform

type Distribution = Mixture | JointMixture | Warped | JointWarped

# A block of this many rows outweighs the overhead of dispatching it to a thread.
BLOCK_ROWS = 4096
# Large kernels get fewer rows, since writing this many bytes takes tens of milliseconds.
KERNEL_BLOCK_BYTES = 2**24
# Correlation factors are recomputed by each method that reads them, and not stored, if they exceed
# this size, and this multiple of the size of the rest of the distribution.
MAX_STORED_FACTOR_BYTES = 2**26
MAX_STORED_FACTOR_RATIO = 2
# The kernels of a block of this size stay in the CPU cache until their statistic is computed.
STATISTIC_BLOCK_BYTES = 2**20
# In a smaller block the Python overhead would dominate.
MIN_BLOCK_ROWS = 64
# If more of a block's rows are extrapolated, evaluating them twice costs more than it saves.
MAX_DEFERRED_FRACTION = 0.25


class Predictor:
    """Evaluates `model`. Arrays may have any real dtype: each block is converted when used."""

    def __init__(
        self,
        model: FittedModel,
        trend: LinearTrend | None = None,
        extrapolation: Extrapolation | None = None,
    ) -> None:
        self.model, self.trend, self.extrapolation = model, trend, extrapolation
        self._targets = model.targets
        self._transforms = [target.transform for target in model.targets.columns]
        self.periods = [target.family.period for target in model.targets.columns]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model only. The compiled object holds pointers, and is rebuilt on demand."""
        return Predictor, (self.model, self.trend, self.extrapolation)

    @cached_property
    def _predictive(self) -> core.Predictive:
        predictive = self.model.make_predictive()
        if self.extrapolation:
            predictive.set_extrapolation(self.extrapolation)
        return predictive

    @cached_property
    def bytes_per_row(self) -> int:
        return self.model.allocate_kernels(1, with_model_variances=True).per_row_bytes

    def get_block_size(self, block_bytes: int, max_rows: int = BLOCK_ROWS) -> int:
        """Return the number of rows whose kernels take `block_bytes`."""
        return get_block_size(
            self.bytes_per_row, block_bytes, min_rows=MIN_BLOCK_ROWS, max_rows=max_rows
        )

    def compute_log_density(
        self, X: Array, y: Array, censored: Array | None, n_threads: int | None
    ) -> Array:
        """Return the log density or log probability of each row's targets."""
        result = np.empty(len(X))
        if len(X) <= BLOCK_ROWS:
            self._write_log_density(X, y, censored, result)
            return result

        def write_block(rows: slice) -> None:
            flags = None if censored is None else censored[rows]
            self._write_log_density(X[rows], y[rows], flags, result[rows])

        map_row_blocks(write_block, len(X), BLOCK_ROWS, n_threads)
        return result

    def compute_latent_log_likelihood(
        self, X: Array, lows: Array, highs: Array, n_threads: int | None
    ) -> Array:
        """Return the log likelihood of (n, c) latent points or intervals, without any trend."""
        result = np.empty(len(X))

        def write_block(rows: slice) -> None:
            block = as_float_array("X", X[rows])
            self._predictive.write_log_density(block, lows[rows], result[rows], highs[rows])

        map_row_blocks(write_block, len(X), BLOCK_ROWS, n_threads)
        return result

    def _write_log_density(self, X: Array, y: Array, censored: Array | None, out: Array) -> None:
        X, y = as_float_array("X", X), as_float_array("y", y)
        residuals = y - self.trend.evaluate(X) if self.trend else y
        if censored is None and not self._targets.is_transformed:
            self._predictive.write_log_density(X, residuals, out)
        else:
            lows, highs, log_factors = self._targets.to_intervals(residuals, censored)
            self._predictive.write_log_density(X, lows, out, highs)
            out += log_factors
        if self.trend and np.isnan(X).any():
            rows = np.flatnonzero(self.trend.compute_missing_variances(X).any(axis=1))
            if len(rows):
                flags = None if censored is None else censored[rows]
                out[rows] = self._compute_widened_log_density(X[rows], y[rows], flags)

    def _compute_widened_log_density(self, X: Array, y: Array, censored: Array | None) -> Array:
        """Evaluate rows that miss a feature of the trend, whose variance the core does not have."""
        distribution: Any = self._predict_mixtures(X, 1, with_model_variances=False)
        is_joint = len(self.periods) > 1
        log_densities = distribution.logpdf(y if is_joint else y[:, 0])
        if censored is None:
            return np.asarray(log_densities)
        # A row with a censored target gets the product of its marginals.
        product = np.zeros(len(X))
        for j, (values, flags) in enumerate(zip(y.T, censored.T, strict=True)):
            marginal = distribution.marginal(j) if is_joint else distribution
            terms = marginal.logpdf(values)
            if flags.any():
                terms = np.where(flags > 0, marginal.logccdf(values), terms)
                terms = np.where(flags < 0, marginal.logcdf(values), terms)
            product += terms
        return np.where(censored.any(axis=1), product, log_densities)

    def predict_distribution(
        self, X: Array, n_threads: int | None, *, with_model_variances: bool = True
    ) -> Distribution:
        """Return the mixtures of all rows as one distribution."""
        if len(X) * self.bytes_per_row > KERNEL_BLOCK_BYTES:
            factors = self.model.allocate_kernels(1, with_model_variances=False).correlation_factors
            factor_bytes = 0 if factors is None else factors.nbytes
            other_bytes = self.bytes_per_row - factor_bytes + 8 * X.shape[1]
            is_deferred = (
                len(X) * factor_bytes > MAX_STORED_FACTOR_BYTES
                and factor_bytes > MAX_STORED_FACTOR_RATIO * other_bytes
            )
            require_memory(
                len(X) * (other_bytes if is_deferred else self.bytes_per_row),
                f"The distributions of {len(X):,} rows",
                "Pass fewer rows at a time.",
            )
            if is_deferred:
                return self._apply_transforms(self._predict_deferred(X, n_threads))
        return self._predict_mixtures(X, n_threads, with_model_variances=with_model_variances)

    def _predict_deferred(self, X: Array, n_threads: int | None) -> JointMixture:
        """Return latent mixtures that keep a copy of `X` in place of their correlation factors."""
        X = np.array(X, np.float64)
        first = self._predict_latent_kernels(X[:1])
        n_targets, n_kernels, _ = first.means.shape
        factors = DeferredFactors(self._compute_factors, X, (n_kernels, n_targets, n_targets))
        weights = np.empty((n_kernels, len(X)))
        means, scales, model_variances = np.empty((3, n_targets, n_kernels, len(X)))
        arrays = weights, means, scales, model_variances

        def write_block(rows: slice) -> None:
            for array, block in zip(arrays, self._predict_latent_kernels(X[rows]), strict=False):
                array[..., rows] = block

        map_row_blocks(write_block, len(X), factors.block_size, n_threads)
        mixture = cast(JointMixture, self._make_mixture(KernelArrays(*arrays), n_threads))
        mixture._factors = factors if len(X) > factors.block_size else np.asarray(factors)
        return mixture

    def _predict_latent_kernels(self, X: Array) -> KernelArrays:
        return self._adjust_kernels(*self._write_kernels(X, 1, with_model_variances=True), X)

    def _compute_factors(self, X: Array) -> Array:
        return cast(Array, self._predict_latent_kernels(X).correlation_factors).transpose(
            3, 2, 0, 1
        )

    def predict_statistic(
        self, compute_statistic: Callable[[Distribution], Array], X: Array, n_threads: int | None
    ) -> Array:
        """Apply `compute_statistic` to each block's mixtures, and concatenate the results."""

        deferred: list[Indices] = []

        def predict_block(rows: slice) -> Array:
            block = as_float_array("X", X[rows])
            kernels, n_outside = self._write_kernels(block, 1, with_model_variances=False)
            # Shared kernels are much faster, so a few rows that need their own are redone later.
            if kernels.is_shared and 0 < n_outside < MAX_DEFERRED_FRACTION * len(block):
                variances = cast(Extrapolation, self.extrapolation).project_rows(block)[2]
                deferred.append(rows.start + np.flatnonzero(variances.any(axis=0)))
                n_outside = 0
            return compute_statistic(self._make_distribution(kernels, n_outside, block, 1))

        max_rows = self.get_block_size(STATISTIC_BLOCK_BYTES)
        results = map_row_blocks(predict_block, len(X), max_rows, n_threads)
        result = results[0] if len(results) == 1 else np.concatenate(results)
        if deferred and len(indices := np.sort(np.concatenate(deferred))):
            result[indices] = self.predict_statistic(compute_statistic, X[indices], n_threads)
        return result

    def predict_moments(self, X: Array, projected: Array | None = None) -> Moments:
        """Return the moments of the latent targets, less any trend, for float64 `X`.

        If `projected` is given, only the periodic and categorical inputs read `X`.
        """

        def predict_block(rows: slice) -> Moments:
            kernels = self.model.allocate_kernels(len(X[rows]), with_model_variances=False)
            self._predictive.write_kernels(
                X[rows], kernels, 0, None if projected is None else projected[rows]
            )
            return compute_moments(kernels.weights, kernels.means, kernels.scales, self._targets)

        max_rows = self.get_block_size(STATISTIC_BLOCK_BYTES)
        return Moments(*np.concatenate(map_row_blocks(predict_block, len(X), max_rows, 1), axis=2))

    def _predict_mixtures(
        self, X: Array, n_threads: int | None, *, with_model_variances: bool
    ) -> Distribution:
        written = self._write_kernels(X, n_threads, with_model_variances=with_model_variances)
        return self._make_distribution(*written, X, n_threads)

    def _write_kernels(
        self, X: Array, n_threads: int | None, *, with_model_variances: bool
    ) -> tuple[KernelArrays, int]:
        """Return the core's kernels, and the number of rows outside the training domain."""
        predictive = self._predictive
        kernels = self.model.allocate_kernels(len(X), with_model_variances=with_model_variances)

        def write_block(rows: slice) -> int:
            return predictive.write_kernels(as_float_array("X", X[rows]), kernels, rows.start)

        max_rows = self.get_block_size(KERNEL_BLOCK_BYTES)
        return kernels, sum(map_row_blocks(write_block, len(X), max_rows, n_threads))

    def _make_distribution(
        self, kernels: KernelArrays, n_outside: int, X: Array, n_threads: int | None
    ) -> Distribution:
        kernels = self._adjust_kernels(kernels, n_outside, X)
        return self._apply_transforms(self._make_mixture(kernels, n_threads))

    def _adjust_kernels(self, kernels: KernelArrays, n_outside: int, X: Array) -> KernelArrays:
        """Apply what the core does not: the trend, and the extrapolation of shared kernels."""
        if n_outside and self.extrapolation and kernels.is_movable is not None:
            kernels = _extrapolate_shared(kernels, self.extrapolation, as_float_array("X", X))
        if self.trend:
            kernels = _add_trend(kernels, self.trend, as_float_array("X", X))
        return kernels

    def _apply_transforms(self, mixture: Mixture | JointMixture) -> Distribution:
        if not self._targets.is_transformed:
            return mixture
        if isinstance(mixture, JointMixture):
            return JointWarped(mixture, self._transforms)
        return Warped(mixture, cast(Transform, self._transforms[0]))

    def _make_mixture(self, kernels: KernelArrays, n_threads: int | None) -> Mixture | JointMixture:
        variances, factors = kernels.model_variances, kernels.correlation_factors
        if len(self.periods) == 1:
            return Mixture._from_validated(
                kernels.weights.T,
                kernels.means[0].T,
                kernels.scales[0].T,
                period=self.periods[0],
                model_variances=None if variances is None else variances[0].T,
                n_threads=n_threads,
            )
        return JointMixture._from_validated(
            kernels.weights.T,
            kernels.means.T,
            kernels.scales.T,
            period=self.periods,
            correlation_factors=None if factors is None else factors.transpose(3, 2, 0, 1),
            model_variances=None if variances is None else variances.T,
            n_threads=n_threads,
        )


def _extrapolate_shared(
    kernels: KernelArrays, extrapolation: Extrapolation, X: Array
) -> KernelArrays:
    """Give each row its own copy of the shared kernels, shifted and widened if it is outside."""
    operation = f"The extrapolated distributions of {len(X):,} rows"
    require_memory(2 * kernels.means.nbytes * len(X), operation, "Pass fewer rows at a time.")
    _, shifts, variances = extrapolation.project_rows(X)
    rows, is_movable = np.flatnonzero(variances.any(axis=0)), cast(Array, kernels.is_movable)
    means, scales = kernels.means.repeat(len(X), axis=2), kernels.scales.repeat(len(X), axis=2)
    means[:, :, rows] = kernels.means + is_movable * shifts[:, None, rows]
    scales[:, :, rows] = np.hypot(kernels.scales, is_movable * np.sqrt(variances[:, None, rows]))
    return KernelArrays(kernels.weights, means, scales)


def _add_trend(kernels: KernelArrays, trend: LinearTrend, X: Array) -> KernelArrays:
    """Shift the kernels by the trend, and widen those of rows that miss one of its features."""
    kernels = kernels._replace(means=kernels.means + trend.evaluate(X).T[:, None])
    if not np.isnan(X).any():
        return kernels
    variances = trend.compute_missing_variances(X).T[:, None]
    if kernels.model_variances is not None:
        kernels.model_variances[:] += variances
    if kernels.correlation_factors is not None:
        # The correlations of the noise do not apply to the added variance, which dominates it.
        identity = np.eye(len(variances))[:, :, None, None]
        np.copyto(kernels.correlation_factors, identity, where=variances.any(axis=0))
    return kernels._replace(scales=np.hypot(kernels.scales, np.sqrt(variances)))
