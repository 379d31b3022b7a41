"""Processing blocks on our own threads, while BLAS is held to one thread.

numpy subtracts on one thread, and OpenBLAS barely threads a narrow product. Whole
blocks in parallel are therefore faster than a parallel BLAS.

A limit on BLAS's threads applies to the process or to one thread, depending on the BLAS
and on the release of threadpoolctl. That package also lets only one live thread set
OpenBLAS's limit. So the limit is first set from a short-lived thread, which affects
exactly the process-wide libraries. Each working thread then limits the others for
itself.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from itertools import pairwise, takewhile
from typing import Any, TypeVar

Item = TypeVar("Item")
T = TypeVar("T")


class _Team:
    """The threads that work for one caller while it holds the limit. They start on first use."""

    def __init__(self, allowed: int) -> None:
        self.allowed, self.owner = allowed, threading.get_ident()  # The first is the user's limit.
        self.pool: Any = None


_team: ContextVar[_Team | None] = ContextVar("team", default=None)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@cache
def has_small_kernels() -> bool:
    """Tell whether BLAS is an OpenBLAS that multiplies small matrices without copying them."""
    found = {getattr(x, "architecture", None) for x in _blas().lib_controllers}
    return not found.isdisjoint({"SkylakeX", "Cooperlake", "SapphireRapids"})


def _set_from_passing_thread(counts: dict[Any, int]) -> None:
    def set_all() -> None:
        for library, count in counts.items():
            library.set_num_threads(count)

    thread = threading.Thread(target=set_all)
    thread.start()
    thread.join()


class _SharedLimit:
    """The process-wide limit. The last fit to release it restores the user's limit."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders: set[object] = set()
        # These are the user's thread counts, while our limit holds.
        self.found: dict[Any, int] = {}

    def hold(self, holder: object) -> None:
        with self.lock:
            self.holders.add(holder)
            if len(self.holders) == 1:
                self.found = {x: x.num_threads for x in _blas().lib_controllers}
                _set_from_passing_thread(dict.fromkeys(self.found, 1))
                self.found = {x: n for x, n in self.found.items() if x.num_threads < n}

    def release(self, holder: object) -> None:
        with self.lock:
            self.holders.discard(holder)
            if self.found and not self.holders:
                # If a count is no longer 1, the user has set a new limit, which must
                # stay.
                ours = {x: n for x, n in self.found.items() if x.num_threads == 1}
                _set_from_passing_thread(ours)
                self.found = {}

    def after_fork(self) -> None:
        """Reset the state, since a child lacks the threads that held the limit."""
        self.lock, self.holders = threading.Lock(), set()
        self.release(None)


_shared = _SharedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.after_fork)


def allowed_threads() -> int:
    """Return the number of threads that the user allows BLAS."""
    if team := _team.get():
        return team.allowed
    with _shared.lock:
        counts = [_shared.found.get(x, x.num_threads) for x in _blas().lib_controllers]
    return min(counts, default=1)


def is_single_threaded() -> bool:
    return _team.get() is not None


@contextmanager
def single_threaded_blas() -> Iterator[_Team]:
    if (outer := _team.get()) and outer.owner == threading.get_ident():
        yield outer
        return
    token = _team.set(team := _Team(allowed_threads()))
    try:
        if not outer:
            _shared.hold(team)
        threaded = [x.filepath for x in _blas().lib_controllers if x.num_threads > 1]
        with _blas().select(filepath=threaded).limit(limits=1) if threaded else nullcontext():
            yield team
    finally:
        if team.pool:
            team.pool.shutdown()
        if not outer:
            _shared.release(team)
        _team.reset(token)


def split_evenly(items: Sequence[Item], parts: int) -> list[Sequence[Item]]:
    """Split items into consecutive groups of nearly equal size, none of them empty."""
    parts = max(min(parts, len(items)), 1)
    edges = [len(items) * part // parts for part in range(parts + 1)]
    return [items[start:stop] for start, stop in pairwise(edges)]


def fold(
    function: Callable[[Item], T], items: Sequence[Item], combine: Callable[[T, T], T], workers: int
) -> T:
    """Reduce `function(item)` over all items, on several threads.

    The order of combining is fixed, so the result does not depend on timing.
    """
    if workers == 1:
        return _total(combine, map(function, items))
    from concurrent.futures import ThreadPoolExecutor, wait  # This module is slow to import.

    abandoned = threading.Event()

    def fold_share(own: Sequence[Item]) -> T:
        wanted = takewhile(lambda _: not abandoned.is_set(), own)
        with single_threaded_blas():
            return _total(combine, map(function, wanted))

    first, *others = split_evenly(items, workers)
    jobs = []
    with single_threaded_blas() as team:
        team.pool = team.pool or ThreadPoolExecutor(max(team.allowed, workers) - 1)
        try:
            jobs = [team.pool.submit(copy_context().run, fold_share, own) for own in others]
            return reduce(combine, (job.result() for job in jobs), fold_share(first))
        finally:
            abandoned.set()  # After an interrupt, the workers stop at their next block.
            wait(jobs)


def _total(combine: Callable[[T, T], T], terms: Iterator[T]) -> T:
    """Do as `reduce` does, but let go of each term before the next is computed."""
    total = next(terms)
    for term in terms:
        total = combine(total, term)
        del term
    return total


class ModelLock:
    """Gives a model's lock. A copy, a pickle and a forked process each get a new one.

    Use it as `with lock():`. Python takes and releases its own locks with no gap for a Ctrl-C,
    which an `__enter__` written here would have.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, Any] = {}

    def __call__(self) -> Any:
        return self._by_process.setdefault(os.getpid(), threading.RLock())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModelLock, ()
