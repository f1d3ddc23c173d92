"""Timings of every public call of a fitted model, over the time of its log density on an array.

Each call is timed on 1, 1,000 and 100,000 rows. `distributions/test_sweep.py` compares the methods
of distributions with NumPy, and the `test_prediction.py` files compare the models with their peers.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, GaussianMixtureCopula, metrics
from support.entry_points import to_uniforms

N_TRAINING_ROWS = 1500
ROW_COUNTS = 1, 1000, 100_000
# A call is repeated for this long, and gets fewer rows if one call would take much longer.
TIME_BUDGET_SECONDS = 0.01
MAX_CALL_SECONDS = 0.15
N_PILOT_ROWS = 32
N_DASK_CHUNKS = 4
MISSING_FRACTION = 0.2
DISTRIBUTION_CALLS = {
    **dict.fromkeys(("mean", "variance", "mode", "modes", "sample"), ()),
    **dict.fromkeys(("icdf", "hdr", "tail_mean"), (0.9,)),
    "entropy": (),
}


class Case(NamedTuple):
    """`calls` maps a name to a function of a table, which returns the call to time.

    The first call is the reference, and is also timed on data frames and a Dask array.
    """

    model: Any
    table: Any
    calls: dict[str, Callable[[Any], Callable[[], object]]]


def make_table(n_columns):
    """Return skewed, correlated columns in three clusters."""
    rng, n_rows = np.random.default_rng(0), max(ROW_COUNTS)
    centers = rng.normal(0, 1.5, (3, n_columns))[rng.integers(3, size=n_rows)]
    latent = centers + rng.normal(size=(n_rows, n_columns)) + rng.normal(size=(n_rows, 1))
    return np.sinh(latent / 2)


def make_mixed_frame():
    """Return a frame with numbers, counts, a zero-inflated column and categories."""
    values = make_table(10)
    columns = {f"number{j}": values[:, j] for j in range(3)}
    columns |= {f"count{j}": np.rint(4 * np.arcsinh(values[:, j])) for j in range(3, 6)}
    columns |= {"amount": np.maximum(values[:, 6], 0), "flag": values[:, 7] > 0}
    columns |= {f"level{j}": pd.qcut(values[:, j], 4, list("abcd")).astype(str) for j in (8, 9)}
    return pd.DataFrame(columns)


def mask_entries(table):
    is_missing = np.random.default_rng(0).random(table.shape) < MISSING_FRACTION
    is_missing[0, 0] = True
    is_frame = isinstance(table, pd.DataFrame)
    return table.mask(is_missing) if is_frame else np.where(is_missing, np.nan, table)


def bind_call(function, prepare=lambda table: (table,), **options):
    """Return an entry of `Case.calls`. `prepare` makes the arguments, and is not timed."""
    return lambda table: partial(function, *prepare(table), **options)


def make_distribution_calls(predict_distribution, names=DISTRIBUTION_CALLS):
    """Return calls that each predict a new distribution, so that nothing is cached in it."""

    def call_method(name, table):
        return getattr(predict_distribution(table), name)(*DISTRIBUTION_CALLS[name])

    calls = {f"distribution.{name}": bind_call(partial(call_method, name)) for name in names}
    return {"distribution": bind_call(predict_distribution)} | calls


def make_metric_calls(model, prepare, **options):
    functions = metrics.log_score, metrics.crps, metrics.pit, metrics.coverage
    return {
        f"metrics.{function.__name__}": bind_call(partial(function, model), prepare, **options)
        for function in functions
    }


def make_network_case(estimator_class, n_features, n_targets=1, *, is_discrete=False, **options):
    table = make_table(n_features + n_targets)
    if n_targets > 1:
        # Gaussian targets need no transform.
        table[:, n_features:] = 2 * np.arcsinh(table[:, n_features:])
    if is_discrete:
        table[:, n_features:] = np.rint(table[:, n_features:])

    def split_table(rows):
        indexer = rows.iloc if isinstance(rows, pd.DataFrame) else rows
        targets = indexer[:, n_features] if n_targets == 1 else indexer[:, n_features:]
        return indexer[:, :n_features], targets

    def get_features(rows):
        return split_table(rows)[:1]

    model = estimator_class(random_state=0, n_threads=1).fit(*split_table(table[:N_TRAINING_ROWS]))
    calls = {
        "log_density": bind_call(model.log_density, split_table),
        "score": bind_call(model.score, split_table),
        "predict": bind_call(model.predict, get_features),
        "predict_quantiles": bind_call(model.predict_quantiles, get_features, levels=[0.1, 0.9]),
    }
    names = list(DISTRIBUTION_CALLS)[: None if n_targets == 1 else 5]
    calls |= make_distribution_calls(
        lambda rows: model.predict_distribution(*get_features(rows)), names
    )
    return Case(model, table, calls | make_metric_calls(model, split_table, **options))


def make_gmcm_case(table, model=None):
    model = model or GMCM(random_state=0, n_threads=1).fit(table[:N_TRAINING_ROWS])
    names = "score_samples predict predict_proba transform rosenblatt conditional_cdf anomaly_score"
    calls = {name: bind_call(getattr(model, name)) for name in names.split()}
    for name in "score_samples", "conditional_cdf", "anomaly_score", "impute":
        calls[f"{name}, NaN"] = bind_call(getattr(model, name), lambda rows: [mask_entries(rows)])
    calls["impute(n_draws=5)"] = bind_call(model.impute, lambda X: [mask_entries(X)], n_draws=5)
    for name in "inverse_transform", "inverse_rosenblatt":
        calls[name] = bind_call(getattr(model, name), lambda rows: [model.transform(rows)])

    def keep_first_columns(rows):
        is_kept = np.broadcast_to(np.arange(rows.shape[1]) < 4, rows.shape)
        is_frame = isinstance(rows, pd.DataFrame)
        return [rows.where(is_kept) if is_frame else np.where(is_kept, rows, np.nan)]

    for name in "cdf", "ccdf":
        calls[f"{name}, 4 columns"] = bind_call(getattr(model, name), keep_first_columns)
    calls["sample"] = bind_call(model.sample, lambda rows: [len(rows)])
    sample_given = partial(model.sample, given={0: np.asarray(table)[0, 0]})
    calls["sample(given)"] = bind_call(sample_given, lambda rows: [len(rows)])
    calls |= make_distribution_calls(partial(model.conditional, target=1))
    return Case(model, table, calls | make_metric_calls(model, lambda rows: [rows], target=1))


def make_copula_case(n_columns):
    table = to_uniforms(make_table(n_columns))
    copula = GaussianMixtureCopula.fit(table[:N_TRAINING_ROWS], n_components=3, rng=0)
    calls = {
        name: bind_call(getattr(copula, name)) for name in ("logpdf", "latent", "posterior", "cdf")
    }
    return Case(
        copula, table, calls | {"sample": bind_call(copula.sample, lambda rows: [len(rows)])}
    )


def make_kde_case():
    table = make_table(1)
    kde = DiffusionKDE().fit(table[:N_TRAINING_ROWS])
    calls = {"score_samples": bind_call(kde.score_samples)}
    for name in "pdf", "cdf", "crps":
        calls[name] = bind_call(getattr(kde, name), lambda rows: [rows[:, 0]])
    calls["icdf"] = bind_call(kde.icdf, lambda rows: [kde.cdf(rows[:, 0])])
    calls["sample"] = bind_call(kde.sample, lambda rows: [len(rows)])
    return Case(kde, table, calls | make_metric_calls(kde, lambda rows: [rows]))


CASES = {
    "MDN-narrow": partial(make_network_case, MDN, 2),
    "MDN-wide": partial(make_network_case, MDN, 50),
    "MDN-wide-cells": partial(make_network_case, MDN, 2, n_targets=5, resolution=1.0),
    "MDN-discrete-targets": partial(make_network_case, MDN, 2, n_targets=5, is_discrete=True),
    "FixedKernelMDN-narrow": partial(make_network_case, FixedKernelMDN, 2),
    "FixedKernelMDN-wide": partial(make_network_case, FixedKernelMDN, 50),
    "GMCM-narrow": lambda: make_gmcm_case(make_table(4)),
    "GMCM-wide": lambda: make_gmcm_case(make_table(30)),
    "GMCM-mixed": lambda: make_gmcm_case(make_mixed_frame()),
    "copula-narrow": partial(make_copula_case, 4),
    "copula-wide": partial(make_copula_case, 20),
    "KDE": make_kde_case,
}
CONTAINERS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "Dask array": lambda rows: da.from_array(rows, (-(-len(rows) // N_DASK_CHUNKS), -1)),
}


def time_call(call):
    """Return the least processor time of as many calls as fit in the budget, and at least two.

    The first may fill a cache.
    """
    times = []
    while len(times) < 2 or sum(times) < TIME_BUDGET_SECONDS:
        start = time.process_time()
        if hasattr(result := call(), "compute"):
            result.compute(scheduler="synchronous")
        times.append(time.process_time() - start)
    return min(times)


def measure_times(make_call, table, row_counts):
    """Return the seconds for each row count. A slow call is extrapolated from fewer rows."""
    times = {n: time_call(make_call(table[:n])) for n in (1, N_PILOT_ROWS)}

    def estimate_seconds_per_row():
        largest = max(times)
        return max(times[largest] - times[1], times[largest] / 10) / largest

    for n_rows in row_counts:
        n_affordable = min(n_rows, len(table), int(MAX_CALL_SECONDS / estimate_seconds_per_row()))
        if n_affordable > 2 * max(times):
            times[n_affordable] = time_call(make_call(table[:n_affordable]))
        yield times.get(n_rows, times[1] + n_rows * estimate_seconds_per_row())


def generate_report_lines(case, row_counts):
    calls, reference_times = dict(case.calls), None
    reference_name, make_reference = next(iter(calls.items()))
    for name, convert in CONTAINERS.items() if isinstance(case.table, np.ndarray) else ():
        calls[f"{reference_name}, {name}"] = lambda rows, convert=convert: make_reference(
            convert(rows)
        )
    for name, make_call in calls.items():
        times = list(measure_times(make_call, case.table, row_counts))
        reference_times = reference_times or times
        cells = (
            f"{1e6 * seconds:12,.0f} {seconds / reference:8.1f}"
            for seconds, reference in zip(times, reference_times, strict=True)
        )
        yield f"  {name:28}{' |'.join(cells)}"
    if hasattr(case.model, "summary"):
        yield f"  {'summary':28}{1e6 * time_call(case.model.summary):12,.0f}"


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("case_name", CASES)
def test_time_every_call(report_result, is_quick, case_name):
    row_counts = ROW_COUNTS[: 2 if is_quick else None]
    report_result(f"{case_name}: microseconds and ratio to the first call, on {row_counts} rows")
    for line in generate_report_lines(CASES[case_name](), row_counts):
        report_result(line)
