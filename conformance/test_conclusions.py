"""anypca.analysis, against closed forms, planted truths and direct computation."""

import numpy as np
import pytest
from scipy import linalg, optimize, stats
from sklearn.datasets import load_wine

from anypca import PCA, analysis

from . import datasets
from .oracle import SVD, assert_close, signed, slack

DATA = datasets.decaying(60, 8) * np.arange(1, 9)


@pytest.mark.parametrize("holes", [0, 0.3])
@pytest.mark.parametrize("spectrum", ["planted", "decaying"])
def test_pvalues_of_gaussian_rows_are_uniform(lib, spectrum, holes):
    planted = spectrum == "planted"
    X = datasets.planted(12_000, 30, 3, 0.5) if planted else datasets.decaying(12_000, 30)
    pca = PCA(3, missing="impute").fit(lib.array(X[:8000], np.float32))
    new = lib.array(datasets.with_holes(X[8000:], holes), np.float32)
    found = analysis.Monitoring(*map(lib.host, analysis.monitor(pca, new, 0.05)))
    for pvalues, beyond in [
        (found.t2_pvalue, found.t2 > found.t2_limit),
        (found.q_pvalue, found.q > found.q_limit),
    ]:
        assert stats.kstest(pvalues, "uniform").statistic < 0.04
        assert np.array_equal(beyond, pvalues < 1 - 0.95**0.5)
    assert np.array_equal(found.flagged, lib.host(pca.outliers(new, 0.05)))
    assert_close(found.q, lib.host(pca.q_residuals(new)), rtol=1e-5)
    assert_close(found.t2, lib.host(pca.hotelling_t2(new)), rtol=1e-5)


@pytest.mark.main_path
def test_with_nothing_discarded_t2_takes_the_whole_level(lib, dtype):
    X = lib.array(DATA, dtype)
    found = analysis.monitor(PCA().fit(X), X, 0.05, fitted=False)
    textbook = 8 * 59 * 61 / (60 * 52) * stats.f.isf(0.05, 8, 52)
    assert_close(lib.host(found.t2_limit), np.full(60, textbook), rtol=slack(dtype))
    assert np.all(lib.host(found.q_limit) == np.inf)
    assert np.all(lib.host(found.q_pvalue) == 1)


@pytest.mark.parametrize("holes", [0, 0.25])
def test_blame_is_the_fall_from_correcting_one_feature(lib, dtype, holes):
    pca = PCA(3, scale=True, missing="impute").fit(lib.array(DATA, dtype))
    rows, svd = datasets.with_holes(DATA[:6], holes), SVD(DATA, scale=True)
    found = analysis.blame(pca, lib.array(rows, dtype))
    V, noise = svd.axes[:3], svd.variances[3:].mean()
    covariance = V.T * (svd.variances[:3] - noise) @ V + noise * np.eye(8)
    expected = np.full((2, 6, 8), np.nan)
    for index, x in enumerate((rows - svd.mean) / svd.scale):
        seen = np.flatnonzero(~np.isnan(x))
        beyond = np.eye(len(seen)) - np.linalg.pinv(V[:, seen]) @ V[:, seen]
        within = np.linalg.inv(covariance[np.ix_(seen, seen)]) - beyond / noise
        for table, M in zip(expected, (within, beyond), strict=True):
            for j, step in zip(seen, np.eye(len(seen)), strict=True):
                best = x[seen] - step * (step @ M @ x[seen]) / (step @ M @ step)
                table[index, j] = x[seen] @ M @ x[seen] - best @ M @ best
    np.testing.assert_allclose([*map(lib.host, found)], expected, atol=100 * slack(dtype))


@pytest.mark.main_path
def test_a_step_in_one_sensor_is_blamed_on_that_sensor(lib):
    X = datasets.planted(60 + 8, 8, 3, 0.2).astype(np.float32)
    pca, faulty = PCA(3).fit(lib.array(X[:60])), lib.array(X[60:] + 8 * np.eye(8), "f4")
    assert lib.host(analysis.monitor(pca, faulty).flagged).all()
    assert list(lib.host(analysis.blame(pca, faulty).q).argmax(axis=1)) == list(range(8))


@pytest.mark.main_path
@pytest.mark.parametrize("scale", [False, True])
def test_interpretation(lib, dtype, scale):
    svd, X = SVD(DATA, scale=scale), lib.array(DATA, dtype)
    pca, V = PCA(3, scale=scale, whiten="zca").fit(X), signed(svd.axes[:3])
    scores, close = svd.standardised @ V.T, {"atol": 10 * slack(dtype)}
    assert_close(lib.host(analysis.feature_contributions(pca)), V.T**2, **close)
    lengths = np.sum(svd.standardised**2, axis=1, keepdims=True)
    assert_close(lib.host(analysis.cos2(pca, X)), scores**2 / lengths, **close)

    extra = np.c_[DATA[:, 0] ** 2, datasets.noise(60) * 1e-20, np.full(60, 0.1)]
    expected = np.r_[np.corrcoef(extra[:, :2].T, scores.T)[:2, 2:], np.zeros((1, 3))]
    found = analysis.correlations(pca, X, lib.array(extra, dtype))
    assert_close(lib.host(found), expected, **close)
    assert_close(lib.host(analysis.correlations(pca, X, extra[:, 0])), expected[:1], **close)


def varimax_by_search(loadings, normalize):
    """The best of a general optimiser's runs over all rotations."""
    k = loadings.shape[1]
    rows = loadings / np.linalg.norm(loadings, axis=1, keepdims=True) ** normalize

    def turn(angles):
        skew = np.zeros((k, k))
        skew[np.triu_indices(k, 1)] = angles
        return linalg.expm(skew - skew.T)

    def loss(angles):
        return -np.var((rows @ turn(angles)) ** 2, axis=0).sum() / np.mean(rows**4)

    starts = datasets.noise(4, k * (k - 1) // 2)
    runs = [optimize.minimize(loss, start, tol=1e-12) for start in starts]
    return loadings @ turn(min(runs, key=lambda run: run.fun).x)


def accounted_for(loadings, plain):
    """Each column's covariances with the features, times its loadings on them."""
    inverse = np.linalg.pinv(loadings)
    return np.diag(inverse @ plain @ plain.T @ loadings)


def in_order(loadings, plain):
    return signed(loadings.T[np.argsort(-accounted_for(loadings, plain))]).T


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("method", ["varimax", "promax"])
def test_rotation(lib, dtype, method, normalize):
    X = datasets.planted(60, 8, 3, 0.5)
    svd, pca = SVD(X, scale=True), PCA(3, scale=True).fit(lib.array(X, dtype))
    plain = signed(svd.axes[:3]).T * np.sqrt(svd.variances[:3])
    expected = varimax_by_search(plain, normalize)
    if method == "promax":
        weighed = expected / (np.linalg.norm(plain, axis=1, keepdims=True) if normalize else 1)
        mix = np.linalg.pinv(weighed) @ (weighed**4 * np.sign(weighed))
        expected = expected @ mix * np.sqrt(np.diag(np.linalg.inv(mix.T @ mix)))
    expected, close = in_order(expected, plain), {"atol": max(10 * slack(dtype), 2e-5)}

    found = analysis.rotate(pca, method, normalize)
    assert_close(lib.host(found.loadings), expected, **close)
    assert_close(plain @ lib.host(found.rotation), expected, **close)
    assert_close(lib.host(found.variances), accounted_for(expected, plain), **close)
    assert_close(lib.host(found.variances).sum(), svd.variances[:3].sum(), **close)
    scores = lib.host(found.transform(lib.array(X, dtype)))
    assert_close(scores.var(axis=0, ddof=1), 1, **close)
    rebuilt = svd.standardised @ svd.axes[:3].T @ svd.axes[:3]
    assert_close(scores @ expected.T, rebuilt, atol=10 * close["atol"])


def test_varimax_leaves_a_saddle(lib, dtype):
    """Two correlated features start where the criterion is least."""
    X = datasets.noise(60, 2) @ [[1, 0.5], [0, 1]]
    found = lib.host(analysis.rotate(PCA(scale=True).fit(lib.array(X, dtype))).loadings)
    half = np.arcsin(np.corrcoef(X.T)[0, 1]) / 2
    assert_close(np.sort(found), [[np.sin(half), np.cos(half)]] * 2, atol=1e-4)


@pytest.mark.parametrize("small", [0.3, 1e-4, 1e-11])
def test_angles(lib, dtype, small):
    if small < 1e3 * np.finfo(dtype).eps:
        small = 1e-4
    turns, rotation = np.array([small, 1.2, np.pi / 2 - small]), datasets.rotation(8, 8)
    first = np.eye(8)[:4]
    second = np.c_[np.diag(np.cos(turns)), np.zeros((3, 2)), np.diag(np.sin(turns))]

    def spanning(rows):
        sizes = np.linspace(2, 1, len(rows))[:, None]
        cells = np.r_[rows * sizes, -rows * sizes] @ rotation
        return PCA(len(rows)).fit(lib.array(cells, dtype))

    a, b = spanning(first), spanning(second)
    for found in (analysis.angles(a, b), analysis.angles(b, a.to(np))):
        assert_close(lib.host(found), turns, atol=10 * np.finfo(dtype).eps)


def test_bootstrap_intervals_cover_the_truth(lib):
    deviations, covered = np.array([3, 2, 1.3, 0.8, 0.5, 0.5]), []
    axes = datasets.rotation(6, 6)
    for seed in range(40):
        X = lib.array(datasets.noise(200, 6, seed=seed) * deviations @ axes.T, np.float32)
        pca = PCA(3).fit(X)
        signs = np.sign(np.sum(lib.host(pca.components_).T * axes[:, :3], axis=0))
        variances = deviations[:3] ** 2
        truths = [variances, variances / np.sum(deviations**2)]
        truths += [axes[:, :3] * deviations[:3] * signs]
        found = analysis.bootstrap(pca, X, 200, 0.8, random_state=seed)
        ends = [map(lib.host, interval) for interval in found]
        covered += [[np.mean(~((x < a) | (b < x))) for (a, b), x in zip(ends, truths, strict=True)]]
    assert_close(np.mean(covered, axis=0), 0.8, atol=0.08)


@pytest.mark.parametrize("mean_weight", [1, 20])
def test_a_bootstrap_with_a_surveys_weights_keeps_its_level(lib, mean_weight):
    variances, covered = np.array([9, 3, 1, 0.3]), []
    for seed in range(60):
        X = lib.array(datasets.noise(200, 4, seed=seed) * variances**0.5, np.float32)
        weights = mean_weight * np.exp(datasets.noise(200, seed=seed + 100) - 0.5)
        pca = PCA(3).fit(X, sample_weight=weights)
        found = analysis.bootstrap(pca, X, 200, random_state=seed, sample_weight=weights)
        low, high = map(lib.host, found.explained_variance)
        covered.append((low < variances[:3]) & (variances[:3] < high))
    assert 0.88 <= np.mean(covered) < 0.99


@pytest.mark.parametrize("variances", [[5, 4.5, 4, 1, 0.5, 0.25], [1] * 6])
def test_loadings_that_the_data_cannot_fix_get_no_interval(lib, variances):
    truth, missed = np.diag(np.sqrt(variances))[:, :4], []
    for seed in range(30):
        X = lib.array(datasets.noise(100, 6, seed=seed) * np.sqrt(variances), "f4")
        pca = PCA(4).fit(X)
        low, high = map(lib.host, analysis.bootstrap(pca, X, 200).loadings)
        signed_truth = truth * np.sign(np.diag(lib.host(pca.components_)))
        missed.append((signed_truth < low) | (high < signed_truth))
        assert variances[3] == variances[0] or seed > 0 or np.isfinite(low[:, 3]).all()
    assert np.mean(missed, axis=(0, 1)).max() < 0.12


def test_a_bootstrap_refuses_other_rows_and_ambiguous_weights(lib):
    X, weights = lib.array(DATA, np.float32), np.arange(60) % 4
    plain, weighted = PCA(2).fit(X), PCA(2).fit(X, sample_weight=weights)
    for pca, rows in [(plain, DATA[::2]), (plain, DATA[:, ::-1]), (weighted, DATA)]:
        with pytest.raises(ValueError, match="does not reproduce"):
            analysis.bootstrap(pca, lib.array(rows, np.float32), 9, sample_weight=1)
    with pytest.raises(ValueError, match="frequency_weights=True"):
        analysis.bootstrap(weighted, X, 9, sample_weight=weights)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_correlations_after_a_weighted_fit(lib, dtype, how):
    X, weights = lib.array(DATA, dtype), np.arange(60) % 4
    pca = getattr(PCA(2, scale=True), how)(X, sample_weight=weights).truncate()
    repeated = np.repeat(DATA, weights, axis=0)
    svd = SVD(repeated, scale=True)
    scores = (DATA - svd.mean) / svd.scale @ signed(svd.axes[:2]).T
    for given, counts in [(weights, weights), (1, 1)]:
        expected = np.corrcoef(np.repeat(np.c_[DATA, scores], counts, axis=0).T)[:8, 8:]
        found = analysis.correlations(pca, X, X, sample_weight=given)
        assert_close(lib.host(found), expected, atol=10 * slack(dtype))
    with pytest.raises(ValueError, match="fitted with weights"):
        analysis.correlations(pca, X, X)


def test_parallel_analysis_advises_scaling_where_units_hide_everything(lib):
    with pytest.raises(ValueError, match="scale=True"):
        PCA("parallel").fit(lib.array(load_wine().data, np.float32))
    noise = lib.array(datasets.noise(178, 13), np.float32)
    assert PCA("parallel").fit(noise).n_components_ == 0


def test_a_bootstrap_is_seeded_and_follows_flips(lib, dtype):
    X = lib.array(datasets.spread(60, 8, [9, 3, 1]), dtype)
    pca = PCA(2, scale=True).fit(X)
    first = analysis.bootstrap(pca, X, 30, random_state=1)
    other = analysis.bootstrap(pca, X, 30, random_state=2)
    with lib.current():
        pca.components_ *= -1
    flipped = analysis.bootstrap(pca, X, 30, random_state=1)
    assert lib.host(first.loadings.low).dtype == dtype
    assert np.array_equal(lib.host(flipped.loadings.low), -lib.host(first.loadings.high))
    assert not np.array_equal(lib.host(other.loadings.low), lib.host(first.loadings.low))


@pytest.mark.parametrize("shape", [(500, 20), (40, 300)])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_parallel_analysis_finds_a_planted_rank(lib, shape, scale, how):
    X = lib.array(datasets.planted(*shape, 3, 1.5), np.float32)
    assert getattr(PCA("parallel", scale=scale), how)(X).n_components_ == 3


def test_parallel_analysis_finds_something_in_a_twentieth_of_noise(lib):
    noise = datasets.noise(120, 30, 5) * [1, 10, 100, 1, 1]
    found = [
        PCA("parallel", scale=True, random_state=seed).fit(lib.array(X, "f4")).n_components_
        for seed, X in enumerate(noise)
    ]
    assert 0.01 < np.mean(np.array(found) > 0) < 0.11


def test_a_model_that_cannot_answer(lib):
    X = lib.array(DATA, np.float32)
    pca, stack = PCA(3).fit(X), PCA(2, batched=True).fit(lib.xp.reshape(X, (2, 30, 8)))
    rank_one = PCA(2).fit(lib.array(datasets.spread(60, 8, [1]), np.float32))
    for call, message in [
        (lambda: analysis.rotate(pca.truncate(1)), "at least 2 components"),
        (lambda: analysis.rotate(rank_one), "1 such of 2"),
        (lambda: analysis.rotate(pca, "geomin"), "'varimax', 'promax', 'oblimin'"),
        (lambda: analysis.angles(pca, PCA(3).fit(X[:, :5])), "equal width.*5.*8"),
        (lambda: analysis.correlations(pca, X, np.ones(59)), r"\(59,\).*\(60,\)"),
        (lambda: analysis.bootstrap(pca, X, level=95), "level must be"),
        (lambda: analysis.bootstrap(pca, X, 1), "n_resamples must be"),
        (lambda: analysis.monitor(stack, X), "monitor describes one model"),
        (lambda: analysis.blame(stack, X), "stack"),
        (lambda: analysis.cos2(stack, X), "stack"),
        (lambda: analysis.rotate(stack), "stack"),
        (lambda: analysis.bootstrap(stack, X), "stack"),
        (lambda: analysis.feature_contributions(PCA()), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def in_groups(groups, size, correlation, seed):
    """Each group of columns follows a factor of its own, and the factors correlate."""
    draws = datasets.noise(500, groups + 1 + groups * size, seed=seed)
    factors = (1 - correlation) ** 0.5 * draws[:, :groups] + correlation**0.5 * draws[:, [groups]]
    return np.repeat(factors, size, axis=1) + 0.5 * draws[:, groups + 1 :]


@pytest.mark.parametrize("method", ["varimax", "promax", "oblimin"])
@pytest.mark.parametrize("groups", [2, 3, 4])
def test_a_rotation_finds_equal_groups_of_columns(lib, method, groups):
    for seed, correlation in enumerate([0, 0.3, 0.5, 0.7]):
        X = lib.array(in_groups(groups, 5, correlation, seed), np.float32)
        loadings = lib.host(analysis.rotate(PCA(groups, scale=True).fit(X), method).loadings)
        own = abs(loadings).argmax(axis=1).reshape(groups, 5)
        assert np.all(own == own[:, :1])
        assert sorted(own[:, 0]) == list(range(groups))


def test_promax_of_unscaled_wine_gives_the_correlations_of_psych(lib, dtype):
    pca = PCA(3).fit(lib.array(load_wine().data, dtype))
    found = analysis.rotate(pca, "promax")
    correlations = abs(lib.host(found.correlations)[np.triu_indices(3, 1)])
    assert_close(np.sort(correlations), [0.21, 0.23, 0.47], atol=0.01)
    assert_close(
        lib.host(found.variances).sum(), SVD(load_wine().data).variances[:3].sum(), rtol=1e-4
    )


@pytest.mark.parametrize("normalize", [False, True])
def test_promax_gives_a_correlation_matrix_whatever_the_units(lib, dtype, normalize):
    for k in (2, 5, 9):
        pca = PCA(k).fit(lib.array(load_wine().data, dtype))
        found = lib.host(analysis.rotate(pca, "promax", normalize).correlations)
        assert_close(np.diag(found), 1, rtol=1e-6)
        assert np.linalg.eigvalsh(found)[0] > 0
