"""A model as HTML, for notebooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._model.fit import Fit
from .._model.state import State
from .._model.summary import html_table, html_text, printable, summarise
from .._model.unknown import Unknown

MOST_COMPONENTS, MOST_LETTERS = 10, 200


def model_html(
    title: str, parameters: Mapping[str, Any], state: State, edited: Callable[[], Fit]
) -> str:
    """Show the parameters and what was fitted. `edited` gives the fit with users' edits."""
    rows = ((name, _shortened(repr(value))) for name, value in parameters.items())
    table = html_table(("Parameter", "Value"), rows)
    details = f"<details><summary>All parameters</summary>{table}</details>"
    return f"<div>{html_text('code', _shortened(title))}{_results(state, edited)}{details}</div>"


def _shortened(text: str) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= MOST_LETTERS else f"{text[:MOST_LETTERS]}…"


def _results(state: State, edited: Callable[[], Fit]) -> str:
    if (base := state.base) is None:
        return html_text("p", "Not fitted.")
    size = _counted(base.features.width, "feature")
    if not isinstance(base.count, Unknown):
        size = f"{_counted(int(base.count), 'row')} of {size}"
    if not base.solved:
        return html_text("p", f"A stream of {size}. Its components are computed when first used.")
    *stack, k, _ = base.whole_model.components.shape
    size = f"{_counted(k, 'component')} from {size}"
    if stack:
        return html_text("p", f"A stack of shape {tuple(stack)}, each with {size}.")
    try:
        table = summarise(edited(), MOST_COMPONENTS)._repr_html_()
    except ValueError as error:  # Assigned arrays can lack their variances, or disagree in shape.
        return html_text("p", f"{size}, with no summary. {error}")
    more = html_text("p", f"summary() lists {k - MOST_COMPONENTS:,} more.")
    return html_text("p", f"{size}.") + table + more * (k > MOST_COMPONENTS)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
