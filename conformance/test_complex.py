"""Complex rows, against a complex128 SVD."""

import numpy as np
import pytest

from anypca import PCA, convert
from anypca import functional as F

from . import datasets
from .oracle import assert_close, bounds_for, slack
from .test_functional import OPTIONS, member, on_host


def noise(*shape, seed=0):
    return datasets.noise(*shape, seed=seed) + 1j * datasets.noise(*shape, seed=seed + 100)


def exact(n, d, deviations, seed=0):
    draws = noise(n, len(deviations), seed=seed)
    scores = np.linalg.qr(draws - draws.mean(axis=0))[0] * np.sqrt(n - 1)
    return scores * deviations @ np.linalg.qr(noise(d, len(deviations), seed=seed + 1))[0].T


def stored(X, dtype):
    return X.astype(np.result_type(dtype, np.complex64))


def standardised(X, weights=None, center=True, scale=False):
    """The mean, the scale, and rows whose singular values are the standard deviations."""
    w = np.ones(len(X)) if weights is None else np.asarray(weights, float)
    X, w = X[w > 0].astype(complex), w[w > 0, None]
    mean = np.sum(X * w, axis=0) / w.sum() * center
    A = (X - mean) * np.sqrt(w / (w.sum() - min(1, (w * w).sum() / w.sum())))
    sizes = abs(A).max(axis=0) * np.linalg.norm(A / abs(A).max(axis=0), axis=0) if scale else 1
    return mean, sizes * np.ones(X.shape[1]), A / sizes


def assert_model_of(lib, model, X, weights=None, **options):
    mean, scale, A = standardised(X, weights, **options)
    unit, real = abs(A).max(), X.real.dtype
    V, (k, d), bounds = (
        model.components.astype(complex),
        model.components.shape,
        bounds_for(real, lib.has_float64),
    )
    A, found = A / unit, model.deviations.astype(float) / unit
    expected = np.pad(np.linalg.svd(A, compute_uv=False), (0, d))
    relative, absolute = bounds.deviation
    assert [x.dtype for x in model] == [X.dtype] * 2 + [real] * 4 + [X.dtype, real]
    assert_close(found, expected[:k], rtol=relative, atol=absolute * expected[0])
    assert_close(V @ V.conj().T, np.eye(k), atol=bounds.orthogonality)
    residuals = np.linalg.norm(V @ A.conj().T @ A - found[:, None] ** 2 * V, axis=1)
    assert np.all(
        residuals <= bounds.residual[0] * found**2 + bounds.residual[1] * expected[0] ** 2
    )
    is_largest = abs(V) > (1 - 1e-4) * abs(V).max(axis=1, keepdims=True)
    assert np.all(np.any(is_largest & (V.imag == 0) & (V.real > 0), axis=1))
    shares = expected**2 / np.sum(expected**2)
    assert_close(model.explained_variance_ratio, shares[:k], rtol=4 * relative, atol=absolute)
    assert_close(
        model.mean.astype(complex) + model.mean_low,
        mean,
        rtol=1e-13,
        atol=slack(real) * unit * scale.max(),
    )
    assert_close(model.scale, scale, rtol=relative)
    if 1e-12 < unit < 1e12:
        assert_close(model.explained_variance, (found * unit) ** 2, rtol=1e-6)
        rest = np.sqrt(np.sum(expected[k:] ** 2) / max(d - k, 1))
        assert_close(
            np.sqrt(model.noise_variance) / unit, rest, rtol=relative, atol=absolute * expected[0]
        )


KINDS = {
    "tall": lambda: noise(200, 12) / np.arange(1, 13) + (3 - 2j),
    "wide": lambda: noise(12, 60) + 1j,
    "steep": lambda: exact(60, 12, 0.1 ** np.arange(12)),
    "tied": lambda: exact(60, 12, [3, 2, 2, 2, 2, 2, 1, 1, 1, 1]),
    "tied along the axes": lambda: np.r_[np.eye(8), -np.eye(8)] * (1 + 0j),
    "plane waves": lambda: (
        np.exp(2j * np.pi / 16 * np.outer(range(16), range(16)))[:, 1:9] @ np.fft.fft(np.eye(8))
    ),
    "rank 2": lambda: exact(60, 12, [2, 1]),
    "searched": lambda: exact(400, 300, 1 / np.repeat(np.arange(1, 101), 2)),
    "far from 0": lambda: noise(200, 12) + 1e4j,
    "huge": lambda: noise(30, 8) * 1e25,
    "tiny": lambda: noise(30, 8) * 1e-25,
}


@pytest.mark.parametrize("k", [None, 3, 0])
@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.main_path] * (x == "tied")) for x in KINDS]
)
def test_fit_is_a_complex_svd(lib, dtype, kind, k):
    X = stored(KINDS[kind](), dtype)
    model = on_host(lib, F.fit(lib.array(X), k))
    assert len(model.components) == (min(X.shape) if k is None else k)
    assert_model_of(lib, model, X)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("stack", [(), (3,)])
def test_options_weights_and_stacks(lib, dtype, options, stack):
    X = stored(noise(*stack, 40, 6) * 2.0 ** np.arange(6) + 2j, dtype)
    weights = np.arange(X[..., 0].size).reshape(*stack, 40) % 3 / 2
    X[weights == 0] = np.nan
    model = on_host(lib, F.fit(lib.array(X), 4, sample_weight=weights, **options))
    for i in np.ndindex(stack):
        assert_model_of(lib, member(model, i), X[i], weights[i], **options)


@pytest.mark.parametrize("scale", [False, True])
def test_rounding_and_constant_columns_are_null(lib, dtype, scale):
    X = stored(np.c_[exact(60, 6, [2, 1]) + 300j, np.full(60, 1e9 + 0.1j)], dtype)
    model = F.fit(lib.array(X), scale=scale)
    assert np.count_nonzero(lib.host(model.explained_variance)) == 2
    assert lib.host(model.scale)[-1] == 1
    scores = lib.host(F.transform(model, lib.array(X), whiten=True))
    assert_close(scores.conj().T @ scores / 59, np.diag([1.0, 1, 0, 0, 0, 0, 0]), atol=1e-2)


@pytest.mark.parametrize("n", [5, 40])
@pytest.mark.parametrize(
    ("whiten", "ridge"),
    [pytest.param(False, 0.0, marks=pytest.mark.main_path), (True, 0.1), ("zca", 0.1)],
)
def test_projecting_and_rebuilding(lib, dtype, whiten, ridge, n):
    X, options = (
        stored(exact(40, 6, 0.7 ** np.arange(6)) + 2j, dtype),
        {"whiten": whiten, "whiten_ridge": ridge},
    )
    mean, scale, A = standardised(X, scale=True)
    _, deviations, V = np.linalg.svd(A)
    largest = V[range(3), abs(V[:3]).argmax(axis=1)][:, None]
    V, variances, rows = V[:3] * abs(largest) / largest, deviations[:3] ** 2, (X[:n] - mean) / scale
    expected = rows @ V.conj().T / (np.sqrt(variances + ridge * variances[0]) if whiten else 1)

    model = F.fit(lib.array(X), 3, scale=True)
    scores = F.transform(model, lib.array(X[:n]), **options)
    assert lib.host(scores).dtype == X.dtype
    assert_close(lib.host(scores), expected @ V if whiten == "zca" else expected, atol=slack(dtype))
    rebuilt = lib.host(F.inverse_transform(model, scores, **options))
    assert_close(rebuilt, rows @ V.conj().T @ V * scale + mean, atol=slack(dtype))


def test_real_and_complex_arrays_mix(lib, widest):
    X = stored(noise(40, 6), np.float32)
    for fitted, given in [(X, X.real.astype(widest)), (X.real, stored(X, widest))]:
        model = F.fit(lib.array(fitted))
        scores = F.transform(model, lib.array(given))
        rebuilt = lib.host(F.inverse_transform(model, scores))
        assert rebuilt.dtype == stored(X, widest).dtype
        assert_close(rebuilt, given, atol=1e-4)


def test_everything_else_refuses_and_names_the_three(lib):
    X = lib.array(noise(20, 4), np.complex64)
    real = lib.array(datasets.noise(20, 4), np.float32)
    for call in [
        lambda: PCA().fit(X),
        lambda: PCA().partial_fit(real).partial_fit(X),
        lambda: PCA().fit(real).transform(X),
        lambda: F.moments(X),
        lambda: F.refresh(F.fit(real), X),
        lambda: F.refresh(F.fit(X), real),
        lambda: F.fit(X, sample_weight=X[:, 0]),
        lambda: convert.from_functional(F.fit(X)),
    ]:
        with pytest.raises(ValueError, match=r"F\.fit, F\.transform and F\.inverse_transform"):
            call()


def test_bad_input(lib):
    X = stored(noise(20, 4), np.float32)
    holed = X + np.where(np.arange(4) == 2, complex(0, np.nan), 0).astype(X.dtype)
    for text, call in [
        ("NaN or infinity in column 2", lambda: F.fit(lib.array(holed))),
        (r"n_samples=20, n_features=4\); got 5", lambda: F.fit(lib.array(X), 5)),
        ("needs rows and columns", lambda: F.fit(lib.array(X[0]))),
        (r"X of shape \(20, 4\)", lambda: F.fit(lib.array(X), sample_weight=np.ones(3))),
        ("Every sample_weight is zero", lambda: F.fit(lib.array(X), sample_weight=np.zeros(20))),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
