"""Tests of density estimates of an angle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import DiffusionKDE, load, save
from mdnreg.distributions import Mixture

STEP = 0.02
GRID = np.arange(STEP / 2, 360, STEP)


def sample_directions(concentration, row_count=2000):
    return np.degrees(np.random.default_rng(0).vonmises(np.radians(20), concentration, row_count))


def subtract_angles(first, second):
    return (first - second + 180) % 360 - 180


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("concentration", [0.5, 4])
def test_density_is_continuous_and_matches_von_mises(concentration, adaptive):
    kde = DiffusionKDE(period=360, adaptive=adaptive).fit(sample_directions(concentration))
    density = kde.pdf(GRID)
    expected = np.radians(stats.vonmises(concentration, np.radians(20)).pdf(np.radians(GRID)))
    assert kde.pdf([0.0])[0] == pytest.approx(expected[0], rel=0.15)
    assert np.abs(density - expected).sum() * STEP < 0.08
    assert np.abs(np.log(density / np.roll(density, 1))).max() < 0.02
    assert_allclose(kde.pdf(GRID - 720), density, rtol=1e-6)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("concentration", [0.01, 4, 1e5])
def test_rotating_the_data_rotates_the_estimate(concentration, adaptive):
    x = sample_directions(concentration, 500)
    first, second = (DiffusionKDE(period=360, adaptive=adaptive).fit(x + a) for a in (0, -1100))
    assert_allclose(second.logpdf(GRID - 1100), first.logpdf(GRID), atol=1e-5)
    assert abs(subtract_angles(second.median(), first.median() - 1100)) < 1e-5


def test_summaries_match_those_of_the_density_on_a_grid():
    kde = DiffusionKDE(period=360).fit(sample_directions(2))
    probabilities = kde.pdf(GRID) * STEP
    assert_allclose(kde.cdf(GRID + STEP / 2), probabilities.cumsum(), atol=1e-5)
    assert_allclose(kde.ccdf(GRID), 1 - kde.cdf(GRID), atol=1e-12)
    assert_allclose(kde.icdf(kde.cdf(GRID)), GRID, atol=1e-6)
    assert_allclose(kde.icdf([0.0, 1.0]), [0, 360], atol=1e-6)
    assert_allclose(kde.iccdf([0.1, 0.7], outer=True), [kde.icdf([0.9, 0.3])])
    expected = Mixture(probabilities.reshape(-1, 20).sum(1), GRID[10::20] - 0.01, 0.4, period=360)
    actual, prior = kde.distribution_, Mixture(1.0, 300.0, 30.0, period=360)
    for summarize in [
        lambda dist: [dist.mean(), dist.median(), dist.standard_deviation(), dist.crps(350.0)],
        lambda dist: [*dist.interval(0.9), *dist.support(), dist.entropy()],
        lambda dist: dist.hdr(0.9),
        lambda dist: prior.multiply(dist).mean(),
    ]:
        assert_allclose(summarize(actual), summarize(expected), atol=0.2)
    draws = kde.sample(5000, rng=0)
    assert_array_equal(draws // 360, 0)
    assert stats.kstest(draws, kde.cdf).pvalue > 0.01
    with pytest.raises(ValueError, match="undefined for a circular target"):
        kde.tail_mean(0.9)


def test_point_mass_at_zero_survives_saving(tmp_path):
    x = np.random.default_rng(0).permutation(np.r_[np.zeros(200), sample_directions(1, 800)])
    save(DiffusionKDE(period=360).fit(x), tmp_path / "kde.mdnreg")
    kde = load(tmp_path / "kde.mdnreg")
    assert_allclose(kde.pmf([0.0, 360.0, -360.0, 1.0]), [0.2, 0.2, 0.2, 0])
    assert_allclose(kde.cdf([0.0, 360.0]), [0.2, 1])
    assert np.mean(kde.sample(5000, rng=0) == 0) == pytest.approx(0.2, abs=0.02)
    assert "0 to 360" in str(kde.summary())


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"period": 360}, [0, 360, 720, -360], "constant"),
        ({"period": -1}, [0, 1, 2], "period"),
        ({"period": 360, "bounds": (0, 90)}, [0, 1, 2], "cannot have bounds"),
    ],
)
def test_invalid_input_is_rejected(options, x, message):
    with pytest.raises(ValueError, match=message):
        DiffusionKDE(**options).fit(x)
