"""Compiling whole functions on JAX, which would otherwise compile each operation."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


def jittable(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a pure function with `jax.jit` whenever it is called on JAX arrays.

    Arrays may be nested in tuples and lists. Any other argument must be hashable, and a
    new value recompiles the function. Scalars in a tuple whose class sets
    `traces_scalars` are traced, which avoids recompiling.
    """

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        jax = sys.modules.get("jax")
        if jax is None or not isinstance(_first_array(arguments), jax.Array):
            return function(*arguments, **options)
        inputs: list[Any] = []
        given = _flatten((arguments, [*options.items()]), inputs)
        structure, outputs = _compiled(function)(given, inputs)
        result: T = _unflatten(structure.held, [*inputs, *outputs])
        return result

    return run


class _Slot(NamedTuple):
    """Marks the place of an array, by its position in the list of leaves."""

    number: int


class _Branch(NamedTuple):
    """Stands for a tuple, named tuple or list."""

    kind: Any
    items: tuple[Any, ...]


def _first_array(tree: Any) -> Any:
    for item in tree:
        found = _first_array(item) if isinstance(item, tuple | list) else item
        if hasattr(found, "ndim") and not isinstance(found, np.dtype | type):
            return found
    return None


def _flatten(tree: Any, leaves: list[Any], traces_scalars: bool = False) -> Any:
    """Append the arrays to `leaves`, and return the hashable structure around them."""
    if isinstance(tree, tuple | list):
        vary = getattr(tree, "traces_scalars", False)
        return _Branch(type(tree), tuple(_flatten(x, leaves, vary) for x in tree))
    if not (traces_scalars or isinstance(tree, (sys.modules["jax"].Array, np.ndarray))):
        return tree
    # An input that the function returns unchanged keeps its slot, and so is not copied.
    known = (i for i, x in enumerate(leaves) if x is tree and hasattr(x, "aval"))
    if (number := next(known, None)) is None or not _is_tracer(tree):
        number = len(leaves)
        leaves.append(tree)
    return _Slot(number)


def _is_tracer(x: Any) -> bool:
    return isinstance(x, sys.modules["jax"].core.Tracer)


def _unflatten(structure: Any, leaves: list[Any]) -> Any:
    """Undo `_flatten`."""
    if type(structure) is _Slot:
        return leaves[structure.number]
    if type(structure) is not _Branch:
        return structure
    items: Iterator[Any] = (_unflatten(item, leaves) for item in structure.items)
    return getattr(structure.kind, "_make", structure.kind)(items)


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    """Wrap a function so that `jax.jit` sees only a structure and a list of arrays."""
    jax, static = sys.modules["jax"], _static_class()

    def traced(structure: Any, inputs: list[Any]) -> Any:
        leaves = list(inputs)
        arguments, options = _unflatten(structure, inputs)
        result = _flatten(function(*arguments, **dict(options)), leaves)
        return static(result), leaves[len(inputs) :]

    traced.__name__ = function.__name__
    return jax.jit(traced, static_argnums=0)


@cache
def _static_class() -> Any:
    from dataclasses import make_dataclass

    holder = make_dataclass("Static", ["held"], frozen=True)
    return sys.modules["jax"].tree_util.register_static(holder)
