"""The saved format, in all its versions. What a released version allows never changes.

Nearly every key and array has the name of the field that holds it in memory, so this
description also says what is written and read. docs/format.md explains each one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._model.unknown import DISCARDED
from .._platform.standard import Shape
from .._solve.model import PER_COMPONENT
from .rules import (
    ByVersion,
    ListOf,
    Record,
    Rule,
    Test,
    checked,
    either,
    float_between,
    int_from,
    list_of,
    of_type,
    one_of,
    require,
    since,
    until,
)

VERSION = 4

T = TypeVar("T")
Header = dict[str, Any]
Arrays = dict[str, NDArray[Any]]

NULL, FLAG, TEXT, OBJECT = one_of(None), of_type(bool), of_type(str), of_type(dict)
POSITIVE, TEXTS = float_between(0), list_of(TEXT)
NOT_NEGATIVE = either(one_of(0.0), POSITIVE)
ROUTES = ("covariance_eigh", "gram_eigh", "krylov")
WHITEN = ByVersion({1: FLAG, 2: either(FLAG, one_of("zca"))})
COUNT = either(one_of(None, "mle", "gavish-donoho"), int_from(0), float_between(0, 1))
KEYS = list_of(of_type(str, int, float))

# This gives the version that added each parameter. Any value is allowed, since the next
# `fit` checks it.
PARAMETERS = {
    "n_components": 1,
    "whiten": 1,
    "center": 1,
    "scale": 1,
    "missing": 1,
    "batched": 1,
    "differentiable": 1,
    "svd_solver": 1,
    "tol": 1,
    "random_state": 1,
    "n_oversamples": 1,
    "copy": 1,
    "iterated_power": 1,
    "power_iteration_normalizer": 1,
    "whiten_ridge": 2,
    "sample_axes": 2,
    "feature_weight": 2,
    "half_life": 3,
}
SETTINGS: dict[str, Rule] = {
    "n_components": ByVersion({1: COUNT, 2: either(COUNT, one_of("parallel"))}),
    "whiten": WHITEN,
    "whiten_ridge": since(2, NOT_NEGATIVE, 0.0),
    "center": FLAG,
    "scale": FLAG,
    "missing": ByVersion({1: one_of("raise", "impute"), 2: one_of("raise", "impute", "skip")}),
    "sample_axes": since(2, either(NULL, TEXTS, list_of(of_type(int)))),
    "batched": FLAG,
    "differentiable": FLAG,
    "svd_solver": one_of("auto", "full", *ROUTES),
    "tol": NOT_NEGATIVE,
    "n_oversamples": int_from(1),
    "half_life": since(3, either(NULL, POSITIVE)),
    "seed": int_from(0),
}
# A model that was assigned or converted lacks some of these.
MAY_BE_UNKNOWN = ("n_samples", "solver", "effective_rows", *PER_COMPONENT, *DISCARDED)
MODEL: dict[str, Rule] = {
    "n_samples": ByVersion({1: int_from(2), 3: either(NULL, int_from(2))}),
    "solver": ByVersion({1: one_of(*ROUTES), 3: one_of(None, *ROUTES)}),
    "unknown": since(3, list_of(one_of(*MAY_BE_UNKNOWN)), []),
    "whiten": WHITEN,
    "scaled": FLAG,
}
MASS_1 = {"count": int_from(1), "total": POSITIVE, "typical": NOT_NEGATIVE}
MASS = {
    "rows": int_from(1),
    "heaviest": POSITIVE,
    "others": NOT_NEGATIVE,
    "other_squares": NOT_NEGATIVE,
}
MOMENTS: dict[str, Rule] = {
    "mass": ByVersion({1: Record(MASS_1), 2: Record(MASS)}),
    "result_bits": one_of(32, 64),
}
PART: dict[str, Rule] = {
    "mass": Record(MASS),
    "name": either(NULL, TEXT),
    "mesh": either(NULL, list_of(int_from(0))),
    "decay": POSITIVE,
    "holders": int_from(1),
}
EDITS: dict[str, Rule] = {"n_components": either(NULL, int_from(0))}

# Attributes, names of variables and `encoded` are checked as they are decoded.
COORDINATE: dict[str, Rule] = {
    "name": TEXT,
    "dims": TEXTS,
    "shape": since(3, list_of(int_from(1))),
    "type": lambda x: re.fullmatch(r"str|bool|[uif][1248]|[Mm]8\[[a-zA-Z]+\]", x),
    "values": list_of(of_type(str, bool, int, float)),
    "attrs": ByVersion({2: lambda x: OBJECT(x) and TEXTS([*x.values()]), 3: OBJECT}),
    "encoded": since(3, either(NULL, OBJECT)),
}
VARIABLE: dict[str, Rule] = {
    "name": lambda _: True,
    "dims": TEXTS,
    "features": TEXTS,
    "shape": list_of(int_from(1)),
    "attrs": OBJECT,
}
GRID: dict[str, Rule] = {
    "dims": until(2, TEXTS),
    "features": until(2, TEXTS),
    "variables": since(3, ListOf(Record(VARIABLE))),
    "stack": since(3, TEXTS, []),
    "coordinates": ListOf(Record(COORDINATE)),
    "dataset_attrs": since(3, either(NULL, OBJECT)),
}
LAYOUT: dict[str, Rule] = {
    "shape": list_of(int_from(1)),
    "sample_axes": either(NULL, list_of(int_from(0))),
    "grid": Record(GRID, nullable=True),
    "by_name": since(3, FLAG),
    "library": since(3, one_of("pandas", "polars", "pyarrow"), "pandas"),
}
HEADER: dict[str, Rule] = {
    "version": int_from(1),
    "parameters": OBJECT,
    "output": one_of(None, "default", "pandas", "polars"),
    "settings": Record(SETTINGS),
    "weighted": since(3, FLAG),
    "names": either(NULL, KEYS),
    "encoded_names": since(3, either(NULL, OBJECT)),
    "layout": since(2, Record(LAYOUT)),
    "model": Record(MODEL, nullable=True),
    "moments": Record(MOMENTS, nullable=True),
    "parts": since(4, ListOf(Record(PART)), []),
    "edits": since(4, Record(EDITS, nullable=True)),
    "fitted": since(4, either(NULL, OBJECT)),  # It is a header too, and is checked as one.
    "arrays": TEXTS,
}
# This is the whole header of a state dict without rows.
WITHOUT_ROWS = {key: HEADER[key] for key in ("version", "parameters", "output")}
FITTED = "fitted."


class Entry(NamedTuple):
    """Describes an array.

    One named "model.mean" is present if the header has a "model", and so on.
    """

    axes: str  # Each letter is an axis, and "*" stands for the leading axes of a stack.
    allowed: Test
    optional: bool = False
    since: int = 1
    # All arrays of a group must have the same one of these.
    types: tuple[str, ...] = ("float32", "float64")


def finite_size(x: NDArray[Any]) -> Any:
    return np.isfinite(x) & (x >= 0)


def finite_positive(x: NDArray[Any]) -> Any:
    return np.isfinite(x) & (x > 0)


def size(x: NDArray[Any]) -> Any:
    """Allow infinity, since finite data can have a variance that overflows."""
    return x >= 0


def size_or_nan(x: NDArray[Any]) -> Any:
    """Allow NaN too. It arises when a model with infinite deviations is truncated."""
    return ~(x < 0)


# The axis "w" counts all features, and "d" those that are not skipped.
ARRAYS = {
    "layout.weights": Entry("w", finite_size, True, 2, ("float64",)),
    "layout.empty": Entry("w", lambda x: (x == 0) | (x == 1), True, 2, ("float64",)),
    "model.components": Entry("*kw", np.isfinite),
    "model.mean": Entry("*d", np.isfinite),
    "model.mean_low": Entry("*d", np.isfinite),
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
    "model.kish_size": Entry("*", finite_positive, optional=True, since=4),
    "model.rounding": Entry("*d", size, optional=True, since=4),
    "model.fitted_noise": Entry("*", size_or_nan, optional=True, since=4),
    "model.own_scale": Entry("*d", size, optional=True, since=2),
    "model.noise_shares": Entry("*d", finite_size, optional=True, since=2),
    "model.seen": Entry("*", finite_positive, optional=True, since=2),
    "moments.mean": Entry("1d", np.isfinite),
    "moments.mean_low": Entry("1d", np.isfinite),
    "moments.squares": Entry("1d", finite_size),
    "moments.coarse_squares": Entry("1d", finite_size),
    "moments.scatter": Entry("dd", np.isfinite),
    "moments.epsilon": Entry("1d", finite_size),
    "moments.unit": Entry("1d", finite_positive, optional=True),
    "moments.last_read": Entry("jw", np.isfinite, optional=True, since=3),
    "edits.variances": Entry("*e", size, optional=True, since=4),
    "edits.ratios": Entry("*f", size, optional=True, since=4),
    "edits.singular_values": Entry("*g", size, optional=True, since=4),
    "edits.noise_variance": Entry("*", size_or_nan, optional=True, since=4),
}
# Several parts have these arrays, stacked along "p". A single part's are the moments' own.
ARRAYS |= {
    name.replace("moments.", "parts."): entry._replace(axes=f"p{entry.axes}", since=4)
    for name, entry in ARRAYS.items()
    if name.startswith("moments.") and name != "moments.last_read"
}


def split_off_fitted(arrays: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Separate an edited model's entries from those of the fit behind it."""
    own = {name: x for name, x in arrays.items() if not name.startswith(FITTED)}
    return own, {name.removeprefix(FITTED): x for name, x in arrays.items() if name not in own}


def checked_header(
    header: Header,
    shapes_and_dtypes: Mapping[str, tuple[Shape, np.dtype[Any]]],
    more_parameters: Collection[str],
) -> Header:
    """Check a header and the arrays' shapes and types, and upgrade it."""
    version = checked("version", header["version"], HEADER["version"], 1)
    empty = version >= 4 and header.keys() == {*WITHOUT_ROWS, "arrays"}
    rules = WITHOUT_ROWS | {"arrays": TEXTS} if empty else HEADER
    header = dict(checked("header", header, Record(rules), version))
    known = {name for name, first in PARAMETERS.items() if first <= version}
    unknown = header["parameters"].keys() - {*known, *more_parameters}
    require(not unknown, f"unknown parameters {sorted(unknown)}")
    unexpected = shapes_and_dtypes.keys() ^ set(header["arrays"])
    require(not unexpected, f"missing or unknown arrays {sorted(unexpected)}")
    if empty:
        require(not shapes_and_dtypes, "arrays without a model")
        return header
    require(header["model"] or header["moments"], "no model and no moments")
    require(header["moments"] or not header["parts"], "parts without moments")

    if fitted := header["fitted"]:
        require(header["edits"] and fitted["fitted"] is None, "a fit behind no edits")
        shapes_and_dtypes, behind = split_off_fitted(shapes_and_dtypes)
        shared: Header = {
            "version": version,
            "parameters": {},
            "output": None,
            "arrays": list(behind),
        }
        header["fitted"] = checked_header(fitted | shared, behind, ())
    sizes = _sizes_of_axes(header, shapes_and_dtypes)
    if version < 2:
        _upgrade_version_1(header, sizes["d"])
    if version < 3:
        _upgrade_version_2(header)
    width, names = _checked_width(header, sizes), header["names"]
    require(0 not in (width, *sizes["*"]), "no columns, or an empty stack")
    require(names is None or len(names) == width, f"names is not of length {width}")
    k = header["settings"]["n_components"]
    most = max(sizes.get("k", 0), k if type(k) is int else 0)
    require(most <= sizes["d"], f"n_components is {most}, of {sizes['d']} columns")
    return header


def check_values(arrays: Arrays) -> None:
    arrays, behind = split_off_fitted(arrays)
    if behind:
        check_values(behind)
    if not arrays:
        return
    for name, array in arrays.items():
        allowed = ARRAYS[name].allowed(array)
        require(np.all(allowed), f"{name} holds NaN or a value out of range")
    deviations = arrays.get("model.deviations", np.ones(1))
    if deviations.size and np.isfinite(deviations).all():
        for name in arrays.keys() & {f"model.{field}" for field in DISCARDED}:
            require(not np.isnan(arrays[name]).any(), f"{name} holds NaN")
    for group in (x for x in ("moments", "parts") if f"{x}.scatter" in arrays):
        variances = np.diagonal(arrays[f"{group}.scatter"], axis1=-2, axis2=-1)
        # Rounding can leave the variance of a constant column a little below 0.
        spacing = (arrays[f"{group}.epsilon"] * arrays[f"{group}.mean"])[..., 0, :]
        slack = np.hypot(spacing, 1e-3 * np.sqrt(abs(variances).max()))
        require(np.all(np.sqrt(np.maximum(-variances, 0)) <= slack), f"{group}.scatter is negative")
    held = arrays["model.mean" if "model.mean" in arrays else "moments.mean"].shape[-1]
    width = arrays["model.components"].shape[-1] if "model.mean" in arrays else held
    kept = (arrays.get("layout.weights", 1) > 0) & (arrays.get("layout.empty", 0) == 0)
    require(held == (np.count_nonzero(kept) if np.ndim(kept) else width), "the skipped features")


def _sizes_of_axes(
    header: Header, shapes_and_dtypes: Mapping[str, tuple[Shape, np.dtype[Any]]]
) -> dict[str, Any]:
    """Check that the arrays are the required ones, and return each axis's length."""
    required = {
        name
        for name, entry in ARRAYS.items()
        if entry.since <= header["version"]
        and header[group := name.partition(".")[0]]
        and (group != "parts" or len(header["parts"]) > 1)
        and (name in shapes_and_dtypes or not entry.optional)
    }
    if model := header["model"]:
        required -= {f"model.{name}" for name in model["unknown"]}
        for key in ("n_samples", "solver"):
            require((model[key] is None) == (key in model["unknown"]), f"model.{key}")
    unexpected = required ^ shapes_and_dtypes.keys()
    require(not unexpected, f"missing or unknown arrays {sorted(unexpected)}")

    # The first array with an axis sets its length, and the first of a group its type.
    sizes: dict[str, Any] = {"1": 1, "p": len(header["parts"])}
    types: dict[str, str] = {}
    if header["moments"] or not header["settings"]["batched"]:
        sizes["*"] = ()
    for name, (shape, dtype) in shapes_and_dtypes.items():
        (axes, *_, allowed), group = ARRAYS[name], name.partition(".")[0]
        depth = max(len(shape) - len(axes) + 1, 0)
        lengths = (shape[:depth], *shape[depth:]) if axes[0] == "*" else shape
        require(
            len(lengths) == len(axes)
            and all(sizes.setdefault(*each) == each[1] for each in zip(axes, lengths, strict=True))
            and dtype.name in allowed
            and types.setdefault(group, dtype.name) == dtype.name,
            f"{name} has shape {shape} and type {dtype}",
        )
    return sizes


def _checked_width(header: Header, sizes: dict[str, Any]) -> int:
    """Check the layout against the arrays, and return the number of features."""
    layout, settings = header["layout"], header["settings"]
    shape = layout["shape"]
    axes = layout["sample_axes"]
    width = math.prod(layout["shape"])
    require(shape and sizes.get("w", sizes["d"]) == width, f"features of shape {shape}")
    require((axes is None) == (settings["sample_axes"] is None), "sample_axes")
    count = len(sizes["*"]) + len(axes or (0,)) + len(shape)
    ordered = axes and axes == sorted(set(axes)) and axes[-1] < count
    require(len(shape) == 1 if axes is None else ordered, f"sample_axes {axes}")
    named = TEXTS(settings["sample_axes"])
    require(layout["by_name"] == named and (layout["grid"] or not named), "by_name")
    if grid := layout["grid"]:
        check_grid(grid)
        first, own = grid["variables"][0], [x["shape"] for x in grid["variables"]]
        if grid["dataset_attrs"] is None:
            others = [x for i, x in enumerate(first["dims"]) if i not in (axes or ())]
            placed = not layout["by_name"] or others == grid["stack"] + first["features"]
            require(own == [shape] and len(first["dims"]) == count and placed, "the grid")
        else:
            require([sum(map(math.prod, own))] == shape, "the grid's variables")
    return int(width)


def check_grid(grid: Header) -> None:
    lengths: dict[str, int] = {}
    require(grid["variables"], "a grid without variables")
    for each in grid["variables"]:
        dims, features = each["dims"], each["features"]
        require(len(set(dims)) == len(dims) and set(features) <= set(dims), "the grid")
        lengths.update(zip(features, each["shape"], strict=True))
    for each in grid["coordinates"]:
        own = zip(each["dims"], each["shape"], strict=True)
        fits = all(dim in grid["stack"] or lengths.get(dim) == n for dim, n in own)
        whole = len(each["values"]) == math.prod(each["shape"])
        require(fits and whole, f"coordinate {each['name']!r}")


def _upgrade_version_1(header: Header, width: int) -> None:
    header["layout"] = {"shape": [width], "sample_axes": None, "grid": None, "library": "pandas"}
    if moments := header["moments"]:
        # Only Σw and Σw² matter, and a heaviest weight of Σw² / Σw preserves both.
        rows, total, typical = (moments["mass"][key] for key in MASS_1)
        heaviest = min(typical or total / rows, total)
        others = total - heaviest
        moments["mass"] = dict(zip(MASS, (rows, heaviest, others, others), strict=True))


def _upgrade_version_2(header: Header) -> None:
    layout = header["layout"]
    layout["by_name"] = layout["grid"] is not None
    if grid := layout["grid"]:
        own = {"dims": grid["dims"], "features": grid["features"], "shape": layout["shape"]}
        grid["variables"] = [{"name": None, "attrs": {}, **own}]
        lengths = dict(zip(grid["features"], layout["shape"], strict=True))
        for each in grid["coordinates"]:
            each["shape"] = [lengths[dim] for dim in each["dims"]]
