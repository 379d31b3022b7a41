"""sample_axes, masks, feature weights, skipping and `label`."""

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, signed, slack

LAYOUTS = {
    "tokens": ((5, 12, 8), (0, 1)),
    "images": ((60, 2, 4), 0),
    "channels": ((3, 8, 4, 5), (0, 2, 3)),
    "time last": ((2, 4, 60), -1),
    "columns": ((8, 60), 1),
}


def laid_out(rows, shape, axes):
    """Flat rows in a layout, and the shapes of its sample and its feature axes."""
    samples = sorted(np.atleast_1d(axes) % len(shape))
    order = [*samples, *(axis for axis in range(len(shape)) if axis not in samples)]
    own = tuple(shape[axis] for axis in order)
    X = rows.reshape(own).transpose(np.argsort(order))
    return X, own[: len(samples)], own[len(samples) :]


@pytest.mark.main_path
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_its_flat_rows(lib, dtype, layout):
    rows, (shape, axes) = datasets.decaying(60, 8).astype(dtype), LAYOUTS[layout]
    X, samples, features = laid_out(rows, shape, axes)
    pca, X = PCA(3, sample_axes=axes), lib.array(X)
    scores = pca.fit_transform(X)
    svd = assert_accurate(pca, rows, lib=lib)
    assert (pca.feature_shape_, pca.n_features_in_) == (features, 8)

    V, close = signed(svd.axes[:3]), {"atol": 10 * slack(dtype)}
    expected = svd.standardised @ V.T
    left = svd.standardised - expected @ V
    assert_close(lib.host(scores), expected.reshape(*samples, 3), **close)
    for found, flat in [(pca.inverse_transform(scores), rows - left), (pca.residuals(X), left)]:
        assert_close(lib.host(found), laid_out(flat, shape, axes)[0], **close)
    q = np.sum(left**2, axis=1).reshape(samples)
    assert_close(lib.host(pca.q_residuals(X)), q, **close)
    assert pca.outliers(X).shape == pca.score_samples(X).shape == samples
    assert_close(lib.host(pca.label(pca.components_)), V.reshape(3, *features), **close)
    assert pca.label(pca.loadings_).shape == (*features, 3)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 24, 150, 160), (0, 2, 3)), ((150, 30, 250), 1), ((1, 600, 30, 64), (0, 2, 3))],
)
@pytest.mark.parametrize("k", [3, 0.5])
def test_large_input_is_flattened_in_slabs(lib, shape, axes, k):
    n = int(np.prod(np.take(shape, axes)))
    d = int(np.prod(shape)) // n
    rows = datasets.spread(n, d, 0.8 ** np.arange(24), mean=3).astype(np.float32)
    X, samples, _ = laid_out(rows, shape, axes)
    weights = np.arange(n) % 4
    pca, X = PCA(k, sample_axes=axes), lib.array(X)
    scores = pca.fit_transform(X, sample_weight=weights.reshape(samples))
    svd = assert_accurate(pca, rows, weights, lib=lib)
    expected = svd.standardised @ signed(svd.axes[: pca.n_components_]).T
    assert_close(lib.host(scores).reshape(n, -1)[weights > 0], expected, atol=2e-4)


def test_trailing_features_take_any_leading_axes(lib):
    X = lib.array(datasets.decaying(60, 8).reshape(60, 2, 4), np.float32)
    pca = PCA(3, sample_axes=0).fit(X)
    scores = lib.host(pca.transform(X))
    one = pca.transform(X[7, ...])
    assert_close(lib.host(one), scores[7], atol=1e-5)
    assert pca.inverse_transform(one).shape == (2, 4)
    many = pca.transform(lib.xp.reshape(X, (3, 20, 2, 4)))
    assert_close(lib.host(many), scores.reshape(3, 20, 3), atol=1e-5)
    assert pca.inverse_transform(many).shape == (3, 20, 2, 4)
    assert pca.transform(X[:0, ...]).shape == (0, 3)


@pytest.mark.main_path
def test_masked_tokens(lib, dtype):
    rows = datasets.decaying(60, 8).astype(dtype)
    mask = np.arange(12) < np.array([12, 3, 7, 0, 9])[:, None]
    X = np.where(mask[..., None], rows.reshape(5, 12, 8), np.nan)
    pca = PCA(3, sample_axes=(0, 1))
    scores = pca.fit_transform(lib.array(X), sample_weight=lib.array(mask))
    assert_accurate(pca, rows[mask.ravel()], lib=lib)
    assert np.array_equal(np.isnan(lib.host(scores)).all(axis=-1), ~mask)

    rebuilt = lib.host(pca.inverse_transform(scores))
    assert np.array_equal(np.isnan(rebuilt).all(axis=-1), ~mask)
    with pytest.raises(ValueError, match="attention_mask"):
        pca.fit_batches([{"X": lib.array(X), "attention_mask": mask}])

    batches = [
        {"X": lib.array(X[:2]), "sample_weight": mask[:2]},
        {"X": lib.array(X[2:, :9]), "sample_weight": lib.array(mask[2:, :9])},
    ]
    stream = PCA(3, sample_axes=(0, 1)).fit_batches(batches)
    assert_accurate(stream, rows[mask.ravel()], lib=lib)


@pytest.mark.parametrize("shape", [(60, 8), (8, 60), (400, 300)])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_feature_weights_multiply_the_variances(lib, dtype, shape, scale, how):
    X = (datasets.decaying(*shape) * np.linspace(1, 3, shape[1])).astype(dtype)
    weights, plain = np.linspace(4, 0.1, shape[1]), SVD(X, scale=scale)
    svd = SVD(plain.standardised * np.sqrt(weights))
    pca = PCA(3, scale=scale, feature_weight=lib.array(weights, dtype))
    getattr(pca, how)(X := lib.array(X))
    V, close = signed(svd.axes[:3]), {"atol": 50 * slack(dtype)}
    scores = svd.standardised @ V.T
    assert_close(lib.host(pca.explained_variance_), svd.variances[:3], rtol=50 * slack(dtype))
    assert_close(lib.host(pca.components_), V, **close)
    assert_close(lib.host(pca.scale_), plain.scale, rtol=slack(dtype))
    assert_close(lib.host(pca.transform(X)), scores, **close)
    q = np.sum((svd.standardised - scores @ V) ** 2, axis=1)
    assert_close(lib.host(pca.q_residuals(X)), q, rtol=50 * slack(dtype))
    loadings = plain.standardised.T @ scores / (len(scores) - 1) / scores.std(axis=0, ddof=1)
    assert_close(lib.host(pca.loadings_), loadings, **close)


def test_with_all_components_feature_weights_change_no_meaning(lib, dtype):
    X = datasets.decaying(60, 8).astype(dtype)
    pca, rows = PCA(feature_weight=np.arange(1, 9)).fit(lib.array(X)), lib.array(X)
    covariance, close = np.cov(X.T.astype(float)), {"atol": 50 * slack(dtype)}
    assert_close(lib.host(pca.inverse_transform(pca.transform(rows))), X, **close)
    assert_close(lib.host(pca.get_covariance()), covariance, **close)
    assert_close(lib.host(pca.get_precision()), np.linalg.inv(covariance), **close)
    expected = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + 8 * 59 / 60) / 2
    assert_close(pca.score(rows), expected, **close)


LAND = np.array([[0, 1, 0, 0, 0], [0, 0, 0, 1, 0]], bool)


def ocean(dtype):
    rows, field = (datasets.decaying(60, 8).astype(dtype), np.full((60, 2, 5), np.nan, dtype))
    field[:, ~LAND] = rows
    return rows, field


@pytest.mark.main_path
@pytest.mark.parametrize("way", ["skip", "weight", "stream", "merge"])
def test_skipped_features(lib, dtype, way):
    rows, field = ocean(dtype)
    options = {"feature_weight": ~LAND} if way == "weight" else {"missing": "skip"}
    pca, X = PCA(3, sample_axes=0, **options), lib.array(field)
    if way == "merge":
        other = PCA(3, sample_axes=0, **options).partial_fit(X[20:, ...])
        pca = pca.fit(X[:20, ...]).merge(other)
    else:
        pca.fit_batches([X[:20, ...], X[20:, ...]]) if way == "stream" else pca.fit(X)

    svd, close, land = SVD(rows), {"atol": 50 * slack(dtype)}, LAND.ravel()
    V, components = signed(svd.axes[:3]), lib.host(pca.components_)
    assert not components[:, land].any()
    assert_close(components[:, ~land], V, **close)
    assert_close(lib.host(pca.noise_variance_), svd.variances[3:].mean(), **close)
    scores = pca.transform(X)
    assert_close(lib.host(scores), svd.standardised @ V.T, **close)
    maps = pca.label(pca.components_)
    for found in (pca.inverse_transform(scores), pca.residuals(X), pca.impute(X), maps):
        assert np.all(np.isnan(lib.host(found)) == LAND)
    weight, bias = map(lib.host, pca.affine())
    flat = np.nan_to_num(field, nan=7).reshape(60, 10)
    assert_close(flat @ weight.T + bias, lib.host(scores), **close)
    with lib.current():
        pca.components_ *= -1
    assert_close(lib.host(pca.truncate(2).transform(X)), -lib.host(scores)[:, :2], **close)


def test_a_lost_day_is_skipped_and_scores_nan(lib, dtype):
    rows, field = ocean(dtype)
    field[0] = field[7] = np.nan
    kept, X = np.delete(rows, [0, 7], axis=0), lib.array(field)
    stream = PCA(3, sample_axes=0, missing="skip").fit_batches([X[:1, ...], X[1:, ...]])
    for pca in (PCA(3, sample_axes=0, missing="skip").fit(X), stream):
        assert pca.n_samples_ == 58
        found = lib.host(pca.explained_variance_)
        assert_close(found, SVD(kept).variances[:3], rtol=10 * slack(dtype))
    scores = pca.transform(X)
    assert list(np.flatnonzero(np.isnan(lib.host(scores)).any(axis=1))) == [0, 7]
    assert np.isnan(lib.host(pca.inverse_transform(scores))[7]).all()
    assert not lib.host(pca.outliers(X, 0.9))[7]
    assert_close(pca.score(X), PCA(3).fit(kept).score(kept), rtol=10 * slack(dtype))


@pytest.mark.parametrize("land_weight", [0, 4])
def test_imputing_leaves_out_the_empty_features(lib, land_weight):
    rows, field = ocean(np.float32)
    field[3, 0, 0] = np.nan
    weights = np.where(LAND, land_weight, 4)
    pca = PCA(3, sample_axes=0, missing="impute", feature_weight=weights)
    found = lib.host(pca.fit(X := lib.array(field)).explained_variance_)
    assert_close(found, 4 * SVD(rows).variances[:3], rtol=0.05)
    assert np.all(np.isnan(lib.host(pca.impute(X))) == LAND)


@pytest.mark.parametrize("parameters", [{"missing": "skip"}, {"feature_weight": [1, 0, 1]}])
def test_impute_keeps_the_values_of_a_skipped_feature(lib, dtype, parameters):
    line = np.array([[0, np.nan, 0], [3, np.nan, 4], [6, np.nan, 8]], dtype)
    pca = PCA(1, **parameters).fit(lib.array(line))
    X = np.array([[9, 5, np.nan], [3, np.nan, 4], [np.nan, np.inf, 8]], dtype)
    expected = [[9, 5, 12], [3, np.nan, 4], [6, np.inf, 8]]
    found = lib.host(pca.impute(lib.array(X)))
    np.testing.assert_allclose(found, expected, 100 * slack(dtype), equal_nan=True)
    X[1, 2] = np.inf
    with pytest.raises(ValueError, match="infinity in column 2"):
        pca.impute(lib.array(X))


@pytest.mark.parametrize("missing", ["raise", "skip"])
def test_the_axes_before_the_first_sample_axis_are_a_stack(lib, dtype, missing):
    rows = datasets.decaying(180, 8).astype(dtype).reshape(3, 60, 8)
    X = rows.reshape(3, 12, 5, 8).transpose(0, 1, 3, 2)  # level, day, feature, hour
    weights = 1 + np.arange(60) % 3
    if missing == "skip":
        X = np.concatenate([X, X[:, :, :1] * np.nan], axis=2)
    pca = PCA(2, batched=True, sample_axes=(1, 3), missing=missing)
    scores = pca.fit_transform(lib.array(X), sample_weight=weights.reshape(12, 5))
    rebuilt, close = lib.host(pca.inverse_transform(scores)), 50 * slack(dtype)
    for level in range(3):
        svd = SVD(rows[level], weights)
        V = signed(svd.axes[:2])
        expected = (rows[level] - svd.mean) @ V.T
        assert_close(lib.host(scores)[level], expected.reshape(12, 5, 2), atol=close)
        flat = rebuilt[level, :, :8].transpose(0, 2, 1).reshape(60, 8)
        assert_close(flat, expected @ V + svd.mean, atol=close)


def test_a_feature_weight_that_is_negative_by_rounding_counts_as_zero(lib):
    X = datasets.decaying(60, 3).astype(np.float32)
    weights = np.cos(np.deg2rad(np.array([-90, 0, 0], np.float32)))
    assert weights[0] < 0
    pca = PCA(feature_weight=weights).fit(lib.array(X))
    assert_close(lib.host(pca.explained_variance_), SVD(X[:, 1:]).variances, rtol=1e-4)


def test_nan_in_new_rows_names_a_remedy_that_needs_no_fit(lib):
    X = datasets.decaying(60, 8).astype(np.float32)
    pca, X[3, 2] = PCA(2).fit(lib.array(X)), np.nan
    with pytest.raises(ValueError, match=r"column 2.*transform\(impute\(X\)\)"):
        pca.transform(lib.array(X))
    assert np.isfinite(lib.host(pca.transform(pca.impute(lib.array(X))))).all()


@pytest.mark.parametrize(
    ("parameters", "weights", "message"),
    [
        ({"sample_axes": (0, -3)}, None, "axis 0 more than once"),
        ({"sample_axes": 3}, None, r"axis 3.*\(60, 2, 5\)"),
        ({"sample_axes": (0, 1, 2)}, None, "no feature axis"),
        ({"sample_axes": ()}, None, "sample_axes must be"),
        ({"sample_axes": 0.5}, None, "sample_axes must be"),
        ({"sample_axes": "time"}, None, "'time'.*DataArray"),
        ({"sample_axes": None}, None, "sample_axes"),
        ({"batched": True, "sample_axes": 2}, None, "no feature axis"),
        ({"sample_axes": (0, 1)}, np.ones(120), r"\(120,\).*\(60, 2\)"),
        ({"sample_axes": (0, 1)}, -np.ones((60, 2)), "negative"),
        ({"feature_weight": np.ones(2)}, None, r"\(2,\).*\(2, 5\)"),
        ({"feature_weight": 0.5 - LAND}, None, r"negative.*x\[0, 1\]"),
        ({"feature_weight": 0}, None, "Every feature_weight"),
        ({"whiten_ridge": -1}, None, "whiten_ridge must be"),
    ],
)
def test_bad_axes_and_weights(lib, parameters, weights, message):
    X = lib.array(datasets.noise(60, 2, 5), np.float32)
    with pytest.raises((ValueError, TypeError), match=message):
        PCA(1, **{"sample_axes": 0} | parameters).fit(X, sample_weight=weights)


def test_input_that_does_not_match_the_fit(lib):
    field = ocean(np.float32)[1]
    pca = PCA(3, sample_axes=0, missing="skip").fit(lib.array(field))
    holed, flooded = field.copy(), field.copy()
    holed[5, 1, 2], flooded[5, 1, 3] = np.nan, 1
    other = PCA(3, sample_axes=0, missing="skip").fit(lib.array(np.nan_to_num(field)))
    for call, message in [
        (lambda: pca.transform(lib.array(field[:, :, :4])), "Axis 2 of X has length 4"),
        (lambda: pca.transform(lib.array(holed)), r"NaN.*x\[1, 2\]"),
        (lambda: pca.partial_fit(lib.array(holed)), r"NaN.*x\[1, 2\]"),
        (lambda: pca.fit(lib.array(flooded)), r"NaN.*x\[1, 3\]"),
        (lambda: pca.partial_fit(lib.array(flooded)), r"values at x\[1, 3\]"),
        (lambda: pca.fit(lib.array(field * np.nan)), "no values"),
        (lambda: pca.merge(other), r"skipped features.*x\[0, 1\]"),
        (lambda: pca.label(pca.get_covariance()), "axis="),
        (lambda: pca.label(pca.explained_variance_), "no axis of length d = 10"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert pca.label(pca.get_covariance(), axis=-1).shape == (10, 2, 5)
    assert pca.n_samples_ == 60
