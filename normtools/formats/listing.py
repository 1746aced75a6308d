"""Lists of image paths, with or without labels, as spreadsheets and scripts write them."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from normtools.errors import DataError, some, warn
from normtools.formats.text import decode

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
LISTING_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
_SPLIT = "(train(ing)?|test|val(id(ation)?)?|dev|eval|calib(ration)?|true|gt)"
LABEL_NAMES = re.compile(
    rf"({_SPLIT}[ _-]?)?(label|class|target|category|wnid|synset|y)(e?s)?([ _-]?(id|idx|index|name|{_SPLIT}))?"
)
_ROW_NUMBER_HEADERS = re.compile(r"((image|file|row)[ _-]?)?(id|idx|index|no\.?|number)|#|unnamed.*|")
_PATH_THEN_LABEL = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(\S.*))?", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]


class Listing(NamedTuple):
    """`problem` says why there are no labels, which matters only to whoever needs them."""

    paths: list[Path]
    labels: list[str] | None
    problem: str | None = None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_listing(path: Path) -> Listing:
    """Rows are recognised by their image path, so titles, comments and empty rows need no rules."""
    text = decode(path.read_bytes()).replace("\0", "").replace("\x1a", "")
    readings = [_rows(text, delimiter) for delimiter in ",;\t|"]
    lines = enumerate((line.strip().strip('"') for line in text.splitlines()), 1)
    spaced = [
        (n, [*filter(None, m.groups())] if (m := _PATH_THEN_LABEL.fullmatch(line)) else [line]) for n, line in lines
    ]
    finder = _Finder(path.parent)

    def found(rows: Rows) -> tuple[int, int]:
        names = [cell for _, row in rows[:200] for cell in row if is_image_name(cell)]
        return sum(finder.exists(name) for name in names), len(names)

    rows = [(n, row) for n, row in max([*readings, spaced], key=found) if any(row) and not row[0].startswith("# ")]
    data = [(n, row) for n, row in rows if any(map(is_image_name, row))]
    if not data:
        raise DataError(f"{path} names no image files; give one path with its extension in each row")
    width = max(len(row) for _, row in data)
    data = [(n, row + [""] * (width - len(row))) for n, row in data]
    column = max(range(width), key=lambda c: found([(n, [row[c]]) for n, row in data]))
    header = next((row for n, row in reversed(rows) if n < data[0][0] and sum(map(bool, row)) > 1), [])
    data = [(n, row) for n, row in data if is_image_name(row[column])]
    used = {n for n, _ in data}
    if stray := [n for n, row in rows if n > data[0][0] and n not in used and row != header]:
        warn(f"{path}: ignored line {some(stray)}, which names no image file")
    paths = [finder.find(row[column]) for _, row in data]

    titles = {c: header[c].lower() if c < len(header) else "" for c in range(width) if c != column}
    named = [c for c, title in titles.items() if LABEL_NAMES.fullmatch(title)]
    filled = [c for c in titles if any(row[c] for _, row in data)]
    others = [c for c in filled if not (header and _ROW_NUMBER_HEADERS.fullmatch(titles[c]))]
    candidates = [c for c in named if titles[c] == "label"] or named or others
    if not candidates:
        return Listing(paths, None, f"{path} has no labels; add a column named label")
    if len(candidates) > 1:
        names = some([header[c] if c < len(header) and header[c] else f"column {c + 1}" for c in candidates])
        return Listing(
            paths, None, f"{path} has several columns that could be labels ({names}); name one of them label"
        )
    if empty := [n for n, row in data if not row[candidates[0]]]:
        return Listing(paths, None, f"{path} has no label on line {some(empty)}; fill it in or remove the row")
    return Listing(paths, [row[candidates[0]] for _, row in data])


def _rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip().strip("\ufeff\u200b") for cell in row]) for row in reader]
    except csv.Error:
        return []


def fold(text: str) -> str:
    """Text without the differences of case and accent encoding between systems."""
    return unicodedata.normalize("NFKC", text).casefold()


class _Finder:
    """Resolves paths that were written on Windows or macOS."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[Path, dict[str, list[Path]]] = {}

    def exists(self, name: str) -> bool:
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
                        self._entries[path].setdefault(fold(entry.name), []).append(entry)
                matches = self._entries[path].get(fold(part), [])
                path = matches[0] if len(matches) == 1 else path / part
        except (OSError, ValueError):
            return self._folder / written  # Reported with the other unreadable images.
        return path
