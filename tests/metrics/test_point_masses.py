"""Metrics of targets with bounds, point masses and discrete values, against SciPy and sampling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, metrics
from mdnreg.distributions import JointMixture, JointWarped, Mixture, Warped
from support.transforms import make_clipping_transform, make_jump_transform, make_lattice_transform

# Each transform, and the same map from latent values in NumPy.
TRANSFORMS = {
    "zeros": (make_clipping_transform(low=0.0), lambda t: np.maximum(t, 0)),
    "rounded zeros": (
        make_clipping_transform(low=0.0, resolution=0.5),
        lambda t: np.rint(2 * np.maximum(t, 0)) / 2,
    ),
    "floor and cap": (make_clipping_transform(-1.0, 1.0), lambda t: np.clip(t, -1, 1)),
    "heap": (
        make_jump_transform(0.5, 0.4),
        lambda t: np.where(t < 0.5, t, np.maximum(t - 0.4, 0.5)),
    ),
    "counts": (make_lattice_transform(), lambda t: np.maximum(np.rint(t), 0)),
    "coarse rounding": (make_lattice_transform(3.0, -np.inf), lambda t: 3 * np.rint(t / 3)),
}
STANDARD_NORMAL = Mixture(1.0, 0.0, 1.0)
LEVELS = [0.2, 0.5, 0.9]


def simulate_predictions(name, n_rows=3000, scale_factor=1.0):
    """Return a different two-kernel distribution for each row, and a NumPy sample from each."""
    rng, (transform, apply_transform) = np.random.default_rng(0), TRANSFORMS[name]
    means = rng.normal(0, 1, (n_rows, 1)) + np.array([0, 3])
    latent = rng.normal(np.where(rng.random(n_rows) < 0.8, *means.T), 0.9)
    distribution = Warped(Mixture([0.8, 0.2], means, 0.9 * scale_factor), transform)
    return distribution, apply_transform(latent)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_true_distribution_is_calibrated_and_scores_best(name):
    distribution, y = simulate_predictions(name)
    assert stats.kstest(metrics.pit(distribution, y, rng=0), "uniform").pvalue > 0.01
    assert metrics.calibration_error(distribution, y) < 0.015
    for region in "central", "hdr":
        coverages = metrics.coverage(distribution, y, level=LEVELS, region=region)
        assert_allclose(coverages, LEVELS, atol=0.025)
    for scorer in map(metrics.Scorer, ["log_score", "neg_crps", "neg_calibration_error"]):
        for scale_factor in 0.5, 2:
            misspecified = simulate_predictions(name, scale_factor=scale_factor)[0]
            assert scorer(distribution, y) > scorer(misspecified, y)


@pytest.mark.parametrize("region", ["central", "hdr"])
@pytest.mark.parametrize("mean", [-2.0, 1.3, 2.5])
def test_expected_coverage_of_counts_is_exactly_the_level(region, mean):
    distribution, counts = Warped(Mixture(1.0, mean, 1.5), make_lattice_transform()), np.arange(20)
    probabilities = np.diff(stats.norm.cdf(counts + 0.5, mean, 1.5), prepend=0)
    options = {"level": LEVELS, "region": region, "sample_weight": probabilities}
    assert_allclose(metrics.coverage(distribution, counts, **options), LEVELS, rtol=1e-9)


@pytest.mark.parametrize("region", ["central", "hdr"])
@pytest.mark.parametrize("name", ["zeros", "counts"])
def test_value_beyond_a_bound_is_not_covered(name, region):
    distribution = Warped(STANDARD_NORMAL, TRANSFORMS[name][0])
    assert metrics.coverage(distribution, [-2.0], region=region) == 0
    assert metrics.pit(distribution, [-2.0]) == 0


def test_log_score_without_resolution_is_logpdf():
    distribution = Warped(STANDARD_NORMAL, make_clipping_transform(low=0.0))
    assert_allclose(metrics.log_score(distribution, [0, 1]), np.log([0.5, stats.norm.pdf(1)]))


@pytest.mark.parametrize("resolution", [1e-15, 1e-4, 0.5])
def test_log_score_of_a_cell_includes_its_point_mass(resolution):
    distribution = Warped(STANDARD_NORMAL, make_clipping_transform(low=0.0))
    scores = metrics.log_score(distribution, [0, 1, 30], resolution=resolution)

    def compute_log_mean_density(y):
        ratio = integrate.quad(
            lambda u: np.exp(-u * resolution * (y + u * resolution / 2)), -0.5, 0.5
        )
        return stats.norm.logpdf(y) + np.log(ratio[0])

    assert_allclose(scores[0], np.log(stats.norm.cdf(resolution / 2) / resolution))
    assert_allclose(scores[1:], [compute_log_mean_density(y) for y in (1, 30)], rtol=1e-6)


def test_resolution_makes_a_point_mass_and_a_narrow_kernel_comparable():
    means, y = [-40.0, 8.0], [0.0, 7.5, 9.0]
    with_point_mass = Warped(Mixture([0.3, 0.7], means, 1.0), make_clipping_transform(low=0.0))
    for scale in 1e-3, 1e-9:
        with_kernel = Mixture([0.3, 0.7], [0.0, 8.0], [scale, 1.0])
        for metric in metrics.log_score, metrics.crps:
            assert_allclose(
                metric(with_point_mass, y, resolution=0.5), metric(with_kernel, y, resolution=0.5)
            )


def test_log_score_of_a_discrete_value_is_per_unit_unless_resolution_is_none():
    distribution, y = Warped(STANDARD_NORMAL, make_lattice_transform(0.5)), np.array([0.5, 20])
    log_upper, log_lower = stats.norm.logsf([y + 0.25, y - 0.25])
    expected = log_lower + np.log(-np.expm1(log_upper - log_lower))
    assert_allclose(metrics.log_score(distribution, y, resolution=None), expected, rtol=1e-6)
    assert_allclose(metrics.log_score(distribution, y), expected - np.log(0.5), rtol=1e-6)


@pytest.mark.parametrize("resolution", [None, 0.5])
@pytest.mark.parametrize("is_given", [False, True])
def test_log_score_beyond_a_bound(is_given, resolution):
    distribution = Warped(STANDARD_NORMAL, make_clipping_transform(0.0, bounds_are_given=is_given))
    (score,) = metrics.log_score(distribution, [-3.0], resolution=resolution)
    assert score < -20
    assert np.isinf(score) == is_given


@pytest.mark.parametrize(
    ("transform", "resolution"),
    [
        (make_clipping_transform(low=0.0), 0.5),
        (make_clipping_transform(low=0.0), 0.01),
        (make_lattice_transform(0.5), 0.5),
    ],
)
def test_crps_against_a_sum_over_cells(transform, resolution):
    y, lattice = np.array([0, 0.5, 3]), resolution * np.arange(2000)[:, None]
    errors = stats.norm.cdf(lattice + resolution / 2) - (lattice + resolution / 2 > y)
    scores = metrics.crps(Warped(STANDARD_NORMAL, transform), y, resolution=resolution)
    assert_allclose(scores, resolution * (errors**2).sum(axis=0), rtol=1e-4)


def test_joint_cell_of_a_point_mass_a_count_and_an_angle():
    base = JointMixture([0.6, 0.4], [[0, 1, 350], [2, 3, 90]], [1, 1, 20], period=[None, None, 360])
    joint = JointWarped(base, [make_clipping_transform(low=0.0), make_lattice_transform(), None])
    y = np.array([[0.0, 1, 0], [1.5, 0, 80]])
    amounts = stats.norm([0, 2]).cdf([[0.25], [1.75]]) - stats.norm([0, 2]).cdf([[-np.inf], [1.25]])
    counts = stats.norm([1, 3]).cdf([[1.5], [0.5]]) - stats.norm([1, 3]).cdf([[0.5], [-np.inf]])
    angle_kernels = stats.vonmises(np.radians(20) ** -2, np.radians([350, 90]))
    angles = angle_kernels.cdf(np.radians(y[:, 2:] + 5)) - angle_kernels.cdf(
        np.radians(y[:, 2:] - 5)
    )
    expected = np.log((amounts * counts * angles) @ [0.6, 0.4] / (0.5 * 10))
    assert_allclose(metrics.log_score(joint, y, resolution=[0.5, "auto", 10]), expected, rtol=1e-6)
    assert_allclose(metrics.log_score(joint, y, resolution=None), joint.logpdf(y))
    assert_allclose(metrics.crps(joint, y)[:, 1], metrics.crps(joint.marginal(1), y[:, 1]))


@pytest.fixture(scope="module")
def table():
    """Return a feature, a zero-inflated amount and a count."""
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 3000))
    amounts = np.where(x + noise > 0, np.exp(x + rng.normal(size=3000)), 0)
    return np.c_[x, amounts, rng.poisson(np.exp(0.5 * x))]


def check_calibration(*arguments, **options):
    # Estimation from 1,500 rows and evaluation on as many each add a standard error of 0.013.
    for region in "central", "hdr":
        coverages = metrics.coverage(*arguments, level=LEVELS, region=region, **options)
        assert np.abs(coverages.T - LEVELS).max() < 0.05
    assert np.max(metrics.calibration_error(*arguments, **options)) < 0.03
    assert np.isfinite(metrics.log_score(*arguments, **options)).all()


@pytest.mark.parametrize(
    ("estimator_type", "columns"), [(FixedKernelMDN, 1), (FixedKernelMDN, 2), (MDN, [1, 2])]
)
def test_fitted_mdn_is_calibrated(table, estimator_type, columns):
    X, y = table[:, :1], table[:, columns]
    model = estimator_type(random_state=0).fit(X[:1500], y[:1500])
    check_calibration(model, X[1500:], y[1500:])
    assert_allclose(metrics.log_score(model, X, y), model.log_density(X, y), atol=1e-5)


@pytest.mark.parametrize("column", [1, 2])
def test_fitted_gmcm_and_kde_are_calibrated(table, column):
    check_calibration(GMCM(2, random_state=0).fit(table[:1500]), table[1500:], target=column)
    check_calibration(DiffusionKDE().fit(table[:1500, column]), table[1500:, column])
