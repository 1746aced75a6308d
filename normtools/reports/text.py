"""Views as plain text that fits a terminal."""

import shutil
import textwrap

from normtools.errors import printable
from normtools.reports.view import MOST_ROWS, Table, View

_GAP = "  "
_NAME_WIDTH = 26
_MANY_ROWS = 5
_ALWAYS_SHOWN = 4
_ALL = "--all lists every layer, as to_text(all_layers=True) does in Python."


def render(view: View, all_layers: bool) -> str:
    """Draw a view as text: the answer, then what needs attention, and then the tables."""
    width = max(60, shutil.get_terminal_size((80, 24)).columns)
    answer = _wrap(f"{view.banner.outcome.upper()}: {view.banner.reason}", width) if view.banner else []
    answer += _wrap(view.verdict, width)
    if view.command:
        answer += ["Try next:", _GAP + printable(view.command)]
    blocks = [answer, [line for note in view.notes for line in _wrap(note, width, _GAP)]]
    if view.trials:
        blocks.append(_table(view.trials, width))
    if all_layers or len(view.table.rows) <= MOST_ROWS:
        blocks.append(_table(view.table, width))
    else:
        blocks += [_table(table, width) for table in view.digest if table.rows]
        blocks[-1] += _wrap(_ALL, width)
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)


def _table(table: Table, width: int) -> list[str]:
    if not table.rows:
        return []
    names, *others = ([printable(text) for text in c] for c in zip(table.columns, *table.rows, strict=True))
    constant = [column for column in others if len(table.rows) > _MANY_ROWS and len(set(column[1:])) == 1]
    varying = [column for column in others if column not in constant]
    shown = _fitting(names, varying, width)
    lines = [*_wrap(f"{table.title}:", width), *_grid(names, varying[:shown], width)]
    if constant:
        lines += _wrap(f"In every row: {'; '.join(f'{column[0]} {column[1]}' for column in constant)}.", width, _GAP)
    if hidden := [column[0] for column in varying[shown:]]:
        lines += _wrap(f"A wider terminal, JSON or HTML also shows: {', '.join(hidden)}.", width, _GAP)
    return lines + _wrap(table.footer, width)


def _fitting(names: list[str], columns: list[list[str]], width: int) -> int:
    """Return how many columns fit. Later ones are dropped to keep names whole, but the first few are not."""
    longest = max(map(len, names))
    for number in range(len(columns), 0, -1):
        name_width = longest if number > _ALWAYS_SHOWN else min(longest, _NAME_WIDTH)
        if name_width + _width(columns[:number]) <= width:
            return number
    return 0


def _width(columns: list[list[str]]) -> int:
    return sum(len(_GAP) + max(map(len, column)) for column in columns)


def _grid(names: list[str], columns: list[list[str]], width: int) -> list[str]:
    name_width = min(max(map(len, names)), width - _width(columns))
    widths = [max(map(len, column)) for column in columns]
    lines = []
    for name, *cells in zip(names, *columns, strict=True):
        if len(name) > name_width:  # A line of its own keeps the name whole, for use in a pattern.
            lines += textwrap.wrap(name, width, break_on_hyphens=False)
            name = ""
        lines.append(_GAP.join([name.ljust(name_width), *map(str.ljust, cells, widths)]).rstrip())
    lines.insert(1, _GAP.join("-" * each for each in [name_width, *widths]))
    return lines
