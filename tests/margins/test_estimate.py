"""Tests of estimated margins against true densities and scikit-learn's mixtures."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from scipy.special import ndtr
from sklearn.mixture import GaussianMixture

from mdnreg import DiffusionKDE
from mdnreg._data.column_options import check_column_options
from mdnreg._margins import METHODS, defaults
from mdnreg._margins.column import Column
from mdnreg._margins.estimate import MarginEstimator
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.distributions._warp import compute_margin_logpdf


def fit_margin(x, sample_weight, method, bounds=(None, None)):
    """Return the smooth estimate of all the values, with no point masses or inferred bounds."""
    (options,) = check_column_options(1, bounds=bounds, discrete=False)
    column = Column(x, sample_weight)
    resolution = MarginEstimator.from_options(column, options, "x").schema.resolution
    schema = ColumnSchema(
        resolution=resolution, low=options.bounds[0], high=options.bounds[1], bounds_are_given=True
    )
    margin = MarginEstimator(column, schema).estimate_margin(method)
    return getattr(margin, "warp", margin)


parametrize_method = pytest.mark.parametrize("method", METHODS)
NORMAL = np.random.default_rng(0).normal(size=1000)
HELD_OUT = np.random.default_rng(1).normal(size=5000)
EDGE_CASES = {
    "five values": NORMAL[:5],
    "two values": np.array([0.0, 0.0, 1.0]),
    "binary": (NORMAL > 1) * 1.0,
    "nearly constant": np.r_[np.zeros(999), 1.0],
    "five values with an outlier": np.r_[NORMAL[:4], 1e12],
    "outlier": np.r_[NORMAL, 1e12],
    "extreme outlier": np.r_[NORMAL, -1e200],
    "sentinel": np.r_[NORMAL, np.full(30, -9999.0)],
    "cauchy": NORMAL / HELD_OUT[:1000],
    "many decades": np.exp(6 * NORMAL),
    "singular edge": NORMAL**6,
    "half zero": np.maximum(NORMAL, 0),
    "integers": np.rint(2 * NORMAL),
    "logs of counts": np.log(np.ceil(np.exp(NORMAL + 1))),
    "distant clusters": NORMAL + 1e9 * (HELD_OUT[:1000] > 0),
    "last digits": 1 + np.rint(3 * NORMAL) * 2.0**-52,
}


def fit_unweighted(x, method="auto", **options):
    return fit_margin(x, np.ones(len(x)), method, **options)


def compute_logpdf(margin, x):
    return compute_margin_logpdf(*margin.forward(np.asarray(x, dtype=float)))


@parametrize_method
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_give_monotonic_invertible_warp(method, case):
    x = EDGE_CASES[case]
    margin = pickle.loads(pickle.dumps(fit_unweighted(x, method)))
    points = np.sort(np.r_[x, margin.knots, -1e308, -1e20, 1e20, 1e308])
    z, log_derivative = margin.forward(points)
    assert np.isfinite(z).all()
    assert np.isfinite(log_derivative).all()
    assert (np.diff(z) >= 0).all()
    z, log_derivative = margin.forward(x)
    assert_allclose(margin.forward(margin.inverse(z))[0], z, atol=1e-6)
    assert stats.kstest(ndtr(z), "uniform").statistic < (0.1 if len(set(x)) > 900 else 0.8)


@parametrize_method
@pytest.mark.parametrize("case", ["singular edge", "many decades", "distant clusters", "outlier"])
def test_round_trip_is_accurate_where_kernels_are_narrow_relative_to_values(method, case):
    """An error of one ulp in x would change z by up to 1e-4 here, so x must be recovered exactly.

    What remains is the rounding of z itself, a few ulps of a value below 10.
    """
    for factor in 1.0, 0.3, 7.0, 1100.0:
        x = factor * EDGE_CASES[case]
        margin = fit_unweighted(x, method)
        z = margin.forward(x)[0]
        assert_allclose(margin.forward(margin.inverse(z))[0], z, rtol=0, atol=1e-13)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("bounds", ["auto", None, "extremes"])
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_give_valid_distribution_with_inferred_schema(adaptive, bounds, case):
    x = EDGE_CASES[case]
    kde = DiffusionKDE((x.min(), x.max()) if bounds == "extremes" else bounds, adaptive).fit(x)
    table = getattr(kde._margin, "warp", kde._margin)
    assert (np.diff(table.normal_scores) > 0).all()
    assert (np.diff(table.standardized_knots) >= 0).all()
    assert (table.derivatives > 0).all()
    assert np.isfinite(kde.score_samples(x)).all()
    assert np.isfinite(kde.sample(1000, rng=0)).all()
    assert (np.diff(kde.cdf(np.sort(x))) >= 0).all()
    if bounds != "extremes":
        assert np.isfinite(kde.score_samples([-1e20, -0.123, 0.123, 1e20])).all()


@parametrize_method
def test_warp_preserves_shapes_and_non_finite_values(method):
    margin, special = fit_unweighted(NORMAL, method), np.array([[-np.inf, np.nan, np.inf]])
    z, log_derivative = margin.forward(special)
    assert_array_equal(z, special, strict=True)
    assert_array_equal(log_derivative, [[-np.inf, np.nan, -np.inf]])
    assert_array_equal(margin.inverse(special), special, strict=True)
    assert margin.inverse(np.array(9.0)).shape == margin.forward(np.array(9.0))[0].shape == ()
    assert margin.forward(np.empty((0, 2)))[1].shape == (0, 2)
    z = np.linspace(-30, 30, 601)
    assert_allclose(margin.forward(margin.inverse(z))[0], z, atol=1e-9)


@parametrize_method
@pytest.mark.parametrize("bounds", [(None, None), (0, None), (None, 4), (0, 4), (-50, 1e300)])
def test_density_integrates_to_cdf(method, bounds):
    margin, grid = (
        fit_unweighted(np.abs(NORMAL), method, bounds=bounds),
        np.linspace(-9, 9, 180_000),
    )
    mass = cumulative_trapezoid(np.exp(compute_logpdf(margin, grid)), grid, initial=0)
    cdf = ndtr(margin.forward(grid)[0])
    assert_allclose(mass, cdf - cdf[0], atol=1e-4)
    ends = [-np.inf if bounds[0] is None else bounds[0], bounds[1] or np.inf]
    assert_array_equal(margin.inverse(np.array([-np.inf, np.inf])), ends)


@parametrize_method
@pytest.mark.parametrize("case", EDGE_CASES)
def test_bounds_may_equal_extreme_values(method, case):
    x = EDGE_CASES[case]
    margin = fit_unweighted(x, method, bounds=(x.min(), x.max()))
    assert np.isfinite(compute_logpdf(margin, x)).all()
    z, log_derivative = margin.forward(np.array([-1e300, 1e300]))
    assert_array_equal([*z, *log_derivative], [-np.inf, np.inf, -np.inf, -np.inf])


@parametrize_method
def test_density_is_unbiased_at_bounds(method):
    margin = fit_unweighted(np.random.default_rng(0).random(20_000), method, bounds=(0, 1))
    assert_allclose(compute_logpdf(margin, [0, 1e-9, 1e-3, 0.5, 1 - 1e-9, 1]), 0, atol=0.1)


@pytest.mark.parametrize(
    ("distribution", "max_divergence"),
    [
        (stats.norm(), 0.004),
        (stats.uniform(0, 90), 0.006),
        (stats.expon(), 0.01),
        (stats.t(3), 0.01),
        (stats.cauchy(), 0.02),
        (stats.lognorm(2), 0.03),
        (stats.dweibull(3), 0.015),
    ],
    ids=lambda value: getattr(getattr(value, "dist", None), "name", ""),
)
def test_auto_is_close_to_true_density(distribution, max_divergence):
    """`max_divergence`, in nats, is a few times the expected loss from fitting the true family."""
    held_out = distribution.ppf(np.arange(0.5, 20_000) / 20_000)
    margin = fit_unweighted(distribution.rvs(2000, random_state=0))
    assert (
        np.mean(distribution.logpdf(held_out) - compute_logpdf(margin, held_out)) < max_divergence
    )


@pytest.mark.parametrize(
    ("method", "case"),
    [
        *product(["auto", "diffusion"], ["cauchy", "distant clusters", "rare tie"]),
        ("diffusion", "jitter"),
    ],
)
def test_large_sample_approximations_match_exact_fit(monkeypatch, method, case):
    rng, n = np.random.default_rng(0), 140_000
    cauchy = rng.standard_cauchy(n)
    x = {
        "cauchy": cauchy,
        "distant clusters": rng.normal(size=n) + 1e3 * (cauchy > 1),
        "rare tie": np.where(rng.random(n) < 3e-4, 0.5, cauchy),
        "jitter": cauchy.round(1) + 1e-11 * rng.random(n),
    }[case]
    approximate = fit_unweighted(x, method).forward(x[:5000])
    monkeypatch.setattr(defaults, "BINNED_SAMPLE_CELLS", n)
    monkeypatch.setattr(defaults, "MAX_DISTINCT_VALUES", n)
    exact = fit_unweighted(x, method).forward(x[:5000])
    # Within half the standard error of the empirical distribution function.
    u = ndtr(exact[0])
    assert (np.abs(ndtr(approximate[0]) - u) < 0.5 * np.sqrt(u * (1 - u) / n)).all()
    change = compute_margin_logpdf(*approximate) - compute_margin_logpdf(*exact)
    assert abs(change.mean()) < 1e-3
    assert np.abs(change).mean() < 0.01


def test_sampling_noise_creates_no_spurious_spikes():
    rng, grid = np.random.default_rng(0), np.linspace(-2, 2, 4001)
    errors = [
        compute_logpdf(fit_unweighted(x), grid) - stats.norm.logpdf(grid)
        for x in rng.normal(size=(150, 3000))
    ]
    assert np.abs(errors).max() < 0.3


@parametrize_method
def test_fit_is_equivariant_to_location_and_scale(method):
    x = np.r_[NORMAL, np.rint(HELD_OUT[:300]) + 5]
    margin = fit_unweighted(x, method)
    for power in 2.0**-40, 2.0**40:
        assert_array_equal(
            fit_unweighted(x * power, method).forward(x * power)[0], margin.forward(x)[0]
        )
    for scale, offset in (1e-9, 0), (1e9, 0), (1, 1e9):
        transformed = compute_logpdf(
            fit_unweighted(x * scale + offset, method), x * scale + offset
        ) + np.log(scale)
        assert abs(np.mean(transformed - compute_logpdf(margin, x))) < 0.005


@parametrize_method
def test_sample_weight_equals_repeated_rows_in_any_order(method):
    counts = np.random.default_rng(0).integers(1, 4, 300)
    weighted = fit_margin(NORMAL[:300], counts.astype(float), method)
    repeated = fit_unweighted(NORMAL[:300].repeat(counts)[::-1], method)
    assert_allclose(
        compute_logpdf(weighted, HELD_OUT), compute_logpdf(repeated, HELD_OUT), atol=1e-6
    )


@parametrize_method
@pytest.mark.parametrize("outlier", [-9999, 1e12])
def test_outlier_does_not_degrade_central_density(method, outlier):
    margin = fit_unweighted(np.r_[NORMAL, outlier], method)
    assert (
        np.mean(
            compute_logpdf(fit_unweighted(NORMAL, method), HELD_OUT)
            - compute_logpdf(margin, HELD_OUT)
        )
        < 0.01
    )
    assert 3 < abs(margin.forward(np.array(outlier, dtype=float))[0]) < 4


@parametrize_method
def test_tails_follow_power_law(method):
    assert compute_logpdf(fit_unweighted(NORMAL, method), [-30, 30]).min() > -45


@parametrize_method
@pytest.mark.parametrize("n", [300, 100_000])
def test_density_is_smooth_on_rounded_data(method, n):
    margin = fit_unweighted(np.rint(np.random.default_rng(0).normal(0, 3, n)), method)
    on_lattice, between = (
        compute_logpdf(margin, np.arange(-4, 5)),
        compute_logpdf(margin, np.arange(-3.5, 4)),
    )
    assert np.abs(between - (on_lattice[1:] + on_lattice[:-1]) / 2).max() < 0.06


@parametrize_method
def test_rounding_is_detected_despite_floating_point_error(method):
    changes = np.diff(np.round(100 + 0.03 * NORMAL.cumsum(), 2))
    expected = compute_logpdf(fit_unweighted(changes.round(2), method), 0.03 * HELD_OUT)
    assert (
        abs(np.mean(compute_logpdf(fit_unweighted(changes, method), 0.03 * HELD_OUT) - expected))
        < 0.005
    )


@parametrize_method
def test_five_values_give_a_wide_density(method):
    """On normal data, Student's predictive density is the best scale-equivariant one."""
    losses = [
        np.mean(
            stats.t.logpdf(HELD_OUT, 4, x.mean(), x.std() * 1.5**0.5)
            - compute_logpdf(fit_unweighted(x, method), HELD_OUT)
        )
        for x in np.random.default_rng(0).normal(size=(30, 5))
    ]
    assert np.median(losses) < 0.15
    assert np.mean(losses) < (0.6 if method == "diffusion" else 0.2)


@pytest.mark.parametrize("name", ["stock_returns", "uranium"])
def test_auto_is_as_accurate_as_gaussian_mixture_on_real_data(data, name):
    table = pd.read_csv(data / "joint" / f"{name}.csv.gz").sample(frac=1, random_state=0)
    gain = 0.0
    for x in ((table - table.mean()) / table.std()).to_numpy().T:
        train, test = x[::2, None], x[1::2, None]
        fits = [GaussianMixture(k, random_state=0).fit(train) for k in range(1, 5)]
        baseline = min(fits, key=lambda mixture: mixture.bic(train))
        gain += compute_logpdf(fit_unweighted(train[:, 0]), test).mean() - baseline.score(test)
    assert gain > -0.02
