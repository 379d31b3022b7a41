"""The labels along one axis, as their library had them and as plain values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import instance_of
from .._sources.frames import listed
from .encoding import Encoded, decode_index, encode_index

Key = str | int | float


class Names:
    """A pandas index or a list of names. After loading, the index is rebuilt on use."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @classmethod
    def loaded(cls, keys: Sequence[Key], encoded: Encoded | None) -> Names:
        names = cls.__new__(cls)
        names.keys, names.encoded = tuple(keys), encoded
        return names

    @cached_property
    def original(self) -> Any:
        if self.encoded is None or not find_spec("pandas"):
            return list(self.keys)
        return decode_index(self.encoded, len(self.keys))

    @cached_property
    def keys(self) -> tuple[Key, ...]:
        """Plain values to compare, so that the same names match in any library."""
        return keys_of(self.original)

    @cached_property
    def encoded(self) -> Encoded | None:
        """The index as JSON for saving, or None if `keys` describes it fully."""
        index = self.original
        if not instance_of(index, "pandas", "Index"):
            return None
        plain = all(type(x) in (str, int) for x in index) and index.dtype != "category"
        return None if plain and index.name is None else encode_index(index)

    def are_same(self, given: Names) -> bool:
        own, theirs = vars(self).get("original"), vars(given).get("original")
        indexes = all(instance_of(x, "pandas", "Index") for x in (own, theirs))
        return (indexes and own.equals(theirs)) or _are_alike(self.keys, given.keys)  # type: ignore[union-attr]

    def require_same(self, given: Names, what: str = "The columns") -> None:
        if self.are_same(given):
            return
        known, present = set(self.keys), set(given.keys)
        faults = {
            "missing": [key for key in self.keys if key not in present],
            "not seen in fit": [key for key in given.keys if key not in known],
        }
        if known == present:
            pairs = zip(given.keys, self.keys, strict=False)
            faults = {"in another order": [new for new, old in pairs if new != old]}
        found = "; ".join(
            f"{fault}: {listed(list(map(repr, keys)))}" for fault, keys in faults.items() if keys
        )
        raise ValueError(
            f"{what} differ from those in fit ({found}). Select the fit's, in its order: "
            f"{listed(list(map(repr, self.keys)))}. After a fit on a frame, that is done as in "
            "X[list(pca.feature_names_in_)]."
        )


def _are_alike(a: Sequence[Key], b: Sequence[Key]) -> bool:
    """Compare loosely, since some libraries store names as text or in float32."""
    if a == b or [*map(str, a)] == [*map(str, b)]:
        return True
    floats = all(type(key) is float for key in (*a, *b))
    return (
        floats and np.array_equal(np.array(a, "f4"), np.array(b, "f4")) and sorted(a) != sorted(b)
    )


def are_equal_indexes(a: Any, b: Any) -> bool:
    """Tell whether both have the same labels in the same order, in any type."""
    a, b = as_index(a), as_index(b)
    return bool(a.equals(b) or a.astype(object).equals(b.astype(object)))


def keys_of(labels: Iterable[Any]) -> tuple[Key, ...]:
    return tuple(map(_key, labels))


def _key(label: Any) -> Key:
    if type(label) is str or isinstance(label, Integral):
        return label if type(label) is str else int(label)
    return float(label) if isinstance(label, float) and label == label else str(label)


def as_index(labels: Any) -> Any:
    pandas = import_module("pandas")
    return labels if isinstance(labels, pandas.Index) else pandas.Index(labels)


def as_objects(labels: Any) -> NDArray[Any]:
    """Make an array with one entry for each label, even where a label is a tuple."""
    return np.fromiter(labels, object, len(labels))
