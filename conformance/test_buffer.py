"""Small batches wait in a buffer, which nothing that a user does may reveal."""

import copy
import io
import pickle
from itertools import pairwise

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_close

DATA = datasets.decaying(120, 8).astype(np.float32)


def streamed(lib, rows):
    return PCA(3).fit_batches(lib.array(x) for x in np.split(rows, len(rows) // 20))


def assert_is_fit_of(pca, rows, weights=None):
    svd, pca = SVD(rows, weights), pca.to(np)
    assert_close(pca.explained_variance_, svd.variances[:3], rtol=1e-4)
    assert_close(pca.mean_, svd.mean, rtol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_caller_may_overwrite_a_batch(lib, weighted):
    if lib.module.__name__ == "jax.numpy":
        pytest.skip("JAX's arrays cannot be overwritten")
    weights, pca = 1.0 + np.arange(120) % 7, PCA(3)
    with lib.current():
        X, w = (lib.array(x[:20], np.float32) * 1 for x in (DATA, weights))
    for start in range(0, 120, 20):
        with lib.current():
            X[...] = lib.array(DATA[start : start + 20])
            w[...] = lib.array(weights[start : start + 20], np.float32)
        pca.partial_fit(X, sample_weight=w if weighted else None)
    assert_is_fit_of(pca, DATA, weights if weighted else None)


def reloaded(pca):
    pca.save(file := io.BytesIO())
    return PCA.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("way", ["save", "to", "copy", "deepcopy", "pickle", "merge"])
def test_waiting_rows_go_with_a_stream(lib, way):
    pca = streamed(lib, DATA[:60])
    with lib.current():
        twin = {
            "save": reloaded,
            "to": lambda x: x.to(np),
            "copy": copy.copy,
            "deepcopy": copy.deepcopy,
            "pickle": lambda x: pickle.loads(pickle.dumps(x)),
            "merge": PCA(3).merge,
        }[way](pca)
    twin = twin.to(lib.module, device=lib.device)
    assert_is_fit_of(twin.merge(streamed(lib, DATA[60:])), DATA)
    assert_is_fit_of(pca.partial_fit(lib.array(DATA[60:80])), DATA[:80])
    assert twin.n_samples_ == 60


def test_a_bad_batch_raises_at_once_and_the_waiting_rows_stay(lib):
    pca, bad = streamed(lib, DATA[:60]), DATA[60:80].copy()
    bad[3, 5] = np.inf
    with pytest.raises(ValueError, match="infinity in column 5"):
        pca.partial_fit(lib.array(bad))
    pca.partial_fit(lib.array(bad), sample_weight=np.arange(20) != 3)
    assert_is_fit_of(pca, np.delete(DATA[:80], 63, axis=0))


def test_a_buffer_that_fills_many_times_with_batches_of_several_types(lib):
    X, pca = np.round(datasets.decaying(3200, 300) * 20).clip(0, 255), PCA(3)
    for index, batch in enumerate(np.split(X, 32)):
        pca.partial_fit(lib.array(batch, np.uint8 if index in (20, 21) else np.float32))
    assert_is_fit_of(pca, X)


def test_thousands_of_single_rows_among_longer_batches(lib):
    if lib.module.__name__ == "jax.numpy":
        pytest.skip("JAX's batches are not buffered")
    X, weights, pca = datasets.decaying(3000, 8).astype("f4"), 1.0 + np.arange(3000) % 3, PCA(3)
    edges = [*range(0, 1100), *range(1100, 3001, 100)]
    for start, stop in pairwise(edges):
        weights[start:stop] = weights[start:stop] if start % 7 else 1
        pca.partial_fit(lib.array(X[start:stop]), None, weights[start:stop] if start % 7 else None)
    assert_is_fit_of(pca, X, weights)


def test_large_batches_that_are_joined_a_block_at_a_time(lib):
    X, weights = datasets.decaying(70_001, 60).astype("f4"), np.arange(70_001) % 5
    pca = PCA(3)
    for rows in np.array_split(np.arange(70_001), 23):
        pca.partial_fit(lib.array(X[rows]), sample_weight=weights[rows])
    assert_is_fit_of(pca, X, weights)
