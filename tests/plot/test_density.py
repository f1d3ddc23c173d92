"""`density` and `polar_density`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import DiffusionKDE, plot
from mdnreg.distributions import Mixture


def get_shaded_region(ax):
    """Return the endpoints of each shaded interval, and the total shaded area."""
    polygons = [fill.get_paths()[0].vertices for fill in ax.collections]
    area = sum(abs(np.trapezoid(polygon[:, 1], polygon[:, 0])) for polygon in polygons)
    return [(polygon[:, 0].min(), polygon[:, 0].max()) for polygon in polygons], area


def test_plot_shows_density_region_and_observed_value(sine_fit, ax):
    model, X, y = sine_fit
    row = int((X["reading"] - 0.35).abs().argmin())
    assert plot.density(model, X, y, row=row, level=0.95, ax=ax) is ax
    distribution = model.predict_distribution(X)[row]
    curve, observed = ax.lines
    assert_allclose(curve.get_ydata(), distribution.pdf(curve.get_xdata()))
    intervals, area = get_shaded_region(ax)
    assert len(intervals) == 2
    assert_allclose(intervals, distribution.hdr(0.95)[0])
    assert area == pytest.approx(0.95, abs=1e-3)
    assert (observed.get_xdata()[0], ax.get_xlabel()) == (y[row], "cause")


@pytest.mark.parametrize(("observed", "is_shown"), [(8, True), (-9999, False)])
def test_axis_includes_moderate_but_not_extreme_outlier(ax, observed, is_shown):
    low, high = plot.density(Mixture(1, 0, 1), [observed], ax=ax).get_xlim()
    assert (low < observed < high) == is_shown


def test_narrow_mode_is_drawn_to_its_maximum(ax):
    plot.density(Mixture([0.9, 0.1], [0, 1.234], [1, 1e-5]), ax=ax)
    assert ax.lines[0].get_ydata().max() == pytest.approx(stats.norm.pdf(0) * 1e4, rel=0.01)


def test_region_across_the_wrap_around_point_is_shaded_at_both_ends(ax):
    distribution = Mixture([0.7, 0.3], [355, 170], 10, period=360)
    intervals, area = get_shaded_region(plot.density(distribution, [-20], ax=ax))
    assert (len(intervals), intervals[0][0], intervals[-1][1]) == (3, 0, 360)
    assert area == pytest.approx(0.9, abs=1e-3)
    assert ax.lines[1].get_xdata()[0] == 340


@pytest.mark.parametrize(("compass", "direction"), [(True, [1, 0]), (False, [0, 1])])
def test_polar_areas_are_probabilities(figure, compass, direction):
    ax = figure.add_subplot(projection="polar")
    plot.polar_density(Mixture([0.8, 0.2], [6, 18], 0.5, period=24), compass=compass, ax=ax)
    figure.draw_without_rendering()
    points = ax.transData.transform(ax.lines[0].get_xydata()) - ax.transData.transform((0, 0))
    radii, angles = np.hypot(*points.T), ax.lines[0].get_xdata()
    assert_allclose(points[radii.argmax()] / radii.max(), direction, atol=0.01)
    areas = [np.trapezoid(radii**2 * mask, angles) for mask in (angles < np.pi, 1)]
    assert areas[0] / areas[1] == pytest.approx(0.8, abs=1e-3)
    assert [label.get_text() for label in ax.get_xticklabels()[:3]] == ["0", "3", "6"]


def test_radian_ticks_are_multiples_of_pi(ax):
    plot.density(Mixture(1, 0, 1, period=2 * np.pi), ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "π/2", "π", "3π/2", "2π"]


def test_kde_has_a_rug_plot(ax):
    x = pd.Series(np.random.default_rng(0).exponential(size=200), name="wait")
    model = DiffusionKDE(bounds=(0, None)).fit(x)
    plot.density(model, x, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), model.pdf(ax.lines[0].get_xdata()))
    assert_allclose(np.array(ax.collections[-1].get_segments())[:, 0, 0], x)
    assert ax.get_xlabel() == "wait"


def test_missing_gmcm_value_is_not_marked(gmcm_fit, ax):
    plot.density(*gmcm_fit, target="b", ax=ax)
    assert len(ax.lines) == 1
    assert_allclose(get_shaded_region(ax)[0], [stats.norm(5).interval(0.9)], atol=0.2)


def test_invalid_input_is_rejected(wind_fit, ax):
    with pytest.raises(ValueError, match="speed is not an angle"):
        plot.polar_density(*wind_fit, target="speed")
    with pytest.raises(ValueError, match='projection="polar"'):
        plot.polar_density(*wind_fit, target="heading", ax=ax)
    with pytest.raises(ValueError, match="level must be positive and below 1"):
        plot.density(*wind_fit, target=0, level=90)
    with pytest.raises(TypeError, match="X must be an array"):
        plot.density(wind_fit[0], target=0)
