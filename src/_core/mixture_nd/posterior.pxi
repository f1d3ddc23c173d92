"""Log densities and responsibilities of mixtures over c targets, with one mixture per row.

`weights` has shape (n, K), and `means` and `scales` have shape (n, K, c). `factors` is None, or the
lower Cholesky factors of the kernels' correlation matrices, of shape (n, K, c, c). Each array may
have a single row that all rows share. `periods[j]` is 0 if target j is Gaussian, and `y` has shape
(n, m * c) or (1, m * c), for m points per row.
"""

from libc.math cimport INFINITY

from mixture1d.lanes cimport (
    LANES,
    Factors,
    Kernel,
    Lanes,
    Parameters,
    Table,
    Tile,
    fill_lanes,
    gather_lanes,
    logsumexp_terms,
    normalize_terms,
    read_lanes,
    write_lanes,
)
from mixture1d.loading cimport load_kernels, make_tile
from simd.log_kernels cimport gaussian_exponent
from simd.matrix_view cimport MatrixView, as_view, make_view
from simd.memory cimport allocate_buffer, free_buffer
from simd.normal_interval cimport integrate_normal
from simd.vecmath cimport log, maximum, minimum

cdef extern from *:
    # This finite offset stands for the open end of an interval.
    const double OPEN_END_OFFSET "1e300"


cdef struct Observation:
    # One target in each lane: a point, or an interval from `y + low_offset` to `y + high_offset`.
    Lanes y, low_offset, high_offset
    bint has_intervals


cdef inline MatrixView view_target(Parameters values, Py_ssize_t j) noexcept nogil:
    """Return a view of `values[:, :, j]`."""
    return make_view(
        &values[0, 0, j], values.shape[0], values.shape[1], values.strides[0], values.strides[1]
    )


cdef void read_intervals(
    MatrixView y_high, Py_ssize_t start, Py_ssize_t j, Observation* observation,
) noexcept nogil:
    """Replace the low ends in `observation.y` by the midpoints, or by the only finite ends."""
    cdef Lanes highs
    cdef double low, high, y
    cdef Py_ssize_t t
    read_lanes(y_high, start, j, highs)
    for t in range(LANES):
        low, high = observation.y[t], highs[t]
        y = low if high == INFINITY else low + 0.5 * (high - low)
        y = y if low > -INFINITY else high if high < INFINITY else 0.0
        observation.y[t] = y
        observation.low_offset[t] = maximum(low - y, -OPEN_END_OFFSET)
        observation.high_offset[t] = minimum(high - y, OPEN_END_OFFSET)
        observation.has_intervals |= low < high


cdef void integrate_intervals(
    Kernel* kernel, const Observation* observation, const double* diagonal, double* z,
) noexcept nogil:
    """Make `kernel.term` a log probability in each lane that has an interval, and adjust `z`.

    `z` holds the whitened residuals, and `diagonal` holds L_jj. Where the kernel's mean lies inside
    an open-ended interval, later targets are conditioned on that mean and not on the finite end.
    """
    cdef double low, high, residual, inverse_scale, term
    cdef bint contains_mean
    cdef Py_ssize_t t
    for t in range(LANES):
        low, high = observation.low_offset[t], observation.high_offset[t]
        residual = observation.y[t] - kernel.mean[t]
        inverse_scale = kernel.inverse_scale[t] / diagonal[t]
        # The caller adds the kernel's log normalizer, which a probability does not have.
        term = integrate_normal(z[t] / inverse_scale, low, high, inverse_scale).log_probability
        term -= log(kernel.max_density[t])
        kernel.term[t] = term if (low < high) & (z[t] == z[t]) else kernel.term[t]
        contains_mean = (
            (high - low >= OPEN_END_OFFSET) & (residual + low < 0.0) & (residual + high > 0.0)
        )
        z[t] -= residual * inverse_scale if contains_mean else 0.0


cdef void set_conditional_exponents(
    Tile* targets, Py_ssize_t n_targets, Py_ssize_t k, Factors factors, bint is_correlated,
    Py_ssize_t start, const Observation* observations, Lanes* residuals,
) noexcept nogil:
    """Replace kernel k's term for each Gaussian target with that given the preceding targets.

    The whitened `residuals` solve L z = (y - mean) / scale, and the term is -z**2 / 2 - log(L_jj).
    """
    cdef Lanes entry, z
    cdef Kernel* kernel
    cdef Py_ssize_t row_stride = factors.strides[0], n_rows = factors.shape[0], i, j, t
    fill_lanes(entry, 1.0)
    for j in range(n_targets):
        if targets[j].period or not (is_correlated or observations[j].has_intervals):
            continue
        kernel = &targets[j].kernels[k]
        for t in range(LANES):
            z[t] = (observations[j].y[t] - kernel.mean[t]) * kernel.inverse_scale[t]
        if is_correlated:
            for i in range(j):
                if not targets[i].period:
                    gather_lanes(&factors[0, k, j, i], row_stride, n_rows, start, entry)
                    for t in range(LANES):
                        z[t] -= entry[t] * residuals[i][t]
            gather_lanes(&factors[0, k, j, j], row_stride, n_rows, start, entry)
        for t in range(LANES):
            z[t] /= entry[t]
            residuals[j][t] = z[t]
            # After an overflow, inf - inf may have made z NaN.
            kernel.term[t] = gaussian_exponent(z[t]) - log(entry[t]) if z[t] == z[t] else -INFINITY
        if observations[j].has_intervals:
            integrate_intervals(kernel, &observations[j], entry, residuals[j])


def compute_posterior(
    Table weights, Parameters means, Parameters scales, Factors factors,
    const double[::1] periods, Table y, double[:, :] out, Table y_high=None,
):
    """Write log p(y) to `out[:, :m]`. For m = 1, any further columns receive the responsibilities.

    Where `y_high` exceeds `y`, a Gaussian target contributes the probability between the two.
    """
    cdef Py_ssize_t n_kernels = weights.shape[1], c = periods.shape[0], start, j, k, t
    cdef Py_ssize_t n_points = y.shape[1] // c, point
    cdef MatrixView weights_view = as_view(weights), y_view = as_view(y), out_view = as_view(out)
    cdef bint is_correlated = factors is not None, has_intervals = y_high is not None
    cdef MatrixView high_view = as_view(y_high) if has_intervals else y_view
    cdef Kernel* kernels = <Kernel*>allocate_buffer(
        (c + 1) * n_kernels * sizeof(Kernel)
        + c * (sizeof(Lanes) + sizeof(Observation) + sizeof(Tile))
    )
    cdef Lanes* residuals = <Lanes*>(kernels + (c + 1) * n_kernels)
    cdef Tile* targets = <Tile*>(residuals + c)
    cdef Observation* observations = <Observation*>(targets + c)
    # This tile holds the weights and the joint terms. Its `max_density` holds logarithms.
    cdef Tile joint = make_tile(kernels + c * n_kernels, n_kernels, 0.0)
    cdef Kernel* kernel
    cdef Lanes log_sum
    with nogil:
        for j in range(c):
            targets[j] = make_tile(kernels + j * n_kernels, n_kernels, periods[j])
        for start from 0 <= start < out.shape[0] by LANES:
            for j in range(c):
                load_kernels(&targets[j], view_target(means, j), view_target(scales, j), start)
            if start == 0 or scales.shape[0] > 1:
                for k in range(n_kernels):
                    kernel = &joint.kernels[k]
                    fill_lanes(kernel.max_density, 0.0)
                    for j in range(c):
                        for t in range(LANES):
                            kernel.max_density[t] += log(targets[j].kernels[k].max_density[t])
            for k in range(n_kernels):
                read_lanes(weights_view, start, k, joint.kernels[k].weight)
            for point in range(n_points):
                for j in range(c):
                    read_lanes(y_view, start, point * c + j, observations[j].y)
                    observations[j].has_intervals = False
                    if has_intervals:
                        read_intervals(high_view, start, point * c + j, &observations[j])
                    targets[j].set_exponents(&targets[j], observations[j].y)
                for k in range(n_kernels):
                    kernel = &joint.kernels[k]
                    if is_correlated or has_intervals:
                        set_conditional_exponents(
                            targets, c, k, factors, is_correlated, start, observations, residuals
                        )
                    for t in range(LANES):
                        kernel.term[t] = log(kernel.weight[t]) + kernel.max_density[t]
                    for j in range(c):
                        for t in range(LANES):
                            kernel.term[t] += targets[j].kernels[k].term[t]
                logsumexp_terms(&joint, log_sum)
                write_lanes(log_sum, out_view, start, point)
            if out.shape[1] > n_points:
                normalize_terms(&joint, log_sum)
                for k in range(n_kernels):
                    write_lanes(joint.kernels[k].term, out_view, start, k + 1)
    free_buffer(kernels)
