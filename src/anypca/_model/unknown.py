"""What a model does not have: a fit, or some of a fit's results."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, Self


class NotFittedError(ValueError, AttributeError):
    """A result was asked of a model that does not have it.

    Once scikit-learn has been imported, it is also that library's ``NotFittedError``.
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
    """Stands for a result that a model from elsewhere lacks. Any use of it says so."""

    field: str

    def refuse(self, *_: object, **__: object) -> NoReturn:
        if self.field in ("deviations", "variances"):
            raise NotFittedError(
                "This needs the components' variances, which are unknown since "
                "components_ was assigned. Assign explained_variance_ too."
            )
        what = self.field.replace("_", " ")
        raise NotFittedError(
            f"This needs the {what} of a fit, which a model that was assigned or "
            "converted does not have. Fit it to the data."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "field":  # Copying and pickling ask these.
            raise AttributeError(name)
        self.refuse()

    __getitem__ = __array__ = __array_namespace__ = __gt__ = __mul__ = __pow__ = refuse


def known(value: Any) -> Any:
    return value.refuse() if isinstance(value, Unknown) else value
