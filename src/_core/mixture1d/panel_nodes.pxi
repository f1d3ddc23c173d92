"""One row's transformed distribution as a sorted list of nodes, each with a value and a mass."""

import numpy as np

from cython cimport floating
from libc.math cimport INFINITY, fabs, sqrt

from mixture1d.gaussian_family cimport INVERSE_SQRT_TWO_PI
from mixture1d.lanes cimport LANES, Lanes
from mixture1d.row_kernels cimport (
    RowKernels,
    SplitCdf,
    are_distant,
    compute_split_cdf,
    load_row_kernels,
    subtract_cdfs,
)
from simd.memory cimport allocate_buffer, free_buffer
from simd.precision cimport real_exp_negative
from simd.vecmath cimport log, log_unchecked, maximum, minimum

# The Gauss-Legendre rule on [-1, 1], with one node in each lane.
PANEL_NODES, _panel_weights = np.polynomial.legendre.leggauss(LANES)
cdef Lanes PANEL_POINTS = PANEL_NODES
cdef Lanes PANEL_WEIGHTS = _panel_weights
# A smaller density or probability is raised to this, so that its log is finite.
cdef double MIN_NODE_DENSITY = 1e-300
# A kernel is evaluated at least this far, in scales, so that skipping it moves no mode.
cdef double MIN_EVALUATION_RADIUS = 5.0


cdef enum NodeKind:
    # One of the LANES consecutive nodes of a panel's quadrature rule.
    QUADRATURE_NODE
    # A point mass or a discrete value.
    CELL_NODE
    # A latent interval that no kernel reaches. Its mass is 0.
    EMPTY_NODE


cdef struct Node:
    NodeKind kind
    # For the caller: whether a point mass is a result of its own, and not part of its surroundings.
    bint is_separate
    # The latent position, which the transform maps to `value`.
    double position
    # The latent interval of a cell, or that of all the quadrature nodes of a panel.
    double low, high
    double value, mass
    # The log density per unit of the value, and its term log(dt / dy). A discrete value has its
    # probability per step as its density, and a point mass of a continuous column its probability.
    double log_density, log_derivative
    # For the caller: sums over the preceding or the following nodes.
    double cumulative_mass, cumulative_moment


cdef void sum_panel_densities(
    const RowKernels* kernels, double center, double half_width, double radius, double* out,
    floating zero,
) noexcept nogil:
    """Write the latent density at a panel's nodes, computed in the precision of `zero`.

    Kernels that are over `radius` scales from the panel are skipped.
    """
    cdef floating[LANES] points, sums
    cdef floating z, center_z, half_width_z, factor
    cdef double inverse_scale, distance
    cdef Py_ssize_t start, k, t
    for t in range(LANES):
        points[t], sums[t] = <floating>PANEL_POINTS[t], zero
    for start from 0 <= start < kernels.count by LANES:
        if are_distant(kernels, start, center, half_width, radius):
            continue
        for k in range(start, min(start + LANES, kernels.count)):
            inverse_scale, distance = kernels.inverse_scales[k], center - kernels.means[k]
            if (fabs(distance) - half_width) * inverse_scale < radius:
                center_z = <floating>(distance * inverse_scale)
                half_width_z = <floating>(half_width * inverse_scale)
                factor = <floating>kernels.weights[k] * half_width_z
                for t in range(LANES):
                    z = center_z + half_width_z * points[t]
                    sums[t] += factor * real_exp_negative(<floating>-0.5 * z * z)
    for t in range(LANES):
        out[t] = sums[t] * (INVERSE_SQRT_TWO_PI / half_width)


cdef class RowNodes:
    """An iterator over the rows of `panels`. `load_row` must be called with 0, 1, 2 and so on.

    If `is_for_global_mode`, the quadrature nodes' densities have single precision, and a row ends
    at a cell that has most of its probability. If `is_for_mean`, the quadrature nodes of a panel
    are merged into one, which has only their total mass and their mean value.
    """

    cdef Panels panels
    cdef RowKernels* kernels
    cdef Node* nodes
    cdef Py_ssize_t count, capacity
    cdef const double* next_index
    # The distance from the mean, in scales, beyond which a kernel is not evaluated.
    cdef double radius
    cdef bint is_for_global_mode, is_for_mean
    # The CDF at the high end of the last cell.
    cdef double last_edge
    cdef SplitCdf last_cdf

    def __cinit__(self, Panels panels, bint is_for_global_mode=False, bint is_for_mean=False):
        cdef Py_ssize_t size = 0, i, index
        self.panels, self.kernels = panels, &panels.kernels
        self.next_index, self.is_for_global_mode = panels.indices.values, is_for_global_mode
        self.is_for_mean = is_for_mean
        self.radius = maximum(sqrt(-2.0 * log(panels.tail_mass)), MIN_EVALUATION_RADIUS)
        for i in range(panels.indices.size):
            index = <Py_ssize_t>panels.indices.values[i]
            if index < 0:
                self.capacity, size = max(self.capacity, size), 0
            else:
                size += LANES + 1 + panels.cell_offsets[index + 1] - panels.cell_offsets[index]
        self.nodes = <Node*>allocate_buffer(self.capacity * sizeof(Node))

    def __dealloc__(self):
        free_buffer(self.nodes)

    cdef void load_row(self, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t index, first, stop, cell
        load_row_kernels(self.kernels, &self.panels.mixture, row, self.panels.min_weight)
        self.count, self.last_edge = 0, INFINITY
        while self.next_index[0] >= 0.0:
            index = <Py_ssize_t>self.next_index[0]
            self.next_index += 1
            first, stop = self.panels.cell_offsets[index], self.panels.cell_offsets[index + 1]
            if first < stop:
                self.append_cell(&self.panels.cells[first, 0])
                if self.is_for_global_mode and self.has_majority_cell():
                    while self.next_index[0] >= 0.0:
                        self.next_index += 1
                    break
            if self.panels.ranges[index, 0] < self.panels.ranges[index, 1]:
                self.append_quadrature_nodes(index)
            for cell in range(first + 1, stop):
                self.append_cell(&self.panels.cells[cell, 0])
        self.next_index += 1

    cdef bint has_majority_cell(self) noexcept nogil:
        """Return whether the last node is a cell with a probability above 1/2."""
        cdef const Node* node = &self.nodes[self.count - 1]
        return node.kind == CELL_NODE and node.mass > 0.5

    cdef void append_empty_node(self, double high) noexcept nogil:
        """Append a node for the interval from the last node to `high`, if there is one."""
        cdef Node* node = &self.nodes[self.count]
        if self.count and (node - 1).high < high:
            node[0] = (node - 1)[0]
            node.kind, node.low, node.high, node.mass = EMPTY_NODE, node.high, high, 0.0
            node.position, node.log_density = 0.5 * (node.low + high), log(MIN_NODE_DENSITY)
            self.count += 1

    cdef void append_cell(self, const double* cell) noexcept nogil:
        """Append a cell (value, low, high), unless the previous panel has appended it."""
        cdef double low = cell[1], high = cell[2]
        if self.count and self.nodes[self.count - 1].high >= high:
            return
        self.append_empty_node(low)
        cdef Node* node = &self.nodes[self.count]
        cdef SplitCdf low_cdf = self.last_cdf
        if low != self.last_edge:
            low_cdf = compute_split_cdf(self.kernels, low)
        self.last_edge, self.last_cdf = high, compute_split_cdf(self.kernels, high)
        node.kind, node.value, node.low, node.high = CELL_NODE, cell[0], low, high
        node.mass, node.log_derivative = subtract_cdfs(self.last_cdf, low_cdf), 0.0
        node.log_density = log(maximum(node.mass / (self.panels.step or 1.0), MIN_NODE_DENSITY))
        # An infinite end is replaced by a point beyond the other end.
        node.position = 0.5 * (
            (low if low > -INFINITY else minimum(2.0 * high, 0.0) - 1.0)
            + (high if high < INFINITY else maximum(2.0 * low, 0.0) + 1.0))
        self.count += 1

    cdef void append_quadrature_nodes(self, Py_ssize_t index) noexcept nogil:
        cdef double low = self.panels.ranges[index, 0], high = self.panels.ranges[index, 1]
        cdef double center = 0.5 * (low + high), half_width = 0.5 * (high - low)
        cdef Lanes densities, log_densities
        cdef Node* node
        cdef Py_ssize_t t
        if self.is_for_global_mode:
            sum_panel_densities[float](self.kernels, center, half_width, self.radius, densities, 0)
        else:
            sum_panel_densities[double](self.kernels, center, half_width, self.radius, densities, 0)
        if self.is_for_mean:
            self.append_merged_node(index, densities)
            return
        for t in range(LANES):
            log_densities[t] = log_unchecked(maximum(densities[t], MIN_NODE_DENSITY))
        self.append_empty_node(low)
        for t in range(LANES):
            node = &self.nodes[self.count + t]
            node.kind, node.low, node.high = QUADRATURE_NODE, low, high
            node.position = center + half_width * PANEL_POINTS[t]
            node.value = self.panels.values[index, t]
            node.mass = half_width * PANEL_WEIGHTS[t] * densities[t]
            node.log_derivative = self.panels.log_derivatives[index, t]
            node.log_density = log_densities[t] + node.log_derivative
        self.count += LANES

    cdef void append_merged_node(self, Py_ssize_t index, const double* densities) noexcept nogil:
        cdef const double* values = &self.panels.values[index, 0]
        cdef double origin = values[LANES // 2], mass = 0.0, moment = 0.0
        cdef Node* node = &self.nodes[self.count]
        cdef Py_ssize_t t
        for t in range(LANES):
            mass += PANEL_WEIGHTS[t] * densities[t]
            moment += PANEL_WEIGHTS[t] * densities[t] * (values[t] - origin)
        node.kind, node.value = QUADRATURE_NODE, origin + moment / maximum(mass, MIN_NODE_DENSITY)
        node.low, node.high = self.panels.ranges[index, 0], self.panels.ranges[index, 1]
        node.mass = 0.5 * (node.high - node.low) * mass
        self.count += 1
