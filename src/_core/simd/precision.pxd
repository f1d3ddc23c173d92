"""Elementary functions of a `float` or a `double`, for training loops that use single precision.

The double-precision versions call `vecmath` and `bessel`. In single precision, each polynomial is
``mpmath.chebyfit`` of the function and interval named beside it. Constants are cast to `float`,
because C would otherwise promote the expression to `double`.
"""

from cython cimport floating
from libc.math cimport fabs, fabsf, sqrt, sqrtf
from libc.stdint cimport uint32_t
from libc.string cimport memcpy
from simd.bessel cimport circular_variance, log_i0e
from simd.vecmath cimport exp_negative, exp_unchecked, log_unchecked, sin_half_turns, wrap_turns


cdef inline uint32_t float_to_bits(float x) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &x, 4)
    return bits


cdef inline float float_from_bits(uint32_t bits) noexcept nogil:
    cdef float x
    memcpy(&x, &bits, 4)
    return x


cdef inline floating real_sqrt(floating x) noexcept nogil:
    if floating is float:
        return sqrtf(x)
    else:
        return sqrt(x)


cdef inline floating real_abs(floating x) noexcept nogil:
    if floating is float:
        return fabsf(x)
    else:
        return fabs(x)


cdef inline floating real_clip(floating x, double low, double high) noexcept nogil:
    x = <floating>low if <floating>low > x else x
    return <floating>high if <floating>high < x else x


cdef inline floating real_exp(floating x) noexcept nogil:
    """exp(x) for |x| <= 87. The single-precision error is at most 3e-7."""
    cdef float shifted, k, r, p
    if floating is double:
        return exp_unchecked(x)
    else:
        shifted = x * <float>1.44269504 + <float>12583039.0
        k = shifted - <float>12583039.0
        r = (x - k * <float>0.693359375) + k * <float>2.12194440e-4
        # (exp(r) - 1) / r on |r| <= log(2) / 2
        p = <float>0.00836317307 * r + <float>0.0418756445
        p = (p * r + <float>0.16666577) * r + <float>0.499993721
        # The low bits of `shifted` hold k + 127, the exponent field of 2**k.
        return ((p * r + <float>1) * r + <float>1) * float_from_bits(float_to_bits(shifted) << 23)


cdef inline floating real_exp_negative(floating x) noexcept nogil:
    """exp(x) for any x <= 0. Single precision clips x at -60, to avoid slow subnormals."""
    if floating is double:
        return exp_negative(x)
    else:
        return real_exp(<float>-60 if <float>-60 > x else x)


cdef inline floating real_log(floating x) noexcept nogil:
    """log(x) for a finite, positive, normal x."""
    cdef uint32_t bits
    cdef float f, s, z
    if floating is double:
        return log_unchecked(x)
    else:
        bits = float_to_bits(x) + 0x004AFB0DU
        f = float_from_bits((bits & 0x007FFFFFU) + 0x3F3504F3U)
        s = (f - <float>1) / (f + <float>1)
        z = s * s
        # 2 atanh(s) / s on z <= (3 - 2 sqrt(2))**2
        return <float>(<int>(bits >> 23) - 127) * <float>0.693147181 + s * (
            (<float>0.412949092 * z + <float>0.666522667) * z + <float>2.00000024)


cdef inline floating real_wrap_turns(floating turns) noexcept nogil:
    if floating is double:
        return wrap_turns(turns)
    else:
        return turns - ((turns + <float>12582912.0) - <float>12582912.0)


cdef inline floating real_sin_half_turns(floating turns) noexcept nogil:
    """sin(pi turns) for |turns| <= 1/2."""
    cdef float z, p
    if floating is double:
        return sin_half_turns(turns)
    else:
        z = turns * turns
        # sin(pi t) / t on z <= 1/4
        p = (<float>0.0776559123 * z - <float>0.598290411) * z + <float>2.55007739
        return turns * ((p * z - <float>5.16771008) * z + <float>3.14159264)


cdef inline floating real_circular_log_normalizer(floating x, floating log_x) noexcept nogil:
    """x - log(I0(x)). The single-precision error is at most 5e-6."""
    cdef float u, t, p, q
    if floating is double:
        return -log_i0e(x)
    else:
        u, t = real_clip(x, 0, 4) * <float>0.5 - <float>1, <float>1 / x
        # p approximates the function on |u| <= 1, which is x <= 4.
        p = (<float>0.00222426997 * u + <float>0.000474374836) * u - <float>0.013699448
        p = (p * u + <float>0.0161290104) * u + <float>0.012124484
        p = (p * u - <float>0.0768157602) * u + <float>0.182412095
        p = ((p * u - <float>0.328274229) * u + <float>0.604451749) * u + <float>1.17600302
        # The polynomial in q approximates the function minus log(x) / 2 on t <= 1/4.
        q = (<float>-0.412953479 * t - <float>0.00288274004) * t - <float>0.0669422065
        q = (q * t - <float>0.124884683) * t + <float>0.91893798 + <float>0.5 * log_x
        return p if x < <float>4 else q


cdef inline floating real_circular_variance(floating x) noexcept nogil:
    """1 - I1(x) / I0(x). The single-precision error is at most 4e-6."""
    cdef float u, t, p, q
    if floating is double:
        return circular_variance(x)
    else:
        u, t = real_clip(x, 0, 4) * <float>0.5 - <float>1, <float>1 / x
        # p approximates the function on |u| <= 1, which is x <= 4.
        p = (<float>0.00168042447 * u - <float>0.00758142726) * u + <float>0.00644722259
        p = (p * u + <float>0.0171508225) * u - <float>0.0454061168
        p = (p * u + <float>0.0383013543) * u + <float>0.0296171641
        p = (p * u - <float>0.151206458) * u + <float>0.273676427
        p = (p * u - <float>0.328427822) * u + <float>0.302225342
        # q approximates the function divided by t on t <= 1/4.
        q = (<float>-99.652952 * t + <float>59.2492662) * t - <float>11.1650481
        q = (q * t + <float>1.24766393) * t + <float>0.0812098091
        q = (q * t + <float>0.125679022) * t + <float>0.499998271
        return p if x < <float>4 else q * t
