"""The contract between `solve` and its eigensolvers, and subspace iteration on every operator."""

import numpy as np
import pytest
from scipy import sparse

from anypca import PCA, analysis
from anypca import functional as F
from anypca._platform.linalg import linalg
from anypca._solve import route
from anypca._solve.eigensolvers.contract import SolverResult
from anypca._solve.eigensolvers.eigenpairs import eigh
from anypca._solve.eigensolvers.lanczos import KrylovBasis
from anypca._solve.eigensolvers.subspace import subspace_iteration
from anypca._solve.eigensolvers.tail import tail_from_sums
from anypca._solve.searches import priced_searches
from anypca.analysis import monitor
from conformance import datasets
from conformance.oracle import assert_accurate, assert_close

from .counting import counting_source


@pytest.fixture
def only_subspace_iteration(monkeypatch):
    def offered(*arguments):
        return [x for x in priced_searches(*arguments) if x.method is subspace_iteration]

    monkeypatch.setattr(route, "priced_searches", offered)


def test_some_pairs_without_a_tail_cannot_pass_for_the_whole_spectrum():
    pairs = eigh(np.diag([5.0, 4, 3, 2, 1]))
    assert SolverResult(pairs, "trial").is_whole
    with pytest.raises(AssertionError, match="3 of 5 eigenpairs, and no tail"):
        SolverResult(pairs.leading(3), "trial")


@pytest.mark.parametrize(
    "values", [1 / np.arange(20, 900), np.linspace(2, 1, 50), np.ones(9), np.r_[1, np.zeros(99)]]
)
def test_an_estimated_tail_has_the_count_and_the_sums_of_the_true_one(values):
    known = (np.full((1, 1), x) for x in (values.sum(), values @ values, values[0]))
    variances, counts, _ = tail_from_sums(len(values), *known)
    for power in range(3):
        assert_close(np.sum(counts * variances**power), np.sum(values**power), rtol=1e-9)


@pytest.mark.usefixtures("only_subspace_iteration")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(800, 750), (750, 800), (500, 450), (450, 500)])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
def test_on_the_data_itself(monkeypatch, shape, dtype, options):
    monkeypatch.setattr(route, "_forming_cost", lambda *_: 1e15)
    X = datasets.spread(*shape, 1 / np.arange(1, 201), mean=0.01).astype(dtype)
    weights = 1 + np.arange(len(X)) % 4 if options else None
    pca = PCA(6, svd_solver="krylov", **options)
    pca.fit(source := counting_source(X), sample_weight=weights)
    assert pca.solver_ == "krylov"
    # A formed matrix would take two passes at most. One block of float64 is shifted only once.
    assert len(source.floats) > 3 or (dtype == np.float64 and source.is_one_block())
    assert_accurate(pca, X, weights)


@pytest.mark.usefixtures("only_subspace_iteration")
@pytest.mark.parametrize(("share", "searched"), [(0.5, True), (0.93, True), (0.9999, False)])
def test_a_share_of_the_variance(share, searched):
    X = datasets.spread(1500, 600, 1 / np.arange(1, 601))
    pca = PCA(share, svd_solver="krylov").fit(X)
    assert (pca.solver_ == "krylov") == searched
    assert_accurate(pca, X)


@pytest.mark.usefixtures("only_subspace_iteration")
@pytest.mark.parametrize("power", [0.25, 1, 2, 3])
def test_float32_filters_give_way_where_they_are_too_rough(power):
    X = datasets.spread(1500, 600, np.arange(1, 601) ** -(power / 2)).astype(np.float32)
    pca = PCA(60, svd_solver="krylov").fit(X)
    assert pca.solver_ == "krylov"
    assert_accurate(pca, X)


@pytest.mark.usefixtures("only_subspace_iteration")
@pytest.mark.parametrize("k", [2, 40])
@pytest.mark.parametrize("rank", [0, 3, 30, 100])
def test_the_outlier_limits_are_those_of_the_whole_spectrum(rank, k):
    X = datasets.planted(900, 500, rank, 1.0)
    searched, whole = (PCA(k, svd_solver=x).fit(X) for x in ("krylov", "full"))
    assert searched.solver_ == "krylov"
    found, expected = (monitor(x, X[:1]) for x in (searched, whole))
    assert_close(found.t2_limit, expected.t2_limit, rtol=0.015)
    assert_close(found.q_limit, expected.q_limit, rtol=0.015)


def repeated(values, vectors):
    vectors[..., -2] = vectors[..., -1]
    return values, vectors


def swapped(values, vectors):
    return values, np.roll(vectors, 1, axis=-1)


@pytest.mark.parametrize("spoil", [repeated, swapped])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((60, 8), {}),
        ((8, 60), {}),
        ((3, 60, 8), {"batched": True}),
        ((900, 300), {"svd_solver": "covariance_eigh"}),
        ((900, 300), {"svd_solver": "krylov"}),
        ((300, 900), {"svd_solver": "krylov"}),
    ],
)
def test_no_route_returns_what_a_broken_eigh_gave(monkeypatch, spoil, dtype, shape, options):
    monkeypatch.setitem(vars(linalg), "eigh", lambda x: spoil(*np.linalg.eigh(x)))
    X = (datasets.noise(*shape) / np.arange(1, shape[-1] + 1)).astype(dtype)
    with pytest.raises(ValueError, match="did not converge"):
        PCA(3, **options).fit(X)
    with pytest.raises(ValueError, match="did not converge"):
        F.solve(F.moments(X), 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("groups", "k"), [(5, 10), (5, 6), (5, 4), (2, 3), (20, 30), (40, 10)])
def test_the_last_resort_on_a_few_equal_variances(dtype, groups, k):
    n = 25_000
    X = sparse.csr_array((np.ones(n, dtype), (np.arange(n), np.arange(n) % groups)), shape=(n, n))
    pca, live = PCA(k).fit(X), min(k, groups - 1)
    expected = np.r_[np.full(live, n / (n - 1) / groups), np.zeros(k - live)]
    assert_close(pca.explained_variance_, expected, rtol=1e-5)
    assert_close(pca.components_ @ pca.components_.T, np.eye(k), atol=1e-5)
    assert_close(pca.components_[:live, :groups].sum(axis=1), 0, atol=1e-4)
    assert_close(pca.components_[:live, groups:], 0, atol=1e-4)


@pytest.mark.parametrize("method", ["lanczos", "subspace_iteration"])
def test_a_search_on_wide_rows_gives_their_own_outlier_limits(monkeypatch, method):
    X, priced = datasets.planted(500, 5000, 2, 0.5).astype(np.float32), route.priced_searches
    expected = analysis.monitor(PCA(2, svd_solver="full").fit(X), X)
    monkeypatch.setattr(route, "MAX_ORDER", 50)  # No matrix is then formed.
    monkeypatch.setattr(
        route, "priced_searches", lambda *x: [y for y in priced(*x) if y.method.__name__ == method]
    )
    found = analysis.monitor(PCA(2).fit(X), X)
    assert_close(found.q_limit, expected.q_limit, atol=0.2 * expected.q.std())


def test_lanczos_gives_up_soon_where_its_limits_are_below_rounding(monkeypatch):
    def offered(*arguments):
        return [x for x in priced_searches(*arguments) if x.method is not subspace_iteration]

    def ritz(space, original=KrylovBasis.ritz):
        checks.append(space.multiplied)
        return original(space)

    monkeypatch.setattr(route, "priced_searches", offered)
    monkeypatch.setattr(KrylovBasis, "ritz", ritz)
    X, checks = datasets.spread(900, 800, np.arange(1, 801) ** -2.1), []
    assert_accurate(PCA(60, svd_solver="krylov").fit(X), X)
    assert 2 <= len(checks) <= 8
