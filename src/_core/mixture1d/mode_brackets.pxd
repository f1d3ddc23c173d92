"""Brackets for the global mode, from a single-precision density at a sequence of points.

A run is a maximal range of consecutive points whose density reaches a threshold. The global mode
lies in one of the runs, so the double-precision search is restricted to them.
`adaptive_brackets` and `grid_brackets` compute the densities.
"""

from mixture1d.lanes cimport LANES, Kernel, Lanes, Tile, fill_lanes
from simd.vecmath cimport maximum

cdef extern from *:
    # A lower bound on relative kernel densities, which prevents underflow in single precision.
    const double MIN_RELATIVE_DENSITY "1e-9"

ctypedef float[LANES] Float32Lanes


cdef struct ModeBrackets:
    Float32Lanes* densities
    Py_ssize_t n_points
    # A point whose density reaches this threshold may be adjacent to the global mode.
    Float32Lanes threshold
    # The indices of the points just outside each lane's current run, from -1 to `n_points`.
    int[LANES] before
    int[LANES] after
    # Whether each lane has a current run, and whether any lane has a later one.
    int[LANES] has_run
    bint has_more_runs


cdef inline float max_float(float a, float b) noexcept nogil:
    return a if a > b else b


cdef inline float min_float(float a, float b) noexcept nogil:
    return a if a < b else b


cdef inline void set_relative_densities(Tile* tile) noexcept nogil:
    """Set each kernel's term to weight * max_density, divided by the largest such product."""
    cdef Lanes largest, normalizer
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    fill_lanes(largest, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            largest[t] = maximum(kernel.weight[t] * kernel.max_density[t], largest[t])
    for t in range(LANES):
        normalizer[t] = 1.0 / largest[t]
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.term[t] = maximum(
                kernel.weight[t] * kernel.max_density[t] * normalizer[t], MIN_RELATIVE_DENSITY
            )


cdef inline void reset_runs(
    ModeBrackets* brackets, const float* max_density, float fraction,
) noexcept nogil:
    """Set each lane's threshold to `fraction * max_density`, and restart the iteration of runs."""
    cdef Py_ssize_t t
    for t in range(LANES):
        brackets.threshold[t], brackets.after[t] = fraction * max_density[t], 0
    brackets.has_more_runs = True


cdef inline void advance_run(ModeBrackets* brackets) noexcept nogil:
    """Move every lane to its next run, in one branch-free pass from the last point to the first."""
    cdef int[LANES] first, after, next_below, last_above
    cdef int n_points = <int>brackets.n_points, has_more_runs = 0, above, i, point
    cdef const float* densities
    cdef Py_ssize_t t
    for t in range(LANES):
        first[t] = after[t] = next_below[t] = n_points
        last_above[t] = -1
    for i in range(n_points):
        point = n_points - 1 - i
        densities = &brackets.densities[point][0]
        for t in range(LANES):
            above = point if densities[t] >= brackets.threshold[t] else -1
            next_below[t] = point if above < 0 else next_below[t]
            last_above[t] = max(above, last_above[t])
            first[t] = point if above >= brackets.after[t] else first[t]
            after[t] = next_below[t] if above >= brackets.after[t] else after[t]
    for t in range(LANES):
        brackets.before[t], brackets.after[t] = first[t] - 1, after[t]
        brackets.has_run[t] = first[t] < n_points
        has_more_runs |= last_above[t] > after[t]
    brackets.has_more_runs = has_more_runs
