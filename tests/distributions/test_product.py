"""`multiply`, against the product of the operands' densities and against weighted samples."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg.distributions import JointMixture, JointWarped, Mixture, Warped, _kernel_list
from mdnreg.distributions._rescaled import RescaledWarped
from tests.distributions import cases
from tests.distributions.test_joint_warped import (
    CAP,
    COUNT,
    FLOOR,
    HEAP,
    LOG,
    make_pair,
    make_transform,
)

CAP_AT_TWO = make_transform([-9, 2], [-9, 2], 1, high=2.0, point_masses=np.array([2.0]))
LATENT = Mixture([[0.6, 0.4], [0.1, 0.9]], [[-0.5, 1.0], [0.0, 1.5]], [0.8, 0.4])
PRIORS = {
    "wide": Mixture(1, 0, 300),
    "similar": Mixture(1, 2, 1),
    "narrow and wide": Mixture([0.5, 0.5], [1.3, 4], [0.01, 1]),
    "outside": Mixture(1, -4, 0.5),
    "far": Mixture(1, 60, 1),
    "lognormal": Warped(Mixture(1, 0.5, 0.6), LOG),
}


def compute_total_variation(product, first, second):
    """Return the total variation distance of one row from the normalized product, by quadrature."""
    low, high = np.clip(product.icdf([1e-12, 1 - 1e-12]) + np.array([-2, 2]), *product.support())
    schema = product._transform.schema
    if schema.is_discrete:
        y, widths = np.arange(low, high + 1), 1.0
    else:
        edges = np.r_[np.linspace(low, high, 4000), product.icdf(np.linspace(0, 1, 2000)[1:-1])]
        edges = np.unique(edges)
        y = np.r_[(edges[1:] + edges[:-1]) / 2, schema.point_masses]
        widths = np.r_[np.diff(edges), np.ones(len(schema.point_masses))]
    log_expected = first.logpdf(y) + second.logpdf(y)
    expected = np.exp(log_expected - log_expected.max()) * widths
    return np.abs(product.pdf(y) * widths - expected / expected.sum()).sum() / 2


def make_factors(correlation):
    return [[1, 0], [correlation, np.sqrt(1 - correlation**2)]]


@pytest.mark.parametrize(
    "make_mixture",
    [
        cases.make_random_mixture,
        lambda: cases.make_random_mixture(360),
        lambda: cases.make_joint_mixture([None, 360, None], False),
        lambda: cases.make_joint_mixture([None, 360, None, None], True),
    ],
)
@pytest.mark.parametrize("rows", [slice(None, None, -1), 0])
def test_product_of_mixtures_is_exact(make_mixture, rows):
    first = make_mixture()
    second = first[rows]
    for product in first.multiply(second), second.multiply(first):
        assert type(product) is type(first)
        y = product.sample(20, rng=0)
        log_ratios = first.logpdf(y) + second.logpdf(y) - product.logpdf(y)
        assert np.ptp(log_ratios, axis=0).max() < 1e-8
        assert_allclose(product.weights.sum(axis=1), 1)


def test_distant_kernels_and_extreme_scale_ratios():
    product = Mixture([0.5, 0.5], [0, 1], 1).multiply(Mixture(1, 1e4, 1))
    assert_allclose(product.mean(), 5000.5)
    narrow = JointMixture(1, [1e-9, 2e-9], 1e-9, correlation_factors=make_factors(0.9))
    wide = JointMixture(1, [1, 2], 1e9, correlation_factors=make_factors(-0.5))
    for product in narrow.multiply(wide), wide.multiply(narrow):
        assert_allclose(product.mean(), narrow.mean())
        assert_allclose(product.covariance(), narrow.covariance())


def test_uniform_angles():
    first, uniform = Mixture(1, 20, 12, period=360), Mixture(1, 0, np.inf, period=360)
    assert_allclose(uniform.multiply(first).pdf([0, 50]), first.pdf([0, 50]))
    for product in uniform.multiply(uniform), first.multiply(Mixture(1, 200, 12, period=360)):
        assert_allclose(product.pdf([0, 50]), 1 / 360)


@pytest.mark.parametrize("period", [None, 360])
def test_repeated_products_keep_max_kernels(period):
    rng, grid = np.random.default_rng(0), np.arange(-180.0, 180)
    factors = [
        Mixture(np.full(8, 1 / 8), rng.normal(0, 15, 8), rng.uniform(15, 25, 8), period=period)
        for _ in range(6)
    ]
    product = factors[0]
    for factor in factors[1:]:
        product = product.multiply(factor)
    expected = np.prod([factor.pdf(grid) for factor in factors], axis=0)
    assert product.weights.shape[1] <= 1024
    assert np.abs(product.pdf(grid) - expected / expected.sum()).sum() / 2 < 3e-4


@pytest.mark.parametrize("max_kernels", [1, 5])
def test_merging_preserves_moments(max_kernels):
    first = cases.make_joint_mixture([None] * 3, True)
    exact, merged = first.multiply(first[0]), first.multiply(first[0], max_kernels=max_kernels)
    assert merged.weights.shape[1] <= max_kernels
    assert_allclose(merged.mean(), exact.mean(), atol=1e-8)
    assert_allclose(merged.covariance(), exact.covariance(), atol=1e-7)


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
@pytest.mark.parametrize(
    "transform", [LOG, FLOOR, HEAP, COUNT], ids=["log", "floor", "heap", "count"]
)
def test_warped_product_matches_quadrature(transform, prior):
    dist = Warped(LATENT, transform)
    product = prior.multiply(dist)
    assert_allclose(product.mean(), dist.multiply(prior).mean(), rtol=1e-3, atol=1e-9)
    if transform is FLOOR and isinstance(prior, Warped):
        assert product.pmf(0).max() < 1e-9
    for row, expected_row in zip(product, dist, strict=True):
        assert compute_total_variation(row, expected_row, prior) < 3e-4


def test_product_lies_in_both_supports():
    first = Warped(LATENT, LOG)
    second = Warped(Mixture(1, 1, 1), CAP_AT_TWO)
    product = first.multiply(second)
    assert_array_equal(product.support(), [[0, 0], [2, 2]])
    assert_array_equal(product.logpdf([-0.1, 2.1]), -np.inf)
    assert compute_total_variation(product[0], first[0], second) < 1e-3


def test_product_of_extrapolated_rows():
    dist = RescaledWarped(Warped(LATENT, LOG), np.array([-1.0, 2]), np.array([0.5, 3]))
    for other in PRIORS["similar"], PRIORS["lognormal"], dist[1]:
        for row, expected_row in zip(other.multiply(dist), dist, strict=True):
            assert compute_total_variation(row, expected_row, other) < 0.01


def test_light_wide_kernels_do_not_dominate_at_a_bound():
    dist = Warped(Mixture([1 - 1e-9, 1e-9], 0, [0.5, 50]), LOG)
    # The square of a lognormal density is lognormal, with the latent mean -scale**2 / 2.
    assert_allclose(dist.multiply(dist).median(), np.exp(-0.125), rtol=1e-4)


@pytest.mark.parametrize("correlation", [0, -0.8])
@pytest.mark.parametrize(
    "transforms", [[LOG, LOG], [None, LOG], [FLOOR, LOG], [COUNT, LOG], [COUNT, COUNT]]
)
def test_joint_product_matches_weighted_samples(transforms, correlation):
    dist = make_pair(transforms, [0.6, 0.4], [[0, 0], [1.5, 0.5]], [[0.8, 0.5], [1, 0.6]], 0.7)
    prior = JointMixture(1, [1.2, 2], 1.2, correlation_factors=make_factors(correlation))
    draws = dist.sample(200_000, rng=0)[:, 0]
    weights = prior.pdf(draws) / prior.pdf(draws).sum()
    product_draws = prior.multiply(dist).sample(200_000, rng=1)[:, 0]
    edges = [-np.inf, 1e-9, 0.6, 1.2, 1.8, 2.5, 3.5, np.inf]
    expected = np.histogramdd(draws, [edges] * 2, weights=weights)[0]
    actual = np.histogramdd(product_draws, [edges] * 2)[0] / len(draws)
    # Sampling alone gives a distance of about 0.005.
    assert np.abs(actual - expected).sum() / 2 < 0.02


def test_transforms_on_different_targets_with_an_angle():
    base = JointMixture(1, [0.2, 350, 0.5], [0.4, 30, 0.5], period=[None, 360, None])
    first, second = JointWarped(base, [LOG, None, None]), JointWarped(base, [LOG, None, COUNT])
    product = first.multiply(second)
    for j in range(3):
        expected = first.marginal(j).multiply(second.marginal(j))
        assert_allclose(product.marginal(j).cdf([1, 2, 340]), expected.cdf([1, 2, 340]), atol=2e-3)
    assert_allclose(product.marginal(0).cdf(1), stats.norm.cdf(0, 0.12, 0.4 / 2**0.5), atol=1e-3)


@pytest.mark.parametrize("is_joint", [False, True])
def test_rows_do_not_depend_on_blocks_or_threads(is_joint, monkeypatch):
    dist, prior = Warped(LATENT, FLOOR), Mixture(1, [[1.0], [3.0]], 1)
    if is_joint:
        dist = make_pair([LOG, FLOOR], LATENT.weights, [[0, 0], [1, 1]], 0.7, 0.5)
        prior = JointMixture(1, [[[1, 1]], [[3, 0]]], 1)
    expected = pickle.loads(pickle.dumps(dist.multiply(prior))).mean()
    monkeypatch.setattr(_kernel_list, "ELEMENTS_PER_BLOCK", 1)
    dist.n_threads = 2
    assert_allclose(dist.multiply(prior).mean(), expected, rtol=1e-6)
    assert len(dist[:0].multiply(prior[0])) == 0


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (LATENT, stats.norm(), "other must be a Mixture"),
        (LATENT, Mixture(1, 0, 1, period=360), "same period, None, but has period=360"),
        (JointMixture(1, [0, 0], 1, period=24), JointMixture(1, [0, 0], 1, period=7), "period"),
        (LATENT, JointMixture(1, [0, 0], 1), r"same number of targets.* shape \(n, 2\)"),
        (JointMixture(1, [0, 0, 0], 1), JointMixture(1, [0, 0], 1), "same number of targets"),
        (LATENT, LATENT[[0, 1, 1]], "same number of rows, 2, but has 3"),
        (Warped(LATENT, LOG), Warped(LATENT, CAP), r"disjoint: \[0, inf\] and \[-inf, 0\]"),
        (make_pair([LOG, LOG], 1, [0, 0], 1), make_pair([LOG, CAP], 1, [0, 0], 1), "target 1"),
        (Warped(LATENT, FLOOR), Warped(LATENT, CAP_AT_TWO), "point masses"),
        (LATENT, Mixture(1, 1e200, 1), "density 0 in row 0"),
    ],
)
def test_incompatible_operands_raise(first, second, message):
    with pytest.raises((ValueError, TypeError), match=message):
        first.multiply(second)
