"""Tests of the GMCM on columns with bounds, point masses and discrete values."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from mdnreg import GMCM
from mdnreg._gmcm import defaults
from mdnreg._gmcm.intervals import IntervalEvaluator, sample_components, sample_within_intervals
from mdnreg._gmcm.latent import LatentMixture

CORRELATION, DRY_THRESHOLD = 0.7, 0.5


def make_weather(n, seed=0):
    """Return rainfall with dry days, a count and a normal column, with a Gaussian copula."""
    covariance = CORRELATION + (1 - CORRELATION) * np.eye(3)
    z = np.random.default_rng(seed).multivariate_normal(np.zeros(3), covariance, n)
    counts = stats.poisson.ppf(special.ndtr(z[:, 1]), 1.5)
    return np.c_[np.maximum(z[:, 0] - DRY_THRESHOLD, 0), counts, z[:, 2]]


def assert_possible_values(X):
    assert (X[:, :2] >= 0).all()
    assert_array_equal(X[:, 1], np.rint(X[:, 1]))


WEATHER, HELD_OUT = make_weather(4000), make_weather(4000, seed=1)


@pytest.fixture(scope="module", params=["in memory", "chunked"])
def model(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "chunked":
            patch.setattr(defaults, "MAX_IN_MEMORY_VALUES", 0)
            patch.setattr(defaults, "MAX_SAMPLE_ROWS", 3000)
        return pickle.loads(pickle.dumps(GMCM(random_state=0).fit(WEATHER)))


def test_samples_have_the_frequencies_and_the_dependence_of_the_data(model):
    draws = model.sample(50_000, rng=0)
    assert not model.is_gaussian_mixture_
    assert_possible_values(draws)
    assert_allclose((draws == 0).mean(axis=0), (WEATHER == 0).mean(axis=0), atol=0.015)
    # Jitter that ignores the other columns lowers the correlations with rainfall by over 0.1.
    assert_allclose(np.corrcoef(draws.T), np.corrcoef(WEATHER.T), atol=0.035)


def test_score_is_close_to_the_true_log_likelihood(model):
    rain, normal = HELD_OUT[:, 0], HELD_OUT[:, 2]
    given = stats.norm(CORRELATION * normal - DRY_THRESHOLD, np.sqrt(1 - CORRELATION**2))
    expected = stats.norm.logpdf(normal) + np.where(rain > 0, given.logpdf(rain), given.logcdf(0))
    assert abs(expected.mean() - model.score(HELD_OUT * [1, np.nan, 1])) < 0.015


def test_probabilities_of_counts_sum_to_the_marginal_density(model):
    for rain in 0.0, 0.8:
        rows = np.c_[np.full(40, rain), np.arange(40), np.full(40, 0.3)]
        expected = model.score_samples([[rain, np.nan, 0.3]])[0]
        assert special.logsumexp(model.score_samples(rows)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("target", range(3))
def test_conditional_is_a_ratio_of_joint_densities(model, target):
    rows = HELD_OUT[:200]
    others = np.where(np.arange(3) == target, np.nan, rows)
    conditional = model.conditional(rows, target)
    errors = conditional.logpdf(rows[:, target]) - model.score_samples(rows)
    errors += model.score_samples(others)
    # Given an interval, the exact conditional is skewed, and its approximation is normal.
    assert np.abs(errors).mean() < 0.06
    assert abs(errors.mean()) < 0.015
    assert_array_equal(model.impute(others)[:, target], conditional.median())
    assert_possible_values(model.impute(others))


def test_transform_round_trip_recovers_tied_values(model):
    u = model.transform(HELD_OUT)
    assert_allclose(u[HELD_OUT[:, 0] == 0, 0], model.marginals_[0].pmf(0.0)[0] / 2)
    assert_allclose(model.inverse_transform(u), HELD_OUT, atol=1e-8)
    assert_possible_values(model.inverse_transform(np.linspace(0, 0.999, 50)[:, None] * np.ones(3)))


def test_cdf_includes_the_point_mass(model):
    rows = np.array([[0, 1, 0.5], [0, np.nan, np.nan], [-1e-9, 3, 2], [1, 1.5, 1]])
    expected = [np.mean(~(row < WEATHER).any(axis=1)) for row in rows]
    assert_allclose(model.cdf(rows), expected, atol=0.02)


def test_values_that_contradict_the_inferred_schema_have_finite_results(model):
    rows = np.array([[-1, 1, 0], [0, -2, 0], [0, 1.5, 0], [1e300, 1e9, -1e300]])
    assert np.isfinite(model.score_samples(rows)).all()
    assert (model.anomaly_score(rows[:2]) > 0.9999).all()
    assert_allclose(model.predict_proba(rows).sum(axis=1), 1)
    near, on_bound, far, missing = model.impute(np.c_[[-1e-9, 0, -1e9, np.nan], [[1, np.nan]] * 4])
    assert_allclose([near[2], far[2]], [on_bound[2], missing[2]], atol=1e-6)


def test_anomaly_scores_are_uniform_with_missing_values(model):
    scores = model.anomaly_score(HELD_OUT * [1, np.nan, 1])
    assert stats.kstest(scores, "uniform").statistic < 0.04


def test_weighted_contingency_table_is_reproduced():
    cells, counts = np.array(list(product([0.0, 1.0], repeat=2))), np.array([900, 100, 300, 700])
    model = GMCM(random_state=0).fit(cells, sample_weight=counts)
    assert_allclose(np.exp(model.score_samples(cells)), counts / counts.sum(), atol=0.02)


def test_given_options_apply_per_column():
    frame = pd.DataFrame(WEATHER[:500], columns=["rain", "count", "normal"])
    model = GMCM(1, bounds={"normal": (-9, 9)}, discrete={"count": True}).fit(frame)
    rows = pd.DataFrame([[0, 1, 10], [0, 1.5, 0], [-1, 1, 0]], columns=frame.columns)
    assert_array_equal(np.isfinite(model.score_samples(rows)), [False, False, True])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, None)}, "X column 2 contains -.* outside bounds"),
        ({"discrete": {2: True}}, "X column 2 contains .* not a multiple"),
        ({"discrete": {1: True}, "marginals": "ranks"}, "discrete=True for X column 1"),
        ({"bounds": {0: (0, None)}, "marginals": stats.norm}, "X column 0: the support"),
    ],
)
def test_contradicted_options_name_the_column(options, message):
    with pytest.raises(ValueError, match=message):
        GMCM(**options).fit(WEATHER[:200])


def test_chunked_fit_checks_rows_outside_its_sample(monkeypatch):
    monkeypatch.setattr(defaults, "MAX_IN_MEMORY_VALUES", 0)
    monkeypatch.setattr(defaults, "MAX_SAMPLE_ROWS", 200)
    X = WEATHER.copy()
    X[1234] = 0, 1.37, 0
    with pytest.raises(ValueError, match=r"X column 1 contains 1\.37"):
        GMCM(1, discrete={1: True}, random_state=0).fit(X)


def test_gaussian_mixture_is_truncated_at_a_bound():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 3)) + np.where(rng.random((1500, 1)) < 0.5, 2.8, [8, 2.8, -2])
    X = X[X[:, 0] > 0]
    unbounded = GMCM(bounds=None, random_state=0).fit(X)
    bounded = GMCM(bounds={0: (0, None)}, random_state=0).fit(X)
    assert unbounded.is_gaussian_mixture_
    assert not bounded.is_gaussian_mixture_
    assert bounded.sample(20_000, rng=0)[:, 0].min() >= 0 > unbounded.sample(20_000, rng=0).min()
    assert 0 < bounded.score(X) - unbounded.score(X) < 0.005


def test_interval_probabilities_and_draws_match_rejection_sampling():
    covariances = [0.8 + 0.2 * np.eye(3), 1.3 * np.eye(3) - 0.3]
    mixture = LatentMixture([0.6, 0.4], [[0, 0, 0], [0.5, -0.5, 0]], covariances)
    evaluator, n = IntervalEvaluator(mixture), 400_000
    ends = np.array([[-1e100, -0.5, 0.0], [0.3, 1.0, 1e100]])[:, :, None]
    draws = mixture.sample_latent_points(0, slice(0, n))
    accepted = draws[:, ((draws > ends[0]) & (draws < ends[1])).all(axis=0)]
    log_probability = np.empty(1)
    evaluator.compute_log_density(ends, None, log_probability)
    # Moment matching has an error of a few percent with three strongly correlated intervals.
    assert_allclose(np.exp(log_probability), accepted.shape[1] / n, rtol=0.05)
    rows, rng = ends.repeat(20_000, axis=2), np.random.default_rng(0)
    responsibilities = np.empty((2, 20_000))
    evaluator.compute_responsibilities(rows, responsibilities, None)
    components = sample_components(responsibilities, rng)
    points = sample_within_intervals(mixture.parameters, rows, components, rng)
    assert ((points >= ends[0]) & (points <= ends[1])).all()
    assert_allclose(points.mean(axis=1), accepted.mean(axis=1), atol=0.02)
    assert_allclose(np.cov(points), np.cov(accepted), atol=0.02)
