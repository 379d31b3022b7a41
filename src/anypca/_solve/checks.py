"""Checks of parameters and shapes, whose errors the class and the functions share."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import NoReturn

from .._platform.dtypes import is_flag
from .._platform.standard import Shape
from .settings import Whiten


def raise_bad_parameter(name: str, given: object, needed: str, advice: str = "") -> NoReturn:
    raise ValueError(f"{name} must be {needed}; got {given!r}. {advice}".rstrip())


def is_count(given: object, least: int = 0) -> bool:
    whole = isinstance(given, (int, Integral)) and not isinstance(given, bool)
    return whole and int(given) >= least  # type: ignore[call-overload]


def is_share(given: object) -> bool:
    return isinstance(given, Real) and 0 < float(given) < 1


def checked_flag(name: str, given: object) -> bool:
    if not is_flag(given):
        raise_bad_parameter(name, given, "True or False")
    return bool(given)


def checked_whiten(given: object) -> Whiten:
    if isinstance(given, str) and given == "zca":
        return "zca"
    if not is_flag(given):
        raise_bad_parameter("whiten", given, "True, False or 'zca'")
    return bool(given)


def checked_size(name: str, given: object) -> float:
    if not (isinstance(given, (float, Real)) and 0 <= float(given) < math.inf):
        raise_bad_parameter(name, given, "a number of at least 0")
    return float(given)


def checked_level(alpha: float, name: str = "alpha") -> float:
    if not is_share(alpha):
        raise_bad_parameter(name, alpha, "a probability between 0 and 1")
    return float(alpha)


def require_two_axes(shape: Shape) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"X has shape {shape}, and PCA needs rows and columns. Reshape your data "
            "to (1, -1) if it is one row, or to (-1, 1) if it is one feature."
        )


def require_width(shape: Shape, expected: int, unit: str = "features") -> None:
    if shape[-1] != expected:
        turned = f" It has {expected} rows: if those are the {unit}, transpose it."
        raise ValueError(
            f"X has {shape[-1]} {unit}, but PCA is expecting {expected} {unit} as input."
            + turned * (shape[-2:-1] == (expected,))
        )


def require_training_shape(shape: Shape, batched: bool) -> None:
    if len(shape) > 2 and not batched:
        raise ValueError(
            f"X has shape {shape}, and fit takes two axes. If each X[i] is one sample, as an image "
            "is, pass sample_axes=0. If only the last axis holds features, as for tokens, pass "
            f"sample_axes={tuple(range(len(shape) - 1))}. For one PCA of each matrix, pass "
            "batched=True."
        )
    if shape[-1] == 0 and shape[-2]:
        raise ValueError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if 0 in shape[:-2]:
        raise ValueError(f"X has shape {shape}: a stack needs at least one matrix.")


def require_kind(given: object, kind: type) -> None:
    if not isinstance(given, kind):
        raise TypeError(f"Expected an anypca.functional.{kind.__name__}; got {type(given)}.")


def require_same_stack(function: str, first: Shape, second: Shape) -> None:
    if first != second:
        raise ValueError(
            f"{function} needs stacks of one shape, in the leading axes; got {tuple(first)} and "
            f"{tuple(second)}."
        )


def require_rows_for(components: Shape, shape: Shape, takes_scores: bool) -> None:
    """Check that rows or scores of this shape suit components of that shape."""
    if not shape:
        require_two_axes(tuple(shape))
    if takes_scores:
        require_width(tuple(shape), components[-2], "components")
    else:
        require_width(tuple(shape), components[-1])
    # Axes are matched from the last one back, as in broadcasting.
    for axis in range(3, min(len(components), len(shape)) + 1):
        if components[-axis] != shape[-axis] and 1 not in (components[-axis], shape[-axis]):
            raise ValueError(
                f"X has shape {tuple(shape)}, and this stack of models needs leading axes "
                f"that broadcast with {tuple(components[:-2])} before the rows and columns."
            )
