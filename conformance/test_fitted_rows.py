"""The outlier tests of the rows that a model was fitted to."""

import numpy as np
import pytest
from scipy import stats

from anypca import PCA, analysis

from . import datasets
from .oracle import SVD, assert_close

DATA = datasets.planted(60, 40, 3, 0.5)


def monitored(lib, pca, X, alpha=0.01, **options):
    found = analysis.monitor(pca, X, alpha, **options)
    return analysis.Monitoring(*map(lib.host, found))


@pytest.mark.parametrize(
    ("n", "d", "rank", "options"),
    [
        (200, 2000, 10, {"n_components": 10}),
        (200, 2000, 10, {"n_components": 4, "svd_solver": "gram_eigh"}),
        (200, 2000, 10, {"n_components": 10, "svd_solver": "krylov"}),
        (100, 3000, 1, {"n_components": 1, "scale": True}),
        pytest.param(
            100, 6000, 1, {"n_components": 1, "svd_solver": "krylov"}, marks=pytest.mark.arithmetic
        ),
        (300, 100, 3, {"n_components": 30}),
        (400, 8, 3, {"n_components": 3}),
        (400, 8, 3, {"n_components": 8}),
        (400, 8, 3, {"n_components": 0}),
    ],
)
def test_about_alpha_of_the_fitted_rows_are_flagged(lib, n, d, rank, options):
    found = []
    for seed in range(4000 // n):
        X = lib.array(datasets.planted(n, d, rank, 0.5, seed), np.float32)
        pca = PCA(**options).fit(X)
        found.append([monitored(lib, pca, X, alpha) for alpha in (0.01, 0.05)])
    for alpha, each in zip((0.01, 0.05), zip(*found, strict=True), strict=True):
        flagged = np.concatenate([x.flagged for x in each])
        assert stats.binomtest(int(flagged.sum()), len(flagged), alpha).pvalue > 1e-3
    for name, is_tested in [("t2_pvalue", pca.n_components_), ("q_pvalue", pca.n_components_ < d)]:
        pvalues = np.concatenate([getattr(x, name) for x, _ in found])
        assert stats.kstest(pvalues, "uniform").statistic < 0.03 if is_tested else pvalues.all()


@pytest.mark.main_path
def test_a_fitted_row_five_deviations_out_in_q_is_flagged(lib):
    X = datasets.planted(200, 2000, 10, 0.5)
    svd = SVD(X)
    residuals = svd.standardised - svd.standardised @ svd.axes[:10].T @ svd.axes[:10]
    q = np.sum(residuals**2, axis=1)
    X[0] += residuals[0] * (np.sqrt((q.mean() + 5 * q.std()) / q[0]) - 1)
    X = lib.array(X, np.float32)
    pca = PCA(10).fit(X)
    assert lib.host(pca.outliers(X))[0]
    assert not lib.host(pca.outliers(X, fitted=False))[0]


def test_the_limit_of_t2_is_that_of_the_beta_distribution(lib, dtype):
    X = lib.array(DATA[:, :8], dtype)
    found = monitored(lib, PCA().fit(X), X, 0.05)
    assert_close(found.t2_limit, 59**2 / 60 * stats.beta.isf(0.05, 4, 25.5), rtol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"whiten": "zca", "scale": True}, {"center": False}, {"n_components": 0}]
)
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_only_the_whole_fitted_table_is_taken_for_it(lib, dtype, how, options):
    pca = getattr(PCA(**{"n_components": 3} | options), how)(lib.array(DATA, dtype))

    def is_taken_for_fitted(rows):
        X = lib.array(rows, dtype)
        own, fitted, new = (monitored(lib, pca, X, fitted=x).q_limit for x in (None, True, False))
        assert not np.allclose(fitted, new)
        assert np.array_equal(own, fitted) or np.array_equal(own, new)
        return np.array_equal(own, fitted)

    assert is_taken_for_fitted(DATA[::-1])
    assert is_taken_for_fitted(DATA.reshape(6, 10, -1))
    others = [DATA[1:], np.r_[DATA, DATA], DATA * 1.01, datasets.planted(120, 40, 3, 0.5)[60:]]
    assert not any(map(is_taken_for_fitted, others))


@pytest.mark.parametrize("missing", ["skip", "impute"])
def test_rows_without_values_do_not_count(lib, missing):
    X, whole = (lib.array(x, np.float32) for x in (np.r_[DATA, DATA[:2] * np.nan], DATA))
    expected = monitored(lib, PCA(3).fit(whole), whole, fitted=True).q_limit
    assert_close(
        monitored(lib, PCA(3, missing=missing).fit(X), X).q_limit[:60], expected, rtol=1e-4
    )


def test_each_matrix_of_a_stack_has_its_own_limits(lib):
    X = np.stack([DATA, datasets.noise(60, 40), DATA[:, :1] * np.ones(40)]).astype(np.float32)
    X[:2, 0] *= 1.6
    found = lib.host(PCA(3, batched=True).fit(lib.array(X)).outliers(lib.array(X), 0.2))
    for flags, rows in zip(found, map(lib.array, X), strict=True):
        assert np.array_equal(flags, lib.host(PCA(3).fit(rows).outliers(rows, 0.2, fitted=True)))


@pytest.mark.parametrize("kind", ["weights", "half_life", "holes"])
def test_other_models_have_only_the_limits_for_new_rows(lib, kind):
    X = lib.array(datasets.with_holes(DATA, 0.05 * (kind == "holes")), np.float32)
    pca = PCA(3, missing="impute", half_life=100 if kind == "half_life" else None)
    pca.fit(X, sample_weight=np.ones(60) if kind == "weights" else None)
    assert np.array_equal(*(monitored(lib, pca, X, fitted=x).q_limit for x in (None, False)))
    with pytest.raises(ValueError, match="complete rows without weights"):
        pca.outliers(X, fitted=True)
    with pytest.raises(ValueError, match="fitted must be"):
        pca.outliers(X, fitted="yes")
