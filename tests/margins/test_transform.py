"""The choice and the tabulation of a target's transform."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg._data.column_options import ColumnOptions
from mdnreg._data.column_statistics import count_unique_values
from mdnreg._data.schema import infer_schema
from mdnreg._margins.regression_evidence import build_regression_basis
from mdnreg._margins.transform_selection import RegressionSample, fit_transform

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 1500))
UNIFORM = RNG.random(1500)
TARGETS = {
    "lognormal": np.exp(X + NOISE),
    "negative skew": -np.exp(X + NOISE),
    "proportion": RNG.beta(np.exp(X) / 2, 2),
    "box": 6 * UNIFORM - 3,
    "zeros": np.exp(NOISE) * (UNIFORM < 0.4),
    "two caps": np.clip(X + NOISE, -1, 2),
    "heaps": np.where(UNIFORM < 0.2, np.round(X + NOISE), X + NOISE),
    "cluster": X + NOISE + 1e4 * (UNIFORM < 0.02),
    "counts": RNG.poisson(np.exp(X)).astype(float),
    "tenths": RNG.integers(1, 10, 1500) / 10,
}


def fit(y):
    values, counts = count_unique_values(y, np.ones(len(y)))
    sample = RegressionSample(build_regression_basis(X[None]), y, np.ones(len(y)))
    schema = infer_schema(values, counts, ColumnOptions(), "y")
    return fit_transform(schema, values, counts, sample).transform


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.usefixtures("each_instruction_set")
def test_intervals_are_ordered_and_map_back_to_their_values(name):
    transform, y = fit(TARGETS[name]), np.unique(TARGETS[name])
    lows, highs, log_factors = transform.to_intervals(y)
    assert (lows <= highs).all()
    assert (highs[:-1] <= lows[1:]).all()
    assert_array_equal(transform.to_upper_ends(y), highs)
    inside = np.where(lows == -np.inf, highs - 1, np.where(highs == np.inf, lows + 1, lows))
    is_cell = np.isfinite(lows) & np.isfinite(highs) & (lows < highs)
    inside[is_cell] = (lows + highs)[is_cell] / 2
    assert_allclose(transform.inverse(inside), y, rtol=1e-7)
    assert_array_equal(transform.inverse(inside)[lows < highs], y[lows < highs])
    assert not log_factors[lows < highs].any()


@pytest.mark.parametrize("name", ["lognormal", "negative skew", "box", "heaps", "cluster"])
def test_log_factor_is_the_log_derivative_in_the_tails_too(name):
    transform = fit(TARGETS[name])
    latent = transform.warp.normal_scores
    y = transform.inverse(np.linspace(latent[0] - 1, latent[-1] + 1, 200))
    y = y[~np.isin(y, transform.schema.point_masses)]
    log_factors = transform.to_intervals(y)[2]
    steps = 1e-5 * np.exp(-log_factors)
    differences = transform.to_upper_ends(y + steps) - transform.to_upper_ends(y - steps)
    assert_allclose(np.log(differences / (2 * steps)), log_factors, atol=1e-3)


def test_proportional_noise_selects_the_logarithm():
    y = np.geomspace(0.05, 20, 50)
    assert np.corrcoef(fit(TARGETS["lognormal"]).to_upper_ends(y), np.log(y))[0, 1] > 0.9999


@pytest.mark.parametrize(
    "y",
    [X + NOISE, np.sin(2 * X) + 0.3 * NOISE, NOISE + 6 * (UNIFORM < 0.5), np.r_[1e12, NOISE[1:]]],
)
def test_normal_noise_needs_no_transform(y):
    assert fit(y) is None
