"""The standard normal distribution restricted to an interval, without branches."""

from libc.math cimport fabs
from simd.normal cimport scaled_normal_tail
from simd.vecmath cimport exp_negative, log_unchecked, maximum, minimum


cdef struct NormalInterval:
    double log_probability
    # The first two moments of z, given that it lies in the interval.
    double mean, mean_square


cdef inline NormalInterval integrate_normal(
    double residual, double low_offset, double high_offset, double inverse_scale,
) noexcept nogil:
    """Integrate over z from (residual + low_offset) * inverse_scale to the same with high_offset.

    The offsets must be finite. If they are equal, the interval is a point, and `log_probability`
    is the log density per unit of `residual`.
    """
    cdef double bound = 1e150, peak = 0.3989422804014327
    cdef double low = minimum(maximum((residual + low_offset) * inverse_scale, -bound), bound)
    cdef double high = minimum(maximum((residual + high_offset) * inverse_scale, -bound), bound)
    cdef bint is_point = low_offset == high_offset
    cdef double width = (1.0 if is_point else high_offset - low_offset) * inverse_scale
    # After this reflection |near| <= far, so both upper tails keep their relative accuracy.
    cdef double sign = -1.0 if low + high < 0.0 else 1.0
    cdef double near = minimum(sign * low, sign * high), far = maximum(sign * low, sign * high)
    # Densities and probabilities are divided by exp(-shift**2 / 2), so that they cannot underflow.
    cdef double shift = maximum(near, 0.0)
    cdef double near_height = exp_negative(0.5 * (shift - near) * (shift + near))
    cdef double far_height = exp_negative(0.5 * (shift - far) * (shift + far))
    cdef double near_tail = scaled_normal_tail(fabs(near)) * near_height
    cdef double probability = (
        (near_tail if near >= 0.0 else 1.0 - near_tail) - scaled_normal_tail(far) * far_height)
    # This lower bound is exact where the interval is so short that the difference has no digits.
    probability = maximum(maximum(probability, peak * width * far_height), 1e-300)
    cdef double factor = peak / probability
    cdef NormalInterval result
    result.log_probability = log_unchecked(probability) - 0.5 * shift * shift
    result.mean = sign * (near if is_point else (near_height - far_height) * factor)
    result.mean_square = (
        near * near if is_point else 1.0 + (near * near_height - far * far_height) * factor)
    return result


cdef inline double compute_log_tail_or_density(
    double residual, double side, double inverse_scale,
) noexcept nogil:
    """As `integrate_normal`, at half the cost, for a point (`side` 0) or the tail on one side."""
    cdef double z = minimum(maximum(residual * inverse_scale, -1e150), 1e150)
    cdef double exponent = -0.5 * z * z, scaled_tail = scaled_normal_tail(fabs(z))
    cdef bint is_small = side * z >= 0.0
    cdef double factor = scaled_tail if is_small else 1.0 - scaled_tail * exp_negative(exponent)
    factor = factor if side != 0.0 else 0.3989422804014327 * inverse_scale
    return log_unchecked(factor) + (exponent if is_small else 0.0)
