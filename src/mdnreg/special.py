"""The routines of the compiled core, on plain arrays.

Equation numbers are those of Hjorth and Nabney (1999). There are n samples, M kernels and R basis
functions. Tables are returned in Fortran order, which the other routines read without a copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._core import fixed_kernel as core
from mdnreg._utils import block_derivatives
from mdnreg._utils.arrays import as_float_array
from mdnreg._utils.checks import check_n_threads, check_number, check_positive
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.limits import OPERATIONS_PER_KERNEL, require_memory, run_native_call
from mdnreg._utils.parallel import serial_blas, split_rows, start_workers
from mdnreg._utils.types import Array
from mdnreg.distributions import Mixture

# This is the only import from a higher layer. `copula_log_density` is a public alias of this
# class's `logpdf`, and shares its validation, quantile tables and threading.
lazy from mdnreg._gmcm.copula import GaussianMixtureCopula

__all__ = [
    "block_hessian",
    "circular_log_kernels",
    "copula_log_density",
    "effective_parameters",
    "gaussian_log_kernels",
    "hessian_product",
    "loss_and_gradient",
    "mixture_cdf",
    "mixture_icdf",
    "posteriors",
]


def gaussian_log_kernels(y: ArrayLike, means: ArrayLike, scales: ArrayLike) -> Array:
    """The (n, M) table of log N(y[n] | means[i], scales[i]**2), equation 2.

    Examples
    --------
    >>> gaussian_log_kernels([0.0], [0.0, 1.0], 1.0).round(3)
    array([[-0.919, -1.419]])
    """
    y, means, scales, table = _check_kernel_arguments(y, means, "scales", scales)
    if scales.min() < np.finfo(float).tiny:
        raise ValueError(f"scales must be positive; got {scales.min():g}.")
    run_native_call(
        OPERATIONS_PER_KERNEL * table.size,
        lambda: core.gaussian_log_kernels(y, means, scales, table),
    )
    return table.T


def circular_log_kernels(
    y: ArrayLike, means: ArrayLike, concentrations: ArrayLike, period: float = 2 * np.pi
) -> Array:
    """The (n, M) table of log circular-normal densities, equation 16, per unit of y.

    It is finite at any concentration; 0 is the uniform density.

    Examples
    --------
    >>> np.exp(circular_log_kernels([90.0], [0.0], 0.0, period=360)) * 360
    array([[1.]])
    """
    y, means, concentrations, table = _check_kernel_arguments(
        y, means, "concentrations", concentrations
    )
    if concentrations.min() < 0:
        raise ValueError(f"concentrations must be non-negative; got {concentrations.min():g}.")
    period = check_positive("period", period)
    run_native_call(
        OPERATIONS_PER_KERNEL * table.size,
        lambda: core.circular_log_kernels(y, means, concentrations, period, table),
    )
    return table.T


def posteriors(logits: ArrayLike, log_kernels: ArrayLike) -> tuple[Array, Array]:
    """The (n, M) posteriors pi of equation 10 and the (n,) log densities, all in log space.

    The mixing coefficients are the softmax of the (n, M) `logits` (eq. 4).

    Examples
    --------
    >>> pi, log_density = posteriors([[0.0, 0.0]], np.log([[0.1, 0.3]]))
    >>> pi, np.exp(log_density)
    (array([[0.25, 0.75]]), array([0.2]))
    """
    logits = _as_array("logits", logits, None, None)
    log_kernels = _as_array("log_kernels", log_kernels, *logits.shape)
    row_maxima = log_kernels.max(axis=1)
    if not np.isfinite(row_maxima).all():
        row = np.argmin(np.isfinite(row_maxima))
        raise ValueError(
            "log_kernels must have no NaN or +inf, and a finite value in each row; "
            f"the maximum of row {row} is {row_maxima[row]}."
        )
    table, log_density = np.empty(logits.shape[::-1]), np.empty(len(logits))
    core.compute_posteriors(
        _require_finite("logits", logits.T), np.ascontiguousarray(log_kernels.T), table, log_density
    )
    return table.T, log_density


def loss_and_gradient(
    weights: ArrayLike,
    basis: ArrayLike,
    densities: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    n_threads: int | None = None,
) -> tuple[float, Array]:
    """The loss E of equation 8 and its (M, R) gradient, equation 9.

    Parameters
    ----------
    weights : array_like of shape (M, R)
        The logits are ``basis @ weights.T``.
    basis : array_like of shape (n, R)
        The basis functions psi at each sample. Add a column of ones for biases.
    densities : array_like of shape (n, M)
        The kernels phi at each sample's target: the exponential of a table of log kernels.
    sample_weight : array_like of shape (n,), optional
    n_threads : int, optional

    Examples
    --------
    >>> loss, gradient = loss_and_gradient([[0.0], [0.0]], [[1.0]], [[0.5, 1.5]])
    >>> loss, gradient.ravel()
    (0.0, array([ 0.25, -0.25]))
    """
    with _open_sample_blocks(weights, basis, densities, sample_weight, n_threads) as (
        map_reduce,
        weights,
    ):
        loss, gradient = block_derivatives.compute_loss_and_gradient(map_reduce, weights)
    return loss, _require_finite_result(gradient, loss)


def block_hessian(
    weights: ArrayLike,
    basis: ArrayLike,
    densities: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    n_threads: int | None = None,
) -> Array:
    """The (M R, M R) Hessian of E, equation 11, in the order of ``weights.ravel()``.

    The arguments are those of `loss_and_gradient`. The result may be indefinite.

    Examples
    --------
    >>> block_hessian([[0.0], [0.0]], [[1.0]], [[0.5, 1.5]])
    array([[ 0.0625, -0.0625],
           [-0.0625,  0.0625]])
    """
    with _open_sample_blocks(weights, basis, densities, sample_weight, n_threads) as (
        map_reduce,
        weights,
    ):
        require_memory(16.0 * weights.size**2, "This Hessian", "Use hessian_product instead.")
        with serial_blas:
            return _require_finite_result(block_derivatives.compute_hessian(map_reduce, weights))


def hessian_product(
    weights: ArrayLike,
    basis: ArrayLike,
    densities: ArrayLike,
    direction: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    n_threads: int | None = None,
) -> Array:
    """`block_hessian` times an (M, R) `direction`, for about the cost of a gradient.

    Examples
    --------
    >>> hessian_product([[0.0], [0.0]], [[1.0]], [[0.5, 1.5]], [[1.0], [0.0]]).ravel()
    array([ 0.0625, -0.0625])
    """
    with _open_sample_blocks(weights, basis, densities, sample_weight, n_threads) as (
        map_reduce,
        weights,
    ):
        direction = _as_finite_array("direction", direction, *weights.shape)
        return _require_finite_result(
            block_derivatives.compute_hessian_product(map_reduce, weights, direction)
        )


@default_errstate
def effective_parameters(
    hessian: ArrayLike,
    alpha: float,
    biases: ArrayLike | None = None,
    *,
    bias_precision: float = 0.01,
) -> float:
    """Gamma, the number of weights that the data determine (equation 13).

    Parameters
    ----------
    hessian : array_like of shape (k, k)
        The symmetric Hessian of E. Its negative eigenvalues count as zero.
    alpha : float
        The precision of the prior.
    biases : array_like of int or bool, optional
        The weights that alpha does not penalise. They are integrated out, and not counted.
    bias_precision : float
        The fixed precision of their prior.

    Examples
    --------
    >>> effective_parameters(np.diag([3.0, 1.0, -0.5]), alpha=1.0)
    1.25
    """
    matrix = _as_finite_array("hessian", hessian, None, None)
    # With this limit and that on bias_precision, eliminating the biases cannot overflow.
    if (max_entry := abs(matrix).max()) > 1e100:
        raise ValueError(f"hessian must have no entry beyond 1e100, but has {max_entry:g}.")
    if len(matrix) != matrix.shape[1]:
        raise ValueError(f"hessian must be square and symmetric; got shape {matrix.shape}.")
    if (asymmetry := abs(matrix - matrix.T).max()) > 1e-6 * max_entry:
        raise ValueError(f"hessian must be symmetric, but differs from hessian.T by {asymmetry:g}.")
    is_bias = np.zeros(len(matrix), dtype=bool)
    try:
        is_bias[np.asarray(biases) if biases is not None and np.size(biases) else []] = True
    except IndexError as error:
        raise ValueError(f"biases must index the rows of hessian: {error}") from None
    alpha = check_positive("alpha", alpha)
    bias_precision = check_number("bias_precision", bias_precision, 1e-100)
    _, eigenvalues = run_native_call(
        len(matrix) ** 3, lambda: core.eliminate_biases(matrix, is_bias, bias_precision)
    )
    return core.compute_gamma(eigenvalues, alpha)


def mixture_cdf(
    y: ArrayLike,
    weights: ArrayLike,
    means: ArrayLike,
    scales: ArrayLike,
    *,
    n_threads: int | None = None,
) -> Array:
    """The distribution function of a mixture of normals, with full relative accuracy near 0.

    Parameters
    ----------
    y : array_like
        Any shape, which the result keeps.
    weights, means, scales : array_like of shape (K,)
        Or (n, K), for one mixture for each of n values.
    n_threads : int, optional

    Examples
    --------
    >>> mixture_cdf([-2.0, 0.0], [0.7, 0.3], [-2.0, 3.0], [0.5, 1.0]).round(3)
    array([0.35, 0.7 ])
    """
    return _evaluate_mixture(Mixture.cdf, y, Mixture(weights, means, scales, n_threads=n_threads))


def mixture_icdf(
    u: ArrayLike,
    weights: ArrayLike,
    means: ArrayLike,
    scales: ArrayLike,
    *,
    n_threads: int | None = None,
) -> Array:
    """The inverse of `mixture_cdf`, accurate in both tails and infinite at 0 and 1.

    Examples
    --------
    >>> mixture_icdf([1e-300, 0.35, 1.0], [0.7, 0.3], [-2.0, 3.0], [0.5, 1.0]).round(3)
    array([-34.015,  -2.   ,     inf])
    """
    return _evaluate_mixture(Mixture.icdf, u, Mixture(weights, means, scales, n_threads=n_threads))


def copula_log_density(
    u: ArrayLike,
    weights: ArrayLike,
    means: ArrayLike,
    covariances: ArrayLike,
    *,
    n_threads: int | None = None,
) -> Array:
    """The (n,) log densities of a Gaussian mixture copula: `GaussianMixtureCopula.logpdf`.

    Parameters
    ----------
    u : array_like of shape (n, d)
        Values in [0, 1]. A NaN entry is marginalised.
    weights : array_like of shape (K,)
    means : array_like of shape (K, d)
    covariances : array_like of shape (K, d, d)
    n_threads : int, optional

    Examples
    --------
    >>> np.exp(copula_log_density([[0.5, 0.5]], [1.0], [[0, 0]], [[[1, 0.6], [0.6, 1]]]))
    array([1.25])
    """
    return GaussianMixtureCopula(weights, means, covariances).logpdf(u, n_threads=n_threads)


def _evaluate_mixture(
    method: Callable[[Mixture, ArrayLike], Array], values: ArrayLike, mixture: Mixture
) -> Array:
    """Call `method` on `values`, which may have any shape if `mixture` has a single row."""
    if len(mixture) > 1:
        return method(mixture, values)
    return method(mixture, np.ravel(values)).reshape(np.shape(values))[()]


def _as_array(name: str, values: ArrayLike, *shape: int | None) -> Array:
    """Convert `values` to a float64 array of `shape`, in which None is any positive length."""
    array = as_float_array(name, values)
    has_expected_shape = array.ndim == len(shape) and all(
        expected in (actual, None) for actual, expected in zip(array.shape, shape, strict=True)
    )
    if not has_expected_shape or not array.size:
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} has shape {array.shape}, but must be non-empty with shape ({expected})."
        )
    return array


def _as_finite_array(name: str, values: ArrayLike, *shape: int | None) -> Array:
    """Convert `values` as `_as_array` does, to a finite, C-contiguous array."""
    return _require_finite(name, _as_array(name, values, *shape))


def _require_finite(name: str, array: Array) -> Array:
    """Return `array` in C order, or raise if it is not finite."""
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return np.ascontiguousarray(array)


def _check_kernel_arguments(
    y: ArrayLike, means: ArrayLike, widths_name: str, widths: ArrayLike
) -> tuple[Array, Array, Array, Array]:
    """Return the validated `y`, `means` and `widths`, and an empty (M, n) table."""
    y, means = _as_finite_array("y", y, None), _as_finite_array("means", means, None)
    widths = as_float_array(widths_name, widths)
    widths = widths if widths.ndim else np.full(len(means), widths)
    require_memory(8.0 * len(y) * len(means), "This table", "Pass fewer values of y at a time.")
    table = np.empty((len(means), len(y)))
    return y, means, _as_finite_array(widths_name, widths, len(means)), table


@contextmanager
def _open_sample_blocks(
    weights: ArrayLike,
    basis: ArrayLike,
    densities: ArrayLike,
    sample_weight: ArrayLike | None,
    n_threads: int | None,
) -> Iterator[tuple[block_derivatives.MapReduce, Array]]:
    """Yield a threaded map-reduce over blocks of the samples, and the validated `weights`."""
    weights = _as_finite_array("weights", weights, None, None)
    psi = _as_array("basis", basis, None, weights.shape[1]).T
    n_samples = psi.shape[1]
    phi = _as_array("densities", densities, n_samples, len(weights)).T
    row_weights = np.ones(n_samples)
    if sample_weight is not None:
        row_weights = _as_finite_array("sample_weight", sample_weight, n_samples)
        if row_weights.min() < 0:
            raise ValueError(f"sample_weight must be non-negative; got {row_weights.min():g}.")

    def prepare_block(rows: slice) -> block_derivatives.SampleBlock:
        return block_derivatives.SampleBlock(
            _as_contiguous_rows(psi[:, rows]), _as_contiguous_rows(phi[:, rows]), row_weights[rows]
        )

    # Blocks are twice as large as in training, because they must also amortize starting threads.
    slices = split_rows(n_samples, 2 * block_derivatives.get_block_row_count(*weights.shape))
    n_threads = check_n_threads(n_threads)
    with start_workers(n_threads if len(slices) > 1 else 1) as workers:

        def map_reduce(compute_terms: block_derivatives.BlockFunction) -> list[Any]:
            if len(slices) == 1:
                return list(compute_terms(prepare_block(slices[0])))
            return workers.map_reduce(lambda rows: compute_terms(prepare_block(rows)), slices)

        yield map_reduce, weights


def _as_contiguous_rows(table: Array) -> Array:
    """Return `table`, or a copy of it unless its rows are contiguous and in ascending order."""
    has_contiguous_rows = table.strides[1] == 8 and table.strides[0] >= 8 * table.shape[1]
    return table if has_contiguous_rows else table.copy()


def _require_finite_result(result: Array, loss: float = 0.0) -> Array:
    """Detect an invalid sample from the small result, without another pass over the inputs."""
    if not (np.isfinite(loss) and np.isfinite(result).all()):
        raise ValueError(
            "basis or densities contains NaN or infinity, the result overflows, or densities has a "
            "row of zeros or a negative entry. Pass densities, not their logarithms."
        )
    return result
