"""The methods of `JointMixture` against SciPy, samples and dense grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax

from mdnreg.distributions import JointMixture
from tests.distributions import cases
from tests.distributions.cases import N_ROWS, compute_difference

pytestmark = pytest.mark.usefixtures("each_instruction_set")

LAYOUTS = {
    "independent": ([None, None], False),
    "correlated": ([None, None, None], True),
    "cylinder": ([None, 360.0], False),
    "torus": ([360.0, 360.0], False),
    "correlated around an angle": ([None, 360.0, None], True),
}


@pytest.fixture(params=LAYOUTS)
def dist(request):
    return cases.make_joint_mixture(*LAYOUTS[request.param])


def test_density_and_responsibilities(dist):
    y = np.random.default_rng(1).uniform(-400, 800, (N_ROWS, len(dist.period)))
    terms = np.vstack([cases.compute_log_terms(row, v) for row, v in zip(dist, y, strict=True)])
    expected = np.logaddexp.reduce(terms, axis=1)
    assert_allclose(dist.logpdf(y), expected, rtol=1e-11)
    assert_allclose(dist.pdf(y), np.exp(expected), rtol=1e-9, atol=1e-300)
    assert_allclose(dist.responsibilities(y), softmax(terms, axis=1), rtol=1e-8, atol=1e-300)


def test_logpdf_does_not_underflow_with_forty_targets():
    dist = cases.make_joint_mixture([None] * 40, False, n_rows=3)
    y = np.full(40, -500.0)
    assert_allclose(dist.logpdf(y), [cases.compute_logpdf(row, y)[0] for row in dist], rtol=1e-12)
    assert not dist.pdf(y).any()
    assert_allclose(dist.modes(0).masses, -np.sort(-dist.weights))


def test_overflow_does_not_produce_nan():
    dist = cases.make_joint_mixture([None] * 3, True)
    for y in [1e308, -1e308, 1e308], [1e200, 1e200, 0]:
        assert (dist.logpdf(y) == -np.inf).all()
        assert_allclose(dist.responsibilities(y).sum(axis=1), 1)


@pytest.mark.parametrize("period", [[None, None], [None, 360.0]])
def test_marginal_equals_integral_over_other_target(period):
    dist, other = cases.make_joint_mixture(period, True), np.arange(-700.0, 1100, 3)
    line = np.column_stack([other, np.full(len(other), 77.0)])
    assert_allclose(dist.marginal(1).pdf(77), 3 * dist.pdf(line, outer=True).sum(axis=1), 1e-10)
    assert dist.marginal(-1).period == period[1]


@pytest.mark.parametrize("correlated", [False, True])
def test_linear_moments_match_closed_forms(correlated):
    dist = cases.make_joint_mixture([None] * 3, correlated)
    for row, mean, covariance in zip(dist, dist.mean(), dist.covariance(), strict=True):
        weights, means = row.weights[0], row.means[0]
        within_covariance = np.tensordot(weights, cases.compute_kernel_covariances(row), 1)
        assert_allclose(mean, weights @ means)
        assert_allclose(covariance, within_covariance + np.cov(means.T, aweights=weights, ddof=0))
    assert_allclose(dist.variance(), np.diagonal(dist.covariance(), axis1=1, axis2=2))
    assert_allclose(dist.standard_deviation() ** 2, dist.variance())


def test_variance_splits_into_noise_and_model():
    dist = JointMixture([0.25, 0.75], [[0, 1], [4, 1]], [1, 2], model_variances=[[1, 4], [0, 2]])
    assert_allclose(dist.variance(part="model"), [[0.25, 2.5]])
    assert_allclose(dist.variance(part="noise"), [[3.75, 1.5]])
    assert_allclose(dist.marginal(1).variance(part="model"), [2.5])


def test_samples_match_marginals_and_covariance(dist):
    dist = dist[:3]
    for row, y in zip(dist, dist.sample(20_000, rng=0).transpose(1, 0, 2), strict=True):
        offsets = y - row.mean()
        for j, period in enumerate(row.period):
            assert stats.kstest(y[:2000, j], row.marginal(j).cdf).pvalue > 1e-4
            if period:
                offsets[:, j] = np.degrees(np.sin(np.radians(offsets[:, j])))
        products = offsets[:, :, None] * offsets[:, None]
        errors = (products.mean(0) - row.covariance()[0]) / stats.sem(products)
        assert abs(np.tril(errors, -1)).max() < 4.5


def test_modes_are_local_maxima_and_mode_is_global(dist):
    c, modes, (locations, masses) = len(dist.period), dist.mode(), dist.modes()
    assert_allclose(np.nansum(masses, axis=1), 1)
    assert not (np.diff(masses) > 0).any()
    assert (
        dist.logpdf(modes) >= [row.logpdf(row.sample(500, rng=0)[:, 0]).max() for row in dist]
    ).all()
    for row, mode, maxima in zip(dist[:8], modes, locations, strict=False):
        for maximum in mode, *maxima[np.isfinite(maxima[:, 0])]:
            log_densities = cases.compute_logpdf(
                row, maximum + 1e-3 * np.r_[np.zeros((1, c)), np.eye(c), -np.eye(c)]
            )
            assert log_densities.argmax() == 0


@pytest.mark.parametrize("period", cases.PERIODS)
@pytest.mark.parametrize(
    "make_mixture",
    [cases.make_random_mixture, cases.make_grid_mixture, cases.make_ensemble_mixture],
)
def test_single_target_mode_matches_univariate_search(make_mixture, period):
    dist = make_mixture(period, n_rows=1000)
    joint = JointMixture(
        dist.weights, dist.means[..., None], dist.scales[..., None], period=[period]
    )
    assert_allclose(joint.logpdf(joint.mode()), dist.logpdf(dist.mode()), atol=0.01, rtol=0)


@pytest.mark.parametrize(("period", "correlated"), LAYOUTS.values(), ids=LAYOUTS)
def test_ensemble_mixture_has_three_modes(period, correlated):
    centers = np.array([[0.0, 0, 0], [100, 180, 20], [220, 10, 50]])[:, : len(period)]
    factors = (
        cases.make_correlation_factors(np.random.default_rng(0), (1,), period)
        if correlated
        else None
    )
    parameters = cases.make_ensemble_parameters(centers, 200)
    dist = JointMixture(*parameters, period=period, correlation_factors=factors)
    locations, masses = dist.modes()
    assert_allclose(masses, np.tile([0.5, 0.3, 0.2], (200, 1)), atol=3e-3)
    for j, entry in enumerate(period):
        assert abs(compute_difference(locations[..., j], centers[:, j], entry)).max() < 8
        if entry:
            assert ((locations[..., j] >= 0) & (locations[..., j] < entry)).all()


def test_modes_below_min_mass_or_min_dip_are_merged():
    dist = JointMixture([0.6, 0.395, 0.005], [[0, 0], [10, 0], [10, 9]], 1)
    assert_allclose(dist.modes().masses, [[0.6, 0.4]])
    assert_allclose(dist.modes(0).masses, [[0.6, 0.395, 0.005]])
    overlapping = JointMixture([0.5, 0.5], [[-1.02, 0], [1.02, 0]], 1)
    assert_array_equal(overlapping.modes().masses, [[1]])
    assert_array_equal(overlapping.modes(min_dip=0).masses, [[0.5, 0.5]])


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_minor_mode_merges_into_adjacent_mode(order):
    weights, means = np.array([0.5, 0.42, 0.08]), np.array([[0.0, 0], [3.2, 0], [6.8, 0]])
    dist = JointMixture(weights[order], means[order], 1)
    assert_allclose(dist.modes(min_dip=0.3).masses, [[0.5, 0.5]])


def test_curved_ridge_is_one_mode_for_any_kernel_order():
    angles, rng = np.linspace(0, 1.5 * np.pi, 15), np.random.default_rng(0)
    means = 6.8 * np.column_stack([np.cos(angles), np.sin(angles)])
    orders = rng.permuted(np.tile(np.arange(15), (20, 1)), axis=1)
    dist = JointMixture(softmax(rng.uniform(0, 0.1, (20, 15)), axis=1), means[orders], 1)
    assert_allclose(dist.modes(min_dip=0.2).masses, np.ones((20, 1)))


def make_crescents(n_kernels):
    """Return two half circles of radius 1 and width 0.03, each of `n_kernels` tangent kernels."""
    angles, spacing = np.linspace(-1.5, 1.5, n_kernels, retstep=True)
    normals = np.column_stack([np.cos(angles), np.sin(angles)])
    tangents = normals[:, ::-1] * [-1, 1]
    covariances = (0.6 * spacing) ** 2 * tangents[:, :, None] * tangents[:, None] + 9e-4 * np.eye(2)
    scales = np.sqrt(covariances[:, [0, 1], [0, 1]])
    factors = np.linalg.cholesky(covariances) / scales[:, :, None]
    weights = softmax(0.15 * np.cos(4 * angles))
    return JointMixture(
        np.r_[0.7 * weights, 0.3 * weights],
        np.r_[2 + normals, -2 - normals],
        np.r_[scales, scales],
        correlation_factors=np.r_[factors, factors],
    )


@pytest.mark.parametrize("n_kernels", [8, 20, 100])
def test_thin_crescent_is_one_mode(n_kernels):
    assert_allclose(make_crescents(n_kernels).modes().masses, [[0.7, 0.3]])


def test_mode_lies_where_thin_kernels_cross():
    """Each mean is a local maximum, but the density at the origin is 2 exp(-1/2) times as high."""
    dist = JointMixture([0.5, 0.5], [[1, 0], [0, 1]], [[1, 0.01], [0.01, 1]])
    assert_allclose(dist.mode(), [[0, 0]], atol=1e-3)
    assert_allclose(dist.modes().locations, [[[0, 0]]], atol=1e-3)


def test_narrow_kernel_inside_broad_kernel_is_global_mode():
    dist = JointMixture([1 - 1e-5, 1e-5], [[0, 0], [20, 0]], [[100], [1]])
    assert_allclose(dist.mode(), [[20, 0]], atol=0.03)


def test_mode_is_not_saddle_point():
    """The first kernel's mean has the highest density of the three, but is a minimum in y[1]."""
    means, scales = [[0, 0], [0, 1.5], [0, -1.5]], [[1, 10], [1, 1], [1, 1]]
    dist = JointMixture([0.2, 0.4, 0.4], means, scales)
    assert_allclose(abs(dist.mode()[0]), [0, 1.46], atol=0.01)


def test_uniform_angle_preserves_modes_of_other_target():
    dist = JointMixture([0.7, 0.3], [[0, 10], [9, 50]], [1, np.inf], period=[None, 360])
    locations, masses = dist.modes()
    assert_allclose(locations[0, :, 0], [0, 9], atol=1e-9)
    assert_allclose(masses, [[0.7, 0.3]])
    assert_array_equal(dist.covariance()[0, 1], [0, np.inf])


@pytest.mark.parametrize(
    ("scale_factor", "offset"), [(1e-9, 0), (1e9, 0), (1e-90, 0), (1e90, 0), (1, 1e9)]
)
def test_results_are_equivariant_under_scaling_and_shift(dist, scale_factor, offset):
    transformed = JointMixture(
        dist.weights,
        dist.means * scale_factor + offset,
        dist.scales * scale_factor,
        period=[period and period * scale_factor for period in dist.period],
        correlation_factors=dist.correlation_factors,
    )
    mode, jacobian = dist.mode(), len(dist.period) * np.log(scale_factor)
    assert_allclose(
        transformed.logpdf(mode * scale_factor + offset) + jacobian, dist.logpdf(mode), rtol=1e-8
    )
    assert_allclose(transformed.logpdf(transformed.mode()) + jacobian, dist.logpdf(mode), rtol=1e-8)
    assert_allclose(transformed.modes().masses, dist.modes().masses)
    assert_allclose(
        transformed.covariance() / scale_factor**2, dist.covariance(), rtol=1e-5, atol=1e-3
    )
