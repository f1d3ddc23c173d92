"""Lists, arrays of any layout and data frames give the same results."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from mdnreg import metrics, plot
from mdnreg._utils.arrays import as_float_array
from support.entry_points import ESTIMATORS, NETWORKS, SMALL, flatten_result, parametrize_over
from tests.inputs.cases import capture_coordinates, copy_with, parametrize_over_calls


def make_memory_map(array, directory):
    path = directory / f"{len(list(directory.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def make_frame_converter(frame, series):
    return lambda array, _: {1: series, 2: frame}.get(array.ndim, np.asarray)(array)


CONTAINERS = {
    "list": lambda a, _: a.tolist(),
    "int": lambda a, _: a.astype(int) if (a % 1 == 0).all() else a,
    "float32": lambda a, _: a.astype(np.float32),
    "big-endian": lambda a, _: a.astype(">f8"),
    "object": lambda a, _: a.astype(object),
    "fortran": lambda a, _: np.asfortranarray(a),
    "strided": lambda a, _: np.repeat(a[::-1], 2, axis=0)[::-2],
    "unaligned": lambda a, _: np.frombuffer(b"." + a.tobytes(), offset=1).reshape(a.shape),
    "read-only memmap": make_memory_map,
    "masked": lambda a, _: np.ma.array(a),
    "pandas": make_frame_converter(pd.DataFrame, pd.Series),
    "nullable": make_frame_converter(
        lambda a: pd.DataFrame(a).convert_dtypes(), lambda a: pd.Series(a, dtype="Float64")
    ),
    "polars": make_frame_converter(lambda a: pl.DataFrame(a, orient="row"), pl.Series),
}


@parametrize_over_calls(lambda call: call.arguments)
# A model that was fitted on an array warns when it is given feature names.
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_containers_give_equal_results_and_are_not_modified(call, tmp_path):
    copies = {key: array.copy() for key, array in call.arguments.items()}
    expected = flatten_result(call(**copies))
    for key, array in copies.items():
        assert_array_equal(array, call.arguments[key])
    for name, convert in CONTAINERS.items():
        converted = {key: convert(array, tmp_path) for key, array in call.arguments.items()}
        assert_array_equal(flatten_result(call(**converted)), expected, err_msg=name)


@parametrize_over_calls(lambda call: call.nullable_arguments)
@pytest.mark.filterwarnings("ignore:X column 1 has missing values")
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_missing_value_markers_are_equivalent_to_nan(call):
    (key,) = call.nullable_arguments
    array = copy_with(call.arguments[key], (slice(0, 3), 1), np.nan)
    expected = flatten_result(call(**{key: array}))
    for container in (
        np.ma.array(np.nan_to_num(array), mask=np.isnan(array)),
        np.where(np.isnan(array), None, array).tolist(),
        pd.DataFrame(array).convert_dtypes(),
        pd.DataFrame(array).convert_dtypes().astype(object),
        pl.DataFrame(array, orient="row").fill_nan(None),
    ):
        assert_array_equal(flatten_result(call(**{key: container})), expected)


def test_null_in_category_of_integers_is_nan_among_integer_columns():
    frame = pd.DataFrame({"a": pd.Categorical([1, None]), "b": [3, 4]})
    assert_array_equal(as_float_array("X", frame), [[1, 3], [np.nan, 4]])


@parametrize_over(ESTIMATORS)
def test_bool_columns_and_one_column_targets(entry):
    table = np.c_[SMALL[:, 0], SMALL[:, 1] > 0, SMALL[:, 2]]
    arrays = entry.make_arguments(table).values()
    frames = [pd.DataFrame(array) for array in arrays]
    frames = [frame.astype({1: bool}) if 1 in frame else frame for frame in frames]
    assert entry.make_estimator().fit(*frames).score(*frames) == entry.make_estimator().fit(
        *arrays
    ).score(*arrays)


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_column_names_are_checked(entry, frame):
    X, *y = entry.make_arguments(SMALL).values()
    columns = X.reshape(len(X), -1).T
    model = entry.make_estimator().fit(frame(dict(zip("abc", columns, strict=False))), *y)
    with pytest.raises(ValueError, match="feature names"):
        model.score(frame(dict(zip("bac", columns, strict=False))), *y)
    assert not hasattr(model.fit(X, *y), "feature_names_in_")


@parametrize_over(NETWORKS)
def test_target_names_are_checked(entry):
    y = pd.DataFrame(SMALL[:, 1:], columns=["a", "b"])
    model = entry.make_estimator().fit(SMALL[:, :1], y)
    assert model.score(SMALL[:, :1], y) == model.score(SMALL[:, :1], y.to_numpy())
    for function in (
        entry.factory.score,
        metrics.crps,
        partial(capture_coordinates(plot.density), target="a"),
    ):
        with pytest.raises(ValueError, match=r"y has the columns \['b', 'a'\]"):
            function(model, SMALL[:, :1], y[["b", "a"]])
