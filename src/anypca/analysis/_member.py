"""One matrix's model, out of a stack of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from .._model.entry import entry_point
from .._model.fit import Fit
from .._model.state import Snapshot
from .._pca import PCA
from .._platform.backend import is_array
from .._platform.context import outside_inference_mode, own_copy
from .._platform.host import to_host
from .._platform.tracing import known_false, python_float
from .._solve.checks import is_count, raise_bad_parameter
from ._tables import any_fit

Fitted = TypeVar("Fitted", bound=PCA)


@entry_point
def member(pca: Fitted, index: int | tuple[int, ...]) -> Fitted:
    """Take the model of one matrix of a stack, as an ordinary model to summarise, plot or test.

    Parameters
    ----------
    pca : PCA
        A model that was fitted with ``batched=True``. Its edits, such as aligned signs, are kept.
    index : int or tuple of int
        The matrix's position on each axis of the stack. A negative one counts from the end.

    Returns
    -------
    PCA
        A copy with ``batched=False``, which takes rows with no axes of the stack. After a weighted
        fit, its `n_samples_` is the most rows of positive weight in any matrix. If any matrix had
        values to impute, it counts as imputed.

    Examples
    --------
    >>> stack = PCA(1, batched=True).fit([[[0, 0], [3, 4]], [[0, 0], [1, 0]]])
    >>> member(stack, 0).components_
    array([[0.6, 0.8]])
    """
    if not (stack := tuple(any_fit(pca, "member").whole_model.mean.shape[:-1])):
        raise ValueError("member takes a stack from batched=True, and this is one model already.")
    pca._whole_state.require_true_loadings("member")
    given = index if isinstance(index, tuple) else (index,)
    places = [to_host(i)[()] if is_array(i) else i for i in given]
    is_inside = (is_count(i, least=-n) and i < n for i, n in zip(places, stack, strict=True))
    if len(places) != len(stack) or not all(is_inside):
        raise_bad_parameter("index", index, f"an int inside each axis of the stack's shape {stack}")

    def own(array: Any) -> Any:
        return own_copy(array[(*map(int, places), ...)]) if hasattr(array, "shape") else array

    def without_stack(axes: Any) -> Any:
        return axes and tuple(x - len(stack) if is_count(x) else x for x in axes)

    def alone(fit: Fit) -> Fit:
        settings, features = fit.settings, fit.features
        settings = replace(settings, batched=False, sample_axes=without_stack(settings.sample_axes))
        grid = features.grid and features.grid.without_stack(len(stack))
        features = replace(features, grid=grid, sample_axes=without_stack(features.sample_axes))
        model = fit.whole_model.map(own)
        rows = None if fit.weighted else model.effective_rows
        # The stack counts the rows of the matrix that skipped the fewest.
        if is_array(rows) and known_false(rows == float(model.n_samples)):
            model = model._replace(n_samples=round(python_float(rows)))
        return Fit(settings, features, None, [model], weighted=fit.weighted)

    fitted, edited, rest = pca._snapshot()
    with outside_inference_mode():
        rest = {name: own(x) for name, x in rest.items()}
        snapshot = Snapshot(fitted and alone(fitted), edited and alone(edited), rest)
    new = pca._twin(snapshot.state())
    new.batched, new.sample_axes = False, snapshot.shown.settings.sample_axes
    return new
