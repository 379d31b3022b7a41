"""Choosing k, finding inliers, and steadying signs and scores, against loops and planted truths."""

import numpy as np
import pytest
from scipy import optimize
from sklearn.datasets import load_iris

from anypca import PCA, analysis

from . import datasets
from .oracle import SVD, assert_close, signed, slack

DATA = datasets.planted(36, 7, 2, 0.5) * np.arange(1, 8) + 5
FOLDS = np.arange(36) % 3


def press_by_a_loop(X, k, folds, weights, *, center=True, scale=False):
    """One least-squares fit for each value and count."""
    options = {"center": center, "scale": scale}
    units, press = SVD(X, weights, **options).scale, np.zeros(k + 1)
    for fold in set(folds):
        svd = SVD(X[folds != fold], weights[folds != fold], **options)
        for x, weight in zip(X[folds == fold], weights[folds == fold], strict=True):
            x = (x - svd.mean) / svd.scale
            for count, j in np.ndindex(k + 1, len(x)):
                V, rest = svd.axes[:count].T, np.arange(len(x)) != j
                guess = V[j] @ np.linalg.lstsq(V[rest], x[rest])[0]
                press[count] += weight * ((x[j] - guess) * (svd.scale / units * x**0)[j]) ** 2
    return press


@pytest.mark.main_path
def test_press_is_that_of_a_loop_of_least_squares_fits(lib, dtype):
    X = lib.array(DATA, dtype)
    found = analysis.cross_validate(PCA(4).fit(X), X, folds=lib.array(FOLDS, np.int32))
    expected = press_by_a_loop(DATA, 4, FOLDS, np.ones(36))
    assert_close(lib.host(found.press), expected, rtol=100 * slack(dtype))
    assert_close(lib.host(found.q2), 1 - expected / expected[0], rtol=1e3 * slack(dtype))
    assert found.best == expected.argmin()


@pytest.mark.parametrize(
    "options", [{"scale": True}, {"center": False}, {"scale": True, "center": False}], ids=str
)
@pytest.mark.parametrize("rows", [36, 9])
def test_press_with_options_and_weights(lib, widest, options, rows):
    data, folds, weights = DATA[:rows], FOLDS[:rows], 1.0 + np.arange(rows) % 4
    X, w = lib.array(data, widest), lib.array(weights, widest)
    pca = PCA(4, whiten=True, **options).fit(X, sample_weight=w)
    found = analysis.cross_validate(pca, X, folds=[*map(str, folds)], sample_weight=w)
    expected = press_by_a_loop(data, 4, folds, weights, **options)
    assert_close(lib.host(found.press), expected, rtol=1e3 * slack(widest))


def test_a_column_of_leverage_one_is_predicted_by_its_mean(lib, dtype):
    X = lib.array(DATA, dtype)
    q2 = lib.host(analysis.cross_validate(PCA().fit(X), X).q2)
    assert np.all(np.isfinite(q2))
    assert abs(q2[-1]) < slack(dtype)


@pytest.mark.parametrize(("n", "d"), [(200, 20), (40, 300)])
@pytest.mark.parametrize("rank", [0, 1, 3, 5])
def test_cross_validation_finds_the_planted_rank(lib, n, d, rank):
    X = lib.array(datasets.planted(n, d, rank, 0.7, seed=rank), np.float32)
    assert analysis.cross_validate(PCA(8).fit(X), X).best == rank


def test_cross_validation_of_rows_with_holes(lib):
    X = lib.array(datasets.with_holes(datasets.planted(120, 12, 2, 0.5), 0.1), np.float32)
    found = analysis.cross_validate(PCA(4, missing="impute").fit(X), X, folds=3)
    assert found.best == 2
    assert_close(lib.host(found.press)[0], np.nansum(np.nanvar(lib.host(X), 0)) * 108, rtol=0.06)


def test_replicates_in_one_fold_do_not_vouch_for_each_other(lib):
    X = np.repeat(datasets.planted(12, 40, 2, 0.7), 4, axis=0) + datasets.noise(48, 40) / 20
    X = lib.array(X, np.float32)
    pca = PCA(8).fit(X)
    assert analysis.cross_validate(pca, X).best == 8
    assert analysis.cross_validate(pca, X, folds=np.arange(48) // 12).best <= 3


def test_folds_follow_the_models_seed_and_any_unit(lib, widest):
    def q2(seed, unit=1.0):
        X = lib.array(DATA * unit, widest)
        return lib.host(analysis.cross_validate(PCA(3, random_state=seed).fit(X), X, folds=3).q2)

    assert np.array_equal(q2(1), q2(1))
    assert not np.array_equal(q2(1), q2(2))
    assert_close(q2(1, 1e-15), q2(1), atol=100 * slack(widest))


@pytest.mark.parametrize(
    ("folds", "cause"),
    [
        (37, "36 rows, which is too few for 37 folds"),
        (1, "at least 2"),
        (2.5, "an int"),
        (FOLDS[1:], "a label for each of 36 rows"),
        (FOLDS * 0, "2 different labels"),
        (np.where(FOLDS, FOLDS, np.nan), "missing labels"),
        (np.arange(36) > 0, "outside fold True"),
    ],
    ids=str,
)
def test_bad_folds(lib, folds, cause):
    X = lib.array(DATA, np.float32)
    with pytest.raises(ValueError, match=cause):
        analysis.cross_validate(PCA(2).fit(X), X, folds=folds)


def with_a_cluster(n, d, share, kind, seed=0):
    """Rank 3 and noise, with a cluster in the first rows."""
    rng, count = np.random.default_rng(seed), int(share * n)
    V = datasets.rotation(d, 4, seed).T
    X = rng.normal(size=(n, 3)) * [5, 4, 3] @ V[:3] + rng.normal(size=(n, d)) / np.sqrt(d)
    if kind == "point":
        X[:count] = X[:count] / 100
    X[:count] += {"in the span": 40 * V[2], "near": 2 * V[3]}.get(kind, 10 * V[3])
    if kind == "gross too":
        X[:5] += 1e3 * rng.normal(size=(5, d))
    return X + 7, count


@pytest.mark.main_path
def test_inliers_finds_a_cluster_that_has_turned_the_fit(lib):
    X, count = with_a_cluster(500, 20, 0.1, "beside")
    X = lib.array(X, np.float32)
    pca = PCA(3).fit(X)
    assert lib.host(pca.outliers(X))[:count].mean() < 0.5
    mask = analysis.inliers(pca, X)
    assert lib.host(mask).dtype == bool
    assert not lib.host(mask)[:count].any()
    assert lib.host(mask)[count:].mean() > 0.97
    assert lib.host(PCA(3).fit(X, sample_weight=mask).outliers(X))[:count].all()


@pytest.mark.parametrize("kind", ["beside", "near", "point", "in the span", "gross too"])
@pytest.mark.parametrize(("n", "d"), [(500, 20), (100, 300)])
def test_inliers_withstands_a_fifth_of_the_rows(lib, n, d, kind):
    X, count = with_a_cluster(n, d, 0.2, kind)
    X = lib.array(X, np.float32)
    mask = lib.host(analysis.inliers(PCA(3).fit(X), X))
    assert not mask[:count].any()
    assert mask[count:].mean() > 0.95


@pytest.mark.parametrize("alpha", [0.002, 0.01, 0.1])
def test_inliers_leaves_out_about_alpha_of_clean_rows(lib, alpha):
    X = lib.array(datasets.planted(8000, 12, 3, 0.5), np.float32)
    left_out = 1 - lib.host(analysis.inliers(PCA(3).fit(X), X, alpha=alpha)).mean()
    assert 0.6 * alpha < left_out < 1.5 * alpha


def test_inliers_depends_on_neither_the_order_of_rows_nor_the_seed(lib, widest):
    X, order = with_a_cluster(200, 10, 0.15, "near")[0], np.random.default_rng(0).permutation(200)
    first, second = (
        lib.host(analysis.inliers(PCA(3, random_state=seed).fit(rows), rows))
        for seed, rows in enumerate([lib.array(X, widest), lib.array(X[order], widest)])
    )
    assert np.array_equal(first[order], second)


def test_inliers_with_holes_scaling_and_an_empty_row(lib):
    X, count = with_a_cluster(200, 10, 0.15, "beside")
    X = datasets.with_holes(X, 0.03) * np.logspace(-3, 3, 10)
    X[-1] = np.nan
    X = lib.array(X, np.float32)
    mask = lib.host(analysis.inliers(PCA(3, scale=True, missing="impute").fit(X), X))
    assert mask[:count].mean() < 0.1
    assert mask[count:].mean() > 0.95
    assert mask[-1]


def test_inliers_needs_variance_beyond_the_components(lib):
    X = lib.array(datasets.noise(10, 30), np.float32)
    with pytest.raises(ValueError, match="fewer components"):
        analysis.inliers(PCA().fit(X), X)


def turning_windows(count=12):
    """Windows whose first component turns through half a circle."""
    angles, base = np.linspace(0, np.pi, count), datasets.exact(20, 2, [3.0, 1.0])
    truth = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    scores = base @ SVD(base).axes.T
    return scores[:, :1] * truth[:, None] + scores[:, 1:] * (truth[:, None, ::-1] * [1, -1]), truth


@pytest.mark.main_path
def test_each_window_follows_the_one_before(lib):
    windows, truth = turning_windows()
    X = lib.array(windows, np.float32)
    pca = PCA(1, batched=True).fit(X)
    before = lib.host(pca.components_).copy()
    assert not np.allclose(before[:, 0], truth, atol=0.1)
    aligned = analysis.align(pca)
    assert_close(lib.host(aligned.components_)[:, 0], truth, atol=1e-5)
    assert_close(lib.host(aligned.transform(X)), windows @ truth[..., None], atol=1e-4)
    assert_close(lib.host(aligned.hotelling_t2(X)), lib.host(pca.hotelling_t2(X)), rtol=1e-5)
    assert np.array_equal(lib.host(pca.components_), before)


@pytest.mark.parametrize("blank", [0, 9, 10])
def test_a_blank_frame_does_not_break_the_sequence(lib, blank):
    windows, truth = turning_windows()
    windows[blank] = 0
    aligned = analysis.align(PCA(1, batched=True).fit(lib.array(windows, np.float32)))
    found = np.delete(lib.host(aligned.components_)[:, 0] - truth, blank, axis=0)
    assert_close(found, 0 * found, atol=1e-5)


def test_components_turn_toward_a_reference(lib, dtype):
    X, axes = lib.array(DATA, dtype), signed(SVD(DATA).axes[:3])
    reference = PCA(2).fit(DATA)
    reference.components_ = axes[:2] * [[1], [-1]]
    for pca in (PCA(3).fit(X), PCA(3, batched=True).fit(lib.array([DATA, DATA], dtype))):
        found = lib.host(analysis.align(pca, reference).components_)
        assert_close(found, 0 * found + axes * [[1], [-1], [1]], atol=100 * slack(dtype))


def test_what_cannot_be_aligned(lib):
    pca, stack = PCA(2).fit(lib.array(DATA, np.float32)), PCA(2, batched=True).fit([DATA] * 3)
    for reference, cause in [
        (None, "needs a reference"),
        (PCA(2).fit(DATA[:, 1:]), "6 features"),
        (stack, r"stack of shape \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            analysis.align(pca, reference)


@pytest.mark.main_path
def test_least_squares_scores_fit_the_values_that_are_there(lib, dtype):
    svd, rows = SVD(DATA, scale=True), datasets.with_holes(DATA, 0.25)
    rows[0], rows[1, 1:], rows[2] = np.nan, np.nan, DATA[2]
    pca, V = PCA(2, scale=True).fit(lib.array(DATA, dtype)), signed(svd.axes[:2]).T
    found = lib.host(analysis.least_squares_scores(pca, lib.array(rows, dtype)))
    assert np.isnan(found[:2]).all()
    standardised = (rows[2:] - svd.mean) / svd.scale
    expected = [np.linalg.lstsq(V[x == x], x[x == x])[0] for x in standardised]
    assert_close(found[2:], expected, atol=100 * slack(dtype))


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_least_squares_scores_are_not_drawn_to_the_centre(lib, whiten):
    X = datasets.planted(200, 60, 2, 2.0)
    pca = PCA(2, whiten=whiten, missing="impute").fit(lib.array(X, np.float32))
    rows = pca.inverse_transform(scores := pca.transform(lib.array(X[:20], np.float32)))
    few = lib.array(datasets.with_holes(lib.host(rows), 0.8), np.float32)
    scores = lib.host(scores)
    assert np.linalg.norm(lib.host(pca.transform(few))) < 0.85 * np.linalg.norm(scores)
    assert_close(lib.host(analysis.least_squares_scores(pca, few)), scores, atol=1e-3)


def test_values_that_say_nothing_of_a_component_give_no_scores(lib, dtype):
    a, b = datasets.exact(20, 2, [1.0, 1.0]).T
    pca = PCA(2).fit(lib.array(np.c_[3 * a, 2 * a, a, b, b], dtype))
    rows = lib.array([[3, 2, 1, np.nan, np.nan], [3, np.nan, np.nan, 1, np.nan]], dtype)
    found = lib.host(analysis.least_squares_scores(pca, rows))
    assert np.isnan(found[0]).all()
    assert_close(found[1], [14**0.5, 2**0.5], rtol=100 * slack(dtype))


def with_loadings(lib, loadings):
    """Fit rows whose covariance is LLᵀ."""
    k = loadings.shape[1]
    scores = datasets.exact(30, k, np.ones(k))
    return PCA(k).fit(lib.array(scores / scores.std(axis=0, ddof=1) @ loadings.T, np.float32))


def test_oblimin_gives_the_published_pattern_of_harmans_eight_measurements(lib):
    """The figures are the quartimin example of Bernaards and Jennrich's gradient projection."""
    unrotated = [
        [0.830, 0.818, 0.777, 0.798, 0.786, 0.672, 0.594, 0.647],
        [-0.396, -0.469, -0.470, -0.401, 0.500, 0.458, 0.444, 0.333],
    ]
    pattern = [
        [0.891822, 0.953680, 0.929150, 0.876683, 0.013701, -0.017265, -0.052445, 0.085890],
        [0.056015, -0.023246, -0.046503, 0.033658, 0.925000, 0.821253, 0.764953, 0.683115],
    ]
    found = analysis.rotate(with_loadings(lib, np.transpose(unrotated)), "oblimin", False)
    assert_close(lib.host(found.loadings).T, pattern, atol=2e-5)
    assert_close(lib.host(found.correlations), [[1, 0.4727], [0.4727, 1]], atol=1e-4)


@pytest.mark.parametrize("normalize", [False, True])
def test_oblimin_reaches_the_minimum_that_a_general_optimiser_finds(lib, normalize):
    L = np.kron(np.eye(4), np.ones((3, 1))) @ (np.eye(4) + 0.3) + datasets.noise(12, 4) / 8
    lengths = np.linalg.norm(L, axis=1, keepdims=True) if normalize else 1

    def criterion(pattern):
        squares = (pattern / lengths) ** 2
        return np.sum(squares.sum(axis=1) ** 2) - np.sum(squares**2)

    def of_mix(mix):
        mix = mix.reshape(4, 4)
        return criterion(L @ np.linalg.inv(mix / np.linalg.norm(mix, axis=0)).T)

    found = lib.host(analysis.rotate(with_loadings(lib, L), "oblimin", normalize).loadings)
    assert_close(criterion(found), optimize.minimize(of_mix, np.eye(4).ravel()).fun, rtol=1e-4)


@pytest.mark.parametrize("method", ["varimax", "promax", "oblimin"])
def test_correlations_are_those_of_the_rotated_scores(lib, method):
    X = lib.array(DATA, np.float32)
    found = analysis.rotate(PCA(3, scale=True).fit(X), method)
    expected = np.corrcoef(lib.host(found.transform(X)).T)
    assert_close(lib.host(found.correlations), expected, atol=1e-4)


@pytest.mark.parametrize(
    "function", [analysis.cross_validate, analysis.inliers, analysis.bootstrap]
)
@pytest.mark.parametrize("half_life", [None, 50])
def test_fitting_a_weighted_model_again_needs_its_weights(lib, function, half_life):
    X = lib.array(DATA, np.float32)
    pca = PCA(2, half_life=half_life).fit(X, sample_weight=np.arange(len(DATA)) > 5)
    with pytest.raises(ValueError, match=r"fitted with weights.*sample_weight"):
        function(pca, X)


def test_inliers_with_weights(lib):
    X, count = with_a_cluster(300, 10, 0.1, "beside")
    weights = np.random.default_rng(0).uniform(0.5, 2, 300)
    X[-100:], weights[-100:] = np.nan, 0
    X = lib.array(X, np.float32)
    pca = PCA(3).fit(X, sample_weight=weights)
    mask = lib.host(analysis.inliers(pca, X, sample_weight=weights))
    assert not mask[:count].any()
    assert not mask[200:].any()
    assert mask[count:200].mean() > 0.95


@pytest.mark.parametrize("share", [0.02, 0.2])
@pytest.mark.parametrize(("k", "spread"), [(3, 0), (9, 0), (3, 0.3), (9, 0.3)])
def test_a_column_that_few_rows_have_set_condemns_none_of_them(lib, share, k, spread):
    X, is_set = datasets.planted(300, 8, 3, 0.5), np.arange(300) < share * 300
    masks = []
    for unit in (1, 1000, 1e-3):
        rows = lib.array(np.c_[X, unit * is_set * (1 + spread * datasets.noise(300))], np.float32)
        masks.append(lib.host(analysis.inliers(PCA(k, scale=True).fit(rows), rows)))
    assert np.array_equal(masks[0], masks[1])
    assert np.array_equal(masks[0], masks[2])
    assert masks[0].mean() > 0.97
    assert masks[0][is_set].mean() > 0.8


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("k", "indicators"), [(2, 3), (3, 2), (4, 3)])
def test_inliers_drops_no_species_of_iris_for_its_indicator(lib, scale, k, indicators):
    X, species = load_iris(return_X_y=True)
    X = lib.array(np.c_[X, np.eye(3)[species, :indicators]], np.float32)
    mask = lib.host(analysis.inliers(PCA(k, scale=scale).fit(X), X))
    assert mask.reshape(3, 50).mean(axis=1).min() > 0.8


def test_a_column_that_only_the_rows_left_out_have(lib):
    X, count = with_a_cluster(200, 10, 0.1, "beside")
    X = np.c_[X, np.where(np.arange(200) < count, datasets.noise(200), np.nan)]
    X = lib.array(X, np.float32)
    pca = PCA(3, missing="impute").fit(X)
    mask = lib.host(analysis.inliers(pca, X))
    assert not mask[:count].any()
    assert mask[count:].mean() > 0.95
    with pytest.raises(ValueError, match=r"fold 0 .* no values in column 10, .* of 0\.$"):
        analysis.cross_validate(pca, X, folds=np.arange(200) // 50)


def rolling(rows, length=150, step=10):
    return np.lib.stride_tricks.sliding_window_view(rows, length, axis=0)[::step].mT


@pytest.mark.parametrize("k", [1, 2])
def test_a_component_keeps_its_sign_where_variances_cross_and_cross_back(lib, k):
    sizes = np.ones((2000, 6)) * [3, 2, 0.5, 0.4, 0.3, 0.2]
    sizes[:, 1] += 2.5 * np.sin(np.linspace(0, np.pi, 2000)) ** 4
    for seed in range(8):
        axes = datasets.rotation(6, 6, seed)
        windows = rolling(datasets.noise(2000, 6, seed=seed) * sizes @ axes.T)
        aligned = analysis.align(PCA(k, batched=True).fit(lib.array(windows, np.float32)))
        for cosines in (lib.host(aligned.components_) @ axes[:, :2]).reshape(-1, 2).T:
            assert len(set(np.sign(cosines[abs(cosines) > 0.95]))) == 1


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("second", [1, 2.2])
def test_components_that_turn_slowly_are_followed(lib, k, second):
    angles = np.linspace(0, 2 * np.pi, 4000)[:, None]
    rows = datasets.noise(4000, 6) * [3, second, 0.5, 0.4, 0.3, 0.2]
    rows[:, :2] = rows[:, :2] * np.cos(angles) + rows[:, 1::-1] * [-1, 1] * np.sin(angles)
    aligned = analysis.align(PCA(k, batched=True).fit(lib.array(rolling(rows), np.float32)))
    found = lib.host(aligned.components_)
    assert np.all(np.vecdot(found[1:], found[:-1]) > 0)


def test_a_slow_turn_is_followed_where_the_gap_narrows_but_stays_open(lib):
    scores = np.linalg.qr(np.c_[np.ones(30), datasets.noise(30, 2)])[0][:, 1:]
    angles = np.radians(np.r_[np.zeros(100), np.linspace(0, 150, 100)])
    axes = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]])
    axes[0] *= np.linspace(5, 3, 200) ** 0.5
    windows = lib.array(scores @ axes.transpose(2, 0, 1), np.float32)
    found = lib.host(analysis.align(PCA(1, batched=True).fit(windows)).components_)
    assert np.all(np.vecdot(found[1:], found[:-1]) > 0)


def test_one_measure_does_not_blind_inliers_to_a_table_of_answers(lib):
    rng = np.random.default_rng(0)
    X = (rng.random((500, 1)) < 0.5) ^ (rng.random((500, 40)) < 0.03)
    X[:25] = rng.random((25, 40)) < 0.5
    X = lib.array(np.c_[X, datasets.noise(500) / 5], np.float32)
    assert not lib.host(analysis.inliers(PCA(1).fit(X), X))[:25].any()


@pytest.mark.parametrize("scale", [False, True])
def test_cross_validation_counts_no_rounding_of_a_constant(lib, scale):
    X = datasets.planted(1000, 8, 2, 0.3)
    tables = [lib.array(x, np.float32) for x in (X, np.c_[1.7e9 + np.linspace(0, 150, 1000), X])]
    found = [lib.host(analysis.cross_validate(PCA(2, scale=scale).fit(x), x).q2) for x in tables]
    assert found[0][2] > 0.7
    assert_close(found[1], found[0], atol=1e-4)
