"""The local maxima and minima of the densities of a tile of one-dimensional mixtures.

A scan brackets every sign change of the first derivative. Its step follows the scale of the
nearest kernel, so its cost grows only with the log of the ratio of the scales. Newton's method
then solves for the critical point in each bracket.
"""

from libc.math cimport fabs

from mixture1d.lanes cimport LANES, Derivatives, Lanes, Range, Tile, fill_lanes
from mixture1d.roots cimport RootSearch, advance_search, compute_ulp, start_search
from simd.memory cimport allocate_buffer
from simd.vecmath cimport maximum, minimum

cdef extern from *:
    # The scan's step, in kernel scales. It passes within a quarter of a scale of every mode.
    const double SCAN_STEP_IN_SCALES "0.5"
    # A step that may contain several critical points is halved until this factor is reached.
    const double MIN_STEP_FACTOR "0.01"
    # Relative differences in density up to this size are attributed to rounding.
    const double ROUNDING_TOLERANCE "1e-13"
    # Newton's method stops at this fraction of the bracket. The last step is still taken, so the
    # remaining error is about its square.
    const double NEWTON_TOLERANCE "1e-6"
    # The probability beyond this many scales from every kernel is negligible (below 1e-23).
    const double SUPPORT_RADIUS "10.0"


cdef struct CriticalPoint:
    # The i-th critical point of every lane: a minimum if i is even, and a maximum if i is odd.
    # Its location x is bracketed by [low, high].
    Lanes low
    Lanes high
    Lanes x
    Lanes density
    # For the caller: the mass of a mode, or the level crossing after this point.
    Lanes scratch


cdef struct CriticalPointList:
    CriticalPoint* points
    Py_ssize_t capacity
    # One more than the index of each lane's last maximum. The point there is its last minimum.
    Py_ssize_t[LANES] end


cdef struct LogDerivatives:
    # The first two derivatives of the log density in one lane.
    double first
    double second


cdef inline Py_ssize_t get_critical_point_capacity(Py_ssize_t n_kernels) noexcept nogil:
    """Return the number of critical points to allocate for a mixture of `n_kernels` kernels.

    K Gaussians have at most K modes. The remainder allows for circular kernels and for rounding.
    """
    return 4 * n_kernels + 8


cdef inline int allocate_critical_points(
    CriticalPointList* extrema, Py_ssize_t n_kernels,
) except -1 nogil:
    """Allocate `extrema.points` for `n_kernels` kernels. The caller must free it."""
    extrema.capacity = get_critical_point_capacity(n_kernels)
    extrema.points = <CriticalPoint*>allocate_buffer(extrema.capacity * sizeof(CriticalPoint))
    return 0


cdef inline Py_ssize_t find_max_count(const Py_ssize_t* counts) noexcept nogil:
    """Return the largest of `LANES` non-negative counts."""
    cdef Py_ssize_t t, max_count = 0
    for t in range(LANES):
        max_count = max(max_count, counts[t])
    return max_count


cdef inline LogDerivatives compute_log_derivatives(
    const Derivatives* density, Py_ssize_t t,
) noexcept nogil:
    """Return (log p)' and (log p)'' in lane t, given p and its derivatives in `density`."""
    cdef double inverse = 1.0 / density.value[t], first = density.first[t] * inverse
    return LogDerivatives(first, density.second[t] * inverse - first * first)


cdef inline bint may_have_several_roots(
    LogDerivatives a, LogDerivatives b, double length,
) noexcept nogil:
    """Return whether (log p)' may change sign more than once between the points a and b.

    (log p)' is approximated by its cubic Hermite interpolant over the step of `length`. A cubic
    has no more roots than its Bezier control points p0 to p3 have sign changes.
    """
    cdef double p0 = a.first, p1 = p0 + length * (1.0 / 3.0) * a.second
    cdef double p3 = b.first, p2 = p3 - length * (1.0 / 3.0) * b.second
    # A derivative of exactly 0, as on an axis of symmetry, counts as negative, as in the scan.
    cdef bint change01 = (p0 > 0.0) != (p1 > 0.0), change12 = (p1 > 0.0) != (p2 > 0.0)
    cdef bint change23 = (p2 > 0.0) != (p3 > 0.0)
    return (change01 & change12) | (change01 & change23) | (change12 & change23)


cdef inline double estimate_root_offset(
    LogDerivatives a, LogDerivatives b, double length,
) noexcept nogil:
    """Return the distance from a to the root of the cubic Hermite interpolant of (log p)'.

    For s in [0, 1] the cubic is p0 + s delta + s (1 - s) (c0 + s (c1 - c0)). The estimate is one
    Newton step from the root of the secant.
    """
    cdef double p0 = a.first, delta = b.first - p0
    cdef double c0 = length * a.second - delta, c1 = delta - length * b.second
    cdef double s = -p0 / delta, c = c0 + s * (c1 - c0)
    s -= s * (1.0 - s) * c / (delta + (1.0 - 2.0 * s) * c + s * (1.0 - s) * (c1 - c0))
    # A density of 0 makes s NaN, which `minimum` replaces with 1.
    return length * maximum(minimum(s, 1.0), 0.0)


cdef inline void append_point(
    CriticalPointList* extrema, Py_ssize_t t, double low, double high, double x, double density,
) noexcept nogil:
    cdef CriticalPoint* point = &extrema.points[extrema.end[t]]
    point.low[t], point.high[t], point.x[t], point.density[t] = low, high, x, density
    extrema.end[t] += 1


cdef inline bint is_rounding_artifact(
    CriticalPointList* extrema, Py_ssize_t t, double density_a, double density_b,
) noexcept nogil:
    """Return whether a new critical point differs from the previous one only by rounding.

    Where the derivatives of broad kernels cancel, rounding creates spurious critical points that
    could exhaust the capacity. The result is False until half of the capacity is in use.
    """
    if 2 * extrema.end[t] < extrema.capacity:
        return False
    cdef double previous = extrema.points[extrema.end[t] - 1].density[t]
    return (
        fabs(density_a - density_b) + fabs(density_a - previous) <= ROUNDING_TOLERANCE * density_a
    )


cdef inline void bracket_critical_points(
    Tile* tile, Range* bounds, CriticalPointList* extrema,
) noexcept nogil:
    """Bracket the critical points within `bounds`, and store them in `extrema` from index 1.

    Each point's density is the larger of those at the ends of its bracket. The first and the last
    point are maxima: an end of the range counts as one if the density increases towards it.
    """
    cdef Lanes x, next_x, step, step_factor, is_ambiguous, root
    cdef Derivatives current = tile.compute_density(tile, bounds.low), following
    cdef LogDerivatives a, b
    cdef bint is_increasing, sign_changed, any_active = True
    cdef Py_ssize_t t
    for t in range(LANES):
        x[t], step_factor[t], extrema.end[t] = bounds.low[t], 1.0, 1
        if not current.first[t] > 0.0:
            append_point(extrema, t, x[t], x[t], x[t], current.value[t])
    while any_active:
        tile.compute_step(tile, x, SCAN_STEP_IN_SCALES, step)
        for t in range(LANES):
            next_x[t] = x[t] + maximum(step_factor[t] * step[t], compute_ulp(x[t]))
            next_x[t] = minimum(next_x[t], bounds.high[t])
        following = tile.compute_density(tile, next_x)
        for t in range(LANES):
            a, b = compute_log_derivatives(&current, t), compute_log_derivatives(&following, t)
            is_ambiguous[t] = 1.0 if may_have_several_roots(a, b, next_x[t] - x[t]) else 0.0
            root[t] = x[t] + estimate_root_offset(a, b, next_x[t] - x[t])
        any_active = False
        for t in range(LANES):
            if not x[t] < bounds.high[t]:
                continue
            if is_ambiguous[t] > 0.0 and step_factor[t] > MIN_STEP_FACTOR:
                step_factor[t] *= 0.5
                any_active = True
                continue
            # The second test detects a kernel that is narrower than the spacing of doubles.
            is_increasing = following.first[t] > 0.0 or (
                following.first[t] == 0.0 and following.value[t] > 2.0 * current.value[t]
            )
            sign_changed = is_increasing != extrema.end[t] % 2
            if sign_changed and is_rounding_artifact(
                extrema, t, current.value[t], following.value[t]
            ):
                extrema.end[t] -= 1
            elif sign_changed and extrema.end[t] < extrema.capacity - 2:
                append_point(
                    extrema, t, x[t], next_x[t], root[t],
                    maximum(current.value[t], following.value[t]),
                )
            x[t], step_factor[t] = next_x[t], minimum(2.0 * step_factor[t], 1.0)
            current.value[t], current.first[t] = following.value[t], following.first[t]
            current.second[t] = following.second[t]
            any_active |= x[t] < bounds.high[t]
    for t in range(LANES):
        if extrema.end[t] % 2:
            append_point(extrema, t, x[t], x[t], x[t], current.value[t])


cdef inline void solve_critical_point(
    Tile* tile, CriticalPoint* point, bint is_maximum,
) noexcept nogil:
    """Set the location and the density of a bracketed critical point in every lane."""
    cdef RootSearch search
    cdef Derivatives density
    cdef Lanes residual, step
    cdef LogDerivatives log_density
    cdef double sign = -1.0 if is_maximum else 1.0
    cdef Py_ssize_t t
    for t in range(LANES):
        search.low[t], search.high[t], search.x[t] = point.low[t], point.high[t], point.x[t]
        search.resolution[t] = NEWTON_TOLERANCE * (point.high[t] - point.low[t])
    start_search(&search)
    while True:
        density = tile.compute_density(tile, search.x)
        for t in range(LANES):
            # The Newton step is taken on the log density, where it is exact for one Gaussian.
            log_density = compute_log_derivatives(&density, t)
            residual[t] = sign * density.first[t]
            step[t] = log_density.first / log_density.second
            point.density[t] = density.value[t] if search.active[t] > 0.0 else point.density[t]
        if not advance_search(&search, residual, step):
            break
    for t in range(LANES):
        point.x[t] = search.x[t]


cdef inline void copy_point(
    CriticalPoint* source, CriticalPoint* target, Py_ssize_t t, double shift,
) noexcept nogil:
    """Copy lane t of `source`, except its scratch value, adding `shift` to the locations."""
    target.low[t], target.high[t] = source.low[t] + shift, source.high[t] + shift
    target.x[t], target.density[t] = source.x[t] + shift, source.density[t]


cdef inline void set_fixed_point(
    CriticalPoint* point, Py_ssize_t t, double x, double density,
) noexcept nogil:
    """Give lane t a bracket of zero width at x, so that the solver does not move it."""
    point.low[t] = point.high[t] = point.x[t] = x
    point.density[t] = density


cdef inline void solve_indexed_points(
    Tile* tile, CriticalPoint* points, Py_ssize_t index, const Py_ssize_t* counts,
    const Range* bounds, bint is_maximum,
) noexcept nogil:
    """Solve for `points[index]`. A lane with `counts[t] <= index` gets a placeholder point."""
    cdef Py_ssize_t t
    for t in range(LANES):
        if index >= counts[t]:
            set_fixed_point(&points[index], t, bounds.low[t], 0.0)
    solve_critical_point(tile, &points[index], is_maximum)


cdef inline void remove_wraparound_maximum(
    CriticalPointList* extrema, Py_ssize_t t, double period,
) noexcept nogil:
    """Remove a maximum that exists only because the scan starts at 0 and ends at `period`.

    Afterwards the first and the last point are the same minimum, one period apart.
    """
    cdef CriticalPoint* points = extrema.points
    cdef Py_ssize_t i, end = extrema.end[t]
    if end > 2 and points[1].high[t] == 0.0:
        for i in range(2, end):
            copy_point(&points[i], &points[i - 2], t, 0.0)
        copy_point(&points[0], &points[end - 2], t, period)
        extrema.end[t] -= 2
    elif end > 2 and points[end - 1].low[t] == period:
        copy_point(&points[end - 2], &points[0], t, -period)
        extrema.end[t] -= 2


cdef inline void find_critical_points(Tile* tile, CriticalPointList* extrema) noexcept nogil:
    """Find every critical point. On the line, the outer minima are `SUPPORT_RADIUS` scales out."""
    cdef Lanes radius
    cdef Range bounds
    cdef Derivatives boundary
    cdef Py_ssize_t i, t
    fill_lanes(radius, 0.0)
    bounds = tile.compute_range(tile, radius)
    bracket_critical_points(tile, &bounds, extrema)
    for i in range(1, find_max_count(extrema.end)):
        solve_indexed_points(tile, extrema.points, i, extrema.end, &bounds, i % 2)
    fill_lanes(radius, SUPPORT_RADIUS)
    bounds = tile.compute_range(tile, radius)
    boundary = tile.compute_density(tile, bounds.low)
    for t in range(LANES):
        # A negative density marks a minimum that has no mode on its other side.
        set_fixed_point(
            &extrema.points[0], t, bounds.low[t], boundary.value[t] if tile.period else -1.0
        )
        set_fixed_point(
            &extrema.points[extrema.end[t]], t, bounds.high[t], extrema.points[0].density[t]
        )
        if tile.period:
            remove_wraparound_maximum(extrema, t, tile.period)
