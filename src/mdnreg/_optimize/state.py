"""The state of a training run, and the criteria that end it."""

from dataclasses import dataclass, field

from mdnreg._optimize.optimizers import LossFunction, Optimizer, Point, minimize
from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array

type History = list[dict[str, float | Array]]


@dataclass(frozen=True)
class StoppingCriteria:
    """A round has at most `interval` steps, and a run at most `max_iter`. `tol` is in nats."""

    interval: int
    max_iter: int
    tol: float


@dataclass
class TrainingState:
    """The current weights and prior of a training run. `history` has one entry per round."""

    point: Point
    prior: Prior
    n_iter: int = 0
    converged: bool = False
    history: History = field(default_factory=list)

    def run_steps(
        self, optimizer: Optimizer, loss_function: LossFunction, criteria: StoppingCriteria
    ) -> None:
        """Take one round of optimizer steps under the current prior."""
        max_steps = min(criteria.interval, criteria.max_iter - self.n_iter)
        self.point, n_steps, self.converged = minimize(
            optimizer, loss_function, self.prior.precisions, self.point, max_steps, criteria.tol
        )
        self.n_iter += n_steps

    def record_round(self, weight_sum: float, **values: float | Array) -> None:
        """Append the step count, the mean loss, the alphas and `values` to `history`."""
        nll = self.point.loss / weight_sum
        self.history.append(dict(iteration=self.n_iter, nll=nll, alpha=self.prior.alphas, **values))
