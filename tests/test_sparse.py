"""scipy.sparse."""

import numpy as np
import pytest
from scipy import sparse

from anypca import PCA, analysis
from anypca._sources.sparse import SparseBlock
from conformance.oracle import assert_accurate, assert_close, assert_one_read_accurate, slack

from .counting import allocating_less_than


def sample(n, d, dtype=np.float64, density=0.05):
    rng = np.random.default_rng(0)
    X = rng.random((n, d)) * (rng.random((n, d)) < density) * np.geomspace(30, 1, d)
    X[:, 3] = (1.7e9 if dtype == np.float64 else 1e4) + 3 * rng.normal(size=n)
    X[:, 4], X[:, 5] = 0, 0.1
    return X.astype(dtype)


@pytest.mark.parametrize("shape", [(900, 200), (200, 900)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("k", "solver"), [(None, "auto"), (0.9, "auto"), (3, "arpack")])
@pytest.mark.parametrize("scale", [False, True])
def test_sparse_meets_the_accuracy(shape, dtype, k, solver, scale):
    X = sample(*shape, dtype)
    pca = PCA(k, scale=scale, svd_solver=solver)
    scores = pca.fit_transform(sparse.csr_array(X))
    assert_accurate(pca, X)
    assert (type(scores), scores.dtype) == (np.ndarray, dtype)
    assert_close(scores, pca.transform(X), atol=1e-4 if dtype == np.float32 else 1e-11)


@pytest.mark.parametrize("shape", [(900, 200), (200, 900), (200, 200)])
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("density", [0.05, 0.4])
def test_a_column_that_is_full_only_by_weight(shape, center, density):
    X, weights = sample(*shape, density=density), np.zeros(shape[0])
    weights[::3], X[1::3], X[2::3, 3] = 2.5, np.nan, 0
    pca = PCA(5, center=center).fit(sparse.csc_array(X), sample_weight=weights)
    assert_accurate(pca, X, weights)


@pytest.mark.parametrize(
    "kind", [sparse.csr_matrix, sparse.csc_matrix, sparse.coo_array, sparse.lil_array]
)
def test_formats_and_integer_counts(kind):
    X = np.random.default_rng(0).poisson(0.2, (300, 40))
    pca = PCA(5).fit(kind(X))
    assert_accurate(pca, X.astype(float))
    assert_close(pca.score_samples(kind(X)), pca.score_samples(X), rtol=1e-12)


def test_duplicate_entries_add_up_and_the_input_is_left_alone():
    X = sparse.csr_array(([1.0, 2, 5, 4], [1, 1, 0, 0], [0, 3, 4, 4]), shape=(3, 2))
    assert_accurate(PCA().fit(X), np.array([[5.0, 3], [4, 0], [0, 0]]))
    assert list(X.data) == [1, 2, 5, 4]


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_extreme_units(unit):
    X = sample(300, 40) * unit
    assert_accurate(PCA(5).fit(sparse.csr_array(X)), X)


def test_sparse_batches_down_to_one_row():
    X = sample(300, 40)
    batches = [sparse.csr_array(part) for part in np.split(X, [1, 2, 2, 100])]
    assert_one_read_accurate(PCA(5).fit_batches(batches), X)


def test_nan_names_its_column():
    X = sample(300, 40)
    pca, X[17, 21] = PCA(5).fit(X), np.nan
    for call in (pca.fit, pca.transform):
        with pytest.raises(ValueError, match="column 21"):
            call(sparse.csr_array(X))


@pytest.mark.parametrize("shape", [(150_000, 100_000), (100_000, 150_000)])
def test_a_matrix_that_could_never_be_dense(shape):
    """Each row holds one cell, so the variances are known in closed form."""
    n, pairs = shape[0], shape[0] // 2
    heights = 1 / np.arange(1, pairs + 1) ** 0.5
    where = (np.arange(n), np.arange(n) // 2)
    X = sparse.coo_array((np.repeat(heights, 2) * np.tile([1, -1], pairs), where), shape)
    pca = PCA(4)
    scores = pca.fit_transform(X)
    assert pca.solver_ == "krylov"
    assert_close(pca.explained_variance_, 2 * heights[:4] ** 2 / (n - 1), rtol=2e-9)
    assert_close(scores[:8:2], np.diag(heights[:4]), atol=1e-8)


def test_a_subnormal_scale():
    X = sample(300, 40)
    X[:, 7] *= 1e-315
    pca = PCA(5, scale=True).fit(X)
    assert_close(pca.transform(sparse.csr_array(X)), pca.transform(X), atol=1e-6)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_statistics_of_sparse_rows_are_those_of_the_dense_ones(scale, dtype):
    X = sample(400, 60)
    X[:, 7] = 1e4 + np.arange(400) % 7
    X = X.astype(dtype)
    pca = PCA(5, scale=scale, feature_weight=np.arange(60) % 9).fit(X)
    inside = np.nan_to_num(pca.inverse_transform(1e3 * pca.transform(X[:3])))
    X = np.r_[X, inside + 1e-3 * X[3:6]]  # The Q of these cancels.
    for method in (pca.hotelling_t2, pca.q_residuals, pca.score_samples, pca.outliers):
        assert_close(1.0 * method(sparse.csr_array(X)), 1.0 * method(X), rtol=100 * slack(dtype))
    assert_close(analysis.monitor(pca, sparse.csc_array(X)).q, pca.q_residuals(X), rtol=1e-4)


def test_statistics_and_batches_stay_sparse():
    X = sparse.random_array(
        (20_000, 1_000_000), density=5e-6, format="csr", random_state=np.random.default_rng(0)
    )
    pca = PCA(2, tol=0.3).fit(X[:200])
    with allocating_less_than(2e8):  # It would take minutes to make each row dense.
        assert np.isfinite(
            [pca.score(X), pca.hotelling_t2(X).max(), pca.q_residuals(X).max()]
        ).all()
    X, stream = sparse.csr_array(sample(6000, 300, density=0.01)), PCA(3)
    with allocating_less_than(8 * 6000 * 300 / 4):
        for start in range(0, 6000, 100):
            batch = X[start : start + 100].tocsc() if start % 300 else X[start : start + 100]
            stream.partial_fit(batch)
            batch.data[:] = np.nan
    assert_one_read_accurate(stream, X.toarray())


def test_equal_weights_do_not_make_the_rows_of_a_singular_fit_dense(monkeypatch):
    X, made_dense = np.pad(sample(3, 200)[np.arange(4000) % 3], [(0, 0), (0, 5000)]), []
    dense = SparseBlock.dense
    monkeypatch.setattr(SparseBlock, "dense", lambda *x: made_dense.append(y := dense(*x)) or y)
    pca = PCA(5).fit(sparse.csr_array(X), sample_weight=0.1 * (np.arange(4000) % 2))
    assert (np.count_nonzero(pca.explained_variance_), pca.noise_variance_) == (2, 0)
    assert sum(map(len, made_dense)) < 100
