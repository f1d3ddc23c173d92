"""The modes, with their masses, and the highest-density regions of one-dimensional mixtures.

The arguments are as in evaluation.pxi. Each function writes a list of pairs for every row to `out`,
of shape (n, get_max_mode_count(K), 2), leaves the remaining entries unchanged, and returns the
length of the longest list.
"""

from libc.math cimport INFINITY, fabs, sqrt

from mixture1d.circular_family cimport wrap_angle
from mixture1d.critical_points cimport (
    CriticalPoint,
    CriticalPointList,
    allocate_critical_points,
    find_critical_points,
    find_max_count,
    get_critical_point_capacity,
)
from mixture1d.fourier cimport allocate_series_tile, load_series_tile
from mixture1d.kernel_tree cimport (
    NEGLIGIBLE_RADIUS,
    UNDERFLOW_RADIUS,
    KernelTree,
    allocate_tree,
    build_tree,
    free_tree,
)
from mixture1d.lanes cimport LANES, Derivatives, Lanes, Table, Tile, fill_lanes, read_lanes
from mixture1d.loading cimport MixtureView, view_mixture
from mixture1d.roots cimport RootSearch, advance_search, start_search
from mixture1d.tails cimport approximate_normal_score, compute_tail
from simd.matrix_view cimport MatrixView, as_view
from simd.memory cimport free_buffer
from simd.vecmath cimport exp_negative, log, maximum, minimum

cdef extern from *:
    # A level crossing has converged when log(density / level) is within this tolerance.
    const double HDR_CROSSING_TOLERANCE "1e-14"
    # The level has converged when the mass above it is within this tolerance of the coverage.
    const double HDR_COVERAGE_TOLERANCE "1e-12"
    # The level exceeds the minimum density by at least this fraction, so that it has crossings.
    const double HDR_LEVEL_MARGIN "1e-8"
    # The upper bound on s in level = max_density * exp(-s**2 / 2), where the factor is 4e-223.
    const double HDR_MAX_RADIUS "32.0"


def get_max_mode_count(Py_ssize_t n_kernels):
    """Return the number of pairs that `out` must be able to hold for each row."""
    return get_critical_point_capacity(n_kernels) // 2


cdef inline double wrap_if_periodic(double y, double period) noexcept nogil:
    return wrap_angle(y, period) if period else y


cdef void compute_unwrapped_cdf(Tile* tile, const double* y, double* out) noexcept nogil:
    """Write the CDF at y to `out`. On the circle it is extended to increase by 1 per period."""
    cdef Lanes wrapped, side, shift, no_target
    cdef Py_ssize_t t
    if not tile.period:
        compute_tail(tile, y, 1.0, out)
        return
    for t in range(LANES):
        wrapped[t], side[t], shift[t], no_target[t] = wrap_angle(y[t], tile.period), 1.0, 0.0, -1.0
    # Masses are differences of the CDF, so small tails need no relative accuracy.
    cdef Derivatives lower_tail = tile.compute_tail(tile, wrapped, side, shift, no_target)
    for t in range(LANES):
        out[t] = lower_tail.value[t] + (<int>((y[t] - wrapped[t]) / tile.period + 1.5) - 1)


cdef void compute_mode_masses(Tile* tile, CriticalPointList* extrema) noexcept nogil:
    """Set the scratch value of each maximum to the mass between its two adjacent minima."""
    cdef CriticalPoint* points = extrema.points
    cdef Lanes antimode, first_cdf, left_cdf, right_cdf
    cdef Py_ssize_t i, t
    fill_lanes(first_cdf, 0.0)
    if tile.period:
        compute_unwrapped_cdf(tile, points[0].x, first_cdf)
    left_cdf = first_cdf
    for i in range(2, find_max_count(extrema.end) + 1, 2):
        for t in range(LANES):
            antimode[t] = points[min(i, extrema.end[t])].x[t]
        compute_unwrapped_cdf(tile, antimode, right_cdf)
        for t in range(LANES):
            right_cdf[t] = right_cdf[t] if i < extrema.end[t] else first_cdf[t] + 1.0
            points[i - 1].scratch[t] = maximum(right_cdf[t] - left_cdf[t], 0.0)
        left_cdf = right_cdf


def find_modes(
    Table weights, Table means, Table scales, double period, double min_mass, double min_dip,
    double[:, :, :] out,
):
    """Write the location and the mass of each mode to `out`."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef KernelTree tree
    cdef Tile* tile = &tree.tile
    cdef CriticalPointList extrema
    cdef CriticalPoint* mode
    cdef Py_ssize_t max_count = 0, start, i, t
    allocate_series_tile(tile, &mixture, period)
    extrema.points = NULL
    try:
        allocate_tree(&tree)
        allocate_critical_points(&extrema, tile.n_kernels)
        with nogil:
            for start from 0 <= start < out.shape[0] by LANES:
                load_series_tile(tile, &mixture, start)
                build_tree(&tree, UNDERFLOW_RADIUS)
                find_critical_points(tile, &extrema)
                compute_mode_masses(tile, &extrema)
                for t in range(min(<Py_ssize_t>LANES, out.shape[0] - start)):
                    merge_by_dip(&extrema, t, min_dip)
                    merge_by_mass(&extrema, t, min_mass)
                    max_count = max(max_count, extrema.end[t] // 2)
                    for i in range(extrema.end[t] // 2):
                        mode = &extrema.points[2 * i + 1]
                        out[start + t, i, 0] = wrap_if_periodic(mode.x[t], period)
                        out[start + t, i, 1] = mode.scratch[t]
    finally:
        free_buffer(extrema.points)
        free_tree(&tree)
    return max_count


cdef inline bint crosses_level(CriticalPoint* point, Py_ssize_t t, double level) noexcept nogil:
    """Return whether the density crosses `level` between `point` and the next critical point."""
    return (point[0].density[t] < level) != (point[1].density[t] < level)


cdef Derivatives compute_mass_above_level(
    Tile* tile, CriticalPointList* extrema, const double* level,
) noexcept nogil:
    """Return the mass where the density exceeds `level`, and its derivative in -log(level).

    Each crossing is stored in the scratch value of the preceding critical point, and is the
    initial estimate for the next call.
    """
    cdef CriticalPoint* points = extrema.points
    cdef Py_ssize_t[LANES] index
    cdef Lanes sign, residual, step, cumulative
    cdef RootSearch search
    cdef Derivatives mass, density
    cdef bint any_crossing
    cdef double error
    cdef Py_ssize_t i, t
    for t in range(LANES):
        # A region that contains the first minimum wraps around the circle, which adds 1.
        mass.value[t], mass.first[t], index[t] = points[0].density[t] >= level[t], 0.0, -1
    while True:
        any_crossing = False
        for t in range(LANES):
            i = index[t] + 1
            while i < extrema.end[t] and not crosses_level(&points[i], t, level[t]):
                i += 1
            index[t] = i
            if i < extrema.end[t]:
                any_crossing, sign[t] = True, -1.0 if i % 2 else 1.0
                search.x[t] = points[i].scratch[t]
                search.low[t], search.high[t] = points[i].x[t], points[i + 1].x[t]
            else:
                sign[t] = 0.0
                search.x[t] = search.low[t] = search.high[t] = points[1].x[t]
        if not any_crossing:
            return mass
        fill_lanes(search.resolution, 0.0)
        start_search(&search)
        while True:
            density = tile.compute_density(tile, search.x)
            for t in range(LANES):
                error = log(density.value[t] / level[t])
                residual[t] = 0.0 if fabs(error) < HDR_CROSSING_TOLERANCE else sign[t] * error
                step[t] = error * density.value[t] / density.first[t]
            if not advance_search(&search, residual, step):
                break
        compute_unwrapped_cdf(tile, search.x, cumulative)
        for t in range(LANES):
            if sign[t]:
                points[index[t]].scratch[t] = search.x[t]
                mass.value[t] -= sign[t] * cumulative[t]
                mass.first[t] += level[t] * level[t] / fabs(density.first[t])


cdef void solve_density_level(
    Tile* tile, CriticalPointList* extrema, const double* coverage, double* level,
    double* missing_mass,
) noexcept nogil:
    """Set `level` so that the region where the density exceeds it has the mass `coverage`.

    The unknown is s in level = max_density * exp(-s**2 / 2), which for a Gaussian is the radius of
    the region in scales. On the circle the density may be constant at its minimum, so that no level
    gives the coverage. `level` is then just above the minimum, and `missing_mass` is the deficit.
    """
    cdef CriticalPoint* points = extrema.points
    cdef Lanes max_density, min_level, residual, step
    cdef RootSearch search
    cdef Derivatives mass
    cdef double excess
    cdef Py_ssize_t i, t
    for t in range(LANES):
        max_density[t], min_level[t] = 0.0, INFINITY
        for i in range(extrema.end[t]):
            max_density[t] = maximum(points[i].density[t], max_density[t])
            min_level[t] = minimum((1.0 + HDR_LEVEL_MARGIN) * points[i].density[t], min_level[t])
            points[i].scratch[t] = 0.5 * (points[i].x[t] + points[i + 1].x[t])
        search.low[t], search.high[t], search.resolution[t] = 0.0, HDR_MAX_RADIUS, 1e-15
        # Start from the solution for one Gaussian, but not from 0, where the derivative vanishes.
        search.x[t] = maximum(
            approximate_normal_score(sqrt(-2.0 * log(0.5 - 0.5 * coverage[t]))), 0.01
        )
    start_search(&search)
    while True:
        for t in range(LANES):
            level[t] = maximum(
                max_density[t] * exp_negative(-0.5 * search.x[t] * search.x[t]), min_level[t]
            )
        mass = compute_mass_above_level(tile, extrema, level)
        for t in range(LANES):
            excess = mass.value[t] - coverage[t]
            missing_mass[t] = maximum(-excess, 0.0) if level[t] == min_level[t] else 0.0
            residual[t] = (
                0.0 if fabs(excess) < HDR_COVERAGE_TOLERANCE or missing_mass[t] else excess
            )
            step[t] = excess / (mass.first[t] * search.x[t])
        if not advance_search(&search, residual, step):
            return


cdef Py_ssize_t list_region_intervals(
    CriticalPointList* extrema, Py_ssize_t t, double level, double period, double[:, :] out,
) noexcept nogil:
    """Write each upward crossing of `level` and the next downward one. Return the pair count."""
    cdef CriticalPoint* points = extrema.points
    cdef Py_ssize_t end = extrema.end[t], count = 0, i, j
    for i in range(0, end, 2):
        if crosses_level(&points[i], t, level):
            j = i + 1
            while not crosses_level(&points[j], t, level):
                j = (j + 2) % end
            out[count, 0] = wrap_if_periodic(points[i].scratch[t], period)
            out[count, 1] = wrap_if_periodic(points[j].scratch[t], period)
            count += 1
    return count


cdef void shrink_gaps(
    double[:, :] intervals, Py_ssize_t count, double fraction, double period,
) noexcept nogil:
    """Extend `count` intervals on the circle so that they cover `fraction` of each gap."""
    cdef Py_ssize_t i, following
    cdef double gap
    for i in range(count):
        following = (i + 1) % count
        gap = wrap_angle(intervals[following, 0] - intervals[i, 1], period) or period
        intervals[i, 1] = wrap_angle(intervals[i, 1] + 0.5 * fraction * gap, period)
        intervals[following, 0] = wrap_angle(intervals[following, 0] - 0.5 * fraction * gap, period)


def find_highest_density_region(
    Table weights, Table means, Table scales, double period, Table coverage, double[:, :, :] out,
):
    """Write the endpoints of each interval of the highest-density region to `out`."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView coverage_view = as_view(coverage)
    cdef KernelTree tree
    cdef Tile* tile = &tree.tile
    cdef CriticalPointList extrema
    cdef Lanes target_mass, level, missing_mass
    cdef Py_ssize_t max_count = 1, count, start, t
    cdef double fraction
    allocate_series_tile(tile, &mixture, period)
    extrema.points = NULL
    try:
        allocate_tree(&tree)
        allocate_critical_points(&extrema, tile.n_kernels)
        with nogil:
            for start from 0 <= start < out.shape[0] by LANES:
                load_series_tile(tile, &mixture, start)
                build_tree(&tree, NEGLIGIBLE_RADIUS)
                read_lanes(coverage_view, start, 0, target_mass)
                find_critical_points(tile, &extrema)
                solve_density_level(tile, &extrema, target_mass, level, missing_mass)
                for t in range(min(<Py_ssize_t>LANES, out.shape[0] - start)):
                    count = list_region_intervals(&extrema, t, level[t], period, out[start + t])
                    if not count:
                        # The density is uniform, so the region is extended from a single point.
                        count = 1
                        out[start + t, 0, 0] = wrap_if_periodic(extrema.points[1].x[t], period)
                        out[start + t, 0, 1] = out[start + t, 0, 0]
                    if missing_mass[t]:
                        fraction = missing_mass[t] / (missing_mass[t] + (1.0 - target_mass[t]))
                        shrink_gaps(out[start + t], count, fraction, period)
                    max_count = max(max_count, count)
    finally:
        free_buffer(extrema.points)
        free_tree(&tree)
    return max_count
