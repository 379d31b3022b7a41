"""`anypca.functional` inside compilers, and what it costs to embed."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from anypca import functional as F
from conformance import datasets
from conformance.oracle import SVD, assert_close, signed
from conformance.stand_in import StandIn, Work

STACK = np.stack([datasets.decaying(60, 8, seed=seed) for seed in range(3)]).astype("f4")
WEIGHTS = (np.arange(180).reshape(3, 60) % 4).astype("f4")


def assert_fits(variances, components, X, weights):
    svd = SVD(X, weights)
    assert_close(np.asarray(variances), svd.variances[:2], rtol=1e-4)
    assert_close(np.asarray(components), signed(svd.axes[:2]), atol=1e-4)


def at_once(X, weights):
    return F.fit(X, 2, sample_weight=weights)


def in_halves(X, weights):
    return F.solve(F.merge(F.moments(X[:30], weights[:30]), F.moments(X[30:], weights[30:])), 2)


def by_refreshing(X, weights):
    start = F.fit(X, 2, sample_weight=weights)
    return F.refresh(F.refresh(start, F.moments(X, weights)), X, sample_weight=weights)


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield


@pytest.mark.parametrize("function", [at_once, in_halves, by_refreshing])
def test_jit_of_vmap(x64, function):
    model = jax.jit(jax.vmap(function))(STACK, WEIGHTS)
    for each in zip(model.explained_variance, model.components, STACK, WEIGHTS, strict=True):
        assert_fits(*each)


@pytest.mark.parametrize("function", [at_once, in_halves, by_refreshing])
def test_torch_vmap(function):
    X = torch.asarray(STACK)
    model = torch.vmap(function)(X, torch.asarray(WEIGHTS))
    for each in zip(model.explained_variance, model.components, STACK, WEIGHTS, strict=True):
        assert_fits(*each)
    scores = torch.vmap(F.transform)(model, X)
    assert_close(
        scores[1].numpy(),
        (STACK[1] - model.mean[1].numpy()) @ model.components[1].numpy().T,
        atol=1e-4,
    )


def test_a_model_is_refreshed_through_scan(x64):
    X = jnp.asarray(STACK[0])
    model, _ = jax.lax.scan(lambda x, _: (F.refresh(x, X), None), F.fit(0 * X, 2), length=100)
    assert_fits(model.explained_variance, signed(np.asarray(model.components)), STACK[0], None)


@pytest.mark.parametrize("library", ["jax", "torch"])
def test_complex_rows_are_mapped_over(x64, library):
    def variances(X):
        scores = F.transform(F.fit(X, 2), X)
        return (abs(scores) ** 2).sum(0) / 59

    X = STACK + 1j * STACK[::-1, ::-1]
    found = (
        jax.jit(jax.vmap(variances))(X)
        if library == "jax"
        else torch.vmap(variances)(torch.asarray(X))
    )
    expected = np.linalg.svd(X.astype(complex) - X.mean(axis=1, keepdims=True))[1][:, :2] ** 2 / 59
    assert_close(np.asarray(found), expected, rtol=1e-4)


def test_a_state_is_carried_through_scan_and_cond(x64):
    def step(state, batch):
        X, weights, counts = batch
        merged = F.merge(state, F.moments(X, weights), decay=jnp.float32(0.5))
        return jax.lax.cond(counts, lambda: merged, lambda: state), None

    start = F.moments(jnp.zeros((0, 8), "f4"))
    state, _ = jax.lax.scan(step, start, (STACK, WEIGHTS, np.array([True, False, True])))
    others = (lambda: F.solve(state, 2), lambda: F.fit(jnp.asarray(STACK[0]), 2))
    model = jax.lax.cond(True, *others)
    weights = WEIGHTS * np.array([[0.5], [0], [1]])
    assert_fits(model.explained_variance, model.components, STACK.reshape(-1, 8), weights.ravel())


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_projections_compile_whole_and_pass_gradients(whiten):
    X, svd = torch.asarray(STACK[0]).requires_grad_(), SVD(STACK[0])
    model, options = F.fit(X, 2), {"whiten": whiten, "whiten_ridge": 0.1}
    assert not any(x.requires_grad for x in model)

    def round_trip(model, X):
        return F.inverse_transform(model, F.transform(model, X, **options), **options)

    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    compiled(model, X).sum().backward()
    projector = svd.axes[:2].T @ svd.axes[:2]
    assert_close(X.grad.numpy(), np.tile(projector.sum(axis=0), (60, 1)), atol=1e-4)
    rebuilt = compiled(model, X.detach().double()[:7])
    assert_close(rebuilt.numpy(), (svd.standardised @ projector + svd.mean)[:7], atol=1e-4)


def test_transform_follows_autocast_and_moments_do_not():
    X, svd = torch.asarray(STACK[0]), SVD(STACK[0])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        model = F.solve(F.moments(X), 2)
        scores = F.transform(model, X)
    assert_fits(model.explained_variance, model.components, STACK[0], None)
    assert scores.dtype == torch.bfloat16
    assert (
        1e-4 < abs(scores.float().numpy() - svd.standardised @ signed(svd.axes[:2]).T).max() < 0.1
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_four_of_the_functions_never_wait_for_a_gpu(dtype):
    with StandIn(device := "cuda:0") as stand_in:
        X, weights = (torch.asarray(x.astype(dtype), device=device) for x in (STACK, WEIGHTS))
        model = F.fit(X, 2)
        with Work(stand_in) as work:
            F.merge(F.moments(X), F.moments(X, weights), decay=weights[:, 1])
            F.inverse_transform(model, F.transform(model, X, whiten=True), whiten=True)
    assert work.launches > work.host_reads == 0


def test_it_loads_neither_the_class_nor_the_code_for_labels_and_saving():
    program = "import sys, numpy; from anypca import functional as F; F.fit(numpy.eye(3)); "
    loaded = subprocess.check_output([sys.executable, "-c", program + "print(*sys.modules)"])
    names = loaded.decode().split()
    parts = {name.split(".")[1] for name in names if name.startswith("anypca.")}
    assert parts == {"functional", "_platform", "_solve"}
    assert "narwhals" not in names
