project = "anypca"
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch"]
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
