"""The manual's build. It reads the installed package, and needs no network."""

import os
import shutil
import sys
from pathlib import Path

import pypandoc
from sphinx.application import Sphinx
from sphinx.util import logging

import thinkrl

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent))
# nbsphinx looks for pandoc on the path, and pypandoc-binary keeps it inside its package.
os.environ["PATH"] += os.pathsep + str(Path(pypandoc.__file__).parent / "files")

project = "ThinkRL"
release = thinkrl.__version__
extensions = ["myst_parser", "nbsphinx", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "_ext", "**/.ipynb_checkpoints"]

html_theme = "furo"
html_title = f"ThinkRL {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]

myst_heading_anchors = 3
smartquotes_action = "D"  # Only dashes, which autodoc puts after each parameter.

default_role = "literal"  # Docstrings put code in single backticks.
add_module_names = False
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_attr_annotations = False  # The signature has the types.
python_use_unqualified_type_names = True
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

nbsphinx_execute = "never"  # The tests run them.
# No page loads anything from another site.
nbsphinx_requirejs_path = ""
nbsphinx_widgets_path = ""
nbsphinx_assume_equations = False


def write_pages(app: Sphinx, config: object) -> None:
    """Write the pages that come from the code, and bring the notebooks in."""
    from docs._ext import api, reference

    for name, text in reference.pages().items():
        path = DOCS / "reference" / name
        if not path.is_file() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
            # These are committed, so a stale one must fail the build that CI runs.
            logging.getLogger(__name__).warning(f"{path} was stale. Commit it, and build again.")
    for folder in ("api", "notebooks"):
        shutil.rmtree(DOCS / folder, ignore_errors=True)
    shutil.copytree(DOCS.parent / "examples" / "notebooks", DOCS / "notebooks")
    (DOCS / "api").mkdir()
    for name, text in api.pages().items():
        (DOCS / "api" / name).write_text(text, encoding="utf-8")


def setup(app: Sphinx) -> None:
    """Connect the hooks. napoleon's has the priority 500."""
    from docs._ext import api

    app.connect("config-inited", write_pages)
    app.connect("autodoc-process-docstring", api.before_napoleon, priority=400)
    app.connect("autodoc-process-docstring", api.after_napoleon, priority=600)
    app.connect("autodoc-process-signature", api.shorten_signature)
    app.connect("autodoc-skip-member", api.skip_member)
