"""All the state of a `PCA`: what its rows gave, and over that the arrays that users hold.

A `Fit` is never written to. Reading an attribute puts a copy in the overlay, where users may write
to it, and assigning one puts the new array there. This is what becomes of such edits:

    copy, pickle, to, truncate, as_torch_module,    They are kept, and shared with no other model.
    a pytree, save, state_dict                      Only copy and pickle keep `loadings_`.
    fit, a batch, load_state_dict                   They end. No row is lost.
    refit, merge, all_reduce                        They stay behind, as these start from the rows.
"""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._labels.names import Names
from .._platform.backend import NUMPY, Backend, backend_of, cast, is_array
from .._platform.context import computing_on, outside_inference_mode, own_copy
from .._platform.host import to_host
from .._platform.tracing import known_false, stop_gradient
from .._solve.checks import is_count, raise_bad_parameter
from . import edits
from .edits import FIELDS, PROJECTING, SAME_WITHIN, SIZES
from .fit import Fit
from .layer import GraphInputs
from .parameters import Parameters
from .stream import Stream, as_fit
from .unknown import NotFittedError, Unknown, known

# The overlay keeps a second copy of the loadings here, to tell whether they were written to.
LOADINGS_AS_READ = "loadings as read"


@dataclass(frozen=True, eq=False, repr=False)
class State:
    rows: Stream | None = None
    # This is the model with all earlier assignments built in. It has no moments.
    edited: Fit | None = None
    overlay: dict[str, Any] = field(default_factory=dict)  # The keys are attributes.
    # These were assigned, and wait until their shapes agree with the others'.
    pending: frozenset[str] = frozenset()
    # These sizes were assigned ahead of the components that they belong to.
    assigned_early: frozenset[str] = frozenset()
    names: Names | None = None  # A pending array had these labels.

    @property
    def fit(self) -> Fit | None:
        """What the rows gave, with no edits."""
        return None if self.rows is None else as_fit(self.rows)

    @property
    def base(self) -> Fit | None:
        return self.edited or (self.rows if isinstance(self.rows, Fit) else self.fit)

    @property
    def backend(self) -> Backend:
        if (held := self.edited or self.rows) is not None:
            return held.backend
        return next(map(backend_of, filter(is_array, self.overlay.values())), NUMPY)

    def require_base(self) -> Fit:
        if (base := self.base) is None:
            raise NotFittedError(
                "This PCA is not fitted yet. Call fit, or partial_fit with at least 2 "
                "rows in all, first."
            )
        return base

    def require_rows(self, purpose: str) -> None:
        """Raise if the model is made only of assigned arrays."""
        if self.rows is None and (self.edited or self.pending):
            raise ValueError(
                f"{purpose} works from a model's rows, and this PCA has no moments of any: its "
                "arrays were assigned or converted. Use truncate, or fit a new PCA."
            )

    # The model, as the overlay changes it

    def projecting(self) -> Fit:
        """Return the fit that `transform` uses. Making it reads no value."""
        base = self.require_base()
        if self.overlay.keys().isdisjoint(PROJECTING):
            return base
        model = edits.projecting_model(base.whole_model, self.overlay, base.features.compressed)
        return replace(base, solved=[model])

    # A compiler traces a property, and cannot trace solving a stream. But if the getter is a
    # built-in function, it reads the property anew for each call, as it would a plain attribute.
    for_compiler = property(operator.call)

    def __call__(self) -> GraphInputs:
        if "graph_inputs" in vars(self):
            return self.graph_inputs
        return sys.modules["torch"].compiler.disable(lambda: self.graph_inputs)()  # type: ignore[no-any-return]

    def solve_before_tracing(self) -> None:
        """Fill `graph_inputs`. torch before 2.6 runs this at once, as `nn` tells it to."""
        self()

    @cached_property
    def graph_inputs(self) -> GraphInputs:
        with _entering(base := self.require_base()):
            return GraphInputs.of(base, self.overlay)

    def consistent(self) -> Fit:
        """Return the fit that statistics use. It lacks whatever an edit has made untrue."""
        base = self.require_base()
        if not self._held(base):
            return base
        with _entering(base):
            if not (written := self._written(base)):
                return base
            model = edits.consistent_model(base, self.overlay, written, self.assigned_early)
        return base.with_only(model)

    def _held(self, base: Fit) -> list[str]:
        """List the attributes in the overlay that stand for an array of the model."""
        return [
            name
            for name, x in self.overlay.items()
            if name in FIELDS and name not in self.pending
            if name == "mean_" or edits.same_shape(x, getattr(base.whole_model, FIELDS[name]))
        ]

    def _written(self, base: Fit) -> set[str]:
        return {x for x in self._held(base) if edits.was_written(x, self.overlay[x], base)}

    # Reading and assigning

    def after_reading(self, name: str) -> State:
        """Put an attribute in the overlay, so that users can write to it."""
        if name in self.overlay:
            return self
        value = known(edits.value_of(self.require_base(), name))
        return replace(self, overlay=self.overlay | {name: own_copy(value)})

    def after_reading_loadings(self) -> State:
        """Loadings follow the other arrays, until they are assigned or written themselves."""
        if self._has_own_loadings():
            return self
        try:
            loadings = (self.require_base() if self.pending else self.consistent()).loadings()
        except NotFittedError:  # The components have no variances yet, so show the earlier ones.
            base, fit = self.require_base(), self.fit
            lacks = isinstance(base.whole_model.deviations, Unknown)
            loadings = (fit if lacks and fit and fit.ready else base).loadings()
        earlier = self.overlay.get(LOADINGS_AS_READ)
        if earlier is not None and not _differ(earlier, loadings):
            return self
        both = {"loadings_": own_copy(loadings), LOADINGS_AS_READ: loadings}
        return replace(self, overlay=self.overlay | both)

    def require_true_loadings(self, purpose: str) -> None:
        """Raise if `loadings_` was edited, and now says otherwise than the components do."""
        if not self._has_own_loadings():
            return
        true = to_host(self.consistent().loadings())
        with suppress(TypeError, ValueError):  # Users may store anything there.
            own = to_host(self.overlay["loadings_"])
            if own.shape == true.shape and np.allclose(own, true, 0, SAME_WITHIN * abs(true).max()):
                return
        raise ValueError(
            f"{purpose} follows components_, and loadings_ was edited so that it no longer does. "
            "Make that change to components_, as in pca.components_[0] *= -1."
        )

    def _has_own_loadings(self) -> bool:
        if "loadings_" not in self.overlay or LOADINGS_AS_READ not in self.overlay:
            return "loadings_" in self.overlay
        return _differ(self.overlay["loadings_"], self.overlay[LOADINGS_AS_READ])

    def after_assigning(self, name: str, given: Any) -> State:
        """Check an array, and let it wait for `assembled`."""
        if name == "n_components_" and not is_count(given):
            raise_bad_parameter(name, given, "an int of at least 0")
        if name not in FIELDS:
            overlay = _without(self.overlay, *[LOADINGS_AS_READ] * (name == "loadings_"))
            overlay[name] = int(given) if name == "n_components_" else given
            return replace(self, overlay=overlay, assigned_early=self.assigned_early | {name})

        array, base, state = None, self.base, self
        if not (given is None and name == "mean_"):
            array = edits.checked_copy(name, given, base)
            # After `*=` the caller's other references must still be to the model's array.
            array = given if given is self.overlay.get(name) else array
        names = edits.checked_labels(name, given, self.names, base)
        if (
            name in ("components_", "explained_variance_")
            and "n_components_" not in self.assigned_early
        ):
            state = replace(state, overlay=_without(state.overlay, "n_components_"))
        if name == "components_" and base is not None and base.ready and given is not None:
            state = state._before_components(array, base)
        overlay = state.overlay | {name: array}
        return replace(state, overlay=overlay, pending=state.pending | {name}, names=names)

    def _before_components(self, components: Any, base: Fit) -> State:
        """Prepare for some of the present components. The leading ones shorten all the others."""
        own = base.whole_model.components
        if components.ndim < 2 or not edits.has_features_of(components, own):
            return self
        present = self.overlay["components_"] if "components_" in self._held(base) else own
        if any(edits.are_leading_rows(components, x) for x in (present, own)):
            return self._shortened(base, components.shape[-2])
        if isinstance(base.whole_model.deviations, Unknown):
            return self
        if not edits.are_some_rows(components, present):
            return self
        # The program is slicing each attribute in turn, and must find the rest as they were.
        overlay = _without(self.after_reading_loadings().overlay, LOADINGS_AS_READ)
        if "explained_variance_" not in self.pending:
            overlay.setdefault("n_components_", own.shape[-2])
        return replace(self, overlay=overlay)

    def _shortened(self, base: Fit, count: int) -> State:
        stale = {"n_components_", LOADINGS_AS_READ}
        stale |= set() if self._has_own_loadings() else {"loadings_"}
        stale |= {"noise_variance_"} & set(self._held(base)) - self._written(base)
        overlay = _without(self.overlay, *stale)
        for name in overlay.keys() & {*SIZES, "loadings_"}:
            if is_array(x := overlay[name]) and x.ndim and x.shape[-1] > count:
                overlay[name] = own_copy(x[..., :count])
        return replace(
            self,
            edited=base.truncate(count),
            overlay=overlay,
            assigned_early=self.assigned_early - stale,
        )

    def assembled(self, settings: Parameters, feature_weight: Any) -> State:
        """Build the pending arrays into the model, or raise if they make none."""
        if not self.pending:
            return self
        earlier, overlay = self.base, dict(self.overlay)
        base = edits.fit_for_assigned(earlier, overlay, self.pending, settings, feature_weight)
        if "mean_" in overlay and overlay["mean_"] is None:
            overlay["mean_"] = 0 * edits.value_of(base, "mean_")
        changed = self.pending | (self._written(base) if base is earlier else set())
        # The model gets copies, since the overlay's arrays may be written to.
        copies = {
            x: own_copy(overlay[x])
            for x in overlay.keys() & FIELDS & (changed | self.assigned_early)
        }
        model = edits.consistent_model(base, copies, changed, self.assigned_early | self.pending)

        features, names = base.features, self.names
        if names and features.shape == (len(names.keys),) and not features.axis_names():
            features = replace(features, names=names)
        edited = replace(base, features=features).with_only(model)
        assigned_early = (
            self.assigned_early - FIELDS.keys() if "components_" in changed else self.assigned_early
        )
        for name in (*SIZES, "noise_variance_") if earlier and earlier.ready else ():
            before, after = (edits.value_of(x, name) for x in (earlier, edited))  # type: ignore[arg-type]
            if isinstance(before, Unknown):
                continue
            if isinstance(after, Unknown) and name not in overlay:  # It stays readable as it was.
                overlay[name] = own_copy(before)
            ahead = name in self.pending and "components_" not in changed
            if ahead and (name not in SIZES or edits.are_other_sizes(overlay[name], before)):
                assigned_early |= {name}
        return State(self.rows, edited, overlay, assigned_early=assigned_early)

    # Passing edits on

    def snapshot(self) -> Snapshot:
        base, consistent = self.require_base(), self.consistent()
        if not self.overlay:  # This leaves a stream unsolved.
            return Snapshot(self.fit, self.edited, {})
        rest = {name: x for name, x in self.overlay.items() if name == "n_components_"}
        for name in (*SIZES, "noise_variance_"):
            read = self.overlay.get(name, edits.value_of(base, name))
            if not (
                isinstance(read, Unknown)
                or edits.same_shape(read, edits.value_of(consistent, name))
            ):
                rest[name] = read
        if consistent is base:
            return Snapshot(self.fit, self.edited, rest)
        with _entering(base):
            return Snapshot(
                self.fit, consistent.with_only(consistent.whole_model.map(own_copy)), rest
            )

    def copy(self) -> State:
        overlay = {
            name: own_copy(x) if is_array(x) else copy.copy(x) for name, x in self.overlay.items()
        }
        return replace(self, rows=self.fit, overlay=overlay)

    def __getstate__(self) -> dict[str, Any]:
        """Detach a differentiable fit from its graph, for a pickle or a deep copy."""
        overlay = {name: stop_gradient(x) for name, x in self.overlay.items()}
        return _without(vars(self), "graph_inputs") | {"overlay": overlay}


class Snapshot(NamedTuple):
    """A state with all its edits built in, as it is moved or saved."""

    fit: Fit | None
    edited: Fit | None
    # These attributes read otherwise than the model has them, such as other components' variances.
    rest: dict[str, Any]

    @property
    def shown(self) -> Fit:
        shown = self.edited or self.fit
        assert shown is not None
        return shown

    def state(self) -> State:
        overlay = {name: own_copy(x) if is_array(x) else x for name, x in self.rest.items()}
        return State(self.fit, self.edited, overlay)

    def truncate(self, count: int) -> Snapshot:
        fit, edited = self.fit, self.edited and self.edited.truncate(count)
        if fit is not None:
            most = fit.whole_model.components.shape[-2] if fit.ready else None
            fit = None if most is None else fit.truncate(min(count, most))
        rest = {name: x[..., :count] for name, x in self.rest.items() if name in SIZES and x.ndim}
        if count == self.shown.whole_model.components.shape[-2]:
            rest = self.rest
        return Snapshot(fit, edited, rest)


@contextmanager
def _entering(fit: Fit) -> Iterator[None]:
    with computing_on(fit.backend), outside_inference_mode():
        yield


def _without(overlay: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: x for name, x in overlay.items() if name not in names}


def _differ(a: Any, b: Any) -> bool:
    return not edits.same_shape(a, b) or known_false(cast(a, b.dtype) == b)
