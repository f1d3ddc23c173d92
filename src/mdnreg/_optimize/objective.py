"""The interfaces that a model implements to be trained. E is its negative log-likelihood."""

from typing import Protocol

from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array


class Curvature(Protocol):
    """The Hessian of E at some weights, or an approximation to it."""

    def compute_gammas(self, prior: Prior) -> Array:
        """Return the number of well-determined weights in each group."""

    def compute_log_occam_factor(self, prior: Prior) -> float:
        """Return the log of the ratio of the posterior's volume to the prior's."""


class Preconditioner(Curvature, Protocol):
    def solve(self, vector: Array) -> Array:
        """Multiply `vector` by an approximation to the inverse Hessian of the penalized loss."""


class Likelihood(Protocol):
    # The sum of the sample weights.
    weight_sum: float

    def compute_loss_and_gradient(self, weights: Array) -> tuple[float, Array]:
        """Return E and its gradient."""


class Objective(Likelihood, Protocol):
    def compute_curvature(self, weights: Array, prior: Prior) -> Preconditioner:
        """Return the Hessian of E at `weights`, decomposed for use with `prior`."""
