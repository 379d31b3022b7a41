"""A fit as the state of an `anypca.nn.Projection`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._model.fit import Fit


def state_of(fit: Fit) -> dict[str, Any]:
    """The fit must be in torch."""
    import torch

    model, layout = fit.whole_model, fit.layout
    samples, kept = layout.sample_axes or (0,), np.zeros(layout.width, bool)
    count, kept[layout.kept] = len(samples) + len(layout.shape), True
    facts = {
        "whiten": bool(model.whiten),
        "zca": model.whiten == "zca",
        "kept": kept,
        "feature_shape": layout.shape,
        "feature_axes": [axis - count for axis in range(count) if axis not in samples],
    }
    return {
        "mean": layout.expanded(model.mean, 0.0),
        "mean_low": layout.expanded(model.mean_low, 0.0),
        "scale": layout.expanded(model.scale, 1.0),
        "components": model.components,
        "deviations": model.deviations,
        "ridge": fit.backend.full((), model.ridge, model.mean.dtype),
    } | {key: torch.tensor(x, device=fit.backend.device) for key, x in facts.items()}
