"""Checking the constructor's parameters, and turning them into `Settings`."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar, get_args

import numpy as np

from .._solve.settings import Missing, Rule, Settings, Whiten
from .._sources import unsupported

Solver: TypeAlias = Literal[
    "auto", "covariance_eigh", "gram_eigh", "krylov", "full", "arpack", "randomized"
]
Normalizer: TypeAlias = Literal["auto", "QR", "LU", "none"]
Text = TypeVar("Text", bound=str)

# scikit-learn's names map to the route that does their job at full accuracy.
SYNONYMS = {"arpack": "krylov", "randomized": "krylov"}
SOLVERS, NORMALIZERS = get_args(Solver), get_args(Normalizer)
RULES, MISSING = get_args(Rule), get_args(Missing)
PLAIN = frozenset([type(None), bool, int, float, str])


def raise_bad_parameter(name: str, given: object, needed: str) -> NoReturn:
    raise ValueError(f"{name} must be {needed}; got {given!r}.")


def is_count(given: object, least: int = 0) -> bool:
    whole = isinstance(given, (int, Integral)) and not isinstance(given, bool)
    return whole and int(given) >= least  # type: ignore[call-overload]


def is_share(given: object) -> bool:
    return isinstance(given, Real) and 0 < float(given) < 1


def one_of(name: str, given: object, known: Collection[Text]) -> Text:
    if not (isinstance(given, str) and given in known):
        raise_bad_parameter(name, given, "one of " + ", ".join(map(repr, known)))
    return next(text for text in known if text == given)


def settings_from(given: Mapping[str, Any]) -> Settings:
    """Check the parameters.

    The result is cached, as that is 5% of a small fit's time.
    """
    values = tuple(given.values())
    if PLAIN.issuperset(map(type, values)):
        return _remembered(tuple(given), *values)
    return _checked(given)


@lru_cache(maxsize=64, typed=True)
def _remembered(names: tuple[str, ...], *values: Any) -> Settings:
    return _checked(dict(zip(names, values, strict=True)))


def checked_whiten(given: object) -> Whiten:
    if isinstance(given, str) and given == "zca":
        return "zca"
    if not isinstance(given, (bool, np.bool_)):
        raise_bad_parameter("whiten", given, "True, False or 'zca'")
    return bool(given)


def checked_size(name: str, given: object) -> float:
    if not (isinstance(given, (float, Real)) and 0 <= float(given) < math.inf):
        raise_bad_parameter(name, given, "a number of at least 0")
    return float(given)


def _checked(given: Mapping[str, Any]) -> Settings:
    flags = ("center", "scale", "batched", "differentiable")
    for name in (*flags, "copy"):
        if not isinstance(given[name], (bool, np.bool_)):
            raise_bad_parameter(name, given[name], "True or False")
    power = given["iterated_power"]
    if not is_count(given["n_oversamples"], least=1):
        raise_bad_parameter("n_oversamples", given["n_oversamples"], "an int of at least 1")
    if not (is_count(power) or (isinstance(power, str) and power == "auto")):
        raise_bad_parameter("iterated_power", power, "'auto' or an int of at least 0")
    name = "power_iteration_normalizer"
    one_of(name, given[name], NORMALIZERS)
    solver = one_of("svd_solver", given["svd_solver"], SOLVERS)

    settings = Settings(
        n_components=_n_components(given["n_components"]),
        missing=one_of("missing", given["missing"], MISSING),
        whiten=checked_whiten(given["whiten"]),
        whiten_ridge=checked_size("whiten_ridge", given["whiten_ridge"]),
        sample_axes=_sample_axes(given["sample_axes"]),
        half_life=_half_life(given["half_life"]),
        svd_solver=SYNONYMS.get(solver, solver),
        tol=checked_size("tol", given["tol"]),
        n_oversamples=int(given["n_oversamples"]),
        seed=seed_from(given["random_state"]),
        **{name: bool(given[name]) for name in flags},
    )
    return consistent(settings)


def consistent(settings: Settings) -> Settings:
    if settings.batched and not isinstance(settings.n_components, int | None):
        raise unsupported.BATCHED_RULE.error()
    if settings.missing == "impute" and settings.differentiable:
        raise unsupported.DIFFERENTIABLE_IMPUTING.error()
    return settings


def _half_life(given: Any) -> float | None:
    number = isinstance(given, Real) and not isinstance(given, bool)
    if not (given is None or (number and 0 < float(given) < math.inf)):
        raise_bad_parameter("half_life", given, "None or a positive number of rows")
    return None if given is None else float(given)


def _sample_axes(given: Any) -> tuple[int, ...] | tuple[str, ...] | None:
    if given is None:
        return None
    axes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if axes and all(isinstance(axis, str) for axis in axes):
        if repeated := [axis for axis in axes if axes.count(axis) > 1]:
            raise ValueError(f"sample_axes names {repeated[0]!r} more than once.")
        return tuple(sorted(map(str, axes)))
    if not (axes and all(is_count(axis, least=-64) for axis in axes)):
        needed = "None, an axis, a dimension's name, or a tuple of either kind"
        raise_bad_parameter("sample_axes", given, needed)
    return tuple(sorted(map(int, axes)))


def _n_components(given: Any) -> int | float | Rule | None:
    if given is None or (isinstance(given, str) and given in RULES):
        return given  # type: ignore[return-value]
    if is_count(given):
        return int(given)
    if is_share(given):
        return float(given)
    needed = "None, an int of at least 0, a float between 0 and 1, or one of "
    raise_bad_parameter("n_components", given, needed + ", ".join(map(repr, RULES)))


def seed_from(given: Any) -> int:
    """Turn `random_state` into an int, without advancing the caller's generator."""
    if given is None or is_count(given):
        return int(given or 0)
    if isinstance(given, np.random.RandomState | np.random.Generator):
        return int.from_bytes(copy.deepcopy(given).bytes(4))
    raise_bad_parameter("random_state", given, "None, an int of at least 0 or a numpy generator")


def require_streamable(settings: Settings) -> None:
    for chosen, case in [
        (settings.batched, unsupported.BATCHED_STREAM),
        (settings.differentiable, unsupported.DIFFERENTIABLE_STREAM),
        (settings.missing == "impute", unsupported.IMPUTING_STREAM),
        (settings.svd_solver == "gram_eigh", unsupported.GRAM_STREAM),
    ]:
        if chosen:
            raise case.error()
