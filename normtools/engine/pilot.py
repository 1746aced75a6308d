"""What a short first pass tells about the model: the order of its layers, and their cost in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from normtools.data.batches import Batch, Caller
from normtools.engine.stations import Station
from normtools.engine.thrift import Thrift, plan
from normtools.layers.flow import trace
from normtools.layers.trees import map_tensors, tensors

_PIECE_BYTES = 26 * 2**20  # The largest activation of a micro-batch: small enough for malloc to reuse.
_HEAP_SLACK = 1.4  # Paused passes fragment the heap.
_RUNNER_BYTES = 64 * 2**10
_WORTH_SKIPPING = 2**20


@dataclass(frozen=True)
class Pilot:
    """Sizes are in bytes for each byte of input, so that they scale with batch and image size.

    Attributes:
        order: The stations reached, in the order of their first calls.
        held: What a pass holds while it is paused at each station.
        stoppable: Stations after which so much work follows that a pass should end there when it can.
        static: Nothing suggests that another batch would take another path.
    """

    order: list[int] = field(default_factory=list)
    held: dict[int, float] = field(default_factory=dict)
    largest: float = 0.0
    stoppable: frozenset[int] = frozenset()
    static: bool = False
    thrift: Thrift = field(default_factory=Thrift)

    def piece_size(self, batch: Batch) -> int | None:
        """Samples per micro-batch, spread evenly over the batch."""
        pieces = -(-int(self.largest * batch.nbytes) // _PIECE_BYTES)
        return -(-batch.samples // pieces) if self.static and pieces > 1 else None

    def cost(self, batch_bytes: int, batches: int, stations: Sequence[int]) -> float:
        """The memory that lockstep needs to take these batches through these stations."""
        unseen = max(self.held.values(), default=0.0)
        held = max((self.held.get(index, 0.0 if self.static else unseen) for index in stations), default=0.0)
        return batch_bytes * (1 + held * _HEAP_SLACK) + batches * _RUNNER_BYTES


def fly(caller: Caller, stations: Sequence[Station], batch: Batch, thrifty: bool) -> Pilot:
    batch = replace(batch, payload=map_tensors(torch.clone, batch.payload))
    flow = trace(caller.model, lambda: caller(batch, copy=False), list(caller.model.modules()))
    calls = {i: flow.calls[station.module] for i, station in enumerate(stations) if station.module in flow.calls}
    regular = not flow.reads_values and all(len(made) == 1 for made in calls.values())
    thrift, held = Thrift(), {i: max(sum(call.live.values()) for call in made) for i, made in calls.items()}
    if thrifty and regular and not batch.masks and all(station.norm.entry.reduces for station in stations):
        untouched = all(tensor._version == 0 for tensor in tensors(batch.payload))
        thrift, held = plan(flow, {i: made[0] for i, made in calls.items()}, untouched)
    worth = max(_WORTH_SKIPPING, flow.allocated / 10)
    return Pilot(
        sorted(calls, key=lambda i: calls[i][0].clock),
        {i: size / batch.nbytes + (not thrift.shares_input) for i, size in held.items()},
        flow.largest / batch.nbytes,
        frozenset(i for i, made in calls.items() if regular and flow.allocated - made[0].allocated > worth),
        not flow.reads_values,
        thrift,
    )
