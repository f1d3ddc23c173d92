"""Gamma and the evidence from the eigenvalues of the Hessian (eq. 13)."""

from functools import cached_property

import numpy as np

from mdnreg._core import fixed_kernel as core
from mdnreg._optimize.cholesky import CholeskyCurvature
from mdnreg._optimize.prior import BIAS_GROUP, Prior
from mdnreg._utils.types import Array


class EigenvalueCurvature:
    """The curvature under a prior with one alpha. It is exact for every value of that alpha."""

    def __init__(self, hessian: Array, prior: Prior) -> None:
        self._bias_eigenvalues, self._eigenvalues = core.eliminate_biases(
            hessian, prior.groups == BIAS_GROUP, prior.bias_precision
        )
        self._hessian, self._prior = hessian, prior

    def compute_gammas(self, prior: Prior) -> Array:
        return np.array([core.compute_gamma(self._eigenvalues, prior.alphas[0])])

    def compute_log_occam_factor(self, prior: Prior) -> float:
        weight_term = np.log1p(np.maximum(self._eigenvalues, 0) / prior.alphas[0]).sum()
        bias_term = np.log1p(self._bias_eigenvalues / prior.bias_precision).sum()
        return -0.5 * float(weight_term + bias_term)

    def solve(self, vector: Array) -> Array:
        return self._cholesky.solve(vector)

    @cached_property
    def _cholesky(self) -> CholeskyCurvature:
        return CholeskyCurvature(self._hessian, self._prior)
