"""Constant, duplicate and collinear features."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from support.entry_points import CONDITIONALS, NETWORKS, TEST, TRAIN, parametrize_over
from tests.inputs.cases import ALL, copy_with, score_last_column


@parametrize_over(NETWORKS)
def test_constant_feature_is_ignored_at_prediction(entry):
    padded = entry.fit(np.insert(TRAIN, 2, 0.1, axis=1))
    actual = entry.log_density(padded, np.insert(TEST, 2, 1e6, axis=1))
    assert_array_equal(actual, entry.log_density(entry.model, TEST))


@parametrize_over(NETWORKS)
def test_constant_features_give_unconditional_density(entry):
    model = entry.fit(copy_with(TRAIN, (ALL, slice(2)), 1))
    expected = np.log(stats.gaussian_kde(TRAIN[:, 2])(TEST[:, 2])).mean()
    assert entry.score(model) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("entry", "mixing"),
    [pytest.param(entry, np.eye(2), id=f"duplicate-{name}") for name, entry in CONDITIONALS.items()]
    # A GMCM is excluded: it needs extra components to model a linear combination of columns.
    + [pytest.param(entry, [2, -1], id=f"collinear-{name}") for name, entry in NETWORKS.items()],
)
def test_redundant_features_do_not_reduce_score(entry, mixing):
    train, test = (np.c_[t[:, :2], t[:, :2] @ mixing, t[:, 2]] for t in (TRAIN, TEST))
    loss = score_last_column(entry, entry.model) - score_last_column(entry, entry.fit(train), test)
    assert loss < 0.02
