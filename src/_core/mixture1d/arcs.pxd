"""The probability mass of an arc under a circular normal kernel, at any concentration.

A Fourier series needs more terms as the kernel narrows, and its tails suffer from cancellation.
Here an arc is split at the critical points of the density, and Gauss-Legendre quadrature integrates
the non-negligible part of each monotone segment. Every term is positive, so small masses keep their
relative accuracy. Angles are in turns from the kernel's mean.
"""

from libc.math cimport M_PI, fabs, sqrt

from mixture1d.lanes cimport LANES, Lanes
from simd.vecmath cimport exp_negative, maximum, minimum, sin_half_turns


cdef struct ScaledMasses:
    # Each mass is factor * exp(exponent), in units of the kernel's maximum density per turn.
    Lanes factor
    Lanes exponent


cdef inline double compute_decay_length(double sine, double concentration) noexcept nogil:
    """Return a length in turns over which the density decays by a factor of exp(36) or more.

    The segment starts at the angle with sin(pi * turns) = `sine`.
    """
    cdef double increment = 18.0 / concentration
    cdef double start = minimum(sine * sine, 1.0), end = minimum(start + increment, 1.0)
    cdef double chord = increment / (sqrt(end * (1.0 - start)) + sqrt(start * (1.0 - end)))
    # The cubic is an upper bound on arcsin(chord).
    return chord * (1.0 + 0.571 * chord * chord) * (1.0 / M_PI) if end < 1.0 else 0.5


cdef inline ScaledMasses integrate_monotone_segments(
    const double* start, const double* length, const double* concentration,
) noexcept nogil:
    """Return the masses from `start` to `start + length`, which both lie in [0, 1/2]."""
    # The positive half of the 28-point Gauss-Legendre rule on [-1, 1].
    cdef double[14] nodes = [
        0.05507928988403427, 0.16456928213338076, 0.2720616276351781, 0.3762515160890787,
        0.4758742249551183, 0.5697204718114017, 0.656651094038865, 0.7356108780136318,
        0.8056413709171791, 0.8658925225743951, 0.9156330263921321, 0.9542592806289382,
        0.9813031653708727, 0.9964424975739544,
    ]
    cdef double[14] weights = [
        0.1100470130164752, 0.10871119225829413, 0.10605576592284642, 0.10211296757806076,
        0.09693065799792992, 0.09057174439303284, 0.08311341722890121, 0.07464621423456878,
        0.0652729239669996, 0.05510734567571675, 0.04427293475900423, 0.03290142778230438,
        0.02113211259277126, 0.009124282593094517,
    ]
    cdef ScaledMasses masses
    cdef Lanes radius
    cdef double sine, node, exponent
    cdef Py_ssize_t i, t
    for t in range(LANES):
        sine = sin_half_turns(start[t])
        radius[t] = 0.5 * minimum(compute_decay_length(sine, concentration[t]), length[t])
        masses.exponent[t] = -2.0 * concentration[t] * sine * sine
        masses.factor[t] = 0.0
    for i in range(28):
        node = 1.0 + nodes[i // 2] if i % 2 else 1.0 - nodes[i // 2]
        for t in range(LANES):
            sine = sin_half_turns(start[t] + radius[t] * node)
            exponent = minimum(-2.0 * concentration[t] * sine * sine - masses.exponent[t], 0.0)
            masses.factor[t] += weights[i // 2] * radius[t] * exp_negative(maximum(exponent, -50.0))
    return masses


cdef inline ScaledMasses integrate_arcs(
    const double* start, const double* length, const double* concentration, const double* half_mass,
) noexcept nogil:
    """Return the masses from `start` in [-1/2, 1/2] to `start + length`, for `length` in [0, 1].

    `half_mass` is the mass of half the circle. An arc consists of a segment up to the first
    critical point, possibly a complete half circle, and a segment after the last critical point.
    """
    cdef Lanes first_start, first_length, last_start, last_length, middle_mass
    cdef ScaledMasses first, last, masses
    cdef double remainder, exponent, end
    cdef bint is_increasing
    cdef Py_ssize_t t
    for t in range(LANES):
        is_increasing = start[t] < 0.0
        first_length[t] = minimum(length[t], fabs(start[t]) if is_increasing else 0.5 - start[t])
        first_start[t] = -start[t] - first_length[t] if is_increasing else start[t]
        remainder = length[t] - first_length[t]
        middle_mass[t] = half_mass[t] if remainder > 0.5 else 0.0
        last_length[t] = remainder - 0.5 if remainder > 0.5 else remainder
        end = 0.5 - last_length[t]
        last_start[t] = (
            (end if is_increasing else 0.0) if remainder > 0.5 else (0.0 if is_increasing else end))
        # An empty segment must not determine the common exponent.
        last_start[t] = last_start[t] if remainder > 0.0 else 0.5
    first = integrate_monotone_segments(first_start, first_length, concentration)
    last = integrate_monotone_segments(last_start, last_length, concentration)
    for t in range(LANES):
        exponent = 0.0 if middle_mass[t] > 0.0 else maximum(first.exponent[t], last.exponent[t])
        masses.exponent[t] = exponent
        masses.factor[t] = (
            middle_mass[t]
            + first.factor[t] * exp_negative(first.exponent[t] - exponent)
            + last.factor[t] * exp_negative(last.exponent[t] - exponent)
        )
    return masses
