"""Circular targets and features."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mdnreg import datasets, metrics, plot, special
from mdnreg.distributions import JointMixture, Mixture
from support.entry_points import NETWORKS, TEST, TRAIN, parametrize_over
from tests.inputs.cases import capture_coordinates


@parametrize_over(NETWORKS)
@pytest.mark.parametrize("rotation", [-725.3, 180])
def test_rotating_targets_rotates_predictions(entry, rotation):
    train, test = TRAIN[:200] * [1, 1, 100], TEST * [1, 1, 100]
    turns = np.outer(360 * (np.arange(200) % 5 - 2), [0, 0, 1])
    expected = entry.fit(train, period=360)
    model = entry.fit(train + turns + [0, 0, rotation], period=360)
    score = entry.score(model, test + np.array([0, 0, rotation]))
    assert score == pytest.approx(entry.score(expected, test), abs=0.01)
    predictions, unrotated = (fitted.predict(test[:200, :2]) for fitted in (model, expected))
    assert ((predictions >= 0) & (predictions < 360)).all()
    assert np.median(abs((predictions - unrotated - rotation + 180) % 360 - 180)) < 1


@parametrize_over(NETWORKS)
def test_periodic_features_wrap(entry):
    hours = np.random.default_rng(0).uniform(0, 24, 1000)
    frame = pd.DataFrame({"hour": hours})
    y = np.cos(hours * np.pi / 12) + 0.1 * TRAIN[:, 2]
    model = entry.make_estimator(feature_period={"hour": 24}).fit(frame, y)
    assert_allclose(model.log_density(frame - 48, y), model.log_density(frame, y), atol=1e-6)
    assert_allclose(model.predict(pd.DataFrame({"hour": [0, 12]})), [1, -1], atol=0.1)


@pytest.mark.parametrize(
    "evaluate_at_angles",
    [
        lambda y, mean: Mixture(1, mean, 20, period=360).logpdf(y),
        lambda y, mean: Mixture(1, mean, 20, period=360).crps(y),
        lambda y, mean: JointMixture(1, [mean], 20, period=360).logpdf(y[:, None]),
        lambda y, mean: special.circular_log_kernels(y, [mean], [8], 360),
        lambda y, mean: datasets.cmod5n(10, y - mean, 30),
        lambda y, mean: metrics.log_score(Mixture(1, mean, 20, period=360), y, resolution=1),
        lambda y, mean: metrics.crps(Mixture(1, mean, 20, period=360), y, resolution=1),
        lambda y, mean: metrics.pit(Mixture(1, mean, 20, period=360), y, resolution=1, rng=0),
        lambda y, mean: metrics.calibration_error(Mixture(1, mean, 20, period=360), y),
    ],
)
def test_angles_are_wrapped(evaluate_at_angles):
    y = np.array([0.0, 5, 180, 355])
    assert_allclose(
        evaluate_at_angles(y + 360 * np.arange(-2, 2) + 17, -713), evaluate_at_angles(y, 350)
    )


@pytest.mark.parametrize(
    "function",
    [
        metrics.log_score,
        metrics.crps,
        partial(metrics.pit, rng=0),
        metrics.coverage,
        capture_coordinates(plot.pit_histogram),
    ],
)
def test_metrics_are_invariant_to_whole_turns(function):
    angles, y = Mixture(1, 350, 20, period=360), np.array([0.0, 8, 184, 352])
    expected = function(angles, y, resolution=8)
    assert_allclose(function(angles, y + 360 * 2.0**46, resolution=8), expected)
