"""Many null components at once, on which a GPU's `eigh` loses orthogonality."""

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, signed, slack

pytestmark = pytest.mark.arithmetic


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("d", "live"), [pytest.param(300, 44, marks=pytest.mark.main_path), (128, 7)]
)
def test_columns_of_zeros_give_orthonormal_components(lib, dtype, how, d, live):
    X = np.zeros((400, d), dtype)
    X[:, np.random.default_rng(0).permutation(d)[:live]] = datasets.decaying(400, live)
    pca = getattr(PCA(), how)(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    assert np.count_nonzero(lib.host(pca.explained_variance_)) == live
    new = datasets.noise(5, d).astype(dtype)
    rebuilt = pca.inverse_transform(pca.transform(lib.array(new)))
    assert_close(lib.host(rebuilt), new, atol=slack(dtype))


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_low_rank_with_graded_columns(lib, dtype, how):
    X = (datasets.planted(400, 60, 3, 0) * np.geomspace(1, 1e-8, 60)).astype(dtype)
    assert_accurate(getattr(PCA(), how)(lib.array(X)), X, lib=lib)


def test_a_stack_with_columns_of_zeros(lib, dtype):
    stack = (datasets.noise(3, 60, 8) * (np.arange(8) < 3)).astype(dtype)
    V = lib.host(PCA(batched=True).fit(lib.array(stack)).components_)
    assert_close(V @ V.mT, np.broadcast_to(np.eye(8), V.shape), atol=slack(dtype) / 100)


def with_a_clock(others, spacings):
    """Put a float32 time that spans so many floats before some columns that drift with it."""
    drift = np.linspace(0, 1, len(others))[:, None]
    return np.c_[1.7e9 + 128 * spacings * drift, others + 0.05 * drift].astype(np.float32)


@pytest.mark.arithmetic
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("n", "d", "k"), [(1000, 1, 2), (1000, 4, 2), (40, 60, 3), (600, 400, 3)])
def test_a_column_that_counts_as_constant_changes_nothing_else(lib, how, scale, n, d, k):
    rows = with_a_clock(datasets.planted(n, d, min(d, 3), 0.3) / 100, 1.2)
    assert len(np.unique(rows[:, 0])) == 2
    X, solver = lib.array(rows), "krylov" if d == 400 else "auto"
    pca = getattr(PCA(k, scale=scale, svd_solver=solver), how)(X)
    svd, live = SVD(rows[:, 1:], scale=scale), min(k, d)
    expected = np.r_[svd.variances[:live], np.zeros(k - live)]
    assert_close(lib.host(pca.explained_variance_), expected, rtol=2e-4)
    assert_close(lib.host(pca.explained_variance_ratio_), expected / svd.variances.sum(), rtol=4e-4)
    scores = svd.standardised @ signed(svd.axes[:live]).T
    assert_close(lib.host(pca.transform(X))[:, :live], scores, atol=2e-3 * abs(scores).max())
    q = np.sum(svd.standardised**2, axis=1) - np.sum(scores**2, axis=1)
    assert_close(lib.host(pca.q_residuals(X)), q, atol=1e-3 * svd.variances.sum())
    assert np.isfinite(lib.host(pca.score_samples(X))).all()
    assert lib.host(pca.outliers(X)).mean() < 0.1


def test_rows_with_holes_beside_a_column_that_counts_as_constant(lib):
    rows = with_a_clock(datasets.planted(500, 6, 2, 0.3) / 100, 1.2)
    X = lib.array(np.c_[rows[:, :1], datasets.with_holes(rows[:, 1:], 0.05)], np.float32)
    pca = PCA(2, missing="impute").fit(X)
    assert_close(lib.host(pca.explained_variance_), SVD(rows[:, 1:]).variances[:2], rtol=0.05)
    assert lib.host(pca.outliers(X)).mean() < 0.05


@pytest.mark.arithmetic
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("n", "d", "gains"),
    [
        (1000, 384, [1e-33, 1e-33, 1e-7]),
        (1000, 384, [1e-20, 1e-12, 1e-7, 1e-4]),
        (200, 30, [1e-33, 1e-33, 1e-7]),
        (600, 300, [0, 1e-15, 1e-6, 2e-6]),
    ],
)
def test_whitened_scores_have_variance_1_or_0_and_no_correlation(lib, dtype, how, n, d, gains):
    for seed in range(3):
        rows = datasets.noise(n, d, seed=seed)
        rows -= rows.mean(axis=1, keepdims=True)
        rows[:, np.arange(len(gains)) * (1 + 3 * seed)] *= gains
        X = lib.array(rows, dtype)
        scores = lib.host(getattr(PCA(whiten=True), how)(X).transform(X)).astype(float)
        values = np.linalg.eigvalsh(np.cov(scores.T))
        assert np.minimum(abs(values), abs(values - 1)).max() < 0.02
