"""What a report shows, independent of the medium."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from normtools.errors import count, some

MOST_ROWS = 12  # As text, a longer table is cut down to the rows that matter.
_SHOWN_ROWS = 8


class Table(NamedTuple):
    """Formatted cells. The first column names the row, and a narrow terminal drops columns from the right."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: str = ""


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
    """An outcome with its grounds."""

    outcome: str
    reason: str


class View(NamedTuple):
    """A report in the order of reading.

    Attributes:
        verdict: What was found or done. `command` is what to try next.
        table: A row for each layer. If it is long, text shows the `digest` in its place.
        trials: The settings that a search tried.
    """

    verdict: str
    table: Table
    digest: Sequence[Table] = ()
    notes: Sequence[str] = ()
    plots: Sequence[Bars | Scatter | Curves] = ()
    command: str | None = None
    banner: Banner | None = None
    trials: Table | None = None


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


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    """Format the cells, leaving out columns in which nothing is known."""
    kept = [i for i in range(len(columns)) if any(row[i] is not None for row in rows)]
    return Table(title, [columns[i] for i in kept], [[cell(row[i]) for i in kept] for row in rows])


def first_rows(
    full: Table, order: Sequence[int], rest: Callable[[Sequence[int]], str], most: int = _SHOWN_ROWS
) -> Table:
    """Cut a table down to the first rows in `order`, with a footer in which `rest` sums up the others."""
    limit = min(most, _SHOWN_ROWS)
    shown, hidden = order[:limit], order[limit:]
    return full._replace(rows=[full.rows[i] for i in shown], footer=rest(hidden) if hidden else "")


def largest_rows(full: Table, sizes: Sequence[float | None], measure: str) -> Table:
    """The rows with the largest sizes. NaN counts as the largest, and None as the least."""

    def rank(row: int) -> float:
        size = sizes[row]
        return -math.inf if size is None else math.inf if math.isnan(size) else size

    def rest(rows: Sequence[int]) -> str:
        most = sizes[rows[0]]
        spread = "" if most is None else f", with {measure} up to {cell(most)}"
        return f"And {count(len(rows), 'more layer')}{spread}."

    return first_rows(full, sorted(range(len(sizes)), key=rank, reverse=True), rest, most=max(sum(map(bool, sizes)), 1))


def by_sort(title: str, columns: Sequence[str], layers: Sequence[tuple[str, tuple[object, ...]]]) -> Table:
    """One row for each sort of layer, with their number. A layer is its name, and a value for each column."""
    names: dict[tuple[object, ...], list[str]] = {}
    for name, sort in layers:
        names.setdefault(sort, []).append(name)
    full = table(title, ["first layer", "layers", *columns], [(own[0], len(own), *sort) for sort, own in names.items()])
    sizes = [len(own) for own in names.values()]
    order = sorted(range(len(sizes)), key=lambda row: -sizes[row])

    def rest(rows: Sequence[int]) -> str:
        hidden = [name for row, own in enumerate(names.values()) if row in rows for name in own]
        return f"And {count(len(hidden), 'more layer')}: {some(hidden)}."

    return first_rows(full, order, rest)
