"""The methods of `JointWarped` against closed forms, samples and exhaustive search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import MDN, FixedKernelMDN
from mdnreg._margins.table import TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg.distributions import JointMixture, JointWarped, Mixture, Warped
from mdnreg.distributions._schema import ColumnSchema

pytestmark = pytest.mark.usefixtures("each_instruction_set")


def make_transform(knots, latent, derivatives, table_low=-np.inf, **schema):
    knots, latent, derivatives = np.array(np.broadcast_arrays(knots, latent, derivatives), float)
    table = TableMargin(0.0, 1.0, knots, latent, derivatives, table_low, np.inf, True)
    return ColumnTransform(ColumnSchema(**schema), table)


GRID = np.linspace(-12, 12, 961)
LOG = make_transform(np.exp(GRID), GRID, np.exp(-GRID), table_low=0.0, low=0.0)
# max(latent, 0), min(latent, 0), and max(rint(latent), 0).
FLOOR = make_transform([0, 9], [0, 9], 1, low=0.0, point_masses=np.zeros(1))
CAP = make_transform([-9, 0], [-9, 0], 1, high=0.0, point_masses=np.zeros(1))
COUNT = make_transform([-1, 99], [-1, 99], 1, low=0.0, resolution=1.0, is_discrete=True)
# The value 0 has the latent interval from 0 to 0.01.
HEAP = make_transform([-9, 0, 0, 9], [-9, 0, 0.01, 9.01], 1, point_masses=np.zeros(1))


def make_pair(transforms, weights, means, scales, correlation=None):
    factors = None
    if correlation is not None:
        factors = [[1, 0], [correlation, np.sqrt(1 - correlation**2)]]
    return JointWarped(
        JointMixture(weights, means, scales, correlation_factors=factors), transforms
    )


@pytest.fixture(scope="module", params=["correlated", "independent", "shared"])
def mixed(request):
    """Three rows of a lognormal, a floored, a discrete, a circular and an untransformed target."""
    rng = np.random.default_rng(0)
    shape = (4, 5) if request.param == "shared" else (3, 4, 5)
    means = rng.normal([0, 0.3, 2, 100, 0], [0.5, 1, 1, 10, 1], shape)
    scales = rng.uniform(0.4, 0.8, shape) * [1, 1, 2, 20, 1]
    factors = None
    if request.param == "correlated":
        loadings = rng.uniform(-0.9, 0.9, (*shape, 1)) * np.c_[[1, 1, 1, 0, 1]]
        factors = np.linalg.cholesky(np.where(np.eye(5), 1, loadings * loadings.mT))
    base = JointMixture(
        rng.dirichlet(np.full(4, 3), 3),
        means,
        scales,
        period=[None, None, None, 360, None],
        correlation_factors=factors,
        model_variances=0.1 * scales**2,
    )
    return JointWarped(base, [LOG, FLOOR, COUNT, None, None])


def test_lognormal_matches_closed_forms():
    means, scales, correlation = np.array([0.5, -1]), np.array([1.2, 0.6]), 0.95
    dist = make_pair([LOG, LOG], [1], [means], [scales], correlation)
    covariance = np.outer(scales, scales) * [[1, correlation], [correlation, 1]]
    y = np.array([[0.4, 0.2], [3, 0.5]])
    log_density = stats.multivariate_normal(means, covariance).logpdf(np.log(y))
    # The spline's derivative has a relative error of about 1e-4.
    assert_allclose(dist.logpdf(y), log_density - np.log(y).sum(axis=1), atol=1e-3)
    mean = np.exp(means + scales**2 / 2)
    assert_allclose(dist.mean(), [mean], rtol=1e-4)
    assert_allclose(dist.covariance(), [np.outer(mean, mean) * np.expm1(covariance)], rtol=1e-3)
    assert_allclose(dist.mode(), [np.exp(means - covariance.sum(axis=1))], rtol=1e-2)
    assert_allclose(dist.means, [[np.exp(means)]], rtol=1e-4)
    assert_allclose(dist.scales, [[np.exp(means) * np.sinh(scales)]], rtol=1e-4)


@pytest.mark.parametrize(
    ("transform", "value", "mean", "interval", "regressor"),
    [
        (COUNT, 2, 1.2, (1.5, 2.5), 2),
        (FLOOR, 0, 0.7, (-np.inf, 0), 0),
        (FLOOR, 0, -0.7, (-np.inf, 0), -0.7),
        (CAP, 0, 0.7, (0, np.inf), 0.7),
    ],
)
def test_interval_likelihood_in_either_order(transform, value, mean, interval, regressor):
    def compute_probability(center, scale):
        return np.diff(stats.norm.cdf(interval, center, scale))

    first = make_pair([transform, None], [1], [[mean, 0]], 1, correlation=0.6)
    density = stats.norm.pdf(0.5, 0.6 * (regressor - mean), 0.8)
    assert_allclose(first.pdf([value, 0.5]), compute_probability(mean, 1) * density)
    last = make_pair([None, transform], [1], [[0, mean]], 1, correlation=0.6)
    expected = stats.norm.pdf(0.5) * compute_probability(mean + 0.6 * 0.5, 0.8)
    assert_allclose(last.pdf([0.5, value]), expected)


@pytest.mark.parametrize("estimator", [MDN, FixedKernelMDN])
def test_logpdf_equals_fused_log_density(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1))
    latent = X + rng.normal(size=(400, 1)) + rng.normal(size=(400, 3))
    y = np.c_[np.minimum(latent[:, 0], 2), rng.poisson(np.exp(latent[:, 1] / 3)), latent[:, 2]]
    y = y[:, :2] if estimator is FixedKernelMDN else y
    model = estimator(random_state=0).fit(X, y)
    # These are beyond an inferred bound, off the lattice, and far outside the training inputs.
    y[0, 0], y[1, 1], X[2] = 3, 0.3, 1e3
    dist = model.predict_distribution(X)
    assert isinstance(dist, JointWarped)
    assert_allclose(dist.logpdf(y), model.log_density(X, y), rtol=1e-9)
    assert np.isfinite(dist[:3].covariance()).all()
    assert np.isfinite(dist[:3].mode()).all()


def test_pmf_sums_to_one_and_is_zero_off_the_lattice():
    dist = make_pair([COUNT, COUNT], [0.6, 0.4], [[0, 3], [5, 1]], 1.5, correlation=0.5)
    assert_allclose(dist.pmf(np.indices((20, 20)).reshape(2, -1).T).sum(), 1)
    assert not dist.pmf([[1, 0.5], [-1, 2]]).any()
    floored = make_pair([FLOOR, FLOOR], [1], [[0, 1]], 1)
    assert_allclose(floored.pmf([[0, 0], [0, 1]]), [0.5 * stats.norm.cdf(-1), 0])


@pytest.mark.parametrize("n_points", [2, 7])
def test_outer_applies_every_point_to_every_row(mixed, n_points):
    y = mixed.sample(n_points, rng=0)[:, 0]
    expected = np.column_stack([mixed.logpdf(point) for point in y])
    assert_allclose(mixed.logpdf(y, outer=True), expected)
    assert_array_equal(mixed.pmf(y, outer=True), np.zeros((3, n_points)))
    assert mixed.pdf(y[0], outer=True).shape == mixed.pmf(y[0], outer=True).shape == (3, 1)


def test_responsibilities_follow_bayes_rule():
    dist = make_pair([FLOOR, None], [0.3, 0.7], [[-1, 0], [1, 2]], 1)
    terms = dist.weights * stats.norm.cdf([1, -1]) * stats.norm.pdf(0.5, [0, 2])
    assert_allclose(dist.responsibilities([0, 0.5]), terms / terms.sum())


def test_moments_match_samples(mixed):
    draws, covariance = mixed.sample(100_000, rng=0), mixed.covariance()
    assert_array_equal(np.einsum("njj->nj", covariance), mixed.variance())
    assert np.linalg.eigvalsh(covariance).min() > 0
    assert_allclose(mixed.variance("model") + mixed.variance("noise"), mixed.variance())
    low, high = mixed.support()
    assert ((draws >= low) & (draws <= high)).all()
    assert not (draws[..., 2] % 1).any()
    # The angles are concentrated, so their ordinary moments are close to the circular ones.
    for row, scales in enumerate(mixed.standard_deviation()):
        assert abs((draws[:, row].mean(axis=0) - mixed.mean()[row]) / scales).max() < 0.02
        scores = (draws[:, row] - draws[:, row].mean(axis=0)) / scales
        errors = np.cov(scores.T) - covariance[row] / np.outer(scales, scales)
        standard_errors = np.sqrt((scores**2).T @ scores**2) / len(scores)
        assert (abs(errors) < 0.005 + 4 * standard_errors).all()


def test_mode_is_local_maximum_and_heaviest_mode_has_its_point_masses(mixed):
    modes, (locations, masses) = mixed.mode(), mixed.modes()
    assert_allclose(np.nansum(masses, axis=1), 1)
    assert not (np.diff(masses) > 0).any()
    assert_array_equal(modes[:, 1] == 0, locations[:, 0, 1] == 0)
    for row, mode in zip(mixed, modes, strict=True):
        steps = np.diag([0.3 * mode[0], 0.3 * mode[1], 1, 5, 0.3])
        assert (row.logpdf(np.r_[mode + steps, mode - steps]) <= row.logpdf(mode) + 1e-9).all()


def test_continuous_mode_is_higher_than_every_sample():
    rng = np.random.default_rng(0)
    weights, means = rng.dirichlet(np.full(5, 9), 20), rng.normal(size=(20, 5, 2))
    dist = make_pair([LOG, LOG], weights, means, rng.uniform(0.4, 0.9, means.shape), 0.5)
    highest = np.max([dist.logpdf(y) for y in dist.sample(500, rng=0)], axis=0)
    assert (dist.logpdf(dist.mode()) > highest - 1e-3).all()


def test_discrete_mode_maximizes_pmf():
    rng = np.random.default_rng(0)
    weights, means = rng.dirichlet(np.full(3, 5), 50), rng.uniform(-3, 9, (50, 3, 2))
    dist = make_pair([COUNT, COUNT], weights, means, rng.uniform(0.1, 2, means.shape), 0.5)
    highest = dist.pmf(np.indices((14, 14)).reshape(2, -1).T, outer=True).max(axis=1)
    ratios = dist.pmf(dist.mode()) / highest
    # The search is local, so it may end at a slightly lower maximum.
    assert np.mean(ratios > 1 - 1e-9) >= 0.9
    assert ratios.min() > 0.8


@pytest.mark.parametrize(("transform", "probability"), [(FLOOR, 0.93), (FLOOR, 0.3), (CAP, 0.3)])
def test_point_mass_on_bound_is_ranked_by_probability(transform, probability):
    mean = stats.norm.ppf(probability) * (1 if transform is CAP else -1)
    dist = make_pair([transform, None], [1], [[mean, 5]], [[1, 0.01]])
    assert_allclose(dist.mode(), [[0 if probability > 0.5 else mean, 5]])
    locations, masses = dist.modes()
    assert_allclose(masses[locations[..., 0] == 0], [probability])


def test_light_heap_is_a_mode_but_not_the_global_mode():
    dist = make_pair([HEAP, None], [0.9, 0.1], [[-0.5, 1], [0.005, 3]], [[1, 1], [5e-4, 1]])
    assert_allclose(dist.mode(), [[-0.5, 1]])
    locations, masses = dist.modes()
    assert_allclose(locations, [[[-0.5, 1], [0, 3]]], atol=0.05)
    heap_probability = 0.1 + 0.9 * np.diff(stats.norm.cdf([0, 0.01], -0.5))[0]
    assert_allclose(masses, [[1 - heap_probability, heap_probability]])
    assert_allclose(dist.modes(0.2).masses, [[1]])


def test_mode_does_not_combine_exclusive_point_masses():
    """Each target is 0 with probability 2/3, but they are never all 0."""
    base = JointMixture([0.32, 0.36, 0.32], 12 * np.eye(3) - 8, 1)
    assert_allclose(JointWarped(base, [FLOOR] * 3).mode(), [[0, 4, 0]])


def test_masses_of_correlated_point_masses_match_samples():
    dist = make_pair([FLOOR, FLOOR], [1], [[0.2, -0.3]], 1, correlation=0.7)
    is_zero, (locations, masses) = dist.sample(50_000, rng=0) == 0, dist.modes()
    frequencies = (is_zero == (locations == 0)).all(axis=2).mean(axis=0)
    assert_allclose(masses, [frequencies], atol=0.015)


@pytest.mark.parametrize(("weight", "mean", "scale"), [(1e-13, 0, 30), (3e-3, -9, 1)])
def test_mode_ignores_negligible_spike_at_open_bound(weight, mean, scale):
    dist = make_pair([LOG, None], [1 - weight, weight], [[0, 0], [mean, 0]], [[1, 1], [scale, 1]])
    assert_allclose(dist.mode(), [[np.exp(-1), 0]], rtol=0.01)


def test_indexing_and_marginals(mixed):
    assert_allclose(mixed[[2, 0]].mode(), mixed.mode()[[2, 0]])
    assert_allclose(np.vstack([row.covariance() for row in mixed]), mixed.covariance(), atol=1e-9)
    assert [type(mixed.marginal(j)) for j in (0, -1)] == [Warped, Mixture]
    assert mixed.period == (None, None, None, 360, None)
    assert mixed.means.shape == mixed.scales.shape == (3, 4, 5)
    assert repr(mixed) == "<JointWarped: 3 rows, 4 kernels, 5 targets>"
    empty = mixed[:0]
    assert empty.mode().shape == empty.mean().shape == empty.sample().shape == (0, 5)
    assert empty.modes().locations.shape == (0, 1, 5)
    assert empty.covariance().shape == (0, 5, 5)
    assert empty.logpdf(np.empty((0, 5))).shape == (0,)


def test_modes_do_not_depend_on_block_of_rows(mixed, monkeypatch):
    monkeypatch.setattr("mdnreg.distributions._joint_modes.VALUES_PER_BLOCK", 1)
    rows = np.arange(50) % 3
    assert_allclose(mixed[rows].mode(), mixed.mode()[rows], atol=1e-6)
    assert_allclose(mixed[rows].modes().masses, mixed.modes().masses[rows])


def test_has_every_public_attribute_of_joint_mixture(mixed):
    assert {name for name in dir(mixed._base) if name[0] != "_"} <= set(dir(mixed))


@pytest.mark.parametrize("method", ["cdf", "icdf", "hdr", "crps", "tail_mean"])
def test_univariate_methods_raise(mixed, method):
    for dist in mixed, mixed._base:
        with pytest.raises(ValueError, match=r"5 targets. Call it on marginal\(j\)"):
            getattr(dist, method)(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.logpdf([1, 2]), r"y must have shape \(n, 5\)"),
        (lambda d: d.pmf(np.ones((2, 5))), "one point for each of the 3 rows"),
        (lambda d: d.responsibilities(np.full(5, np.nan)), "y must be finite"),
        (lambda d: d.marginal(5), "j must be"),
        (lambda d: d.variance("all"), "part must be"),
        (lambda d: d.modes(min_dip=2), "min_dip must be"),
        (lambda d: JointWarped(d._base, [LOG]), "each of the 5 targets; got 1"),
    ],
)
def test_invalid_arguments_raise(mixed, call, message):
    with pytest.raises(ValueError, match=message):
        call(mixed)


def test_joint_mixture_has_no_point_masses_and_unbounded_support():
    dist = JointMixture([1], [[0, 10]], 1, period=[None, 360])
    assert_array_equal(dist.pmf([0, 10]), [0])
    assert_array_equal(dist.support(), [[[-np.inf, 0]], [[np.inf, 360]]])
