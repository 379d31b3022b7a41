"""JAX arrays that are sharded by rows. `test_distributed.py` provides the devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from anypca import PCA
from anypca import functional as F
from conformance import datasets
from conformance.oracle import SVD, assert_close, signed

X = (datasets.decaying(240, 8) + 50 * (np.arange(240) >= 120)[:, None]).astype("f4")
MESHES = {
    "explicit": jax.make_mesh((4,), ("d",), (AxisType.Explicit,)),
    "auto": jax.make_mesh((4,), ("d",), (AxisType.Auto,)),
    "with replicas": jax.make_mesh((2, 2), ("d", "m")),
}


def sharded(rows, mesh="explicit"):
    return jax.device_put(rows, NamedSharding(MESHES[mesh], P("d")))


def assert_scores(found, rows, weights=None, k=3):
    svd = SVD(rows, weights)
    expected = (rows - svd.mean) @ signed(svd.axes[:k]).T
    assert_close(np.asarray(found).reshape(-1, k), expected, atol=2e-3)


@pytest.fixture
def never_gathered(monkeypatch):
    """Fail if any operation, or the host, is given the sharded array itself."""

    def guard(rows):
        for name in ("__getitem__", "__array__", "__sub__", "__matmul__", "astype", "reshape"):
            original = getattr(type(rows), name)

            def guarded(self, *arguments, original=original, **options):
                assert self is not rows
                return original(self, *arguments, **options)

            monkeypatch.setattr(type(rows), name, guarded)
        return rows

    return guard


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("weighted", [False, True])
def test_sharded_rows_stay_where_they_are(never_gathered, mesh, how, weighted):
    weights = np.arange(240.0) // 60 if weighted else None  # One shard weighs nothing.
    rows, given = (never_gathered(sharded(X, mesh)), sharded(weights, mesh) if weighted else None)
    pca = getattr(PCA(3), how)(rows, sample_weight=given)
    scores = pca.transform(rows)
    assert scores.sharding.is_equivalent_to(rows.sharding, 2)
    assert_scores(scores, X, weights)
    rebuilt = np.asarray(pca.inverse_transform(scores)) + np.asarray(pca.residuals(rows))
    assert_close(rebuilt, X, atol=1e-4)
    assert_close(pca.score(rows), pca.to(np).score(X), rtol=1e-4)
    assert pca.outliers(rows).shape == (240,)


def test_inside_a_mesh_context_and_with_sample_axes():
    with jax.set_mesh(MESHES["explicit"]):
        scores = PCA(3, sample_axes=(0, 1)).fit_transform(sharded(X.reshape(8, 30, 8)))
    assert scores.shape == (8, 30, 3)
    assert_scores(scores, X)


def test_krylov_on_wide_shards():
    rows = datasets.decaying(80, 300).astype("f4")
    pca = PCA(2, svd_solver="krylov")
    assert_scores(pca.fit_transform(sharded(rows)), rows, k=2)
    assert pca.solver_ == "krylov"


def test_nan_in_one_shard():
    holed = X.copy()
    holed[200, 5] = np.nan
    with pytest.raises(ValueError, match="column 5"):
        PCA(3).fit(sharded(holed))
    found = PCA(3, missing="impute").fit(sharded(holed)).explained_variance_
    assert_close(np.asarray(found), SVD(X).variances[:3], rtol=0.02)


@pytest.mark.parametrize("mesh", ["explicit", "auto"])
@pytest.mark.parametrize("place", [None, "one device", "replicated", "by rows"])
def test_a_model_from_elsewhere(mesh, place):
    rows, everywhere = sharded(X, mesh), NamedSharding(MESHES[mesh], P())
    devices = {"one device": jax.devices()[2], "replicated": everywhere, "by rows": rows.sharding}
    pca = PCA(3).fit(X).to(jnp, device=devices.get(place))
    assert_scores(pca.transform(rows), X)
    if place in ("replicated", "by rows"):
        assert pca.components_.sharding.is_equivalent_to(everywhere, 2)
        assert_scores(jax.jit(PCA.transform)(pca, rows), X)
        assert_scores(pca.partial_fit(rows).transform(rows), np.r_[X, X][:240])


@pytest.mark.parametrize("mesh", ["explicit", "auto"])
@pytest.mark.parametrize("options", [{}, {"sample_axes": 1}, {"missing": "skip"}])
def test_a_sharded_stack(mesh, options):
    stack = X.reshape(4, 60, 8)
    pca = PCA(3, batched=True, **options).fit(sharded(stack, mesh))
    scores = pca.transform(sharded(stack, mesh))
    for found, rows in zip(np.asarray(scores), stack, strict=True):
        assert_scores(found, rows)


def test_shards_of_columns():
    assert_scores(PCA(3, sample_axes=1).fit_transform(sharded(X.T.copy())), X)


def test_the_options_that_shards_do_not_take():
    with pytest.raises(ValueError, match='svd_solver="auto"'):
        PCA(3, svd_solver="gram_eigh").fit(sharded(X))


@pytest.mark.parametrize("mesh", ["explicit", "auto"])
@pytest.mark.parametrize("spec", [P("d"), P(None, "d")], ids=["rows", "columns"])
@pytest.mark.parametrize("wrap", [lambda x: x, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: PCA(3).fit_transform(x, sample_weight=x.sum(1) * 0 + 1),
        lambda x: PCA(3).partial_fit(x).transform(x),
        lambda x: F.transform(F.fit(x, 3), x),
        lambda x: F.transform(F.solve(F.moments(x), 3), x),
    ],
    ids=["fit", "stream", "F.fit", "F.moments"],
)
def test_any_sharding_in_and_out_of_jit(mesh, spec, wrap, call):
    assert_scores(wrap(call)(jax.device_put(X, NamedSharding(MESHES[mesh], spec))), X)
