"""The two histograms of `average_density`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import plot
from mdnreg.distributions import Mixture, Warped
from tests.distributions.test_joint_warped import COUNT, FLOOR

MEANS = np.linspace(-1, 2, 400)[:, None]


def test_bins_match_weighted_histogram_and_normal_cdf(ax):
    dist, weights, edges = Mixture(1.0, MEANS, 1.0), np.arange(400), np.arange(-6, 7, 0.5)
    y = dist.sample(rng=0)
    plot.average_density(dist, y, bins=edges, sample_weight=weights, ax=ax)
    observed, predicted = (patch.get_data().values for patch in ax.patches)
    assert_allclose(observed, np.histogram(y, edges, weights=weights, density=True)[0])
    expected = np.average(stats.norm.cdf(edges, MEANS), axis=0, weights=weights)
    assert_allclose(predicted, np.diff(expected) / 0.5, atol=1e-12)


@pytest.mark.parametrize("transform", [FLOOR, COUNT])
def test_bins_hold_the_probability_outside_point_masses(ax, transform):
    dist = Warped(Mixture(1.0, MEANS, 1.0), transform)
    plot.average_density(dist, dist.sample(rng=0), ax=ax)
    expected = stats.norm.cdf(MEANS).mean() if transform is FLOOR else 1
    for values, edges, _ in (patch.get_data() for patch in ax.patches):
        assert_allclose(values @ np.diff(edges), expected, atol=0.05)


@pytest.mark.parametrize("bins", [None, [-90, 90, 270]])
def test_circular_bins_hold_all_probability(ax, wind_fit, bins):
    plot.average_density(*wind_fit, target="heading", bins=bins, ax=ax)
    assert ax.get_xlabel() == "heading"
    for values, edges, _ in (patch.get_data() for patch in ax.patches):
        assert_allclose(values @ np.diff(edges), 1)


@pytest.mark.parametrize("bins", [0, [1.0], [2.0, 1.0], [0.0, np.nan]])
def test_invalid_bins_raise(ax, bins):
    with pytest.raises(ValueError, match="bins"):
        plot.average_density(Mixture(1.0, 0.0, 1.0), [0.0, 1.0], bins=bins, ax=ax)
