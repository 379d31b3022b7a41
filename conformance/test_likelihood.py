"""The Gaussian that a model stands for, and the rules that choose k."""

import numpy as np
import pytest
from sklearn.decomposition import PCA as Reference

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_close, slack


def model_covariance(X, k, scale):
    svd, d = SVD(X, scale=scale), X.shape[1]
    variances = np.where(svd.deviations > 1e-5 * svd.deviations[0], svd.variances, 0)
    noise = variances[k:].sum() / max(d - k, 1)
    V = svd.axes[:k]
    covariance = V.T * (variances[:k] - noise) @ V + noise * np.eye(d)
    return svd.mean, covariance * np.outer(svd.scale, svd.scale)


@pytest.mark.parametrize(
    ("shape", "rank", "k"),
    [((60, 8), 8, 3), ((60, 8), 8, 8), ((60, 8), 8, 0), ((60, 8), 2, 3), ((8, 60), 7, 8)],
)
@pytest.mark.parametrize("scale", [False, True])
def test_likelihood_matches_the_dense_gaussian(lib, dtype, shape, rank, k, scale):
    X = datasets.spread(*shape, np.linspace(2, 1, rank)) * np.linspace(1, 3, shape[1])
    X, new = X.astype(dtype), datasets.noise(*shape, seed=9).astype(dtype)
    mean, covariance = model_covariance(X, k, scale)
    precision = np.linalg.pinv(covariance, rtol=1e-9, hermitian=True)
    new = (mean + (new - mean) @ precision @ covariance).astype(dtype)  # inside any span
    variances = np.linalg.eigvalsh(covariance)
    log_determinant = np.log(2 * np.pi * variances[variances > 1e-9]).sum()
    expected = -(np.sum((new - mean) @ precision * (new - mean), 1) + log_determinant) / 2

    pca = PCA(k, scale=scale, whiten=True).fit(lib.array(X))
    for found, matrix in [(pca.get_covariance(), covariance), (pca.get_precision(), precision)]:
        assert lib.host(found).dtype == dtype
        assert_close(lib.host(found), matrix, atol=slack(dtype) * abs(matrix).max())
    assert_close(lib.host(pca.score_samples(lib.array(new))), expected, rtol=slack(dtype))
    assert type(pca.score(lib.array(new))) is float
    assert_close(pca.score(lib.array(new)), expected.mean(), rtol=slack(dtype))


@pytest.mark.main_path
def test_units_only_shift_the_score(lib):
    X = datasets.decaying(60, 8)
    plain, tiny = (lib.array(X * unit, np.float32) for unit in (1, 1e-24))
    shift = PCA(3).fit(tiny).score(tiny) - PCA(3).fit(plain).score(plain)
    assert_close(shift, 8 * 24 * np.log(10), rtol=1e-5)


@pytest.mark.parametrize("constant", [0, 2, 4])
def test_a_constant_column_beside_tiny_units_does_not_change_the_score(lib, dtype, constant):
    rows = datasets.noise(200, 4) @ (np.eye(4) + 0.3)
    covariance = np.cov(rows.T)
    log_det = np.linalg.slogdet(2 * np.pi * covariance)[1]
    expected = -(log_det + 4 * 199 / 200) / 2 - np.log(1e-20)
    X = lib.array(np.insert(rows * [1, 1e-20, 1, 1], constant, 0, axis=1), dtype)
    assert_close(PCA(scale=True).fit(X).score(X), expected, rtol=1e-4)


def test_scoring_forms_no_square_matrix(lib):
    X = lib.array(datasets.noise(4, 200_000), np.float32)  # d×d would be 160 GB
    assert np.isfinite(PCA(1, scale=True).fit(X).score(X))


@pytest.mark.parametrize("rule", ["mle", "gavish-donoho"])
@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e18])
@pytest.mark.parametrize("dead_columns", [0, 6])
def test_a_planted_rank_is_found_in_any_units(lib, dtype, rule, unit, dead_columns):
    X = datasets.spread(500, 20, [5, 4, 3]) + 0.3 * datasets.noise(500, 20, seed=7)
    X[:, :dead_columns] = 1
    assert PCA(rule).fit(lib.array(X * unit, dtype)).n_components_ == 3


@pytest.mark.parametrize("rule", ["mle", "gavish-donoho"])
@pytest.mark.parametrize("deviations", [[9, 6, 4] + [1] * 17, [6, 6, 6] + [1] * 17, [9, 6, 4]])
def test_a_planted_rank_among_ties_or_without_noise(lib, dtype, rule, deviations):
    X = lib.array(datasets.exact(500, 20, deviations), dtype)
    assert PCA(rule).fit(X).n_components_ == 3


def test_gavish_donoho_on_wide_data_and_on_pure_noise(lib, dtype):
    noise = datasets.noise(100, 1500, seed=7)
    X = datasets.spread(100, 1500, [20, 15, 10]) + noise
    assert PCA("gavish-donoho").fit(lib.array(X, dtype)).n_components_ == 3
    assert PCA("gavish-donoho").fit(lib.array(noise, dtype)).n_components_ == 0


def test_mle_agrees_with_scikit_learn_where_it_is_a_close_call(lib, dtype):
    chosen = set()
    for seed in range(12):
        X = datasets.spread(60, 8, np.geomspace(1, 0.15 + seed / 25, 8), seed=seed)
        expected = Reference("mle").fit(X).n_components_
        assert PCA("mle").fit(lib.array(X, dtype)).n_components_ == expected
        chosen.add(expected)
    assert len(chosen) > 2
