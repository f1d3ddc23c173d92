"""The tail probabilities of a tile of mixtures, their logarithms and their inverses.

`side` is 1 for the probability below a point and -1 for the probability above it. The radius of a
tail probability p is sqrt(-2 log p), which is an upper bound on its absolute normal score.
"""

from libc.math cimport NAN, fabs, sqrt

from mixture1d.lanes cimport LANES, Derivatives, Lanes, Range, Tile, fill_lanes, logsumexp_terms
from mixture1d.roots cimport RootSearch, advance_search, start_search
from simd.inlining cimport noinline_void
from simd.vecmath cimport log, log1p, maximum, minimum

cdef extern from *:
    # A smaller tail probability may have lost terms to underflow.
    const double MIN_LINEAR_TAIL "1e-280"
    # Such tails are multiplied by UNDERFLOW_FACTOR = exp(UNDERFLOW_SHIFT) before inversion.
    const double UNDERFLOW_SHIFT "100.0"
    const double UNDERFLOW_FACTOR "2.6881171418161356e43"
    # The log of a larger probability is computed from its complement, to keep relative accuracy.
    const double MAX_DIRECT_TAIL "0.9"


cdef inline void compute_tail(Tile* tile, const double* y, double side, double* out) noexcept nogil:
    cdef Lanes sides, shift
    cdef Py_ssize_t t
    fill_lanes(sides, side)
    fill_lanes(shift, 0.0)
    cdef Derivatives tail = tile.compute_tail(tile, y, sides, shift, NULL)
    for t in range(LANES):
        out[t] = minimum(tail.value[t], 1.0)


cdef inline noinline_void sum_log_tails(
    Tile* tile, const double* y, const double* sides, double* out,
) noexcept nogil:
    """Write the log tail probability by summing in log space, which cannot underflow."""
    cdef Py_ssize_t k, t
    tile.set_log_tails(tile, y, sides)
    for k in range(tile.n_kernels):
        for t in range(LANES):
            tile.kernels[k].term[t] += log(tile.kernels[k].weight[t])
    logsumexp_terms(tile, out)


cdef inline noinline_void compute_log_tail(
    Tile* tile, const double* y, double side, double* out,
) noexcept nogil:
    """Write the log tail probability. Each fallback runs only if some lane requires it."""
    cdef Lanes tail, complement, log_tail, sides
    cdef double min_tail = 1.0, max_tail = 0.0
    cdef Py_ssize_t t
    compute_tail(tile, y, side, tail)
    for t in range(LANES):
        out[t] = log(tail[t])
    for t in range(LANES):
        min_tail, max_tail = minimum(tail[t], min_tail), maximum(tail[t], max_tail)
    if max_tail > MAX_DIRECT_TAIL:
        compute_tail(tile, y, -side, complement)
        for t in range(LANES):
            out[t] = log1p(-complement[t]) if tail[t] > MAX_DIRECT_TAIL else out[t]
    if min_tail < MIN_LINEAR_TAIL:
        fill_lanes(sides, side)
        sum_log_tails(tile, y, sides, log_tail)
        for t in range(LANES):
            out[t] = log_tail[t] if tail[t] < MIN_LINEAR_TAIL else out[t]


cdef inline double approximate_normal_score(double radius) noexcept nogil:
    """Return the z with P(Z > z) = exp(-radius**2 / 2), to within 0.003 (Hastings)."""
    return radius - (2.30753 + 0.27061 * radius) / (1.0 + radius * (0.99229 + 0.04481 * radius))


cdef inline noinline_void invert_tail(
    Tile* tile, const double* sides, const double* target, const double* shift,
    const double* tolerance, RootSearch* search,
) noexcept nogil:
    """Solve tail(search.x) * exp(shift) = `target`, by Halley's method on the logarithm.

    The caller sets the initial point and the bracket of `search`. `tolerance` is relative.
    """
    cdef Lanes residual, step, max_final_step, final_step
    cdef Derivatives tail
    cdef double error, newton_step, correction, inverse_density, is_final
    cdef Py_ssize_t k, t
    fill_lanes(max_final_step, 1e-6 * (tile.support_high - tile.support_low))
    for k in range(tile.n_kernels):
        for t in range(LANES):
            max_final_step[t] = minimum(1e-5 * tile.kernels[k].scale[t], max_final_step[t])
    start_search(search)
    while True:
        tail = tile.compute_tail(tile, search.x, sides, shift, target)
        for t in range(LANES):
            error, inverse_density = log(tail.value[t] / target[t]), 1.0 / tail.first[t]
            newton_step = error * tail.value[t] * inverse_density
            correction = 0.5 * (newton_step * tail.second[t] * inverse_density - error)
            step[t] = sides[t] * newton_step / maximum(1.0 - correction, 0.5)
            # Convergence is cubic, so a step far below every kernel's scale needs no verification.
            is_final = minimum(
                search.active[t], minimum(1e-7 - fabs(error), max_final_step[t] - fabs(step[t])))
            final_step[t] = step[t] if is_final > 0.0 else 0.0
            error = 0.0 if is_final > 0.0 else error
            residual[t] = 0.0 if fabs(error) <= tolerance[t] else sides[t] * error
        for t in range(LANES):
            search.x[t] -= final_step[t]
        if not advance_search(search, residual, step):
            break


cdef inline noinline_void refine_quantiles(
    Tile* tile, const double* u, double side, const double* initial, double* out,
) noexcept nogil:
    """Write the points with tail probability `u`, solving on the smaller of the two tails.

    The search starts at `initial`, or at the kernel family's estimate where `initial` is NaN.
    """
    cdef Lanes sides, tail, shift, target, radius, normal_score, estimate, tolerance
    cdef Range bracket
    cdef RootSearch search
    cdef double support_low = tile.support_low, support_high = tile.support_high, root, bound
    cdef int needs_estimate = 0
    cdef Py_ssize_t t
    for t in range(LANES):
        sides[t] = -side if u[t] > 0.5 else side
        tail[t] = 1.0 - u[t] if u[t] > 0.5 else u[t]
        target[t] = tail[t] if tail[t] > 0.0 else 0.5
        radius[t] = sqrt(-2.0 * log(target[t]))
        # The relative rounding error of a tail probability grows with its exponent.
        tolerance[t] = 2e-14 + 1e-15 * radius[t] * radius[t]
        shift[t] = UNDERFLOW_SHIFT if target[t] < MIN_LINEAR_TAIL else 0.0
        target[t] *= UNDERFLOW_FACTOR if target[t] < MIN_LINEAR_TAIL else 1.0
    bracket = tile.compute_range(tile, radius)
    for t in range(LANES):
        search.low[t], search.high[t], search.resolution[t] = bracket.low[t], bracket.high[t], 0.0
        search.x[t] = initial[t]
        needs_estimate |= initial[t] != initial[t]
    if needs_estimate:
        for t in range(LANES):
            normal_score[t] = -sides[t] * approximate_normal_score(radius[t])
        tile.estimate_quantiles(tile, sides, tail, normal_score, estimate)
        for t in range(LANES):
            search.x[t] = initial[t] if initial[t] == initial[t] else estimate[t]
    invert_tail(tile, sides, target, shift, tolerance, &search)
    for t in range(LANES):
        root, bound = search.x[t], support_low if sides[t] > 0.0 else support_high
        out[t] = root if tail[t] > 0.0 else bound


cdef inline void compute_quantiles(
    Tile* tile, const double* u, double side, double* out,
) noexcept nogil:
    """Write the points with tail probability `u`."""
    cdef Lanes initial
    fill_lanes(initial, NAN)
    refine_quantiles(tile, u, side, initial, out)
