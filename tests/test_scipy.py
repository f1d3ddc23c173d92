"""SciPy's conventions for scalars, and its distributions as margins and as forecasts."""

import io
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats
from sklearn.base import clone

from mdnreg import GMCM, DiffusionKDE, load, metrics, plot, save
from mdnreg.distributions import Mixture
from support.entry_points import MARGINS, SMALL, parametrize_over

RNG = np.random.default_rng(0)
MEANS, SCALES = RNG.normal(size=200), RNG.uniform(0.5, 2, 200)
OBSERVED = RNG.normal(MEANS, SCALES)


def test_kde_maps_a_scalar_to_a_scalar():
    kde = MARGINS["KDE"].model
    for name in "pdf", "logpdf", "pmf", "cdf", "logccdf", "icdf", "iccdf", "crps", "tail_mean":
        method = getattr(kde, name)
        assert isinstance(method(0.3), float)
        assert method([0.3]).tolist() == [method(0.3)]
    assert kde.mean().shape == kde.distribution_.pdf(0.3).shape == (1,)
    assert_allclose(integrate.quad(kde.pdf, 0, 0.2)[0], kde.cdf(0.2) - kde.cdf(y=0), rtol=1e-6)
    assert_allclose(optimize.brentq(lambda y: kde.cdf(y) - 0.3, -5, 5), kde.icdf(0.3))


class ShiftedLogistic(stats.rv_continuous):
    """A family whose state is in an attribute that SciPy does not know of."""

    shift = 0.0

    def _cdf(self, x):
        return stats.logistic.cdf(x - self.shift)

    def _pdf(self, x):
        return stats.logistic.pdf(x - self.shift)

    def _ppf(self, q):
        return stats.logistic.ppf(q) + self.shift


def make_stateful_distribution():
    distribution = ShiftedLogistic()()
    distribution.dist.shift = 1.0
    return distribution


UNNAMED_MARGINS = {
    "standard normal": stats.Normal(),
    "normal": stats.Normal(mu=1, sigma=2),
    "transformed": 2 * stats.Normal(mu=0.5, sigma=3) + 1,
    "mixture": stats.Mixture([stats.Normal(mu=-1, sigma=2), stats.Normal(mu=1, sigma=0.5)]),
    "histogram": stats.rv_histogram(([1, 3], [-3, 0, 3])),
    "stateful": make_stateful_distribution(),
}


@parametrize_over(UNNAMED_MARGINS, "margin")
def test_any_continuous_distribution_is_a_margin(margin):
    X = SMALL[:40, :2]
    model = clone(GMCM(1, marginals={0: margin})).fit(X)
    digest = joblib.hash(model)
    for copy in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.transform(X)[:, 0], margin.cdf(X[:, 0]))
        assert_allclose(copy.marginals_[0].logpdf(X[:, 0]), margin.logpdf(X[:, 0]))
        assert_allclose(margin.cdf(copy.marginals_[0].icdf(0.8)), 0.8)
    assert joblib.hash(model) == digest
    assert "Margins" in model.summary()
    with pytest.raises(TypeError, match=r"cannot be saved.*by name.*Use pickle"):
        save(model, io.BytesIO())


def test_state_of_a_named_family_is_kept_and_not_lost_in_a_file():
    stable = stats.levy_stable(1.5, 0.8)
    stable.parameterization = "S0"
    model = GMCM(1, marginals={0: stable}).fit(SMALL[:8, :2])
    assert_allclose(model.marginals_[0].cdf(0), stable.cdf(0))
    with pytest.raises(TypeError, match="parameterization='S0'"):
        save(model, io.BytesIO())
    with pytest.raises(TypeError, match="parameterization='S0'"):
        save(model.set_params(marginals="auto"), io.BytesIO())


def test_loaded_margin_ignores_the_state_of_scipy(monkeypatch):
    model = GMCM(1, marginals={0: stats.levy_stable(1.5, 0.8)}).fit(SMALL[:8, :2])
    save(model, file := io.BytesIO())
    monkeypatch.setattr(stats.levy_stable, "parameterization", "S0")
    assert load(io.BytesIO(file.getvalue())).marginals_[0].cdf(0) == model.marginals_[0].cdf(0)


@pytest.mark.parametrize("resolution", [None, 0.5])
@pytest.mark.parametrize("rows", [0, slice(None)], ids=["scalar", "per row"])
@pytest.mark.parametrize("create", [stats.norm, lambda a, b: stats.Normal(mu=a, sigma=b)])
def test_normal_forecast_scores_as_a_mixture_does(create, rows, resolution):
    forecast = create(MEANS[rows], SCALES[rows])
    mixture = Mixture(1.0, MEANS[rows, None], SCALES[rows, None])
    for metric, options, tolerance in [
        (metrics.log_score, {}, 1e-7),
        (metrics.crps, {}, 1e-6),
        (metrics.pit, {"rng": 0}, 1e-9),
        (metrics.calibration_error, {}, 1e-9),
        (metrics.coverage, {}, 1e-9),
        (metrics.coverage, {"region": "hdr"}, 0.006),
    ]:
        actual, expected = (
            metric(model, OBSERVED, resolution=resolution, **options)
            for model in (forecast, mixture)
        )
        assert_allclose(actual, expected, atol=tolerance)


def test_crps_of_skewed_and_distant_forecasts_has_its_closed_form():
    y = np.array([-3.0, 0, 0.7, 50, 1e6])
    expected = np.abs(y) - 2 * stats.expon.cdf(y) + 0.5
    assert_allclose(metrics.crps(stats.expon(), y), expected, rtol=1e-6)


@pytest.mark.parametrize("create", [stats.binom, lambda n, p: stats.Binomial(n=n, p=p)])
def test_discrete_forecast_is_scored_by_its_probabilities(create):
    rng, values = np.random.default_rng(0), np.arange(13)[:, None]
    p = rng.uniform(0.1, 0.6, 3000)
    y, masses, forecast = rng.binomial(12, p), stats.binom.pmf(values, 12, p), create(12, p)
    distances = np.abs(values - y) - np.abs(values - values.T) @ masses / 2
    assert_allclose(metrics.crps(forecast, y), (masses * distances).sum(axis=0))
    assert_allclose(metrics.log_score(forecast, y), stats.binom.logpmf(y, 12, p))
    assert abs(metrics.coverage(forecast, y, level=0.7) - 0.7) < 0.025
    assert (
        abs(metrics.coverage(create(12, 0.3), rng.binomial(12, 0.3, 5000), region="hdr") - 0.9)
        < 0.015
    )


def test_multivariate_normal_is_a_joint_forecast():
    forecast = stats.multivariate_normal([0, 1], [[2, 0.9], [0.9, 1]])
    assert_allclose(metrics.log_score(forecast, SMALL[:, :2]), forecast.logpdf(SMALL[:, :2]))


@pytest.mark.parametrize(
    ("forecast", "error", "message"),
    [
        (stats.norm, TypeError, "with given parameters"),
        (stats.norm(0, [1, -1]), ValueError, "invalid parameters in row 1"),
        (stats.norm(np.zeros((2, 2))), ValueError, "shape"),
        (stats.norm(np.zeros(3)), ValueError, "inconsistent numbers"),
    ],
)
def test_invalid_forecast_raises(forecast, error, message):
    with pytest.raises(error, match=message):
        metrics.crps(forecast, [0.0, 1.0])


@pytest.mark.parametrize("scale", [1e160, 1e-200])
@pytest.mark.parametrize("convert", [np.positive, np.rint, lambda x: np.maximum(x, 0)])
def test_standard_deviation_is_finite_where_the_variance_is_not(convert, scale):
    values = convert(OBSERVED)
    expected = DiffusionKDE().fit(values).standard_deviation()
    kde = DiffusionKDE().fit(scale * values)
    assert_allclose(kde.standard_deviation() / scale, expected, rtol=1e-6)
    assert kde.variance() == scale * scale


def test_standard_deviation_of_distant_kernels_is_finite():
    assert_allclose(Mixture([0.5, 0.5], [-1e160, 1e160], 1.0).standard_deviation(), 1e160)


def test_highest_density_region_of_a_flat_forecast_has_its_level():
    y = np.linspace(0, 1, 1000)
    assert_allclose(metrics.coverage(stats.uniform(), y, region="hdr"), 0.9, atol=0.002)


def test_density_plot_rejects_a_scipy_distribution():
    with pytest.raises(TypeError, match="distribution of mdnreg"):
        plot.density(stats.norm(), OBSERVED)
