"""Keeping the leading components of a model."""

from __future__ import annotations

from typing import Any

from .._platform.backend import backend_of, cast, namespace
from .._platform.buffers import compact
from .._solve.arithmetic import safe_divide
from .._solve.eigensolvers.tail import Tail
from .._solve.model import PER_COMPONENT, Model, noise_fields
from .unknown import DISCARDED, Unknown, unknown_fields


def truncated(model: Model, count: int) -> Model:
    """Keep the first components, and add the others to the tail and the noise."""
    dtype, (k, d) = model.mean.dtype, model.components.shape[-2:]
    if count == k:
        return model
    fields: dict[str, Any] = {"components": compact(model.components[..., :count, :], dtype)}
    for name in PER_COMPONENT:
        if not isinstance(own := getattr(model, name), Unknown):
            fields[name] = compact(own[..., :count], dtype)
    if isinstance(model.tail_counts, Unknown):
        if model.discarded is not None and not isinstance(model.deviations, Unknown):
            dropped = namespace(model.mean).max(model.deviations[..., count:], axis=-1)
            fields["fitted_noise"] = compact(model.discarded + dropped, dtype)
        else:
            fields["fitted_noise"] = None
        fields |= unknown_fields(*DISCARDED)
        return model._replace(**fields)

    wide = model.astype(backend_of(model.mean).widest_float)
    unit = wide.deviations[..., None, :1]
    noise = safe_divide(wide.noise_deviation[..., None, None], unit) ** 2
    earlier = safe_divide(wide.tail_deviations[..., None], unit) ** 2
    dropped = safe_divide(wide.deviations[..., count:, None], unit) ** 2
    tail = Tail.of(dropped, Tail(earlier, wide.tail_counts[..., None], noise * (d - k)))

    fields |= {name: cast(x, dtype) for name, x in noise_fields(tail, unit, (count, d)).items()}
    if wide.noise_shares is not None:
        left = wide.noise_shares[..., None, :] * noise * (d - k)
        left = left + dropped.mT @ wide.components[..., count:, :] ** 2
        fields["noise_shares"] = compact(safe_divide(left, tail.total)[..., 0, :], dtype)
    return model._replace(**fields)
