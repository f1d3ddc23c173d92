"""Densities, tail probabilities, quantiles and moments of univariate mixtures, one per row.

Every function takes `weights`, `means` and `scales`, each of shape (n_rows, n_kernels) or
(1, n_kernels), and `period`, which is 0 for Gaussian kernels. Points have shape (n_rows, n_points)
or (1, n_points), and `out` has shape (n_rows, n_points). Any strides are supported, and
column-major arrays are fastest.
"""

from mixture1d.density cimport (
    compute_log_density,
    compute_log_density_fast,
    stream_gaussian_log_density,
)
from mixture1d.fourier cimport allocate_series_tile, load_series_tile
from mixture1d.lanes cimport (
    LANES,
    Lanes,
    Moments,
    Table,
    Tile,
    normalize_terms,
    read_lanes,
    write_lanes,
)
from mixture1d.loading cimport (
    MixtureView,
    allocate_tile,
    is_single_mixture,
    load_tile,
    view_mixture,
)
from mixture1d.quantile_table cimport MIN_INTERPOLATED_QUANTILES, interpolate_quantiles
from mixture1d.tails cimport compute_log_tail, compute_quantiles, compute_tail
from simd.matrix_view cimport MatrixView, as_view, view_column_major
from simd.memory cimport free_buffer

# A function of one point per lane. `side` selects the lower (1) or the upper (-1) tail.
ctypedef void (*TailFunction)(Tile*, const double* points, double side, double* out) noexcept nogil


cdef int evaluate_tail_function(
    TailFunction function, double side, MixtureView mixture, double period, MatrixView points,
    MatrixView out,
) except -1 nogil:
    """Write `function` of every element of `points` to `out`."""
    cdef Tile tile
    cdef Lanes arguments, result
    cdef Py_ssize_t start, j
    allocate_series_tile(&tile, &mixture, period)
    for start from 0 <= start < out.shape[0] by LANES:
        load_series_tile(&tile, &mixture, start)
        for j in range(out.shape[1]):
            read_lanes(points, start, j, arguments)
            function(&tile, arguments, side, result)
            write_lanes(result, out, start, j)
    free_buffer(tile.kernels)
    return 0


cdef int evaluate_quantiles(
    double side, MixtureView mixture, double period, MatrixView u, MatrixView out,
) except -1 nogil:
    """Write the quantiles at `u`. Many quantiles of one mixture are interpolated from a table."""
    cdef bint is_long_column = out.shape[1] == 1 and out.shape[0] >= MIN_INTERPOLATED_QUANTILES
    if not (is_long_column and is_single_mixture(&mixture)):
        return evaluate_tail_function(compute_quantiles, side, mixture, period, u, out)
    cdef Tile tile
    allocate_series_tile(&tile, &mixture, period)
    load_series_tile(&tile, &mixture, 0)
    interpolate_quantiles(&tile, u, side, out)
    free_buffer(tile.kernels)
    return 0


cdef inline MixtureView view_column_major_mixture(
    const double* weights, const double* means, const double* scales, Py_ssize_t n_mixtures,
    Py_ssize_t n_kernels,
) noexcept nogil:
    cdef MixtureView mixture
    mixture.weights = view_column_major(weights, n_mixtures, n_kernels)
    mixture.means = view_column_major(means, n_mixtures, n_kernels)
    mixture.scales = view_column_major(scales, n_mixtures, n_kernels)
    return mixture


cdef api bint c_mixture_cdf(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_mixtures, const double* y,
    const double* weights, const double* means, const double* scales, double* out,
) noexcept nogil:
    """Implement `mixture_cdf` of cython_special.pxd. An exception makes the result False."""
    return n == 0 or 0 == evaluate_tail_function(
        compute_tail, 1.0, view_column_major_mixture(weights, means, scales, n_mixtures, n_kernels),
        0.0, view_column_major(y, n, 1), view_column_major(out, n, 1))


cdef api bint c_mixture_icdf(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_mixtures, const double* u,
    const double* weights, const double* means, const double* scales, double* out,
) noexcept nogil:
    """Implement `mixture_icdf` of cython_special.pxd. An exception makes the result False."""
    return n == 0 or 0 == evaluate_quantiles(
        1.0, view_column_major_mixture(weights, means, scales, n_mixtures, n_kernels), 0.0,
        view_column_major(u, n, 1), view_column_major(out, n, 1))


def logpdf(Table weights, Table means, Table scales, double period, Table y, double[:, :] out):
    """Write log p(y) to `out`."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView y_view = as_view(y), out_view = as_view(out)
    cdef Tile tile = allocate_tile(weights.shape[1], period)
    cdef bint is_streamed = not period and out.shape[1] == 1 and weights.shape[0] > 1
    cdef Lanes points, result
    cdef Py_ssize_t start, j
    with nogil:
        for start from 0 <= start < out.shape[0] by LANES:
            # The first tile is always loaded, because shared parameters are loaded only with it.
            if is_streamed and start:
                if stream_gaussian_log_density(&mixture, y_view, start, result):
                    write_lanes(result, out_view, start, 0)
                    continue
            load_tile(&tile, &mixture, start)
            for j in range(out.shape[1]):
                read_lanes(y_view, start, j, points)
                compute_log_density_fast(&tile, points, result)
                write_lanes(result, out_view, start, j)
    free_buffer(tile.kernels)


# The six functions below share these two conversions. Typed arguments would make Cython generate
# the conversion and cleanup of five memoryviews in each of them.
cdef int run_tail_function(
    TailFunction function, double side, weights, means, scales, double period, y, out,
) except -1:
    cdef Table weight_table = weights, mean_table = means, scale_table = scales, points = y
    cdef double[:, :] result = out
    with nogil:
        return evaluate_tail_function(
            function, side, view_mixture(weight_table, mean_table, scale_table), period,
            as_view(points), as_view(result))


cdef int run_quantiles(double side, weights, means, scales, double period, u, out) except -1:
    cdef Table weight_table = weights, mean_table = means, scale_table = scales, points = u
    cdef double[:, :] result = out
    with nogil:
        return evaluate_quantiles(
            side, view_mixture(weight_table, mean_table, scale_table), period, as_view(points),
            as_view(result))


def cdf(weights, means, scales, double period, y, out):
    """Write P(Y <= y) to `out`."""
    run_tail_function(compute_tail, 1.0, weights, means, scales, period, y, out)


def ccdf(weights, means, scales, double period, y, out):
    """Write P(Y > y) to `out`."""
    run_tail_function(compute_tail, -1.0, weights, means, scales, period, y, out)


def logcdf(weights, means, scales, double period, y, out):
    """Write log P(Y <= y) to `out`."""
    run_tail_function(compute_log_tail, 1.0, weights, means, scales, period, y, out)


def logccdf(weights, means, scales, double period, y, out):
    """Write log P(Y > y) to `out`."""
    run_tail_function(compute_log_tail, -1.0, weights, means, scales, period, y, out)


def icdf(weights, means, scales, double period, u, out):
    """Write the y with P(Y <= y) = u to `out`."""
    run_quantiles(1.0, weights, means, scales, period, u, out)


def iccdf(weights, means, scales, double period, u, out):
    """Write the y with P(Y > y) = u to `out`."""
    run_quantiles(-1.0, weights, means, scales, period, u, out)


def compute_responsibilities(
    Table weights, Table means, Table scales, double period, Table y, double[:, :] out,
):
    """Write the (n_rows, n_kernels) posterior probabilities, given one point per row."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView y_view = as_view(y), out_view = as_view(out)
    cdef Tile tile = allocate_tile(weights.shape[1], period)
    cdef Lanes points, log_density
    cdef Py_ssize_t start, k
    with nogil:
        for start from 0 <= start < out.shape[0] by LANES:
            load_tile(&tile, &mixture, start)
            read_lanes(y_view, start, 0, points)
            compute_log_density(&tile, points, log_density)
            normalize_terms(&tile, log_density)
            for k in range(tile.n_kernels):
                write_lanes(tile.kernels[k].term, out_view, start, k)
    free_buffer(tile.kernels)


def compute_moments(Table weights, Table means, Table scales, double period, double[:, :] out):
    """Write the mean and the variance to the columns of `out`, which has shape (n_rows, 2)."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView out_view = as_view(out)
    cdef Tile tile = allocate_tile(weights.shape[1], period)
    cdef Moments moments
    cdef Py_ssize_t start
    with nogil:
        for start from 0 <= start < out.shape[0] by LANES:
            load_tile(&tile, &mixture, start)
            moments = tile.compute_moments(&tile)
            write_lanes(moments.mean, out_view, start, 0)
            write_lanes(moments.variance, out_view, start, 1)
    free_buffer(tile.kernels)
