"""Check which positions the masks select, against samples that run alone and without their padding.

Masks follow the operations by rules, and a model can do what no rule foresees. This uses none of the rules.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.data.signature import MASK_KEYS
from normtools.engine.executors import ObservedModel, Run, run_sequentially
from normtools.engine.masking.inputs import Described, described_inputs, is_mask, position_axes, sample_axis, select
from normtools.engine.masking.moves import Move, Moves
from normtools.engine.moments import Moments, measure, merge
from normtools.engine.observers import Input
from normtools.engine.self_check import gap, tolerance
from normtools.engine.sites import Site
from normtools.layers.devices import CPU
from normtools.layers.trees import tensors

_PROBES, _MOST_PROBES = 5, 64  # Positions whose values are looked for: of each sample, and of all.
_MOST_CHANNELS, _CHUNK = 32, 2**16
_CLEARLY_OTHER = 10  # In tolerances.

Extent = dict[str, list[Tensor]]  # For each mask, the real positions along each of its axes.


@dataclass
class _Received:
    """What one site gets from samples without padding.

    Attributes:
        probes: The values at a few positions.
        moves: Those that all their forwards make, whatever their size.
        shortened: One of them had padding.
    """

    parts: list[Moments] = field(default_factory=list)
    probes: list[Tensor] = field(default_factory=list)
    moves: set[Move] = field(default_factory=set)
    shortened: bool = False

    @property
    def count(self) -> int:
        return round(sum(float(part.size) for part in self.parts))


@dataclass
class _Selected:
    """What the masks select at one site in the padded batch.

    Attributes:
        positions: With the padding.
        moved: Samples or positions may have been moved. `misplaced`: a sample's own values were left out.
        trusted: The batch's mask applies as it is, on the user's word or because the model has only one length.
    """

    parts: list[Moments] = field(default_factory=list)
    positions: int = 0
    moved: bool = False
    misplaced: bool = False
    trusted: bool = True

    def add(self, batch: Batch, given: Input, alone: _Received, tolerance: float) -> None:
        self.parts.append(measure(given.x, given.mask))
        self.positions += given.x[:, 0].numel()
        self.moved |= not given.moves <= alone.moves
        vouched = not batch.masks.keys() & MASK_KEYS if alone.shortened else _has_stayed(batch, given)
        self.trusted &= vouched and _is_as_given(batch, given)
        if given.mask is not None and (probes := alone.probes[:_MOST_PROBES]):
            self.misplaced |= _leaves_out(_rows(given.x), given.mask.flatten().to(CPU), torch.stack(probes), tolerance)

    def is_confirmed(self, alone: _Received, samples: int, filled: int, tolerance: float) -> bool:
        """By equal moments. Where the model mixes padding into real positions, they cannot be equal.

        Then nothing may have moved the positions, and the mask must select as many as the samples have and omit none.
        """
        moments = merge(self.parts)
        if (alone.parts and gap(moments, merge(alone.parts)) <= tolerance) or (self.trusted and not alone.shortened):
            return True
        # One value for each sample cannot be padding, so the head of a model that takes only one length needs no proof.
        counted = int(moments.size) in (samples, alone.count) or int(moments.size) == filled <= alone.count
        # If short samples fill all the positions, those are others than the mask's, and as many by chance.
        return (counted or (self.trusted and alone.count < self.positions)) and not (self.moved or self.misplaced)


def check_masks(model: ObservedModel) -> None:
    """On the examples in the hooks' log, which gets a remark on each layer that fails."""
    log = model.hooks.mask_log
    remarks, failed = set(log.remarks), set[int]()
    examples = [batch for batch in log.unchecked if not _is_square(batch)]
    if not any(map(_has_time_first, examples)):  # Otherwise the samples of square ones would be cut wrongly.
        examples = list(log.unchecked)
    for batch in examples:
        try:
            failed |= {site.layer for site in _unconfirmed(model, batch)}
        except Exception:  # The model takes only whole batches.
            failed |= {layer for remark, layer in remarks if remark in ("masked", "time first", "tie")}
    log.remarks = remarks | {("unconfirmed", layer) for layer in failed}  # What the examples' own sizes add is void.
    log.unchecked.clear()


def _is_square(batch: Batch) -> bool:
    """As long as it is large, so that either axis may hold the samples."""
    return any(len(mask) in mask.shape[1:] for mask in batch.masks.values())


def _has_time_first(batch: Batch) -> bool:
    return any(sample_axis(t, len(mask)) == 1 for mask in batch.masks.values() for t in tensors(batch.payload))


def _unconfirmed(model: ObservedModel, batch: Batch) -> set[Site]:
    inputs = {id(each.tensor): each for each in described_inputs(batch.masks, batch.payload) if each.names}
    samples = len(next(iter(batch.masks.values())))
    extents = [{name: _real_positions(mask[row]) for name, mask in batch.masks.items()} for row in range(samples)]
    region = False
    for name in batch.masks.keys() - set(MASK_KEYS):
        mask = batch.masks[name]
        if not any(id(t) in inputs and position_axes(t, mask) for t in tensors(batch.payload)):
            return set()  # The user's own mask, for a later layer.
        if region := sum(math.prod(map(len, extent[name])) for extent in extents) != int(mask.sum()):
            # It cannot be cut out. A smaller sample still shows which moves concern the channels only.
            extents = [{name: [torch.arange(-(-length // 2)) for length in mask.shape[1:]]}]
    alone, selected = _without_padding(model, batch, inputs, extents), defaultdict[Site, _Selected](_Selected)
    limit = tolerance(model)
    run_sequentially(model, [batch], lambda run, site, given: selected[site].add(batch, given, alone[site], limit))
    if region:
        return {site for site, each in selected.items() if each.moved}
    filled = sum(any(len(axes[0]) for axes in extent.values()) for extent in extents)
    return {site for site, each in selected.items() if not each.is_confirmed(alone[site], samples, filled, limit)}


def _without_padding(
    model: ObservedModel, batch: Batch, inputs: Mapping[int, Described], extents: list[Extent]
) -> dict[Site, _Received]:
    """Samples whose real positions are the same run together."""
    alike = defaultdict[object, list[int]](list)
    for row, extent in enumerate(extents):
        alike[tuple(tuple(axis.tolist()) for axes in extent.values() for axis in axes)].append(row)
    total = defaultdict[Site, _Received](_Received)
    for rows in alike.values():
        extent, best = extents[rows[0]], dict[Site, _Received]()
        for sample in _unpadded(batch, inputs, rows, extent):
            found, finished = _attempt(model, sample, sample.samples // len(rows))
            if finished or len(found) > len(best):
                best = found
            if finished:
                break
        for site, received in best.items():
            total[site].moves = total[site].moves & received.moves if total[site].parts else received.moves
            total[site].parts += received.parts
            total[site].shortened |= not all(mask[rows[0]].all() for mask in batch.masks.values())
            total[site].probes += received.probes if all(len(axes[0]) for axes in extent.values()) else []
    return total


def _attempt(model: ObservedModel, sample: Batch, copies: int) -> tuple[dict[Site, _Received], bool]:
    """Also whether the forward came to its end."""
    moves = Moves()
    found = defaultdict[Site, _Received](lambda: _Received(moves=moves.seen))

    def visit(run: Run, site: Site, given: Input) -> None:
        moments = measure(given.x)
        found[site].parts.append(moments._replace(size=moments.size / copies))
        if not found[site].probes:
            rows = _rows(given.x)
            found[site].probes += [rows[(len(rows) - 1) * i // (_PROBES - 1)].clone() for i in range(_PROBES)]

    with suppress(Exception), moves:  # Too short for a kernel, say. It then has no positions behind that.
        run_sequentially(model, [sample], visit)
        return found, True
    return found, False


def _unpadded(batch: Batch, inputs: Mapping[int, Described], rows: list[int], extent: Extent) -> Iterator[Batch]:
    """Ways to cut samples out. Several axes may have the mask's length, and a bare squeeze() needs two samples."""
    samples = len(next(iter(batch.masks.values())))

    def cut(choice: int | None, doubtful_too: bool, t: Tensor) -> Tensor:
        name = next((n for n, mask in batch.masks.items() if is_mask(t, mask)), None)
        if (described := inputs.get(id(t))) and (doubtful_too or not described.doubtful):
            name = min(described.names)
        if name and (choices := position_axes(t, batch.masks[name])):
            chosen = choices if choice is None else [choices[choice]]
            for axis, real in {a: r for axes in chosen for a, r in zip(axes, extent[name], strict=True)}.items():
                t = t.index_select(axis, real.to(t.device))
        elif choice is None and sample_axis(t, samples) is None:  # As position ids.
            for real, mask in ((extent[name][0], mask) for name, mask in batch.masks.items() if mask.ndim == 2):
                for axis in (a for a, n in enumerate(t.shape) if n == mask.shape[1]):
                    t = t.index_select(axis, real.to(t.device))
        return t

    tried = set()
    for copies, choice, too in itertools.product((1, 2) if len(rows) == 1 else (1,), (None, -1, 0), (True, False)):
        sample = replace(select(batch, rows * copies, partial(cut, choice, too)), masks={})
        if sample.shapes not in tried:
            tried.add(sample.shapes)
            yield sample


def _is_as_given(batch: Batch, given: Input) -> bool:
    """Whether a layer's mask is one of the batch's, perhaps flattened or repeated along other axes."""
    if given.mask is None or _is_square(batch):
        return False
    real, size = int(given.mask.sum()), given.mask.numel()
    return any(size % m.numel() == 0 and real * m.numel() == int(m.sum()) * size for m in batch.masks.values())


def _has_stayed(batch: Batch, given: Input) -> bool:
    """A model of one fixed length runs no shorter sample. Then nothing may have moved that is as long as the mask."""
    lengths = {length for mask in batch.masks.values() for length in (*mask.shape, mask.numel())}
    square = given.x.shape[1] in lengths.intersection(given.x.shape[2:])
    return not square and all(move.sizes and lengths.isdisjoint(move.sizes) for move in given.moves)


def _real_positions(mask: Tensor) -> list[Tensor]:
    return [mask.movedim(axis, 0).reshape(size, -1).any(1).nonzero()[:, 0] for axis, size in enumerate(mask.shape)]


def _rows(x: Tensor) -> Tensor:
    """One for each position, with some of its channels."""
    return x[:, :: -(-x.shape[1] // _MOST_CHANNELS)].movedim(1, -1).flatten(0, -2).float().to(CPU)


def _leaves_out(rows: Tensor, real: Tensor, probes: Tensor, tolerance: float) -> bool:
    """Whether a position of a sample turns up among those left out, and nothing like it among those that count.

    One that turns up nowhere shows nothing, since a convolution mixes padding into its neighbours.
    """

    def nearest(candidates: Tensor, wanted: Tensor) -> Tensor:
        least = wanted.new_full((len(wanted),), math.inf)
        for start in range(0, len(candidates), _CHUNK):
            gaps = torch.cdist(candidates[start : start + _CHUNK], wanted, math.inf)
            least = least.minimum(gaps.nan_to_num(math.inf).amin(0))
        return least

    limit = tolerance * float(probes.std())
    suspects = probes[nearest(rows[~real], probes) < limit]
    return bool(len(suspects) and (nearest(rows[real], suspects) > _CLEARLY_OTHER * limit).any())
