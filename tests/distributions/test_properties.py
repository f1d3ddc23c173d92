"""Property-based tests of invariants that hold for every mixture."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg.distributions import Mixture
from tests.distributions.cases import PERIODS, compute_difference

limit_examples = settings(max_examples=60)


@st.composite
def draw_mixture(draw, periods=PERIODS):
    """Draw weights over six decades, scales over five or uniform, and means that may coincide."""
    kernel = st.tuples(st.floats(-6, 0), st.floats(-360, 360), st.floats(-2, 3))
    log_weights, means, log_scales = np.transpose(draw(st.lists(kernel, min_size=1, max_size=6)))
    weights, period = 10**log_weights, draw(st.sampled_from(periods))
    scales = 10**log_scales
    if period and draw(st.booleans()):
        scales[0] = 1e50  # uniform, to rounding
    return Mixture(weights / weights.sum(), means, scales, period=period)


def make_quadrature_rule(dist):
    """Return Gauss-Legendre nodes and weights on panels half a scale wide around every kernel."""
    edges = (dist.means.T + dist.scales.T * np.arange(-10, 10.1, 0.5)).ravel()
    edges = np.unique(np.r_[edges % 360, 0:361:10] if dist.period else edges)
    nodes, weights = np.polynomial.legendre.leggauss(12)
    radii = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + radii * (1 + nodes)).ravel(), (radii * weights).ravel()


@limit_examples
@given(draw_mixture())
def test_normalization_and_entropy_match_quadrature(dist):
    y, weights = make_quadrature_rule(dist)
    assert_allclose(weights @ dist.pdf(y), 1, rtol=1e-10)
    assert_allclose(dist.entropy(), -weights @ (dist.pdf(y) * dist.logpdf(y)), atol=1e-6, rtol=0)


@limit_examples
@given(draw_mixture(), st.floats(1e-300, 1 - 1e-12))
def test_quantiles_invert_the_tails(dist, u):
    for inverse, tail in (dist.icdf, dist.cdf), (dist.iccdf, dist.ccdf):
        y = inverse(u)[0]
        neighbors = y + np.array([-4, 4]) * np.spacing(abs(y) + (0 if dist.period else 360))
        min_tail, max_tail = np.sort(tail(np.clip(neighbors, 0, 360) if dist.period else neighbors))
        assert min_tail * (1 - 1e-10) <= u <= max_tail * (1 + 1e-10)


@limit_examples
@given(draw_mixture())
def test_samples_follow_the_cdf(dist):
    assert stats.kstest(dist.sample(500, rng=1).ravel(), dist.cdf).pvalue > 1e-5


@limit_examples
@given(draw_mixture())
def test_mode_maximizes_density(dist):
    max_log_density = dist.logpdf(make_quadrature_rule(dist)[0]).max()
    modes = dist.modes(0, min_dip=0)
    assert (
        min(dist.logpdf(dist.mode())[0], dist.logpdf(modes.locations[0]).max())
        > max_log_density - 1e-10
    )
    assert_allclose(modes.masses.sum(), 1, rtol=1e-12)


@limit_examples
@given(draw_mixture(), st.floats(0.001, 0.999))
def test_hdr_has_coverage_and_is_no_longer_than_central_interval(dist, coverage):
    low, high = dist.hdr(coverage)[0].T
    assert_allclose((dist.cdf(high) - dist.cdf(low) + (low > high)).sum(), coverage, atol=1e-7)
    start, stop = dist.interval(coverage)
    length = (high - low + 360 * (low > high)).sum()
    assert length <= (stop - start + 360 * (start > stop)) * (1 + 1e-6)


@limit_examples
@given(draw_mixture(), st.sampled_from([2.0**-200, 2.0**-30, 2.0**30, 2.0**150]), st.floats(0, 360))
def test_results_are_equivariant_under_scaling(dist, scale_factor, y):
    period = dist.period and dist.period * scale_factor
    scaled = Mixture(
        dist.weights, dist.means * scale_factor, dist.scales * scale_factor, period=period
    )
    dist = Mixture(dist.weights, dist.means, dist.scales, period=dist.period)
    tolerances = {"rtol": 1e-9, "atol": 1e-9}
    assert_allclose(
        scaled.logpdf(y * scale_factor) + np.log(scale_factor), dist.logpdf(y), **tolerances
    )
    assert_allclose(scaled.cdf(y * scale_factor), dist.cdf(y), **tolerances)
    assert_allclose(scaled.crps(y * scale_factor) / scale_factor, dist.crps(y), **tolerances)
    assert_allclose(scaled.entropy() - np.log(scale_factor), dist.entropy(), **tolerances)
    assert_allclose(scaled.hdr(0.8) / scale_factor, dist.hdr(0.8), **tolerances)
    assert_allclose(scaled.modes().masses, dist.modes().masses, **tolerances)
    for method in "mean", "mode", "standard_deviation":
        assert_allclose(
            getattr(scaled, method)() / scale_factor, getattr(dist, method)(), **tolerances
        )


@limit_examples
@given(draw_mixture(), st.floats(-1000, 1000), st.floats(0, 360))
def test_results_are_equivariant_under_shift(dist, shift, y):
    shifted = Mixture(dist.weights, dist.means + shift, dist.scales, period=dist.period)
    tolerances = {"rtol": 1e-7, "atol": 1e-6}
    assert_allclose(shifted.logpdf(y + shift), dist.logpdf(y), **tolerances)
    assert_allclose(shifted.crps(y + shift), dist.crps(y), **tolerances)
    assert_allclose(shifted.entropy(), dist.entropy(), **tolerances)
    # Compare densities instead of locations, because modes may tie.
    assert_allclose(shifted.logpdf(shifted.mode()), dist.logpdf(dist.mode()), **tolerances)
    # Over a uniform background, the location of an antimode is not unique.
    if dist.scales.max() < 1e50:
        assert_allclose(shifted.modes().masses, dist.modes().masses, **tolerances)
    if not dist.period or dist.standard_deviation() < 300:
        assert_allclose(shifted.variance(), dist.variance(), **tolerances)
        assert_allclose(
            compute_difference(shifted.mean(), dist.mean() + shift, dist.period), 0, **tolerances
        )
