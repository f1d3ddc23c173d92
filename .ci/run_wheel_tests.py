"""Run cibuildwheel's test step on the installed package: run_wheel_tests.py [ARGUMENT ...]

As in cibuildwheel, `test-command` runs in a temporary directory that holds only the `test-sources`
of pyproject.toml. The arguments are appended to the command, so paths in them must be absolute.
"""

import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
settings = pyproject["tool"]["cibuildwheel"]
with tempfile.TemporaryDirectory() as directory:
    for source in settings["test-sources"]:
        destination = Path(directory, source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        (ROOT / source).copy(destination)
    command = [sys.executable, "-m", *shlex.split(settings["test-command"]), *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=directory).returncode)
