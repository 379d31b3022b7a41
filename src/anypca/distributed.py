"""Joining the streams of several processes, through torch.distributed."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ._platform.releases import not_installed

try:
    import torch
    import torch.distributed as dist
except ModuleNotFoundError as error:
    raise not_installed("torch") from error

from ._interop.agreement import agree_across_ranks
from ._interop.transfer import transfer
from ._model import shared
from ._model.fit import Fit
from ._model.parameters import require_streamable
from ._model.state import State
from ._pca import PCA
from ._platform.backend import backend_named
from ._platform.context import computing_on, outside_inference_mode
from ._platform.host import move
from ._solve.moments.moments import Moments, WeightSums
from ._sources.ranks import Ranks

__all__ = ["all_reduce"]

Model = TypeVar("Model", bound=PCA)

# A group may have several of these, and then the first is used.
DEVICE_OF = {"gloo": "cpu", "nccl": "cuda", "xccl": "xpu"}


def all_reduce(pca: Model, group: Any = None) -> Model:
    """Combine the streams of all ranks into one PCA, the same on every rank.

    Every rank of the group must call it. An error on one is raised on all.

    Parameters
    ----------
    pca : PCA
        This rank's stream, in torch or numpy. It may have no rows. It is left as it was. Rows
        that several ranks hold, from a DTensor or an earlier `all_reduce`, are counted once.
    group : torch.distributed.ProcessGroup, optional
        By default, all processes.

    Returns
    -------
    PCA
        A new model of all ranks' rows, on the device of the stream.
    """
    own = pca._state.rows if isinstance(pca, PCA) else None
    ranks = Ranks(group, _device_for(own and own.backend, group))
    with ranks.raising_on_all_ranks(), outside_inference_mode():
        if not isinstance(pca, PCA):
            raise TypeError(f"all_reduce takes a PCA; got {type(pca).__name__}.")
        fit = pca._fit_of_rows("all_reduce")
        fit = fit and pca._whitening(fit)
        require_streamable(settings := fit.settings if fit else pca._settings())
        library = fit and fit.backend.library
        if library not in (None, "numpy", "torch") or (fit and fit.device_marker is not None):
            raise TypeError(
                f"all_reduce takes numpy, or torch with float64, and this stream is in "
                f"{fit and fit.backend}. Move it with pca.to(numpy)."
            )
        place = fit and [library, torch.device(fit.backend.device).type]
        settings, features, first_place = agree_across_ranks(
            ranks, settings, fit.features if fit else None, place
        )
        if features is None:
            return pca._twin(State())
        if fit is None:
            features.require_weights(pca._feature_weight, "all_reduce")
        if place not in (None, first_place):
            raise TypeError(
                f"All ranks need the same library and kind of device; got "
                f"{first_place} and {place}."
            )

        # A rank without rows learns only now which device the others use.
        device = fit.backend.device if fit else ranks.device
        if not fit and device.type != first_place[1]:
            device = torch.empty(0, device=first_place[1]).device
        backend = backend_named(torch, device if ranks.device.type == "cpu" else ranks.device)
        with computing_on(backend):
            if parts := _counted_here(ranks, fit.all_parts if fit else ()):
                moments = shared.total(parts).map(lambda x: move(x, backend, backend.widest_float))
            else:
                width = features.width if features.kept is None else len(features.kept)
                zeros = backend.full((1, width), 0.0)
                moments = Moments(WeightSums.of(None, 0), 32, zeros, zeros, zeros, zeros, zeros)
            moments = ranks.moments(moments)
            # One rank names the result, in case the others' sums were rounded differently.
            name = ranks.first_text(shared.shared_part(moments).name, preferred=True)
            (weighted,) = ranks.reduce([bool(fit and fit.weighted)], "MAX")
            parts = (shared.Part(moments, name),)
            (least,) = ranks.reduce([(fit.lightest or 1.0) if fit else math.inf], "MIN")
            whole = Fit(settings, features, moments, weighted=bool(weighted), parts=parts)
            whole = replace(whole, lightest=None if least == 1 else float(least))
        target = (
            backend_named(np, None) if first_place[0] == "numpy" else backend_named(torch, device)
        )
        return pca._twin(State(transfer(whole, target, solving=False)))


def _counted_here(ranks: Ranks, parts: shared.Parts) -> shared.Parts:
    """Return this rank's own part, and the shared ones that no earlier rank holds."""
    counted = [part for part in parts if part.name is None]
    left = {part.name: part for part in parts if part.name is not None}
    while (name := ranks.first_text(min(left, default=None), preferred=True)) is not None:
        part = left.pop(name, None)
        (first,) = ranks.reduce([ranks.rank if part else ranks.size], "MIN")
        decays, holders = ranks.reduce(
            [part.decay * part.holders, part.holders] if part else [0, 0]
        )
        if part and first == ranks.rank:
            counted.append(part._replace(decay=decays / holders))
    return tuple(counted)


def _device_for(backend: Any, group: Any) -> Any:
    """Choose the device for the first messages, which a rank without rows sends too."""
    name = dist.get_backend(group)
    if name == "undefined":  # The group was made with no backend named, and torch chose.
        name = dist.get_backend_config(group)
    kind = next((DEVICE_OF[each] for each in DEVICE_OF if each in name), "cpu")
    if kind == "cpu":
        return torch.device("cpu")
    # A group that was made with a `device_id` refuses any other device.
    bound = getattr(dist.group.WORLD if group is None else group, "bound_device_id", None)
    if bound is not None:
        return bound
    if backend and backend.library == "torch" and backend.device.type == kind:
        return backend.device
    return torch.device(kind, getattr(torch, kind).current_device())
