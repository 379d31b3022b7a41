"""Converting between a fit and the saved format, for files and for state dicts."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._model.edits import FIELDS
from .._model.fit import Fit
from .._model.parameters import Parameters, seed_from
from .._model.shared import Part
from .._model.state import Snapshot
from .._model.unknown import Unknown, unknown_fields
from .._model.without_float64 import on_host
from .._platform.backend import backend_of, cast, is_array, namespace, widen
from .._platform.host import move, to_host
from .._platform.tracing import stop_gradient
from .._solve.model import Model
from .._solve.moments.moments import Moments, WeightSums
from . import npz
from .format import (
    ARRAYS,
    FITTED,
    MASS,
    MODEL,
    PART,
    SETTINGS,
    Arrays,
    Header,
    check_values,
    checked_header,
    split_off_fitted,
)
from .npz import HEADER, as_corrupt, checked_text, require_readable
from .saved_labels import (
    from_feature_weight,
    from_features,
    to_feature_weight,
    to_features,
    with_tuples,
)
from .sklearn import defaults_of
from .transfer import transfer_all

# The format's names never change, and these fields have clearer ones in memory.
FIELD_OF_ENTRY = {
    "model.seen": "observed_fraction",
    "moments.coarse_squares": "rounding_sensitivity",
    "parts.coarse_squares": "rounding_sensitivity",
}


class Saved(NamedTuple):
    snapshot: Snapshot
    parameters: dict[str, Any]
    output: str | None


def write(path: npz.Target, cls: type, saved: Saved) -> None:
    header, arrays = described(saved)
    held = {name: to_host(x) for name, x in arrays.items()}
    npz.write(path, header, held, defaults_of(cls))


def described(saved: Saved) -> tuple[Header, dict[str, Any]]:
    """Return the header and the arrays, which stay in their own library."""
    snapshot, parameters, output = saved
    fit, edited, rest = snapshot
    if not isinstance(seed := parameters.get("random_state"), int | None):
        seed = snapshot.shown.settings.seed if fit or edited else seed_from(seed)
        parameters = parameters | {"random_state": seed}
    weights = from_feature_weight(parameters["feature_weight"])
    header = {"parameters": parameters | {"feature_weight": weights}, "output": output}
    if fit is None and edited is None:
        return header, {}

    own, arrays = _described_fit(snapshot.shown)
    if edited or rest:
        own["edits"] = {"n_components": rest.get("n_components_")}
        for name in rest.keys() & FIELDS:
            arrays[f"edits.{FIELDS[name]}"] = cast(rest[name], snapshot.shown.model.mean.dtype)
    if edited and fit:
        own["fitted"], behind = _described_fit(fit)
        arrays |= {FITTED + name: x for name, x in behind.items()}
    return header | own, arrays


def _described_fit(fit: Fit) -> tuple[Header, dict[str, Any]]:
    model = fit.whole_model if fit.solved else None
    if any(x.moments.sqrt_scatter is not None for x in (fit.all_parts if fit.moments else ())):
        fit = fit.with_moments(on_host)
    moments = fit.moments

    header, arrays = from_features(fit.features)
    header |= {
        "edits": None,
        "fitted": None,
        "parts": [
            _fields(part, PART.keys() - {"mass"})
            | {"mass": _fields(part.moments.weight_sums, MASS)}
            for part in fit.parts
        ],
        "settings": _fields(fit.settings, SETTINGS),
        "weighted": fit.weighted,
        "model": model and _model_header(model),
        "moments": moments
        and {"mass": _fields(moments.weight_sums, MASS), "result_bits": moments.result_bits},
    }
    for group, holder in [("model", model), ("moments", moments)]:
        arrays |= {name: getattr(holder, field, None) for field, name in _entries(group)}
    if moments and len(fit.parts) > 1:
        xp = namespace(moments.mean)
        ones = xp.ones_like(moments.mean)
        each = [
            x.moments._replace(unit=ones) if x.moments.unit is None else x.moments
            for x in fit.parts
        ]
        for field, name in _entries("parts"):
            if field != "unit" or moments.unit is not None:
                arrays[name] = xp.stack([getattr(x, field) for x in each])
    if fit.last_read is not None and moments and not fit.solved:
        like = moments.mean
        arrays["moments.last_read"] = move(fit.last_read, backend_of(like), like.dtype)
    return header, {name: x for name, x in arrays.items() if not isinstance(x, Unknown | None)}


def read(path: npz.Target, cls: type) -> Saved:
    return npz.read(path, defaults_of(cls), restored)


def restored(header: Header, arrays: Arrays) -> Saved:
    """Rebuild a fit and its edits from a header and arrays that have been checked."""
    parameters, snapshot = header["parameters"], Snapshot(None, None, {})
    if "settings" in header:
        arrays, behind = split_off_fitted(arrays)
        shown = _restored_fit(header, arrays)
        rest = {name: arrays.get(f"edits.{field}") for name, field in FIELDS.items()}
        rest["n_components_"] = header["edits"] and header["edits"]["n_components"]
        rest = {name: x for name, x in rest.items() if x is not None}
        fitted = header["fitted"] and _restored_fit(header["fitted"], behind)
        is_edited = fitted or isinstance(shown.count, Unknown)
        snapshot = Snapshot(fitted, shown, rest) if is_edited else Snapshot(shown, None, rest)
        parameters |= {"whiten": shown.settings.whiten, "whiten_ridge": shown.settings.whiten_ridge}
    if isinstance(parameters.get("sample_axes"), list):
        parameters["sample_axes"] = tuple(parameters["sample_axes"])
    if "feature_weight" in parameters:
        parameters["feature_weight"] = to_feature_weight(parameters["feature_weight"])
    return Saved(snapshot, parameters, header["output"])


def _restored_fit(header: Header, arrays: Arrays) -> Fit:
    def held(group: str) -> dict[str, Any]:
        return {field: arrays.get(name) for field, name in _entries(group)}

    settings = Parameters(**with_tuples(header["settings"]))
    model, moments = header["model"], header["moments"]
    if model:
        unknown = unknown_fields(*model.pop("unknown"))
        model = Model(**model | held("model") | unknown, ridge=settings.whiten_ridge)
    last_read = (of_moments := held("moments")).pop("last_read")
    if moments:
        moments = Moments(WeightSums(**moments["mass"]), moments["result_bits"], **of_moments)
        # Moments are in the widest float of their device, which is now the host.
        moments = moments.map(widen)
    weighted = header["weighted"]
    # Before version 3, weights show only in an effective n that differs from the count.
    if weighted is None:
        counts = (
            (moments.weight_sums.total, moments.weight_sums.rows)
            if moments
            else (to_host(model.effective_rows).max(), model.n_samples)
        )
        weighted = bool(abs(counts[0] / counts[1] - 1) > 1e-6)
    parts = []
    for index, part in enumerate(header["parts"]):
        stacked = {field: x[index] for field, x in held("parts").items() if x is not None}
        own = moments._replace(weight_sums=WeightSums(**part["mass"]), **stacked)
        own, mesh = own.map(widen), part["mesh"] and tuple(part["mesh"])
        parts.append(Part(own, part["name"], mesh, part["decay"], part["holders"]))
    return Fit(
        settings,
        to_features(header, arrays),
        moments,
        [model] if model else [],
        weighted=weighted,
        last_read=last_read,
        parts=tuple(parts),
    )


def _model_header(model: Model) -> Header:
    unknown = [name for name in Model._fields if isinstance(getattr(model, name), Unknown)]
    scalars = _fields(model, MODEL.keys() - {"unknown"})
    return {key: None if key in unknown else scalars[key] for key in sorted(scalars)} | {
        "unknown": unknown
    }


def _fields(holder: object, names: Iterable[str]) -> Header:
    return {name: getattr(holder, name) for name in names}


def _entries(group: str) -> list[tuple[str, str]]:
    """List the field and the entry's full name, for each array of a group."""
    return [
        (FIELD_OF_ENTRY.get(name, name.removeprefix(f"{group}.")), name)
        for name in ARRAYS
        if name.startswith(f"{group}.")
    ]


# This key holds an empty array on the model's device, since the others may be on the
# host.
PLACE = "device"


def state_of(cls: type, saved: Saved) -> dict[str, Any]:
    """Return the flat dict of `PCA.state_dict`."""
    header, arrays = described(saved)
    on_host = {name: to_host(x) for name, x in arrays.items()}
    state: dict[str, Any] = {HEADER: checked_text(header, on_host, defaults_of(cls))}
    if not arrays:
        return state
    backend = saved.snapshot.shown.backend
    for name, array in on_host.items():
        if array.dtype == np.float32 or backend.has_float64:
            dtype = backend.xp.float32 if array.dtype == np.float32 else backend.widest_float
            own = move(stop_gradient(arrays[name]), backend, dtype)
            state[name] = backend.xp.astype(own, dtype, copy=True)
        else:  # The device has no float64, so this array stays on the host.
            torch = backend.library == "torch"
            state[name] = (
                sys.modules["torch"].tensor(array, device="cpu") if torch else array.copy()
            )
    return state | {PLACE: backend.full((0,), 0.0, backend.xp.float32)}


def from_state(cls: type, state: Any) -> Saved:
    """Check a state dict as a file is checked, and restore it on its device."""
    if not (isinstance(state, Mapping) and isinstance(state.get(HEADER), str)):
        raise ValueError(
            f"load_state_dict takes what PCA.state_dict gave, which has the key "
            f"{HEADER!r}. For a torch module's, use anypca.nn.Projection."
        )
    label = "The state dict"
    with as_corrupt(label):
        header = json.loads(state[HEADER])
        version = header["version"]
    require_readable(label, version)
    with as_corrupt(label):
        if others := [name for name, x in state.items() if name != HEADER and not is_array(x)]:
            raise ValueError(f"{others[0]} is no array")
        arrays = {
            name: np.array(to_host(state[name])) for name in sorted(state.keys() - {HEADER, PLACE})
        }
        shapes_and_dtypes = {name: (x.shape, x.dtype) for name, x in arrays.items()}
        header = checked_header(header, shapes_and_dtypes, defaults_of(cls))
        check_values(arrays)
        saved = restored(header, arrays)
        if not arrays:
            return saved
        target = backend_of(state[PLACE])
    return saved._replace(snapshot=transfer_all(saved.snapshot, target, solving=False))
