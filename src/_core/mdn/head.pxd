"""The mixture head: from a network's outputs to the loss (eq. 5), and back to the output deltas.

The parameters of K kernels over c targets are stored in blocks of K rows: the logits, then c blocks
of means, c blocks of log scales, and one block of regression coefficients b for each pair i < j of
correlated targets. Within a kernel, the centre of target j is mean_j + sum_i b_ji (y_i - mean_i).
Angles are in radians. The mixing coefficients are eta, and the responsibilities pi.

The network outputs each block in a basis over the kernels, so that the prior can
treat the kernels' common value separately from their differences.

A channel is a logit, a centre or a log scale, so the channels are the first 1 + 2 c blocks. Apart
from the softmax, the complete-data Fisher matrix is diagonal in the channels.
"""

from cython cimport floating
from mdn.families cimport Family, add_training_terms, has_intervals, is_in_open_interval
from simd.precision cimport real_clip, real_exp, real_log, real_sqrt
from simd.products cimport multiply_tile
from simd.tiles cimport PITCH, TILE, exponentiate_columns, sum_array

cdef enum:
    # The log ratio of background to mixture density is clipped to this, to keep its exp finite.
    MAX_ABS_LOG_RATIO = 60
    # Above this log ratio a sample's gradient is below single precision, and is set to zero.
    OUTLIER_LOG_RATIO = 20


cdef struct TargetPair:
    # Target `response` is regressed on target `regressor`, which has the lower index.
    Py_ssize_t response, regressor


cdef struct Head:
    Py_ssize_t n_kernels, n_targets, n_blocks
    const double* kernel_basis  # (K, K); the first column is constant
    const float* kernel_basis_float32
    const Py_ssize_t* block_starts  # the index of each block's first output
    const double* block_offsets  # added to each block
    const Family* families  # (c,)
    const TargetPair* regression_pairs  # one per block of coefficients, by ascending regressor
    const double* fixed_parameters  # (2 c, K): a fixed mean or log scale, or NaN


cdef inline Head make_head(layout):
    """Point to the arrays of a `HeadLayout`, which must outlive the result."""
    cdef const double[:, ::1] kernel_basis = layout.kernel_basis
    cdef const float[:, ::1] kernel_basis_float32 = layout.kernel_basis_float32
    cdef const Py_ssize_t[::1] block_starts = layout.block_starts
    cdef const double[::1] block_offsets = layout.block_offsets
    cdef const Py_ssize_t[::1] families = layout.families
    cdef const Py_ssize_t[::1] regression_pairs = layout.regression_pairs
    cdef const double[:, ::1] fixed_parameters = layout.fixed_parameters
    return Head(
        n_kernels=kernel_basis.shape[0],
        n_targets=families.shape[0],
        n_blocks=block_starts.shape[0],
        kernel_basis=&kernel_basis[0, 0],
        kernel_basis_float32=&kernel_basis_float32[0, 0],
        block_starts=&block_starts[0],
        block_offsets=&block_offsets[0],
        families=<const Family*>&families[0],
        regression_pairs=<const TargetPair*>&regression_pairs[0],
        fixed_parameters=&fixed_parameters[0, 0],
    )


cdef inline floating* get_block(
    const Head* head, const floating* rows, Py_ssize_t block,
) noexcept nogil:
    """Return the address that is `block` blocks after `rows`."""
    return <floating*>rows + block * head.n_kernels * PITCH


cdef inline floating* get_kernel_basis(const Head* head, const floating* like) noexcept nogil:
    """Return the basis in the precision of `like`."""
    if floating is double:
        return <floating*>head.kernel_basis
    else:
        return <floating*>head.kernel_basis_float32


cdef inline TargetPair get_target_pair(const Head* head, Py_ssize_t block) noexcept nogil:
    """Return the targets of a block of regression coefficients."""
    return head.regression_pairs[block - 1 - 2 * head.n_targets]


cdef inline Py_ssize_t get_parameter_tile_size(const Head* head) noexcept nogil:
    """Return the number of elements in a tile of parameters, including one last scratch block."""
    return (head.n_blocks + 1) * head.n_kernels * PITCH


cdef inline bint is_fixed(const Head* head, Py_ssize_t j, Py_ssize_t k) noexcept nogil:
    """Return whether kernel k is a point mass of target j."""
    cdef double mean = head.fixed_parameters[j * head.n_kernels + k]
    return mean == mean


cdef inline void compute_parameters(
    const Head* head, const floating* outputs, Py_ssize_t n, floating* parameters,
) noexcept nogil:
    """Compute the kernels' `parameters` from the network's `outputs`."""
    cdef Py_ssize_t n_kernels = head.n_kernels, block, n_skipped, k, t
    cdef floating* rows
    cdef floating offset, fixed_value
    for block in range(head.n_blocks):
        # The softmax is invariant to the constant basis vector, so the logits omit it.
        n_skipped, offset = block == 0, head.block_offsets[block]
        rows = get_block(head, parameters, block)
        multiply_tile(n_kernels, n, n_kernels - n_skipped, get_kernel_basis(head, rows) + n_skipped,
                      n_kernels, 1, outputs + head.block_starts[block] * PITCH, PITCH, rows, PITCH)
        if offset:
            for k in range(n_kernels):
                for t in range(n):
                    rows[k * PITCH + t] += offset
    for k in range(2 * head.n_targets * n_kernels):
        fixed_value = head.fixed_parameters[k]
        if fixed_value == fixed_value:
            for t in range(n):
                parameters[(n_kernels + k) * PITCH + t] = fixed_value


cdef inline void backpropagate_head(
    const Head* head, const floating* parameters, floating* gradients, Py_ssize_t n,
    floating* deltas,
) noexcept nogil:
    """Convert the channels' `gradients` to the outputs' `deltas`. This overwrites `gradients`.

    `parameters` must hold residuals in place of the means, as `evaluate_loss` leaves it.
    """
    cdef Py_ssize_t n_kernels = head.n_kernels, n_written = 0, block, n_skipped, k, t
    cdef floating* scratch = get_block(head, gradients, head.n_blocks)
    cdef floating* rows
    cdef TargetPair pair
    cdef bint is_shared
    for k in range(2 * head.n_targets * n_kernels):
        if head.fixed_parameters[k] == head.fixed_parameters[k]:
            for t in range(n):
                gradients[(n_kernels + k) * PITCH + t] = 0
    for block in range(1 + 2 * head.n_targets, head.n_blocks):
        pair = get_target_pair(head, block)
        for k in range(n_kernels):
            backpropagate_regression(
                get_block(head, parameters, block) + k * PITCH,
                get_block(head, parameters, 1 + pair.regressor) + k * PITCH,
                get_block(head, gradients, 1 + pair.response) + k * PITCH,
                n, get_block(head, gradients, block) + k * PITCH,
                get_block(head, gradients, 1 + pair.regressor) + k * PITCH)
    for block in range(head.n_blocks):
        # With spherical kernels, several blocks share their outputs, and their deltas add up.
        n_skipped, is_shared = block == 0, head.block_starts[block] < n_written
        rows = deltas + head.block_starts[block] * PITCH
        multiply_tile(n_kernels - n_skipped, n, n_kernels, get_kernel_basis(head, rows) + n_skipped,
                      1, n_kernels, get_block(head, gradients, block), PITCH,
                      scratch if is_shared else rows, PITCH)
        if is_shared:
            for k in range(n_kernels):
                for t in range(n):
                    rows[k * PITCH + t] += scratch[k * PITCH + t]
        n_written = max(n_written, head.block_starts[block] + n_kernels - n_skipped)


cdef inline void backpropagate_regression(
    const floating* coefficient, const floating* regressor_residual,
    const floating* response_gradient, Py_ssize_t n, floating* coefficient_gradient,
    floating* regressor_gradient,
) noexcept nogil:
    """Apply the chain rule to the term b_ji (y_i - mean_i) of one centre.

    A residual of exactly 0 was set to 0, and does not depend on the mean.
    """
    cdef Py_ssize_t t
    cdef floating zero = 0, one = 1, is_adaptive
    for t in range(n):
        coefficient_gradient[t] = response_gradient[t] * regressor_residual[t]
        is_adaptive = one if regressor_residual[t] else zero
        regressor_gradient[t] -= is_adaptive * response_gradient[t] * coefficient[t]


cdef struct Observations:
    # In the precision of the weights: c rows of targets; if any is an interval, the offsets to each
    # target's low and high ends; the log background; and the sample weights.
    const void* rows
    const double* added_variance  # (c, K), added to each squared residual
    Py_ssize_t pitch, n_targets, n_rows


cdef inline Observations make_observations(
    const floating[:, ::1] rows, const double[:, ::1] added_variance,
):
    return Observations(
        &rows[0, 0], &added_variance[0, 0], rows.shape[1], added_variance.shape[0], rows.shape[0])


cdef inline floating* get_observation_row(
    const Observations* data, Py_ssize_t row, Py_ssize_t start, const floating* like,
) noexcept nogil:
    """Return one row from sample `start` on. `like` only selects the precision."""
    return <floating*>data.rows + row * data.pitch + start


cdef inline floating* get_sample_weights(
    const Observations* data, Py_ssize_t start, const floating* like,
) noexcept nogil:
    return get_observation_row(data, data.n_rows - 1, start, like)


cdef inline floating* get_low_offsets(
    const Observations* data, Py_ssize_t j, Py_ssize_t start, Py_ssize_t n, const floating* like,
) noexcept nogil:
    """Return target j's low offsets, or NULL if its n values are points. The high ones follow."""
    if data.n_rows == data.n_targets + 2:
        return NULL
    cdef floating* offsets = get_observation_row(data, data.n_targets + 2 * j, start, like)
    return offsets if has_intervals(offsets, offsets + data.pitch, n) else NULL


cdef inline void compute_residuals(
    const Head* head, const Observations* data, Py_ssize_t start, Py_ssize_t n,
    floating* parameters, floating* gradients,
) noexcept nogil:
    """Replace the means by y - mean. Write y - centre and the log scales to `gradients`."""
    cdef Py_ssize_t n_targets = head.n_targets, block, j, k, t
    cdef TargetPair pair
    cdef const floating* y
    cdef const floating* offsets
    cdef floating* centre_residual
    cdef floating* mean_residual
    cdef floating* coefficient
    for j in range(n_targets):
        y = get_observation_row(data, j, start, gradients)
        offsets = get_low_offsets(data, j, start, n, gradients) if j < n_targets - 1 else NULL
        for k in range(head.n_kernels):
            mean_residual = get_block(head, parameters, 1 + j) + k * PITCH
            centre_residual = get_block(head, gradients, 1 + j) + k * PITCH
            for t in range(n):
                mean_residual[t] = centre_residual[t] = y[t] - mean_residual[t]
                # A target's log scales are n_targets blocks after its means.
                get_block(head, centre_residual, n_targets)[t] = (
                    get_block(head, mean_residual, n_targets)[t])
            if is_fixed(head, j, k):
                for t in range(n):
                    mean_residual[t] = 0
            elif offsets:
                for t in range(n):
                    if is_in_open_interval(mean_residual[t], offsets[t], offsets[data.pitch + t]):
                        mean_residual[t] = 0
    for block in range(1 + 2 * n_targets, head.n_blocks):
        pair = get_target_pair(head, block)
        for k in range(head.n_kernels):
            if is_fixed(head, pair.response, k):
                continue
            centre_residual = get_block(head, gradients, 1 + pair.response) + k * PITCH
            mean_residual = get_block(head, parameters, 1 + pair.regressor) + k * PITCH
            coefficient = get_block(head, parameters, block) + k * PITCH
            for t in range(n):
                centre_residual[t] -= coefficient[t] * mean_residual[t]


cdef inline double evaluate_loss(
    const Head* head, const Observations* data, Py_ssize_t start, Py_ssize_t n,
    floating* parameters, floating* gradients,
) noexcept nogil:
    """Return the loss of a tile, and write its derivative in each channel to `gradients`.

    In `parameters`, the logits become eta, the means become y - mean, the log scales become each
    centre's Fisher information given its kernel, and the scratch block becomes sample weight * pi.
    """
    cdef floating max_logits[TILE]
    cdef floating normalizers[TILE]
    cdef floating max_log_joints[TILE]
    cdef floating joint_sums[TILE]
    cdef floating losses[TILE]
    cdef floating eta_factors[TILE]
    cdef floating pi_factors[TILE]
    cdef Py_ssize_t n_kernels = head.n_kernels, n_targets = head.n_targets, block, j, k, t
    cdef floating* joint = get_block(head, parameters, head.n_blocks)
    cdef const floating* log_background = get_observation_row(data, data.n_rows - 2, start, joint)
    cdef const floating* offsets
    cdef const floating* sample_weights = get_sample_weights(data, start, gradients)
    cdef floating* row
    cdef floating* pi
    cdef floating* eta
    cdef floating* information
    cdef floating zero = 0, one = 1, added_variance, density, log_reference, log_ratio
    cdef floating max_log_ratio = MAX_ABS_LOG_RATIO, outlier_log_ratio = OUTLIER_LOG_RATIO
    # Products of smaller probabilities would be subnormal in single precision, and slow.
    cdef floating min_probability = 1e-12
    compute_residuals(head, data, start, n, parameters, gradients)
    for k in range(n_kernels):
        pi = joint + k * PITCH
        for t in range(n):
            pi[t] = parameters[k * PITCH + t]
        for j in range(n_targets):
            added_variance = data.added_variance[j * n_kernels + k]
            row = get_block(head, gradients, 1 + j) + k * PITCH
            information = get_block(head, parameters, 1 + n_targets + j) + k * PITCH
            offsets = get_low_offsets(data, j, start, n, gradients)
            add_training_terms(head.families[j], added_variance, n, offsets,
                               offsets + data.pitch if offsets else NULL, row,
                               get_block(head, row, n_targets), information, pi)
    exponentiate_columns(parameters, PITCH, n_kernels, n, &max_logits[0], &normalizers[0])
    exponentiate_columns(joint, PITCH, n_kernels, n, &max_log_joints[0], &joint_sums[0])
    for t in range(n):
        # `density` is mixture + background, divided by exp(log_reference) to prevent underflow.
        log_reference = max_log_joints[t] - max_logits[t]
        log_ratio = log_background[t] - log_reference
        normalizers[t] = one / normalizers[t]
        density = joint_sums[t] * normalizers[t] + real_exp(
            real_clip(log_ratio, -max_log_ratio, max_log_ratio))
        losses[t] = -sample_weights[t] * (real_log(density) + (
            log_background[t] - max_log_ratio if log_ratio > max_log_ratio else log_reference))
        pi_factors[t] = (
            zero if log_ratio > outlier_log_ratio else sample_weights[t] * normalizers[t] / density)
        eta_factors[t] = pi_factors[t] * joint_sums[t]
    for k in range(n_kernels):
        eta, pi, row = parameters + k * PITCH, joint + k * PITCH, gradients + k * PITCH
        for t in range(n):
            eta[t] *= normalizers[t]
            pi[t] = (pi[t] if pi[t] > min_probability else zero) * pi_factors[t]
            row[t] = (eta[t] if eta[t] > min_probability else zero) * eta_factors[t] - pi[t]
        for block in range(1, 1 + 2 * n_targets):
            row = get_block(head, gradients, block) + k * PITCH
            for t in range(n):
                row[t] *= pi[t]
    return sum_array(&losses[0], n)


cdef inline float clip_probability(float probability) noexcept nogil:
    """Bound a probability from below, so that its products are not subnormal."""
    return real_clip(probability, 1e-12, 1)


cdef inline void compute_fisher_roots(
    const Head* head, const float* parameters, const float* sample_weights, Py_ssize_t n,
    float* roots,
) noexcept nogil:
    """Write the square root of each channel's Fisher information. Call `evaluate_loss` first."""
    cdef Py_ssize_t n_targets = head.n_targets, j, k, t
    cdef float* pi
    cdef float* row
    cdef float* information
    for k in range(head.n_kernels):
        pi = get_block(head, parameters, head.n_blocks) + k * PITCH
        for t in range(n):
            roots[k * PITCH + t] = real_sqrt(
                sample_weights[t] * clip_probability(parameters[k * PITCH + t]))
        for j in range(n_targets):
            row = get_block(head, roots, 1 + j) + k * PITCH
            information = get_block(head, parameters, 1 + n_targets + j) + k * PITCH
            for t in range(n):
                row[t] = real_sqrt(pi[t] * information[t])
            for t in range(n):
                get_block(head, row, n_targets)[t] = real_sqrt(pi[t] + pi[t])


cdef inline void project_logit_roots(
    const Head* head, const float* eta, float* roots, Py_ssize_t n,
) noexcept nogil:
    """Apply I - eta 1^T, which maps a root of diag(eta) to a root of diag(eta) - eta eta^T."""
    cdef float sums[TILE]
    cdef Py_ssize_t k, t
    for t in range(n):
        sums[t] = 0
    for k in range(head.n_kernels):
        for t in range(n):
            sums[t] += roots[k * PITCH + t]
    for k in range(head.n_kernels):
        for t in range(n):
            roots[k * PITCH + t] -= sums[t] * clip_probability(eta[k * PITCH + t])
