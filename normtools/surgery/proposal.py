"""A swap that has been worked out, and the one way to carry it out: for a trial, or for good."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from normtools.errors import ModelError
from normtools.formats.manifest import Target
from normtools.layers.walk import Norm
from normtools.reports.base import Skipped
from normtools.running.transaction import Transaction, transaction
from normtools.surgery.absorbing import absorb_after
from normtools.surgery.centring import Centring, plan_centring
from normtools.surgery.planning import Step, may_be_exact, plan
from normtools.surgery.replace import apply_edit, leave_fast_path
from normtools.surgery.sharing import Unshared
from normtools.surgery.stand_in import Fitted, StandIn
from normtools.surgery.wiring import Wiring

_NEEDS_DATA = "it cannot be swapped exactly, because {}; with --data (data= in Python) it is fitted instead"


@dataclass
class Proposal:
    """The steps of a swap, with the new values of the layers that get any.

    Attributes:
        distilled: Values for the swapped model's parameters, by name, which replace the fitted ones.
    """

    steps: list[Step]
    skipped: list[Skipped]
    rebalance: bool
    centring: Centring = field(default_factory=Centring)
    fitted: dict[Norm, Fitted] = field(default_factory=dict)
    distilled: dict[str, Tensor] = field(default_factory=dict)

    @property
    def inexact(self) -> list[Step]:
        """The steps that change what their layer computes."""
        return [s for s in self.steps if not may_be_exact(s.norm, s.edit.to) or s.norm in self.centring.inexact]

    def centre(self, model: nn.Module, run: Callable[[], object] | None, only_exact: bool) -> None:
        """Plan the centring for LayerNorms that become RMSNorms. `only_exact` skips those that would need a fit."""
        norms = [step.norm for step in self.steps if may_be_exact(step.norm, step.edit.to)]
        if norms and run and self.rebalance:
            self.centring = plan_centring(model, norms, run)
        else:
            self.centring = Centring(inexact=dict.fromkeys(norms, "rebalancing is switched off"))
        if only_exact and (inexact := self.centring.inexact):
            self.skipped += [Skipped(norm.name, _NEEDS_DATA.format(why)) for norm, why in inexact.items()]
            self.steps = [step for step in self.steps if step.norm not in inexact]
            self.centre(model, run, only_exact)  # So that nothing is centred for their sake.

    def prepare(self, model: nn.Module) -> None:
        """Inside a sandbox, make the changes that keep the model's outputs. Repeating them does no harm."""
        with transaction(model) as changes:
            self.centring.carry_out(changes)
            for step in self.steps:
                leave_fast_path(model, step.norm)

    def stand_in(self, model: nn.Module) -> None:
        """Inside a sandbox, make the unedited model compute what the fitted one will."""
        self.prepare(model)
        for step in self.steps:
            StandIn(step, self.fitted.get(step.norm)).take_over()

    def units(self, model: nn.Module) -> list[list[nn.Module]]:
        """Return the groups of layers whose tensors get new values that hold only together."""
        fitted = [(step, self.fitted[step.norm]) for step in self.steps if step.norm in self.fitted]
        units = [[s.norm.module, *([s.producer] if s.producer and values.balance else [])] for s, values in fitted]
        changed = [*self.centring.modules(), *(model.get_submodule(n.rpartition(".")[0]) for n in self.distilled)]
        if not changed:
            return units
        members = [*changed, *(step.norm.module for step in self.steps), *(m for unit in units for m in unit)]
        return [[module for module in members if module is not model]]

    def carry_out(self, changes: Transaction, shared: Unshared | None = None) -> list[nn.Module]:
        """Replace the norms, write their fitted values, and return the new layers."""
        shared, made = shared or Unshared({}, []), []
        self.centring.carry_out(changes, shared.own)
        for step in self.steps:
            made.append(apply_edit(changes, replace(step.norm, module=shared.own(step.norm.module)), step.edit))
            if values := self.fitted.get(step.norm):
                _write(changes, step.norm.name, made[-1], step.producer and shared.own(step.producer), values)
        return made

    def write_distilled(self, changes: Transaction) -> None:
        """Write the distilled values. Call after `carry_out`."""
        for name, values in self.distilled.items():
            changes.write(changes.model.get_parameter(name), values)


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
