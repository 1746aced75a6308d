"""Views as plain text that fits a terminal."""

import shutil
import textwrap

from normtools.errors import printable
from normtools.reports.view import Table, View

_GAP = "  "
_NAME_WIDTH = 26
_MANY_ROWS = 5


def render(view: View) -> str:
    """An outcome comes first. The verdict comes last, where it stays on screen after a long table."""
    width = max(60, shutil.get_terminal_size((80, 24)).columns)
    blocks = [_wrap(view.title, width), _table(view.table, width)]
    if banner := view.banner:
        advice = ["Try next:", _GAP + printable(banner.command)] if banner.command else []
        blocks.insert(0, [*_wrap(f"{banner.outcome.upper()}: {banner.reason}", width), *advice])
    blocks.append([line for note in view.notes for line in _wrap(note, width, _GAP)])
    blocks.append(_wrap(view.verdict, width))
    if view.command:
        blocks.append([_GAP + printable(view.command)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)


def _table(table: Table, width: int) -> list[str]:
    if not table.rows:
        return []
    names, *others = ([printable(text) for text in c] for c in zip(table.columns, *table.rows, strict=True))
    columns, shared = [], []
    hidden: list[str] = []
    for column in others:
        if len(table.rows) > _MANY_ROWS and len(set(column[1:])) == 1:
            shared.append(f"{column[0]} {column[1]}")
        else:
            columns.append(column)
    widths = [max(map(len, column)) for column in columns]
    longest = max(map(len, names))
    # Later columns give way to whole names, but the first few do not.
    while sum(widths) + len(_GAP) * len(widths) + (longest if len(widths) > 4 else min(longest, _NAME_WIDTH)) > width:
        widths.pop()
        hidden.insert(0, columns.pop()[0])
    name_width = min(longest, width - sum(widths) - len(_GAP) * len(widths))

    lines = []
    for name, *cells in zip(names, *columns, strict=True):
        if len(name) > name_width:  # A line of its own keeps the name whole, for use in a pattern.
            lines += textwrap.wrap(name, width, break_on_hyphens=False)
            name = ""
        padded = map(str.ljust, cells, widths)
        lines.append(_GAP.join([name.ljust(name_width), *padded]).rstrip())
    lines.insert(1, _GAP.join("-" * w for w in [name_width, *widths]))
    if shared:
        lines += _wrap(f"Every layer: {'; '.join(shared)}.", width, _GAP)
    if hidden:
        lines += _wrap(f"A wider terminal, JSON or HTML also shows: {', '.join(hidden)}.", width, _GAP)
    return lines
