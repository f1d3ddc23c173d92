import os
import subprocess
import sys

import pytest

from mdnreg import _core


@pytest.mark.parametrize("name", [*_core.AVAILABLE, "mmx"])
def test_environment_variable_selects_the_instruction_set(name):
    code = "from mdnreg._core import kde; print(kde.__file__)"
    environment = os.environ | {"MDNREG_INSTRUCTION_SET": name}
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    if name in _core.AVAILABLE:
        assert f"kde_{name}." in process.stdout
    else:
        assert "this machine runs" in process.stderr
