"""Tests of the GMCM on columns that are angles."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import GMCM, load, metrics, save


def subtract_angles(first, second):
    return (first - second + 180) % 360 - 180


def fit_model(X, period=(None, 360), **options):
    return GMCM(period=period, random_state=0, n_threads=1, **options).fit(X)


def make_northerly_wind(row_count=3000):
    rng = np.random.default_rng(0)
    speed = rng.gamma(4, size=row_count)
    return np.c_[speed, (rng.normal(0, 20, row_count) + 5 * (speed - 4)) % 360]


def test_directions_that_straddle_zero_are_one_cluster(tmp_path):
    save(fit_model(make_northerly_wind()), tmp_path / "model.mdnreg")
    model = load(tmp_path / "model.mdnreg")
    assert abs(subtract_angles(model.impute([[4, np.nan]])[0, 1], 0)) < 4
    assert_array_equal(model.sample(20_000, rng=0)[:, 1] // 360, 0)
    conditional = model.conditional([[4, np.nan]], 1)
    assert conditional.period == model.marginals_[1].period == 360
    assert_allclose(np.ravel(conditional.interval(0.9)), [327.1, 32.9], atol=3)
    assert conditional.standard_deviation()[0] == pytest.approx(20, rel=0.1)


def test_rotating_a_column_rotates_the_model():
    X, rotation = make_northerly_wind(800), np.array([0, -610.0])
    first, second = fit_model(X), fit_model(X + rotation)
    assert_allclose(second.score_samples(X + rotation), first.score_samples(X), atol=1e-4)
    assert_allclose(first.score_samples(X + np.array([0, 720])), first.score_samples(X), atol=1e-8)
    differences = subtract_angles(second.sample(50, rng=0), first.sample(50, rng=0) + rotation)
    assert_allclose(differences, 0, atol=1e-2)
    medians = [m.conditional(X[:50] + r, 0).median() for m, r in ((first, 0), (second, rotation))]
    assert_allclose(*medians, rtol=1e-4)


def test_conditionals_are_accurate_around_the_whole_circle():
    rng = np.random.default_rng(0)
    wind, offsets = np.degrees(rng.vonmises(1, 0.3, 6000)), rng.vonmises(0, 8, 6000)
    X = np.c_[wind + np.degrees(offsets), wind]
    model, test = fit_model(X[:3000], 360), X[3000:]
    conditional = model.conditional(test, 0)
    losses = np.log(np.radians(stats.vonmises(8).pdf(offsets[3000:])))
    losses -= conditional.logpdf(test[:, 0])
    is_near_cut = np.abs(subtract_angles(test[:, 1], model.inverse_transform([[0, 0]])[0, 1])) < 10
    assert losses.mean() < 0.05
    assert np.median(losses[is_near_cut]) < 0.15
    errors = subtract_angles(model.impute(test * [np.nan, 1])[:, 0], test[:, 1])
    assert np.quantile(np.abs(errors), 0.99) < 12
    assert np.mean(np.isfinite(conditional[:300].modes().masses).sum(axis=1) == 1) > 0.95
    assert stats.kstest(metrics.pit(model, test, target=0), "uniform").statistic < 0.04


def test_compass_points_in_a_frame_stay_on_their_lattice():
    frame = pd.DataFrame(make_northerly_wind(1000), columns=["speed", "direction"])
    frame["direction"] = (frame["direction"] / 22.5).round() % 16 * 22.5
    samples = np.asarray(fit_model(frame, {"direction": 360}).sample(2000, rng=0))
    assert np.isin(samples[:, 1], 22.5 * np.arange(16)).all()
    assert np.mean(samples[:, 1] == 0) == pytest.approx((frame["direction"] == 0).mean(), abs=0.06)


def test_dask_gives_the_same_model():
    X = make_northerly_wind(600)
    assert fit_model(da.from_array(X, (200, 2))).score(X) == pytest.approx(fit_model(X).score(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marginals": "ranks"}, "period=360 for X column 1 requires marginals"),
        ({"period": [None, 1]}, "X column 1 is constant modulo period=1"),
        ({"period": [360]}, "period"),
    ],
)
def test_invalid_period_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        fit_model(make_northerly_wind(50).round(), **options)
