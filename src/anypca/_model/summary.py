"""A table of the components, as text and as HTML."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._labels.frames import frame_of_columns
from .._platform.host import to_host
from .fit import Fit

LEADING_FEATURES = 3
HEADER = ("", "Std. dev.", "Share", "Cumulative", "Leading features")


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def feature_label(fit: Fit, index: int) -> str:
    """Return a feature's name as one printable line."""
    return printable(fit.features.name(int(index)))


def require_single(fit: Fit, purpose: str) -> None:
    if fit.model.mean.ndim > 1:
        raise ValueError(
            f"{purpose} describes one model, and this is a stack of shape "
            f"{tuple(fit.model.mean.shape[:-1])}. Take one with analysis.member(pca, index)."
        )


@dataclass(frozen=True, repr=False)
class Summary:
    """The table that `PCA.summary` returns. It prints as text or HTML.

    Attributes
    ----------
    standard_deviation : tuple of k floats
        The standard deviation along each component.
    share : tuple of k floats
        Each component's share of the total variance.
    cumulative_share : tuple of k floats
        The running sum of those shares.
    leading_features : tuple of k tuples
        For each component, the name and the entry of its three largest features.
    """

    standard_deviation: tuple[float, ...]
    share: tuple[float, ...]
    cumulative_share: tuple[float, ...]
    leading_features: tuple[tuple[tuple[str, float], ...], ...]

    _frames: str = field(default="pandas", compare=False)

    def to_frame(self) -> Any:
        """Convert the table to a data frame.

        Returns
        -------
        data frame
            A row for each component, in the fit's frame library or else in pandas.
        """
        fields = ("standard_deviation", "share", "cumulative_share")
        columns: dict[str, Any] = {name: list(getattr(self, name)) for name in fields}
        columns["leading_features"] = [row[-1] for row in self._rows()]
        return frame_of_columns(
            self._frames, columns, [row[0] for row in self._rows()], "component"
        )

    def _rows(self) -> list[Sequence[str]]:
        return [
            (
                f"PC{index + 1}",
                f"{self.standard_deviation[index]:.5g}",
                f"{self.share[index]:.2%}",
                f"{self.cumulative_share[index]:.2%}",
                ", ".join(f"{name} ({weight:+.2f})" for name, weight in leading),
            )
            for index, leading in enumerate(self.leading_features)
        ]

    def __repr__(self) -> str:
        return text_table(HEADER, self._rows(), ends_in_text=True)

    def _repr_html_(self) -> str:
        return html_table(HEADER, self._rows())


def text_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], ends_in_text: bool = False
) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] *= not ends_in_text
    return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in lines)


def html_text(tag: str, text: str) -> str:
    from html import escape  # This module is slow to import.

    # These classes keep notebooks from typesetting text between dollar signs.
    return f'<{tag} class="tex2jax_ignore mathjax_ignore">{escape(text)}</{tag}>'


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(values: Sequence[str], tag: str = "td") -> str:
        return f"<tr>{''.join(html_text(tag, text) for text in values)}</tr>"

    return (
        f"<table><thead>{row(header, 'th')}</thead><tbody>{''.join(map(row, rows))}</tbody></table>"
    )


def summarise(fit: Fit, most: int | None = None) -> Summary:
    require_single(fit, "summary")
    model = fit.whole_model
    count = model.components.shape[0] if most is None else min(most, model.components.shape[0])
    deviations = to_host(model.deviations)[:count]
    shares = to_host(model.ratios)[:count].astype(float)
    # A null component's direction is arbitrary.
    leading = tuple(
        tuple(
            (feature_label(fit, index), float(weights[index]))
            for index in np.argsort(-abs(weights), kind="stable")[:LEADING_FEATURES]
            if deviation > 0
        )
        for weights, deviation in zip(to_host(model.components[:count, :]), deviations, strict=True)
    )
    columns = (deviations, shares, np.cumsum(shares))
    deviation, share, cumulative = (tuple(column.tolist()) for column in columns)
    return Summary(deviation, share, cumulative, leading, fit.features.library)
