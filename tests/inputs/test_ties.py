"""Rounded values, point masses and other ties."""

import numpy as np
import pytest

from support.entry_points import (
    COPULA,
    ESTIMATORS,
    IDR,
    NETWORKS,
    SMALL,
    TEST,
    TRAIN,
    make_sine_table,
    parametrize_over,
)
from tests.inputs.cases import ALL, copy_with, make_replicate_scores, score_last_column


@parametrize_over(ESTIMATORS)
def test_rounded_continuous_targets_give_bounded_density(entry):
    train, rounded_test = (copy_with(t, (ALL, 2), np.rint(2 * t[:, 2]) / 2) for t in (TRAIN, TEST))
    model = entry.fit(train, discrete=False)
    dither = np.random.default_rng(0).uniform(-0.25, 0.25, len(TEST))
    dithered = score_last_column(
        entry, model, copy_with(rounded_test, (ALL, 2), rounded_test[:, 2] + dither)
    )
    # The mean density over one rounding interval is at most 1 / resolution.
    assert score_last_column(entry, model, rounded_test) < min(np.log(2), dithered + 0.35)
    # Rounding and dither increase the noise standard deviation from 0.2 to 0.29.
    assert dithered > score_last_column(entry, entry.model) - np.log(0.29 / 0.2) - 0.05


@parametrize_over(ESTIMATORS)
def test_coarsely_rounded_targets_get_the_probability_of_their_cell(entry):
    train, test = (copy_with(t, (ALL, 2), np.rint(2 * t[:, 2]) / 2) for t in (TRAIN, TEST))
    unrounded = entry.predict_last_column(entry.model, test)
    expected = np.log(unrounded.cdf(test[:, 2] + 0.25) - unrounded.cdf(test[:, 2] - 0.25)).mean()
    assert score_last_column(entry, entry.fit(train), test) == pytest.approx(expected, abs=0.05)


@parametrize_over(ESTIMATORS)
def test_point_mass_preserves_continuous_density(entry):
    model = entry.fit(np.r_[TRAIN, copy_with(make_sine_table(1000, 2), (ALL, 2), 0)])
    distribution = entry.predict_last_column(model, TEST)
    loss = score_last_column(entry, entry.model) - np.log(2) - score_last_column(entry, model)
    assert loss < (0.04 if entry in NETWORKS.values() else 0.15)
    assert np.isfinite(distribution.logpdf(0)).all()
    assert np.mean(distribution.pmf(0)) == pytest.approx(0.5, abs=0.03)


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize(
    "target",
    [np.arange(120) == 0, np.arange(120) % 2, np.where(SMALL[:, 0] > 0, 1, 1e-200) * SMALL[:, 2]],
    ids=["all but one equal", "two values", "half nearly 0"],
)
def test_degenerate_targets_have_finite_density(entry, target):
    table = copy_with(SMALL, (ALL, 2), target)
    assert np.isfinite(entry.log_density(entry.fit(table), table)).all()


@parametrize_over(COPULA)
def test_ties_do_not_collapse_a_copula(entry):
    assert entry.score(entry.fit(np.rint(4 * TRAIN))) > entry.baseline_score - 0.25
    assert entry.score(entry.fit(np.maximum(TRAIN, [-1, -1, 0]))) > entry.baseline_score / 2


@parametrize_over(IDR)
@pytest.mark.parametrize("tie", [np.rint, lambda s: np.maximum(s, 0.5)], ids=["rounded", "floor"])
def test_ties_make_no_false_discoveries(entry, tie):
    discoveries = np.flatnonzero(entry.fit(tie(make_replicate_scores())).idr < 0.05)
    assert len(discoveries) > 250
    assert np.mean(discoveries >= 300) < 0.1
