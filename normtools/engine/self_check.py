"""Check a lockstep pass against whole batches on the plain model, with no shortcut installed."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.engine.executors import ObservedModel, Run, run_sequentially
from normtools.engine.moments import Moments, merge
from normtools.engine.observers import Input, Observer, Observers
from normtools.engine.sites import Site
from normtools.layers.devices import float_bytes
from normtools.reports.statistics import DEFAULT_EPS

_ONE_IN = 16  # Batches replayed from across the data.
_SHAPES_ONE_IN = 4  # At most this share goes to further input shapes.


def tolerance(model: ObservedModel) -> float:
    """The largest gap that rounding explains. Kernels round differently for other batch sizes and layouts."""
    return 1e-4 if float_bytes(model.runner.model, model.runner.device) > 2 else 1e-2


def gap(actual: Moments, expected: Moments, spread: Tensor | None = None) -> float:
    """The worst channel's difference: of means in deviations, or of variances relatively.

    `spread` is the variance over all the data, for when one batch has too few values to give a scale.
    """
    var = (expected.var if spread is None else torch.maximum(expected.var, spread)) + DEFAULT_EPS
    gaps = torch.maximum((actual.mean - expected.mean).abs() / var.sqrt(), (actual.var - expected.var).abs() / var)
    return float(gaps.nan_to_num(math.inf, math.inf).max()) if actual.size == expected.size else math.inf


class Sampler:
    """Chooses the batches to replay, over all the waves of a sweep."""

    def __init__(self) -> None:
        self.shapes: Counter[object] = Counter()  # Of the batches read so far.
        self._replayed_shapes: set[object] = set()
        self._replayed_paths: Counter[int] = Counter()

    def may_split(self, batch: Batch) -> bool:
        """Each shape that is split must be replayed, which only pays for a common one."""
        return self.shapes[batch.shapes] >= _SHAPES_ONE_IN

    def choose(self, batches: Sequence[Batch], runs: Mapping[int, list[Run]]) -> list[Batch]:
        """`runs` has the forwards of each batch, by its number."""
        branches = any(run.watch.branches for own in runs.values() for run in own)
        if branches or len({batch.other_values for batch in batches}) > 1:
            return list(batches)  # Any batch may be the one that the model treats differently.
        chosen: list[Batch] = []
        for batch in reversed(batches):
            paths, split = [run.watch.path for run in runs[batch.index]], len(runs[batch.index]) > 1
            shape = (batch.shapes, split)
            affordable = len(self._replayed_shapes) < 2 + self.shapes.total() // _SHAPES_ONE_IN
            # Two forwards of each path, since the last to overwrite some shared state still reads its own.
            new_path = any(self._replayed_paths[path] < 2 for path in paths)
            new_shape = shape not in self._replayed_shapes and (split or affordable)
            if new_path or new_shape or batch.index % _ONE_IN == 0:
                chosen.append(batch)
                self._replayed_shapes.add(shape)
                self._replayed_paths.update(paths)
        return chosen[::-1]


def agrees(
    model: ObservedModel,
    observers: Observers[Observer],
    batches: Sequence[Batch],
    runs: Mapping[int, list[Run]],
    measured: Mapping[int, Mapping[Site, list[Moments]]],
    totals: Mapping[Site, Moments],
) -> bool:
    """Replay the batches. Each must call every site as often as its `runs` did, and give it what was `measured`."""
    replayed: dict[Site, list[Moments]] = defaultdict(list)
    gaps = [0.0]

    def visit(run: Run, site: Site, given: Input) -> None:
        if site in measured[run.batch.index]:
            replayed[site].append(observers[site].measure(given))

    def compare(run: Run, output: object) -> None:
        if any(Counter(fast.watch.calls) != Counter(run.watch.calls) for fast in runs[run.batch.index]):
            gaps.append(math.inf)
        for site, parts in replayed.items():
            gaps.append(gap(merge(measured[run.batch.index][site]), merge(parts), totals[site].var))
        replayed.clear()

    run_sequentially(model, batches, visit, compare)
    return max(gaps) <= tolerance(model)
