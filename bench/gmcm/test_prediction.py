"""Every public call of the GMCM, its copula, DiffusionKDE and idr, from one row to a million."""

import tracemalloc
import warnings
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import pyvinecopulib
from scipy import special, stats
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import QuantileTransformer

from mdnreg import GMCM, DiffusionKDE, GaussianMixtureCopula, idr
from support.copula_oracles import make_random_mixture

# The numbers of columns, components and rows of each problem.
SHAPES = {"small": (4, 3, 10**6), "large": (20, 10, 10**5)}


@cache
def get_problem(shape):
    """Return skewed rows, a copy with 10% missing values, and models fitted to the first rows."""
    (d, n_components, n), rng = SHAPES[shape], np.random.default_rng(0)
    X = make_random_mixture(rng, n_components, d).sample_latent_points(0, slice(0, n)).T.copy()
    X[:, ::2] = np.exp(X[:, ::2] / 2)
    gmcm = GMCM(n_components, random_state=0, n_threads=1).fit(X[:5000])
    u, gaussian = gmcm.transform(X), [pyvinecopulib.BicopFamily.gaussian]
    grid = np.linspace(X[:, 1].min(), X[:, 1].max(), 1024)
    kde = DiffusionKDE().fit(X[:5000, 1])
    return SimpleNamespace(
        X=X,
        X_missing=np.where(rng.random(X.shape) < 0.1, np.nan, X),
        u=u,
        x=X[:, 1].copy(),
        levels=u[:, 1].copy(),
        gmcm=gmcm,
        copula=gmcm.copula_,
        kde=kde,
        grid=(grid, kde.cdf(grid)),
        mixture=GaussianMixture(n_components, random_state=0).fit(X[:5000]),
        quantiles=QuantileTransformer().fit(X[:5000]),
        scipy_kde=stats.gaussian_kde(X[:5000, 1]),
        vine=pyvinecopulib.Vinecop.from_data(
            u[:1000], controls=pyvinecopulib.FitControlsVinecop(family_set=gaussian)
        ),
    )


def compute_scipy_cdf(p, n):
    components = zip(p.mixture.weights_, p.mixture.means_, p.mixture.covariances_, strict=True)
    options = {"maxpts": 2048, "abseps": 1e-3, "releps": 1e-3}
    return sum(
        weight * stats.multivariate_normal.cdf(p.X[:n], mean, covariance, **options)
        for weight, mean, covariance in components
    )


def predict_conditional(p, n):
    return p.gmcm.conditional(p.X[:n], 0)


def make_copula_call(name):
    return lambda p, n: getattr(p.copula, name)(p.u[:n], n_threads=1)


# A baseline is a (name, function) pair. Brackets mark a different operation, which is timed for
# scale because no other library has an equivalent.
DENSITY_BASELINE = "GaussianMixture", lambda p, n: p.mixture.score_samples(p.X[:n])
PROXY_BASELINE = "[GaussianMixture.score_samples]", DENSITY_BASELINE[1]
POSTERIOR_BASELINE = "GaussianMixture", lambda p, n: p.mixture.predict_proba(p.X[:n])
INTERPOLATION_BASELINE = "np.interp on a grid", lambda p, n: np.interp(p.x[:n], *p.grid)
# For each call: a function of a problem `p` and a row count `n`, its baseline, and the divisor of
# the problem's row count.
CALLS = {
    "score_samples": (lambda p, n: p.gmcm.score_samples(p.X[:n]), DENSITY_BASELINE, 1),
    "score_samples, missing values": (
        lambda p, n: p.gmcm.score_samples(p.X_missing[:n]),
        PROXY_BASELINE,
        1,
    ),
    "bic": (lambda p, n: p.gmcm.bic(p.X[:n]), DENSITY_BASELINE, 1),
    "predict": (
        lambda p, n: p.gmcm.predict(p.X[:n]),
        ("GaussianMixture", lambda p, n: p.mixture.predict(p.X[:n])),
        1,
    ),
    "predict_proba": (lambda p, n: p.gmcm.predict_proba(p.X[:n]), POSTERIOR_BASELINE, 1),
    "sample": (
        lambda p, n: p.gmcm.sample(n, rng=0),
        ("GaussianMixture", lambda p, n: p.mixture.sample(n)),
        1,
    ),
    "transform": (
        lambda p, n: p.gmcm.transform(p.X[:n]),
        ("QuantileTransformer", lambda p, n: p.quantiles.transform(p.X[:n])),
        1,
    ),
    "inverse_transform": (
        lambda p, n: p.gmcm.inverse_transform(p.u[:n]),
        ("QuantileTransformer", lambda p, n: p.quantiles.inverse_transform(p.u[:n])),
        1,
    ),
    "anomaly_score": (lambda p, n: p.gmcm.anomaly_score(p.X[:n]), PROXY_BASELINE, 1),
    "anomaly_score, missing values": (
        lambda p, n: p.gmcm.anomaly_score(p.X_missing[:n]),
        PROXY_BASELINE,
        100,
    ),
    "impute": (lambda p, n: p.gmcm.impute(p.X_missing[:n]), PROXY_BASELINE, 1),
    "conditional": (predict_conditional, PROXY_BASELINE, 1),
    "conditional logpdf": (
        lambda p, n: predict_conditional(p, n).logpdf(p.X[:n, 0]),
        PROXY_BASELINE,
        1,
    ),
    "conditional median": (lambda p, n: predict_conditional(p, n).median(), PROXY_BASELINE, 1),
    "conditional mean": (lambda p, n: predict_conditional(p, n).mean(), PROXY_BASELINE, 100),
    "conditional mode": (lambda p, n: predict_conditional(p, n).mode(), PROXY_BASELINE, 100),
    "cdf": (lambda p, n: p.gmcm.cdf(p.X[:n]), ("SciPy", compute_scipy_cdf), 10**4),
    "copula logpdf": (
        make_copula_call("logpdf"),
        ("Gaussian vine", lambda p, n: p.vine.pdf(p.u[:n])),
        10,
    ),
    "copula posterior": (make_copula_call("posterior"), POSTERIOR_BASELINE, 1),
    "copula latent": (
        make_copula_call("latent"),
        ("[ndtri]", lambda p, n: special.ndtri(p.u[:n])),
        1,
    ),
    "copula cdf": (make_copula_call("cdf"), ("SciPy", compute_scipy_cdf), 10**4),
    "copula sample": (
        lambda p, n: p.copula.sample(n, rng=0, n_threads=1),
        ("Gaussian vine", lambda p, n: p.vine.sample(n)),
        10,
    ),
    "KDE score_samples": (lambda p, n: p.kde.score_samples(p.x[:n]), INTERPOLATION_BASELINE, 1),
    "KDE cdf": (lambda p, n: p.kde.cdf(p.x[:n]), INTERPOLATION_BASELINE, 1),
    "KDE icdf": (
        lambda p, n: p.kde.icdf(p.levels[:n]),
        ("np.interp on a grid", lambda p, n: np.interp(p.levels[:n], *p.grid[::-1])),
        1,
    ),
    "KDE sample": (
        lambda p, n: p.kde.sample(n, rng=0),
        ("SciPy", lambda p, n: p.scipy_kde.resample(n, seed=0)),
        1,
    ),
}
SINGLE_PASS_CALLS = [name for name, call in CALLS.items() if call[2] <= 10]


def fit_without_warnings(model, X):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(X)


FIT_BASELINE = (
    "GaussianMixture",
    lambda p, n: fit_without_warnings(GaussianMixture(**p.mixture.get_params()), p.X[:n]),
)
SORT_BASELINE = "[np.sort]", lambda p, n: np.sort(p.x[:n])
FITS = {
    "fit": (lambda p, n: GMCM(**p.gmcm.get_params()).fit(p.X[:n]), FIT_BASELINE, 1),
    "fit, missing values": (
        lambda p, n: GMCM(**p.gmcm.get_params()).fit(p.X_missing[:n]),
        FIT_BASELINE,
        10,
    ),
    "copula fit": (
        lambda p, n: GaussianMixtureCopula.fit(p.u[:n], p.gmcm.n_components, rng=0, n_threads=1),
        FIT_BASELINE,
        1,
    ),
    "KDE fit": (lambda p, n: DiffusionKDE().fit(p.x[:n]), SORT_BASELINE, 1),
    "KDE fit, adaptive": (lambda p, n: DiffusionKDE(adaptive=True).fit(p.x[:n]), SORT_BASELINE, 1),
    "idr": (
        lambda p, n: idr(p.X[:n, :2] + p.X[:n, 2:3], higher_is_stronger=True, n_threads=1),
        ("[rankdata]", lambda p, n: stats.rankdata(p.X[:n, :2], axis=0)),
        1,
    ),
}
ALL_CALLS = CALLS | FITS
CASES = [(name, "small") for name in ALL_CALLS]
CASES += [(name, "large") for name in ALL_CALLS if not name.startswith(("KDE", "idr"))]


@pytest.fixture(autouse=True)
def _limit_to_one_thread(monkeypatch):
    """Limit the distributions, which are created without `n_threads` here."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def repeat_call(function, n_calls):
    def run_calls():
        for _ in range(n_calls):
            function()

    return run_calls


@pytest.mark.parametrize(("name", "shape"), CASES)
def test_against_baseline(time_interleaved, report_result, is_quick, name, shape):
    if is_quick and name in FITS and shape == "large":
        pytest.skip("a long fit")
    (mdnreg_call, (baseline_name, baseline), row_divisor), p = ALL_CALLS[name], get_problem(shape)
    max_rows = max(
        len(p.X) // row_divisor // (20 if is_quick else 1), 10 if name in CALLS else 2000
    )
    sizes = sorted({1, min(1000, max_rows), max_rows} if name in CALLS else {1000, max_rows})
    call_counts = [
        1 if name in FITS or row_divisor > 10 else {1: 20, 1000: 5}.get(n, 1) for n in sizes
    ]
    measurements = zip(sizes, call_counts, strict=True)
    jobs = [
        repeat_call(partial(function, p, n), n_calls)
        for n, n_calls in measurements
        for function in (mdnreg_call, baseline)
    ]
    times = np.reshape(time_interleaved(*jobs, rounds=1 if name in FITS else 2), (-1, 2))
    cells = [
        f"{n:,} rows {1e3 * pair[0] / n_calls:.3g} ms ({pair[1] / pair[0]:.2g})"
        for n, n_calls, pair in zip(sizes, call_counts, times, strict=True)
    ]
    report_result(f"{name}, {shape} model (times faster than {baseline_name}): {'; '.join(cells)}")


@pytest.mark.parametrize("name", [*SINGLE_PASS_CALLS, *FITS])
def test_linear_scaling(time_interleaved, report_result, is_quick, name):
    call = partial(ALL_CALLS[name][0], get_problem("small"))
    sizes = [10**4, 10**5] if is_quick else [10**4, 10**5, 10**6]
    tracemalloc.start()
    result = call(sizes[-1])
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    # Repeat small calls, so that all measurements are equally exposed to noise. Fits run once.
    call_counts = [1 if name in FITS else sizes[-1] // n for n in sizes]
    jobs = [
        repeat_call(partial(call, n), n_calls)
        for n, n_calls in zip(sizes, call_counts, strict=True)
    ]
    times = np.divide(time_interleaved(*jobs, rounds=1 if name in FITS else 3), call_counts)
    megabytes = (peak_bytes - retained_bytes) / 1e6
    assert megabytes < 300 + 32e-6 * sizes[-1]
    label = f"{name}, {megabytes:.0f} MB of working memory at {sizes[-1]:,} rows"
    report_result(
        f"{label}; time for ten times the rows", max(times[1:] / times[:-1]), ("at most", 11)
    )


@pytest.mark.parametrize("name", ["fit", "score_samples", "predict_proba", "sample", "impute"])
def test_two_threads(time_interleaved, report_result, is_quick, name):
    p = get_problem("small")

    def call_with_threads(n_threads):
        model = p.gmcm.set_params(n_threads=n_threads)
        try:
            ALL_CALLS[name][0](p, len(p.X))
        finally:
            model.set_params(n_threads=1)

    two_thread_seconds, one_thread_seconds = time_interleaved(
        partial(call_with_threads, 2), partial(call_with_threads, 1), rounds=1 if is_quick else 3
    )
    report_result(
        f"{name} on a million rows, two threads over one",
        one_thread_seconds / two_thread_seconds,
        ("at least", 1.7),
    )
