"""A fitted model as a torch layer. Importing this module imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ._model.layer import feature_axes, has_discarded
from ._model.state import State
from ._platform.backend import torch_is_before
from ._platform.context import outside_inference_mode
from ._platform.dtypes import complex_error
from ._platform.releases import not_installed

try:
    import torch
    import torch.fx
except ModuleNotFoundError as error:
    raise not_installed("torch") from error

from ._model.edits import projecting_model
from ._model.fit import Fit
from ._model.unknown import Unknown, known
from ._platform.arrays import common_float, require_together
from ._solve import projection
from ._solve.checks import checked_size, checked_whiten
from ._solve.settings import Whiten

__all__ = ["Projection"]

_IS_OLD = torch_is_before("2.6")
# An old compiler cannot read `State.for_compiler`, but runs a method with this mark at once.
torch.compiler.assume_constant_result(State.solve_before_tracing)


class _Axes(NamedTuple):
    mean: torch.Tensor
    mean_low: torch.Tensor
    scale: torch.Tensor
    components: torch.Tensor
    deviations: torch.Tensor
    discarded: torch.Tensor


class _Layout(NamedTuple):
    stack: int  # This many leading axes are a stack.
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # The features' axes are counted from the end.
    whiten: Whiten
    ridge: float
    has_sample_axes: bool


_ARRAYS = _Axes._fields
_OPTIONS = ("whiten", "ridge", "zca", "kept", "feature_shape", "feature_axes", "sample_axes")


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
        state = dict(state)
        _add_discarded(state, "")
        if (whiten := state.get("whiten")) is not None:  # Before 0.5.0, any layout was taken.
            state.setdefault("sample_axes", torch.ones_like(whiten))
        if missing := [key for key in _ARRAYS + _OPTIONS if key not in state]:
            raise ValueError(
                f"The state lacks {', '.join(missing)}. Pass the state_dict of a "
                "Projection, with no prefix on its keys. Load one from anypca 0.1.0 "
                "into the as_torch_module() of a PCA with the same parameters."
            )
        with outside_inference_mode():
            for key in _ARRAYS + _OPTIONS:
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
        self._layout = _Layout(
            self.mean.ndim - 1,
            tuple(self.feature_shape.long().tolist()),
            tuple(self.feature_axes.long().tolist()),
            "zca" if bool(self.zca) else bool(self.whiten),
            float(self.ridge),
            bool(self.sample_axes),
        )
        self._skips = not bool(self.kept.all())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _add_discarded(state, prefix)
        # Release 0.1.0 wrote no options.
        if not any(prefix + key in state for key in _OPTIONS):
            state.update({prefix + key: getattr(self, key) for key in _OPTIONS})
        state.setdefault(prefix + "sample_axes", self.sample_axes)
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
        return self._map(x, inverse=False)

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
        return self._map(y, inverse=True)

    def _map(self, x: torch.Tensor, *, inverse: bool) -> torch.Tensor:
        buffers = [getattr(self, key) for key in _ARRAYS]
        kept = self.kept != 0 if self._skips else None
        return _mapped(tuple(self._layout), buffers, kept, x, inverse)

    def extra_repr(self) -> str:
        """Describe the module, for torch's ``repr``.

        Returns
        -------
        str
            Its numbers of features and components, and its whitening.
        """
        k, d = self.components.shape[-2:]
        return f"in_features={d}, n_components={k}, whiten={self._layout.whiten!r}"


def _add_discarded(state: dict[str, Any], prefix: str) -> None:
    """Upgrade a state from before 0.4.0. If its last component is null, none was discarded."""
    if (deviations := state.get(prefix + "deviations")) is not None:
        state.setdefault(prefix + "discarded", deviations[..., -1:].sum(-1))


def _mapped(
    layout: tuple[Any, ...], buffers: list[Any], kept: Any, x: torch.Tensor, inverse: bool
) -> torch.Tensor:
    """Project or rebuild, with the features in their own axes. Skipped ones come back as NaN."""
    if x.is_complex():
        raise complex_error("x")
    stack, shape, axes, whiten, ridge, has_sample_axes = layout
    dtype, last = torch.promote_types(x.dtype, buffers[0].dtype), tuple(range(-len(axes), 0))
    model = _Axes(*[each.to(dtype) for each in buffers])
    x = x if x.is_floating_point() and not inverse else x.to(dtype)
    if inverse and whiten != "zca":
        x = _checked(x, (-1,), model.components.shape[-2:-1])
    else:
        x = _checked(x, axes, shape).movedim(axes, last).flatten(last[0])
        x = x if kept is None else torch.where(kept, x, 0.0)

    leading = tuple(model.mean.shape[:-1])
    if stack and (
        tuple(x.shape[:stack]) != leading or not (has_sample_axes or x.ndim == stack + 2)
    ):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, and this stack of models needs leading axes {leading} "
            "before the rows and columns. anypca.functional's F.transform broadcasts a stack."
        )

    # A stack needs each matrix's sample axes as one.
    function: Any = projection.rebuild if inverse else projection.project
    y = function(model, model.scale, x.flatten(stack, -2) if stack else x, whiten, ridge)
    y = y.unflatten(stack, x.shape[stack:-1]) if stack else y
    if not inverse and whiten != "zca":
        return y
    y = y if kept is None else torch.where(kept, y, torch.nan)
    return y.unflatten(-1, shape).movedim(last, axes)


def _checked(x: torch.Tensor, axes: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor:
    found = tuple(x.shape[axis] for axis in axes if -axis <= x.ndim)
    if found != tuple(shape):  # A length of 1 would silently broadcast.
        raise ValueError(f"x has features of shape {found}, not {tuple(shape)}.")
    return x


# torch.fx has no shapes or types while it traces, so it keeps this as a call.
torch.fx.wrap("_mapped")


def _state_of(fit: Fit) -> dict[str, Any]:
    """Return the buffers of a `Projection`, for a fit that is in torch."""
    model, features = fit.whole_model, fit.features
    kept = np.zeros(features.width, bool)
    kept[features.kept] = True
    deviations = model.deviations
    # Without whitening, any values will do.
    if isinstance(deviations, Unknown) and not model.whiten:
        deviations = torch.ones_like(model.components[..., 0])
    options = {
        "whiten": bool(model.whiten),
        "zca": model.whiten == "zca",
        "kept": kept,
        "feature_shape": features.shape,
        "feature_axes": feature_axes(features, model.mean.ndim - 1),
        "sample_axes": features.sample_axes is not None,
    }
    return {
        "mean": features.expanded(model.mean, 0.0),
        "mean_low": features.expanded(model.mean_low, 0.0),
        "scale": features.expanded(model.scale, 1.0),
        "components": model.components,
        "deviations": known(deviations),
        "discarded": has_discarded(model),
        "ridge": fit.backend.full((), model.ridge, model.mean.dtype),
    } | {key: torch.tensor(x, device=fit.backend.device) for key, x in options.items()}


def _transform_in_graph(pca: Any, X: torch.Tensor) -> torch.Tensor:
    """Do `PCA.transform` under `torch.compile`. The model's arrays are inputs of the graph."""
    state = pca._state
    if _IS_OLD:
        state.solve_before_tracing()
    model: Any = state.graph_inputs if _IS_OLD else state.for_compiler
    require_together(X, model.mean)
    kept, width = model.kept, model.components.shape[-1]

    def expanded(x: Any, fill: float) -> Any:
        if kept is None:
            return x
        return x.new_full((*x.shape[:-1], width), fill).index_copy(-1, kept, x)

    edits = {"mean_": model.edited_mean, "explained_variance_": model.edited_variances}
    model = projecting_model(model, edits, lambda x: x if kept is None else x[..., kept])
    whiten = checked_whiten(getattr(pca, "whiten", False))
    ridge = checked_size("whiten_ridge", getattr(pca, "whiten_ridge", 0.0))
    if whiten and not model.has_deviations:
        Unknown("deviations").raise_not_fitted()
    buffers = [expanded(model.mean, 0.0), expanded(model.mean_low, 0.0), expanded(model.scale, 1.0)]
    buffers += [model.components, model.deviations, model.discarded]
    layout = (model.mean.ndim - 1, model.shape, model.axes, whiten, ridge, model.has_sample_axes)
    mask = None if kept is None else expanded(torch.ones_like(kept), 0) != 0
    dtype = common_float(X, model.mean)
    return _mapped(layout, [x.to(dtype) for x in buffers], mask, X, False)
