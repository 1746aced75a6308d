"""The fitted swap: give each new layer's output the mean and deviation that the original's had."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.engine.moments import Moments, measure, merge, per_sample, widened
from normtools.engine.observers import Input, Observer, Observers
from normtools.engine.plan import Sweep, Task
from normtools.engine.sites import ObserverHooks, Site
from normtools.formats.classes import BATCH_KINDS
from normtools.layers.catalog import own_tensor, running_statistics
from normtools.layers.devices import float64
from normtools.layers.state import isolated
from normtools.layers.walk import Norm
from normtools.reports.statistics import DEFAULT_EPS
from normtools.surgery.absorbing import scale_and_shift, scaled_weight
from normtools.surgery.eligibility import as_catalogued
from normtools.surgery.planning import Step
from normtools.surgery.replace import build_replacement

_LEAST_SPREAD = 1e-4  # Below this a normalised channel is rounding noise, which γ must not amplify.
_ABOVE_EPS = 100
_MOST_ROWS = 1024


class Fitted(NamedTuple):
    """What the fit found for one layer.

    Attributes:
        balance: The scale and shift for its producer.
        statistics: The running mean and variance, for a swap to BatchNorm.
    """

    weight: Tensor | None
    bias: Tensor | None
    balance: tuple[Tensor, Tensor] | None = None
    statistics: tuple[Tensor, Tensor] | None = None


class StandIn:
    """Runs in place of a layer's forward, as its replacement or as the original. Make it inside a sandbox."""

    def __init__(self, step: Step, fitted: Fitted | None = None) -> None:
        self.step, self.norm = step, step.norm
        self.normalise = build_replacement(step.norm, step.edit)
        self.normalise._parameters.update(weight=None, bias=None)
        copied = Fitted(own_tensor(step.norm.module, "weight"), own_tensor(step.norm.module, "bias"))
        self.weight, self.bias, self.balance, self.statistics = fitted or copied
        self._after = list(step.norm.fused_children.values())
        self.eps = step.norm.eps or DEFAULT_EPS
        self.swapped = True
        self.on_output: Callable[[Tensor], None] | None = None
        vars(step.norm.module)["forward"] = self.forward

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        if self.swapped:
            y = _affine(self.normalised(x), self.weight, self.bias).to(x.dtype)
        else:
            y = as_catalogued(self.norm, x)
        if self.on_output:
            self.on_output(y.detach())
        for child in self._after:
            y = child(y)
        return y

    def normalised(self, x: Tensor) -> Tensor:
        x = widened(x)
        if self.step.edit.to == "batch":
            mean, var = self.statistics or (x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]))
            return F.batch_norm(x, mean.to(x), var.to(x), eps=self.eps)
        z: Tensor = self.normalise(_affine(x, *self.balance) if self.balance else x)
        return z


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    if scale is not None and shift is not None:
        return torch.addcmul(shift.to(x).view(shape), x, scale.to(x).view(shape))
    return x * scale.to(x).view(shape) if scale is not None else x if shift is None else x + shift.to(x).view(shape)


class _Balance(Observer):
    """Standardises each channel, with signs that make the channels of a group cancel in its mean."""

    def __init__(self, layer: StandIn, producer: nn.Module) -> None:
        super().__init__()
        self._layer, self._producer = layer, producer
        self._rows: list[Tensor] = []
        self._signs: Tensor | None = None

    def observe(self, given: Input) -> Moments:
        x, mask, samples = given.x, given.mask, given.samples
        if self._signs is None and sum(map(len, self._rows)) < _MOST_ROWS:
            if self._layer.step.edit.to == "layer":
                positions = x.movedim(1, -1).flatten(0, -2)
                self._rows.append(float64(positions[:: len(positions) // (8 * samples) | 1]))
            else:
                self._rows.append(float64(per_sample(x, mask, len(x))[0]))
        return measure(x, mask)

    def reset(self) -> None:
        if self.total is None:
            self._rows, self._signs = [], None

    def finalize(self, total: Moments) -> None:
        layer, edit = self._layer, self._layer.step.edit
        scale = (total.var + layer.eps).rsqrt()
        if self._signs is None:  # Chosen once, since later waves add to what was measured with them.
            # γ has to undo a flip, and only a norm that centres groups of channels gains from one.
            flips = layer.weight is not None and edit.to in ("group", "layer") and self._rows
            rows = (torch.cat(self._rows) - total.mean) * scale if flips else None
            self._signs = torch.ones_like(scale) if rows is None else _cancelling_signs(rows, edit.groups or 1)
        # The weights keep their overall size, unless that would let eps weigh in the variance.
        size = float64(self._producer.get_parameter("weight")).norm() / scaled_weight(self._producer, scale).norm()
        scale = scale * self._signs * size.nan_to_num(1, 1).clamp_min(math.sqrt(_ABOVE_EPS * layer.eps))
        layer.balance = scale, -scale * total.mean


def _cancelling_signs(rows: Tensor, groups: int) -> Tensor:
    """Flip one channel after another while that shrinks the group's sum over these (rows, C) means."""
    columns: Tensor = rows.T.cpu().unflatten(0, (groups, -1))
    signs, total = columns.new_ones(columns.shape[:2]), columns.sum(1)
    for channel in [*range(columns.shape[1])] * 2:
        column = columns[:, channel]
        others = total - signs[:, channel, None] * column
        signs[:, channel] = 1 - 2 * ((others * column).sum(1) > 0).to(signs.dtype)
        total = others + signs[:, channel, None] * column
    return signs.flatten().to(rows.device)


class _Statistics(Observer):
    def __init__(self, layer: StandIn) -> None:
        super().__init__()
        self._layer = layer

    def finalize(self, total: Moments) -> None:
        self._layer.statistics = total.mean, total.unbiased_var


class _Match(Observer):
    """Sets γ and β so that γz + β has the target's moments, where z is the normalised input:

    γ = ± √(target variance / variance of z),  with its old sign;   β = target mean − γ · mean of z.
    """

    def __init__(self, layer: StandIn, target: Moments | None) -> None:
        super().__init__()
        self._layer, self._target = layer, target
        self._signs = None if layer.weight is None else float64(layer.weight).sign()

    def measure(self, given: Input) -> Moments:
        return measure(self._layer.normalised(given.x), given.mask)

    def finalize(self, total: Moments) -> None:
        layer, target = self._layer, self._target
        if target is None:
            return
        if self._signs is not None:
            flips = layer.balance[0].sign() if layer.balance else 1
            layer.weight = self._signs * flips * target.var.sqrt() / total.var.sqrt().clamp_min(_LEAST_SPREAD)
        if layer.bias is not None:
            layer.bias = target.mean - total.mean * (1 if layer.weight is None else layer.weight)


class _Original(Observer):
    """Measures the output of an instance or group norm, and the input of a BatchNorm, from which its output follows."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.norm, self.by_input = norm, norm.entry.kind in BATCH_KINDS

    def measure(self, given: Input) -> Moments:
        return measure(given.x if self.by_input else as_catalogued(self.norm, given.x), given.mask)

    def output(self, seen: Moments) -> Moments:
        if not self.by_input:
            return seen
        scale, shift = scale_and_shift(self.norm, running_statistics(self.norm.module) or (seen.mean, seen.var))
        return Moments(seen.size, scale * seen.mean + shift, scale.square() * seen.var)


def output_moments(
    engine: Engine, batches: Iterable[Batch], norms: Sequence[Norm]
) -> tuple[dict[Norm, Moments], ObserverHooks]:
    """Of the original layers that the data reaches, and the hooks with their log of masks. It needs no lockstep."""
    originals, seen = [_Original(norm) for norm in norms], dict[int, Moments]()

    def note(site: Site, moments: Moments) -> None:
        seen[site.layer] = merge([moments, *filter(None, [seen.get(site.layer)])])

    observers = Observers(ObserverHooks(norms, by_module=True), lambda site: originals[site.layer])
    engine.each_batch(observers, batches, note, "Measuring the original")
    found = {norms[index]: originals[index].output(moments) for index, moments in seen.items()}
    return found, observers.hooks


def fit(
    engine: Engine, batches: Iterable[Batch], steps: Sequence[Step], rebalance: bool, targets: Mapping[Norm, Moments]
) -> tuple[dict[Norm, Fitted], Sweep]:
    """Call inside the engine's sandbox. A layer that has no target is left out of the result."""
    with isolated(engine.runner.model):
        layers = [StandIn(step) for step in steps]
        stages: list[tuple[Norm, Observer]] = []
        for layer in layers:
            if layer.step.edit.to == "batch":
                stages.append((layer.norm, _Statistics(layer)))
            elif rebalance and layer.step.producer is not None:
                stages.append((layer.norm, _Balance(layer, layer.step.producer)))
            stages.append((layer.norm, _Match(layer, targets.get(layer.norm))))
        hooks = ObserverHooks([norm for norm, _ in stages], by_module=True)
        sweep = engine.sweep(Task(Observers(hooks, lambda site: stages[site.layer][1]), batches), "Fitting")
    return {x.norm: Fitted(x.weight, x.bias, x.balance, x.statistics) for x in layers if x.norm in targets}, sweep
