"""The compiled core, in the fastest build that this processor runs.

The sources are in ``src/_core``. These routines trust their shapes: callers check them.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from . import cpu

AVAILABLE = [name for name in cpu.get_instruction_sets() if find_spec(f"{__name__}.kde_{name}")]
INSTRUCTION_SET = os.environ.get("MDNREG_INSTRUCTION_SET") or AVAILABLE[0]
if INSTRUCTION_SET not in AVAILABLE:
    raise ImportError(
        f"MDNREG_INSTRUCTION_SET is {INSTRUCTION_SET!r}; this machine runs {', '.join(AVAILABLE)}."
    )


def __getattr__(name: str) -> ModuleType:
    """Make ``from mdnreg._core import kde`` give the chosen build of that module."""
    build = f"{__name__}.{name}_{INSTRUCTION_SET}"
    if not name.isidentifier() or not find_spec(build):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = module = import_module(build)
    return module
