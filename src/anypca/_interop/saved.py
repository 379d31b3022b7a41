"""Between a fit and the saved format's header and arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from .._model.fit import Fit
from .._model.model import Model
from .._model.unknown import Unknown
from .._platform.backend import NUMPY, backend_of, cast
from .._platform.host import move, to_host
from .._solve.lasting import on_host
from .._solve.moments import Moments
from .._solve.settings import Settings
from .._solve.weights import Mass
from . import npz
from .format import ARRAYS, MASS, MODEL, SETTINGS, Arrays, Header
from .saved_labels import (
    from_feature_weight,
    from_features,
    to_feature_weight,
    to_features,
    with_tuples,
)
from .sklearn import defaults_of


class Saved(NamedTuple):
    fit: Fit
    parameters: dict[str, Any]
    output: str | None


def write(path: npz.Target, cls: type, saved: Saved) -> None:
    header, arrays = described(saved)
    held = {name: to_host(x) for name, x in arrays.items()}
    npz.write(path, header, held, defaults_of(cls))


def described(saved: Saved) -> tuple[Header, dict[str, Any]]:
    """The arrays stay in their library."""
    fit, parameters, output = saved
    if not isinstance(parameters.get("random_state"), int | None):
        parameters = parameters | {"random_state": fit.settings.seed}
    weights = from_feature_weight(parameters["feature_weight"])
    model, moments = fit.whole_model if fit.solved else None, fit.moments
    if moments is not None and moments.root is not None:
        moments = on_host(moments)

    header, arrays = from_features(fit.features)
    header |= {
        "parameters": parameters | {"feature_weight": weights},
        "output": output,
        "settings": _fields(fit.settings, SETTINGS),
        "weighted": fit.weighted,
        "model": model and _model_facts(model),
        "moments": moments
        and {"mass": _fields(moments.mass, MASS), "result_bits": moments.result_bits},
    }
    for group, holder in [("model", model), ("moments", moments)]:
        arrays |= {
            name: getattr(holder, field, None) for field, name in _entries(group)
        }
    if fit.last_read is not None and moments and not fit.solved:
        like = moments.mean
        arrays["moments.last_read"] = move(fit.last_read, backend_of(like), like.dtype)
    return header, {
        name: x for name, x in arrays.items() if not isinstance(x, Unknown | None)
    }


def read(path: npz.Target, cls: type) -> Saved:
    return npz.read(path, defaults_of(cls), restored)


def restored(header: Header, arrays: Arrays) -> Saved:
    def held(group: str) -> dict[str, Any]:
        return {field: arrays.get(name) for field, name in _entries(group)}

    settings = Settings(**with_tuples(header["settings"]))
    model, moments = header["model"], header["moments"]
    if model:
        unknown = {name: Unknown(name) for name in model.pop("unknown")}
        model = Model(**model | held("model") | unknown, ridge=settings.whiten_ridge)
    last_read = (of_moments := held("moments")).pop("last_read")
    if moments:
        moments = Moments(Mass(**moments["mass"]), moments["result_bits"], **of_moments)
        # Moments are in the widest float of their device, which is now the host.
        moments = moments.map(lambda array: cast(array, NUMPY.wide))
    weighted = header["weighted"]
    if weighted is None:  # Before version 3, only what the weights did to n shows them.
        counts = (
            (moments.mass.total, moments.mass.rows)
            if moments
            else (to_host(model.effective_rows).max(), model.n_samples)
        )
        weighted = bool(abs(counts[0] / counts[1] - 1) > 1e-6)
    fit = Fit(
        settings,
        to_features(header, arrays),
        moments,
        [model] if model else [],
        weighted=weighted,
        last_read=last_read,
    )

    parameters = header["parameters"] | {
        "whiten": settings.whiten,
        "whiten_ridge": settings.whiten_ridge,
    }
    if isinstance(parameters.get("sample_axes"), list):
        parameters["sample_axes"] = tuple(parameters["sample_axes"])
    if "feature_weight" in parameters:
        parameters["feature_weight"] = to_feature_weight(parameters["feature_weight"])
    return Saved(fit, parameters, header["output"])


def _model_facts(model: Model) -> Header:
    unknown = [
        name for name in Model._fields if isinstance(getattr(model, name), Unknown)
    ]
    facts = _fields(model, MODEL.keys() - {"unknown"})
    return {key: None if key in unknown else facts[key] for key in sorted(facts)} | {
        "unknown": unknown
    }


def _fields(holder: object, names: Iterable[str]) -> Header:
    return {name: getattr(holder, name) for name in names}


def _entries(group: str) -> list[tuple[str, str]]:
    """The field and the full name of each array in a group."""
    return [
        (name.removeprefix(f"{group}."), name)
        for name in ARRAYS
        if name.startswith(f"{group}.")
    ]
