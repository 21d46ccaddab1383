"""Sphinx's settings. They lie at the root, so that every README is rendered where it is."""

import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parent / "docs" / "_ext")]

project = html_title = "Horovod Cookbook"
extensions = ["myst_nb", "sphinx_copybutton", "sphinx_design"]
extensions += ["excerpts", "index_comments", "plain_markdown"]  # in docs/_ext, as are the next
extensions += ["notebook_pages", "script_pages", "section_search"]

# An example is a page too (see script_pages), so a README's link to it works in both places.
source_suffix = {".md": "myst-nb", ".ipynb": "myst-nb", ".py": "myst-nb"}
include_patterns = [
    "index.md",
    "README.md",
    "CHANGELOG.md",
    "docs/**.md",
    "examples/**README.md",
    "examples/**.py",
    "notebooks/README.md",
    "notebooks/*.ipynb",
    "data/mnist-sample/README.md",
    "data/text-sample/README.md",
]
exclude_patterns = ["build", "runs", "**/hvd_utils", "**/.*", ".*"]

myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 3
smartquotes_action = "qe"  # not dashes: --flag must stay as it is
nb_execution_mode = "off"  # the stored outputs are from two ranks, and the tests compare them
nb_merge_streams = True

html_theme = "furo"
html_theme_options = {
    # For site.css. In the dark, a plot's white becomes the page's grey, and its hues stay.
    "light_css_variables": {"plot-filter": "none", "scheme": "light"},
    "dark_css_variables": {"plot-filter": "invert(0.92) hue-rotate(180deg)", "scheme": "dark"},
}
html_static_path = ["docs/_static"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
templates_path = ["docs/_ext/templates"]
html_show_copyright = False
html_sourcelink_suffix = ""  # so that a notebook's source is a notebook
