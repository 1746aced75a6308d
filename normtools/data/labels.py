"""Match the names of class folders, or a column of labels, to the outputs of a model."""

import re
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from normtools.data.traits import class_names, head_size
from normtools.errors import DataError, some
from normtools.formats.listing import fold

_IMAGENET = {1000: "imagenet-1k", 11821: "imagenet-12k", 21841: "imagenet-22k"}
_NUMBER = re.compile(r"\d{1,9}([.,]0*|[.,]\d+e\+?\d\d?)?")  # Spreadsheets write 12 as 12.0 or 1.2E+01.


def match_labels(names: Sequence[str], model: nn.Module) -> tuple[list[int], str]:
    """The output index of each name, and in words how they were read."""
    head = head_size(model)
    distinct = sorted(set(names))
    unknown = distinct
    for how, index in _schemes(distinct, model, head):
        missing = [name for name in distinct if _plain(name) not in index]
        if not missing:
            return [index[_plain(name)] for name in names], how
        unknown = min(unknown, missing, key=len)
    if len(distinct) == len(set(map(_plain, distinct))) == head:
        order = {name: i for i, name in enumerate(distinct)}
        return [order[name] for name in names], "class names in sorted order"
    raise DataError(
        f"cannot match the classes {some(unknown)} to the model's {head or 'unknown number of'} outputs; "
        "use WordNet ids, the model's label names, indices from 0, or one name for every output"
    )


def _schemes(distinct: list[str], model: nn.Module, head: int | None) -> Iterator[tuple[str, dict[str, int]]]:
    own = class_names(model)
    if own and len(own) == head:
        yield "the model's label names", _index(own)
    texts = {text: text.replace(",", ".") for text in map(_plain, distinct) if _NUMBER.fullmatch(text)}
    numbers = {name: int(float(text)) for name, text in texts.items() if float(text).is_integer()}
    yield "class indices", {name: n for name, n in numbers.items() if head is None or n < head}
    if head in _IMAGENET:
        from timm.data import ImageNetInfo

        info = ImageNetInfo(_IMAGENET[head])
        yield "WordNet ids", _index(info.label_names())
        if not own:
            yield "ImageNet class names", _index(info.label_descriptions())


def _plain(name: str) -> str:
    return " ".join(fold(name).replace("_", " ").split()).rstrip(".")


def _index(names: Iterable[str]) -> dict[str, int]:
    """Whole names and their comma-separated synonyms, leaving out any that two classes share."""
    owners: dict[str, set[int]] = {}
    whole: dict[str, set[int]] = {}
    for i, name in enumerate(names):
        whole.setdefault(_plain(name), set()).add(i)
        for synonym in name.split(","):
            owners.setdefault(_plain(synonym), set()).add(i)
    return {name: min(found) for name, found in (owners | whole).items() if len(found) == 1}
