"""`contours`, `pairs` and `idr_curve`."""

import numpy as np
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import GMCM, idr, plot


def get_points_and_contours(ax):
    """Return the scatter coordinates, and the contour paths from outermost to innermost."""
    *_, points, lines = ax.collections
    assert isinstance(lines, ContourSet)
    return points.get_offsets(), lines.get_paths()


def test_contours_enclose_their_probability(gmcm_fit, ax):
    model, X = gmcm_fit
    points, paths = get_points_and_contours(
        plot.contours(model, X, columns=["c", "a"], levels=[0.5, 0.95], ax=ax)
    )
    assert_array_equal(points, X[["c", "a"]])
    precision = np.linalg.inv([[1, 0.8], [0.8, 1]])
    for path, level in zip(paths, [0.95, 0.5], strict=True):
        offsets = path.vertices - [10, 0]
        squared_distances = np.vecdot(offsets @ precision, offsets)
        assert stats.chi2(2).cdf(squared_distances.mean()) == pytest.approx(level, abs=0.02)
    assert [text.get_text() for text in ax.get_legend().texts] == ["50%", "95%"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")


@pytest.mark.parametrize("marginals", ["auto", "ranks"])
def test_contours_on_the_copula_scale(gmcm_fit, ax, marginals):
    X = np.exp(gmcm_fit[1][["a", "c"]].to_numpy())
    model = GMCM(1, marginals=marginals, random_state=0).fit(X)
    points, (path,) = get_points_and_contours(
        plot.contours(model, X, scale="copula", levels=0.8, ax=ax)
    )
    assert_array_equal(points, model.transform(X))
    threshold = np.median(model.copula_.logpdf(path.vertices))
    assert np.median(np.abs(model.copula_.logpdf(path.vertices) - threshold)) < 0.01
    assert np.mean(model.copula_.logpdf(points) > threshold) == pytest.approx(0.8, abs=0.02)


def test_pairs_show_data_below_and_samples_above_the_diagonal(gmcm_fit, ax):
    model, X = gmcm_fit
    panels = np.reshape(plot.pairs(model, X[:1500], ax=ax).child_axes, (3, 3))
    assert_array_equal(panels[2, 0].collections[0].get_offsets(), X[["a", "c"]][:1500])
    samples = panels[0, 2].collections[0].get_offsets()
    assert len(samples) == 1500
    assert not np.isin(samples, X).any()
    assert_allclose([*samples.mean(axis=0), np.corrcoef(samples.T)[0, 1]], [10, 0, 0.8], atol=0.08)
    data_bars, model_bars = (patch.get_data().values for patch in panels[1, 1].patches)
    assert np.corrcoef(data_bars, model_bars)[0, 1] > 0.97
    assert [panel.get_xlabel() for panel in panels[2]] == list("abc")
    assert [panel.get_ylabel() for panel in panels[:, 0]] == list("abc")


def test_idr_curve(ax):
    scores = np.random.default_rng(0).normal(size=(1000, 2))
    scores[:200] += 3 + scores[:200, ::-1] / 2
    result = idr(scores, higher_is_stronger=True)
    curve, _, marker = plot.idr_curve(result, threshold=0.1, ax=ax).lines
    counts, rates = curve.get_data()
    assert_allclose(rates, np.cumsum(np.sort(result.local_idr)) / counts)
    assert_array_equal(marker.get_xydata(), [[np.sum(result.idr < 0.1), 0.1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "ab"}, "must be a sequence"),
        ({"columns": ["a", 0]}, "different columns"),
        ({"columns": [0, 1, 2]}, "two columns"),
        ({"scale": "normal"}, "scale must be one of"),
        ({"levels": []}, "levels must not be empty"),
        ({"levels": [50]}, "levels must lie strictly"),
    ],
)
def test_invalid_input_is_rejected(gmcm_fit, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot.contours(*gmcm_fit, **options)
