"""Loadings, summaries and outliers."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_close, assert_route, slack


def test_scaled_loadings_are_correlations(lib, dtype):
    X = load_iris().data.astype(dtype)
    pca = PCA(2, scale=True)
    scores = lib.host(pca.fit_transform(lib.array(X)))
    correlations = np.corrcoef(X.T, scores.T)[:4, 4:]
    assert_close(lib.host(pca.loadings_), correlations, atol=slack(dtype))


def test_summary(lib, dtype):
    text = str(PCA(2).fit(lib.array(load_iris().data, dtype)).summary())
    assert text.splitlines()[1].split()[:5] == ["PC1", "2.0563", "92.46%", "92.46%", "x2"]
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
    X = datasets.spread(45_000, max(len(deviations), 100), deviations).astype(np.float32)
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
    rows = lib.array(np.array([X.mean(axis=0), 40 * axes[0], 4 * axes[9]]) * unit, dtype)
    assert list(lib.host(pca.outliers(rows))) == [False, True, True]
    with lib.current():
        far = rows * 1e3
    assert lib.host(pca.outliers(far, alpha=1e-17))[1:].all()
    with pytest.raises(ValueError, match="alpha must be"):
        pca.outliers(rows, alpha=5)


@pytest.mark.parametrize(("n", "d", "k"), [(30, 700, 3), (30, 700, 8), (60, 200, 3), (25, 12, 3)])
def test_outliers_keeps_its_level_with_few_rows(lib, n, d, k):
    shares = []
    for seed in range(12):
        X = datasets.planted(n + 2000, d, 3, 0.5, seed).astype(np.float32)
        pca = PCA(k).fit(lib.array(X[:n]))
        shares.append(lib.host(pca.outliers(lib.array(X[n:]))).mean())
    assert 0.003 < np.mean(shares) < 0.02


@pytest.mark.parametrize(("shape", "k"), [((300, 100), 10), ((100, 1000), 0.9)])
def test_the_fitted_rows_are_not_flagged_for_the_noise_that_they_set(lib, shape, k):
    X = lib.array(datasets.planted(*shape, 3, 2), np.float32)
    assert lib.host(PCA(k).fit(X).outliers(X)).mean() <= 0.03
