"""Figures, and fitted models with their training data."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from mdnreg import GMCM, MDN, FixedKernelMDN
from mdnreg.datasets import make_inverse_sine


@pytest.fixture
def figure():
    """Yield a figure, then check that it renders and that matplotlib's rcParams are unchanged."""
    settings = dict.copy(matplotlib.rcParams)
    figure = Figure(figsize=(6, 5), dpi=30)
    yield figure
    figure.draw_without_rendering()
    assert dict.copy(matplotlib.rcParams) | {"backend": None} == settings | {"backend": None}


@pytest.fixture
def ax(figure):
    return figure.add_subplot()


@pytest.fixture(scope="package")
def sine_fit():
    X, y = make_inverse_sine(600, rng=0)
    X, y = pd.DataFrame({"reading": X[:, 0]}), pd.Series(y, name="cause")
    return FixedKernelMDN(random_state=0).fit(X, y), X, y


@pytest.fixture(scope="package")
def wind_fit():
    """Heading depends on hour, and speed on pressure. `proxy` is a noisy copy of pressure."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"hour": rng.uniform(0, 24, 800), "pressure": rng.normal(size=800)})
    X["proxy"] = X["pressure"] + rng.normal(0, 0.5, 800)
    y = pd.DataFrame(
        {"speed": rng.normal(3 * X["pressure"], 0.5), "heading": rng.normal(15 * X["hour"], 20)}
    )
    return MDN(2, 10, n_networks=2, period=[None, 360], random_state=0).fit(X, y), X, y


@pytest.fixture(scope="package")
def gmcm_fit():
    """Normal columns: a and c have correlation 0.8, and b has missing values."""
    rng = np.random.default_rng(0)
    covariance = [[1, 0, 0.8], [0, 1, 0], [0.8, 0, 1]]
    X = pd.DataFrame(rng.multivariate_normal([0, 5, 10], covariance, 3000), columns=list("abc"))
    X.loc[:50, "b"] = np.nan
    return GMCM(1, random_state=0).fit(X), X
