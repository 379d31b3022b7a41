from anypca import __version__
from anypca._platform import backend

project, release = "anypca", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = f"anypca {release}"
html_static_path, html_css_files = ["_static"], ["manual.css"]
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch"]
backend.torch_is_before = lambda release: False  # A mock has no version.
autodoc_typehints = "none"
numpydoc_show_class_members = False
numpydoc_class_members_toctree = False

# Every public object needs a summary, each parameter with its type and description, and
# its result. numpydoc's manual lists these codes under "Built-in Validation Checks".
numpydoc_validation_checks = {"GL06", "GL07", "GL08", "SS01", "SS06", "RT01", "RT03"}
numpydoc_validation_checks |= {"PR01", "PR02", "PR03", "PR04", "PR07"}
# Users receive these and never construct them, so their fields count as attributes.
results = "Summary|NotFittedError|Blame|Bootstrap|CrossValidation|Interval|Monitoring|Rotation"
numpydoc_validation_exclude = {rf"\.({results})$"}


def is_bare_field(app, what, name, member, skip, options):
    """A named tuple's fields are described in its docstring, and not one by one."""
    return skip or (getattr(member, "__doc__", None) or "").startswith("Alias for field")


def setup(app):
    app.connect("autodoc-skip-member", is_bare_field)
