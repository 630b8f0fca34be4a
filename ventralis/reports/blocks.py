"""The elements of a report page. Every string is plain text, never HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Text:
    """A paragraph, which `warning` highlights."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Table:
    """A table without its index. The page shows its first `max_rows` rows, and says so."""

    rows: pd.DataFrame
    caption: str = ""
    max_rows: int = 60

    def format_cells(self) -> list[list[str]]:
        """Format the displayed rows as text."""
        rows = self.rows.head(self.max_rows).itertuples(index=False)
        return [[format_value(cell) for cell in row] for row in rows]


@dataclass(frozen=True)
class Plot:
    """A figure, saved as `figures/NAME.svg` beside its numbers in `figures/NAME.csv`.

    `name` must be unique in the page, and must not come from user input. Give artists with many
    points `rasterized=True`. The index of `numbers` is not saved.
    """

    name: str
    figure: "Figure"
    numbers: pd.DataFrame
    caption: str


Block = Text | Table | Plot


@dataclass(frozen=True)
class Section:
    """Blocks under a heading. A section without blocks is omitted."""

    heading: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """The part of a report that is specific to a task or study.

    `headline` holds the main results by label, shown in large type at the top, and `methods` the
    paragraphs that are generated from the run's settings.
    """

    title: str
    headline: Mapping[str, str]
    sections: Sequence[Section]
    methods: Sequence[str] = ()
    citations: Sequence[str] = ()


def format_value(value: object) -> str:
    """Format a cell: floats with three decimals or significant digits, a dash if it is missing."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating) and not np.isnan(value):
        is_fixed_point = value == 0 or 0.01 <= abs(float(value)) < 1e6
        return f"{value:,.3f}" if is_fixed_point else f"{value:.3g}"
    return "\N{EN DASH}" if pd.Series([value]).isna().all() else str(value)


def format_headline(metrics: Mapping[str, object], labels: Mapping[str, str]) -> dict[str, str]:
    """Format the metrics that are keys of `labels` and have a value, by their label."""
    values = {label: metrics.get(key) for key, label in labels.items()}
    return {label: format_value(value) for label, value in values.items() if value is not None}
