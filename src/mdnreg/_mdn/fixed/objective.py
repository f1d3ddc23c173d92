"""The loss of one fixed-kernel design on a dataset, its derivatives, and initial weights."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from mdnreg._data.dataset import Batch, Dataset
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.design import Design
from mdnreg._optimize.cholesky import CholeskyCurvature
from mdnreg._optimize.eigenvalues import EigenvalueCurvature
from mdnreg._optimize.objective import Preconditioner
from mdnreg._optimize.prior import BIAS_GROUP, Prior
from mdnreg._utils import block_derivatives
from mdnreg._utils.block_derivatives import FactoredBlock, SampleBlock
from mdnreg._utils.limits import run_native_call
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array


class FixedKernelObjective:
    """The negative log-likelihood E as a function of a design's flattened trained weights."""

    def __init__(self, design: Design, dataset: Dataset, workers: Workers) -> None:
        self.design, self.weight_sum = design, dataset.weight_sum
        n_kernels, n_basis = len(design.grid), design.shape[1]
        max_rows = block_derivatives.get_block_row_count(n_kernels, n_basis)
        self._blocks = dataset.prepare_blocks(
            self._get_block_encoder(), max_rows, workers, bytes_per_row=8 * (n_kernels + n_basis)
        )

    def _get_block_encoder(self) -> Callable[[Batch], Any]:
        return self.design.prepare_block

    def _decompose_hessian(self, hessian: Array, prior: Prior) -> Preconditioner:
        return EigenvalueCurvature(hessian, prior)

    def compute_loss_and_gradient(self, weights: Array) -> tuple[float, Array]:
        loss, gradient = block_derivatives.compute_loss_and_gradient(
            self._blocks.map_reduce, self.design.expand_weights(weights)
        )
        return loss, self.design.project_gradient(gradient)

    def compute_hessian_product(self, weights: Array, direction: Array) -> Array:
        product = block_derivatives.compute_hessian_product(
            self._blocks.map_reduce,
            self.design.expand_weights(weights),
            self.design.expand_weights(direction),
        )
        return self.design.project_gradient(product)

    def compute_hessian(self, weights: Array) -> Array:
        """Use single precision, which halves the time and leaves gamma accurate to four digits."""
        return block_derivatives.compute_hessian(
            self._blocks.map_reduce,
            self.design.expand_weights(weights),
            self.design.kernel_basis,
            np.float32,
        )

    def compute_curvature(self, weights: Array, prior: Prior) -> Preconditioner:
        decompose = partial(self._decompose_hessian, self.compute_hessian(weights), prior)
        return run_native_call(len(weights) ** 3, decompose)

    @cached_property
    def base_rates(self) -> Array:
        """The smoothed fraction of the targets for which each kernel is responsible."""
        (counts,) = self._blocks.map_reduce(_count_targets_by_kernel)
        counts = counts + defaults.BASE_RATE_PSEUDO_COUNT
        return counts / counts.sum()

    @cached_property
    def logistic_curvature(self) -> Array:
        """The Hessian's diagonal if the outputs were independent logistics at their base rates."""
        rates = self.base_rates
        return self.design.compute_hessian_diagonal(self.weight_sum * rates * (1 - rates))

    def initialize_weights(self, prior: Prior) -> Array:
        """Fit the biases to the base rates, then take one Newton step for each logistic output."""
        moments = np.zeros((len(self.base_rates), self.design.shape[1]))
        moments[:, -1] = np.log(self.base_rates)
        weights = self.fit_weights_to_logits(moments, prior)
        _, gradient = self.compute_loss_and_gradient(weights)
        step = gradient / (self.logistic_curvature + prior.precisions)
        return weights - step * (prior.groups != BIAS_GROUP)

    def fit_weights_to_logits(self, moments: Array, prior: Prior) -> Array:
        """Return the ridge fit of the weights to logits z, given the (M, S) means of z psi^T."""
        weight_per_kernel = self.weight_sum / len(moments)
        curvature = self.design.compute_hessian_diagonal(np.full(len(moments), weight_per_kernel))
        centered = moments - moments.mean(axis=0)
        right_hand_side = self.design.project_gradient(weight_per_kernel * centered)
        return right_hand_side / (curvature + prior.precisions)


class SearchObjective(FixedKernelObjective):
    """The same in single precision, which suffices to rank designs. It has no Hessian product."""

    def _get_block_encoder(self) -> Callable[[Batch], Any]:
        return self.design.prepare_factored_block

    def _decompose_hessian(self, hessian: Array, prior: Prior) -> Preconditioner:
        return CholeskyCurvature(hessian, prior)

    def compute_loss_and_gradient(self, weights: Array) -> tuple[float, Array]:
        design, n_kernels = self.design, len(self.design.grid)
        compute = partial(block_derivatives.compute_factored_gradient, self._blocks.map_reduce)
        n_outputs, n_basis = design.shape
        # The product of three matrices is evaluated in the cheaper order.
        if n_outputs * (n_kernels + n_basis) < n_kernels * n_basis:
            loss, gradient = compute(weights.reshape(design.shape), design.kernel_basis)
            return loss, gradient.ravel()
        loss, gradient = compute(design.expand_weights(weights), None)
        return loss, design.project_gradient(gradient)


def _count_targets_by_kernel(block: SampleBlock | FactoredBlock) -> tuple[Array]:
    """Return each kernel's summed responsibilities under equal mixing coefficients."""
    if isinstance(block, FactoredBlock):
        first, second = block.first.astype(float), block.second.astype(float)
        sums = first.sum(axis=0) * second.sum(axis=0) + len(first) * len(second) * block.background
        factors = block.sample_weight / sums
        return ((first * factors @ second.T).ravel() + factors @ block.background,)
    return (block.densities @ (block.sample_weight / block.densities.sum(axis=0)),)
