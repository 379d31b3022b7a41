"""Each oracle passes a sound model, and rejects one that is spoiled in any one way."""

from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from anypca import PCA
from conformance import datasets
from conformance.oracle import assert_accurate, assert_one_read_accurate, assert_route

PER_COMPONENT = [
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
]
ARRAYS = [*PER_COMPONENT, "noise_variance_", "mean_", "scale_"]
COUNTS = ["n_components_", "n_samples_", "n_features_in_"]
DATA = datasets.decaying(60, 8)
LOW_RANK = datasets.spread(60, 8, [2, 1])


class Promise(NamedTuple):
    oracle: Callable
    dtype: type
    error: float  # relative, and a few times what the oracle should allow


NARROW = SimpleNamespace(host=np.asarray, has_float64=False)
PROMISES = {
    "fit, float32": Promise(assert_accurate, np.float32, 5e-4),
    "fit, float64": Promise(assert_accurate, np.float64, 1e-8),
    "fit, no float64": Promise(partial(assert_accurate, lib=NARROW), np.float32, 1e-3),
    "one read, float32": Promise(assert_one_read_accurate, np.float32, 1e-5),
    "one read, float64": Promise(assert_one_read_accurate, np.float64, 1e-7),
    "one read, no float64": Promise(
        partial(assert_one_read_accurate, lib=NARROW), np.float32, 1e-3
    ),
}


@pytest.fixture(params=PROMISES)
def promise(request):
    return PROMISES[request.param]


def stand_in(X, n_components, **parameters):
    """A fit's public attributes, on an object that lets them be changed."""
    pca = PCA(n_components, **parameters).fit(X)
    return SimpleNamespace(
        **pca.get_params(),
        **{name: np.array(getattr(pca, name)) for name in ARRAYS},
        **{name: getattr(pca, name) for name in COUNTS},
    )


@pytest.fixture
def spoiled(promise):
    """Give a model that passes to a `with` block, after which it must fail."""

    @contextmanager
    def spoil(data=DATA, n_components=3, **parameters):
        X = data.astype(promise.dtype)
        model = stand_in(X, n_components, **parameters)
        promise.oracle(model, X)
        yield model
        with pytest.raises(AssertionError):
            promise.oracle(model, X)

    return spoil


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("fault", ["zero", "NaN", "too large", "too small"])
def test_a_wrong_array(promise, spoiled, name, fault, scale):
    factors = {"too large": 1 + promise.error, "too small": 1 - promise.error}
    with spoiled(scale=scale) as model:
        getattr(model, name)[...] *= (factors | {"zero": 0, "NaN": np.nan})[fault]


@pytest.mark.parametrize("name", COUNTS)
def test_a_wrong_count(spoiled, name):
    with spoiled() as model:
        setattr(model, name, getattr(model, name) + 1)


@pytest.mark.parametrize(
    ("kept", "asked"), [(2, 3), (4, 3), (0, 3), (7, None), (1, 0.6), (4, 0.6), (0, 0.6)]
)
def test_a_sound_model_of_the_wrong_size(spoiled, kept, asked):
    with spoiled(n_components=kept) as model:
        model.n_components = asked


def test_variances_that_agree_only_with_each_other(promise, spoiled):
    with spoiled() as model:
        model.explained_variance_ *= 1 + promise.error
        model.explained_variance_ratio_ *= 1 + promise.error
        model.singular_values_ *= (1 + promise.error) ** 0.5


def test_components_out_of_order(spoiled):
    with spoiled() as model:
        for name in PER_COMPONENT:
            setattr(model, name, getattr(model, name)[[0, 2, 1]])


def test_components_turned_within_their_span(promise, spoiled):
    cos, sin = np.cos(2 * promise.error), np.sin(2 * promise.error)
    with spoiled() as model:
        model.components_[:2] = [[cos, sin], [-sin, cos]] @ model.components_[:2]


def test_a_flipped_sign(spoiled):
    with spoiled() as model:
        model.components_[1] *= -1


@pytest.mark.parametrize(
    "data", [datasets.exact(60, 8, [3, 2, 1, 1, 0.5]), LOW_RANK], ids=["tied", "null"]
)
def test_a_repeated_component(spoiled, data):
    with spoiled(data, 4) as model:
        model.components_[3] = model.components_[2]


def test_a_null_component_without_a_vector(spoiled):
    with spoiled(LOW_RANK) as model:
        model.components_[2] = 0


def test_one_read_reports_nothing_below_its_floor():
    model = stand_in(LOW_RANK, 3)
    assert_one_read_accurate(model, LOW_RANK)
    model.explained_variance_[2] = 1e-14 * model.explained_variance_[0]
    model.explained_variance_ratio_[2] = 1e-14 * model.explained_variance_ratio_[0]
    model.singular_values_[2] = 1e-7 * model.singular_values_[0]
    with pytest.raises(AssertionError, match="not null"):
        assert_one_read_accurate(model, LOW_RANK)


def test_the_oracle_rejects_the_textbook_formula():
    X = (datasets.noise(2000, 4) + 100).astype(np.float32)
    model, mean = stand_in(X, None), X.mean(axis=0)
    assert_accurate(model, X)
    naive = np.linalg.eigvalsh(X.T @ X - len(X) * np.outer(mean, mean))[::-1]
    model.singular_values_ = np.sqrt(naive)
    model.explained_variance_ = naive / (len(X) - 1)
    model.explained_variance_ratio_ = naive / naive.sum()
    with pytest.raises(AssertionError):
        assert_accurate(model, X)


@pytest.mark.parametrize(
    ("asked", "may_hand_over", "sound", "wrong"),
    [
        ("krylov", False, "krylov", "covariance_eigh"),
        ("randomized", False, "krylov", "covariance_eigh"),
        ("krylov", True, "covariance_eigh", "gram_eigh"),
        ("gram_eigh", True, "gram_eigh", "covariance_eigh"),
        ("full", True, "covariance_eigh", "krylov"),
    ],
)
def test_a_route_that_was_not_asked_for(asked, may_hand_over, sound, wrong):
    model = partial(SimpleNamespace, svd_solver=asked, n_samples_=9, n_features_in_=5)
    assert_route(model(solver_=sound), may_hand_over=may_hand_over)
    with pytest.raises(AssertionError):
        assert_route(model(solver_=wrong), may_hand_over=may_hand_over)
