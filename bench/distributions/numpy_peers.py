"""Mixtures in vectorised NumPy and SciPy, as optimized baselines for the benchmarks.

Arrays are kernel-major, (K, n) or a shared (K, 1), and are taken in blocks that stay in cache. What
the rows share is tabulated once a call and applied by BLAS. Searches start in single precision.
"""

import numpy as np
from scipy.special import erf, i0e, i1e, ive, ndtr, ndtri

from mdnreg.distributions import JointMixture, Warped

SQRT_2PI = np.sqrt(2 * np.pi)
RNG = np.random.default_rng(0)


def make_numpy_peer(dist):
    if isinstance(dist, Warped):
        return WarpedPeer(dist)
    if isinstance(dist, JointMixture):
        return JointPeer(dist)
    is_shared = dist._shares_kernels and len(dist) > 1
    peer_classes = (
        (CircularPeer, SharedCircularPeer) if dist.period else (GaussianPeer, SharedGaussianPeer)
    )
    return peer_classes[is_shared](dist, is_shared)


def make_rows_contiguous(block):
    return block if block.strides[-1] == 8 else np.ascontiguousarray(block)


def sum_over_kernels(weights, terms):
    return np.einsum("k...,k...->...", weights, terms)


def solve_bracketed(compute_residual, y, low, high):
    """Newton's method in a bracket. `compute_residual` returns an increasing error and a step."""
    rows = np.arange(len(y))
    while rows.size:
        x = y[rows]
        error, step = compute_residual(rows, x)
        low[rows] = a = np.where(error < 0, x, low[rows])
        high[rows] = b = np.where(error > 0, x, high[rows])
        x = x - step
        # Newton's method alone can cycle between the ends of the bracket.
        is_safe = (x >= a) & (x <= b) & (abs(step) <= 0.75 * (b - a))
        y[rows] = np.where(is_safe, x, (a + b) / 2)
        rows = rows[(abs(error) > np.where(is_safe, 1e-7, 1e-13)) & (b - a > 1e-15 * abs(a))]
    return y


def bracket_quantile(grid, cdf, u):
    """Return the interpolated quantile and the endpoints of its cell, from a (G, n) CDF table."""
    cell, rows = np.clip((cdf <= u).sum(axis=0), 1, len(grid) - 1), np.arange(len(u))
    low, high, below, above = grid[cell - 1], grid[cell], cdf[cell - 1, rows], cdf[cell, rows]
    return low + (high - low) * (u - below) / (above - below), low, high


def select_kernels(weights):
    """Draw a kernel index for each row. This loop is twice as fast as `cumsum`."""
    remainder, kernels = RNG.random(weights.shape[1]), np.zeros(weights.shape[1], np.int16)
    for row in weights[:-1]:
        remainder -= row
        kernels += remainder >= 0
    return kernels


def folded_normal_mean(offsets, scales):
    z = offsets / scales
    return offsets * erf(z * 0.5**0.5) + (2 / SQRT_2PI) * scales * gaussian(z)


def gaussian(z):
    """Return exp(-z**2 / 2), clipped because NumPy's exp is ten times slower on underflow."""
    exponents = z * z
    exponents *= -0.5
    min_exponent = -700 if z.dtype == np.float64 else -60
    return np.exp(np.maximum(exponents, min_exponent, out=exponents), out=exponents)


class Peer:
    """``peer.run_method("logpdf", y)`` calls that method on each block of the parameters."""

    def __init__(self, dist, is_shared):
        rows = slice(1 if is_shared else None)
        self.radius = (dist.period or 0) / (2 * np.pi)
        self.arrays = dist.weights.T, dist.means[rows].T, dist.scales[rows].T

    def run_method(self, name, *values):
        n_kernels, n = self.arrays[0].shape
        method, tables = getattr(self, name), self.build_tables(name)
        # These methods read each value once, so they gain nothing from the cache or from a copy.
        arrange = np.asarray if name in ("sample", "mean") else make_rows_contiguous
        size = self.get_block_size(name, n_kernels, tables)
        arrays = *self.arrays, *values
        blocks = (
            [a if a.shape[-1] == 1 else arrange(a[..., start : start + size]) for a in arrays]
            for start in range(0, n, size)
        )
        with np.errstate(all="ignore"):
            return np.concatenate([method(*block, *tables) for block in blocks], axis=-1)

    def get_block_size(self, name, n_kernels, tables):
        return 16_000 if name in ("sample", "mean") else max(400, 32_000 // n_kernels)

    def build_tables(self, name):
        return ()

    def logpdf(self, weights, means, scales, y):
        return np.log(self.pdf(weights, means, scales, y))

    def pdf(self, weights, means, scales, y):
        return sum_over_kernels(
            weights * self.compute_max_densities(scales), self.evaluate_kernels(y, means, scales)
        )

    def responsibilities(self, weights, means, scales, y):
        terms = (
            weights * self.compute_max_densities(scales) * self.evaluate_kernels(y, means, scales)
        )
        return terms / terms.sum(axis=0)

    def logcdf(self, *arguments):
        return np.log(self.cdf(*arguments))

    def median(self, weights, means, scales, *tables):
        return self.icdf(weights, means, scales, np.full(weights.shape[1], 0.5), *tables)

    def interval(self, weights, means, scales, coverage, *tables):
        levels = (1 - coverage) / 2, (1 + coverage) / 2
        return np.array([self.icdf(weights, means, scales, u, *tables) for u in levels])

    def sample(self, weights, means, scales):
        indices = select_kernels(weights), np.arange(weights.shape[1]) if means.shape[1] > 1 else 0
        return self.draw_from_kernels(means[indices], scales[indices])

    def mode(self, weights, means, scales):
        """Ascend from the mean of highest density, and from the best mean outside that basin."""
        coefficients = weights * self.compute_max_densities(scales)
        float32_arrays = [array.astype(np.float32) for array in (coefficients, means, scales)]
        densities = np.array(
            [
                sum_over_kernels(float32_arrays[0], self.evaluate_kernels(y, *float32_arrays[1:]))
                for y in float32_arrays[1]
            ]
        )
        rows = np.arange(weights.shape[1])
        first = self.maximize_density(
            coefficients, means, scales, means[densities.argmax(axis=0), rows]
        )
        densities[self.evaluate_kernels(first[0], means, scales) > 0.9] = 0
        second = self.maximize_density(
            coefficients, means, scales, means[densities.argmax(axis=0), rows]
        )
        return np.where(first[1] >= second[1], first[0], second[0])

    def maximize_density(self, coefficients, means, scales, y):
        """Apply Newton's method, damped by the mean-shift step, to the unconverged rows."""
        densities, rows, precisions = np.empty(len(y)), np.arange(len(y)), scales**-2
        for _ in range(30):
            terms, gradients, curvatures = self.compute_kernel_derivatives(
                y[rows], means, precisions
            )
            terms *= coefficients
            densities[rows], bound = terms.sum(axis=0), sum_over_kernels(terms, precisions)
            negative_hessian = (
                bound if curvatures is precisions else sum_over_kernels(terms, curvatures)
            )
            terms *= gradients
            negative_hessian = negative_hessian - sum_over_kernels(terms, gradients)
            local_scale = np.sqrt(densities[rows] / bound)
            step = terms.sum(axis=0) / np.where(negative_hessian > 0, negative_hessian, 0.2 * bound)
            y[rows] += np.clip(step, -0.5 * local_scale, 0.5 * local_scale)
            is_active = abs(step) > 1e-6 * local_scale
            if not is_active.any():
                break
            if is_active.mean() < 0.7:
                arrays = coefficients, means, precisions
                coefficients, means, precisions = (
                    a[:, is_active] if a.shape[1] > 1 else a for a in arrays
                )
                rows = rows[is_active]
        return y % (2 * np.pi * self.radius) if self.radius else y, densities


class GaussianPeer(Peer):
    def compute_max_densities(self, scales):
        return (1 / SQRT_2PI) / scales

    def evaluate_kernels(self, y, means, scales):
        z = y - means
        z /= scales
        return gaussian(z)

    def compute_kernel_derivatives(self, y, means, precisions):
        """Return the unnormalized kernels, and the gradient and negative Hessian of their logs."""
        offsets = means - y
        gradients = offsets * precisions
        offsets *= gradients
        offsets *= -0.5
        return np.exp(np.maximum(offsets, -200, out=offsets), out=offsets), gradients, precisions

    def draw_from_kernels(self, means, scales):
        return means + scales * RNG.standard_normal(len(means))

    def cdf(self, weights, means, scales, y):
        return sum_over_kernels(weights, ndtr((y - means) / scales))

    def mean(self, weights, means, scales):
        return sum_over_kernels(weights, means) if means.shape[1] > 1 else means[:, 0] @ weights

    def variance(self, weights, means, scales):
        return sum_over_kernels(
            weights, (means - sum_over_kernels(weights, means)) ** 2 + scales**2
        )

    def icdf(self, weights, means, scales, u):
        kernel_quantiles = means + scales * ndtri(u)
        start = (
            sum_over_kernels(weights, kernel_quantiles),
            kernel_quantiles.min(axis=0),
            kernel_quantiles.max(axis=0),
        )
        return self.refine_quantile(weights, means, scales, u, start)

    def refine_quantile(self, weights, means, scales, u, start):
        """Apply Newton's method to the log of the smaller tail probability."""
        side, mass = np.where(u > 0.5, -1.0, 1.0), np.minimum(u, 1 - u)

        def compute_residual(rows, y):
            arrays = weights, means, scales
            w, m, s = (a[:, rows] if a.shape[1] > len(rows) else a for a in arrays)
            z = side[rows] * (y - m) / s
            tail = sum_over_kernels(w, ndtr(z))
            error = side[rows] * np.log(tail / mass[rows])
            return error, error * tail * SQRT_2PI / sum_over_kernels(w / s, gaussian(z))

        return solve_bracketed(compute_residual, *start)

    def crps(self, weights, means, scales, y):
        variances = scales**2
        score = sum_over_kernels(
            weights, folded_normal_mean(y - means, scales) - weights * scales / np.pi**0.5
        )
        for k in range(1, len(weights)):
            pairs = folded_normal_mean(means[:k] - means[k], np.sqrt(variances[:k] + variances[k]))
            score -= weights[k] * sum_over_kernels(weights[:k], pairs)
        return score


class CircularPeer(Peer):
    """Tails and scores come from Fourier series, so small tails have only absolute accuracy."""

    def compute_max_densities(self, scales):
        return 1 / (2 * np.pi * self.radius * i0e((self.radius / scales) ** 2))

    def evaluate_kernels(self, y, means, scales):
        z = np.sin((y - means) * (0.5 / self.radius))
        z *= 2 * self.radius / scales
        return gaussian(z)

    def compute_kernel_derivatives(self, y, means, precisions):
        # NumPy vectorises the tangent in double precision, but not the sine or the cosine.
        tangents = np.tan((means - y) * (0.5 / self.radius))
        sines = 2 * tangents / (1 + tangents * tangents)
        versines = sines * tangents
        terms = np.exp(np.maximum(-(self.radius**2) * precisions * versines, -200))
        return terms, self.radius * precisions * sines, precisions * (1 - versines)

    def draw_from_kernels(self, means, scales):
        angles = RNG.vonmises(0.0, (self.radius / scales) ** 2)
        return (means + self.radius * angles) % (2 * np.pi * self.radius)

    def compute_resultants(self, weights, means, scales):
        concentrations = (self.radius / scales) ** 2
        lengths = i1e(concentrations) / i0e(concentrations)
        return sum_over_kernels(weights, lengths * np.exp(1j / self.radius * means))

    def mean(self, *kernels):
        return self.radius * (np.angle(self.compute_resultants(*kernels)) % (2 * np.pi))

    def variance(self, *kernels):
        return -2 * self.radius**2 * np.log(abs(self.compute_resultants(*kernels)))

    def compute_trigonometric_moments(self, weights, means, scales):
        """E exp(i j Y) for j from 1, with the ratios of Bessel functions by backward recurrence."""
        concentrations = (self.radius / scales) ** 2
        ratios, doubled = [0.0], 2 / concentrations
        for j in range(count_series_terms(concentrations), 0, -1):
            ratios.append(1 / (j * doubled + ratios[-1]))
        phase, terms, moments = np.exp(1j / self.radius * means), weights.astype(complex), []
        for ratio in ratios[:0:-1]:
            terms *= phase
            terms *= ratio
            moments.append(terms.sum(axis=0))
        return np.array(moments)

    def evaluate_series(self, moments, y):
        """Return the CDF and the density at y."""
        j = np.arange(1, len(moments) + 1)[:, None]
        phase = np.exp(-1j / self.radius * y)
        terms = moments * np.broadcast_to(phase, moments.shape).cumprod(axis=0)
        cdf = y / (2 * self.radius) + (1 / j[:, 0]) @ (moments.imag - terms.imag)
        return cdf / np.pi, (0.5 + terms.real.sum(axis=0)) / (np.pi * self.radius)

    def cdf(self, weights, means, scales, y, *tables):
        return self.evaluate_series(
            self.compute_trigonometric_moments(weights, means, scales, *tables), y
        )[0]

    def icdf(self, weights, means, scales, u, *tables):
        moments = self.compute_trigonometric_moments(weights, means, scales, *tables)
        j, angles = np.arange(1, len(moments) + 1), np.linspace(0, 2 * np.pi, 65)[:, None]
        basis = (1 - np.exp(-1j * j * angles)) / (np.pi * j)
        cdf = angles / (2 * np.pi) + (basis @ moments).imag

        def compute_residual(rows, y):
            mass, density = self.evaluate_series(moments[:, rows], y)
            return mass - u[rows], (mass - u[rows]) / density

        return solve_bracketed(
            compute_residual, *bracket_quantile(self.radius * angles[:, 0], cdf, u)
        )

    def crps(self, weights, means, scales, y, *tables):
        odd = self.compute_trigonometric_moments(weights, means, scales, *tables)[::2]
        phases = np.empty_like(odd)
        phases[0] = np.exp(-1j / self.radius * y)
        phases[1:] = phases[0] ** 2
        terms = (odd * phases.cumprod(axis=0)).real - (odd.real**2 + odd.imag**2) / 2
        return self.radius * (np.pi / 4 - 4 / np.pi * np.arange(1.0, 2 * len(odd), 2) ** -2 @ terms)


def count_series_terms(concentrations):
    return int(8 + 7.5 * np.sqrt(concentrations.max()))


class SharedKernelPeer(Peer):
    def make_grid(self):
        """Return points half a scale apart that cover the kernels' means."""
        _, means, scales = self.arrays
        low, high = (0, 2 * np.pi * self.radius) if self.radius else (means.min(), means.max())
        return np.linspace(low, high, int(2 * (high - low) / scales.min()) + 2)

    def build_tables(self, name):
        if name != "mode":
            return ()
        grid, (_, means, scales) = self.make_grid(), self.arrays
        table = self.compute_max_densities(scales) * self.evaluate_kernels(grid, means, scales)
        return grid, np.where(table > 1e-9 * table.max(), table, 0).astype(np.float32)

    def mode(self, weights, means, scales, grid, table):
        """Ascend from the grid's maximum, and from a second local maximum if it is close."""
        densities = np.maximum(weights, 1e-20).astype(np.float32).T @ table
        coefficients, rows = (
            weights * self.compute_max_densities(scales),
            np.arange(weights.shape[1]),
        )
        best_index = densities.argmax(axis=1)
        y, best_density = self.maximize_density(coefficients, means, scales, grid[best_index])
        densities[rows, best_index] = 0
        densities[:, 1:-1] *= (densities[:, 1:-1] > densities[:, 2:]) & (
            densities[:, 1:-1] > densities[:, :-2]
        )
        densities[rows, best_index - 1] = densities[rows, (best_index + 1) % len(grid)] = 0
        best_index = densities.argmax(axis=1)
        rows = rows[densities[rows, best_index] > 0.96 * best_density]
        if len(rows):
            other_mode, other_density = self.maximize_density(
                coefficients[:, rows], means, scales, grid[best_index[rows]]
            )
            y[rows] = np.where(other_density > best_density[rows], other_mode, y[rows])
        return y


class SharedGaussianPeer(SharedKernelPeer, GaussianPeer):
    def build_tables(self, name):
        _, means, scales = self.arrays
        if name == "crps":
            return (folded_normal_mean(means - means.T, np.hypot(scales, scales.T)),)
        if name not in ("icdf", "median", "interval"):
            return super().build_tables(name)
        grid = np.r_[(means - 9 * scales).min(), self.make_grid()[::2], (means + 9 * scales).max()]
        table = ndtr((grid - means) / scales).T
        return grid, np.where(table > 1e-30, table, 0)

    def icdf(self, weights, means, scales, u, grid, table):
        return self.refine_quantile(
            weights, means, scales, u, bracket_quantile(grid, table @ weights, u)
        )

    def crps(self, weights, means, scales, y, pairs):
        return sum_over_kernels(
            weights, folded_normal_mean(y - means, scales) - 0.5 * (pairs @ weights)
        )


class SharedCircularPeer(SharedKernelPeer, CircularPeer):
    def build_tables(self, name):
        if name not in ("cdf", "logcdf", "icdf", "median", "interval", "crps"):
            return super().build_tables(name)
        _, means, scales = self.arrays
        concentrations = (self.radius / scales.T) ** 2
        j = np.arange(1, count_series_terms(concentrations) + 1)[:, None]
        table = (
            ive(j, concentrations) / i0e(concentrations) * np.exp(1j / self.radius * j * means.T)
        )
        return (np.vstack([table.real, table.imag]),)

    def compute_trigonometric_moments(self, weights, means, scales, table):
        real, imaginary = np.split(table @ weights, 2)
        return real + 1j * imaginary


class WarpedPeer(GaussianPeer):
    """Uses mdnreg's warp. Searches and integrals use one grid, as fine as mdnreg's lattice."""

    def __init__(self, dist):
        super().__init__(dist._base, is_shared=False)
        self.warp = dist._warp

    def run_method(self, name, *values):
        if name in ("icdf", "median", "interval", "sample"):
            return self.warp.inverse(super().run_method(name, *values))
        if name in ("cdf", "logcdf"):
            return super().run_method(name, self.warp.forward(*values)[0])
        if name in ("pdf", "logpdf"):
            points, log_derivatives = self.warp.forward(*values)
            logs = np.log(super().run_method("pdf", points)) + log_derivatives
            return np.exp(logs) if name == "pdf" else logs
        result = super().run_method(name, *values)
        return self.refine_mode(*result) if name == "mode" else result

    def build_tables(self, name):
        if name not in ("mode", "crps", "mean", "variance"):
            return ()
        points = np.arange(-5, 5, self.arrays[2].min() / 16)
        x = self.warp.inverse(points)
        return points.astype(np.float32), x, np.exp(self.warp.forward(x)[1]).astype(np.float32)

    def get_block_size(self, name, n_kernels, tables):
        return (
            64_000 // len(tables[0]) if tables else super().get_block_size(name, n_kernels, tables)
        )

    def compute_lattice_masses(self, weights, means, scales, points):
        """Return the probability masses at the G `points`, as (n, G) in single precision."""
        arrays = weights / scales * ((points[1] - points[0]) / SQRT_2PI), means, scales
        masses = np.zeros((weights.shape[1], len(points)), np.float32)
        for coefficient, mean, scale in zip(
            *(a[..., None].astype("f4") for a in arrays), strict=True
        ):
            masses += coefficient * self.evaluate_kernels(points, mean, scale)
        return masses

    def mean(self, weights, means, scales, points, x, derivatives):
        return self.compute_lattice_masses(weights, means, scales, points) @ x.astype(np.float32)

    def variance(self, weights, means, scales, points, x, derivatives):
        first, second = (
            self.compute_lattice_masses(weights, means, scales, points) @ np.c_[x, x * x]
        ).T
        return second - first**2

    def crps(self, weights, means, scales, y, points, x, derivatives):
        masses, x = (
            self.compute_lattice_masses(weights, means, scales, points),
            x.astype(np.float32),
        )
        below = masses.cumsum(axis=1)
        below = below[:, :-1] / below[:, -1:]
        distances = abs(x - y[:, None].astype(np.float32))
        return np.vecdot(masses, distances) - (below * (1 - below)) @ np.diff(x)

    def mode(self, weights, means, scales, points, x, derivatives):
        best_index = (self.compute_lattice_masses(weights, means, scales, points) * derivatives)[
            :, 1:-1
        ].argmax(axis=1) + 1
        return np.array(
            [
                x[best_index],
                np.minimum(x[best_index + 1] - x[best_index], x[best_index] - x[best_index - 1]),
            ]
        )

    def refine_mode(self, x, radius):
        for _ in range(4):
            left, middle, right = (
                self.run_method("logpdf", x + side * radius) for side in (-1, 0, 1)
            )
            slope, concavity = (right - left) / 2, 2 * middle - left - right
            x = x + radius * slope / np.maximum(np.maximum(concavity, abs(slope)), 1e-300)
            radius = radius / 6
        return x


class JointPeer(Peer):
    """Targets that are independent within a kernel, each handled by the peer of its marginal."""

    def __init__(self, dist):
        self.margins = [make_numpy_peer(dist.marginal(j)) for j in range(len(dist.period))]
        self.arrays = dist.weights.T, dist.means.T, dist.scales.T

    def run_method(self, name, *values):
        if name in ("mean", "variance"):
            return np.column_stack([margin.run_method(name) for margin in self.margins])
        return super().run_method(name, *(value.T for value in values)).T

    def pdf(self, weights, means, scales, y):
        for margin, *kernels, point in zip(self.margins, means, scales, y, strict=True):
            weights = (
                weights
                * margin.compute_max_densities(kernels[1])
                * margin.evaluate_kernels(point, *kernels)
            )
        return weights.sum(axis=0)

    def sample(self, weights, means, scales):
        indices = select_kernels(weights), np.arange(weights.shape[1])
        parts = zip(self.margins, means, scales, strict=True)
        return np.array(
            [margin.draw_from_kernels(m[indices], s[indices]) for margin, m, s in parts]
        )
