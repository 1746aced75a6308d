"""How the masks of an operation were applied, and what its report must say about that."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Literal, NamedTuple

from normtools.data.batches import Batch
from normtools.errors import some
from normtools.layers.walk import Norm
from normtools.reports.base import label

# A layer with one value for each sample is `apart` if all count, and `without empty` if wholly padded ones do not.
Remark = Literal["masked", "time first", "tie", "guessed", "unmasked", "apart", "without empty", "unconfirmed"]

_CHECKED_SAMPLES = 16  # For each way in which the masks were applied, in whole batches.
_REMEDY = "To be sure, give batches without padding, or take those layers separately with a mask of their size."
_DOUBTS = {
    "guessed": "The mask was matched by size alone at these layers, and may not fit their positions: {}. " + _REMEDY,
    "unconfirmed": "Samples that ran without their padding did not confirm which positions count at these layers: {}. "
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
        self.unchecked: dict[tuple[Hashable, int], Batch] = {}
        self._padded: Counter[Hashable] = Counter()

    def has_met(self, layer: int) -> bool:
        return any(layer == other for _, other in self.remarks)

    def offer(self, batch: Batch, way: Hashable) -> None:
        padded = max((int((~mask).flatten(1).any(1).sum()) for mask in batch.masks.values()), default=0)
        known = self.unchecked.get((way, batch.index))  # Perhaps only a part of it.
        if padded and self._padded[way] < _CHECKED_SAMPLES and (known is None or known.samples < batch.samples):
            self.unchecked[way, batch.index] = batch
            self._padded[way] += padded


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
    layers["unconfirmed"] -= layers["guessed"]
    layers["unmasked"] -= layers["guessed"]

    def notes(kind: str, text: str) -> list[str]:
        return [text.format(some([label(norms[layer].name) for layer in sorted(layers[kind])]))] if layers[kind] else []

    doubts = [note for kind, text in _DOUBTS.items() for note in notes(kind, text)]
    return MaskNotes(doubts, notes("unmasked", _UNMASKED))
