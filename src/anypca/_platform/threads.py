"""Processing blocks on our own threads, while BLAS is held to one thread.

numpy subtracts on one thread, and OpenBLAS barely threads a narrow product. Whole
blocks in parallel are therefore faster than a parallel BLAS.

A limit on BLAS's threads applies to the process or to one thread, depending on the BLAS
and on the release of threadpoolctl. That package also lets only one live thread set
OpenBLAS's limit. So the limit is first set from a short-lived thread, which affects
exactly the process-wide libraries. Each working thread then limits the others for
itself.

Ctrl-C can raise between any two steps of the main thread, also in a `finally`. So that thread
touches only locks and queues that are written in C, and each step of cleaning up can be repeated.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial, reduce
from itertools import pairwise, takewhile
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")
T = TypeVar("T")


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@cache
def has_small_kernels() -> bool:
    """Tell whether BLAS is an OpenBLAS that multiplies small matrices without copying them."""
    found = {getattr(x, "architecture", None) for x in _blas().lib_controllers}
    return not found.isdisjoint({"SkylakeX", "Cooperlake", "SapphireRapids"})


class _SharedLimit:
    """The process-wide limit, which holds while any thread wants it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders: set[int] = set()
        # These are the user's thread counts, while our limit holds.
        self.found: dict[Any, int] = {}
        self.last_setter: threading.Thread | None = None

    def update(self) -> None:
        """Bring BLAS in step with the holders, on a thread that no signal can interrupt."""
        thread = threading.Thread(target=self._update, daemon=True)
        thread.start()
        thread.join()

    def _update(self) -> None:
        with self.lock:
            if self.last_setter:
                self.last_setter.join()
            self.last_setter = threading.current_thread()
            if self.holders and not self.found:
                self.found = {x: x.num_threads for x in _blas().lib_controllers}
                for library in self.found:
                    library.set_num_threads(1)
                self.found = {x: n for x, n in self.found.items() if x.num_threads < n}
            if not self.holders:
                # If a count is no longer 1, the user has set a new limit, which must stay.
                for library in (x for x in self.found if x.num_threads == 1):
                    library.set_num_threads(self.found[library])
                self.found = {}

    def after_fork(self) -> None:
        """Reset the state, since a child lacks the threads that held the limit."""
        self.lock, self.holders, self.last_setter = threading.Lock(), set(), None
        if self.found:
            self.update()


_shared = _SharedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.after_fork)


class _Team:
    """The threads that work for one caller while it holds the limit. They start on first use."""

    def __init__(self, is_outermost: bool) -> None:
        self.allowed, self.owner = allowed_threads(), threading.get_ident()
        self.is_outermost, self.has_ended = is_outermost, False
        self.own_limits: dict[Any, int] = {}  # These libraries have a limit for each thread.
        self.jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.workers: list[threading.Thread] = []

    def __enter__(self) -> _Team:
        _team.set(self)
        if self.is_outermost:
            _shared.holders.add(self.owner)
            _shared.update()
        self.own_limits = {x: n for x in _blas().lib_controllers if (n := x.num_threads) > 1}
        for library in self.own_limits:
            library.set_num_threads(1)
        return self

    def __exit__(self, *_: object) -> None:
        self.has_ended = True
        self.jobs.put(None)
        for library, count in self.own_limits.items():
            library.set_num_threads(count)
        if self.is_outermost:
            _shared.holders.discard(self.owner)
            _shared.update()
        for worker in self.workers:
            worker.join()

    def start(self, jobs: Sequence[Callable[[], None]]) -> None:
        for _ in range(len(jobs) - len(self.workers)):
            (worker := threading.Thread(target=self._work, daemon=True)).start()
            self.workers.append(worker)
        for job in jobs:
            self.jobs.put(partial(copy_context().run, job))

    def _work(self) -> None:
        while job := self.jobs.get():
            job()
            del job  # It holds the data.
        self.jobs.put(None)  # This ends the next worker.


_team: ContextVar[_Team | None] = ContextVar("team", default=None)


def allowed_threads() -> int:
    """Return the number of threads that the user allows BLAS."""
    if (team := _team.get()) and not team.has_ended:
        return team.allowed
    with _shared.lock:
        counts = [_shared.found.get(x, x.num_threads) for x in _blas().lib_controllers]
    return min(counts, default=1)


def is_single_threaded() -> bool:
    return (team := _team.get()) is not None and not team.has_ended


def single_threaded_blas() -> AbstractContextManager[_Team]:
    outer = _team.get() if is_single_threaded() else None
    if outer and outer.owner == threading.get_ident():
        return nullcontext(outer)
    return _Team(is_outermost=outer is None)


def end_team_of(context: Context) -> None:
    """End the team that was started in a copy of this context, in case that was cut short."""
    if (team := context.get(_team)) and team is not _team.get():
        team.__exit__()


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
    first, *others = split_evenly(items, workers)
    outcomes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in others]
    is_wanted = True

    def fold_share(own: Sequence[Item], outcome: SimpleQueue[Any]) -> None:
        try:
            with single_threaded_blas():
                outcome.put(_total(combine, map(function, takewhile(lambda _: is_wanted, own))))
        except BaseException as error:
            outcome.put(error)

    with single_threaded_blas() as team:
        try:
            team.start([partial(fold_share, *each) for each in zip(others, outcomes, strict=True)])
            return reduce(combine, map(_result, outcomes), _total(combine, map(function, first)))
        finally:
            is_wanted = False  # After an error, the workers stop at their next block.


def _result(outcome: SimpleQueue[Any]) -> Any:
    if isinstance(found := outcome.get(), BaseException):
        raise found
    return found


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
