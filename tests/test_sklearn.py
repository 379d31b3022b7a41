"""One changed import."""

import inspect
import json
import pickle

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA as Reference
from sklearn.decomposition import IncrementalPCA
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr
from sklearn.utils.estimator_checks import check_estimator

from anypca import PCA, NotFittedError, analysis
from anypca.convert import from_sklearn, to_sklearn
from conformance import datasets
from conformance.oracle import SVD, assert_close, signed

X, y = load_iris(return_X_y=True)


@pytest.mark.filterwarnings("ignore:Estimator PCA does not inherit")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator():
    results = check_estimator(PCA(2))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_the_whole_constructor_is_accepted():
    ours = inspect.signature(PCA).parameters
    for name, parameter in inspect.signature(Reference).parameters.items():
        assert ours[name].default == parameter.default


@pytest.mark.parametrize("k", [2, 0.95, "mle", None])
def test_results_agree_where_scikit_learn_is_exact(k):
    ours, theirs = PCA(k).fit(X), Reference(k, svd_solver="full").fit(X)
    for name in [name for name in vars(theirs) if name.endswith("_")]:
        assert_close(getattr(ours, name), getattr(theirs, name), atol=1e-10)
    for method in ("transform", "score_samples", "score"):
        assert_close(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-9)
    assert_close(ours.get_precision(), theirs.get_precision(), rtol=1e-9)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), PCA(), LogisticRegression())
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 3]}).fit(X, y)
    assert search.best_params_ == {"pca__n_components": 3}
    assert "PCA" in estimator_html_repr(search)


def test_grid_search_by_likelihood_finds_a_planted_rank():
    data = datasets.spread(500, 20, [5, 4, 3]) + datasets.noise(500, 20, seed=7)
    search = GridSearchCV(PCA(), {"n_components": [1, 3, 9]}).fit(data)
    assert search.best_estimator_.n_components_ == 3


def test_frames_and_names_through_meta_estimators():
    frame = load_iris(as_frame=True).data.iloc[::-1]
    pipeline = make_pipeline(StandardScaler(), PCA(2)).set_output(transform="pandas")
    twin = clone(pipeline)
    assert twin.fit_transform(frame).index.equals(frame.index)
    assert list(twin.get_feature_names_out()) == ["pca0", "pca1"]
    columns = make_column_transformer((PCA(1), list(frame)[:2])).fit(frame)
    assert list(columns.get_feature_names_out()) == ["pca__pca0"]
    with pytest.raises(ValueError, match="missing"):
        twin[-1].get_feature_names_out(list("abcd"))
    with sklearn.config_context(transform_output="pandas"):
        assert list(PCA(2).fit_transform(X)) == ["pca0", "pca1"]


def test_clone_is_unfitted():
    twin = clone(PCA(2, scale=True).fit(X))
    assert (repr(twin), hasattr(twin, "mean_")) == ("PCA(n_components=2, scale=True)", False)
    with pytest.raises(ValueError, match=r"n_components.*got 'k'"):
        twin.set_params(k=2)


def test_routed_weights_arrive():
    weights = 1.0 + (y == 0) * 9
    with sklearn.config_context(enable_metadata_routing=True):
        final = LogisticRegression().set_fit_request(sample_weight=False)
        with pytest.raises(UnsetMetadataPassedError):
            make_pipeline(PCA(2), final).fit(X, y, sample_weight=weights)
        pipeline = make_pipeline(PCA(2).set_fit_request(sample_weight=True), final)
        fitted = clone(pipeline).fit(X, y, sample_weight=weights)
    assert_close(fitted[0].mean_, np.average(X, axis=0, weights=weights), rtol=1e-12)


@pytest.mark.parametrize("caught", [ValueError, AttributeError])
def test_not_fitted_is_caught_as_scikit_learns_is(caught):
    with pytest.raises(caught, match="not fitted"):
        PCA().transform(X)


class Whitener(PCA):
    def __init__(self, k=2):
        super().__init__(k, whiten=True)
        self.k = k


class Tagged(PCA):
    def __init__(self, tag="a", **options):
        super().__init__(**options)
        self.tag = tag


@pytest.mark.parametrize("pca", [Whitener(3), Tagged("b", n_components=3, whiten=True)])
def test_subclasses(pca, tmp_path):
    expected = Reference(3, whiten=True).fit_transform(X)
    pipeline = clone(make_pipeline(pca, LogisticRegression())).fit(X, y)
    assert len(pipeline.predict(X)) == 150
    fitted = pipeline[0]
    fitted.save(tmp_path / "model.npz")
    loaded = type(pca).load(tmp_path / "model.npz")
    assert loaded.get_params() == pca.get_params()
    for twin in (fitted, loaded, fitted.to(np), fitted.truncate(2)):
        assert type(twin) is type(pca)
        assert_close(twin.transform(X), expected[:, : twin.n_components_], atol=1e-9)


@pytest.mark.parametrize("kind", [Reference, IncrementalPCA])
@pytest.mark.parametrize("whiten", [False, True])
def test_from_sklearn(kind, whiten):
    frame = load_iris(as_frame=True).data
    theirs = kind(2, whiten=whiten).fit(frame)
    ours = from_sklearn(theirs)
    assert_close(ours.transform(frame), theirs.transform(frame), atol=1e-12)
    for name in ("explained_variance_ratio_", "singular_values_"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert (
        whiten
        or kind is IncrementalPCA
        or np.allclose(ours.get_precision(), theirs.get_precision())
    )
    assert (ours.n_samples_, list(ours.feature_names_in_)) == (150, list(frame))
    with pytest.raises(ValueError, match="not fitted"):
        from_sklearn(kind())
    with pytest.raises(TypeError, match="from_components"):
        from_sklearn(StandardScaler())


@pytest.mark.parametrize(
    "options",
    [{}, {"whiten": True}, {"center": False}, {"scale": True}, {"feature_weight": [1, 2, 3, 4]}],
)
def test_to_sklearn(options):
    frame = load_iris(as_frame=True).data
    ours = PCA(2, **options).fit(frame)
    theirs, scores = to_sklearn(ours), ours.transform(frame)
    assert isinstance(theirs, Reference) != bool(options.keys() & {"scale", "feature_weight"})
    assert_close(theirs.transform(frame), scores, atol=1e-12)
    assert_close(theirs.inverse_transform(scores), ours.inverse_transform(scores), atol=1e-12)
    assert list(theirs.get_feature_names_out()) == ["pca0", "pca1"]


@pytest.mark.parametrize(
    "options",
    [
        {"whiten": "zca"},
        {"whiten": True, "whiten_ridge": 0.1},
        {"whiten": True},
        {"feature_weight": [0, 1, 1, 1, 1]},
        {"sample_axes": 1},
    ],
)
def test_to_sklearn_refuses_what_has_no_equal(options):
    with pytest.raises(ValueError, match="no equal"):
        to_sklearn(PCA(**options).fit(np.c_[X, X[:, 0]]))


def test_code_that_is_written_for_scikit_learn():
    with pytest.raises(sklearn.exceptions.NotFittedError) as caught:
        PCA().transform(X)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), NotFittedError)
    pca = PCA(2).fit(X)
    assert json.loads(json.dumps(pca.noise_variance_)) == pytest.approx(0.0510223)
    pca.loadings_ = "mine"
    assert pca.loadings_ == "mine"
    with pytest.raises(ValueError, match="components_"):
        analysis.rotate(pca)


@pytest.mark.parametrize(("size", "mean"), [(1e-13, 0), (1e-13, 1e-11), (1e25, 0), (1, 1e5)])
@pytest.mark.parametrize("scale", [False, True])
def test_to_sklearn_keeps_the_scores_of_float32_in_any_units(size, mean, scale):
    rows = (datasets.decaying(200, 5, mean=0) * size + mean).astype("f4")
    svd = SVD(rows, scale=scale)
    expected = svd.standardised @ signed(svd.axes[:3]).T / np.sqrt(svd.variances[:3])
    theirs = to_sklearn(PCA(3, whiten=True, scale=scale).fit(rows))
    assert_close(theirs.transform(rows), expected, atol=1e-3)


def test_whitening_that_scikit_learn_clips_is_refused_both_ways():
    with pytest.raises(ValueError, match=r"no equal.*extreme units"):
        to_sklearn(PCA(2, whiten=True).fit(X * 1e-20))
    with pytest.raises(ValueError, match="does not whiten"):
        from_sklearn(Reference(2, whiten=True).fit((X * 1e-13).astype("f4")))


@pytest.mark.parametrize(("kind", "shape"), [(IncrementalPCA, (2000, 10)), (Reference, (20, 200))])
def test_a_converted_noise_variance_is_that_of_all_rows_and_directions(kind, shape):
    rows = datasets.planted(*shape, 3, 1.5)
    expected = SVD(rows).variances[3:].sum() / (shape[1] - 3)
    assert_close(from_sklearn(kind(3).fit(rows)).noise_variance_, expected, rtol=1e-2)


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_a_column_of_vectors_in_a_column_transformer(whiten):
    frame = load_iris(as_frame=True).data.iloc[:, :1].assign(vector=list(load_iris().data))
    steps = make_column_transformer((PCA(2, whiten=whiten), ["vector"]))
    found = steps.set_output(transform="pandas").fit_transform(frame)
    names = [f"vector[{i}]" for i in range(4)] if whiten else ["pca0", "pca1"]
    assert list(found) == list(steps.get_feature_names_out()) == [f"pca__{x}" for x in names]
