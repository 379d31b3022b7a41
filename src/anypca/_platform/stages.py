"""Compiling whole stages, for a library that would compile each operation alone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


def stage(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a pure function of arrays, which may come in tuples and lists.

    Any other argument must be hashable, and a new value compiles it anew. Numbers in a
    tuple whose class sets `numbers_vary` are spared that.
    """

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        jax = sys.modules.get("jax")
        if jax is None or not isinstance(_first_array(arguments), jax.Array):
            return function(*arguments, **options)
        inputs: list[Any] = []
        outline, outputs = _compiled(function)(_taken_apart(arguments, inputs), inputs)
        result: T = _put_together(outline.held, [*inputs, *outputs])
        return result

    return run


class _Slot(NamedTuple):
    number: int


class _Branch(NamedTuple):
    kind: Any
    items: tuple[Any, ...]


def _first_array(tree: Any) -> Any:
    for item in tree:
        found = _first_array(item) if isinstance(item, tuple | list) else item
        if hasattr(found, "ndim") and not isinstance(found, np.dtype | type):
            return found
    return None


def _taken_apart(tree: Any, leaves: list[Any], numbers_vary: bool = False) -> Any:
    """A hashable outline, with a slot for each array, which is added to `leaves`."""
    if isinstance(tree, tuple | list):
        vary = getattr(tree, "numbers_vary", False)
        return _Branch(type(tree), tuple(_taken_apart(x, leaves, vary) for x in tree))
    if not (numbers_vary or isinstance(tree, (sys.modules["jax"].Array, np.ndarray))):
        return tree
    # An input that is handed back is neither copied nor turned into an array.
    known = (i for i, x in enumerate(leaves) if x is tree and hasattr(x, "aval"))
    if (number := next(known, None)) is None or not _is_tracer(tree):
        number = len(leaves)
        leaves.append(tree)
    return _Slot(number)


def _is_tracer(x: Any) -> bool:
    return isinstance(x, sys.modules["jax"].core.Tracer)


def _put_together(outline: Any, leaves: list[Any]) -> Any:
    if type(outline) is _Slot:
        return leaves[outline.number]
    if type(outline) is not _Branch:
        return outline
    items: Iterator[Any] = (_put_together(item, leaves) for item in outline.items)
    return getattr(outline.kind, "_make", outline.kind)(items)


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    jax, static = sys.modules["jax"], _static_class()

    def traced(outline: Any, inputs: list[Any]) -> Any:
        leaves = list(inputs)
        result = _taken_apart(function(*_put_together(outline, inputs)), leaves)
        return static(result), leaves[len(inputs) :]

    traced.__name__ = function.__name__
    return jax.jit(traced, static_argnums=0)


@cache
def _static_class() -> Any:
    from dataclasses import make_dataclass

    holder = make_dataclass("Static", ["held"], frozen=True)
    return sys.modules["jax"].tree_util.register_static(holder)
