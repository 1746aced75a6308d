"""Decide what each norm becomes in a swap."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from normtools.formats.manifest import Edit, Target
from normtools.layers.catalog import own_tensor
from normtools.layers.walk import Norm
from normtools.reports.base import Skipped
from normtools.surgery.wiring import Wiring

# Normalising one value gives 0 and two give ±1. Four leave the output something to say.
_LEAST_VALUES = 4


class Step(NamedTuple):
    """The swap of one norm. `producer` is the one layer that feeds it, if that can be rebalanced."""

    norm: Norm
    edit: Edit
    producer: nn.Module | None = None
    note: str | None = None


def may_be_exact(norm: Norm, to: Target | None) -> bool:
    """Return True for the one swap that can keep a layer's outputs: from LayerNorm to RMSNorm."""
    return norm.entry.kind == "layer" and to == "rms"


def plan(norm: Norm, to: Target, groups: int, wire: Wiring | None) -> Step | Skipped:
    """Return what the norm becomes, or why it stays. `wire` is None if no input has been seen."""
    wire = wire or Wiring([])
    if wire.read_elsewhere:
        return Skipped(norm.name, wire.reason)
    ranks: set[int | None] = {len(shape) for shape in wire.shapes} or {norm.entry.rank}
    edit = Edit("swap", to=to, rank=ranks.pop() if len(ranks) == 1 else None)
    if to == "batch":
        return _to_batch(norm, edit, wire.shapes)
    if may_be_exact(norm, to):
        return _to_rms(norm, edit, wire.shapes)
    positions, over_channels = _fewest_positions(wire.shapes, edit.rank), to in ("layer", "rms")
    if norm.size * (1 if over_channels else positions) < 2:
        return Skipped(norm.name, f"a {to} norm would have one value to normalise, and so ignore its input")
    step = Step(norm, edit, wire.producers[0] if len(wire.producers) == 1 else None)
    if over_channels or (to == "instance" and positions >= (_LEAST_VALUES if wire.shapes else 2)):
        return step
    return _in_groups(step, norm.size if to == "instance" else groups, positions, seen=bool(wire.shapes))


def _fewest_positions(shapes: list[tuple[int, ...]], rank: int | None) -> int:
    if shapes:
        return min(math.prod(shape[2:]) for shape in shapes)
    # Unseen, a map counts as two values, so that a group still has two if it turns out to be 1×1.
    return 2 if rank is not None and rank > 3 else 1


def _to_batch(norm: Norm, edit: Edit, shapes: list[tuple[int, ...]]) -> Step | Skipped:
    if not shapes:
        return Skipped(norm.name, "not reached by the data in eval mode, so it has no statistics to get")
    batched = all(len(shape) > 1 and shape[norm.channel_axis or 1] == norm.size for shape in shapes)
    if not batched or norm.entry.rank not in (None, edit.rank):
        return Skipped(norm.name, "its input has no batch axis")
    return Step(norm, edit)


def _to_rms(norm: Norm, edit: Edit, shapes: list[tuple[int, ...]]) -> Step | Skipped:
    if not shapes:
        return Skipped(norm.name, "not reached in eval mode, so nothing shows what it subtracts")
    bias = own_tensor(norm.module, "bias")
    return Step(norm, replace(edit, drop_bias=bias is not None and not bias.any()))  # So it becomes torch's own class.


def _in_groups(step: Step, most: int, positions: int, seen: bool) -> Step:
    """Return the step with the most groups that divide the channels and leave enough values in each."""
    size = step.norm.size
    divisors = [g for g in range(min(most, size), 0, -1) if size % g == 0]
    chosen = next((g for g in divisors if size // g * positions >= _LEAST_VALUES), 1)
    note = None
    if chosen != divisors[0]:
        result = "a group norm instead" if step.edit.to == "instance" else "fewer groups"
        note = f"{result}, since the input {'has' if seen else 'may have'} too few positions to normalise"
    return step._replace(edit=replace(step.edit, to="group", groups=chosen), note=note)
