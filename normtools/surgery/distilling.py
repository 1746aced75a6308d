"""Distillation: train the swapped model until each new layer's output is close to the original layer's.

The model's own outputs are not in the loss. A norm over one sample removes that sample's scale, which no weight can
bring back, and chasing it in the outputs costs accuracy.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.data.mixing import mixed
from normtools.data.progress import progress_bar
from normtools.engine.engine import Engine
from normtools.errors import ModelError
from normtools.layers.walk import Norm
from normtools.surgery.augmenting import augmented, takes_images
from normtools.surgery.deriving import centre_and_spread
from normtools.surgery.judging import Judge
from normtools.surgery.optimiser import WhitenedAdam
from normtools.surgery.planning import Step
from normtools.surgery.side_by_side import LayerError, SideBySide

_STEP_SAMPLES, _WARM_UP, _CHECKS = 16, 20, 5
_HELD_FOR_EACH_NORM = 16  # A training step holds about so many tensors of a norm's size, for each norm.
_LEAST_VARYING = 0.5


class Distilled(NamedTuple):
    """The best state of a distillation.

    Attributes:
        values: The changed parameters, by name. There are none if the fit stayed the best.
        curve: At some steps, the root mean square of the layers' errors on the held-out samples.
    """

    values: dict[str, Tensor]
    step: int
    curve: list[tuple[int, float]]


def distil(
    engine: Engine,
    pair: SideBySide,
    plan: Sequence[Step],
    steps: int,
    data: list[Batch],
    held: list[Batch],
    judge: Judge,
) -> Distilled:
    """Train the swapped model on `data`, and leave it in the state that was best on the `held` samples."""
    model, fit, fit_score = engine.runner.model, pair.compare(held)[0], judge.score()[1]
    batches = _batches(engine, data, fit, sum(batch.samples for batch in held))
    first = list(itertools.islice(batches, 3))
    optimiser = WhitenedAdam(model, pair.layers.values(), lambda: list(map(engine.runner, first)))
    start = optimiser.values()
    best, least = Distilled(start, 0, [(0, _overall(fit))]), _overall(fit)
    checks = {math.ceil(steps * check / _CHECKS) for check in range(1, _CHECKS + 1)}
    with progress_bar(engine.progress, "Distilling", steps) as bar:
        for step, batch in zip(range(1, steps + 1), batches, strict=False):
            rate = min(step / _WARM_UP, 1) * (1 - (step - 1) / steps)
            optimiser.step(_loss(pair, batch, engine.runner.device), rate)
            if step in checks:
                errors = pair.compare(held)[0]
                best.curve.append((step, error := _overall(errors)))
                if error < least and _still_normalises(plan, fit, errors):
                    best, least = best._replace(values=optimiser.values(), step=step), error
            bar.update()
    optimiser.restore(best.values)
    if best.step and judge.score()[1] < fit_score:  # The layers are closer, but the outputs are not.
        optimiser.restore(start)
        best = best._replace(step=0)
    return best._replace(values={name: t for name, t in best.values.items() if best.step and not t.equal(start[name])})


def _batches(engine: Engine, data: list[Batch], fit: Mapping[Norm, LayerError], measured: int) -> Iterator[Batch]:
    """Yield shuffled batches for ever, as large as memory allows. `fit` was measured on so many samples."""
    values = sum(float(error.input.size) * len(error.input.mean) for error in fit.values()) / measured
    size = max(min(_STEP_SAMPLES, int(engine.memory / (4 * _HELD_FOR_EACH_NORM * max(values, 1)))), 1)
    generator, images = torch.Generator().manual_seed(0), takes_images(engine.runner.model, data)
    for epoch in itertools.count():
        for batch in mixed(
            data, lambda b: size if engine.shortcuts.separable and b.sliceable else None, math.inf, epoch
        ):
            yield augmented(batch, generator) if images else batch


def _loss(pair: SideBySide, batch: Batch, device: torch.device) -> Tensor:
    """Return the mean, over the calls of the new layers, of the squared error beside the original's variance."""
    gaps: list[tuple[Tensor, Tensor]] = []

    # Squared only after the forward, since a graph recorded inside it would break gradient checkpointing.
    def visit(norm: Norm, original: Tensor, swapped: Tensor, x: Tensor) -> None:
        gaps.append((swapped - original, original.float().var().reciprocal().nan_to_num(0, 0, 0)))

    with torch.enable_grad():
        pair.run(batch, visit)
        parts = [(gap.float().square().mean() * weight).to(device) for gap, weight in gaps]
        if not any(part.requires_grad for part in parts):
            raise ModelError(
                "no gradient reaches the swapped layers, as when the forward runs under no_grad; leave distill out"
            )
        return torch.stack(parts).mean()


def _overall(errors: Mapping[Norm, LayerError]) -> float:
    return math.sqrt(sum(error.distance**2 for error in errors.values()) / max(len(errors), 1))


def _still_normalises(plan: Sequence[Step], fit: Mapping[Norm, LayerError], now: Mapping[Norm, LayerError]) -> bool:
    """Return False if training has let eps or constant offsets take over the variance that a new layer divides by.

    Such a layer would look accurate, because it has stopped normalising.
    """

    def varying(step: Step, error: LayerError) -> float:
        spread = centre_and_spread(step, error.input.mean, error.input.var)[1]
        return float((error.input.var / spread.square()).mean())

    seen = (step for step in plan if step.edit.to != "batch" and step.norm in fit and step.norm in now)
    return all(varying(step, now[step.norm]) >= _LEAST_VARYING * varying(step, fit[step.norm]) for step in seen)
