"""Minimizers of the penalized loss M(w) = E(w) + sum(precision w**2) / 2 (eq. 6).

They access the model only through a `LossFunction`, and differ only in their search direction.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg.blas import dsymv, dsyr2

from mdnreg._optimize import defaults
from mdnreg._utils.types import Array

type LinearOperator = Callable[[Array], Array]
# Maps the weights to E and its gradient.
type LossFunction = Callable[[Array], tuple[float, Array]]


@dataclass(frozen=True)
class Point:
    """Weights with their loss E and its gradient, which stay valid when the prior changes."""

    weights: Array
    loss: float
    gradient: Array

    @classmethod
    def from_weights(cls, weights: Array, loss_function: LossFunction) -> Point:
        return cls(weights, *loss_function(weights))


def compute_penalized_loss(weights: Array, loss: float, precisions: Array) -> float:
    return loss + 0.5 * float((precisions * weights) @ weights)


class Optimizer(Protocol):
    def compute_direction(self, point: Point, gradient: Array, precisions: Array) -> Array:
        """Return a full step from `point`, given the `gradient` of the penalized loss there."""

    def record_step(self, step: Array, gradient_change: Array) -> None:
        """Record an accepted step, and the change in the penalized loss's gradient over it."""

    def set_preconditioner(self, solve: LinearOperator) -> None:
        """Provide an approximation to the inverse Hessian of the penalized loss."""


class Newton:
    """Damped Newton steps, solved by conjugate gradients with exact Hessian-vector products.

    An earlier Hessian is the preconditioner, so a new one is rarely needed. Eq. 11 is indefinite,
    so the solve stops at the first direction of negative curvature.
    """

    def __init__(
        self, hessian_product: Callable[[Array, Array], Array], solve: LinearOperator
    ) -> None:
        self._hessian_product, self._solve = hessian_product, solve

    def compute_direction(self, point: Point, gradient: Array, precisions: Array) -> Array:
        step, residual = np.zeros_like(gradient), -gradient
        direction = self._solve(residual)
        squared_norm = initial_squared_norm = residual @ direction
        for iteration in range(defaults.MAX_CG_ITERATIONS):
            product = self._hessian_product(point.weights, direction) + precisions * direction
            curvature = direction @ product
            if curvature <= 0:
                return step if iteration else direction
            step += squared_norm / curvature * direction
            residual = residual - squared_norm / curvature * product
            preconditioned = self._solve(residual)
            previous_squared_norm, squared_norm = squared_norm, residual @ preconditioned
            if squared_norm < defaults.CG_RELATIVE_TOLERANCE * initial_squared_norm:
                break
            direction = preconditioned + squared_norm / previous_squared_norm * direction
        return step

    def record_step(self, step: Array, gradient_change: Array) -> None:
        pass

    def set_preconditioner(self, solve: LinearOperator) -> None:
        self._solve = solve


class BFGS:
    """The paper's quasi-Newton method, with a dense estimate of the inverse Hessian."""

    def __init__(self, inverse_diagonal: Array) -> None:
        # Only the upper triangle is updated.
        self.inverse_hessian = np.asfortranarray(np.diag(inverse_diagonal))

    def compute_direction(self, point: Point, gradient: Array, precisions: Array) -> Array:
        return dsymv(-1.0, self.inverse_hessian, gradient)

    def record_step(self, step: Array, gradient_change: Array) -> None:
        # The BFGS update has the symmetric form (step v^T + v step^T) / curvature.
        curvature = step @ gradient_change
        predicted_step = dsymv(1.0, self.inverse_hessian, gradient_change)
        v = (1 + gradient_change @ predicted_step / curvature) / 2 * step - predicted_step
        dsyr2(1 / curvature, step, v, a=self.inverse_hessian, overwrite_a=True)

    def set_preconditioner(self, solve: LinearOperator) -> None:
        pass


class LimitedBFGS:
    """L-BFGS, with a preconditioner as the initial estimate of the inverse Hessian."""

    def __init__(self, solve: LinearOperator) -> None:
        self._solve = solve
        # Each entry is a step, its gradient change, and their dot product.
        self._history: deque[tuple[Array, Array, float]] = deque(maxlen=defaults.LBFGS_HISTORY_SIZE)

    def compute_direction(self, point: Point, gradient: Array, precisions: Array) -> Array:
        direction, coefficients = -gradient, []
        for step, gradient_change, curvature in reversed(self._history):
            coefficients.append(step @ direction / curvature)
            direction -= coefficients[-1] * gradient_change
        direction = self._solve(direction)
        for step, gradient_change, curvature in self._history:
            direction += (coefficients.pop() - gradient_change @ direction / curvature) * step
        return direction

    def record_step(self, step: Array, gradient_change: Array) -> None:
        self._history.append((step, gradient_change, float(step @ gradient_change)))

    def set_preconditioner(self, solve: LinearOperator) -> None:
        self._solve = solve
        self._history.clear()


def minimize(
    optimizer: Optimizer,
    loss_function: LossFunction,
    precisions: Array,
    point: Point,
    n_steps: int,
    tol: float,
) -> tuple[Point, int, bool]:
    """Take at most `n_steps` steps from `point`.

    Return the final point, the number of steps taken, and whether the optimizer converged: that
    is, a step's predicted decrease was below `tol`, or the line search found no decrease.
    """
    for step_count in range(1, n_steps + 1):
        gradient = point.gradient + precisions * point.weights
        direction = optimizer.compute_direction(point, gradient, precisions)
        derivative = float(gradient @ direction)
        next_point = _search_line(loss_function, precisions, point, direction, derivative)
        if next_point is None:
            return point, step_count, True
        step = next_point.weights - point.weights
        gradient_change = next_point.gradient - point.gradient + precisions * step
        if step @ gradient_change > 0:
            optimizer.record_step(step, gradient_change)
        point = next_point
        if -derivative / 2 < tol:
            return point, step_count, True
    return point, n_steps, False


def _search_line(
    loss_function: LossFunction,
    precisions: Array,
    start: Point,
    direction: Array,
    derivative: float,
) -> Point | None:
    """Backtrack along `direction` until the penalized loss satisfies the Armijo condition.

    `derivative` is the directional derivative at `start`. Return None if the predicted decrease
    falls below rounding error first.
    """
    initial_loss, length = compute_penalized_loss(start.weights, start.loss, precisions), 1.0
    while -derivative * length > defaults.MIN_RELATIVE_DECREASE * (1 + abs(initial_loss)):
        trial = Point.from_weights(start.weights + length * direction, loss_function)
        loss_change = compute_penalized_loss(trial.weights, trial.loss, precisions) - initial_loss
        if loss_change <= defaults.ARMIJO_CONSTANT * length * derivative:
            return trial
        # This minimizes the interpolating quadratic. A NaN loss selects the smallest factor.
        factor = -derivative * length / (2 * (loss_change - derivative * length))
        length *= min(defaults.MAX_BACKTRACK_FACTOR, max(defaults.MIN_BACKTRACK_FACTOR, factor))
    return None
