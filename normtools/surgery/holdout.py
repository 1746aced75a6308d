"""Keep some samples out of a fit, so that its result can be judged fairly."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from normtools.data.batches import Batch, count_samples
from normtools.engine.engine import Engine
from normtools.engine.moments import Moments, as_statistics, measure, merge, widened
from normtools.layers.walk import Norm
from normtools.reports.statistics import DEFAULT_EPS, Shift
from normtools.reports.surgery import Agreement
from normtools.running.sandbox import isolated
from normtools.scoring.comparison import Comparison
from normtools.surgery.fitting import Target
from normtools.surgery.planning import Step
from normtools.surgery.stand_in import Fitted, StandIn

_ONE_IN = 5
_MOST_SAMPLES = 256
# Each layer's fit builds on all before it, so small steps cost accuracy: up to 5 points on resnet50 with steps of 8.
_STEP_SAMPLES = 256


class Holdout:
    """Iterates over the shuffled batches to fit on. `held` collects the other samples during each reading."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.held: list[Batch] = []
        self.samples = 0

    def __iter__(self) -> Iterator[Batch]:
        self.held, self.samples = [], 0
        for batch in self._engine.steps(joined=_STEP_SAMPLES):
            held = count_samples(self.held)
            due = min((self.samples + held + batch.samples) // _ONE_IN, _MOST_SAMPLES) - held
            if due > 0 and sum(each.nbytes for each in self.held) < self._engine.room:
                if due >= batch.samples:
                    self.held.append(batch)
                    continue
                if batch.sliceable and self._engine.shortcuts.separable:
                    self.held.append(batch.slice(0, due).map(Tensor.clone))
                    batch = batch.slice(due, batch.samples)
            self.samples += batch.samples
            yield batch


class LayerError(NamedTuple):
    """The distance between the two models' outputs at a layer, in the original's deviations."""

    distance: float
    shift: Shift


def compare_layers(
    engine: Engine,
    batches: Sequence[Batch],
    steps: Sequence[Step],
    fitted: Mapping[Norm, Fitted],
    targets: Mapping[Norm, Target],
) -> tuple[dict[Norm, LayerError], Agreement]:
    """Run the original and the swapped model side by side, and return each layer's error and the outputs' agreement."""
    comparison, seen = Comparison(), {norm: _Pairs() for norm in fitted}
    with isolated(engine.runner.model):
        layers = [StandIn(step, fitted.get(step.norm)) for step in steps]

        def run(piece: Batch, swapped: bool) -> object:
            for layer in layers:
                layer.swapped = swapped
                if pairs := seen.get(layer.norm):
                    layer.on_output = pairs.compare if swapped else pairs.hold
            return engine.runner(piece)

        def compare(batch: Batch) -> None:
            for pairs in seen.values():
                pairs.held.clear()
            comparison.add(run(batch, swapped=False), run(batch, swapped=True), batch.samples)

        engine.each(batches, compare)
    errors = {norm: _error(norm, pairs.moments, targets[norm].output) for norm, pairs in seen.items() if pairs.moments}
    return errors, comparison.result()


class _Pairs:
    """One layer's moments: of the original's output, the swapped model's, and their difference."""

    def __init__(self) -> None:
        self.held = deque[Tensor]()
        self.moments: list[list[Moments]] = []

    def hold(self, original: Tensor) -> None:
        self.held.append(original.clone())

    def compare(self, swapped: Tensor) -> None:
        if self.held and (original := self.held.popleft()).shape == swapped.shape and swapped.numel():
            self.moments.append([measure(t) for t in (original, swapped, widened(original) - swapped)])


def _error(norm: Norm, parts: list[list[Moments]], target: Moments) -> LayerError:
    old, new, gap = (merge(side) for side in zip(*parts, strict=True))
    distance = ((gap.var + gap.mean.square()).sum() / target.var.sum().clamp_min(1e-30)).sqrt()
    shift = Shift(as_statistics(old.mean, old.var), as_statistics(new.mean, new.var), norm.eps or DEFAULT_EPS)
    return LayerError(float(distance), shift)
