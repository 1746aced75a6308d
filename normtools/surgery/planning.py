"""Decide what each BatchNorm becomes in a swap."""

import math
from typing import NamedTuple

from torch import nn

from normtools.formats.manifest import Edit, Target
from normtools.layers.walk import Norm
from normtools.reports.base import Skipped
from normtools.surgery.wiring import Wiring

# Normalising one value gives 0 and two give ±1. Four leave the output something to say.
ENOUGH_VALUES = 4
NOT_REACHED = "not reached by the data in eval mode, so it has no statistics to get"


class Step(NamedTuple):
    norm: Norm
    edit: Edit
    producer: nn.Module | None = None
    note: str | None = None


def plan(norm: Norm, to: Target, groups: int, wire: Wiring | None) -> Step | Skipped:
    if wire and wire.read_elsewhere:
        return Skipped(norm.name, wire.reason)
    shapes = wire.shapes if wire else []
    ranks: set[int | None] = {len(shape) for shape in shapes} or {norm.entry.rank}
    rank = ranks.pop() if len(ranks) == 1 else None
    # Unseen, a map counts as two values, so that a group still has two if it turns out to be 1×1.
    positions = min((math.prod(shape[2:]) for shape in shapes), default=2 if (rank or 0) > 3 else 1)
    size, producer = norm.channels, wire.producers[0] if wire and len(wire.producers) == 1 else None
    if to == "batch":
        if not shapes or any(shape[1:2] != (size,) for shape in shapes) or norm.entry.rank not in (None, rank):
            return Skipped(norm.name, "its input has no batch axis" if shapes else NOT_REACHED)
        return Step(norm, Edit("swap", to=to, rank=rank))
    if size * (1 if to in ("layer", "rms") else positions) < 2:
        return Skipped(norm.name, f"a {to} norm would have one value to normalise, and so ignore its input")
    if to in ("layer", "rms"):
        return Step(norm, Edit("swap", to=to, rank=rank), producer)
    if to == "instance" and (positions >= ENOUGH_VALUES or (not shapes and positions > 1)):
        return Step(norm, Edit("swap", to=to, rank=rank), producer)
    limit = size if to == "instance" else min(groups, size)
    divisors = [g for g in range(limit, 0, -1) if size % g == 0]
    chosen = next((g for g in divisors if size // g * positions >= ENOUGH_VALUES), 1)
    note = None
    if chosen != divisors[0]:
        outcome = "a group norm instead" if to == "instance" else "fewer groups"
        note = f"{outcome}, since the input {'has' if shapes else 'may have'} too few positions to normalise"
    return Step(norm, Edit("swap", to="group", groups=chosen, rank=rank), producer, note)
