"""torch's sparse tensors, on the device under test."""

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import assert_accurate, assert_close, signed, slack


@pytest.mark.parametrize("shape", [(900, 400), (400, 900)])
@pytest.mark.parametrize("solver", ["full", "krylov"])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_a_sparse_tensor_is_its_dense_matrix(lib, request, dtype, shape, solver, layout):
    if lib.module.__name__ != "torch" or request.config.getoption("--stand-in"):
        pytest.skip("it takes torch on a real device")
    X = np.maximum(datasets.spread(*shape, 0.9 ** np.arange(40)) - 0.15, 0)
    X[:, 3] = 1e3 + datasets.noise(shape[0])
    X, weights = X.astype(dtype), np.arange(shape[0]) % 3
    given = lib.array(X).to_sparse(layout=getattr(lib.module, f"sparse_{layout}"))
    pca = PCA(20, svd_solver=solver)
    scores = lib.host(pca.fit_transform(given, sample_weight=weights))
    svd = assert_accurate(pca, X, weights, lib=lib)
    expected = (X - svd.mean) @ signed(svd.axes[:3]).T
    assert_close(scores[:, :3], expected, atol=100 * slack(dtype))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("form", ["csr", "csc", "whole rows"])
def test_repeated_indices_and_stored_rows(lib, request, form):
    if lib.module.__name__ != "torch" or request.config.getoption("--stand-in"):
        pytest.skip("it takes torch on a real device")
    words = np.random.default_rng(0).zipf(1.5, (200, 12)) % 30
    X = np.stack([np.bincount(row, minlength=30) for row in words]).astype(np.float32)
    parts = [lib.array(x) for x in (12 * np.arange(201), words.ravel(), np.ones(2400, "f4"))]
    if form == "csr":
        given = lib.module.sparse_csr_tensor(*parts, X.shape, check_invariants=False)
    elif form == "csc":
        X = X.T
        given = lib.module.sparse_csc_tensor(*parts, X.shape, check_invariants=False)
    else:
        X[::3] = 0
        given = lib.array(X).to_sparse(1)
    assert_accurate(PCA(3, scale=True).fit(given), X, lib=lib)
