"""`sample_weight` and `groups` in every fit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.entry_points import (
    DENSITIES,
    ESTIMATORS,
    JOINT,
    NETWORKS,
    SMALL,
    TEST,
    TRAIN,
    make_sine_table,
    parametrize_over,
)
from tests.inputs.cases import ALL, copy_with


@parametrize_over(ESTIMATORS)
def test_integer_weights_equal_repeated_rows(entry):
    counts = np.random.default_rng(0).integers(0, 3, 1000)
    weighted = entry.fit(copy_with(TRAIN, counts == 0, 50), counts)
    repeated = entry.fit(TRAIN.repeat(counts, axis=0))
    assert entry.score(weighted) == pytest.approx(entry.score(repeated), abs=0.05)


@parametrize_over(ESTIMATORS)
def test_weights_shift_the_density_and_the_score(entry):
    upper = np.arange(1000) % 2
    table, counts = copy_with(TRAIN, (ALL, 2), TRAIN[:, 2] + 10 * upper), 1 + 3 * upper
    model = entry.fit(table, counts)
    distribution = (
        model.marginals_[2] if entry in JOINT.values() else entry.predict_last_column(model, TEST)
    )
    assert distribution.ccdf(5).mean() == pytest.approx(0.8, abs=0.02)
    score = model.score(**entry.make_arguments(table), sample_weight=counts)
    assert score == pytest.approx(entry.score(model, table.repeat(counts, axis=0)))


@parametrize_over(NETWORKS)
def test_weight_concentrated_in_three_rows_gives_usable_fit(entry):
    weights = np.r_[np.ones(3), np.full(5997, 1e-60)]
    assert entry.score(entry.fit(make_sine_table(6000, 2), weights)) > -3


@parametrize_over(DENSITIES)
@pytest.mark.parametrize(("weight", "message"), [(0, "all zero"), (1e-3, "sums"), (1e307, "sums")])
def test_weights_with_invalid_sum_raise(entry, weight, message):
    with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
        entry.fit(SMALL, np.full(len(SMALL), weight), weight_type="frequency")


@parametrize_over(DENSITIES)
def test_invalid_weight_error_names_first_index_and_value(entry, monkeypatch):
    # With the smallest chunks, the invalid weights are not in the first one.
    monkeypatch.setattr("mdnreg._data.chunked_dataset.CHUNK_VALUES", 0)
    weights = copy_with(np.ones(len(TEST)), [3, 1500, 1900], [0, -2, np.nan])
    with pytest.raises(ValueError, match=r"non-negative; got sample_weight\[1500\]=-2\."):
        entry.fit(TEST, weights)


@parametrize_over(DENSITIES)
def test_relative_weights_give_one_fit_at_any_scale(entry):
    table, weights = SMALL[:60], np.random.default_rng(0).integers(500, 1500, 60)
    expected = entry.fit(table, weights)
    kish_size = weights.sum() ** 2 / (weights @ weights)
    assert expected.effective_sample_size_ == pytest.approx(kish_size)
    for scale in 1e-300, 1e300:
        actual = entry.fit(table, weights * scale)
        assert_array_equal(entry.log_density(actual, SMALL), entry.log_density(expected, SMALL))


@parametrize_over(ESTIMATORS)
def test_copies_give_the_fit_of_the_distinct_rows(entry):
    model = entry.fit(np.tile(SMALL[:60], (5, 1)))
    assert entry.score(model) == pytest.approx(entry.score(entry.fit(SMALL[:60])))
    assert "effective sample size 60, reduced by duplicates" in model.summary()


@parametrize_over(ESTIMATORS)
def test_heavy_row_is_not_a_point_mass(entry):
    model = entry.fit(TRAIN[:400], copy_with(np.full(400, 0.5), 7, 10))
    assert "Point masses" not in model.summary()


@parametrize_over(DENSITIES)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight_type": "survey"}, "weight_type must be"),
        ({"groups": np.arange(119)}, "groups has shape"),
        ({"groups": ["a", "b", np.nan] * 40}, r"groups\[2\] is null"),
        ({"groups": np.zeros(120)}, "groups must have at least 2"),
        ({"sample_weight": np.r_[1e9, np.full(119, 0.5)]}, "sample_weight is concentrated"),
    ],
)
def test_invalid_groups_and_weight_type_raise(entry, arguments, message):
    with pytest.raises(ValueError, match=message):
        entry.fit(SMALL, **arguments)
