"""NaN as a missing value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from support.entry_points import COPULA, IDR, JOINT, NETWORKS, SMALL, TEST, TRAIN, parametrize_over
from tests.inputs.cases import ALL, copy_with, make_replicate_scores


@parametrize_over(JOINT | COPULA)
def test_missing_values_are_marginalized(entry):
    model = entry.fit(copy_with(TRAIN, np.random.default_rng(0).random(TRAIN.shape) < 0.1, np.nan))
    assert entry.score(model) > entry.baseline_score - 0.06
    # The features are independent and uniform.
    expected = np.log(1 / 4) if entry in JOINT.values() else 0
    assert entry.score(model, copy_with(TEST, (ALL, 2), np.nan)) == pytest.approx(
        expected, abs=0.06
    )


@parametrize_over(JOINT | COPULA | IDR)
def test_all_missing_rows_are_ignored_and_all_missing_column_raises(entry):
    table = make_replicate_scores(300)
    padded = entry.fit(np.r_[table, np.full((100, 2), np.nan)])
    assert_allclose(
        entry.log_density(padded, table)[:300],
        entry.log_density(entry.fit(table), table),
        atol=1e-3,
    )
    with pytest.raises(ValueError, match="column 1 is empty"):
        entry.fit(table * [1, np.nan])


@parametrize_over(NETWORKS)
def test_missing_features(entry):
    model = entry.fit(copy_with(TRAIN, (slice(0, 300), 1), np.nan))
    assert entry.score(model) > entry.baseline_score - 0.06
    # Without the second feature, its effect adds to the noise.
    expected_score = -stats.norm(scale=np.hypot(0.2, 0.29)).entropy()
    assert entry.score(model, copy_with(TEST, (ALL, 1), np.nan)) > expected_score - 0.08
    with pytest.warns(UserWarning, match="X column 0 has missing values"):
        assert np.isfinite(model.predict([[np.nan, 0]]))


@pytest.mark.parametrize(("n_missing", "is_rare"), [(2, True), (3, False)])
def test_missing_value_in_nearly_complete_column_warns(n_missing, is_rare, recwarn):
    model = NETWORKS["FixedKernelMDN"].fit(copy_with(SMALL, (slice(n_missing), 0), np.nan))
    model.predict([[np.nan, 0]])
    assert len(recwarn) == is_rare


@parametrize_over(NETWORKS)
@pytest.mark.filterwarnings("ignore:X column 0 has missing values")
def test_missing_feature_of_exact_linear_trend_widens_density(entry):
    X, noise = np.random.default_rng(0).normal(size=(2, 200, 2))
    y = X @ [2, 5] + 1e-6 * noise[:, 0]
    model = entry.make_estimator().fit(X, y)
    X = copy_with(X, (ALL, 0), np.nan)
    distribution = model.predict_distribution(X)
    assert model.score(X, y) > -stats.norm(scale=2).entropy() - 0.2
    assert_allclose(model.log_density(X, y), distribution.logpdf(y), atol=1e-5)
    assert_allclose(model.log_density(X, y, np.ones(200)), distribution.logccdf(y), atol=1e-5)


@parametrize_over(NETWORKS)
def test_missing_value_in_zero_weight_row_is_ignored(entry):
    model = entry.fit(copy_with(SMALL, (0, 0), np.nan), sample_weight=np.arange(len(SMALL)) > 0)
    with pytest.warns(UserWarning, match="had few or none"):
        model.predict([[np.nan, 0]])
