"""The modes of mixtures over several targets: choosing starting points, and merging local maxima.

The arguments are as in posterior.pxi. The number of ascents varies widely between rows, so rows are
processed one at a time.
"""

import numpy as np

cimport cython
from libc.math cimport INFINITY, fabs, ldexp, remainder
from libc.string cimport memcpy

from mixture1d.lanes cimport Factors, Parameters, Table
from simd.matrices cimport factor_cholesky, solve_cholesky
from simd.vecmath cimport log

include "log_density_evaluator.pxi"

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>
    static inline unsigned char encode_distance(double squared_ratio) {
        float value = (float)(1.0 + fabs(squared_ratio));
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        bits = (bits - 0x3f800000u) >> 20;
        return bits < 255u ? bits : 255u;
    }
    """
    # Return about 8 log2(1 + squared_ratio), at most 255. One byte is enough to rank distances.
    unsigned char encode_distance(double squared_ratio) noexcept nogil

cdef enum:
    # The code of a squared ratio of 1, and one above every code.
    NEIGHBOR_CODE = 8
    NO_CODE = 256
    # A ridge continues in two directions, and a third basin may lie nearer than one of them.
    N_ADJACENT_BASINS = 3
    # Segments are tested to this many of the nearest higher maxima. Testing all takes cubic time.
    MAX_TESTED_MAXIMA = 16

# Two kernels are neighbors, and are assigned to one basin, if each mean is within 1.6 scales of the
# other kernel. That includes adjacent kernels on a fixed grid.
cdef double MIN_NEIGHBOR_EXPONENT = -0.5 * 1.6 * 1.6
# A seed whose log density is this far below the highest seed's needs no ascent of its own, if the
# density does not fall on the way to a higher seed.
cdef double MIN_SHORTCUT_DEPTH = 1.0
# Two kernels form no ridge if their exponents at their intersection sum to less than this, as those
# of equal kernels do at 6 scales apart.
cdef double MIN_INTERSECTION_EXPONENT = -9.0
# Ascents end at the same maximum if they differ by less than this in log density and in scales.
cdef double DUPLICATE_TOLERANCE = 1e-6
# Maxima whose log densities differ by less than this are tied, and the first is the global mode.
cdef double LOG_DENSITY_TIE_TOLERANCE = 1e-13
# This allowance for rounding merges ascents that end at the same point even if min_dip is 0.
cdef double LOG_DIP_TOLERANCE = 1e-9


@cython.final
cdef class ModeFinder(LogDensityEvaluator):
    """The local maxima of one row. One that is not reported as a mode has a mass of -infinity."""

    cdef Py_ssize_t n_maxima
    # `parent` links each seed to a seed of higher density, and `basin` is the maximum that it leads
    # to. `start_seed` is the seed from which each maximum was reached. `representative` is the
    # highest maximum among those merged with each one, or -1 for a saddle point. `order` and
    # `nearest_seed` are work arrays.
    cdef Py_ssize_t[::1] parent, basin, start_seed, representative, order, nearest_seed
    # The code of the distance between two seeds' means, in the scales that make it the larger.
    cdef unsigned char[:, ::1] distance
    # The two ends of a path, and the intersection between them.
    cdef double[::1] path_start, path_end, intersection
    # The location, log density and mass of each maximum.
    cdef double[:, ::1] location
    cdef double[::1] log_density, mass
    # The maximum whose location stands for each mode, and each maximum's mass before merging.
    cdef Py_ssize_t[::1] reported
    cdef double[::1] basin_mass
    # The exponent of one kernel at each maximum, or -infinity if that is not a candidate.
    cdef double[::1] candidate_exponent

    def __init__(self, weights, means, scales, factors, periods):
        LogDensityEvaluator.__init__(self, weights, means, scales, factors, periods)
        # Each seed may lead to a maximum, and as many may lie between seeds.
        size, capacity = weights.shape[1], 2 * weights.shape[1]
        self.parent, self.basin = np.empty((2, size), np.intp)
        self.start_seed, self.representative, self.order, self.nearest_seed, self.reported = (
            np.empty((5, capacity), np.intp)
        )
        self.distance = np.empty((size, size), np.uint8)
        self.location = np.empty((capacity, self.n_targets))
        self.log_density, self.mass, self.basin_mass, self.candidate_exponent = (
            np.empty((4, capacity))
        )
        self.path_start, self.path_end, self.intersection = np.empty((3, self.n_targets))

    cdef double* copy_kernel_mean(self, Py_ssize_t k, double* out) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.n_targets):
            out[j] = self.mean[j, k]
        return out

    cdef double subtract(self, double end, double start, Py_ssize_t j) noexcept nogil:
        """Return `end - start` for target j, along the shorter arc for an angle."""
        return remainder(end - start, self.periods[j]) if self.periods[j] else end - start

    cdef bint stays_above(
        self, const double* start, const double* end, double fraction, double threshold,
    ) noexcept nogil:
        """Return whether the log density reaches `threshold` at `fraction` of a segment."""
        cdef Py_ssize_t j
        for j in range(self.n_targets):
            self.trial_point[j] = start[j] + fraction * self.subtract(end[j], start[j], j)
        return self.compute_log_density(&self.trial_point[0]) >= threshold

    cdef bint is_short_path(
        self, const double* start, const double* end, double threshold,
    ) noexcept nogil:
        """Return whether the log density reaches `threshold` between two nearby points."""
        return (
            self.stays_above(start, end, 0.5, threshold)
            and self.stays_above(start, end, 0.0625, threshold)
            and self.stays_above(start, end, 0.25, threshold)
            and self.stays_above(start, end, 0.75, threshold)
        )

    cdef bint is_connected(self, Py_ssize_t p, Py_ssize_t q, double threshold) noexcept nogil:
        """Return whether the log density reaches `threshold` between maxima p and q."""
        cdef const double* start = &self.location[p, 0]
        cdef double fraction
        cdef Py_ssize_t i
        # The fractions are 2**-1 to 2**-15, then 0.3, 0.5, 0.7 and 0.9. Most segments fail at the
        # midpoint, and the small fractions detect the dip beside a narrow maximum p.
        for i in range(1, 20):
            fraction = ldexp(1.0, -i) if i < 16 else (2 * (i - 15) + 1) / 10.0
            if not self.stays_above(start, &self.location[q, 0], fraction, threshold):
                return False
        return True

    cdef double get_precision(self, Py_ssize_t k, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        cdef double entry = self.inverse_correlation[i, j, k] if self.is_correlated else i == j
        return entry * self.inverse_scale[i, k] * self.inverse_scale[j, k]

    cdef double intersect_kernels(self, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
        """Set `intersection` to the maximum of the product of kernels a and b.

        A ridge of two thin kernels bends there. Return the log density at that point, or -infinity
        if they hardly overlap.
        """
        cdef double* matrix = &self.newton_matrix[0, 0]
        cdef double* point = &self.intersection[0]
        cdef double* offset = &self.step[0]
        cdef double exponent = 0.0
        cdef Py_ssize_t c = self.n_targets, i, j
        for j in range(c):
            offset[j] = self.subtract(self.mean[j, b], self.mean[j, a], j)
        for i in range(c):
            point[i] = 0.0
            for j in range(c):
                matrix[i * c + j] = self.get_precision(a, i, j) + self.get_precision(b, i, j)
                point[i] += self.get_precision(b, i, j) * offset[j]
            if self.periods[i]:
                matrix[i * c + i] += CIRCULAR_RIDGE / (self.periods[i] * self.periods[i])
        if not factor_cholesky(matrix, c, matrix):
            return -INFINITY
        solve_cholesky(matrix, c, point)
        for i in range(c):
            for j in range(c):
                exponent -= 0.5 * offset[i] * self.get_precision(a, i, j) * point[j]
        if not exponent >= MIN_INTERSECTION_EXPONENT:
            return -INFINITY
        for j in range(c):
            point[j] += self.mean[j, a]
        self.clip_to_limits(point)
        return self.compute_log_density(point)

    cdef void measure_seeds(self) noexcept nogil:
        """Set `distance`, and set `score` to the log density of the seeds at each seed's mean."""
        cdef Py_ssize_t n = self.n_seeds, size = self.distance.shape[1], i, k
        cdef unsigned char* distance = &self.distance[0, 0]
        cdef const double* term = &self.term[0]
        cdef double factor = 1.0 / MIN_NEIGHBOR_EXPONENT
        for i in range(n):
            self.set_exponents(self.copy_kernel_mean(i, &self.point[0]), 0, pad_count(n))
            for k in range(n):
                distance[i * size + k] = encode_distance(factor * term[k])
            for k in range(n, pad_count(n)):
                self.term[k] = -INFINITY
            self.score[i] = (
                self.normalize_exponents(pad_count(n)) + self.sum_log_jacobians(&self.point[0])
            )
        for i in range(n):
            for k in range(i):
                distance[i * size + k] = max(distance[i * size + k], distance[k * size + i])
                distance[k * size + i] = distance[i * size + k]

    cdef void link_seeds(self) noexcept nogil:
        """Set each seed's parent to a seed of higher density in its basin, or to itself."""
        cdef Py_ssize_t n = self.n_seeds, n_neighbors, best, neighbor, i, k
        cdef bint is_better
        cdef const unsigned char* distance
        cdef const double* score = &self.score[0]
        cdef Py_ssize_t* neighbors = &self.order[0]
        cdef double max_score = -INFINITY
        for i in range(n):
            max_score = max(score[i], max_score)
        for i in range(n):
            # Listing the neighbors first avoids an unpredictable branch.
            n_neighbors, distance = 0, &self.distance[i, 0]
            for k in range(n):
                neighbors[n_neighbors] = k
                n_neighbors += distance[k] < NEIGHBOR_CODE
            # Each step rises, or ties towards a lower index, so even NaN cannot make a cycle.
            best = i
            for k in range(n_neighbors):
                neighbor = neighbors[k]
                is_better = (score[neighbor] > score[best]) | (
                    (score[neighbor] == score[best]) & (neighbor < best))
                best = neighbor if is_better else best
            if best == i and score[i] < max_score - MIN_SHORTCUT_DEPTH:
                best = self.find_shortcut(i)
            self.parent[i] = best

    cdef Py_ssize_t find_shortcut(self, Py_ssize_t i) noexcept nogil:
        """Return the nearest seed of higher density if no dip separates it from seed i, else i."""
        cdef Py_ssize_t nearest = i, k
        cdef int min_code = NO_CODE
        cdef double* start = self.copy_kernel_mean(i, &self.path_start[0])
        for k in range(self.n_seeds):
            if (self.distance[i, k] < min_code) & (self.score[k] > self.score[i]):
                min_code, nearest = self.distance[i, k], k
        self.copy_kernel_mean(nearest, &self.path_end[0])
        if self.is_short_path(start, &self.path_end[0], self.compute_log_density(start)):
            return nearest
        return i

    cdef Py_ssize_t add_maximum(self, const double* start, Py_ssize_t seed) noexcept nogil:
        """Ascend from `start`, and return the index of the maximum, which may be a known one."""
        cdef Py_ssize_t n = self.n_maxima, p, j
        cdef double squared_distance, offset
        memcpy(&self.location[n, 0], start, self.n_targets * sizeof(double))
        self.log_density[n] = self.maximize_density(&self.location[n, 0])
        for p in range(n):
            if fabs(self.log_density[p] - self.log_density[n]) < DUPLICATE_TOLERANCE:
                squared_distance = 0.0
                for j in range(self.n_targets):
                    offset = self.subtract(self.location[p, j], self.location[n, j], j)
                    squared_distance += offset * offset * self.mean_precision[j, j]
                if squared_distance < DUPLICATE_TOLERANCE * DUPLICATE_TOLERANCE:
                    return p
        # An ascent that starts on an axis of symmetry may end at a saddle point.
        self.representative[n] = n if self.compute_step(0.0) < INFINITY else -1
        self.start_seed[n] = seed
        self.n_maxima += 1
        return n

    cdef Py_ssize_t find_adjacent_seeds(
        self, Py_ssize_t i, double threshold, bint is_higher,
    ) noexcept nogil:
        """List in `nearest_seed` the seed nearest to seed i of each of the nearest other modes.

        Only seeds whose log density reaches `threshold` count, and if `is_higher`, only modes above
        that of seed i. Return the length of the list.
        """
        cdef Py_ssize_t[N_ADJACENT_BASINS] modes
        cdef Py_ssize_t own_mode = self.representative[self.basin[i]], count, mode, k, m
        cdef const unsigned char* distance = &self.distance[i, 0]
        cdef int min_code
        cdef bint is_eligible
        for count in range(N_ADJACENT_BASINS):
            min_code = NO_CODE
            for k in range(self.n_seeds):
                if (distance[k] < min_code) & (self.score[k] >= threshold):
                    mode = self.representative[self.basin[k]]
                    is_eligible = mode >= 0 and mode != own_mode
                    is_eligible = is_eligible and (not is_higher or self.is_lower(own_mode, mode))
                    for m in range(count):
                        is_eligible &= mode != modes[m]
                    if is_eligible:
                        min_code, modes[count], self.nearest_seed[count] = distance[k], mode, k
            if min_code == NO_CODE:
                return count
        return N_ADJACENT_BASINS

    cdef void add_intersection_maxima(self) noexcept nogil:
        """Add the maxima where thin kernels of adjacent basins cross, to which no mean leads."""
        cdef Py_ssize_t p, m, seed, other
        cdef double threshold
        for p in range(self.n_maxima):
            seed = self.start_seed[p]
            for m in range(self.find_adjacent_seeds(seed, -INFINITY, False)):
                other = self.nearest_seed[m]
                threshold = max(self.log_density[p], self.log_density[self.basin[other]])
                if (self.n_maxima < self.location.shape[0]
                        and self.intersect_kernels(seed, other) > threshold + DUPLICATE_TOLERANCE):
                    self.add_maximum(&self.intersection[0], seed)

    cdef Py_ssize_t find_maxima(self) noexcept nogil:
        """Find the maxima and each seed's basin. Return the index of the highest maximum."""
        cdef Py_ssize_t highest = 0, root, i, p
        self.measure_seeds()
        self.link_seeds()
        self.n_maxima = 0
        for i in range(self.n_seeds):
            if self.parent[i] == i:
                self.basin[i] = self.add_maximum(self.copy_kernel_mean(i, &self.point[0]), i)
        for i in range(self.n_seeds):
            root = i
            while self.parent[root] != root:
                root = self.parent[root]
            self.basin[i] = self.basin[root]
        self.add_intersection_maxima()
        for p in range(self.n_maxima):
            if self.log_density[p] > self.log_density[highest] + LOG_DENSITY_TIE_TOLERANCE:
                highest = p
        self.representative[highest] = highest
        return highest

    cdef void merge_modes(self, Py_ssize_t source, Py_ssize_t target) noexcept nogil:
        """Transfer the maxima and the mass of mode `source` to mode `target`."""
        cdef Py_ssize_t p
        for p in range(self.n_maxima):
            if self.representative[p] == source:
                self.representative[p] = target
        self.mass[target] += self.mass[source]
        self.mass[source] = -INFINITY

    cdef Py_ssize_t find_kernel_mode(self, Py_ssize_t k) noexcept nogil:
        """Return the index of the remaining mode to which kernel k is linked, or -1."""
        cdef Py_ssize_t mode = self.representative[self.basin[k]] if k < self.n_seeds else -1
        return mode if mode >= 0 and self.mass[mode] >= 0.0 else -1

    cdef bint is_lower(self, Py_ssize_t p, Py_ssize_t q) noexcept nogil:
        """Return whether maximum p has a lower density than q. In a tie, the later one is lower."""
        if self.log_density[p] == self.log_density[q]:
            return p > q
        return self.log_density[p] < self.log_density[q]

    cdef Py_ssize_t find_higher_mode(self, Py_ssize_t mode, double min_dip) noexcept nogil:
        """Return the nearest higher mode with no dip of `min_dip` between it and `mode`, or -1.

        Segments are tested between the merged maxima of both, and then along the kernels.
        """
        cdef double threshold = self.log_density[mode] + log(1.0 - min_dip) - LOG_DIP_TOLERANCE
        cdef double max_exponent = -INFINITY
        cdef double* exponents = &self.candidate_exponent[0]
        cdef Py_ssize_t nearest = -1, best, p, q, seed, _
        for p in range(self.n_maxima):
            if self.representative[p] != mode or self.log_density[p] < threshold:
                continue
            seed = self.start_seed[p]
            for q in range(self.n_maxima):
                exponents[q] = -INFINITY
                if self.representative[q] < 0 or self.log_density[q] < threshold:
                    continue
                if self.is_lower(mode, self.representative[q]):
                    self.set_exponents(&self.location[q, 0], seed, seed + 1)
                    exponents[q] = self.term[seed]
            for _ in range(MAX_TESTED_MAXIMA):
                best = p
                for q in range(self.n_maxima):
                    best = q if exponents[q] > exponents[best] else best
                if not exponents[best] > max_exponent:
                    break
                if self.is_connected(p, best, threshold):
                    max_exponent, nearest = exponents[best], self.representative[best]
                exponents[best] = -INFINITY
        return nearest if nearest >= 0 else self.follow_ridge(mode, threshold)

    cdef Py_ssize_t follow_ridge(self, Py_ssize_t mode, double threshold) noexcept nogil:
        """Return a higher mode that a curved path above `threshold` joins to `mode`, or -1.

        The path leads from the mean of a kernel of `mode`, through its intersection with a kernel
        of the other mode, to the mean of that kernel.
        """
        cdef const double* bend = &self.intersection[0]
        cdef double* mean = &self.path_start[0]
        cdef Py_ssize_t i, m, k
        for i in range(self.n_seeds):
            if self.representative[self.basin[i]] != mode or not self.score[i] >= threshold:
                continue
            for m in range(self.find_adjacent_seeds(i, threshold, True)):
                k = self.nearest_seed[m]
                if (self.intersect_kernels(i, k) >= threshold
                        and self.is_short_path(self.copy_kernel_mean(i, mean), bend, threshold)
                        and self.is_short_path(self.copy_kernel_mean(k, mean), bend, threshold)):
                    return self.representative[self.basin[k]]
        return -1

    cdef void merge_by_dip(self, double min_dip) noexcept nogil:
        """Compute the masses, then merge each maximum into a connected higher one, lowest first."""
        cdef Py_ssize_t k, p
        cdef bint any_on_limit = False
        for p in range(self.n_maxima):
            self.mass[p] = 0.0 if self.representative[p] >= 0 else -INFINITY
        for k in range(self.n_seeds):
            p = self.find_kernel_mode(k)
            if p >= 0:
                self.mass[p] += self.weight[k]
        # Insertion sort by increasing density.
        for p in range(self.n_maxima):
            k = p
            while k and self.is_lower(p, self.order[k - 1]):
                self.order[k] = self.order[k - 1]
                k -= 1
            self.order[k], self.reported[p] = p, p
            any_on_limit |= self.is_warped and self.is_on_limit(&self.location[p, 0])
        if any_on_limit:
            # Combine the ascents that ended at the same point, to obtain the mass of each basin.
            self.merge_connected_maxima(0.0, False)
            for p in range(self.n_maxima):
                self.basin_mass[p] = self.mass[p]
        self.merge_connected_maxima(min_dip, any_on_limit)

    cdef void merge_connected_maxima(self, double min_dip, bint any_on_limit) noexcept nogil:
        """Merge in `order`. A maximum on a limit stands for a mode only if its basin is heavier.

        A Jacobian that diverges at a bound can make a spike there of almost no probability.
        """
        cdef Py_ssize_t k, p, q, lower, higher
        for k in range(self.n_maxima):
            p = self.order[k]
            q = self.find_higher_mode(p, min_dip) if self.representative[p] == p else -1
            if q < 0:
                continue
            self.merge_modes(p, q)
            lower, higher = self.reported[p], self.reported[q]
            if (any_on_limit and self.is_on_limit(&self.location[higher, 0])
                    and self.basin_mass[lower] > self.basin_mass[higher]):
                self.reported[q] = lower

    cdef void merge_by_mass(self, double min_mass) noexcept nogil:
        """Remove the modes below `min_mass`, and add each unassigned kernel to its nearest mode."""
        cdef Py_ssize_t largest = 0, k, p
        cdef double* max_exponent = &self.score[0]
        # The row is loaded, so its source indices are no longer needed.
        cdef Py_ssize_t* nearest_mode = &self.source_index[0]
        for p in range(self.n_maxima):
            largest = p if self.mass[p] > self.mass[largest] else largest
        for p in range(self.n_maxima):
            if p != largest and (self.mass[p] < min_mass or self.mass[p] == 0.0):
                self.mass[p] = -INFINITY
        for k in range(self.n_kernels):
            max_exponent[k] = -INFINITY if self.find_kernel_mode(k) < 0 else INFINITY
            nearest_mode[k] = largest
        for p in range(self.n_maxima):
            if self.mass[p] >= 0.0:
                self.set_exponents(&self.location[p, 0], 0, self.n_kernels)
                for k in range(self.n_kernels):
                    if self.term[k] > max_exponent[k]:
                        max_exponent[k], nearest_mode[k] = self.term[k], p
        for k in range(self.n_kernels):
            if max_exponent[k] < INFINITY:
                self.mass[nearest_mode[k]] += self.weight[k]


def find_global_mode(
    Table weights, Parameters means, Parameters scales, Factors factors,
    const double[::1] periods, double[:, :] out,
):
    """Write the highest maximum of each row to `out`, of shape (n, c). Angles are not wrapped."""
    cdef ModeFinder finder = ModeFinder(weights, means, scales, factors, periods)
    cdef Py_ssize_t row, highest, j
    with nogil:
        for row in range(out.shape[0]):
            finder.load_row(row, INFINITY)
            highest = finder.find_maxima()
            for j in range(out.shape[1]):
                out[row, j] = finder.location[highest, j]


def find_modes(
    Table weights, Parameters means, Parameters scales, Factors factors,
    const double[::1] periods, double min_mass, double min_dip, double[:, :, :] out,
    Table masses=None, const double[:, ::1] log_jacobians=None, const double[:, :, ::1] limits=None,
):
    """Write each mode's location and mass to `out`, of shape (n, K, c + 1).

    Return the largest number of modes in a row. The remaining entries are left unchanged.

    The last three arguments are for transformed targets. The density then includes the tabulated
    `log_jacobians`, and is maximized within the (n, 2, c) `limits`. `masses` has the shape of
    `weights`, and holds the probability that each kernel contributes to its mode.
    """
    cdef ModeFinder finder = ModeFinder(weights, means, scales, factors, periods)
    cdef Py_ssize_t n_targets = periods.shape[0], max_count = 0, count, row, p, j
    if log_jacobians is not None:
        finder.set_transforms(masses, log_jacobians, limits)
    with nogil:
        for row in range(out.shape[0]):
            # A mode with at least `min_mass` has a kernel of at least this weight.
            finder.load_row(row, min_mass / weights.shape[1])
            finder.find_maxima()
            finder.merge_by_dip(min_dip)
            finder.merge_by_mass(min_mass)
            count = 0
            for p in range(finder.n_maxima):
                if finder.mass[p] >= 0.0:
                    for j in range(n_targets):
                        out[row, count, j] = finder.location[finder.reported[p], j]
                    out[row, count, n_targets] = finder.mass[p]
                    count += 1
            max_count = max(max_count, count)
    return max_count
