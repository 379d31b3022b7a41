"""Bad input gets an error that names the cause, and an earlier fit stays whole."""

import numpy as np
import pytest

from anypca import PCA, NotFittedError

from . import datasets
from .oracle import assert_route

DATA = datasets.decaying(60, 8).astype(np.float32)


@pytest.fixture
def refuses(lib):
    """Check that a call on a fitted model raises, and changes nothing."""

    def check(call, message, **parameters):
        pca = PCA(3).fit(lib.array(DATA))
        before = lib.host(pca.transform(lib.array(DATA)))
        with pytest.raises((ValueError, TypeError), match=message):
            call(pca.set_params(**parameters))
        pca.whiten = False  # the one that a fitted model reads
        assert np.array_equal(lib.host(pca.transform(lib.array(DATA))), before)

    return check


@pytest.mark.main_path
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "method", ["fit", "partial_fit", "transform", "score_samples", "hotelling_t2"]
)
def test_cells_that_are_not_finite(lib, refuses, bad, method):
    X = DATA.copy()
    X[41, 5] = bad
    remedy = 'missing="impute"' if "fit" in method else r"transform\(impute\(X\)\)"
    message = f"NaN or infinity in column 5.*{remedy}"
    refuses(lambda pca: getattr(pca, method)(lib.array(X)), message)


@pytest.mark.parametrize("shape", [(400, 300), (300, 400)])
@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "krylov"])
def test_nan_on_every_route(lib, refuses, shape, solver):
    X = datasets.decaying(*shape).astype(np.float32)
    assert_route(PCA(3, svd_solver=solver).fit(lib.array(X)))
    X[-1, 123] = np.nan
    refuses(lambda pca: pca.fit(lib.array(X)), "column 123", svd_solver=solver)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 8), "1 sample.*at least 2"),
        ((0, 8), "0 sample.*at least 2"),
        ((8, 0), "0 feature"),
        ((8,), "Reshape your data"),
        ((4, 5, 8), r"sample_axes=0.*sample_axes=\(0, 1\).*batched=True"),
        ((2, 8), r"n_components must be between 0 and .*n_samples=2.*got 3"),
    ],
)
def test_shapes_that_cannot_be_fitted(lib, refuses, shape, message):
    refuses(lambda pca: pca.fit(lib.array(np.ones(shape), np.float32)), message)


def test_a_wrong_width(lib, refuses):
    narrow = lib.array(DATA[:, :1])
    refuses(lambda pca: pca.transform(narrow), "1 features.*expecting 8")
    refuses(lambda pca: pca.inverse_transform(narrow), "1 components.*expecting 3")
    refuses(lambda pca: pca.transform(lib.array(DATA[0])), "Reshape your data")


def test_complex_numbers(lib, refuses):
    X = lib.array(DATA, np.complex64)
    refuses(lambda pca: pca.fit(X), "complex")
    refuses(lambda pca: pca.transform(X), "complex")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("n_components", k) for k in (-1, 1.0, 2.5, 0.0, True, "auto", np.nan, [2])),
        ("whiten", "yes"),
        ("scale", None),
        ("missing", "drop"),
        ("tol", -1.0),
        ("n_oversamples", 0),
        ("random_state", "seed"),
        ("iterated_power", -1),
        ("power_iteration_normalizer", "qr"),
    ],
)
def test_a_bad_parameter(lib, refuses, name, value):
    refuses(lambda pca: pca.fit(lib.array(DATA)), f"{name} must be", **{name: value})


def test_an_unknown_solver_lists_the_known(lib, refuses):
    message = "covariance_eigh.*gram_eigh.*krylov.*full.*arpack.*randomized.*'svd'"
    refuses(lambda pca: pca.fit(lib.array(DATA)), message, svd_solver="svd")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.arange(60) - 1, "negative"),
        (np.full(60, np.nan), "NaN"),
        (np.zeros(60), "weight is zero"),
        (np.full(60, 1e37), "Rescale"),
        (np.eye(60)[0], "1 sample"),
        (np.ones(59), r"shape \(59,\).*\(60,\)"),
        (np.ones((60, 1)), r"shape \(60, 1\)"),
        (["a"] * 60, "text"),
    ],
)
def test_bad_weights(lib, refuses, weights, message):
    refuses(lambda pca: pca.fit(lib.array(DATA), sample_weight=weights), message)


@pytest.mark.main_path
@pytest.mark.parametrize("method", ["transform", "inverse_transform", "partial_fit"])
def test_another_library(lib, refuses, method):
    if lib.array_type is np.ndarray:
        other = pytest.importorskip("array_api_strict").asarray
    else:
        other = np.asarray
    X = other(DATA[:, :3] if method == "inverse_transform" else DATA)
    refuses(lambda pca: getattr(pca, method)(X), r"\.to\(")


@pytest.mark.main_path
@pytest.mark.parametrize("method", ["transform", "partial_fit"])
def test_another_device(lib, refuses, method):
    devices = lib.xp.__array_namespace_info__().devices()
    arrays = (lib.xp.asarray(DATA, device=d) for d in devices if "meta" not in str(d))
    X = next((array for array in arrays if array.device != lib.device), None)
    if X is None:
        pytest.skip("the library has one device")
    refuses(lambda pca: getattr(pca, method)(X), r"\.to\(")


def test_a_matrix_past_the_limit_is_refused_at_once(lib):
    huge = lib.xp.broadcast_to(lib.array([[1.0]], np.float32), (2, 200_000))
    with pytest.raises(ValueError, match=r'limit is 20,000.*svd_solver="auto"'):
        PCA(svd_solver="covariance_eigh").fit(huge)
    with pytest.raises(ValueError, match=r"limit of 32,768.*gram_eigh"):
        PCA().partial_fit(huge)
    with pytest.raises(ValueError, match=r"limit of 20,000.*score"):
        PCA(1).fit(huge).get_covariance()


def test_before_a_fit(lib):
    assert issubclass(NotFittedError, ValueError)
    assert not hasattr(PCA(), "components_")
    with pytest.raises(NotFittedError, match="not fitted"):
        PCA().transform(lib.array(DATA))
