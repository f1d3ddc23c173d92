"""Construction of tiles, and loading of mixture parameters into them."""

from mixture1d.circular_family cimport set_circular_family
from mixture1d.gaussian_family cimport set_gaussian_family
from mixture1d.lanes cimport LANES, Kernel, Table, Tile, fill_lanes, read_lanes
from simd.inlining cimport noinline_void
from simd.matrix_view cimport MatrixView, as_view
from simd.memory cimport allocate_buffer


cdef struct MixtureView:
    # Each has shape (n_rows, n_kernels), or (1, n_kernels) if all rows share it.
    MatrixView weights
    MatrixView means
    MatrixView scales


cdef inline MixtureView view_mixture(Table weights, Table means, Table scales) noexcept nogil:
    cdef MixtureView mixture
    mixture.weights = as_view(weights)
    mixture.means = as_view(means)
    mixture.scales = as_view(scales)
    return mixture


cdef inline bint has_shared_kernels(const MixtureView* mixture) noexcept nogil:
    """Return whether all rows have the same means and scales."""
    return mixture.means.shape[0] == 1 and mixture.scales.shape[0] == 1


cdef inline bint is_single_mixture(const MixtureView* mixture) noexcept nogil:
    """Return whether all rows have the same weights, means and scales."""
    return mixture.weights.shape[0] == 1 and has_shared_kernels(mixture)


cdef inline Tile make_tile(Kernel* kernels, Py_ssize_t n_kernels, double period) noexcept nogil:
    """Return a tile of Gaussian kernels if `period` is 0, else of circular normal kernels.

    This function is small enough to be inlined early, so a module that always passes a literal 0
    does not compile the circular family.
    """
    cdef Tile tile
    tile.kernels, tile.n_kernels, tile.period, tile.series = kernels, n_kernels, period, NULL
    if period:
        set_circular_family(&tile)
    else:
        set_gaussian_family(&tile)
    return tile


cdef inline Tile allocate_tile(Py_ssize_t n_kernels, double period) except * nogil:
    """Return a tile that owns its kernels. The caller must call `free_buffer(tile.kernels)`."""
    return make_tile(<Kernel*>allocate_buffer(n_kernels * sizeof(Kernel)), n_kernels, period)


cdef inline void update_scale_terms(Tile* tile) noexcept nogil:
    """Set each kernel's inverse_scale and max_density from its scale."""
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        for t in range(LANES):
            tile.kernels[k].inverse_scale[t] = 1.0 / tile.kernels[k].scale[t]
    tile.set_max_densities(tile)


cdef inline void load_kernels(
    Tile* tile, MatrixView means, MatrixView scales, Py_ssize_t start,
) noexcept nogil:
    """Load LANES rows from `start`. A matrix with one row is loaded only if `start` is 0."""
    cdef Py_ssize_t k
    if start == 0 or means.shape[0] > 1:
        for k in range(tile.n_kernels):
            read_lanes(means, start, k, tile.kernels[k].mean)
    if start == 0 or scales.shape[0] > 1:
        for k in range(tile.n_kernels):
            read_lanes(scales, start, k, tile.kernels[k].scale)
        update_scale_terms(tile)


cdef inline noinline_void load_tile(
    Tile* tile, const MixtureView* mixture, Py_ssize_t start,
) noexcept nogil:
    """Load the weights, means and scales of LANES rows from `start`, as in `load_kernels`."""
    cdef MatrixView weights = mixture.weights
    cdef Py_ssize_t k
    if start == 0 or weights.shape[0] > 1:
        for k in range(tile.n_kernels):
            read_lanes(weights, start, k, tile.kernels[k].weight)
    load_kernels(tile, mixture.means, mixture.scales, start)


cdef inline void load_single_mixture(
    Tile* tile, const double* weights, const double* means, const double* scales,
) noexcept nogil:
    """Load one mixture into every lane, from contiguous arrays of length `tile.n_kernels`."""
    cdef Py_ssize_t k
    for k in range(tile.n_kernels):
        fill_lanes(tile.kernels[k].weight, weights[k])
        fill_lanes(tile.kernels[k].mean, means[k])
        fill_lanes(tile.kernels[k].scale, scales[k])
    update_scale_terms(tile)
