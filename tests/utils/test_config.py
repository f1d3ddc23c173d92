import os
import subprocess
import sys

import pytest

import mdnreg


def run_python(code, **environment):
    command = [sys.executable, "-c", f"import mdnreg; {code}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_report_reflects_environment_variables():
    slowest = mdnreg.show_config("dicts")["available_instruction_sets"][-1]
    stdout = run_python(
        "mdnreg.show_config()", MDNREG_INSTRUCTION_SET=slowest, OMP_NUM_THREADS="1"
    ).stdout
    assert f"\ninstruction set: {slowest}\n" in stdout
    assert "\nthreads: 1\n" in stdout
    assert "\nblas: " in stdout


def test_unknown_instruction_set_raises():
    assert "this machine runs" in run_python("mdnreg.special", MDNREG_INSTRUCTION_SET="sse9").stderr


def test_unknown_mode_raises():
    with pytest.raises(ValueError, match="mode must be one of"):
        mdnreg.show_config("json")
