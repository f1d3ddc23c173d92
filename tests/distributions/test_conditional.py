"""`marginal` and `conditional`, against ratios of densities, closed forms and selected samples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg.distributions import JointMixture, JointWarped, Mixture, Warped
from tests.distributions import cases
from tests.distributions.test_joint_warped import COUNT, FLOOR, LOG, make_pair

PERIODS = [None, 360, None, None]


def test_marginal_keeps_order_and_correlations():
    covariance = np.array([[4, 1, -1.5], [1, 1, 0.2], [-1.5, 0.2, 2]])
    scales, means = np.sqrt(np.diag(covariance)), np.array([1.0, 2, 3])
    factors = np.linalg.cholesky(covariance) / scales[:, None]
    dist = JointMixture(1, means, scales, correlation_factors=factors, model_variances=0.5)
    for indices in [2, 0], (1, 2), np.array([-1, 1, 0]), [1]:
        marginal, y = dist.marginal(indices), np.ones(len(indices))
        expected = stats.multivariate_normal(
            means[[*indices]], covariance[np.ix_(indices, indices)]
        )
        assert_allclose(marginal.logpdf(y), expected.logpdf(y), rtol=1e-13)
        assert_allclose(marginal.variance("model"), 0.5)


def test_result_has_transforms_of_its_targets():
    dist = JointWarped(cases.make_joint_mixture(PERIODS, True), [LOG, None, None, COUNT])
    assert type(dist.marginal([2, 1])) is JointMixture
    assert_array_equal(dist.marginal([3, 1]).support(), np.array(dist.support())[..., [3, 1]])
    assert type(dist.conditional({0: 1, 3: 0})) is JointMixture
    assert type(dist.conditional({0: 1, 2: 0, 3: 0})) is Mixture
    assert type(dist.conditional({1: 1, 2: 0, 3: 0})) is Warped
    assert dist.conditional({2: 0}).period == (None, 360, None)
    assert len(dist[:0].conditional({2: 0})) == 0


@pytest.mark.parametrize("is_correlated", [False, True])
@pytest.mark.parametrize("indices", [[0], [1], [3, 0], [2, 1, 0]])
def test_conditional_density_is_joint_over_marginal(is_correlated, indices):
    dist = cases.make_joint_mixture(PERIODS, is_correlated)
    y = dist.sample(rng=0)
    conditional = dist.conditional({j: y[:, j] for j in indices})
    expected = dist.logpdf(y) - dist.marginal(indices).logpdf(y[:, indices])
    assert_allclose(conditional.logpdf(np.delete(y, indices, axis=1)), expected, atol=1e-10)


def test_one_row_takes_several_values_far_in_the_tail():
    dist = make_pair([LOG, None], [0.5, 0.5], [[0, 0], [1, 5]], 0.01, 0.6)
    conditional = dist.conditional({0: np.exp([-3.0, 4.0])})
    assert_allclose(conditional.mean(), [-1.8, 6.8], rtol=1e-6)
    assert_allclose(conditional.standard_deviation(), 0.008)


@pytest.mark.parametrize("correlation", [None, 0.6, -0.97])
@pytest.mark.parametrize(
    ("transform", "values", "intervals"),
    [
        (FLOOR, [0, 1.5], [(-9, 0), (1.5, 1.5 + 1e-7)]),
        (COUNT, [0, 2], [(-9, 0.5), (1.5, 2.5)]),
    ],
)
def test_conditional_on_latent_interval(transform, values, intervals, correlation):
    dist = make_pair([transform, None], [0.3, 0.7], [[-0.5, 0], [1, 2]], [1, 0.5], correlation)
    conditional, grid = dist.conditional({0: values}), np.linspace(-4, 7, 221)
    nodes, weights = np.polynomial.legendre.leggauss(100)
    for row, (low, high) in zip(conditional, intervals, strict=True):
        points = np.stack(np.meshgrid(low + (high - low) * (nodes + 1) / 2, grid), axis=-1)
        expected = dist._base.pdf(points) @ weights
        expected /= expected.sum()
        assert np.abs(0.05 * row.pdf(grid) - expected).sum() / 2 < 0.005
        assert_allclose(row.mean(), expected @ grid, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.marginal([0, 4]), "one of the 4 targets, but 4 is out of range"),
        (lambda d: d.marginal([3, -1]), "distinct targets, but repeats 3"),
        (lambda d: d.marginal([]), "at least one target"),
        (lambda d: d.marginal([True, False]), "j must be an integer"),
        (lambda d: d.conditional({-5: 0}), "one of the 4 targets, but -5 is out of range"),
        (lambda d: d.conditional({"speed": 0}), "key of given must be an integer"),
        (lambda d: d.conditional([0, 1]), "given must be a dict"),
        (lambda d: d.conditional({}), "at least one target"),
        (lambda d: d.conditional(dict.fromkeys(range(4), 1)), "at least one of the 4 targets"),
        (lambda d: d.conditional({2: np.nan}), r"given\[2\] must be finite"),
        (lambda d: d[:3].conditional({2: [1, 2]}), "each of the 3 rows"),
        (lambda d: d[0].conditional({2: [1, 2], 3: [1, 2, 3]}), "each of the 2 rows"),
        (lambda d: d.conditional({2: 1e200}), "density 0 in row 0"),
    ],
)
def test_invalid_arguments_raise(call, message):
    base = cases.make_joint_mixture(PERIODS, True)
    for dist in base, JointWarped(base, [LOG, None, None, None]):
        with pytest.raises((ValueError, TypeError), match=message):
            call(dist)
