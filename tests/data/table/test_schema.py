"""The encoding of each dtype of each library, against values that are computed by hand."""

import datetime as dt
import enum
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil import tz
from numpy.testing import assert_array_equal

from mdnreg._data.table.readers import MIN_NATIVE_FACTORIZE_ROWS, as_table
from mdnreg._data.table.schema import encode_table
from mdnreg._data.table.validation import encode_training_table

NAN = np.nan
PARIS = ZoneInfo("Europe/Paris")
TEXT = ["b", None, "a"]
DATES = [dt.date(1970, 1, 11), None, dt.date(1969, 12, 31)]
# 18:00 in winter and 06:00 in summer.
DATETIMES = [dt.datetime(2020, 1, 1, 18), None, dt.datetime(2020, 7, 1, 6)]
DAYS = [18262.75, NAN, 18444.25]
DURATIONS = [dt.timedelta(minutes=2), None, dt.timedelta(seconds=-1.5)]
TIMES = [dt.time(6, 30), None, dt.time(23, 15)]
DECIMALS = [Decimal("1.25"), None, Decimal("-3.50")]
Letter = enum.Enum("Letter", {"B": "b", "A": "a"})


def attach_zone(zone):
    return [value and value.replace(tzinfo=zone) for value in DATETIMES]


def make_table(column, n_repeats=1):
    """Return a table with the one column "a", in the library of `column`."""
    match column:
        case pd.Series():
            return pd.concat([column.to_frame("a")] * n_repeats)
        case pl.Series():
            return pl.concat([column.to_frame("a")] * n_repeats)
        case pa.Array():
            return pa.table({"a": pa.chunked_array([column] * n_repeats)})
        case np.ndarray():
            return np.tile(column, n_repeats)[:, None]
    return [[value] for value in column] * n_repeats


def infer(column, categorical_features="from_dtype", sample_weight=None):
    return encode_training_table(as_table(make_table(column)), categorical_features, sample_weight)


def encode(column, schema):
    return encode_table(as_table(make_table(column)), schema)[:, 0]


def list_containers(values):
    """Return `values` in each library's default dtype, and as objects."""
    arrow = pa.array(values)
    return [
        *(values, np.array(values, object), pd.Series(values), pd.Series(values, dtype=object)),
        *(pl.from_arrow(arrow), arrow, pd.Series(arrow, dtype=pd.ArrowDtype(arrow.type))),
    ]


# For each name: the kind, the expected encoding, and equivalent columns.
CASES = {
    "strings": ("category", [1, NAN, 0], [
        *list_containers(TEXT),
        pd.Series(TEXT, dtype="string"),
        pd.Series(pd.Categorical(TEXT, ["unused", "b", "a"])),
        pd.Series(pd.Categorical(TEXT, ["b", "a"], ordered=True)),
        pl.Series(TEXT, dtype=pl.Categorical),
        pl.Series(TEXT, dtype=pl.Enum(["b", "unused", "a"])),
        pa.array(TEXT).dictionary_encode(),
        pa.array(TEXT).dictionary_encode(null_encoding="encode"),
        pa.array(TEXT, pa.string_view()),
        pa.array([b"b", None, b"a"]),
        np.array(TEXT, np.dtypes.StringDType(na_object=None)),
        np.ma.array(["b", "c", "a"], mask=[0, 1, 0]),
        [Letter.B, None, Letter.A],
    ]),
    "integer levels": ("category", [1, NAN, 0], [
        pd.Series([10, None, 9], dtype="category"),
        pd.Series([10.0, None, 9.0]).astype("category"),
        pa.array([10, None, 9]).dictionary_encode(),
    ]),
    "booleans": ("boolean", [1, NAN, 0], [
        *list_containers([True, None, False]),
        pd.Series([True, None, False], dtype="boolean"),
    ]),
    "numbers": ("number", [3, NAN, -1], [
        *list_containers([3, None, -1]),
        pd.Series([3, None, -1], dtype="Int8"),
        pd.Series([3, pd.NA, -1.0], dtype=object),
        pd.Series([3, NAN, -1], dtype="Sparse[float]"),
        pl.Series([3, None, -1], dtype=pl.Int128),
    ]),
    "decimals": ("number", [1.25, NAN, -3.5], list_containers(DECIMALS)),
    "dates": ("datetime", [10, NAN, -1], [
        *list_containers(DATES),
        pa.array(DATES, pa.date64()),
        np.array(DATES, "M8[D]"),
        pd.Series(DATES, dtype="period[D]"),
    ]),
    "datetimes": ("datetime", DAYS, [
        *list_containers(DATETIMES),
        *(pd.Series(DATETIMES).dt.as_unit(unit) for unit in ("s", "ms", "ns")),
        pa.array(DATETIMES, pa.timestamp("s")),
        pl.Series(DATETIMES, dtype=pl.Datetime("ns")),
        np.array(DATETIMES, "M8[h]"),
        np.ma.array(np.array(DATETIMES, "M8[ns]"), mask=[0, 1, 0]),
    ]),
    "named zone": ("datetime", DAYS, list_containers(attach_zone(PARIS))),
    "UTC offset": ("datetime", DAYS, [
        column
        for column in list_containers(attach_zone(dt.timezone(dt.timedelta(hours=-5))))
        if not isinstance(column, pl.Series)
    ]),
    "durations": ("duration", [120, NAN, -1.5], [
        *list_containers(DURATIONS),
        pd.Series(DURATIONS).dt.as_unit("ns"),
        np.array(DURATIONS, "m8[ms]"),
    ]),
    "times": ("time", [6.5, NAN, 23.25], list_containers(TIMES)),
    "nulls": ("empty", [NAN] * 3, [
        *list_containers([None] * 3),
        pd.Series([pd.NaT] * 3),
        pd.Series([None] * 3, dtype="category"),
        pl.Series([None] * 3, dtype=pl.String),
    ]),
}  # fmt: skip


@pytest.mark.parametrize(("kind", "expected", "columns"), CASES.values(), ids=CASES)
def test_encoding_is_independent_of_library_and_length(kind, expected, columns):
    first_schema = infer(columns[0])[1]
    for column in columns:
        assert_array_equal(encode(column, first_schema), expected, err_msg=repr(column))
        for n_repeats in 1, MIN_NATIVE_FACTORIZE_ROWS // 3 + 1:
            table = as_table(make_table(column, n_repeats))
            encoded, schema = encode_training_table(table, "from_dtype", None)
            assert schema.features[0].kind == kind, column
            assert_array_equal(encoded[:, 0], expected * n_repeats, err_msg=repr(column))


@pytest.mark.parametrize("name", CASES)
def test_null_column_matches_any_kind_and_empty_column_ignores_values(name):
    column, null_columns = CASES[name][2][0], [*CASES["nulls"][2], np.full(3, NAN)]
    for null_column in null_columns:
        assert np.isnan(encode(null_column, infer(column)[1])).all()
    assert np.isnan(encode(column, infer([None] * 3)[1])).all()


@pytest.mark.parametrize(
    "zone", [PARIS, tz.gettz("Europe/Paris"), dt.timezone(dt.timedelta(hours=-5))], ids=str
)
def test_datetimes_are_converted_to_the_training_zone(zone):
    values = attach_zone(zone)
    schema = infer(pd.Series(values))[1]
    for other in dt.UTC, ZoneInfo("Asia/Tokyo"):
        for column in list_containers([value and value.astimezone(other) for value in values]):
            assert_array_equal(encode(column, schema), DAYS)
    assert_array_equal(encode(DATETIMES, schema), DAYS)


@pytest.mark.parametrize(
    ("levels", "labels", "expected"),
    [
        (["North", "south east"], [" NORTH", "South  East\t", "west"], [0, 1, 2]),
        (["A", "a", "b"], ["A", "a", " a", "B"], [0, 1, 3, 2]),
        ([2, 10], [10.0, 2.0, 2.5, NAN], [1, 0, 2, NAN]),
        ([2, 10], ["10", " 2", "2.0", "two"], [1, 0, 0, 2]),
        (["007", "12"], [7, 12.0, "7"], [0, 1, 2]),
        ([False, True], ["true", "FALSE", 1, 0.0], [1, 0, 1, 0]),
        ([0.1, 0.7], np.float32([0.7, 0.1]), [1, 0]),
        ([2**60, 2**60 + 1], pl.Series([2**60 + 1, None, 2**60 + 2]), [1, NAN, 2]),
        (DATES[::-2], pd.Series(DATES, dtype="M8[ns]"), [1, NAN, 0]),
    ],
)
def test_retyped_labels_match_a_unique_level(levels, labels, expected):
    labels = np.array(labels, object) if isinstance(labels, list) else labels
    assert_array_equal(encode(labels, infer(levels, [0])[1]), expected)


def test_levels_ignore_row_order_and_zero_weights():
    schema = infer(["c", "12", "b", "13", "a"], sample_weight=[1, 0, 2, 0, 1])[1]
    assert schema.features[0].levels.values == ("a", "b", "c")
    assert infer([DATES[0], None], sample_weight=[0, 1])[1].features[0].kind == "empty"


def test_null_in_category_of_integers_is_nan_among_integer_columns():
    frame = pd.DataFrame({"a": pd.Categorical([5, None]), "b": [3, 4]})
    for categorical_features, first in ("from_dtype", 0), (None, 5):
        encoded, _ = encode_training_table(as_table(frame), categorical_features, None)
        assert_array_equal(encoded, [[first, 3], [NAN, 4]])


def test_many_levels_have_sorted_codes():
    codes = np.random.default_rng(0).permutation(100_000)
    assert_array_equal(infer(pl.Series([f"id {code:06}" for code in codes]))[0][:, 0], codes)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.Series([[1], [2]]), "type list"),
        (pd.Series(["a", {}]), "type dict"),
        (pl.Series([{"b": 1}]), "type dict"),
        (pd.Series([1j]), "complex"),
        (pd.Series([1, DATES[0]]), "mixes datetime and number"),
        (pd.Series([10**400], dtype=object), "too large"),
        (pd.Series([np.inf], dtype="category"), "infinity"),
    ],
)
def test_unsupported_values_name_the_column(column, message):
    with pytest.raises(TypeError, match=f"X column 'a' .*{message}"):
        infer(column)


@pytest.mark.parametrize(
    ("training", "column", "message"),
    [
        ([1.5], ["1.5"], "text, such as '1.5', but held number"),
        (DATES, ["2020-01-01"], "text, such as '2020-01-01', but held datetime"),
        (DATES, [1.5], "number values, but held datetime"),
        ([1.5], DURATIONS, "duration values, but held number"),
    ],
)
def test_changed_kind_names_the_column(training, column, message):
    with pytest.raises(TypeError, match=f"X column 'a' holds {message}"):
        encode(pl.Series(column), infer(training)[1])
