"""The highest-density regions of transformed Gaussian mixtures. See panel_modes.pxi."""

from libc.math cimport INFINITY, fabs, sqrt

from mixture1d.lanes cimport Table
from mixture1d.row_kernels cimport get_broadcast_element
from simd.matrix_view cimport MatrixView, as_view
from simd.vecmath cimport maximum

# The level of a region has converged when its probability is within this of the coverage.
cdef double REGION_TOLERANCE = 1e-10
cdef int MAX_LEVEL_STEPS = 40
# A smaller coverage is raised to this, so that an empty region is never within the tolerance.
cdef double MIN_COVERAGE = 2 * REGION_TOLERANCE
# A level this fraction of the way from one node's level to the next excludes only that node.
cdef double LEVEL_PROBE_FRACTION = 1e-6
# An end on the edge of a cell moves this fraction of the way to the next node, to exclude the cell.
cdef double CELL_EDGE_OFFSET = 1e-3


cdef struct RegionEnd:
    # The latent end of an interval, and a position that the transform maps to its last value.
    double edge, position


cdef struct Region:
    # The probability of the intervals and the separate point masses, and of the profile alone.
    double mass, profile_mass


cdef RegionEnd find_region_end(
    const Profile* profile, Py_ssize_t index, Py_ssize_t side, double level,
) noexcept nogil:
    """Return the end on `side` (+-1) of an interval whose outermost node is `index`."""
    cdef const Node* inner = &profile.nodes[index]
    cdef const Node* outer = inner + side
    cdef const Node* point_mass
    cdef RegionEnd end
    cdef Py_ssize_t j
    end.edge, end.position = inner.low if side < 0 else inner.high, inner.position
    if inner.kind != QUADRATURE_NODE:
        return end
    if 0 <= index + side < profile.count and outer.kind == QUADRATURE_NODE:
        end.position = end.edge = inner.position + (outer.position - inner.position) * (
            (inner.log_density - level) / (inner.log_density - outer.log_density))
    elif profile.is_discrete:
        end.position = end.edge + CELL_EDGE_OFFSET * (inner.position - end.edge)
    else:
        end.position = end.edge
    # An interval is closed, so it contains the whole of a point mass on which it ends.
    for j in range(profile.n_point_masses):
        point_mass = &profile.point_masses[j]
        if point_mass.low <= end.position <= point_mass.high:
            end.edge = point_mass.low if side < 0 else point_mass.high
            end.position = point_mass.position
            break
    return end


cdef int measure_region(
    RowProfiles profiles, double level, Py_ssize_t row, Region* region,
) except -1 nogil:
    """Sum the probability at or above `level`. Append the intervals, unless `row` is -1."""
    cdef const Profile* profile = &profiles.profile
    cdef const Node* point_mass
    cdef RegionEnd low, high
    cdef double mass
    cdef Py_ssize_t i = 0, j = 0
    region.mass = region.profile_mass = 0.0
    while True:
        while i < profile.count and profile.nodes[i].log_density < level:
            i += 1
        low.edge = high.edge = INFINITY
        if i < profile.count:
            low = find_region_end(profile, i, -1, level)
            while i + 1 < profile.count and profile.nodes[i + 1].log_density >= level:
                i += 1
            high = find_region_end(profile, i, 1, level)
        while j < profile.n_point_masses and profile.point_masses[j].low < high.edge:
            point_mass = &profile.point_masses[j]
            j += 1
            if point_mass.low >= low.edge:
                region.profile_mass -= point_mass.mass
            elif point_mass.is_separate:
                region.mass += point_mass.mass
                if row >= 0:
                    profiles.append_result(row, point_mass.position, point_mass.position)
        if i >= profile.count:
            return 0
        mass = compute_row_cdf(profile, high.edge) - compute_row_cdf(profile, low.edge)
        region.mass += mass
        region.profile_mass += mass
        if row >= 0:
            profiles.append_result(row, low.position, high.position)
        i += 1


cdef double solve_region_level(RowProfiles profiles, double coverage) noexcept nogil:
    """Return the highest level whose region has at least `coverage`, or -inf if none has.

    The probability can jump at the level of a node, so the search first finds two adjacent levels
    of nodes. Regula falsi (the Illinois variant) continues between them.
    """
    cdef const Profile* profile = &profiles.profile
    cdef double low = -INFINITY, high = INFINITY, low_excess = 1.0 - coverage, high_excess
    cdef double level, estimate, log_density, excess, top = -INFINITY, low_radius, high_radius
    cdef double fraction
    cdef int last_side = 0, step
    cdef Region region
    cdef Py_ssize_t i
    measure_region(profiles, high, -1, &region)
    high_excess = region.mass - coverage
    if high_excess >= -REGION_TOLERANCE:
        return high
    for i in range(profile.count):
        top = maximum(profile.nodes[i].log_density, top)
    while True:
        # For a Gaussian, the radius is in scales, and the probability is nearly linear in it.
        high_radius = sqrt(2.0 * (top - high)) if high < top else 0.0
        low_radius = sqrt(2.0 * (top - low)) if low > -INFINITY else 2.0 * high_radius + 4.0
        estimate = top - 0.125 * (low_radius + high_radius) * (low_radius + high_radius)
        level = INFINITY
        for i in range(profile.count):
            log_density = profile.nodes[i].log_density
            if low < log_density < high and fabs(log_density - estimate) < fabs(level - estimate):
                level = log_density
        if level == INFINITY:
            break
        measure_region(profiles, level, -1, &region)
        excess = region.mass - coverage
        if excess >= -REGION_TOLERANCE:
            low, low_excess = level, excess
        else:
            high, high_excess = level, excess
    if low == -INFINITY or high == INFINITY or low_excess <= REGION_TOLERANCE:
        return low
    for step in range(MAX_LEVEL_STEPS):
        # The first step detects a jump at `low`, and the others interpolate.
        fraction = low_excess / (low_excess - high_excess) if step else LEVEL_PROBE_FRACTION
        level = low + fraction * (high - low)
        measure_region(profiles, level, -1, &region)
        excess = region.mass - coverage
        if fabs(excess) <= REGION_TOLERANCE:
            return level
        if excess > 0.0:
            high_excess *= 0.5 if last_side > 0 else 1.0
            low, low_excess, last_side = level, excess, step > 0
        elif step:
            low_excess *= 0.5 if last_side < 0 else 1.0
            high, high_excess, last_side = level, excess, -1
        else:
            break
    return low


def find_panel_regions(Panels panels, tuple is_bounded, Table coverage):
    """Return the row and the two end positions of every interval, with shape (n_intervals, 3).

    Point masses are taken by decreasing probability. One joins the region if its probability
    exceeds the continuous probability that would otherwise remain outside the region.
    """
    cdef RowProfiles profiles = RowProfiles(panels, is_bounded)
    cdef Profile* profile = &profiles.profile
    cdef MatrixView coverage_view = as_view(coverage)
    cdef Node* heaviest
    cdef Region region
    cdef double level, row_coverage
    cdef Py_ssize_t row
    with nogil:
        for row in range(panels.n_rows):
            profiles.load_row(row)
            refine_maxima(profile, INFINITY)
            row_coverage = maximum(get_broadcast_element(coverage_view, row, 0), MIN_COVERAGE)
            while True:
                level = solve_region_level(profiles, row_coverage)
                heaviest = find_heaviest_point_mass(profile)
                if heaviest == NULL or level == INFINITY:
                    break
                measure_region(profiles, level, -1, &region)
                if heaviest.mass <= profile.mass - region.profile_mass:
                    break
                heaviest.is_separate = True
            measure_region(profiles, level, row, &region)
    return copy_to_array(&profiles.results, 3)
