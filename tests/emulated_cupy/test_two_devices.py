"""CuPy computes on the current device. Here that is 0, and the data is on 1."""

import copy
import io
from functools import partial

import cupy as cp
import numpy as np
import pytest
from matplotlib.figure import Figure

from anypca import PCA, analysis, plot
from conformance import datasets
from conformance.oracle import assert_accurate, assert_close

from . import counts

DATA = datasets.decaying(60, 8)
DATA[:, 3] = np.nan


def on(device, values):
    with cp.cuda.Device(device):
        return cp.asarray(values)


def saved_and_loaded(pca, X):
    pca.save(file := io.BytesIO())
    return PCA.load(io.BytesIO(file.getvalue()))


def with_components_assigned(pca, X):
    pca.components_ = pca.components_[::-1]
    return pca


def taken_from_a_stack(pca, X):
    rows = X.T if pca.sample_axes else X
    return analysis.member(PCA(3, missing="skip", batched=True).fit(rows[None]), 0)


def drawn(function, *arguments):
    ax = function(*arguments, ax=Figure().add_subplot())
    return [ax.get_xlim(), ax.get_ylim()]


ATTRIBUTES = [x for x in dir(PCA) if x.endswith("_") and not x.startswith("_")]
ATTRIBUTES.remove("feature_names_in_")  # Frames are on the host.
WITHOUT_DATA = ["affine", "get_covariance", "get_precision", "truncate"]
WITH_DATA = ["fit", "fit_transform", "partial_fit", "transform", "residuals", "impute"]
WITH_DATA += ["score", "score_samples", "hotelling_t2", "q_residuals", "outliers"]
CALLS = {
    **{x: lambda pca, X, x=x: getattr(pca, x) for x in ATTRIBUTES},
    **{x: lambda pca, X, x=x: getattr(pca, x)() for x in WITHOUT_DATA},
    **{x: lambda pca, X, x=x: getattr(pca, x)(X=X) for x in WITH_DATA},
    "fit_batches": lambda pca, X: pca.fit_batches([X[:30], X[30:]]),
    "inverse_transform": lambda pca, X: pca.inverse_transform(pca.transform(X)),
    "label": lambda pca, X: pca.label(pca.components_),
    "merge": lambda pca, X: pca.merge(pca),
    "refit": lambda pca, X: pca.refit(n_components=5, feature_weight=np.arange(8)),
    "summary": lambda pca, X: pca.summary().share,
    "save": saved_and_loaded,
    "state_dict": lambda pca, X: pca.state_dict()["model.components"],
    "load_state_dict": lambda pca, X: PCA().load_state_dict(pca.state_dict()),
    "to": lambda pca, X: pca.to(np, dtype=np.float32),
    "copy": lambda pca, X: [copy.copy(pca), copy.deepcopy(pca)],
    "assign": with_components_assigned,
    "angles": lambda pca, X: analysis.angles(pca, pca.to(np).truncate(1)),
    "blame": analysis.blame,
    "bootstrap": partial(analysis.bootstrap, n_resamples=20),
    "correlations": lambda pca, X: analysis.correlations(pca, X, X[:, :5:2]),
    "cos2": analysis.cos2,
    "cross_validate": analysis.cross_validate,
    "inliers": analysis.inliers,
    "align": lambda pca, X: analysis.align(pca, pca.to(np)),
    "least_squares_scores": analysis.least_squares_scores,
    "feature_contributions": lambda pca, X: analysis.feature_contributions(pca),
    "member": taken_from_a_stack,
    "monitor": analysis.monitor,
    "rotate": lambda pca, X: [(x := analysis.rotate(pca)).loadings, x.transform(X)],
    "oblimin": lambda pca, X: analysis.rotate(pca, "oblimin").correlations,
    "loadings": lambda pca, X: drawn(plot.loadings, pca),
    "scree": lambda pca, X: drawn(plot.scree, pca),
    **{
        f"plot.{x}": partial(drawn, getattr(plot, x))
        for x in ["biplot", "control_chart", "correlation_circle", "outliers", "scores"]
    },
}


def numbers_in(result):
    """As one flat array, after checking that nothing left device 1."""
    if isinstance(result, PCA):
        result = [result.components_, result.explained_variance_, result.mean_]
    if isinstance(result, tuple | list):
        return np.concatenate(list(map(numbers_in, result)))
    if isinstance(result, cp.ndarray):
        assert result.device.id == 1
        result = result.get()
    return np.ravel(len(result) if isinstance(result, str) else result).astype(float)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("sample_axes", [None, 1])
def test_each_call_gives_what_it_does_on_numpy(name, sample_axes):
    host = DATA if sample_axes is None else DATA.T.copy()
    if sample_axes and name in ("fit_batches", "correlations"):
        pytest.skip("the call takes X's rows as the samples")
    found, expected = (
        numbers_in(CALLS[name](PCA(3, missing="skip", sample_axes=sample_axes).fit(X), X))
        for X in (on(1, host), host)
    )
    assert cp.cuda.Device().id == 0
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


def test_no_public_call_is_left_out():
    public = {x for x in dir(PCA) if not x.startswith("_")}
    public |= {x for x in [*analysis.__all__, *plot.__all__] if x.islower()}
    without_arrays = {x for x in public if x.startswith("set_")}
    without_arrays |= {"get_params", "get_metadata_routing", "get_feature_names_out"}
    elsewhere = {"load", "as_torch_module", "feature_names_in_"}
    assert public - without_arrays - elsewhere <= {x.split(".")[-1] for x in CALLS}


def test_three_axes_with_the_samples_in_the_middle():
    X = datasets.noise(3, 40, 2)
    pca = PCA(2, sample_axes=1).fit(on(1, X), sample_weight=on(0, np.ones(80))[::2])
    assert_accurate(pca.to(np), X.transpose(1, 0, 2).reshape(40, 6))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("device", [0, 1, "cuda:1", cp.cuda.Device(1)], ids=str)
@pytest.mark.parametrize("start", [None, 0, 1])
def test_to_reaches_the_device_that_is_named(start, device, dtype):
    X, number = datasets.decaying(60, 8).astype("f4"), int(device != 0)
    pca = PCA(3).fit(X if start is None else on(start, X))
    moved = pca.to(cp, device=device, dtype=dtype)
    assert (moved.mean_.device.id, moved.mean_.dtype) == (number, dtype)
    assert_close(moved.transform(on(number, X)).get(), pca.to(np).transform(X), atol=1e-5)
    assert moved.partial_fit(on(number, X)).components_.device.id == number


@pytest.mark.parametrize("device", [2, -1, "cpu", "cuda:x"])
def test_to_refuses_a_device_that_is_not_there(device):
    with pytest.raises(ValueError, match="device"):
        PCA().fit(datasets.noise(9, 3)).to(cp, device=device)


def test_data_on_another_device_than_the_model():
    X = datasets.noise(9, 3)
    pca = PCA().fit(on(0, X))
    with pytest.raises(TypeError, match="Move the input"):
        pca.transform(on(1, X))
    assert pca.fit(on(1, X)).mean_.device.id == 1


def test_the_code_that_yields_batches_keeps_its_own_device():
    def batches():
        for _ in range(2):
            assert cp.cuda.Device().id == 0
            yield X

    X = on(1, datasets.noise(9, 3))
    assert PCA().fit(X).fit_batches(batches()).n_samples_ == 27


@pytest.mark.parametrize(
    ("shape", "solver", "most"),
    [((600, 40), "auto", 3), ((40, 600), "auto", 5), ((400, 300), "krylov", 24)],
)
def test_a_fit_seldom_waits_for_the_device(shape, solver, most):
    X, before = cp.asarray(datasets.decaying(*shape), "f4"), counts().waits
    PCA(3, svd_solver=solver).fit(X)
    assert counts().waits - before <= most
