"""The examples in the docstrings, the README and the manual run, and the manual is complete."""

import doctest
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import mdnreg

ROOT = Path(__file__).parents[1]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(mdnreg.__path__, "mdnreg.")
    if "._core" not in module.name
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    module = importlib.import_module(name)
    n_failed, n_attempted = doctest.testmod(module, extraglobs={"np": np})
    assert not n_failed
    # doctest silently skips objects that it attributes to another module.
    assert n_attempted == len(re.findall(r"^ *>>> ", inspect.getsource(module), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec("\n".join(map(textwrap.dedent, blocks)), {})
    # Python code under another language tag would not have been executed.
    assert set(re.findall(r"```(\S+)", text)) <= {"python", "cython", "sh", "text", "{eval-rst}"}
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists()


def test_api_reference_lists_every_public_name():
    public_names = set()
    for name in [*mdnreg.__all__, "plot"]:
        member = getattr(mdnreg, name)
        if inspect.ismodule(member):
            public_names |= {f"mdnreg.{name}.{attribute}" for attribute in member.__all__}
        else:
            public_names.add(f"mdnreg.{name}")
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed_names = {
        f"{module}.{name}"
        for module, table in re.findall(r"currentmodule:: (\S+)(.*?)```", text, re.DOTALL)
        for name in re.findall(r"^ +(\w+)$", table, re.MULTILINE)
    }
    assert listed_names == public_names
