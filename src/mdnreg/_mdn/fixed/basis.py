"""The radial basis functions, and the selection of their centers (section 2.2)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.cluster.vq import kmeans
from scipy.spatial.distance import cdist

from mdnreg._core import fixed_kernel as fixed_kernel_core
from mdnreg._core import mdn as mdn_core
from mdnreg._mdn.fixed import defaults
from mdnreg._optimize.cluster_initialization import select_initial_centers
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array


def multiply_block(matrix: Array, block: Array) -> Array:
    """Return matrix @ block, without using BLAS or its threads."""
    product = np.zeros((len(matrix), block.shape[1]))
    if len(block):
        mdn_core.multiply_block(matrix, block, product)
    return product


@dataclass(frozen=True)
class RadialBasis(PickleFieldsMixin):
    """R Gaussian functions of `metric @ inputs` with a common width, and a constant function."""

    metric: Array
    centers: Array
    width: float
    # Whether `metric` was fitted to the targets.
    is_supervised: bool = False

    def __len__(self) -> int:
        return len(self.centers) + 1

    @cached_property
    def coefficients(self) -> Array:
        """Each Gaussian's exponent at a point p, as a linear function of (p, |p|**2, 1)."""
        squared_norms = (self.centers**2).sum(axis=1)
        numerators = np.c_[2 * self.centers, -np.ones(len(squared_norms)), -squared_norms]
        return numerators / (2 * self.width**2)

    def compute_activations(self, inputs: Array) -> Array:
        """Return the (R + 1, n) activations. The last row is 1, for the biases."""
        activations = np.empty((len(self), inputs.shape[1]))
        mdn_core.evaluate_radial_basis(inputs, self.metric, self.coefficients, activations)
        return activations


def fit_centers(points: Array, sample_weight: Array, max_centers: int, seed: int) -> Array:
    """Return at most `max_centers` centers for the (D, n) `points`, by k-means and then EM."""
    rows = np.ascontiguousarray(points.T)
    initial_centers, _ = select_initial_centers(
        points, sample_weight, min(max_centers, len(rows)), np.random.default_rng(seed)
    )
    initial_centers = np.unique(initial_centers, axis=0)
    if len(initial_centers) == 1:
        return np.average(rows, axis=0, weights=sample_weight)[None]
    centers, distortion = kmeans(
        rows, initial_centers, thresh=defaults.KMEANS_TOLERANCE, check_finite=False
    )
    variance = distortion**2 / len(points)
    if variance <= defaults.MIN_EM_VARIANCE:
        return centers
    # The model is a mixture of spherical Gaussians with equal weights and a common variance.
    for _ in range(defaults.N_EM_STEPS):
        squared_distances = cdist(centers, rows, "sqeuclidean")
        responsibilities = squared_distances / (-2 * variance)
        fixed_kernel_core.softmax_columns(responsibilities, np.empty(len(rows)))
        responsibilities *= sample_weight
        centers = responsibilities @ rows / responsibilities.sum(axis=1, keepdims=True)
        squared_error = np.vdot(responsibilities, squared_distances)
        variance = squared_error / (sample_weight.sum() * len(points))
    return centers
