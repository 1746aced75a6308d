"""How the masks of an operation were applied, and what its report must say about that."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from normtools.data.batches import Batch
from normtools.engine.masking.inputs import select
from normtools.errors import some
from normtools.layers.trees import tensors
from normtools.layers.walk import Norm
from normtools.reports.base import label

# A layer with one value for each sample is `apart` if all count, and `without empty` if wholly padded ones do not.
Remark = Literal[
    "masked", "time first", "tie", "guessed", "unmasked", "perhaps", "apart", "without empty", "unconfirmed"
]

_FEWEST_CHECKED = 3  # In one forward, so that a change of their order shows.
_REMEDY = "To be sure, give batches without padding, or take those layers separately with a mask of their size."
_DOUBTS = {
    "guessed": "The mask was matched by size alone at these layers, and may not fit their positions: {}. " + _REMEDY,
    "unconfirmed": "Samples that ran without their padding did not confirm which positions count at these layers: {}. "
    + _REMEDY,
    "perhaps": "These layers' input has the mask's length but not its padding, so all positions counted: {}. "
    + _REMEDY,
}
_UNMASKED = "The mask does not describe the positions at these layers, so all of them count: {}."


class MaskLog:
    """Filled by every forward of a padded batch.

    Attributes:
        remarks: What was found at each layer. See `Masks.at_layer`.
        unchecked: Examples of each way in which the masks were applied, for `check_masks`.
    """

    def __init__(self) -> None:
        self.remarks: set[tuple[Remark, int]] = set()
        self.unchecked: list[Batch] = []
        self._covered: dict[Hashable, set[Hashable]] = defaultdict(set)

    def has_met(self, layer: int) -> bool:
        return any(layer == other for _, other in self.remarks)

    def offer(self, batch: Batch, way: Hashable) -> None:
        """Keep the samples that a stride could round in a way that no example so far would show."""
        if all(mask.all() for mask in batch.masks.values()):
            return
        spans = [(mask.shape[a], _lengths(mask, a)) for mask in batch.masks.values() for a in range(1, mask.ndim)]
        samples = len(spans[0][1])
        covered, rows = self._covered[way, min(samples, _FEWEST_CHECKED)], set[int]()
        for row in range(samples):
            sizes = [(axis, total, own[row]) for axis, (total, own) in enumerate(spans)]
            kinds: set[Hashable] = {(axis, total % 4, own % 4, own == total) for axis, total, own in sizes}
            kinds |= {(axis, own % 16) for axis, _, own in sizes}
            if not kinds <= covered:
                covered |= kinds
                rows.add(row)
        if rows:
            rows |= {own.index(max(own)) for _, own in spans}  # The model may take the longest for the padded length.
            rows |= set(range(min(samples, _FEWEST_CHECKED)))
            lengths = {length for t in tensors(batch.contents) if not t.is_nested for length in t.shape[:2]}
            while len(rows) in lengths and len(rows) < samples:  # Another axis could be taken for the samples'.
                rows.add(min(set(range(samples)) - rows))
            whole = len(rows) == samples or any(total == samples for total, _ in spans)
            self.unchecked.append(batch if whole else select(batch, sorted(rows)))


def _lengths(mask: Tensor, axis: int) -> list[int]:
    return mask.movedim(axis, 1).reshape(len(mask), mask.shape[axis], -1).any(2).sum(1).tolist()


class MaskNotes(NamedTuple):
    """With any of the `doubts`, a result is not exact."""

    doubts: list[str]
    others: list[str]


def mask_notes(remarks: Collection[tuple[Remark, int]], norms: Sequence[Norm]) -> MaskNotes:
    """Lengths that are equal by chance in one batch show in the others, which then treat the layer differently."""
    layers: dict[str, set[int]] = defaultdict(set)
    for remark, layer in remarks:
        layers[remark].add(layer)
    masked = layers["masked"] | layers["time first"] | layers["tie"]
    layers["guessed"] |= (layers["tie"] - layers["masked"]) | (masked & layers["unmasked"])
    layers["guessed"] |= layers["apart"] & layers["without empty"]
    layers["guessed"] |= masked & layers["perhaps"]
    layers["perhaps"] -= layers["unmasked"] | layers["guessed"]
    layers["unconfirmed"] -= layers["guessed"]
    layers["unmasked"] -= layers["guessed"]

    def notes(kind: str, text: str) -> list[str]:
        return [text.format(some([label(norms[layer].name) for layer in sorted(layers[kind])]))] if layers[kind] else []

    doubts = [note for kind, text in _DOUBTS.items() for note in notes(kind, text)]
    return MaskNotes(doubts, notes("unmasked", _UNMASKED))
