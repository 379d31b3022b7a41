"""Checking the constructor's parameters, and turning them into `Parameters`."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import numpy as np

from .._solve.checks import (
    checked_flag,
    checked_size,
    checked_whiten,
    is_count,
    is_share,
    raise_bad_parameter,
)
from .._solve.settings import MAX_KEPT_MOMENTS_WIDTH, Rule, Settings
from .._sources import unsupported
from .._statistics.missing import has_rows_for_any_count

Solver: TypeAlias = Literal[
    "auto", "covariance_eigh", "gram_eigh", "krylov", "full", "arpack", "randomized"
]
Missing: TypeAlias = Literal["raise", "impute", "skip"]
Normalizer: TypeAlias = Literal["auto", "QR", "LU", "none"]
Text = TypeVar("Text", bound=str)

# scikit-learn's names map to the route that does their job at full accuracy.
SYNONYMS = {"arpack": "krylov", "randomized": "krylov"}
SOLVERS, NORMALIZERS = get_args(Solver), get_args(Normalizer)
RULES, MISSING = get_args(Rule), get_args(Missing)
PLAIN = frozenset([type(None), bool, int, float, str])


@dataclass(frozen=True)
class Parameters(Settings):
    """All of `PCA`'s parameters but `feature_weight`, which `Features` holds."""

    missing: Missing = "raise"
    sample_axes: tuple[int, ...] | tuple[str, ...] | None = None
    half_life: float | None = None

    def differences_from(self, other: Parameters, *ignored: str) -> str:
        """Describe the differences for an error message, or return "" if none."""
        return ", ".join(
            f"{name}={own!r} and {getattr(other, name)!r}"
            for name, own in vars(self).items()
            if own != getattr(other, name) and name not in ("seed", *ignored)
        )

    @property
    def take_rows_as_they_are(self) -> bool:
        """Whether no option skips, fills, weights, stacks or differentiates the rows."""
        plain = self.missing == "raise" and self.half_life is None
        return plain and not (self.batched or self.differentiable)

    def keeps_moments(self, n: int, d: int) -> bool:
        return self.missing != "impute" and super().keeps_moments(n, d)

    def advice_on_count(self) -> str:
        return _advice_on_count(self.n_components) or super().advice_on_count()

    def require_fittable(self, n: int, d: int) -> None:
        super().require_fittable(n, d)
        if self.missing != "impute" or isinstance(k := self.n_components, int):
            return
        if not (d <= MAX_KEPT_MOMENTS_WIDTH and has_rows_for_any_count(n, d)):
            raise ValueError(
                f'missing="impute" needs an int n_components, unless d ≤ '
                f"{MAX_KEPT_MOMENTS_WIDTH} and n ≥ 10 d; got {k!r} for {n}×{d} data."
            )


def one_of(name: str, given: object, known: Collection[Text]) -> Text:
    if not (isinstance(given, str) and given in known):
        raise_bad_parameter(name, given, "one of " + ", ".join(map(repr, known)))
    return next(text for text in known if text == given)


def settings_from(given: Mapping[str, Any]) -> Parameters:
    """Check the parameters.

    The result is cached, as that is 5% of a small fit's time.
    """
    values = tuple(given.values())
    if PLAIN.issuperset(map(type, values)):
        return _remembered(tuple(given), *values)
    return _checked(given)


@lru_cache(maxsize=64, typed=True)
def _remembered(names: tuple[str, ...], *values: Any) -> Parameters:
    return _checked(dict(zip(names, values, strict=True)))


def _checked(given: Mapping[str, Any]) -> Parameters:
    """Check each parameter that is not at its default."""
    fields = {}
    for name, (default, check, field) in CHECKS.items():
        if not (type(given[name]) is type(default) and given[name] == default):
            fields[field] = check(name, given[name])
    fields.pop(None, None)
    return consistent(Parameters(_n_components(given["n_components"]), **fields))


def _solver(name: str, given: object) -> str:
    solver: str = one_of(name, given, SOLVERS)
    return SYNONYMS.get(solver, solver)


def _oversamples(name: str, given: Any) -> int:
    if not is_count(given, least=1):
        raise_bad_parameter(name, given, "an int of at least 1")
    return int(given)


def _iterated_power(name: str, given: Any) -> None:
    if not (is_count(given) or (isinstance(given, str) and given == "auto")):
        raise_bad_parameter(name, given, "'auto' or an int of at least 0")


def consistent(settings: Parameters) -> Parameters:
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
    if len(getattr(given, "shape", ())) > 1:
        raise ValueError("n_components is a table. The data goes to fit, as in PCA(2).fit(X).")
    if not is_share(given):
        needed = "None, an int of at least 0, a float between 0 and 1, or one of "
        needed += ", ".join(map(repr, RULES))
        raise_bad_parameter("n_components", given, needed, _advice_on_count(given))
    return float(given)


def _advice_on_count(given: Any) -> str:
    """Guess what was meant by an `n_components` that cannot be used."""
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(%?)", str(given))):
        return ""
    number = float(match[1])
    if number == 100 or (number == 1 and not match[2]):
        return "None keeps all the components, and the int 1 keeps one."
    if number < 100 and (number >= 50 or match[2]):
        return f"For {number:g}% of the variance, pass {number / 100:g}."
    return f"Pass the int {number:.0f}." if number.is_integer() and not is_count(given) else ""


def seed_from(given: Any) -> int:
    """Turn `random_state` into an int, without advancing the caller's generator."""
    if given is None or is_count(given):
        return int(given or 0)
    if not isinstance(given, np.random.RandomState | np.random.Generator):
        needed = "None, an int of at least 0 or a numpy generator"
        raise_bad_parameter("random_state", given, needed)
    return int.from_bytes(copy.deepcopy(given).bytes(4))


# Each parameter has its default, its check, and the field of `Parameters` that it sets, if any.
CHECKS: dict[str, tuple[Any, Callable[[str, Any], Any], Any]] = {
    "center": (True, checked_flag, "center"),
    "scale": (False, checked_flag, "scale"),
    "batched": (False, checked_flag, "batched"),
    "differentiable": (False, checked_flag, "differentiable"),
    "copy": (True, checked_flag, None),
    "n_oversamples": (10, _oversamples, "n_oversamples"),
    "iterated_power": ("auto", _iterated_power, None),
    "power_iteration_normalizer": ("auto", partial(one_of, known=NORMALIZERS), None),
    "svd_solver": ("auto", _solver, "svd_solver"),
    "missing": ("raise", partial(one_of, known=MISSING), "missing"),
    "whiten": (False, lambda _, x: checked_whiten(x), "whiten"),
    "whiten_ridge": (0.0, checked_size, "whiten_ridge"),
    "sample_axes": (None, lambda _, x: _sample_axes(x), "sample_axes"),
    "half_life": (None, lambda _, x: _half_life(x), "half_life"),
    "tol": (0.0, checked_size, "tol"),
    "random_state": (None, lambda _, x: seed_from(x), "seed"),
}


def require_streamable(settings: Parameters) -> None:
    for chosen, case in [
        (settings.batched, unsupported.BATCHED_STREAM),
        (settings.differentiable, unsupported.DIFFERENTIABLE_STREAM),
        (settings.missing == "impute", unsupported.IMPUTING_STREAM),
        (settings.svd_solver == "gram_eigh", unsupported.GRAM_STREAM),
    ]:
        if chosen:
            raise case.error()
