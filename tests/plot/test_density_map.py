"""`density_map`."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from mdnreg import FixedKernelMDN, plot


def get_pixels(ax):
    """Return the pixel centres along each axis, and the densities indexed by (x, y)."""
    (image,) = ax.images
    densities, (left, right, bottom, top) = image.get_array().data.T, image.get_extent()
    centres = (np.arange(len(densities)) + 0.5) / len(densities)
    return left + (right - left) * centres, bottom + (top - bottom) * centres, densities


def compute_conditional_means(ax):
    x, y, densities = get_pixels(ax)
    return x, densities @ y / densities.sum(axis=1)


def test_map_shows_density_data_and_modes(sine_fit, ax):
    model, X, y = sine_fit
    assert plot.density_map(model, X, y, ax=ax) is ax
    x_centers, y_centers, densities = get_pixels(ax)
    distribution = model.predict_distribution(pl.DataFrame({"reading": x_centers}))
    # A pixel is the mean density over its y-interval, here by a 4-point midpoint rule.
    offsets = (y_centers[1] - y_centers[0]) * np.array([-3, -1, 1, 3]) / 8
    expected = np.mean([distribution.pdf(y_centers + offset, outer=True) for offset in offsets], 0)
    # That rule fails in the two end pixels, where the density may diverge at a bound.
    height = y_centers[1] - y_centers[0]
    for j in 0, -1:
        low, high = y_centers[j] - height / 2, y_centers[j] + height / 2
        expected[:, j] = (distribution.cdf(high) - distribution.cdf(low)) / height
    assert_allclose(densities, expected, atol=0.02 * densities[:, 1:-1].max())
    points, mode_lines = ax.collections
    assert_array_equal(points.get_offsets(), np.c_[X, y])
    starts = np.array(mode_lines.get_segments())[:, 0]
    modes = distribution.modes(0.03).locations[x_centers.searchsorted(starts[:, 0] - 1e-9)]
    assert np.nanmin(np.abs(modes - starts[:, 1:]), axis=1).max() < 1e-9
    assert np.count_nonzero(starts[:, 0] == starts[np.abs(starts[:, 0] - 0.5).argmin(), 0]) == 3
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("reading", "cause")


def test_other_features_are_averaged_or_fixed_at_a_row(wind_fit, figure):
    averaged, fixed = figure.subplots(2)
    plot.density_map(*wind_fit, feature="proxy", target="speed", ax=averaged)
    plot.density_map(*wind_fit, feature="proxy", target="speed", row=7, ax=fixed)
    # The proxy is correlated with speed, but is independent of it given the pressure.
    proxy, speed = compute_conditional_means(averaged)
    assert_allclose(speed[abs(proxy) < 1.5], 3 * 0.8 * proxy[abs(proxy) < 1.5], atol=0.7)
    proxy, speed = compute_conditional_means(fixed)
    assert_allclose(speed[abs(proxy) < 1.5], 3 * wind_fit[1]["pressure"][7], atol=0.7)
    assert len(fixed.collections[0].get_offsets()) == 1


def test_angles_are_wrapped_and_mode_lines_break_at_the_wrap_around_point(wind_fit, ax):
    model, X, y = wind_fit
    plot.density_map(model, X, y - 720, feature="hour", target="heading", row=0, ax=ax)
    assert_allclose(get_pixels(ax)[2].mean(axis=1) * 360, 1, rtol=1e-6)
    assert_allclose(ax.collections[0].get_offsets()[0, 1], y["heading"][0] % 360)
    assert np.abs(np.diff(ax.collections[1].get_segments(), axis=1)[..., 1]).max() < 15


def test_gmcm_column(gmcm_fit, ax):
    plot.density_map(*gmcm_fit, feature="a", target="c", colorbar=False, ax=ax)
    a, c = compute_conditional_means(ax)
    assert_allclose(c[abs(a) < 2], 10 + 0.8 * a[abs(a) < 2], atol=0.15)
    assert ax.figure.axes == [ax]


def test_pipeline_with_string_column_is_drawn_in_input_units(ax):
    rng = np.random.default_rng(0)
    X = pl.DataFrame({"site": ["low", "high"] * 150, "load": rng.uniform(100, 200, 300)})
    y = rng.normal(X["load"] + 50 * (X["site"] == "high").to_numpy(), 3)
    steps = (OneHotEncoder(drop="first"), ["site"]), (StandardScaler(), ["load"])
    model = make_pipeline(make_column_transformer(*steps), FixedKernelMDN(random_state=0)).fit(X, y)
    load, mean = compute_conditional_means(plot.density_map(model, X, feature="load", row=1, ax=ax))
    assert np.median(np.abs(mean - load - 50)) < 2


@pytest.mark.parametrize("placeholder", [np.nan, 10])
def test_constant_target_uses_the_predicted_range(gmcm_fit, ax, placeholder):
    model, X = gmcm_fit
    plot.density_map(model, X[:200].assign(c=placeholder), feature="a", target="c", ax=ax)
    assert ax.get_ylim()[0] < 8 < 12 < ax.get_ylim()[1]


def test_infinite_feature_is_rejected(sine_fit, ax):
    model, X, y = sine_fit
    with pytest.raises(ValueError, match="X column 'reading' contains infinity"):
        plot.density_map(model, X.replace(X.iloc[-1, 0], np.inf), y, ax=ax)


def test_outliers_do_not_determine_axis_limits(sine_fit, ax):
    model, X, y = sine_fit
    plot.density_map(model, X.mask(X.max() == X, 1e12), y.mask(y == y.max(), -9999), ax=ax)
    assert_allclose([ax.get_xlim(), ax.get_ylim()], [[0, 1], [0, 1]], atol=0.11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, r"Pass target=, one of \['speed', 'heading'\]"),
        ({"feature": None}, r"feature must be one of \['hour', 'pressure', 'proxy'\]"),
        ({"feature": "day"}, "feature is 'day', but the columns are hour"),
        ({"row": 800}, "row must be"),
        ({"ax": [None]}, "ax must be one matplotlib Axes"),
    ],
)
def test_invalid_input_is_rejected(wind_fit, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot.density_map(*wind_fit, **{"feature": 0, "target": 0} | options)
