"""The Krylov route on the spectra that are hard for subspace iteration.

A stack takes that search on every backend, and a single matrix takes it on a GPU and in JAX.
"""

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate, bounds_for

SHAPE, K = (400, 300), 5


def with_live_columns(count):
    return datasets.decaying(*SHAPE) * (np.arange(SHAPE[1]) % (SHAPE[1] // count) == 0)


def cluster(*leading, width=80):
    """Equal variances beyond any block, after these deviations and before a decay."""
    return datasets.exact(*SHAPE, np.r_[leading, np.ones(width), 0.7 * 0.97 ** np.arange(150)])


# A search must finish these by itself.
SEARCHABLE = {
    "decaying": lambda: datasets.decaying(*SHAPE),
    "steep": lambda: datasets.spread(*SHAPE, 1 / np.arange(1, 301), mean=5),
    "rank below the block": lambda: datasets.spread(*SHAPE, 0.8 ** np.arange(12), mean=1),
    "fewer live columns than the block": lambda: with_live_columns(10),
    "ties among the kept": lambda: datasets.exact(*SHAPE, np.r_[2, 2, 2, 2, 2, np.full(200, 0.5)]),
    "a cluster after the kept": lambda: cluster(4, 3.5, 3, 2.5, 2),
}
# On these it may hand over to `eigh`.
HARD = {
    "noise": lambda: datasets.noise(*SHAPE),
    "a cluster across k": lambda: cluster(3, 2),
    "a value just above a cluster": lambda: cluster(1.0003),
    "all equal but one": lambda: datasets.exact(*SHAPE, np.r_[1.0003, np.ones(299)]),
    "rank k": lambda: datasets.spread(*SHAPE, 0.8 ** np.arange(K), mean=1),
    "rank below k": lambda: datasets.spread(*SHAPE, [2, 1], mean=1),
    "a faint tail": lambda: datasets.planted(*SHAPE, K, 1e-5),
    "loud columns": lambda: datasets.decaying(*SHAPE) * np.r_[1e6, 1e3, np.ones(298)],
    "constant": lambda: np.zeros(SHAPE),
}


def assert_members_accurate(lib, pca, stack):
    bounds = bounds_for(stack.dtype, lib.has_float64)
    (relative, absolute), k = bounds.deviation, pca.n_components_
    fields = (pca.explained_variance_, pca.noise_variance_, pca.components_)
    for X, variances, noise, V in zip(stack, *map(lib.host, fields), strict=True):
        svd, V = SVD(X), V.astype(float)
        expected = np.sqrt(np.r_[svd.variances[:k], svd.variances[k:].sum() / (X.shape[1] - k)])
        rounding = 4 * np.finfo(X.dtype).eps * np.linalg.norm(abs(X).max(axis=0))
        found = np.sqrt(np.r_[variances, noise])
        assert np.all(
            abs(found - expected)
            <= relative * expected + absolute * expected[0] + rounding * (found == 0)
        )
        residuals = V @ svd.A.T @ svd.A * svd.unit**2 - variances[:, None] * V
        allowed = bounds.residual[0] * variances + bounds.residual[1] * expected[0] ** 2
        assert np.all(np.linalg.norm(residuals, axis=1) <= allowed + rounding**2 * (variances == 0))
        assert_close(V @ V.T, np.eye(k), atol=bounds.orthogonality)


@pytest.mark.arithmetic
@pytest.mark.parametrize("wide", [False, True], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", SEARCHABLE | HARD)
def test_a_matrix_and_a_stack(lib, dtype, kind, wide):
    X = (SEARCHABLE | HARD)[kind]().astype(dtype)
    X = np.c_[X, X] if wide else X
    alone = PCA(K, svd_solver="krylov").fit(lib.array(X))
    assert_accurate(alone, X, lib=lib)
    stack = np.stack([X, datasets.decaying(*X.shape, seed=3).astype(dtype)])
    together = PCA(K, svd_solver="krylov", batched=True).fit(lib.array(stack))
    assert_members_accurate(lib, together, stack)
    assert kind in HARD or alone.solver_ == together.solver_ == "krylov"


@pytest.mark.parametrize("kind", SEARCHABLE | HARD)
def test_a_stream(lib, widest, kind):
    X = (SEARCHABLE | HARD)[kind]().astype(widest)
    pca = PCA(K, svd_solver="krylov").fit_batches(map(lib.array, np.split(X, 2)))
    assert_one_read_accurate(pca, X, lib=lib)
    assert kind in HARD or pca.solver_ == "krylov"


@pytest.mark.main_path
def test_rows_like_activations(lib, dtype):
    stack = np.stack([datasets.like_activations(*SHAPE, seed) for seed in (0, 5)]).astype(dtype)
    alone = PCA(K, svd_solver="krylov").fit(lib.array(stack[0]))
    assert_accurate(alone, stack[0], lib=lib)
    together = PCA(K, svd_solver="krylov", batched=True).fit(lib.array(stack))
    assert_members_accurate(lib, together, stack)
    assert alone.solver_ == "krylov"
    # Float32 alone leaves the second one's fifth variance in doubt, which `eigh` must then refine.
    assert together.solver_ == "krylov" or not lib.has_float64


@pytest.mark.parametrize("power", [0.25, 0.5, 1.0])
def test_the_outlier_tests_keep_their_level(lib, power):
    rows = datasets.spread(12_000, 150, np.arange(1, 151) ** -power).astype(np.float32)
    pca = PCA(K, svd_solver="krylov", batched=True).fit(lib.array(rows[None, :2000]))
    assert pca.solver_ == "krylov"
    assert_close(lib.host(pca.outliers(lib.array(rows[None, 2000:]), 0.05)).mean(), 0.05, rtol=0.2)
