"""DiffusionKDE against the other diffusion estimators, and its adaptive form against mixtures."""

import time

import numpy as np
import pandas as pd
import pytest
from kde_diffusion import kde1d
from KDEpy import FFTKDE
from sklearn.mixture import GaussianMixture

from mdnreg import DiffusionKDE, metrics
from mdnreg._data.column_statistics import detect_resolution
from mdnreg.distributions import Mixture

SMOOTH_SAMPLERS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "two normals": lambda rng, n: rng.normal(size=n) + 4 * (rng.random(n) < 0.3),
    "gamma": lambda rng, n: rng.gamma(6, size=n),
}
# Each real set, with the columns that are not measurements.
EXCLUDED_COLUMNS = {
    "gvhd": ["patient"],
    "magic_gamma": ["label"],
    "sea_state_hs_tz": ["year"],
    "stock_returns": [],
    "uranium": [],
    "wind_wave_hindcast": [],
}


@pytest.mark.parametrize("shape", SMOOTH_SAMPLERS)
def test_bandwidth(report_result, shape):
    samples = [
        SMOOTH_SAMPLERS[shape](np.random.default_rng(n), n) for n in (10**3, 10**4, 10**5, 10**6)
    ]
    max_error = max(
        abs(DiffusionKDE(bounds=None).fit(x).bandwidth_ / kde1d(x)[2] - 1) for x in samples
    )
    report_result(
        f"Bandwidth on {shape} data, % from kde-diffusion's", 100 * max_error, ("at most", 2)
    )


@pytest.mark.parametrize("n", [10**3, 10**5, 10**6])
@pytest.mark.parametrize("tails", ["normal", "cauchy"])
def test_speed(time_interleaved, report_result, is_quick, tails, n):
    """Each library chooses a bandwidth and gives the density at 1,024 points.

    On Cauchy data the baselines' grid is far coarser than the bandwidth, so there is no threshold.
    """
    x = getattr(np.random.default_rng(0), f"standard_{tails}")(n)
    grid, threshold = np.linspace(-5, 5, 1024), ("at least", 2 if n < 10**6 else 1)
    mdnreg_seconds, diffusion_seconds, kdepy_seconds = time_interleaved(
        lambda: DiffusionKDE().fit(x).pdf(grid),
        lambda: kde1d(x, 1024),
        lambda: FFTKDE(bw="ISJ").fit(x).evaluate(1024),
        rounds=3 if is_quick else 20,
    )
    report_result(
        f"DiffusionKDE on {n:,} {tails} values: {1e3 * mdnreg_seconds:.2f} ms, "
        f"kde-diffusion {1e3 * diffusion_seconds:.2f}, "
        f"KDEpy {1e3 * kdepy_seconds:.2f}; times faster",
        min(diffusion_seconds, kdepy_seconds) / mdnreg_seconds,
        threshold if tails == "normal" else None,
    )


@pytest.mark.parametrize("adaptive", [False, True])
def test_old_faithful(report_result, data, adaptive):
    waiting = pd.read_csv(data / "conditional" / "geyser.csv.gz")["waiting"]
    n_modes = DiffusionKDE(adaptive=adaptive).fit(waiting).modes().masses.size
    report_result(f"Modes of Old Faithful's waiting times, adaptive={adaptive}: {n_modes}")
    assert n_modes == 2


@pytest.mark.parametrize("name", EXCLUDED_COLUMNS)
def test_adaptive_against_best_bic_mixture(report_result, data, is_quick, name):
    """These are the margins of a GMCM, so their losses would add up over the columns."""
    if is_quick and name not in ("stock_returns", "uranium"):
        pytest.skip("a large set")
    table = pd.read_csv(data / "joint" / f"{name}.csv.gz").drop(columns=EXCLUDED_COLUMNS[name])
    rng, gains, seconds = np.random.default_rng(1), [], 0.0
    is_test = rng.permutation(len(table)) % 3 == 0
    for x in ((table - table.mean()) / table.std()).to_numpy().T:
        train, test = x[~is_test, None], x[is_test, None]
        mixtures = [GaussianMixture(k, random_state=0).fit(train) for k in range(1, 11)]
        baseline = min(mixtures, key=lambda mixture: mixture.bic(train))
        start = time.perf_counter()
        kde = DiffusionKDE(adaptive=True).fit(train)
        seconds += time.perf_counter() - start
        scales = np.sqrt(baseline.covariances_.ravel())
        mixture = Mixture(baseline.weights_, baseline.means_.ravel(), scales)
        resolution = detect_resolution(np.unique(x))
        kde_score, baseline_score = (
            metrics.log_score(model, test, resolution=resolution).mean() for model in (kde, mixture)
        )
        gains.append(kde_score - baseline_score)
    report_result(
        f"Margins of {name}: {1e3 * seconds / len(gains):.1f} ms per column, "
        f"worst {min(gains):+.3f}; nats per row gained over mixtures",
        sum(gains),
        ("at least", -0.02),
    )
