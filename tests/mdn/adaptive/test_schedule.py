"""The learning rates that the schedule yields for given sequences of the log evidence."""

import numpy as np
import pytest

from mdnreg._mdn.adaptive.schedule import LearningRateSchedule

ROW_COUNT, ROUND_STEPS = 5000, 10


def run_schedule(initial_gains, decay_gain, max_iter=None, tol_factor=1.0):
    """Return the (n_rounds, n_steps) factors. The gains are in nats per row and round."""
    schedule = LearningRateSchedule(ROUND_STEPS, max_iter, None, ROW_COUNT, tol_factor)
    gains, log_evidence, rounds = iter(initial_gains), 0.0, []
    for factors in schedule:
        log_evidence += ROW_COUNT * (next(gains, 1e-6) if factors[-1] == 1 else decay_gain)
        schedule.record_round(log_evidence, gamma=10.0)
        rounds.append(factors)
    return np.array(rounds)


def count_decay_rounds(factors):
    return (factors[:, -1] < 1).sum()


@pytest.mark.parametrize("decay_gain", [0.0, 0.1])
def test_learning_rate_decays_monotonically_to_zero(decay_gain):
    factors = run_schedule([0.1] * 4, decay_gain).ravel()
    assert factors[0] == 1
    assert (np.diff(factors) <= 0).all()
    assert 0 < factors[-1] < 0.02


def test_decay_is_longer_while_evidence_rises_steeply():
    flat, steep = (count_decay_rounds(run_schedule([0.1] * 4, gain)) for gain in (0.001, 0.1))
    assert steep > 1.5 * flat


@pytest.mark.parametrize("max_iter", [1, 2, 7, 80, 135])
def test_slow_decay_ends_within_max_iter(max_iter):
    factors = run_schedule([0.1] * 100, 0.1, max_iter)
    assert 0 < factors.size <= max_iter


def test_gain_per_target_determines_length_for_many_targets():
    gains = 0.2 * 0.6 ** np.arange(30)
    expected = run_schedule(gains, 0.005)
    assert run_schedule(24 * gains, 24 * 0.005, tol_factor=24).shape == expected.shape
