"""The loss of the fixed-kernel network and its derivatives (eqs. 8 to 11).

For M kernels, R basis functions and n samples, every routine takes

weights : (M, R), so that the logits z are weights @ basis
basis : (R, n), the basis functions psi
densities : (M, n), the kernel densities phi at each sample's target
sample_weight : (n,)

eta denotes the mixing coefficients, softmax(z), and pi the posteriors. The `c_` functions are
public: see `cython_special.pxd`.
"""

import numpy as np

from cython cimport floating
from fixed_kernel.triangles cimport (
    add_kronecker_products,
    get_packed_index,
    get_packed_size,
    pack_outer_products,
    unpack_kronecker,
)
from libc.math cimport INFINITY, NAN, fabs
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset
from simd.precision cimport real_abs
from simd.products cimport (
    accumulate_outer_products,
    get_partial_sum_size,
    multiply_tile,
    reduce_partial_sums,
)
from simd.tiles cimport (
    ALIGNMENT_PADDING,
    PITCH,
    TILE,
    Block,
    align_pointer,
    exponentiate_columns,
    gemm,
    get_row_pitch,
    sum_array,
)
from simd.vecmath cimport exp_negative, exp_unchecked, log, maximum, to_bits

# Logits up to this magnitude are exponentiated without subtracting their maximum.
cdef const double MAX_ABS_UNSHIFTED_LOGIT = 150.0
# A sample whose sum of exp(z) phi is below this is recomputed in log space, to avoid underflow.
cdef const double MIN_DENSITY_SUM = 1e-200
# The Hessian multiplies four factors. Smaller ones are set to zero, because subnormals are slow.
cdef const double MIN_DOUBLE_FACTOR = 1e-70
cdef const double MIN_FLOAT_FACTOR = 1e-9


# The current tile of samples. `advance_tile` moves it along the arrays.
cdef struct SampleTile:
    const double* weights
    const double* basis
    const double* densities
    const double* sample_weight  # UNIT_WEIGHTS if the samples are unweighted
    Py_ssize_t basis_pitch, density_pitch, n_kernels, n_basis
    Py_ssize_t n  # samples in this tile
    Py_ssize_t n_remaining  # samples in this tile and all later ones


cdef double UNIT_WEIGHTS[TILE]
for column in range(TILE):
    UNIT_WEIGHTS[column] = 1.0


cdef SampleTile make_first_tile(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_basis, const double* weights,
    const double* basis, const double* densities, const double* sample_weight,
) noexcept nogil:
    cdef SampleTile tile
    tile.weights, tile.basis, tile.densities = weights, basis, densities
    tile.sample_weight = sample_weight if sample_weight else <const double*>UNIT_WEIGHTS
    tile.n_kernels, tile.n_basis = n_kernels, n_basis
    tile.basis_pitch = tile.density_pitch = tile.n_remaining = n
    tile.n = min(<Py_ssize_t>TILE, n)
    return tile


cdef int initialize_tile(
    SampleTile* tile, const double[:, ::1] weights, Block basis, Block densities,
    const double[::1] sample_weight,
) except -1:
    tile[0] = make_first_tile(basis.shape[1], weights.shape[0], weights.shape[1], &weights[0, 0],
                              &basis[0, 0], &densities[0, 0], &sample_weight[0])
    tile.basis_pitch, tile.density_pitch = get_row_pitch(basis), get_row_pitch(densities)
    return 0


cdef inline void advance_tile(SampleTile* tile) noexcept nogil:
    tile.basis += tile.n
    tile.densities += tile.n
    if tile.sample_weight != UNIT_WEIGHTS:
        tile.sample_weight += tile.n
    tile.n_remaining -= tile.n
    tile.n = min(<Py_ssize_t>TILE, tile.n_remaining)


cdef const double* subtract_last_row(
    const SampleTile* tile, const double* weights, double* out,
) noexcept nogil:
    """Write and return weights - weights[-1], whose last logit is zero and needs no computation.

    The softmax is invariant to a shift of all logits.
    """
    cdef const double* last_row = weights + (tile.n_kernels - 1) * tile.n_basis
    cdef Py_ssize_t i, r
    for i in range(tile.n_kernels):
        for r in range(tile.n_basis):
            out[i * tile.n_basis + r] = weights[i * tile.n_basis + r] - last_row[r]
    return out


cdef inline void compute_logits(
    const SampleTile* tile, const double* weights, double* logits,
) noexcept nogil:
    """Write the logits, given `weights` from `subtract_last_row`."""
    multiply_tile(tile.n_kernels - 1, tile.n, tile.n_basis, weights, tile.n_basis, 1, tile.basis,
                  tile.basis_pitch, logits, PITCH)
    memset(logits + (tile.n_kernels - 1) * PITCH, 0, 8 * tile.n)


cdef inline void accumulate_gradient(
    const SampleTile* tile, const double* deltas, double* partial_sums,
) noexcept nogil:
    """Add deltas @ basis^T to `partial_sums`, for all kernels but the last."""
    accumulate_outer_products(tile.n_kernels - 1, tile.n_basis, tile.n, deltas, PITCH, tile.basis,
                              tile.basis_pitch, partial_sums)


cdef void reduce_gradient(
    const SampleTile* tile, const double* partial_sums, double* out,
) noexcept nogil:
    """Write the (M, R) gradient, given the `partial_sums` of `accumulate_gradient`."""
    cdef double* last_row = out + (tile.n_kernels - 1) * tile.n_basis
    cdef Py_ssize_t i, r
    reduce_partial_sums(partial_sums, tile.n_kernels * tile.n_basis, out)
    # Each sample's deltas sum to zero, so the last row is minus the sum of the others.
    for i in range(tile.n_kernels - 1):
        for r in range(tile.n_basis):
            last_row[r] -= out[i * tile.n_basis + r]


cdef double recompute_in_log_space(
    const SampleTile* tile, Py_ssize_t t, double* posteriors,
) noexcept nogil:
    """Write pi for sample t, all of whose eta phi underflow, and return log sum exp(z) phi."""
    cdef double max_term = -INFINITY, term_sum = 0.0, term
    cdef Py_ssize_t i, r
    for i in range(tile.n_kernels):
        term = log(tile.densities[i * tile.density_pitch + t])
        for r in range(tile.n_basis):
            term += tile.weights[i * tile.n_basis + r] * tile.basis[r * tile.basis_pitch + t]
        posteriors[i * PITCH + t] = term
        max_term = maximum(term, max_term)
    for i in range(tile.n_kernels):
        term_sum += exp_negative(posteriors[i * PITCH + t] - max_term)
    for i in range(tile.n_kernels):
        posteriors[i * PITCH + t] = exp_negative(posteriors[i * PITCH + t] - max_term) / term_sum
    return max_term + log(term_sum)


cdef inline bint exponentiate_logits(
    const SampleTile* tile, double* logits, double* sums, double* density_sums,
) noexcept nogil:
    """Replace z by exp(z), and write the sums over kernels of exp(z) and of exp(z) phi.

    Return False if any |z| exceeds MAX_ABS_UNSHIFTED_LOGIT or any phi is negative.
    """
    cdef Py_ssize_t i, t, n = tile.n
    cdef uint64_t sign_bits = 0
    cdef double* row = logits + (tile.n_kernels - 1) * PITCH
    cdef const double* phi = tile.densities + (tile.n_kernels - 1) * tile.density_pitch
    for t in range(n):
        sign_bits |= to_bits(phi[t])
        row[t] = sums[t] = 1.0
        density_sums[t] = phi[t]
    for i in range(tile.n_kernels - 1):
        row, phi = logits + i * PITCH, tile.densities + i * tile.density_pitch
        for t in range(n):
            sign_bits |= to_bits(MAX_ABS_UNSHIFTED_LOGIT - fabs(row[t])) | to_bits(phi[t])
            row[t] = exp_unchecked(row[t])
            sums[t] += row[t]
            density_sums[t] += row[t] * phi[t]
    return not sign_bits >> 63


cdef inline double evaluate_tile(
    const SampleTile* tile, double* mixing, double* posteriors, bint deltas_only,
) noexcept nogil:
    """Write eta (eq. 4) to `mixing` and pi (eq. 10) to `posteriors`, and return the loss (eq. 8).

    If `deltas_only` is true, write sample_weight (eta - pi) to `mixing` instead, and use
    `posteriors` as a scratch buffer.
    """
    cdef double shifts[TILE]
    cdef double sums[TILE]
    cdef double density_sums[TILE]
    cdef double losses[TILE]
    cdef double eta_scale[TILE]
    cdef double pi_scale[TILE]
    cdef Py_ssize_t i, t, n = tile.n, n_underflows = 0
    cdef double* eta
    cdef double* pi
    cdef const double* phi
    compute_logits(tile, tile.weights, mixing)
    # Logits are nearly always small enough to need no shift, which saves a pass and two clamps.
    for t in range(n):
        shifts[t] = 0.0
    if not exponentiate_logits(tile, mixing, sums, density_sums):
        compute_logits(tile, tile.weights, mixing)
        exponentiate_columns(mixing, PITCH, tile.n_kernels, n, shifts, sums)
        for t in range(n):
            density_sums[t] = 0.0
        for i in range(tile.n_kernels):
            eta, phi = mixing + i * PITCH, tile.densities + i * tile.density_pitch
            for t in range(n):
                density_sums[t] += eta[t] * phi[t] if phi[t] >= 0.0 else NAN
    for t in range(n):
        eta_scale[t] = (tile.sample_weight[t] if deltas_only else 1.0) / sums[t]
        pi_scale[t] = (tile.sample_weight[t] if deltas_only else 1.0) / maximum(
            MIN_DENSITY_SUM, density_sums[t])
        losses[t] = -tile.sample_weight[t] * log(density_sums[t] / sums[t])
        n_underflows += density_sums[t] < MIN_DENSITY_SUM
        pi_scale[t] = 0.0 if density_sums[t] < MIN_DENSITY_SUM else pi_scale[t]
    for i in range(tile.n_kernels):
        eta, pi = mixing + i * PITCH, posteriors + i * PITCH
        phi = tile.densities + i * tile.density_pitch
        if deltas_only:
            for t in range(n):
                eta[t] *= eta_scale[t] - phi[t] * pi_scale[t]
        else:
            for t in range(n):
                pi[t] = eta[t] * phi[t] * pi_scale[t]
                eta[t] *= eta_scale[t]
    if n_underflows:
        for t in range(n):
            if density_sums[t] < MIN_DENSITY_SUM:
                losses[t] = tile.sample_weight[t] * (
                    shifts[t] + log(sums[t]) - recompute_in_log_space(tile, t, posteriors))
                if deltas_only:
                    for i in range(tile.n_kernels):
                        mixing[i * PITCH + t] -= tile.sample_weight[t] * posteriors[i * PITCH + t]
    return sum_array(losses, n)


cdef bint write_loss_and_gradient(SampleTile tile, double* loss, double* gradient) noexcept nogil:
    """Write the loss and its (M, R) gradient. Return False if allocation fails."""
    cdef Py_ssize_t tile_size = tile.n_kernels * PITCH, n_weights = tile.n_kernels * tile.n_basis
    cdef Py_ssize_t n_sums = get_partial_sum_size(n_weights, 8)
    cdef void* buffer = malloc(8 * (2 * tile_size + n_sums + n_weights + ALIGNMENT_PADDING))
    if not buffer:
        return False
    cdef double* deltas = <double*>align_pointer(buffer)
    cdef double* posteriors = deltas + tile_size
    cdef double* partial_sums = posteriors + tile_size
    cdef double* shifted_weights = partial_sums + n_sums
    memset(partial_sums, 0, 8 * n_sums)
    tile.weights, loss[0] = subtract_last_row(&tile, tile.weights, shifted_weights), 0.0
    while tile.n:
        loss[0] += evaluate_tile(&tile, deltas, posteriors, True)
        accumulate_gradient(&tile, deltas, partial_sums)
        advance_tile(&tile)
    reduce_gradient(&tile, partial_sums, gradient)
    free(buffer)
    return True


cdef bint write_hessian_product(
    SampleTile tile, const double* direction, double* product,
) noexcept nogil:
    """Write the Hessian times the (M, R) `direction`. Return False if allocation fails."""
    cdef Py_ssize_t tile_size = tile.n_kernels * PITCH, n_weights = tile.n_kernels * tile.n_basis
    cdef Py_ssize_t n_sums = get_partial_sum_size(n_weights, 8), i, t
    cdef void* buffer = malloc(8 * (3 * tile_size + n_sums + 2 * n_weights + ALIGNMENT_PADDING))
    if not buffer:
        return False
    cdef double* mixing = <double*>align_pointer(buffer)
    cdef double* posteriors = mixing + tile_size
    cdef double* logit_changes = posteriors + tile_size
    cdef double* partial_sums = logit_changes + tile_size
    cdef double* shifted_weights = partial_sums + n_sums
    cdef double* shifted_direction = shifted_weights + n_weights
    cdef double prior_mean[TILE]
    cdef double posterior_mean[TILE]
    cdef double* eta
    cdef double* pi
    cdef double* dz
    memset(partial_sums, 0, 8 * n_sums)
    tile.weights = subtract_last_row(&tile, tile.weights, shifted_weights)
    direction = subtract_last_row(&tile, direction, shifted_direction)
    while tile.n:
        evaluate_tile(&tile, mixing, posteriors, False)
        compute_logits(&tile, direction, logit_changes)
        for t in range(tile.n):
            prior_mean[t] = posterior_mean[t] = 0.0
        for i in range(tile.n_kernels):
            eta, pi, dz = mixing + i * PITCH, posteriors + i * PITCH, logit_changes + i * PITCH
            for t in range(tile.n):
                prior_mean[t] += eta[t] * dz[t]
                posterior_mean[t] += pi[t] * dz[t]
        for i in range(tile.n_kernels):
            eta, pi, dz = mixing + i * PITCH, posteriors + i * PITCH, logit_changes + i * PITCH
            for t in range(tile.n):
                dz[t] = tile.sample_weight[t] * (
                    eta[t] * (dz[t] - prior_mean[t]) - pi[t] * (dz[t] - posterior_mean[t]))
        accumulate_gradient(&tile, logit_changes, partial_sums)
        advance_tile(&tile)
    reduce_gradient(&tile, partial_sums, product)
    free(buffer)
    return True


ctypedef fused Source:
    float
    double


cdef inline void convert_precision(
    const Source* source, Py_ssize_t row_pitch, Py_ssize_t n_rows, Py_ssize_t n, floating* out,
) noexcept nogil:
    """Copy a tile to the precision of `out`, zeroing values whose products would be subnormal."""
    cdef Py_ssize_t i, t
    cdef Source value, threshold = MIN_DOUBLE_FACTOR if floating is double else MIN_FLOAT_FACTOR
    for i in range(n_rows):
        for t in range(n):
            value = source[i * row_pitch + t]
            out[i * PITCH + t] = <floating>(<Source>0 if real_abs(value) < threshold else value)


# The arguments of `add_packed_hessian`, all in one precision. Those that are absent are NULL.
cdef struct HessianSums:
    Py_ssize_t n_kernels, n_outputs, n_basis
    void* packed
    const void* kernel_basis
    const void* kernel_basis_products
    void* diagonal


cdef HessianSums make_hessian_sums(
    Py_ssize_t n_kernels, Py_ssize_t n_basis, floating[:, ::1] packed,
    const floating[:, ::1] kernel_basis, const floating[:, ::1] kernel_basis_products,
    floating[:, ::1] diagonal,
):
    cdef HessianSums sums = HessianSums(
        n_kernels, n_kernels, n_basis, &packed[0, 0], NULL, NULL, NULL)
    if kernel_basis is not None:
        sums.n_outputs, sums.kernel_basis = kernel_basis.shape[1], &kernel_basis[0, 0]
    if kernel_basis_products is not None:
        sums.kernel_basis_products = &kernel_basis_products[0, 0]
    if diagonal is not None:
        sums.diagonal = &diagonal[0, 0]
    return sums


cdef inline Py_ssize_t count_scratch_rows(const HessianSums* sums) noexcept nogil:
    return (2 * sums.n_kernels + sums.n_basis + 1 + 2 * sums.n_outputs
            + get_packed_size(sums.n_outputs) + get_packed_size(sums.n_basis))


cdef void add_tile_hessian(const HessianSums* sums, Py_ssize_t n, floating* scratch) noexcept nogil:
    """Add the terms of n samples. The rows of `scratch` start with eta, pi, psi and the weights."""
    cdef Py_ssize_t m = sums.n_kernels, q = sums.n_outputs, r = sums.n_basis, i, j, t
    cdef const floating* kernel_basis = <const floating*>sums.kernel_basis
    cdef floating* eta = scratch
    cdef floating* pi = eta + m * PITCH
    cdef floating* psi = pi + m * PITCH
    cdef floating* sample_weight = psi + r * PITCH
    # Without a kernel basis, these two alias eta and pi.
    cdef floating* projected_eta = sample_weight + PITCH if kernel_basis else eta
    cdef floating* projected_pi = projected_eta + q * PITCH
    cdef floating* curvature = sample_weight + (1 + 2 * q) * PITCH
    cdef floating* psi_products = curvature + get_packed_size(q) * PITCH
    cdef floating* row = curvature
    if kernel_basis:
        multiply_tile(q, n, m, kernel_basis, 1, q, eta, PITCH, projected_eta, PITCH)
        multiply_tile(q, n, m, kernel_basis, 1, q, pi, PITCH, projected_pi, PITCH)
    for i in range(q):
        for j in range(i, q):
            for t in range(n):
                row[t] = sample_weight[t] * (
                    projected_pi[i * PITCH + t] * projected_pi[j * PITCH + t]
                    - projected_eta[i * PITCH + t] * projected_eta[j * PITCH + t])
            row += PITCH
    for i in range(m):
        for t in range(n):
            eta[i * PITCH + t] = sample_weight[t] * (eta[i * PITCH + t] - pi[i * PITCH + t])
    pack_outer_products(psi, PITCH, r, n, psi_products)
    if sums.diagonal:
        add_kronecker_products(eta, m, psi_products, r, n, <floating*>sums.diagonal)
    elif kernel_basis:
        gemm(c'N', c'N', get_packed_size(q), n, m, <const floating*>sums.kernel_basis_products, m,
             eta, PITCH, <floating>1, curvature, PITCH)
    else:
        for i in range(m):
            row = curvature + get_packed_index(i, i, m) * PITCH
            for t in range(n):
                row[t] += eta[i * PITCH + t]
    add_kronecker_products(curvature, get_packed_size(q), psi_products, r, n,
                           <floating*>sums.packed)


cdef bint accumulate_hessian(
    SampleTile tile, const HessianSums* sums, floating* packed,
) noexcept nogil:
    """Implement `add_packed_hessian`, in the precision of `packed`. Return False without memory."""
    cdef Py_ssize_t m = tile.n_kernels, r = tile.n_basis, n_rows = count_scratch_rows(sums)
    cdef void* buffer = malloc(8 * (2 * m * PITCH + m * r + ALIGNMENT_PADDING)
                               + sizeof(floating) * n_rows * PITCH)
    if not buffer:
        return False
    cdef double* probabilities = <double*>align_pointer(buffer)
    cdef floating* scratch = <floating*>(probabilities + 2 * m * PITCH)
    cdef floating* psi = scratch + 2 * m * PITCH
    tile.weights = subtract_last_row(&tile, tile.weights, <double*>(scratch + n_rows * PITCH))
    while tile.n:
        evaluate_tile(&tile, probabilities, probabilities + m * PITCH, False)
        convert_precision(probabilities, PITCH, 2 * m, tile.n, scratch)
        convert_precision(tile.basis, tile.basis_pitch, r, tile.n, psi)
        convert_precision(tile.sample_weight, 0, 1, tile.n, psi + r * PITCH)
        add_tile_hessian(sums, tile.n, scratch)
        advance_tile(&tile)
    free(buffer)
    return True


cdef api bint c_loss_and_gradient(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_basis, const double* weights,
    const double* basis, const double* densities, const double* sample_weight, double* loss,
    double* gradient,
) noexcept nogil:
    cdef SampleTile tile = make_first_tile(
        n, n_kernels, n_basis, weights, basis, densities, sample_weight)
    return write_loss_and_gradient(tile, loss, gradient)


cdef api bint c_hessian_product(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_basis, const double* weights,
    const double* basis, const double* densities, const double* direction,
    const double* sample_weight, double* out,
) noexcept nogil:
    cdef SampleTile tile = make_first_tile(
        n, n_kernels, n_basis, weights, basis, densities, sample_weight)
    return write_hessian_product(tile, direction, out)


cdef api bint c_block_hessian(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_basis, const double* weights,
    const double* basis, const double* densities, const double* sample_weight, double* out,
) noexcept nogil:
    cdef SampleTile tile = make_first_tile(
        n, n_kernels, n_basis, weights, basis, densities, sample_weight)
    cdef double* packed = <double*>calloc(get_packed_size(n_kernels) * get_packed_size(n_basis), 8)
    if not packed:
        return False
    cdef HessianSums sums = HessianSums(n_kernels, n_kernels, n_basis, packed, NULL, NULL, NULL)
    cdef bint succeeded = accumulate_hessian(tile, &sums, packed)
    if succeeded:
        unpack_kronecker(packed, n_kernels, n_basis, out, n_kernels * n_basis)
    free(packed)
    return succeeded


def compute_loss_and_gradient(
    const double[:, ::1] weights, Block basis, Block densities, const double[::1] sample_weight,
):
    """Return the loss E (eq. 8) and its (M, R) gradient (eq. 9)."""
    cdef SampleTile tile
    initialize_tile(&tile, weights, basis, densities, sample_weight)
    gradient = np.empty((tile.n_kernels, tile.n_basis))
    cdef double[:, ::1] out = gradient
    cdef double loss = 0.0
    with nogil:
        if not write_loss_and_gradient(tile, &loss, &out[0, 0]):
            raise MemoryError
    return loss, gradient


def compute_hessian_product(
    const double[:, ::1] weights, Block basis, Block densities, const double[::1] sample_weight,
    const double[:, ::1] direction,
):
    """Return the Hessian of E (eq. 11) times the (M, R) `direction`, without forming it."""
    cdef SampleTile tile
    initialize_tile(&tile, weights, basis, densities, sample_weight)
    product = np.empty((tile.n_kernels, tile.n_basis))
    cdef double[:, ::1] out = product
    with nogil:
        if not write_hessian_product(tile, &direction[0, 0], &out[0, 0]):
            raise MemoryError
    return product


def add_packed_hessian(
    const double[:, ::1] weights, Block basis, Block densities, const double[::1] sample_weight,
    floating[:, ::1] packed, const floating[:, ::1] kernel_basis=None,
    const floating[:, ::1] kernel_basis_products=None, floating[:, ::1] diagonal=None,
):
    """Add the Hessian of E (eq. 11) to `packed`, in that array's precision.

    The Hessian is the sum of A (x) psi psi^T, with A = diag(eta - pi) - eta eta^T + pi pi^T. Given
    an (M, Q) `kernel_basis` B, it is taken with respect to V, where weights = B V, so that A
    becomes B^T A B. Packed row (p, q) of `kernel_basis_products` must then be B[:, p] B[:, q].
    Without a kernel basis, Q = M.

    If `diagonal` is given instead of those products, `packed` omits the term diag(eta - pi), and
    row i of `diagonal` gains the sum of (eta - pi)[i] times the packed psi psi^T.
    """
    cdef SampleTile tile
    initialize_tile(&tile, weights, basis, densities, sample_weight)
    cdef HessianSums sums = make_hessian_sums(
        tile.n_kernels, tile.n_basis, packed, kernel_basis, kernel_basis_products, diagonal)
    with nogil:
        if not accumulate_hessian(tile, &sums, &packed[0, 0]):
            raise MemoryError


def unpack_hessian(const double[:, ::1] packed, Py_ssize_t n_outputs, Py_ssize_t n_basis):
    """Return the dense Hessian, in the order of weights.ravel()."""
    hessian = np.empty((n_outputs * n_basis, n_outputs * n_basis))
    cdef double[:, ::1] out = hessian
    with nogil:
        unpack_kronecker(&packed[0, 0], n_outputs, n_basis, &out[0, 0], out.shape[1])
    return hessian
