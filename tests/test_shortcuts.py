"""The quick routes, on the data that could fool each of them."""

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import sparse

from anypca import PCA
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close, bounds_for

from .benchmarks import data
from .counting import allocating_less_than, counting_source


def as_tensor(X):
    parts = map(torch.tensor, (X.indptr, X.indices, X.data))
    return torch.sparse_csr_tensor(*parts, X.shape, check_invariants=False)


def with_variances(variances, dtype):
    """Each row holds one value, so that these are its variances exactly."""
    heights = np.sqrt(variances * (len(variances) - 0.5))
    matrix = sparse.kron(sparse.diags_array(heights), [[1], [-1]])
    return sparse.csr_array(matrix, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spread", [0, 1e-9, 1e-5, 1e-3])
def test_a_variance_that_is_repeated_more_often_than_the_block_is_wide(dtype, spread):
    variances = np.r_[np.linspace(1.1 + spread, 1.1, 40), np.arange(1, 3000) ** -0.1]
    pca = PCA(50, svd_solver="krylov").fit(with_variances(variances, dtype))
    assert pca.solver_ == "krylov"
    tolerance = 2 * bounds_for(dtype).deviation[0]
    assert_close(pca.explained_variance_, variances[:50], rtol=tolerance)


@pytest.mark.parametrize("put", [lambda X: X, as_tensor], ids=["scipy", "torch"])
@pytest.mark.parametrize("shape", [(3000, 700), (700, 3000)])
@pytest.mark.parametrize("scale", [False, True])
def test_log_counts_with_a_narrow_block(put, shape, scale):
    X, weights = data.log_counts(*shape, 0.08), np.arange(shape[0]) % 3
    pca = PCA(30, scale=scale, svd_solver="krylov")
    scores = pca.fit_transform(put(X), sample_weight=weights)
    assert type(scores) is type(pca.components_) is not sparse.csr_array
    assert pca.solver_ == "krylov"
    assert_accurate(pca.to(np), X.toarray(), weights)


def test_long_float32_sums_of_one_value_are_checked():
    """Each column adds up 100,000 equal terms, which float32 gets 0.1% wrong."""
    counts = np.r_[100_000 - 9000 * np.arange(8), np.ones(24_992, int)]
    columns = np.arange(25_000).repeat(counts)
    X = sparse.csr_array((np.full(len(columns), 0.1, "f4"), columns, np.arange(len(columns) + 1)))
    shares = counts[:500] / len(columns)  # The others move the result by 1e-10.
    covariance = (np.diag(shares) - np.outer(shares, shares)) * float(np.float32(0.1)) ** 2
    expected = np.linalg.eigvalsh(covariance)[:-4:-1] * (1 + 1 / (len(columns) - 1))
    found = PCA(3, svd_solver="krylov").fit(X)
    assert_close(found.explained_variance_, expected, rtol=5e-5)


def test_a_tall_sparse_dask_array_forms_no_square_matrix():
    variances = 1 / np.arange(1.0, 10_001)
    X = sparse.csr_matrix(with_variances(variances, float))
    with allocating_less_than(8 * 10_000**2 / 10):
        pca = PCA(3).fit(da.from_array(X, (5000, -1), asarray=False))
    assert_close(pca.explained_variance_, variances[:3], rtol=2e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spread", [0, 1e-9, 1e-5, 1e-3])
@pytest.mark.parametrize(("copies", "k"), [(9, 10), (20, 25), (40, 50)])
@pytest.mark.parametrize("tol", [0, 0.05])
def test_a_repeated_variance_of_dense_data(dtype, spread, copies, k, tol):
    variances = np.r_[np.linspace(1 + spread, 1, copies), 0.8 / np.arange(1, 400)]
    X = datasets.exact(900, 800, np.sqrt(variances)).astype(dtype)
    pca = PCA(k, svd_solver="krylov", tol=tol).fit(X)
    assert pca.solver_ == "krylov"
    assert_close(
        pca.explained_variance_, variances[:k], rtol=tol or 2 * bounds_for(dtype).deviation[0]
    )


@pytest.mark.parametrize("missed", [0.45, 0.505, 0.9, 30, 1e8])
@pytest.mark.parametrize("k", [2, 0.5])
def test_a_strong_direction_that_the_sample_misses(missed, k):
    """The sample guides only the plan. The second variance is about 0.5."""
    X = datasets.spread(2000, 800, np.arange(1, 300) ** -0.5)
    X[[1, 2]] += np.outer([1, -1], datasets.rotation(800, 1, 9)) * np.sqrt(missed * 1999 / 2)
    assert_accurate(PCA(k).fit(X := X.astype(np.float32)), X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(3000, 500), (700, 1500)])
@pytest.mark.parametrize("option", ["scale", "weights", "uncentred", "tiny units"])
def test_krylov_counts_the_components_of_a_share(dtype, shape, option):
    X = data.generate(shape[0] + 10_000, shape[1], "float64", 1.8) - 4.99
    X, new = np.split((X * (1e-30 if option == "tiny units" else 1)).astype(dtype), shape[:1])
    weights = np.arange(len(X)) % 3 + 1 if option == "weights" else None
    pca = PCA(0.9, scale=option == "scale", center=option != "uncentred")
    assert_accurate(pca.fit(X, sample_weight=weights), X, weights)
    assert pca.solver_ == "krylov"
    assert_close(pca.outliers(new, 0.02).mean(), 0.02, rtol=0.4)


@pytest.mark.parametrize("power", [0.5, 1.5, 2, 3])
def test_a_search_on_the_matrix_holds_on_steep_spectra(power):
    X = data.generate(8000, 800, power=power)
    pca = PCA(100, svd_solver="krylov").fit(X)
    assert_accurate(pca, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(4000, 200), (200, 4000), (450, 470)])
@pytest.mark.parametrize("kind", ["gaussian", "copies", "few values", "nulls"])
def test_small_variances_that_are_refined_on_the_matrix(dtype, shape, kind):
    X = data.generate(*shape, "float64", 3.3) - 5
    if kind == "copies":
        X = X[:, np.arange(shape[1]) // 20 * 20] + 1e-4 * X * (np.arange(shape[1]) % 2)
    elif kind == "few values":
        X = np.round(X * 2e3)
    elif kind == "nulls":
        X[:, :3], X[:3] = X[:, 3:6] + X[:, 6:9], X[3:6]
    assert_accurate(PCA().fit(X := X.astype(dtype)), X)


def test_a_steep_float64_spectrum_takes_one_pass():
    source = counting_source(X := data.generate(12_000, 300, "float64", 3))
    assert_accurate(PCA(58, svd_solver="full").fit(source), X)
    assert len(source.floats) == 1


def weak_directions():
    deviations = np.r_[np.arange(1, 293) ** -0.3, np.geomspace(1e-2, 1e-5, 8)]
    return datasets.spread(6000, 300, deviations, mean=2).astype(np.float32)


@pytest.mark.parametrize(
    ("make", "nulls"), [(lambda: data.layer_norm(6000, 300), 1), (weak_directions, 0)]
)
def test_a_few_weak_directions_take_only_a_thin_second_pass(make, nulls):
    source, results = counting_source(X := make()), []
    fold = source.fold
    source.fold = lambda kernel, merge, hint: results.append(hint) or fold(kernel, merge, hint)
    pca = PCA().fit(source)
    assert_accurate(pca, X)
    assert np.count_nonzero(pca.explained_variance_ == 0) == nulls
    assert [hint.dtype for hint in results] == [np.float32, np.float32]
    assert results[1].result_size < 300**2 / 5


def test_a_variance_near_the_rounding_of_float32_scores_takes_float64():
    deviations = np.r_[np.arange(1, 300) ** -0.3, 1e-6]
    X = datasets.spread(6000, 300, deviations).astype(np.float32)
    pca = PCA().fit(source := counting_source(X))
    assert source.floats == [np.float32, np.float32, np.float64]
    assert_close(pca.explained_variance_[-1], SVD(X).variances[-1], rtol=2e-3)


@pytest.mark.parametrize("shape", [(4000, 300), (400, 3000)])
@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_rows_of_weight_zero_reach_no_product(monkeypatch, shape, solver):
    from anypca._solve.source import Block

    X, mask = datasets.decaying(*shape), np.arange(shape[0]) % 4 == 1
    X[~mask], dense = np.nan, Block.dense

    def watched(block, dtype):
        assert np.isfinite(block.values).all()
        return dense(block, dtype)

    monkeypatch.setattr(Block, "dense", watched)
    assert_accurate(PCA(3, svd_solver=solver).fit(X, sample_weight=mask), X[mask])


def test_large_matrices_of_a_stack_each_take_their_own_route():
    X = np.stack([datasets.decaying(700, 900), datasets.noise(700, 900)]).astype("f4")
    pca = PCA(4, batched=True).fit(X)
    for index, matrix in enumerate(X):
        assert_close(pca.explained_variance_[index], SVD(matrix).variances[:4], rtol=1e-4)
        assert np.array_equal(pca.outliers(X, 0.5)[index], PCA(4).fit(matrix).outliers(matrix, 0.5))


@pytest.mark.parametrize("total", [False, True])
def test_a_very_steep_spectrum_splits_off_enough_directions_for_one_pass(total):
    X = data.generate(6000, 500, power=3)
    X[:, -1] = X[:, :3].sum(axis=1) if total else X[:, -1]
    pca = PCA().fit(source := counting_source(X))
    assert_accurate(pca, X)
    assert np.count_nonzero(pca.explained_variance_ == 0) == total
    assert source.floats[0] == np.float32
    assert total or len(source.floats) == 1


def test_counts_that_are_nearly_dense_form_no_matrix():
    X = data.log_counts(20_000, 1500, 0.08)
    with allocating_less_than(3 * X.data.nbytes):
        PCA(20).fit(X)
