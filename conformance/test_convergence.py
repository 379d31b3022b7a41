"""missing="impute" where EM is slow, against a plain EM that is run to its end."""

import numpy as np
import pytest

from anypca import PCA

from .datasets import planted, with_holes
from .oracle import SVD, assert_close


def plain_em(X):
    """The covariance of greatest likelihood, from the textbook's steps."""
    n, d = X.shape
    patterns, pattern_of = np.unique(np.isnan(X), axis=0, return_inverse=True)
    groups = []
    for index, missing in enumerate(patterns):
        rows = np.c_[np.ones(n), X][pattern_of == index][:, np.r_[True, ~missing]]
        groups.append((np.r_[True, ~missing], rows.T @ rows))
    # The second moments of (1, x) hold both the mean and the covariance.
    moments = np.eye(d + 1)
    for _ in range(100_000):
        expected = 0
        for seen, products in groups:
            slopes = np.linalg.solve(moments[seen][:, seen], moments[seen])
            left = moments - moments[:, seen] @ slopes
            expected += (slopes.T @ products @ slopes + products[0, 0] * left) / n
        moments, step = expected, abs(expected - moments).max()
        if step < 1e-8:
            mean = moments[:1, 1:]
            return (moments[1:, 1:] - mean.T @ mean) * n / (n - 1)
    raise AssertionError("The oracle did not converge.")


def one_factor(n=5000):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, 1)) + 0.2 * rng.normal(size=(n, 4))


def variances(lib, X, k, dtype=np.float32):
    pca = PCA(k, missing="impute").fit(lib.array(X, dtype))
    return lib.host(pca.explained_variance_)


@pytest.mark.parametrize("seen_where", ["column 0 is large", "the row is early"])
def test_columns_that_are_seldom_seen(lib, dtype, seen_where):
    X = one_factor()
    rare = X[:, 0] > np.quantile(X[:, 0], 0.9), np.arange(len(X)) < 100
    X[~rare[seen_where == "the row is early"], 2:] = np.nan
    expected = np.linalg.eigvalsh(plain_em(X))[:-3:-1]
    # The prior is worth one row beside the 100 or 500 that have all columns.
    assert_close(variances(lib, X, 2, dtype), expected, rtol=0.02)


def test_columns_that_are_never_seen_together(lib):
    """They are taken to be independent given the others, as they are here."""
    rng = np.random.default_rng(0)
    complete = rng.normal(size=(20_000, 1)) + [0, 0.3, 0.3] * rng.normal(size=(20_000, 3))
    X = complete.copy()
    X[:10_000, 1] = X[10_000:, 2] = np.nan
    assert_close(variances(lib, X, 3), SVD(complete).variances, rtol=0.03)


def test_factors_where_one_column_decides_what_is_missing(lib):
    complete = planted(2000, 100, 1, 0.2)
    X, deciding = complete.copy(), abs(complete).mean(axis=0).argmax()
    others = np.arange(100) != deciding
    unseen = complete[:, deciding] < np.quantile(complete[:, deciding], 0.9)
    X[np.ix_(unseen, others & (np.arange(100) >= 10))] = np.nan
    assert_close(variances(lib, X, 1), SVD(complete).variances[:1], rtol=0.05)


@pytest.mark.parametrize(("shape", "noise"), [((100, 400), 0), ((200, 2000), 1e-4)])
def test_wide_data_of_nearly_exact_rank_is_completed(lib, shape, noise):
    complete = planted(*shape, 3, noise)
    X = lib.array(with_holes(complete, 0.2), np.float32)
    filled = PCA(3, missing="impute").fit(X).impute(X)
    assert_close(lib.host(filled), complete, atol=2e-3)
