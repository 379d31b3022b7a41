"""Between the classes and the schema, field by field, so that each can change alone."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from .._model.fit import Fit
from .._model.model import Model
from .._platform.backend import NUMPY, cast
from .._platform.host import to_host
from .._solve.lasting import on_host
from .._solve.moments import Moments
from .._solve.settings import Settings
from .._solve.weights import Mass
from .._sources.cells import as_array, computed
from .._sources.grid import Coordinate, Grid, is_labelled, labelled
from .._sources.layout import Layout
from . import npz
from .schema import Header
from .sklearn import defaults_of


class Saved(NamedTuple):
    fit: Fit
    parameters: dict[str, Any]
    output: str | None


def write(path: npz.Target, cls: type, saved: Saved) -> None:
    fit, parameters, output = saved
    if not isinstance(parameters.get("random_state"), int | None):
        parameters = {**parameters, "random_state": fit.settings.seed}
    parameters = parameters | _plain_weights(parameters["feature_weight"])
    layout, of_layout = _from_layout(fit.layout)
    model, of_model = _from_model(fit.whole_model) if fit.solved else (None, {})
    moments, of_moments = _from_moments(fit.moments) if fit.moments else (None, {})
    header = {
        "parameters": parameters,
        "output": output,
        "settings": _from_settings(fit.settings),
        "names": fit.layout.names,
        "layout": layout,
        "model": model,
        "moments": moments,
    }
    held = of_layout | of_model | of_moments
    arrays = {name: to_host(x) for name, x in held.items() if x is not None}
    npz.write(path, header, arrays, defaults_of(cls))


def read(path: npz.Target, cls: type) -> Saved:
    header, arrays = npz.read(path, defaults_of(cls))
    if header["version"] == 1:
        header = _from_version_1(header, arrays)
    fit = Fit(
        settings=_to_settings(header["settings"]),
        layout=_to_layout(header, arrays),
        moments=header["moments"] and _to_moments(header["moments"], arrays),
        solved=[_to_model(header, arrays)] if header["model"] else [],
    )
    return Saved(fit, _to_parameters(header["parameters"]), header["output"])


def _plain_weights(given: Any) -> Header:
    """Any kind of array as nested lists. A DataArray keeps its dimensions."""
    if not hasattr(given, "shape"):
        return {}
    cells = to_host(as_array(computed(given), "feature_weight")).tolist()
    named = {"dims": given.dims, "data": cells} if is_labelled(given) else None
    return {"feature_weight": named or cells}


def _to_parameters(stored: Header) -> Header:
    parameters, weights = dict(stored), stored.get("feature_weight")
    if isinstance(stored.get("sample_axes"), list):
        parameters["sample_axes"] = tuple(stored["sample_axes"])
    if isinstance(weights, list):
        parameters["feature_weight"] = np.array(weights)
    # Without xarray it stays a dict, which the next fit refuses.
    if (
        isinstance(weights, dict)
        and weights.keys() == {"dims", "data"}
        and find_spec("xarray")
    ):
        parameters["feature_weight"] = labelled(
            np.array(weights["data"]), tuple(weights["dims"])
        )
    return parameters


def _from_version_1(header: Header, arrays: dict[str, Any]) -> Header:
    width = arrays["model.mean" if header["model"] else "moments.mean"].shape[-1]
    header = header | {
        "settings": header["settings"] | {"whiten_ridge": 0.0, "sample_axes": None},
        "layout": {"shape": [width], "sample_axes": None, "grid": None},
    }
    if not (moments := header["moments"]):
        return header
    # Σw and Σw² are all that count, and a heaviest row of Σw² / Σw keeps both.
    old = moments["mass"]
    heaviest = min(old["typical"] or old["total"] / old["count"], old["total"])
    others = old["total"] - heaviest
    mass = {"rows": old["count"], "heaviest": heaviest, "others": others}
    return header | {"moments": moments | {"mass": mass | {"other_squares": others}}}


def _from_settings(settings: Settings) -> Header:
    return {
        "n_components": settings.n_components,
        "whiten": settings.whiten,
        "center": settings.center,
        "scale": settings.scale,
        "missing": settings.missing,
        "batched": settings.batched,
        "differentiable": settings.differentiable,
        "svd_solver": settings.svd_solver,
        "tol": settings.tol,
        "n_oversamples": settings.n_oversamples,
        "whiten_ridge": settings.whiten_ridge,
        "sample_axes": settings.sample_axes,
        "seed": settings.seed,
    }


def _to_settings(facts: Header) -> Settings:
    return Settings(
        n_components=facts["n_components"],
        whiten=facts["whiten"],
        center=facts["center"],
        scale=facts["scale"],
        missing=facts["missing"],
        batched=facts["batched"],
        differentiable=facts["differentiable"],
        svd_solver=facts["svd_solver"],
        tol=facts["tol"],
        n_oversamples=facts["n_oversamples"],
        whiten_ridge=facts["whiten_ridge"],
        sample_axes=facts["sample_axes"] and tuple(facts["sample_axes"]),
        seed=facts["seed"],
    )


def _from_layout(layout: Layout) -> tuple[Header, dict[str, Any]]:
    grid = layout.grid and {
        "dims": layout.grid.dims,
        "features": layout.grid.features,
        "coordinates": list(map(_from_coordinate, layout.grid.coordinates)),
    }
    facts = {"shape": layout.shape, "sample_axes": layout.sample_axes, "grid": grid}
    empty = None if layout.empty is None else layout.empty.astype(float)
    return facts, {"layout.weights": layout.weights, "layout.empty": empty}


def _to_layout(header: Header, arrays: dict[str, Any]) -> Layout:
    facts, empty = header["layout"], arrays.get("layout.empty")
    if grid := facts["grid"]:
        lengths = dict(zip(grid["features"], facts["shape"], strict=True))
        coordinates = (_to_coordinate(each, lengths) for each in grid["coordinates"])
        grid = Grid(tuple(grid["dims"]), tuple(grid["features"]), tuple(coordinates))
    return Layout(
        shape=tuple(facts["shape"]),
        sample_axes=facts["sample_axes"] and tuple(facts["sample_axes"]),
        names=header["names"] and tuple(header["names"]),
        grid=grid,
        weights=arrays.get("layout.weights"),
        empty=None if empty is None else empty > 0,
    )


def _from_coordinate(coordinate: Coordinate) -> Header:
    name, dims, values, attrs = coordinate
    kind = {"O": "str", "b": "bool"}.get(values.dtype.kind, values.dtype.str[1:])
    flat = values.astype(np.int64) if values.dtype.kind in "Mm" else values
    cells = flat.ravel().tolist()
    return {"name": name, "dims": dims, "type": kind, "values": cells, "attrs": attrs}


def _to_coordinate(facts: Header, lengths: dict[str, int]) -> Coordinate:
    shape = [lengths[dim] for dim in facts["dims"]]
    kind = object if facts["type"] == "str" else facts["type"]
    try:
        values = np.array(facts["values"], kind).reshape(shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"Coordinate {facts['name']!r} is corrupt ({error})."
        ) from error
    return Coordinate(facts["name"], tuple(facts["dims"]), values, facts["attrs"])


def _from_model(model: Model) -> tuple[Header, dict[str, Any]]:
    facts = {
        "n_samples": model.n_samples,
        "solver": model.solver,
        "whiten": model.whiten,
        "scaled": model.scaled,
    }
    return facts, {
        "model.components": model.components,
        "model.mean": model.mean,
        "model.mean_low": model.mean_low,
        "model.scale": model.scale,
        "model.deviations": model.deviations,
        "model.variances": model.variances,
        "model.ratios": model.ratios,
        "model.singular_values": model.singular_values,
        "model.noise_deviation": model.noise_deviation,
        "model.noise_variance": model.noise_variance,
        "model.tail_deviations": model.tail_deviations,
        "model.tail_counts": model.tail_counts,
        "model.effective_rows": model.effective_rows,
        "model.noise_shares": model.noise_shares,
        "model.own_scale": model.own_scale,
        "model.seen": model.seen,
    }


def _to_model(header: Header, arrays: dict[str, Any]) -> Model:
    facts = header["model"]
    return Model(
        components=arrays["model.components"],
        mean=arrays["model.mean"],
        mean_low=arrays["model.mean_low"],
        scale=arrays["model.scale"],
        deviations=arrays["model.deviations"],
        variances=arrays["model.variances"],
        ratios=arrays["model.ratios"],
        singular_values=arrays["model.singular_values"],
        noise_deviation=arrays["model.noise_deviation"],
        noise_variance=arrays["model.noise_variance"],
        tail_deviations=arrays["model.tail_deviations"],
        tail_counts=arrays["model.tail_counts"],
        effective_rows=arrays["model.effective_rows"],
        noise_shares=arrays.get("model.noise_shares"),
        own_scale=arrays.get("model.own_scale"),
        seen=arrays.get("model.seen"),
        n_samples=facts["n_samples"],
        solver=facts["solver"],
        whiten=facts["whiten"],
        ridge=header["settings"]["whiten_ridge"],
        scaled=facts["scaled"],
    )


def _from_moments(moments: Moments) -> tuple[Header, dict[str, Any]]:
    mass, moments = moments.mass, moments if moments.root is None else on_host(moments)
    facts = {
        "mass": {
            "rows": mass.rows,
            "heaviest": mass.heaviest,
            "others": mass.others,
            "other_squares": mass.other_squares,
        },
        "result_bits": moments.result_bits,
    }
    return facts, {
        "moments.mean": moments.mean,
        "moments.mean_low": moments.mean_low,
        "moments.squares": moments.squares,
        "moments.coarse_squares": moments.coarse_squares,
        "moments.scatter": moments.scatter,
        "moments.unit": moments.unit,
        "moments.epsilon": moments.epsilon,
    }


def _to_moments(facts: Header, arrays: dict[str, Any]) -> Moments:
    mass = facts["mass"]
    moments = Moments(
        mass=Mass(
            mass["rows"], mass["heaviest"], mass["others"], mass["other_squares"]
        ),
        mean=arrays["moments.mean"],
        mean_low=arrays["moments.mean_low"],
        squares=arrays["moments.squares"],
        coarse_squares=arrays["moments.coarse_squares"],
        scatter=arrays["moments.scatter"],
        unit=arrays.get("moments.unit"),
        epsilon=arrays["moments.epsilon"],
        result_bits=facts["result_bits"],
    )
    # Moments are in the widest float of their device, which is now the host.
    return moments.map(lambda array: cast(array, NUMPY.wide))
