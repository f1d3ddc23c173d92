"""The standard normal distribution function and its inverse, without branches."""

from libc.math cimport INFINITY, copysign, fabs, sqrt

from mixture1d.tails cimport approximate_normal_score
from simd.normal cimport scaled_normal_tail
from simd.vecmath cimport exp_negative, log, log_unchecked, maximum, minimum

cdef extern from *:
    const double SQRT_TWO_PI "2.5066282746310002"

cdef enum:
    # The scratch arrays of one block fit in the L1 cache.
    QUANTILE_BLOCK_SIZE = 256


cdef inline double normal_cdf(double z) noexcept nogil:
    cdef double tail = scaled_normal_tail(fabs(z)) * exp_negative(-0.5 * z * z)
    return 1.0 - tail if z > 0.0 else tail


cdef inline double apply_halley_step(double z, double scaled_tail, double log_tail) noexcept nogil:
    """Return z after one Halley step on log P(Z > z) = `log_tail`, which cubes the error.

    `scaled_tail` must be `scaled_normal_tail(z)`.
    """
    cdef double mills_ratio = SQRT_TWO_PI * scaled_tail
    cdef double error = log_unchecked(scaled_tail) - 0.5 * z * z - log_tail
    return z + error * mills_ratio / maximum(1.0 + 0.5 * error * (1.0 - z * mills_ratio), 0.5)


cdef inline double invert_normal_log_tail(double log_tail) noexcept nogil:
    """Return the z with log P(Z > z) = `log_tail`, for `log_tail` <= log(1/2)."""
    cdef double z = approximate_normal_score(sqrt(-2.0 * log_tail))
    z = apply_halley_step(z, scaled_normal_tail(z), log_tail)
    return INFINITY if log_tail < -1e307 else apply_halley_step(z, scaled_normal_tail(z), log_tail)


cdef inline void compute_normal_quantiles(
    double* values, Py_ssize_t size, int n_steps,
) noexcept nogil:
    """Replace probabilities by their quantiles, to 1e-9 if `n_steps` is 1 and to rounding if 2.

    Each stage is a separate loop, because a processor overlaps the iterations of short loops only.
    """
    cdef double log_tails[QUANTILE_BLOCK_SIZE]
    cdef double z[QUANTILE_BLOCK_SIZE]
    cdef double scaled_tails[QUANTILE_BLOCK_SIZE]
    cdef double u
    cdef Py_ssize_t start, block_size, t, _step
    for start from 0 <= start < size by QUANTILE_BLOCK_SIZE:
        block_size = min(<Py_ssize_t>QUANTILE_BLOCK_SIZE, size - start)
        for t in range(block_size):
            log_tails[t] = log(minimum(values[start + t], 1.0 - values[start + t]))
        for t in range(block_size):
            z[t] = approximate_normal_score(sqrt(-2.0 * log_tails[t]))
        for _step in range(n_steps):
            for t in range(block_size):
                scaled_tails[t] = scaled_normal_tail(z[t])
            for t in range(block_size):
                z[t] = apply_halley_step(z[t], scaled_tails[t], log_tails[t])
        for t in range(block_size):
            u = values[start + t]
            z[t] = INFINITY if log_tails[t] < -1e307 else z[t]
            values[start + t] = 0.0 if u == 0.5 else copysign(z[t], u - 0.5)
