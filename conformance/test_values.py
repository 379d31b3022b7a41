"""Values on ordinary data, for every option and route."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, assert_route, signed, slack

# The larger two are past the size below which a fit goes straight to float64.
SHAPES = {"small": (60, 8), "tall": (1500, 100), "wide": (100, 1500)}
SOLVERS = ["auto", "covariance_eigh", "gram_eigh", "krylov"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("k", [None, 0, 3])
def test_fit_matches_the_svd(lib, dtype, shape, k):
    X = datasets.decaying(*SHAPES[shape]).astype(dtype)
    pca = PCA(k).fit(lib.array(X))
    assert pca.n_components_ == (min(X.shape) if k is None else k)
    assert (pca.n_samples_, pca.n_features_in_) == X.shape
    assert_accurate(pca, X, lib=lib)


@pytest.mark.parametrize("shape", ["tall", "wide"])
@pytest.mark.parametrize("solver", ["auto", "krylov"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("center", "scale"), [(True, False), (True, True), (False, False), (False, True)]
)
def test_options_match_the_svd(lib, dtype, shape, solver, weighted, center, scale):
    n, d = SHAPES[shape]
    X = (datasets.decaying(n, d, mean=0.2) * np.linspace(1, 3, d)).astype(dtype)
    weights = np.random.default_rng(1).integers(0, 9, n) / 4 if weighted else None
    pca = PCA(3, center=center, scale=scale, svd_solver=solver)
    svd = assert_accurate(pca.fit(lib.array(X), None, weights), X, weights, lib=lib)
    assert_route(pca)
    rows = X if weights is None else X[weights > 0]
    expected = svd.standardised @ signed(svd.axes[:3]).T
    scores = lib.host(pca.transform(lib.array(X)))
    scores = scores if weights is None else scores[weights > 0]
    assert pca.n_samples_ == len(rows)
    assert_close(scores, expected, atol=5 * slack(dtype) * abs(expected).max())


@pytest.mark.parametrize(
    "shape", [pytest.param((400, 300), marks=pytest.mark.main_path), (300, 400)]
)
@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_routes_agree_in_value_and_sign(lib, dtype, shape, solver):
    X = datasets.decaying(*shape).astype(dtype)
    pca = PCA(4, svd_solver=solver).fit(lib.array(X))
    svd = assert_accurate(pca, X, lib=lib)
    assert pca.solver_ == solver
    assert_close(lib.host(pca.components_), signed(svd.axes[:4]), atol=slack(dtype))


@pytest.mark.parametrize(
    ("name", "shape", "route"),
    [
        ("auto", (1500, 100), "covariance_eigh"),
        ("auto", (100, 1500), "gram_eigh"),
        ("full", (400, 300), "covariance_eigh"),
        ("full", (300, 400), "gram_eigh"),
        ("arpack", (400, 300), "krylov"),
        ("randomized", (300, 400), "krylov"),
    ],
)
def test_solver_names(lib, name, shape, route):
    X = datasets.decaying(*shape).astype(np.float32)
    pca = PCA(4, svd_solver=name).fit(lib.array(X))
    assert pca.solver_ == route
    assert_accurate(pca, X, lib=lib)


@pytest.mark.parametrize(
    ("shape", "k", "route"),
    [
        ((60, 8), 4, "covariance_eigh"),
        ((8, 60), 4, "gram_eigh"),
        ((1500, 100), 100, "covariance_eigh"),
    ],
)
def test_krylov_hands_over_unless_k_is_small_beside_n_and_d(lib, shape, k, route):
    X = datasets.decaying(*shape).astype(np.float32)
    pca = PCA(k, svd_solver="krylov").fit(lib.array(X))
    assert pca.solver_ == route
    assert_accurate(pca, X, lib=lib)


def test_published_iris_figures(lib, dtype):
    X = lib.array(load_iris().data, dtype)
    ratios = lib.host(PCA(2).fit(X).explained_variance_ratio_)
    assert_close(ratios, [0.924619, 0.053066], atol=2e-6)
    deviations = np.sqrt(lib.host(PCA(scale=True).fit(X).explained_variance_))
    assert_close(deviations, [1.7083611, 0.9560494, 0.3830886, 0.1439265], atol=2e-6)


@pytest.mark.main_path
@pytest.mark.parametrize(("share", "k"), [(0.1, 1), (0.49, 1), (0.51, 2), (0.99, 4)])
def test_a_fraction_keeps_the_fewest_that_exceed_it(lib, dtype, share, k):
    X = datasets.exact(60, 8, np.sqrt([0.5, 0.3, 0.15, 0.05])).astype(dtype)
    assert PCA(share).fit(lib.array(X)).n_components_ == k


def test_a_fraction_that_is_met_exactly_is_not_exceeded(lib, dtype):
    X = lib.array([[1, 0], [-1, 0], [0, 1], [0, -1]], dtype)
    assert PCA(0.5).fit(X).n_components_ == 2


@pytest.mark.parametrize("shape", ["small", "wide"])
def test_a_fraction_near_one_stops_at_the_rank(lib, dtype, shape):
    X = datasets.decaying(*SHAPES[shape]).astype(dtype)
    assert PCA(1 - 1e-16).fit(lib.array(X)).n_components_ <= min(X.shape)


@pytest.mark.main_path
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("scale", [False, True])
def test_all_components_round_trip(lib, dtype, whiten, scale):
    X = (datasets.decaying(60, 8) * np.arange(1, 9)).astype(dtype)
    pca = PCA(whiten=whiten, scale=scale)
    scores = pca.fit_transform(lib.array(X))
    assert_close(lib.host(pca.inverse_transform(scores)), X, rtol=slack(dtype) / 10)
    variances = np.ones(8) if whiten else SVD(X, scale=scale).variances
    covariance = np.cov(lib.host(scores).T)
    assert_close(covariance, np.diag(variances), atol=slack(dtype) * variances[0])


def test_no_components_rebuild_the_mean(lib, dtype):
    X = datasets.decaying(60, 8).astype(dtype)
    pca = PCA(0, whiten=True)
    scores = pca.fit_transform(lib.array(X))
    assert scores.shape == (60, 0)
    rebuilt = lib.host(pca.inverse_transform(scores))
    assert_close(rebuilt, np.tile(SVD(X).mean, (60, 1)), rtol=1e-6)


@pytest.mark.parametrize("shape", [(2, 1), (60, 1), (2, 8)])
def test_the_smallest_shapes(lib, dtype, shape):
    X = datasets.noise(*shape).astype(dtype)
    assert_accurate(PCA().fit(lib.array(X)), X, lib=lib)


def test_data_of_many_blocks(lib):
    X = datasets.decaying(150_001, 16).astype(np.float32)
    pca = PCA(4)
    scores = lib.host(pca.fit_transform(lib.array(X)))
    svd = assert_accurate(pca, X, lib=lib)
    assert_close(scores, svd.standardised @ signed(svd.axes[:4]).T, atol=1e-4)


@pytest.mark.main_path
@pytest.mark.parametrize("size", [1 / 60, 1e-12, 1.0])
def test_equal_small_weights_equal_none(lib, dtype, size):
    X = lib.array(datasets.decaying(60, 8), dtype)
    plain, weighted = PCA().fit(X), PCA().fit(X, sample_weight=np.full(60, size))
    for name in ("explained_variance_", "singular_values_", "mean_"):
        found, expected = (lib.host(getattr(pca, name)) for pca in (weighted, plain))
        assert_close(found, expected, rtol=slack(dtype))


@pytest.mark.parametrize("junk", [1e30, np.nan])
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
def test_weight_zero_drops_a_row_whatever_it_holds(lib, dtype, junk, solver):
    X, weights = datasets.decaying(60, 8).astype(dtype), np.ones(60)
    X[:20], weights[:20] = junk, 0
    pca = PCA(svd_solver=solver).fit(lib.array(X), sample_weight=list(weights))
    assert pca.n_samples_ == 40
    assert_accurate(pca, X[20:], lib=lib)


@pytest.mark.parametrize("solver", SOLVERS)
def test_fits_repeat_bit_for_bit(lib, dtype, solver):
    X = lib.array(datasets.decaying(400, 300), dtype)
    first, second = PCA(4, svd_solver=solver), PCA(4, svd_solver=solver)
    at_once, in_steps = first.fit_transform(X), second.fit(X).transform(X)
    assert_route(first)
    assert second.solver_ == first.solver_
    assert np.array_equal(lib.host(at_once), lib.host(in_steps))
