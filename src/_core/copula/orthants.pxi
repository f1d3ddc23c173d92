"""The CDFs of correlated standard normals."""

import numpy as np

cimport libc.math as libm
from libc.math cimport fabs, sqrt
from mixture1d.normal_scores cimport apply_halley_step, normal_cdf
from mixture1d.tails cimport approximate_normal_score
from simd.normal cimport scaled_normal_tail
from simd.tiles cimport sum_array
from simd.vecmath cimport exp_negative, log_unchecked, maximum, minimum

cdef enum:
    # Points or draws in one vectorized pass. Their buffers fit in the L1 cache.
    ORTHANT_BLOCK_SIZE = 256
    # With this many draws the error of a typical row is a few parts in 10,000.
    MIN_ORTHANT_DRAWS = 1024
    # Newton's method usually needs 2 to 8 steps, and no halving.
    MAX_TILTING_STEPS = 40
    MAX_STEP_HALVINGS = 20
    # A product of this many scaled tails cannot underflow.
    MAX_PRODUCT_LENGTH = 16

cdef extern from *:
    # The normal tail beyond this limit underflows to 0. It matches MAX_ABS_LIMIT of orthants.py.
    const double UNBOUNDED_LIMIT "40.0"
    # A component is skipped if it can add at most this fraction to the probability so far.
    const double NEGLIGIBLE_FRACTION "1e-13"
    # One block of draws suffices for a component that adds less than this fraction.
    const double MINOR_FRACTION "1e-2"
    # Sampling continues while independent draws would have a larger relative standard error.
    # That of quasi-random draws is several times smaller.
    const double MAX_RELATIVE_ERROR "2e-2"
    # Any tilting is unbiased, so this sum of squared residuals is accurate enough.
    const double TILTING_TOLERANCE "1e-4"
    # A tilting of smaller squared norm removes little variance, and its singular derivative at the
    # faces of the unit cube slows the convergence of quasi-random draws.
    const double MIN_SQUARED_TILTING "0.1"
    # Below this limit the moments of a truncated normal lose their digits to cancellation.
    const double ASYMPTOTIC_LIMIT "-100.0"


def add_bivariate_cdf(
    const double[:, ::1] limits, double sign, const double[:, ::1] quadrature, double weight,
    double[::1] out,
):
    """Add `weight` times the CDF at (2, n) finite limits, for a correlation with this `sign`.

    The CDF is that under independence, plus the integral of the density over correlations cos(a).
    The rows of `quadrature` hold its weights, 1 / sin(a)**2 and 1 / (1 + cos(a)).
    """
    cdef double half_squared_differences[ORTHANT_BLOCK_SIZE]
    cdef double limit_products[ORTHANT_BLOCK_SIZE]
    cdef double integrals[ORTHANT_BLOCK_SIZE]
    cdef double a, b, node_weight
    cdef Py_ssize_t start, n, node, t
    with nogil:
        for start from 0 <= start < out.shape[0] by ORTHANT_BLOCK_SIZE:
            n = min(<Py_ssize_t>ORTHANT_BLOCK_SIZE, out.shape[0] - start)
            for t in range(n):
                a, b = limits[0, start + t], sign * limits[1, start + t]
                half_squared_differences[t] = 0.5 * (a - b) * (a - b)
                limit_products[t], integrals[t] = a * b, 0.0
            for node in range(quadrature.shape[1]):
                node_weight = sign * quadrature[0, node]
                a, b = quadrature[1, node], quadrature[2, node]
                for t in range(n):
                    integrals[t] += node_weight * exp_negative(
                        -a * half_squared_differences[t] - b * limit_products[t])
            for t in range(n):
                a, b = normal_cdf(limits[0, start + t]), normal_cdf(limits[1, start + t])
                out[start + t] += weight * minimum(
                    maximum(a * b + integrals[t], 0.0), minimum(a, b))


cdef struct TruncatedNormal:
    # For a standard normal Z below t: -E[Z], E[t - Z] and Var[Z].
    double hazard, excess, variance


cdef inline TruncatedNormal truncate_normal(double t) noexcept nogil:
    cdef double scaled_tail = scaled_normal_tail(fabs(t)), height = exp_negative(-0.5 * t * t)
    cdef TruncatedNormal result
    result.hazard = 0.3989422804014327 * (
        1.0 / scaled_tail if t < 0.0 else height / (1.0 - scaled_tail * height))
    if t < ASYMPTOTIC_LIMIT:
        result.excess, result.variance = (2.0 / (t * t) - 1.0) / t, 1.0 / (t * t)
    else:
        result.excess = t + result.hazard
        result.variance = 1.0 - result.hazard * result.excess
    return result


cdef class TiltedOrthant:
    """P(Y <= limits) for correlated standard normals Y, by minimax tilting (Botev 2017).

    With Y = D (I + L) Z for a diagonal D and a strictly lower triangular L, the event is that each
    Z[a] is below u[a] - (L Z)[a], where u = limits / D. Each Z[a] in turn is drawn below its limit
    from a normal with mean tilts[a], and the likelihood ratios are averaged. The tilts minimize the
    maximum ratio, which keeps the relative error small in the tail. An instance serves one thread.
    """

    cdef const double[:, ::1] correlation, draws
    # The number of variables that have a limit, and their columns in the order of sampling.
    cdef Py_ssize_t size
    cdef Py_ssize_t[::1] order
    # A variable that is correlated with no other is not sampled. Its probability is a factor.
    cdef const Py_ssize_t[::1] correlation_counts
    cdef double independent_probability
    # `factor` is L, and `gram` is (I + L) (I + L)^T - I.
    cdef double[:, ::1] factor, gram, system, samples
    cdef double[::1] limits, tilts, scales, variances
    # The iterate t of Newton's method: each limit minus its tilt, at the saddle point.
    cdef double[::1] iterate, previous, step, residuals, hazards, roots

    def __cinit__(self, correlation, draws):
        self.correlation, self.draws = correlation, draws
        d = len(correlation)
        self.correlation_counts = np.count_nonzero(correlation, axis=1)
        self.order, self.samples = np.empty(d, np.intp), np.empty((d, ORTHANT_BLOCK_SIZE))
        self.factor, self.gram, self.system = np.empty((3, d, d + 1))
        self.limits, self.tilts, self.scales, self.variances = np.empty((4, d))
        self.iterate, self.previous, self.step, self.residuals, self.hazards, self.roots = (
            np.empty((6, d)))

    cdef double load_limits(self, const double[:, ::1] limits, Py_ssize_t row) noexcept nogil:
        """Select the correlated variables that have a limit, and return their lowest limit."""
        cdef double min_limit = UNBOUNDED_LIMIT
        cdef Py_ssize_t size = 0, j
        self.independent_probability = 1.0
        for j in range(limits.shape[0]):
            if limits[j, row] >= UNBOUNDED_LIMIT:
                continue
            if self.correlation_counts[j] == 1:
                self.independent_probability *= normal_cdf(limits[j, row])
            else:
                self.order[size], self.limits[size] = j, limits[j, row]
                size, min_limit = size + 1, minimum(min_limit, limits[j, row])
        self.size = size
        return min_limit

    cdef void factorize_with_pivoting(self) noexcept nogil:
        """Compute u and L. The next variable is the least likely to be below its limit.

        That probability is taken at the truncated means of the earlier variables, which also give
        the first iterate. `residuals` holds each limit minus its conditional mean.
        """
        cdef Py_ssize_t size = self.size, a, b, c, pivot
        cdef double value, hazard
        for a in range(size):
            self.variances[a], self.residuals[a] = 1.0, self.limits[a]
        for a in range(size):
            pivot = a
            for b in range(a, size):
                self.scales[b] = sqrt(maximum(self.variances[b], 1e-16))
                self.iterate[b] = self.residuals[b] / self.scales[b]
                pivot = b if self.iterate[b] < self.iterate[pivot] else pivot
            self.order[a], self.order[pivot] = self.order[pivot], self.order[a]
            self.limits[a], self.limits[pivot] = self.limits[pivot], self.limits[a]
            self.scales[a], self.iterate[a] = self.scales[pivot], self.iterate[pivot]
            self.variances[pivot], self.residuals[pivot] = self.variances[a], self.residuals[a]
            for c in range(a):
                self.factor[a, c], self.factor[pivot, c] = self.factor[pivot, c], self.factor[a, c]
            hazard = truncate_normal(self.iterate[a]).hazard
            for b in range(a + 1, size):
                value = self.correlation[self.order[a], self.order[b]]
                for c in range(a):
                    value -= self.factor[a, c] * self.factor[b, c]
                self.factor[b, a] = value = value / self.scales[a]
                self.variances[b] -= value * value
                self.residuals[b] += value * hazard
        for a in range(size):
            self.limits[a] /= self.scales[a]
            for c in range(a):
                self.factor[a, c] /= self.scales[a]
            for b in range(size):
                self.gram[a, b] = self.correlation[self.order[a], self.order[b]] / (
                    self.scales[a] * self.scales[b])
            self.gram[a, a] -= 1.0

    cdef double compute_residuals(self) noexcept nogil:
        """Write u + gram h(t) - t for the hazards h, and return its sum of squares."""
        cdef Py_ssize_t size = self.size, a, b
        cdef TruncatedNormal moments
        cdef double squared_norm = 0.0
        for a in range(size):
            self.residuals[a] = self.limits[a] - self.iterate[a]
        for a in range(size):
            moments = truncate_normal(self.iterate[a])
            self.hazards[a], self.variances[a] = moments.hazard, moments.variance
            self.roots[a] = sqrt(moments.hazard * moments.excess)
            for b in range(size):
                self.residuals[b] += self.gram[a, b] * moments.hazard
        for a in range(size):
            squared_norm += self.residuals[a] * self.residuals[a]
        return squared_norm

    cdef void compute_newton_step(self) noexcept nogil:
        """Solve (I + gram R**2) step = residuals through I + R gram R, where R**2 = -h'(t)."""
        cdef Py_ssize_t size = self.size, a, b, c
        cdef double* row
        cdef double value
        for a in range(size):
            for b in range(a, size):
                self.system[a, b] = self.roots[a] * self.gram[a, b] * self.roots[b]
            self.system[a, a] += 1.0
            self.system[a, size] = self.roots[a] * self.residuals[a]
            self.step[a] = self.residuals[a]
        for a in range(size):
            row = &self.system[a, 0]
            for b in range(a + 1, size):
                value = row[b] / row[a]
                for c in range(b, size + 1):
                    self.system[b, c] -= value * row[c]
        for a in range(size - 1, -1, -1):
            value = self.system[a, size] / self.system[a, a]
            for b in range(a):
                self.system[b, size] -= self.system[b, a] * value
            for b in range(size):
                self.step[b] -= self.gram[a, b] * self.roots[a] * value

    cdef void compute_tilts(self) noexcept nogil:
        """Write -L^T h(t) at the saddle point, or zeros if that is small or was not found."""
        cdef double squared_norm = self.compute_residuals(), trial_norm, length
        cdef Py_ssize_t size = self.size, a, b, _step, _halving
        for _step in range(MAX_TILTING_STEPS):
            if not squared_norm > TILTING_TOLERANCE:
                break
            self.compute_newton_step()
            for a in range(size):
                self.previous[a] = self.iterate[a]
            length = 1.0
            for _halving in range(MAX_STEP_HALVINGS):
                for a in range(size):
                    self.iterate[a] = self.previous[a] + length * self.step[a]
                trial_norm, length = self.compute_residuals(), 0.5 * length
                if trial_norm < squared_norm:
                    break
            squared_norm = trial_norm
        length = 0.0
        for a in range(size):
            self.tilts[a] = 0.0
            for b in range(a + 1, size):
                self.tilts[a] -= self.factor[b, a] * self.hazards[b]
            length += self.tilts[a] * self.tilts[a]
        if not (squared_norm <= TILTING_TOLERANCE and length > MIN_SQUARED_TILTING):
            for a in range(size):
                self.tilts[a] = 0.0

    cdef void compute_ratios(self, Py_ssize_t start, double* ratios) noexcept nogil:
        """Write the likelihood ratios of the block of draws from `start`.

        A tail probability is kept as a factor and an exponent, since it may underflow alone.
        """
        cdef double shifted[ORTHANT_BLOCK_SIZE]
        cdef double masses[ORTHANT_BLOCK_SIZE]
        cdef double log_tails[ORTHANT_BLOCK_SIZE]
        cdef double exponents[ORTHANT_BLOCK_SIZE]
        cdef double products[ORTHANT_BLOCK_SIZE]
        cdef double z[ORTHANT_BLOCK_SIZE]
        cdef double tilt, value, exponent
        cdef const double* uniforms
        cdef double* samples
        cdef Py_ssize_t a, b, t
        for t in range(ORTHANT_BLOCK_SIZE):
            products[t], exponents[t] = 1.0, 0.0
        for a in range(self.size):
            tilt, value = self.tilts[a], self.limits[a]
            for t in range(ORTHANT_BLOCK_SIZE):
                shifted[t] = value - tilt
            for b in range(a):
                value, samples = self.factor[a, b], &self.samples[b, 0]
                for t in range(ORTHANT_BLOCK_SIZE):
                    shifted[t] -= value * samples[t]
            for t in range(ORTHANT_BLOCK_SIZE):
                masses[t] = scaled_normal_tail(minimum(fabs(shifted[t]), 1e10))
            for t in range(ORTHANT_BLOCK_SIZE):
                exponent = -0.5 * minimum(shifted[t] * shifted[t], 1e20)
                value = 1.0 - masses[t] * exp_negative(exponent)
                masses[t] = masses[t] if shifted[t] < 0.0 else value
                log_tails[t] = exponent if shifted[t] < 0.0 else 0.0
                products[t] *= masses[t]
                exponents[t] += log_tails[t]
            if a == self.size - 1:
                break
            if a % MAX_PRODUCT_LENGTH == MAX_PRODUCT_LENGTH - 1:
                for t in range(ORTHANT_BLOCK_SIZE):
                    exponents[t] += log_unchecked(products[t])
                    products[t] = 1.0
            uniforms, samples = &self.draws[a, start], &self.samples[a, 0]
            for t in range(ORTHANT_BLOCK_SIZE):
                masses[t] *= uniforms[t]
                log_tails[t] += log_unchecked(maximum(minimum(masses[t], 1.0 - masses[t]), 1e-300))
            for t in range(ORTHANT_BLOCK_SIZE):
                z[t] = approximate_normal_score(sqrt(-2.0 * log_tails[t]))
            for t in range(ORTHANT_BLOCK_SIZE):
                shifted[t] = scaled_normal_tail(z[t])
            for t in range(ORTHANT_BLOCK_SIZE):
                value = apply_halley_step(z[t], shifted[t], log_tails[t])
                value = value if masses[t] > 0.5 else -value
                samples[t] = tilt + value
                exponents[t] -= tilt * (0.5 * tilt + value)
        for t in range(ORTHANT_BLOCK_SIZE):
            ratios[t] = exp_negative(minimum(exponents[t] + log_unchecked(products[t]), 0.0))

    cdef double estimate_probability(self, double others) noexcept nogil:
        """Return the probability, with an error that is small beside its sum with `others`."""
        cdef double ratios[ORTHANT_BLOCK_SIZE]
        cdef double ratio_sum = 0.0, square_sum = 0.0, unit = 1.0, mean = 0.0
        cdef Py_ssize_t n_draws = 0, t
        while n_draws < self.draws.shape[1]:
            self.compute_ratios(n_draws, ratios)
            n_draws += ORTHANT_BLOCK_SIZE
            ratio_sum += sum_array(ratios, ORTHANT_BLOCK_SIZE)
            mean = ratio_sum / n_draws
            if n_draws == ORTHANT_BLOCK_SIZE:
                if mean <= MINOR_FRACTION * others:
                    break
                # In this unit the squares do not underflow.
                unit = maximum(mean + others, 1e-300)
            for t in range(ORTHANT_BLOCK_SIZE):
                ratios[t] = (ratios[t] / unit) * (ratios[t] / unit)
            square_sum += sum_array(ratios, ORTHANT_BLOCK_SIZE)
            # Sobol points are balanced when their number is a power of 2.
            if n_draws >= MIN_ORTHANT_DRAWS and not n_draws & (n_draws - 1) and (
                square_sum / n_draws - (mean / unit) * (mean / unit)
                <= n_draws * libm.pow(MAX_RELATIVE_ERROR * (mean + others) / unit, 2.0)
            ):
                break
        return mean

    def add_cdf(self, const double[:, ::1] limits, double weight, double[::1] out):
        """Add `weight` times the CDF at (d, n) finite limits, unless negligible beside `out`.

        `draws` must have d - 1 rows of uniforms, and a multiple of ORTHANT_BLOCK_SIZE columns.
        """
        cdef Py_ssize_t row
        cdef double probability, factor
        with nogil:
            for row in range(out.shape[0]):
                probability = normal_cdf(self.load_limits(limits, row))
                factor = weight * self.independent_probability
                if factor * probability <= NEGLIGIBLE_FRACTION * out[row]:
                    continue
                if self.size > 1:
                    self.factorize_with_pivoting()
                    self.compute_tilts()
                    probability = minimum(probability, self.estimate_probability(out[row] / factor))
                out[row] += factor * probability
