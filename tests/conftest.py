import sys
from importlib import import_module
from types import ModuleType

import pytest
from hypothesis import settings

from mdnreg import _core

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=_core.AVAILABLE)
def core(request):
    """Load a module of the core by name, in each instruction set that this machine runs."""
    return lambda module: import_module(f"mdnreg._core.{module}_{request.param}")


@pytest.fixture
def each_instruction_set(core, monkeypatch):
    """Run the package on each instruction set, by rebinding every reference to a core module.

    References are found by value, so a rename cannot hide one. A function or class imported from
    the core by name cannot be rebound, and fails the test.
    """
    rebound_count = 0
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("mdnreg.") or module_name.startswith("mdnreg._core"):
            continue
        for name, value in list(vars(module).items()):
            is_module = isinstance(value, ModuleType)
            origin = str(getattr(value, "__name__" if is_module else "__module__", ""))
            if origin.startswith("mdnreg._core."):
                assert is_module, f"{module_name}.{name} is bound to one instruction set"
                core_name = origin.rpartition(".")[2].removesuffix(f"_{_core.INSTRUCTION_SET}")
                monkeypatch.setattr(module, name, core(core_name))
                rebound_count += 1
    assert rebound_count, "no imported module refers to the core"
