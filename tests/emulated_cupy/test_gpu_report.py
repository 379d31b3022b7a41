"""CuPy's parts of the GPU report."""

import pytest

from ..processes import rehearsed


@pytest.mark.slow
def test_the_parts_on_cupy(tmp_path):
    names = ["cupy", "cupy-times", "cupy-sparse", "cupy-orders"]
    report = rehearsed(tmp_path, names, "test_truncate_equals and None")
    assert "2 passed" in report
    assert "sparse, 5,000×48" in report
    assert "eigh, float64" in report
