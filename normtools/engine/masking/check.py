"""Check which positions the masks select, against samples that run alone and without their padding.

Masks follow the operations by rules, and a model can do what no rule foresees. This uses none of the rules.
"""

import copy
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.data.signature import MASK_KEYS
from normtools.engine.executors import ObservedModel, Run, run_sequentially
from normtools.engine.masking.following import described_inputs, is_mask, position_axes, sample_axis
from normtools.engine.observers import Input
from normtools.engine.self_check import tolerance
from normtools.engine.sites import Site
from normtools.layers.devices import CPU
from normtools.layers.trees import map_tensors, tensors

_PROBES, _MOST_PROBES = 5, 64  # Positions whose values are looked for: of each sample, and of all.
_MOST_CHANNELS, _CHUNK = 32, 2**16
_CLEARLY_OTHER = 10  # In tolerances.

Extent = dict[str, list[Tensor]]  # For each mask, the real positions along each of its axes.


class _Positions:
    """How many each site has received, and the values at a few."""

    def __init__(self) -> None:
        self.counts: Counter[Site] = Counter()
        self.probes: dict[Site, list[Tensor]] = defaultdict(list)

    def visit(self, run: Run, site: Site, given: Input) -> None:
        rows = _rows(given.x)
        self.counts[site] += len(rows)
        if site not in self.probes:
            self.probes[site] += rows[[(len(rows) - 1) * i // (_PROBES - 1) for i in range(_PROBES)]]


def check_masks(model: ObservedModel) -> None:
    """On the examples in the hooks' log, which gets a remark on each layer that fails."""
    log = model.hooks.mask_log
    for batch in dict.fromkeys(log.unchecked.values()):
        log.remarks.update(("unconfirmed", site.layer) for site in _unconfirmed(model, batch))
    log.unchecked.clear()


def _unconfirmed(model: ObservedModel, batch: Batch) -> set[Site]:
    """Those where the masks select another number of positions than the samples have, or leave one of theirs out."""
    inputs = {id(t): min(names) for _, t, names in described_inputs(batch.masks, batch.payload) if names}
    samples = len(next(iter(batch.masks.values())))
    extents = [{name: _real_positions(mask[row]) for name, mask in batch.masks.items()} for row in range(samples)]
    if not _is_padding(batch, inputs, extents):
        return set()
    alone = _without_padding(model, batch, inputs, extents)
    counts, misplaced = Counter[Site](), set[Site]()

    def visit(run: Run, site: Site, given: Input) -> None:
        counts[site] += given.x[:, 0].numel() if given.mask is None else int(given.mask.sum())
        if given.mask is not None and (probes := alone.probes[site][:_MOST_PROBES]):
            rows, real = _rows(given.x), given.mask.flatten().to(CPU)
            if _leaves_out(rows, real, torch.stack(probes), tolerance(model)):
                misplaced.add(site)

    run_sequentially(model, [batch], visit)
    # One value for each sample cannot be padding, so the head of a model that takes only one length needs no proof.
    whole = (samples, sum(any(len(axes[0]) for axes in extent.values()) for extent in extents))
    return misplaced | {site for site, count in counts.items() if count not in (*whole, alone.counts[site])}


def _is_padding(batch: Batch, inputs: Mapping[int, str], extents: list[Extent]) -> bool:
    """The user's own mask may instead select a region, or describe a later layer. It is then taken at its word."""
    for name, mask in batch.masks.items():
        if name not in MASK_KEYS:
            fits = any(id(t) in inputs and position_axes(t, mask) for t in tensors(batch.payload))
            return fits and sum(math.prod(map(len, extent[name])) for extent in extents) == int(mask.sum())
    return True


def _without_padding(
    model: ObservedModel, batch: Batch, inputs: Mapping[int, str], extents: list[Extent]
) -> _Positions:
    """One sample of each size stands for all that have it."""
    sizes = [tuple(len(axis) for axes in extent.values() for axis in axes) for extent in extents]
    total = _Positions()
    for size, number in Counter(sizes).items():
        row, best, copies = sizes.index(size), _Positions(), 1
        for sample in _unpadded(batch, inputs, row, extents[row]):
            found, finished = _Positions(), False
            with suppress(Exception):  # Too short for a kernel, say. It then has no positions behind that.
                run_sequentially(model, [sample], found.visit)
                finished = True
            if finished or len(found.counts) > len(best.counts):
                best, copies = found, sample.samples
            if finished:
                break
        for site, count in best.counts.items():
            total.counts[site] += count * number // copies
            total.probes[site] += best.probes[site] if all(size) else []
    return total


def _unpadded(batch: Batch, inputs: Mapping[int, str], row: int, extent: Extent) -> Iterator[Batch]:
    """Ways to cut one sample out. Several axes may have the mask's length, and a bare squeeze() needs two samples."""
    samples = len(next(iter(batch.masks.values())))

    def cut(choice: int | None, copies: int, t: Tensor) -> Tensor:
        name = inputs.get(id(t)) or next((n for n, mask in batch.masks.items() if is_mask(t, mask)), None)
        first, choices = sample_axis(t, samples), position_axes(t, batch.masks[name]) if name else []
        if name and choices:
            chosen = choices if choice is None else [choices[choice]]
            for axis, real in {a: r for axes in chosen for a, r in zip(axes, extent[name], strict=True)}.items():
                t = t.index_select(axis, real.to(t.device))
        if first is not None:
            return t.index_select(first, torch.full((copies,), row, device=t.device))
        for real, mask in ((extent[name][0], mask) for name, mask in batch.masks.items() if mask.ndim == 2):
            for axis in (a for a, n in enumerate(t.shape) if n == mask.shape[1] and choice is None):  # As position ids.
                t = t.index_select(axis, real.to(t.device))
        return t

    tried = set()
    for copies, choice in itertools.product((1, 2), (None, -1, 0)):
        payload = map_tensors(partial(cut, choice, copies), batch.payload)
        sample = replace(
            batch, payload=_one_entry(payload, samples, row, copies), samples=copies, masks={}, labels=None
        )
        if sample.shapes not in tried:
            tried.add(sample.shapes)
            yield sample


def _one_entry(tree: object, samples: int, row: int, copies: int) -> object:
    """Of each list that has a number for each sample, such as its length."""
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        twin.update({key: _one_entry(value, samples, row, copies) for key, value in tree.items()})
        return twin
    if not isinstance(tree, (list, tuple)) or type(tree) not in (list, tuple):
        return tree
    if len(tree) == samples and all(isinstance(item, int) for item in tree):
        return type(tree)([tree[row]] * copies)
    return type(tree)(_one_entry(item, samples, row, copies) for item in tree)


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
