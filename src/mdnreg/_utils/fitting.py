"""The steps that every estimator runs around its own `_fit`: callbacks, progress and rollback."""

import copy
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sklearn.callback
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metadata_routing import process_routing

# Importing tqdm.auto warns in a notebook without widgets, so only `verbose=True` loads it.
lazy from tqdm.auto import tqdm

from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.parallel import serial_blas
from mdnreg._utils.types import Progress

# A warning is attributed to the first caller outside these directories.
INTERNAL_DIRECTORIES = tuple(
    f"{Path(file).parents[1]}{os.sep}" for file in (__file__, sklearn.callback.__file__)
)


def fit_atomically(estimator: Any, **data: Any) -> None:
    """Call `_fit(**data, progress=...)` on a copy of `estimator`, and adopt its state on success.

    An exception, including KeyboardInterrupt, therefore leaves a previous fit unchanged. `_fit`
    calls `progress()` after each round, on any thread.
    """
    with _open_progress_bar(estimator) as progress:
        if getattr(estimator, "_skl_callbacks", None):
            _fit_with_callbacks(estimator, data, progress)
        else:
            estimator.__dict__ = _fit_copy(estimator, data, progress)


def _fit_copy(estimator: Any, data: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the attributes of a fitted copy of `estimator`."""
    fitted = copy.copy(estimator)
    with serial_blas:
        default_errstate(fitted._fit)(**data, progress=progress)
    if not getattr(fitted, "converged_", True):
        warnings.warn(
            f"{type(fitted).__name__} stopped after {fitted.n_iter_} steps, before it had "
            "converged. Raise max_iter.",
            ConvergenceWarning,
            skip_file_prefixes=INTERNAL_DIRECTORIES,
        )
    return vars(fitted)


@sklearn.callback.with_callbacks
def _fit_with_callbacks(estimator: Any, data: dict[str, Any], progress: Progress) -> None:
    """Report the fit to the callbacks of scikit-learn, as a task with one subtask per round."""
    context, lock = estimator._init_callback_context(max_subtasks=None), threading.Lock()
    metadata = _route_to_callbacks(estimator, data.get("sample_weight"))
    arguments = {"estimator": estimator, "X": data["X"], "y": data.get("y")}

    def report_round() -> None:
        with lock:
            progress()
            subcontext = context.subcontext(task_name="round")
            subcontext.call_on_fit_task_begin(**arguments).call_on_fit_task_end(**arguments)

    context.call_on_fit_task_begin(**arguments, metadata=metadata["on_fit_task_begin"])
    previous_state = vars(estimator)
    estimator.__dict__ = _fit_copy(estimator, data, report_round)
    try:
        context.call_on_fit_task_end(
            **arguments, metadata=metadata["on_fit_task_end"], reconstruction_attributes={}
        )
    except BaseException:
        estimator.__dict__ = previous_state
        raise


def _route_to_callbacks(estimator: Any, sample_weight: Any) -> Any:
    """Return the metadata of each hook, keyed by the hook's name."""
    if sklearn.get_config()["enable_metadata_routing"]:
        return process_routing(estimator, "fit", sample_weight=sample_weight).callback
    return estimator._get_manual_callback_params(sample_weight)


@contextmanager
def _open_progress_bar(estimator: Any) -> Iterator[Progress]:
    """Yield a function that advances a progress bar if `estimator.verbose` is true.

    scikit-learn's `ProgressBar` is not used, because it needs the optional package rich.
    """
    # Even a disabled bar would start tqdm's monitor thread.
    if not getattr(estimator, "verbose", False):
        yield lambda: None
        return
    with tqdm(desc=type(estimator).__name__, unit=" rounds") as progress_bar:
        yield progress_bar.update
