import os

import pytest

os.environ["MPLBACKEND"] = "agg"
pytest.register_assert_rewrite("conformance.oracle")

# These need CuPy and its emulator, and run when the folder is named.
collect_ignore = ["emulated_cupy"]
