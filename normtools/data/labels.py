"""Match the names of class folders, or a column of labels, to the outputs of a model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from normtools.data.model_info import class_names, head_size
from normtools.errors import DataError, some
from normtools.formats.listing import caseless

_IMAGENET = {1000: "imagenet-1k", 11821: "imagenet-12k", 21841: "imagenet-22k"}
_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]\d*)?(e[+-]?\d\d?)?")  # Spreadsheets write 12 as 12.0 or 1.2E+01.
_INDICES, _SORTED = "class indices", "class names in sorted order"


class Matched(NamedTuple):
    """The output index of each name, a phrase for how they were read, and a warning if that is ambiguous."""

    indices: list[int]
    how: str
    doubt: str | None = None


def match_labels(names: Sequence[str], model: nn.Module, by_folder: bool) -> Matched:
    head = head_size(model)
    distinct = sorted(set(names))
    numbers = _numbers(distinct)
    unknown = distinct
    for how, index in _schemes(distinct, numbers, model, head, by_folder):
        missing = [name for name in distinct if _plain(name) not in index]
        if not missing:
            doubt = _doubt(distinct, numbers, how, head) if by_folder else _stray(distinct, numbers, how)
            if how == _INDICES and head and min(numbers.values()) > 0:
                how += ", counted from 0 though none is 0"
            return Matched([index[_plain(name)] for name in names], how, doubt)
        unknown = min(unknown, missing, key=len)
    raise DataError(
        f"cannot match the classes {some(unknown)} to the model's {head or 'unknown number of'} outputs; "
        "use WordNet ids, the model's label names, indices from 0, or one name for every output"
    )


def _numbers(names: list[str]) -> dict[str, int]:
    texts = {text: text.replace(",", ".") for text in map(_plain, names) if _NUMBER.fullmatch(text)}
    return {name: int(float(text)) for name, text in texts.items() if float(text).is_integer()}


def _schemes(
    distinct: list[str], numbers: dict[str, int], model: nn.Module, head: int | None, by_folder: bool
) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield each way of reading labels, in order of preference: a phrase for it, and each name's index."""
    own = class_names(model)
    if own and len(own) == head:
        index = _index(own)
        yield "the model's label names", {name: index[str(n)] for name, n in numbers.items() if str(n) in index} | index
    yield _INDICES, {name: n for name, n in numbers.items() if n >= 0 and (head is None or n < head)}
    if head in _IMAGENET:
        from timm.data import ImageNetInfo

        info = ImageNetInfo(_IMAGENET[head])
        yield "WordNet ids", _index(info.label_names())
        if not own:
            yield "ImageNet class names", _index(info.label_descriptions())
    complete = len(distinct) == len(set(map(_plain, distinct))) == head
    in_order = {_plain(name): i for i, name in enumerate(distinct)} if complete else {}
    if by_folder:  # As torchvision's ImageFolder numbers them.
        yield _SORTED, in_order
    yield from _by_number(numbers, head)
    yield _SORTED, in_order


def _by_number(numbers: dict[str, int], head: int | None) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the readings of numbers that are not indices from 0: counted from 1, or by their rank."""
    ranks = {value: i for i, value in enumerate(sorted(set(numbers.values())))}
    if ranks and min(ranks) > 0 and max(ranks) == head:
        yield "class numbers from 1", {name: n - 1 for name, n in numbers.items()}
    if len(ranks) == head:
        yield "class numbers in numeric order", {name: ranks[n] for name, n in numbers.items()}


def _stray(distinct: list[str], numbers: dict[str, int], how: str) -> str | None:
    """Return a warning if a few cells turned a column of numbers into text, which sorts differently."""
    others = [name for name in distinct if _plain(name) not in numbers]
    if how != _SORTED or not others or len(others) >= len(numbers):
        return None
    return (
        f"most labels are numbers, but not {some(others)}, so all were sorted as text; correct those if they are errors"
    )


def _doubt(distinct: list[str], numbers: dict[str, int], how: str, head: int | None) -> str | None:
    """Return a warning if numbered folders sort differently as text, as in ImageFolder, than as numbers."""
    if how not in (_INDICES, _SORTED) or len(numbers) < len(distinct) or not head or head in _IMAGENET:
        return None
    if len(distinct) == head:
        values = [numbers[_plain(name)] for name in distinct]
        alike = values == sorted(values)
    else:  # Some are missing here. Zero-padded names sort as their numbers do.
        alike = head <= 10 or any(len(name) > 1 and name[0] == "0" for name in distinct)
    if alike:
        return None
    taken = "by their numbers, but ImageFolder puts 10 before 2"
    if how == _SORTED:
        taken = "as text, with 10 before 2 as in ImageFolder, and not by their numbers"
    return (
        f"the order of the numbered class folders is ambiguous: they were taken {taken}; "
        "if training did otherwise, give a CSV of paths and class indices"
    )


def _plain(name: str) -> str:
    return " ".join(caseless(name).replace("_", " ").split()).rstrip(".")


def _index(names: Iterable[str]) -> dict[str, int]:
    """Map class names and their comma-separated synonyms to indices, leaving out any that two classes share."""
    owners: dict[str, set[int]] = {}
    whole: dict[str, set[int]] = {}
    for i, name in enumerate(names):
        whole.setdefault(_plain(name), set()).add(i)
        for synonym in name.split(","):
            owners.setdefault(_plain(synonym), set()).add(i)
    return {name: min(found) for name, found in (owners | whole).items() if len(found) == 1}
