"""Settings of the manual's site, which `make docs` builds."""

import re
from pathlib import Path

from docutils.utils import get_source_line

import mdnreg

project = "mdnreg"
release = mdnreg.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
templates_path = ["templates"]
exclude_patterns = ["templates"]
html_theme = "furo"
html_show_copyright = False
html_copy_source = False

myst_heading_anchors = 3
smartquotes = False  # Quoted values such as "auto" must remain valid Python.
default_role = "py:obj"
autodoc_typehints = "none"  # The docstrings give the types.
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"


def add_navigation(app, name, source):
    """Build the navigation from the README's table of pages, so that pages need no directives.

    A bold row starts a section. Sphinx warns about any page that the table omits.
    """
    if name != "index":
        return
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    for section in readme.split("\n| **")[1:]:
        caption = section.partition("**")[0]
        pages = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\.md\)", section, re.MULTILINE)
        entries = "\n".join(f"{title} <{page.replace('index', 'self')}>" for title, page in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def resolve_scikit_learn_reference(app, env, node, text):
    """Render unresolved references in docstrings inherited from scikit-learn as plain text."""
    return text if "docstring of sklearn." in (get_source_line(node)[0] or "") else None


def setup(app):
    app.connect("missing-reference", resolve_scikit_learn_reference)
    app.connect("source-read", add_navigation)
