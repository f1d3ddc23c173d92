"""Text that holds numbers or dates is an error, and labels that contain digits are not."""

import numpy as np
import pandas as pd
import pytest

from mdnreg._data.table.readers import as_table
from mdnreg._data.table.validation import encode_training_table

VALUES = np.random.default_rng(0).uniform(1000, 2e6, 100)
TIMESTAMPS = pd.date_range("2020-01-01", periods=100, freq="31D1h", tz="UTC")
NUMBER_FORMATS = ["{:.2f}", "{:,.0f}", " {:+.3e} ", "${:,.2f}", "({:.0f})", "{:.1f} %", "{:.0f} kg"]
DATE_FORMATS = [
    *("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y-%m-%d", "%Y-%m", "%d-%b-%y", "%d%b%Y", "%B %d, %Y"),
    *("%b %Y", "%Y-%m-%dT%H:%M:%S%z", "%a, %d %b %Y %H:%M:%S GMT", "%H:%M", "%I:%M %p"),
]
NUMBERS = [
    *([template.format(value) for value in VALUES] for template in NUMBER_FORMATS),
    [f"{value:,.2f}".translate(str.maketrans(",.", ".,")) for value in VALUES],
    [f"{value:,.1f}".translate(str.maketrans(",.", " ,")) for value in VALUES],
    ["1,5", "2,5"],
    ["1.5", "2.5", "error"],
    ["1", "2", "inf"],
    ["1", "2", *["n/a"] * 10],
    [*map(str, VALUES), "refused"],
    [*map(str, VALUES), *["not measured"] * 500],
    [*VALUES, "?"],
]
DATES = [
    *(TIMESTAMPS.strftime(template) for template in DATE_FORMATS),
    (TIMESTAMPS - TIMESTAMPS[0]).astype(str),
]
LABELS = [
    *(
        [template.format(index) for index in range(100)]
        for template in ("shop {}", "d{}", "{}-A{{")
    ),
    [f"{index}-{index + 4}" for index in range(0, 100, 5)],
    [f"10.0.{index}.1" for index in range(100)],
    TIMESTAMPS.strftime("%B"),
    ["1", "2", "3+"],
    ["1st", "2nd", "3rd"],
    ["16 GB", "32 GB"],
    ["none", "unknown"],
    [*(f"model {index}" for index in range(30)), "500", "911"],
]


def infer_kind(column, categorical_features="from_dtype"):
    table = as_table(pd.DataFrame({"reading": column}))
    return encode_training_table(table, categorical_features, None)[1].features[0].kind


@pytest.mark.parametrize(("columns", "content"), [(NUMBERS, "numbers"), (DATES, "dates")])
def test_unparsed_values_raise_unless_declared(columns, content):
    for column in columns:
        with pytest.raises(ValueError, match=f"'reading'.* mostly {content}.* pandas.to_") as error:
            infer_kind(column)
        assert any(repr(value) in str(error.value) for value in column)
        assert infer_kind(pd.Categorical(column)) == infer_kind(column, ["reading"]) == "category"


def test_labels_are_categories():
    for column in LABELS:
        assert infer_kind(column) == "category"
