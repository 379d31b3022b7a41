"""The two kinds of card, and TF32."""

import cupy as cp
import numpy as np
import pytest
from cupy._core._routines_linalg import COMPUTE_TYPE_TF32

from anypca import PCA
from conformance import datasets
from conformance.library import Library
from conformance.oracle import assert_accurate, assert_close

from . import routines


@pytest.fixture(params=[False, True], ids=["", "tf32"])
def tf32(request):
    before = cp._core.get_compute_type(np.float32)
    if request.param:
        cp._core.set_compute_type(np.float32, COMPUTE_TYPE_TF32)
    yield
    cp._core.set_compute_type(np.float32, before)


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("device", ["0", "1"])
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_activations_on_both_kinds_of_card(monkeypatch, device, how):
    operations, multiply = {"float32": 0, "float64": 0}, routines._multiply

    def counting(dtype, transposed, sizes, *rest):
        operations[np.dtype(dtype).name] += np.prod(sizes)
        multiply(dtype, transposed, sizes, *rest)

    monkeypatch.setattr(routines, "_multiply", counting)
    lib, X = Library("cupy", device), datasets.like_activations(4096, 96)
    pca = getattr(PCA(), how)(lib.array(X))
    assert pca.n_components_ == 96  # A stream multiplies its buffer when it is first asked.
    share = operations["float64"] / sum(operations.values())
    assert share == 1 if device == "1" else share < 0.1
    svd = assert_accurate(pca, X, lib=lib)
    expected = svd.standardised @ lib.host(pca.components_).astype(float).T
    scores = lib.host(pca.transform(lib.array(X)))
    assert_close(scores, expected, atol=1e-5 * svd.variances[0] ** 0.5)
