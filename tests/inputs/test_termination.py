"""Calls that end early: at `max_iter`, for lack of memory, or by KeyboardInterrupt."""

import itertools
import re
import signal
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from mdnreg import datasets, special
from support.entry_points import (
    CONDITIONALS,
    CONSTRAINED_DISTRIBUTIONS,
    COPULA,
    DISTRIBUTIONS,
    ESTIMATORS,
    JOINT,
    NETWORKS,
    SMALL,
    TEST,
    TRAIN,
    make_sine_table,
    parametrize_over,
)


@parametrize_over(CONDITIONALS | COPULA)
def test_reaching_max_iter_warns(entry):
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        model = entry.fit(TRAIN, max_iter=1, tol=0)
    assert caught[0].filename.endswith("entry_points.py")
    assert entry in COPULA.values() or not model.converged_


OVERSIZED_OPERATIONS = {
    "MDN kernels": lambda: NETWORKS["MDN"].fit(SMALL, n_kernels=10**7),
    "MDN units": lambda: NETWORKS["MDN"].fit(SMALL, n_hidden=10**9),
    "MDN layers": lambda: NETWORKS["MDN"].fit(SMALL, n_hidden=(8, 10**6, 10**6)),
    "MDN networks": lambda: NETWORKS["MDN"].fit(SMALL, n_networks=10**10),
    "FixedKernelMDN kernels": lambda: NETWORKS["FixedKernelMDN"].fit(SMALL, n_kernels=10**7),
    "GMCM components": lambda: JOINT["GMCM"].fit(SMALL, n_components=10**9),
    "GMCM components of one column": lambda: JOINT["GMCM"].fit(SMALL[:, :1], n_components=10**12),
    "GMCM columns": lambda: JOINT["GMCM"].fit(np.tile(SMALL[:3], 20_000)),
    "copula columns": lambda: COPULA["copula"].fit(np.tile(SMALL[:3], 20_000)),
    "GMCM draws": lambda: JOINT["GMCM"].model.sample(10**13),
    "copula draws": lambda: COPULA["copula"].model.sample(10**13),
    **{
        f"{key} draws": lambda factory=factory: factory().sample(10**13)
        for key, factory in (DISTRIBUTIONS | CONSTRAINED_DISTRIBUTIONS).items()
    },
    "a table": lambda: special.gaussian_log_kernels(*np.ones((3, 10**6))),
    "a Hessian": lambda: special.block_hessian(np.ones((2000, 2000)), *np.ones((2, 1, 2000))),
    "the toy problem": lambda: datasets.make_inverse_sine(10**13),
    "simulated wind": lambda: datasets.make_scatterometer(10**13),
}


@parametrize_over(OVERSIZED_OPERATIONS, "operation")
def test_oversized_operation_raises_before_allocating(operation):
    with pytest.raises(ValueError, match=r"GB of memory.*([Ll]ower|fewer|instead)"):
        operation()


@parametrize_over(ESTIMATORS)
@pytest.mark.usefixtures("ctrl_c")
def test_keyboard_interrupt_preserves_data_and_previous_fit(entry):
    """bench/test_process_isolation.py measures the latency of the interrupt."""
    model, table = entry.fit(SMALL), make_sine_table(2000, 2)
    expected, table_copy = entry.log_density(model, TEST), table.copy()

    def interrupt_training(frame, event, _):
        # By now the columns have been recorded, and training is under way.
        is_training = re.match(
            r"mdnreg._(optimize|margins|gmcm.fitting)", frame.f_globals.get("__name__", "")
        )
        if event == "return" and is_training and next(return_counter) == 10:
            signal.raise_signal(signal.SIGINT)

    return_counter = itertools.count()
    sys.setprofile(interrupt_training)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(**entry.make_arguments(table_copy[:, 1:]))
    finally:
        sys.setprofile(None)
    assert_array_equal(table_copy, table)
    assert_array_equal(entry.log_density(model, TEST), expected)
