"""The gradient and the EM step of a Gaussian mixture over d columns, with missing values.

A mixture is (K,) weights, (K, d) means and (K, d, d) covariances. Points are a (d, n) block with
NaN for missing values. Those from run_offsets[i] to run_offsets[i + 1] share a missing pattern.

A gradient has shape (K, d + 1, d + 1). For each component, [:d, :d] is the derivative with respect
to the covariance, [d, :d] with respect to the mean, and [d, d] with respect to the log weight.
"""

from copula.components cimport allocate_components
from copula.constants cimport LOG_SQRT_TWO_PI, MIN_RESPONSIBILITY
from copula.per_row_patterns cimport (
    PerRowWorkspace, accumulate_run, add_whitened_sums, allocate_per_row_buffers)
from libc.string cimport memcpy, memset
from simd.matrices cimport invert_cholesky_factor, multiply_matrices, multiply_matrix_vector
from simd.memory cimport allocate_buffer, free_buffer
from simd.products cimport (
    accumulate_outer_products, get_partial_sum_size, multiply_tile, reduce_partial_sums)
from simd.tiles cimport PITCH, TILE, Block, exponentiate_columns, sum_array
from simd.vecmath cimport log, log_unchecked, maximum

cdef extern from *:
    # The M step adds this count to every component, so that no weight becomes 0.
    const double EM_PSEUDO_COUNT "0.01"
    # A component with a smaller count keeps its mean and covariance, whose update divides by it.
    const double EM_MIN_COUNT "1e-3"
    # Each variance grows by this fraction, which keeps a covariance positive definite.
    const double EM_RELATIVE_RIDGE "1e-6"
    # This fraction of a second moment exceeds the cancellation error in the sums of monomials.
    const double EM_CANCELLATION_BOUND "1e-9"


cdef struct JointWorkspace:
    # The marginal mixture over the columns that the current run observes.
    Py_ssize_t n_components, n_observed
    Py_ssize_t* observed_columns
    double* log_normalizers  # the logs of weight times maximum density
    double* means
    double* precisions
    # For each component, one value a monomial.
    double* coefficients
    double* moments
    double* partial_moments  # a vector of partial sums for each moment
    # Tiles, with a row for each monomial or component.
    double* monomials
    double* monomial_gradient
    double* terms
    # Scratch space.
    double* matrices[3]
    double* vectors[2]


cdef inline Py_ssize_t count_monomials(Py_ssize_t d) noexcept nogil:
    """Count 1, y[a], and y[a] y[b] for b <= a < d."""
    return (d + 1) * (d + 2) // 2


cdef int allocate_joint_workspace(
    JointWorkspace* workspace, Py_ssize_t n_components, Py_ssize_t d,
) except -1 nogil:
    """Allocate one buffer for the whole workspace. The caller frees `monomials`."""
    cdef Py_ssize_t n_monomials = count_monomials(d), n_moments = n_components * n_monomials, i
    cdef Py_ssize_t n_partial_moments = get_partial_sum_size(n_moments, sizeof(double))
    workspace.n_components = n_components
    workspace.monomials = <double*>allocate_buffer(d * sizeof(Py_ssize_t) + sizeof(double) * (
        (2 * n_monomials + n_components) * PITCH + n_partial_moments + 2 * n_moments
        + n_components * (1 + d + d * d) + 3 * d * d + 2 * d))
    workspace.monomial_gradient = workspace.monomials + n_monomials * PITCH
    workspace.terms = workspace.monomial_gradient + n_monomials * PITCH
    workspace.partial_moments = workspace.terms + n_components * PITCH
    workspace.coefficients = workspace.partial_moments + n_partial_moments
    workspace.moments = workspace.coefficients + n_moments
    workspace.log_normalizers = workspace.moments + n_moments
    workspace.means = workspace.log_normalizers + n_components
    workspace.precisions = workspace.means + n_components * d
    for i in range(3):
        workspace.matrices[i] = workspace.precisions + (n_components + i) * d * d
    for i in range(2):
        workspace.vectors[i] = workspace.matrices[2] + d * d + i * d
    workspace.observed_columns = <Py_ssize_t*>(workspace.vectors[1] + d)
    return 0


cdef void marginalize_mixture(
    JointWorkspace* workspace, const double[::1] weights, const double[:, ::1] means,
    const double[:, :, ::1] covariances, Block y, Py_ssize_t row,
) noexcept nogil:
    """Set the marginal mixture over the columns in which y[:, row] is not NaN."""
    cdef Py_ssize_t* columns = workspace.observed_columns
    cdef double* covariance = workspace.matrices[0]
    cdef double* whitener = workspace.matrices[1]
    cdef Py_ssize_t m = 0, k, a, b
    for a in range(y.shape[0]):
        if y[a, row] == y[a, row]:
            columns[m] = a
            m += 1
    workspace.n_observed = m
    for k in range(workspace.n_components):
        for a in range(m):
            workspace.means[k * m + a] = means[k, columns[a]]
            for b in range(m):
                covariance[a * m + b] = covariances[k, columns[a], columns[b]]
        workspace.log_normalizers[k] = (
            log(weights[k]) + invert_cholesky_factor(covariance, m, whitener)
            - LOG_SQRT_TWO_PI * m)
        multiply_matrices(whitener, True, whitener, m, workspace.precisions + k * m * m)


cdef void set_monomial_coefficients(JointWorkspace* workspace) noexcept nogil:
    """Express each component's log term as a linear combination of the monomials."""
    cdef Py_ssize_t m = workspace.n_observed, k, a, b
    cdef double* coefficients = workspace.coefficients
    cdef const double* precision
    for k in range(workspace.n_components):
        precision = workspace.precisions + k * m * m
        multiply_matrix_vector(precision, workspace.means + k * m, m, coefficients + 1)
        coefficients[0] = workspace.log_normalizers[k]
        for a in range(m):
            coefficients[0] -= 0.5 * coefficients[1 + a] * workspace.means[k * m + a]
        coefficients += 1 + m
        for a in range(m):
            for b in range(a + 1):
                coefficients[b] = -precision[a * m + b] * (0.5 if a == b else 1.0)
            coefficients += a + 1


cdef void compute_monomials(
    const JointWorkspace* workspace, Block y, Py_ssize_t start, Py_ssize_t n, double* monomials,
) noexcept nogil:
    """Write the monomials of the observed columns, for the n points from `start`."""
    cdef double* row = monomials + (1 + workspace.n_observed) * PITCH
    cdef Py_ssize_t a, b, t
    for t in range(n):
        monomials[t] = 1.0
    for a in range(workspace.n_observed):
        memcpy(monomials + (1 + a) * PITCH, &y[workspace.observed_columns[a], start], 8 * n)
        for b in range(a + 1):
            for t in range(n):
                row[t] = monomials[(1 + a) * PITCH + t] * monomials[(1 + b) * PITCH + t]
            row += PITCH


cdef void backpropagate_monomials(
    Py_ssize_t n_observed, Py_ssize_t n, const double* monomials, double* gradient,
) noexcept nogil:
    """Turn the gradient of the monomials into that of y, in rows 1 to `n_observed`."""
    cdef const double* row = gradient + (1 + n_observed) * PITCH
    cdef Py_ssize_t a, b, t
    for a in range(1, n_observed + 1):
        for b in range(1, a + 1):
            for t in range(n):
                gradient[a * PITCH + t] += row[t] * monomials[b * PITCH + t]
            for t in range(n):
                gradient[b * PITCH + t] += row[t] * monomials[a * PITCH + t]
            row += PITCH


cdef double compute_weighted_responsibilities(
    double* terms, Py_ssize_t n_components, Py_ssize_t n, const double* sample_weight,
) noexcept nogil:
    """Replace log terms by responsibilities times `sample_weight`. Return the log-likelihood."""
    cdef double log_likelihoods[TILE]
    cdef double sums[TILE]
    cdef double term
    cdef Py_ssize_t k, t
    exponentiate_columns(terms, PITCH, n_components, n, log_likelihoods, sums)
    for t in range(n):
        log_likelihoods[t] = sample_weight[t] * (log_likelihoods[t] + log_unchecked(sums[t]))
        sums[t] = sample_weight[t] / sums[t]
    for k in range(n_components):
        for t in range(n):
            term = terms[k * PITCH + t]
            terms[k * PITCH + t] = (term if term > MIN_RESPONSIBILITY else 0.0) * sums[t]
    return sum_array(log_likelihoods, n)


cdef void add_moment_gradient(
    const JointWorkspace* workspace, double[:, :, ::1] gradient,
) noexcept nogil:
    """Add the gradient that follows from each component's weighted sums of the monomials."""
    cdef Py_ssize_t m = workspace.n_observed, d = gradient.shape[1] - 1, k, a, b
    cdef const Py_ssize_t* columns = workspace.observed_columns
    cdef const double* moments = workspace.moments
    cdef double* scatter = workspace.matrices[0]
    cdef double* product = workspace.matrices[1]
    cdef double* residual_sum = workspace.vectors[0]
    cdef double* mean_gradient = workspace.vectors[1]
    cdef const double* precision
    cdef const double* mean
    cdef const double* second_moments
    for k in range(workspace.n_components):
        precision, mean = workspace.precisions + k * m * m, workspace.means + k * m
        second_moments = moments + 1 + m
        for a in range(m):
            residual_sum[a] = moments[1 + a] - moments[0] * mean[a]
            for b in range(a + 1):
                scatter[a * m + b] = scatter[b * m + a] = (
                    second_moments[b] - moments[1 + a] * mean[b] - mean[a] * residual_sum[b])
            second_moments += a + 1
        multiply_matrix_vector(precision, residual_sum, m, mean_gradient)
        multiply_matrices(precision, False, scatter, m, product)
        for a in range(m):
            product[a * m + a] -= moments[0]
        multiply_matrices(product, False, precision, m, scatter)
        gradient[k, d, d] += moments[0]
        for a in range(m):
            gradient[k, d, columns[a]] += mean_gradient[a]
            for b in range(m):
                gradient[k, columns[a], columns[b]] += 0.25 * (
                    scatter[a * m + b] + scatter[b * m + a])
        moments = second_moments


cdef inline bint is_short_run(
    const Py_ssize_t[::1] run_offsets, Py_ssize_t run, Py_ssize_t d,
) noexcept nogil:
    """Return whether a run has too few points to amortize a factorization of its covariances."""
    return run_offsets.shape[0] > 3 and run_offsets[run + 1] - run_offsets[run] < 4 + d * d // 4


cdef double add_short_runs(
    const JointWorkspace* scratch, const double[::1] weights, const double[:, ::1] means,
    const double[:, :, ::1] covariances, const double[:, ::1] y, const double[::1] sample_weight,
    const Py_ssize_t[::1] run_offsets, double[:, :, ::1] gradient, double* y_gradient,
) except? -1 nogil:
    """Add the gradient of the short runs, one point at a time. Return their log-likelihood."""
    cdef PerRowWorkspace workspace
    cdef double log_likelihood = 0.0
    cdef Py_ssize_t run
    allocate_components(&workspace.components, means.shape[0], means.shape[1], &weights[0],
                        &means[0, 0], &covariances[0, 0, 0])
    allocate_per_row_buffers(&workspace)
    for run in range(run_offsets.shape[0] - 1):
        if is_short_run(run_offsets, run, y.shape[0]):
            log_likelihood += accumulate_run(
                &workspace, y, &sample_weight[0], run_offsets[run], run_offsets[run + 1],
                y_gradient)
    add_whitened_sums(
        &workspace, scratch.matrices[0], scratch.matrices[1], scratch.matrices[2], gradient)
    free_buffer(workspace.sums)
    free_buffer(workspace.components.groups)
    return log_likelihood


def add_joint_gradient(
    const double[::1] weights, const double[:, ::1] means, const double[:, :, ::1] covariances,
    const double[:, ::1] y, const double[::1] sample_weight, const Py_ssize_t[::1] run_offsets,
    double[:, :, ::1] gradient, double[:, ::1] y_gradient,
):
    """Return the log-likelihood of the runs, and add its gradient to `gradient`.

    Also write its (d, n) gradient with respect to y, unless `y_gradient` is None. A log term is
    linear in the monomials of y, so the terms, the moments and `y_gradient` are matrix products.
    """
    cdef Py_ssize_t n_components = weights.shape[0], d = y.shape[0]
    cdef Py_ssize_t run, start, n, n_monomials, a
    cdef JointWorkspace workspace
    cdef double log_likelihood = 0.0
    cdef bint needs_y_gradient = y_gradient is not None, has_short_runs = False
    with nogil:
        allocate_joint_workspace(&workspace, n_components, d)
        for run in range(run_offsets.shape[0] - 1):
            if is_short_run(run_offsets, run, d):
                has_short_runs = True
                continue
            marginalize_mixture(&workspace, weights, means, covariances, y, run_offsets[run])
            set_monomial_coefficients(&workspace)
            n_monomials = count_monomials(workspace.n_observed)
            memset(workspace.partial_moments, 0,
                   8 * get_partial_sum_size(n_components * n_monomials, 8))
            for start from run_offsets[run] <= start < run_offsets[run + 1] by TILE:
                n = min(<Py_ssize_t>TILE, run_offsets[run + 1] - start)
                compute_monomials(&workspace, y, start, n, workspace.monomials)
                multiply_tile(n_components, n, n_monomials, workspace.coefficients, n_monomials, 1,
                              workspace.monomials, PITCH, workspace.terms, PITCH)
                log_likelihood += compute_weighted_responsibilities(
                    workspace.terms, n_components, n, &sample_weight[start])
                accumulate_outer_products(n_components, n_monomials, n, workspace.terms, PITCH,
                                          workspace.monomials, PITCH, workspace.partial_moments)
                if needs_y_gradient:
                    multiply_tile(n_monomials, n, n_components, workspace.coefficients, 1,
                                  n_monomials, workspace.terms, PITCH, workspace.monomial_gradient,
                                  PITCH)
                    backpropagate_monomials(
                        workspace.n_observed, n, workspace.monomials, workspace.monomial_gradient)
                    for a in range(workspace.n_observed):
                        memcpy(&y_gradient[workspace.observed_columns[a], start],
                               workspace.monomial_gradient + (1 + a) * PITCH, 8 * n)
            reduce_partial_sums(
                workspace.partial_moments, n_components * n_monomials, workspace.moments)
            add_moment_gradient(&workspace, gradient)
        if has_short_runs:
            log_likelihood += add_short_runs(
                &workspace, weights, means, covariances, y, sample_weight, run_offsets, gradient,
                &y_gradient[0, 0] if needs_y_gradient else NULL)
    free_buffer(workspace.monomials)
    return log_likelihood


def add_margin_gradients(const double[:, :, ::1] margin_gradients, double[:, :, ::1] gradient):
    """Add (d, K, 3) derivatives with respect to the margins' log weights, means and variances."""
    cdef Py_ssize_t d = margin_gradients.shape[0], j, k
    for j in range(d):
        for k in range(margin_gradients.shape[1]):
            gradient[k, d, d] += margin_gradients[j, k, 0]
            gradient[k, d, j] += margin_gradients[j, k, 1]
            gradient[k, j, j] += margin_gradients[j, k, 2]


def run_m_step(
    double[::1] weights, double[:, ::1] means, double[:, :, ::1] covariances,
    const double[:, :, ::1] gradient, const double[::1] min_variances,
):
    """Update the mixture in place. Written in terms of `gradient`, this allows missing values.

    Each variance is inflated as if by half a row, which keeps small components from collapsing.
    """
    cdef Py_ssize_t d = means.shape[1], k, a, b
    cdef double* update = <double*>allocate_buffer(8 * (2 * d * d + d))
    cdef double* product = update + d * d
    cdef double* mean_step = product + d * d
    cdef double* covariance
    cdef double count, variance, weight_sum = 0.0
    for k in range(weights.shape[0]):
        count, covariance = gradient[k, d, d], &covariances[k, 0, 0]
        weights[k] = count + EM_PSEUDO_COUNT
        weight_sum += weights[k]
        if count < EM_MIN_COUNT:
            continue
        for a in range(d):
            memcpy(update + a * d, &gradient[k, a, 0], 8 * d)
        multiply_matrix_vector(covariance, &gradient[k, d, 0], d, mean_step)
        multiply_matrices(covariance, False, update, d, product)
        multiply_matrices(product, False, covariance, d, update)
        for a in range(d):
            mean_step[a] /= count
            means[k, a] += mean_step[a]
            variance = covariance[a * d + a]
            for b in range(a + 1):
                covariance[a * d + b] += (
                    (update[a * d + b] + update[b * d + a]) / count - mean_step[a] * mean_step[b])
                covariance[b * d + a] = covariance[a * d + b]
            covariance[a * d + a] = (
                maximum(covariance[a * d + a], 0.0) * (1.0 + EM_RELATIVE_RIDGE + 0.5 / count)
                + EM_PSEUDO_COUNT / weights[k]
                + EM_CANCELLATION_BOUND * (variance + means[k, a] * means[k, a])
                + min_variances[a])
    for k in range(weights.shape[0]):
        weights[k] /= weight_sum
    free_buffer(update)


def add_group_moments(
    const double[:, ::1] y, const double[::1] sample_weight, const Py_ssize_t[::1] groups,
    double[:, :, ::1] moments,
):
    """Add each weighted outer product of (y, 1) to its group's (d + 1, d + 1) `moments`."""
    cdef Py_ssize_t d = y.shape[0], i, a, b
    cdef double* point = <double*>allocate_buffer(8 * (d + 1))
    cdef double* row
    cdef double factor
    with nogil:
        point[d] = 1.0
        for i in range(y.shape[1]):
            for a in range(d):
                point[a] = y[a, i]
            for a in range(d + 1):
                row, factor = &moments[groups[i], a, 0], sample_weight[i] * point[a]
                for b in range(d + 1):
                    row[b] += factor * point[b]
    free_buffer(point)
