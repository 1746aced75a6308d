"""Lists of image paths, with or without labels, as spreadsheets and scripts write them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from normtools.errors import DataError, some, warn

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
LISTING_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
_SPLIT = "(train(ing)?|test|val(id(ation)?)?|dev|eval|calib(ration)?|true|gt)"
LABEL_NAMES = re.compile(
    rf"({_SPLIT}[ _-]?)?(label|class|target|category|wnid|synset|y)(e?s)?([ _-]?(id|idx|index|name|{_SPLIT}))?"
)
_ROW_NUMBER_HEADERS = re.compile(r"((image|file|row)[ _-]?)?(id|idx|index|no\.?|number)|#|unnamed.*|")
_PATH_THEN_LABEL = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(\S.*))?", re.IGNORECASE)

_SAMPLED_ROWS = 200
Rows = list[tuple[int, list[str]]]  # Each with the number of its line.


class Listing(NamedTuple):
    """The paths in a listing, each with its cells that may be labels. If those are unusable, `problem` says why."""

    paths: list[Path]
    cells: list[tuple[str, ...]]
    problem: str | None = None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def decode(raw: bytes) -> str:
    """Decode UTF-8, 16 or 32, with or without a byte order mark. Other bytes become replacement characters."""
    return raw.decode(json.detect_encoding(raw), "replace")


def read_listing(path: Path) -> Listing:
    """Read a CSV or text file of image paths. Rows without such a path, such as titles, are left out."""
    finder = _Finder(path.parent)
    table = _image_table(path, _likeliest_rows(decode(path.read_bytes()), finder), finder)
    if problem := _undecodable(path, table, table.column):
        raise DataError(problem)
    paths = [finder.find(row[table.column]) for _, row in table.rows]
    columns = _label_columns(table)
    cells = [tuple(row[column] for column in columns) for _, row in table.rows]
    return Listing(paths, cells, _label_problem(path, table, columns))


def _label_problem(path: Path, table: "_Table", columns: list[int]) -> str | None:
    if not columns:
        return f"{path} has no labels; add a column named label"
    if len(columns) > 1:
        names = some([table.title(column) or f"column {column + 1}" for column in columns])
        return (
            f"{path} has several columns that could be labels ({names}); name one of them label, or keep just one "
            "column of 0 and 1 for each of the model's outputs"
        )
    if empty := [line for line, row in table.rows if not row[columns[0]]]:
        return f"{path} has no label on line {some(empty)}; fill it in or remove the row"
    return _undecodable(path, table, columns[0])


class _Table(NamedTuple):
    """Rows of equal length, each with an image path in `column`. `header` may be shorter, or empty."""

    header: list[str]
    rows: Rows
    column: int

    def title(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""


def _undecodable(path: Path, table: _Table, column: int) -> str | None:
    """Return a message if the column has characters from a code page, which the file does not name."""
    lines = [line for line, row in table.rows if "\N{REPLACEMENT CHARACTER}" in row[column]]
    if not lines:
        return None
    return (
        f"line {some(lines)} of {path} is not UTF-8, and could be Windows-1252 or any other code page; "
        "save the file as UTF-8 (in Excel, as 'CSV UTF-8')"
    )


def _likeliest_rows(text: str, finder: "_Finder") -> Rows:
    """Split the text at the delimiter that gives the most image paths, and drop empty rows and comments."""
    text = text.replace("\0", "").replace("\x1a", "")
    readings = [*(_rows(text, delimiter) for delimiter in ",;\t|"), _rows_at_spaces(text)]
    best = max(readings, key=lambda rows: finder.score(cell for _, row in rows[:_SAMPLED_ROWS] for cell in row))
    return [(line, row) for line, row in best if any(row) and not row[0].startswith("# ")]


def _image_table(path: Path, rows: Rows, finder: "_Finder") -> _Table:
    data = [(line, row) for line, row in rows if any(map(is_image_name, row))]
    if not data:
        raise DataError(f"{path} names no image files; give one path with its extension in each row")
    width = max(len(row) for _, row in data)
    data = [(line, row + [""] * (width - len(row))) for line, row in data]
    column = max(range(width), key=lambda c: finder.score(row[c] for _, row in data[:_SAMPLED_ROWS]))
    table = _Table(_header(rows, data[0][0]), [(line, row) for line, row in data if is_image_name(row[column])], column)
    _warn_of_stray_rows(path, rows, table)
    return table


def _header(rows: Rows, first_line: int) -> list[str]:
    """Return the last row before the data that has several cells, and so is more than a title."""
    return next((row for line, row in reversed(rows) if line < first_line and sum(map(bool, row)) > 1), [])


def _warn_of_stray_rows(path: Path, rows: Rows, table: _Table) -> None:
    used, first = {line for line, _ in table.rows}, table.rows[0][0]
    if stray := [line for line, row in rows if line > first and line not in used and row != table.header]:
        warn(f"{path}: ignored line {some(stray)}, which names no image file")


def _label_columns(table: _Table) -> list[int]:
    """Return the columns that may hold labels: by their title, or else any filled one that is no row number."""
    titles = {c: table.title(c).lower() for c in range(len(table.rows[0][1])) if c != table.column}
    for pattern in (re.compile("label"), LABEL_NAMES):
        if named := [c for c, title in titles.items() if pattern.fullmatch(title)]:
            return named
    filled = [c for c in titles if any(row[c] for _, row in table.rows)]
    return [c for c in filled if not (table.header and _ROW_NUMBER_HEADERS.fullmatch(titles[c]))]


def _rows_at_spaces(text: str) -> Rows:
    """Split each line into a path and a label. The path ends at its extension, since it may hold spaces."""
    rows = []
    for number, written in enumerate(text.splitlines(), 1):
        line = written.strip().strip('"')
        match = _PATH_THEN_LABEL.fullmatch(line)
        rows.append((number, [cell for cell in match.groups() if cell] if match else [line]))
    return rows


def _rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip().strip("\ufeff\u200b") for cell in row]) for row in reader]
    except csv.Error:
        return []


def caseless(text: str) -> str:
    """Return the text in a form that ignores case and the way in which accents are encoded."""
    return unicodedata.normalize("NFKC", text).casefold()


class _Finder:
    """Finds listed files, even if their paths have backslashes or another case, as on Windows or macOS."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[Path, dict[str, list[Path]]] = {}

    def score(self, cells: Iterable[str]) -> tuple[int, int]:
        """Return how many cells name an image that exists, and how many name an image at all."""
        names = list(filter(is_image_name, cells))
        return sum(map(self._exists, names)), len(names)

    def _exists(self, name: str) -> bool:
        try:
            return self.find(name).is_file()
        except OSError:
            return False

    def find(self, name: str) -> Path:
        written = Path(name.replace("\\", "/"))
        try:
            if (self._folder / written).exists():
                return self._folder / written
            if written.exists():
                return written
            path = self._folder
            for part in written.parts:
                if path not in self._entries:
                    self._entries[path] = {}
                    for entry in path.iterdir():
                        self._entries[path].setdefault(caseless(entry.name), []).append(entry)
                matches = self._entries[path].get(caseless(part), [])
                path = matches[0] if len(matches) == 1 else path / part
        except (OSError, ValueError):
            return self._folder / written  # Reported with the other unreadable images.
        return path
