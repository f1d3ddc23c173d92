"""Plots of targets with bounds, point masses and discrete values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import GMCM, FixedKernelMDN, plot
from mdnreg.distributions import Mixture, Warped
from support.transforms import make_clipping_transform, make_jump_transform, make_lattice_transform


def get_stem_tops(lines):
    return np.array(lines.get_segments())[:, 1]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=1000)
    rain = (rng.random(1000) < x) * rng.gamma(4, 1, 1000)
    return pd.DataFrame({"x": x, "rain": rain, "count": rng.poisson(3 * x)})


@pytest.mark.parametrize(
    ("transform", "value", "probability"),
    [
        (make_clipping_transform(low=0.0), 0, 0.5),
        (make_clipping_transform(high=1.0), 1, stats.norm.sf(1)),
        (make_jump_transform(0.0, 0.5), 0, stats.norm.cdf(0.5) - 0.5),
    ],
)
def test_point_mass_is_a_stem_and_the_curve_has_the_rest(ax, transform, value, probability):
    for _ in range(2):
        assert plot.density(Warped(Mixture(1, 0, 1), transform), ax=ax) is ax
    _, twin = ax.figure.axes
    assert_allclose(get_stem_tops(twin.collections[0]), [[value, probability]])
    assert (ax.get_ylabel(), twin.get_ylabel()) == ("density", "probability")
    points, densities = ax.lines[0].get_data()
    assert transform.schema.low < points.min() < points.max() < transform.schema.high
    assert densities.max() < 0.4
    assert np.trapezoid(densities, points) == pytest.approx(1 - probability, abs=0.005)


@pytest.mark.parametrize("mean", [-3.5, -50])
@pytest.mark.parametrize("transform", [make_clipping_transform(0.0), make_lattice_transform()])
def test_nearly_certain_value_has_an_axis_around_it(ax, transform, mean):
    low, high = plot.density(Warped(Mixture(1, mean, 1), transform), ax=ax).get_xlim()
    assert -1 < low < 0 < high < 5


def test_discrete_values_are_stems(ax):
    plot.density(Warped(Mixture(1, 2.2, 1), make_lattice_transform()), level=0.8, ax=ax)
    inside, outside = map(get_stem_tops, ax.collections)
    assert_array_equal(inside[:, 0], [1, 2, 3])
    values, probabilities = np.array(sorted(np.r_[inside, outside].tolist())).T
    assert_array_equal(values, np.arange(len(values)))
    assert_allclose(probabilities, np.diff(stats.norm.cdf(values + 0.5, 2.2), prepend=0))
    assert ax.get_ylabel() == "probability"


def test_density_that_diverges_at_a_bound_does_not_set_the_scale(figure):
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=(1000, 1)), rng.beta(0.3, 1, 1000)
    model = FixedKernelMDN(bounds=(0, 1), random_state=0).fit(X, y)
    curve_ax, map_ax = figure.subplots(2)
    assert 2 < plot.density(model, X, ax=curve_ax).get_ylim()[1] < 10
    (image,) = plot.density_map(model, X, y, ax=map_ax).images
    assert image.norm.vmax < 10
    assert_array_equal(image.get_extent()[2:], [0, 1])


def test_map_draws_a_point_mass_as_a_band(table, ax):
    X, y = table[["x"]], table["rain"]
    model = FixedKernelMDN(random_state=0).fit(X, y)
    plot.density_map(model, X, y, branches=False, ax=ax)
    (image,), (_, band) = ax.images, ax.collections
    left, right, bottom, top = image.get_extent()
    wet_probabilities = image.get_array().mean(axis=0) * (top - bottom)
    assert bottom == 0
    assert_allclose(wet_probabilities, np.linspace(left, right, len(wet_probabilities)), atol=0.12)
    x, offsets = band.get_paths()[0].vertices.T
    assert np.corrcoef(x, np.abs(offsets))[0, 1] < -0.95
    assert ax.get_legend().texts[-1].get_text().startswith("P(rain = 0)")


def test_map_of_counts_has_a_row_of_probabilities_for_each_value(table, ax):
    X, y = table[["x"]], table["count"]
    (image,) = plot.density_map(FixedKernelMDN(random_state=0).fit(X, y), X, y, ax=ax).images
    probabilities, (left, right, bottom, top) = image.get_array().data, image.get_extent()
    assert (bottom, top) == (-0.5, len(probabilities) - 0.5)
    rates = 3 * np.linspace(left, right, probabilities.shape[1])
    expected = stats.poisson.pmf(np.arange(len(probabilities))[:, None], rates)
    assert np.abs(probabilities - expected).mean() < 0.015


def test_joint_plots_separate_point_masses(table, figure):
    model, (contour_ax, pairs_ax) = GMCM(1, random_state=0).fit(table), figure.subplots(2)
    plot.contours(model, table, columns=["x", "rain"], levels=0.8, ax=contour_ax)
    assert_array_equal(contour_ax.lines[0].get_ydata(), [0, 0])
    (path,) = contour_ax.collections[-1].get_paths()
    wet_rows = table.loc[table["rain"] > 0, ["x", "rain"]]
    assert path.contains_points(wet_rows).mean() == pytest.approx(0.8, abs=0.07)
    rain_panel, count_panel = plot.pairs(model, table, ax=pairs_ax).child_axes[4::4]
    percentage = float(rain_panel.texts[0].get_text().rstrip("%"))
    assert percentage == pytest.approx(100 * np.mean(table["rain"] == 0), abs=2)
    edges = count_panel.patches[0].get_data().edges
    assert_array_equal(edges, np.arange(len(edges)) - 0.5)
