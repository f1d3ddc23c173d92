"""`pit_histogram` and `coverage_curve`."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import metrics, plot
from mdnreg.distributions import Mixture

NARROW_NORMAL, NORMAL_QUANTILES = Mixture(1, 0, 0.7), stats.norm.ppf((np.arange(2000) + 0.5) / 2000)


def test_narrow_density_gives_u_shaped_histogram(ax):
    histogram, band = plot.pit_histogram(NARROW_NORMAL, NORMAL_QUANTILES, bins=10, ax=ax).patches
    densities, edges, _ = histogram.get_data()
    assert_allclose(densities, 10 * np.diff(stats.norm.cdf(0.7 * stats.norm.ppf(edges))), atol=0.01)
    assert_allclose(band.get_height(), 2 * 1.96 * np.sqrt(9 / 2000), rtol=0.03)


def test_histogram_uses_sample_weight(ax):
    plot.pit_histogram(
        NARROW_NORMAL, NORMAL_QUANTILES, bins=2, sample_weight=1 + 2 * (NORMAL_QUANTILES > 0), ax=ax
    )
    assert_allclose(ax.patches[0].get_data().values, [0.5, 1.5])


def test_large_weight_sum_gives_narrow_sampling_band(ax):
    plot.pit_histogram(Mixture(1, 0, 1), [-1, 1], sample_weight=[1e20, 1e20], ax=ax)
    assert 0 < ax.patches[-1].get_height() < 0.001


def test_narrow_density_gives_low_coverage(ax):
    levels, coverages = (
        plot.coverage_curve(NARROW_NORMAL, NORMAL_QUANTILES, ax=ax).lines[0].get_data()
    )
    assert_allclose(
        coverages, 2 * stats.norm.cdf(0.7 * stats.norm.ppf(0.5 + levels / 2)) - 1, 0, 1e-3
    )


def test_each_target_has_a_labeled_line(wind_fit, figure):
    left, right = figure.subplots(1, 2)
    speed, heading = plot.coverage_curve(*wind_fit, region="hdr", ax=left).lines[:2]
    expected = metrics.coverage(*wind_fit, level=speed.get_xdata(), region="hdr", target="heading")
    assert_allclose(heading.get_ydata(), expected)
    plot.pit_histogram(*wind_fit, ax=right)
    for ax in left, right:
        assert ax.get_legend_handles_labels()[1] == ["speed", "heading", "chance"]
