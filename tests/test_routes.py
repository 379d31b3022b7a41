"""The choice of route, and Krylov at sizes that are too slow for every backend."""

import numpy as np
import pytest

from anypca import PCA
from anypca._core import plan, solve
from anypca._input.parameters import settings_from
from conformance import datasets
from conformance.oracle import assert_accurate, assert_close, signed


def route(n, d, k, **parameters):
    settings = settings_from(PCA(k, **parameters).get_params())
    return plan.choose_route(n, d, settings, float64=False, accelerated=False)


@pytest.mark.parametrize(
    ("n", "d", "k", "expected"),
    [
        (1_000_000, 100, 10, (False, False, False)),
        (1_000, 20_000, 0.9, (True, False, False)),
        (1_000, 50_000, 50, (True, True, False)),
        (20_000, 2_048, 50, (False, True, False)),
        (8_000, 6_000, 20, (False, True, True)),
        (8_000, 6_000, 2_000, (False, False, False)),
        (100_000, 200_000, 10, (True, True, True)),
    ],
)
def test_the_choice_of_route(n, d, k, expected):
    chosen = route(n, d, k)
    assert (chosen.gram, chosen.block > 0, chosen.on_data) == expected


def test_a_huge_dense_problem_names_the_route_that_works():
    huge = np.broadcast_to(np.float32(1), (100_000, 100_000))
    with pytest.raises(ValueError, match=r"100,000×100,000 matrix.*limit.*krylov"):
        PCA(0.9).fit(huge)


@pytest.fixture
def no_dense_route(monkeypatch):
    """Krylov must run on the data, and has nothing to fall back on."""
    monkeypatch.setattr(plan, "LARGEST_ORDER", 10)


@pytest.mark.parametrize("shape", [(900, 600), (600, 900)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "kind", ["decaying", "flat", "offset", "small tail", "weighted"]
)
def test_krylov_on_the_data(no_dense_route, shape, dtype, kind):
    X = datasets.noise(*shape) if kind == "flat" else datasets.decaying(*shape)
    if kind == "small tail":
        X = datasets.spread(*shape, [5, 4, 3, 2, 1]) + 0.002 * datasets.noise(*shape)
    X = (X + 1e3 * (kind == "offset")).astype(dtype)
    weights = np.arange(len(X)) % 3 if kind == "weighted" else None
    pca = PCA(5, scale=kind == "weighted").fit(X, sample_weight=weights)
    svd = assert_accurate(pca, X, weights)
    assert pca.solver_ == "krylov"
    assert_close(pca.components_, signed(svd.axes[:5]), atol=2e-3)


def test_krylov_never_returns_a_guess(no_dense_route, monkeypatch):
    monkeypatch.setattr(plan, "LAST_RESORT_STEPS", 5)
    with pytest.raises(ValueError, match="did not converge"):
        PCA(5).fit(datasets.noise(900, 600))


@pytest.mark.parametrize("kind", ["flat", "low rank"])
@pytest.mark.parametrize("shape", [(1500, 1200), (1200, 1500)])
def test_krylov_hands_over_to_a_dense_route(kind, shape):
    X = datasets.noise(*shape) if kind == "flat" else datasets.spread(*shape, [2, 1])
    assert route(*shape, 20).on_data
    pca = PCA(20).fit(X)
    assert pca.solver_.endswith("_eigh")
    assert_accurate(pca, X)


def test_tol_loosens_the_residual(no_dense_route):
    X = datasets.decaying(900, 600)
    pca, A = PCA(5, tol=1e-3).fit(X), X - X.mean(axis=0)
    V, variances = pca.components_, pca.explained_variance_
    residuals = np.linalg.norm(V @ A.T @ A / 899 - variances[:, None] * V, axis=1)
    assert 1e-8 < max(residuals / variances) <= 1e-3


@pytest.mark.parametrize(
    "seed", [7, np.random.RandomState(1), np.random.default_rng(2)]
)
def test_random_state_changes_only_the_last_digits(no_dense_route, seed):
    X = datasets.decaying(900, 600)
    pca = PCA(5, random_state=seed, n_oversamples=30).fit(X)
    assert_accurate(pca, X)
    assert np.array_equal(pca.components_, pca.fit(X).components_)
    assert not np.array_equal(
        pca.components_, PCA(5, n_oversamples=30).fit(X).components_
    )


@pytest.mark.parametrize(("smallest", "types"), [(0.3, ["f4"]), (1e-3, ["f4", "f8"])])
def test_float64_products_are_paid_for_only_when_needed(monkeypatch, smallest, types):
    used, measure = [], solve.measure

    def recording(rows, dtype, **options):
        used.append(dtype)
        return measure(rows, dtype, **options)

    monkeypatch.setattr(solve, "measure", recording)
    X = datasets.spread(5000, 50, np.geomspace(1, smallest, 50)).astype(np.float32)
    assert_accurate(PCA().fit(X), X)
    assert used == types


@pytest.mark.parametrize(
    ("deviations", "k", "solver"),
    [
        (np.r_[20, 15, 10, np.ones(1197)], 3, "covariance_eigh"),
        (np.r_[20, 15, 10, np.ones(1197)], 3, "krylov"),
        (np.r_[1e6, 1e5, np.ones(198)], 2, "covariance_eigh"),
        (np.arange(1, 769) ** -0.5, 0.9, "covariance_eigh"),
        (np.arange(1, 769) ** -0.5, 30, "krylov"),
        (np.ones(600), 500, "covariance_eigh"),
        (np.ones(1500), 5, "krylov"),
    ],
)
def test_outlier_limits_hold_when_d_or_k_is_large(deviations, k, solver):
    X = np.random.default_rng(0).standard_normal((25_000, len(deviations)), "f4")
    X *= deviations
    pca = PCA(k, svd_solver=solver).fit(X[:5000])
    assert pca.solver_ == solver
    assert_close(pca.outliers(X[5000:], 0.02).mean(), 0.02, rtol=0.3)


def test_no_components_need_no_dense_route(no_dense_route):
    X = datasets.decaying(900, 600)
    assert_accurate(PCA(0).fit(X), X)


def test_krylov_gives_up_when_it_stalls(no_dense_route, monkeypatch):
    monkeypatch.setattr(plan, "LAST_RESORT_STEPS", 10**9)
    with pytest.raises(ValueError, match="scale=True"):
        PCA(3).fit(datasets.noise(300, 200) * np.r_[1e7, np.ones(199)])


def test_an_imputation_that_does_not_converge_is_refused(monkeypatch):
    monkeypatch.setattr("anypca._core.missing.MOST_ROUNDS", 2)
    X = datasets.decaying(60, 8)
    X[::3, 0] = np.nan
    with pytest.raises(ValueError, match="did not converge"):
        PCA(2, missing="impute").fit(X)
