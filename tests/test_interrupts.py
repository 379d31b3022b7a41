"""Ctrl-C at any moment leaves the process and the model as usable as they were."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import jax
import numpy as np
import pytest
import torch

from anypca import PCA
from anypca import functional as F
from conformance import datasets
from conformance.oracle import SVD, assert_close

from .test_threads import blas_threads, two_blas_threads  # noqa: F401

X = datasets.decaying(20_000, 128).astype(np.float32)
EXPECTED = SVD(X).variances[:3]
FITTED = PCA(3).fit(X)
CALLS = {
    "fit": lambda: PCA(3).fit(X),
    "functional": lambda: F.fit(X, 3),
    "transform": lambda: FITTED.transform(X),
    "stream": lambda: PCA(3).fit_batches([X[:100], X]).components_,
}


def settings():
    of_torch = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    of_jax = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision
    return blas_threads(), np.geterr(), of_torch, torch.is_inference_mode_enabled(), of_jax


def assert_all_is_well(before):
    assert settings() == before
    assert_close(PCA(3).fit(X).explained_variance_, EXPECTED, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="this system has no such signals")
@pytest.mark.parametrize("name", CALLS)
def test_a_real_signal_at_random_moments(name):
    call, before, kept = CALLS[name], settings(), []
    start = time.perf_counter()
    call()
    seconds, main = time.perf_counter() - start, threading.get_ident()

    def interrupt(delay):
        time.sleep(delay)
        signal.pthread_kill(main, signal.SIGINT)

    def handle(*_):
        if is_armed:
            raise KeyboardInterrupt

    is_armed, earlier = False, signal.signal(signal.SIGINT, handle)
    try:
        with ThreadPoolExecutor(1) as pool:
            for delay in np.random.default_rng(0).uniform(0, seconds, 100):
                sent = pool.submit(interrupt, delay)
                try:
                    is_armed = True
                    call()
                    is_armed = False
                except KeyboardInterrupt as error:
                    is_armed = False
                    kept.append(error)  # A notebook keeps it too, and with it all its frames.
                sent.result()
                assert settings() == before
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert len(kept) > 10
    assert_all_is_well(before)


def interrupted_at(step, call):
    """Raise where a signal could, in code that changes a setting: on a call, or just after one."""
    steps, names = count(), ("threads.py", "context.py", "contextlib.py", "_mode.py", "config.py")

    def profile(frame, event, _):
        counts = event in ("call", "c_return") and frame.f_code.co_filename.endswith(names)
        if counts and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)


def at_each_step(call):
    call()
    before, kept = settings(), []
    while error := interrupted_at(len(kept), call):
        kept.append(error)
        assert settings() == before, len(kept)
    assert len(kept) > 10
    kept.clear()
    assert_all_is_well(before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_at_each_step_of_starting_and_ending_threads():
    at_each_step(CALLS["fit"])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_at_each_step_of_changing_torchs_settings(mode):
    rows = torch.asarray(X[:60, :8])
    with mode(), torch.autocast("cpu"):
        at_each_step(lambda: PCA(2).fit(rows).components_)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_at_each_step_of_changing_jaxs_settings():
    rows = jax.numpy.asarray(X[:60, :8])
    with ThreadPoolExecutor(1) as pool:  # A setting that was put back stays fixed for its thread.
        pool.submit(at_each_step, lambda: F.fit(rows, 2)).result()


def test_an_interrupted_stream_has_each_batch_whole_or_not_at_all():
    for step in range(0, 200, 7):
        pca = PCA(3).partial_fit(X)
        interrupted_at(step, lambda pca=pca: pca.partial_fit(X))
        assert pca.n_samples_ in (len(X), 2 * len(X))
        assert_close(pca.partial_fit(X).explained_variance_, EXPECTED, rtol=1e-4)
