"""Gamma and the evidence from a Cholesky factor, for any number of groups of weights."""

import numpy as np
from scipy.linalg.blas import dtrmv

from mdnreg._core import fixed_kernel as core
from mdnreg._optimize import defaults
from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array


class CholeskyCurvature:
    """The Gaussian posterior with precision A = H + diag(prior precisions).

    It costs a fifth of an eigendecomposition. It is exact for the prior passed to the constructor,
    and correct to first order for other priors: each weight is then assigned the curvature that
    reproduces its posterior variance.
    """

    def __init__(self, hessian: Array, prior: Prior) -> None:
        self._precisions = prior.precisions
        # This is upper triangular, and covariance_root @ covariance_root.T is the inverse of A.
        self.covariance_root, log_determinant = _compute_covariance_root(hessian, prior.precisions)
        variances = np.einsum("ij,ij->i", self.covariance_root, self.covariance_root)
        self._curvatures = np.maximum(1 / variances - prior.precisions, 0)
        self._log_occam_factor = (np.log(prior.precisions).sum() - log_determinant) / 2

    def compute_gammas(self, prior: Prior) -> Array:
        return prior.compute_gammas(1 / (self._curvatures + prior.precisions))

    def compute_log_occam_factor(self, prior: Prior) -> float:
        original_terms = np.log1p(self._curvatures / self._precisions)
        updated_terms = np.log1p(self._curvatures / prior.precisions)
        return float(self._log_occam_factor + (original_terms - updated_terms).sum() / 2)

    def solve(self, vector: Array) -> Array:
        whitened = dtrmv(self.covariance_root.T, vector, lower=True)
        return dtrmv(self.covariance_root.T, whitened, lower=True, trans=True, overwrite_x=True)


def _compute_covariance_root(hessian: Array, precisions: Array) -> tuple[Array, float]:
    """Return the inverse of the upper Cholesky factor of A, and the log determinant of A.

    Away from a minimum, A may be indefinite. Its diagonal is then raised until it is definite.
    """
    damping = 0.0
    while True:
        root = hessian.copy()
        diagonal = np.abs(hessian.diagonal()) + precisions
        root.flat[:: len(root) + 1] += precisions + damping * diagonal
        if core.invert_cholesky_in_place(root):
            return root, -2 * float(np.log(root.diagonal()).sum())
        damping = max(defaults.DAMPING_GROWTH * damping, defaults.INITIAL_DAMPING)
        if damping > defaults.MAX_DAMPING:
            raise np.linalg.LinAlgError(
                "The Hessian is not finite: it has no Cholesky factor at any relative damping up "
                f"to {defaults.MAX_DAMPING:g}."
            )
