"""The paper's three estimators of gamma, the number of well-determined weights."""

from typing import Protocol

import numpy as np

from mdnreg._optimize import defaults
from mdnreg._optimize.objective import Curvature, Objective, Preconditioner
from mdnreg._optimize.optimizers import BFGS, Optimizer, Point
from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array


class GammaEstimator(Protocol):
    @property
    def curvature(self) -> Curvature | None:
        """The last Hessian that the estimator computed, if any."""

    def estimate_gammas(self, point: Point, prior: Prior) -> Array:
        """Return gamma for each group of weights."""


class HessianGammaEstimator:
    """Eq. 13 from the Hessian, which also becomes the optimizer's preconditioner.

    A Hessian is reused until E has changed by `hessian_refresh_tol` nats per determined weight.
    """

    def __init__(
        self, objective: Objective, optimizer: Optimizer, hessian_refresh_tol: float = 0.0
    ) -> None:
        self._objective, self._optimizer = objective, optimizer
        self._hessian_refresh_tol = hessian_refresh_tol
        self._loss_at_refresh = self._max_loss_change = 0.0
        self.curvature: Preconditioner | None = None

    def estimate_gammas(self, point: Point, prior: Prior) -> Array:
        loss_change = abs(point.loss - self._loss_at_refresh)
        if self.curvature is None or loss_change >= self._max_loss_change:
            self.curvature = self._objective.compute_curvature(point.weights, prior)
            self._optimizer.set_preconditioner(self.curvature.solve)
            self._loss_at_refresh = point.loss
        gammas = self.curvature.compute_gammas(prior)
        self._max_loss_change = self._hessian_refresh_tol * (
            gammas.sum() + defaults.HESSIAN_REFRESH_GAMMA_OFFSET
        )
        return gammas


class QuasiNewtonGammaEstimator:
    """Eq. 13 from the optimizer's estimate of the inverse Hessian.

    That estimate changes with every step, so alpha could oscillate indefinitely. Each time the
    change in gamma reverses direction, later changes are damped more (Kesten's rule).
    """

    curvature: Curvature | None = None

    def __init__(self, optimizer: BFGS) -> None:
        self._optimizer = optimizer
        self._gammas = self._previous_change = np.zeros(1)
        self._n_reversals = 0

    def estimate_gammas(self, point: Point, prior: Prior) -> Array:
        change = prior.compute_gammas(np.diagonal(self._optimizer.inverse_hessian)) - self._gammas
        self._n_reversals += bool((change * self._previous_change).sum() < 0)
        self._gammas = self._gammas + change / (1 + self._n_reversals)
        self._previous_change = change
        return self._gammas


class WeightCountGammaEstimator:
    """Eq. 14, which assumes that every weight is well determined."""

    curvature: Curvature | None = None

    def estimate_gammas(self, point: Point, prior: Prior) -> Array:
        return prior.group_sizes
