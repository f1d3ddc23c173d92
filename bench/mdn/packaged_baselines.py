"""Packaged probabilistic regressors at their defaults, on standardised data.

Each `score_` function returns log(cell probability / cell width) of a split's test targets, or
their log density if they have no ties, as `Split.compute_test_nll` does.
"""

import numpy as np
import pandas as pd
from ngboost import NGBRegressor
from sklearn.preprocessing import StandardScaler
from skpro.regression.mdn import MDNRegressor

# A smaller difference of cdf values has lost half its digits, so the density is used in its place.
MIN_CELL_MASS = 1e-8


def _standardize_split(split):
    """Return standardised X, y, X_test, y_test and cell width, and the log of the scale of y."""
    scaler, y = StandardScaler().fit(split.X), split.dequantize(split.y)
    mean, scale = y.mean(), y.std()
    training = scaler.transform(split.X), (y - mean) / scale
    test = scaler.transform(split.X_test), (split.y_test - mean) / scale
    return *training, *test, split.cell_width / scale, np.log(scale)


def _compute_log_cell_density(cdf, logpdf, y, cell_width):
    log_density = np.array(logpdf(y)).ravel()
    masses = np.ravel(cdf(y + cell_width / 2)) - np.ravel(cdf(y - cell_width / 2))
    is_accurate = masses > MIN_CELL_MASS
    log_density[is_accurate] = np.log(masses[is_accurate] / cell_width)
    return log_density


def score_ngboost(split):
    X, y, X_test, y_test, cell_width, log_scale = _standardize_split(split)
    normal = NGBRegressor(verbose=False, random_state=0).fit(X, y).pred_dist(X_test)
    return _compute_log_cell_density(normal.cdf, normal.logpdf, y_test, cell_width) - log_scale


def score_skpro(split):
    *arrays, cell_width, log_scale = _standardize_split(split)
    X, y, X_test, y_test = map(pd.DataFrame, arrays)
    mixture = MDNRegressor(random_state=0).fit(X, y).predict_proba(X_test)
    return _compute_log_cell_density(mixture.cdf, mixture.log_pdf, y_test, cell_width) - log_scale
