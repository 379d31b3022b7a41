"""Models with no variance left outside their span: rows that leave it, and rounding."""

import io

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from anypca import PCA, analysis
from anypca import functional as F
from anypca.convert import from_functional, to_functional

from . import datasets
from .oracle import assert_close, slack


def flows(n, seed=0):
    """Four flows and their total."""
    parts = 100 + datasets.noise(n, 4, seed=seed) * [20, 10, 5, 3]
    return np.c_[parts, parts.sum(axis=1)]


def fitted(lib, X, how, k=None, **parameters):
    pca, n = PCA(k, **parameters), len(X)
    if how == "stream":
        return pca.fit_batches(lib.array(part) for part in np.array_split(X, 3))
    if how == "weights":
        return pca.fit(lib.array(X), sample_weight=1000 * np.exp(datasets.noise(n) / 2))
    if how == "holes":
        return pca.set_params(missing="impute").fit(lib.array(datasets.with_holes(X, 0.05)))
    return pca.fit(lib.array(X))


def densities(lib, pca, X):
    return lib.host(pca.score_samples(lib.array(X)))


@pytest.mark.parametrize("k", [pytest.param(4, marks=pytest.mark.main_path), None])
def test_a_total_that_is_short_is_flagged(lib, dtype, k):
    pca, new = fitted(lib, flows(2000).astype(dtype), "fit", k), flows(1000, 1)
    short = (new - [0, 0, 0, 0, 2]).astype(dtype)
    assert np.all(densities(lib, pca, short) == -np.inf)
    assert lib.host(pca.outliers(lib.array(short))).all()
    assert lib.host(pca.outliers(lib.array(new, dtype))).mean() < 0.025


@pytest.mark.arithmetic
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("how", ["fit", "stream", "weights", "holes"])
def test_rounding_is_not_flagged_and_a_fault_is(lib, dtype, widest, how, scale):
    X = flows(2000).astype(dtype)
    pca = fitted(lib, X, how, 4, scale=scale)
    assert np.isfinite(densities(lib, pca, X)).all()
    for kind in {np.float32, widest}:
        new = flows(1000, 1).astype(kind)
        far = 100 + (flows(1000, 1) - [100, 100, 100, 100, 400]) * 1e4 + [0, 0, 0, 0, 300]
        assert np.isfinite(densities(lib, pca, np.r_[new, far.astype(kind)])).all()
        new[:, 4] -= 2
        assert np.all(densities(lib, pca, new) == -np.inf)


@pytest.mark.parametrize("scale", [False, True])
def test_rows_with_missing_values_are_judged_by_those_they_have(lib, dtype, scale):
    def table(n, seed):
        return np.c_[flows(n, seed), datasets.noise(n, 2, seed=seed + 5)].astype(dtype)

    pca = fitted(lib, table(2000, 0), "holes", 6, scale=scale)
    new = datasets.with_holes(table(600, 1), 0.15)
    assert np.isfinite(densities(lib, pca, new)).all()
    assert lib.host(pca.outliers(lib.array(new))).mean() < 0.03
    new[:, 4] -= 2
    shows = ~np.isnan(new[:, :5]).any(axis=1)
    assert np.array_equal(densities(lib, pca, new) == -np.inf, shows)
    assert lib.host(pca.outliers(lib.array(new)))[shows].all()


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("how", ["fit", "stream"])
def test_a_dead_column_that_comes_alive(lib, dtype, how, scale):
    X = np.insert(datasets.noise(5000, 3), 1, 0, axis=1).astype(dtype)
    pca, new = fitted(lib, X, how, scale=scale), X[:3] * 0.1
    new[1:, 1] = 1e6, 0.1
    found = analysis.Monitoring(*map(lib.host, analysis.monitor(pca, lib.array(new))))
    assert found.flagged.tolist() == (found.q > found.q_limit).tolist() == [False, True, True]
    assert found.q_pvalue.tolist() == [1, 0, 0]
    assert_close(found.q[1:], [1e12, 0.01], rtol=1e-4)
    assert lib.host(analysis.blame(pca, lib.array(new)).q)[1:].argmax(axis=1).tolist() == [1, 1]
    assert pca.score(lib.array(new)) == -np.inf


def test_rows_inside_the_span_have_the_density_of_the_singular_gaussian(lib, dtype):
    X, new = flows(500), flows(50, 1)
    expected = multivariate_normal(X.mean(axis=0), np.cov(X.T), allow_singular=True).logpdf(new)
    found = densities(lib, fitted(lib, X.astype(dtype), "fit"), new.astype(dtype))
    assert_close(found, expected, rtol=slack(dtype))


def test_loud_columns_do_not_hide_a_fault_among_quiet_ones(lib, float64, dtype):
    def table(n, seed):
        stamps = 1.7e9 + 1e6 * datasets.noise(n, 2, seed=seed + 7) @ [[1, 1], [0, 0.5]]
        return np.c_[stamps, np.full(n, 1e9), flows(n, seed)].astype(dtype)

    pca, new = fitted(lib, table(2000, 0), "fit"), table(300, 1)
    assert np.isfinite(densities(lib, pca, new)).all()
    new[:, -1] -= 2
    assert np.all(densities(lib, pca, new) == -np.inf)


def test_float64_sees_a_fault_that_float32_could_not(lib, float64):
    pca, new = fitted(lib, flows(2000), "fit"), flows(100, 1) - [0, 0, 0, 0, 1e-6]
    assert np.all(densities(lib, pca, new) == -np.inf)


@pytest.mark.parametrize("how", ["fit", "stream"])
def test_a_fitted_row_that_holds_all_the_null_variance_is_inside(lib, dtype, how):
    """Raise one row's total until the fit sees it. Until then that row must pass."""
    nulls = 0
    for size in np.geomspace(1e-13, 1, 14):
        X = flows(5000)
        X[7, 4] += size
        pca = fitted(lib, X := X.astype(dtype), how)
        nulls += lib.host(pca.explained_variance_)[-1] == 0
        assert np.isfinite(densities(lib, pca, X)).all(), size
    assert 0 < nulls < 14


def test_a_moved_saved_or_converted_model_keeps_its_margin(lib, widest):
    X, new = flows(2000), flows(300, 1).astype(widest)
    narrow, wide = (fitted(lib, X.astype(kind), "fit") for kind in (np.float32, widest))
    narrow.save(file := io.BytesIO())
    file.seek(0)
    there = {"namespace": lib.module, "device": lib.device}
    widened = {"dtype": lib.xp.float64} if lib.has_float64 else {}
    for pca in [
        PCA.load(file).to(**there),
        narrow.to(**there, **widened),
        wide.to(**there, dtype=lib.xp.float32).to(**there, **widened),
        wide.truncate(4),
        from_functional(to_functional(narrow)),
    ]:
        assert np.isfinite(densities(lib, pca, new)).all()
        assert np.all(densities(lib, pca, (new - [0, 0, 0, 0, 2]).astype(widest)) == -np.inf)


def test_half_precision_rows_are_allowed_their_own_rounding(lib):
    if not hasattr(lib.xp, "float16"):
        pytest.skip("the library has no float16")
    pca, new = fitted(lib, flows(2000).astype("f4"), "fit"), flows(300, 1)
    assert np.isfinite(densities(lib, pca, new.astype("f2"))).all()
    assert np.all(densities(lib, pca, (new - [0, 0, 0, 0, 20]).astype("f2")) == -np.inf)


def test_only_the_singular_matrix_of_a_stack_flags(lib, dtype):
    X = np.stack([flows(500), flows(500) + 3 * datasets.noise(500, 5, seed=3)]).astype(dtype)
    pca = PCA(4, batched=True).fit(lib.array(X))
    found = densities(lib, pca, (X - [0, 0, 0, 0, 2]).astype(dtype))
    assert np.all(found[0] == -np.inf)
    assert np.isfinite(found[1]).all()


@pytest.mark.arithmetic
@pytest.mark.parametrize("scale", [False, True])
def test_the_search_for_k_on_wide_data_finds_the_planted_rank(lib, dtype, scale):
    X = (datasets.planted(40, 300, 3, 0.5) + 5).astype(dtype)
    models = [fitted(lib, X[:32], "fit", k, scale=scale) for k in (2, 3, 4, 31, 32)]
    scores = [pca.score(lib.array(X[32:])) for pca in models]
    assert np.argmax(scores) == 1
    assert scores[3:] == [-np.inf] * 2
    assert all(np.isfinite(densities(lib, pca, X[:32])).all() for pca in models)


@pytest.mark.parametrize(("n", "d", "k"), [(10, 30, None), (10, 30, 9), (10, 10, None)])
def test_outlier_tests_refuse_a_span_that_only_few_rows_made_small(lib, n, d, k):
    X = lib.array(datasets.noise(n, d), np.float32)
    for test in (PCA.outliers, analysis.monitor):
        with pytest.raises(ValueError, match=r"10 rows.*fewer components"):
            test(PCA(k).fit(X), X)
    assert not lib.host(PCA(3).fit(X).outliers(X, 1e-4)).any()


def ridge_zca(X, new, ridge, scale):
    divisor = X.std(axis=0, ddof=1) if scale else 1
    variances, axes = np.linalg.eigh(np.cov((X / divisor).T))
    matrix = axes * (variances + ridge * variances[-1]) ** -0.5 @ axes.T
    return (new - X.mean(axis=0)) / divisor @ matrix


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("how", [pytest.param("fit", marks=pytest.mark.main_path), "stream"])
def test_ridge_zca_covers_all_directions_however_few_the_rows(lib, dtype, how, scale):
    X, new = np.split(datasets.decaying(40, 60).astype(dtype), [20])
    expected, options = (
        ridge_zca(X * 1.0, new, 1e-3, scale),
        {"whiten": "zca", "whiten_ridge": 1e-3},
    )
    pca, close = fitted(lib, X, how, scale=scale, **options), {"atol": 100 * slack(dtype)}
    found = pca.transform(lib.array(new))
    assert_close(lib.host(found), expected, **close)
    assert_close(lib.host(pca.inverse_transform(found)), new, **close)
    weight, bias = map(lib.host, pca.affine())
    assert_close(new @ weight.T + bias, expected, **close)
    assert_close(lib.host(pca.truncate(19).transform(lib.array(new))), expected, **close)

    model = F.fit(lib.array(X), scale=scale)
    found = F.transform(model, lib.array(new), **options)
    assert_close(lib.host(found), expected, **close)
    assert_close(lib.host(F.inverse_transform(model, found, **options)), new, **close)


@pytest.mark.parametrize("unit", [1, 1e-25])
def test_ridge_zca_that_discarded_variance_stays_in_its_span(lib, unit):
    X = lib.array(datasets.decaying(20, 60) * unit, np.float32)
    options = {"whiten": "zca", "whiten_ridge": 1e-3}
    pca = PCA(5, **options).fit(X)
    converted = from_functional(to_functional(pca)).set_params(**options)
    for found in (pca.transform(X), converted.transform(X), F.transform(F.fit(X, 5), X, **options)):
        assert np.linalg.matrix_rank(lib.host(found), tol=1e-3) == 5


@pytest.mark.parametrize(("k", "noise"), [(5, 0.0), (None, 1.0)])
def test_an_assigned_noise_variance_does_not_affect_zca(lib, k, noise):
    X, new = (lib.array(x, np.float32) for x in np.split(datasets.decaying(40, 60), [20]))
    pca = PCA(k, whiten="zca", whiten_ridge=1e-3).fit(X)
    before, pca.noise_variance_ = lib.host(pca.transform(new)), noise
    for each in (pca, PCA().load_state_dict(pca.state_dict())):
        assert_close(lib.host(each.transform(new)), before, atol=1e-5)


@pytest.mark.parametrize("gram", [False, True])
def test_what_a_common_signal_leaves_behind_is_null(lib, float64, gram):
    """Taking each row's mean out leaves the rounding of the signal, a hundred times as large."""
    X = 1e-5 * datasets.noise(300, 64) + 1e-3 * datasets.noise(300, 1, seed=1)
    X -= X.mean(axis=1, keepdims=True)
    pca = PCA(whiten=True, svd_solver="gram_eigh" if gram else "auto")
    scores = lib.host(pca.fit_transform(lib.array(X)))
    assert_close(scores.var(axis=0, ddof=1), [1] * 63 + [0], atol=1e-9)
    assert np.isfinite(densities(lib, pca, X)).all()


@pytest.mark.parametrize("unit", [1, 100])
def test_rows_with_fewer_values_than_the_rank_get_their_conditional_mean(lib, dtype, unit):
    X = np.c_[flows(500) * unit, datasets.noise(500, 2, seed=5)].astype(dtype)
    pca, rows = PCA(6, missing="impute").fit(lib.array(X)), X[:20].copy()
    rows[:, [0, 1, 3]] = np.nan
    seen, C = [2, 4, 5, 6], np.cov(X.T)
    centred = (X - X.mean(axis=0, dtype=float))[:20, seen]
    solved = np.linalg.solve(C[np.ix_(seen, seen)], centred.T).T
    filled = lib.host(pca.impute(lib.array(rows)))
    assert_close(filled, X.mean(axis=0, dtype=float) + solved @ C[seen], atol=0.05 * unit)
    t2 = lib.host(pca.hotelling_t2(lib.array(rows)))
    assert_close(t2, np.sum(solved * centred, axis=1), rtol=0.01)


@pytest.mark.parametrize("how", ["fit", "refit", "one batch", "two batches", "merge"])
@pytest.mark.parametrize("weight", [1e-4, 1e-12, 1e-25])
@pytest.mark.parametrize("k", [3, None])
def test_no_fitted_row_is_outside_whatever_its_weight(lib, dtype, how, weight, k):
    rows, weights = datasets.planted(60, 8, 3, 0), np.r_[weight, np.ones(59)]
    rows[0, 0] += min(1, np.finfo(dtype).eps * 10 / weight**0.5)
    X = lib.array(rows, dtype)
    if how in ("fit", "refit"):
        pca = PCA(k, scale=how == "refit").fit(X, sample_weight=weights).refit(scale=False)
    elif how == "one batch":
        pca = PCA(k).partial_fit(X, sample_weight=weights)
    else:
        pca, rest = PCA(k).partial_fit(X[:1, :], sample_weight=weight), X[1:, :]
        pca = pca.merge(PCA(k).fit(rest)) if how == "merge" else pca.partial_fit(rest)
    assert np.isfinite(lib.host(pca.score_samples(X))).all()


def test_a_light_row_inside_the_span_hides_no_fault(lib, dtype):
    rows = datasets.planted(60, 8, 3, 0)
    pca = PCA().fit(lib.array(rows, dtype), sample_weight=np.r_[1e-20, np.ones(59)])
    rows[1, 0] += 0.01
    assert np.array_equal(
        np.isinf(lib.host(pca.score_samples(lib.array(rows, dtype)))), np.arange(60) == 1
    )


def test_a_light_row_in_one_matrix_of_a_stack(lib):
    rows = np.stack([datasets.planted(60, 8, 3, 0)] * 2)
    rows[0, 0, 0] += 1
    X = lib.array(rows, np.float32)
    pca = PCA(batched=True).fit(X, sample_weight=np.r_[1e-12, np.ones(59)])
    found = lib.host(pca.score_samples(lib.array(rows[[0, 0]], np.float32)))
    assert np.array_equal(np.argwhere(np.isinf(found)), [[1, 0]])
