"""Constant targets, and datasets with very few rows."""

import numpy as np
import pytest

from support.entry_points import COPULA, DENSITIES, FITS, IDR, SMALL, TRAIN, parametrize_over
from tests.inputs.cases import ALL, copy_with


@parametrize_over(FITS)
def test_constant_target_error_names_column(entry):
    with pytest.raises(ValueError, match=r"^(y|X|(X|u|scores) column 2) is constant"):
        entry.fit(copy_with(SMALL, (ALL, 2), 7))


@parametrize_over(DENSITIES)
def test_target_that_varies_only_in_zero_weight_rows_is_constant(entry):
    with pytest.raises(ValueError, match="is constant"):
        entry.fit(copy_with(SMALL, (slice(1, None), 2), 7), sample_weight=np.arange(len(SMALL)))


@parametrize_over(DENSITIES)
@pytest.mark.parametrize(("n_rows", "n_features"), [(3, 1), (5, 2), (5, 50), (20, 80)])
def test_few_rows_give_a_wide_finite_density(entry, n_rows, n_features):
    for seed in range(3 if n_features < 50 else 1):
        rng = np.random.default_rng(seed)
        table = rng.normal(size=(n_rows, n_features + 1))
        model, stds = entry.fit(table), table.std(axis=0)
        test = rng.normal(table.mean(axis=0), stds, (500, n_features + 1))
        if entry in COPULA.values():
            assert entry.score(model, test) > -0.8 * (n_features + 1)
        else:
            assert entry.score(model, test) > -np.sum(np.log(stds[entry.density_columns]) + 2.2)


@parametrize_over(IDR)
@pytest.mark.parametrize("shape", [(5, 2), (5, 50)])
def test_a_few_rows_of_noise_give_no_discoveries(entry, shape):
    assert (entry.fit(np.random.default_rng(0).normal(size=shape)).idr > 0.05).all()


@parametrize_over(FITS)
def test_too_few_rows_raise(entry):
    with pytest.raises(ValueError, match=r"2 sample|at least 5 rows"):
        entry.fit(TRAIN[:2])
