"""A report of the settings that determine the speed of this installation."""

import platform
from importlib.metadata import version
from typing import Any, Literal

from mdnreg import _core
from mdnreg._utils.blas_threads import get_blas_controller
from mdnreg._utils.checks import check_choice
from mdnreg._utils.parallel import get_default_thread_count


def show_config(mode: Literal["stdout", "dicts"] = "stdout") -> dict[str, Any] | None:
    """Show the versions, the instruction set, the BLAS libraries and the number of threads.

    Parameters
    ----------
    mode : {"stdout", "dicts"}
        Print them, or return them as a dictionary, as `numpy.show_config` does.

    Examples
    --------
    >>> config = show_config("dicts")
    >>> config["instruction_set"] in config["available_instruction_sets"]
    True
    """
    check_choice("mode", mode, ("stdout", "dicts"))
    config: dict[str, Any] = {
        **{name: version(name) for name in ("mdnreg", "numpy", "scipy", "scikit-learn")},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "instruction_set": _core.INSTRUCTION_SET,
        "available_instruction_sets": list(_core.AVAILABLE),
        "threads": get_default_thread_count(),
        "blas": get_blas_controller().info(),
    }
    if mode == "dicts":
        return config
    for name, value in config.items():
        for line in map(_format_blas_info, value) if name == "blas" else [value]:
            print(f"{name.replace('_', ' ')}: {', '.join(line) if type(line) is list else line}")
    return None


def _format_blas_info(library: dict[str, Any]) -> str:
    return "{internal_api} {version}, {num_threads} threads, {filepath}".format(**library)
