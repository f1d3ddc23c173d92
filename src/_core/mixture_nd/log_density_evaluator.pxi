"""The log density of one mixture over several targets, its derivatives, and mode ascent.

Loops are vectorized over kernels. This file is included rather than cimported, because a cimported
class would come from one extension module regardless of the instruction set.
"""

import numpy as np

from libc.math cimport INFINITY, M_PI, fabs
from libc.string cimport memcmp, memcpy, memset

from mixture1d.circular_family cimport compute_concentration
from mixture1d.lanes cimport Factors, Parameters, Table
from simd.log_kernels cimport circular_log_normalizer, gaussian_log_normalizer
from simd.matrices cimport factor_cholesky, solve_cholesky
from simd.tiles cimport sum_array
from simd.vecmath cimport exp_negative, log, maximum, minimum, sin_half_turns, wrap_turns

cdef enum:
    # The number of doubles in the widest vector register.
    VECTOR_LENGTH = 8
    # A safeguard against an ascent that converges only linearly, as on a flat ridge.
    MAX_ASCENT_STEPS = 500

cdef extern from *:
    # A low kernel can create the global mode on top of a broader one. It is a seed if its weighted
    # log density is at most this far below the threshold of the other seeds,
    const double NARROW_SEED_LOG_RANGE "7.0"
    # and its unweighted log density exceeds that of the highest kernel by this margin.
    const double NARROW_SEED_LOG_MARGIN "0.1"
    # Times 1 / period**2, this keeps the Newton system positive definite along a uniform angle.
    const double CIRCULAR_RIDGE "1e-12"
    # The ascent has converged when the squared length of its step, in scales, is below this value.
    const double MIN_SQUARED_STEP "1e-16"
    # A step is accepted if the log density decreases by at most this relative rounding error.
    const double ASCENT_TOLERANCE "1e-14"
    # After a rejected step the damping grows by this factor, from this minimum to exactly 1.
    const double DAMPING_GROWTH "4.0"
    const double MIN_DAMPING "(1.0 / 256.0)"
    # With a Jacobian even the fully damped step can fail. It is then halved, down to this fraction.
    const double MIN_STEP_FRACTION "1e-3"


cdef struct LogJacobian:
    double value, derivative, second_derivative


cdef inline LogJacobian interpolate_log_jacobian(
    const double* table, Py_ssize_t n_nodes, double y,
) noexcept nogil:
    """Evaluate a quadratic B-spline with equally spaced nodes, continued by straight lines.

    `table` holds the first node, the inverse of the spacing, and then the `n_nodes` coefficients.
    """
    cdef double position = (y - table[0]) * table[1]
    cdef double clipped = minimum(maximum(position, 1.0), n_nodes - 2.0)
    cdef Py_ssize_t index = <Py_ssize_t>(clipped + 0.5)
    cdef double left = table[index + 1], center = table[index + 2], right = table[index + 3]
    cdef double offset = clipped - index, slope = 0.5 * (right - left)
    cdef double curvature = right - 2.0 * center + left
    cdef LogJacobian result
    result.value = center + offset * (slope + 0.5 * offset * curvature)
    slope += offset * curvature
    result.value += slope * (position - clipped)
    result.derivative = slope * table[1]
    result.second_derivative = curvature * table[1] * table[1] if position == clipped else 0.0
    return result


cdef inline Py_ssize_t pad_count(Py_ssize_t count) noexcept nogil:
    """Round `count` up to whole vectors. A scalar remainder loop would double the time."""
    return (count + VECTOR_LENGTH - 1) // VECTOR_LENGTH * VECTOR_LENGTH


cdef class LogDensityEvaluator:
    """The kernels of one row, stored with the kernel index last.

    The first `n_seeds` kernels are seeds: their means are candidate starting points for an ascent.
    Kernels with zero weight are omitted. After `set_transforms`, the density includes a Jacobian,
    and an ascent stays within limits.
    """

    cdef Table all_weights
    cdef Parameters all_means, all_scales
    cdef Factors all_factors
    cdef const double[::1] periods
    cdef bint is_correlated, is_warped
    # The probability that each kernel contributes to its mode.
    cdef Table all_masses
    # One row of `interpolate_log_jacobian` per target, and the (n, 2, c) limits of the ascent.
    cdef const double[:, ::1] log_jacobians
    cdef const double[:, :, ::1] all_limits
    cdef const double* lows
    cdef const double* highs
    cdef Py_ssize_t n_targets, n_kernels, n_seeds
    # The index of each kernel in the caller's arrays.
    cdef Py_ssize_t[::1] source_index
    # `log_max_density` includes the weight. `term` holds exponents or responsibilities, and
    # `scratch` and `score` are work arrays.
    cdef double[::1] weight, log_max_density, term, scratch, score
    # `residual` is (y - mean) / scale, and `weighted_residual` is inverse_correlation @ residual.
    cdef double[:, ::1] mean, inverse_scale, residual, weighted_residual
    # The inverse of each kernel's correlation matrix, and the inverse of its Cholesky factor.
    cdef double[:, :, ::1] inverse_correlation, inverse_factor
    # The derivatives of the log density at the last point, as lower triangles. `mean_precision` is
    # the kernels' precision averaged with the responsibilities, and bounds `negative_hessian`.
    cdef double[::1] gradient, step, point, trial_point
    cdef double[:, ::1] mean_precision, negative_hessian, newton_matrix

    def __init__(
        self, Table weights, Parameters means, Parameters scales, Factors factors,
        const double[::1] periods,
    ):
        size, c = pad_count(weights.shape[1]), periods.shape[0]
        self.all_weights, self.all_means, self.all_scales = weights, means, scales
        self.all_factors, self.is_correlated = factors, factors is not None
        self.periods, self.n_targets, self.all_masses = periods, c, weights
        self.source_index = np.empty(size, np.intp)
        self.weight, self.log_max_density, self.term, self.scratch, self.score = np.empty((5, size))
        self.mean, self.inverse_scale, self.residual, self.weighted_residual = np.empty(
            (4, c, size)
        )
        self.inverse_correlation, self.inverse_factor = np.zeros(
            (2, c, c, size if self.is_correlated else 1)
        )
        self.gradient, self.step, self.point, self.trial_point = np.empty((4, c))
        self.mean_precision, self.negative_hessian, self.newton_matrix = np.zeros((3, c, c))

    cdef void set_transforms(
        self, Table masses, const double[:, ::1] log_jacobians, const double[:, :, ::1] limits,
    ):
        self.all_masses, self.log_jacobians, self.all_limits = masses, log_jacobians, limits
        self.is_warped = True

    cdef LogJacobian get_log_jacobian(self, Py_ssize_t j, double y) noexcept nogil:
        return interpolate_log_jacobian(
            &self.log_jacobians[j, 0], self.log_jacobians.shape[1] - 2, y
        )

    cdef double sum_log_jacobians(self, const double* y) noexcept nogil:
        cdef double result = 0.0
        cdef Py_ssize_t j
        if self.is_warped:
            for j in range(self.n_targets):
                result += self.get_log_jacobian(j, y[j]).value
        return result

    cdef void clip_to_limits(self, double* y) noexcept nogil:
        cdef Py_ssize_t j
        if self.is_warped:
            for j in range(self.n_targets):
                y[j] = minimum(maximum(y[j], self.lows[j]), self.highs[j])

    cdef bint is_on_limit(self, const double* y) noexcept nogil:
        """Return whether a limit stops a target of y that is free to move."""
        cdef Py_ssize_t j
        for j in range(self.n_targets):
            if (y[j] == self.lows[j]) != (y[j] == self.highs[j]):
                return True
        return False

    cdef void compute_log_max_densities(self, Py_ssize_t row) noexcept nogil:
        """Set `score` to the log of each weighted kernel's maximum, in the caller's order."""
        cdef Py_ssize_t size = self.all_weights.shape[1], j, k
        cdef double* log_max = &self.score[0]
        cdef double* values = &self.scratch[0]
        cdef double period
        for k in range(size):
            values[k] = self.all_weights[min(row, self.all_weights.shape[0] - 1), k]
        for k in range(size):
            log_max[k] = log(values[k])
        for j in range(self.n_targets):
            period = self.periods[j]
            for k in range(size):
                values[k] = self.all_scales[min(row, self.all_scales.shape[0] - 1), k, j]
            if period:
                for k in range(size):
                    log_max[k] += circular_log_normalizer(
                        compute_concentration(1.0 / values[k], period)
                    )
                continue
            if self.is_correlated:
                for k in range(size):
                    values[k] *= self.all_factors[min(row, self.all_factors.shape[0] - 1), k, j, j]
            for k in range(size):
                log_max[k] += gaussian_log_normalizer(values[k])

    cdef void load_row(self, Py_ssize_t row, double min_seed_weight) noexcept nogil:
        """Load the kernels of `row`, with the seeds first.

        A kernel is a seed if its weight reaches `min_seed_weight`, or if it could create the
        global mode.
        """
        cdef Py_ssize_t size = self.all_weights.shape[1], n = 0, highest = 0, j, k
        cdef Py_ssize_t weights_row = min(row, self.all_weights.shape[0] - 1)
        cdef Py_ssize_t means_row = min(row, self.all_means.shape[0] - 1)
        cdef Py_ssize_t scales_row = min(row, self.all_scales.shape[0] - 1)
        cdef double seed_threshold, narrow_threshold, weight
        cdef bint is_seed
        cdef int loading_seeds
        if self.is_warped:
            self.lows, self.highs = &self.all_limits[row, 0, 0], &self.all_limits[row, 1, 0]
        self.compute_log_max_densities(row)
        for k in range(size):
            highest = k if self.score[k] > self.score[highest] else highest
        # At the global mode, some kernel has at least 1 / K of the highest kernel's maximum.
        seed_threshold = self.score[highest] - log(size)
        narrow_threshold = (
            self.score[highest] - log(self.all_weights[weights_row, highest])
            + NARROW_SEED_LOG_MARGIN
        )
        for loading_seeds in range(1, -1, -1):
            self.n_seeds = n
            for k in range(size):
                weight = self.all_weights[weights_row, k]
                is_seed = self.score[k] >= seed_threshold or weight >= min_seed_weight or (
                    self.score[k] >= seed_threshold - NARROW_SEED_LOG_RANGE
                    and self.score[k] - log(weight) > narrow_threshold
                )
                if weight > 0.0 and is_seed == loading_seeds:
                    self.source_index[n], self.weight[n] = k, self.all_masses[weights_row, k]
                    self.log_max_density[n] = self.score[k]
                    n += 1
        self.n_kernels = n
        for j in range(self.n_targets):
            for k in range(n):
                self.mean[j, k] = self.all_means[means_row, self.source_index[k], j]
                self.inverse_scale[j, k] = (
                    1.0 / self.all_scales[scales_row, self.source_index[k], j]
                )
        for k in range(n, pad_count(n)):
            self.log_max_density[k] = -INFINITY
            for j in range(self.n_targets):
                self.mean[j, k] = self.inverse_scale[j, k] = 0.0
        if self.is_correlated:
            self.invert_correlations(min(row, self.all_factors.shape[0] - 1))

    cdef void invert_correlations(self, Py_ssize_t row) noexcept nogil:
        """Set `inverse_factor` to L**-1 and `inverse_correlation` to L**-T L**-1, row by row."""
        cdef Py_ssize_t n = self.n_kernels, i, j, m, k
        cdef double* entry = &self.scratch[0]
        for i in range(self.n_targets):
            for j in range(self.n_targets):
                for k in range(n):
                    self.inverse_factor[i, j, k], self.inverse_correlation[i, j, k] = i == j, 0.0
            for m in range(i + 1):
                for k in range(n):
                    entry[k] = self.all_factors[row, self.source_index[k], i, m]
                for j in range(m + 1):
                    if m < i:
                        for k in range(n):
                            self.inverse_factor[i, j, k] -= entry[k] * self.inverse_factor[m, j, k]
                    else:
                        for k in range(n):
                            self.inverse_factor[i, j, k] /= entry[k]
            for j in range(i + 1):
                for m in range(i + 1):
                    for k in range(n):
                        self.inverse_correlation[j, m, k] += (
                            self.inverse_factor[i, j, k] * self.inverse_factor[i, m, k]
                        )

    cdef void set_exponents(
        self, const double* y, Py_ssize_t start, Py_ssize_t stop,
    ) noexcept nogil:
        """Set `term[start:stop]` to the kernels' exponents at y, -residual @ weighted_residual / 2.

        The residual of an angle is a chord length, which makes the exponent of the circular normal
        quadratic like that of the Gaussian.
        """
        cdef double* term = &self.term[0]
        cdef double* residual
        cdef double* weighted
        cdef const double* mean
        cdef const double* factor
        cdef double value, diameter, frequency
        cdef Py_ssize_t i, j, k
        for j in range(self.n_targets):
            residual, mean = &self.residual[j, 0], &self.mean[j, 0]
            value, factor = y[j], &self.inverse_scale[j, 0]
            if self.periods[j]:
                diameter, frequency = self.periods[j] / M_PI, 1.0 / self.periods[j]
                for k in range(start, stop):
                    residual[k] = sin_half_turns(wrap_turns((value - mean[k]) * frequency))
                    residual[k] *= diameter * factor[k]
            else:
                for k in range(start, stop):
                    residual[k] = (value - mean[k]) * factor[k]
        memset(term + start, 0, (stop - start) * sizeof(double))
        for j in range(self.n_targets):
            weighted = &self.residual[j, 0]
            if self.is_correlated:
                weighted = &self.weighted_residual[j, 0]
                memset(weighted + start, 0, (stop - start) * sizeof(double))
                for i in range(self.n_targets):
                    residual, factor = &self.residual[i, 0], &self.inverse_correlation[j, i, 0]
                    for k in range(start, stop):
                        weighted[k] += factor[k] * residual[k]
            residual = &self.residual[j, 0]
            for k in range(start, stop):
                term[k] -= 0.5 * residual[k] * weighted[k]

    cdef double compute_log_density(self, const double* y) noexcept nogil:
        """Return the log density at y up to a constant, and set `term` to the responsibilities."""
        self.set_exponents(y, 0, pad_count(self.n_kernels))
        return self.normalize_exponents(pad_count(self.n_kernels)) + self.sum_log_jacobians(y)

    cdef double normalize_exponents(self, Py_ssize_t padded_count) noexcept nogil:
        """Convert the exponents in `term[:padded_count]` to responsibilities.

        Return the log of the sum of the weighted kernels.
        """
        cdef double* term = &self.term[0]
        cdef const double* log_max_density = &self.log_max_density[0]
        cdef double[VECTOR_LENGTH] partial_max
        # Finite, so that terms that are all -inf give -inf and not NaN.
        cdef double max_term = -1.7e308, term_sum, normalizer
        cdef Py_ssize_t k, t
        for k in range(padded_count):
            term[k] += log_max_density[k]
        for t in range(VECTOR_LENGTH):
            partial_max[t] = max_term
        for k from 0 <= k < padded_count by VECTOR_LENGTH:
            for t in range(VECTOR_LENGTH):
                partial_max[t] = maximum(term[k + t], partial_max[t])
        for t in range(VECTOR_LENGTH):
            max_term = maximum(partial_max[t], max_term)
        for k in range(padded_count):
            term[k] = exp_negative(term[k] - max_term)
        term_sum = sum_array(term, padded_count)
        normalizer = 1.0 / term_sum
        for k in range(padded_count):
            term[k] *= normalizer
        return max_term + log(term_sum)

    cdef double average_product(self, const double* a, const double* b) noexcept nogil:
        """Return the mean of a * b over the kernels, weighted by the responsibilities."""
        cdef double* product = &self.scratch[0]
        cdef const double* term = &self.term[0]
        cdef Py_ssize_t k
        for k in range(pad_count(self.n_kernels)):
            product[k] = term[k] * a[k] * b[k]
        return sum_array(product, pad_count(self.n_kernels))

    cdef void compute_derivatives(self, const double* y) noexcept nogil:
        """Set `gradient`, `mean_precision` and `negative_hessian`, after `compute_log_density(y)`.

        This overwrites `residual` and `weighted_residual`.
        """
        cdef Py_ssize_t n = pad_count(self.n_kernels), i, j, k
        cdef double* weighted
        cdef double* work
        cdef const double* inverse_scale
        cdef const double* mean
        cdef double value, frequency, circular_curvature, ridge
        for j in range(self.n_targets):
            weighted, work = &self.weighted_residual[j, 0], &self.residual[j, 0]
            inverse_scale = &self.inverse_scale[j, 0]
            circular_curvature = ridge = 0.0
            if not self.is_correlated:
                memcpy(weighted, work, n * sizeof(double))
            if self.periods[j]:
                value, frequency, mean = y[j], 1.0 / self.periods[j], &self.mean[j, 0]
                circular_curvature = (
                    2.0 * (M_PI * frequency) ** 2 * self.average_product(work, work)
                )
                ridge = CIRCULAR_RIDGE * frequency * frequency
                # The derivative of the chord length is the cosine of half the angle.
                for k in range(n):
                    weighted[k] *= sin_half_turns(
                        0.5 - fabs(wrap_turns((value - mean[k]) * frequency))
                    )
            self.gradient[j] = -self.average_product(weighted, inverse_scale)
            for k in range(n):
                weighted[k] *= inverse_scale[k]
            for i in range(j + 1):
                if self.is_correlated:
                    for k in range(n):
                        work[k] = self.inverse_correlation[j, i, k] * inverse_scale[k]
                    self.mean_precision[j, i] = self.average_product(
                        work, &self.inverse_scale[i, 0]
                    )
                elif i == j:
                    self.mean_precision[j, j] = self.average_product(inverse_scale, inverse_scale)
                self.negative_hessian[j, i] = self.mean_precision[j, i] - self.average_product(
                    weighted, &self.weighted_residual[i, 0]
                )
                self.negative_hessian[j, i] += self.gradient[j] * self.gradient[i]
            self.mean_precision[j, j] += ridge
            self.negative_hessian[j, j] += ridge - circular_curvature
        if self.is_warped:
            self.add_transform_derivatives(y)

    cdef void add_transform_derivatives(self, const double* y) noexcept nogil:
        """Add the log Jacobian's derivatives, and fix each target that a limit stops."""
        cdef LogJacobian jacobian
        cdef Py_ssize_t i, j
        for j in range(self.n_targets):
            jacobian = self.get_log_jacobian(j, y[j])
            self.gradient[j] += jacobian.derivative
            self.negative_hessian[j, j] -= jacobian.second_derivative
            self.mean_precision[j, j] += maximum(-jacobian.second_derivative, 0.0)
            if y[j] == (self.highs[j] if self.gradient[j] > 0.0 else self.lows[j]):
                self.gradient[j], self.negative_hessian[j, j] = 0.0, self.mean_precision[j, j]
                for i in range(self.n_targets):
                    if i != j:
                        self.negative_hessian[max(i, j), min(i, j)] = 0.0
                        self.mean_precision[max(i, j), min(i, j)] = 0.0

    cdef double compute_step(self, double damping) noexcept nogil:
        """Set `step`, and return its squared length in scales, or infinity if there is no step.

        A `damping` of 0 gives the Newton step. A `damping` of 1 gives the mean-shift step, which
        never decreases the density if there is no Jacobian.
        """
        cdef double* matrix = &self.newton_matrix[0, 0]
        cdef double squared_length = 0.0
        cdef Py_ssize_t i, j
        for j in range(self.n_targets):
            self.step[j] = self.gradient[j]
            for i in range(j + 1):
                self.newton_matrix[j, i] = damping * self.mean_precision[j, i]
                self.newton_matrix[j, i] += (1.0 - damping) * self.negative_hessian[j, i]
        if not factor_cholesky(matrix, self.n_targets, matrix):
            return INFINITY
        solve_cholesky(matrix, self.n_targets, &self.step[0])
        for j in range(self.n_targets):
            for i in range(j + 1):
                squared_length += (
                    (1.0 if i == j else 2.0) * self.mean_precision[j, i]
                    * self.step[i] * self.step[j]
                )
        return squared_length

    cdef double maximize_density(self, double* y) noexcept nogil:
        """Move y to a stationary point by damped Newton ascent. Return the log density there."""
        self.clip_to_limits(y)
        cdef double log_density = self.compute_log_density(y), trial_log_density
        cdef double damping, step_fraction, squared_length
        cdef double* trial_point = &self.trial_point[0]
        cdef size_t n_bytes = self.n_targets * sizeof(double)
        cdef Py_ssize_t _, j
        for _ in range(MAX_ASCENT_STEPS):
            self.compute_derivatives(y)
            damping, step_fraction = 0.0, 1.0
            while True:
                squared_length = self.compute_step(damping)
                # A step longer than one scale could end in the basin of another mode.
                if squared_length <= 1.0 or (damping == 1.0 and squared_length < INFINITY):
                    for j in range(self.n_targets):
                        trial_point[j] = y[j] + step_fraction * self.step[j]
                    self.clip_to_limits(trial_point)
                    if squared_length < MIN_SQUARED_STEP:
                        memcpy(y, trial_point, n_bytes)
                        return log_density
                    trial_log_density = self.compute_log_density(trial_point)
                    if trial_log_density >= (
                        log_density - ASCENT_TOLERANCE * (1.0 + fabs(log_density))
                    ):
                        break
                if damping == 1.0:
                    step_fraction *= 0.5
                    if not self.is_warped or step_fraction < MIN_STEP_FRACTION:
                        return log_density
                damping = minimum(maximum(DAMPING_GROWTH * damping, MIN_DAMPING), 1.0)
            # Far from the origin, the step can be smaller than the spacing of doubles.
            if not memcmp(y, trial_point, n_bytes):
                break
            memcpy(y, trial_point, n_bytes)
            log_density = trial_log_density
        return log_density
