"""A fitted model as a torch layer. Importing this module imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.fx

__all__ = ["Projection"]

_FIRST_KEYS = ("mean", "mean_low", "scale", "components", "deviations")
_LATER_KEYS = ("whiten", "ridge", "zca", "kept", "feature_shape", "feature_axes")


class Projection(torch.nn.Module):  # type: ignore[misc]
    """`PCA.transform` as a module with buffers only. It lets NaN pass.

    Get one from `PCA.as_torch_module`, or from its state with `from_state_dict`.
    """

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        if missing := [key for key in _FIRST_KEYS + _LATER_KEYS if key not in state]:
            raise ValueError(
                f"The state lacks {', '.join(missing)}. Pass the state_dict of a "
                "Projection, with no prefix on its keys. Load one from anypca 0.1.0 "
                "into the as_torch_module() of a PCA with the same parameters."
            )
        for key in _FIRST_KEYS + _LATER_KEYS:
            self.register_buffer(key, state[key].detach().clone())
        self._read_structure()

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, torch.Tensor]) -> Self:
        """The module that had this state, on the state's device. It takes no fit."""
        return cls(state_dict)

    def _read_structure(self) -> None:
        """What decides the operations, as plain values that compilers can branch on."""
        self._zca, self._skips = bool(self.zca), not bool(self.kept.all())
        self._shape = tuple(self.feature_shape.long().tolist())
        self._axes = tuple(self.feature_axes.long().tolist())  # counted from the end
        self._last = tuple(range(-len(self._axes), 0))
        self._stack_axes = self.mean.ndim - 1

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        if not any(prefix + key in state for key in _LATER_KEYS):  # from release 0.1.0
            state.update({prefix + key: getattr(self, key) for key in _LATER_KEYS})
        super()._load_from_state_dict(state, prefix, *rest)
        self._read_structure()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self._by_matrix(self._scores, self._flat(x))
        return self._laid_out(scores) if self._zca else scores

    def inverse(self, y: torch.Tensor) -> torch.Tensor:
        """`PCA.inverse_transform`."""
        return self._laid_out(
            self._by_matrix(self._rows, self._flat(y) if self._zca else y)
        )

    def _scores(self, rows: torch.Tensor) -> torch.Tensor:
        centred = rows - self._row(self.mean) - self._row(self.mean_low)
        scaled = centred / self._row(self.scale)
        scores = _product(scaled, self.components.mT) / self._divisors(torch.inf)
        return _product(scores, self.components) if self._zca else scores

    def _rows(self, scores: torch.Tensor) -> torch.Tensor:
        scores = _product(scores, self.components.mT) if self._zca else scores
        scores = _checked(scores, (-1,), self.components.shape[-2:-1])
        scaled = _product(scores * self._divisors(0.0), self.components)
        centred = scaled * self._row(self.scale)
        return centred + self._row(self.mean_low) + self._row(self.mean)

    def _by_matrix(
        self, function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
    ) -> torch.Tensor:
        """A stack of models needs each matrix's sample axes as one."""
        if not (stack := self._stack_axes):
            return function(x)
        return function(x.flatten(stack, -2)).unflatten(stack, x.shape[stack:-1])

    def _row(self, per_column: torch.Tensor) -> torch.Tensor:
        return per_column.unsqueeze(-2) if self._stack_axes else per_column

    def _divisors(self, for_nulls: float) -> torch.Tensor:
        sizes = torch.hypot(
            self.deviations, self.ridge.sqrt() * self.deviations[..., :1]
        )
        sizes = torch.where(sizes > 0, sizes, for_nulls)
        return self._row(torch.where(self.whiten != 0, sizes, 1.0))

    def _flat(self, x: torch.Tensor) -> torch.Tensor:
        x = _checked(x, self._axes, self._shape).movedim(self._axes, self._last)
        x = x.flatten(self._last[0])
        return torch.where(self.kept != 0, x, 0.0) if self._skips else x

    def _laid_out(self, rows: torch.Tensor) -> torch.Tensor:
        rows = torch.where(self.kept != 0, rows, torch.nan) if self._skips else rows
        return rows.unflatten(-1, self._shape).movedim(self._last, self._axes)

    def extra_repr(self) -> str:
        k, d = self.components.shape[-2:]
        whiten = "'zca'" if self._zca else bool(self.whiten)
        return f"in_features={d}, n_components={k}, whiten={whiten}"


def _product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return torch.matmul(rows, _like(matrix, rows))


def _like(matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return matrix.to(rows.dtype)


def _checked(
    x: torch.Tensor, axes: tuple[int, ...], shape: tuple[int, ...]
) -> torch.Tensor:
    found = tuple(x.shape[axis] for axis in axes if -axis <= x.ndim)
    if found != tuple(shape):  # a length of 1 would broadcast
        raise ValueError(f"x has features of shape {found}, not {tuple(shape)}.")
    return x


# torch.fx has no shapes or types while it traces, so it keeps these two as calls.
torch.fx.wrap("_checked")
torch.fx.wrap("_like")
