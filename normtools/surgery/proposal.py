"""A swap that has been worked out, and the one way to carry it out: for a trial, or for good."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from normtools.errors import ModelError
from normtools.formats.manifest import Target
from normtools.layers.walk import Norm
from normtools.reports.base import Skipped
from normtools.running.transaction import Transaction
from normtools.surgery.absorbing import absorb_after
from normtools.surgery.planning import Step, plan
from normtools.surgery.replace import apply_edit
from normtools.surgery.sharing import Unshared
from normtools.surgery.stand_in import Fitted, StandIn
from normtools.surgery.wiring import Wiring


@dataclass
class Proposal:
    """The steps of a swap, with the new values of the layers that get any."""

    steps: list[Step]
    skipped: list[Skipped]
    rebalance: bool
    fitted: dict[Norm, Fitted] = field(default_factory=dict)

    def stand_in(self) -> None:
        """Inside a sandbox, make the unedited model compute what the edited one will."""
        for step in self.steps:
            StandIn(step, self.fitted.get(step.norm))

    def units(self) -> list[list[nn.Module]]:
        """Return, for each fitted norm, the layers whose tensors get new values."""
        fitted = [(step, self.fitted[step.norm]) for step in self.steps if step.norm in self.fitted]
        return [[s.norm.module, *([s.producer] if s.producer and values.balance else [])] for s, values in fitted]

    def carry_out(self, changes: Transaction, shared: Unshared | None = None) -> list[nn.Module]:
        """Replace the norms, write their new values, and return the new layers."""
        shared, made = shared or Unshared({}, []), []
        for step in self.steps:
            made.append(apply_edit(changes, replace(step.norm, module=shared.own(step.norm.module)), step.edit))
            if values := self.fitted.get(step.norm):
                _write(changes, step.norm.name, made[-1], step.producer and shared.own(step.producer), values)
        return made


def propose(norms: Sequence[Norm], wires: Mapping[Norm, Wiring], to: Target, groups: int, rebalance: bool) -> Proposal:
    planned = [plan(norm, to, groups, wires.get(norm)) for norm in norms]
    steps = [item for item in planned if isinstance(item, Step)]
    return Proposal(steps, [item for item in planned if isinstance(item, Skipped)], rebalance)


def _write(changes: Transaction, name: str, new: Any, producer: nn.Module | None, values: Fitted) -> None:
    pairs = [(new.weight, values.weight), (new.bias, values.bias)]
    if values.statistics:
        pairs += zip((new.running_mean, new.running_var), values.statistics, strict=True)
    written = []
    for tensor, value in pairs:
        if value is not None:
            changes.write(tensor, value)
            written.append(tensor)
    if values.balance and producer is not None:
        absorb_after(changes, producer, *values.balance)
        written += producer.parameters(recurse=False)
    if not all(tensor.isfinite().all() for tensor in written):
        raise ModelError(f"the new values of {name} overflow {written[0].dtype}; convert the model to float32 first")
