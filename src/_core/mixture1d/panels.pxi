"""A partition of each row's latent line into quadrature panels, which the rows share.

The latent line is divided at the transform's breakpoints into pieces. A piece is either the
interval of a point mass, which is one panel, or is divided into dyadic intervals that resolve every
kernel in them. Narrow and wide kernels therefore cost the same. Rows have most panels in common, so
the caller evaluates the transform once on the unique ones, and passes the result to `set_table`.
"""

import numpy as np

from libc.math cimport INFINITY, ceil, floor, sqrt
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy

from mixture1d.lanes cimport LANES, Lanes, Table, fill_lanes
from mixture1d.loading cimport MixtureView, view_mixture
from mixture1d.row_kernels cimport RowKernels, allocate_row_kernels, load_row_kernels
from simd.hashing cimport hash_counter
from simd.matrix_view cimport MatrixView, as_view, get_element_pointer, view_row_major
from simd.memory cimport free_buffer
from simd.vecmath cimport from_bits, log_unchecked, maximum, minimum, to_bits

# A kernel belongs to a point mass if its interval extends this many scales on both sides of the
# mean. Less than 1e-15 of the kernel is then outside.
cdef double CONTAINED_RADIUS = 8.0
cdef Py_ssize_t MIN_LIST_CAPACITY = 256


cdef struct DoubleList:
    double* values
    Py_ssize_t size, capacity


cdef int raise_memory_error(size_t size) except -1 with gil:
    raise MemoryError(f"Cannot allocate {size} bytes of working memory.")


cdef int append_value(DoubleList* items, double value) except -1 nogil:
    cdef Py_ssize_t capacity
    cdef void* values
    if items.size == items.capacity:
        capacity = max(2 * items.capacity, MIN_LIST_CAPACITY)
        values = realloc(items.values, capacity * sizeof(double))
        if values == NULL:
            raise_memory_error(capacity * sizeof(double))
        items.values, items.capacity = <double*>values, capacity
    items.values[items.size] = value
    items.size += 1
    return 0


cdef object copy_to_array(const DoubleList* items, Py_ssize_t n_columns):
    cdef double[::1] view
    result = np.empty(items.size)
    if items.size:
        view = result
        memcpy(&view[0], items.values, items.size * sizeof(double))
    return result.reshape(-1, n_columns)


cdef struct PanelSet:
    # The low and the high end of each unique panel.
    DoubleList ends
    # A hash table with linear probing. A slot holds 1 + the index of a panel, or 0.
    Py_ssize_t* slots
    Py_ssize_t n_slots


cdef Py_ssize_t* find_panel_slot(const PanelSet* panels, double low, double high) noexcept nogil:
    """Return the slot that holds the panel from `low` to `high`, or the empty one for it."""
    cdef size_t index = hash_counter(hash_counter(to_bits(low), 1), to_bits(high))
    cdef Py_ssize_t* slot
    cdef const double* ends
    while True:
        slot = &panels.slots[index & (panels.n_slots - 1)]
        if not slot[0]:
            return slot
        ends = panels.ends.values + 2 * (slot[0] - 1)
        if ends[0] == low and ends[1] == high:
            return slot
        index += 1


cdef Py_ssize_t intern_panel(PanelSet* panels, double low, double high) except -1 nogil:
    """Return the index of the panel from `low` to `high`, and add it if it is new."""
    cdef Py_ssize_t count = panels.ends.size // 2, index
    cdef const double* ends = panels.ends.values
    if 2 * count >= panels.n_slots:
        free(panels.slots)
        panels.n_slots = max(4 * panels.n_slots, MIN_LIST_CAPACITY)
        panels.slots = <Py_ssize_t*>calloc(panels.n_slots, sizeof(Py_ssize_t))
        if panels.slots == NULL:
            raise_memory_error(panels.n_slots * sizeof(Py_ssize_t))
        for index in range(count):
            find_panel_slot(panels, ends[2 * index], ends[2 * index + 1])[0] = index + 1
    cdef Py_ssize_t* slot = find_panel_slot(panels, low, high)
    if not slot[0]:
        append_value(&panels.ends, low)
        append_value(&panels.ends, high)
        slot[0] = count + 1
    return slot[0] - 1


cdef inline double find_lane_minimum(const double* lanes) noexcept nogil:
    cdef Lanes pairs
    cdef Py_ssize_t t
    for t in range(LANES // 2):
        pairs[t] = minimum(lanes[t], lanes[t + LANES // 2])
    return minimum(minimum(minimum(pairs[0], pairs[4]), minimum(pairs[2], pairs[6])),
                   minimum(minimum(pairs[1], pairs[5]), minimum(pairs[3], pairs[7])))


cdef void set_kernel_ranges(
    RowKernels* kernels, double width_in_scales, double tail_mass, MatrixView intervals,
) noexcept nogil:
    """Set each kernel's panel width, a power of two, and its range, in multiples of that width.

    The range omits about `tail_mass`. A kernel inside one of the (2, m) `intervals` of the point
    masses gets that interval as its range, and an infinite width.
    """
    cdef Lanes lows, highs, widths
    cdef double radius, mean, scale, weight, low, high
    cdef bint is_inside
    cdef Py_ssize_t start, j, t
    for start from 0 <= start < kernels.count by LANES:
        for t in range(LANES):
            weight, mean = kernels.weights[start + t], kernels.means[start + t]
            scale = kernels.scales[start + t]
            radius = scale * sqrt(2.0 * log_unchecked(maximum(weight / tail_mass, 2.0)))
            widths[t] = from_bits(to_bits(width_in_scales * scale) & 0x7FF0000000000000ULL)
            low = floor((mean - radius) / widths[t]) * widths[t]
            lows[t] = low if weight > 0.0 else INFINITY
            highs[t] = ceil((mean + radius) / widths[t]) * widths[t]
        for j in range(intervals.shape[1]):
            low = get_element_pointer(intervals, 0, j)[0]
            high = get_element_pointer(intervals, 1, j)[0]
            for t in range(LANES):
                mean = kernels.means[start + t]
                radius = CONTAINED_RADIUS * kernels.scales[start + t]
                is_inside = (mean - radius > low) & (mean + radius < high) & (lows[t] < INFINITY)
                lows[t] = low if is_inside else lows[t]
                highs[t] = high if is_inside else highs[t]
                widths[t] = INFINITY if is_inside else widths[t]
        memcpy(kernels.lows + start, lows, sizeof(Lanes))
        memcpy(kernels.highs + start, highs, sizeof(Lanes))
        memcpy(kernels.widths + start, widths, sizeof(Lanes))


cdef double find_min_width(const RowKernels* kernels, double position) noexcept nogil:
    """Return the smallest width of the kernels whose ranges contain `position`, or infinity."""
    cdef Lanes result
    cdef double width
    cdef bint is_active
    cdef Py_ssize_t start, t
    fill_lanes(result, INFINITY)
    for start from 0 <= start < kernels.count by LANES:
        for t in range(LANES):
            width, is_active = kernels.widths[start + t], kernels.lows[start + t] <= position
            is_active &= kernels.highs[start + t] > position
            result[t] = minimum(result[t], width if is_active else INFINITY)
    return find_lane_minimum(result)


cdef double find_next_range(
    const RowKernels* kernels, double position, double width,
) noexcept nogil:
    """Return the first low end, from `position` on, of a kernel with at most the given `width`."""
    cdef Lanes result
    cdef double low
    cdef bint is_candidate
    cdef Py_ssize_t start, t
    fill_lanes(result, INFINITY)
    for start from 0 <= start < kernels.count by LANES:
        for t in range(LANES):
            low = kernels.lows[start + t]
            is_candidate = (low >= position) & (kernels.widths[start + t] <= width)
            result[t] = minimum(result[t], low if is_candidate else INFINITY)
    return find_lane_minimum(result)


cdef class Panels:
    """The panels of `n_rows` Gaussian mixtures, whose parameters are as in evaluation.pxi.

    `breakpoints` increase from -inf to inf, and `is_point_mass` describes the piece after each.
    `intervals` holds the (2, m) ends of the pieces that are point masses. Kernels of at most
    `min_weight` are omitted. A panel spans at most `width_in_scales` scales of any kernel in it.
    """

    cdef object parameters
    cdef MixtureView mixture
    cdef Py_ssize_t n_rows
    cdef double min_weight, tail_mass
    cdef RowKernels kernels
    cdef PanelSet unique
    # The panel indices of every row in latent order. Each row ends with -1.
    cdef DoubleList indices
    cdef const double[:, ::1] ranges, values, log_derivatives, cells
    cdef const Py_ssize_t[::1] cell_offsets
    cdef double step

    def __cinit__(
        self, Table weights, Table means, Table scales, Py_ssize_t n_rows,
        const double[::1] breakpoints, const unsigned char[::1] is_point_mass, Table intervals,
        double width_in_scales, double min_weight, double tail_mass,
    ):
        cdef Py_ssize_t row
        cdef MatrixView interval_view = (
            as_view(intervals) if intervals.shape[1] else view_row_major(NULL, 2, 0))
        self.parameters = weights, means, scales
        self.mixture, self.n_rows = view_mixture(weights, means, scales), n_rows
        self.min_weight, self.tail_mass = min_weight, tail_mass
        allocate_row_kernels(&self.kernels, weights.shape[1])
        with nogil:
            for row in range(n_rows):
                load_row_kernels(&self.kernels, &self.mixture, row, min_weight)
                set_kernel_ranges(&self.kernels, width_in_scales, tail_mass, interval_view)
                self.partition_row(&breakpoints[0], &is_point_mass[0])

    def __dealloc__(self):
        free_buffer(self.kernels.weights)
        free(self.unique.ends.values)
        free(self.unique.slots)
        free(self.indices.values)

    cdef int partition_row(
        self, const double* breakpoints, const unsigned char* is_point_mass,
    ) except -1 nogil:
        cdef const RowKernels* kernels = &self.kernels
        cdef double position = find_next_range(kernels, -INFINITY, INFINITY), width, end
        cdef Py_ssize_t piece = 0
        cdef bint is_range_start = True
        while position < INFINITY:
            while breakpoints[piece + 1] <= position:
                piece += 1
            width = find_min_width(kernels, position)
            if is_point_mass[piece] and (is_range_start or width < INFINITY):
                position, end = breakpoints[piece], breakpoints[piece + 1]
            elif width < INFINITY:
                end = minimum((floor(position / width) + 1.0) * width, breakpoints[piece + 1])
                end = minimum(end, find_next_range(kernels, position, 0.5 * width))
            else:
                position, is_range_start = find_next_range(kernels, position, INFINITY), True
                continue
            append_value(&self.indices, intern_panel(&self.unique, position, end))
            position, is_range_start = end, False
        return append_value(&self.indices, -1.0)

    def get_ends(self):
        """Return the (n_panels, 2) latent ends of the unique panels."""
        return copy_to_array(&self.unique.ends, 2)

    def set_table(self, ranges, values, log_derivatives, cell_offsets, cells, double step):
        """Describe the transform on each unique panel.

        A panel has the cells `cells[cell_offsets[i]:cell_offsets[i + 1]]`, each with a value that
        has a probability, and the low and high end of its latent interval. After its first cell,
        it has Gauss-Legendre nodes on `ranges[i]`, unless that is empty. `values` and
        `log_derivatives`, log(dt / dy), belong to these nodes. `step` is that of a discrete column.
        """
        self.ranges, self.values, self.log_derivatives = ranges, values, log_derivatives
        self.cell_offsets, self.cells, self.step = cell_offsets, cells, step
