"""Loadings, summaries, outliers and missing cells."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, assert_route, slack


def test_scaled_loadings_are_correlations(lib, dtype):
    X = load_iris().data.astype(dtype)
    pca = PCA(2, scale=True)
    scores = lib.host(pca.fit_transform(lib.array(X)))
    correlations = np.corrcoef(X.T, scores.T)[:4, 4:]
    assert_close(lib.host(pca.loadings_), correlations, atol=slack(dtype))


def test_summary(lib, dtype):
    text = str(PCA(2).fit(lib.array(load_iris().data, dtype)).summary())
    assert text.splitlines()[1].split()[:5] == [
        "PC1",
        "2.0563",
        "92.46%",
        "92.46%",
        "x2",
    ]
    assert "97.77%" in text.splitlines()[2]


@pytest.mark.main_path
@pytest.mark.parametrize("scale", [False, True])
def test_t2_and_q_match_their_definitions(lib, dtype, scale):
    X = datasets.decaying(60, 8).astype(dtype)
    svd = SVD(X, scale=scale)
    scores = svd.standardised @ svd.axes.T
    pca = PCA(3, scale=scale, whiten=True).fit(lib.array(X))
    t2 = np.sum(scores[:, :3] ** 2 / svd.variances[:3], axis=1)
    assert_close(lib.host(pca.hotelling_t2(lib.array(X))), t2, rtol=slack(dtype))
    q = np.sum(scores[:, 3:] ** 2, axis=1)
    assert_close(lib.host(pca.q_residuals(lib.array(X))), q, rtol=slack(dtype))


SPECTRA = {
    "decaying": (np.arange(1, 101) ** -0.5, 5),
    "flat tail": (np.r_[9, 7, 5, 4, 3, np.ones(95)], 5),
    "one large discarded": (np.r_[19, 17, 15, 14, 13, 6, np.ones(94)], 5),
    "cut inside the noise": (np.r_[9, 7, 5, 4, 3, np.ones(295)], 60),
    "nothing discarded": (np.arange(1, 101) ** -0.5, 100),
    "only nulls discarded": (np.r_[9, 7, 5, 4, 3], 5),
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("route", ["covariance_eigh", "krylov", "truncate"])
def test_outliers_flags_alpha_of_new_rows(lib, spectrum, route):
    deviations, k = SPECTRA[spectrum]
    X = datasets.spread(45_000, max(len(deviations), 100), deviations).astype(
        np.float32
    )
    training, new = lib.array(X[:5000]), lib.array(X[5000:])
    if route == "truncate":
        pca = PCA().fit(training).truncate(k)
    else:
        pca = PCA(k, svd_solver=route).fit(training)
        if spectrum == "nothing discarded":  # Krylov needs a k that is small beside d
            assert pca.solver_ == "covariance_eigh"
        else:
            assert_route(pca, may_hand_over=spectrum == "only nulls discarded")
    for alpha in (0.01, 0.05):
        flags = lib.host(pca.outliers(new, alpha))
        assert flags.dtype == bool
        assert_close(flags.mean(), alpha, rtol=0.3)


@pytest.mark.parametrize("unit", [1.0, 1e-24])
def test_outliers_finds_both_kinds_of_odd_row(lib, dtype, unit):
    X = datasets.spread(500, 20, [5, 4, 3]) + 0.3 * datasets.noise(500, 20, seed=7)
    pca = PCA(3).fit(lib.array(X * unit, dtype))
    axes = SVD(X).axes
    rows = lib.array(
        np.array([X.mean(axis=0), 40 * axes[0], 4 * axes[9]]) * unit, dtype
    )
    assert list(lib.host(pca.outliers(rows))) == [False, True, True]
    assert lib.host(pca.outliers(rows * 1e3, alpha=1e-17))[1:].all()
    with pytest.raises(ValueError, match="alpha must be"):
        pca.outliers(rows, alpha=5)


def with_holes(dtype, noise=0.05, seed=0):
    complete = datasets.noise(500, 3, seed=seed) @ datasets.noise(3, 20, seed=seed + 1)
    complete = (complete + noise * datasets.noise(500, 20, seed=7) + 10).astype(dtype)
    holes = np.random.default_rng(seed).random(complete.shape) < 0.1
    return complete, holes, np.where(holes, np.nan, complete)


@pytest.mark.parametrize("k", [3, 5])
@pytest.mark.parametrize("scale", [False, True])
def test_missing_cells_are_recovered(lib, dtype, k, scale):
    complete, holes, X = with_holes(dtype)
    pca = PCA(k, missing="impute", scale=scale)
    scores = lib.host(pca.fit_transform(lib.array(X)))
    filled = lib.host(pca.impute(lib.array(X)))
    assert filled.dtype == dtype
    assert np.array_equal(filled[~holes], complete[~holes])
    assert np.sqrt(np.mean((filled - complete)[holes] ** 2)) < 0.08
    assert_close(scores, lib.host(pca.transform(lib.array(filled))), atol=1e-5)
    variances = SVD(filled, scale=scale).variances[:3]
    assert_close(lib.host(pca.explained_variance_)[:3], variances, rtol=1e-4)


def test_exact_low_rank_is_filled_exactly(lib, dtype):
    complete, _, X = with_holes(dtype, noise=0)
    X[0] = np.nan
    pca = PCA(3, missing="impute").fit(lib.array(X))
    filled = lib.host(pca.impute(lib.array(X)))
    assert_close(filled[1:], complete[1:], atol=2e-3)
    assert_close(filled[0], lib.host(pca.mean_), rtol=1e-6)


def test_impute_without_holes_is_the_plain_fit(lib, dtype):
    complete, _, _ = with_holes(dtype)
    assert_accurate(
        PCA(3, missing="impute").fit(lib.array(complete)), complete, lib=lib
    )


@pytest.mark.parametrize("k", [None, 0.9, "mle", 20])
def test_impute_needs_few_components(lib, k):
    with pytest.raises(
        ValueError, match=r"int n_components below min\(n - 1, d\) = 20"
    ):
        PCA(k, missing="impute").fit(lib.array(with_holes(np.float32)[2]))


@pytest.mark.parametrize(
    ("cell", "message"), [(np.nan, "no values in column 4"), (np.inf, "column 4")]
)
def test_impute_refuses_an_empty_or_infinite_column(lib, cell, message):
    X = with_holes(np.float32)[2]
    X[:, 4] = cell
    with pytest.raises(ValueError, match=message):
        PCA(3, missing="impute").fit(lib.array(X))
