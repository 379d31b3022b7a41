"""Type, shape, device and state. `lib.host` checks library and device throughout."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, slack

SHAPES = {
    "components_": (3, 8),
    "loadings_": (8, 3),
    "mean_": (8,),
    "scale_": (8,),
    "explained_variance_": (3,),
    "explained_variance_ratio_": (3,),
    "singular_values_": (3,),
    "noise_variance_": (),
}
DATA = datasets.decaying(60, 8)


@pytest.mark.main_path
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
def test_fitted_arrays(lib, dtype, solver):
    pca = PCA(3, svd_solver=solver).fit(lib.array(DATA, dtype))
    for name, shape in SHAPES.items():
        array = lib.host(getattr(pca, name))
        assert (array.shape, array.dtype) == (shape, dtype), name
        assert array.flags.c_contiguous, name
    assert type(pca.n_components_) is type(pca.n_samples_) is int


@pytest.mark.main_path
@pytest.mark.parametrize("kind", ["int32", "uint8", "bool"])
def test_integers_count_as_the_widest_float(lib, widest, kind):
    X = np.random.default_rng(0).integers(0, 2 if kind == "bool" else 256, (60, 8))
    pca = PCA(3)
    assert lib.host(pca.fit_transform(lib.array(X, kind))).dtype == widest
    assert_accurate(pca, X.astype(widest), lib=lib)


@pytest.mark.main_path
@pytest.mark.parametrize("types", [("f4", "f8"), ("f8", "f4")])
def test_transform_promotes(lib, float64, types):
    pca = PCA(3).fit(lib.array(DATA, types[0]))
    assert lib.host(pca.transform(lib.array(DATA, types[1]))).dtype == float64
    scores = lib.array(DATA[:, :3], types[1])
    assert lib.host(pca.inverse_transform(scores)).dtype == float64


def test_transform_maps_leading_axes(lib, dtype):
    pca = PCA(3, whiten=True).fit(lib.array(DATA, dtype))
    flat = lib.host(pca.transform(lib.array(DATA, dtype)))
    scores = pca.transform(lib.array(DATA.reshape(2, 5, 6, 8), dtype))
    assert_close(lib.host(scores), flat.reshape(2, 5, 6, 3), atol=slack(dtype))
    assert pca.inverse_transform(scores).shape == (2, 5, 6, 8)
    long = lib.array(np.tile(DATA, (3, 2, 1)), dtype)[:, 1:, :]
    expected = np.tile(flat, (3, 2, 1))[:, 1:]
    assert_close(lib.host(pca.transform(long)), expected, atol=slack(dtype))
    assert pca.transform(lib.array(DATA[:0], dtype)).shape == (0, 3)


@pytest.mark.main_path
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh"])
def test_input_is_never_written_to(lib, dtype, solver):
    X, weights = lib.array(DATA, dtype), lib.array(np.arange(60), dtype)
    pca = PCA(3, scale=True, whiten=True, copy=False, svd_solver=solver)
    scores = pca.fit_transform(X, sample_weight=weights)
    before = lib.host(scores).copy()
    pca.inverse_transform(scores)
    assert np.array_equal(lib.host(X), DATA.astype(dtype))
    assert np.array_equal(lib.host(weights), np.arange(60))
    assert np.array_equal(lib.host(scores), before)


def test_strided_and_transposed_input(lib):
    X = datasets.spread(200, 3000, np.arange(1, 201) ** -0.5, mean=5.0).astype("f4")
    view = lib.array(X)[::2, ::2]
    assert_accurate(PCA(3).fit(view), X[::2, ::2], lib=lib)
    assert_accurate(PCA(3).fit(view.mT), X[::2, ::2].T, lib=lib)


def test_a_fitted_model_ignores_later_parameters(lib):
    X = lib.array(DATA, np.float32)
    pca = PCA(3).fit(X)
    before = lib.host(pca.transform(X))
    pca.set_params(n_components=1, scale=True, missing="nonsense")
    assert np.array_equal(lib.host(pca.transform(X)), before)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_whitening_can_be_changed_on_a_fitted_model(lib, how):
    X, svd = lib.array(DATA, np.float32), SVD(DATA)
    pca = getattr(PCA(whiten=True), how)(X)
    white, pca.whiten = pca.transform(X), False
    zca = svd.standardised @ (svd.axes.T / np.sqrt(svd.variances)) @ svd.axes
    assert_close(lib.host(pca.inverse_transform(white)) - svd.mean, zca, atol=1e-4)
    pca.set_params(whiten="zca")
    assert_close(lib.host(pca.transform(X)), zca, atol=1e-4)
    scores = lib.host(pca.set_params(whiten=True, whiten_ridge=1.0).transform(X))
    shares = svd.variances / (svd.variances + svd.variances[0])
    assert_close(scores.var(axis=0, ddof=1), shares, rtol=1e-4)
    with pytest.raises(ValueError, match="whiten must be"):
        pca.set_params(whiten="yes").transform(X)


def test_threads_that_share_a_stream_lose_no_rows(lib, request):
    if request.config.getoption("--stand-in"):
        pytest.skip("the stand-in is a torch mode, which holds for one thread only")
    X = datasets.decaying(12_000, 8).astype(np.float32)
    batches, pca = [lib.array(batch) for batch in np.split(X, 200)], PCA(3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(pca.fit_batches, [batches[i::4] for i in range(4)]))
    assert pca.n_samples_ == len(X)
    assert_close(lib.host(pca.explained_variance_), SVD(X).variances[:3], rtol=1e-4)


def test_one_model_serves_many_threads(lib, request):
    if request.config.getoption("--stand-in"):
        pytest.skip("the stand-in is a torch mode, which holds for one thread only")
    X = lib.array(DATA, np.float32)
    expected = lib.host(PCA(3).partial_fit(X).transform(X))
    unsolved = PCA(3).partial_fit(X)
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(unsolved.transform, [X] * 16):
            assert_close(lib.host(scores), expected, atol=1e-5)


@pytest.mark.main_path
@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_work_and_go_on(lib, dtype, twin):
    X = lib.array(DATA, dtype)
    pca = PCA(3, whiten=True, scale=True).fit(X)
    with lib.current():
        other = twin(pca)
    assert np.array_equal(lib.host(other.transform(X)), lib.host(pca.transform(X)))
    assert other.partial_fit(X).n_samples_ == 120
    assert pca.n_samples_ == 60


@pytest.mark.main_path
def test_to_numpy_and_back(lib, dtype):
    X = (DATA + 1000).astype(dtype)
    pca = PCA(3, whiten=True, scale=True).fit(lib.array(X))
    on_host = pca.to(np)
    back = on_host.to(lib.module, device=lib.device)
    for name in SHAPES:
        assert np.array_equal(getattr(on_host, name), lib.host(getattr(pca, name)))
        assert np.array_equal(getattr(on_host, name), lib.host(getattr(back, name)))
    scores = lib.host(back.transform(lib.array(X)))
    assert_close(on_host.transform(X), scores, atol=1e-5)


@pytest.mark.main_path
def test_a_float64_model_narrows_and_keeps_its_mean(lib):
    X = (DATA + 1e4).astype(np.float32)
    wide = PCA(3).fit(X.astype(np.float64))
    narrow = wide.to(lib.module, device=lib.device, dtype=lib.xp.float32)
    scores = lib.host(narrow.transform(lib.array(X)))
    assert scores.dtype == np.float32
    assert_close(scores, wide.transform(X), atol=1e-5)
    assert_accurate(narrow.partial_fit(lib.array(X)), np.tile(X, (2, 1)), lib=lib)


@pytest.mark.main_path
def test_save_and_load(lib, dtype, tmp_path):
    pca = PCA(3, whiten=True, scale=True).fit(lib.array(DATA.T, dtype).mT)
    pca.save(tmp_path / "model.npz")
    loaded = PCA.load(tmp_path / "model.npz")
    assert loaded.get_params() == pca.get_params()
    for name in SHAPES:
        array = getattr(loaded, name)
        kind = dtype if name == "noise_variance_" else np.ndarray
        assert (type(array), array.dtype) == (kind, dtype)
        assert np.array_equal(array, lib.host(getattr(pca, name)))


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(PCA()) == "PCA()"
    assert repr(PCA(0.9, scale=True)) == "PCA(n_components=0.9, scale=True)"
