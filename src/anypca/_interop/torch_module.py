"""A fitted model as a torch layer. This module is imported on use."""

from __future__ import annotations

from typing import Any

import torch

from .._model.model import Model


class Projection(torch.nn.Module):  # type: ignore[misc]
    """Maps (..., d) to scores (..., k), as `PCA.transform` does, but lets NaN pass."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        for name in ("mean", "mean_low", "scale", "components", "deviations"):
            self.register_buffer(name, getattr(model, name).detach().clone())
        self.register_buffer(
            "whiten", torch.tensor(model.whiten, device=self.mean.device)
        )

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        state.setdefault(prefix + "whiten", self.whiten)  # release 0.1.0 saved none
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 1:  # one row, as vmap passes it
            return self.forward(x[None])[..., 0, :]
        if x.shape[-1] != self.mean.shape[-1]:  # a width of 1 would broadcast
            raise ValueError(
                f"x has {x.shape[-1]} features, not {self.mean.shape[-1]}."
            )
        centred = x - self.mean[..., None, :] - self.mean_low[..., None, :]
        scores = (
            centred / self.scale[..., None, :] @ self.components.mT.to(centred.dtype)
        )
        divisors = torch.where(self.deviations > 0, self.deviations, torch.inf)
        return scores / torch.where(self.whiten, divisors, 1.0)[..., None, :]

    def extra_repr(self) -> str:
        k, d = self.components.shape[-2:]
        return f"in_features={d}, out_features={k}, whiten={bool(self.whiten)}"
