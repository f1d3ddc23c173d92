"""Outliers and heavy tails in the training data."""

import numpy as np
import pytest
from scipy import stats

from support.entry_points import (
    CONDITIONALS,
    COPULA,
    DENSITIES,
    ESTIMATORS,
    IDR,
    JOINT,
    MARGINS,
    NETWORKS,
    TEST,
    TRAIN,
    parametrize_over,
)
from tests.inputs.cases import ALL, copy_with, make_replicate_scores, score_last_column


@parametrize_over(DENSITIES)
@pytest.mark.parametrize("outlier", [-9999, 1e12, 1e300])
def test_one_outlier_does_not_affect_other_rows(entry, outlier):
    # One changed row can lead the component search to a different local maximum.
    tolerance = 0.05 if entry in (COPULA | JOINT).values() else 0.02
    for column in 0, 2:
        model = entry.fit(copy_with(TRAIN, (0, column), outlier))
        assert entry.score(model) > entry.baseline_score - tolerance
        if entry in NETWORKS.values():
            actual_std, baseline_std = (
                entry.predict_last_column(fitted, TEST).standard_deviation().mean()
                for fitted in (model, entry.model)
            )
            assert actual_std < 1.1 * baseline_std


@parametrize_over(IDR)
@pytest.mark.parametrize("outlier", [-9999, 1e12])
def test_one_outlier_does_not_affect_idr_discoveries(entry, outlier):
    result = entry.fit(copy_with(make_replicate_scores(), (-1, 0), outlier))
    assert np.mean((result.idr < 0.05) != (entry.fit(make_replicate_scores()).idr < 0.05)) < 0.01


@parametrize_over(ESTIMATORS)
def test_heavy_tailed_targets(entry):
    noise, slope = stats.t(1.5, scale=0.2), entry not in MARGINS.values()
    errors = noise.rvs(3000, random_state=0)
    table = np.r_[TRAIN, TEST]
    table[:, 2] = slope * table[:, 0] + errors
    distribution = entry.predict_last_column(entry.fit(table[:1000]), table[1000:])
    losses = noise.logpdf(errors[1000:]) - distribution.logpdf(table[1000:, 2])
    # Gaussian kernels of one bandwidth cannot have heavy tails, so only |error| < 1 is tested.
    assert losses[abs(errors[1000:]) < (1 if entry is MARGINS["KDE"] else np.inf)].mean() < 0.15


@parametrize_over(CONDITIONALS)
def test_heavy_tailed_feature(entry):
    train, test = (copy_with(t, (ALL, 1), np.tan(t[:, 1] * np.pi / 2)) for t in (TRAIN, TEST))
    assert (
        score_last_column(entry, entry.fit(train), test)
        > score_last_column(entry, entry.model) - 0.1
    )
