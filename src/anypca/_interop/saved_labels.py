"""Converting features and labelled feature weights to the saved format, and back."""

from __future__ import annotations

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from .._labels import frames
from .._labels.encoding import decode_index, decode_value, encode_attribute
from .._labels.features import Features
from .._labels.grid import Coordinate, Grid, Variable, data_array, is_xarray
from .._labels.names import Names
from .._platform.host import to_host
from .._sources.values import as_array, computed
from .format import GRID, VERSION, Arrays, Header, check_grid
from .rules import Record, checked


def from_features(features: Features) -> tuple[Header, dict[str, Any]]:
    names, grid, empty = features.names, features.grid, features.empty
    plain = ("shape", "sample_axes", "by_name", "library")
    layout = {key: getattr(features, key) for key in plain}
    header = {
        "names": names and names.keys,
        "encoded_names": names and names.encoded,
        "layout": layout | {"grid": grid and _from_grid(grid)},
    }
    return header, {
        "layout.weights": features.weights,
        "layout.empty": None if empty is None else empty * 1.0,
    }


def to_features(header: Header, arrays: Arrays) -> Features:
    layout, keys, empty = header["layout"], header["names"], arrays.get("layout.empty")
    _check_encoded(header["encoded_names"], len(keys or ()))
    return Features(
        **with_tuples(layout | {"grid": layout["grid"] and _to_grid(layout["grid"])}),
        names=keys and Names.loaded(keys, header["encoded_names"]),
        weights=arrays.get("layout.weights"),
        empty=None if empty is None else empty > 0,
    )


def from_feature_weight(given: Any) -> Any:
    """Encode weights as nested lists, with any labels for the next fit to check."""
    if is_xarray(given):
        grid = Grid.of_features(given, ())
        return {"grid": _from_grid(grid), "data": grid.broadcast(given, "feature_weight").tolist()}
    if not hasattr(given, "shape"):
        return given
    data = to_host(as_array(given := computed(given), "feature_weight")).tolist()
    if (index := frames.index_of(given)) is None:
        return data
    return {"names": Names(index).keys, "encoded": Names(index).encoded, "data": data}


def to_feature_weight(stored: Any) -> Any:
    """Decode weights. Without their library they stay a dict, which a fit refuses."""
    match stored:
        case list():
            return np.array(stored)
        case {"grid": grid, "data": data} if find_spec("xarray"):
            check_grid(grid := checked("feature_weight", grid, Record(GRID), VERSION))
            return _to_grid(grid).wrap(np.array(data), ())
        case {"dims": dims, "data": data} if find_spec("xarray"):
            # Version 2 wrote this form.
            return data_array(np.array(data), tuple(dims))
        case {"names": keys, "encoded": encoded, "data": data} if find_spec("pandas"):
            return frames.series("pandas", data, Names.loaded(keys, encoded).original, None)
    return stored


def with_tuples(stored: Header) -> Header:
    return {key: tuple(x) if isinstance(x, list) else x for key, x in stored.items()}


def _from_grid(grid: Grid) -> Header:
    def from_coordinate(each: Coordinate) -> Header:
        values, dtype = each.values, each.values.dtype
        flat = values.astype(np.int64) if dtype.kind in "Mm" else values
        return each._asdict() | {
            "shape": values.shape,
            "type": {"O": "str", "b": "bool"}.get(dtype.kind, dtype.str[1:]),
            "values": flat.ravel().tolist(),
            "attrs": _from_attrs(each.attrs),
            "encoded": grid.encoded(each),
        }

    attrs = grid.dataset_attrs
    return {
        "variables": [
            x._asdict() | {"name": encode_attribute(x.name), "attrs": _from_attrs(x.attrs)}
            for x in grid.variables
        ],
        "stack": grid.stack,
        "coordinates": list(map(from_coordinate, grid.coordinates)),
        "dataset_attrs": None if attrs is None else _from_attrs(attrs),
    }


def _to_grid(stored: Header) -> Grid:
    def to_coordinate(each: Header) -> Coordinate:
        kind = object if each["type"] == "str" else each["type"]
        values = np.array(each["values"], kind).reshape(each["shape"])
        _check_encoded(each["encoded"], values.size)
        return Coordinate(
            each["name"], tuple(each["dims"]), values, _to_attrs(each["attrs"]), each["encoded"]
        )

    attrs = stored["dataset_attrs"]
    return Grid(
        tuple(
            Variable(
                **with_tuples(x | {"name": decode_value(x["name"]), "attrs": _to_attrs(x["attrs"])})
            )
            for x in stored["variables"]
        ),
        tuple(stored["stack"]),
        tuple(map(to_coordinate, stored["coordinates"])),
        None if attrs is None else _to_attrs(attrs),
    )


def _from_attrs(attrs: dict[Any, Any]) -> Header:
    return {str(key): encode_attribute(value) for key, value in attrs.items()}


def _to_attrs(stored: Header) -> dict[str, Any]:
    return {key: decode_value(value) for key, value in stored.items()}


def _check_encoded(encoded: Header | None, length: int) -> None:
    """Check saved labels if their library is installed.

    A model must open without it.
    """
    if encoded is not None:
        with suppress(ImportError):
            decode_index(encoded, length)
