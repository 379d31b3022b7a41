"""Quiet columns beside loud ones, in data that is read once."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_accurate, assert_close, assert_one_read_accurate


def streamed(lib, X, k=None, **parameters):
    return PCA(k, **parameters).fit_batches(map(lib.array, np.array_split(X, 3)))


def with_timestamps(n, seconds=1.0):
    rng = np.random.default_rng(0)
    times = (1.7e9 + rng.uniform(0, 3e7, n)) / seconds
    return np.c_[times, rng.normal(size=n), rng.normal(size=n) / 2]


@pytest.mark.parametrize("seconds", [pytest.param(1, marks=pytest.mark.main_path), 1e-9, 1e-60])
@pytest.mark.parametrize("how", ["stream", "merge", "refit"])
def test_columns_beside_a_timestamp_keep_their_variance(lib, float64, seconds, how):
    X = with_timestamps(5000, seconds)
    pca = {
        "stream": lambda: streamed(lib, X),
        "merge": lambda: streamed(lib, X[:900]).merge(streamed(lib, X[900:])),
        "refit": lambda: PCA(1).fit(lib.array(X)).refit(n_components=None),
    }[how]()
    assert_one_read_accurate(pca, X, lib=lib)
    expected = [(3e7 / seconds) ** 2 / 12, 1, 0.25]
    assert_close(lib.host(pca.explained_variance_), expected, rtol=0.05)


def test_a_float32_stream_keeps_them_too(lib):
    X = with_timestamps(5000).astype(np.float32)
    found = lib.host(streamed(lib, X).explained_variance_)
    assert_close(found, X.astype(float).var(axis=0, ddof=1), rtol=2e-3)


@pytest.mark.parametrize("unit", [1e4, 1e8, 1e16, 1e40])
@pytest.mark.parametrize("k", [None, 2, 4])
def test_a_dependence_among_loud_columns_is_null_and_comes_last(lib, float64, unit, k):
    start, length, *quiet = datasets.noise(5, 400)
    loud = np.c_[start, length, start + length, start] * unit
    X = np.c_[quiet[0], loud, quiet[1] / 2, quiet[2] / 4, quiet[1] + quiet[2]]
    pca = streamed(lib, X, k)
    # The rounding of the total can exceed the quiet columns, so the oracle is of the
    # parts: the loud columns, and what a regression on those leaves of the others.
    others, known = X[:, [0, 5, 6, 7]], np.c_[np.ones(400), start, length]
    others = others - known @ np.linalg.lstsq(known, others)[0]
    expected = np.r_[SVD(loud).variances[:2], SVD(others).variances[:3], 0, 0, 0]
    assert_close(lib.host(pca.explained_variance_), expected[:k], rtol=1e-8)


def test_krylov_on_moments_leaves_quiet_columns_to_the_dense_route(lib, float64):
    X = datasets.decaying(400, 300) * np.r_[np.ones(150), 1e8, 1e5, np.ones(148)]
    assert_one_read_accurate(streamed(lib, X, 4, svd_solver="krylov"), X, lib=lib)


@given(
    seed=st.integers(0, 2**16),
    decades=st.sampled_from([4, 12, 30, 100]),
    shape=st.sampled_from([(60, 8), (200, 40), (8, 60)]),
    center=st.booleans(),
)
def test_columns_in_any_units_keep_the_promise(lib, float64, seed, decades, shape, center):
    rng = np.random.default_rng(seed)
    X = datasets.decaying(*shape, mean=0.1, seed=seed)
    X = X * 10 ** rng.uniform(-decades / 2, decades / 2, shape[1])
    X[:, rng.integers(shape[1])] = 0
    assert_one_read_accurate(streamed(lib, X, center=center), X, lib=lib)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("mean", [1.1e9, 1.7e9, 2.1e9])
def test_a_column_of_six_neighbouring_floats_is_kept(lib, how, scale, mean):
    rng = np.random.default_rng(0)
    X = np.c_[mean + rng.uniform(0, 600, 5000), rng.normal(size=5000)].astype("f4")
    pca = getattr(PCA(scale=scale), how)(lib.array(X))
    assert_accurate(pca, X, lib=lib)
    expected = [1, 1] if scale else X.astype(float).var(axis=0)
    assert_close(lib.host(pca.explained_variance_), expected, rtol=0.05)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("count", [2, 30])
def test_a_computed_total_of_columns_with_a_large_mean_is_null(lib, dtype, how, count):
    parts = (datasets.noise(400, count) + 1000).astype(dtype)
    X = np.c_[parts, np.cumsum(parts, axis=1)[:, -1]]
    variances = lib.host(getattr(PCA(), how)(lib.array(X)).explained_variance_)
    assert np.count_nonzero(variances) == count
