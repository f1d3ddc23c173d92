"""The copula's log density for the C interface, built from the routines of `LatentMixture`."""

from copula.components cimport Components, allocate_components
from copula.posterior_terms cimport write_log_densities
from libc.math cimport sqrt
from libc.string cimport memset
from mixture1d.lanes cimport Kernel, Tile
from mixture1d.loading cimport load_single_mixture, make_tile
from mixture1d.normal_scores cimport compute_normal_quantiles
from mixture1d.quantile_table cimport QuantileTable, apply_quantile_table, build_quantile_table
from simd.matrix_view cimport view_row_major
from simd.memory cimport allocate_buffer, free_buffer
from simd.vecmath cimport maximum, minimum

cdef enum:
    # Points are processed in blocks of this size, so working memory does not grow with n.
    DENSITY_BLOCK_SIZE = 4096
    # With fewer points, building a margin's quantile table costs more time than it saves.
    MIN_POINTS_TO_TABULATE = 4096

cdef extern from *:
    # These match PREDICTION_TOLERANCE and OPEN_UNIT_INTERVAL of the Python interface.
    const double DENSITY_TABLE_TOLERANCE "1e-12"
    const double MIN_OPEN_UNIFORM "5e-324"
    const double MAX_OPEN_UNIFORM "0.9999999999999999"


cdef struct DensityWorkspace:
    Components components
    Tile tile
    QuantileTable* tables
    double* margins  # for each column, K means and K scales
    double* y
    double* log_margins  # for each point, the sum of its marginal log densities


cdef int evaluate_density_blocks(
    DensityWorkspace* workspace, Py_ssize_t n, const double* u, const double* weights, double* out,
) except -1 nogil:
    cdef Py_ssize_t n_components = workspace.tile.n_kernels, d = workspace.components.d
    cdef Py_ssize_t start, n_points, j, t
    cdef double* margin
    cdef double* y
    for start from 0 <= start < n by DENSITY_BLOCK_SIZE:
        n_points = min(<Py_ssize_t>DENSITY_BLOCK_SIZE, n - start)
        memset(workspace.log_margins, 0, 8 * n_points)
        for j in range(d):
            margin = workspace.margins + 2 * j * n_components
            load_single_mixture(&workspace.tile, weights, margin, margin + n_components)
            if start == 0 and n >= MIN_POINTS_TO_TABULATE:
                build_quantile_table(
                    &workspace.tile, False, DENSITY_TABLE_TOLERANCE, &workspace.tables[j])
            y = workspace.y + j * n_points
            for t in range(n_points):
                y[t] = minimum(MAX_OPEN_UNIFORM, maximum(MIN_OPEN_UNIFORM, u[j * n + start + t]))
            compute_normal_quantiles(y, n_points, 2)
            apply_quantile_table(
                &workspace.tile, &workspace.tables[j], y, n_points, workspace.log_margins)
        write_log_densities(&workspace.components, view_row_major(workspace.y, d, n_points),
                            workspace.log_margins, out + start)
    return 0


cdef api bint c_copula_log_density(
    Py_ssize_t n, Py_ssize_t n_components, Py_ssize_t d, const double* u, const double* weights,
    const double* means, const double* covariances, double* out,
) noexcept nogil:
    """Write the log densities at row-major (d, n) uniforms. Return False if allocation fails."""
    cdef Py_ssize_t block_size = min(n, <Py_ssize_t>DENSITY_BLOCK_SIZE), j, k
    cdef Kernel* kernels = <Kernel*>allocate_buffer(
        n_components * sizeof(Kernel) + d * sizeof(QuantileTable)
        + 8 * (2 * d * n_components + (d + 1) * block_size))
    cdef DensityWorkspace workspace
    workspace.tile = make_tile(kernels, n_components, 0.0)
    workspace.tables = <QuantileTable*>(kernels + n_components)
    memset(workspace.tables, 0, d * sizeof(QuantileTable))
    workspace.margins = <double*>(workspace.tables + d)
    workspace.y = workspace.margins + 2 * d * n_components
    workspace.log_margins = workspace.y + d * block_size
    for j in range(d):
        for k in range(n_components):
            workspace.margins[2 * j * n_components + k] = means[k * d + j]
            workspace.margins[(2 * j + 1) * n_components + k] = (
                sqrt(covariances[(k * d + j) * d + j]))
    allocate_components(&workspace.components, n_components, d, weights, means, covariances)
    evaluate_density_blocks(&workspace, n, u, weights, out)
    for j in range(d):
        free_buffer(workspace.tables[j].cells)
    free_buffer(workspace.components.groups)
    free_buffer(kernels)
    return True
