"""A fitted fixed-kernel network."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import svd

from mdnreg._core import mdn as core
from mdnreg._mdn.context import KernelArrays, make_predictive_config
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.basis import RadialBasis
from mdnreg._mdn.fixed.grid import KernelGrid
from mdnreg._mdn.inputs import InputEncoder
from mdnreg._mdn.targets import Targets
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.parallel import serial_blas
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class FixedKernelNetwork(PickleFieldsMixin):
    """The (M, R + 1) `weights` map the basis functions to the logits of the grid's kernels."""

    inputs: InputEncoder
    basis: RadialBasis
    grid: KernelGrid
    weights: Array
    # The (M,) logits of a flattened marginal density, towards which uncertain rows are widened.
    diffuse_logits: Array

    @property
    def targets(self) -> Targets:
        return self.grid.targets

    def replace_targets(self, targets: Targets) -> FixedKernelNetwork:
        return replace(self, grid=replace(self.grid, targets=targets))

    def make_predictive(self) -> core.Predictive:
        return core.GridPredictive(
            make_predictive_config(self.inputs, self.targets),
            metric=self.basis.metric,
            coefficients=self.basis.coefficients,
            layers=_factorize_weights(self.weights),
            means=self.grid.means,
            scales=self.grid.scales,
            is_movable=self.grid.is_movable,
            diffuse_logits=self.diffuse_logits,
        )

    def allocate_kernels(self, n_rows: int, *, with_model_variances: bool) -> KernelArrays:
        means, scales = self._means_and_scales
        weights = np.empty((means.shape[1], n_rows))
        return KernelArrays(weights, means, scales, is_shared=True, is_movable=self._is_movable)

    @cached_property
    def _is_movable(self) -> Array:
        n_background = len(self.targets.background_weights)
        return np.pad(self.grid.is_movable, [(0, 0), (0, n_background)])[:, :, None]

    @cached_property
    def _means_and_scales(self) -> tuple[Array, Array]:
        """The grid's and the background's kernels in the units of y, each (n_targets, K, 1)."""
        background_means, background_scales = self.targets.get_background_kernels()
        means = np.hstack([self.grid.means, background_means])[:, :, None]
        scales = np.hstack([self.grid.scales, background_scales])[:, :, None]
        target_locations, target_scales = np.array(
            [[[(target.location, target.scale) for target in self.targets.columns]]]
        ).T
        return target_locations + target_scales * means, target_scales * scales


def _factorize_weights(weights: Array) -> list[Array]:
    """Return `weights` as one matrix or, if that is cheaper, as two factors to apply in order.

    A smooth prior gives the weights a low rank.
    """
    with serial_blas:
        left, singular_values, right = svd(weights, full_matrices=False, lapack_driver="gesvd")
    threshold = defaults.MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    rank = max(1, int(np.count_nonzero(singular_values > threshold)))
    if rank * sum(weights.shape) >= weights.size:
        return [np.ascontiguousarray(weights)]
    return [right[:rank].copy(), np.ascontiguousarray(left[:, :rank] * singular_values[:rank])]
