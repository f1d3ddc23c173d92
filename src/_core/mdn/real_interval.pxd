"""`integrate_normal` in the precision of a training loop.

Single precision has twice the lanes and a shorter polynomial, so it is about four times faster.
"""

from cython cimport floating
from libc.math cimport fabsf
from simd.normal_interval cimport NormalInterval, integrate_normal
from simd.precision cimport real_clip, real_exp_negative, real_log


cdef inline float compute_scaled_tail(float z) noexcept nogil:
    """`scaled_normal_tail`, with a relative error of at most 3e-7."""
    cdef float t = <float>4 / (<float>4 + z), s = t + t - <float>1, q = s * s
    # The Chebyshev interpolant of the result divided by t, on |s| <= 1.
    cdef float odd = (<float>4.0654079e-05 * q - <float>0.00039393802) * q + <float>0.00188031388
    odd = (odd * q + <float>0.0466310461) * q + <float>0.151974149
    cdef float even = (<float>3.23350308e-05 * q - <float>0.000869049115) * q + <float>0.0150988284
    even = (even * q + <float>0.0967843899) * q + <float>0.188821282
    return t * (even + s * odd)


cdef inline void integrate_normal_float32(
    float residual, float low_offset, float high_offset, float inverse_scale,
    float* log_probability, float* mean, float* mean_square,
) noexcept nogil:
    """Write the fields of `NormalInterval`. The error of `log_probability` is about 1e-5."""
    cdef float zero = 0, one = 1, half = 0.5, twelfth = 1.0 / 12.0, peak = 0.3989422804014327
    # Squares of z stay finite below this bound.
    cdef float bound = 1e15, min_probability = 1e-30
    cdef float low = real_clip((residual + low_offset) * inverse_scale, -bound, bound)
    cdef float high = real_clip((residual + high_offset) * inverse_scale, -bound, bound)
    cdef float width = (high_offset - low_offset) * inverse_scale
    # After this reflection |near| <= far, so both upper tails keep their relative accuracy.
    cdef float sign = -one if low + high < zero else one
    cdef float near = -high if low + high < zero else low, far = -low if low + high < zero else high
    cdef float middle = half * (near + far), shift = near if near > zero else zero
    # Densities and probabilities are divided by exp(-shift**2 / 2), so that they cannot underflow.
    cdef float exponent = half * (shift - near) * (shift + near)
    cdef float near_height = real_exp_negative(exponent)
    cdef float far_height = real_exp_negative(exponent - width * middle)
    cdef float near_tail = compute_scaled_tail(fabsf(near)) * near_height
    cdef float probability = (
        (near_tail if near >= zero else one - near_tail) - compute_scaled_tail(far) * far_height)
    # On a short interval those differences cancel, so expand around the middle in the width.
    cdef bint is_short = width * (one + middle) < <float>0.1
    cdef float variance = twelfth * width * width, square = middle * middle
    cdef float short_probability = peak * (inverse_scale if low_offset == high_offset else width)
    probability = short_probability if is_short else probability
    probability = probability if probability > min_probability else min_probability
    cdef float factor = peak / probability
    log_probability[0] = real_log(probability) - half * (
        square - variance * (square - one) if is_short else shift * shift)
    mean[0] = sign * (
        middle * (one - variance) if is_short else (near_height - far_height) * factor)
    mean_square[0] = (
        square + variance * (one - square - square) if is_short
        else one + (near * near_height - far * far_height) * factor)


cdef inline void real_integrate_normal(
    floating residual, floating low_offset, floating high_offset, floating inverse_scale,
    floating* log_probability, floating* mean, floating* mean_square,
) noexcept nogil:
    cdef NormalInterval interval
    if floating is float:
        integrate_normal_float32(residual, low_offset, high_offset, inverse_scale, log_probability,
                                 mean, mean_square)
    else:
        interval = integrate_normal(residual, low_offset, high_offset, inverse_scale)
        log_probability[0] = interval.log_probability
        mean[0], mean_square[0] = interval.mean, interval.mean_square
