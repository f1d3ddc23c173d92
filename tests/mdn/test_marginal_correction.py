"""The correction of a transform, on targets that a periodic selection has given fine structure."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mdnreg
from mdnreg import MDN, FixedKernelMDN
from mdnreg.distributions import Mixture

EDGES = np.linspace(-2, 2, 41)


def simulate_selected_rows(n_rows, seed, amplitude=0.7):
    """Return rows with a normal y, each of which is kept with a probability periodic in y."""
    rng = np.random.default_rng(seed)
    y = rng.normal(size=3 * n_rows)
    y = y[2 * rng.random(len(y)) < 1 + amplitude * np.sin(15 * y)][:n_rows]
    return (y + rng.normal(size=n_rows))[:, None], y


def fit_network(X, y, **options):
    return MDN(2, 8, n_networks=1, random_state=0, **options).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return fit_network(*simulate_selected_rows(4000, 0))


def test_average_density_is_as_accurate_as_training_histogram(model):
    training, (X, y) = simulate_selected_rows(4000, 0), simulate_selected_rows(40_000, 1)
    expected = np.histogram(y, EDGES)[0] / len(y)
    predicted = np.diff(model.predict_distribution(X).average().cdf(EDGES))
    histogram = np.histogram(training[1], EDGES)[0] / 4000
    assert np.linalg.norm(predicted - expected) < 1.2 * np.linalg.norm(histogram - expected)
    # The selection holds 0.13 nats of information.
    assert model.score(X, y) > fit_network(*training, target_transform=None).score(X, y) + 0.09


def test_corrected_density_is_normalized_and_saved(model, tmp_path):
    grid = np.linspace(-8, 8, 16_001)
    X = np.zeros((len(grid), 1))
    log_density = model.log_density(X, grid)
    assert_allclose(np.trapezoid(np.exp(log_density), grid), 1, atol=1e-4)
    mdnreg.save(model, tmp_path / "model.mdnreg")
    assert_array_equal(mdnreg.load(tmp_path / "model.mdnreg").log_density(X, grid), log_density)


def test_second_target_is_corrected_on_both_sides_of_point_mass(tmp_path):
    X, y = simulate_selected_rows(6000, 0)
    y[::5] = 0
    model = fit_network(X, np.c_[np.random.default_rng(1).normal(size=6000), y])
    mdnreg.save(model, tmp_path / "model.mdnreg")
    dist = mdnreg.load(tmp_path / "model.mdnreg").predict_distribution(X)
    assert isinstance(dist.marginal(0), Mixture)
    average, maxima = dist.marginal(1).average(), np.array([-1.75, 2.25]) * 2 * np.pi / 15
    assert_allclose(average.pmf(0), 0.2, atol=0.01)
    assert (average.pdf(maxima) > 2.5 * average.pdf(maxima + np.pi / 15)).all()


@pytest.mark.parametrize("kind", ["smooth", "rounded", "repeated", "explained"])
def test_target_without_misfit_keeps_plain_mixture(kind):
    X, y = simulate_selected_rows(2000, 0, amplitude=0.7 * (kind == "explained"))
    if kind == "rounded":
        y = y.round(1)
    elif kind == "repeated":
        X, y = X[:300].repeat(8, axis=0), y[:300].repeat(8)
    elif kind == "explained":
        X = (y + np.random.default_rng(1).normal(0, 0.01, 2000))[:, None]
    fit = fit_network if kind == "explained" else FixedKernelMDN(random_state=0).fit
    assert isinstance(fit(X, y).predict_distribution(X[:1]), Mixture)
