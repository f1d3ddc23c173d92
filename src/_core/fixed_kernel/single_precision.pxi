"""The loss and its derivatives in single precision, on a product grid of kernels.

They serve the search, which only ranks designs. `derivatives.pxi` defines the notation. A block
has these float32 arrays, for a grid of M = K1 K2 kernels:

basis : (R, n)
first, second : (K1, n) and (K2, n), so that phi[i K2 + j] = first[i] second[j] + background
background, sample_weight : (n,)

The table of phi is never formed. Each sample's largest phi must be about 1, and its background
large enough that a product with exp(-60) is a normal number.
"""

from simd.precision cimport real_exp_negative, real_log
from simd.products cimport add_outer_products


cdef struct FactoredTile:
    const float* basis
    const float* first
    const float* second
    const float* background
    const float* sample_weight
    Py_ssize_t n_basis, n_first, n_second
    # The samples in the block, which is the pitch of its arrays, and those of the current tile.
    Py_ssize_t pitch, start, n
    # For each sample of the tile, the sums over kernels of exp(z) and of exp(z) phi.
    float sums[TILE]
    float density_sums[TILE]


cdef int initialize_factored_tile(FactoredTile* tile, block) except -1:
    """Set up `tile` before the first tile. The caller must keep `block` alive."""
    cdef const float[:, ::1] basis = block.basis, first = block.first, second = block.second
    cdef const float[::1] background = block.background, sample_weight = block.sample_weight
    tile.basis, tile.first, tile.second = &basis[0, 0], &first[0, 0], &second[0, 0]
    tile.background, tile.sample_weight = &background[0], &sample_weight[0]
    tile.n_basis, tile.n_first, tile.n_second = basis.shape[0], first.shape[0], second.shape[0]
    tile.pitch, tile.start, tile.n = basis.shape[1], 0, 0
    return 0


cdef inline bint advance_factored_tile(FactoredTile* tile) noexcept nogil:
    """Move to the next tile, and return whether it has any sample."""
    tile.start += tile.n
    tile.n = min(<Py_ssize_t>TILE, tile.pitch - tile.start)
    return tile.n > 0


cdef double exponentiate_factored_logits(FactoredTile* tile, float* logits) noexcept nogil:
    """Replace z by exp(z - max z), set the tile's two sums, and return its loss."""
    cdef float maxima[TILE]
    cdef float sums[TILE]
    cdef float density_sums[TILE]
    cdef Py_ssize_t i, j, t, n = tile.n
    cdef const float* first
    cdef const float* second
    cdef float* row = logits
    for t in range(n):
        maxima[t], sums[t], density_sums[t] = logits[t], 0, 0
    for i in range(tile.n_first * tile.n_second):
        for t in range(n):
            maxima[t] = row[t] if row[t] > maxima[t] else maxima[t]
        row += PITCH
    for i in range(tile.n_first):
        first = tile.first + i * tile.pitch + tile.start
        for j in range(tile.n_second):
            second = tile.second + j * tile.pitch + tile.start
            for t in range(n):
                logits[t] = real_exp_negative(logits[t] - maxima[t])
                sums[t] += logits[t]
                density_sums[t] += logits[t] * (first[t] * second[t])
            logits += PITCH
    for t in range(n):
        tile.sums[t] = sums[t]
        tile.density_sums[t] = density_sums[t] + tile.background[tile.start + t] * sums[t]
        maxima[t] = tile.sample_weight[tile.start + t] * real_log(sums[t] / tile.density_sums[t])
        # `real_log` does not propagate NaN.
        maxima[t] += 0 * sums[t]
    return sum_array(&maxima[0], n)


cdef void scale_exponentials(
    const FactoredTile* tile, const float* exponentials, float mixing_factor,
    float posterior_factor, bint is_weighted, float* out,
) noexcept nogil:
    """Write mixing_factor eta + posterior_factor pi, times the sample weight if `is_weighted`."""
    cdef float constants[TILE]
    cdef float scales[TILE]
    cdef float weight
    cdef Py_ssize_t i, j, t, n = tile.n
    cdef const float* first
    cdef const float* second
    for t in range(n):
        weight = tile.sample_weight[tile.start + t] if is_weighted else 1
        scales[t] = weight * posterior_factor / tile.density_sums[t]
        constants[t] = (
            weight * mixing_factor / tile.sums[t] + scales[t] * tile.background[tile.start + t])
    for i in range(tile.n_first):
        first = tile.first + i * tile.pitch + tile.start
        for j in range(tile.n_second):
            second = tile.second + j * tile.pitch + tile.start
            for t in range(n):
                out[t] = exponentials[t] * (constants[t] + scales[t] * (first[t] * second[t]))
            exponentials += PITCH
            out += PITCH


def compute_factored_gradient(const float[:, ::1] weights, block, const float[:, ::1] kernel_basis):
    """Return the loss and its gradient, for logits = kernel_basis @ weights @ basis.

    `kernel_basis` is (M, Q), or None for the identity.
    """
    cdef FactoredTile tile
    initialize_factored_tile(&tile, block)
    cdef Py_ssize_t m = tile.n_first * tile.n_second, q = weights.shape[0], r = tile.n_basis
    gradient = np.zeros((q, r), np.float32)
    cdef float[:, ::1] out = gradient
    cdef float[::1] buffer = np.empty((m + q) * PITCH + ALIGNMENT_PADDING, np.float32)
    cdef float* logits = <float*>align_pointer(&buffer[0])
    cdef const float* vectors = NULL
    if kernel_basis is not None:
        vectors = &kernel_basis[0, 0]
    cdef float* outputs = logits + m * PITCH if vectors else logits
    cdef const float* basis
    cdef double loss = 0.0
    with nogil:
        while advance_factored_tile(&tile):
            basis = tile.basis + tile.start
            multiply_tile(q, tile.n, r, &weights[0, 0], r, 1, basis, tile.pitch, outputs, PITCH)
            if vectors:
                multiply_tile(m, tile.n, q, vectors, q, 1, outputs, PITCH, logits, PITCH)
            loss += exponentiate_factored_logits(&tile, logits)
            scale_exponentials(&tile, logits, 1, -1, True, logits)
            if vectors:
                multiply_tile(q, tile.n, m, vectors, 1, q, logits, PITCH, outputs, PITCH)
            add_outer_products(q, r, tile.n, outputs, PITCH, basis, tile.pitch, &out[0, 0])
    return loss, gradient


def add_factored_hessian(
    const float[:, ::1] weights, block, float[:, ::1] packed, const float[:, ::1] kernel_basis=None,
    const float[:, ::1] kernel_basis_products=None, float[:, ::1] diagonal=None,
):
    """Like `add_packed_hessian`, with (M, R) `weights`."""
    cdef FactoredTile tile
    initialize_factored_tile(&tile, block)
    cdef Py_ssize_t m = weights.shape[0], r = tile.n_basis
    cdef HessianSums sums = make_hessian_sums(
        m, r, packed, kernel_basis, kernel_basis_products, diagonal)
    cdef float[::1] buffer = np.empty(
        count_scratch_rows(&sums) * PITCH + ALIGNMENT_PADDING, np.float32)
    cdef float* eta = <float*>align_pointer(&buffer[0])
    cdef float* pi = eta + m * PITCH
    cdef float* psi = pi + m * PITCH
    with nogil:
        while advance_factored_tile(&tile):
            multiply_tile(m, tile.n, r, &weights[0, 0], r, 1, tile.basis + tile.start, tile.pitch,
                          eta, PITCH)
            exponentiate_factored_logits(&tile, eta)
            scale_exponentials(&tile, eta, 0, 1, False, pi)
            scale_exponentials(&tile, eta, 1, 0, False, eta)
            convert_precision(eta, PITCH, 2 * m, tile.n, eta)
            convert_precision(tile.basis + tile.start, tile.pitch, r, tile.n, psi)
            convert_precision(tile.sample_weight + tile.start, 0, 1, tile.n, psi + r * PITCH)
            add_tile_hessian(&sums, tile.n, eta)
