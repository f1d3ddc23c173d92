"""Scores and calibration metrics, compared with SciPy and with direct summation."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import integrate, stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, metrics
from mdnreg.distributions import JointMixture, Mixture

WEIGHTS, MEANS, SCALES = np.array([0.7, 0.3]), np.array([350.0, 140.0]), np.array([12.0, 30.0])


def make_reference(period):
    """Return a mixture, and SciPy functions for its density and its mass in an interval."""
    radius = 180 / np.pi
    components = (
        stats.vonmises((radius / SCALES) ** 2, MEANS, radius)
        if period
        else stats.norm(MEANS, SCALES)
    )

    def compute_pdf(y):
        return components.pdf(np.expand_dims(y, -1)) @ WEIGHTS

    def compute_mass(low, high):
        return integrate.quad(compute_pdf, low, high, epsabs=0, epsrel=1e-11)[0]

    return Mixture(WEIGHTS, MEANS, SCALES, period=period), compute_pdf, np.vectorize(compute_mass)


def compute_distance(offsets, period):
    return np.abs((offsets + period / 2) % period - period / 2 if period else offsets)


def simulate_predictions(period, resolution, n=4000, scale_factor=1):
    """Return a different mixture for each row, and a rounded NumPy sample from each."""
    rng = np.random.default_rng(0)
    means, kernels = MEANS + rng.normal(0, 15, (n, 1)), rng.choice(2, n, p=WEIGHTS)
    noise = rng.normal(0, SCALES[kernels])
    if period:
        noise = np.degrees(rng.vonmises(0, np.radians(SCALES[kernels]) ** -2))
    y = means[np.arange(n), kernels] + noise
    return (
        Mixture(WEIGHTS, means, scale_factor * SCALES, period=period),
        np.round(y / resolution) * resolution if resolution else y,
    )


@pytest.fixture(scope="module")
def rounded_problem():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"hour": rng.uniform(0, 24, 600), "noise": rng.normal(size=600)})
    y = (np.round(15 * X["hour"] + rng.normal(0, 20, 600), -1) % 360).rename("heading")
    return FixedKernelMDN(18, 8, period=360, random_state=0), X, y


parametrize_period = pytest.mark.parametrize("period", [None, 360])


@parametrize_period
@pytest.mark.parametrize("resolution", [1e-9, 0.5, 45])
def test_log_score_is_the_log_mean_density_of_the_cell(period, resolution):
    distribution, compute_pdf, compute_mass = make_reference(period)
    y = np.array([0, 135, 270, 360, -45, 360 - resolution / 2, resolution / 2, 700])
    expected = (
        compute_pdf(y)
        if resolution < 1e-6
        else compute_mass(y - resolution / 2, y + resolution / 2) / resolution
    )
    # This tolerance is needed only for a cell as wide as a kernel and 18 scales away from it.
    assert_allclose(
        metrics.log_score(distribution, y, resolution=resolution), np.log(expected), 1e-4
    )
    assert_allclose(metrics.log_score(distribution, y), np.log(compute_pdf(y)))


def test_log_score_far_in_the_tail_and_between_modes():
    distribution = Mixture([0.5, 0.5], [-50.0, 50.0], 1.0)
    log_cell_mass = stats.norm.logsf(49.95) + np.log(
        -np.expm1(np.diff(stats.norm.logsf([49.95, 50.05])))
    )
    scores = metrics.log_score(distribution, [0, 100], resolution=0.1)
    assert_allclose(scores, log_cell_mass + np.log([10, 5]), rtol=1e-9)


def test_log_score_of_a_joint_cell():
    correlation = np.array([[1, 0.8], [0.8, 1]])
    joint = JointMixture([1.0], [[0, 1]], 1, correlation_factors=[np.linalg.cholesky(correlation)])
    true_distribution, y = stats.multivariate_normal([0, 1], correlation), np.array([[1.0, 0.0]])
    cell_mass = integrate.dblquad(lambda b, a: true_distribution.pdf([a, b]), 0.5, 1.5, -1, 1)[0]
    segment_mass = integrate.quad(lambda b: true_distribution.pdf([1, b]), -1, 1)[0]
    assert_allclose(metrics.log_score(joint, y, resolution=[1, 2]), np.log(cell_mass / 2), 1e-6)
    assert_allclose(
        metrics.log_score(joint, y, resolution=[None, 2]), np.log(segment_mass / 2), 1e-6
    )
    assert_allclose(metrics.log_score(joint, y, target=1), stats.norm.logpdf(-1))


@parametrize_period
@pytest.mark.parametrize("resolution", [0, 1, 10, 72, 360])
def test_crps_against_a_double_sum(period, resolution):
    distribution, compute_pdf, compute_mass = make_reference(period)
    width = resolution or 0.25
    lattice = np.arange(0, 360, width) if period else np.arange(-360, 721, width)
    masses = (
        compute_mass(lattice - resolution / 2, lattice + resolution / 2) if resolution > 1 else None
    )
    if masses is None:
        nodes, weights = np.polynomial.legendre.leggauss(3)
        masses = width * compute_pdf(lattice[:, None] + nodes * resolution / 2) @ weights / 2
    y = np.round(np.array([0, 140, 350, 250, 700]) / width) * width
    mean_distance = masses @ compute_distance(lattice[:, None] - lattice, period) @ masses
    expected = compute_distance(y[:, None] - lattice, period) @ masses - mean_distance / 2
    scores = metrics.crps(distribution, y, resolution=resolution)
    # Without rounding, the oracle is a Riemann sum.
    assert_allclose(scores, expected, rtol=1e-6 if resolution else 1e-4, atol=1e-9)


def test_crps_with_small_and_large_lattices():
    scales, y = np.array([0.01, 0.4, 3, 500]), np.array([2.0, 0, -40, 7])
    counts = np.arange(-5000, 5000)[:, None]
    expected = ((stats.norm.cdf(counts + 0.5, 0.3, scales) - (counts >= y)) ** 2).sum(axis=0)
    assert_allclose(metrics.crps(Mixture(1, 0.3, scales[:, None]), y, resolution=1), expected, 1e-7)


@parametrize_period
@pytest.mark.parametrize("resolution", [0, 45])
def test_true_distribution_is_calibrated_and_scores_best(period, resolution):
    true_distribution, y = simulate_predictions(period, resolution)
    u = metrics.pit(true_distribution, y, resolution=resolution, rng=0)
    assert stats.kstest(u, "uniform").pvalue > 0.01
    assert metrics.calibration_error(true_distribution, y, resolution=resolution) < 0.015
    for region in "central", "hdr":
        coverages = metrics.coverage(
            true_distribution, y, level=[0.3, 0.9], region=region, resolution=resolution
        )
        assert_allclose(coverages, [0.3, 0.9], atol=0.025)
    for name in "log_score", "neg_crps", "neg_calibration_error", "neg_coverage_error":
        scorer = metrics.Scorer(name, region="hdr", resolution=resolution)
        misspecified_scores = [
            scorer(simulate_predictions(period, resolution, scale_factor=factor)[0], y)
            for factor in (0.5, 1.6)
        ]
        assert scorer(true_distribution, y) > max(misspecified_scores)


@parametrize_period
def test_ignoring_resolution_rejects_the_true_distribution(period):
    assert stats.kstest(metrics.pit(*simulate_predictions(period, 45)), "uniform").pvalue < 1e-10


@pytest.mark.parametrize("resolution", [0, 10])
def test_circular_metrics_are_rotation_invariant(resolution):
    distribution, y = simulate_predictions(360, resolution, n=200)

    def compute_metrics(rotation):
        arguments = (
            Mixture(WEIGHTS, distribution.means + rotation, SCALES, period=360),
            y + rotation,
        )
        return np.r_[
            metrics.pit(*arguments, resolution=resolution, rng=0),
            metrics.crps(*arguments, resolution=resolution),
            metrics.log_score(*arguments, resolution=resolution),
            metrics.coverage(*arguments, region="hdr", resolution=resolution),
        ]

    for rotation in 13.7, 200, -725:
        assert_allclose(compute_metrics(rotation), compute_metrics(0), atol=1e-6)


@parametrize_period
def test_coverage_matches_interval_and_hdr(period):
    distribution, y = simulate_predictions(period, 0, n=500, scale_factor=0.7)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    for region, intervals in [
        ("central", np.transpose(distribution.interval(0.8))[:, None]),
        ("hdr", distribution.hdr(0.8)),
    ]:
        low, high, modulus = intervals[..., 0], intervals[..., 1], period or 1e6
        is_inside = ((y[:, None] - low) % modulus <= (high - low) % modulus).any(axis=1)
        coverage = metrics.coverage(
            distribution, y, level=0.8, region=region, sample_weight=weights
        )
        assert coverage == pytest.approx(np.average(is_inside, weights=weights))


def test_sample_weight_equals_row_repetition_across_blocks():
    distribution, y = simulate_predictions(None, 10, n=10_000, scale_factor=0.7)
    weights = np.arange(len(y)) // 4000
    rows = np.repeat(np.arange(len(y)), weights)
    for name in "log_score", "neg_crps", "neg_calibration_error", "neg_coverage_error":
        scorer = metrics.Scorer(name, resolution=10)
        assert_allclose(scorer(distribution, y, None, weights), scorer(distribution[rows], y[rows]))


def test_calibration_error_equals_wasserstein_distance():
    distribution, y = simulate_predictions(None, 0, scale_factor=0.5)
    area = stats.wasserstein_distance(distribution.cdf(y), np.linspace(0, 1, 10_000))
    assert metrics.calibration_error(distribution, y) == pytest.approx(area, abs=3e-4)


@pytest.mark.parametrize("estimator_type", [MDN, FixedKernelMDN])
@pytest.mark.parametrize("decimals", [1, 12])
@pytest.mark.parametrize("target_transform", ["auto", None])
def test_pit_is_uniform_with_a_point_mass(estimator_type, decimals, target_transform):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(2000, 1))
    rain = np.where(rng.random(2000) < X[:, 0], 0, rng.normal(5, 1, 2000).round(decimals))
    model = estimator_type(target_transform=target_transform, random_state=0)
    model.fit(X[:1000], rain[:1000])
    assert stats.kstest(metrics.pit(model, X[1000:], rain[1000:], rng=0), "uniform").pvalue > 0.01


def test_fitted_resolution_is_used_through_pipelines_and_searches(rounded_problem):
    model, X, y = rounded_problem
    pipeline = make_pipeline(StandardScaler(), make_pipeline(clone(model)))
    scorer = pickle.loads(pickle.dumps(metrics.Scorer("neg_crps")))
    grid = {"pipeline__fixedkernelmdn__n_centers": [1, 8]}
    search = GridSearchCV(pipeline, grid, scoring=scorer, cv=2, error_score="raise").fit(X, y)
    assert list(search.best_params_.values()) == [8]
    scaler, (estimator,) = search.best_estimator_
    distribution = estimator.predict_distribution(scaler.transform(X))
    for metric in metrics.log_score, metrics.crps:
        assert_allclose(metric(search, X, y), metric(distribution, y, resolution=10))
    assert_allclose(metrics.log_score(search, X, y, resolution=None), distribution.logpdf(y))
    assert search.score(X, y) == pytest.approx(-metrics.crps(search, X, y).mean())


def test_scikit_learn_routes_sample_weight_to_scorer(rounded_problem):
    model, X, y = rounded_problem
    weights, folds = 1 + np.arange(len(y)) % 3, list(KFold(2).split(X))[:1]
    with sklearn.config_context(enable_metadata_routing=True):
        result = cross_validate(
            clone(model).set_fit_request(sample_weight=False),
            X,
            y,
            scoring={"log": metrics.Scorer().set_score_request(sample_weight=True)},
            params={"sample_weight": weights},
            cv=folds,
            return_estimator=True,
        )
    scores, test = metrics.log_score(result["estimator"][0], X, y), folds[0][1]
    assert_allclose(result["test_log"], np.average(scores[test], weights=weights[test]))


def test_search_with_sample_weight_and_several_scorers(rounded_problem):
    model, X, y = rounded_problem
    scoring = {name: metrics.Scorer(name) for name in ("log_score", "neg_crps")}
    search = GridSearchCV(model, {"n_centers": [1, 8]}, scoring=scoring, refit="neg_crps", cv=2)
    assert search.fit(X, y, sample_weight=1 + np.arange(600) % 3).best_params_ == {"n_centers": 8}


def test_metric_function_is_rejected_as_scorer(rounded_problem):
    with pytest.raises(ValueError, match="must return a number"):
        cross_val_score(*rounded_problem, scoring=metrics.crps, cv=2)


def test_several_targets(rounded_problem):
    _, X, heading = rounded_problem
    y = pd.DataFrame({"speed": X["hour"] + X["noise"] ** 2, "heading": heading})
    model = MDN(2, 8, n_networks=1, period=[None, 360], random_state=0).fit(X, y)
    marginal = model.predict_distribution(X).marginal(1)
    expected = metrics.crps(marginal, heading, resolution=10)
    assert_allclose(metrics.crps(model, X, y)[:, 1], expected)
    assert_allclose(metrics.crps(model, X, heading, target="heading"), expected)
    assert_allclose(metrics.crps(model, pl.DataFrame(dict(X)), y, target=-1), expected)
    assert_allclose(metrics.log_score(model, X, y, resolution=None), model.log_density(X, y))
    assert metrics.coverage(model, X, y, level=[0.5, 0.8, 0.9]).shape == (3, 2)
    assert metrics.calibration_error(model, X, y).shape == (2,)


def test_gmcm_and_kde_take_no_y():
    X = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 1000)
    true_distribution = stats.norm(0.8 * X[:, 0], 0.6)
    gmcm = GMCM(1, random_state=0).fit(X)
    assert np.abs(metrics.pit(gmcm, X, target=1) - true_distribution.cdf(X[:, 1])).mean() < 0.02
    scores = cross_val_score(gmcm, X, scoring=metrics.Scorer(target=1), cv=2)
    assert scores.mean() == pytest.approx(true_distribution.logpdf(X[:, 1]).mean(), abs=0.03)
    kde = DiffusionKDE().fit(X[:, 0])
    assert_allclose(metrics.log_score(kde, X[:, 0]), kde.score_samples(X[:, 0]))
    assert metrics.coverage(kde, X[:, 0], region="hdr") == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match="needs target"):
        metrics.pit(gmcm, X)
    with pytest.raises(ValueError, match="'x1' contains NaN"):
        metrics.pit(gmcm, [[0, np.nan]], target=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 90}, "level must lie strictly between"),
        ({"region": "shortest"}, "region must be one of"),
        ({"resolution": -1}, "resolution must be at least 0"),
        ({"target": "speed"}, "target is 'speed', but the columns are y"),
        ({"sample_weight": [1, -1]}, "sample_weight must be finite and non-negative"),
        ({"X": [0, np.nan]}, "contains NaN"),
        ({"X": [0, 1, 2]}, "inconsistent numbers"),
        ({"y": [0, 1]}, "takes no X"),
        ({"model": Ridge()}, "not Ridge"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        metrics.coverage(**{"model": Mixture(1, [[0], [1]], 1), "X": [0, 1]} | options)


def test_invalid_scorer_parameters_and_unfitted_model_are_rejected():
    with pytest.raises(ValueError, match="neg_crps"):
        metrics.Scorer("crps")
    with pytest.raises(ValueError, match="level must be"):
        metrics.Scorer("neg_coverage_error", level=90)
    with pytest.raises(NotFittedError):
        metrics.crps(MDN(), [[0]], [0])
