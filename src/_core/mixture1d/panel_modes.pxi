"""The modes of transformed Gaussian mixtures.

Each function takes `Panels` whose table is set, and returns latent positions, which the transform
maps to values. `is_bounded` says whether the Jacobian may diverge at the low and at the high end.
"""

from libc.math cimport INFINITY, fabs
from libc.stdlib cimport free

from mixture1d.critical_points cimport CriticalPoint, CriticalPointList
from mixture1d.gaussian_family cimport INVERSE_SQRT_TWO_PI
from mixture1d.lanes cimport LANES, Lanes, fill_lanes
from mixture1d.row_kernels cimport RowKernels, SplitCdf, compute_split_cdf, sum_lanes
from simd.memory cimport allocate_buffer, free_buffer
from simd.vecmath cimport exp_negative, log, maximum, minimum

# Towards a bound, the density may rise again after an antimode only where the latent density rises
# too, once less than this fraction of the probability remains. Any other rise is the Jacobian's.
cdef double JACOBIAN_SPIKE_MASS = 0.01
# Once less than this fraction remains, it may not rise at all.
cdef double NEGLIGIBLE_SPIKE_MASS = 1e-3
# The density diverges in a basin at a bound if, in the outer PEAK_FRACTION of its probability, it
# is over e times that at BODY_FRACTION. An exponential density has 1.4, and a gamma with shape 1/2
# over 6. Such a basin is no mode if it has less than MAX_DIVERGENT_MASS. Like a point mass, it is
# not the global mode unless it outweighs the rest.
cdef double PEAK_FRACTION = 0.05, BODY_FRACTION = 0.3
cdef double MAX_DIVERGENT_MASS = 0.05, MAX_DIVERGENT_MASS_FOR_MODE = 0.5
# In a basin with less than this fraction, any rise up to the bound counts as divergence. Next to a
# point mass on the bound, the transform's derivative is large but finite.
cdef double MINOR_BASIN_MASS = 0.15
# Subtracting this multiple of (F - 1/2)**2 from the log density makes the center of a plateau its
# mode. It is above the errors of single precision, and far below any difference that matters.
cdef double PLATEAU_CURVATURE = 2e-5
# A smaller change in the log density does not make a local extremum.
cdef double EXTREMUM_TOLERANCE = 1e-10
# Nodes are about a scale apart, so a mode exceeds its nearest node by less than this log density.
cdef double MAX_REFINEMENT_GAIN = 0.15
# Newton's method stops at a step of this fraction of the bracket. The error is about its square.
cdef double REFINEMENT_TOLERANCE = 1e-4
cdef int MAX_REFINEMENT_STEPS = 8


cdef struct Profile:
    # The nodes of the density, or of the pmf of a discrete column. Their `cumulative_mass` runs to
    # the middle of each node, and `mass` is their total.
    Node* nodes
    Py_ssize_t count
    double mass
    # The point masses of a continuous column.
    Node* point_masses
    Py_ssize_t n_point_masses
    const RowKernels* kernels
    bint is_discrete


cdef inline void lower_spike_node(Node* node, const Node* inner) noexcept nogil:
    """Make the density fall from `inner` to `node` by the change in the latent density."""
    cdef double latent = node.log_density - node.log_derivative
    node.log_density = inner.log_density - fabs(
        latent - (inner.log_density - inner.log_derivative))
    node.log_derivative = node.log_density - latent


cdef bint is_divergent(
    const Node* last, Py_ssize_t side, double basin_mass, double total_mass,
) noexcept nogil:
    """Return whether the density diverges in the basin that ends with the node `last` on `side`."""
    cdef double mass = 0.0, peak = -INFINITY
    while mass + last.mass < BODY_FRACTION * basin_mass:
        if mass < PEAK_FRACTION * basin_mass:
            peak = maximum(last.log_density, peak)
        mass += last.mass
        last -= side
    return peak > last.log_density + (1.0 if basin_mass > MINOR_BASIN_MASS * total_mass else 0.0)


cdef void remove_divergent_basins(
    Profile* profile, Py_ssize_t side, double max_mass,
) noexcept nogil:
    """Lower the divergent basins on `side` (+-1) that together have less than `max_mass`."""
    cdef Node* last = &profile.nodes[0 if side < 0 else profile.count - 1]
    cdef Node* antimode
    cdef Node* node
    cdef double mass = 0.0
    cdef Py_ssize_t i
    for i in range(1, profile.count - 1):
        antimode = last - side * i
        mass += (antimode + side).mass
        if mass >= max_mass * profile.mass:
            return
        if ((antimode + side).log_density > antimode.log_density <= (antimode - side).log_density
                and is_divergent(last, side, mass, profile.mass)):
            node = antimode
            while node != last:
                lower_spike_node(node + side, node)
                node += side


cdef void remove_jacobian_spikes(Profile* profile, Py_ssize_t side) noexcept nogil:
    """Hold log(dt / dy) constant where it alone raises the density in the tail on `side` (+-1)."""
    cdef Py_ssize_t last = 0 if side < 0 else profile.count - 1, i = last
    cdef double tail_mass = 0.0, latent, inner_latent
    cdef bint has_fallen = False
    cdef Node* node
    cdef Node* inner
    while 0 <= i - side < profile.count and tail_mass < JACOBIAN_SPIKE_MASS * profile.mass:
        tail_mass += profile.nodes[i].mass
        i -= side
    while i != last:
        inner, node = &profile.nodes[i], &profile.nodes[i + side]
        if has_fallen and node.log_density > inner.log_density:
            latent = node.log_density - node.log_derivative
            inner_latent = inner.log_density - inner.log_derivative
            if latent <= inner_latent or tail_mass < NEGLIGIBLE_SPIKE_MASS * profile.mass:
                lower_spike_node(node, inner)
        has_fallen = node.log_density <= inner.log_density
        tail_mass -= node.mass
        i += side


cdef struct LatentDensity:
    # The log of the latent density, and its first two derivatives.
    double value, first, second


cdef LatentDensity compute_latent_density(const RowKernels* kernels, double point) noexcept nogil:
    cdef Lanes densities, firsts, seconds
    cdef LatentDensity result
    cdef double inverse_scale, z, term
    cdef Py_ssize_t start, t
    fill_lanes(densities, 0.0)
    fill_lanes(firsts, 0.0)
    fill_lanes(seconds, 0.0)
    for start from 0 <= start < kernels.count by LANES:
        for t in range(LANES):
            inverse_scale = kernels.inverse_scales[start + t]
            z = (point - kernels.means[start + t]) * inverse_scale
            term = kernels.weights[start + t] * inverse_scale * exp_negative(-0.5 * z * z)
            densities[t] += term
            firsts[t] -= term * z * inverse_scale
            seconds[t] += term * (z * z - 1.0) * inverse_scale * inverse_scale
    cdef double density = maximum(sum_lanes(densities), MIN_NODE_DENSITY)
    result.value, result.first = log(INVERSE_SQRT_TWO_PI * density), sum_lanes(firsts) / density
    result.second = sum_lanes(seconds) / density - result.first * result.first
    return result


cdef inline bint are_adjacent(const Node* left, const Node* right) noexcept nogil:
    """Return whether two consecutive nodes are quadrature nodes with no point mass between them."""
    return left.kind == right.kind == QUADRATURE_NODE and right.low <= left.high


cdef void refine_extremum(Profile* profile, Py_ssize_t index, double sign) noexcept nogil:
    """Move a node to the local maximum (`sign` 1) or minimum (-1) between its neighbors.

    Newton's method uses the exact latent density, and a parabola for log(dt / dy).
    """
    cdef Node* node = &profile.nodes[index]
    cdef Node* left = node - 1
    cdef Node* right = node + 1
    if not 0 < index < profile.count - 1:
        return
    if not (are_adjacent(left, node) and are_adjacent(node, right)):
        return
    cdef double low = left.position - node.position, high = right.position - node.position
    cdef double left_slope = (left.log_derivative - node.log_derivative) / low
    cdef double right_slope = (right.log_derivative - node.log_derivative) / high
    cdef double quadratic = (right_slope - left_slope) / (high - low)
    cdef double linear = left_slope - quadratic * low, offset = 0.0, step = 0.0
    cdef double log_density = node.log_density, gradient, curvature
    cdef LatentDensity latent
    for _ in range(MAX_REFINEMENT_STEPS):
        latent = compute_latent_density(profile.kernels, node.position + offset)
        log_density = latent.value + node.log_derivative + offset * (linear + offset * quadratic)
        gradient = latent.first + linear + 2.0 * offset * quadratic
        curvature = latent.second + 2.0 * quadratic
        if not sign * curvature < 0.0:
            return
        step = minimum(maximum(offset - gradient / curvature, 0.99 * low), 0.99 * high) - offset
        offset += step
        if fabs(step) < REFINEMENT_TOLERANCE * (high - low):
            break
    if sign * (log_density - node.log_density) > -PLATEAU_CURVATURE:
        node.position += offset
        node.log_density = sign * maximum(sign * log_density, sign * node.log_density)


cdef inline bint is_local_maximum(const Profile* profile, Py_ssize_t index) noexcept nogil:
    cdef const Node* node = &profile.nodes[index]
    return ((index == 0 or node.log_density > (node - 1).log_density)
            and (index == profile.count - 1 or node.log_density >= (node + 1).log_density))


cdef Py_ssize_t refine_maxima(Profile* profile, double max_deficit) noexcept nogil:
    """Refine the local maxima within `max_deficit` of the highest, and return the best's index."""
    cdef double threshold = -INFINITY, best_log_density = -INFINITY
    cdef Py_ssize_t best = 0, i
    for i in range(profile.count):
        threshold = maximum(profile.nodes[i].log_density - max_deficit, threshold)
    for i in range(profile.count):
        if profile.nodes[i].log_density >= threshold and is_local_maximum(profile, i):
            refine_extremum(profile, i, 1.0)
            if profile.nodes[i].log_density > best_log_density:
                best, best_log_density = i, profile.nodes[i].log_density
    return best


cdef double compute_row_cdf(const Profile* profile, double point) noexcept nogil:
    cdef SplitCdf cdf = compute_split_cdf(profile.kernels, point)
    return cdf.weight + cdf.tails


cdef double compute_mass_below_antimode(Profile* profile, Py_ssize_t index) noexcept nogil:
    """Return the probability below a local minimum, without the separate point masses."""
    cdef const Node* node = &profile.nodes[index]
    cdef Py_ssize_t j
    refine_extremum(profile, index, -1.0)
    cdef double point = node.position
    if node.kind == CELL_NODE:
        # A discrete value belongs to the basin of its more probable neighbor.
        point = node.high if (node - 1).log_density > (node + 1).log_density else node.low
    cdef double mass = compute_row_cdf(profile, point)
    for j in range(profile.n_point_masses):
        if profile.point_masses[j].high <= point:
            mass -= profile.point_masses[j].mass * profile.point_masses[j].is_separate
    return mass


cdef void find_basins(
    Profile* profile, CriticalPointList* extrema, double min_dip, double min_mass,
) noexcept nogil:
    """Write the merged modes of a non-empty profile to lane 0 of `extrema`.

    `x` is the index of a mode's node. The masses, in `scratch`, exclude separate point masses.
    """
    cdef CriticalPoint* points = extrema.points
    cdef Node* nodes = profile.nodes
    cdef double total_mass = profile.mass, mass_below = 0.0, max_log_density = -INFINITY, mass
    cdef double sign = 1.0, change
    cdef Py_ssize_t end = 1, extremum = 0, i
    for i in range(profile.n_point_masses):
        total_mass += profile.point_masses[i].mass * (not profile.point_masses[i].is_separate)
    for i in range(profile.count):
        max_log_density = maximum(nodes[i].log_density, max_log_density)
        change = sign * (nodes[i].log_density - nodes[extremum].log_density)
        if change < -EXTREMUM_TOLERANCE:
            points[end].x[0], sign = extremum, -sign
            end += 1
        if not -EXTREMUM_TOLERANCE <= change <= 0.0:
            extremum = i
    if sign > 0.0:
        points[end].x[0] = extremum
        end += 1
    for i in range(1, end):
        points[i].density[0] = maximum(
            exp_negative(nodes[<Py_ssize_t>points[i].x[0]].log_density - max_log_density),
            MIN_NODE_DENSITY)
    # The ends of the line are minima that no merge may cross.
    points[0].density[0] = points[end].density[0] = 0.0
    for i in range(1, end, 2):
        mass = total_mass
        if i + 1 < end:
            mass = compute_mass_below_antimode(profile, <Py_ssize_t>points[i + 1].x[0])
        mass = minimum(maximum(mass, mass_below), total_mass)
        points[i].scratch[0], mass_below = mass - mass_below, mass
    extrema.end[0] = end
    merge_by_dip(extrema, 0, min_dip)
    merge_by_mass(extrema, 0, min_mass)


cdef class RowProfiles:
    """An iterator over the rows of `panels`, like `RowNodes`, with buffers for the results."""

    cdef RowNodes row_nodes
    cdef Profile profile
    cdef CriticalPointList extrema
    cdef bint is_bounded[2]
    cdef double max_divergent_mass
    # The triples that the caller has appended: a row and two numbers.
    cdef DoubleList results

    def __cinit__(self, Panels panels, tuple is_bounded, bint is_for_global_mode=False):
        self.row_nodes = RowNodes(panels, is_for_global_mode)
        self.max_divergent_mass = (
            MAX_DIVERGENT_MASS_FOR_MODE if is_for_global_mode else MAX_DIVERGENT_MASS)
        cdef Py_ssize_t capacity = self.row_nodes.capacity
        self.is_bounded[0], self.is_bounded[1] = is_bounded
        self.profile.nodes, self.profile.kernels = self.row_nodes.nodes, &panels.kernels
        self.profile.is_discrete = panels.step != 0.0
        self.profile.point_masses = <Node*>allocate_buffer(capacity * sizeof(Node))
        self.extrema.points = <CriticalPoint*>allocate_buffer(
            (capacity + 3) * sizeof(CriticalPoint))

    def __dealloc__(self):
        free_buffer(self.profile.point_masses)
        free_buffer(self.extrema.points)
        free(self.results.values)

    cdef void load_row(self, Py_ssize_t row) noexcept nogil:
        cdef Profile* profile = &self.profile
        cdef Node* nodes = profile.nodes
        cdef double mass = 0.0, deviation
        cdef Py_ssize_t count = 0, i
        self.row_nodes.load_row(row)
        profile.n_point_masses = 0
        for i in range(self.row_nodes.count):
            if nodes[i].kind == CELL_NODE and not profile.is_discrete:
                nodes[i].is_separate = False
                profile.point_masses[profile.n_point_masses] = nodes[i]
                profile.n_point_masses += 1
                continue
            nodes[i].cumulative_mass = mass + 0.5 * nodes[i].mass
            mass += nodes[i].mass
            if count < i:
                nodes[count] = nodes[i]
            count += 1
        profile.count, profile.mass = count if mass > 0.0 else 0, mass
        for i in range(2):
            if self.is_bounded[i] and profile.count:
                remove_jacobian_spikes(profile, 2 * i - 1)
                remove_divergent_basins(profile, 2 * i - 1, self.max_divergent_mass)
        cdef double inverse_mass = 1.0 / maximum(mass, MIN_NODE_DENSITY)
        for i in range(profile.count):
            deviation = nodes[i].cumulative_mass * inverse_mass - 0.5
            nodes[i].log_density -= PLATEAU_CURVATURE * deviation * deviation

    cdef int append_result(self, Py_ssize_t row, double first, double second) except -1 nogil:
        append_value(&self.results, row)
        append_value(&self.results, first)
        return append_value(&self.results, second)


cdef Node* find_heaviest_point_mass(const Profile* profile) noexcept nogil:
    """Return the heaviest point mass that is not yet separate, or NULL."""
    cdef Node* best = NULL
    cdef Node* node
    cdef Py_ssize_t j
    for j in range(profile.n_point_masses):
        node = &profile.point_masses[j]
        if not node.is_separate and (best == NULL or node.mass > best.mass):
            best = node
    return best


cdef double find_basin_mass(
    Profile* profile, CriticalPointList* extrema, Py_ssize_t index, double min_dip, double min_mass,
) noexcept nogil:
    """Return the probability of the merged basin that contains the node `index`."""
    cdef Py_ssize_t i = 1
    find_basins(profile, extrema, min_dip, min_mass)
    while i + 1 < extrema.end[0] and extrema.points[i + 1].x[0] < index:
        i += 2
    return extrema.points[i].scratch[0]


cdef double sum_descending_mass(const Profile* profile, Py_ssize_t index) noexcept nogil:
    """Return the mass over which the density falls from node `index`. It is in one basin."""
    cdef const Node* nodes = profile.nodes
    cdef Py_ssize_t first = index, last = index
    while first > 0 and nodes[first - 1].log_density <= nodes[first].log_density:
        first -= 1
    while last + 1 < profile.count and nodes[last + 1].log_density <= nodes[last].log_density:
        last += 1
    return nodes[last].cumulative_mass - nodes[first].cumulative_mass


def find_panel_mode(
    Panels panels, double[:, :] out, tuple is_bounded, double min_dip, double min_mass,
):
    """Write the position of each row's mode, and 1 if it is between quadrature nodes, or else 0.

    The heaviest point mass is the mode if it outweighs the basin of the highest density.
    """
    cdef RowProfiles profiles = RowProfiles(panels, is_bounded, is_for_global_mode=True)
    cdef Profile* profile = &profiles.profile
    cdef Node* heaviest
    cdef Node* best
    cdef Py_ssize_t row, index, j
    with nogil:
        for row in range(panels.n_rows):
            profiles.load_row(row)
            best = heaviest = find_heaviest_point_mass(profile)
            if heaviest == NULL or heaviest.mass <= profile.mass and profile.count:
                index = refine_maxima(profile, MAX_REFINEMENT_GAIN)
                best = &profile.nodes[index]
                if heaviest != NULL and heaviest.mass > sum_descending_mass(profile, index):
                    for j in range(profile.n_point_masses):
                        profile.point_masses[j].is_separate = True
                    if heaviest.mass > find_basin_mass(
                            profile, &profiles.extrema, index, min_dip, min_mass):
                        best = heaviest
            out[row, 0], out[row, 1] = best.position, best.kind == QUADRATURE_NODE


cdef void merge_into_point_mass(Profile* profile, double position, double mass) noexcept nogil:
    """Add `mass` to the separate point mass that is nearest to the latent `position`."""
    cdef Node* best = NULL
    cdef Node* node
    cdef double best_distance = INFINITY, distance
    cdef Py_ssize_t j
    for j in range(profile.n_point_masses):
        node = &profile.point_masses[j]
        distance = maximum(node.low - position, position - node.high)
        if node.is_separate and (best == NULL or distance < best_distance):
            best, best_distance = node, distance
    best.mass += mass


def find_panel_modes(Panels panels, tuple is_bounded, double min_dip, double min_mass):
    """Return the row, the position and the mass of every mode, with shape (n_modes, 3)."""
    cdef RowProfiles profiles = RowProfiles(panels, is_bounded)
    cdef Profile* profile = &profiles.profile
    cdef CriticalPoint* points = profiles.extrema.points
    cdef Node* heaviest
    cdef Node* node
    cdef bint has_separate_masses
    cdef Py_ssize_t row, i
    with nogil:
        for row in range(panels.n_rows):
            profiles.load_row(row)
            heaviest, has_separate_masses = find_heaviest_point_mass(profile), False
            for i in range(profile.n_point_masses):
                node = &profile.point_masses[i]
                if (node.mass >= min_mass and node.mass > 0.0
                        or node == heaviest and node.mass > profile.mass):
                    node.is_separate, has_separate_masses = True, True
            if profile.count:
                refine_maxima(profile, INFINITY)
                find_basins(profile, &profiles.extrema, min_dip, min_mass)
                for i in range(1, profiles.extrema.end[0], 2):
                    node = &profile.nodes[<Py_ssize_t>points[i].x[0]]
                    if has_separate_masses and points[i].scratch[0] < min_mass:
                        merge_into_point_mass(profile, node.position, points[i].scratch[0])
                    else:
                        profiles.append_result(row, node.position, points[i].scratch[0])
            else:
                for i in range(profile.n_point_masses):
                    node = &profile.point_masses[i]
                    if not node.is_separate:
                        merge_into_point_mass(profile, node.position, node.mass)
            for i in range(profile.n_point_masses):
                node = &profile.point_masses[i]
                if node.is_separate:
                    profiles.append_result(row, node.position, node.mass)
    return copy_to_array(&profiles.results, 3)
