"""The Bessel terms of the circular normal, finite at any concentration and branch-free.

They are polynomials in q = x**2 / 4 for x < 12, and in t = 1 / x otherwise. Each polynomial is
``mpmath.chebyfit`` of the function in its docstring.
"""

from libc.math cimport M_PI, sqrt
from simd.vecmath cimport maximum, log_unchecked, minimum


cdef inline double i0_small_argument(double q) noexcept nogil:
    """(I0(x) - 1) / q for q <= 36."""
    cdef double p = 5.933216722546225e-32
    p = p * q + 1.977176727353135e-30
    p = p * q + 2.854784758537752e-27
    p = p * q + 5.48516730999289e-25
    p = p * q + 1.3321177942567162e-22
    p = p * q + 2.5735216266272674e-20
    p = p * q + 4.3597310750588535e-18
    p = p * q + 6.275829805760811e-16
    p = p * q + 7.594094114233456e-14
    p = p * q + 7.594054624227995e-12
    p = p * q + 6.151187627060763e-10
    p = p * q + 3.93675987199462e-08
    p = p * q + 1.9290123463623986e-06
    p = p * q + 6.944444444264292e-05
    p = p * q + 0.0017361111111139987
    p = p * q + 0.027777777777775337
    p = p * q + 0.25000000000000083
    p = p * q + 1.0
    return p


cdef inline double i1_small_argument(double q) noexcept nogil:
    """2 I1(x) / x for q <= 36."""
    cdef double p = 3.128612026510545e-33
    p = p * q + 1.0717024296760613e-31
    p = p * q + 1.684466937760057e-28
    p = p * q + 3.422398671376136e-26
    p = p * q + 8.885103271984024e-24
    p = p * q + 1.838005171308451e-21
    p = p * q + 3.353724375807182e-19
    p = p * q + 5.229834192611424e-17
    p = p * q + 6.903726997908461e-15
    p = p * q + 7.594053815933263e-13
    p = p * q + 6.83465301520599e-11
    p = p * q + 4.9209498315404964e-09
    p = p * q + 2.755731923909833e-07
    p = p * q + 1.1574074073538335e-05
    p = p * q + 0.0003472222222234826
    p = p * q + 0.006944444444442637
    p = p * q + 0.0833333333333347
    p = p * q + 0.4999999999999996
    p = p * q + 1.0
    return p


cdef inline double i0_large_argument(double t) noexcept nogil:
    """I0(x) exp(-x) sqrt(2 pi x) for t <= 1/12."""
    cdef double p = -468530672.7256895
    p = p * t + 178229504.91596645
    p = p * t - 24177305.032703165
    p = p * t + 771974.7390921653
    p = p * t + 178909.7931482396
    p = p * t - 27759.343002139685
    p = p * t + 2068.315427763725
    p = p * t - 87.0141535156964
    p = p * t + 4.542402010650799
    p = p * t + 0.5152584150261682
    p = p * t + 0.22787898684674268
    p = p * t + 0.11214550098338842
    p = p * t + 0.07324222076566632
    p = p * t + 0.07031249991387623
    p = p * t + 0.1250000000000864
    p = p * t + 1.0
    return p


cdef inline double circular_variance_large_argument(double t) noexcept nogil:
    """x (1 - I1(x) / I0(x)) for t <= 1/12."""
    cdef double p = 6228415930140.822
    p = p * t - 3857419990536.3877
    p = p * t + 1068679994751.3958
    p = p * t - 175903681015.35458
    p = p * t + 19258243424.373363
    p = p * t - 1485498356.5325708
    p = p * t + 83357649.82519174
    p = p * t - 3458341.5048536537
    p = p * t + 107099.31686018078
    p = p * t - 2407.2201656251664
    p = p * t + 52.893903779428534
    p = p * t + 2.7141222133959158
    p = p * t + 1.052149974736536
    p = p * t + 0.40622562415778835
    p = p * t + 0.19531258500402288
    p = p * t + 0.12499999984128249
    p = p * t + 0.12500000000011968
    p = p * t + 0.5
    return p


cdef inline double log_i0e(double x) noexcept nogil:
    """log(I0(x)) - x for finite x >= 0."""
    cdef double q = minimum(0.25 * x * x, 36.0)
    cdef double t = 1.0 / maximum(x, 12.0)
    cdef double small_x_value = 1.0 + q * i0_small_argument(q)
    cdef double large_x_value = i0_large_argument(t) * sqrt(t * (0.5 / M_PI))
    cdef double value = small_x_value if x < 12.0 else large_x_value
    return log_unchecked(value) - (x if x < 12.0 else 0.0)


cdef inline double circular_variance(double x) noexcept nogil:
    """1 - I1(x) / I0(x): one minus the mean resultant length at concentration x."""
    cdef double q = minimum(0.25 * x * x, 36.0)
    cdef double t = 1.0 / maximum(x, 12.0)
    cdef double scaled_i1 = i1_small_argument(q), i0 = 1.0 + q * i0_small_argument(q)
    cdef double small_x_value = 1.0 - 0.5 * x * scaled_i1 / i0
    cdef double large_x_value = t * circular_variance_large_argument(t)
    return small_x_value if x < 12.0 else large_x_value
