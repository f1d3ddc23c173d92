"""Root finding in each lane: the caller's Newton steps, safeguarded by bisection of a bracket."""

from libc.math cimport INFINITY, copysign, fabs
from libc.stdint cimport int64_t, uint64_t

from mixture1d.lanes cimport LANES, Lanes
from simd.vecmath cimport from_bits, maximum, minimum, to_bits

cdef enum:
    # After this many steps, every second step halves the number of doubles in the bracket.
    STEPS_BEFORE_BISECTION = 24
    # A bracket contains at most 2**64 doubles, so this limit guarantees convergence.
    MAX_SEARCH_STEPS = STEPS_BEFORE_BISECTION + 2 * 64 + 2


cdef struct RootSearch:
    # The caller sets the first four fields before `start_search`.
    Lanes x
    Lanes low
    Lanes high
    Lanes resolution  # a lane has converged when its step or its bracket is this small
    Lanes last_step
    Lanes second_last_step
    Lanes active  # positive until the lane has converged
    int n_steps


cdef inline double compute_ulp(double x) noexcept nogil:
    """Return an increment that changes x by one or two units in the last place."""
    return maximum(1.2e-16 * fabs(x), 1e-307)


cdef inline int64_t convert_to_ordinal(int64_t bits) noexcept nogil:
    """Map the bits of doubles to integers in the same order. The map is its own inverse."""
    return bits ^ 0x7FFFFFFFFFFFFFFFLL if bits < 0 else bits


cdef inline double compute_ordinal_midpoint(double low, double high) noexcept nogil:
    """Return the median of the doubles between `low` and `high`."""
    cdef int64_t a = convert_to_ordinal(<int64_t>to_bits(low))
    cdef int64_t b = convert_to_ordinal(<int64_t>to_bits(high))
    return from_bits(<uint64_t>convert_to_ordinal((a >> 1) + (b >> 1) + (a & b & 1)))


cdef inline void start_search(RootSearch* search) noexcept nogil:
    """Clip the initial `x` to the bracket, and mark every lane as active."""
    cdef Py_ssize_t t
    search.n_steps = 0
    for t in range(LANES):
        search.x[t] = minimum(maximum(search.x[t], search.low[t]), search.high[t])
        search.last_step[t] = search.second_last_step[t] = INFINITY
        search.active[t] = 1.0


cdef inline bint advance_search(
    RootSearch* search, const double* residual, const double* step,
) noexcept nogil:
    """Update the bracket and `x`, and return whether any lane is still active.

    `residual` is the value at x of an increasing function, set to 0 where it is within tolerance.
    x - `step` is the estimated root. A step that leaves the bracket, shrinks too slowly or is NaN
    is replaced by bisection.
    """
    cdef Lanes midpoints, next_x
    cdef double x, low, high, step_size, proposal, midpoint, margin, safety_margin, active
    cdef bint must_bisect = search.n_steps >= STEPS_BEFORE_BISECTION and search.n_steps % 2
    cdef Py_ssize_t t
    for t in range(LANES):
        x, low, high = search.x[t], search.low[t], search.high[t]
        # GCC compiles a choice between a new and a stored value to a scalar branch, so these
        # updates are written as a maximum and a minimum.
        low = maximum(x if residual[t] < 0.0 else -INFINITY, low)
        high = minimum(x if residual[t] > 0.0 else INFINITY, high)
        search.low[t], search.high[t], midpoints[t] = low, high, 0.5 * low + 0.5 * high
    if must_bisect:
        for t in range(LANES):
            midpoints[t] = compute_ordinal_midpoint(search.low[t], search.high[t])
            search.second_last_step[t] = -INFINITY
    # Each condition is a margin that must be positive, as GCC does not vectorize boolean chains.
    for t in range(LANES):
        x, low, high = search.x[t], search.low[t], search.high[t]
        # A step below one ulp would never shrink the bracket.
        step_size = maximum(compute_ulp(x), fabs(step[t]))
        proposal = x - copysign(step_size, step[t])
        margin = 0.75 * search.second_last_step[t] + 4.0 * compute_ulp(x) - step_size
        safety_margin = minimum(margin, minimum(proposal - low, high - proposal))
        midpoint = midpoints[t]
        next_x[t] = proposal if safety_margin > 0.0 else midpoint
    for t in range(LANES):
        x, proposal = search.x[t], next_x[t]
        margin = minimum(proposal - search.low[t], search.high[t] - proposal)
        active = minimum(fabs(residual[t]), minimum(search.active[t], margin))
        search.x[t] = proposal if active > 0.0 else x
        search.second_last_step[t] = search.last_step[t]
        search.last_step[t] = fabs(proposal - x)
        search.active[t] = minimum(fabs(proposal - x) - search.resolution[t], active)
    search.n_steps += 1
    for t in range(LANES):
        if search.active[t] > 0.0:
            return search.n_steps < MAX_SEARCH_STEPS
    return False
