"""A fitted model as a torch layer. Importing this module imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.fx

from ._model.fit import Fit
from ._model.unknown import Unknown, known
from ._solve import projection
from ._solve.settings import Whiten

__all__ = ["Projection"]


class _Axes(NamedTuple):
    mean: torch.Tensor
    mean_low: torch.Tensor
    scale: torch.Tensor
    components: torch.Tensor
    deviations: torch.Tensor


_FIRST_KEYS = _Axes._fields
_LATER_KEYS = ("whiten", "ridge", "zca", "kept", "feature_shape", "feature_axes")


class Projection(torch.nn.Module):  # type: ignore[misc]
    """A fitted PCA as a torch module, which has buffers and no parameters.

    Get one from `PCA.as_torch_module`, or from a saved state with `from_state_dict`.
    Like any layer it follows autocast, and does not check for NaN.

    Parameters
    ----------
    state : dict of tensors
        The ``state_dict()`` of another Projection.

    Examples
    --------
    >>> from anypca import PCA
    >>> layer = PCA(2).fit(torch.randn(50, 8)).as_torch_module()
    >>> layer(torch.randn(5, 8)).shape
    torch.Size([5, 2])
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
        """Rebuild a module from its state, without a fit.

        Parameters
        ----------
        state_dict : dict of tensors
            The module's ``state_dict()``, with no prefix on its keys.

        Returns
        -------
        Projection
            The module, on the device of those tensors.
        """
        return cls(state_dict)

    def _read_structure(self) -> None:
        """Copy the options out of their buffers, to plain values that can be traced."""
        self._zca, self._skips = bool(self.zca), not bool(self.kept.all())
        self._whiten: Whiten = "zca" if self._zca else bool(self.whiten)
        self._ridge = float(self.ridge)
        self._shape = tuple(self.feature_shape.long().tolist())
        # These are counted from the end.
        self._axes = tuple(self.feature_axes.long().tolist())
        self._last = tuple(range(-len(self._axes), 0))
        self._stack_axes = self.mean.ndim - 1

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Release 0.1.0 wrote only the first keys.
        if not any(prefix + key in state for key in _LATER_KEYS):
            state.update({prefix + key: getattr(self, key) for key in _LATER_KEYS})
        super()._load_from_state_dict(state, prefix, *rest)
        self._read_structure()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Project rows on the components, as `PCA.transform` does.

        Parameters
        ----------
        x : tensor of shape (..., d)
            Rows, in the layout of the fit.

        Returns
        -------
        tensor of shape (..., k)
            The scores. With ZCA, the result has the shape of x.
        """
        scores = self._by_matrix(self._flat(x), inverse=False)
        return self._laid_out(scores) if self._zca else scores

    def inverse(self, y: torch.Tensor) -> torch.Tensor:
        """Rebuild rows from their scores, as `PCA.inverse_transform` does.

        Parameters
        ----------
        y : tensor of shape (..., k)
            Scores, as `forward` returns them.

        Returns
        -------
        tensor of shape (..., d)
            Rows, in the layout of the fit.
        """
        scores = self._flat(y) if self._zca else _checked(y, (-1,), self.components.shape[-2:-1])
        return self._laid_out(self._by_matrix(scores, inverse=True))

    def _by_matrix(self, x: torch.Tensor, *, inverse: bool) -> torch.Tensor:
        """Project or rebuild, with each matrix's sample axes as one, as a stack needs."""
        stack, buffers = self._stack_axes, [getattr(self, key) for key in _FIRST_KEYS]
        rows = x.flatten(stack, -2) if stack else x
        result = _mapped(buffers, rows, self._whiten, self._ridge, inverse)
        return result.unflatten(stack, x.shape[stack:-1]) if stack else result

    def _flat(self, x: torch.Tensor) -> torch.Tensor:
        x = _checked(x, self._axes, self._shape).movedim(self._axes, self._last)
        x = x.flatten(self._last[0])
        return torch.where(self.kept != 0, x, 0.0) if self._skips else x

    def _laid_out(self, rows: torch.Tensor) -> torch.Tensor:
        rows = torch.where(self.kept != 0, rows, torch.nan) if self._skips else rows
        return rows.unflatten(-1, self._shape).movedim(self._last, self._axes)

    def extra_repr(self) -> str:
        """Describe the module, for torch's ``repr``.

        Returns
        -------
        str
            Its numbers of features and components, and its whitening.
        """
        k, d = self.components.shape[-2:]
        return f"in_features={d}, n_components={k}, whiten={self._whiten!r}"


def _mapped(
    buffers: list[torch.Tensor], x: torch.Tensor, whiten: Whiten, ridge: float, inverse: bool
) -> torch.Tensor:
    dtype = torch.promote_types(x.dtype, buffers[0].dtype)
    axes = _Axes(*[each.to(dtype) for each in buffers])
    function = projection.rebuild if inverse else projection.project
    return function(axes, axes.scale, x.to(dtype), whiten, ridge).to(dtype)  # type: ignore[attr-defined]


def _checked(x: torch.Tensor, axes: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor:
    found = tuple(x.shape[axis] for axis in axes if -axis <= x.ndim)
    if found != tuple(shape):  # A length of 1 would silently broadcast.
        raise ValueError(f"x has features of shape {found}, not {tuple(shape)}.")
    return x


# torch.fx has no shapes or types while it traces, so it keeps these two as calls.
torch.fx.wrap("_checked")
torch.fx.wrap("_mapped")


def _state_of(fit: Fit) -> dict[str, Any]:
    """Return the buffers of a `Projection`, for a fit that is in torch."""
    model, features = fit.whole_model, fit.features
    kept = np.zeros(features.width, bool)
    stack, kept[features.kept] = model.mean.ndim - 1, True
    samples = (*range(stack), *(features.sample_axes or (stack,)))
    count = len(samples) + len(features.shape)
    deviations = model.deviations
    # Without whitening, any values will do.
    if isinstance(deviations, Unknown) and not model.whiten:
        deviations = torch.ones_like(model.components[..., 0])
    options = {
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
    } | {key: torch.tensor(x, device=fit.backend.device) for key, x in options.items()}
