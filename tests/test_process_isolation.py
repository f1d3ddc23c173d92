"""The library does not modify the calling process's state, and is safe in threads and forks."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from mdnreg import FixedKernelMDN
from mdnreg._utils import blas_threads, parallel
from mdnreg.datasets import make_inverse_sine
from support.entry_points import (
    CALLS,
    CONDITIONALS,
    ESTIMATORS,
    FITS,
    MARGINS,
    SMALL,
    TEST,
    flatten_result,
    make_sine_table,
    parametrize_over,
)

TIMEOUT_SECONDS = 120
# Importing a module whose entry is None raises ImportError, as if it were not installed.
BLOCK_OPTIONAL_IMPORTS = "import sys; sys.modules.update(dask=None, matplotlib=None)"
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
# Forking a multi-threaded process warns, and these tests do so deliberately.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in blas_threads.get_blas_controller().info()]


@pytest.fixture
def threaded_blas():
    with blas_threads.get_blas_controller().limit(limits=2):
        yield get_blas_thread_counts()


def get_process_state():
    subnormal, one = float.fromhex("0x1p-1060"), float(len("."))
    return {
        "subnormals": (subnormal * one).hex(),
        "rounding": (one + 2.0**-54, -one - 2.0**-54, one - 2.0**-55),
        "errors": np.geterr(),
        "printing": np.get_printoptions(),
        "warnings": list(warnings.filters),
        "random": str(np.random.get_state()),  # noqa: NPY002
        "environment": dict(os.environ),
        "threads": threading.enumerate(),
        "blas": get_blas_thread_counts(),
    }


def fit_all_entries():
    """Fit every entry of `FITS` to a small table, and return their log densities."""
    return [entry.log_density(entry.fit(SMALL), TEST).tolist() for entry in FITS.values()]


@pytest.fixture(scope="module")
def expected_results():
    return fit_all_entries()


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_lower_layers_do_not_import_scikit_learn():
    run_python(
        "import sys, mdnreg.special, mdnreg.distributions, mdnreg.datasets\n"
        "from mdnreg import GaussianMixtureCopula, idr\n"
        "assert 'sklearn' not in sys.modules"
    )


def test_import_and_dir_load_no_submodule_or_dependency():
    run_python(
        "import sys, mdnreg\n"
        "assert set(mdnreg.__all__) <= set(dir(mdnreg))\n"
        "assert not [name for name in sys.modules if name.startswith(('mdnreg.', 'numpy'))]"
    )


def test_submodule_import_and_attribute_give_same_module():
    run_python(
        "import sys, mdnreg.plot\n"
        "from mdnreg import metrics\n"
        "assert mdnreg.plot is sys.modules['mdnreg.plot']\n"
        "assert metrics is mdnreg.metrics is sys.modules['mdnreg.metrics']"
    )


def test_concurrent_first_use_resolves_lazy_imports():
    run_python("""
import threading, mdnreg
from concurrent.futures import ThreadPoolExecutor

def call_concurrently(function, items):
    barrier = threading.Barrier(len(items), timeout=60)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(lambda item: (barrier.wait(), function(item))[1], items))

names = 2 * [*mdnreg.__all__, "plot"]
values = call_concurrently(lambda name: getattr(mdnreg, name), names)
assert values == [getattr(mdnreg, name) for name in names]

import dask.array as da
X, y = mdnreg.datasets.make_inverse_sine(60, rng=0)
make_model = lambda: mdnreg.FixedKernelMDN(8, 4, random_state=0)
model, lazy_X = make_model().fit(X, y), da.from_array(X)
tasks = 2 * [lambda: model.score(lazy_X, y), lambda: make_model().fit(lazy_X, y).score(X, y)]
scores = call_concurrently(lambda task: task(), tasks)
assert max(scores) - min(scores) < 1e-6
""")


@requires_fork
def test_first_use_in_forked_child_resolves_lazy_imports():
    run_python("""
import os, sys, mdnreg

if pid := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
X, y = mdnreg.datasets.make_inverse_sine(60, rng=0)
mdnreg.MDN(random_state=0).fit(X, y).score(X, y)
""")


def test_new_process_without_optional_dependencies_unpickles_and_refits(tmp_path):
    cases = []
    for entry in ESTIMATORS.values():
        model, arguments = entry.fit(SMALL), entry.make_arguments(SMALL)
        cases.append((model, arguments, model.score(**arguments)))
    path = tmp_path / "models.pickle"
    path.write_bytes(pickle.dumps(cases))
    run_python(f"""
{BLOCK_OPTIONAL_IMPORTS}
import pathlib, pickle

for model, arguments, expected in pickle.loads(pathlib.Path({str(path)!r}).read_bytes()):
    assert model.score(**arguments) == expected
    assert pickle.loads(pickle.dumps(model.fit(**arguments))).score(**arguments) == expected
from mdnreg import *
""")


def test_help_works_without_optional_dependencies():
    run_python(f"{BLOCK_OPTIONAL_IMPORTS}; import pydoc, mdnreg; pydoc.render_doc(mdnreg)")


def test_import_preserves_process_state():
    """SciPy and scikit-learn add filters and variables of their own, so they are loaded first."""
    stdout = run_python(
        "import os, sys, threading, warnings, numpy, scipy.stats, sklearn.cluster\n"
        "def get_state():\n"
        "    settings = warnings.filters, numpy.geterr(), threading.enumerate(), os.environ\n"
        "    return repr((settings, sys.float_info.min / 2))\n"
        "before = get_state()\n"
        "from mdnreg import MDN, GMCM, DiffusionKDE, FixedKernelMDN, idr, special\n"
        "assert get_state() == before"
    )
    assert not stdout


@parametrize_over(CALLS, "call")
def test_call_preserves_process_state_and_ignores_errstate(call, capfd, threaded_blas):
    expected = flatten_result(call())
    with np.errstate(all="raise"):
        before = get_process_state()
        actual = call()
        assert get_process_state() == before
    assert_array_equal(flatten_result(actual), expected)
    assert capfd.readouterr() == ("", "")


@parametrize_over(CONDITIONALS)
def test_unseeded_fit_preserves_global_random_state(entry):
    before = get_process_state()
    entry.predict_last_column(entry.fit(SMALL, random_state=None), TEST).sample()
    assert get_process_state() == before


@parametrize_over(CONDITIONALS)
def test_verbose_shows_progress(entry, capsys):
    entry.fit(SMALL, verbose=True)
    assert "rounds" in capsys.readouterr().err


@contextmanager
def enter_on_other_thread(context):
    """Enter `context` on a pool thread, and yield a function that makes that thread exit it."""
    entered, should_exit = threading.Event(), threading.Event()

    def hold_context():
        with context:
            entered.set()
            should_exit.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(hold_context)
        entered.wait(TIMEOUT_SECONDS)
        try:
            yield lambda: (should_exit.set(), future.result())
        finally:
            should_exit.set()


def test_fit_is_unaffected_by_limits_on_another_thread():
    """The other limit precedes the fit, and ends during it. Two threads change this fit's bits."""
    X, y = make_inverse_sine(500, rng=0)
    expected, before = FixedKernelMDN(random_state=0).fit(X, y).score(X, y), get_process_state()
    with ThreadPoolExecutor(1) as pool:
        with threadpool_limits(1):
            future = pool.submit(FixedKernelMDN(random_state=0).fit, X, y)
            wait([future], timeout=0.02)
        while not future.done():
            with threadpool_limits(2):
                wait([future], timeout=0.01)
    assert future.result().score(X, y) == expected
    assert get_process_state() == before


def test_first_use_on_thread_that_outlives_main_thread():
    stdout = run_python("""
import threading, mdnreg

def fit_and_score():
    threading.main_thread().join()
    X, y = mdnreg.datasets.make_inverse_sine(100, rng=0)
    mdnreg.MDN(random_state=0, n_threads=2).fit(X, y).score(X, y)
    print("fitted")

threading.Thread(target=fit_and_score).start()
""")
    assert stdout == "fitted\n"


def test_concurrent_fits_match_serial_fits(expected_results, threaded_blas):
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(fit_all_entries) for _ in range(3)]
        assert [future.result() for future in futures] == [expected_results] * 3
        assert get_blas_thread_counts() == threaded_blas


def test_concurrent_calls_on_one_model_match_serial_calls():
    calls = [call for name, call in CALLS.items() if not name.endswith(".fit")]
    expected, before = [flatten_result(call()) for call in calls], get_process_state()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda call: flatten_result(call()), np.repeat(calls, 4)))
    finally:
        sys.setswitchinterval(interval)
    for index, result in enumerate(results):
        assert_array_equal(result, expected[index // 4])
    assert get_process_state() == before


def run_in_fork(task):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(task).get(TIMEOUT_SECONDS)


def fit_and_get_blas_thread_counts():
    return get_blas_thread_counts(), fit_all_entries(), get_blas_thread_counts()


@requires_fork
def test_fit_in_process_forked_during_another_fit(expected_results, threaded_blas):
    with enter_on_other_thread(blas_threads.serial_blas):
        assert run_in_fork(fit_and_get_blas_thread_counts) == (
            threaded_blas,
            expected_results,
            threaded_blas,
        )


def enter_serial_blas():
    with blas_threads.serial_blas:
        return True


@requires_fork
def test_fork_does_not_inherit_held_lock():
    with enter_on_other_thread(blas_threads._process_limit._lock) as release:
        threading.Timer(0.2, release).start()
        assert run_in_fork(enter_serial_blas)


def test_joblib_thread_limit_is_respected(expected_results):
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        tasks = parallel.get_default_thread_count, fit_all_entries
        assert joblib.Parallel(2)(joblib.delayed(task)() for task in tasks) == [1, expected_results]
    joblib.externals.loky.get_reusable_executor().shutdown()


def count_started_threads(monkeypatch, entry):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(start(self)))
    entry.log_density(entry.fit(SMALL), np.tile(TEST, (40, 1)))
    return len(started)


@parametrize_over(FITS)
def test_omp_num_threads_is_respected(entry, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert not count_started_threads(monkeypatch, entry)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@parametrize_over(FITS)
def test_cpu_affinity_is_respected(entry, monkeypatch):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        assert not count_started_threads(monkeypatch, entry)
    finally:
        os.sched_setaffinity(0, cpus)


@parametrize_over(FITS)
def test_seeded_fit_is_independent_of_thread_count(entry):
    # Enough rows for several blocks.
    table, results = make_sine_table(15_000, 2), []
    for n_threads in 1, 3:
        options = {} if entry in MARGINS.values() else {"n_threads": n_threads}
        with threadpool_limits(min(n_threads, 2)):
            results.append(entry.log_density(entry.fit(table, **options), table))
    assert_array_equal(*results)
