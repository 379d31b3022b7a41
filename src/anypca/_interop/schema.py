"""What a saved file may hold, apart from the classes that hold it in memory.

A released schema never changes. A new version is one more entry in `SCHEMAS`.
"""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Header = dict[str, Any]
Arrays = dict[str, NDArray[Any]]
Shape = tuple[int, ...]
Layouts = Mapping[str, tuple[Shape, np.dtype[Any]]]
Rule = Callable[[Any], Any]


class Record(NamedTuple):
    """A JSON object with exactly these keys."""

    fields: Mapping[str, Rule | Record]
    nullable: bool = False


class Entry(NamedTuple):
    """An array, which is there if the header key before the dot in its name is set."""

    axes: str  # one letter each; "*" stands for the leading axes of a stack
    cells: Rule
    optional: bool = False
    types: tuple[str, ...] = ("float32", "float64")  # the same throughout a group


def one_of(*known: object) -> Rule:
    return lambda x: any(type(x) is type(each) and x == each for each in known)


def either(*rules: Rule) -> Rule:
    return lambda x: any(rule(x) for rule in rules)


def of_type(*types: type) -> Rule:
    return lambda x: type(x) in types


def list_of(rule: Rule) -> Rule:
    return lambda x: type(x) is list and all(map(rule, x))


def int_from(least: int) -> Rule:
    return lambda x: type(x) is int and x >= least


def float_between(low: float, high: float) -> Rule:
    return lambda x: type(x) is float and low < x < high


def finite(cells: NDArray[Any]) -> Any:
    return np.isfinite(cells)


def finite_size(cells: NDArray[Any]) -> Any:
    return np.isfinite(cells) & (cells >= 0)


def size(cells: NDArray[Any]) -> Any:
    """Finite data can have a variance that overflows."""
    return cells >= 0


def size_or_nan(cells: NDArray[Any]) -> Any:
    """Truncating a model whose deviations overflow leaves its noise unknown."""
    return ~(cells < 0)


NULL, FLAG, POSITIVE = one_of(None), of_type(bool), float_between(0, math.inf)
NOT_NEGATIVE = either(one_of(0.0), POSITIVE)


@dataclass(frozen=True)
class Schema:
    header: Record
    # Names only: set_params takes any value, and it is the next fit that judges it.
    parameters: tuple[str, ...]
    arrays: Mapping[str, Entry]

    def check_header(self, header: Header, more_parameters: Collection[str]) -> None:
        _check("header", header, self.header)
        unknown = header["parameters"].keys() - {*self.parameters, *more_parameters}
        _require(not unknown, f"unknown parameters {sorted(unknown)}")
        _require(header["model"] or header["moments"], "no model and no moments")

    def check_layouts(self, header: Header, layouts: Layouts) -> None:
        """Check the arrays' names, shapes and types, which takes none of the cells."""
        due = {
            name
            for name, entry in self.arrays.items()
            if header[name.partition(".")[0]]
            and (name in layouts or not entry.optional)
        }
        odd = (due ^ layouts.keys()) | (due ^ set(header["arrays"]))
        _require(not odd, f"missing or unknown arrays {sorted(odd)}")

        # The first array to have an axis, or to be in a group, speaks for the others.
        sizes: dict[str, Any] = {"1": 1}
        types: dict[str, str] = {}
        if header["moments"] or not header["settings"]["batched"]:
            sizes["*"] = ()
        for name, (shape, dtype) in layouts.items():
            entry, group = self.arrays[name], name.partition(".")[0]
            _require(
                _fits(shape, entry.axes, sizes)
                and dtype.name in entry.types
                and types.setdefault(group, dtype.name) == dtype.name,
                f"{name} has shape {shape} and type {dtype}",
            )

        d, names, k = sizes["d"], header["names"], header["settings"]["n_components"]
        if layout := header.get("layout"):
            d = _checked_layout(header, layout, sizes)
        _require(0 not in (d, *sizes["*"]), "no columns, or an empty stack")
        _require(names is None or len(names) == d, f"names is not of length {d}")
        most = max(sizes.get("k", 0), k if type(k) is int else 0)
        _require(most <= sizes["d"], f"n_components is {most}, of {sizes['d']} columns")

    def check_cells(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            allowed = self.arrays[name].cells(array)
            _require(np.all(allowed), f"{name} holds NaN or a value out of range")
        kept = (arrays.get("layout.weights", 1) > 0) & (
            arrays.get("layout.empty", 0) == 0
        )
        held = arrays.get("model.mean", arrays.get("moments.mean", np.empty(0))).shape[
            -1
        ]
        found = np.count_nonzero(kept) if np.ndim(kept) else held
        whole = arrays["model.components"].shape[-1] if "model.mean" in arrays else held
        _require(
            found == held and (np.ndim(kept) or whole == held), "the skipped features"
        )


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _check(name: str, value: Any, rule: Rule | Record) -> None:
    if not isinstance(rule, Record):
        _require(rule(value), f"{name} cannot be {reprlib.repr(value)}")
    elif not (value is None and rule.nullable):
        _check(name, value, of_type(dict))
        odd = value.keys() ^ rule.fields.keys()
        _require(not odd, f"{name} has missing or unknown keys {sorted(odd)}")
        for key, inner in rule.fields.items():
            _check(f"{name}.{key}", value[key], inner)


def _checked_layout(header: Header, layout: Header, sizes: dict[str, Any]) -> int:
    """The number of all features, "w". The other arrays hold the "d" that are kept."""
    shape, axes, grid = layout["shape"], layout["sample_axes"], layout["grid"]
    width, count = math.prod(shape), len(shape) + len(axes or ())
    _require(shape and sizes.get("w", width) == width, f"features of shape {shape}")
    _require(
        (axes is None) == (header["settings"]["sample_axes"] is None), "sample_axes"
    )
    _require(len(shape) == 1 if axes is None else axes == sorted(set(axes)), "the axes")
    _require(axes is None or (axes and axes[-1] < count), f"sample_axes {axes}")
    _require(width == sizes["d"] or "w" in sizes, f"{sizes['d']} of {width} features")
    if grid:
        dims, features = grid["dims"], grid["features"]
        others = [dim for axis, dim in enumerate(dims) if axis not in (axes or ())]
        _require(
            len(set(dims)) == len(dims) == count and others == features, "the grid"
        )
        lengths = dict(zip(features, shape, strict=True))
        for each in grid["coordinates"]:
            _check("a coordinate", each, _COORDINATE)
            cells = math.prod(lengths[dim] for dim in each["dims"])
            _require(len(each["values"]) == cells, f"coordinate {each['name']!r}")
    return int(width)


def _fits(shape: Shape, axes: str, sizes: dict[str, Any]) -> bool:
    found: tuple[object, ...] = shape
    if axes.startswith("*"):
        depth = max(len(shape) - len(axes[1:]), 0)
        found = (shape[:depth], *shape[depth:])
    return len(found) == len(axes) and all(
        sizes.setdefault(axis, length) == length
        for axis, length in zip(axes, found, strict=True)
    )


_ROUTES = ("covariance_eigh", "gram_eigh", "krylov")
_SETTINGS = {
    "n_components": either(
        one_of(None, "mle", "gavish-donoho"), int_from(0), float_between(0, 1)
    ),
    "whiten": FLAG,
    "center": FLAG,
    "scale": FLAG,
    "missing": one_of("raise", "impute"),
    "batched": FLAG,
    "differentiable": FLAG,
    "svd_solver": one_of("auto", "full", *_ROUTES),
    "tol": NOT_NEGATIVE,
    "n_oversamples": int_from(1),
    "seed": int_from(0),
}
_MODEL = {
    "n_samples": int_from(2),
    "solver": one_of(*_ROUTES),
    "whiten": FLAG,
    "scaled": FLAG,
}
_MOMENTS: dict[str, Rule | Record] = {
    "mass": Record({"count": int_from(1), "total": POSITIVE, "typical": NOT_NEGATIVE}),
    "result_bits": one_of(32, 64),
}
VERSION_1 = Schema(
    header=Record(
        {
            "version": one_of(1),
            "parameters": of_type(dict),
            "output": one_of(None, "default", "pandas", "polars"),
            "settings": Record(_SETTINGS),
            "names": either(NULL, list_of(of_type(str, int, float))),
            "model": Record(_MODEL, nullable=True),
            "moments": Record(_MOMENTS, nullable=True),
            "arrays": list_of(of_type(str)),
        }
    ),
    parameters=(
        "n_components",
        "whiten",
        "center",
        "scale",
        "missing",
        "batched",
        "differentiable",
        "svd_solver",
        "tol",
        "random_state",
        "n_oversamples",
        "copy",
        "iterated_power",
        "power_iteration_normalizer",
    ),
    arrays={
        "model.components": Entry("*kd", finite),
        "model.mean": Entry("*d", finite),
        "model.mean_low": Entry("*d", finite),
        "model.scale": Entry("*d", size),
        "model.deviations": Entry("*k", size),
        "model.variances": Entry("*k", size),
        "model.ratios": Entry("*k", finite_size),
        "model.singular_values": Entry("*k", size),
        "model.noise_deviation": Entry("*", size_or_nan),
        "model.noise_variance": Entry("*", size_or_nan),
        "model.tail_deviations": Entry("*m", size_or_nan),
        "model.tail_counts": Entry("*m", size),
        "model.effective_rows": Entry("*", lambda x: x >= 1),
        "moments.mean": Entry("1d", finite),
        "moments.mean_low": Entry("1d", finite),
        "moments.squares": Entry("1d", finite_size),
        "moments.coarse_squares": Entry("1d", finite_size),
        "moments.scatter": Entry("dd", finite),
        "moments.epsilon": Entry("1d", finite_size),
        "moments.unit": Entry("1d", lambda x: finite(x) & (x > 0), optional=True),
    },
)

_MASS = {
    "rows": int_from(1),
    "heaviest": POSITIVE,
    "others": NOT_NEGATIVE,
    "other_squares": NOT_NEGATIVE,
}
_TEXTS = list_of(of_type(str))
_COORDINATE = Record(
    {
        "name": of_type(str),
        "dims": _TEXTS,
        "type": lambda x: re.fullmatch(r"str|bool|[uif][1248]|[Mm]8\[[a-zA-Z]+\]", x),
        "values": list_of(of_type(str, bool, int, float)),
        "attrs": lambda x: type(x) is dict and _TEXTS(list(x.values())),
    }
)
_GRID = {"dims": _TEXTS, "features": _TEXTS, "coordinates": of_type(list)}
_LAYOUT: dict[str, Rule | Record] = {
    "shape": list_of(int_from(1)),
    "sample_axes": either(NULL, list_of(int_from(0))),
    "grid": Record(_GRID, nullable=True),
}
_WHITEN = either(FLAG, one_of("zca"))
_SETTINGS_2 = _SETTINGS | {
    "n_components": either(_SETTINGS["n_components"], one_of("parallel")),
    "whiten": _WHITEN,
    "whiten_ridge": NOT_NEGATIVE,
    "missing": one_of("raise", "impute", "skip"),
    "sample_axes": either(NULL, _TEXTS, list_of(of_type(int))),
}
VERSION_2 = Schema(
    header=Record(
        {
            **VERSION_1.header.fields,
            "version": one_of(2),
            "settings": Record(_SETTINGS_2),
            "layout": Record(_LAYOUT),
            "model": Record(_MODEL | {"whiten": _WHITEN}, nullable=True),
            "moments": Record(_MOMENTS | {"mass": Record(_MASS)}, nullable=True),
        }
    ),
    parameters=(*VERSION_1.parameters, "whiten_ridge", "sample_axes", "feature_weight"),
    arrays={
        **VERSION_1.arrays,
        "layout.weights": Entry("w", finite_size, optional=True, types=("float64",)),
        "layout.empty": Entry("w", lambda x: (x == 0) | (x == 1), True, ("float64",)),
        "model.components": Entry("*kw", finite),
        "model.own_scale": Entry("*d", size, optional=True),
        "model.noise_shares": Entry("*d", finite_size, optional=True),
        "model.seen": Entry("*", lambda x: finite(x) & (x > 0), optional=True),
    },
)

SCHEMAS = {1: VERSION_1, 2: VERSION_2}
VERSION = max(SCHEMAS)
