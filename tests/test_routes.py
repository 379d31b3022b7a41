"""The choice of route, and Krylov at sizes that are too slow for every backend."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse

from anypca import PCA
from anypca._model.parameters import settings_from
from anypca._solve.blocks import dense_source
from anypca._solve.operators import gram
from anypca._solve.power_law import PowerLaw, guess_power_law
from anypca._solve.route import choose_route
from anypca._solve.searches import Problem
from anypca._solve.settings import Settings
from conformance import datasets
from conformance.oracle import SVD, assert_accurate, assert_close, bounds_for, signed

from .benchmarks import data
from .counting import counting_source


def route(n, d, k, power=1.0, values_read=0.0, **parameters):
    problem = Problem(n, d, PowerLaw(power, d), values_read=values_read)
    return choose_route(problem, settings_from(PCA(k, **parameters).get_params()))


@pytest.mark.parametrize(
    ("n", "d", "k", "power", "expected"),
    [
        (1_000_000, 100, 10, 1, "covariance_eigh"),
        (1_000, 20_000, 0.9, 1, "gram_eigh"),
        (1_000, 20_000, 0.9, 2, "on the data"),
        (1_000, 50_000, 50, 1, "on the matrix"),
        (8_000, 2_000, 20, 0, "on the matrix"),
        (8_000, 6_000, 20, 1, "on the data"),
        (5_000, 5_000, 200, 0.5, "on the data"),
        (20_000, 3_072, 512, 1, "on the matrix"),
        (8_000, 6_000, 2_000, 1, "covariance_eigh"),
        (2_048, 2_304, None, 3, "covariance_eigh"),
        (100_000, 200_000, 10, 1, "on the data"),
    ],
)
def test_the_choice_of_route(n, d, k, power, expected):
    chosen = route(n, d, k, power)
    dense = "gram_eigh" if chosen.gram else "covariance_eigh"
    assert (
        "on the data" if chosen.on_data else "on the matrix" if chosen.on_matrix else dense
    ) == expected


def test_tol_and_reads_reach_the_cost_model():
    assert route(4096, 4096, 128, tol=0.1).cost < 0.8 * route(4096, 4096, 128).cost
    assert route(20_000, 2000, 10).on_data
    assert not route(20_000, 2000, 10, values_read=20_000 * 2000).on_data


@pytest.mark.parametrize("power", [0, 0.5, 1, 2])
@pytest.mark.parametrize("shape", [(3000, 400), (400, 3000)])
def test_a_sample_shows_the_power_law(shape, power):
    X = data.generate(*shape, power=power) * 1e-25
    assert abs(guess_power_law(dense_source(X, None), Settings(1)).power - power) < 0.3


def test_a_huge_dense_problem_names_the_route_that_works():
    huge = np.broadcast_to(np.float32(1), (100_000, 100_000))
    with pytest.raises(ValueError, match=r"100,000×100,000 matrix.*limit.*krylov"):
        PCA(0.9).fit(huge)


slow = partial(pytest.param, marks=pytest.mark.slow)


def fit_past_the_limit(pca, X):
    """Pad X with empty columns and rows of weight 0, so that no dense route fits."""
    padded = sparse.coo_array(X)
    padded.resize(20_001 + (len(X) >= X.shape[1]), 20_001 + (len(X) < X.shape[1]))
    return pca.fit(padded, sample_weight=np.arange(padded.shape[0]) < len(X))


@pytest.mark.parametrize("shape", [(1500, 1400), (1400, 1500)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["decaying", "offset", "small tail", "weighted"])
def test_krylov_on_the_data(shape, dtype, kind):
    X = datasets.decaying(*shape)
    if kind == "small tail":
        X = datasets.spread(*shape, [5, 4, 3, 2, 1]) + 0.002 * datasets.noise(*shape)
    X = (X + 1e3 * (kind == "offset")).astype(dtype)
    weights = np.arange(len(X)) % 12 if kind == "weighted" else None
    pca, source = (PCA(5, scale=kind == "weighted", svd_solver="krylov"), counting_source(X))
    pca.fit(source, sample_weight=weights)
    assert len(source.floats) > 3  # an explicit matrix would take two passes at most
    svd = assert_accurate(pca, X, weights)
    assert pca.solver_ == "krylov"
    assert_close(pca.components_, signed(svd.axes[:5]), atol=2e-3)


@pytest.mark.parametrize("shape", [(300, 200), (200, 300)])
def test_krylov_restarts_until_a_flat_spectrum_converges(shape):
    X = datasets.noise(*shape)
    pca, svd = fit_past_the_limit(PCA(5), X), SVD(X)
    assert pca.solver_ == "krylov"
    assert_close(pca.explained_variance_, svd.variances[:5], rtol=2e-9)
    assert_close(pca.components_[:, : shape[1]], signed(svd.axes[:5]), atol=1e-6)


@pytest.mark.parametrize("kind", ["flat beside a spike", "low rank"])
@pytest.mark.parametrize("shape", [(1500, 1200), (1200, 1500)])
def test_krylov_hands_over_where_the_sample_misled(kind, shape):
    X = datasets.spread(*shape, [200, 100]) + datasets.noise(*shape) * (kind != "low rank")
    pca = PCA(20).fit(source := counting_source(X))
    assert pca.solver_.endswith("_eigh") or len(source.floats) < 40
    assert_accurate(pca, X)


def test_tol_loosens_the_residual():
    X = datasets.decaying(900, 600)
    pca, A = PCA(5, tol=1e-3, svd_solver="krylov").fit(X), X - X.mean(axis=0)
    V, variances = pca.components_, pca.explained_variance_
    residuals = np.linalg.norm(V @ A.T @ A / 899 - variances[:, None] * V, axis=1)
    assert 1e-8 < max(residuals / variances) <= 1e-3


@pytest.mark.parametrize("seed", [7, np.random.RandomState(1), np.random.default_rng(2)])
def test_random_state_changes_only_the_last_digits(seed):
    X = datasets.decaying(900, 600)
    pca = PCA(5, random_state=seed, n_oversamples=30, svd_solver="krylov").fit(X)
    assert_accurate(pca, X)
    assert np.array_equal(pca.components_, pca.fit(X).components_)
    assert pca.solver_ == "krylov"
    seeded = pca.components_
    assert not np.array_equal(seeded, pca.set_params(random_state=0).fit(X).components_)


@pytest.mark.parametrize(("smallest", "types"), [(0.3, ["f4"]), (1e-3, ["f4", "f8"])])
def test_float64_products_are_paid_for_only_when_needed(smallest, types):
    X = datasets.spread(5000, 50, np.geomspace(1, smallest, 50)).astype(np.float32)
    source = counting_source(X)
    assert_accurate(PCA().fit(source), X)
    assert source.floats == types


@pytest.mark.parametrize("k", [None, 0.9])
def test_float32_serves_all_the_components_of_wide_data_with_a_long_tail(k, monkeypatch):
    X, types, square = datasets.decaying(200, 2500).astype(np.float32), set(), gram._square

    def spy(read, *arguments):
        types.add(read.origin.dtype.name)
        return square(read, *arguments)

    monkeypatch.setattr(gram, "_square", spy)
    assert_accurate(PCA(k).fit(X), X)
    assert types == {"float32"}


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


def test_no_components_need_no_dense_route():
    X = datasets.decaying(300, 200)
    pca = fit_past_the_limit(PCA(0), X)
    assert_close(pca.noise_variance_ * 20_001, SVD(X).variances.sum(), rtol=1e-9)


HARD_FOR_KRYLOV = {
    "low rank": lambda *shape: datasets.spread(*shape, [3, 2, 1], mean=1),
    "constant": lambda *shape: np.zeros(shape),
    "graded": lambda *shape: datasets.spread(*shape, np.geomspace(1, 1e-11, 8)),
    "small tail": lambda *shape: datasets.planted(*shape, 5, 1e-6),
    "dominant column": lambda n, d: datasets.decaying(n, d) * np.r_[1e9, np.ones(d - 1)],
}


@pytest.mark.parametrize("shape", [(90, 60), (60, 90)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", HARD_FOR_KRYLOV)
def test_krylov_needs_no_dense_route(shape, dtype, kind):
    X = HARD_FOR_KRYLOV[kind](*shape).astype(dtype)
    pca, svd = fit_past_the_limit(PCA(5), X), SVD(X)
    deviations = np.sqrt(svd.variances)
    relative, absolute = bounds_for(dtype).deviation
    allowed = {"rtol": relative, "atol": absolute * deviations[0]}
    assert_close(np.sqrt(pca.explained_variance_), deviations[:5], **allowed)
    tail = np.sqrt(pca.noise_variance_ * (pca.n_features_in_ - 5))
    assert_close(tail, np.linalg.norm(deviations[5:]), **allowed)

    real = {"low rank": 3, "constant": 0}.get(kind, 5)
    if not (kind == "graded" and dtype == np.float32):
        assert np.count_nonzero(pca.explained_variance_) == real
    V = pca.components_.astype(float)
    assert_close(V @ V.T, np.eye(5), atol=bounds_for(dtype).orthogonality)
    overlaps = abs(np.sum(V[:, : shape[1]] * svd.axes[:5], axis=1))
    assert_close(overlaps[: min(real, 4)], 1, atol=1e-3)


@pytest.mark.parametrize(
    ("power", "k", "floats"),
    [(1, None, ["f4"]), (2, None, ["f4"]), (3, 64, ["f4"]), (5.5, None, ["f8"])],
)
def test_a_steep_spectrum_wastes_no_pass(power, k, floats):
    X = datasets.spread(8000, 128, np.arange(1, 129) ** (-power / 2)).astype("f4")
    source = counting_source(X)
    assert_accurate(PCA(k).fit(source), X)
    assert set(source.floats) == set(map(np.dtype, floats))


@pytest.mark.parametrize("d", [8, 100], ids=["whole covariance", "factors"])
def test_em_raises_rather_than_stop_short(monkeypatch, d):
    monkeypatch.setattr("anypca._statistics.missing.squarem.MAX_ROUNDS", 3)
    X = datasets.planted(500, d, 2, 0.1)
    X[X[:, 0] < 0, d // 2 :] = np.nan
    with pytest.raises(ValueError, match="did not converge in 3 rounds"):
        PCA(2, missing="impute").fit(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1500, 1300), slow((1300, 1500)), slow((9000, 600))])
@pytest.mark.parametrize(("k", "noise"), [(5, 0), (8, 0), (5, 1e-3), (5, 1e-6)])
def test_a_k_that_reaches_the_rank_needs_no_eigh(dtype, shape, k, noise):
    X = (datasets.planted(*shape, 5, noise) + 3).astype(dtype)
    pca = PCA(k).fit(X)
    assert pca.solver_ == "krylov"
    svd = assert_accurate(pca, X)
    if not noise:
        assert np.count_nonzero(pca.explained_variance_) == 5
        assert pca.noise_variance_ == 0
    elif noise > 1e-5:
        new = datasets.noise(2000, 5, seed=1) @ svd.axes[:5]
        new += X.mean(axis=0, dtype=float) + noise * datasets.noise(2000, shape[1], seed=2)
        assert 0.01 < pca.outliers(new.astype(dtype), 0.1).mean() < 0.1  # Only Q can flag them.
