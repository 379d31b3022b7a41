"""missing="impute", against the complete data that the holes were cut from."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer

from anypca import PCA, analysis

from . import datasets
from .datasets import planted, with_holes
from .oracle import SVD, assert_accurate, assert_close, slack

# The whole covariance is estimated for the first, and a few factors for the others.
SHAPES = {"narrow": (5000, 20), "broad": (1500, 100), "wide": (80, 400)}


def imputed(lib, X, k, dtype=np.float32, weights=None, **parameters):
    pca = PCA(k, missing="impute", **parameters)
    return pca.fit(lib.array(X, dtype), sample_weight=weights)


def assert_as_complete(lib, pca, complete, rtol, count=3):
    svd, k = SVD(complete, center=pca.center, scale=pca.scale), pca.n_components_
    noise = svd.variances[k:].sum() / max(complete.shape[1] - k, 1)
    shares = svd.variances[:count] / svd.variances.sum()
    for found, expected in [
        (pca.explained_variance_[:count], svd.variances[:count]),
        (pca.explained_variance_ratio_[:count], shares),
        (pca.noise_variance_, noise),
    ]:
        assert_close(lib.host(found), expected, rtol=rtol)
    assert np.median(abs(lib.host(pca.scale_) / svd.scale - 1)) < rtol / 2
    V = lib.host(pca.components_).astype(float)
    assert_close(V @ V.T, np.eye(k), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("center", "scale"), [(True, False), (True, True), (False, True)])
def test_the_estimate_is_of_the_complete_data(lib, dtype, shape, center, scale):
    complete = planted(*SHAPES[shape], 3, 0.5) + 2
    X = with_holes(complete, 0.3)
    pca = imputed(lib, X, 4 - center, dtype, center=center, scale=scale)
    assert_as_complete(lib, pca, complete, 0.05)
    assert lib.host(pca.components_).dtype == dtype


@pytest.mark.parametrize(("shape", "k"), [((2000, 13), 5), ((1000, 120), 5)])
def test_pure_noise_gains_no_structure(lib, shape, k):
    complete = datasets.noise(*shape)
    ratios = imputed(lib, with_holes(complete, 0.3), k).explained_variance_ratio_
    expected = SVD(complete).variances
    assert_close(lib.host(ratios).sum(), expected[:k].sum() / expected.sum(), rtol=0.15)


def test_more_components_than_the_rank_with_half_the_cells(lib, dtype):
    complete = planted(40, 225, 2, 0.01)
    found = imputed(lib, with_holes(complete, 0.47), 5, dtype).explained_variance_
    assert_close(lib.host(found)[:2], SVD(complete).variances[:2], rtol=0.05)


def test_real_columns_in_unlike_units(lib, dtype):
    """A few wild cells decide the third variance, so one draw of holes says little."""
    complete = load_breast_cancer().data
    fits = [imputed(lib, with_holes(complete, 0.2, i), 3, dtype) for i in range(5)]
    found = [[*lib.host(x.explained_variance_), lib.host(x.noise_variance_)] for x in fits]
    variances = SVD(complete).variances
    expected = [*variances[:3], variances[3:].mean()]
    assert_close(np.mean(found, axis=0), expected, rtol=0.05)


@pytest.mark.parametrize("d", [20, 100])
def test_whole_groups_of_sensors_that_fail_together(lib, d):
    complete = np.hstack([planted(6000, d // 2, 1, 0.5, seed) for seed in (1, 2)])
    X = complete.copy()
    X[:2000, : d // 2] = X[2000:4000, d // 2 :] = np.nan
    assert_as_complete(lib, imputed(lib, X, 2), complete, 0.05, count=2)


@pytest.mark.parametrize("d", [20, 100])
def test_holes_that_depend_on_another_column(lib, d):
    complete = planted(1500, d, 3, 0.5)
    X = complete.copy()
    X[complete[:, :4].sum(axis=1) > 0, d // 2 :] = np.nan
    pca = imputed(lib, X, 3)
    assert_as_complete(lib, pca, complete, 0.05)
    assert_close(lib.host(pca.mean_), complete.mean(axis=0), atol=0.1)


def with_short_columns(complete, counts):
    X, rng = complete.copy(), np.random.default_rng(0)
    for column, count in counts.items():
        X[rng.permutation(len(X))[count:], column] = np.nan
    return X


def error_over_the_means(lib, pca, X, complete, column):
    holes = np.isnan(X[:, column])
    filled = lib.host(pca.impute(lib.array(X, np.float32)))[holes, column]
    errors = [guess - complete[holes, column] for guess in (filled, np.nanmean(X[:, column]))]
    return np.linalg.norm(errors[0]) / np.linalg.norm(errors[1])


@pytest.mark.parametrize("count", [25, 32])
@pytest.mark.parametrize("column", [0, 7, 25])
def test_a_real_column_with_fewer_values_than_there_are_columns(lib, column, count):
    complete = load_breast_cancer().data
    X = with_short_columns(complete, {column: count})
    pca = imputed(lib, X, 3, scale=True)
    assert error_over_the_means(lib, pca, X, complete, column) < 0.7


@pytest.mark.parametrize("k", [3, None])
@pytest.mark.parametrize("unit", [None, 1000])
def test_short_columns_converge_however_many_rows_there_are(lib, k, unit):
    complete = planted(5000, 30, 3, 0.5)
    X = with_short_columns(with_holes(complete, 0.02), counts := {1: 20, 2: 40, 3: 45, 4: 600})
    weights = unit and unit * np.exp(datasets.noise(5000) / 2)
    pca = imputed(lib, X, k, weights=weights)
    assert_as_complete(lib, pca.truncate(3), complete, 0.1)
    errors = (lib.host(pca.impute(lib.array(X, np.float32))) - complete)[:, list(counts)]
    assert np.all(np.sqrt(np.mean(errors**2, axis=0)) < 0.75)  # The noise alone is 0.5.


def test_a_short_total_is_still_exact(lib, dtype):
    parts = planted(4000, 6, 3, 0.5)
    X = with_short_columns(complete := np.c_[parts, parts.sum(axis=1)], {6: 100})
    pca = imputed(lib, X, None, dtype)
    assert lib.host(pca.explained_variance_)[-1] == 0
    assert_close(lib.host(pca.impute(lib.array(X, dtype))), complete, atol=1e-3)


def test_a_failure_to_converge_names_the_columns(lib, monkeypatch):
    monkeypatch.setattr("anypca._statistics.missing.squarem.MAX_ROUNDS", 20)
    X = datasets.noise(1000, 5)
    X[:499, 1] = X[501:, 3] = np.nan  # They share two rows.
    with pytest.raises(ValueError, match=r"did not converge.*column [13], column [13]\."):
        imputed(lib, X, 2)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_single_hole_changes_next_to_nothing(lib, shape):
    complete = datasets.decaying(*SHAPES[shape]) * np.linspace(1, 3, SHAPES[shape][1])
    X = complete.copy()
    X[3, 5] = np.nan
    assert_as_complete(lib, imputed(lib, X, 3), complete, 1e-3)


@pytest.mark.parametrize(("k", "kept"), [(None, 20), (0.9, 3), ("gavish-donoho", 3)])
def test_any_count_where_rows_are_many(lib, k, kept):
    complete = planted(2000, 20, 3, 0.3)
    pca = imputed(lib, with_holes(complete, 0.1), k)
    assert pca.n_components_ == kept
    assert_as_complete(lib, pca, complete, 0.05)
    filled = lib.host(pca.impute(lib.array(with_holes(complete, 0.1), np.float32)))
    assert np.sqrt(np.sum((filled - complete) ** 2) / 4000) < 0.36


@pytest.mark.parametrize("k", [None, 0.9, "mle"])
def test_other_shapes_need_an_int(lib, k):
    with pytest.raises(ValueError, match=r"int n_components.*n ≥ 10 d"):
        imputed(lib, with_holes(planted(150, 20, 3, 0.3), 0.1), k)


@pytest.mark.parametrize("shape", [(400, 8), (60, 30)])
def test_empty_rows_weights_and_units(lib, dtype, shape):
    X, counts = with_holes(planted(*shape, 2, 0.5), 0.2), np.arange(shape[0]) % 3 + 1
    expected = imputed(lib, np.repeat(X, counts, axis=0), 2, dtype)
    padded = np.r_[X, np.full((30, shape[1]), np.nan)]
    pca = imputed(lib, (padded + 100) * 1e-20, 2, dtype, np.r_[counts, [5] * 30])
    assert pca.n_samples_ == shape[0]
    found = lib.host(pca.singular_values_) * 1e20
    assert_close(found, lib.host(expected.singular_values_), rtol=1e-4)


@pytest.mark.parametrize("shape", [(400, 8), (60, 30)])
def test_a_stack_equals_a_loop(lib, shape):
    X = np.stack([with_holes(planted(*shape, 2, 0.5, i), 0.2 * i) for i in (0, 1)])
    stack, one = imputed(lib, X, 2, batched=True), imputed(lib, X[1], 2)
    for name in ("transform", "score_samples", "outliers"):
        found = lib.host(getattr(stack, name)(lib.array(X, np.float32)))[1] * 1.0
        alone = lib.host(getattr(one, name)(lib.array(X[1], np.float32))) * 1.0
        assert_close(found, alone, atol=1e-3)


@pytest.mark.parametrize("k", [3, 5])
@pytest.mark.parametrize("scale", [False, True])
def test_missing_cells_are_recovered(lib, dtype, k, scale):
    complete = (planted(500, 20, 3, 0.05) + 10).astype(dtype)
    X = with_holes(complete, 0.1)
    holes, pca = np.isnan(X), PCA(k, missing="impute", scale=scale)
    scores = lib.host(pca.fit_transform(lib.array(X)))
    filled = lib.host(pca.impute(lib.array(X)))
    assert filled.dtype == dtype
    assert np.array_equal(filled[~holes], complete[~holes])
    assert np.sqrt(np.mean((filled - complete)[holes] ** 2)) < 0.08
    assert_close(scores, lib.host(pca.transform(lib.array(filled))), atol=1e-5)


@pytest.mark.parametrize("shape", [(500, 20), (100, 80)])
def test_exact_low_rank_is_filled_exactly(lib, dtype, shape):
    complete = (planted(*shape, 3, 0) + 10).astype(dtype)
    complete[:, 4] = 0.1
    X = with_holes(complete, 0.1)
    X[0] = np.nan
    pca = imputed(lib, X, 3, dtype)
    filled = lib.host(pca.impute(lib.array(X)))
    assert_close(filled[1:], complete[1:], atol=2e-3)
    assert_close(filled[0], lib.host(pca.mean_), rtol=1e-6)


def test_impute_without_holes_is_the_plain_fit(lib, dtype):
    X = planted(500, 20, 3, 0.05).astype(dtype)
    assert_accurate(imputed(lib, X, 3, dtype), X, lib=lib)


@pytest.mark.parametrize("k", [0, 3, 8])
@pytest.mark.parametrize("scale", [False, True])
def test_the_likelihood_is_that_of_the_seen_cells(lib, dtype, k, scale):
    complete = datasets.decaying(100, 8) * np.arange(1, 9)
    svd = SVD(complete, scale=scale)
    variances = np.r_[svd.variances[:k], [svd.variances[k:].sum() / max(8 - k, 1)] * (8 - k)]
    covariance = svd.axes.T * variances @ svd.axes * np.outer(svd.scale, svd.scale)
    X = with_holes(complete[:20], np.linspace(0, 0.8, 20)[:, None])
    X[-1] = np.nan
    expected, means = np.full(20, np.nan), np.tile(svd.mean, (20, 1))
    for index, row in enumerate(X):
        if (seen := ~np.isnan(row)).any():
            own = covariance[np.ix_(seen, seen)]
            expected[index] = multivariate_normal(svd.mean[seen], own).logpdf(row[seen])
            means[index] += covariance[:, seen] @ np.linalg.solve(own, (row - svd.mean)[seen])

    pca, rows = imputed(lib, complete, k, dtype, scale=scale), lib.array(X, dtype)
    np.testing.assert_allclose(lib.host(pca.score_samples(rows)), expected, atol=100 * slack(dtype))
    assert_close(pca.score(rows), np.nanmean(expected), atol=100 * slack(dtype))
    assert_close(lib.host(pca.impute(rows)), means, atol=100 * slack(dtype))
    assert not lib.host(pca.outliers(rows, 0.5))[-1]


@pytest.mark.parametrize("missing", ["impute", "skip"])
@pytest.mark.parametrize("k", [0, 2])
def test_an_empty_row_has_no_statistics(lib, missing, k):
    X = np.r_[planted(100, 6, 2, 0.5), np.full((50, 6), np.nan)].astype(np.float32)
    pca, rows = PCA(k, missing=missing).fit(lib.array(X)), lib.array(X)
    found = [pca.score_samples(rows), pca.hotelling_t2(rows), pca.q_residuals(rows)]
    for values in map(lib.host, [*found, analysis.cos2(pca, rows)]):
        assert np.isfinite(values[:100]).all()
        assert np.isnan(values[100:]).all()
    assert_close(pca.score(rows), pca.score(lib.array(X[:100])), rtol=1e-6)
    assert not lib.host(pca.outliers(rows, 0.5))[100:].any()
    if missing == "impute":
        assert_close(lib.host(pca.transform(rows))[100:], 0, atol=1e-6)
    with pytest.raises(ValueError, match="no rows with values"):
        pca.score(lib.array(X[100:]))


@pytest.mark.parametrize(
    ("shape", "noise"),
    [((5000, 20), 0.5), ((1500, 100), 0.5), ((5000, 20), np.geomspace(0.1, 1, 20))],
    ids=["narrow", "broad", "uneven noise"],
)
@pytest.mark.parametrize("new_holes", [0, 0.4, 0.8])
def test_outliers_keeps_its_level(lib, shape, noise, new_holes):
    n, d = shape
    complete = planted(n + 15_000, d, 3, noise)
    pca = imputed(lib, with_holes(complete[:n], 0.3), 3)
    new = lib.array(with_holes(complete[n:], new_holes), np.float32)
    assert 0.006 < lib.host(pca.outliers(new)).mean() < 0.015


def test_impute_refuses_infinity_and_a_column_that_only_one_matrix_lacks(lib):
    X = with_holes(planted(500, 20, 3, 0.05), 0.1)
    X[:250, 4] = np.nan
    with pytest.raises(ValueError, match=r"matrix 0.*no values in column 4"):
        imputed(lib, X.reshape(2, 250, 20), 3, batched=True)
    X[:, 4] = np.inf
    with pytest.raises(ValueError, match="infinity in column 4"):
        imputed(lib, X, 3)


@pytest.mark.parametrize("shape", [(300, 100), (300, 20)])
@pytest.mark.parametrize("k", [3, 6])
def test_exact_low_rank_has_nulls_and_no_false_alarms(lib, dtype, shape, k):
    complete = planted(*shape, 3, 0)
    pca = imputed(lib, with_holes(complete, 0.01), k, dtype)
    assert np.count_nonzero(lib.host(pca.explained_variance_)) == 3
    assert lib.host(pca.noise_variance_) == 0
    assert lib.host(pca.outliers(lib.array(complete, dtype))).mean() < 0.03


@pytest.mark.parametrize(("shape", "k"), [((8, 20), 6), ((20, 5), 5)])
def test_nearly_all_components_of_a_small_table(lib, shape, k):
    X = datasets.noise(*shape)
    X[0, 0] = np.nan
    pca = imputed(lib, X, k)
    assert not lib.host(pca.outliers(lib.array(X, np.float32), 1e-4)).any()


@pytest.mark.parametrize(
    ("n", "d", "rank", "k", "holes"),
    [(100, 100, 3, 20, 0.3), (200, 50, 3, 10, 0.5), (1000, 200, 30, 5, 0.5)],
)
def test_outliers_keeps_its_level_when_k_is_not_the_rank(lib, n, d, rank, k, holes):
    shares = []
    for seed in range(3):
        complete = planted(n + 2000, d, rank, 0.5, seed).astype(np.float32)
        pca = imputed(lib, with_holes(complete[:n], holes), k)
        new = (complete[n:], with_holes(complete[n:], holes))
        shares.append([lib.host(pca.outliers(lib.array(x))).mean() for x in new])
    assert np.all((np.mean(shares, axis=0) > 0.003) & (np.mean(shares, axis=0) < 0.02))


@pytest.mark.main_path  # the one there that imputes by factors
def test_the_noise_of_few_rows(lib):
    complete = planted(20, 500, 1, 0.1)
    assert_as_complete(lib, imputed(lib, with_holes(complete, 0.5), 1), complete, 0.15, 1)


def test_heavy_weights_on_few_rows_converge(lib):
    complete = planted(6, 70, 1, 0.1)
    X = np.r_[complete[:1], with_holes(complete[1:], 0.5)]
    pca = imputed(lib, X, 1, weights=np.full(6, 10))
    expected = SVD(complete, np.full(6, 10)).variances[:1]
    assert_close(lib.host(pca.explained_variance_), expected, rtol=0.3)
