"""Warped with bounds, point masses and discrete values, against SciPy, sums and quadrature."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from mdnreg._margins.table import TableMargin
from mdnreg._margins.tabulation import insert_jumps
from mdnreg._margins.transform import ColumnTransform
from mdnreg.distributions import Mixture, Warped
from mdnreg.distributions._schema import ColumnSchema

pytestmark = pytest.mark.usefixtures("each_instruction_set")


def make_transform(jumps=None, **schema_fields):
    """Return the identity, with the latent interval lengths `jumps` at interior point masses."""
    knots = np.array([-1e3, 1e3])
    table = TableMargin(0.0, 1.0, knots, knots, np.ones(2), -np.inf, np.inf, has_linear_tails=True)
    if jumps:
        values = np.array(list(jumps), dtype=float)
        table = insert_jumps(table, values, np.array(list(jumps.values()), dtype=float))
        schema_fields["point_masses"] = values
    return ColumnTransform(ColumnSchema(**schema_fields), table)


def make_log_transform(**schema_fields):
    """Return log(y): below its knots, the table continues as the exact logarithm."""
    knots = np.geomspace(1e-3, 1e18, 5000)
    table = TableMargin(0.0, 1.0, knots, np.log(knots), 1 / knots, 0.0, np.inf, True)
    return ColumnTransform(ColumnSchema(low=0.0, **schema_fields), table)


def make_capped_normal(cap_probability):
    cap = stats.norm.isf(cap_probability)
    return cap, Warped.of_margin(make_transform({cap: 0}, high=cap))


def make_inflated_normal(probability):
    """Return N(2, 1) with a point mass at 0, whose kernel lies inside a very short interval."""
    base = Mixture([probability, 1 - probability], [1e-5, 2 + 2e-5], [1e-6, 1.0])
    return Warped(base, make_transform({0: 2e-5}))


def compute_region_probability(dist, intervals):
    low, high = intervals[~np.isnan(intervals[:, 0])].T
    return (dist.cdf(high) - dist.cdf(low) + dist.pmf(low)).sum()


LOG = make_log_transform()
COUNTS = make_transform(resolution=1.0, is_discrete=True, low=0.0)
HEAPED = Warped(Mixture(1.0, 0.6, 1.0), make_transform({-1: 0.05, 0: 0.1, 1: 0.1, 2: 0.02}))


def test_capped_normal_has_probability_at_cap_and_density_below():
    cap, dist = make_capped_normal(0.3)
    y = np.array([-1.0, cap])
    assert_allclose(dist.pdf(y), [stats.norm.pdf(-1), 0.3])
    assert_allclose(dist.pmf([-1, cap, cap + 1]), [0, 0.3, 0])
    assert_allclose(dist.logpdf(np.tile(y, 40), outer=True), [np.tile(dist.logpdf(y), 40)])
    assert -50 < dist.logpdf(cap + 1)[0] < -25
    assert_array_equal(dist.support(), [[-np.inf], [cap]])


def test_capped_normal_moments_match_quadrature():
    cap, dist = make_capped_normal(0.3)

    def integrate_capped(function):
        return stats.norm.expect(function, ub=cap) + 0.3 * function(cap)

    mean = integrate_capped(lambda y: y)
    assert_allclose(dist.mean(), mean)
    assert_allclose(dist.variance(), integrate_capped(lambda y: (y - mean) ** 2))
    entropy = -stats.norm.expect(stats.norm.logpdf, ub=cap) - 0.3 * np.log(0.3)
    assert_allclose(dist.entropy(), entropy)


@pytest.mark.parametrize("dist", [make_capped_normal(0.3)[1], make_inflated_normal(0.4), HEAPED])
def test_tail_mean_and_crps_match_sums_over_quantiles(dist):
    u = (np.arange(100_000) + 0.5) / 100_000
    quantiles, levels = dist.icdf(u), np.array([0, 0.2, 0.5, 0.9])
    # The tolerances are those of the midpoint rule.
    expected = [quantiles[u > level].mean() for level in levels]
    assert_allclose(dist.tail_mean(levels), expected, atol=1e-4)
    assert dist.tail_mean(1.0) == dist.support().high
    y = np.array([[-20.0], [0.0], [0.3], [20.0]])
    expected = 2 * (((y < quantiles) - u) * (quantiles - y)).mean(axis=1)
    assert_allclose(dist.crps(y), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("means", "scales", "tolerance"),
    [
        ([-1.0, 0.5], [0.8, 1.0], 1e-7),
        ([3.2, 40.0], [1e-4, 2.0], 1e-7),
        # Kernels that span many values are integrated as if the values were continuous.
        ([5.0, 300.0], [2.0, 150.0], 1e-4),
        ([900.0, 1000.3], [60.0, 90.0], 1e-4),
    ],
)
def test_counts_match_sums_over_pmf(means, scales, tolerance):
    weights, values = [0.6, 0.4], np.arange(2500.0)
    dist = Warped(Mixture(weights, means, scales), COUNTS)
    cdf = stats.norm.cdf(values[:, None] + 0.5, means, scales) @ weights
    pmf = np.diff(cdf, prepend=0)
    mean = pmf @ values
    assert_allclose(dist.pmf(values), pmf, atol=1e-14)
    assert not dist.pmf([-1, 0.5]).any()
    assert_allclose(dist.mean(), mean, rtol=tolerance)
    assert_allclose(dist.variance(), pmf @ (values - mean) ** 2, rtol=tolerance)
    assert_allclose(dist.entropy(), stats.entropy(pmf), rtol=tolerance)
    y = np.round(mean)
    assert_allclose(dist.crps(y), ((cdf - (values >= y)) ** 2).sum(), rtol=tolerance)
    assert_allclose(
        dist.tail_mean(0.9), np.diff(cdf.clip(0.9), prepend=0.9) @ values / 0.1, tolerance
    )
    assert dist.mode() == pmf.argmax()
    assert pmf.argmax() in dist.modes().locations
    intervals = dist.hdr(0.8)[0]
    assert_array_equal(intervals, np.round(intervals))
    is_inside = ((values >= intervals[:, :1]) & (values <= intervals[:, 1:])).any(axis=0)
    assert pmf[is_inside].sum() >= 0.8
    assert (
        is_inside.sum()
        <= np.sort(pmf)[::-1].cumsum().searchsorted(0.8) + 1 + (tolerance > 1e-7) * 2
    )


def test_discrete_quantiles_invert_cdf():
    dist, values = Warped(Mixture(1.0, 4.0, 3.0), COUNTS), np.arange(12.0)
    assert_array_equal(dist.icdf(dist.cdf(values)), values)
    assert_array_equal(dist.iccdf(dist.ccdf(values)), values)


def test_discrete_log_probability_is_accurate_in_far_tail():
    dist = Warped(Mixture(1.0, 0.0, 1.0), COUNTS)
    assert_allclose(dist.logpdf(60), stats.norm.logsf(59.5))


def test_discrete_modes_are_those_of_pmf():
    locations, masses = Warped(Mixture([0.3, 0.7], [3.2, 40.0], [1e-4, 2.0]), COUNTS).modes()
    assert_array_equal(locations, [[40, 3]])
    assert_allclose(masses, [[0.7, 0.3]])


@pytest.mark.parametrize(
    ("weights", "means", "scales"),
    [
        ([1.0], [7.0], [2.5]),
        ([0.99, 0.01], [0.0, 12.0], [0.3, 0.01]),
        ([1 - 1e-3, 1e-3], [3.0, 2.0], [1e-5, 1.5]),
    ],
    ids=["heavy tail", "rare distant mode", "small noise with background"],
)
def test_log_normal_mixture_moments(weights, means, scales):
    dist, kernels = (
        Warped(Mixture(weights, means, scales), LOG),
        stats.lognorm(scales, 0, np.exp(means)),
    )
    mean = kernels.mean() @ weights
    assert_allclose(dist.mean(), mean, rtol=1e-4)
    assert_allclose(dist.variance(), (kernels.var() + (kernels.mean() - mean) ** 2) @ weights, 0.01)


def test_negligible_background_does_not_affect_small_noise():
    dist = Warped(Mixture([1 - 1e-13, 1e-13], [3.0, 0.0], [1e-5, 200.0]), LOG)
    assert_allclose(dist.standard_deviation(), 1e-5 * np.exp(3), rtol=1e-4)


@pytest.mark.parametrize("weight", [1e-11, 1e-4, 0.04])
def test_density_spike_at_bound_is_no_mode(weight):
    dist = Warped(Mixture([1 - weight, weight], [3.0, 3.0], [0.5, 8.0]), LOG)
    assert dist.pdf(np.exp(-61)) > dist.pdf(np.exp(2.75))
    assert_allclose(dist.mode(), np.exp(2.75), rtol=0.01)
    assert_allclose(dist.modes().masses, [[1]])
    intervals = dist.hdr(0.9)
    assert intervals.shape == (1, 1, 2)
    assert compute_region_probability(dist, intervals[0]) == pytest.approx(0.9)


def test_finite_rise_of_density_next_to_cap_is_no_mode():
    knots, latent = np.array([-10.0, 1.2, 1.5]), np.array([-10.0, 1.2, 1.8])
    table = TableMargin(0.0, 1.0, knots, latent, np.array([1.0, 1.0, 6.0]), -np.inf, np.inf, True)
    schema = ColumnSchema(high=1.5, point_masses=np.array([1.5]))
    dist = Warped.of_margin(ColumnTransform(schema, table))
    assert dist.pdf(1.5 - 1e-9) > dist.pdf(0)
    assert_allclose(dist.mode(), 0, atol=1e-3)


def test_point_mass_is_mode_only_if_it_outweighs_basin():
    assert_allclose(make_capped_normal(0.3)[1].mode(), 0, atol=1e-6)
    assert_allclose(make_inflated_normal(0.45).mode(), 2)
    assert make_inflated_normal(0.55).mode() == 0
    assert_allclose(HEAPED.mode(), 0.45)
    base = Mixture([0.4, 0.3, 0.3], [1e-5, 5.0, 20.0], [1e-6, 1.0, 2.0])
    assert Warped(base, make_transform({0: 2e-5})).mode() == 0


def test_modes_list_point_masses_without_splitting_basin():
    probabilities = HEAPED.pmf([0, 1])
    locations, masses = HEAPED.modes(0.02)
    assert_allclose(locations, [[0.45, 0, 1]], atol=1e-7)
    assert_allclose(masses, [[1 - probabilities.sum(), *probabilities]])
    assert_allclose(make_inflated_normal(0.995).modes(), [[[0]], [[1]]])


def test_hdr_compares_point_mass_with_remaining_probability():
    assert_array_equal(make_inflated_normal(0.93).hdr([0.05, 0.9]), np.zeros((2, 1, 2)))
    dist = make_inflated_normal(0.3)
    without_mass, with_mass = dist.hdr([0.3, 0.8])
    assert_allclose(without_mass[0], stats.norm(2).interval(0.3 / 0.7), atol=0.01)
    assert np.isnan(without_mass[1]).all()
    assert_allclose(with_mass, [[0, 0], stats.norm(2).interval(0.5 / 0.7)], atol=0.01)
    assert compute_region_probability(dist, with_mass) == pytest.approx(0.8, abs=1e-4)


@pytest.mark.parametrize("coverage", [0.2, 0.5, 0.9])
def test_hdr_does_not_take_light_point_masses_first(coverage):
    (intervals,) = HEAPED.hdr(coverage)
    assert len(intervals) == 1
    assert coverage - 1e-9 <= compute_region_probability(HEAPED, intervals) < coverage + 0.04


def test_kernel_attributes_are_in_target_units():
    base = Mixture([[0.5, 0.5], [0.2, 0.8]], [0.0, 2.0], [0.1, 0.2], model_variances=[0.005, 0.01])
    dist = Warped(base, LOG)
    assert dist.period is None
    assert_array_equal(dist.weights, base.weights)
    assert_allclose(dist.means, np.exp(base.means), rtol=1e-6)
    assert_allclose(dist.scales, np.exp(base.means) * np.sinh(base.scales), rtol=1e-5)
    assert_allclose(dist.responsibilities(2.0), base.responsibilities(np.log(2)), rtol=1e-5)
    slopes = np.exp(base.means + base.scales**2 / 2)
    assert_allclose(dist.variance("model"), (base.weights * slopes**2) @ [0.005, 0.01], rtol=1e-3)
    assert_allclose(dist.variance("model") + dist.variance("noise"), dist.variance())
    dist.n_threads = 1
    assert (dist.n_threads, base.n_threads) == (1, None)


def test_point_mass_kernel_has_responsibility_and_positive_scale():
    dist = make_inflated_normal(0.3)
    assert_allclose(dist.responsibilities([0, 1]), np.eye(2), atol=1e-5)
    assert (dist.scales > 0).all()


@pytest.mark.parametrize("transform", [LOG, COUNTS, HEAPED._transform])
def test_results_do_not_depend_on_batch(transform):
    rng = np.random.default_rng(0)
    weights, means = rng.dirichlet(np.ones(3), 4200), rng.normal(1, 2, (4200, 3))
    dist = Warped(Mixture(weights, means, 10 ** rng.uniform(-3, 0, (4200, 3))), transform)
    rows = [0, 4199]
    for method in Warped.mean, Warped.mode, lambda subset: subset.tail_mean(0.7):
        assert_allclose(method(dist)[rows], method(dist[rows]), rtol=1e-12)
        assert method(dist[:0]).shape == (0,)
    assert_allclose(np.nansum(dist.modes().masses, axis=1), 1)
    assert dist[:0].hdr(0.5).shape == (0, 1, 2)


def test_mixture_tail_mean_matches_quadrature():
    dist = Mixture([0.7, 0.3], [-2.0, 3.0], [0.5, 1.0])
    levels = np.array([0.0, 0.5, 0.99])
    expected = [
        integrate.quad(lambda y: y * dist.pdf(y)[0], max(dist.icdf(u)[0], -10), 15)[0] / (1 - u)
        for u in levels
    ]
    assert_allclose(dist.tail_mean(levels), expected)
    assert_allclose(dist.tail_mean(levels, outer=True), [expected])
    assert dist.tail_mean(1.0) == np.inf
    assert_array_equal(dist.pmf([-2, 3]), [0, 0])
    assert_array_equal(dist.support(), [[-np.inf], [np.inf]])


def test_circular_mixture_has_support_but_no_tail_mean():
    dist = Mixture(1.0, 350.0, 20.0, period=360)
    assert_array_equal(dist.support(), [[0], [360]])
    with pytest.raises(ValueError, match="undefined for a circular target; got period=360"):
        dist.tail_mean(0.9)
