"""What the functions cost inside a training step, and how they meet torch's compiler."""

import sys
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from anypca import PCA
from anypca import functional as F
from conformance import datasets
from conformance.oracle import SVD, assert_close, assert_one_read_accurate, signed
from conformance.stand_in import tensors_in

from .test_precision import counted

ROWS = datasets.decaying(256, 128).astype(np.float32)


class Peak(TorchDispatchMode):
    """Records the most memory that new tensors hold at one time."""

    def __init__(self):
        super().__init__()
        self.held, self.most = {}, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        given = {x.untyped_storage().data_ptr() for x in tensors_in(arguments, options)}
        for storage in (x.untyped_storage() for x in tensors_in(result)):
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


@pytest.mark.parametrize("name", ["fit", "solve"])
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
