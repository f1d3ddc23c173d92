"""The tail of the standard normal, branch-free and with full relative accuracy."""

from libc.math cimport fabs
from simd.vecmath cimport exp_unchecked, minimum


cdef inline double scaled_normal_tail(double z) noexcept nogil:
    """P(Z > z) exp(z**2 / 2) for z >= 0, infinity included."""
    cdef double t = 4.0 / (4.0 + z)
    cdef double s = 2.0 * t - 1.0
    cdef double q = s * s
    # ``mpmath.chebyfit`` of the result divided by t, on |s| <= 1. Evaluating the odd and even
    # terms separately halves the latency.
    cdef double odd = 3.7341198774887576e-11
    odd = odd * q + 1.0443709631083569e-10
    odd = odd * q - 4.3547812948647285e-09
    odd = odd * q + 3.979109847948726e-08
    odd = odd * q - 2.560592247141351e-07
    odd = odd * q + 1.480322355528757e-06
    odd = odd * q - 8.78624703290086e-06
    odd = odd * q + 5.777374668713712e-05
    odd = odd * q - 0.0004077046156947422
    odd = odd * q + 0.0018850472417491558
    odd = odd * q + 0.04663046448991294
    odd = odd * q + 0.15197416049297302
    cdef double even = -4.214620484319719e-10
    even = even * q + 4.012985628570631e-09
    even = even * q - 1.9686736076177096e-08
    even = even * q + 6.617114031617589e-08
    even = even * q - 1.5622854202251649e-07
    even = even * q + 1.7864506480482754e-07
    even = even * q - 4.769171283300536e-07
    even = even * q + 3.333605188788428e-05
    even = even * q - 0.0008699230891126944
    even = even * q + 0.01509914372258702
    even = even * q + 0.09678435018555673
    even = even * q + 0.18882128260393785
    return t * (even + s * odd)


cdef inline double folded_normal_mean(double mean, double scale) noexcept nogil:
    """E|X| for X normal with mean `mean` and standard deviation `scale`."""
    cdef double z = minimum(fabs(mean) / scale, 30.0)
    cdef double excess = 0.3989422804014327 - z * scaled_normal_tail(z)
    return fabs(mean) + 2.0 * scale * exp_unchecked(-0.5 * z * z) * excess
