"""Results do not depend on the batch size, or on unusual network shapes."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.entry_points import ESTIMATORS, N_ROWS, NETWORKS, TEST, parametrize_over
from tests.inputs.cases import ALL, parametrize_over_calls


@parametrize_over_calls(lambda call: call.row_arguments)
def test_row_result_is_independent_of_batch(call):
    def evaluate_rows(index):
        result = call(**{key: call.arguments[key][index] for key in call.row_arguments})
        return np.column_stack(result) if isinstance(result, tuple) else result

    expected = evaluate_rows(ALL)
    for index in [0], [N_ROWS - 1], [3] * 5, np.arange(201) % N_ROWS:
        assert_allclose(evaluate_rows(index), expected[index], rtol=1e-9, atol=1e-9)


EDGE_CASE_SHAPES = {
    "one of everything": ("MDN", 1, 1, {"n_kernels": 1, "n_hidden": 1, "n_networks": 1}),
    "no inputs": ("MDN", 0, 2, {"covariance": "spherical"}),
    "wide layers": ("MDN", 300, 1, {"n_hidden": (2, 270), "n_networks": 1}),
    "deep, with many targets": ("MDN", 2, 9, {"n_hidden": (3,) * 7, "n_networks": 2}),
    "a grid with no inputs": ("FixedKernelMDN", 0, 2, {"n_kernels": 2}),
    "more inputs than kernels": ("FixedKernelMDN", 70, 1, {"n_kernels": 3, "n_centers": 1}),
}


@parametrize_over(EDGE_CASE_SHAPES, "case")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_networks_of_edge_case_shapes_predict_from_read_only_memory(case, tmp_path):
    name, n_features, n_targets, options = case
    rng = np.random.default_rng(0)
    X, y = (
        np.c_[np.ones(129), rng.normal(size=(129, n_features))],
        rng.normal(size=(129, n_targets)),
    )
    y[::2, 0] = 0
    model = NETWORKS[name].make_estimator(max_iter=30, **options).fit(X, y)
    X[:3] *= [[1e3], [1e100], [1e307]]
    expected = model.predict_distribution(X).logpdf(y.squeeze())
    joblib.dump(model, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    assert np.isfinite(expected).all()
    assert_allclose(mapped.log_density(X[::-1], y[::-1])[::-1], expected, atol=1e-7)
    repeated = (np.broadcast_to(array[5], array.shape) for array in (X, y))
    assert_allclose(mapped.log_density(*repeated), expected[5], atol=1e-7)


@parametrize_over(ESTIMATORS)
def test_large_batch_matches_small_batch(entry):
    tiled, expected = np.tile(TEST, (20, 1)), entry.log_density(entry.model, TEST)
    assert_allclose(entry.log_density(entry.model, tiled), np.tile(expected, 20), atol=1e-9)
    medians = [
        entry.predict_last_column(entry.model, table)[-1].median() for table in (tiled, TEST[-1:])
    ]
    assert_allclose(*medians, atol=1e-9)
