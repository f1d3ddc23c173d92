"""The parts of a fixed-kernel network that stay constant while its weights are trained."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mdnreg._data.dataset import Batch
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.basis import RadialBasis, multiply_block
from mdnreg._mdn.fixed.grid import KernelGrid
from mdnreg._mdn.inputs import InputEncoder
from mdnreg._optimize.prior import BIAS_GROUP, Prior
from mdnreg._utils.block_derivatives import FactoredBlock, SampleBlock
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class Design:
    """The basis functions, the kernels and the parameterization of the weights.

    The trained (Q, S) weights V give logits = kernel_basis @ V @ rotation @ basis(inputs). The
    rotation centers and decorrelates the basis functions. It is orthogonal on them, so the prior is
    unchanged, and it conditions the Hessian well enough for single precision.
    """

    inputs: InputEncoder
    basis: RadialBasis
    grid: KernelGrid
    # None stands for the identity.
    kernel_basis: Array | None
    rotation: Array
    # The mean square of each rotated basis function.
    mean_squares: Array

    @classmethod
    def from_sample(
        cls,
        inputs: InputEncoder,
        basis: RadialBasis,
        grid: KernelGrid,
        kernel_basis: Array | None,
        sample: Batch,
    ) -> Design:
        """Build a design whose rotation decorrelates the basis functions on `sample`."""
        row_weights = sample.sample_weight / sample.weight_sum
        activations = basis.compute_activations(inputs.encode(sample.X)[0])[:-1]
        mean = activations @ row_weights
        centered = (activations - mean[:, None]) * np.sqrt(row_weights)
        variances, eigenvectors = np.linalg.eigh(centered @ centered.T)
        is_kept = variances > max(
            defaults.MIN_RELATIVE_BASIS_VARIANCE * variances[-1], defaults.MIN_BASIS_VARIANCE
        )
        centering = np.c_[np.eye(len(mean)), -mean]
        rotation = np.vstack([eigenvectors[:, is_kept].T @ centering, np.eye(len(basis))[-1]])
        mean_squares = np.r_[variances[is_kept], 1]
        return cls(inputs, basis, grid, kernel_basis, np.ascontiguousarray(rotation), mean_squares)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape (Q, S) of the trained weights."""
        n_outputs = len(self.grid) if self.kernel_basis is None else self.kernel_basis.shape[1]
        return n_outputs, len(self.rotation)

    @property
    def n_weights(self) -> int:
        return self.shape[0] * self.shape[1]

    def make_prior(self, alpha: float) -> Prior:
        groups = np.zeros(self.shape, dtype=np.intp)
        groups[:, -1] = BIAS_GROUP
        return Prior(groups.ravel(), np.array([alpha]))

    def compute_activations(self, X: Array) -> Array:
        """Return the (S, n) rotated basis functions psi."""
        activations = self.basis.compute_activations(self.inputs.encode(X)[0])
        return multiply_block(self.rotation, activations)

    def prepare_block(self, batch: Batch) -> SampleBlock:
        first, second, background = self.grid.compute_density_factors(batch.y)
        densities = (first[:, None] * second).reshape(-1, len(batch))
        densities += background
        return SampleBlock(self.compute_activations(batch.X), densities, batch.sample_weight)

    def prepare_factored_block(self, batch: Batch) -> FactoredBlock:
        factors = self.grid.compute_density_factors(batch.y)
        activations = self.compute_activations(batch.X)
        return FactoredBlock.from_factors(activations, *factors, batch.sample_weight)

    def expand_weights(self, weights: Array) -> Array:
        """Return the (M, S) weights of the kernels' logits, given the flat trained `weights`."""
        weights = weights.reshape(self.shape)
        return weights if self.kernel_basis is None else self.kernel_basis @ weights

    def project_gradient(self, gradient: Array) -> Array:
        """Apply the transpose of `expand_weights` to an (M, S) `gradient`."""
        return (gradient if self.kernel_basis is None else self.kernel_basis.T @ gradient).ravel()

    def compute_hessian_diagonal(self, logit_curvatures: Array) -> Array:
        """Return the diagonal of diag(logit_curvatures) (x) mean(psi psi^T) in trained weights."""
        output_curvatures = logit_curvatures
        if self.kernel_basis is not None:
            output_curvatures = logit_curvatures @ self.kernel_basis**2
        return np.outer(output_curvatures, self.mean_squares).ravel()
