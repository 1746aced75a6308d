"""Views as HTML with inline SVG: no scripts and nothing fetched."""

import html
import math
import os
import re
from collections.abc import Callable, Sequence

from normtools.errors import printable
from normtools.reports.view import Banner, Bars, Curves, Scatter, Table, View

# Every rule is scoped and colours are inherited, so that a notebook's own theme is left alone.
_STYLE = """
.normtools{font:15px/1.45 system-ui,sans-serif;max-width:920px;margin:0 auto;overflow-wrap:anywhere}
.normtools h1{font-size:15px;font-weight:600;opacity:.7;margin:0 0 6px}
.normtools .verdict{font-size:18px;margin:0 0 12px;padding:10px 14px;border-left:4px solid #2f7fd1;
background:#2f7fd11a}
.normtools .outcome{font-size:18px;margin:0 0 12px;padding:10px 14px;border:2px solid #888;background:#8881}
.normtools .outcome p{margin:0}
.normtools .better{border-color:#2e9e4f;background:#2e9e4f22}
.normtools .worse{border-color:#d1342f;background:#d1342f22}
.normtools .unknown{border-color:#d9a00d;background:#d9a00d22}
.normtools pre{padding:8px 14px;background:#8882;white-space:pre-wrap}
.normtools .plots{display:flex;flex-wrap:wrap;gap:12px 20px;margin:16px 0}
.normtools figure{margin:0;flex:1 1 340px;max-width:450px}
.normtools figure.wide{flex-basis:100%;max-width:none}
.normtools figcaption,.normtools h2{font-weight:600;font-size:14px}
.normtools svg{width:100%;height:auto}
.normtools svg text{fill:currentColor;font-size:12px}
.normtools .rows{overflow-x:auto}
.normtools table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
.normtools th,.normtools td{text-align:left;padding:3px 12px 3px 0;border-bottom:1px solid #8884;
white-space:nowrap}
"""
_INK, _MARK, _GRID = "#2f7fd1", "#d9730d", "#8885"
_NAMED, _ALARM = (_INK, _MARK, "#2e9e4f"), "#d1342f"
_LEFT, _TOP, _BOTTOM = 62, 10, 40
# The folders of an absolute path in a sentence or a command. Their names may hold spaces.
_FOLDERS = re.compile(
    r"""
    (?<![^\s'"=(:]) (?: [A-Za-z]:[\\/] | \\\\ | /(?!/) )  # The root, at the start of a word.
    (?:
        (?: (?! \s--?\w | \s[\\/] | \s[A-Za-z]: | [,;:.'"]\s | \sagainst\s ) [^\\/] )+  # A name, unless the path ends.
        [\\/]
    )*
    (?=[^\s'"])
    """,
    re.VERBOSE,
)


def page(view: View) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f'<title>{_escape(_without_folders(view.table.title))}</title></head><body style="margin:24px">'
        f"{fragment(view)}</body></html>\n"
    )


def fragment(view: View) -> str:
    view = _for_sharing(view)
    advice = f"<p>Try next:</p>{_each('pre', [view.command])}" if view.command else ""
    trials = f"<h2>{_escape(view.trials.title)}</h2>{_table(view.trials)}" if view.trials else ""
    return (
        f'<div class="normtools"><style>{_STYLE}</style>{_banner(view.banner)}<h1>{_escape(view.table.title)}</h1>'
        f'<p class="verdict">{_escape(view.verdict)}</p>{advice}<ul>{_each("li", view.notes)}</ul>{trials}'
        f'<div class="plots">{"".join(map(_plot, view.plots))}</div>{_table(view.table)}</div>'
    )


def _for_sharing(view: View) -> View:
    """Return the view without absolute paths, which would tell a page's readers the names of users and projects."""
    return view._replace(
        verdict=_without_folders(view.verdict),
        table=view.table._replace(title=_without_folders(view.table.title)),
        notes=[_without_folders(note) for note in view.notes],
        command=view.command and _without_folders(view.command),
        banner=view.banner and view.banner._replace(reason=_without_folders(view.banner.reason)),
    )


def _without_folders(text: str) -> str:
    """Make paths inside the working folder relative, so that commands still run, and cut others to their names."""
    here = os.path.join(os.getcwd(), "")

    def shortened(match: re.Match[str]) -> str:
        inside = match[0].startswith(here) and here != os.sep
        return match[0].removeprefix(here) if inside else ".../"

    return _FOLDERS.sub(shortened, text)


def _banner(banner: Banner | None) -> str:
    if banner is None:
        return ""
    outcome = _escape(banner.outcome)
    return f'<div class="outcome {outcome}"><p><b>{outcome.capitalize()}.</b> {_escape(banner.reason)}</p></div>'


def _table(table: Table) -> str:
    rows = "".join(f"<tr>{_each('td', row)}</tr>" for row in table.rows)
    return f'<div class="rows"><table><tr>{_each("th", table.columns)}</tr>{rows}</table></div>'


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _each(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{_escape(text)}</{tag}>" for text in texts)


def _text(x: float, y: float, text: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{_escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str = _GRID, width: int = 1) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'


def _figure(title: str, width: int, height: int, parts: Sequence[str], style: str = "") -> str:
    return (
        f'<figure class="{style}"><figcaption>{_escape(title)}</figcaption>'
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{_escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _ticks(values: Sequence[float], least_step: float = 1e-9) -> list[float]:
    """Round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5 or 0.2, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * k for k in (1, 2, 5, 10) if unit * k >= rough)
    first = math.floor(low / step)
    return [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(ticks: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - ticks[0]) / (ticks[-1] - ticks[0] or 1) * (end - start)


def _drawable(*values: float | None) -> bool:
    return all(value is not None and abs(value) < 1e100 for value in values)


def _plot(plot: Bars | Scatter | Curves) -> str:
    if isinstance(plot, Curves):
        return _curves(plot)
    return _bars(plot) if isinstance(plot, Bars) else _scatter(plot)


def _curves(plot: Curves) -> str:
    """On a logarithmic scale, since layers differ by orders of magnitude."""
    width, height = 900, 240
    lines = {
        name: [(step, math.log10(value)) for step, value in line if value and _drawable(value)]
        for name, line in plot.lines.items()
    }
    if not (lines := {name: line for name, line in lines.items() if line}):
        return ""
    points = [point for line in lines.values() for point in line]
    steps, levels = _ticks([*(step for step, _ in points), *plot.marks], 1), _ticks([v for _, v in points], 1)
    x, y = _scale(steps, _LEFT, width - 20), _scale(levels, height - _BOTTOM, _TOP + 16)
    parts = [_line(_LEFT, y(v), width - 20, y(v)) + _text(_LEFT - 6, y(v) + 4, f"{10**v:g}", "end") for v in levels]
    parts += [_text(x(step), height - _BOTTOM + 16, f"{step:,.0f}") for step in steps]
    parts += _paths(lines, x, y, plot.fewest)
    parts += [_line(x(step), y(levels[0]), x(step), y(levels[-1]), _ALARM, 2) for step in plot.marks]
    marked = f"; red: {plot.mark_label}" if plot.marks else ""
    parts.append(_text((_LEFT + width) / 2, height - 6, f"step{marked}"))
    return _figure(plot.title, width, height, parts, "wide")


def _paths(
    lines: dict[str, list[tuple[int, float]]], x: Callable[[float], float], y: Callable[[float], float], fewest: bool
) -> list[str]:
    """The worst few are coloured, named and drawn on top."""
    worst = sorted(lines, key=lambda name: sum(v for _, v in lines[name]) / len(lines[name]), reverse=not fewest)
    colours, parts = dict(zip(worst, _NAMED, strict=False)), []
    for name in reversed(worst):
        path = "L".join(f"{x(step):.1f} {y(value):.1f}" for step, value in lines[name])
        parts.append(
            f'<path d="M{path}h0" fill="none" stroke="{colours.get(name, _GRID)}" stroke-linecap="round"'
            f' stroke-width="{1.6 if name in colours else 1}"><title>{_escape(name)}</title></path>'
        )
    for place, (name, colour) in enumerate(colours.items()):
        parts.append(_text(_LEFT + 280 * place, _TOP + 4, name[-40:], "start", f' style="fill:{colour}"'))
    return parts


def _bars(plot: Bars) -> str:
    width, height = 900, 220
    values, marks = (
        {i: value for i, value in enumerate(series) if value is not None and _drawable(value)}
        for series in (plot.values, plot.marks)
    )
    if not values:
        return ""
    ticks = _ticks([0, *values.values(), *marks.values()])
    y = _scale(ticks, height - _BOTTOM + 14, _TOP)
    slot = (width - _LEFT) / len(plot.names)
    parts = [_line(_LEFT, y(t), width, y(t)) + _text(_LEFT - 6, y(t) + 4, f"{t:.3g}", "end") for t in ticks]
    for i, value in values.items():
        parts.append(
            f'<rect x="{_LEFT + slot * (i + 0.1):.1f}" y="{min(y(value), y(0)):.1f}" width="{slot * 0.8:.1f}"'
            f' height="{abs(y(0) - y(value)):.1f}" fill="{_INK}">'
            f"<title>{_escape(plot.names[i])}: {value:.3g}</title></rect>"
        )
    parts += [_line(_LEFT + slot * i, y(m), _LEFT + slot * (i + 1), y(m), _MARK, 2) for i, m in marks.items()]
    parts.append(_text(_LEFT, height - 8, plot.names[0], "start"))
    parts.append(_text(width, height - 8, plot.names[-1], "end"))
    return _figure(plot.title, width, height, parts, "wide")


def _scatter(plot: Scatter) -> str:
    width, height = 440, 300
    points = [point for point in plot.points if _drawable(*point)]
    if plot.log:
        points = [(math.log10(a), math.log10(b)) for a, b in points if a > 0 and b > 0]
    if not points:
        return ""
    ticks = _ticks([value for point in points for value in point], 1 if plot.log else 1e-9)
    low, high = ticks[0], ticks[-1]
    x, y = _scale(ticks, _LEFT, width - 20), _scale(ticks, height - _BOTTOM, _TOP)
    parts = []
    for tick in ticks:
        label = f"{10**tick if plot.log else tick:.3g}"
        parts += [_line(x(low), y(tick), x(high), y(tick)), _text(_LEFT - 6, y(tick) + 4, label, "end")]
        parts += [_line(x(tick), y(low), x(tick), y(high)), _text(x(tick), y(low) + 16, label)]
    parts.append(f'<g fill="{_INK}" fill-opacity=".4">')
    parts += [f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="2"/>' for a, b in points]
    parts += ["</g>", _line(x(low), y(low), x(high), y(high), _MARK)]
    parts.append(_text(x((low + high) / 2), height - 6, plot.x_label))
    parts.append(_text(-y((low + high) / 2), 12, plot.y_label, extra=' transform="rotate(-90)"'))
    return _figure(plot.title, width, height, parts)
