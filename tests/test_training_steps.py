"""What the functions cost inside a training step, and how they meet torch's compiler."""

import io
import sys
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from anypca import PCA
from anypca import functional as F
from anypca.nn import Projection
from conformance import datasets
from conformance.oracle import SVD, assert_close, assert_one_read_accurate, signed
from conformance.stand_in import tensors_in

from .counting import allocating_less_than
from .test_precision import counted

ROWS = datasets.decaying(256, 128).astype(np.float32)


def storages_of(*trees):
    return [x.untyped_storage() for x in tensors_in(trees) if x.layout == torch.strided]


class Peak(TorchDispatchMode):
    """Records the most memory that new tensors hold at one time."""

    def __init__(self):
        super().__init__()
        self.held, self.most = {}, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        given = {x.data_ptr() for x in storages_of(arguments, options)}
        for storage in storages_of(result) if not operator.is_view else ():
            if (key := storage.data_ptr()) not in given:
                self.held[key] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, key, None)
        self.most = max(self.most, sum(self.held.values()))
        return result


@pytest.fixture(autouse=True)
def a_fresh_compiler():
    torch.compiler.reset()


def launches(work, function):
    before = work.launches
    function()
    return work.launches - before


def scores_of(X, k):
    svd = SVD(np.asarray(X))
    return svd.standardised @ signed(svd.axes[:k]).T


@pytest.mark.parametrize("decay", [1.0, 0.9])
@pytest.mark.parametrize("shape", [(256, 128), (4096, 768), (512, 2048)])
def test_moments_and_merge_take_few_launches(shape, decay):
    with counted(np.ones(shape, np.float32), card="data-centre") as (X, work):
        state = F.moments(X)
        assert launches(work, lambda: F.merge(state, F.moments(X), decay=decay)) <= 50


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(16, 512), (512, 4096)])
def test_moments_and_merge_hold_at_most_three_matrices(shape, dtype):
    with counted(np.ones(shape, dtype), card="data-centre") as (X, _):
        state = F.moments(X)
        with Peak() as peak:
            F.merge(state, F.moments(X), decay=0.9)
    assert 2 * state.scatter.nbytes <= peak.most <= 3 * state.scatter.nbytes + 16 * X.numel()


def merged_with(state, X, weights, decay):
    return F.merge(state, F.moments(X, weights), decay=decay)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_stream_is_one_graph_for_any_batch_size(weighted, dtype):
    counter, X = CompileCounter(), datasets.decaying(9000, 8).astype(dtype)
    step = torch.compile(merged_with, fullgraph=True, dynamic=True, backend=counter)
    state, weights = F.moments(torch.asarray(X[:0])), np.arange(9000.0) % 3 if weighted else None
    for span in (slice(100), slice(100, 300), slice(300, 305), slice(305, None)):
        own = None if weights is None else torch.tensor(weights[span])
        state = step(state, torch.tensor(X[span]), own, 1.0)
    assert counter.frame_count == 1
    assert_close(F.solve(state).explained_variance.numpy(), SVD(X, weights).variances, rtol=1e-6)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_stream_follows_a_schedule_of_decays(dynamic):
    step = torch.compile(merged_with, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    X = torch.asarray(ROWS[:, :8].copy())
    state = F.moments(X[:0])
    for batch, decay in zip(X.split(64), [0.3, 0.5, 1.0, 0.8], strict=True):
        state = step(state, batch.clone(), None, decay)
    expected = SVD(X.numpy(), np.repeat([0.4, 0.8, 0.8, 1], 64)).variances
    assert_close(F.solve(state).explained_variance.numpy(), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Inductor imports deprecated code.
def test_a_stream_and_its_scores_under_inductor():
    @torch.compile(fullgraph=True)
    def step(state, model, X):
        return merged_with(state, X, None, 0.5), F.transform(model, X)

    X = torch.asarray(ROWS[:, :8] + 1e3)
    state, model, weights = F.moments(X[:0]), F.fit(X, 2), np.repeat([0.25, 0.5, 1], [50, 80, 126])
    for batch in X.split([50, 80, 126]):
        state, scores = step(state, model, batch.clone())
    expected = SVD(X.numpy(), weights).variances
    assert_close(F.solve(state).explained_variance.numpy(), expected, rtol=1e-6)
    assert_close(scores.numpy(), scores_of(X, 2)[130:], atol=1e-4)


@pytest.mark.parametrize("name", ["fit", "solve", "refresh"])
def test_a_function_that_reads_values_is_one_graph_break(name):
    counter, X = CompileCounter(), torch.asarray(ROWS[:, :8].copy())
    old, state = F.fit(X, 8), F.moments(X)

    @torch.compile(backend=counter)
    def step(X):
        arguments = {"fit": (X * 1, 2), "solve": (state, 2), "refresh": (old, X * 1)}[name]
        return F.transform(getattr(F, name)(*arguments), X)[:, :2]

    assert_close(step(X).numpy(), scores_of(X, 2), atol=1e-4)
    assert counter.frame_count == 2


def test_a_small_batch_takes_few_launches_and_calls():
    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("anypca"):
            called.append(frame.f_code)

    with counted(ROWS, card="data-centre") as (X, work):
        pca, called = PCA(4).partial_fit(X).partial_fit(X), []
        sys.setprofile(note)
        try:
            assert launches(work, lambda: pca.partial_fit(X)) <= 4
        finally:
            sys.setprofile(None)
        assert len(called) <= 70
        assert pca.n_samples_ == 3 * len(ROWS)


WIDE = {
    "decaying": lambda: datasets.decaying(400, 120),
    "flat": lambda: datasets.noise(400, 120),
    "steep": lambda: datasets.spread(400, 120, 0.05 ** np.arange(8)),
    "rank 3": lambda: datasets.exact(400, 120, [3, 1, 1]),
    "six rows": lambda: datasets.decaying(6, 120),
    "constant": lambda: np.zeros((400, 120)),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", WIDE)
def test_a_stream_too_wide_for_eigh_is_searched(kind, dtype, monkeypatch):
    for module in ("size_limits", "plan", "route", "solve"):
        monkeypatch.setattr(f"anypca._solve.{module}.MAX_ORDER", 100)
    X = WIDE[kind]().astype(dtype)
    pca = PCA(6).fit_batches(np.split(X, 2))
    assert_one_read_accurate(pca, X)
    assert pca.solver_ == "krylov"
    state, expected = F.moments(X), SVD(X).variances[:6]
    assert_close(
        F.solve(state, 6).explained_variance, expected, rtol=1e-6, atol=1e-12 * expected[0]
    )
    for call in (lambda: F.solve(state), lambda: PCA(0.9).partial_fit(X)):
        with pytest.raises(ValueError, match="needs an int n_components"):
            call()


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transform_holds_one_copy_of_the_rows(dtype, scale, whiten):
    X = torch.asarray(np.tile(ROWS, (8, 1)))
    model, given = F.fit(X, 2, scale=scale), X.to(dtype)
    with Peak() as peak:
        F.transform(model, given, whiten=whiten)
    assert X.nbytes <= peak.most < 1.1 * X.nbytes
    model = F.Model(*(x.numpy() for x in model))
    with allocating_less_than(1.1 * X.nbytes):
        F.transform(model, X.numpy(), whiten=whiten)


@pytest.mark.parametrize(("mean", "passes"), [(0.0, 1), (1e3, 3)])
def test_the_class_shifts_the_rows_only_if_their_mean_is_large(mean, passes):
    rows = datasets.decaying(40_000, 128, mean=mean).astype(np.float32)
    with counted(rows, card="data-centre") as (X, work):
        pca = PCA(2).fit(X)
        before, scores = work.bytes, pca.transform(X)
        assert passes <= (work.bytes - before) / rows.nbytes < passes + 0.3
        assert_close(scores.cpu().numpy(), scores_of(rows, 2), atol=1e-5)


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_autocast_gives_its_type_and_subtracts_the_mean_first(whiten):
    X = torch.asarray(ROWS[:, :8] + 1e4)
    model, layer = F.fit(X, 2), PCA(2, whiten=whiten).fit(X).as_torch_module()
    svd, expected = SVD(X.numpy()), scores_of(X, 2)
    expected = expected / np.sqrt(svd.variances[:2]) if whiten else expected
    expected = expected @ signed(svd.axes[:2]) if whiten == "zca" else expected
    with torch.autocast("cpu", dtype=torch.bfloat16):
        results = [F.transform(model, X, whiten=whiten), layer(X)]
        rebuilt = [F.inverse_transform(model, results[0], whiten=whiten), layer.inverse(results[1])]
    assert {x.dtype for x in results + rebuilt} == {torch.bfloat16}
    for scores in results:
        assert_close(scores.float().numpy(), expected, atol=0.02 * abs(expected).max())


def test_a_model_in_half_precision_whitens_small_data():
    X = torch.asarray(datasets.decaying(256, 8, mean=0).astype("f4") * np.float32(1e-3 / 8))
    model, layer = F.fit(X, 2), PCA(2, whiten=True).fit(X).as_torch_module().half()
    scores = F.transform(F.Model(*(x.half() for x in model)), X.half(), whiten=True)
    assert_close(np.cov(scores.float().numpy().T), np.eye(2), atol=0.02)
    assert torch.equal(scores, layer(X.half()))


def test_a_stacked_module_takes_the_layouts_of_the_class():
    heads = torch.asarray(ROWS[:, :8].reshape(4, 64, 8).copy())
    pca, both = PCA(2, batched=True).fit(heads), torch.stack([heads] * 4)
    layer = Projection.from_state_dict(pca.as_torch_module().state_dict())
    assert_close(layer(heads)[1].numpy(), scores_of(heads[1], 2), atol=1e-4)
    compiled = torch.compile(pca.transform, backend="eager")
    for X in (both, heads[:1], heads[0], heads[:, 0]):
        with pytest.raises(ValueError, match=r"leading axes \(4,\).*F\.transform"):
            layer(X)
        for function in (pca.transform, compiled):
            with pytest.raises(ValueError, match="leading axes"):
                function(X)
    tokens = heads.unflatten(1, (8, 8))
    layer = PCA(2, batched=True, sample_axes=(1, 2)).fit(tokens).as_torch_module()
    assert_close(layer(tokens)[1].flatten(0, 1).numpy(), scores_of(heads[1], 2), atol=1e-4)


def test_a_module_that_was_made_in_inference_mode_passes_gradients():
    X = torch.asarray(ROWS[:, :8].copy())
    with torch.inference_mode():
        layer = PCA(2).fit(X).as_torch_module()
    layer(X.requires_grad_()).sum().backward()
    assert_close(X.grad[0].numpy(), signed(SVD(ROWS[:, :8]).axes[:2]).sum(axis=0), atol=1e-4)


class Block(torch.nn.Module):
    def __init__(self, pca):
        super().__init__()
        self.pca = pca

    def forward(self, x):
        return self.pca.transform(x)


def test_models_of_one_shape_share_one_compilation():
    counter, tables = CompileCounter(), torch.asarray(ROWS[:240, :8].copy()).split(20)
    for i, X in enumerate(tables):
        pca = PCA(2).partial_fit(X) if i % 2 else PCA(2).fit(X[: 10 + i] if i else X).fit(X)
        if i % 3 == 0:
            assert pca.components_.shape[1:] == pca.mean_.shape
        block = torch.compile(Block(pca), fullgraph=True, backend=counter)
        assert_close(block(X).numpy(), scores_of(X, 2), atol=1e-4)
    for i in range(10):
        pca.partial_fit(tables[i])
        seen = torch.cat([X, *tables[: i + 1]])
        assert_close(block(X).numpy(), scores_of(seen, 2)[:20], atol=1e-4)
    pca.components_[0] *= -1
    assert_close(block(X).numpy(), scores_of(seen, 2)[:20] * [-1, 1], atol=1e-4)
    assert counter.frame_count == 1


def test_a_stacked_stream_is_sent_to_the_functions():
    with pytest.raises(ValueError, match=r"F\.moments"):
        PCA(batched=True).partial_fit(ROWS.reshape(4, 64, 128))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("shape", "k"), [((256, 128), 8), ((4, 256, 128), 8), ((2048, 2048), 128)])
def test_a_refresh_takes_few_launches_and_reads_no_value(shape, k, streamed):
    with counted(datasets.noise(*shape).astype("f4"), card="data-centre") as (X, work):
        model, given = F.fit(X[..., : 2 * k, :], k), F.moments(X) if streamed else X
        reads = work.host_reads
        assert launches(work, lambda: F.refresh(model, given)) <= 70
        assert work.host_reads == reads


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("k", [384, 768])
def test_many_nulls_start_again_orthonormal_on_a_gpu(k, dtype):
    with counted(datasets.exact(768, 768, [1, 1e-3]).astype(dtype)) as (X, _):
        found = F.refresh(F.fit(0 * X, k), X).components.cpu().numpy()
    assert_close(found @ found.T, np.eye(k), atol=1e-5 if dtype == "f4" else 1e-10)


def test_a_checkpoint_passes_through_torch_load_and_an_optimizer():
    X, layer = torch.asarray(ROWS + 1e3), torch.nn.Linear(2, 2)
    saved, loaded = (torch.optim.Adam(layer.parameters()) for _ in range(2))
    saved.state["pca"] = {"model": F.fit(X, 2)._asdict(), "moments": F.moments(X)._asdict()}
    torch.save(saved.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    model, state = (
        F.Model(**loaded.state["pca"]["model"]),
        F.Moments(**loaded.state["pca"]["moments"]),
    )
    assert state.scatter.dtype == torch.float64
    for each in (model, F.solve(state, 2)):
        assert_close(F.transform(each, X).numpy(), scores_of(X, 2), atol=1e-4)


def test_a_module_refuses_complex_rows():
    with pytest.raises(ValueError, match=r"F\.transform"):
        PCA(2).fit(ROWS).as_torch_module()(torch.asarray(ROWS + 0j))
