"""What a report shows, independent of the medium."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """The first column names the row; a narrow terminal drops columns from the right."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class Bars(NamedTuple):
    """One value per layer in depth order, with an optional mark such as a noise threshold."""

    title: str
    names: Sequence[str]
    values: Sequence[float | None]
    marks: Sequence[float | None] = ()


class Scatter(NamedTuple):
    """Points that lie on the diagonal when nothing differs."""

    title: str
    x_label: str
    y_label: str
    points: Sequence[tuple[float, float]]
    log: bool = False


class Curves(NamedTuple):
    """One line of (step, value) for each layer. The highest are named, or with `fewest` the lowest."""

    title: str
    lines: Mapping[str, Sequence[tuple[int, float | None]]]
    marks: Sequence[int] = ()
    mark_label: str = ""
    fewest: bool = False


class Banner(NamedTuple):
    """An outcome with its grounds, and the command to try next."""

    outcome: str
    reason: str
    command: str | None


class View(NamedTuple):
    title: str
    verdict: str
    table: Table
    notes: Sequence[str] = ()
    plots: Sequence[Bars | Scatter | Curves] = ()
    command: str | None = None
    banner: Banner | None = None


def cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return str(value)


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    """Format the cells, leaving out columns in which nothing is known."""
    kept = [i for i in range(len(columns)) if any(row[i] is not None for row in rows)]
    return Table([columns[i] for i in kept], [[cell(row[i]) for i in kept] for row in rows])
