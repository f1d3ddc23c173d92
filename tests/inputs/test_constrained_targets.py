"""Targets with bounds, point masses, discrete values or censoring."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.entry_points import (
    CONSTRAINED_DISTRIBUTIONS,
    ESTIMATORS,
    JOINT,
    MARGINS,
    NETWORKS,
    SMALL,
    TARGET_KINDS,
    TEST,
    TRAIN,
    convert_target,
    get_constrained_model,
    parametrize_over,
)
from tests.inputs.cases import ALL, copy_with

COUNT_TABLE = convert_target("counts", SMALL)
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame}


def make_last_column_options(entry, **options):
    """Return `options`, restricted to the last column if the model has several."""
    return {k: {2: v} for k, v in options.items()} if entry in JOINT.values() else options


def fit_to_frame(entry, frame, table, **options):
    """Fit with `options` for the last column, which is called "c"."""
    columns = dict(zip("abc", table.T, strict=True))
    if entry in MARGINS.values():
        return entry.make_estimator(**options).fit(frame({"c": columns["c"]}))
    estimator = entry.make_estimator(**{key: {"c": value} for key, value in options.items()})
    if entry in JOINT.values():
        return estimator.fit(frame(columns))
    return estimator.fit(columns.pop("a")[:, None], frame(columns))


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize(
    ("options", "value", "cause"),
    [
        ({"bounds": (0, None)}, -0.25, "bounds"),
        ({"bounds": (None, 100)}, 100.0000001, "bounds"),
        ({"discrete": True}, 2.5, "discrete"),
        ({"discrete": True}, 1.37, "discrete"),
    ],
    ids=str,
)
def test_error_for_contradicted_option_names_column_and_value(entry, options, value, cause):
    table, message = copy_with(COUNT_TABLE, (77, 2), value), f"{value}.*{cause}"
    with pytest.raises(ValueError, match=rf"^(y|X|X column 2) .*{message}"):
        entry.fit(table, **make_last_column_options(entry, **options))
    for frame in FRAMES.values():
        with pytest.raises(ValueError, match=f"column 'c' .*{message}"):
            fit_to_frame(entry, frame, table, **options)


@parametrize_over(ESTIMATORS)
def test_zero_weight_row_may_contradict_options(entry):
    options = make_last_column_options(entry, bounds=(0, None), discrete=True)
    model = entry.fit(copy_with(COUNT_TABLE, (0, 2), -0.5), np.arange(len(SMALL)) > 0, **options)
    assert np.isfinite(entry.score(model, COUNT_TABLE))


@parametrize_over(ESTIMATORS)
def test_impossible_value_has_density_zero_only_under_a_given_option(entry):
    impossible = copy_with(COUNT_TABLE[:4], (ALL, 2), [-1, -1e100, 0.5, 1.25])
    assert np.isfinite(entry.log_density(get_constrained_model(entry, "counts"), impossible)).all()
    options = make_last_column_options(entry, bounds=(0, None), discrete=True)
    assert_array_equal(entry.log_density(entry.fit(COUNT_TABLE, **options), impossible), -np.inf)


@parametrize_over(CONSTRAINED_DISTRIBUTIONS, "get_distribution")
def test_samples_and_quantiles_are_possible_values(get_distribution):
    distribution = get_distribution()
    quantiles = [distribution.icdf(level) for level in (1e-300, 0.01, 0.5, 0.99, 1 - 1e-9)]
    values = np.array([*distribution.sample(50, rng=0), *quantiles, distribution.mode()])
    assert np.isfinite(values).all()
    assert values.min() == 0
    is_count = np.any(distribution.pmf(1) > 0)
    assert (values == np.rint(values)).all() == is_count


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize("kind", TARGET_KINDS)
def test_zero_has_its_observed_probability(entry, kind):
    table = convert_target(kind, TRAIN[:400])
    distribution = entry.predict_last_column(get_constrained_model(entry, kind), table)
    assert np.mean(distribution.pmf(0)) == pytest.approx(np.mean(table[:, 2] == 0), abs=0.03)
    assert_allclose(distribution.cdf(0), distribution.pmf(0), atol=1e-9)


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize(("scale", "offset"), [(1e9, 0), (1e-9, 0), (1, 1e9), (-3, 5)])
def test_point_mass_and_density_are_equivariant_to_units(entry, scale, offset):
    train, test = (convert_target("zero-inflated", table) for table in (TRAIN[:400], TEST))
    expected = entry.score(get_constrained_model(entry, "zero-inflated"), test)
    scales, offsets = [1, 1, scale], [0, 0, offset]
    score = entry.score(entry.fit(train * scales + offsets), test * scales + offsets)
    # A probability has no units, so only the other rows have a Jacobian.
    shift = np.mean(test[:, 2] > 0) * np.log(abs(scale))
    assert score + shift == pytest.approx(expected, abs=0.05)


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize("kind", TARGET_KINDS)
@pytest.mark.parametrize("outlier", [-9999, 1e12])
def test_one_outlier_does_not_affect_other_rows(entry, kind, outlier):
    train, test = (convert_target(kind, table) for table in (TRAIN[:400], TEST))
    expected = entry.score(get_constrained_model(entry, kind), test)
    assert entry.score(entry.fit(copy_with(train, (0, 2), outlier)), test) > expected - 0.05


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize("sign", [1, -1])
def test_point_mass_beyond_all_other_values_needs_no_bound(entry, sign):
    table = convert_target("zero-inflated", SMALL) * sign
    model = entry.fit(table, **make_last_column_options(entry, bounds=None))
    assert np.isfinite(entry.log_density(model, table)).all()
    assert np.isfinite(entry.predict_last_column(model, table).mean()).all()


@parametrize_over(NETWORKS)
@parametrize_over(FRAMES, "frame")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (copy_with(np.zeros(len(SMALL)), 77, 2), "got 2 in row 77 for y column 'c'"),
        (copy_with(np.zeros(len(SMALL)), 77, np.nan), "got nan in row 77 for y column 'c'"),
        (np.ones(len(SMALL), bool), "y column 'c' with 0 distinct uncensored"),
        (np.resize([1, -1], len(SMALL)), "y column 'c' with 0 distinct uncensored"),
        (np.arange(len(SMALL)) > 0, "y column 'c' with 1 distinct uncensored"),
    ],
    ids=["2", "NaN", "all right-censored", "all censored on either side", "all but one censored"],
)
def test_error_for_invalid_censored_names_column_and_value(entry, frame, flags, message):
    y = frame({"b": SMALL[:, 1], "c": SMALL[:, 2]})
    censored = frame({"b": np.zeros_like(flags), "c": flags})
    with pytest.raises(ValueError, match=f"censored .*{message}"):
        entry.make_estimator().fit(SMALL[:, :1], y, censored=censored)


@parametrize_over(NETWORKS)
@parametrize_over(FRAMES, "frame")
def test_censored_columns_in_another_order_raise(entry, frame):
    y = frame({"b": SMALL[:, 1], "c": SMALL[:, 2]})
    censored = frame({"c": SMALL[:, 2] > 1, "b": np.zeros(len(SMALL), bool)})
    with pytest.raises(ValueError, match=r"censored .*\['c', 'b'\]"):
        entry.make_estimator().fit(SMALL[:, :1], y, censored=censored)


@parametrize_over(NETWORKS)
def test_censored_angle_raises(entry):
    with pytest.raises(ValueError, match=r"censored .*period=360"):
        entry.make_estimator(period=360).fit(SMALL[:, :2], SMALL[:, 2], censored=SMALL[:, 0] > 0)


@parametrize_over(NETWORKS)
def test_boolean_flags_equal_integer_flags(entry):
    X, y, flags = TEST[:50, :2], TEST[:50, 2], TEST[:50, 0] > 0
    expected = entry.model.log_density(X, y, censored=flags.astype(int))
    for censored in flags, flags[:, None], pd.Series(flags, dtype="boolean"), pl.Series(flags):
        assert_array_equal(entry.model.log_density(X, y, censored=censored), expected)
    assert_allclose(expected[~flags], entry.model.log_density(X, y)[~flags], atol=1e-12)
