"""Match the names of class folders, or a column of labels, to the outputs of a model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from torch import nn

from normtools.data.model_info import class_names, head_size
from normtools.errors import DataError, some
from normtools.formats.listing import caseless

_IMAGENET = {1000: "imagenet-1k", 11821: "imagenet-12k", 21841: "imagenet-22k"}
_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]\d*)?(e[+-]?\d\d?)?")  # Spreadsheets write 12 as 12.0 or 1.2E+01.
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SPLIT = re.compile(r"(\w+ )?(train(ing)?|val(id|idation)?|test(ing)?|dev|eval(uation)?)( ?(\d+|set|data|images))?")
_PLACEHOLDER = re.compile(r"label \d+")  # What transformers calls classes without names.
_NUMBERED = {
    "numeric": "class numbers in numeric order",
    "from-1": "class numbers from 1",
    "text": "class numbers sorted as text, with 10 before 2",
}

LabelOrder = Literal["numeric", "from-1", "text"]
Index = dict[str, int]  # From a plain name to an output.


class FaultyLabels(DataError):
    """The labels have no reading at all, not even as classes of the user's own."""


class OwnClasses(DataError):
    """The labels are classes, but none of them is one of the model's."""


def match_labels(
    names: Sequence[str], model: nn.Module, by_folder: bool, order: LabelOrder | None
) -> tuple[Sequence[float], str, bool]:
    """Return each name's output index or target, a phrase for how they were read, and whether names settled it."""
    head, distinct = head_size(model), sorted(set(names))
    texts = [name for name in distinct if not _NUMBER.fullmatch(_plain(name))]
    if not by_folder and 0 < len(texts) < len(distinct) / 2:
        raise FaultyLabels(f"most labels are plain numbers, but not {some(texts)}; correct those")
    if head == 1 and not (by_folder or texts):
        return _targets(names), "numbers", False
    head = 2 if head == 1 else head  # One logit tells two classes apart.
    plain, numbers = list(map(_plain, distinct)), _numbers(distinct)
    named = list(_named_classes(model, head, numbers))
    if by_folder and len(distinct) > 1 and are_splits(distinct):
        raise FaultyLabels(f"{some(distinct)} are splits, and not classes; give class folders, or a CSV of labels")
    for how, index in named:
        if index.keys() >= set(plain) and not (order and numbers):
            return [index[_plain(name)] for name in names], how, True
    known = max((index for _, index in named), key=lambda index: len(index.keys() & set(plain)), default={})
    if len(numbers) == len(distinct):
        how, index = _by_number(distinct, numbers, head, by_folder, order)
    else:
        how, index = "class names in sorted order", _in_sorted_order(distinct, head)
    matching = known.keys() & index.keys()
    # A model that names its classes need not have them in sorted order, so some must match, and none may disagree.
    unrelated = not matching and not numbers and class_names(model) and not all(map(_PLACEHOLDER.fullmatch, known))
    if not index or unrelated or (not order and any(known[name] != index[name] for name in matching)):
        unknown = [name for name in distinct if _plain(name) not in known]
        names_it_has = f" ({some(class_names(model) or ())})" if class_names(model) else ""
        if not (by_folder or texts or len(numbers) == len(distinct)):
            raise FaultyLabels(f"labels such as {some(unknown)} are no classes; save several targets in an .npz file")
        foreign = len(unknown) == len(distinct) == len(set(plain)) and not order
        raise (OwnClasses if foreign else DataError)(
            f"cannot match the classes {some(unknown)} to the model's {head or 'unknown number of'} outputs; use its "
            f"label names{names_it_has}, WordNet ids or indices from 0. Without label names, one name for every "
            "output is taken in sorted order"
        )
    return [index[_plain(name)] for name in names], how, False


def several_labels(rows: Sequence[Sequence[str]], model: nn.Module) -> list[list[int]] | None:
    """Return the rows as numbers if they hold a 0 or a 1 for each of the model's outputs, and otherwise None."""
    numbers, head = _numbers(list({cell for row in rows for cell in row})), head_size(model)
    read = [[numbers.get(_plain(cell), -1) for cell in row] for row in rows]
    return read if all(len(row) == head and set(row) <= {0, 1} for row in read) else None


def _targets(names: Sequence[str]) -> list[float]:
    """Read numbers with a decimal point or comma."""
    with_comma = [name for name in names if "," in name]
    if with_comma and all(_THOUSANDS.fullmatch(name) for name in with_comma):
        raise FaultyLabels(f"the comma in {with_comma[0]} may mark decimals or thousands; use a point, or none")
    return [float(_plain(name).replace(",", ".")) for name in names]


def are_splits(folders: Iterable[str]) -> bool:
    """Return True for folders such as train and val. One of that name among others may be a class."""
    distinct = {_plain(folder.replace("-", " ")) for folder in folders}
    return len(list(filter(_SPLIT.fullmatch, distinct))) >= min(2, len(distinct))


def _numbers(names: list[str]) -> dict[str, int]:
    texts = {text: text.replace(",", ".") for text in map(_plain, names) if _NUMBER.fullmatch(text)}
    return {name: int(float(text)) for name, text in texts.items() if float(text).is_integer()}


def _named_classes(model: nn.Module, head: int | None, numbers: Index) -> Iterator[tuple[str, Index]]:
    """Yield the lists of names that the model's outputs have, each with a phrase for it."""
    own = class_names(model)
    if own and len(own) == head:
        index = _index(own)
        yield "the model's label names", {name: index[str(n)] for name, n in numbers.items() if str(n) in index} | index
    if head in _IMAGENET:
        from timm.data import ImageNetInfo

        info = ImageNetInfo(_IMAGENET[head])
        yield "WordNet ids", _index(info.label_names())
        if not own:
            yield "ImageNet class names", _index(info.label_descriptions())


def _in_sorted_order(distinct: list[str], head: int | None) -> Index:
    """Number the names as torchvision's ImageFolder does, if there is one for every output."""
    complete = len(distinct) == len(set(map(_plain, distinct))) == head
    return {_plain(name): i for i, name in enumerate(distinct)} if complete else {}


def _by_number(
    distinct: list[str], numbers: Index, head: int | None, by_folder: bool, order: LabelOrder | None
) -> tuple[str, Index]:
    """Read numbers in the user's order, or in the only one that fits. A listing holds indices if they fit."""
    readings = _readings(distinct, numbers, head)
    if order:
        return _NUMBERED[order], readings.get(order, {})
    first = next(iter(readings), "numeric")
    if by_folder and head not in _IMAGENET and any(index != readings[first] for index in readings.values()):
        choices = "; ".join(f"{name} for {_NUMBERED[name]}" for name in readings)
        raise DataError(
            f"the numbered class folders ({some(distinct)}) map to the outputs in several ways; give --label-order "
            f"(label_order= in Python) as in training: {choices}"
        )
    how = "from-1" if readings.get("from-1") == readings.get(first) else first
    return _NUMBERED[how], readings.get(first, {})


def _readings(distinct: list[str], numbers: Index, head: int | None) -> dict[str, Index]:
    """Return each way in which the numbers fit the outputs."""
    values, readings = sorted(set(numbers.values())), dict[str, Index]()
    if values[0] >= 0 and (head is None or values[-1] < head):
        readings["numeric"] = numbers
    elif len(values) == head:
        readings["numeric"] = {name: values.index(n) for name, n in numbers.items()}
    if values[0] >= 1 and (head is None or values[-1] <= head):
        readings["from-1"] = {name: n - 1 for name, n in numbers.items()}
    if len(distinct) == head:
        readings["text"] = {_plain(name): i for i, name in enumerate(distinct)}
    elif head and readings and all(name == str(n) for name, n in numbers.items()):  # Zero-padded ones sort by value.
        start = 0 if "numeric" in readings else 1
        in_text_order = sorted(map(str, range(start, start + head)))
        readings["text"] = {name: in_text_order.index(name) for name in numbers}
    return readings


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
