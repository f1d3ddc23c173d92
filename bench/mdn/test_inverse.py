"""The posteriors of two simulators: `MDN` against a neural spline flow, on one core each."""

import time

import numpy as np
import pytest

from bench.mdn.flow_baseline import SplineFlow
from mdnreg import MDN
from support.problems import make_simulated_split, simulate_slcp, simulate_two_moons

# The simulator, the training rows, the seeds, their summary, and its minimum for the MDN.
PROBLEMS = {
    "moons_1k": (simulate_two_moons, 1000, 3, np.min, 3.25),
    "moons_10k": (simulate_two_moons, 10_000, 3, np.min, 3.5),
    "moons_100k": (simulate_two_moons, 100_000, 2, np.min, 3.6),
    "slcp_10k": (simulate_slcp, 10_000, 2, np.mean, -3.8),
}
# Above this many rows the flow takes minutes, so it is fitted for the first seed only.
MAX_REPEATED_FLOW_ROWS = 1000


def measure_fit(model, split):
    """Return the held-out mean log density, and the CPU seconds of the fit."""
    start = time.process_time()
    model.fit(split.X, split.y)
    seconds = time.process_time() - start
    return model.score(split.X_test, split.y_test), seconds


@pytest.mark.parametrize("name", PROBLEMS)
def test_posterior(report_result, is_quick, name):
    simulate, n_rows, n_seeds, summarize, min_score = PROBLEMS[name]
    if is_quick and n_rows > MAX_REPEATED_FLOW_ROWS:
        pytest.skip("large")
    splits = [make_simulated_split(simulate, seed, n_rows) for seed in range(n_seeds)]
    n_flows = 1 if is_quick or n_rows > MAX_REPEATED_FLOW_ROWS else n_seeds
    scores, seconds = np.transpose(
        [measure_fit(MDN(random_state=seed, n_threads=1), splits[seed]) for seed in range(n_seeds)]
    )
    flow_scores, flow_seconds = np.transpose(
        [measure_fit(SplineFlow(seed), splits[seed]) for seed in range(n_flows)]
    )
    report_result(
        f"{name}: MDN scores {scores.round(3)} in {seconds.mean():.1f} s, flow "
        f"{flow_scores.round(3)} in {flow_seconds.mean():.1f} s; flow's time over MDN's",
        flow_seconds.mean() / seconds.mean(),
    )
    report_result(
        f"{name}: {summarize.__name__} score of MDN", summarize(scores), ("at least", min_score)
    )
