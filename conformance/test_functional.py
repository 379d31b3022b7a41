"""`anypca.functional`: the numbers of the class, from plain functions on arrays."""

from functools import reduce

import numpy as np
import pytest

from anypca import PCA
from anypca import functional as F

from . import datasets
from .oracle import SVD, assert_close, bounds_for, signed, slack

main_path = pytest.mark.main_path
N, D = 60, 8
ATTRIBUTES = F.Model._fields[:6]
OPTIONS = [{}, {"center": False}, {"scale": True}]


def rows(dtype, seed=0):
    return datasets.decaying(N, D, seed=seed).astype(dtype)


def on_host(lib, arrays):
    return type(arrays)(*map(lib.host, arrays))


def member(arrays, index):
    return type(arrays)(*(x[index] for x in arrays))


def assert_model_of(lib, model, X, weights=None, **options):
    """Hold a model, on the host, to the accuracy promise."""
    svd, (k, d) = SVD(X, weights, **options), model.components.shape
    bounds = bounds_for(X.dtype, lib.has_float64)
    (relative, absolute), expected = bounds.deviation, svd.deviations * svd.unit
    expected, V = np.pad(expected, (0, d - len(expected))), model.components.astype(float)
    assert {x.dtype for x in model} == {X.dtype}
    assert_close(model.deviations, expected[:k], rtol=relative, atol=absolute * expected[0])
    assert_close(V @ V.T, np.eye(k), atol=bounds.orthogonality)
    found = (model.deviations.astype(float)[:, None] / svd.unit) ** 2
    residuals = np.linalg.norm(V @ svd.A.T @ svd.A - found * V, axis=1)
    assert np.all(residuals <= bounds.residual[0] * found[:, 0] + bounds.residual[1] * found[0])
    mean = model.mean.astype(float) + model.mean_low
    spread = svd.unit * svd.scale.max()
    assert_close(mean, svd.mean, rtol=1e-13, atol=slack(X.dtype) * spread)
    assert_close(model.scale, svd.scale, rtol=relative)
    shares = np.pad(svd.deviations**2 / np.sum(svd.deviations**2), (0, d))[:k]
    assert_close(model.explained_variance_ratio, shares, rtol=4 * relative, atol=absolute)


@main_path
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_fit_gives_the_bits_of_the_class(lib, dtype, options, weighted):
    X, weights = rows(dtype), np.arange(N) % 3 if weighted else None
    model = on_host(lib, F.fit(lib.array(X), 3, sample_weight=weights, **options))
    pca = PCA(3, **options).fit(lib.array(X), sample_weight=weights)
    for name in ATTRIBUTES:
        assert np.array_equal(getattr(model, name), lib.host(getattr(pca, f"{name}_")))
    assert_model_of(lib, model, X, weights, **options)


@pytest.mark.parametrize("shape", [(400, 300), (30, 300), (3, N, D), (2, 2, D, N)])
@pytest.mark.parametrize("k", [None, 2, 0])
def test_every_route_and_stack_gives_the_bits_of_the_class(lib, dtype, shape, k):
    X = lib.array(datasets.noise(*shape) / np.arange(1, shape[-1] + 1) + 3, dtype)
    model, pca = F.fit(X, k), PCA(k, batched=len(shape) > 2).fit(X)
    for name in ATTRIBUTES:
        assert np.array_equal(lib.host(getattr(model, name)), lib.host(getattr(pca, f"{name}_")))


@pytest.mark.parametrize(
    ("whiten", "ridge"),
    [pytest.param(True, 0.0, marks=main_path), (False, 0.0), (True, 0.1), ("zca", 0.1)],
)
def test_projecting_and_rebuilding(lib, dtype, whiten, ridge):
    X, options = rows(dtype), {"whiten": whiten, "whiten_ridge": ridge}
    svd, model = SVD(X, scale=True), F.fit(lib.array(X), 3, scale=True)
    axes, variances = signed(svd.axes[:3]), svd.variances[:3]
    plain = svd.standardised @ axes.T
    expected = plain / np.sqrt(variances + ridge * variances[0]) if whiten else plain
    expected = expected @ axes if whiten == "zca" else expected
    # These functions follow TF32, as a layer does.
    close = 1e-2 if dtype == np.float32 and lib.multiplies_in_tf32 else 10 * slack(dtype)

    scores = F.transform(model, lib.array(X), **options)
    assert_close(lib.host(scores), expected, atol=close)
    one = F.transform(model, lib.array(X[0]), **options)
    assert_close(lib.host(one), expected[0], atol=close)
    rebuilt = lib.host(F.inverse_transform(model, scores, **options))
    assert_close(rebuilt, plain @ axes * svd.scale + svd.mean, atol=close)


def test_a_stack_of_models_is_broadcast_against_the_rows(lib, widest):
    stack = np.stack([rows(widest, seed) for seed in range(3)])
    model, X = F.fit(lib.array(stack), 2), datasets.noise(4, 1, 5, D).astype(widest)
    svds = [SVD(each) for each in stack]
    expected = np.stack([(X[:, 0] - x.mean) @ signed(x.axes[:2]).T for x in svds], axis=1)
    for given, wanted in [(X, expected), (X[0, 0], expected[0]), (X[0, 0, 0], expected[0, :, 0])]:
        assert_close(
            lib.host(F.transform(model, lib.array(given))), wanted, atol=50 * slack(widest)
        )


def test_the_result_has_the_wider_float_type(lib, float64):
    narrow, wide = (lib.array(rows(dtype)) for dtype in (np.float32, float64))
    whole = lib.array(np.ones((2, D), np.int32))
    for fitted, given in [(narrow, wide), (wide, narrow), (narrow, whole)]:
        assert lib.host(F.transform(F.fit(fitted, 2), given)).dtype == float64


@main_path
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_merged_moments_solve_to_the_fit_of_all_rows(lib, dtype, options):
    X, weights = np.r_[rows(dtype), rows(dtype, 1) + 1], np.arange(2 * N) % 4 / 2
    states = (F.moments(lib.array(X[i : i + N]), weights[i : i + N]) for i in (0, N))
    model = F.solve(F.merge(*states), **options)
    assert_model_of(lib, on_host(lib, model), X, weights, **options)


@pytest.mark.parametrize("case", ["offset", "huge", "tiny", "steep", "long"])
def test_moments_of_hard_rows(lib, dtype, case):
    extreme = 1e25 if dtype == np.float32 else 1e200
    X = {
        "offset": datasets.decaying(N, D, mean=1e4),
        "huge": rows(float) * extreme,
        "tiny": rows(float) / extreme,
        "steep": datasets.spread(N, D, 0.25 ** np.arange(D)),
        "long": datasets.decaying(30_000, D),
    }[case].astype(dtype)
    state = reduce(F.merge, (F.moments(lib.array(part)) for part in np.split(X, 3)))
    assert_model_of(lib, on_host(lib, F.solve(state)), X)


@pytest.mark.parametrize("decay", [0.5, 0.0, [1.0, 0.25, 0.0]], ids=str)
def test_decay_multiplies_the_weights_of_the_first_rows(lib, dtype, decay):
    first, second = (np.stack([rows(dtype, i + j) + j for i in range(3)]) for j in (0, 3))
    given = lib.array(decay, dtype) if isinstance(decay, list) else decay
    state = F.merge(F.moments(lib.array(first)), F.moments(lib.array(second)), decay=given)
    model = on_host(lib, F.solve(state, 3))
    for i, factor in enumerate(np.broadcast_to(decay, 3)):
        weights = np.repeat([factor, 1], N)
        assert_model_of(lib, member(model, i), np.r_[first[i], second[i]], weights)


def test_rows_without_weight_merge_as_nothing(lib, dtype):
    state, holes = F.moments(lib.array(rows(dtype))), np.full((N, D), np.nan, dtype)
    for empty in (F.moments(lib.array(holes), np.zeros(N)), F.moments(lib.array(holes[:0]))):
        for merged in (F.merge(state, empty), F.merge(F.merge(empty, empty), state)):
            assert_model_of(lib, on_host(lib, F.solve(merged)), rows(dtype))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_matrix_with_too_few_rows_gets_nulls_and_spoils_no_other(lib, dtype, streamed):
    stack, counts = np.stack([rows(dtype, i) for i in range(4)]), np.array([N, 3, 1, 0])
    weights = (np.arange(N) < counts[:, None]).astype(float)
    X = lib.array(np.where(weights[..., None] > 0, stack, np.nan), dtype)
    found = F.solve(F.moments(X, weights), 4) if streamed else F.fit(X, 4, sample_weight=weights)
    model = on_host(lib, found)
    for i in (0, 1):
        assert_model_of(lib, member(model, i), stack[i], weights[i])
    assert np.count_nonzero(model.explained_variance, axis=1).tolist() == [4, 2, 0, 0]
    assert_close(model.mean[2], stack[2, 0], rtol=1e-6)
    assert_close(model.components @ model.components.mT, np.tile(np.eye(4), (4, 1, 1)), atol=1e-4)
    assert np.isfinite(lib.host(F.transform(found, lib.array(stack), whiten=True))).all()


def test_few_weighted_rows_leave_the_shapes_as_they_are(lib, dtype):
    X, weights = rows(dtype), 1.0 * (np.arange(N) < 3)
    for k in (None, 5):
        model = on_host(lib, F.fit(lib.array(X), k, sample_weight=weights))
        assert model.components.shape == (k or D, D)
        assert_model_of(lib, model, X, weights)


@pytest.mark.parametrize("stack", [(), (2,)])
def test_shapes_and_types_do_not_depend_on_what_made_them(lib, dtype, stack):
    X, one = (lib.array(datasets.noise(*stack, n, D), dtype) for n in (N, 1))
    states = [F.moments(X), F.moments(one), F.moments(X, np.arange(N))]
    states.append(F.merge(*states[:2], decay=0.5))
    models = [F.fit(X, 2), F.fit(X, 2, scale=True, sample_weight=np.arange(N))]
    models += [F.fit(X, 2, center=False), *(F.solve(state, 2) for state in states)]
    for results in (states, models):
        assert len({tuple((x.shape, x.dtype) for x in on_host(lib, y)) for y in results}) == 1
        # On a CPU, numpy's view of an array shows its memory.
        arrays = [x for each in results for x in on_host(lib, each)]
        assert all(x.flags.c_contiguous for x in arrays)
        if "jax" not in lib.xp.__name__:  # It alone may give two arrays one immutable buffer.
            pairs = ((a, b) for i, a in enumerate(arrays) for b in arrays[:i])
            assert not any(np.shares_memory(a, b) for a, b in pairs)


def test_nan_spreads_until_a_fit_or_a_solve_finds_it(lib, dtype):
    X, good = rows(dtype), lib.array(rows(dtype))
    X[5, 2] = np.nan
    scores = lib.host(F.transform(F.fit(good, 2), lib.array(X)))
    assert np.isnan(scores).any(axis=1).tolist() == [i == 5 for i in range(N)]
    state = F.merge(F.moments(good), F.moments(lib.array(X)))
    for call in (lambda: F.fit(lib.array(X)), lambda: F.solve(state)):
        with pytest.raises(ValueError, match="NaN or infinity in column 2"):
            call()
    negative = F.merge(F.moments(good), F.moments(good, np.arange(N) - 1))
    with pytest.raises(ValueError, match="sample_weight has a negative"):
        F.solve(negative)


def test_bad_shapes_types_and_parameters(lib):
    X, narrow, row = (lib.array(np.ones(x), np.float32) for x in [(N, D), (N, 5), (D,)])
    stack = lib.array(datasets.noise(3, N, D), np.float32)
    model, state = F.fit(lib.array(rows(np.float32)), 2), F.moments(X)
    for error, text, call in [
        (ValueError, "needs rows and columns", lambda: F.fit(row)),
        (ValueError, "needs rows and columns", lambda: F.moments(row)),
        (ValueError, "between 0 and min", lambda: F.fit(X, D + 1)),
        (ValueError, "at most n_features=8", lambda: F.solve(state, D + 1)),
        (ValueError, "n_components must be", lambda: F.fit(X, 0.9)),
        (ValueError, "center must be", lambda: F.solve(state, center="no")),
        (ValueError, "one weight per row", lambda: F.moments(X, np.ones(3))),
        (ValueError, "Every sample_weight is zero", lambda: F.fit(X, sample_weight=np.zeros(N))),
        (ValueError, "5 features, but PCA is expecting 8", lambda: F.transform(model, narrow)),
        (ValueError, "expecting 2 components", lambda: F.inverse_transform(model, narrow)),
        (ValueError, "leading axes", lambda: F.transform(F.fit(stack), stack[:2, ...])),
        (ValueError, "whiten must be", lambda: F.transform(model, X, whiten="pca")),
        (ValueError, "whiten_ridge must be", lambda: F.transform(model, X, whiten_ridge=-1)),
        (ValueError, "5 features", lambda: F.merge(state, F.moments(narrow))),
        (ValueError, "stacks of one shape", lambda: F.merge(state, F.moments(stack))),
        (ValueError, "decay must be", lambda: F.merge(state, state, decay=-1)),
        (ValueError, "decay must have shape", lambda: F.merge(state, state, decay=row)),
        (TypeError, "takes dense arrays", lambda: F.fit([[1.0, 2.0], [3.0, 4.0]])),
        (TypeError, "takes dense arrays", lambda: F.transform(model, np.ma.ones((2, D)))),
        (TypeError, "Expected an anypca.functional.Model", lambda: F.transform(state, X)),
        (TypeError, "Expected an anypca.functional.Moments", lambda: F.solve(model)),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_whitening_where_the_variances_leave_the_range(lib, unit):
    X = rows(np.float32) * np.float32(unit)
    scores = lib.host(F.transform(F.fit(lib.array(X), 3), lib.array(X), whiten=True))
    assert_close(np.cov(scores.T), np.eye(3), atol=1e-2)


@pytest.mark.arithmetic
def test_a_long_stream_loses_nothing_in_its_merges(lib):
    rows = datasets.decaying(32, 8).astype(np.float32)
    state = batch = F.moments(lib.array(rows))
    for _ in range(400):
        state = F.merge(state, batch)
    expected = SVD(np.tile(rows, (401, 1))).variances
    assert_close(lib.host(F.solve(state).explained_variance), expected, rtol=4e-6)


@pytest.mark.parametrize("streamed", [False, True])
def test_weights_broadcast_against_a_stack(lib, dtype, streamed):
    X = np.stack([rows(dtype, seed) for seed in range(6)]).reshape(2, 3, N, D)
    for shape in [(2, 1, N), (3, N), (1, 1, N)]:
        mask = datasets.noise(*shape) > -0.5
        given = lib.array(X), lib.array(mask)
        found = F.solve(F.moments(*given)) if streamed else F.fit(given[0], sample_weight=given[1])
        model, whole = on_host(lib, found), np.broadcast_to(mask, X.shape[:-1])
        for place in np.ndindex(2, 3):
            assert_model_of(lib, member(model, place), X[place], whole[place])
    with pytest.raises(ValueError, match="one weight per row"):
        F.moments(lib.array(X), np.ones((2, N)))


@pytest.mark.parametrize("streamed", [False, True])
def test_tol_is_that_of_the_class(lib, streamed):
    X = datasets.decaying(1500, 1200).astype(np.float32)
    given, expected = lib.array(X), SVD(X).variances[:3]
    model = F.solve(F.moments(given), 3, tol=0.1) if streamed else F.fit(given, 3, tol=0.1)
    found = lib.host(model.explained_variance)
    assert_close(found, expected, rtol=0.1)
    assert streamed or np.array_equal(
        found, lib.host(PCA(3, tol=0.1).fit(given).explained_variance_)
    )
    with pytest.raises(ValueError, match="tol must be"):
        F.solve(F.moments(given[:, :3]), tol=-1) if streamed else F.fit(given, tol="0")
