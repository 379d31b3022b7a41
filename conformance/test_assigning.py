"""Models from arrays: by assignment, as in scikit-learn, and by `from_components`."""

import io
from itertools import permutations

import numpy as np
import pytest

from anypca import PCA, analysis
from anypca import functional as F
from anypca.convert import from_components, from_covariance, from_functional, to_functional

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, signed

DATA = datasets.decaying(60, 8).astype(np.float32)
TRUTH = SVD(DATA)
AXES = signed(TRUTH.axes)
ARRAYS = {
    "components_": AXES[2:5],
    "mean_": TRUTH.mean,
    "explained_variance_": TRUTH.variances[2:5],
}
SCORES = TRUTH.standardised @ AXES.T


def assigned(pca, lib):
    for name, array in ARRAYS.items():
        setattr(pca, name, lib.array(array, np.float32))
    return pca


@pytest.mark.parametrize("order", [*permutations(ARRAYS)], ids=str)
@pytest.mark.parametrize("before", ["unfitted", "fitted", "other width"])
def test_assigning_in_any_order(lib, order, before):
    pca = PCA(2, whiten=True)
    if before != "unfitted":
        pca.fit(lib.array(DATA[:, : 8 if before == "fitted" else 5] + 1))
    for name in order:
        setattr(pca, name, lib.array(ARRAYS[name], np.float32))
        assert_close(lib.host(getattr(pca, name)), ARRAYS[name], rtol=1e-6)
    expected = SCORES[:, 2:5] / np.sqrt(TRUTH.variances[2:5])
    assert_close(lib.host(pca.transform(lib.array(DATA))), expected, atol=1e-4)
    assert_accurate(pca.fit(lib.array(DATA)), DATA, lib=lib)


@pytest.mark.main_path
def test_leading_rows_truncate_and_others_leave_the_variances_unknown(lib):
    pca = PCA(5).fit(X := lib.array(DATA))
    pca.components_ = pca.components_[:2, :]
    assert_accurate(pca.set_params(n_components=2), DATA, lib=lib)
    pca.components_ = pca.components_[1:, :]
    assert_close(lib.host(pca.transform(X)), SCORES[:, 1:2], atol=1e-4)
    with pytest.raises(ValueError, match="Assign explained_variance_"):
        pca.hotelling_t2(X)


def test_what_is_unknown_is_said_and_the_rest_works(lib):
    X, mean = lib.array(DATA), lib.array(TRUTH.mean, np.float32)
    pca = from_components(lib.array(AXES[:3], np.float32), mean=mean)
    pca.save(file := io.BytesIO())
    loaded = PCA.load(io.BytesIO(file.getvalue())).to(lib.module, device=lib.device)
    for twin in (pca, loaded, PCA().load_state_dict(pca.state_dict()), pca.truncate(3)):
        rebuilt = lib.host(twin.inverse_transform(twin.transform(X)))
        assert_close(rebuilt + lib.host(twin.residuals(X)), DATA, atol=1e-5)
        assert_close(lib.host(twin.truncate(1).transform(X)), SCORES[:, :1], atol=1e-4)
        assert not hasattr(twin, "explained_variance_")
        assert not hasattr(twin, "n_samples_")
    for call in [
        pca.score,
        pca.outliers,
        pca.impute,
        lambda _: pca.summary(),
        lambda _: pca.get_covariance(),
        lambda _: pca.loadings_,
        lambda _: analysis.rotate(pca),
        lambda X: analysis.blame(pca, X),
        lambda X: pca.set_params(whiten=True).transform(X),
    ]:
        with pytest.raises(ValueError, match="This needs the"):
            call(lib.array(datasets.with_holes(DATA, 0.1), np.float32) if call == pca.impute else X)


def test_arrays_that_disagree(lib):
    components, short = (lib.array(AXES[:3], np.float32), lib.array(np.ones(2), np.float32))
    for options, message in [
        ({"mean": short}, r"mean_ has shape \(2,\).*\(8,\)"),
        ({"explained_variance": short}, r"\(2,\).*\(3,\)"),
        ({"explained_variance": lib.array([1, -1, 1], np.float32)}, "negative"),
        ({"whiten": True}, "needs explained_variance"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_components(components, **options)
    pca = PCA(3)
    pca.components_ = components
    with pytest.raises(ValueError, match="Assign mean_"):
        pca.transform(lib.array(DATA))
    pca.mean_ = None
    assert_close(lib.host(pca.transform(lib.array(DATA))), DATA @ AXES[:3].T, atol=1e-4)


@pytest.mark.parametrize("scaling", [{"scale": True}, {"feature_weight": [2] * 8}])
def test_a_scaling_cannot_come_from_assigned_arrays(lib, scaling):
    pca, X = assigned(PCA(**scaling), lib), lib.array(DATA)
    with pytest.raises(ValueError, match="only a fit gives"):
        pca.transform(X)
    pca.set_params(scale=False, feature_weight=None)
    assert_close(lib.host(pca.transform(X)), SCORES[:, 2:5], atol=1e-4)


def test_components_cannot_use_a_skipped_feature(lib):
    pca = PCA(3, feature_weight=np.arange(8) != 5).fit(lib.array(DATA))
    with pytest.raises(ValueError, match="not 0 at x5, which this PCA skips"):
        assigned(pca, lib)
    assert not lib.host(pca.components_)[:, 5].any()


@pytest.mark.parametrize("rule", [5, None, 0.99])
def test_refit_gives_back_the_components_that_were_cut_off(lib, rule):
    pca = PCA(rule).fit(lib.array(DATA))
    count, pca.components_ = pca.n_components_, pca.components_[:1, :]
    assert count > 1
    assert pca.refit(whiten=True).n_components_ == count
    found = lib.host(pca.refit(n_components=rule).explained_variance_)
    assert_close(found, TRUTH.variances[:count], rtol=1e-4)


def test_an_assigned_model_has_no_rows_to_start_from(lib):
    pca, X = assigned(PCA(), lib), lib.array(DATA)
    for call in (pca.refit, lambda: PCA().merge(pca), lambda: pca.partial_fit(X)):
        with pytest.raises(ValueError, match="assigned or converted"):
            call()
    assert_close(lib.host(pca.truncate(2).transform(X)), SCORES[:, 2:4], atol=1e-4)


def test_the_gaussian_model_needs_orthonormal_components(lib):
    pca, X = PCA(3).fit(lib.array(DATA)), lib.array(DATA)
    with lib.current():
        pca.components_ *= 2
    pca.explained_variance_, pca.noise_variance_ = pca.explained_variance_, pca.noise_variance_
    assert_close(lib.host(pca.transform(X)), 2 * SCORES[:, :3], atol=1e-4)
    for call in [
        lambda: pca.score(X),
        lambda: pca.impute(lib.array(datasets.with_holes(DATA, 0.1), np.float32)),
        pca.get_precision,
    ]:
        with pytest.raises(ValueError, match="orthonormal"):
            call()


@pytest.mark.parametrize("scale", [False, True])
def test_to_and_from_the_functions(lib, scale):
    X, svd = lib.array(DATA), SVD(DATA, scale=scale)
    scores = svd.standardised @ signed(svd.axes[:3]).T
    model = to_functional(PCA(3, scale=scale, whiten=True).fit(X))
    assert_close(
        lib.host(F.transform(model, X)), scores, atol=1e-2 if lib.multiplies_in_tf32 else 1e-4
    )
    pca = from_functional(model)
    twin = PCA().load_state_dict(pca.state_dict())
    assert_close(lib.host(twin.transform(X)), scores, atol=1e-4)
    assert_close(lib.host(twin.scale_), svd.scale, rtol=1e-5)
    assert_close(twin.summary().share, svd.variances[:3] / svd.variances.sum(), rtol=1e-4)
    assert_close(lib.host(twin.noise_variance_), svd.variances[3:].mean(), rtol=1e-4)


def test_a_stack_goes_to_the_functions_and_back(lib):
    X = lib.array(np.stack([DATA, -DATA]))
    pca = from_functional(to_functional(PCA(3, batched=True).fit(X)))
    assert_close(lib.host(pca.transform(X)), np.stack([SCORES, -SCORES])[..., :3], atol=1e-4)


def test_what_the_functions_have_no_equal_of(lib):
    X = lib.array(DATA)
    for pca, message in [
        (PCA(3, feature_weight=np.arange(8)).fit(X), "skip features"),
        (PCA(3, sample_axes=1).fit(X), "last axis"),
        (assigned(PCA(), lib), "Assign explained_variance_ratio_"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_functional(pca)


@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_a_covariance_matrix_is_a_stream_that_goes_on(lib, dtype, options):
    X = DATA.astype(dtype)
    covariance, mean = (
        lib.array(x, dtype) for x in (np.cov(X[:40].T), X[:40].mean(axis=0, dtype=float))
    )
    pca = from_covariance(covariance, n_samples=40, mean=mean, n_components=3, **options)
    assert_accurate(pca, X[:40], lib=lib)
    assert_accurate(pca.partial_fit(lib.array(X[40:])), X, lib=lib)


def test_a_correlation_matrix_as_it_is_published(lib, widest):
    exact = np.corrcoef(np.c_[DATA, DATA.sum(axis=1), DATA[:, :4].sum(axis=1)].T)
    assert np.linalg.eigvalsh(exact.round(2))[0] < -1e-4
    triangle = np.where(np.tri(10) > 0, exact.round(2), np.nan)
    found = lib.host(from_covariance(lib.array(triangle, widest), n_samples=60).explained_variance_)
    assert_close(found, np.linalg.eigvalsh(exact)[::-1], atol=0.02)
    assert_close(found.sum(), 10, rtol=1e-5)


def test_what_is_no_covariance_matrix(lib):
    for matrix, options, message in [
        ([[1, 0], [0.5, 1]], {}, "not symmetric"),
        ([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]], {}, "indefinite"),
        ([[1e-12, 1e-5], [1e-5, 1]], {}, "indefinite"),
        ([[1, np.nan], [np.nan, 1]], {}, "NaN"),
        ([[1, 0], [0, -1]], {}, "negative variance at x1"),
        ([[1, 0, 0], [0, 1, 0]], {}, "square"),
        ([[1, 0], [0, 1]], {"mean": [1, 2, 3]}, "mean has shape"),
        ([[1, 0], [0, 1]], {"n_samples": 1}, "n_samples must be"),
        ([[1, 0], [0, 1]], {"n_components": 3}, "n_components must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_covariance(lib.array(matrix, np.float32), **{"n_samples": 9} | options)


def test_a_covariance_matrix_keeps_the_small_variances_that_it_resolves(lib, float64):
    rows = 0.01 * datasets.noise(2000, 300) + datasets.noise(2000, 1, seed=1)
    pca = from_covariance(lib.array(np.cov(rows.T), np.float32), n_samples=2000)
    assert_close(lib.host(pca.explained_variance_), SVD(rows).variances, rtol=0.01)


def test_whitening_follows_a_functional_models_variances(lib):
    model = F.fit(X := lib.array(DATA), 3)
    model = model._replace(explained_variance=lib.array([4, 4, 4], np.float32))
    close = 1e-2 if lib.multiplies_in_tf32 else 1e-4
    assert_close(lib.host(F.transform(model, X, whiten=True)), SCORES[:, :3] / 2, atol=close)
    t2 = lib.host(from_functional(model).hotelling_t2(X))
    assert_close(t2, np.sum(SCORES[:, :3] ** 2, axis=1) / 4, atol=1e-4)


def test_arrays_as_eigh_and_keepdims_give_them(lib, dtype):
    axes, mean, variances = np.eye(3), np.array([[1.0, 2, 3]]), [4, 1, -1e-17]
    arrays = {"mean": lib.array(mean, dtype), "explained_variance": lib.array(variances, dtype)}
    pca = from_components(lib.array(axes, dtype), whiten=True, **arrays)
    assert_close(lib.host(pca.transform(lib.array(mean + 2, dtype))), [[1, 2, 0]])
    with pytest.raises(ValueError, match="negative"):
        pca.explained_variance_ = lib.array([4, 1, -0.01], dtype)
