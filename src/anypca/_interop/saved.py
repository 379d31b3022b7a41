"""Between the classes and the schema, field by field, so that each can change alone."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from .._model.fit import Fit
from .._model.model import Model
from .._platform.backend import NUMPY, cast
from .._platform.host import to_host
from .._solve.lasting import on_host
from .._solve.moments import Moments
from .._solve.settings import Settings
from .._solve.weights import Mass
from . import npz
from .schema import Header
from .sklearn import defaults_of


class Saved(NamedTuple):
    fit: Fit
    parameters: dict[str, Any]
    output: str | None


def write(path: str | os.PathLike[str], cls: type, saved: Saved) -> None:
    fit, parameters, output = saved
    if not isinstance(parameters.get("random_state"), int | None):
        parameters = {**parameters, "random_state": fit.settings.seed}
    model, of_model = _from_model(fit.solved[0]) if fit.solved else (None, {})
    moments, of_moments = _from_moments(fit.moments) if fit.moments else (None, {})
    header = {
        "parameters": parameters,
        "output": output,
        "settings": _from_settings(fit.settings),
        "names": fit.names,
        "model": model,
        "moments": moments,
    }
    held = of_model | of_moments
    arrays = {name: to_host(x) for name, x in held.items() if x is not None}
    npz.write(path, header, arrays, defaults_of(cls))


def read(path: str | os.PathLike[str], cls: type) -> Saved:
    header, arrays = npz.read(path, defaults_of(cls))
    if header["version"] == 1:
        header = _from_version_1(header)
    fit = Fit(
        settings=_to_settings(header["settings"]),
        names=header["names"] and tuple(header["names"]),
        moments=header["moments"] and _to_moments(header["moments"], arrays),
        solved=[_to_model(header["model"], arrays)] if header["model"] else [],
    )
    return Saved(fit, header["parameters"], header["output"])


def _from_version_1(header: Header) -> Header:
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
        seed=facts["seed"],
    )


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
        "model.seen": model.seen,
    }


def _to_model(facts: Header, arrays: dict[str, Any]) -> Model:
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
        seen=arrays.get("model.seen"),
        n_samples=facts["n_samples"],
        solver=facts["solver"],
        whiten=facts["whiten"],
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
