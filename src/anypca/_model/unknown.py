"""The error for a model that is not fitted, and a placeholder for what one lacks."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, Self

from .._solve.model import PER_COMPONENT as PER_COMPONENT

# These fields of a `Model` describe the discarded variance.
DISCARDED = ("noise_deviation", "noise_variance", "tail_deviations", "tail_counts")
# Users can supply these fields, through these attributes.
ASSIGNED_AS = {
    "deviations": "explained_variance_",
    "variances": "explained_variance_",
    "ratios": "explained_variance_ratio_",
    "singular_values": "singular_values_",
    "noise_deviation": "noise_variance_",
    "noise_variance": "noise_variance_",
}


class NotFittedError(ValueError, AttributeError):
    """Raised when a model is asked for a result that it does not have.

    Once scikit-learn has been imported, that library's ``NotFittedError`` catches it
    too.
    """

    def __new__(cls, *arguments: object) -> Self:
        theirs = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", None)
        kind = _also(theirs) if theirs and cls is NotFittedError else cls
        return super().__new__(kind, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return NotFittedError, self.args


@cache
def _also(theirs: type) -> Any:
    return type("NotFittedError", (NotFittedError, theirs), {"__module__": "anypca"})


@dataclass(frozen=True)
class Unknown:
    """Stands for a result that an assigned or converted model lacks. Any use raises."""

    field: str

    def raise_not_fitted(self, *_: object, **__: object) -> NoReturn:
        what = self.field.replace("_", " ")
        if (attribute := ASSIGNED_AS.get(self.field)) is None:
            raise NotFittedError(
                f"This needs the {what} of a fit, which a model that was assigned or "
                "converted does not have. Fit it to the data."
            )
        what = "components' variances" if attribute == "explained_variance_" else what
        raise NotFittedError(
            f"This needs the {what}, which no fit gives for the arrays that were assigned. "
            f"Assign {attribute} too, after components_."
        )

    def __getattr__(self, name: str) -> Any:
        # Copying and pickling look for these, and must get the usual error.
        if name.startswith("__") or name == "field":
            raise AttributeError(name)
        self.raise_not_fitted()

    __getitem__ = __array__ = __array_namespace__ = __gt__ = __mul__ = __pow__ = raise_not_fitted


def known(value: Any) -> Any:
    return value.raise_not_fitted() if isinstance(value, Unknown) else value


def unknown_fields(*fields: str) -> dict[str, Any]:
    return {field: Unknown(field) for field in fields}
