"""The entropy and the continuous ranked probability score (CRPS) of univariate mixtures.

The arguments are those of evaluation.pxi. Integrals without a closed form use Gauss-Legendre
quadrature on panels whose widths adapt to the kernels' scales.
"""

import numpy as np
from numpy.polynomial import legendre

from libc.math cimport INFINITY, M_PI, sqrt

from mixture1d.fourier cimport (
    FourierSeries,
    FourierTerm,
    allocate_series_tile,
    compute_series_cdf,
    load_series_tile,
)
from mixture1d.kernel_tree cimport (
    MIN_TREE_KERNELS,
    NEGLIGIBLE_RADIUS,
    KernelTree,
    allocate_tree,
    build_tree,
    free_tree,
)
from mixture1d.lanes cimport (
    LANES,
    Derivatives,
    Kernel,
    Lanes,
    Moments,
    Range,
    Table,
    Tile,
    fill_lanes,
    read_lanes,
    write_lanes,
)
from mixture1d.loading cimport (
    MixtureView,
    allocate_tile,
    has_shared_kernels,
    is_single_mixture,
    load_tile,
    view_mixture,
)
from mixture1d.roots cimport compute_ulp
from mixture1d.tails cimport compute_tail
from simd.matrix_view cimport MatrixView, as_view, get_element_pointer
from simd.memory cimport allocate_buffer, free_buffer
from simd.normal cimport folded_normal_mean
from simd.tiles cimport sum_array
from simd.vecmath cimport cos_turns, exp_negative, log, maximum, minimum, sin_turns

cdef enum:
    QUADRATURE_ORDER = 12
    # The number of kernels whose sums `sum_tabulated_pairs` keeps in registers.
    PAIR_GROUP_SIZE = 8

cdef enum PanelLayout:
    SEPARATE_PANELS
    # All lanes have the same panels. They have the same kernels, or are the same mixture.
    SHARED_KERNEL_PANELS
    SINGLE_MIXTURE_PANELS

# From this many kernels on, `compute_gaussian_crps` leaves the pairs to `integrate_pair_distances`.
MIN_INDEXED_KERNELS = MIN_TREE_KERNELS

cdef extern from *:
    # The entropy is integrated this many scales from each mean. The remaining mass is 2e-19.
    const double ENTROPY_RADIUS "9.0"
    # Panel widths, in scales, that QUADRATURE_ORDER nodes resolve.
    const double ENTROPY_PANEL_WIDTH "1.5"
    const double CRPS_PANEL_WIDTH "1.0"
    # A kernel contributes nothing to a panel where its exponent is below this.
    const double MIN_PANEL_EXPONENT "(-50.0)"
    # Nodes this many scales from the origin have a rounding error of 1e-11 scales.
    const double MAX_SHARED_PANEL_RANGE "1e5"

# The Gauss-Legendre rule on [0, 1]. Row i of PARTIAL_WEIGHTS integrates from 0 to node i.
_nodes, _weights = legendre.leggauss(QUADRATURE_ORDER)
_cardinal_polynomials = np.linalg.inv(legendre.legvander(_nodes, QUADRATURE_ORDER - 1))
cdef double[QUADRATURE_ORDER] QUADRATURE_NODES = (_nodes + 1) / 2
cdef double[QUADRATURE_ORDER] QUADRATURE_WEIGHTS = _weights / 2
cdef double[QUADRATURE_ORDER][QUADRATURE_ORDER] PARTIAL_WEIGHTS
PARTIAL_WEIGHTS = legendre.legval(_nodes, legendre.legint(_cardinal_polynomials, lbnd=-1)).T / 2


cdef void restore_means(Tile* tile, MatrixView means, Py_ssize_t start) noexcept nogil:
    """Undo `tile.subtract_origin`, because `load_tile` loads shared means only once."""
    cdef Py_ssize_t k
    for k in range(tile.n_kernels):
        read_lanes(means, start, k, tile.kernels[k].mean)


cdef bint clip_panel_widths(const double* start, const double* end, double* width) noexcept nogil:
    """Clip `width` so that no panel passes `end`, and return whether any width is positive."""
    cdef bint has_panel = False
    cdef Py_ssize_t t
    for t in range(LANES):
        width[t] = minimum(start[t] + maximum(width[t], compute_ulp(start[t])), end[t]) - start[t]
        width[t] = maximum(width[t], 0.0)
        has_panel |= width[t] > 0.0
    return has_panel


cdef void evaluate_centered_density(
    Tile* tile, const double* origin, const double* y, double* out,
) noexcept nogil:
    """Write the density at `origin + y`. The means are centered at `origin`; the series is not."""
    cdef FourierSeries* series = <FourierSeries*>tile.series
    cdef Lanes angle
    cdef Derivatives density, series_cdf
    cdef Py_ssize_t t
    if series == NULL or sum_array(series.needs_quadrature, LANES):
        density = tile.compute_density(tile, y)
        for t in range(LANES):
            out[t] = density.value[t]
    if series != NULL:
        for t in range(LANES):
            angle[t] = origin[t] + y[t]
        series_cdf = compute_series_cdf(series, angle, tile.period)
        for t in range(LANES):
            out[t] = out[t] if series.needs_quadrature[t] else maximum(series_cdf.first[t], 0.0)


cdef void evaluate_shared_panel(Tile* tile, double start, double width, Lanes* out) noexcept nogil:
    """Write the density at each node of a panel, for lanes that share their kernels.

    Each kernel near the panel is evaluated once, with the nodes in the lanes.
    """
    # `scratch` holds the nodes, then the weights. Two arrays are 13% slower with GCC and AVX2.
    cdef Lanes scratch, kernel_density
    cdef Kernel* kernel
    cdef Py_ssize_t i, k, t
    for t in range(LANES):
        scratch[t] = start + width * QUADRATURE_NODES[min(t, QUADRATURE_ORDER - 1)]
    tile.set_exponents(tile, scratch)
    for i in range(QUADRATURE_ORDER):
        fill_lanes(out[i], 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        if maximum(kernel.term[0], kernel.term[QUADRATURE_ORDER - 1]) > MIN_PANEL_EXPONENT:
            for t in range(LANES):
                kernel_density[t] = kernel.max_density[t] * exp_negative(kernel.term[t])
            for t in range(LANES):
                scratch[t] = kernel.weight[t]
            for i in range(QUADRATURE_ORDER):
                for t in range(LANES):
                    out[i][t] += kernel_density[i] * scratch[t]


cdef inline double find_lane_extremum(const double* lanes, double sign) noexcept nogil:
    """Return the minimum over the lanes if `sign` is 1, and the maximum if it is -1."""
    cdef double result = sign * lanes[0]
    cdef Py_ssize_t t
    for t in range(LANES):
        result = minimum(sign * lanes[t], result)
    return sign * result


cdef void integrate_entropy(
    Tile* tile, const double* origin, PanelLayout layout, double* out,
) noexcept nogil:
    """Write -E log p for a tile centered at `origin`."""
    cdef bint shares_panels = layout == SHARED_KERNEL_PANELS
    cdef Lanes radius, start, width, y, mass, node_densities
    cdef Lanes[QUADRATURE_ORDER] densities
    cdef double node_mass
    cdef Py_ssize_t i, t
    fill_lanes(radius, ENTROPY_RADIUS)
    cdef Range domain = tile.compute_range(tile, radius)
    if shares_panels:
        fill_lanes(domain.low, find_lane_extremum(domain.low, 1.0))
        fill_lanes(domain.high, find_lane_extremum(domain.high, -1.0))
    for t in range(LANES):
        start[t], out[t], mass[t] = domain.low[t], 0.0, 0.0
    while True:
        tile.compute_step(tile, start, ENTROPY_PANEL_WIDTH, width)
        if shares_panels:
            fill_lanes(width, find_lane_extremum(width, 1.0))
        if not clip_panel_widths(start, domain.high, width):
            break
        if shares_panels:
            evaluate_shared_panel(tile, start[0], width[0], densities)
        elif layout == SINGLE_MIXTURE_PANELS:
            for t in range(LANES):
                y[t] = start[t] + width[t] * QUADRATURE_NODES[min(t, QUADRATURE_ORDER - 1)]
            evaluate_centered_density(tile, origin, y, node_densities)
            for i in range(QUADRATURE_ORDER):
                fill_lanes(densities[i], node_densities[i])
        else:
            for i in range(QUADRATURE_ORDER):
                for t in range(LANES):
                    y[t] = start[t] + width[t] * QUADRATURE_NODES[i]
                evaluate_centered_density(tile, origin, y, densities[i])
        for i in range(QUADRATURE_ORDER):
            for t in range(LANES):
                node_mass = QUADRATURE_WEIGHTS[i] * width[t] * densities[i][t]
                mass[t] += node_mass
                out[t] -= node_mass * log(maximum(densities[i][t], 1e-300))
        for t in range(LANES):
            start[t] += width[t]
    # Without normalization, the quadrature error would be multiplied by the log of the scale.
    for t in range(LANES):
        out[t] /= mass[t]


cdef bint can_share_panels(const MixtureView* mixture) noexcept nogil:
    """Return whether the rows share kernels, and one origin resolves the nodes of all of them."""
    cdef double min_mean = INFINITY, max_mean = -INFINITY, min_scale = INFINITY, mean
    cdef Py_ssize_t k
    if not has_shared_kernels(mixture):
        return False
    for k in range(mixture.means.shape[1]):
        mean = get_element_pointer(mixture.means, 0, k)[0]
        min_mean, max_mean = minimum(mean, min_mean), maximum(mean, max_mean)
        min_scale = minimum(get_element_pointer(mixture.scales, 0, k)[0], min_scale)
    return max_mean - min_mean < MAX_SHARED_PANEL_RANGE * min_scale


def compute_entropy(Table weights, Table means, Table scales, double period, double[:, :] out):
    """Write -E log p to `out`, which has shape (n_rows, 1)."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView out_view = as_view(out)
    cdef KernelTree tree
    cdef Tile* tile = &tree.tile
    cdef PanelLayout layout = SEPARATE_PANELS
    cdef Moments moments
    cdef Lanes zeros, result
    cdef Py_ssize_t start
    fill_lanes(zeros, 0.0)
    allocate_series_tile(tile, &mixture, period)
    try:
        allocate_tree(&tree)
        if tree.nodes != NULL and is_single_mixture(&mixture):
            layout = SINGLE_MIXTURE_PANELS
        elif tree.nodes == NULL and not period and can_share_panels(&mixture):
            layout = SHARED_KERNEL_PANELS
        with nogil:
            for start from 0 <= start < out.shape[0] by LANES:
                load_series_tile(tile, &mixture, start)
                # Centering the means prevents a large offset from rounding the quadrature nodes.
                tile.subtract_origin(tile, zeros)
                moments = tile.compute_moments(tile)
                if layout == SHARED_KERNEL_PANELS:
                    fill_lanes(moments.mean, moments.mean[0])
                restore_means(tile, mixture.means, start)
                tile.subtract_origin(tile, moments.mean)
                build_tree(&tree, NEGLIGIBLE_RADIUS)
                integrate_entropy(tile, moments.mean, layout, result)
                restore_means(tile, mixture.means, start)
                write_lanes(result, out_view, start, 0)
    finally:
        free_tree(&tree)


cdef void integrate_circular_crps(Tile* tile, double* out) noexcept nogil:
    """Write the CRPS of an observation at 0, which is the integral of G(s)**2 over half a period.

    G(s) is the mass of the half circle that starts at s. G(s) - G(0) is an integral of the density,
    and G(0) follows from G(0) + G(period / 2) = 1, so no tail probability is evaluated.
    """
    cdef Lanes start, half_period, width, opposite_width, y, opposite_y
    # G(s) - G(0) at the start of the panel and at a node, and the integrals of it and its square.
    cdef Lanes change, node_change, integral, square_integral
    cdef Lanes[QUADRATURE_ORDER] derivatives
    cdef Derivatives density, opposite_density
    cdef double initial_mass, weight
    cdef Py_ssize_t i, j, t
    for t in range(LANES):
        start[t] = change[t] = integral[t] = square_integral[t] = 0.0
        half_period[t] = 0.5 * tile.period
    while True:
        for t in range(LANES):
            opposite_y[t] = start[t] - half_period[t]
        tile.compute_step(tile, start, CRPS_PANEL_WIDTH, width)
        tile.compute_step(tile, opposite_y, CRPS_PANEL_WIDTH, opposite_width)
        for t in range(LANES):
            width[t] = minimum(width[t], opposite_width[t])
        if not clip_panel_widths(start, half_period, width):
            break
        for i in range(QUADRATURE_ORDER):
            for t in range(LANES):
                y[t] = start[t] + width[t] * QUADRATURE_NODES[i]
                opposite_y[t] = (start[t] - half_period[t]) + width[t] * QUADRATURE_NODES[i]
            density = tile.compute_density(tile, y)
            opposite_density = tile.compute_density(tile, opposite_y)
            for t in range(LANES):
                derivatives[i][t] = width[t] * (opposite_density.value[t] - density.value[t])
        for i in range(QUADRATURE_ORDER):
            node_change = change
            for j in range(QUADRATURE_ORDER):
                for t in range(LANES):
                    node_change[t] += PARTIAL_WEIGHTS[i][j] * derivatives[j][t]
            for t in range(LANES):
                weight = QUADRATURE_WEIGHTS[i] * width[t]
                integral[t] += weight * node_change[t]
                square_integral[t] += weight * node_change[t] * node_change[t]
        for i in range(QUADRATURE_ORDER):
            for t in range(LANES):
                change[t] += QUADRATURE_WEIGHTS[i] * derivatives[i][t]
        for t in range(LANES):
            start[t] += width[t]
    for t in range(LANES):
        initial_mass = 0.5 * (1.0 - change[t])
        out[t] = maximum(
            initial_mass * (initial_mass * half_period[t] + 2.0 * integral[t]) + square_integral[t],
            0.0)


cdef void sum_crps_series(
    FourierSeries* series, const double* y, double period, double* out,
) noexcept nogil:
    """Write the CRPS at y from the Fourier series of the mixture.

    The circular distance at angle a is pi / 2 - 4 / pi * sum(cos(j a) / j**2 for odd j).
    """
    cdef Lanes cosine, sine, real, imaginary, sums
    cdef FourierTerm* term
    cdef double coefficient, value
    cdef Py_ssize_t j, t
    for t in range(LANES):
        real[t], imaginary[t], sums[t] = cos_turns(y[t] / period), sin_turns(y[t] / period), 0.0
        cosine[t], sine[t] = 1.0 - 2.0 * imaginary[t] * imaginary[t], 2.0 * real[t] * imaginary[t]
    for j from 0 <= j < series.n_terms by 2:
        term, coefficient = &series.terms[j], 1.0 / ((j + 1) * (j + 1))
        for t in range(LANES):
            value = term.cosine[t] * (real[t] - 0.5 * term.cosine[t])
            sums[t] += coefficient * (value + term.sine[t] * (imaginary[t] - 0.5 * term.sine[t]))
            value = real[t] * cosine[t] - imaginary[t] * sine[t]
            imaginary[t], real[t] = real[t] * sine[t] + imaginary[t] * cosine[t], value
    for t in range(LANES):
        out[t] = period * (0.125 - sums[t] * (2.0 / (M_PI * M_PI)))


def compute_circular_crps(
    Table weights, Table means, Table scales, double period, Table y, double[:, :] out,
):
    """Write E d(Y, y) - E d(Y, Y') / 2 to `out`, where d is the distance along the circle."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView y_view = as_view(y), out_view = as_view(out)
    cdef KernelTree tree
    cdef Tile* tile = &tree.tile
    allocate_series_tile(tile, &mixture, period)
    cdef FourierSeries* series = <FourierSeries*>tile.series
    cdef Lanes points, result, integrated
    cdef Py_ssize_t start, j, t
    try:
        allocate_tree(&tree)
        with nogil:
            for start from 0 <= start < out.shape[0] by LANES:
                load_series_tile(tile, &mixture, start)
                for j in range(out.shape[1]):
                    read_lanes(y_view, start, j, points)
                    sum_crps_series(series, points, period, result)
                    if sum_array(series.needs_quadrature, LANES):
                        tile.subtract_origin(tile, points)
                        build_tree(&tree, NEGLIGIBLE_RADIUS)
                        integrate_circular_crps(tile, integrated)
                        restore_means(tile, mixture.means, start)
                        for t in range(LANES):
                            result[t] = integrated[t] if series.needs_quadrature[t] else result[t]
                    write_lanes(result, out_view, start, j)
    finally:
        free_tree(&tree)


cdef inline double compute_pair_distance(
    double mean, double scale, double other_mean, double other_scale,
) noexcept nogil:
    """Return E|Y - Y'| for independent samples from two Gaussian kernels."""
    return folded_normal_mean(mean - other_mean, sqrt(scale * scale + other_scale * other_scale))


cdef double* tabulate_pair_distances(const MixtureView* mixture) except NULL nogil:
    """Return the coefficients of E|Y - Y'| / 2 as a quadratic form in the weights.

    For each group of PAIR_GROUP_SIZE kernels, the table has one row of PAIR_GROUP_SIZE entries for
    every kernel up to the end of that group. The caller must call `free_buffer` on it.
    """
    cdef Py_ssize_t n_kernels = mixture.means.shape[1], start, index, i, k
    cdef double* table = <double*>allocate_buffer(
        (n_kernels + PAIR_GROUP_SIZE) * (n_kernels + 2 * PAIR_GROUP_SIZE) // 2 * sizeof(double))
    cdef double* row = table
    cdef double[PAIR_GROUP_SIZE] means, scales
    cdef double mean, scale, factor
    for start from 0 <= start < n_kernels by PAIR_GROUP_SIZE:
        for k in range(PAIR_GROUP_SIZE):
            index = min(start + k, n_kernels - 1)
            means[k] = get_element_pointer(mixture.means, 0, index)[0]
            scales[k] = get_element_pointer(mixture.scales, 0, index)[0]
        for i in range(min(start + PAIR_GROUP_SIZE, n_kernels)):
            mean = get_element_pointer(mixture.means, 0, i)[0]
            scale = get_element_pointer(mixture.scales, 0, i)[0]
            # Pairs within the group occur twice.
            factor = 1.0 if i < start else 0.5
            for k in range(PAIR_GROUP_SIZE):
                row[k] = factor * compute_pair_distance(means[k], scales[k], mean, scale)
            row += PAIR_GROUP_SIZE
    return table


cdef void sum_tabulated_pairs(Tile* tile, const double* table, double* out) noexcept nogil:
    """Write E|Y - Y'| / 2 from the table of `tabulate_pair_distances`."""
    cdef Lanes[PAIR_GROUP_SIZE] sums
    cdef const double* weight
    cdef Py_ssize_t start, i, k, t
    fill_lanes(out, 0.0)
    for start from 0 <= start < tile.n_kernels by PAIR_GROUP_SIZE:
        for k in range(PAIR_GROUP_SIZE):
            fill_lanes(sums[k], 0.0)
        for i in range(min(start + PAIR_GROUP_SIZE, tile.n_kernels)):
            weight = &tile.kernels[i].weight[0]
            for t in range(LANES):
                for k in range(PAIR_GROUP_SIZE):
                    sums[k][t] += table[k] * weight[t]
            table += PAIR_GROUP_SIZE
        for k in range(min(<Py_ssize_t>PAIR_GROUP_SIZE, tile.n_kernels - start)):
            for t in range(LANES):
                out[t] += tile.kernels[start + k].weight[t] * sums[k][t]


cdef void sum_pair_distances(Tile* tile, double* out) noexcept nogil:
    """Write E|Y - Y'| / 2 for independent samples Y and Y' from each mixture."""
    cdef Lanes sums
    cdef Kernel* kernel
    cdef Kernel* other
    cdef Py_ssize_t i, k, t
    fill_lanes(out, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            sums[t] = 0.5641895835477563 * kernel.weight[t] * kernel.scale[t]  # 1 / sqrt(pi)
        for i in range(k):
            other = &tile.kernels[i]
            for t in range(LANES):
                sums[t] += compute_pair_distance(
                    kernel.mean[t], kernel.scale[t], other.mean[t], other.scale[t],
                ) * other.weight[t]
        for t in range(LANES):
            out[t] += kernel.weight[t] * sums[t]


cdef void evaluate_gaussian_crps(
    Tile* tile, const MixtureView* mixture, const double* pair_distances, MatrixView y,
    MatrixView out,
) noexcept nogil:
    """`pair_distances` is the table of `tabulate_pair_distances`, or NULL."""
    cdef Lanes points, half_mean_difference, result
    cdef Kernel* kernel
    cdef Py_ssize_t start, j, k, t
    for start from 0 <= start < out.shape[0] by LANES:
        load_tile(tile, mixture, start)
        if start == 0 or not is_single_mixture(mixture):
            if tile.n_kernels >= MIN_TREE_KERNELS:
                fill_lanes(half_mean_difference, 0.0)
            elif pair_distances == NULL:
                sum_pair_distances(tile, half_mean_difference)
            else:
                sum_tabulated_pairs(tile, pair_distances, half_mean_difference)
        for j in range(out.shape[1]):
            read_lanes(y, start, j, points)
            for t in range(LANES):
                result[t] = -half_mean_difference[t]
            for k in range(tile.n_kernels):
                kernel = &tile.kernels[k]
                for t in range(LANES):
                    result[t] += (
                        folded_normal_mean(points[t] - kernel.mean[t], kernel.scale[t])
                        * kernel.weight[t]
                    )
            write_lanes(result, out, start, j)


def compute_gaussian_crps(
    Table weights, Table means, Table scales, double period, Table y, double[:, :] out,
):
    """Write E|Y - y| - E|Y - Y'| / 2 to `out`, in closed form. `period` must be 0.

    With `MIN_INDEXED_KERNELS` kernels or more, the second term is omitted.
    """
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef Tile tile = allocate_tile(weights.shape[1], period)
    cdef double* pair_distances = NULL
    try:
        with nogil:
            if has_shared_kernels(&mixture) and tile.n_kernels < MIN_TREE_KERNELS:
                pair_distances = tabulate_pair_distances(&mixture)
            evaluate_gaussian_crps(&tile, &mixture, pair_distances, as_view(y), as_view(out))
    finally:
        free_buffer(pair_distances)
        free_buffer(tile.kernels)


cdef void integrate_half_mean_difference(Tile* tile, bint is_single, double* out) noexcept nogil:
    """Write E|Y - Y'| / 2, the integral of F (1 - F). If `is_single`, all lanes are one mixture."""
    cdef Lanes radius, width, y, cdf, weights
    cdef Py_ssize_t i, node, t
    fill_lanes(radius, ENTROPY_RADIUS)
    cdef Range domain = tile.compute_range(tile, radius)
    fill_lanes(out, 0.0)
    while True:
        tile.compute_step(tile, domain.low, ENTROPY_PANEL_WIDTH, width)
        if not clip_panel_widths(domain.low, domain.high, width):
            break
        for i in range(1 if is_single else QUADRATURE_ORDER):
            for t in range(LANES):
                node = min(t, QUADRATURE_ORDER - 1) if is_single else i
                y[t] = domain.low[t] + width[t] * QUADRATURE_NODES[node]
                weights[t] = width[t] * QUADRATURE_WEIGHTS[node]
            compute_tail(tile, y, 1.0, cdf)
            for t in range(LANES):
                out[t] += weights[t] * cdf[t] * (1.0 - cdf[t])
        for t in range(LANES):
            domain.low[t] += width[t]
    if is_single:
        fill_lanes(out, sum_array(out, QUADRATURE_ORDER))


def integrate_pair_distances(
    Table weights, Table means, Table scales, double period, double[:, :] out,
):
    """Write E|Y - Y'| / 2 to `out`, of shape (n, 1), without visiting every pair of Gaussians."""
    cdef MixtureView mixture = view_mixture(weights, means, scales)
    cdef MatrixView out_view = as_view(out)
    cdef KernelTree tree
    tree.tile = allocate_tile(weights.shape[1], period)
    cdef Tile* tile = &tree.tile
    cdef Moments moments
    cdef Lanes result
    cdef Py_ssize_t start
    try:
        with nogil:
            allocate_tree(&tree)
            for start from 0 <= start < out.shape[0] by LANES:
                load_tile(tile, &mixture, start)
                moments = tile.compute_moments(tile)
                tile.subtract_origin(tile, moments.mean)
                build_tree(&tree, NEGLIGIBLE_RADIUS)
                integrate_half_mean_difference(tile, is_single_mixture(&mixture), result)
                restore_means(tile, mixture.means, start)
                write_lanes(result, out_view, start, 0)
    finally:
        free_tree(&tree)
