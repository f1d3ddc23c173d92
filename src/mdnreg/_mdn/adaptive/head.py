"""The mapping from a network's outputs to mixture parameters.

`src/_core/mdn/head.pxd` defines the order of the parameter blocks. The head's units are those of
the standard scale, except that angles are in radians. There are c targets and K kernels.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.fft import idct

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.targets import Targets
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array, Float32Array, Indices, Mask


@dataclass(frozen=True)
class HeadLayout:
    """The contiguous arrays that the core reads. `Head` documents their contents."""

    kernel_basis: Array
    kernel_basis_float32: Float32Array
    block_starts: Indices
    block_offsets: Array
    # For each target, the `Family` struct of `src/_core/mdn/families.pxd`.
    families: Indices
    # Flattened, and followed by one unused pair so that the array is never empty.
    regression_pairs: Indices
    fixed_parameters: Array


@dataclass(frozen=True)
class Head(PickleFieldsMixin):
    """`n_adaptive_kernels` kernels, followed by one for each point mass of the targets."""

    targets: Targets
    n_adaptive_kernels: int
    covariance: str
    n_rows: float
    # The kernel basis after kernels were split or removed, and how many of its last columns are the
    # differences between the children of a split.
    edited_basis: Array | None = None
    n_split_columns: int = 0

    @cached_property
    def point_masses(self) -> list[tuple[int, float, float]]:
        """The target index, and the standardized mean and scale, of each point mass's kernel."""
        return [
            (j, mean, scale)
            for j, target in enumerate(self.targets.columns)
            for mean, scale in zip(target.point_masses, target.point_mass_scales, strict=True)
        ]

    @property
    def n_kernels(self) -> int:
        return self.n_adaptive_kernels + len(self.point_masses)

    @property
    def n_channels(self) -> int:
        """The number of logits, centres and log scales."""
        return self.n_kernels * (1 + 2 * len(self.targets))

    @cached_property
    def is_circular(self) -> Mask:
        return np.array([target.family.is_circular for target in self.targets.columns])

    @cached_property
    def unit_factors(self) -> Array:
        """The (c, 1) factors from the standard scale to the head's units."""
        return np.array([[target.family.unit_factor] for target in self.targets.columns])

    @cached_property
    def min_added_variance(self) -> Array:
        """The (c, K) minimum variance added to each squared residual.

        It is the variance of the rounding error, or the smallest that the data can resolve. The
        kernel of a point mass may be narrower still.
        """
        chance_scale = defaults.CHANCE_FIT_SCALE / self.n_rows**2
        chance_scale *= np.exp(-self.n_rows / defaults.CHANCE_FIT_ROWS)
        scales = np.array(
            [
                max(
                    target.resolution / np.sqrt(12),
                    chance_scale * target.span,
                )
                for target in self.targets.columns
            ]
        )
        scales = np.maximum(scales[:, None] * self.unit_factors, defaults.MIN_KERNEL_SCALE)
        scales = scales.repeat(self.n_kernels, axis=1)
        for kernel, (j, _, scale) in enumerate(self.point_masses, self.n_adaptive_kernels):
            scales[j, kernel] = min(scales[j, kernel], scale * self.unit_factors[j, 0])
        return scales**2

    @cached_property
    def regression_pairs(self) -> list[tuple[int, int]]:
        """The pairs (j, i), with i < j, for which target j is regressed on target i."""
        linear = np.flatnonzero(~self.is_circular).tolist() if self.covariance == "full" else []
        columns = self.targets.columns
        return [(j, i) for i, j in combinations(linear, 2) if not columns[i].is_coarse]

    @cached_property
    def is_correlated(self) -> Mask:
        """The (c, c) mask of the entries of a kernel's covariance that may be nonzero."""
        mask = np.eye(len(self.targets), dtype=bool)
        for pair in self.regression_pairs:
            mask[pair] = True
        return mask | mask.T

    def compute_conditionals(self, covariance: Array) -> tuple[Array, Array]:
        """Return the coefficients of `regression_pairs`, and the conditional scales."""
        pairs = np.array(self.regression_pairs, np.intp).reshape(-1, 2)
        coefficients, variances = np.empty(len(pairs)), covariance.diagonal().copy()
        for target in np.unique(pairs[:, 0]):
            is_response = pairs[:, 0] == target
            rows = covariance[pairs[is_response, 1]]
            solution = np.linalg.solve(rows[:, pairs[is_response, 1]], rows[:, target])
            coefficients[is_response] = solution
            variances[target] -= solution @ rows[:, target]
        return coefficients, np.sqrt(variances)

    @cached_property
    def has_shared_scale(self) -> Mask:
        """For each target, whether it uses the single scale of a spherical kernel."""
        return ~self.is_circular & (self.covariance == "spherical")

    @cached_property
    def kernel_basis(self) -> Array:
        """A basis over the kernels, as columns, of which the first is constant. At first a DCT."""
        if self.edited_basis is not None:
            return self.edited_basis
        return np.ascontiguousarray(idct(np.eye(self.n_kernels), axis=0, norm="ortho"))

    @cached_property
    def block_starts(self) -> Indices:
        """The index of the first output of each parameter block."""
        n_targets, is_shared = len(self.targets), self.has_shared_scale
        scale_owners = np.where(is_shared, is_shared.argmax(), np.arange(n_targets))
        scale_blocks = n_targets + np.unique(scale_owners, return_inverse=True)[1]
        coefficient_blocks = scale_blocks.max() + 1 + np.arange(len(self.regression_pairs))
        blocks = np.r_[np.arange(n_targets), scale_blocks, coefficient_blocks]
        # The logits come first, and have K - 1 outputs.
        return np.r_[0, (blocks + 1) * self.n_kernels - 1].astype(np.intp)

    @property
    def mean_starts(self) -> Indices:
        return self.block_starts[1 : 1 + len(self.targets)]

    @property
    def scale_starts(self) -> Indices:
        return self.block_starts[1 + len(self.targets) : 1 + 2 * len(self.targets)]

    @property
    def coefficient_starts(self) -> Indices:
        return self.block_starts[1 + 2 * len(self.targets) :]

    @property
    def n_outputs(self) -> int:
        return int(self.block_starts.max()) + self.n_kernels

    @cached_property
    def block_offsets(self) -> Array:
        """The constant added to each block, which makes a shared scale equal in original units."""
        n_targets, offsets = len(self.targets), np.zeros(len(self.block_starts))
        if self.has_shared_scale.any():
            log_scales = np.log([target.scale for target in self.targets.columns])
            offsets[1 + n_targets : 1 + 2 * n_targets] = self.has_shared_scale * (
                log_scales[self.has_shared_scale].max() - log_scales
            )
        return offsets

    @cached_property
    def fixed_parameters(self) -> Array:
        """The (2 c, K) fixed means and log scales, with NaN where the network provides them.

        In training, a point mass has the minimum scale, so no other kernel can outcompete it.
        """
        n_targets = len(self.targets)
        parameters = np.full((2 * n_targets, self.n_kernels), np.nan)
        for kernel, (j, mean, _) in enumerate(self.point_masses, self.n_adaptive_kernels):
            parameters[j, kernel] = mean * self.unit_factors[j, 0]
            parameters[n_targets + j, kernel] = np.log(self.min_added_variance[j, kernel]) / 2
        return parameters

    @cached_property
    def is_adaptive(self) -> Mask:
        """The (c, K) mask of the means and scales that the network provides."""
        return np.isnan(self.fixed_parameters[: len(self.targets)])

    @cached_property
    def variance_bounds(self) -> tuple[Array, Array]:
        """The (c, K) minimum and maximum variance of each kernel at prediction."""
        columns, min_variances = self.targets.columns, self.min_added_variance
        point_mass_scales = np.zeros(min_variances.shape)
        for kernel, (j, _, scale) in enumerate(self.point_masses, self.n_adaptive_kernels):
            point_mass_scales[j, kernel] = scale
        max_scales = np.array([[defaults.MAX_KERNEL_SCALE * target.span] for target in columns])
        point_mass_variances = (point_mass_scales * self.unit_factors) ** 2
        max_variances = np.maximum((max_scales * self.unit_factors) ** 2, min_variances)
        return (
            np.where(self.is_adaptive, min_variances, point_mass_variances),
            np.where(self.is_adaptive, max_variances, point_mass_variances),
        )

    @cached_property
    def log_kernel_mass(self) -> float:
        """The log of the total weight of the head's kernels, which excludes the background."""
        return float(np.log1p(-self.targets.background_weights.sum()))

    @cached_property
    def layout(self) -> HeadLayout:
        return HeadLayout(
            kernel_basis=self.kernel_basis,
            kernel_basis_float32=self.kernel_basis.astype(np.float32),
            block_starts=self.block_starts,
            block_offsets=self.block_offsets,
            families=self.is_circular.astype(np.intp),
            regression_pairs=np.array([*self.regression_pairs, (0, 0)], dtype=np.intp).ravel(),
            fixed_parameters=self.fixed_parameters,
        )

    @cached_property
    def _output_group_names(self) -> list[str]:
        """The prior group of each output.

        A block of means or scales has two groups: its constant basis vector, and all the others.
        The differences that splits add have one group for the means, and one for the other blocks.
        """
        n_targets, n_kernels = len(self.targets), self.n_kernels
        names = ["mixing"] * (n_kernels - 1) + ["couplings"] * (self.n_outputs - n_kernels + 1)
        for index, start in enumerate(self.block_starts[1 : 1 + 2 * n_targets]):
            block_name = f"{'mean' if index < n_targets else 'scale'} {index % n_targets}"
            names[start : start + n_kernels] = [f"{block_name} differences"] * n_kernels
            names[start] = f"{block_name} shared"
        for block in range(1, 1 + (self.n_outputs + 1) // n_kernels):
            stop, is_mean = block * n_kernels - 1, 1 < block <= 1 + n_targets
            name = "split means" if is_mean else "split shapes"
            names[stop - self.n_split_columns : stop] = [name] * self.n_split_columns
        return names

    @cached_property
    def group_names(self) -> list[str]:
        return list(dict.fromkeys(self._output_group_names))

    @cached_property
    def group_indices(self) -> Indices:
        """For each output, its index in `group_names`."""
        indices = {name: index for index, name in enumerate(self.group_names)}
        return np.array([indices[name] for name in self._output_group_names])

    @property
    def initial_precisions(self) -> Array:
        """For each group, the inverse of the initial prior variance of its outputs."""
        precisions = np.full(len(self.group_names), defaults.OUTPUT_PRECISION)
        shared_mean_groups = self.group_indices[self.mean_starts]
        precisions[shared_mean_groups] = (
            defaults.SHARED_MEAN_PRECISION * self.kernel_basis[0, 0] ** 2
        )
        return precisions

    def initialize_biases(
        self, rng: np.random.Generator, mean_spread: float, spreads: Array | float = 1.0
    ) -> Array:
        """Return output biases for broad, uncorrelated kernels of equal weight.

        The means form a Latin hypercube of target quantiles. Those of linear targets are multiplied
        by `mean_spread`. The last kernels start on any distant clusters. `spreads` multiplies each
        target's means and scales.
        """
        n_kernels, n_adaptive = self.n_kernels, self.n_adaptive_kernels
        biases, spreads = np.zeros(self.n_outputs), np.broadcast_to(spreads, len(self.targets))
        for j, target in enumerate(self.targets.columns):
            spread = mean_spread * spreads[j]
            means = target.family.draw_initial_means(target.knots, n_adaptive, spread, rng)
            centers = target.cluster_centers[: n_adaptive - 1]
            means[n_adaptive - len(centers) :] = centers
            mean_outputs = slice(self.mean_starts[j], self.mean_starts[j] + n_kernels)
            biases[mean_outputs] = self.unit_factors[j] * means @ self.kernel_basis[:n_adaptive]
        biases[self.scale_starts] = np.log(defaults.INITIAL_KERNEL_SCALE * spreads) * np.sqrt(
            n_kernels
        )
        return biases
