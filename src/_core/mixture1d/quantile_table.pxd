"""Piecewise polynomial tables of the quantile function of one mixture, which every lane holds.

The argument's range is divided into equal intervals, and each interval into as many equal cells as
the tolerance requires. A cell holds two polynomials: the map, and an auxiliary function. A cell
whose polynomials are inaccurate is discarded, which makes its map NaN. Points in a discarded cell,
or outside the range, are solved exactly.

`build_quantile_table` tabulates the map between normal scores z and the quantiles y of a Gaussian
mixture, with the log density log psi(y) as the auxiliary function. `interpolate_quantiles` uses a
table to map probabilities to quantiles in any kernel family.
"""

from libc.math cimport INFINITY, NAN, copysign, fabs, sqrt
from libc.string cimport memcpy

from mixture1d.density cimport compute_log_density_fast
from mixture1d.lanes cimport LANES, Lanes, Tile, fill_lanes, read_lanes
from mixture1d.normal_scores cimport invert_normal_log_tail
from mixture1d.probit cimport estimate_quantiles, solve_quantiles
from mixture1d.tails cimport compute_log_tail, compute_quantiles, refine_quantiles
from simd.inlining cimport noinline_void
from simd.matrix_view cimport MatrixView, get_element_pointer
from simd.memory cimport allocate_buffer, free_buffer
from simd.vecmath cimport cos_turns, exp_negative, log_unchecked, maximum, minimum

# Without an explicit vector type, compilers vectorize across points with gathers, which is slower.
cdef extern from *:
    """
    #if defined(__GNUC__) || defined(__clang__)
    typedef double DoublePair __attribute__((vector_size(16), aligned(8), may_alias));
    #else
    typedef double DoublePair;
    #endif
    """
    ctypedef double DoublePair

    # The table covers all but 6e-7 of the probability.
    const double MAX_TABULATED_NORMAL_SCORE "5.0"
    # The map is extrapolated proportionally beyond this argument, so that no square overflows.
    const double MAX_MAPPED_ARGUMENT "1e100"
    # The radius sqrt(-2 log p) of the tail probability p = 1/2.
    const double MEDIAN_RADIUS "1.1774100225154747"
    # A table of probabilities covers the tails down to 1.5e-6.
    const double MAX_RADIUS_OFFSET "4.0"

cdef enum:
    # The first and the last interval represent all points outside the range.
    N_TABLE_INTERVALS = 82
    MAX_CELLS_PER_INTERVAL = 128
    # A table of probabilities serves a single call, so its construction must be cheaper.
    MAX_PROBABILITY_CELLS_PER_INTERVAL = 8
    # With fewer points, `interpolate_quantiles` can cost more than solving every point.
    MIN_INTERPOLATED_QUANTILES = 8192
    # The lanes hold the nodes of two cells.
    N_CELL_TERMS = LANES // 2
    LOOKUP_CHUNK_SIZE = 256

# Writes the exact values of the map and of the auxiliary function at one point per lane.
ctypedef void (*ExactMap)(
    Tile*, const double* points, double* mapped, double* auxiliary,
) noexcept nogil


cdef struct TableConfig:
    ExactMap evaluate
    double low
    double high
    # The error allowed in the map, measured in its value if `is_inverse` and else in its argument.
    double tolerance
    bint is_inverse
    double auxiliary_tolerance
    # The rounding error, relative to the value of the map, that counts against `tolerance`.
    double relative_rounding_error
    Py_ssize_t max_cells_per_interval


cdef struct TableCell:
    # For each power, the coefficient of the map and that of the auxiliary function.
    double coefficients[N_CELL_TERMS][2]


cdef struct QuantileTable:
    bint to_normal_scores  # whether the table maps y to z, rather than z to y
    double low
    double intervals_per_unit
    int cell_offsets[N_TABLE_INTERVALS + 1]  # the index of each interval's first cell
    TableCell* cells
    # Chebyshev points on [-1, 1]. They include the endpoints, so a jump between cells is detected.
    double nodes[N_CELL_TERMS]
    # The inverse Vandermonde matrix of the nodes, indexed by power and then by node.
    double values_to_coefficients[N_CELL_TERMS][N_CELL_TERMS]


cdef struct CellLocations:
    # For each point, the index of its cell and its offset in [-1, 1] within that cell.
    int cells[LOOKUP_CHUNK_SIZE]
    double offsets[LOOKUP_CHUNK_SIZE]


cdef struct SolverQueue:
    # Points that must be solved exactly, buffered until they fill the lanes.
    Py_ssize_t size
    Py_ssize_t rows[LOOKUP_CHUNK_SIZE + LANES]
    double points[LOOKUP_CHUNK_SIZE + LANES]


cdef inline void set_interpolation_rule(QuantileTable* table) noexcept nogil:
    """Set `nodes`, and `values_to_coefficients` by expanding each node's Lagrange polynomial."""
    cdef double lower_coefficient
    cdef Py_ssize_t node, other, power
    for node in range(N_CELL_TERMS):
        table.nodes[node] = -cos_turns(node / (2.0 * (N_CELL_TERMS - 1)))
    for node in range(N_CELL_TERMS):
        for power in range(N_CELL_TERMS):
            table.values_to_coefficients[power][node] = power == 0
        for other in range(N_CELL_TERMS):
            if other == node:
                continue
            for power in range(N_CELL_TERMS - 1, -1, -1):
                lower_coefficient = table.values_to_coefficients[power - 1][node] if power else 0.0
                table.values_to_coefficients[power][node] = (
                    lower_coefficient
                    - table.nodes[other] * table.values_to_coefficients[power][node]
                ) / (table.nodes[node] - table.nodes[other])


cdef inline void compute_cell_nodes(
    const QuantileTable* table, Py_ssize_t interval, Py_ssize_t cell, Py_ssize_t n_cells,
    double* nodes,
) noexcept nogil:
    """Write the nodes of cells `cell` and `cell + 1`, of the `n_cells` cells of an interval."""
    cdef Py_ssize_t half, t
    for half in range(2):
        for t in range(N_CELL_TERMS):
            nodes[half * N_CELL_TERMS + t] = table.low + (
                interval + (cell + half + 0.5 + 0.5 * table.nodes[t]) / n_cells
            ) / table.intervals_per_unit


cdef inline double fit_cell_polynomial(
    const QuantileTable* table, const double* values, TableCell* cell, Py_ssize_t column,
) noexcept nogil:
    """Interpolate `values` at the nodes by polynomial `column` of `cell`, and estimate its error.

    The estimate is the last Chebyshev coefficient, plus a small multiple of the previous
    coefficient in case the last one vanishes by symmetry.
    """
    cdef double coefficient
    cdef Py_ssize_t power, t
    for power in range(N_CELL_TERMS):
        coefficient = 0.0
        for t in range(N_CELL_TERMS):
            coefficient += table.values_to_coefficients[power][t] * (values[t] - values[0])
        cell.coefficients[power][column] = coefficient
    cell.coefficients[0][column] += values[0]
    return (
        fabs(cell.coefficients[N_CELL_TERMS - 1][column]) / 64.0
        + 1e-4 * fabs(cell.coefficients[N_CELL_TERMS - 2][column]))


cdef inline void discard_cell(TableCell* cell) noexcept nogil:
    """Make the map NaN. The auxiliary polynomial remains available as an approximation."""
    cell.coefficients[0][0] = NAN


cdef inline bint is_discarded(const TableCell* cell) noexcept nogil:
    return cell.coefficients[0][0] != cell.coefficients[0][0]


cdef inline bint fit_interval(
    Tile* tile, const QuantileTable* table, const TableConfig* config, Py_ssize_t interval,
    Py_ssize_t n_cells, TableCell* cells,
) noexcept nogil:
    """Fit `n_cells` cells to an interval, or return False as soon as smaller cells are required.

    An inaccurate cell is discarded instead if `n_cells` is at its limit, or if rounding error
    dominates, since smaller cells would not reduce that.
    """
    cdef Lanes nodes, mapped, auxiliary
    cdef TableCell* cell
    cdef double error, auxiliary_error, rounding_error, tolerance
    cdef Py_ssize_t start, half
    for start from 0 <= start < n_cells by 2:
        compute_cell_nodes(table, interval, start, n_cells, nodes)
        config.evaluate(tile, nodes, mapped, auxiliary)
        for half in range(2):
            cell = cells + start + half
            error = fit_cell_polynomial(table, &mapped[half * N_CELL_TERMS], cell, 0)
            auxiliary_error = fit_cell_polynomial(table, &auxiliary[half * N_CELL_TERMS], cell, 1)
            rounding_error = config.relative_rounding_error * fabs(cell.coefficients[0][0])
            tolerance = config.tolerance
            if not config.is_inverse:
                tolerance *= 2.0 * cell.coefficients[1][0] * n_cells * table.intervals_per_unit
            if error + rounding_error < tolerance and auxiliary_error < config.auxiliary_tolerance:
                continue
            if n_cells < config.max_cells_per_interval and not error < rounding_error:
                return False
            discard_cell(cell)
    return True


cdef inline int fit_table(
    Tile* tile, const TableConfig* config, QuantileTable* table,
) except -1 nogil:
    """Fit the cells of every interval. The caller must call `free_buffer(table.cells)`."""
    cdef TableCell* cells = <TableCell*>allocate_buffer(
        N_TABLE_INTERVALS * config.max_cells_per_interval * sizeof(TableCell))
    cdef Py_ssize_t size = 0, interval, n_cells
    set_interpolation_rule(table)
    table.intervals_per_unit = (N_TABLE_INTERVALS - 2) / maximum(config.high - config.low, 1e-300)
    table.low = config.low - 1.0 / table.intervals_per_unit
    for interval in range(N_TABLE_INTERVALS):
        table.cell_offsets[interval], n_cells = <int>size, 2
        if 0 < interval < N_TABLE_INTERVALS - 1:
            while not fit_interval(tile, table, config, interval, n_cells, cells + size):
                n_cells *= 2
        else:
            # A cell has LANES coefficients. Outside the range, both polynomials are NaN.
            fill_lanes(<double*>&cells[size], NAN)
            fill_lanes(<double*>&cells[size + 1], NAN)
        size += n_cells
    table.cell_offsets[N_TABLE_INTERVALS] = <int>size
    table.cells = <TableCell*>allocate_buffer(size * sizeof(TableCell))
    memcpy(table.cells, cells, size * sizeof(TableCell))
    free_buffer(cells)
    return 0


cdef inline void locate_cells(
    const QuantileTable* table, const double* points, Py_ssize_t n_points, CellLocations* locations,
) noexcept nogil:
    """Locate at most LOOKUP_CHUNK_SIZE points. NaN is assigned to a discarded cell."""
    cdef double low = table.low, intervals_per_unit = table.intervals_per_unit, position
    cdef int cell_counts[LOOKUP_CHUNK_SIZE]
    cdef Py_ssize_t t
    # The loops are separate so that all but the one that reads `cell_offsets` are vectorized.
    for t in range(n_points):
        locations.offsets[t] = minimum(
            maximum((points[t] - low) * intervals_per_unit, 0.0), N_TABLE_INTERVALS - 1)
    for t in range(n_points):
        locations.cells[t] = <int>locations.offsets[t]
        locations.offsets[t] -= locations.cells[t]
    for t in range(n_points):
        cell_counts[t] = (
            table.cell_offsets[locations.cells[t] + 1] - table.cell_offsets[locations.cells[t]])
        locations.cells[t] = table.cell_offsets[locations.cells[t]]
    for t in range(n_points):
        position = locations.offsets[t] * cell_counts[t]
        locations.cells[t] += <int>position
        locations.offsets[t] = 2.0 * (position - <int>position) - 1.0


cdef inline void evaluate_cell(const TableCell* cell, double offset, double* pair) noexcept nogil:
    """Write the map to pair[0] and the auxiliary function to pair[1], at `offset` in [-1, 1]."""
    cdef const DoublePair* coefficients = <const DoublePair*>cell
    cdef DoublePair value
    cdef Py_ssize_t n_parts = 16 // sizeof(DoublePair), part, i
    for part in range(n_parts):
        value = coefficients[(N_CELL_TERMS - 1) * n_parts + part]
        for i in range(2, N_CELL_TERMS + 1):
            value = value * offset + coefficients[(N_CELL_TERMS - i) * n_parts + part]
        (<DoublePair*>pair)[part] = value


cdef inline void enqueue_point(SolverQueue* queue, Py_ssize_t row, double point) noexcept nogil:
    queue.rows[queue.size], queue.points[queue.size] = row, point
    queue.size += 1


cdef inline Py_ssize_t dequeue_points(
    SolverQueue* queue, Py_ssize_t* rows, double* points,
) noexcept nogil:
    """Remove up to LANES points and return their count. Unused lanes repeat the last point."""
    cdef Py_ssize_t count = min(queue.size, <Py_ssize_t>LANES), t
    queue.size -= count
    for t in range(LANES):
        rows[t] = queue.rows[queue.size + min(t, count - 1)]
        points[t] = queue.points[queue.size + min(t, count - 1)]
    return count


cdef inline void clip_arguments(const double* points, double* clipped) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(LANES):
        clipped[t] = maximum(minimum(points[t], MAX_MAPPED_ARGUMENT), -MAX_MAPPED_ARGUMENT)


cdef inline void extrapolate_clipped(const double* points, double* mapped) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(LANES):
        mapped[t] *= maximum(fabs(points[t]) / MAX_MAPPED_ARGUMENT, 1.0)


cdef inline noinline_void map_from_normal_scores(
    Tile* tile, const double* z, double* y, double* log_density,
) noexcept nogil:
    """Implement `ExactMap` from normal scores to quantiles."""
    cdef Lanes clipped
    clip_arguments(z, clipped)
    estimate_quantiles(tile, clipped, y)
    solve_quantiles(tile, clipped, 0.0, y)
    compute_log_density_fast(tile, y, log_density)
    extrapolate_clipped(z, y)


cdef inline void map_to_normal_scores(
    Tile* tile, const double* y, double* z, double* log_density,
) noexcept nogil:
    """Implement `ExactMap` from quantiles to normal scores."""
    cdef Lanes clipped, log_cdf, log_ccdf
    cdef Py_ssize_t t
    clip_arguments(y, clipped)
    compute_log_tail(tile, clipped, 1.0, log_cdf)
    compute_log_tail(tile, clipped, -1.0, log_ccdf)
    for t in range(LANES):
        z[t] = copysign(
            invert_normal_log_tail(minimum(log_cdf[t], log_ccdf[t])), log_cdf[t] - log_ccdf[t])
    compute_log_density_fast(tile, clipped, log_density)
    extrapolate_clipped(y, z)


cdef inline ExactMap get_normal_score_map(bint to_normal_scores) noexcept nogil:
    if to_normal_scores:
        return map_to_normal_scores
    return map_from_normal_scores


cdef inline int build_quantile_table(
    Tile* tile, bint to_normal_scores, double tolerance, QuantileTable* table,
) except -1 nogil:
    """Build a table with errors below `tolerance` in z, and 10 * `tolerance` in log psi(y).

    The caller must call `free_buffer(table.cells)`.
    """
    cdef Lanes normal_scores, bounds, log_density
    cdef TableConfig config
    config.evaluate, config.is_inverse = get_normal_score_map(to_normal_scores), to_normal_scores
    config.low, config.high = -MAX_TABULATED_NORMAL_SCORE, MAX_TABULATED_NORMAL_SCORE
    config.tolerance, config.auxiliary_tolerance = tolerance, 10.0 * tolerance
    config.relative_rounding_error, config.max_cells_per_interval = 0.0, MAX_CELLS_PER_INTERVAL
    if to_normal_scores:
        fill_lanes(normal_scores, config.high)
        normal_scores[0] = config.low
        map_from_normal_scores(tile, normal_scores, bounds, log_density)
        config.low, config.high = bounds[0], bounds[1]
    table.to_normal_scores = to_normal_scores
    return fit_table(tile, &config, table)


cdef inline void interpolate_chunk(
    const QuantileTable* table, double* points, Py_ssize_t start, Py_ssize_t n_points,
    double* log_densities, SolverQueue* queue,
) noexcept nogil:
    """Map at most LOOKUP_CHUNK_SIZE points in place, and enqueue those in discarded cells."""
    cdef CellLocations locations
    cdef double pair[2]
    cdef Py_ssize_t t
    locate_cells(table, points + start, n_points, &locations)
    for t in range(n_points):
        evaluate_cell(table.cells + locations.cells[t], locations.offsets[t], pair)
        if pair[0] == pair[0]:
            points[start + t] = pair[0]
            if log_densities:
                log_densities[start + t] += pair[1]
        elif points[start + t] == points[start + t]:
            enqueue_point(queue, start + t, points[start + t])


cdef inline noinline_void apply_quantile_table(
    Tile* tile, const QuantileTable* table, double* points, Py_ssize_t size, double* log_densities,
) noexcept nogil:
    """Map `points` in place, and add log psi(y) to `log_densities` unless it is NULL.

    NaN points are skipped. If `table.cells` is NULL, every point is solved exactly.
    """
    cdef SolverQueue queue
    cdef Py_ssize_t rows[LANES]
    cdef Lanes queued_points, mapped, log_density
    cdef Py_ssize_t start, chunk_size, count, t
    queue.size = 0
    for start from 0 <= start < size by LOOKUP_CHUNK_SIZE:
        chunk_size = min(<Py_ssize_t>LOOKUP_CHUNK_SIZE, size - start)
        if table.cells:
            interpolate_chunk(table, points, start, chunk_size, log_densities, &queue)
        else:
            for t in range(start, start + chunk_size):
                if points[t] == points[t]:
                    enqueue_point(&queue, t, points[t])
        while queue.size >= (LANES if start + chunk_size < size else 1):
            count = dequeue_points(&queue, rows, queued_points)
            get_normal_score_map(table.to_normal_scores)(tile, queued_points, mapped, log_density)
            for t in range(count):
                points[rows[t]] = mapped[t]
                if log_densities:
                    log_densities[rows[t]] += log_density[t]


cdef inline double compute_radius_offset(double u, double side) noexcept nogil:
    """Return the argument of a table of probabilities, in which the quantiles are smooth.

    It is the radius of the smaller tail minus MEDIAN_RADIUS, negated below the median. It costs
    less than a normal score, and its only singularity, at 0, is on the boundary of an interval.
    """
    cdef double radius = sqrt(-2.0 * log_unchecked(maximum(minimum(u, 1.0 - u), 1e-300)))
    return copysign(radius - MEDIAN_RADIUS, side * (u - 0.5))


cdef inline void map_from_radius_offsets(
    Tile* tile, const double* offsets, double* y, double* auxiliary,
) noexcept nogil:
    """Implement `ExactMap` for the nodes of one interval, which are on one side of the median.

    The auxiliary function is y itself, so that a discarded cell still gives an initial estimate.
    """
    cdef Lanes tail
    cdef double radius
    cdef Py_ssize_t t
    for t in range(LANES):
        radius = MEDIAN_RADIUS + fabs(offsets[t])
        tail[t] = exp_negative(-0.5 * radius * radius)
    compute_quantiles(tile, tail, 1.0 if offsets[N_CELL_TERMS] < 0.0 else -1.0, y)
    memcpy(auxiliary, y, sizeof(Lanes))


cdef inline int build_probability_table(Tile* tile, QuantileTable* table) except -1 nogil:
    """Build the table from radius offsets to quantiles. Call `free_buffer(table.cells)` after."""
    cdef TableConfig config
    config.evaluate, config.is_inverse = map_from_radius_offsets, False
    config.low, config.high = -MAX_RADIUS_OFFSET, MAX_RADIUS_OFFSET
    # The relative error of a tail is its radius, at most 5.2, times the error in the argument.
    config.tolerance, config.auxiliary_tolerance = 3e-13, INFINITY
    config.relative_rounding_error = 1e-15
    config.max_cells_per_interval = MAX_PROBABILITY_CELLS_PER_INTERVAL
    return fit_table(tile, &config, table)


cdef inline void refine_queued_quantiles(
    Tile* tile, SolverQueue* queue, MatrixView u, double side, MatrixView out,
) noexcept nogil:
    """Solve up to LANES rows of `queue`, whose points are initial estimates or NaN."""
    cdef Py_ssize_t rows[LANES]
    cdef Lanes initial, probabilities, quantiles
    cdef Py_ssize_t count = dequeue_points(queue, rows, initial), t
    for t in range(LANES):
        probabilities[t] = get_element_pointer(u, rows[t] if u.shape[0] > 1 else 0, 0)[0]
    refine_quantiles(tile, probabilities, side, initial, quantiles)
    for t in range(count):
        get_element_pointer(out, rows[t], 0)[0] = quantiles[t]


cdef inline int interpolate_quantiles(
    Tile* tile, MatrixView u, double side, MatrixView out,
) except -1 nogil:
    """Write the points with tail probability `u` on `side`. Both matrices have one column."""
    cdef QuantileTable table
    cdef CellLocations locations
    cdef SolverQueue queue
    cdef Lanes probabilities
    cdef double offsets[LOOKUP_CHUNK_SIZE]
    cdef double pair[2]
    cdef Py_ssize_t n_rows = out.shape[0], start, chunk_size, block, t
    build_probability_table(tile, &table)
    queue.size = 0
    for start from 0 <= start < n_rows by LOOKUP_CHUNK_SIZE:
        chunk_size = min(<Py_ssize_t>LOOKUP_CHUNK_SIZE, n_rows - start)
        for block from 0 <= block < chunk_size by LANES:
            read_lanes(u, start + block, 0, probabilities)
            for t in range(LANES):
                offsets[block + t] = compute_radius_offset(probabilities[t], side)
        locate_cells(&table, offsets, chunk_size, &locations)
        for t in range(chunk_size):
            evaluate_cell(table.cells + locations.cells[t], locations.offsets[t], pair)
            if pair[0] == pair[0]:
                get_element_pointer(out, start + t, 0)[0] = pair[0]
            else:
                enqueue_point(&queue, start + t, pair[1])
        while queue.size >= (LANES if start + chunk_size < n_rows else 1):
            refine_queued_quantiles(tile, &queue, u, side, out)
    free_buffer(table.cells)
    return 0
