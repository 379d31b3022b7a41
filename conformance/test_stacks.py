"""batched=True equals a loop."""

import numpy as np
import pytest

from anypca import PCA

from . import datasets
from .oracle import SVD, assert_close, bounds_for, slack
from .test_arrays import SHAPES


def stack_of(n, d, dtype):
    """Members that each need something else of the solver."""
    smallest = 1e-3 if dtype == np.float32 else 1e-8
    members = [
        datasets.decaying(n, d),
        datasets.spread(n, d, np.geomspace(1, smallest, 4)),
        datasets.spread(n, d, [2, 1]),
        datasets.decaying(n, d, seed=1) * 1e-14,
        datasets.decaying(n, d, seed=2) * (np.arange(d) > 2),
        np.full((n, d), 0.1),
    ]
    return np.reshape(members, (2, 3, n, d)).astype(dtype)


@pytest.mark.parametrize("shape", [(60, 8), (8, 60)])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_stack_equals_a_loop(lib, dtype, shape, scale, weighted):
    X = stack_of(*shape, dtype)
    weights = 0.5 + np.random.default_rng(0).random(X.shape[:-1]) if weighted else None
    stack = PCA(4, scale=scale, whiten=True, batched=True)
    scores = lib.host(stack.fit_transform(lib.array(X), sample_weight=weights))
    for index in np.ndindex(2, 3):
        one = PCA(4, scale=scale, whiten=True)
        own_weights = weights[index] if weighted else None
        expected = lib.host(one.fit_transform(lib.array(X[index]), None, own_weights))
        assert_close(scores[index], expected, atol=1e-2 if dtype == np.float32 else 1e-6)
        live = lib.host(one.singular_values_) > 0
        for name in SHAPES:
            found, alone = (lib.host(getattr(stack, name))[index], lib.host(getattr(one, name)))
            if name == "components_":
                assert_close(found @ found.T, np.eye(4), atol=1e-5)
                found, alone = found[live], alone[live]
            assert_close(found, alone, atol=10 * slack(dtype) * abs(alone).max(initial=0))


def test_a_stack_scores_and_rebuilds_each_member(lib, dtype):
    X = datasets.noise(2, 3, 60, 8).astype(dtype)
    stack, one = PCA(4, batched=True).fit(lib.array(X)), PCA(4).fit(lib.array(X[1, 2]))
    for result in (
        lambda pca, x: pca.inverse_transform(pca.transform(x)),
        lambda pca, x: pca.score_samples(x),
        lambda pca, x: pca.q_residuals(x),
        lambda pca, x: pca.truncate(2).get_precision(),
        lambda pca, x: pca.outliers(x, 0.2),
    ):
        found = 1.0 * lib.host(result(stack, lib.array(X)))[1, 2]
        assert_close(found, lib.host(result(one, lib.array(X[1, 2]))), atol=slack(dtype))


def test_what_a_stack_refuses(lib):
    X = lib.array(datasets.noise(2, 3, 60, 8), np.float32)
    with pytest.raises(ValueError, match="an int or None"):
        PCA(0.9, batched=True).fit(X)
    with pytest.raises(ValueError, match="batched=True needs all rows"):
        PCA(4, batched=True).partial_fit(X)
    with pytest.raises(ValueError, match=r"leading axes \(2, 3\)"):
        PCA(4, batched=True).fit(X).transform(X[0, ...])


def test_a_stack_longer_than_a_gpu_solves_at_once(lib):
    sizes = np.linspace(1, 2, 40_000).reshape(2, -1, 1, 1)
    X = (sizes * [[2, 0], [-2, 0], [0, 1], [0, -1]]).astype(np.float32)
    pca = PCA(batched=True).fit(lib.array(X))
    expected = sizes[..., 0] ** 2 * [8 / 3, 2 / 3]
    assert_close(lib.host(pca.explained_variance_), expected, rtol=1e-5)
    assert_close(lib.host(pca.components_), np.tile(np.eye(2), (2, 20_000, 1, 1)), atol=1e-5)


@pytest.mark.arithmetic
@pytest.mark.parametrize("power", [0, 3])
def test_a_long_stack_keeps_the_promise_in_every_matrix(lib, power):
    X = datasets.spread(60 * 200, 32, np.arange(1, 33.0) ** -power, mean=0.1)
    X = X.reshape(60, 200, 32).astype(np.float32)
    found = lib.host(PCA(batched=True).fit(lib.array(X)).singular_values_)
    expected = np.linalg.svd(X - X.mean(axis=1, keepdims=True, dtype=float))[1]
    relative, absolute = bounds_for(X.dtype, lib.has_float64).deviation
    assert np.all(abs(found - expected) <= relative * expected + absolute * expected[:, :1])


@pytest.mark.parametrize(("shape", "holes"), [((60, 80), 0), ((600, 800), 0), ((60, 80), 0.05)])
def test_a_matrix_with_few_weighted_rows_gets_null_components(lib, shape, holes):
    X, weights = datasets.noise(2, *shape).astype(np.float32), np.ones((2, shape[0]))
    weights[1, 3:], X[0] = 0, datasets.with_holes(X[0], holes)
    pca = PCA(5, batched=True, missing="impute" if holes else "raise")
    pca.fit(lib.array(X), sample_weight=weights)
    variances, V = lib.host(pca.explained_variance_)[1], lib.host(pca.components_)[1]
    assert_close(variances, [*SVD(X[1, :3]).variances[:2], 0, 0, 0], rtol=1e-2 if holes else 1e-4)
    assert_close(V @ V.T, np.eye(5), atol=1e-4)
    weights[1, 1:] = 0
    with pytest.raises(ValueError, match="matrix 1 of the stack"):
        pca.fit(lib.array(X), sample_weight=weights)


def test_a_stack_must_come_before_the_sample_axes(lib):
    X = lib.array(datasets.noise(4, 3, 10, 5), np.float32)  # (batch, head, token, d)
    with pytest.raises(ValueError, match=r"moveaxis\(X, 1, 0\) with sample_axes=\(1, 2\)"):
        PCA(2, batched=True, sample_axes=(0, 2)).fit(X)
    moved = lib.array(np.moveaxis(lib.host(X), 1, 0))
    assert PCA(2, batched=True, sample_axes=(1, 2)).fit(moved).components_.shape == (3, 2, 5)


@pytest.mark.parametrize("k", [4, None])
def test_a_long_stack_is_fitted_in_pieces(lib, k):
    X, weights = datasets.noise(1500, 2, 100, 8).astype(np.float32), np.ones((1500, 2, 100))
    weights[1300:, :, 3:] = 0
    pca = PCA(k, batched=True).fit(lib.array(X), sample_weight=weights)
    found = lib.host(pca.explained_variance_)
    assert found.shape == (1500, 2, k or 8)
    for index, rows in [(0, 100), (1299, 100), (1499, 3)]:
        expected = np.r_[SVD(X[index, 1, :rows]).variances, [0] * 5][: k or 8]
        assert_close(found[index, 1], expected, rtol=1e-4, atol=1e-12)
