"""The number of training rounds and their learning rates, which depend on the evidence."""

from collections.abc import Iterator

import numpy as np

from mdnreg._mdn.adaptive import defaults
from mdnreg._utils.types import Array


class LearningRateSchedule:
    """A constant learning rate while the evidence rises, followed by a decay to zero.

    Iteration yields each round's learning rate factors, one per step. The caller must call
    `record_round` after each round.
    """

    def __init__(
        self,
        steps_per_round: int,
        max_iter: int | None,
        tol: float | None,
        weight_sum: float,
        tol_factor: float = 1.0,
    ) -> None:
        max_steps = max_iter or defaults.MAX_ROUNDS * steps_per_round
        self._steps_per_round = max(1, min(steps_per_round, max_steps // defaults.MIN_ROUNDS))
        self._max_rounds = max_steps // self._steps_per_round
        self._tol = _compute_default_tol(weight_sum, tol_factor) if tol is None else tol
        self._gamma_tol = defaults.GAMMA_TOL * max(tol_factor, 1)
        self._steep_gain = defaults.SLOW_DECAY_GAIN * max(tol_factor, 1)
        self._weight_sum = weight_sum
        # One entry per round, divided by weight_sum.
        self._log_evidences: list[float] = []
        self._gammas: list[float] = []
        self.converged = False

    def record_round(self, log_evidence: float, gamma: float) -> None:
        self._log_evidences.append(log_evidence / self._weight_sum)
        self._gammas.append(gamma / self._weight_sum)

    def _has_converged(self) -> bool:
        """Whether the last two rounds gained less than `tol` on average, and gamma is stable."""
        log_evidences, gammas = self._log_evidences, self._gammas
        return (
            len(log_evidences) > 2
            and log_evidences[-1] - log_evidences[-3] < 2 * self._tol
            and gammas[-2] - gammas[-1] < self._gamma_tol
        )

    def __iter__(self) -> Iterator[Array]:
        log_evidences = self._log_evidences
        # Half of the rounds are reserved for the decay.
        while not self.converged and len(log_evidences) < self._max_rounds // 2:
            yield np.ones(self._steps_per_round)
            self.converged = self._has_converged()
        best_round = int(np.argmax(log_evidences)) if log_evidences else 0
        n_rounds = max(defaults.MIN_DECAY_ROUNDS, round(defaults.DECAY_ROUND_RATIO * best_round))
        yield from self._generate_decay(n_rounds)

    def _generate_decay(self, n_rounds: int) -> Iterator[Array]:
        """Decay over `n_rounds`, or over more while each one raises the evidence steeply."""
        log_evidences, n_steps = self._log_evidences, self._steps_per_round
        # The learning rate factor is level / n_levels, so that it reaches exactly 0.
        level = n_levels = n_rounds * defaults.DECAY_SLOWDOWN
        decrement = defaults.DECAY_SLOWDOWN
        while level:
            # The decay must end within the budget.
            min_decrement = -(-level // (self._max_rounds - len(log_evidences)))
            end = max(level - max(decrement, min_decrement), 0)
            yield np.linspace(level, end, n_steps, endpoint=False) / n_levels
            is_steep = np.diff(log_evidences[-2:]).sum() > self._steep_gain
            level, decrement = end, 1 if is_steep else defaults.DECAY_SLOWDOWN


def _compute_default_tol(weight_sum: float, factor: float) -> float:
    """Return the value of tol="auto", in nats per row and round."""
    small_data_tol = defaults.SMALL_DATA_TOL + defaults.STEP_NOISE_NATS / weight_sum
    return max(defaults.MIN_TOL, factor * min(small_data_tol, defaults.MAX_TOL_NATS / weight_sum))
