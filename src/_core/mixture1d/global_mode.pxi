"""The global mode of one-dimensional mixtures. The arguments are as in evaluation.pxi.

A single-precision approximation of the density finds the few short ranges in which it is close to
its maximum. Only those ranges are searched in double precision.
"""

from mixture1d.adaptive_brackets cimport (
    AdaptiveBrackets,
    allocate_scan_buffers,
    compute_adaptive_brackets,
    get_point_location,
)
from mixture1d.circular_family cimport wrap_angle
from mixture1d.critical_points cimport (
    CriticalPoint,
    CriticalPointList,
    allocate_critical_points,
    bracket_critical_points,
    copy_point,
    find_max_count,
    set_fixed_point,
    solve_indexed_points,
)
from mixture1d.grid_brackets cimport (
    GridBrackets,
    allocate_grid_buffers,
    choose_grid,
    compute_grid_brackets,
    select_run_kernels,
    tabulate_kernels,
)
from mixture1d.kernel_tree cimport (
    NEGLIGIBLE_RADIUS,
    KernelTree,
    allocate_tree,
    build_tree,
    free_tree,
)
from mixture1d.lanes cimport LANES, Lanes, Range, Table, Tile, write_lanes
from mixture1d.loading cimport MixtureView, allocate_tile, load_kernels, load_tile, view_mixture
from mixture1d.mode_brackets cimport ModeBrackets, advance_run
from simd.matrix_view cimport MatrixView, as_view
from simd.memory cimport free_buffer
from simd.vecmath cimport maximum

# A bracketed maximum is solved for if its density is at least this fraction of the largest. The
# scan passes within a quarter of a scale of every mode, where a kernel, and therefore a mixture,
# has at least exp(-1/32) = 0.969 of the mode's density. The difference is a safety margin.
cdef double MODE_CANDIDATE_FRACTION = 0.9
# Modes whose densities differ by less than this fraction are tied. The first one is returned, so
# that rounding does not make the result depend on the batch.
cdef double MODE_TIE_TOLERANCE = 1e-12


cdef void update_best_mode(
    Tile* tile, Range* bounds, const ModeBrackets* brackets, CriticalPointList* extrema,
    CriticalPoint* best,
) noexcept nogil:
    """Replace `best` in each lane whose current run, within `bounds`, contains a higher mode."""
    cdef Py_ssize_t[LANES] n_candidates
    cdef CriticalPoint* points = extrema.points
    cdef double max_density
    cdef Py_ssize_t i, t
    for t in range(LANES):
        bounds.high[t] = bounds.high[t] if brackets.has_run[t] else bounds.low[t]
    bracket_critical_points(tile, bounds, extrema)
    for t in range(LANES):
        max_density, n_candidates[t] = best.density[t], 0
        for i in range(1, extrema.end[t], 2):
            max_density = maximum(points[i].density[t], max_density)
        for i in range(1, extrema.end[t], 2):
            if (
                brackets.has_run[t]
                and points[i].density[t] >= MODE_CANDIDATE_FRACTION * max_density
            ):
                copy_point(&points[i], &points[n_candidates[t]], t, 0.0)
                n_candidates[t] += 1
    for i in range(find_max_count(n_candidates)):
        solve_indexed_points(tile, points, i, n_candidates, bounds, True)
        for t in range(LANES):
            if (
                i < n_candidates[t]
                and points[i].density[t] > (1.0 + MODE_TIE_TOLERANCE) * best.density[t]
            ):
                copy_point(&points[i], best, t, 0.0)


cdef void search_adaptive_brackets(
    AdaptiveBrackets* scan, Tile* tile, CriticalPointList* extrema, CriticalPoint* best,
) noexcept nogil:
    """Update `best` from every run of the adaptive scan of `tile`."""
    cdef Range bounds
    cdef Py_ssize_t t
    compute_adaptive_brackets(scan, tile)
    while scan.brackets.has_more_runs:
        advance_run(&scan.brackets)
        for t in range(LANES):
            bounds.low[t] = get_point_location(scan, scan.brackets.before[t], t)
            bounds.high[t] = get_point_location(scan, scan.brackets.after[t], t)
        update_best_mode(tile, &bounds, &scan.brackets, extrema, best)


cdef void search_grid_brackets(
    GridBrackets* grid, Tile* tile, CriticalPointList* extrema, CriticalPoint* best,
) noexcept nogil:
    """Update `best` from every run of the density of `tile` on the grid."""
    cdef Range bounds
    compute_grid_brackets(grid, tile)
    while grid.brackets.has_more_runs:
        advance_run(&grid.brackets)
        bounds = select_run_kernels(grid, tile)
        update_best_mode(&grid.run_tile, &bounds, &grid.brackets, extrema, best)


cdef void search_whole_range(
    KernelTree* tree, CriticalPointList* extrema, CriticalPoint* best,
) noexcept nogil:
    """Update `best` from a single run, since the scans in single precision read every kernel."""
    cdef ModeBrackets brackets
    cdef Lanes radius
    cdef Py_ssize_t t
    for t in range(LANES):
        brackets.has_run[t], radius[t] = True, 0.0
    cdef Range bounds = tree.tile.compute_range(&tree.tile, radius)
    build_tree(tree, NEGLIGIBLE_RADIUS)
    update_best_mode(&tree.tile, &bounds, &brackets, extrema, best)


def find_global_mode(Table weights, Table means, Table scales, double period, double[:, :] out):
    """Write the point of maximum density of each row to `out`, of shape (n, 1)."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView out_view = as_view(out)
    cdef KernelTree tree
    tree.tile = allocate_tile(weights.shape[1], period)
    cdef Tile* tile = &tree.tile
    cdef GridBrackets grid
    cdef AdaptiveBrackets scan
    cdef CriticalPointList extrema
    cdef CriticalPoint best
    cdef void* bracket_buffer = NULL
    cdef bint uses_grid = False
    cdef Py_ssize_t start, t
    extrema.points = NULL
    try:
        with nogil:
            allocate_tree(&tree)
            allocate_critical_points(&extrema, tile.n_kernels)
            if tree.nodes == NULL and means.shape[0] == scales.shape[0] == 1:
                load_kernels(tile, mixture.means, mixture.scales, 0)
                uses_grid = choose_grid(&grid, tile)
            if uses_grid:
                bracket_buffer = allocate_grid_buffers(&grid, tile)
                tabulate_kernels(&grid, tile)
            elif tree.nodes == NULL:
                bracket_buffer = allocate_scan_buffers(&scan, tile.n_kernels)
            for start from 0 <= start < out.shape[0] by LANES:
                load_tile(tile, &mixture, start)
                for t in range(LANES):
                    set_fixed_point(&best, t, tile.kernels[0].mean[t], -1.0)
                if tree.nodes != NULL:
                    search_whole_range(&tree, &extrema, &best)
                elif uses_grid:
                    search_grid_brackets(&grid, tile, &extrema, &best)
                else:
                    search_adaptive_brackets(&scan, tile, &extrema, &best)
                if period:
                    for t in range(LANES):
                        best.x[t] = wrap_angle(best.x[t], period)
                write_lanes(best.x, out_view, start, 0)
    finally:
        free_buffer(bracket_buffer)
        free_buffer(extrema.points)
        free_tree(&tree)
