"""Elementary functions without branches or calls, so that loops over them vectorise.

Each polynomial is ``mpmath.chebyfit`` of the function and interval named beside it.
"""

from libc.math cimport INFINITY, NAN, fabs
from libc.stdint cimport uint64_t
from libc.string cimport memcpy


cdef inline uint64_t to_bits(double x) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, 8)
    return bits


cdef inline double from_bits(uint64_t bits) noexcept nogil:
    cdef double x
    memcpy(&x, &bits, 8)
    return x


cdef inline double maximum(double a, double b) noexcept nogil:
    """Return max(a, b) in one instruction, or b if either is NaN."""
    return a if a > b else b


cdef inline double minimum(double a, double b) noexcept nogil:
    """Return min(a, b) in one instruction, or b if either is NaN."""
    return a if a < b else b


cdef inline double round_to_integer(double x) noexcept nogil:
    """Round x, for |x| < 2**51. Adding 1.5 * 2**52 leaves no fractional bits in the mantissa."""
    return (x + 6755399441055744.0) - 6755399441055744.0


cdef inline double exp_unchecked(double x) noexcept nogil:
    """exp(x) for x in [-708, 709]."""
    cdef double shifted = x * 1.4426950408889634 + 6755399441056767.0
    cdef double k = shifted - 6755399441056767.0
    # log(2) is split in two. The high part has few enough bits for its product with k to be exact.
    cdef double r = (x - k * 0.6931471803691238) - k * 1.9082149292705877e-10
    cdef double r2 = r * r
    # (exp(r) - 1 - r) / r**2 on |r| <= log(2) / 2. Pairing terms halves the latency.
    cdef double p = 2.5100472505694996e-08 * r + 2.7620201591031547e-07
    p = p * r2 + (2.7557268276905696e-06 * r + 2.4801521057868204e-05)
    p = p * r2 + (0.00019841269863171557 * r + 0.0013888888917367081)
    p = p * r2 + (0.008333333333330039 * r + 0.041666666666623824)
    p = p * r2 + (0.16666666666666669 * r + 0.5000000000000001)
    # The low bits of `shifted` hold k + 1023, the exponent field of 2**k.
    return ((p * r2 + r) + 1.0) * from_bits(to_bits(shifted) << 52)


cdef inline double exp_negative(double x) noexcept nogil:
    """exp(x) for x <= 709. It is zero below -708, because subnormal results are slow."""
    cdef double result = exp_unchecked(maximum(-708.0, x))
    return 0.0 if x < -708.0 else result


cdef inline double exp(double x) noexcept nogil:
    """exp(x), zero below -708 and infinite above 709."""
    cdef double result = exp_negative(x)
    return INFINITY if x > 709.0 else result


cdef inline double log_unchecked(double x) noexcept nogil:
    """log(x) for a finite, positive, normal x."""
    # The offset moves the exponent's boundary to sqrt(1/2), so that 1 + f is near 1.
    cdef uint64_t bits = to_bits(x) + 0x00095F619980C433ULL
    cdef double k = from_bits((bits >> 52) | 0x4330000000000000ULL) - 4503599627371519.0
    cdef double f = from_bits((bits & 0x000FFFFFFFFFFFFFULL) + 0x3FE6A09E667F3BCDULL) - 1.0
    cdef double s = f / (2.0 + f)
    cdef double z = s * s
    # (2 atanh(s) / s - 2) / z on z <= (3 - 2 sqrt(2))**2
    cdef double p = 0.14617807153417325
    p = p * z + 0.15331611722055008
    p = p * z + 0.1818289243253687
    p = p * z + 0.22222211089379496
    p = p * z + 0.28571428626253836
    p = p * z + 0.3999999999989889
    p = p * z + 0.666666666666667
    return k * 0.6931471803691238 + (f - (s * (f - z * p) - k * 1.9082149292705877e-10))


cdef inline double log(double x) noexcept nogil:
    """log(x) for any x."""
    cdef double scale = 18014398509481984.0 if x < 2.3e-308 else 1.0
    cdef double offset = 37.42994775023705 if x < 2.3e-308 else 0.0
    cdef double result = log_unchecked(x * scale) - offset
    result = result if x < INFINITY else x
    result = -INFINITY if x == 0.0 else result
    return NAN if x < 0.0 else result


cdef inline double log1p(double x) noexcept nogil:
    """log(1 + x) for finite x > -1. The second term corrects the rounding error of 1 + x."""
    cdef double u = 1.0 + x
    return log_unchecked(u) + (x - (u - 1.0)) / u


cdef inline double sin_half_turns(double t) noexcept nogil:
    """sin(pi t) for |t| <= 1/2."""
    cdef double z = t * t
    # sin(pi t) / t on z <= 1/4
    cdef double p = 7.697826768224191e-07
    p = p * z - 2.1903497074626018e-05
    p = p * z + 0.0004662998161898394
    p = p * z - 0.007370430505916944
    p = p * z + 0.0821458865731029
    p = p * z - 0.5992645293189447
    p = p * z + 2.5501640398773007
    p = p * z - 5.167712780049969
    p = p * z + 3.141592653589793
    return t * p


cdef inline double wrap_turns(double t) noexcept nogil:
    """Return the equivalent angle in [-1/2, 1/2] turns."""
    return t - round_to_integer(t)


cdef inline double versine_turns(double t) noexcept nogil:
    """1 - cos(2 pi t), with full relative accuracy near integer t."""
    cdef double s = sin_half_turns(wrap_turns(t))
    return 2.0 * s * s


cdef inline double sin_turns(double t) noexcept nogil:
    """sin(2 pi t)."""
    cdef double r = wrap_turns(t)
    cdef double s = sin_half_turns(2.0 * minimum(fabs(r), 0.5 - fabs(r)))
    return -s if r < 0.0 else s


cdef inline double cos_turns(double t) noexcept nogil:
    """cos(2 pi t)."""
    return sin_half_turns(0.5 - 2.0 * fabs(wrap_turns(t)))
