"""The grid of fixed kernels (section 2.2), and the prior that correlates adjacent kernels."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy.interpolate import PchipInterpolator

from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.targets import Target, Targets
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class KernelAxis:
    """One target's kernels in standardized units: the grid's, then one for each point mass."""

    target: Target
    means: Array
    scales: Array

    @classmethod
    def from_target(cls, target: Target, n_kernels: int, density_adapted: bool) -> KernelAxis:
        """Space `n_kernels` kernels over the target's range.

        The spacing is uniform, unless `density_adapted` is true. The density of kernels is then
        proportional to the square root of the target's density.
        """
        knots = np.unique(target.knots if density_adapted else target.knots[[0, -1]])
        lengths = np.r_[0, np.cumsum(np.sqrt(np.diff(knots)))]
        positions = target.family.make_positions(n_kernels)
        means = PchipInterpolator(lengths / lengths[-1], knots)(positions)
        scales = np.maximum(
            defaults.OPTIMAL_SCALE_PER_SPACING * np.gradient(means),
            defaults.MIN_SCALE_PER_RESOLUTION * target.resolution,
        )
        return cls(
            target, np.r_[means, target.point_masses], np.r_[scales, target.point_mass_scales]
        )

    @property
    def n_grid_kernels(self) -> int:
        return len(self.means) - len(self.target.point_masses)

    def compute_log_kernels(self, values: Array, offsets: Array | None) -> Array:
        return self.target.family.compute_log_kernels(values, offsets, self.means, self.scales)

    def compute_prior_root(self, smoothness: float) -> Array:
        """Return a low-rank square root of the squared-exponential prior covariance.

        `smoothness` is the correlation length, as a fraction of the grid's length.
        """
        family, size = self.target.family, self.n_grid_kernels
        covariance = np.eye(len(self.means))
        if smoothness:
            distances = family.compute_distances(family.make_positions(size)) / smoothness
            covariance[:size, :size] = np.exp(-0.5 * distances**2)
        variances, eigenvectors = np.linalg.eigh(covariance)
        is_kept = variances > defaults.MIN_RELATIVE_UNCENTERED_VARIANCE * variances[-1]
        return eigenvectors[:, is_kept] * np.sqrt(variances[is_kept])

    def make_interpolation_matrix(self, source: KernelAxis) -> Array:
        """Return the matrix that interpolates logits from the kernels of `source` to these."""
        size, source_size = self.n_grid_kernels, source.n_grid_kernels
        means, source_means = self.means[:size], source.means[:source_size]
        matrix = np.zeros((len(self.means), len(source.means)))
        for column, unit_vector in enumerate(np.eye(source_size)):
            matrix[:size, column] = np.interp(means, source_means, unit_vector)
        matrix[size:, source_size:] = np.eye(len(self.target.point_masses))
        return matrix


@dataclass(frozen=True)
class KernelGrid(PickleFieldsMixin):
    """The M kernels of the Cartesian product of one axis per target. The last varies fastest."""

    targets: Targets
    axes: tuple[KernelAxis, ...]

    def __len__(self) -> int:
        return int(np.prod([len(axis.means) for axis in self.axes]))

    @cached_property
    def means(self) -> Array:
        """The kernels' means, of shape (n_targets, M)."""
        return _make_cartesian_product([axis.means for axis in self.axes])

    @cached_property
    def scales(self) -> Array:
        """The kernels' scales, of shape (n_targets, M)."""
        return _make_cartesian_product([axis.scales for axis in self.axes])

    @cached_property
    def is_movable(self) -> Array:
        """Of shape (n_targets, M): 0 where a kernel is on a point mass, and otherwise 1."""
        return _make_cartesian_product(
            [1.0 * (np.arange(len(axis.means)) < axis.n_grid_kernels) for axis in self.axes]
        )

    def compute_density_factors(self, y: Array) -> tuple[Array, Array, Array]:
        """Return a, b and c, where kernel (i, j) has the standardized likelihood a[i] b[j] + c.

        The mixing coefficients sum to one, so adding the background density to every kernel adds it
        to the mixture, and training needs no separate term.
        """
        observations = self.targets.standardize(y)
        log_factors = (
            axis.compute_log_kernels(*observations.get_column(j))
            for j, axis in enumerate(self.axes)
        )
        first, *others = (
            np.exp(np.maximum(table, defaults.MIN_LOG_KERNEL_DENSITY)) for table in log_factors
        )
        second = others[0] if others else np.ones((1, len(y)))
        second *= 1 - self.targets.background_weights.sum()
        return first, second, np.exp(self.targets.compute_log_background(observations))

    def compute_kernel_basis(self, smoothness: tuple[float, ...]) -> Array | None:
        """Return the (M, Q) matrix B, with orthogonal columns, in the prior's weights = B V.

        Return None if B is the identity, which is the paper's prior.
        """
        if not any(smoothness):
            return None
        pairs = zip(self.axes, smoothness, strict=True)
        roots = [axis.compute_prior_root(length) for axis, length in pairs]
        root = np.kron(*roots) if len(roots) > 1 else roots[0]
        variances = (root * root).sum(axis=0)
        root = root[:, variances > defaults.MIN_RELATIVE_UNCENTERED_VARIANCE * variances.max()]
        # The softmax is invariant to a shift of all logits.
        root -= root.mean(axis=0)
        variances, eigenvectors = np.linalg.eigh(root.T @ root)
        is_kept = variances > defaults.MIN_RELATIVE_PRIOR_VARIANCE * variances[-1]
        return root @ eigenvectors[:, is_kept]

    def compute_diffuse_logits(self, base_rates: Array) -> Array:
        """Return the logits of a flattened marginal density, given its mixing coefficients.

        The point masses keep their probabilities.
        """
        is_on_grid = [np.arange(len(axis.means)) < axis.n_grid_kernels for axis in self.axes]
        is_flattened = reduce(np.logical_and.outer, is_on_grid).ravel()
        rates, volumes = base_rates[is_flattened], self.scales.prod(axis=0)[is_flattened]
        flattened = volumes * (rates / volumes) ** defaults.WIDENING_MARGINAL_EXPONENT
        logits = np.log(base_rates)
        logits[is_flattened] = np.log(flattened * rates.sum() / flattened.sum())
        return logits

    def interpolate_moments(self, source: KernelGrid, moments: Array) -> Array:
        """Interpolate the (M, S) `moments` of logits from the kernels of `source` to these.

        To preserve the density, a wider kernel needs a larger mixing coefficient. That shifts the
        last column, which is the mean logit.
        """
        values = moments.copy()
        values[:, -1] -= np.log(source.scales).sum(axis=0)
        values = values.reshape(*(len(axis.means) for axis in source.axes), -1)
        for index, (axis, source_axis) in enumerate(zip(self.axes, source.axes, strict=True)):
            matrix = axis.make_interpolation_matrix(source_axis)
            values = np.tensordot(matrix, values, (1, index)).swapaxes(0, index)
        values = values.reshape(len(self), -1)
        values[:, -1] += np.log(self.scales).sum(axis=0)
        return values


def _make_cartesian_product(vectors: list[Array]) -> Array:
    """Return one column for each combination of the vectors' entries."""
    return np.reshape(np.meshgrid(*vectors, indexing="ij"), (len(vectors), -1))
