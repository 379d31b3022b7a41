"""A fit as the state of an `anypca.nn.Projection`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._model.fit import Fit
from .._model.unknown import Unknown, known


def state_of(fit: Fit) -> dict[str, Any]:
    """The fit must be in torch."""
    import torch

    model, features = fit.whole_model, fit.features
    kept = np.zeros(features.width, bool)
    stack, kept[features.kept] = model.mean.ndim - 1, True
    samples = (*range(stack), *(features.sample_axes or (stack,)))
    count = len(samples) + len(features.shape)
    deviations = model.deviations
    if isinstance(deviations, Unknown) and not model.whiten:  # They go unused.
        deviations = torch.ones_like(model.components[..., 0])
    facts = {
        "whiten": bool(model.whiten),
        "zca": model.whiten == "zca",
        "kept": kept,
        "feature_shape": features.shape,
        "feature_axes": [axis - count for axis in range(count) if axis not in samples],
    }
    return {
        "mean": features.expanded(model.mean, 0.0),
        "mean_low": features.expanded(model.mean_low, 0.0),
        "scale": features.expanded(model.scale, 1.0),
        "components": model.components,
        "deviations": known(deviations),
        "ridge": fit.backend.full((), model.ridge, model.mean.dtype),
    } | {key: torch.tensor(x, device=fit.backend.device) for key, x in facts.items()}
