import subprocess
import sys
import sysconfig

import pytest

IMPORT_ALL_MODULES = """
import importlib, pkgutil, sys
from mdnreg import _core

for module in pkgutil.iter_modules(_core.__path__):
    if module.name.endswith(("cpu", "runtime", *_core.AVAILABLE)):
        importlib.import_module(f"mdnreg._core.{module.name}")
assert not sys._is_gil_enabled()
"""


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_no_module_enables_the_gil():
    subprocess.run([sys.executable, "-c", IMPORT_ALL_MODULES], check=True)
