"""Moving a fit to another library, device or type."""

from __future__ import annotations

from typing import Any

from .._model.fit import Fit
from .._model.model import Model, round_mean
from .._model.parameters import refuse
from .._platform.ambient import plain_arithmetic
from .._platform.backend import Backend, cast
from .._platform.host import move
from .._platform.standard import DType
from .._platform.tracing import fails
from .._solve.arithmetic import power_of_two
from .._solve.moments import Moments

FLOAT32_RANGE = 2.0**124


def transfer(fit: Fit, target: Backend, dtype: Any = None) -> Fit:
    source = fit.backend
    solved = [fit.model] if fit.ready else []
    bits = _bits(dtype, target) or (fit.bits if target.has_float64 else 32)
    with plain_arithmetic(source, lasting=True), plain_arithmetic(target, lasting=True):
        solved = [_model_on(model, source, target, bits) for model in solved]
        moments = fit.moments and _moments_on(fit.moments, source, target, bits)
    return Fit(fit.settings, fit.names, moments, solved)


def _bits(dtype: Any, target: Backend) -> int | None:
    if dtype is None:
        return None
    if "float32" in str(
        dtype
    ):  # each library has its own objects, but all use the name
        return 32
    if not ("float64" in str(dtype) and target.has_float64):
        floats = "float32 or float64" if target.has_float64 else "float32"
        refuse(f"For {target}, dtype", dtype, floats)
    return 64


def _model_on(model: Model, source: Backend, target: Backend, bits: int) -> Model:
    dtype: DType = target.xp.float32 if bits == 32 else target.wide
    if bits == 32:
        mean, low = round_mean(model.mean, model.mean_low, source.xp.float32)
        model = model._replace(mean=mean, mean_low=low)
        _require_float32_range(source, model)
    return model.map(lambda array: move(array, target, dtype))


def _require_float32_range(backend: Backend, model: Model) -> None:
    xp = backend.xp
    spreads = xp.concat([model.scale, model.deviations], axis=-1)
    narrow = cast(spreads, xp.float32)
    held = xp.isfinite(narrow) & ((narrow >= 2.0**-126) | (spreads == 0))
    if fails(xp.concat([held, xp.isfinite(model.mean)], axis=-1)):
        raise ValueError(
            "The model's units are beyond the range of float32. Keep it in float64, or "
            "rescale the data and fit again."
        )


def _moments_on(
    moments: Moments, source: Backend, target: Backend, bits: int
) -> Moments:
    if source.has_float64 and not target.has_float64:
        unit = power_of_two(moments.sizes())
        moments = moments.in_units(
            source.xp.clip(unit, min=1 / FLOAT32_RANGE, max=FLOAT32_RANGE)
        )
        mean, low = round_mean(moments.mean, moments.mean_low, source.xp.float32)
        moments = moments._replace(
            mean=mean, mean_low=low, coarse_squares=moments.squares
        )
    moved = moments.map(lambda array: move(array, target, target.wide))
    return moved._replace(result_bits=bits)
