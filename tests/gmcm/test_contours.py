"""Contours, against the ellipses of a Gaussian and against samples."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path
from numpy.testing import assert_allclose
from scipy import special, stats

from mdnreg import GMCM

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(1000, 2)) @ [[1, 0.6], [0, 0.8]]
ANGLES = RNG.uniform(0, 2 * np.pi, 1000)
# Each table, and the number of components for it.
TABLES = {
    "modes": (Z + RNG.integers(3, size=(1000, 1)) * [30, -15], 3),
    "bounded and skewed": (np.c_[special.ndtr(Z[:, 0]), np.exp(Z[:, 1])], 1),
    "ring": (np.c_[np.cos(ANGLES), np.sin(ANGLES)] * RNG.normal(1, 0.05, (1000, 1)), 8),
    "point mass and count": (np.c_[np.maximum(Z[:, 0], 0), np.floor(np.exp(Z[:, 1]))], 1),
}


def find_inside(polygons, points):
    return np.any([Path(polygon).contains_points(points) for polygon in polygons], axis=0)


@pytest.fixture(scope="module")
def gaussian():
    frame = pd.DataFrame({"a": Z[:, 0], "b": ANGLES, "c": Z[:, 1]})
    return GMCM(1, marginals=stats.norm(), random_state=0).fit(frame)


@pytest.mark.parametrize("exceedance", [0.3, 2e-5, 1e-12])
@pytest.mark.parametrize("method", ["highest_density", "iform"])
def test_gaussian_contour_is_an_ellipse(gaussian, method, exceedance):
    (polygon,) = gaussian.compute_contour(exceedance, ("c", "a"), method=method)
    precision = np.linalg.inv(gaussian.copula_.covariances[0, ::2, ::2])
    radii = np.sqrt(np.vecdot(polygon @ precision, polygon))
    probabilities = stats.norm.sf(radii) if method == "iform" else stats.chi(2).sf(radii)
    assert_allclose(probabilities, exceedance, rtol=0.02)
    assert_allclose(polygon[0], polygon[-1])


@pytest.mark.parametrize("name", TABLES)
def test_contours_have_their_exceedance(name):
    X, n_components = TABLES[name]
    model = GMCM(n_components, random_state=0).fit(X)
    polygons = model.compute_contour(0.02)
    # 800 samples are expected outside, so the tolerance is four standard errors.
    fraction = np.mean(~find_inside(polygons, model.sample(40_000, rng=0)))
    assert fraction == pytest.approx(0.02, rel=0.14)
    if name == "modes":
        assert len(polygons) == 3
    elif name == "ring":
        assert not find_inside(polygons, [[0, 0]])
    (polygon,) = model.compute_contour(2e-5, method="iform")
    assert_allclose(polygon[:, 0].max(), model.marginals_[0].iccdf(2e-5), rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exceedance": 0}, "exceedance must be positive and below 1"),
        ({"exceedance": 1}, "exceedance must be positive and below 1"),
        ({"exceedance": np.nan}, "exceedance"),
        ({"exceedance": "0.1"}, "exceedance must be a number"),
        ({"exceedance": 0.5, "method": "iform"}, "exceedance must be positive and below 0.5"),
        ({"method": "isorm"}, "method must be one of"),
        ({"columns": "ab"}, "columns must be two"),
        ({"columns": (0, 1, 2)}, "columns must be two"),
        ({"columns": ("a", 0)}, "two different columns"),
        ({"columns": ("a", "z")}, r"columns\[1\] is 'z'"),
        ({"columns": (3, 0)}, r"columns\[0\]"),
    ],
)
def test_errors_name_the_argument(gaussian, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gaussian.compute_contour(**{"exceedance": 0.01} | arguments)


def test_columns_without_an_order_or_a_density_are_refused():
    frame = pd.DataFrame({"a": Z[:200, 0], "b": Z[:200, 1], "c": RNG.choice(list("xyz"), 200)})
    model = GMCM(1, marginals={"b": "ranks"}, random_state=0).fit(frame)
    with pytest.raises(ValueError, match="categorical column 'c'"):
        model.compute_contour(0.01, ("a", "c"))
    with pytest.raises(ValueError, match="no density for column 'b'"):
        model.compute_contour(0.01)
