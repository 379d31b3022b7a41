"""The process-wide BLAS limit is always restored, and fits can run side by side."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from anypca import PCA
from conformance import datasets
from conformance.oracle import SVD, assert_close

from .counting import counting_source

X = datasets.decaying(300_000, 16).astype(np.float32)
EXPECTED = SVD(X).variances[:3]


def blas_threads():
    return {blas["num_threads"] for blas in threadpool_info() if blas["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_blas_threads():
    """Set from a thread that ends, since threadpoolctl 3.8 would obey no other."""
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, user_api="blas").result()
    yield
    assert blas_threads() == {2}
    with limits:
        pass


def variances(_=None):
    return PCA(3).fit(X).explained_variance_


@pytest.mark.parametrize("allowed", [1, 2])
def test_as_many_threads_as_blas_is_allowed(allowed):
    threads = set()
    source = counting_source(X, before_block=lambda: threads.add(threading.get_ident()))
    with threadpool_limits(allowed, user_api="blas"):
        assert_close(PCA(3).fit(source).explained_variance_, EXPECTED, rtol=1e-5)
    assert len(threads) == allowed


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("in_main", [True, False])
def test_a_failure_in_any_thread_restores_everything(error, in_main):
    pca, before = PCA(3).fit(X[:100]), (blas_threads(), threading.active_count())

    def fail():
        if (threading.current_thread() is threading.main_thread()) == in_main:
            raise error

    with pytest.raises(error):
        pca.fit(counting_source(X, before_block=fail))
    assert (blas_threads(), threading.active_count()) == before
    assert pca.n_samples_ == 100


def test_many_fits_at_once():
    with ThreadPoolExecutor(6) as pool:
        for found in pool.map(variances, range(24), timeout=120):
            assert_close(found, EXPECTED, rtol=1e-5)


def fit_in_child(_):
    return blas_threads(), variances()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_during_a_fit():
    before, began, forked = blas_threads(), threading.Event(), threading.Event()

    def hold():
        began.set()
        assert forked.wait(60)

    with ThreadPoolExecutor(1) as fitter:
        fit = fitter.submit(PCA(3).fit, counting_source(X, before_block=hold))
        assert began.wait(60)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked.set()
            threads, found = pool.apply_async(fit_in_child, [0]).get(timeout=120)
        fit.result()
    assert threads == before
    assert_close(found, EXPECTED, rtol=1e-5)


def test_fits_that_overlap_leave_the_users_limits_working():
    """The first fit ends while the second runs, and both threads live on."""
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def fit(began, wanted):
        def hold():
            began.set()
            assert wanted.wait(60)

        PCA(3).fit(counting_source(X, before_block=hold))

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(fit, first_began, second_began)
        assert first_began.wait(60)
        second = pool.submit(fit, second_began, first_ended)
        first.result()
        first_ended.set()
        second.result()
        assert blas_threads() == {2}
        with threadpool_limits(1, user_api="blas"):
            assert blas_threads() == {1}
        assert blas_threads() == {2}


def test_each_worker_has_blas_held_to_one():
    seen = set()
    PCA(3).fit(counting_source(X, before_block=lambda: seen.update(blas_threads())))
    assert seen == {1}
