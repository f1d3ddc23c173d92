"""Probabilities of intervals, and partial expectations, under Gaussian mixtures.

The arguments are as in evaluation.pxi, with a `period` of 0. An interval runs from `y` to
`highs`, either of which may be infinite. If they are equal, its probability is the density there.
"""

from libc.math cimport fabs

from mixture1d.gaussian_family cimport INVERSE_SQRT_TWO_PI
from mixture1d.lanes cimport (
    LANES,
    Kernel,
    Lanes,
    Table,
    Tile,
    fill_lanes,
    logsumexp_terms,
    normalize_terms,
    read_lanes,
    write_lanes,
)
from mixture1d.loading cimport MixtureView, allocate_tile, load_tile, view_mixture
from simd.matrix_view cimport MatrixView, as_view
from simd.memory cimport free_buffer
from simd.normal cimport scaled_normal_tail
from simd.normal_interval cimport integrate_normal
from simd.vecmath cimport exp_negative, log, maximum, minimum

# This replaces an infinite end. Its product with the largest inverse scale is still finite.
cdef double MAX_INTERVAL_END = 1e200


cdef void compute_log_interval_probability(
    Tile* tile, const double* lows, const double* highs, double* out,
) noexcept nogil:
    """Write log P(low < Y <= high), and set each kernel's term to the log of its part."""
    cdef Lanes origin, low_offset, high_offset
    cdef Kernel* kernel
    cdef double low, high
    cdef Py_ssize_t k, t
    for t in range(LANES):
        low = minimum(maximum(lows[t], -MAX_INTERVAL_END), MAX_INTERVAL_END)
        high = minimum(maximum(highs[t], -MAX_INTERVAL_END), MAX_INTERVAL_END)
        # Offsets from the end of smaller magnitude keep the digits of both ends.
        origin[t] = minimum(maximum(low, 0.0), high)
        low_offset[t], high_offset[t] = low - origin[t], high - origin[t]
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.term[t] = log(kernel.weight[t]) + integrate_normal(
                origin[t] - kernel.mean[t], low_offset[t], high_offset[t], kernel.inverse_scale[t],
            ).log_probability
    logsumexp_terms(tile, out)


def evaluate_intervals(
    Table weights, Table means, Table scales, double period, Table y, Table highs,
    double[:, :] out, bint writes_responsibilities=False,
):
    """Write the log probability of each interval to `out`.

    With `writes_responsibilities`, each row has one interval, and `out` receives the
    (n_rows, n_kernels) posterior probabilities of the kernels.
    """
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView low_view = as_view(y), high_view = as_view(highs), out_view = as_view(out)
    cdef Tile tile = allocate_tile(weights.shape[1], period)
    cdef Lanes low, high, result
    cdef Py_ssize_t start, j, k
    with nogil:
        for start from 0 <= start < out.shape[0] by LANES:
            load_tile(&tile, &mixture, start)
            for j in range(y.shape[1]):
                read_lanes(low_view, start, j, low)
                read_lanes(high_view, start, j, high)
                compute_log_interval_probability(&tile, low, high, result)
                if writes_responsibilities:
                    normalize_terms(&tile, result)
                    for k in range(tile.n_kernels):
                        write_lanes(tile.kernels[k].term, out_view, start, k)
                else:
                    write_lanes(result, out_view, start, j)
    free_buffer(tile.kernels)


cdef void sum_expected_excess(Tile* tile, const double* y, double side, double* out) noexcept nogil:
    """Write E[max(side * (y - Y), 0)]."""
    cdef Lanes total
    cdef Kernel* kernel
    cdef double distance, z
    cdef Py_ssize_t k, t
    fill_lanes(total, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            distance = side * (y[t] - kernel.mean[t])
            z = minimum(fabs(distance) * kernel.inverse_scale[t], MAX_INTERVAL_END)
            total[t] += kernel.weight[t] * (
                maximum(distance, 0.0) + kernel.scale[t] * exp_negative(-0.5 * z * z)
                * (INVERSE_SQRT_TWO_PI - z * scaled_normal_tail(z)))
    for t in range(LANES):
        out[t] = total[t]


def compute_expected_excess(weights, means, scales, double period, y, out):
    """Write E[max(Y - y, 0)] to `out`."""
    run_tail_function(sum_expected_excess, -1.0, weights, means, scales, period, y, out)
