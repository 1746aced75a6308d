"""The fitted swap: give each new layer's output the mean and deviation that the original's had."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.engine.moments import Moments
from normtools.engine.observers import Observer, Observers
from normtools.engine.streaming import RESIZED, stream
from normtools.engine.tally import Tally
from normtools.formats.classes import BATCH_KINDS, PER_POSITION_KINDS
from normtools.layers.catalog import running_statistics
from normtools.layers.walk import Norm
from normtools.running.devices import float64
from normtools.running.sandbox import isolated
from normtools.surgery.absorbing import scale_and_shift
from normtools.surgery.balancing import balance, cancelling_signs
from normtools.surgery.eligibility import as_catalogued
from normtools.surgery.planning import Step, may_be_exact
from normtools.surgery.stand_in import Fitted, StandIn

_LEAST_SPREAD = 1e-4  # Below this a normalised channel is rounding noise, which γ must not amplify.
_MOST_ROWS, _POSITIONS = 1024, 8


class Target(NamedTuple):
    """What one layer of the original model did.

    Attributes:
        output: The moments that the new layer's output should have.
        rows: Some standardised (rows, C) values of its input, of the kind that the new norm will average.
    """

    output: Moments
    rows: Tensor


class _Original(Observer):
    """Measures a norm's output or, for a BatchNorm, the input from which its output follows."""

    def __init__(self, step: Step) -> None:
        self._norm, self._by_position = step.norm, step.edit.to == "layer"
        self._by_input = step.norm.entry.kind in BATCH_KINDS
        self._rows: list[Tensor] = []

    def values(self, x: Tensor) -> Tensor:
        if sum(map(len, self._rows)) < _MOST_ROWS:
            positions = x.movedim(1, -1).reshape(len(x), -1, x.shape[1])
            some = positions[:, :: positions.shape[1] // _POSITIONS | 1] if self._by_position else positions.mean(1)
            self._rows.append(float64(some).flatten(0, -2).clone())
        return x if self._by_input else as_catalogued(self._norm, x)

    def target(self, seen: Moments) -> Target:
        rows = ((torch.cat(self._rows) - seen.mean) / seen.var.sqrt()).nan_to_num(0, 0, 0)
        if not self._by_input:
            return Target(seen, rows)
        scale, shift = scale_and_shift(self._norm, running_statistics(self._norm.module) or (seen.mean, seen.var))
        return Target(Moments(seen.size, scale * seen.mean + shift, scale.square() * seen.var), rows)


class _Balance(Observer):
    """Standardises each channel, with signs that make the channels of a group cancel in its mean."""

    def __init__(self, layer: StandIn, producer: nn.Module, target: Target) -> None:
        self._layer, self._producer, edit = layer, producer, layer.step.edit
        # γ has to undo a flip, and only a norm that centres groups of channels gains from one.
        flips = layer.weight is not None and edit.to in ("group", "layer")
        self._signs = cancelling_signs(target.rows, edit.groups or 1) if flips else None

    def act(self, tally: Tally) -> None:
        self._layer.balance = balance(self._producer, tally.total.mean, tally.total.var, self._layer.eps, self._signs)


class _Statistics(Observer):
    """Gives a new BatchNorm its running statistics."""

    def __init__(self, layer: StandIn) -> None:
        self._layer = layer

    def act(self, tally: Tally) -> None:
        self._layer.statistics = tally.total.mean, tally.total.unbiased_var


class _Match(Observer):
    """Sets γ and β so that γz + β has the target's moments, where z is the normalised input:

    γ = ± √(target variance / variance of z),  with its old sign;   β = target mean − γ · mean of z.
    """

    def __init__(self, layer: StandIn, target: Target) -> None:
        self._layer, self._target = layer, target.output
        self._signs = None if layer.weight is None else float64(layer.weight).sign().to(self._target.var.device)

    def values(self, x: Tensor) -> Tensor:
        return self._layer.normalised(x)

    def act(self, tally: Tally) -> None:
        layer, target, total = self._layer, self._target, tally.total
        if self._signs is not None:
            flips = layer.balance[0].sign() if layer.balance else 1
            layer.weight = self._signs * flips * target.var.sqrt() / total.var.sqrt().clamp_min(_LEAST_SPREAD)
        if layer.bias is not None:
            layer.bias = target.mean - total.mean * (1 if layer.weight is None else layer.weight)


def _may_cut(steps: Sequence[Step]) -> bool:
    """Return False for a transformer's norms. Its mask fits them, and cutting would leave only tiny steps."""
    return not all(step.norm.entry.kind in PER_POSITION_KINDS for step in steps)


def measure_original(engine: Engine, batches: Iterable[Batch], steps: Sequence[Step]) -> dict[Norm, Target]:
    """Return the targets of the layers that the data reaches."""
    observers = Observers([step.norm for step in steps], lambda site: _Original(steps[site.layer]), by_module=True)
    found = stream(engine, observers, batches, "Measuring the original", acting=False, cut=_may_cut(steps))
    engine.notes += [RESIZED] if found.resized and _may_cut(steps) else []
    return {steps[site.layer].norm: observers[site].target(tally.total) for site, tally in found.tallies.items()}


def fit(
    engine: Engine, batches: Iterable[Batch], steps: Sequence[Step], rebalance: bool, targets: Mapping[Norm, Target]
) -> dict[Norm, Fitted]:
    """Stream the batches through the swapped model, and return the values of the layers that have a target."""
    with isolated(engine.runner.model):
        layers = [layer for layer in map(StandIn, steps) if layer.norm in targets]
        stages: list[tuple[Norm, Observer]] = []
        for layer in layers:
            # An RMSNorm is so close to its LayerNorm that the noise of the first steps would do later layers more harm.
            if not may_be_exact(layer.norm, layer.step.edit.to):
                layer.take_over()
            if layer.step.edit.to == "batch":
                stages.append((layer.norm, _Statistics(layer)))
            elif rebalance and layer.step.producer is not None:
                stages.append((layer.norm, _Balance(layer, layer.step.producer, targets[layer.norm])))
            stages.append((layer.norm, _Match(layer, targets[layer.norm])))
        observers = Observers([norm for norm, _ in stages], lambda site: stages[site.layer][1], by_module=True)
        stream(engine, observers, batches, "Fitting", cut=_may_cut(steps))
    return {x.norm: Fitted(x.weight, x.bias, x.balance, x.statistics) for x in layers}
