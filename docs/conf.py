"""Sphinx's settings. The source folder is the repository's root, so that links work both there and on the site."""

project = html_title = "jaxrlhf"
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]

extensions = ["myst_parser"]
myst_heading_anchors = 3

html_theme = "furo"
html_show_copyright = False
