"""A fitted model as a torch layer. This module is imported on use."""

from __future__ import annotations

import array_api_compat.torch as xp
import torch

from .._model.model import Model, project


class Projection(torch.nn.Module):  # type: ignore[misc]
    """Maps (..., d) to scores (..., k), as `PCA.transform` does, but lets NaN pass."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.scaled, self.whiten = model.scaled, model.whiten
        for name in ("mean", "mean_low", "scale", "components", "deviations"):
            self.register_buffer(name, getattr(model, name).detach().clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 1:  # one row, as vmap passes it
            return self.forward(x[None])[..., 0, :]
        if x.shape[-1] != self.mean.shape[-1]:  # a width of 1 would broadcast
            raise ValueError(
                f"x has {x.shape[-1]} features, not {self.mean.shape[-1]}."
            )
        shifted = x - self.mean[..., None, :]
        return project(
            xp,
            shifted,
            self.mean_low.to(shifted.dtype),
            self.components.to(shifted.dtype),
            self.scale if self.scaled else None,
            self.deviations if self.whiten else None,
        )

    def extra_repr(self) -> str:
        k, d = self.components.shape[-2:]
        return f"in_features={d}, out_features={k}, whiten={self.whiten}"
