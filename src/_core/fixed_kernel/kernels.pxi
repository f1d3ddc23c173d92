"""Tables of fixed kernels, and the posteriors over them.

The `c_` functions are public: see `cython_special.pxd`.
"""

from libc.math cimport fabs, fmod
from libc.string cimport memcpy
from simd.log_kernels cimport (
    circular_exponent,
    circular_log_normalizer,
    gaussian_exponent,
    gaussian_log_normalizer,
)
from simd.normal_interval cimport integrate_normal
from simd.tiles cimport TILE, OutBlock, exponentiate_columns, get_row_pitch
from simd.vecmath cimport log


cdef api void c_gaussian_log_kernels(
    Py_ssize_t n, Py_ssize_t n_kernels, const double* y, const double* means, const double* scales,
    double* out,
) noexcept nogil:
    cdef Py_ssize_t i, t
    cdef double mean, inverse_scale, log_normalizer
    for i in range(n_kernels):
        mean, inverse_scale = means[i], 1.0 / scales[i]
        log_normalizer = gaussian_log_normalizer(scales[i])
        for t in range(n):
            out[t] = log_normalizer + gaussian_exponent((y[t] - mean) * inverse_scale)
        out += n


cdef api void c_circular_log_kernels(
    Py_ssize_t n, Py_ssize_t n_kernels, const double* y, const double* means,
    const double* concentrations, double period, double* out,
) noexcept nogil:
    cdef Py_ssize_t n_large = 0, i, t
    cdef double mean, concentration, log_normalizer, frequency = 1.0 / period
    cdef double* last_row = out + (n_kernels - 1) * n
    for t in range(n):
        n_large += fabs(y[t]) > 2.0 * period
    # Large angles would lose precision, so they are wrapped into the row that is written last.
    if n_large:
        for t in range(n):
            last_row[t] = fmod(y[t], period)
        y = last_row
    for i in range(n_kernels):
        mean, concentration = fmod(means[i], period), concentrations[i]
        log_normalizer = circular_log_normalizer(concentration) - log(period)
        for t in range(n):
            out[t] = log_normalizer + circular_exponent((y[t] - mean) * frequency, concentration)
        out += n


cdef void softmax_tile(
    double* values, Py_ssize_t row_pitch, Py_ssize_t n_kernels, Py_ssize_t n, double* log_sums,
) noexcept nogil:
    """Apply the softmax to n <= TILE columns in place, and write each column's logsumexp."""
    cdef double maxima[TILE]
    cdef double sums[TILE]
    cdef Py_ssize_t i, t
    exponentiate_columns(values, row_pitch, n_kernels, n, maxima, sums)
    for t in range(n):
        log_sums[t] = maxima[t] + log(sums[t])
        sums[t] = 1.0 / sums[t]
    for i in range(n_kernels):
        for t in range(n):
            values[i * row_pitch + t] *= sums[t]


cdef api void c_posteriors(
    Py_ssize_t n, Py_ssize_t n_kernels, const double* logits, const double* log_kernels,
    double* out, double* log_density,
) noexcept nogil:
    cdef double maxima[TILE]
    cdef double sums[TILE]
    cdef Py_ssize_t start, tile_size, i, t
    for start from 0 <= start < n by TILE:
        tile_size = min(<Py_ssize_t>TILE, n - start)
        for i in range(n_kernels):
            memcpy(out + i * n, logits + i * n, 8 * tile_size)
        exponentiate_columns(out, n, n_kernels, tile_size, maxima, sums)
        # Subtracting the maximum first keeps `log_kernels` from being rounded away by large logits.
        for i in range(n_kernels):
            for t in range(tile_size):
                out[i * n + t] = (logits[i * n + t] - maxima[t]) + log_kernels[i * n + t]
        softmax_tile(out, n, n_kernels, tile_size, log_density)
        for t in range(tile_size):
            log_density[t] -= log(sums[t])
        logits += tile_size
        log_kernels += tile_size
        out += tile_size
        log_density += tile_size


def gaussian_log_kernels(
    const double[::1] y, const double[::1] means, const double[::1] scales, double[:, ::1] out,
):
    """out[i, n] = log N(y[n] | means[i], scales[i]**2), eq. 2."""
    with nogil:
        c_gaussian_log_kernels(y.shape[0], means.shape[0], &y[0], &means[0], &scales[0], &out[0, 0])


def gaussian_log_intervals(
    const double[::1] y, const double[:, ::1] offsets, const double[::1] means,
    const double[::1] scales, double[:, ::1] out,
):
    """As `gaussian_log_kernels`, for the intervals from y + offsets[0] to y + offsets[1].

    Where the two finite offsets are equal, the result is the log density.
    """
    cdef Py_ssize_t i, t
    cdef double mean, inverse_scale
    with nogil:
        for i in range(means.shape[0]):
            mean, inverse_scale = means[i], 1.0 / scales[i]
            for t in range(y.shape[0]):
                out[i, t] = integrate_normal(
                    y[t] - mean, offsets[0, t], offsets[1, t], inverse_scale).log_probability


def circular_log_kernels(
    const double[::1] y, const double[::1] means, const double[::1] concentrations,
    double period, double[:, ::1] out,
):
    """out[i, n] = log of eq. 16 at y[n], per unit of y."""
    with nogil:
        c_circular_log_kernels(
            y.shape[0], means.shape[0], &y[0], &means[0], &concentrations[0], period, &out[0, 0])


def compute_posteriors(
    const double[:, ::1] logits, const double[:, ::1] log_kernels, double[:, ::1] out,
    double[::1] log_density,
):
    """Write the (M, n) posteriors of eq. 10 and the (n,) log densities."""
    with nogil:
        c_posteriors(out.shape[1], out.shape[0], &logits[0, 0], &log_kernels[0, 0], &out[0, 0],
                     &log_density[0])


def softmax_columns(OutBlock values, double[::1] log_sums):
    """Apply the softmax (eq. 4) to each column of (M, n) `values`, and write its logsumexp."""
    cdef Py_ssize_t n = values.shape[1], start
    with nogil:
        for start from 0 <= start < n by TILE:
            softmax_tile(&values[0, start], get_row_pitch(values), values.shape[0],
                         min(<Py_ssize_t>TILE, n - start), &log_sums[start])
