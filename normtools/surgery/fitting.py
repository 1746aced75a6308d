"""The fitted swap: give each new layer's output the mean and deviation that the original's had."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normtools.data.batches import Batch
from normtools.engine.moments import Moments, as_statistics, measure, merge, per_sample, widened
from normtools.engine.observers import Input, Observer, Observers
from normtools.engine.outputs import Comparison
from normtools.engine.plan import Engine
from normtools.engine.sites import ObserverHooks, Site
from normtools.layers.catalog import own_tensor, running_statistics
from normtools.layers.devices import float64
from normtools.layers.walk import Norm
from normtools.reports.statistics import DEFAULT_EPS, Shift
from normtools.reports.surgery import Agreement
from normtools.surgery.feeders import scaled_weight
from normtools.surgery.folding import scale_and_shift
from normtools.surgery.holdout import Holdout
from normtools.surgery.planning import Step
from normtools.surgery.replace import blank

_LEAST_SPREAD = 1e-4  # Below this a normalised channel is rounding noise, which γ must not amplify.
_ABOVE_EPS = 100
_MOST_ROWS = 1024


class Fitted(NamedTuple):
    """What the fit found for one layer. `balance` is the scale and shift for its feeder."""

    weight: Tensor | None
    bias: Tensor | None
    balance: tuple[Tensor, Tensor] | None
    error: float | None
    shift: Shift | None


class _Trial:
    """Runs in place of a layer's forward, as the original or as its replacement."""

    def __init__(self, step: Step) -> None:
        self.step, self.norm = step, step.norm
        self.normalise = blank(step.norm, step.edit)
        self.normalise._parameters.update(weight=None, bias=None)
        self.weight, self.bias = (own_tensor(step.norm.module, name) for name in ("weight", "bias"))
        self._original = (self.weight, self.bias)
        self._after = list(step.norm.fused_children.values())
        self.eps = step.norm.eps or DEFAULT_EPS
        self.target: Moments | None = None
        self.balance: tuple[Tensor, Tensor] | None = None
        self.swapped = False
        self.outputs: list[Tensor] | None = None

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        if self.swapped:
            y = _affine(self.normalised(x), self.weight, self.bias).to(x.dtype)
        else:
            mean, var = running_statistics(self.norm.module) or (None, None)
            y = F.batch_norm(x, mean, var, *self._original, training=mean is None, eps=self.norm.eps or 0.0)
        if self.outputs is not None:
            self.outputs.append(y.clone())
        for child in self._after:
            y = child(y)
        return y

    def normalised(self, x: Tensor) -> Tensor:
        z: Tensor = self.normalise(_affine(widened(x), *self.balance) if self.balance else widened(x))
        return z

    def aim(self, inputs: Moments) -> None:
        """Work out the original's output moments from those of its input."""
        scale, shift = scale_and_shift(self.norm, running_statistics(self.norm.module) or (inputs.mean, inputs.var))
        self.target = Moments(inputs.size, scale * inputs.mean + shift, scale.square() * inputs.var)


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    if scale is not None and shift is not None:
        return torch.addcmul(shift.to(x).view(shape), x, scale.to(x).view(shape))
    return x * scale.to(x).view(shape) if scale is not None else x if shift is None else x + shift.to(x).view(shape)


class _Balance(Observer):
    """Standardises each channel, with signs that make the channels of a group cancel in its mean."""

    def __init__(self, trial: _Trial, feeder: nn.Module) -> None:
        super().__init__()
        self._trial, self._feeder = trial, feeder
        self._rows: list[Tensor] = []
        self._signs: Tensor | None = None

    def observe(self, given: Input) -> Moments:
        x, mask, samples = given
        if self._signs is None and sum(map(len, self._rows)) < _MOST_ROWS:
            if self._trial.step.edit.to == "layer":
                positions = x.movedim(1, -1).flatten(0, -2)
                self._rows.append(float64(positions[:: len(positions) // (8 * samples) | 1]))
            else:
                self._rows.append(per_sample(x, mask, len(x))[0])
        return measure(x, mask)

    def reset(self) -> None:
        if self.total is None:
            self._rows, self._signs = [], None

    def finalize(self, total: Moments) -> None:
        trial, edit = self._trial, self._trial.step.edit
        scale = (total.var + trial.eps).rsqrt()
        if self._signs is None:  # Chosen once, since later waves add to what was measured with them.
            # γ has to undo a flip, and only a norm that centres groups of channels gains from one.
            flips = trial.weight is not None and edit.to in ("group", "layer") and self._rows
            rows = (torch.cat(self._rows) - total.mean) * scale if flips else None
            self._signs = torch.ones_like(scale) if rows is None else _cancelling_signs(rows, edit.groups or 1)
        # The weights keep their overall size, unless that would let eps weigh in the variance.
        size = float64(self._feeder.get_parameter("weight")).norm() / scaled_weight(self._feeder, scale).norm()
        scale = scale * self._signs * size.nan_to_num(1, 1).clamp_min(math.sqrt(_ABOVE_EPS * trial.eps))
        trial.balance = scale, -scale * total.mean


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


class _Match(Observer):
    """Sets γ and β from the moments of the normalised input."""

    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self._trial = trial
        self._signs = None if trial.weight is None else float64(trial.weight).sign()

    def measure(self, given: Input) -> Moments:
        return measure(self._trial.normalised(given.x), given.mask)

    def finalize(self, total: Moments) -> None:
        trial, target = self._trial, self._trial.target
        if target is None:
            return
        if self._signs is not None:
            flips = trial.balance[0].sign() if trial.balance else 1
            trial.weight = self._signs * flips * target.var.sqrt() / total.var.sqrt().clamp_min(_LEAST_SPREAD)
        if trial.bias is not None:
            trial.bias = target.mean - total.mean * (1 if trial.weight is None else trial.weight)


def fit(
    engine: Engine, data: Holdout, steps: Sequence[Step], rebalance: bool
) -> tuple[list[Fitted | None], Agreement | None]:
    """Call inside the engine's sandbox. A layer that the data never reaches gives None."""
    trials = [_Trial(step) for step in steps]
    # The original does not change, so its side needs no lockstep of its own.
    inputs: list[Moments | None] = [None] * len(trials)

    def note(site: Site, moments: Moments) -> None:
        inputs[site.layer] = merge([moments, *filter(None, [inputs[site.layer]])])

    originals = Observers(ObserverHooks([trial.norm for trial in trials], by_module=True), lambda site: Observer())
    engine.each_batch(originals, data, note, "Measuring the original")
    stages: list[tuple[Norm, Observer]] = []
    for trial, moments in zip(trials, inputs, strict=True):
        if moments is not None:
            trial.aim(moments)
        trial.swapped, vars(trial.norm.module)["forward"] = True, trial
        if rebalance and trial.step.feeder is not None:
            stages.append((trial.norm, _Balance(trial, trial.step.feeder)))
        stages.append((trial.norm, _Match(trial)))
    hooks = ObserverHooks([norm for norm, _ in stages], by_module=True)
    sweep = engine.sweep(Observers(hooks, lambda site: stages[site.layer][1]), data, title="Fitting")
    if sweep.waves > 1:
        engine.notes.append(f"The activations did not fit in memory, so the fit pooled {sweep.waves} waves.")

    if not data.held:
        engine.notes.append("There was too little data to hold any out, so the errors flatter the fit.")
    errors, shifts, agreement = _judge(engine, trials, data.held or sweep.preview)
    results = [
        Fitted(trial.weight, trial.bias, trial.balance, error, shift) if trial.target is not None else None
        for trial, error, shift in zip(trials, errors, shifts, strict=True)
    ]
    return results, agreement if data.held else None


def _judge(
    engine: Engine, trials: Sequence[_Trial], batches: list[Batch]
) -> tuple[list[float | None], list[Shift | None], Agreement]:
    """Run both models. A layer's error is the distance between their outputs there, in the original's deviations."""
    comparison = Comparison()
    seen: list[list[list[Moments]]] = [[] for _ in trials]
    for piece in (piece for batch in batches for piece in engine.pieces(batch)):
        outputs = []
        for swapped in (False, True):
            for trial in trials:
                trial.swapped, trial.outputs = swapped, trial.outputs if swapped else []
            outputs.append(engine.runner(piece))
        comparison.add(outputs[0], outputs[1], piece.samples)
        for trial, parts in zip(trials, seen, strict=True):
            calls, trial.outputs = trial.outputs or [], None
            pairs = zip(calls[: len(calls) // 2], calls[len(calls) // 2 :], strict=False)
            parts += [
                [measure(t) for t in (a, b, widened(a) - b)] for a, b in pairs if a.shape == b.shape and a.numel()
            ]
    errors: list[float | None] = [None] * len(trials)
    shifts: list[Shift | None] = [None] * len(trials)
    for index, (trial, parts) in enumerate(zip(trials, seen, strict=True)):
        if parts and trial.target is not None:
            old, new, gap = (merge(side) for side in zip(*parts, strict=True))
            errors[index] = float(
                ((gap.var + gap.mean.square()).sum() / trial.target.var.sum().clamp_min(1e-30)).sqrt()
            )
            shifts[index] = Shift(as_statistics(old.mean, old.var), as_statistics(new.mean, new.var), trial.eps)
    return errors, shifts, comparison.result()
