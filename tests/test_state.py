"""The fitted state under threads, interrupts, forks, compilers and failing files."""

import io
import json
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

from anypca import PCA
from anypca.convert import from_covariance
from conformance import datasets
from conformance.oracle import SVD, assert_close, assert_one_read_accurate, signed

X = datasets.decaying(60, 8).astype(np.float32)
TRUTH = SVD(X)
AXES = signed(TRUTH.axes[:3])
SCORES = TRUTH.standardised @ AXES.T


@pytest.fixture
def quick_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_assigning_in_one_thread_loses_no_rows_of_another(quick_switches):
    pca = PCA(3).partial_fit(X)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(pca.fit_batches, [X] * 300)
        while not adding.done():
            pca.components_ = -AXES
    assert adding.result().partial_fit(X).n_samples_ == 302 * 60


INTERRUPTED = """
import contextlib, signal, threading
import numpy as np
from anypca import PCA

rng = np.random.default_rng(0)
pca = PCA(3).partial_fit(X := rng.random((60, 8)))
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in rng.uniform(1e-5, 3e-4, 2000):
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, delay)
        pca.fit_batches([X[:1]] * 1000)
signal.setitimer(signal.ITIMER_REAL, 0)
count, other = pca.n_samples_, threading.Thread(target=pca.partial_fit, args=(X,), daemon=True)
other.start()
other.join(10)
print(pca.n_samples_ - count)
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a POSIX timer")
def test_an_interrupt_never_leaves_the_lock_held():
    assert int(subprocess.check_output([sys.executable, "-c", INTERRUPTED], timeout=100)) == 60


@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_goes_on_while_a_thread_of_its_parent_holds_the_lock():
    pca, entered, release = PCA(3).partial_fit(X), threading.Event(), threading.Event()

    def hold(state):
        entered.set()
        release.wait(30)
        return state

    with ThreadPoolExecutor(1) as pool:
        pool.submit(pca._update, hold)
        entered.wait(30)
        child = multiprocessing.get_context("fork").Process(
            target=pca.partial_fit, args=(X,), daemon=True
        )
        child.start()
        child.join(10)
        release.set()
    assert child.exitcode == 0


def test_parameters_that_change_during_a_stream():
    pca = PCA(3).partial_fit(X[:30]).set_params(n_components=2, scale=True, center=False)
    assert pca.n_components_ == 3
    assert_one_read_accurate(pca.refit(whiten=True).partial_fit(X[30:]), X)
    assert pca.refit(whiten=True).scale
    assert_one_read_accurate(pca.partial_fit(X[30:]), X)
    for name, value in {
        "half_life": 5,
        "missing": "skip",
        "feature_weight": np.arange(1, 9),
        "svd_solver": "covariance_eigh",
        "tol": 0.1,
        "random_state": 3,
        "sample_axes": 0,
    }.items():
        before = getattr(pca, name)
        with pytest.raises(ValueError, match=f"different parameters: .*{name}"):
            pca.set_params(**{name: value}).partial_fit(X)
        pca.set_params(**{name: before})
    assert pca.partial_fit(X).n_samples_ == 120


def test_a_generator_that_others_advance_is_no_change():
    pca = PCA(3, random_state=(rng := np.random.default_rng(0))).partial_fit(X)
    rng.random()
    assert pca.partial_fit(X).n_samples_ == 120


def test_a_model_without_rows_has_a_state_dict():
    torch.save(PCA(2, scale=True).state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    pca = PCA(5).fit(X).load_state_dict(state)
    assert not hasattr(pca, "mean_")
    assert_one_read_accurate(pca.partial_fit(X), X)
    assert (pca.n_components_, pca.scale) == (2, True)


def test_a_full_disk_is_an_error():
    class NearlyFull(io.RawIOBase):
        room = 1000

        def write(self, content):
            if not self.room:
                raise OSError("No space left on device")
            taken, self.room = self.room, 0
            return taken

    with pytest.raises(OSError, match="No space"):
        PCA().fit(X).save(NearlyFull())


@pytest.mark.parametrize(
    ("name", "factor"), [("model.noise_variance", np.nan), ("moments.scatter", -1)]
)
def test_an_impossible_state_dict_is_refused(name, factor):
    state = PCA(3).fit(X).state_dict()
    state[name] = np.asarray(state[name] * factor)
    with pytest.raises(ValueError, match=f"corrupt.*{name}"):
        PCA().load_state_dict(state)


def test_a_file_shows_the_edited_model_and_keeps_the_fit_behind_it():
    pca = PCA(3).fit(X)
    pca.mean_[:] = 0
    state = pca.state_dict()
    assert not state["model.mean"].any()
    assert_close(state["fitted.model.mean"], TRUTH.mean, rtol=1e-6)
    header = json.loads(state["anypca"])
    header["fitted"]["moments"]["mass"]["rows"] = -1
    with pytest.raises(ValueError, match=r"corrupt.*rows"):
        PCA().load_state_dict(state | {"anypca": json.dumps(header)})


def test_a_covariance_frame_gives_its_labels():
    frame = pd.DataFrame(X, columns=[*"abcdefgh"])
    pca = from_covariance(frame.cov(), n_samples=60, mean=frame.mean(), n_components=3)
    assert_close(np.asarray(pca.transform(frame)), SCORES, atol=1e-4)
    assert [*pca.feature_names_in_] == [*frame]
    with pytest.raises(ValueError, match="labels of mean"):
        from_covariance(frame.cov(), n_samples=60, mean=frame.mean()[::-1])


# JAX


class WithGain(PCA):
    def fit(self, X, y=None):
        self.gain_, self.power_ = X[0, 0], [int(X[0, 1])]
        return super().fit(X)


def test_a_subclass_keeps_its_own_attributes_through_jit():
    gain = jax.jit(lambda pca: pca.gain_ ** pca.power_[0])
    for row, expected in [((2, 1), 2), ((3, 1), 3), ((3, 2), 9)]:
        assert gain(WithGain(3).fit(jnp.asarray(X).at[0, :2].set(jnp.asarray(row)))) == expected


@pytest.mark.parametrize("edited", [False, True])
def test_a_model_passes_through_cond(edited):
    first, second = (PCA(3, whiten=True).partial_fit(jnp.asarray(x)) for x in (2 * X, X))
    for pca in (first, second) if edited else ():
        pca.components_ = pca.components_[::-1]
    chosen = jax.jit(lambda a, b: jax.lax.cond(False, lambda: a, lambda: b))(first, second)
    expected = SCORES[:, :: -1 if edited else 1] / np.sqrt(TRUTH.variances[:3])
    assert_close(np.asarray(chosen.transform(jnp.asarray(X))), expected, atol=1e-4)
    if edited:
        with pytest.raises(ValueError, match="Assign explained_variance_"):
            jax.jit(PCA.hotelling_t2)(second, X)


# torch.compile


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_transform_compiles_whole_and_follows_the_model(how):
    rows = torch.asarray(X)
    pca = getattr(PCA(3), how)(rows)
    transform = compiled(lambda x: pca.transform(x), fullgraph=True)
    assert_close(transform(rows).numpy(), SCORES, atol=1e-4)
    pca.components_[0] *= -1
    assert_close(transform(rows).numpy(), SCORES * [-1, 1, 1], atol=1e-4)
    pca.mean_[:] = 0
    assert_close(transform(rows).numpy(), X @ AXES.T * [-1, 1, 1], atol=1e-4)
    getattr(pca, how)(rows).set_params(whiten=True)
    variances = SVD(np.tile(X, (1 + (how == "partial_fit"), 1))).variances[:3]
    assert_close(transform(rows).numpy(), SCORES / np.sqrt(variances), atol=1e-4)
    pca.fit(-2 * rows)
    assert_close(transform(-2 * rows).numpy(), -SCORES / np.sqrt(TRUTH.variances[:3]), atol=1e-4)


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_compiled_transform_with_axes_and_skipped_features(whiten):
    images = torch.asarray(
        np.c_[X, np.full((60, 2), np.nan, "f4")].reshape(60, 2, 5).transpose(1, 0, 2)
    )
    weights = (np.arange(10) < 8).reshape(2, 5)
    pca = PCA(3, sample_axes=1, feature_weight=weights, whiten=whiten).fit(images)
    found = compiled(pca.transform, fullgraph=True)(images).numpy()
    if whiten:
        found, expected = (
            found.transpose(1, 0, 2).reshape(60, 10),
            SCORES / np.sqrt(TRUTH.variances[:3]) @ AXES,
        )
        assert np.isnan(found[:, 8:]).all()
    assert_close(found[:, :8], expected if whiten else SCORES, atol=1e-4)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_a_fit_in_compiled_code_is_one_graph_break(how):
    graphs, pca = [], PCA(3)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def step(rows):
        getattr(pca, how)(rows := rows + 1)
        return pca.transform(rows) * 2

    torch.compiler.reset()
    assert_close(
        torch.compile(step, backend=backend)(torch.asarray(X)).numpy(), 2 * SCORES, atol=1e-4
    )
    assert len(graphs) == 2


def test_limits_that_were_kept_follow_the_model():
    rows = datasets.decaying(300, 6)
    pca = PCA(2).fit(rows)
    assert pca.outliers(rows, 0.5).mean() > 0.3 > pca.outliers(rows).mean()
    pca.mean_[:] += 100
    assert pca.outliers(rows).all()
    assert pca.partial_fit(rows).outliers(rows).mean() < 0.05
    assert pickle.loads(pickle.dumps(pca)).outliers(rows + 100).all()
