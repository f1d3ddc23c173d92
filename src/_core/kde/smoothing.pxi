"""The inner loops of univariate density estimation."""

import numpy as np

from libc.math cimport M_PI, fabs, pow, sqrt
from simd.vecmath cimport exp_negative, log, maximum, minimum

cdef enum:
    # Independent partial sums let the compiler keep a sum in one vector register.
    N_PARTIAL_SUMS = 8
    # Cosine terms are processed in stack buffers of this length, a multiple of N_PARTIAL_SUMS.
    COSINE_BLOCK_SIZE = 64
    # EM tests convergence only after this iteration, since a new kernel can start slowly.
    MIN_EM_ITERATIONS = 4
    # Most blocks of this size have no value in a tail, which one vectorized test shows.
    TAIL_BLOCK_SIZE = 32
    # Cells are located a block at a time, in a loop that vectorizes.
    BINNING_BLOCK_SIZE = 256

cdef extern from *:
    # A floor on the exponent of a kernel, which keeps products clear of slow subnormal numbers.
    const double MIN_KERNEL_EXPONENT "(-300.0)"
    # These floors keep the logarithms and quotients of a collapsed kernel finite.
    const double MIN_KERNEL_VARIANCE "1e-26"
    const double MIN_KERNEL_WEIGHT "1e-30"
    # A floor on sums that are later used as divisors.
    const double MIN_DIVISOR "1e-200"


def bin_linearly(
    const double[::1] x, const double[::1] weights, double origin, double spacing, double[::1] out
):
    """Add each weight to the two nodes around its `x`, by linear interpolation.

    `out[j]` belongs to the node `origin + j * spacing`. Values outside the grid go to its end
    nodes. If `weights` is None, every weight is 1.
    """
    cdef int indices[BINNING_BLOCK_SIZE]
    cdef double fractions[BINNING_BLOCK_SIZE]
    cdef int last_index = out.shape[0] - 1
    cdef Py_ssize_t start, n, i
    cdef double inverse_spacing = 1.0 / spacing, position, weight, upper_weight
    cdef bint is_weighted = weights is not None
    with nogil:
        for start from 0 <= start < x.shape[0] by BINNING_BLOCK_SIZE:
            n = min(<Py_ssize_t>BINNING_BLOCK_SIZE, x.shape[0] - start)
            for i in range(n):
                position = (x[start + i] - origin) * inverse_spacing
                position = minimum(maximum(position, 0.0), last_index)
                indices[i] = min(<int>position, last_index - 1)
                fractions[i] = position - indices[i]
            for i in range(n):
                weight = weights[start + i] if is_weighted else 1.0
                upper_weight = weight * fractions[i]
                out[indices[i]] += weight - upper_weight
                out[indices[i] + 1] += upper_weight


def extract_tails(const double[::1] x, double low, double high, double[::1] out):
    """Copy the values that are at most `low` or at least `high` to `out`, and return their count.

    `out` is as long as `x`.
    """
    cdef Py_ssize_t count = 0, start, n, i
    cdef long n_outside
    cdef const double* block
    with nogil:
        for start from 0 <= start < x.shape[0] by TAIL_BLOCK_SIZE:
            block, n = &x[start], min(<Py_ssize_t>TAIL_BLOCK_SIZE, x.shape[0] - start)
            if n == TAIL_BLOCK_SIZE:
                n_outside = 0
                for i in range(TAIL_BLOCK_SIZE):
                    n_outside += (block[i] <= low) | (block[i] >= high)
                if not n_outside:
                    continue
            for i in range(n):
                out[count] = block[i]
                count += (block[i] <= low) | (block[i] >= high)
    return count


cdef double compute_roughness(const double[::1] power, int order, double time) noexcept nogil:
    """Return the integral of the squared derivative of `order`, after diffusion for `time`."""
    cdef double terms[COSINE_BLOCK_SIZE]
    cdef double squared_frequencies[COSINE_BLOCK_SIZE]
    cdef double partial_sums[N_PARTIAL_SUMS]
    cdef double frequency_step = M_PI / (power.shape[0] - 1), result = 0.0
    # Later terms are damped by a factor of exp(-100) or less.
    cdef int n_terms = <int>minimum(2.0 + 10.0 / (frequency_step * sqrt(time)), power.shape[0])
    cdef int start, n, k, j, _factor
    for j in range(N_PARTIAL_SUMS):
        partial_sums[j] = 0.0
    for start from 0 <= start < n_terms by COSINE_BLOCK_SIZE:
        n = min(<int>COSINE_BLOCK_SIZE, n_terms - start)
        for k in range(COSINE_BLOCK_SIZE):
            squared_frequencies[k] = (frequency_step * (start + k)) * (frequency_step * (start + k))
            terms[k] = 0.0
        for k in range(n):
            terms[k] = power[start + k] * exp_negative(-squared_frequencies[k] * time)
        for _factor in range(order):
            for k in range(COSINE_BLOCK_SIZE):
                terms[k] *= squared_frequencies[k]
        for k from 0 <= k < COSINE_BLOCK_SIZE by N_PARTIAL_SUMS:
            for j in range(N_PARTIAL_SUMS):
                partial_sums[j] += terms[k + j]
    for j in range(N_PARTIAL_SUMS):
        result += partial_sums[j]
    return maximum(result * frequency_step / (2.0 * M_PI), MIN_DIVISOR)


def compute_plug_in_time(const double[::1] power, double weight_sum, double time):
    """Apply Botev's map to `time`. Its fixed point is the squared bandwidth, in grid cells.

    `power` holds the squared cosine coefficients of the binned density. The roughness of each
    derivative, from the seventh down, sets the time at which the next one is estimated.
    """
    cdef double roughness = compute_roughness(power, 7, time), constant
    # (2 order - 1)!!, starting at order 6.
    cdef double double_factorial = 10395.0
    cdef int order
    for order in range(6, 1, -1):
        constant = (1.0 + pow(0.5, order + 0.5)) / 3.0 * double_factorial * sqrt(2.0 / M_PI)
        time = pow(constant / (weight_sum * roughness), 2.0 / (3 + 2 * order))
        roughness = compute_roughness(power, order, time)
        double_factorial /= 2 * order - 1
    return pow(2.0 * sqrt(M_PI) * weight_sum * roughness, -0.4)


def diffuse_masses(
    const double[::1] pilot, const double[::1] conductances, const double[::1] masses,
    double[::1] out, double[::1] diagonal,
):
    """Take two implicit diffusion steps between cells: out = (P (P + L)**-1)**2 masses.

    P is the diagonal matrix of `pilot`, and L is the Laplacian of the path graph whose edge
    weights are `conductances`. `diagonal` receives the diagonal of the two-step matrix, which is
    the fraction of each cell's mass that stays in the cell.

    The tridiagonal elimination combines conductances in series, so it never subtracts. LAPACK's
    elimination would cancel the pilot mass of a cell when that is far below its conductances.
    """
    cdef Py_ssize_t n = pilot.shape[0], i, _step
    cdef double[:, ::1] scratch = np.empty((3, n))
    # left[i] is the conductance to ground of cells 0 to i, and `right` is that of the cells after
    # i. The derivatives are with respect to a common factor on P.
    cdef double[::1] left = scratch[0], left_derivative = scratch[1], multipliers = scratch[2]
    cdef double right = 0.0, right_derivative = 0.0, factor, potential
    with nogil:
        left[0] = left_derivative[0] = pilot[0]
        for i in range(n - 1):
            multipliers[i] = conductances[i] / (conductances[i] + left[i])
            left[i + 1] = pilot[i + 1] + multipliers[i] * left[i]
            left_derivative[i + 1] = (
                pilot[i + 1] + multipliers[i] * multipliers[i] * left_derivative[i])
        for i in range(n - 1, -1, -1):
            factor = 1.0 / (left[i] + right)
            diagonal[i] = (pilot[i] * factor) * ((left_derivative[i] + right_derivative) * factor)
            if i:
                factor = conductances[i - 1] / (conductances[i - 1] + pilot[i] + right)
                right = factor * (pilot[i] + right)
                right_derivative = factor * factor * (pilot[i] + right_derivative)
            out[i] = masses[i]
        for _step in range(2):
            for i in range(n - 1):
                out[i + 1] += multipliers[i] * out[i]
            potential = out[n - 1] / left[n - 1]
            out[n - 1] = potential * pilot[n - 1]
            for i in range(n - 2, -1, -1):
                potential = multipliers[i] * potential + out[i] / (conductances[i] + left[i])
                out[i] = potential * pilot[i]


cdef inline double dot_product(const double* a, const double* b, Py_ssize_t n) noexcept nogil:
    """Return the sum of a[i] * b[i]. `n` must be a multiple of N_PARTIAL_SUMS."""
    cdef double partial_sums[N_PARTIAL_SUMS]
    cdef double result = 0.0
    cdef Py_ssize_t i, j
    for j in range(N_PARTIAL_SUMS):
        partial_sums[j] = 0.0
    for i from 0 <= i < n by N_PARTIAL_SUMS:
        for j in range(N_PARTIAL_SUMS):
            partial_sums[j] += a[i + j] * b[i + j]
    for j in range(N_PARTIAL_SUMS):
        result += partial_sums[j]
    return result


def fit_mixture(
    const double[:, ::1] images, const double[::1] counts, const double[::1] variances,
    const double[::1] penalties, const double[::1] background, double[:, ::1] kernels,
    int max_iter, double tol,
):
    """Run EM for a Gaussian mixture on groups of values, and return the log-likelihood.

    The values of a group have the same responsibilities. Row 0 of `images` holds the group means,
    and each further row holds their reflections in one boundary. The number of groups must be a
    multiple of 8. `background` is a fixed density that is added to the mixture's. The sum of
    squares of each kernel is increased by the weighted mean of its groups' `penalties`. The rows
    of `kernels`, (weight, mean, variance), are updated in place.
    """
    cdef Py_ssize_t n_images = images.shape[0], n = images.shape[1], n_kernels = kernels.shape[0]
    cdef double[:, :, ::1] terms = np.empty((n_kernels, n_images, n))
    cdef double[:, ::1] scratch = np.empty((4, n))
    # The density at each group, which is then replaced by count / density.
    cdef double* ratios = &scratch[0, 0]
    cdef double* log_densities = &scratch[1, 0]
    cdef double* weighted_responsibilities = &scratch[2, 0]
    cdef double* offsets = &scratch[3, 0]
    # The M-step reuses the buffer of the log densities.
    cdef double* squares = log_densities
    cdef double* term
    cdef double log_likelihood = 0.0, previous, max_density, exponent_factor, mean, offset
    cdef double mass, mass_sum, offset_sum, square_sum, penalty
    cdef Py_ssize_t iteration, k, m, i
    with nogil:
        for iteration in range(max_iter + 1):
            for i in range(n):
                ratios[i] = background[i]
            for k in range(n_kernels):
                max_density = kernels[k, 0] / sqrt(2.0 * M_PI * kernels[k, 2])
                mean, exponent_factor = kernels[k, 1], -0.5 / kernels[k, 2]
                for m in range(n_images):
                    term = &terms[k, m, 0]
                    for i in range(n):
                        offset = images[m, i] - mean
                        term[i] = max_density * exp_negative(maximum(
                            exponent_factor * (offset * offset + variances[i]), MIN_KERNEL_EXPONENT
                        ))
                        ratios[i] += term[i]
            for i in range(n):
                log_densities[i] = log(ratios[i])
                ratios[i] = counts[i] / ratios[i]
            previous, log_likelihood = log_likelihood, dot_product(log_densities, &counts[0], n)
            if iteration == max_iter or (
                iteration > MIN_EM_ITERATIONS and fabs(log_likelihood - previous) < tol
            ):
                break
            mass_sum = 0.0
            for k in range(n_kernels):
                mean, mass = kernels[k, 1], MIN_DIVISOR
                offset_sum, square_sum, penalty = 0.0, 0.0, 0.0
                for m in range(n_images):
                    term = &terms[k, m, 0]
                    for i in range(n):
                        weighted_responsibilities[i] = term[i] * ratios[i]
                        offsets[i] = images[m, i] - mean
                        squares[i] = offsets[i] * offsets[i] + variances[i]
                    mass += dot_product(term, ratios, n)
                    offset_sum += dot_product(weighted_responsibilities, offsets, n)
                    square_sum += dot_product(weighted_responsibilities, squares, n)
                    penalty += dot_product(weighted_responsibilities, &penalties[0], n)
                offset = offset_sum / mass
                kernels[k, 0], kernels[k, 1] = mass, mean + offset
                kernels[k, 2] = maximum(square_sum / mass - offset * offset, MIN_KERNEL_VARIANCE)
                kernels[k, 2] += penalty / mass / maximum(mass, 1.0)
                mass_sum += mass
            for k in range(n_kernels):
                kernels[k, 0] = maximum(kernels[k, 0] / mass_sum, MIN_KERNEL_WEIGHT)
    return log_likelihood
