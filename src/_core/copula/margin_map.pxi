"""Tabulated maps between normal scores z and points y of the latent margins psi, with gradients."""

from copula.probit_gradient cimport (
    KernelGradient, accumulate_kernel_gradients, sum_kernel_gradients)
from libc.string cimport memset
from mixture1d.lanes cimport LANES, Lanes, Tile, fill_lanes
from mixture1d.loading cimport allocate_tile, load_single_mixture
from mixture1d.quantile_table cimport (
    LOOKUP_CHUNK_SIZE, N_CELL_TERMS, N_TABLE_INTERVALS, CellLocations, QuantileTable, SolverQueue,
    apply_quantile_table, build_quantile_table, compute_cell_nodes, dequeue_points, enqueue_point,
    evaluate_cell, is_discarded, locate_cells)
from simd.memory cimport allocate_buffer, free_buffer
from simd.products cimport Doubles
from simd.tiles cimport Block

# EXPONENT_BITS[b][0][p] is bit b of p, and EXPONENT_BITS[b][1][p] is its complement.
cdef double EXPONENT_BITS[3][2][N_CELL_TERMS]
EXPONENT_BITS = [[[p >> b & 1 ^ flip for p in range(8)] for flip in (0, 1)] for b in range(3)]


cdef struct CellGradient:
    # The gradient with respect to a cell's polynomial coefficients, for y and for log psi(y).
    double y[N_CELL_TERMS]
    double log_density[N_CELL_TERMS]


cdef class MarginMap:
    """The map from z to y, or its inverse, for d mixtures that share their (K,) weights.

    `means` and `scales` have shape (d, K). Call `build_table` once for each column. Any number of
    threads may then use the map.
    """

    cdef const double[::1] weights
    cdef const double[:, ::1] means, scales
    cdef QuantileTable* tables
    cdef Py_ssize_t n_columns, n_kernels

    def __cinit__(
        self, const double[::1] weights, const double[:, ::1] means, const double[:, ::1] scales,
    ):
        self.weights, self.means, self.scales = weights, means, scales
        self.tables = <QuantileTable*>allocate_buffer(means.shape[0] * sizeof(QuantileTable))
        memset(self.tables, 0, means.shape[0] * sizeof(QuantileTable))
        self.n_columns, self.n_kernels = means.shape[0], means.shape[1]

    def __dealloc__(self):
        for j in range(self.n_columns):
            free_buffer(self.tables[j].cells)
        free_buffer(self.tables)

    cdef void load_margin(self, Tile* tile, Py_ssize_t j) noexcept nogil:
        load_single_mixture(tile, &self.weights[0], &self.means[j, 0], &self.scales[j, 0])

    def build_table(self, Py_ssize_t j, bint to_scores, double tolerance):
        """Tabulate column j, to within `tolerance` in normal scores and ten times that in nats."""
        cdef Tile tile = allocate_tile(self.n_kernels, 0.0)
        with nogil:
            self.load_margin(&tile, j)
            build_quantile_table(&tile, to_scores, tolerance, &self.tables[j])
        free_buffer(tile.kernels)

    def apply(self, double[:, ::1] points, double[:, ::1] log_densities, Py_ssize_t first_column):
        """Map (m, n) points in place, with the m tables from `first_column`. NaN stays NaN.

        Add log psi(y) to `log_densities` unless it is None. It has m rows, or one for their sum.
        """
        if points.shape[1] == 0:
            return
        cdef Tile tile = allocate_tile(self.n_kernels, 0.0)
        cdef Py_ssize_t n_outputs = 0 if log_densities is None else log_densities.shape[0], j
        with nogil:
            for j in range(points.shape[0]):
                self.load_margin(&tile, first_column + j)
                apply_quantile_table(
                    &tile, &self.tables[first_column + j], &points[j, 0], points.shape[1],
                    &log_densities[min(j, n_outputs - 1), 0] if n_outputs else NULL)
        free_buffer(tile.kernels)

    def compute_gradient(
        self, Block z, Block y, Block y_gradient, const double[::1] sample_weight,
        double[:, :, ::1] out,
    ):
        """Write the gradient of y_gradient . y - sample_weight . log psi(y), for y mapped from z.

        `out` has shape (d, K, 3): derivatives with respect to the log weight, mean and variance.
        """
        cdef Py_ssize_t max_cells = 0, j
        for j in range(self.n_columns):
            max_cells = max(max_cells, self.tables[j].cell_offsets[N_TABLE_INTERVALS])
        cdef Tile tile = allocate_tile(self.n_kernels, 0.0)
        cdef Py_ssize_t n_bytes = (
            max_cells * sizeof(CellGradient) + self.n_kernels * sizeof(KernelGradient))
        cdef CellGradient* cell_gradients = <CellGradient*>allocate_buffer(n_bytes)
        cdef KernelGradient* kernel_gradients = <KernelGradient*>(cell_gradients + max_cells)
        with nogil:
            for j in range(self.n_columns):
                memset(cell_gradients, 0, n_bytes)
                self.load_margin(&tile, j)
                accumulate_cell_gradients(
                    &tile, &self.tables[j], z.shape[1], &z[j, 0], &y[j, 0], &y_gradient[j, 0],
                    &sample_weight[0], cell_gradients, kernel_gradients)
                backpropagate_cells(&tile, &self.tables[j], cell_gradients, kernel_gradients)
                sum_kernel_gradients(&tile, kernel_gradients, &out[j, 0, 0])
        free_buffer(cell_gradients)
        free_buffer(tile.kernels)


cdef inline void add_offset_powers(
    double offset, double y_gradient, double log_density_gradient, CellGradient* cell_gradient,
) noexcept nogil:
    """Add each power of `offset` times the two gradients, by vectorized binary exponentiation."""
    cdef double square = offset * offset
    cdef Doubles powers
    cdef Py_ssize_t i
    for i in range(<Py_ssize_t>(8 * N_CELL_TERMS // sizeof(Doubles))):
        powers = (<Doubles*>EXPONENT_BITS[0][0])[i] * offset + (<Doubles*>EXPONENT_BITS[0][1])[i]
        powers *= (<Doubles*>EXPONENT_BITS[1][0])[i] * square + (<Doubles*>EXPONENT_BITS[1][1])[i]
        powers *= ((<Doubles*>EXPONENT_BITS[2][0])[i] * (square * square)
                   + (<Doubles*>EXPONENT_BITS[2][1])[i])
        (<Doubles*>cell_gradient.y)[i] += powers * y_gradient
        (<Doubles*>cell_gradient.log_density)[i] += powers * log_density_gradient


cdef void accumulate_cell_gradients(
    Tile* tile, const QuantileTable* table, Py_ssize_t n_points, const double* z, const double* y,
    const double* y_gradient, const double* sample_weight, CellGradient* cell_gradients,
    KernelGradient* kernel_gradients,
) noexcept nogil:
    """Add each point to `cell_gradients`, and to `kernel_gradients` if its cell was discarded."""
    cdef CellLocations locations
    cdef SolverQueue queue
    cdef Py_ssize_t rows[LANES]
    cdef Lanes queued_z, queued_y, queued_y_gradient, log_density_gradient
    cdef Py_ssize_t start, n, n_queued, t
    queue.size = 0
    for start from 0 <= start < n_points by LOOKUP_CHUNK_SIZE:
        n = min(<Py_ssize_t>LOOKUP_CHUNK_SIZE, n_points - start)
        locate_cells(table, z + start, n, &locations)
        for t in range(n):
            add_offset_powers(locations.offsets[t], y_gradient[start + t],
                              -sample_weight[start + t], cell_gradients + locations.cells[t])
            if is_discarded(table.cells + locations.cells[t]) and z[start + t] == z[start + t]:
                enqueue_point(&queue, start + t, z[start + t])
        while queue.size >= (LANES if start + n < n_points else 1):
            n_queued = dequeue_points(&queue, rows, queued_z)
            for t in range(LANES):
                queued_y[t] = y[rows[t]]
                queued_y_gradient[t] = y_gradient[rows[t]] if t < n_queued else 0.0
                log_density_gradient[t] = -sample_weight[rows[t]] if t < n_queued else 0.0
            accumulate_kernel_gradients(tile, queued_z, queued_y, queued_y_gradient,
                                        log_density_gradient, kernel_gradients)


cdef void backpropagate_cells(
    Tile* tile, const QuantileTable* table, const CellGradient* cell_gradients,
    KernelGradient* kernel_gradients,
) noexcept nogil:
    """Propagate the gradient from the cells' coefficients to their nodes, then to the kernels."""
    cdef Lanes z, y, y_gradient, log_density_gradient
    cdef double pair[2]
    cdef double factor
    cdef Py_ssize_t interval, n_cells, first_cell, index, power, half, t
    for interval in range(1, N_TABLE_INTERVALS - 1):
        n_cells = table.cell_offsets[interval + 1] - table.cell_offsets[interval]
        for first_cell from 0 <= first_cell < n_cells by 2:
            compute_cell_nodes(table, interval, first_cell, n_cells, z)
            fill_lanes(y, 0.0)
            fill_lanes(y_gradient, 0.0)
            fill_lanes(log_density_gradient, 0.0)
            for half in range(2):
                index = table.cell_offsets[interval] + first_cell + half
                if is_discarded(table.cells + index):
                    continue
                for t in range(N_CELL_TERMS):
                    evaluate_cell(table.cells + index, table.nodes[t], pair)
                    y[half * N_CELL_TERMS + t] = pair[0]
                for power in range(N_CELL_TERMS):
                    pair[0] = cell_gradients[index].y[power]
                    pair[1] = cell_gradients[index].log_density[power]
                    for t in range(N_CELL_TERMS):
                        factor = table.values_to_coefficients[power][t]
                        y_gradient[half * N_CELL_TERMS + t] += factor * pair[0]
                        log_density_gradient[half * N_CELL_TERMS + t] += factor * pair[1]
            accumulate_kernel_gradients(
                tile, z, y, y_gradient, log_density_gradient, kernel_gradients)
