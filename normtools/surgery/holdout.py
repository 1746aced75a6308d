"""Keep some samples out of a fit, so that its result can be judged fairly."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.engine.moments import Moments, as_statistics, measure, merge, widened
from normtools.layers.state import isolated
from normtools.layers.walk import Norm
from normtools.reports.statistics import DEFAULT_EPS, Shift
from normtools.reports.surgery import Agreement
from normtools.scoring.comparison import Comparison
from normtools.surgery.fitting import Fitted, StandIn
from normtools.surgery.planning import Step

_ONE_IN = 5
_MOST_SAMPLES = 256
_MOST_HELD = 2**28  # Bytes of the original's outputs.


class Holdout:
    """Iterates over the batches to fit on. `held` collects the others during each reading."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        reading = iter(engine.source)
        head = list(itertools.islice(reading, _ONE_IN))
        engine.require_data(bool(head))
        self._reading: Iterator[Batch] | None = itertools.chain(iter(head), reading)  # An iterator frees its list.
        self.first, self._period = head[0], len(head) if len(head) > 1 else _ONE_IN
        # With only a few batches, a whole one would be too large a share.
        self._by_sample = len(head) < _ONE_IN and self.first.samples >= _ONE_IN and engine.independent(self.first)
        self.held: list[Batch] = []
        self.samples = 0

    def __iter__(self) -> Iterator[Batch]:
        self.held, self.samples = [], 0
        batches = self._engine.source if self._reading is None else self._reading
        self._reading = None
        for position, batch in enumerate(batches, 1):
            room = sum(held.samples for held in self.held) < _MOST_SAMPLES
            room &= not self.held or sum(held.nbytes for held in (*self.held, batch)) <= self._engine.room
            if (
                self._by_sample
                and batch.sliceable
                and (cut := batch.samples - batch.samples // _ONE_IN) < batch.samples
            ):
                self._hold(batch.slice(cut, batch.samples))
                batch = batch.slice(0, cut)
            elif not self._by_sample and room and position % self._period == 0:
                self._hold(batch)
                continue
            self.samples += batch.samples
            yield batch

    def _hold(self, batch: Batch) -> None:
        self.held.append(batch)
        source = self._engine.source
        source.aside = max(source.aside, sum(held.nbytes for held in self.held))


class LayerError(NamedTuple):
    """The distance between the two models' outputs at a layer, in the original's deviations."""

    distance: float
    shift: Shift


def compare_layers(
    engine: Engine,
    batches: Sequence[Batch],
    steps: Sequence[Step],
    fitted: Mapping[Norm, Fitted],
    targets: Mapping[Norm, Moments],
) -> tuple[dict[Norm, LayerError], Agreement]:
    """Run the original and the swapped model side by side, inside the engine's sandbox.

    The original's output at every layer is held meanwhile, so the first batch goes in pairs to show its size.
    """
    comparison, seen = Comparison(), {norm: _Pairs() for norm in fitted}
    with isolated(engine.runner.model):
        layers = [StandIn(step, fitted.get(step.norm)) for step in steps]

        def run(piece: Batch, swapped: bool) -> object:
            for layer in layers:
                layer.swapped = swapped
                if pairs := seen.get(layer.norm):
                    layer.on_output = pairs.compare if swapped else pairs.hold
            return engine.runner(piece)

        size = 2  # The size at which samples have been shown to be independent.
        for batch in batches:
            for piece in batch.split(size) if engine.may_split else [batch]:
                original = run(piece, swapped=False)
                held = sum(t.nbytes for pairs in seen.values() for t in pairs.held)
                size = max(min(engine.room, _MOST_HELD) * piece.samples // max(held, 1), 2)
                comparison.add(original, run(piece, swapped=True), piece.samples)
                for pairs in seen.values():
                    pairs.held.clear()
    errors = {norm: _error(norm, pairs.moments, targets[norm]) for norm, pairs in seen.items() if pairs.moments}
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
