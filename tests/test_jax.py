"""Tracing, and moving between frameworks."""

import pickle
from itertools import permutations

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from anypca import PCA
from anypca import functional as F
from conformance import datasets
from conformance.library import Library
from conformance.oracle import SVD, assert_accurate, assert_close, bounds_for, signed


def expected_scores(X, k=3):
    svd = SVD(X)
    return svd.standardised @ signed(svd.axes[:k]).T


def scores(X, weights=None, **parameters):
    return PCA(3, **parameters).fit_transform(X, sample_weight=weights)


@pytest.mark.parametrize("shape", [(60, 8), (8, 60), (400, 300)])
@pytest.mark.parametrize("x64", [False, True])
def test_jit(shape, x64):
    compiled = jax.jit(lambda X: scores(X, svd_solver="krylov"))
    for unit in (1, 1e-20):
        X = (datasets.decaying(*shape, mean=100) * unit).astype(np.float32)
        with jax.enable_x64(x64):
            found = compiled(jnp.asarray(X))
        assert found.dtype == np.float32
        assert_close(np.asarray(found), expected_scores(X), atol=1e-4 * unit)


def test_vmap_with_traced_weights():
    X, weights = (datasets.noise(4, 60, 8).astype("f4"), np.arange(240).reshape(4, 60) % 7)
    found = jax.jit(jax.vmap(scores))(jnp.asarray(X), jnp.asarray(weights))
    assert_close(np.asarray(found), scores(X, weights, batched=True), atol=2e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_grad_matches_finite_differences(wrap):
    X, step = (datasets.noise(12, 5) * [3, 2, 1, 0, 0], 1e-6 * datasets.noise(12, 5, seed=1))

    def loss(X):
        return (scores(X, differentiable=True, whiten=True)[0] ** 3).sum()

    with jax.enable_x64(True):
        gradient = np.asarray(wrap(jax.grad(loss))(jnp.asarray(X)))
    assert_close(np.sum(gradient * step), (loss(X + step) - loss(X - step)) / 2, rtol=1e-6)


def test_a_python_float_has_no_silent_gradient():
    X = jnp.asarray(datasets.decaying(60, 8))
    with pytest.raises(TypeError, match="outside the traced function"):
        jax.grad(PCA(3).fit(X).score)(X)


def test_a_plain_fit_is_a_constant():
    X = jnp.asarray(datasets.decaying(60, 8))
    gradient = jax.grad(lambda X: scores(X)[0, 0])(X)
    assert_close(np.asarray(gradient[0]), np.asarray(PCA(1).fit(X).components_[0]), atol=1e-5)
    assert not gradient[1:].any()


@pytest.mark.parametrize(
    "call",
    [
        lambda X: PCA(0.9).fit_transform(X),
        lambda X: PCA("mle").fit_transform(X),
        lambda X: PCA(2, missing="impute").fit_transform(X),
        lambda X: PCA(2).fit(X).score(X),
        lambda X: PCA(2).fit(X).outliers(X),
        lambda X: PCA(2).partial_fit(X, sample_weight=X[:, 0]).mean_,
    ],
)
def test_what_cannot_be_traced_says_so(call):
    with pytest.raises(TypeError, match="outside the traced function"):
        jax.jit(call)(jnp.ones((60, 8)))


def test_a_stream_first_read_while_tracing_is_solved_as_usual():
    X = jnp.asarray(datasets.noise(60, 8) * np.geomspace(1, 1e-4, 8))
    pca = PCA(1 - 1e-9, whiten=True).partial_fit(X)
    traced = np.asarray(jax.jit(pca.transform)(X))
    assert_close(traced, np.asarray(pca.transform(X)), atol=1e-4)
    assert_close(traced.std(axis=0, ddof=1), 1, rtol=1e-3)


def test_a_singular_scaled_likelihood_is_the_same_while_tracing():
    X = jnp.asarray(datasets.spread(60, 3, [2, 1]) * [1, 3, 9])
    scored = PCA(2, scale=True).fit(X).score_samples
    assert_close(np.asarray(jax.jit(scored)(X)), np.asarray(scored(X)), rtol=1e-4)


def test_products_ask_for_full_precision():
    X = jnp.ones((60, 8))
    with jax.default_matmul_precision("bfloat16"):
        program = str(jax.make_jaxpr(scores)(X))
        assert jax.config.jax_default_matmul_precision == "bfloat16"
    products = program.count("dot_general")
    assert program.count("precision=(Precision.HIGHEST") == products > 0


@pytest.mark.parametrize(
    ("source", "target"), list(permutations([np, torch, jnp, array_api_strict], 2))
)
def test_to_between_any_two_libraries(source, target):
    X = datasets.decaying(60, 8).astype(np.float32)
    weights = target.asarray(np.ones(60, np.float32))
    moved = PCA(3).fit(source.asarray(X), sample_weight=weights).to(target)
    found = moved.transform(target.asarray(X))
    assert type(found) is type(weights)
    assert_close(np.from_dlpack(found), expected_scores(X), atol=1e-4)


def fit_in_two_batches(X):
    return PCA().partial_fit(X[:150]).merge(PCA().fit(X[150:]))


@pytest.mark.parametrize(
    ("shape", "fit", "x64"),
    [
        ((400, 8), lambda X: PCA().fit(X), False),
        ((400, 8), lambda X: PCA().fit(X), True),
        ((9, 400), lambda X: PCA(8).fit(X), False),
        ((400, 8), fit_in_two_batches, False),
    ],
)
def test_traced_fits_keep_the_smallest_components(shape, fit, x64):
    dtype = np.float64 if x64 else np.float32
    sizes = np.r_[np.geomspace(1, 1e-11 if x64 else 2e-5, 7), 0]
    X = datasets.exact(*shape, sizes).astype(dtype)
    with jax.enable_x64(x64):
        found = np.asarray(jax.jit(lambda X: fit(X).explained_variance_)(X))
    relative, absolute = bounds_for(dtype, x64).deviation
    assert_close(np.sqrt(found), sizes, rtol=relative, atol=absolute)
    assert list(found > 0) == [True] * 7 + [False]


def test_a_hessian_vector_product():
    X, step = datasets.noise(12, 5), datasets.noise(12, 5, seed=1)

    def loss(X):
        return (scores(X, differentiable=True, whiten=True)[0] ** 3).sum()

    with jax.enable_x64(True):
        found = jax.jit(lambda X: jax.jvp(jax.grad(loss), [X], [step])[1])(X)
    ahead, behind = loss(X + 1e-4 * step), loss(X - 1e-4 * step)
    expected = (ahead - 2 * loss(X) + behind) / 1e-8
    assert_close(np.sum(np.asarray(found) * step), expected, rtol=1e-4)


def test_float32_gradients_in_tiny_units():
    def loss(X):
        return (scores(X, differentiable=True, whiten=True, scale=True)[0] ** 3).sum()

    X, gradient = datasets.decaying(60, 8).astype("f4"), jax.jit(jax.grad(loss))
    expected = np.asarray(gradient(X))
    assert_close(np.asarray(gradient(X * 1e-21)) * 1e-21, expected, atol=1e-2)


def test_a_traced_program_does_not_grow_with_the_rows():
    def length(n):
        rows = jax.ShapeDtypeStruct((n, 768), np.float32)
        return len(str(jax.make_jaxpr(scores)(rows)).splitlines())

    assert length(1_000_000) <= 1.05 * length(20_000)


def test_new_weights_compile_nothing(caplog):
    X = jnp.asarray(datasets.decaying(60, 8))
    PCA(3).fit(X, sample_weight=np.arange(60.0) % 3)
    with jax.log_compiles():
        PCA(3).fit(X, sample_weight=np.arange(60.0) % 4)
    assert "Compiling" not in caplog.text


def test_a_model_passes_into_and_out_of_jit():
    X, traces = datasets.decaying(60, 8).astype(np.float32), []

    @jax.jit
    def project(pca, X):
        traces.append(type(pca))
        return pca.transform(X)

    images = jnp.asarray(X.reshape(60, 2, 4))
    models = [
        PCA(3, sample_axes=0).fit(images),
        PCA(3, sample_axes=0).partial_fit(images),
        jax.jit(lambda X: PCA(3, sample_axes=0).fit(X))(images),
    ]
    for pca in [*models, pickle.loads(pickle.dumps(models[0]))]:
        assert_close(np.asarray(project(pca, images)), expected_scores(X), atol=1e-4)
    assert traces == [PCA]
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(models))
    whitened = project(models[0].refit(whiten=True), images)
    assert_close(np.asarray(whitened).std(axis=0, ddof=1), 1, rtol=1e-4)


def test_an_unfitted_model_is_a_pytree_without_leaves():
    PCA(2).fit(jnp.asarray(datasets.decaying(60, 8)))
    leaves, structure = jax.tree.flatten(PCA(2))
    assert leaves == []
    assert jax.tree.unflatten(structure, leaves).n_components == 2


def test_vmap_over_single_rows():
    X = jnp.asarray(datasets.decaying(60, 8), dtype="float32")
    pca = PCA().fit(X)
    scores = jax.vmap(pca.transform)(X)
    assert_close(np.asarray(scores), np.asarray(pca.transform(X)), atol=1e-5)
    assert_close(np.asarray(jax.vmap(pca.inverse_transform)(scores)), np.asarray(X), atol=1e-4)


def test_a_stream_of_constant_rows_inside_jit():
    X = datasets.decaying(60, 8).astype(np.float32)
    rows = jnp.asarray(X)
    found = jax.jit(lambda new: PCA(3).partial_fit(rows).transform(new))(rows)
    assert_close(np.asarray(found), expected_scores(X), atol=1e-4)


@pytest.mark.parametrize("how", ["fit", "weighted", "integers", "skipping", "wide"])
def test_without_float64_a_fit_still_meets_the_bounds_of_float32(how):
    X = datasets.spread(300, 40, np.geomspace(1, 1e-5, 40), mean=0.01).astype(np.float32)
    X = {"integers": (X * 2**20).astype(np.int32), "wide": X.T}.get(how, X)
    weights = np.arange(len(X)) % 3 if how == "weighted" else None
    pca = PCA(30, missing="skip" if how == "skipping" else "raise")
    scores = pca.fit_transform(jnp.asarray(X), sample_weight=weights)
    assert not jax.config.jax_enable_x64
    assert {x.dtype.name for x in [scores, *jax.tree.leaves(pca)]} == {"float32"}
    assert_accurate(pca.to(np), X.astype(np.float32), weights)


def test_a_stream_goes_on_from_such_a_fit():
    X = datasets.decaying(300, 8).astype(np.float32)
    pca = PCA().fit(jnp.asarray(X[:200])).partial_fit(jnp.asarray(X[200:]))
    assert_accurate(pca, X, lib=Library("jax", None))


def test_a_fit_of_a_constant_inside_a_trace_leaves_the_setting_alone():
    X = jnp.asarray(rows := datasets.decaying(60, 8).astype(np.float32))
    found = jax.jit(lambda factor: factor * PCA(3).fit(X).explained_variance_)(2.0)
    assert_close(np.asarray(found), 2 * SVD(rows).variances[:3], rtol=2e-4)


@pytest.mark.parametrize("shape", [(100, 1500), (1500, 100)])
@pytest.mark.parametrize(
    ("options", "mean"), [({"center": False}, 3), ({"center": False, "scale": True}, 3), ({}, 1e4)]
)
def test_hard_rows_under_jit_without_float64(shape, options, mean):
    X = (datasets.noise(*shape) + mean).astype(np.float32)
    pca = jax.jit(lambda rows: PCA(5, **options).fit(rows))(X)
    assert_accurate(pca, X, lib=Library("jax", None))


@pytest.mark.parametrize(("count", "height"), [(100_000, 32), (300_000, 1), (3, 3000)])
def test_the_error_of_a_stream_without_float64_does_not_grow(count, height):
    X = datasets.spread(count * height, 8, np.r_[np.logspace(0, -4, 7), 0], mean=0.3).astype("f4")
    X[: len(X) // 2] *= 2
    batches = jnp.asarray(X.reshape(count, height, 8))
    state, _ = jax.lax.scan(
        lambda state, x: (F.merge(state, F.moments(x)), None), F.moments(batches[0, :0]), batches
    )
    expected = np.sqrt(SVD(X).variances)
    for solve in (F.solve, jax.jit(F.solve)):
        found = np.asarray(solve(state).deviations)
        assert_close(found, expected, rtol=1e-5, atol=1e-6 * expected[0])


def test_a_stream_without_float64_goes_on_counting_its_weight():
    rows = jnp.asarray(datasets.noise(2, 3), jnp.float32)
    state = jax.lax.fori_loop(
        0,
        20_000,
        lambda _, state: F.merge(state, F.moments(rows[1:], 1e-8)),
        F.moments(rows[jnp.zeros(4, int)]),
    )
    total = np.asarray(state.weights, float)[[1, 2, 4]].sum()
    assert_close(total, 4 + 2e-4, rtol=1e-9)
