"""Sparse matrices, on each backend that has them: scipy's, torch's and CuPy's."""

from importlib import import_module

import numpy as np
import pytest
from scipy import sparse

from anypca import PCA, analysis

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate, signed, slack

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (invariant|CS. tensor)")
LAYOUTS = [pytest.param("csr", marks=pytest.mark.main_path), "csc", "coo"]


@pytest.fixture
def put(lib):
    """Build the library's matrix from the arrays of a scipy matrix, just as they are."""
    if (name := lib.module.__name__) not in ("numpy", "torch", "cupy"):
        pytest.skip("the library has no sparse matrices")

    def build(X, layout="csr"):
        X = X if sparse.issparse(X) else sparse.coo_array(X).asformat(layout)
        places = X.coords if X.format == "coo" else (X.indices, X.indptr)
        values, *places = map(lib.array, (X.data, *places))
        if name == "torch":
            places = [lib.module.stack(places).long()] if X.format == "coo" else places[::-1]
            kind = getattr(lib.module, f"sparse_{X.format}_tensor")
            return kind(*places, values, X.shape, device=lib.device, check_invariants=False)
        module = import_module("cupyx.scipy.sparse") if name == "cupy" else sparse
        parts = (values, tuple(places)) if X.format == "coo" else (values, *places)
        with lib.current():
            return getattr(module, f"{X.format}_matrix")(parts, shape=X.shape)

    return build


def counts(n, d, dtype):
    """It has a full column far from 0, and an empty row and column."""
    X = np.maximum(datasets.spread(n, d, 0.9 ** np.arange(min(40, d))) - 0.15, 0)
    X[:, 3] = 1e3 + datasets.noise(n)
    X[:, -1], X[-1, 4:] = 0, 0
    return X.astype(dtype)


@pytest.mark.parametrize("shape", [(900, 400), (400, 900)])
@pytest.mark.parametrize("solver", ["full", "krylov"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_sparse_matrix_is_its_dense_copy(lib, put, dtype, shape, solver, layout):
    X, weights = counts(*shape, dtype), np.arange(shape[0]) % 3
    pca = PCA(20, svd_solver=solver)
    scores = lib.host(pca.fit_transform(put(X, layout), sample_weight=weights))
    svd = assert_accurate(pca, X, weights, lib=lib)
    expected = (X - svd.mean) @ signed(svd.axes[:3]).T
    assert_close(scores[:, :3], expected, atol=100 * slack(dtype))


@pytest.mark.parametrize("shape", [(20_002, 20_001), (20_001, 20_002)])
@pytest.mark.parametrize("scale", [False, True])
def test_a_search_on_rows_too_many_for_any_matrix(lib, put, dtype, shape, scale):
    X = np.pad(counts(300, 40, dtype), [(0, shape[0] - 300), (0, 0)])
    X[:, 3] = 1e3 + datasets.noise(shape[0])
    (given := sparse.csr_array(X)).resize(shape)
    pca, svd = PCA(3, scale=scale).fit(put(given)), SVD(X, scale=scale)
    assert_close(lib.host(pca.explained_variance_), svd.variances[:3], rtol=slack(dtype))
    assert_close(lib.host(pca.components_)[:, :40], signed(svd.axes[:3]), atol=100 * slack(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unsorted_and_repeated_indices_add_up(lib, put, layout):
    words, ones = np.random.default_rng(0).zipf(1.5, (200, 12)) % 30, np.ones(2400, np.float32)
    given = sparse.csr_array((ones, words.ravel(), 12 * np.arange(201)), (200, 30))
    given = {"csr": given, "csc": given.T, "coo": given.tocoo().T}[layout]
    X, matrix = given.toarray(), put(given)
    pca = PCA(3, scale=True).fit(matrix)
    svd = assert_accurate(pca, X, lib=lib)
    expected = svd.standardised @ signed(svd.axes[:3]).T
    assert_close(lib.host(pca.transform(matrix)), expected, atol=1e-3)
    assert getattr(matrix, "nnz", 2400) == 2400, "the input was changed"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_stream_with_batches_that_store_nothing(lib, put, dtype, layout, weighted):
    X, edges = counts(300, 40, dtype), [10, 11, 11, 100, 120, 200]
    X[:10] = X[100:120] = 0
    weights, pca = np.arange(300) % 3 if weighted else np.ones(300), PCA(5, scale=True)
    for i, (rows, own) in enumerate(zip(np.split(X, edges), np.split(weights, edges), strict=True)):
        pca.partial_fit(put(rows, layout), sample_weight=own if weighted else None)
        assert i not in (0, 3, 4) or pca.n_features_in_ == len(lib.host(pca.mean_))
    assert_one_read_accurate(pca, X, weights, lib=lib)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_matrix_that_stores_nothing(lib, put, layout):
    blank, X = put(np.zeros((20, 40), np.float32), layout), counts(50, 40, np.float32)
    assert not lib.host(PCA(2).fit(blank).explained_variance_).any()
    svd, scores = SVD(X), lib.host(PCA(2).fit(lib.array(X)).transform(blank))
    assert_close(scores, np.tile(-svd.mean @ signed(svd.axes[:2]).T, (20, 1)), rtol=1e-3)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("scale", [False, True])
def test_the_statistics_are_those_of_the_dense_copy(lib, put, dtype, layout, scale):
    X = counts(400, 60, dtype)
    pca = PCA(5, scale=scale, feature_weight=np.arange(60) % 9).fit(put(X, layout))
    scores = 1e3 * lib.host(pca.transform(lib.array(X[:3])))
    inside = np.nan_to_num(lib.host(pca.inverse_transform(lib.array(scores))))
    X = np.r_[X, inside + 1e-3 * X[3:6]]  # The Q of these cancels.
    methods = [pca.hotelling_t2, pca.q_residuals, pca.score_samples, pca.outliers]
    for method in [*methods, lambda x: analysis.monitor(pca, x).q]:
        found, expected = (1.0 * lib.host(method(x)) for x in (put(X, layout), lib.array(X)))
        assert_close(found, expected, rtol=100 * slack(dtype))


@pytest.mark.parametrize("kind", [bool, np.int32])
def test_counts_and_flags(lib, put, widest, kind):
    if kind is not bool and lib.module.__name__ == "cupy":
        pytest.skip("CuPy has no sparse integers")
    X = np.random.default_rng(0).poisson(0.2, (300, 40)).astype(kind)
    assert_accurate(PCA(5).fit(put(X)), X.astype(widest), lib=lib)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
def test_extreme_units(lib, put, dtype, unit, solver):
    X = counts(100, 40, dtype) * dtype(unit if dtype == np.float32 else unit**7)
    assert_accurate(PCA(5, svd_solver=solver).fit(put(X)), X, lib=lib)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_names_its_column(lib, put, layout):
    X = counts(300, 40, np.float32)
    pca, X[17, 21] = PCA(5).partial_fit(put(X, layout)), np.nan
    for call in (pca.fit, pca.partial_fit, pca.transform, pca.score_samples):
        with pytest.raises(ValueError, match="NaN or infinity in column 21"):
            call(put(X, layout))
    assert pca.n_samples_ == 300


def test_one_matrix_is_no_iterable_of_batches(put):
    with pytest.raises(TypeError, match="one table"):
        PCA().fit_batches(put(counts(20, 40, np.float32)))


def test_a_tensor_that_stores_whole_rows(lib):
    if lib.module.__name__ != "torch":
        pytest.skip("only torch has them")
    X = counts(200, 30, np.float32) * (np.arange(200) % 3 > 0)[:, None]
    assert_accurate(PCA(3, scale=True).fit(lib.array(X).to_sparse(1)), X, lib=lib)
